"""How the slots of a tile name rows: by an index, or along a chain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..graph import BOOL, F32, I32, I64, Axis, Param, Store, Value
from ..graph import ops as graph
from ..tile import FALSE, TRUE, ZERO, Branch, Expr, Symbol, ops
from .addresses import address, offsets, pointer
from .arithmetic import apply, whole
from .chains import before, branches_on_link, by_link, from_link, is_listed, link_scope, links, picks
from .context import Context, Tile
from .lanes import remaining, spread
from .positions import end, extent, first, scope_of
from .values import convert, get, key, named


@dataclass(frozen=True)
class Index:
    name: str  # for a position
    slots: Axis
    tile: Callable[[], Tile]  # the position that each slot names
    one: Callable[[Expr], Expr]  # that of a single slot, formed with no tile
    live: Callable[[], Tile]
    low: Expr  # a position is live from this one
    high: Expr  # to before this one
    floor: Expr  # the least position that is in the tensor
    address: Callable[[Expr, Sequence[Axis]], Expr]  # of the rows at some int64 positions


def in_range(cx: Context, index: Tile, low: Expr, high: Expr) -> Tile:
    if index.axes and index.dtype != F32 and cx.needs("index_in_f32"):  # integers would be compared one at a time
        stem = index.expr.name if isinstance(index.expr, Symbol) else "index"
        if not (known := cx.recall(kept := (index.expr, F32))):
            known = cx.remember(kept, named(cx, convert(cx, index, F32), f"{stem}_f32"))
        index = known
    return Tile((index.expr >= low) & (index.expr < high), index.axes, BOOL, index.scope)


def index_at(cx: Context, value: Value, slot: Expr | None = None) -> Expr:
    """An index in integer arithmetic: for all of its slots, or for one."""
    lanes = cx.unit.dimensions(value.axes)
    if value.is_whole:
        return whole(cx, value).expr
    if value.op is graph.POSITION:
        return ops.i64(slot if slot is not None and lanes else cx.lane(value.axis).index)
    if value.op is graph.TENSOR:
        return (
            ops.load(address(cx, value.param, (), dict.fromkeys(lanes, slot)))
            if slot is not None and lanes
            else get(cx, value).expr
        )
    operands = [index_at(cx, each, slot) for each in value.args]
    return ops.i64(operands[0]) if value.op is graph.COPY else apply(value.op, operands, exact=True)


def _positions(cx: Context, index: Value) -> Tile:
    if index.op is graph.TENSOR or len(axes := cx.unit.dimensions(index.axes)) != 1:
        return get(cx, index)
    if not (tile := cx.recall(kept := (key(cx, index), I64))):
        tile = cx.remember(kept, named(cx, Tile(index_at(cx, index), axes, I64, cx.scope), "position"))
    return tile


def within(cx: Context, value: Value) -> Tile:
    return in_range(cx, _positions(cx, value.args[0]), first(cx, value.axis), end(cx, value.axis))


def by_index(cx: Context, param: Param, live: Value) -> Index:
    axis, (slots,), index = live.axis, cx.unit.dimensions(live.axes), live.args[0]

    def is_live() -> Tile:
        """A computed index goes on past the end of its own axis."""
        tile = get(cx, live)
        return tile if index.op is graph.TENSOR else tile.becomes(tile.expr & cx.lane(slots).mask)

    return Index(
        name=axis.name,
        slots=slots,
        tile=lambda: _positions(cx, index),
        one=lambda slot: index_at(cx, index, slot),
        live=is_live,
        low=first(cx, axis),
        high=end(cx, axis),
        floor=-cx.fact("begin", axis) if axis.ragged else ZERO,
        address=lambda positions, axes: address(cx, param, axes, {axis: positions}),
    )


def along_chain(cx: Context, params: Sequence[Param]) -> Index:
    chain, columns = cx.kernel.chain, params[0].axes[-1]
    assert chain
    low, high = cx.fact("low", chain), cx.fact("high", chain)

    def one(slot: Expr) -> Expr:
        assert cx.link
        listed = is_listed(cx, cx.link)
        return low + slot if listed == FALSE else ops.choose(listed, ops.load(_list(cx) + slot), low + slot)

    def rows(positions: Expr, axes: Sequence[Axis]) -> Expr:
        within_row = spread(cx, cx.lane(columns).index, [columns], axes)
        return chain_base(cx, params) + positions * extent(cx, columns) + within_row

    visits = (value for value in cx.kernel.values if value.op is graph.VISITED)
    live = next(visits, Value(graph.VISITED, (), (chain,), BOOL, chain.where, axis=chain))
    return Index("at", chain, lambda: _chain_positions(cx, chain), one, lambda: get(cx, live), low, high, low, rows)


def destinations(cx: Context, store: Store) -> Index:
    return by_index(cx, store.param, store.live) if store.live else along_chain(cx, store.targets)


def origin(cx: Context, param: Param) -> Expr:
    """The offset of what a task sees of a tensor. For a list of indices, that begins with its window."""
    lanes = cx.kernel.lanes(param.axes)
    window = filter(None, [cx.find("first", lanes[0])] if len(lanes) == 1 else [])
    return ops.total([*offsets(cx, param, (), dict.fromkeys(lanes)).shared, *window])


def chain_base(cx: Context, params: Sequence[Param]) -> Expr:
    """What the task sees of the tensor of the step's link."""
    terms = by_link(cx, [pointer(cx, each) for each in params]), by_link(cx, [origin(cx, each) for each in params])
    name = params[links(cx).index(cx.link)].name if cx.link else "link"
    return cx.shared(f"{name}_base", terms, link_scope(cx) or cx.root)


def _list(cx: Context) -> Expr:
    """The list of the step's link, if it has one."""
    assert cx.kernel.chain
    lists = [found.param if (found := picks(cx, link)) else None for link in links(cx)]
    stand_in = next(filter(None, lists))
    start = by_link(cx, [pointer(cx, each or stand_in) for each in lists])
    offset = by_link(cx, [origin(cx, each) if each else ZERO for each in lists])
    return cx.shared(f"{cx.kernel.chain.name}_list", [start, offset], link_scope(cx) or cx.root)


def _chain_positions(cx: Context, chain: Axis) -> Tile:
    lane = cx.lane(chain)
    if known := cx.recall(("positions", lane)):
        return known
    tile = Tile(cx.fact("low", chain) + lane.index, (chain,), I32, lane.scope)

    def picked(stop: Expr) -> Expr:
        return ops.load(_list(cx) + lane.index, mask=lane.index < stop, other=-1)

    if cx.link and (listed := is_listed(cx, cx.link)) != FALSE:
        tile = tile.becomes(ops.choose(listed, picked(lane.end), tile.expr))
    elif not cx.link and any(picks(cx, link) for link in chain.links):
        listed = cx.fact("listed", chain)
        found = named(cx, tile.becomes(picked(ops.where(listed, lane.end, 0))), "picked")
        tile = tile.becomes(ops.where(listed, found.expr, tile.expr))
    return cx.remember(("positions", lane), named(cx, tile, "position"))


def visited(cx: Context, value: Value) -> Tile:
    chain, lane = value.axis, cx.lane(value.axis)
    if not link_scope(cx):
        return _visited_across_links(cx.back_in(lane.scope), chain)

    def positions(inner: Context) -> Tile:
        tile = _chain_positions(inner, chain)
        return convert(inner, tile, F32) if branches_on_link(cx) else tile

    tile = in_range(
        cx, from_link(cx.back_in(lane.scope), "named", positions), cx.fact("low", chain), cx.fact("high", chain)
    )
    # In a pipeline, what lies beyond this core's part of the block is not its own.
    return tile.becomes(tile.expr & (lane.real if cx.plan.pipelined else TRUE))


def _visited_across_links(cx: Context, chain: Axis) -> Tile:
    """Every slot of a link with no list is live, so only the lists can rule one out."""
    lane = cx.lane(chain)
    live = cx.define("named", lane.real)
    for link in (link for link in chain.links if picks(cx, link)):
        inner, skipped, count = (
            replace(cx.nested(sealed=True), link=link),
            before(cx, link, "count"),
            cx.fact("count", link),
        )
        start = inner.shared("first", [remaining(ops.total(lane.start), skipped)], inner.scope)
        # Workaround `shift_list_on_chip`: a mask cannot leave out the start of a load.
        slots = inner.define("slots", ops.maximum(start, 0) + lane.steps)
        index = inner.define("picked", ops.f32(ops.load(_list(inner) + slots, mask=slots < count, other=-1)))
        if skipped:
            index = inner.define("moved", ops.gather(index, ops.maximum(lane.steps + ops.minimum(start, 0), 0), 0))
        place = inner.define("place", ops.f32(start + lane.steps))
        named_here = (index >= first(cx, link)) & (index < end(cx, link))
        inner.assign(live, live & ((place < 0) | (place >= count) | named_here))
        cx.add(Branch(is_listed(cx, link), inner.scope.body))
    return Tile(live, (chain,), BOOL, scope_of(cx, [chain]))
