"""Small kernels that others timed and that are not on PyPI, written here from their descriptions.

Each takes as many arguments as the one that was timed, since a program's start depends on that.
"""

import triton
import triton.language as tl


@triton.jit
def copy_slab(source, target, SLAB: tl.constexpr, TILE: tl.constexpr):
    for start in range(0, SLAB, TILE):
        at = tl.program_id(0) * SLAB + start + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at))


@triton.jit
def copy_in_rounds(source, target, steps, tiles, TILE: tl.constexpr):
    for step in range(steps):
        at = (tl.program_id(0) * tiles + step % tiles) * TILE + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at))


@triton.jit
def add(left, right, total, count, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = at < count
    tl.store(total + at, tl.load(left + at, inside, 0.0) + tl.load(right + at, inside, 0.0), inside)


@triton.jit
def add_chain(x, y, steps, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total, term = tl.load(x + at), tl.load(y + at)
    for _ in range(steps):
        total += term
    tl.store(x + at, total)


@triton.jit
def softmax(logits, weights, logits_pitch, weights_pitch, width, TILE: tl.constexpr):
    at = tl.arange(0, TILE)
    row = tl.load(logits + tl.program_id(0) * logits_pitch + at, at < width, float("-inf"))
    raised = tl.exp(row - tl.max(row))
    tl.store(weights + tl.program_id(0) * weights_pitch + at, raised / tl.sum(raised), at < width)


@triton.jit
def normalise(rows, out, gain, bias, pitch, width, epsilon, TILE: tl.constexpr):
    """A layer norm, or without a bias an RMS norm."""
    at = tl.arange(0, TILE)
    inside, place = at < width, tl.program_id(0) * pitch + at
    row = tl.load(rows + place, inside, 0.0)
    if bias is not None:
        row = tl.where(inside, row - tl.sum(row) / width, 0.0)
    row = row * (1 / tl.sqrt(tl.sum(row * row) / width + epsilon)) * tl.load(gain + at, inside, 0.0)
    if bias is not None:
        row += tl.load(bias + at, inside, 0.0)
    tl.store(out + place, row, inside)


@triton.jit
def copy_then_iterate(source, target, start, end, copied, iterated, BARRIER: tl.constexpr, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    tl.store(target + at, tl.load(source + at, at < copied, 0.0), at < copied)
    if BARRIER:
        tl.debug_barrier()
    value = tl.load(start + at, at < iterated, 0.0)
    for _ in range(512):
        value = value * 0.999 + 0.001
    tl.store(end + at, value, at < iterated)


@triton.jit
def matmul(a, b, c, tasks, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        rows = task // (N // BN) * BM + tl.arange(0, BM)[:, None]
        columns = task % (N // BN) * BN + tl.arange(0, BN)[None, :]
        total = tl.zeros((BM, BN), tl.float32)
        for start in range(0, N, BK):
            depth = start + tl.arange(0, BK)
            total = tl.dot(tl.load(a + rows * N + depth[None, :]), tl.load(b + depth[:, None] * N + columns), total)
        tl.store(c + rows * N + columns, total.to(tl.float16))
