"""Finds the window of a loop in the masks of its terms, so that it skips the blocks in which nothing counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

from ..graph import Axis, Phase, Value, cone, ops
from ..graph.integers import is_counted, linear_terms
from ..graph.moving import known_outside
from .algebra import Algebra
from .nodes import ROWS, SCATTER, WEIGHT
from .shapes import Shape


@dataclass(frozen=True)
class Found:
    axis: Axis
    first: Value
    end: Value
    mask: Value
    holds: bool  # what the mask is where terms count: within the window, and where the `rest` hold too
    rest: tuple[Value, ...]
    moves: bool


def _conjuncts(test: Value, holds: bool = True) -> Iterator[tuple[Value, bool]]:
    if test.op is (ops.AND if holds else ops.OR) or test.op is ops.NOT:
        for each in test.args:
            yield from _conjuncts(each, holds != (test.op is ops.NOT))
    else:
        yield test, holds


def _bound(algebra: Algebra, shape: Shape, axis: Axis, test: Value, holds: bool) -> tuple[bool, Value] | None:
    """Whether a comparison gives the end or the first, and that bound."""
    if test.op not in (ops.LT, ops.LE, ops.GT, ops.GE) or not all(map(is_counted, test.args)):
        return None
    terms = linear_terms(algebra.apply(ops.SUB, *test.args))
    own = terms.pop(algebra.position(axis), 0)
    if abs(own) != 1 or not all(_is_at_hand(shape, term) for term in terms if term):
        return None
    is_end = ((test.op in (ops.LT, ops.LE)) == holds) == (own > 0)
    beyond = ((test.op in (ops.LE, ops.GE)) == holds) == is_end
    number = beyond - own * terms.pop(None, 0)
    signed = sorted(((-own * factor, term) for term, factor in terms.items() if term and factor), key=lambda x: -x[0])
    bound = algebra.value(0.0)
    for factor, term in (*signed, (number, algebra.value(1.0))):
        bound = algebra.apply(ops.ADD if factor > 0 else ops.SUB, bound, algebra.apply(ops.MUL, term, abs(factor)))
    return is_end, bound


def _is_at_hand(shape: Shape, term: Value) -> bool:
    """Whether a task knows it from its start: as one number, or as the positions of its block."""
    singles = shape.singles & shape.flow.tasks
    if term.op is ops.POSITION:
        return term.axis in shape.flow.tasks
    kinds = (ops.Form.LEAF, ops.Form.ELEMENTWISE)
    parts = cone([term])
    plain = all(each.op.form in kinds and each not in shape.group.leaves and is_counted(each) for each in parts)
    return plain and singles.issuperset(term.axes)


def _is_neutral(shape: Shape, known: dict[Value, float]) -> bool:
    group, flow = shape.group, shape.flow
    for value in (value for value in group.values if group.operands(value)):
        if value.op is WEIGHT:
            known |= {value: 0.0} if known.get(value.args[0]) == -float("inf") else {}
        elif (number := known_outside(value, known, exactly=True)) is not None and value not in known:
            known[value] = number
    stepped = [
        write for write in group.writes if flow.states[write.value].phase is Phase.LOOP or write.axes & flow.loop
    ]
    terms = [each for each in group.having(ops.DOT, *ops.REDUCTIONS) if each.axis in flow.loop]
    written = all(write.root in flow.added and known.get(write.value) == 0 for write in stepped)
    return written and all(known.get(each) == each.op.identity for each in terms)


def window_of(algebra: Algebra, shape: Shape) -> Found | None:
    group = shape.group
    indexed = {each.axis for each in group.having(ROWS, SCATTER, ops.WITHIN)}
    axes = [walk.axis for walk in shape.loop if walk.blocked and walk.axis not in indexed]
    masks = [(each.args[0], holds) for each in group.having(ops.WHERE) for holds in (True, False)]
    for axis, (mask, holds) in ((axis, mask) for axis in axes for mask in masks):
        bounds = {pair: bound for pair in _conjuncts(mask, holds) if (bound := _bound(algebra, shape, axis, *pair))}
        constants = {each: each.number for each in group.having(ops.CONSTANT)}
        if not bounds or axis.at_most > 2**24 or not _is_neutral(shape, constants | {mask: float(not holds)}):
            continue
        first, end = (
            reduce(
                lambda x, y: algebra.apply(op, x, y), [b for side, b in bounds.values() if side == is_end] or [usual]
            )  # noqa: B023
            for is_end, op, usual in ((False, ops.MAXIMUM, algebra.value(0.0)), (True, ops.MINIMUM, algebra.size(axis)))
        )
        moves = not shape.singles.issuperset((*first.axes, *end.axes))
        rest = tuple(t if h else algebra.apply(ops.NOT, t) for t, h in _conjuncts(mask, holds) if (t, h) not in bounds)
        return Found(axis, first, end, mask, holds, rest, moves)
    return None
