"""A task walks the hull of a window that moves. The hull depends on the size of a block, and results must not."""

import math
import operator

from ..axes import Axis
from ..errors import SpecError
from ..ir import REDUCTIONS, Kernel, Phase, Role, Value, Walk, Window, cone

MASKING = 1e4  # a constant of this size stands for infinity, as in a mask of -1e9
_KEEPING = ("copy", "rounded", "rename", "max", "min")
_OF_KNOWN = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "not": operator.not_,
    "abs": abs,
    "maximum": max,
    "minimum": min,
    "and": min,
    "or": max,
}


def saturated(number: float) -> float:
    return number if abs(number) < MASKING else number * math.inf


def _outside(value: Value, known: dict[Value, float]) -> float | None:
    """What a value is outside the window, if that follows from what its operands are there."""
    match value.op, [known.get(each) for each in value.args]:
        case "constant", _:
            return saturated(value.detail)
        case "where", [test, first, second] if test is not None:
            return first if test else second
        case "where" | "switch", [*_, first, second]:
            return first if first == second else None
        case "mul" | "dot" | "and", parts if 0 in parts:
            return 0.0
        case "div" | "sum" | "sqrt", [0, *_]:
            return 0.0
        case "exp" | "exp2" | "sigmoid", [part] if part == -math.inf:
            return 0.0
        case op, [part] if op in _KEEPING:
            return part
        case op, parts if op in _OF_KNOWN and None not in parts:
            return float(_OF_KNOWN[op](*parts))  # type: ignore[operator]
        case ("add" | "sub", [part, None]) | ("add", [None, part]) if part and math.isinf(part):
            return part
        case "sub", [None, part] if part and math.isinf(part):
            return -part
        case ("mul" | "div", [part, None]) | ("mul", [None, part]) if part and math.isinf(part):
            return None if all(each.axes for each in value.args) else part  # a number is taken to be a scale
    return None


def values_outside(kernel: Kernel, window: Window) -> dict[Value, float]:
    """The values that are one known number at the positions outside the window."""
    assert window.inside
    known = {window.inside: 0.0}
    for value in cone(kernel.values(), lambda each: each.op == "carry"):
        if value not in known and (number := _outside(value, known)) is not None:
            known[value] = number
    return known


def _is_neutral(kernel: Kernel, term: Value, number: float | None) -> bool:
    """Whether a reduction is the same with and without terms that are this number."""
    if number is None or term.op not in ("max", "min"):
        return number == 0
    sign = 1 if term.op == "max" else -1
    others = [each for user in kernel.values() if term in user.args for each in user.args if each is not term]
    starts = [each.detail.initial for each in others if each.op == "carry"]
    covered = any(start.op == "constant" and sign * start.detail >= sign * number for start in starts)
    return covered or sign * number == -math.inf


def check_moving(kernel: Kernel, axis: Axis, window: Window) -> None:
    assert window.inside
    moving = [each for each in window.inside.axes if each != axis]
    if Walk(axis, blocked=True) not in kernel.loop or any(each in kernel.windows for each in moving):
        problem = f"a window that moves is for the loop over blocks of `{axis.name}`, and follows axes that have none"
        raise SpecError(window.where, problem)
    known = values_outside(kernel, window)
    terms = [value for value in kernel.values() if value.op in ("dot", *REDUCTIONS) and value.detail == axis]
    faults = [(term.where, term.op) for term in terms if not _is_neutral(kernel, term, known.get(term))]
    for store in (store for store in kernel.stores if store.stage.phase is Phase.LOOP):
        if store.value not in known or (store.param.role is Role.SUM and known[store.value]):
            faults.append((store.where, "sum"))
    for where, op in faults:
        neutral = {"max": "-inf", "min": "inf"}.get(op, "0.0")
        raise SpecError(
            where,
            f"the window of `{axis.name}` moves, and these terms may count outside it: "
            f"select them by `where(within({axis.name}), ..., {neutral})`",
        )
