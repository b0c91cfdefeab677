"""Keeps the operands of a product within the range of f16, whatever the sizes of the inputs and of the loss scale."""

import math
from functools import cache
from typing import TYPE_CHECKING

from ..graph import Axis, Value, cone, ops
from ..graph.formulas import Formula
from .nodes import ROWS, WEIGHT

if TYPE_CHECKING:
    from .algebra import Algebra

AIM = 2.0**15  # for the greatest element
TINY = 1e-30  # below this, f32 could not hold the factor
_BELOW_ONE = (ops.TANH, ops.SIGMOID, ops.SIN, ops.COS, ops.ERF)


def factor_of(algebra: "Algebra", x: Value, sides: set[Axis]) -> Value:
    """What to divide a matrix by. Elements that are not finite do not count.

    One that is formed from a softmax's weights is bounded by its terms, which spares a pass over the scores.
    """

    def greatest(value: Value, over: set[Axis]) -> Formula:
        if value.op is ops.CONSTANT:
            return algebra.formula(algebra.value(abs(value.number)))
        if value.op is ROWS:
            return greatest(value.args[0], over | {value.axis})
        found = algebra.formula(algebra.apply(ops.DETACH, value)).abs()
        found = found.where(found < math.inf, 0.0) if over & {*value.axes} else found
        for axis in (axis for axis in value.axes[::-1] if axis in over):
            found = algebra.formula(algebra.reduce(ops.MAX, found.value, [axis]))
            algebra.names.setdefault(found.value, "peak")
        return found

    @cache
    def bound(value: Value) -> Formula:
        if value.op is WEIGHT or value.op in _BELOW_ONE:
            return algebra.formula(algebra.value(1.0))
        match value.op if sides <= {*value.axes} else None, value.args:
            case ops.MUL, (a, b):
                return bound(a) * bound(b)
            case (ops.ADD | ops.SUB, (a, b)) | (ops.WHERE, (_, a, b)):
                return bound(a) + bound(b)
            case ops.NEG | ops.ROUNDED | ops.DETACH, (a,):
                return bound(a)
            case ops.DOT, (a, b):
                over = sides | {value.axis}
                return greatest(a, over) * greatest(b, over) * algebra.formula(algebra.size(value.axis))
        return greatest(value, sides)

    parts = cone([x], lambda each: not sides <= {*each.axes} or each.reduces)
    peak = bound(x) if any(each.op is WEIGHT and sides <= {*each.axes} for each in parts) else greatest(x, sides)
    factor = (peak / AIM).where((peak > TINY) & (peak < math.inf), 1.0).value
    algebra.names.setdefault(factor, "factor")
    return factor
