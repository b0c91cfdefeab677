"""Goes through an axis that is not held all at once: by a loop over its tiles, or by writing the code out again."""

from collections.abc import Iterator

from ..graph import I32, Axis
from ..tile import ONE, Expr, Loop, Over, Type, ops
from .chains import tiles_by_link
from .context import Context
from .lanes import block_start, copies, core_range, new_lane, remaining, span, tiled_whole
from .positions import extent, tile_size


def in_parts(cx: Context, axis: Axis) -> bool:
    return axis in cx.unit.tiles or axis == cx.plan.schedule.two_powers


def parts(cx: Context, axis: Axis, adds_products: bool = False) -> Iterator[Context]:
    """Tiles beyond a run-time end are left out."""

    def at_least_one(count: Expr) -> Expr:
        """The cube has no zeros to start from: its first product overwrites what is there."""
        return ops.maximum(count, 1) if adds_products and cx.needs("one_tile_at_least") else count

    if axis.links and cx.plan.pipelined and cx.plan.follows_links(cx.unit):
        yield from tiles_by_link(cx, axis, at_least_one)
        return
    if axis in cx.copies or axis not in cx.unit.tiles:
        yield from copies(cx, [axis])
        return
    size, each, inner = tile_size(cx, cx.unit, axis), cx.unit.tiles[axis].each, cx.nested()
    inner.scope.stage = cx.scope.stage
    index = cx.symbol(f"{axis.name}_tile", Type(I32))
    yield inner.with_lane(axis, new_lane(inner, axis, size, index))
    stop = extent(cx, axis) if tiled_whole(cx, axis) else span(cx, axis)
    if not tiled_whole(cx, axis) and (each or cx.find("end", axis.leader)):
        own, end = core_range(cx, axis)
        stop = ops.minimum(at_least_one(remaining(end, [*block_start(cx, axis), *own])), stop)
    stages = cx.fact("knob", "num_stages") if each and cx.plan.schedule.stages else None
    over = Over.ELEMENTS if each else Over.TILES
    cx.add(Loop(over, index, stop, inner.scope.body, step=ONE if each else size, stages=stages))
