"""Corrects a product with the gradients of a softmax's logits, which add up to little or nothing.

Their roundings do not cancel as they do, and the product multiplies that excess by whatever the other operand's rows
share. Where the rows are alike, this swamps the result. So the excess is summed beside the product, and taken out.
"""

import math
from dataclasses import dataclass

from ..graph import Axis, DType, Value, ops
from .algebra import Algebra
from .nodes import ROWS


@dataclass(frozen=True)
class Logits:
    """Of one softmax."""

    weights: Value
    total: Value  # of the weights
    gradient: Value
    expected: Value  # what that adds up to, in exact arithmetic
    slope: Value  # their derivative by the product that they are formed from

    @property
    def axes(self) -> set[Axis]:
        return {*self.weights.axes} - {*self.total.axes}


def correction(algebra: Algebra, logits: Logits, g: Value, other: Value, dtype: DType) -> Value:
    """What to subtract from the product of `g`, the gradient of the scores, with `other` along the softmax's axes."""

    def summed(value: Value) -> Value:
        """As it stands. Term by term, it would take the forward's total for that of the weights formed again."""
        return algebra.reduce(ops.SUM, value, logits.axes, by_terms=False)

    held = algebra.formula(algebra.as_multiplied(g, other, max(logits.axes, key=lambda axis: axis.typical), dtype))
    found, slope, expected = map(algebra.formula, (logits.gradient, logits.slope, logits.expected))
    if logits.axes.isdisjoint(slope.value.axes):
        through = found * slope
        terms = held if through.value is g else held - algebra.formula(g) + through
        excess = algebra.formula(summed(terms.value)) - expected * slope
    else:
        total = algebra.formula(logits.total)
        mean_slope = algebra.formula(summed((algebra.formula(logits.weights) * slope).value)) / total.maximum(1.0)
        missed = algebra.formula(summed(found.value)) - expected
        excess = algebra.formula(summed((held - algebra.formula(g)).value)) + missed * mean_slope
    algebra.names.setdefault(excess.value, "excess")
    return (excess * algebra.formula(_shared(algebra, other, logits.axes))).value


def _shared(algebra: Algebra, rows: Value, axes: set[Axis]) -> Value:
    """In each channel, the number nearest to 0 within the range of the rows.

    No row is further from it than from 0. So unlike a mean, it does no harm whatever masked rows hold.
    """
    if rows.op is ROWS and axes <= {*rows.args[1].axes}:
        rows, axes = rows.args[0], {rows.axis}
    least, most = (algebra.formula(algebra.reduce(op, rows, axes)) for op in (ops.MIN, ops.MAX))
    nearest = least.maximum(0.0) + most.minimum(0.0)
    nearest = nearest.where(nearest.abs() < math.inf, 0.0)
    algebra.names.setdefault(nearest.value, "shared")
    return nearest.value
