"""What one vector op of the dump costs: the op library makes it several instructions, or a loop on the scalar unit.

The rules are those of AscendNPU-IR 1.2.0, in `bishengir/lib/Template/lib/Vector`.
A repeat is 256 bytes of one instruction.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..alignment import BLOCK, starts_on_edge, strides_on_edges
from ..chips import Chip
from ..memory import View, element_bits
from ..mlir import Op
from .meter import Meter

REPEAT = 256
LONGEST_STRIDE = 255 * BLOCK  # between the repeats of one instruction
CALL = 4  # scalar instructions for each vector one: the mask's mode, the mask, itself, and the mode again
LOOP = 4  # and for each element of a scalar loop, beside its accesses
_ONE_ROW_A_CALL = ("vcmp", "vsel", "vpow")
_TAKE_A_SCALAR = ("vadd", "vmul", "vmax", "vmin", "vshl", "vshr", "vcmp")
_KINDS = {"vdiv": "divide", "vexp": "exp", "vln": "log", "vsqrt": "sqrt", "vcmp": "compare", "vsel": "select"}
_STEPS = {"vxor": 4, "vpow": 32}


@dataclass
class Cost:
    chip: Chip
    cycles: float = 0.0  # of the vector pipe
    interval: float = 0.0  # what an op that depends on it waits besides
    instructions: float = 0.0
    reads: int = 0  # by the scalar unit, which first waits for the vector pipe
    writes: int = 0
    reads_result: bool = False  # the scalar unit waits for it at the end

    def run(self, kind: str, repeats: float, instructions: float = 1) -> None:
        """A step that depends on the one before."""
        slope, interval = self.chip.vector[kind]
        self.cycles += self.interval + slope * repeats
        self.interval = interval
        self.instructions += CALL * instructions

    def loop(self, elements: int, reads: int = 1, writes: int = 1) -> None:
        self.reads += elements * reads
        self.writes += elements * writes
        self.instructions += elements * LOOP

    def charge(self, meter: Meter) -> None:
        if self.reads or self.writes:
            meter.follow("V", "S")
            meter.access(self.reads, self.writes)
        if self.cycles:  # the pipe starts on the first instruction, and cannot end before the last is issued
            meter.issue(CALL)
            meter.work("V", self.cycles, self.interval)
        if self.instructions > CALL:
            meter.issue(self.instructions - CALL)
            meter.work("V", 0, self.interval)
        if self.reads_result:
            meter.follow("V", "S")
            meter.access(writes=1)


def _rows(view: View) -> tuple[int, int]:
    """How many rows it has, and how many elements in each. A last axis with a stride has rows of one."""
    count = math.prod(view.shape)
    width = view.shape[-1] if view.shape and view.strides[-1] == 1 else 1
    return count // max(width, 1), width


def _sweep(cost: Cost, kind: str, rows: int, width: int, bits: int, stride: int = 0, groups: int = 1) -> None:
    """One pass over a matrix. Repeats go along a row, or down a column of repeats if that is longer."""
    full, tail = divmod(width * bits, 8 * REPEAT)
    down = rows > 1 and stride * bits <= 8 * LONGEST_STRIDE
    instructions = min(rows, full) + bool(tail) if down else rows
    slow = 2 if bits == 16 and kind in ("divide", "exp") else 1
    cost.run(kind, slow * groups * rows * (full + bool(tail)), groups * instructions)


def _pass(cost: Cost, kind: str, view: View, bits: int, by_row: bool = False) -> None:
    rows, width = _rows(view)
    axes = [(size, stride) for size, stride in zip(view.shape, view.strides, strict=True) if size > 1 and stride != 1]
    inner, stride = max(axes, default=(1, 0)) if not by_row else (1, 0)
    _sweep(cost, kind, inner, width, bits, stride, rows // inner)


def _bits(views: Sequence[View]) -> int:
    return max(element_bits(view.element) for view in views)


def _spread_rows(cost: Cost, column: View) -> None:
    """Makes a block of each element. Only a dense column has an instruction for that."""
    count = math.prod(column.shape)
    if count > 1 and column.span()[1] - column.span()[0] == column.bytes:
        cost.run("one tile", math.ceil(count / 8))
    else:
        cost.loop(count, writes=0)
        cost.cycles += (count - 1) * (cost.chip.vector_head + cost.chip.vector["fill"][1])
        cost.run("fill", count, count)


def _elementwise(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    tiles = [view for view in inputs if view]
    columns = [view for view in tiles if view.shape[-1:] == (1,) and out.shape[-1] > 1]
    dense = [view for view in (*tiles, out) if view not in columns]
    if not all(starts_on_edge(view) and strides_on_edges(view) for view in dense):
        return cost.loop(math.prod(out.shape), len(tiles))
    for column in columns:
        _spread_rows(cost, column)
    if name == "vsel" or (len(tiles) < len(inputs) and name not in _TAKE_A_SCALAR):
        cost.run("fill", 1)
    kind = _KINDS.get(name) or ("two tiles" if len(tiles) > 1 else "one tile")
    if name == "vcast":
        kind = "cast from bf16" if tiles[0].element == "bf16" else "cast"
    wraps = op.enum("round_mode") == "truncwithoverflow"
    for _ in range(_STEPS.get(name, 1)):
        _pass(cost, "pack" if wraps else kind, out, _bits([*tiles, out]), name in _ONE_ROW_A_CALL)


def _copy(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    views = [*filter(None, inputs), out]
    if not all(map(starts_on_edge, views)):
        return cost.loop(math.prod(out.shape))
    if all(map(strides_on_edges, views)) and _rows(views[0])[1] == _rows(out)[1]:
        return _pass(cost, "fill", out, _bits(views))
    if strides_on_edges(views[0]) and out.span()[1] - out.span()[0] == out.bytes and _bits(views) in (16, 32):
        return _pass(cost, "pack", views[0], _bits(views))
    cost.loop(math.prod(out.shape))


def _broadcast(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    (source,) = inputs
    if not starts_on_edge(out) or (source and not starts_on_edge(source) and math.prod(source.shape) > 1):
        return cost.loop(math.prod(out.shape), bool(source))
    if source and source.shape[-1] == 1:
        _spread_rows(cost, source)
    _pass(cost, "fill", out, _bits([out]))
    if not strides_on_edges(out):
        _pass(cost, "pack", out, _bits([out]))


def _reduce(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    """Halves the axis until one repeat is left, which one instruction folds if the elements are floats."""
    source, axis = inputs[0], op.integers("reduce_dims")[0]
    assert source
    bits, length = _bits([source]), source.shape[axis]
    others, width = math.prod(source.shape) // length, _rows(source)[1]
    is_last = axis == len(source.shape) - 1 and width > 1
    is_packed = is_last and length * bits <= 8 * BLOCK and op.enum("arith") == "sum"
    if not starts_on_edge(source) or not (strides_on_edges(source) or is_packed):
        return cost.loop(math.prod(source.shape), writes=0)
    if is_packed and source.span()[1] - source.span()[0] == source.bytes:
        return _sweep(cost, "two tiles", 1, others * length, bits)
    if "with_index" in op.enum("arith") and is_last:
        cost.loop(others * math.ceil(length * bits / (8 * REPEAT)))
        return _sweep(cost, "sum a repeat", others, length, bits, stride=8 * LONGEST_STRIDE)
    folds = is_last and "f" in source.element and op.enum("arith") in ("sum", "max", "min")
    while length > (8 * REPEAT // bits if folds else 8 * BLOCK // bits if is_last else 1):
        half, length = length // 2, length - length // 2
        if is_last:
            _sweep(cost, "two tiles", others, half, bits, source.shape[-1])
        else:
            _sweep(cost, "two tiles", half, width, bits, source.strides[axis], others // width)
    if folds:
        cost.run("sum a repeat", others, 1 if out.span()[1] - out.span()[0] == out.bytes else others)
        cost.reads_result = others == 1 and op.enum("arith") != "sum"
    elif is_last:
        cost.loop(others * length, writes=0)


def _scan(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    length, (rows, width) = out.shape[op.integers("cum_dims")[0]], _rows(out)
    for _ in range(length):
        _sweep(cost, "two tiles", max(rows // length, 1), width, _bits([out]))


def _arange(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    """The scalar unit writes one block, and the vector unit doubles it. That works for a dense row only."""
    count, bits = math.prod(out.shape), _bits([out])
    done = count if out.strides != (1,) or bits == 64 else min(count, 8 * BLOCK // bits)
    cost.loop(done, reads=0)
    while done < count:
        _sweep(cost, "one tile", 1, min(done, count - done), bits)
        done *= 2


def _transpose(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    source, order = inputs[0], op.integers("permutation")
    assert source
    if not all(starts_on_edge(view) and strides_on_edges(view) for view in (source, out)):
        return cost.loop(math.prod(out.shape))
    if order[-1] == len(order) - 1:
        return _pass(cost, "fill", out, _bits([out]))
    # Each instruction turns a strip of 16 rows, and first needs 32 addresses in registers.
    strips = math.prod(out.shape) // max(out.shape[-1], source.shape[-1]) / 16
    cost.run("transpose", out.bytes / REPEAT, math.ceil(strips) * 32 / CALL)


def _gather(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    _pass(cost, "pack" if name == "vdeinterleave" else "gather", out, _bits([out]), by_row=True)


def _sort(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    """Sorts runs of 32 with their indices, merges four runs at a time, and drops the indices."""
    rows, width = _rows(out)
    for _ in range(rows):
        _sweep(cost, "sort", 1, width, 64)
        for _ in range(math.ceil(math.log(max(width / 32, 1), 4))):
            _sweep(cost, "merge", 1, width, 64)
        _sweep(cost, "pack", 1, width, 64)


def _by_scalar(cost: Cost, op: Op, name: str, inputs: Sequence[View | None], out: View) -> None:
    cost.loop(math.prod(out.shape))


_RULES: dict[str, Callable[[Cost, Op, str, Sequence[View | None], View], None]] = {
    "copy": _copy,
    "vbrc": _broadcast,
    "vreduce": _reduce,
    "vcumsum": _scan,
    "vcumprod": _scan,
    "varange": _arange,
    "vtranspose": _transpose,
    "vgather": _gather,
    "vinterleave": _gather,
    "vdeinterleave": _gather,
    "vsort": _sort,
    "vflip": _by_scalar,
}


def vector_cost(chip: Chip, op: Op, inputs: Sequence[View | None], out: View) -> Cost:
    """An input is None where it is a scalar."""
    cost, name = Cost(chip), op.name.rpartition(".")[2]
    if all(min(view.shape, default=1) > 0 for view in (*inputs, out) if view):
        _RULES.get(name, _elementwise)(cost, op, name, inputs, out)
    return cost
