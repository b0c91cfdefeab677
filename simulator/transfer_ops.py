"""Ops that move data to and from global memory, and the cube's product.

A matrix in L1 or L0C is stored as [column blocks, row blocks, 16, columns per block].
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .core import Core
from .errors import Site
from .memory import DTYPES, View
from .mlir import Op
from .timeline import Step
from .vector_ops import Builder, Instruction

_ATOMICS: dict[str, Callable[..., Any]] = {"add": np.add, "max": np.maximum, "min": np.minimum}


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _load(op: Op, site: Site) -> Instruction:
    pads = op.enum("pad_mode") == "PadValue"
    if op.has("init_out_buffer"):
        raise KeyError("init_out_buffer")

    def execute(core: Core, source: View, target: View, fill: Any = 0, *_: Any) -> None:
        padded = target
        if pads and target.shape and target.strides[-1] == 1:  # the fill reaches the next 32-byte edge only
            unit = 32 // DTYPES[target.element].itemsize
            width = _round_up(target.offset + target.shape[-1], unit) - target.offset if target.shape[-1] else 0
            if all(stride >= width for stride in target.strides[:-1]):
                padded = target.reinterpret(target.offset, (*target.shape[:-1], width), target.strides)
        core.touch("MTE2", site, (source,), (padded,))
        if padded.shape != target.shape:
            padded.assign(fill)
        target.assign(source.array())
        core.transfer("MTE2", source)

    return execute


def _write(op: Op) -> Callable[[View, np.ndarray], None]:
    kind = op.enum("atomic_kind", "none")
    if kind == "none":
        return View.assign
    combine = _ATOMICS[kind]
    return lambda target, values: target.assign(combine(target.array(), values.astype(DTYPES[target.element])))


def _repeats(core: Core, source: View, target: View) -> bool:
    """A tile that the compiler has not split goes to the hidden workspace from both vector cores."""
    if target.allocation not in core.program.workspace.values():
        return False
    inside = all(
        view.allocation.start <= end <= view.allocation.end for view in (source, target) for end in view.span()
    )
    return inside and source.array().tobytes() == target.array().tobytes()


def _store(op: Op, site: Site) -> Instruction:
    write = _write(op)

    def execute(core: Core, source: View, target: View) -> None:
        atomic = write is not View.assign
        core.touch("MTE3", site, (source,), (target,), atomic, repeat=not atomic and _repeats(core, source, target))
        write(target, source.array())
        core.transfer("MTE3", target)

    return execute


def _blocks(matrix: View, rows: int, columns: int) -> View:
    """The part of a blocked matrix that holds its first rows, as [rows, column blocks, columns per block]."""
    width = matrix.shape[3]
    return matrix.reinterpret(matrix.offset, (rows, -(-columns // width), width), (width, matrix.strides[0], 1))


def _read_matrix(blocks: View, columns: int) -> np.ndarray:
    rows, count, width = blocks.shape
    return blocks.array().reshape(rows, count * width)[:, :columns]


def _nd2nz(op: Op, site: Site) -> Instruction:
    if op.has("init_out_buffer"):
        raise KeyError("init_out_buffer")

    def execute(core: Core, source: View, target: View, *_: Any) -> None:
        rows, columns = source.shape
        blocks = _blocks(target, rows, columns)
        core.touch("MTE2", site, (source,), (blocks,))
        values = source.array()
        if short := -columns % blocks.shape[2]:
            values = np.concatenate([values, np.zeros((rows, short), values.dtype)], axis=1)
        blocks.assign(values.reshape(blocks.shape))
        core.transfer("MTE2", source)

    return execute


def _has_unit_flag(op: Op) -> bool:
    """With a unit flag, the hardware hands L0C between M and FIX block by block, and the program has no event."""
    return "unit_flag<ENABLED" in op.attributes


def _fixpipe(op: Op, site: Site) -> Instruction:
    write = _write(op)
    if op.enum("dma_mode", "nz2nd" if op.has("enable_nz2nd") else "") != "nz2nd":
        raise KeyError("a layout other than nz2nd")
    relu = {"NO_RELU": False, "NORMAL_RELU": True}[op.enum("pre_relu", "NO_RELU")]
    unit_flag = _has_unit_flag(op)

    def follow(core: Core, pipe: str) -> None:
        core.record(Step.SET, pipe, "unit flag")
        core.record(Step.WAIT, "FIX", "unit flag")

    def execute(core: Core, source: View, target: View, *_: Any) -> None:
        if unit_flag:
            core.order("M", "FIX")
            follow(core, "MTE1")  # no block is finished before the last slice of K is in L0
        blocks = _blocks(source, *target.shape)
        core.touch("FIX", site, (blocks,), (target,), atomic=write is not View.assign)
        values = _read_matrix(blocks, target.shape[1])
        write(target, np.maximum(values, 0) if relu else values)
        core.transfer("FIX", target)
        if unit_flag:
            follow(core, "M")

    return execute


def _mmad(op: Op, site: Site) -> Instruction:
    a_transposed, b_transposed = op.has("a_transpose"), op.has("b_transpose")
    unit_flag = _has_unit_flag(op)
    if any(op.groups()[8:]):
        raise KeyError("a bias or a conditional unit flag")

    def execute(core: Core, a: View, b: View, init: int, m: int, k: int, n: int, c: View, *sync: int) -> None:
        wait_a, wait_b, release_a, release_b, _, *halves = sync or (-1,) * 7
        for event in (wait_a, wait_b):
            if event >= 0:
                core.wait_event("MTE2", "MTE1", event, site)
        # A block of f32 has 8 columns, so an operand may end before the 16 that the product is rounded up to.
        a_columns, b_columns = max(m, a.shape[0] * a.shape[3]), max(n, b.shape[0] * b.shape[3])
        m, n = c.shape[1] * 16, _round_up(n, 16)  # every row of C is computed, whatever m says
        a_blocks = _blocks(a, k, min(m, a_columns)) if a_transposed else _blocks(a, m, k)
        b_blocks = _blocks(b, n, k) if b_transposed else _blocks(b, k, min(n, b_columns))
        core.touch("MTE1", site, (a_blocks, b_blocks), ())
        core.order("MTE1", "M")
        if unit_flag:
            core.order("FIX", "M")
        c_blocks = _blocks(c, m, n)
        core.touch("M", site, (), (c_blocks,))
        wide = DTYPES[c.element]
        left = _read_matrix(a_blocks, m).astype(wide).T if a_transposed else _read_matrix(a_blocks, k).astype(wide)
        right = _read_matrix(b_blocks, k).astype(wide).T if b_transposed else _read_matrix(b_blocks, n).astype(wide)
        product = left @ right
        if product.shape != (m, n):
            product = np.pad(product, ((0, m - len(left)), (0, n - right.shape[1])), constant_values=np.nan)
        product = product.reshape(c_blocks.shape)
        c_blocks.assign(product if init else c_blocks.array() + product)
        if core.program.timed:
            _time_mmad(core, m, k, n, DTYPES[a.element].itemsize, overlaps_calls=max(halves) >= 0)
        for event in (release_a, release_b):
            if event >= 0:
                core.set_event("MTE1", "MTE2", event, site)

    return execute


def _time_mmad(core: Core, m: int, k: int, n: int, size: int, overlaps_calls: bool) -> None:
    """K is sliced to fit half of L0A and L0B. MTE1 fills one half while M multiplies from the other."""
    chip, loaded, emptied = core.chip, "L0 loaded", "L0 emptied"
    depth = max(chip.l0_bytes // 2 // (max(m, n) * size) // 16 * 16, 16)
    slices = math.ceil(k / depth)
    if not overlaps_calls:
        core.record(Step.SET, "M", emptied)
        core.record(Step.WAIT, "MTE1", emptied)
    for index in range(slices):
        piece = _round_up(min(depth, k - index * depth), {1: 32, 2: 16, 4: 4}[size])
        if index >= 2:
            core.record(Step.WAIT, "MTE1", emptied)
        core.record(Step.WORK, "MTE1", piece * size * (m / chip.l0a_rate + n / chip.l0b_rate))
        core.record(Step.SET, "MTE1", loaded)
        core.record(Step.WAIT, "M", loaded)
        core.record(Step.WORK, "M", m * n * piece / chip.macs[str(size)])
        if index + 2 < slices:
            core.record(Step.SET, "M", emptied)


def scalar_load(op: Op, site: Site) -> Instruction:
    def execute(core: Core, source: View, *indices: int) -> Any:
        element = source.at(*indices)
        core.touch("S", site, (element,), ())
        core.scalar_accesses += element.allocation.memory.space != "gm"
        return element.array().item()

    return execute


def scalar_store(op: Op, site: Site) -> Instruction:
    def execute(core: Core, value: Any, target: View, *indices: int) -> None:
        element = target.at(*indices)
        # Both vector cores put the same scalar in the same slot of the hidden workspace. That does no harm.
        if not (core.sub_block and element.allocation in core.program.workspace.values()):
            core.touch("S", site, (), (element,))
        core.scalar_accesses += 1
        element.assign(value)

    return execute


BUILDERS: dict[str, Builder] = {"load": _load, "store": _store, "nd2nz": _nd2nz, "fixpipe": _fixpipe, "mmadL1": _mmad}
