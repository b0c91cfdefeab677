"""Rows that are read or added to by index, along a chain, or through pages."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ..graph import I32, UNIT, Axis, Param, Store, Value
from ..graph.integers import as_run
from ..tile import ZERO, Assign, Barrier, Block, Branch, Comment, Expr, Loop, Over, Symbol, Type, ops
from ..tile import Store as Write
from .addresses import address, pointer
from .chains import from_link
from .context import Context, Tile
from .indices import Index, along_chain, by_index, chain_base, destinations, in_range, index_at
from .lanes import mask, shape, spread
from .ordering import is_logged, log_rows
from .positions import block, element_type, extent, point, scope_of
from .values import loaded, named, read


def _column(positions: Expr) -> Expr:
    return ops.expand(positions, [True, False])


def _row(positions: Expr) -> Expr:
    return ops.expand(positions, [False, True])


class _RowLoop(NamedTuple):
    """It forms each slot's position alone: one taken from a tile would also be sent to the cube."""

    row: Symbol
    rows: Expr
    position: Symbol
    locate: Assign
    address: Expr

    def around(self, body: Block) -> Loop:
        return Loop(Over.ELEMENTS, self.row, self.rows, [self.locate, *body])


def _row_loop(cx: Context, index: Index, columns: Axis) -> _RowLoop:
    slots, row = cx.lane(index.slots), cx.symbol("row", Type(I32))
    start = cx.shared("first", slots.start, slots.scope)
    found = index.one(start + row)
    position = cx.symbol(index.name, found.type)
    address = index.address(ops.i64(position), (index.slots, columns))
    return _RowLoop(row, ops.minimum(slots.size, slots.end - start), position, Assign((position,), (found,)), address)


def _run_of_columns(cx: Context, param: Param, live: Value, axes: Sequence[Axis]) -> tuple[Expr, Expr]:
    """The addresses and the mask of evenly spaced elements. The mask only bounds a lane, which Ascend needs."""
    run = as_run(live.args[0])
    assert run
    (axis, step), size = run, extent(cx, live.axis)
    start = cx.shared(f"{live.axis.name}_start", [ops.confine(index_at(cx, live.args[0], ZERO), 0, size)], cx.scope)
    lane, count = cx.lane(axis), ops.cdiv(size - start, step) if step > 1 else size - start
    positions = spread(cx, lane.index, [axis], axes) * step + start
    return address(cx, param, axes, {live.axis: positions}), mask(
        cx, axes, {axis: lane.index < ops.minimum(count, lane.end)}
    )


def gather(cx: Context, value: Value) -> Tile:
    if value.args[0].axis == value.param.axes[-1]:
        axes = cx.unit.dimensions(value.axes)
        place, inside = _run_of_columns(cx, value.param, value.args[0], axes)
        tile = Tile(ops.load(place, mask=inside, other=0.0), axes, value.dtype, cx.scope)
        return loaded(cx, tile, value, cx.kernel.name_of(value) or "columns")
    return _gather(cx, value, by_index(cx, value.param, value.args[0]))


def fetch(cx: Context, value: Value) -> Tile:
    name = cx.kernel.name_of(value) or "rows"
    if value.axes[0].links:
        return from_link(cx, name, lambda inner: _gather(inner, value, along_chain(inner, value.params)))
    users = [each for each in cx.unit.values if value in each.args and cx.unit.owns(each)]
    if cx.plan.pipelined and not (users or any(store.value is value for store in cx.unit.stores)):
        return _pages(cx, value)  # it goes to its ring, and only if it is in pages
    forms = partial(_pages, value=value), partial(read, value=value)
    return cx.back_in(scope_of(cx, value.param.axes)).either(name, cx.fact("paged", value.axes[0]), *forms)


def _gather(cx: Context, value: Value, index: Index) -> Tile:
    axes, positions, name = cx.unit.dimensions(value.axes), index.tile(), cx.kernel.name_of(value) or "rows"
    outer = [axis for param in value.params for axis in param.axes if point(cx, axis)]
    scope = cx.deepest(positions.scope, scope_of(cx, [*outer, axes[1]]))
    if not cx.plan.target.clamps_gathers:
        place = index.address(_column(ops.i64(positions.expr)), axes)
        load = ops.load(place, mask=mask(cx, axes, {axes[0]: index.live().expr}), other=0.0)
        return loaded(cx, Tile(load, axes, value.dtype, scope), value, name)
    loop, columns, kind = _row_loop(cx, index, axes[1]), cx.lane(axes[1]), element_type(cx, value.dtype)
    tile, data = (cx.symbol(each, Type(value.dtype, 2)) for each in (name, "data"))
    clamped, at = cx.symbol("clamped", positions.expr.type), loop.position
    even = (extent(cx, axes[1]) % block(cx, axes[1])).equals(0)

    fetched = ops.load(index.address(_column(ops.i64(clamped)), axes))
    at_once: Block = [
        Comment("These row transfers overlap, but ignore any mask: so clamp, then clear the dead rows."),
        Assign((clamped,), (ops.maximum(ops.minimum(positions.expr, index.high - 1), index.floor),)),
        Assign((tile,), (ops.only_live(fetched, in_range(cx, positions, index.low, index.high).expr),)),
    ]
    placed = ops.insert_slice(tile, data, [loop.row, 0], [1, columns.size], [1, 1])
    row = ops.load(loop.address, mask=_row(columns.mask), other=0.0)
    waits = cx.plan.pipelined and cx.needs("barrier_before_rows")
    one_by_one: Block = [
        *[Barrier("with no live row, no load would hold the tile's store until its slot is free")] * waits,
        Assign((tile,), (ops.zeros(shape(cx, axes), kind),)),
        loop.around(
            [Branch((at >= index.low) & (at < index.high), [Assign((data,), (row,)), Assign((tile,), (placed,))])]
        ),
    ]
    cx.add(Branch(even, at_once, one_by_one), scope, cx.kernel.stage_of(value))
    return Tile(tile, axes, value.dtype, scope)


def _pages(cx: Context, value: Value) -> Tile:
    """A page number that is out of range reads the nearest page."""
    (axis, columns), pool = value.axes, pointer(cx, value.param)
    assert axis.ragged and axis.page
    lane, page, width, last = cx.lane(axis), extent(cx, axis.page), extent(cx, columns), cx.fact("pages", axis) - 1
    table = cx.fact("table", axis) + cx.fact("point", axis.ragged) * (extent(cx, axis) // page)
    across, inner_axes = cx.lane(columns), value.param.axes[2:]
    if between := [each for each in inner_axes[:-1] if each != UNIT]:
        width = ops.product(extent(cx, each) for each in (*between, columns))
        steps = (ops.product(extent(cx, a) for a in (*between[n + 1 :], columns)) for n in range(len(between)))
        terms = [cx.fact("point", each) * step for each, step in zip(between, steps, strict=True)]
        pool = cx.shared(f"{value.param.name}_pool", [pool, *terms], cx.scope)
    if not cx.plan.target.clamps_gathers:
        number = cx.define(
            "page", ops.i64(ops.confine(ops.load(table + lane.index // page, mask=lane.mask, other=0), 0, last))
        )
        address = pool + _column(number * page + lane.index % page) * width + _row(across.index)
        return Tile(
            ops.load(address, mask=mask(cx, value.axes), other=value.dtype.blank), value.axes, value.dtype, cx.scope
        )
    # In runs of rows that each lie within a page.
    start, run, inner = cx.shared("first", lane.start, lane.scope), cx.fact("run", axis), cx.nested()
    tile, row = (
        cx.define("runs", ops.zeros(shape(cx, value.axes), element_type(cx, value.dtype))),
        cx.symbol("run", Type(I32)),
    )
    number = inner.define("run_page", ops.i64(ops.confine(ops.load(table + (start + row) // page), 0, last)))
    base = inner.define("run_base", pool + (number * page + (start + row) % page) * width)
    address = base + inner.define("run_rows", _column(ops.arange(0, run))) * width + _row(across.index)
    data = inner.define("run_data", ops.load(address, mask=_row(across.mask), other=value.dtype.blank))
    inner.assign(tile, ops.insert_slice(tile, data, [row, 0], [run, across.size], [1, 1]))
    cx.add(Loop(Over.ELEMENTS, row, ops.minimum(lane.end - start, lane.size), inner.scope.body, step=run))
    return Tile(tile, value.axes, value.dtype, cx.scope)


def scatter(cx: Context, store: Store, tile: Tile) -> None:
    """Add rows to a `Sum`, or an element for each pick."""
    axes = cx.kernel.store_axes(store)
    if store.live and store.live.axis == store.param.axes[-1]:
        place, inside = _run_of_columns(cx, store.param, store.live, axes)
        cx.add(Write(place, tile.expr, inside, True), stage=store.stage)
        return
    if len(axes) == 1:
        lane = cx.lane(axes[0])
        stop = lane.end if cx.link else ops.where(cx.fact("listed", axes[0]), lane.end, 0)
        cx.add(Write(chain_base(cx, store.targets) + lane.index, tile.expr, lane.index < stop, True), stage=store.stage)
        return
    tile = tile if isinstance(tile.expr, Symbol) else named(cx, tile, "addend")
    if not is_logged(cx, store):
        _add_rows(cx, store, tile)
        return
    if not cx.plan.target.has_engines:
        destinations(cx, store).tile()  # within the branch, the list would be read again for each tile of the rows
    cx.branch(cx.fact("ordered"), *(partial(way, store=store, tile=tile) for way in (log_rows, _add_rows)))


def _add_rows(cx: Context, store: Store, tile: Tile) -> None:
    axes, index = cx.kernel.store_axes(store), destinations(cx, store)
    if cx.needs("scatter_by_row"):  # a masked scatter would move one element at a time
        cx.add(_by_row(cx, index, axes, tile), stage=store.stage)
        return
    address = index.address(_column(ops.i64(index.tile().expr)), axes)
    cx.add(Write(address, tile.expr, mask(cx, axes, {axes[0]: index.live().expr}), True), stage=store.stage)


def _by_row(cx: Context, index: Index, axes: Sequence[Axis], tile: Tile) -> Loop:
    loop, columns, inner = _row_loop(cx, index, axes[1]), cx.lane(axes[1]), cx.nested()
    inner.add(Comment("A dead row moves nothing. If it were skipped, a flag could overtake the tile's load."))
    live = inner.define("named", (loop.position >= index.low) & (loop.position < index.high))
    inner.assign(loop.position, ops.where(live, loop.position, 0))
    data = inner.define("data", ops.extract_slice(tile.expr, [loop.row, 0], [1, columns.size], [1, 1]))
    inner.add(Write(loop.address, data, _row(columns.index) < ops.where(live, extent(cx, axes[1]), 0), True))
    return loop.around(inner.scope.body)
