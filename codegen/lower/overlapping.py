"""A kernel that slides where an instruction should span many rows: its tiles overlap.

A step stores the rows of its tile. For a `fold` it computes as many more as there are older taps, and for an `unfold`
it also reads that many before them. Each tap is then a slice.
"""

from collections.abc import Sequence
from functools import partial

from ..graph import F32, I32, Axis, Param, Store, Value
from ..graph import ops as graph
from ..tile import ONE, TRUE, ZERO, Branch, Expr, Loop, Operand, Over, Symbol, Type, ops
from . import taps
from .addresses import pointer
from .arithmetic import filled
from .context import Context, Lane, Tile
from .lanes import copies, spread, steps
from .positions import element_type, end, extent, switch, tile_size
from .stores import Effect, put, run, write
from .values import align, convert, formed, get, key, named, named_here, read


def lower_overlapping(cx: Context) -> None:
    taps.lower_sliding(cx, _walk_rows, _addend)


def _own_rows(cx: Context) -> Expr:
    return tile_size(cx, cx.unit, taps.slide_of(cx).axis)


def _walk_rows(cx: Context) -> None:
    slide, folds, size = taps.slide_of(cx), taps.of_kind(cx, graph.FOLD), _own_rows(cx)
    axis, stem = slide.axis, slide.axis.name.upper()
    older = cx.state("older", None, taps.width(cx) - 1, f"{stem}_OLDER", constant=True)
    span = cx.state("span", None, size + older if folds else size, f"{stem}_SPAN", constant=True)
    cx.state("read", None, span + older, f"{stem}_READ", constant=True)
    loop, step = cx.nested(), Symbol("step", Type(I32))
    loop.scope.facts["step", None] = step
    loop = loop.in_loop().with_lane(axis, _lane(loop, axis.name, step, span))
    own = _lane(loop, f"{axis.name}_own", step, size) if folds else loop.lane(axis)
    for value in cx.unit.values if folds else ():
        tapped = any(slide.taps in user.axes and value in user.args for user in cx.unit.values)
        if tapped and value.args and axis in value.axes and slide.taps not in value.axes:
            loop.scope.sources[value] = partial(_formed_for_slices, value=value)
    for value in taps.of_kind(cx, graph.UNFOLD):
        loop.scope.sources[value] = partial(_tap, value=value, extended=_extend(loop, value))
    stores = (store for store in cx.unit.stores if store not in cx.scope.sinks)
    loop.scope.sinks |= {store: partial(_store_own_rows, store=store, own=own) for store in stores if folds}
    for value in folds:
        _fold(loop, value, own)
    run(loop, taps.row_effects(loop))
    cx.add(Loop(Over.STEPS, step, cx.fact("stop", axis), loop.scope.body, cx.fact("start", axis), size))


def _steps(cx: Context, size: Expr) -> Expr:
    """Rows far apart could pass 32 bits. The compiler makes a stride of this, and no tile."""
    slide = taps.slide_of(cx)
    return steps(cx, slide.axis, size) * (ops.i64(taps.gap(cx)) if slide.step else ONE)


def _lane(cx: Context, name: str, row: Expr, size: Expr) -> Lane:
    axis, relative = taps.slide_of(cx).axis, _steps(cx, size)
    first = cx.define(f"{name}_first", taps.position(cx, row))
    index = cx.define(f"{name}_index", first + relative)
    inside = cx.define(f"{name}_ok", ops.arange(0, size) < cx.fact("rows", axis) - row)
    return Lane(cx.scope, size, index, end(cx, axis), (first,), (), index, relative, inside, inside)


def _once(cx: Context, tile: Expr) -> Expr:
    """Each slice of a computed tile would be formed afresh from the loads."""
    return ops.formed_once(tile) if cx.needs("reshape_before_slices") else tile


def _formed_for_slices(cx: Context, value: Value) -> Tile:
    tile, name = formed(cx, value), cx.kernel.name_of(value) or value.op.name
    return cx.remember(key(cx, value), named(cx, tile.becomes(_once(cx, tile.expr)), f"{name}_once", value))


def _rows(cx: Context, tile: Tile, first: Operand, count: Operand) -> Tile:
    """Some of a tile's rows, which are its first dimension."""
    tile = align(cx, tile, sorted(tile.axes, key=lambda axis: axis != taps.slide_of(cx).axis))
    rest = [cx.lane(axis).size for axis in tile.axes[1:]]
    return tile.becomes(ops.extract_slice(tile.expr, [first, *[0] * len(rest)], [count, *rest], [1] * len(tile.axes)))


def _with_rows(cx: Context, whole: Expr, rows: Expr, first: Operand, count: Operand, columns: Axis) -> Expr:
    return ops.insert_slice(whole, rows, [first, 0], [count, cx.lane(columns).size], [1, 1])


def _lead_in(cx: Context, param: Param, axes: Sequence[Axis]) -> tuple[Expr, Expr, Expr]:
    """Whether a tensor has the rows before the sequence, and their address and mask."""
    (found, first), pitch, columns = taps.lead_in(cx, param), extent(cx, axes[1]), cx.lane(axes[1])
    base = cx.shared(f"{param.name}_base", [pointer(cx, param), first * pitch], cx.scope)
    rows = spread(cx, _steps(cx, cx.fact("older")), axes[:1], axes) * pitch
    return found, base + rows + spread(cx, columns.index, axes[1:], axes), spread(cx, columns.mask, axes[1:], axes)


def _extend(cx: Context, value: Value) -> Tile:
    """The tile with the rows before it. A mask cannot leave out rows at the front, so the first is put together.

    Workaround `read_overlap_again`: if the loop carried those rows as a slice, each element would take 32 bytes.
    """
    (tensor,), axes, older, step = value.args, value.args[0].axes, cx.fact("older"), cx.fact("step")
    name, kind = cx.kernel.name_of(tensor), element_type(cx, tensor.dtype)
    extended = cx.symbol(f"{name}_all", Type(tensor.dtype, 2))

    def later(inner: Context) -> None:
        inner = inner.with_lane(axes[0], _lane(inner, extended.name, step - older, cx.fact("read")))
        inner.assign(extended, read(inner, tensor).expr)

    def with_lead_in(inner: Context) -> None:
        found, address, mask = _lead_in(inner, value.param, axes)
        rows = spread(inner, ops.arange(0, older) < ops.where(found, older, 0), axes[:1], axes)
        earlier = inner.define(value.param.name, ops.cast(ops.load(address, mask=rows & mask, other=0.0), kind))
        inner.assign(extended, _with_rows(inner, extended, earlier, 0, older, axes[1]))

    def first(inner: Context) -> None:
        zeros = ops.zeros([cx.fact("read"), cx.lane(axes[1]).size], kind)
        inner.assign(extended, _with_rows(inner, zeros, read(inner, tensor).expr, older, cx.fact("span"), axes[1]))
        for param in value.params:
            inner.branch(ops.both(switch(cx, param.name) if param.optional else TRUE, taps.width(cx) > 1), with_lead_in)

    cx.branch(step > 0, later, first)
    return named(cx, Tile(_once(cx, ops.f32(extended)), axes, F32, cx.scope), f"{name}_wide")


def _tap(cx: Context, value: Value, extended: Tile) -> Tile:
    rows = _rows(cx, extended, cx.fact("older") - taps.age(cx), cx.fact("span"))
    return cx.remember(key(cx, value), named(cx, rows, cx.kernel.name_of(value) or "rows"))


def _addend(cx: Context, store: Store) -> Tile:
    terms, axis = convert(cx, get(cx, store.value.args[0]), F32), taps.slide_of(cx).axis
    own = _rows(cx, terms, 0, _own_rows(cx)) if taps.of_kind(cx, graph.FOLD) else terms
    total = ops.REDUCTIONS["sum"](own.expr, axis=own.axes.index(axis))
    return Tile(total, tuple(each for each in own.axes if each != axis), F32, own.scope)


def _store_own_rows(cx: Context, store: Store, own: Lane) -> None:
    tile = filled(cx, store.value, cx.kernel.store_axes(store), store.param.dtype)
    put(cx.with_lane(taps.slide_of(cx).axis, own), store, align(cx, _rows(cx, tile, 0, _own_rows(cx)), tile.axes))


def _fold(cx: Context, value: Value, own: Lane) -> None:
    def term(tap: Context) -> Tile:
        return _rows(tap, filled(tap, value.args[0], value.axes), taps.age(tap), _own_rows(cx))

    newest, *older = copies(cx, [value.axis])
    total = named_here(newest, term(newest), cx.kernel.name_of(value) or "folded", value)
    for tap in older:
        tap.assign(total.variable, total.expr + term(tap).expr)
    stores = [store for store in cx.unit.stores if store.value is value]
    run(
        cx,
        [
            Effect(value.args[0], (), partial(_store_folded, store=each, total=total, own=own), each.when)
            for each in stores
        ],
    )


def _store_folded(cx: Context, store: Store, total: Tile, own: Lane) -> None:
    """The rows before a sequence take the terms of its first rows that reach back that far."""
    param, value, older = store.param, store.value, cx.fact("older")
    if not cx.kernel.leads_in(param):
        put(cx.with_lane(value.axes[0], own), store, convert(cx, total, param.dtype))
        return
    outer = cx.nested(sealed=True)
    (found, address, mask), inner = _lead_in(outer, param, value.axes), outer.nested(sealed=True)
    zeros = ops.zeros([older, cx.lane(value.axes[1]).size], F32)
    edge = inner.define(f"{total.variable.name}_before", zeros)
    for tap in copies(inner, [value.axis]):
        if age := taps.age(tap):
            rows = _rows(tap, filled(tap, value.args[0], value.axes), ZERO, age).expr
            tap.assign(edge, edge + _with_rows(tap, zeros, rows, older - age, age, value.axes[1]))
    write(inner, param, address, convert(inner, total.becomes(edge), param.dtype), mask)
    outer.add(Branch(found & cx.fact("step").equals(0), inner.scope.body))
    cx.add(Branch(taps.width(cx) > 1, outer.scope.body))
