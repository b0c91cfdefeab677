"""Ops that move data to and from global memory, and the cube's product.

A matrix in L1 or L0C is stored as [column blocks, row blocks, 16, columns per block].
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from .alignment import starts_on_edge, strides_on_edges
from .clock import transfer_costs
from .core import Core
from .errors import Misaligned, Site
from .memory import DTYPES, View
from .mlir import Op
from .vector_ops import Builder, Instruction

_ATOMICS: dict[str, Callable[..., Any]] = {"add": np.add, "max": np.maximum, "min": np.minimum}


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def _move(core: Core, route: str, outer: View, inner: View | None = None, atomic: bool = False) -> None:
    if core.program.timed:
        transfer_costs.transfer(core.meter, route, outer, inner, atomic)


def _load(op: Op, site: Site) -> Instruction:
    pads, pads_left = op.enum("pad_mode") == "PadValue", bool(op.groups()[3])
    if op.has("init_out_buffer"):
        raise KeyError("init_out_buffer")

    def execute(core: Core, source: View, target: View, fill: Any = 0, left: int = 0, *_: Any) -> None:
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
        if target.allocation.memory.space != "ub":
            _move(core, "to L1", source)
        else:  # the op library starts where the padding on the left does
            _move(
                core,
                "to UB",
                source,
                target.reinterpret(target.offset - left * pads_left, target.shape, target.strides),
            )

    return execute


def _write(op: Op) -> Callable[[View, np.ndarray], None]:
    kind = op.enum("atomic_kind", "none")
    if kind == "none":
        return View.assign
    combine = _ATOMICS[kind]
    return lambda target, values: target.assign(combine(target.array(), values.astype(DTYPES[target.element])))


def _repeats(values: Any, target: View) -> bool:
    """A tile that the compiler has not split is stored by both vector cores."""
    return np.asarray(values, DTYPES[target.element]).tobytes() == target.array().tobytes()


def _store(op: Op, site: Site) -> Instruction:
    write = _write(op)
    atomic, adds = write is not View.assign, op.enum("atomic_kind", "none") == "add"

    def execute(core: Core, source: View, target: View) -> None:
        if adds and core.number:
            core.program.note_add(core.number, site, target)
        core.touch("MTE3", site, (source,), (target,), atomic, lambda: not atomic and _repeats(source.array(), target))
        if atomic and source.bytes and not (starts_on_edge(source) and strides_on_edges(source)):
            problem = (
                f"the op library drops this atomic update: its rows in {source.allocation.name} are off 32-byte edges"
            )
            raise Misaligned(core.program.kernel, site, problem)
        write(target, source.array())
        _move(core, "from UB", target, source, atomic)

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
        _move(core, "to L1", source)

    return execute


def _nz2nd(op: Op, site: Site) -> Instruction:
    """The compiler uses it to print a product's operand."""

    def execute(core: Core, source: View, target: View) -> None:
        blocks = _blocks(source, *target.shape)
        core.barrier("ALL")  # as the op library does
        core.touch("MTE3", site, (blocks,), (target,))
        target.assign(_read_matrix(blocks, target.shape[1]))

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

    def execute(core: Core, source: View, target: View, *_: Any) -> None:
        if unit_flag:
            core.order("M", "FIX")
            core.meter.follow("MTE1", "FIX")  # no block is finished before the last slice of K is in L0
        blocks = _blocks(source, *target.shape)
        core.touch("FIX", site, (blocks,), (target,), atomic=write is not View.assign)
        values = _read_matrix(blocks, target.shape[1])
        write(target, np.maximum(values, 0) if relu else values)
        _move(core, "from L0C", target)
        if unit_flag:
            core.meter.follow("M", "FIX")

    return execute


def _mmad(op: Op, site: Site) -> Instruction:
    a_transposed, b_transposed = op.has("a_transpose"), op.has("b_transpose")
    unit_flag = _has_unit_flag(op)
    syncs, has_bias = len(op.groups()[7]), bool(op.groups()[9])
    if op.has("enable_HF32"):  # the front end misspells `input_precision`, so no back end turns this on
        raise KeyError("HF32")

    def execute(core: Core, a: View, b: View, init: int, m: int, k: int, n: int, c: View, *rest: Any) -> None:
        wait_a, wait_b, release_a, release_b, _, *halves = rest[:syncs] or (-1,) * 7
        bias = rest[-1:] if has_bias and init else ()
        for event in (wait_a, wait_b):
            if event >= 0:
                core.wait_event("MTE2", "MTE1", event, site)
        # A block of f32 has 8 columns, so an operand may end before the 16 that the product is rounded up to.
        a_columns, b_columns = max(m, a.shape[0] * a.shape[3]), max(n, b.shape[0] * b.shape[3])
        m, n = c.shape[1] * 16, _round_up(n, 16)  # every row of C is computed, whatever m says
        a_blocks = _blocks(a, k, min(m, a_columns)) if a_transposed else _blocks(a, m, k)
        b_blocks = _blocks(b, n, k) if b_transposed else _blocks(b, k, min(n, b_columns))
        core.touch("MTE1", site, (a_blocks, b_blocks, *bias), ())
        core.order("MTE1", "M")
        if unit_flag:
            core.order("FIX", "M")
        c_blocks = _blocks(c, m, n)
        core.touch("M", site, (), (c_blocks,))
        wide = DTYPES[c.element]
        left = _read_matrix(a_blocks, m).astype(wide).T if a_transposed else _read_matrix(a_blocks, k).astype(wide)
        right = _read_matrix(b_blocks, k).astype(wide).T if b_transposed else _read_matrix(b_blocks, n).astype(wide)
        product = left @ right
        for row in bias:
            values = row.array().ravel()[: product.shape[1]]
            product[:, : len(values)] += values.astype(wide)
        if product.shape != (m, n):
            product = np.pad(product, ((0, m - len(left)), (0, n - right.shape[1])), constant_values=np.nan)
        product = product.reshape(c_blocks.shape)
        c_blocks.assign(product if init else c_blocks.array() + product)
        if core.program.timed:
            transfer_costs.product(core.meter, m, k, n, DTYPES[a.element].itemsize, max(halves) >= 0)
        for event in (release_a, release_b):
            if event >= 0:
                core.set_event("MTE1", "MTE2", event, site)

    return execute


def scalar_load(op: Op, site: Site) -> Instruction:
    def execute(core: Core, source: View, *indices: int) -> Any:
        element = source.at(*indices)
        core.touch("S", site, (element,), ())
        transfer_costs.scalar_access(core.meter, element, stores=False)
        return element.array().item()

    return execute


def scalar_store(op: Op, site: Site) -> Instruction:
    def execute(core: Core, value: Any, target: View, *indices: int) -> None:
        element = target.at(*indices)
        # Both vector cores put the same scalar in the same slot of the hidden workspace. That does no harm.
        if not (core.sub_block and element.allocation in core.program.workspace.values()):
            core.touch("S", site, (), (element,), repeats=lambda: _repeats(value, element))
        transfer_costs.scalar_access(core.meter, element, stores=True)
        element.assign(value)

    return execute


BUILDERS: dict[str, Builder] = {
    "load": _load,
    "store": _store,
    "nd2nz": _nd2nz,
    "nz2nd": _nz2nd,
    "fixpipe": _fixpipe,
    "mmadL1": _mmad,
}
