"""The vector unit's ops. Each builder turns one op of the IR into a function of a core and the op's operands."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from . import alignment
from .casts import convert
from .clock.vector_costs import REPEAT, Cost, vector_cost
from .core import Core
from .errors import Misaligned, Site
from .memory import DTYPES, POISON, View
from .mlir import Op, memref_type

Instruction = Callable[..., Any]
Builder = Callable[[Op, Site], Instruction]


def _divide(a: np.ndarray, b: Any) -> np.ndarray:
    return a / b if np.result_type(a, b).kind == "f" else (a - np.fmod(a, b)) // b


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "vadd": np.add,
    "vsub": np.subtract,
    "vmul": np.multiply,
    "vdiv": _divide,
    "vmod": np.fmod,
    "vmax": np.maximum,
    "vmin": np.minimum,
    "vpow": np.power,
    "vabs": np.abs,
    "vexp": np.exp,
    "vln": np.log,
    "vsqrt": np.sqrt,
    "vrsqrt": lambda x: 1 / np.sqrt(x),
    "vrec": np.reciprocal,
    "vrelu": lambda x: np.maximum(x, 0),
    "vtanh": np.tanh,
    "vsin": np.sin,
    "vcos": np.cos,
    "verf": np.vectorize(math.erf),
    "vand": np.bitwise_and,
    "vor": np.bitwise_or,
    "vxor": np.bitwise_xor,
    "vnot": np.invert,
    "vshl": np.left_shift,
    "vshr": np.right_shift,
    "vsel": np.where,
}
_BITWISE = ("vand", "vor", "vxor", "vnot")
_COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_REDUCTIONS = {
    "sum": np.add,
    "prod": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
    "any": np.logical_or,
    "all": np.logical_and,
    "xori": np.bitwise_xor,
    "ori": np.bitwise_or,
    "andi": np.bitwise_and,
}


def _instruction(op: Op, site: Site, compute: Callable[..., Any], inputs: int, outputs: int = 1) -> Instruction:
    """Operands are inputs, outputs, then scratch. Buffers overlap on purpose, so inputs are read first."""
    name = op.name.rpartition(".")[2]
    costs: dict[Any, Cost] = {}  # by where the operands lie, which also settles whether they are aligned

    def plan(core: Core, operands: tuple[Any, ...]) -> Cost:
        views = [item if isinstance(item, View) else None for item in operands[: inputs + outputs]]
        if view := alignment.traps(name, core.program.backend, list(filter(None, views))):
            place = f"byte {view.span()[0]} of UB, in {view.allocation.name}"
            problem = f"`{name}` needs its operands on 32-byte edges, and one starts at {place}"
            raise Misaligned(core.program.kernel, site, problem)
        return vector_cost(core.chip, op, views[:inputs], operands[inputs])

    def execute(core: Core, *operands: Any) -> None:
        reads = [operand for operand in operands[:inputs] if isinstance(operand, View)]
        writes = [operand for operand in operands[inputs:] if isinstance(operand, View)]
        core.touch("V", site, reads, writes)
        layout = (*[(view.offset % REPEAT, view.shape, view.strides) for view in (*reads, writes[0])],)
        cost = costs.get(layout) or costs.setdefault(layout, plan(core, operands))
        results = compute(*[item.array() if isinstance(item, View) else item for item in operands[:inputs]])
        for scratch in writes[outputs:]:
            low, high = scratch.span()
            scratch.allocation.memory.data[low:high] = POISON
        for target, result in zip(writes, results if outputs > 1 else [results], strict=False):
            target.assign(result)
        if core.program.timed:
            cost.charge(core.meter)

    return execute


def _element(kind: str) -> str:
    return memref_type(kind).element if kind.startswith("memref") else kind


def _typed(op: Op, function: Callable[..., Any], inputs: int) -> Callable[..., Any]:
    """Give scalar operands the type that the IR says, and apply an operand's implicit transpose."""
    dtypes = [DTYPES.get(_element(kind)) for kind in op.operand_types[:inputs]]
    order = op.integers("transpose")

    def compute(*values: Any) -> Any:
        result = function(*[np.asarray(value, dtype) for value, dtype in zip(values, dtypes, strict=True)])
        return result.transpose(order) if order else result

    return compute


def _elementwise(op: Op, site: Site) -> Instruction:
    name, inputs = op.name.rpartition(".")[2], len(op.groups()[0])
    function = _COMPARISONS[op.enum("compare_mode", "eq")] if name == "vcmp" else _ELEMENTWISE[name]
    if name in _BITWISE and "f" in (element := _element(op.operand_types[0])):
        dtype, on_bits = DTYPES[element], function

        def function(*values: np.ndarray) -> np.ndarray:  # type: ignore[misc]
            return np.asarray(on_bits(*[value.view(f"i{dtype.itemsize}") for value in values])).view(dtype)

    return _instruction(op, site, _typed(op, function, inputs), inputs)


def _cast(op: Op, site: Site) -> Instruction:
    source, target = map(_element, op.operand_types[:2])
    mode, unsigned = op.enum("round_mode", "rint"), op.enum("cast") == "cast_unsigned"
    return _instruction(op, site, _typed(op, lambda value: convert(value, source, target, mode, unsigned), 1), 1)


def _reduce(op: Op, site: Site) -> Instruction:
    kind, axes = op.enum("arith"), tuple(op.integers("reduce_dims"))
    if "with_index" not in kind:
        function = _REDUCTIONS[kind]
        return _instruction(op, site, lambda x: function.reduce(x, axis=axes, keepdims=True), 1)
    search = np.argmax if kind.startswith("max") else np.argmin

    def with_index(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if kind.endswith("right"):
            index = x.shape[axes[0]] - 1 - search(np.flip(x, axes), axis=axes[0], keepdims=True)
        else:
            index = search(x, axis=axes[0], keepdims=True)
        return np.take_along_axis(x, index, axes[0]), index

    return _instruction(op, site, with_index, 1, outputs=2)


def _scan(op: Op, site: Site) -> Instruction:
    function = np.cumsum if op.name.endswith("sum") else np.cumprod
    axis = op.integers("cum_dims")[0]
    if op.has("reverse"):
        return _instruction(op, site, lambda x: np.flip(function(np.flip(x, axis), axis), axis), 1)
    return _instruction(op, site, lambda x: function(x, axis), 1)


def _broadcast(op: Op, site: Site) -> Instruction:
    if memref_type(op.operand_types[1]).space == "ub":
        return _instruction(op, site, lambda x: np.array(x), 1)

    def fill_l1(core: Core, value: Any, target: View) -> None:
        core.touch("MTE2", site, (), (target,))
        target.assign(value)
        core.meter.work("MTE2", target.bytes / REPEAT, core.chip.latency["MTE1"])

    return fill_l1


def _arange(op: Op, site: Site) -> Instruction:
    has_offset = bool(op.groups()[1])

    def count(shape: tuple[int, ...], offset: int, *strides: int) -> np.ndarray:
        return (
            reduce(np.add.outer, [np.arange(size) * step for size, step in zip(shape, strides, strict=True)]) + offset
        )

    fill = _instruction(op, site, np.asarray, 1)
    return lambda core, target, *rest: fill(core, count(target.shape, *(rest if has_offset else (0, *rest))), target)


def _copy(op: Op, site: Site) -> Instruction:
    return _instruction(op, site, np.array, 1)


def _transpose(op: Op, site: Site) -> Instruction:
    order = op.integers("permutation")
    return _instruction(op, site, lambda x: x.transpose(order).copy(), 1)


def _deinterleave(op: Op, site: Site) -> Instruction:
    """Takes every n-th element of the last axis. To pack a strided load, the source's stride already does that."""
    if memref_type(op.operand_types[0]).shape == memref_type(op.operand_types[1]).shape:
        return _copy(op, site)
    channels, mode = op.integer("channel_num") or 2, op.enum("index_mode", "ALL_CHANNELS")
    if mode == "ALL_CHANNELS":
        return _instruction(op, site, lambda x: [x[..., i::channels].copy() for i in range(channels)], 1, channels)
    first = {"CHANNEL_0": 0, "CHANNEL_1": 1}[mode]
    return _instruction(op, site, lambda x: x[..., first::channels].copy(), 1)


def _interleave(op: Op, site: Site) -> Instruction:
    return _instruction(op, site, lambda *xs: np.stack(xs, -1).reshape(*xs[0].shape[:-1], -1), len(op.groups()[0]))


def _gather(op: Op, site: Site) -> Instruction:
    return _instruction(op, site, lambda x, index: np.take_along_axis(x, index.clip(0, x.shape[-1] - 1), -1), 2)


def _sort(op: Op, site: Site) -> Instruction:
    axis, outputs = op.integer("sort_axis"), len(op.groups()[1])

    def sort(x: np.ndarray) -> Any:
        order = np.argsort(-x if op.has("descending") else x, -1 if axis is None else axis, kind="stable")
        values = np.take_along_axis(x, order, -1 if axis is None else axis)
        return (values, order) if outputs > 1 else values

    return _instruction(op, site, sort, 1, outputs)


def _flip(op: Op, site: Site) -> Instruction:
    axis = op.integer("flip_axis")
    return _instruction(op, site, lambda x: np.flip(x, -1 if axis is None else axis).copy(), 1)


def _multiply_wide(op: Op, site: Site) -> Instruction:
    """The low half of each product, then the high half."""

    def halves(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        kind = f"{'u' if op.name.endswith('ui') else 'i'}{a.itemsize}"
        product = a.view(kind).astype(kind[0] + "8") * b.view(kind)
        return product.astype(a.dtype), (product >> 8 * a.itemsize).astype(a.dtype)

    return _instruction(op, site, halves, 2, outputs=2)


BUILDERS: dict[str, Builder] = {
    **dict.fromkeys([*_ELEMENTWISE, "vcmp"], _elementwise),
    "vcast": _cast,
    "vreduce": _reduce,
    "vcumsum": _scan,
    "vcumprod": _scan,
    "vbrc": _broadcast,
    "varange": _arange,
    "copy": _copy,
    "vtranspose": _transpose,
    "vgather": _gather,
    "vinterleave": _interleave,
    "vdeinterleave": _deinterleave,
    "vsort": _sort,
    "vflip": _flip,
    **dict.fromkeys(("vmulext", "vmulextui", "vmulextended"), _multiply_wide),
}
