"""Tiles of integers are taken as f32. Where that could make different ones equal, they are formed again exactly."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from . import ops
from .axes import Axis
from .kernels import Kernel
from .ops import Op
from .params import Param
from .values import Value, cone

EXACT_IN_F32 = 2**24
_NO_LARGER = (
    ops.WHERE,
    ops.MAXIMUM,
    ops.MINIMUM,
    ops.CLAMP,
    ops.MAX,
    ops.MIN,
    ops.NEG,
    ops.ABS,
    ops.COPY,
    ops.FLOORDIV,
)


def _is_given(value: Value) -> bool:
    return value.is_whole or value.dtype.kind == "index" or value.op is ops.POSITION


def _keeps_integers(value: Value) -> bool:
    return value.op.whole or value.op is ops.COPY


def _leaves(value: Value) -> list[Value] | None:
    """The integers that a value is made of, if it is made of nothing else."""
    parts = cone([value], lambda each: _is_given(each) or not _keeps_integers(each))
    wanted, leaves = {value}, []
    for part in (part for part in reversed(parts) if part in wanted):
        if _is_given(part):
            leaves.append(part)
        elif _keeps_integers(part):
            wanted.update(part.numbers)
        else:
            return None
    return leaves


def is_direct(value: Value) -> bool:
    """Whether integer arithmetic can form each of its elements alone, straight from the kernel's inputs."""
    parts = cone([value])
    direct = all(part.op.form is not ops.Form.LEAF or _is_given(part) for part in parts)
    plain = all(_keeps_integers(part) and part.op is not ops.WHERE for part in parts if part.args and part.axes)
    single = {each for part in parts if part.op is ops.LOOKUP and part.is_whole for each in (part, *part.args)}
    scalars = all(part.op.form is ops.Form.ELEMENTWISE or part in single for part in parts if part.args)
    return direct and plain and scalars and _leaves(value) is not None


def is_integer(value: Value) -> bool:
    """Whether it is made of nothing but integers, by operations that keep them whole."""
    return _leaves(value) is not None


def is_counted(value: Value) -> bool:
    """The same in plain maths, where whatever is computed from integers has an integer type."""
    if value.op is ops.CONSTANT:
        return value.number.is_integer()
    return value.dtype.kind == "index" or value.op in (ops.POSITION, ops.EXTENT)


def magnitude(value: Value) -> float:
    """A bound on a value that is whole at every element, by the limits of the axes. Otherwise infinity."""
    bounds: dict[Value, float] = {}
    for each in cone([value], lambda part: part.op is ops.CARRY):
        operands = [bounds[operand] for operand in each.numbers]
        count = math.prod(axis.at_most for axis in each.over or [each.axis])
        rules = {
            ops.CONSTANT: abs(each.number) if each.number.is_integer() else math.inf,
            **dict.fromkeys((ops.POSITION, ops.EXTENT, ops.LENGTH), count),
            **dict.fromkeys((ops.SUM, ops.CUMSUM), sum(operands) * count),
            **dict.fromkeys((ops.ADD, ops.SUB), sum(operands)),
            **dict.fromkeys(_NO_LARGER, max(operands, default=0)),
            ops.MUL: math.prod(max(operand, 1) for operand in operands),
        }
        bounds[each] = rules.get(each.op, math.inf)
    return bounds[value]


def is_position(value: Value) -> bool:
    """Whether it is whole at every element, and so may be an index."""
    return is_integer(value) or value.op is ops.FLOOR or magnitude(value) <= EXACT_IN_F32


def linear_terms(value: Value) -> dict[Value | None, float]:
    """A sum as its terms, each with its constant factor. None stands for the number 1."""

    def scaled(each: Value, factor: float) -> dict[Value | None, float]:
        return {term: own * factor for term, own in linear_terms(each).items()}

    match value:
        case Value(ops.CONSTANT, number=number):
            return {None: number}
        case Value(ops.NEG | ops.COPY as op, (x,)):
            return scaled(x, -1 if op is ops.NEG else 1)
        case Value(ops.MUL, (x, Value(ops.CONSTANT) as factor)) | Value(ops.MUL, (Value(ops.CONSTANT) as factor, x)):
            return scaled(x, factor.number)
        case Value(ops.ADD | ops.SUB as op, (x, y)):
            first, second = scaled(x, 1), scaled(y, 1 if op is ops.ADD else -1)
            return {term: first.get(term, 0) + second.get(term, 0) for term in first | second}
    return {value: 1}


def as_run(index: Value) -> tuple[Axis, int] | None:
    """The axis and the step of `start + step * position(axis)`, where `start` is one number that is never negative."""

    def is_natural(term: Value | None) -> bool:
        if term is None or term.op in (ops.EXTENT, ops.LENGTH, ops.POSITION):
            return True
        if term.op is ops.CONSTANT:
            return term.number >= 0
        return term.op in (ops.MAXIMUM, ops.MUL) and (any if term.op is ops.MAXIMUM else all)(
            map(is_natural, term.args)
        )

    terms = linear_terms(index)
    moving = [term for term in terms if term and term.axes]
    if len(moving) != 1 or moving[0].op is not ops.POSITION or moving[0].axis.ragged or terms[moving[0]] < 1:
        return None
    natural = all(factor >= 0 and is_natural(term) for term, factor in terms.items())
    return (moving[0].axis, int(terms[moving[0]])) if natural else None


def unstaged(value: Value, made: dict[Value, Value]) -> Value:
    """A copy that belongs to no stage, so that each one forms it for itself."""
    if value.args and value not in made:
        made[value] = replace(value, args=tuple(unstaged(each, made) for each in value.args))
    return made.get(value, value)


def _may_be_large(value: Value) -> bool:
    if value.op is ops.CONSTANT:
        return abs(value.number) >= EXACT_IN_F32
    is_read = value.op in (ops.TENSOR, ops.SCALAR, ops.LOOKUP, ops.DOT)
    return is_read and value.dtype.kind == "index" and value.dtype.widest > 1


def needs_exact(op: Op, args: list[Value]) -> bool:
    """Rounding keeps the order of a large integer and a small one, such as a position, but not of two large ones."""
    if op not in (*ops.COMPARISONS, ops.SUB) or not all(sides := list(map(_leaves, args))):
        return False
    has_tile = any(leaf.axes and leaf.dtype.kind == "index" for side in sides for leaf in side or ())
    return has_tile and all(any(map(_may_be_large, cone(side or ()))) for side in sides)


def exact(value: Value, remake: Callable[[Value, list[Value]], Value], made: dict[Value, Value]) -> Value:
    """The same integers in 64 bits. `remake` gives an operation again, of other operands and as `I64`."""
    if value.is_whole or value.dtype.kind == "index":
        return value
    if value not in made:
        operands = [exact(each, remake, made) for each in value.numbers]
        condition = value.args[: value.op is ops.WHERE]
        made[value] = operands[0] if value.op is ops.COPY else remake(value, [*condition, *operands])
    return made[value]


def scattered(kernel: Kernel, param: Param, at: Sequence[Value]) -> list[Value]:
    """Of the tests of an access's indices, those whose index has axes and is not that of a slice."""

    def is_slice(test: Value) -> bool:
        others = [each for each in at if each is not test]
        rest = {*kernel.lanes(set(param.axes) - {each.axis for each in at}), *(a for each in others for a in each.axes)}
        return bool(as_run(test.args[0])) and test.axes[0] not in rest and test.axis not in kernel.windows

    return [test for test in at if test.axes and not is_slice(test)]


def moving_and_fixed(kernel: Kernel, param: Param, at: Sequence[Value]) -> tuple[list[Axis], list[Axis]]:
    """Of an access by index: the axes along which it is scattered, and the others of its tile."""
    moving = [axis for each in scattered(kernel, param, at) for axis in each.axes]
    own = kernel.lanes(axis for axis in param.axes if all(axis != each.axis for each in at))
    return moving, [*own, *(axis for axis in kernel.indexed_lanes(param, at) if axis not in moving)]
