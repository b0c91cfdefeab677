"""The rings of warp groups, in shared memory: their buffers, and the slot that is at hand."""

from collections.abc import Sequence
from dataclasses import replace

from ..graph import F32, Axis, Value
from ..schedule.plan import Ring
from ..tile import ONE, ZERO, Expr, lift, ops
from .context import Context, Tile
from .lanes import two_powers
from .positions import block, element_type, scope_of
from .values import key, loaded


def allocate(cx: Context, ring: Ring) -> None:
    """A buffer's sides are powers of two, so an axis that is the sum of two takes a second buffer."""
    parted = cx.plan.schedule.two_powers
    pieces = two_powers(cx, parted) if parted and parted in ring.layout else ()

    def buffer(piece: int) -> Expr:
        sizes = [pieces[piece] if axis == parted else block(cx, axis) for axis in ring.layout]
        return ops.new_ring(element_type(cx, ring.dtype), [_at_either_depth(cx, ring, lift(ring.depth), ONE), *sizes])

    made = {"ring": cx.define(f"{ring.name}_ring", buffer(0))}
    if pieces:
        made["rest"] = cx.define(f"{ring.name}_ring_rest", ops.choose(pieces[1] > 0, buffer(1), made["ring"]))
    cx.scope.facts |= {(kind, ring): symbol for kind, symbol in made.items()}


def _at_either_depth(cx: Context, ring: Ring, roomy: Expr, tight: Expr) -> Expr:
    return ops.choose(cx.fact("knob", "roomy"), roomy, tight) if ring.elastic else roomy


def slot(cx: Context, ring: Ring, axes: Sequence[Axis]) -> Tile:
    """As much of it as is at hand. `axes` are those of the ring, under the names that they have here."""
    parted = cx.plan.schedule.two_powers
    buffer = cx.fact("rest" if parted and parted in axes and cx.lane(parted).local_start else "ring", ring)
    number = cx.fact("turn" if ring.per_task else "steps_taken") % ring.depth
    counter = cx.fact("steps_taken" if cx.loop in cx.chain else "turn")
    only = ops.only_slot(counter) if cx.needs("describe_slots_anew") else ZERO
    expr = ops.slot(buffer, _at_either_depth(cx, ring, number, only) if ring.depth > 1 else only)
    for dimension, lane in ((at, cx.lane(axis)) for at, axis in enumerate(axes) if axis in cx.unit.tiles):
        expr = ops.part(expr, ops.total(lane.local_start), lane.size, dimension)
    stepped = [cx.loop] if cx.loop and not ring.per_task else []
    return Tile(expr, tuple(axes), ring.dtype, cx.deepest(scope_of(cx, axes), *stepped))


def operand(cx: Context, value: Value, product: Value) -> Tile:
    ring = next(ring for ring in cx.plan.rings if (value, product) in ring.operands)
    names = dict(zip(value.source.axes, value.axes, strict=True))
    return slot(cx, ring, [names[axis] for axis in ring.layout])


def received(cx: Context, value: Value) -> Tile:
    """A value of another group, in registers. What that carries can have a ring for each step, and one for the end."""
    rings = [ring for ring in cx.plan.rings if ring.value is value]
    rings = [ring for ring in rings if ring.dtype == F32 or cx.plan.group_of(ring.writer).copies]
    ring = next((ring for ring in rings if ring.writer.in_loop == (cx.loop in cx.chain)), rings[0])
    tile = slot(cx, ring, ring.layout)
    return cx.remember(key(cx, value), loaded(cx, replace(tile, expr=ops.take(tile.expr)), value, ring.name))
