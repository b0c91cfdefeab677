"""`argmax` and `top` of a value, as rounds of a maximum and a select."""

import ast
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..graph import Axis, Value, ops
from ..graph.formulas import Formula

if TYPE_CHECKING:
    from .expressions import Expressions

MOST_ROUNDS = 16
LOWEST = -3.39e38  # -inf is left for what has been taken


def greatest(reader: "Expressions", node: ast.AST, x: Value, over: Axis) -> Iterator[tuple[Formula, Formula]]:
    """Each next position, or -1 if none is left, and a test for it. NaN ranks as infinity. The first of equals wins."""

    def named(formula: Formula, name: str) -> Formula:
        reader.naming.setdefault(formula.value, name)
        return formula

    given, place = reader.formula(node, x), reader.formula(node, reader.position(node, over))
    left = given.maximum(LOWEST).where(given == given, math.inf)
    while True:
        best = named(reader.reduced(node, ops.MAX, named(left, "left"), over), "best")
        first = reader.reduced(node, ops.MIN, place.where(left == best, float(over.at_most)), over)
        first = named(first.where(best > -math.inf, -1.0), "first")
        yield first, (taken := place == first)
        left = reader.formula(node, reader.constant(node, -math.inf)).where(taken, left)


def read_top(reader: "Expressions", node: ast.Call) -> list[Value]:
    """The positions, and the values there."""
    syntax = reader.syntax
    given = syntax.arguments(node, ["x", "over", "into"])
    (x, over), into = reader.ranked(given), syntax.lookup(given["into"], Axis)
    if into in x.axes or into.dynamic or into.at_most > MOST_ROUNDS or not reader.lanes([into]):
        problem = f"`into` is a further static axis that the kernel does not walk, with at_most={MOST_ROUNDS} or less"
        syntax.fail(given["into"], f"{problem}: for more, rank a tensor by `top` in the operator")
    if others := [axis.name for axis in reader.lanes(x.axes) if axis != over]:
        # Huawei's compiler takes minutes over so many rounds on a tile with two axes.
        syntax.fail(given["x"], f"`top` ranks one row at a time: walk `{others[0]}` in `tasks`, without `blocks`")
    rank, own = reader.formula(node, reader.position(node, into)), reader.formula(node, x)
    indices = values = None
    for number, (first, taken) in zip(range(into.at_most), greatest(reader, node, x, over), strict=False):
        found = reader.reduced(node, ops.MAX, own.where(taken, -math.inf), over)
        here = rank == float(number)
        indices, values = first.where(here, indices or -1.0), found.where(here, values or -math.inf)
    assert indices and values
    return [indices.value, values.value]
