"""A task walks the hull of a window that moves. The hull depends on the size of a block, and results must not."""

import math
import operator

from ..errors import SpecError
from . import ops
from .axes import Axis
from .kernels import Kernel, Phase, Walk, Window
from .params import Role
from .values import Value, cone

MASKING = 1e4  # a constant of this size stands for infinity, as in a mask of -1e9
_KEEPING = (ops.COPY, ops.DETACH, ops.ROUNDED, ops.RENAME, ops.MAX, ops.MIN)
_OF_KNOWN = {
    ops.ADD: operator.add,
    ops.SUB: operator.sub,
    ops.MUL: operator.mul,
    ops.NEG: operator.neg,
    ops.NOT: operator.not_,
    ops.ABS: abs,
    ops.MAXIMUM: max,
    ops.MINIMUM: min,
    ops.AND: min,
    ops.OR: max,
}


def saturated(number: float) -> float:
    return number if abs(number) < MASKING else number * math.inf


def known_outside(value: Value, known: dict[Value, float], exactly: bool = False) -> float | None:
    """What a value is outside the window, if that follows from what its operands are there."""
    match value.op, [known.get(each) for each in value.args]:
        case ops.CONSTANT, _:
            return saturated(value.number)
        case ops.WHERE, [test, first, second] if test is not None:
            return first if test else second
        case ops.WHERE | ops.SWITCH, [*_, first, second]:
            return first if first == second else None
        case ops.MUL | ops.DOT | ops.AND, parts if 0 in parts:
            return 0.0
        case ops.DIV | ops.SUM | ops.SQRT | ops.SIN | ops.ERF, [0, *_]:
            return 0.0
        case ops.EXP | ops.EXP2 | ops.SIGMOID, [part] if part == -math.inf:
            return 0.0
        case op, [part] if op in _KEEPING:
            return part
        case op, parts if op in _OF_KNOWN and None not in parts:
            return float(_OF_KNOWN[op](*parts))  # type: ignore[operator]
        case (ops.ADD | ops.SUB, [part, None]) | (ops.ADD, [None, part]) if part and math.isinf(part):
            return part
        case ops.SUB, [None, part] if part and math.isinf(part):
            return -part
        case (ops.MUL | ops.DIV, [part, None]) | (ops.MUL, [None, part]) if part and math.isinf(part):
            return None if exactly or all(each.axes for each in value.args) else part  # a number is taken to be a scale
    return None


def values_outside(kernel: Kernel, window: Window) -> dict[Value, float]:
    """The values that are one known number at the positions outside the window."""
    assert window.inside
    known = {window.inside: 0.0}
    for value in cone(kernel.values, lambda each: each.op is ops.CARRY):
        if value not in known and (number := known_outside(value, known)) is not None:
            known[value] = number
    return known


def _is_neutral(kernel: Kernel, term: Value, number: float | None) -> bool:
    """Whether a reduction is the same with and without terms that are this number."""
    if number is None or term.op not in (ops.MAX, ops.MIN):
        return number == 0
    sign = 1 if term.op is ops.MAX else -1
    others = [each for user in kernel.values if term in user.args for each in user.args if each is not term]
    starts = [each.carry.initial for each in others if each.op is ops.CARRY]
    covered = any(start.op is ops.CONSTANT and sign * start.number >= sign * number for start in starts)
    return covered or sign * number == -math.inf


def check_moving(kernel: Kernel, axis: Axis, window: Window) -> None:
    assert window.inside
    moving = [each for each in window.inside.axes if each != axis]
    if Walk(axis, blocked=True) not in kernel.loop or any(each in kernel.windows for each in moving):
        problem = f"a window that moves is for the loop over blocks of `{axis.name}`, and follows axes that have none"
        raise SpecError(window.where, problem)
    known = values_outside(kernel, window)
    terms = [value for value in kernel.values if value.reduces and value.axis == axis]
    faults = [(term.where, term.op) for term in terms if not _is_neutral(kernel, term, known.get(term))]
    for store in (store for store in kernel.stores if store.stage.phase is Phase.LOOP):
        if store.value not in known or (store.param.role is Role.SUM and known[store.value]):
            faults.append((store.where, ops.SUM))
    for where, op in faults:
        raise SpecError(
            where,
            f"the window of `{axis.name}` moves, and these terms may count outside it: "
            f"select them by `where(within({axis.name}), ..., {op.identity})`",
        )
