"""Tiles of integers are taken as f32. Where that could make different ones equal, they are formed again exactly."""

from collections.abc import Callable
from dataclasses import replace

from ..graph import Value, cone, ops
from ..graph.ops import Op

EXACT_IN_F32 = 2**24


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


def is_integer(value: Value) -> bool:
    """Whether integer arithmetic can form each of its elements alone, straight from the kernel's inputs."""
    parts = cone([value])
    direct = all(part.op.form is not ops.Form.LEAF or _is_given(part) for part in parts)
    plain = all(_keeps_integers(part) and part.op is not ops.WHERE for part in parts if part.args and part.axes)
    scalars = all(part.op.form is ops.Form.ELEMENTWISE for part in parts if part.args)
    return direct and plain and scalars and _leaves(value) is not None


def unstaged(value: Value, made: dict[Value, Value]) -> Value:
    """A copy that belongs to no stage, so that each one forms it for itself."""
    if value.args and value not in made:
        made[value] = replace(value, args=tuple(unstaged(each, made) for each in value.args))
    return made.get(value, value)


def _may_be_large(value: Value) -> bool:
    if value.op is ops.CONSTANT:
        return abs(value.number) >= EXACT_IN_F32
    return value.op in (ops.TENSOR, ops.SCALAR) and value.dtype.kind == "index"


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
