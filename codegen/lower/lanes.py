"""The range of each axis that is at hand, and the shapes and masks of tiles."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from ..graph import Axis, Param
from ..graph import ops as graph_ops
from ..schedule.plan import Plan, block_name, ordered
from ..tile import ONE, SUB, TRUE, Comment, Expr, ops
from .context import Context, Copy, Lane
from .positions import block, end, scope_of


def frame_of(plan: Plan) -> tuple[Axis, ...]:
    """Triton lays tiles of different ranks out differently, and moves data between them through shared memory."""
    if not (plan.schedule.last and plan.target.needs("one_rank")):
        return ()
    own_rank = any(value.is_product or value.op.form is graph_ops.Form.ACCESS for value in plan.kernel.values)
    if own_rank or any(size.each for size in plan.schedule.tiles[""].values()):
        return ()
    return ordered(plan, plan.kernel.lane_axes())


def _expanded(tile: Expr, have: Sequence[Axis], want: Sequence[Axis]) -> Expr:
    return tile if not have or len(have) == len(want) else ops.expand(tile, [axis in have for axis in want])


def spread(cx: Context, tile: Expr, have: Sequence[Axis], want: Sequence[Axis]) -> Expr:
    """A tile with dimensions of one for further axes, so that it broadcasts to them."""
    return tile if cx.frame else _expanded(tile, cx.unit.dimensions(have), cx.unit.dimensions(want))


def steps(cx: Context, axis: Axis, size: Expr) -> Expr:
    return _expanded(ops.arange(0, size), [axis], cx.frame or [axis])


def shape(cx: Context, axes: Sequence[Axis]) -> list[Expr]:
    dimensions = cx.frame if axes and cx.frame else cx.unit.dimensions(axes)
    return [cx.lane(axis).size if axis in axes else ONE for axis in dimensions]


def span(cx: Context, axis: Axis) -> Expr:
    """How much of a block this core has room for."""
    return cx.fact("half", axis) if axis == cx.unit.split else block(cx, axis)


def core_range(cx: Context, axis: Axis) -> tuple[tuple[Expr, ...], Expr]:
    """Where in the block this core's part begins, and where in the axis the masks end."""
    if axis != cx.unit.split:
        return (), end(cx, axis)
    if cx.plan.shares_evenly(axis):
        return (cx.fact("core") * cx.fact("share", axis),), cx.fact("stop", axis)
    return (cx.fact("core") * span(cx, axis),), end(cx, axis)


def block_start(cx: Context, axis: Axis) -> tuple[Expr, ...]:
    return (start,) if (start := cx.find("start", axis.leader)) else ()


def remaining(stop: Expr, start: Iterable[Expr]) -> Expr:
    return reduce(SUB, start, stop)


def tiled_whole(cx: Context, axis: Axis) -> bool:
    """In a fused kernel, the tiles of an axis that is not walked cover its extent and no padding beyond."""
    return not cx.plan.pipelined and axis in cx.unit.tiles and not block_start(cx, axis)


def open_lanes(cx: Context, axes: Sequence[Axis]) -> Context:
    """Take up the axes that the unit holds all at once. Loops over tiles take up the others."""
    for axis in axes:
        if axis == cx.unit.split and cx.plan.shares_evenly(axis):
            _share(cx, axis)
        if axis == cx.plan.schedule.two_powers:
            cx = _open_two_powers(cx, axis)
        elif axis not in cx.unit.tiles:
            cx = cx.with_lane(axis, new_lane(cx, axis, span(cx, axis)))
    return cx


def _share(cx: Context, axis: Axis) -> None:
    (start,), granule, cores = block_start(cx, axis), cx.plan.share_granule(axis), cx.fact("vector_cores")
    left = ops.minimum(ops.maximum(end(cx, axis) - start, 0), block(cx, axis))
    share = cx.state("share", axis, ops.cdiv(left, cores * granule) * granule)
    cx.state("stop", axis, ops.minimum(end(cx, axis), start + (cx.fact("core") + 1) * share))


def two_powers(cx: Context, axis: Axis) -> tuple[Expr, Expr]:
    """The sizes of its two pieces. The second may be empty."""
    if not cx.find("piece", axis):
        whole, stem = block(cx, axis), axis.name.upper()
        cx.add(Comment(f"{block_name(axis).upper()} is one power of two, or the sum of two."))
        first = cx.state("piece", axis, whole & -whole, f"{stem}_FIRST", constant=True)
        cx.state("rest", axis, whole - first, f"{stem}_REST", constant=True)
    return cx.fact("piece", axis), cx.fact("rest", axis)


def _open_two_powers(cx: Context, axis: Axis) -> Context:
    first, rest = two_powers(cx, axis)
    second = Copy(None, rest > 0, "_rest")
    second = replace(second, lane=new_lane(replace(cx, copy=second), axis, rest, first))
    lane = new_lane(cx, axis, first)
    return replace(cx.with_lane(axis, lane), copies={**cx.copies, axis: [Copy(lane), second]})


def new_lane(cx: Context, axis: Axis, size: Expr, *offsets: Expr) -> Lane:
    """`size` positions, from some offsets within this core's part of the block."""
    (own, stop), start = core_range(cx, axis), block_start(cx, axis)
    local_start, relative = (*own, *offsets), steps(cx, axis, size)
    lane = Lane(cx.scope, size, TRUE, stop, (*start, *local_start), local_start, steps=relative)
    if not cx.unit.dimensions([axis]):
        local = cx.define(f"{axis.name}_local", ops.total(local_start))
        return replace(lane, local=local, index=cx.define(axis.name, ops.i64(ops.total(lane.start))))
    if start and cx.plan.pipelined:
        local = cx.define(f"{axis.name}_local", ops.total([*local_start, relative]))
        index = cx.define(axis.name, ops.total([*start, local]))
    else:
        local = index = cx.define(axis.name, ops.total([*lane.start, relative]))
    lane = replace(lane, index=index, local=local)
    if cx.plan.is_exact(axis):
        return lane
    at_run_time = axis.dynamic or cx.find("end", axis.leader)
    return masked(cx, axis, lane, None if at_run_time else size if tiled_whole(cx, axis) else block(cx, axis))


def masked(cx: Context, axis: Axis, lane: Lane, even: Expr | None = None) -> Lane:
    """If `even` divides the lane's end, its masks are constants."""
    mask = real = cx.define(
        f"{axis.name}_ok", ops.inside(lane.index, lane.end, even) if even else lane.index < lane.end
    )
    if cx.needs("mask_in_f32"):  # a select on an integer comparison becomes a scalar loop
        counted = ops.f32(lane.steps) < remaining(lane.end, lane.start)
        real = cx.define(f"{axis.name}_real", ops.inside(ops.f32(lane.index), lane.end, even) if even else counted)
    return replace(lane, mask=mask, real=real)


def copies(cx: Context, axes: Sequence[Axis]) -> Iterator[Context]:
    """Once; or if the code is written out for each part of one of the axes, once for each part."""
    axis = next((axis for axis in axes if len(cx.copies.get(axis, ())) > 1), None)
    if not axis:
        yield cx
        return
    for copy in cx.copies[axis]:
        guards = list(dict.fromkeys(filter(None, [cx.copy.guard, copy.guard])))
        inner = replace(cx, copy=replace(copy, guard=ops.every_switch(guards) if guards else None))
        yield inner.with_lane(axis, copy.lane) if copy.lane else inner


def mask(cx: Context, axes: Sequence[Axis], given: Mapping[Axis, Expr] | None = None) -> Expr:
    masks = {axis: cx.lane(axis).mask for axis in cx.unit.dimensions(axes)} | dict(given or {})
    return ops.every(spread(cx, masks[axis], [axis], axes) for axis in axes if axis in masks)


def short_mask(cx: Context, axes: Sequence[Axis], short: Iterable[Axis]) -> Expr:
    """Along the `short` axes, it leaves out the rows that a sequence's last piece lacks."""
    given = {}
    for rows in short:
        assert cx.kernel.cut
        present = cx.lane(rows).index < cx.fact("filled", cx.kernel.cut)
        given[rows] = cx.shared(f"{rows.name}_present", [present], scope_of(cx, [rows, cx.kernel.cut]))
    return mask(cx, axes, given)


def tensor_mask(cx: Context, param: Param, axes: Sequence[Axis]) -> Expr:
    """Only in memory can a piece lack rows: on chip and in rings, it has them all."""
    found = short_mask(cx, axes, cx.kernel.rows_of(param).values())
    gates = (lane.gate for axis, lane in dict(cx.lanes).items() if axis in param.axes and not param.is_result)
    return gated(gate, found) if (gate := next(filter(None, gates), None)) else found


def gated(condition: Expr, tile_mask: Expr) -> Expr:
    """A select, since Triton's interpreter refuses a mask that is a tile and a scalar joined by `&`."""
    return ops.where(condition, tile_mask, False) if any(tile_mask.symbols()) else condition
