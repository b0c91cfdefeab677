"""What a kernel does in place of shared atomic adds, when results must be reproducible."""

from ..graph import I32, Axis, Param, Phase, Store
from ..schedule.order import order_of
from ..tile import ONE, ZERO, Expr, ops
from ..tile import Store as Write
from .addresses import offsets, pointer
from .chains import by_link
from .context import Context, Tile
from .indices import destinations, in_range, origin
from .lanes import mask, spread
from .positions import block, extent

COPY_ALIGNMENT = 16  # elements


def take_copies(cx: Context) -> None:
    """Point each `Sum` at the copy that this core adds to."""
    if not (order := order_of(cx.plan)):
        return
    owner: Expr = ops.program_id(0)
    if cx.plan.pipelined:
        owner = owner * 2 + ops.vector_core(cx.fact("vector_cores"))
    for number, each in enumerate(order.copied):
        shared = pointer(cx, each.param)
        start = ops.i64(ops.load(cx.fact("copies") + (owner * len(order.copied) + number))) * COPY_ALIGNMENT
        own = ops.choose(cx.fact("ordered"), shared + start, shared)
        cx.root.facts["tensor", each.param] = cx.define(f"{each.param.name}_own", own)


def among_all_tasks(cx: Context, task: Expr) -> Expr:
    """A launch may then have only a run of the tasks."""
    order = order_of(cx.plan)
    if not order or (cx.plan.persistent and not order.logged):
        return task
    cx.scope.facts["launched_task", None] = task
    return cx.define("whole_task", ops.choose(cx.fact("ordered"), cx.fact("first_task") + task, task))


def is_logged(cx: Context, store: Store) -> bool:
    return (order := order_of(cx.plan)) is not None and any(each.store is store for each in order.logged)


def log_rows(cx: Context, store: Store, tile: Tile) -> None:
    """Each step of each task has a block of entries. Steps that the host has left no room for share the last."""
    axes, targets = cx.kernel.store_axes(store), store.targets or (store.param,)
    slots, columns, most = cx.lane(axes[0]), axes[1], cx.fact("log_steps")
    step = ZERO if store.stage.phase is not Phase.LOOP else cx.fact("block" if cx.plan.pipelined else "step")
    first = ops.i64(cx.fact("launched_task") * (most + 1) + ops.minimum(step, most)) * block(cx, axes[0])
    entry = cx.define("entry", ops.total([first, *slots.local_start]))
    within = spread(cx, slots.steps, axes[:1], axes) * extent(cx, columns) + spread(
        cx, cx.lane(columns).index, [columns], axes
    )
    cx.add(Write(pointer(cx, targets[0]) + entry * extent(cx, columns) + within, tile.expr, mask(cx, axes), False))
    positions = (index := destinations(cx, store)).tile()
    if store.live:
        start, pitch = _rows(cx, store.param, store.live.axis)
    else:
        count = len(targets)
        starts = [origin(cx, each) // extent(cx, columns) * count + number for number, each in enumerate(targets)]
        start, pitch = by_link(cx, starts), ONE * count
    places = ops.cast(positions.expr, I32) * ops.cast(pitch, I32) + cx.define("first_row", ops.cast(start, I32))
    marks = cx.fact("places", targets[0]) + entry + slots.steps
    cx.add(Write(marks, ops.where(in_range(cx, positions, index.low, index.high).expr, places, -1), slots.mask, False))


def _rows(cx: Context, param: Param, axis: Axis) -> tuple[Expr, Expr]:
    """The number of the row that position 0 names, and the rows from one position to the next."""
    found, width = offsets(cx, param, (), {axis: ONE, param.axes[-1]: None}), extent(cx, param.axes[-1])
    return ops.total(found.shared) // width, ops.total(found.within) // width
