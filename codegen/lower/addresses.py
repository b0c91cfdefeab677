"""Pointers to tiles. Bases are 64-bit scalars, and offsets within a tile are 32-bit unless its axes could pass that."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import NamedTuple

from ..graph import UNIT, Axis, Param
from ..schedule.plan import MAX_DYNAMIC_BLOCK
from ..tile import ADD, Expr, ops
from .context import Context, Scope
from .lanes import spread
from .positions import extent, point, scope_of, size_of

Positions = Mapping[Axis, Expr | None]  # in int64, along the axes that are indexed; None for the first


class Offsets(NamedTuple):
    shared: list[Expr]  # by a whole tile
    within: list[Expr]
    scope: Scope  # the outermost that has the first kind


def pointer(cx: Context, param: Param) -> Expr:
    """Of a list, that of the step's tensor."""
    return cx.fact("tensor", param.whole)


def members(cx: Context, param: Param) -> list[Expr]:
    return [cx.fact("member", (param.whole, number)) for number in range(param.axes[0].per_launch or 0)]


def address(
    cx: Context, param: Param, axes: Sequence[Axis], given: Positions | None = None, tensor: Expr | None = None
) -> Expr:
    """Pointers to a tile with these axes. For a list, `tensor` points at another tensor than the step's own."""
    shared, within, scope = offsets(cx, param, axes, given or {})
    if param.listed:
        scope = cx.scope if tensor else cx.deepest(scope, scope_of(cx, param.axes[:1]))
    return reduce(ADD, within, cx.shared(f"{param.name}_base", [tensor or pointer(cx, param), *shared], scope))


def offsets(cx: Context, param: Param, axes: Sequence[Axis], given: Positions) -> Offsets:
    packed = next((axis for axis in param.axes if axis.ragged), None)
    base: list[list[Expr]] = []  # each term as its factors
    within: list[Expr] = []
    reach, scope, layout = 0, cx.root, list(_layout(param))
    tiled: dict[int, tuple[Expr, list[Expr]]] = {}  # by the place of a term in `within`: its positions and its pitch

    def add_tile(positions: Expr, factors: list[Expr]) -> None:
        tiled[len(within)] = positions, factors
        within.append(ops.product([positions, *factors]))

    def pitch(axis: Axis, later: Sequence[Axis]) -> list[Expr]:
        stride = cx.find("stride", (param.whole, axis))
        return [stride] if stride else [extent(cx, each) for each in later]

    for axis, later in layout:
        if (rows := cx.kernel.rows_of(param).get(axis)) and axis not in given:
            add_tile(spread(cx, cx.lane(rows).index, [rows], axes), pitch(axis, later))
            reach += (rows.at_most - 1) * math.prod(each.at_most for each in later)
    dense = not cx.find("stride", (param.whole, param.whole.axes[param.listed]))
    if packed and dense and point(cx, packed) and layout[1][0] == packed and packed not in given:
        scope = scope_of(cx, [packed])
        base.append([cx.fact("at", packed), *pitch(*layout[1])])
        del layout[:2]
    for axis, later in layout:
        factors, begin = pitch(axis, later), [cx.fact("begin", axis.original)] if axis == packed else []
        if axis.parts and param.part_name in dict(axis.parts):
            if start := axis.part_start(param.part_name):
                wide = any(each.dynamic for each in later)
                term = ops.product([ops.i64(size_of(cx, start)) if wide else size_of(cx, start), *factors])
                single = not axes or not (wide or dict(axis.parts)[param.part_name])
                within.append(term) if base and single else base.append([term])  # single elements share a base
        elif axis in given:
            base += [[ops.i64(each), *factors] for each in begin]
            within += [ops.product([position, *factors]) for position in [given[axis]] if position]
        elif (found := point(cx, axis)) or not cx.unit.dimensions([axis]):
            scope = cx.deepest(scope, found or cx.lane(axis).scope)
            at = cx.fact("point", axis) if found else cx.lane(axis).index
            at = cx.fact("row", packed.original) if packed and axis == packed.ragged else at
            base.append([ops.total([*begin, at]), *factors])
        elif axis.dynamic:
            lane = cx.lane(axis)
            scope = cx.deepest(scope, lane.scope)
            base.append([ops.i64(ops.total([*begin, *lane.start])), *factors])
            add_tile(spread(cx, lane.steps, [axis], axes), factors)
            block = cx.plan.schedule.blocks[axis.leader].limit or MAX_DYNAMIC_BLOCK
            reach += (block - 1) * math.prod(each.at_most for each in later)
        else:
            add_tile(spread(cx, cx.lane(axis).index, [axis], axes), factors)
            reach += (axis.at_most - 1) * math.prod(each.at_most for each in later)
    for place, (positions, factors) in tiled.items() if reach >= 2**31 else ():
        within[place] = ops.product([ops.i64(positions), *factors]) if factors else within[place]
    return Offsets(_factored(base), within, scope)


def _factored(terms: Sequence[list[Expr]]) -> list[Expr]:
    """Products, each as its factors, with shared last ones taken out: `a * m * n + b * n` is `(a * m + b) * n`."""
    merged: list[list[Expr]] = []
    for first, *shared in terms:
        if merged and shared and len(merged[-1]) > len(shared) + 1 and merged[-1][-len(shared) :] == shared:
            first = ops.product(merged.pop()[: -len(shared)]) + first
        merged.append([first, *shared])
    return list(map(ops.product, merged))


def _layout(param: Param) -> Iterator[tuple[Axis, tuple[Axis, ...]]]:
    """Each axis with those that follow it in memory. A part's axes come after the axis that they lie in."""
    axes = tuple(axis for axis in param.whole.axes[param.listed :] if axis != UNIT)
    for position, axis in enumerate(axes):
        yield axis, axes[position + 1 :]
        inner = dict(axis.parts).get(param.part_name or "", ())
        yield from ((each, inner[index + 1 :] + axes[position + 1 :]) for index, each in enumerate(inner))
