"""Any part of a tensor, read or written at indices along some of its axes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..graph import I64, Axis, Param, Store, Value
from ..graph.integers import as_run, is_direct, scattered
from ..schedule.plan import ordered
from ..tile import TRUE, ZERO, Expr, lift, ops
from ..tile import Store as Write
from .addresses import address, pointer
from .arithmetic import whole
from .context import Context, Scope, Tile
from .indices import in_range, index_at
from .lanes import gated, mask, remaining, spread
from .positions import end, first, scope_of
from .values import align, get, loaded, named


class _Place(NamedTuple):
    address: Expr  # it stays within the tensor along every axis whose index is a tile
    inside: Expr  # the mask
    single: Expr  # whether the indices that are single numbers are all in range
    by_element: bool  # some index is a tile
    scope: Scope


def _index(cx: Context, index: Value) -> Tile:
    if index.is_whole:
        return whole(cx, index)
    if is_direct(index) and not cx.unit.dimensions(index.axes):
        return named(cx, Tile(index_at(cx, index), (), I64, cx.scope), "position")
    return get(cx, index)


def _place(cx: Context, param: Param, at: Sequence[Value], lanes: Sequence[Axis]) -> _Place:
    axes, indexed, tiles = cx.unit.dimensions(lanes), [each.axis for each in at], scattered(cx.kernel, param, at)
    scope = scope_of(cx, [*lanes, *(axis for axis in param.axes if axis not in indexed)])
    positions, masks, singles, tests = dict[Axis, Expr](), dict[Axis, Expr](), list[Expr](), list[Expr]()
    for whole_axis, rows in cx.kernel.rows_of(param).items():
        masks |= {rows: cx.lane(rows).index < cx.fact("filled", cx.kernel.cut)} if whole_axis not in indexed else {}
    for test in at:
        axis, index, low, high = test.axis, test.args[0], first(cx, test.axis), end(cx, test.axis)
        if cx.unit.dimensions(test.axes) and test not in tiles:
            (along, step), scope = as_run(index) or (axis, 1), cx.scope
            start = cx.shared(f"{axis.name}_start", [ops.confine(index_at(cx, index, ZERO), 0, high)], scope)
            lane, count = cx.lane(along), ops.cdiv(high - start, step) if step > 1 else high - start
            positions[axis] = ops.i64(start) + spread(cx, lane.index, [along], axes) * step
            masks[along] = lane.index < ops.minimum(count, lane.end)
            continue
        tile = _index(cx, index)
        tile = replace(tile, scope=cx.deepest(tile.scope, cx.scope_of_fact("end", axis) or cx.root))
        live = named(cx, in_range(cx, tile, low, high), f"{axis.name}_live")
        floor = -cx.fact("begin", axis) if axis == param.packed_axis else ZERO
        clamped = named(cx, tile.becomes(ops.i64(ops.where(live.expr, tile.expr, floor))), f"{axis.name}_at")
        positions[axis], scope = align(cx, clamped, axes).expr, cx.deepest(scope, tile.scope)
        (tests if tile.axes else singles).append(align(cx, live, axes).expr)
    single, inside = ops.every(singles), mask(cx, axes, masks)
    if singles and axes and cx.plan.target.clamps_gathers and not tests:  # a mask only bounds each lane
        lane, last = cx.lane(axes[-1]), axes[-1]
        stop = masks[last].operands[1] if last in masks else lane.end
        inside = mask(cx, axes, masks | {last: lane.steps < ops.where(single, remaining(stop, lane.start), 0)})
    elif singles:
        inside = gated(single, ops.every(each for each in (inside, *tests) if each != TRUE))
    elif tests:
        inside = ops.every([*tests, inside])
    return _Place(address(cx, param, lanes, positions), inside, single, bool(tests), scope)


def lookup(cx: Context, value: Value) -> Tile:
    """An index that is out of range gives the type's blank."""
    param, axes, name = value.param, cx.unit.dimensions(value.axes), cx.kernel.name_of(value) or value.param.name
    place, blank = _place(cx, param, value.args, value.axes), param.dtype.blank
    tile = Tile(ops.load(place.address, mask=place.inside, other=blank), axes, param.dtype, place.scope)
    if cx.plan.target.clamps_gathers and (place.by_element or not axes):
        filling = ops.full([cx.lane(axis).size for axis in axes], lift(blank), ops.element_type(pointer(cx, param)))
        exists = ops.every(end(cx, each.axis) > 0 for each in value.args) if axes else place.single
        load = ops.where(place.inside, ops.load(place.address), filling) if axes else ops.load(place.address)
        forms = [lambda _, form=form: tile.becomes(form) for form in (load, filling)]
        tile = cx.back_in(place.scope).either(f"{name}_read", exists, *forms)
    return loaded(cx, align(cx, tile, ordered(cx.plan, axes)), value, name)


def store_at(cx: Context, store: Store, tile: Tile) -> None:
    place = _place(cx, store.param, store.at, cx.kernel.store_axes(store))
    if tile.axes or not cx.plan.target.clamps_gathers:
        cx.add(Write(place.address, tile.expr, place.inside), stage=store.stage)
    else:
        cx.branch(place.single, lambda inner: inner.add(Write(place.address, tile.expr, TRUE)))
