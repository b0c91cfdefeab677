"""Tiles of integers are taken as f32. Where that could make different ones equal, they are formed again exactly."""

from collections.abc import Callable

from ..ir import COMPARISONS, WHOLE_ARITHMETIC, Value, cone

EXACT_IN_F32 = 2**24


def _is_given(value: Value) -> bool:
    return value.is_whole or value.dtype.kind == "index" or value.op == "position"


def _numbers(value: Value) -> tuple[Value, ...]:
    return value.args[value.op == "where" :]


def _leaves(value: Value) -> list[Value] | None:
    """The integers that a value is made of, if it is made of nothing else."""
    parts = cone([value], lambda each: _is_given(each) or each.op not in (*WHOLE_ARITHMETIC, "copy"))
    wanted, leaves = {value}, []
    for part in (part for part in reversed(parts) if part in wanted):
        if _is_given(part):
            leaves.append(part)
        elif part.op in (*WHOLE_ARITHMETIC, "copy"):
            wanted.update(_numbers(part))
        else:
            return None
    return leaves


def _may_be_large(value: Value) -> bool:
    if value.op == "constant":
        return bool(abs(value.detail) >= EXACT_IN_F32)
    return value.op in ("tensor", "scalar") and value.dtype.kind == "index"


def needs_exact(op: str, args: list[Value]) -> bool:
    """Rounding keeps the order of a large integer and a small one, such as a position, but not of two large ones."""
    if op not in (*COMPARISONS, "sub") or not all(sides := list(map(_leaves, args))):
        return False
    has_tile = any(leaf.axes and leaf.dtype.kind == "index" for side in sides for leaf in side or ())
    return has_tile and all(any(map(_may_be_large, cone(side or ()))) for side in sides)


def exact(value: Value, remake: Callable[[Value, list[Value]], Value], made: dict[Value, Value]) -> Value:
    """The same integers in 64 bits. `remake` gives an operation again, of other operands and as `I64`."""
    if value.is_whole or value.dtype.kind == "index":
        return value
    if value not in made:
        operands = [exact(each, remake, made) for each in _numbers(value)]
        made[value] = (
            operands[0] if value.op == "copy" else remake(value, [*value.args[: value.op == "where"], *operands])
        )
    return made[value]
