"""Reads and writes of the rings through which values pass between a pipeline's units."""

from dataclasses import replace
from functools import partial

from ..graph import F32, UNIT, Value, optional_inputs
from ..graph import ops as graph
from ..schedule.plan import Ring
from ..tile import Assign, Branch, Expr, Store, ops
from .addresses import pointer
from .arithmetic import filled
from .chains import by_link, in_each_link
from .context import Context, Tile
from .indices import origin
from .lanes import short_mask, spread
from .positions import block, extent, scope_of
from .stores import Effect
from .values import convert, key, loaded


def as_address(pointers: Expr) -> Expr:
    """Workaround `select_addresses`: the front end crashes on a choice between pointers."""
    return ops.i64(pointers)


def _through_ring(cx: Context, ring: Ring) -> Expr:
    """When fetched rows pass through their ring. Otherwise they lie side by side, and are read where they are."""
    return cx.fact("listed" if ring.layout[0].links else "paged", ring.layout[0])


def _row_pitch(cx: Context, ring: Ring) -> Expr:
    """In the tensor of an axis that may be paged."""
    return ops.product(extent(cx, axis) for axis in ring.value.param.axes[2:] if axis != UNIT)


def _fetched(cx: Context, ring: Ring, slot: Expr) -> Expr:
    """The first row of the step's block, in the ring or in its tensor."""
    axis, params, test = ring.layout[0], ring.value.params, _through_ring(cx, ring)
    pitch, memory, name = extent(cx, ring.layout[1]), cx.fact("ring", ring), f"{ring.name}_base"
    if not axis.links:
        first = ops.i64(cx.fact("start", axis)) * _row_pitch(cx, ring)
        direct = ops.total([pointer(cx, params[0]), origin(cx, params[0]), first])
        return cx.shared(name, [ops.choose(test, memory + slot, direct)], cx.root)
    tensor, lane = by_link(cx, [as_address(pointer(cx, param)) for param in params]), cx.lane(axis)
    chosen = ops.cast(ops.where(test, as_address(memory), tensor), ops.pointer_type(memory))
    rows = ops.i64(cx.fact("low", axis) + lane.start[0] - lane.local_start[0]) * pitch
    return cx.shared(
        name, [chosen, ops.where(test, slot, by_link(cx, [origin(cx, each) for each in params]) + rows)], lane.scope
    )


def _place(cx: Context, ring: Ring, distance: int) -> tuple[Expr, Expr]:
    """Pointers to the tile at hand in the slot of the step, or of one `distance` before it, and their mask."""
    per_task, step = ring.per_task and bool(cx.kernel.loop), cx.fact("step")
    counter = step - distance if distance else cx.fact("turn") if per_task else step
    slot = cx.fact("program") * ring.depth + counter % ring.depth if ring.depth > 1 else cx.fact("program")
    slot = slot * cx.plan.members + cx.fact("member") if cx.plan.whole_tasks else slot
    sizes, fetched = [block(cx, axis) for axis in ring.layout], ring.value.op is graph.FETCH
    number = cx.shared(
        f"{'previous_' if distance else 'task_' * per_task}slot_of_{ring.depth}", [ops.i64(slot)], cx.root
    )
    start = ops.product([number, *sizes])
    if fetched:  # its rows are as far apart as the tensor's
        sizes[1] = extent(cx, ring.layout[1])
    if fetched and ring.writer is not cx.unit:
        terms = [_fetched(cx, ring, start)]
        if ring.layout[0].page and _row_pitch(cx, ring) != sizes[1]:
            sizes[1] = ops.choose(_through_ring(cx, ring), sizes[1], _row_pitch(cx, ring))
    else:
        terms = [
            cx.shared(f"{ring.name}_{'previous' if distance else 'base'}", [cx.fact("ring", ring), start], cx.root)
        ]
    for position, axis in enumerate(ring.layout):
        terms.append(ops.product([spread(cx, cx.lane(axis).local, [axis], ring.layout), *sizes[position + 1 :]]))
    short = cx.plan.short_axes(ring.value)
    return ops.total(terms), short_mask(cx, ring.layout, [axis for axis in ring.layout if axis in short])


def _write(cx: Context, ring: Ring) -> None:
    tile, (address, mask) = filled(cx, ring.value, ring.layout, ring.dtype), _place(cx, ring, 0)
    cx.add(Store(address, tile.expr, mask, note=f"the schedule rounds it ({ring.where.brief})" * ring.rounds))


def _read(cx: Context, ring: Ring, distance: int) -> Tile:
    address, mask = _place(cx, ring, distance)
    load = ops.load(address, mask=mask, other=0.0 if ring.dtype.kind == "float" else 0)
    return Tile(load, cx.unit.dimensions(ring.layout), ring.dtype, scope_of(cx, ring.layout))


def written(cx: Context, ring: Ring) -> Effect:
    when = tuple((name, True) for name in sorted(optional_inputs(ring.value)))
    effect = Effect(ring.value, ring.layout, partial(_write, ring=ring), when)
    if ring.value.op is not graph.FETCH:
        return effect
    if ring.layout[0].links:
        return replace(effect, write=partial(in_each_link, action=effect.write, listed_only=True))
    return replace(effect, condition=_through_ring(cx, ring))


def received(cx: Context, value: Value) -> Tile:
    """A value of another unit, or of the task's step before."""
    ring = next(ring for ring in cx.plan.rings if ring.value is (value.carried.update if value.carried else value))
    if not value.carried:
        return cx.remember(key(cx, value), loaded(cx, _read(cx, ring, 0), value, ring.name))
    outer, turns = cx.back_in(scope_of(cx, value.axes)), cx.plan.turns
    previous, first = convert(outer, _read(outer, ring, turns), F32), outer.nested(sealed=True)
    symbol, number = cx.symbol(value.carry.name, previous.expr.type), cx.fact("block")
    first.assign(symbol, filled(first, value.carry.initial, ring.layout).expr)
    outer.add(
        Branch(
            number < turns if turns > 1 else number.equals(0), first.scope.body, [Assign((symbol,), (previous.expr,))]
        )
    )
    return cx.remember(key(cx, value), Tile(symbol, previous.axes, F32, outer.scope))
