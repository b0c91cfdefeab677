"""Sizes of axes, and where along each a task or a step stands."""

from collections import Counter
from collections.abc import Container, Sequence
from functools import reduce

from ..graph import UNIT, Axis, DType, Terms, Walk
from ..schedule.plan import Unit, block_name, tile_name
from ..tile import FLOORDIV, ZERO, Expr, lift, ops
from .context import Context, Scope
from .signature import size_name


def extent(cx: Context, axis: Axis) -> Expr:
    return cx.fact("size", axis.extent)


def block(cx: Context, axis: Axis) -> Expr:
    return cx.fact("knob", block_name(axis))


def tile_size(cx: Context, unit: Unit, axis: Axis) -> Expr:
    return cx.fact("knob", tile_name(unit, axis))


def switch(cx: Context, name: str) -> Expr:
    return cx.fact("switch", name)


def element_type(cx: Context, dtype: DType) -> Expr:
    return cx.fact("type", dtype) if dtype.is_variable else lift(dtype)


def size_of(cx: Context, terms: Terms) -> Expr:
    products = ([lift(count), *(extent(cx, axis) for axis in term)] for term, count in Counter(terms).items())
    return ops.total(map(ops.product, products))


def state_sizes(cx: Context) -> None:
    """Those of derived axes, and the number of blocks along each walk for which all tasks have the same."""
    for axis in (axis for axis in cx.plan.family.derived if not (axis.origin or axis.links)):
        symbol = cx.define(size_name(axis), size_of(cx, axis.terms), constant=not axis.dynamic)
        cx.scope.facts["size", axis.extent] = symbol
    for axis in (walk.axis for walk in cx.kernel.walks if walk.blocked and not cx.plan.counts_for_each_task(walk)):
        size, each = extent(cx, axis), block(cx, axis)
        if axis.dynamic:
            cx.state("blocks", axis, ops.cdiv(size, each))
        else:
            cx.state("blocks", axis, (size + each - 1) // each, f"{axis.name.upper()}_BLOCKS", constant=True)


def count(cx: Context, walk: Walk) -> Expr:
    """How many steps or tasks there are along a walk."""
    if walk.blocked or cx.plan.counts_for_each_task(walk):
        return cx.fact("blocks", walk.axis)
    return extent(cx, walk.axis)


def first(cx: Context, axis: Axis) -> Expr:
    """Of the positions that the task sees."""
    return cx.find("first", axis) or ZERO


def end(cx: Context, axis: Axis) -> Expr:
    return cx.find("end", axis.leader) or extent(cx, axis)


def length(cx: Context, axis: Axis) -> Expr:
    return end(cx, axis) - first(cx, axis)


def point(cx: Context, axis: Axis) -> Scope | None:
    """Where a single position along an axis is known, if one is. It is an int64."""
    return cx.scope_of_fact("point", axis)


def set_point(cx: Context, axis: Axis, position: Expr) -> Expr:
    return cx.state("point", axis, position, axis.name)


def scope_of(cx: Context, axes: Sequence[Axis]) -> Scope:
    return cx.deepest(*(point(cx, axis) or cx.lane(axis).scope for axis in axes if axis != UNIT))


def quotient(cx: Context, counter: Expr, walks: Sequence[Walk]) -> Expr:
    return reduce(FLOORDIV, (count(cx, walk) for walk in reversed(walks)), counter)


def locate(cx: Context, counter: Expr, walks: Sequence[Walk], only: Container[Walk] | None = None) -> None:
    """Split a counter into a position along each walk, the last moving fastest."""
    for position, walk in enumerate(walks):
        if only is not None and walk not in only:
            continue
        axis, number = walk.axis, quotient(cx, counter, walks[position + 1 :])
        number = number % count(cx, walk) if position else number
        number = count(cx, walk) - 1 - number if walk.backwards else number
        number = cx.fact("group_start") + number if axis == cx.kernel.list_axis else number
        if walk.blocked:
            cx.state("start", axis, first(cx, axis) + number * block(cx, axis))
        else:
            set_point(cx, axis, ops.i64(first(cx, axis) + number))
            enter_piece(cx, axis)
            if axis.ragged and not axis.cut:
                state_place(cx, axis)


def enter_piece(cx: Context, axis: Axis) -> None:
    """If an axis is cut from another, that one now stands at the piece's first row."""
    if not axis.cut:
        return
    whole, rows = axis.cut[0], extent(cx, axis.cut[1])
    start = set_point(cx, whole, cx.fact("point", axis) * rows)
    filled = ops.minimum(cx.fact("length", whole) - ops.i32(start), rows)
    cx.state("filled", axis, ops.choose(always, rows, filled) if (always := cx.find("all_filled")) else filled)
    for each in (axis, whole):
        state_place(cx, each)


def state_place(cx: Context, axis: Axis) -> None:
    """The point of a ragged axis, counted through all of a dense tensor's sequences."""
    cx.state("at", axis, cx.fact("row", axis) * extent(cx, axis) + cx.fact("begin", axis) + cx.fact("point", axis))
