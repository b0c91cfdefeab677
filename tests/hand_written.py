"""Hand-written Triton-Ascend kernels, which owe nothing to the generator."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def sigmoid(x):
    return 1 / (1 + tl.exp2(-x * LOG2_E))


@triton.jit
def silu(x_ptr, y_ptr, size, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + offsets, mask=offsets < size, other=0.0).to(tl.float32)
    tl.store(y_ptr + offsets, x * sigmoid(x), mask=offsets < size)


@triton.jit
def statistics(x_ptr, sums_ptr, where_ptr, flipped_ptr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    x = tl.load(x_ptr + rows[:, None] * COLUMNS + columns[None, :])
    tl.store(sums_ptr + rows[:, None] * COLUMNS + columns[None, :], tl.cumsum(tl.sqrt(tl.abs(x)), axis=0))
    tl.store(where_ptr + rows, tl.argmax(x, axis=1))
    tl.store(flipped_ptr + columns[:, None] * ROWS + rows[None, :], tl.trans(tl.where(rows[:, None] % 2 == 0, x, -x)))


@triton.jit
def halvings(x_ptr, count_ptr):
    x = tl.load(x_ptr + tl.program_id(0) * 3 + tl.program_id(1))
    count = 0
    while x != 1:
        x = x // 2
        count += 1
    tl.store(count_ptr + tl.program_id(0) * 3 + tl.program_id(1), count)


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, depth, N: tl.constexpr, BLOCK: tl.constexpr, RELU: tl.constexpr):
    """With RELU the product passes to the vector cores, through flags and a workspace that the compiler adds."""
    lanes = tl.arange(0, BLOCK)
    rows, columns = tl.program_id(0) * BLOCK + lanes, tl.program_id(1) * BLOCK + lanes
    total = tl.zeros([BLOCK, BLOCK], tl.float32)
    for start in range(0, depth, BLOCK):
        a = tl.load(a_ptr + rows[:, None] * depth + (start + lanes)[None, :])
        b = tl.load(b_ptr + (start + lanes)[:, None] * N + columns[None, :])
        total = tl.dot(a, b, total)
    if RELU:
        total = tl.maximum(total, 0.0) * 2
    tl.store(c_ptr + rows[:, None] * N + columns[None, :], total)


@triton.jit
def copy(x_ptr, y_ptr, tasks, BLOCK: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        offsets = tl.cast(task, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y_ptr + offsets, tl.load(x_ptr + offsets))


@triton.jit
def sort(x_ptr, y_ptr, BLOCK: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    tl.store(y_ptr + offsets, tl.sort(tl.load(x_ptr + offsets)))


@triton.jit
def ping_pong(a_ptr, scratch_ptr, out_ptr, rounds, WAIT: tl.constexpr, GUARD: tl.constexpr):
    """The cube hands a product to the vector cores in each round. Without WAIT, it never hears back."""
    offsets = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    for turn in range(rounds):
        if rounds > 0 if GUARD else True:
            a = tl.load(a_ptr + turn * 256 + offsets)
            tl.store(scratch_ptr + turn * 256 + offsets, tl.dot(a, a))
            tl.sync_block_set("cube", "vector", 1)
            tl.sync_block_wait("cube", "vector", 1)
            half = turn * 256 + tl.sub_vec_id().to(tl.int32) * 128 + tl.arange(0, 128)
            tl.store(out_ptr + half, tl.load(scratch_ptr + half) + 1)
            if WAIT:
                tl.sync_block_set("vector", "cube", 2)
                tl.sync_block_wait("vector", "cube", 2)


@triton.jit
def read_by_address(table_ptr, x_ptr, y_ptr):
    """`x_ptr` is not read directly: the table holds an address in it."""
    row = tl.load(table_ptr).to(x_ptr.dtype)
    tl.store(y_ptr + tl.arange(0, 8), tl.load(row + tl.arange(0, 8)))
