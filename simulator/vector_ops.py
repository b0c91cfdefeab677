"""The vector unit's ops. Each builder turns one op of the IR into a function of a core and the op's operands."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .core import Core
from .errors import Site
from .memory import DTYPES, POISON, View
from .mlir import Op, memref_type
from .timeline import Step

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
_ROUNDINGS: dict[str, Callable[..., Any]] = {
    "rint": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "truncwithoverflow": np.trunc,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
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

    def execute(core: Core, *operands: Any) -> None:
        reads = [operand for operand in operands[:inputs] if isinstance(operand, View)]
        writes = [operand for operand in operands[inputs:] if isinstance(operand, View)]
        core.touch("V", site, reads, writes)
        results = compute(*[item.array() if isinstance(item, View) else item for item in operands[:inputs]])
        for scratch in writes[outputs:]:
            low, high = scratch.span()
            scratch.allocation.memory.data[low:high] = POISON
        for target, result in zip(writes, results if outputs > 1 else [results], strict=False):
            target.assign(result)
        if core.program.timed:
            passes = math.ceil(max(view.bytes for view in (*reads, writes[0])) / core.chip.vector_bytes)
            core.record(Step.WORK, "V", passes * core.chip.vector_cost.get(name, 1))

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
    mode = op.enum("round_mode", "rint")
    narrows = "f" in source and "f" in target and source != target
    if narrows and mode != "rint" and DTYPES[target].itemsize < DTYPES[source].itemsize:
        raise KeyError(f"round_mode {mode}")
    rounding = _ROUNDINGS[mode] if "f" in source and not narrows else None
    unsigned = op.enum("cast") == "cast_unsigned" and source not in ("i1", "f16", "bf16", "f32")

    def convert(value: np.ndarray) -> np.ndarray:
        if unsigned:
            value = value.view(f"u{value.itemsize}")
        return (rounding(value.astype(np.float32)) if rounding else value).astype(DTYPES[target])

    return _instruction(op, site, _typed(op, convert, 1), 1)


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
        core.record(Step.WORK, "MTE2", target.bytes / core.chip.vector_bytes)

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
}
