"""Forms a value when it is first asked for, and brings tiles to a type and an order of axes."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from ..graph import F32, I64, Axis, DType, Value
from ..graph import ops as graph
from ..schedule.plan import ordered
from ..tile import lift, ops
from .addresses import address
from .context import Context, Tile
from .lanes import shape, spread, tensor_mask
from .positions import block, element_type, end, extent, scope_of

MOST_NODES = 100  # of an expression. Python nests only so deep, and what has no name is spelled out at each use.


def key(cx: Context, value: Value) -> Hashable:
    return value, *map(cx.lane, value.axes)


def is_given(cx: Context, value: Value) -> bool:
    """Whether a value is given here: by another unit, the step before or, after the loop, its last step."""
    ended = cx.loop not in cx.chain
    return not cx.unit.owns(value) or (ended and any(value is carry.update for carry in cx.kernel.carries))


def get(cx: Context, value: Value) -> Tile:
    if known := cx.recall(key(cx, value)):
        return known
    source = next((scope.sources[value] for scope in reversed(cx.chain) if value in scope.sources), None)
    return source(cx) if source else formed(cx, value)


def formed(cx: Context, value: Value) -> Tile:
    """From its operands. It gets a variable if the spec names it."""
    tile, name = compute(cx, value), cx.kernel.name_of(value)
    if cx.recall(key(cx, value)):  # its rule has given it one
        return tile
    if value.op in (graph.WITHIN, graph.VISITED):
        tile = named(cx, tile, name or "live")
    elif name and value.op not in (graph.SCALAR, graph.SWITCH) and not value.tensors:
        tile = named(cx, tile, name, value)
    elif tile.expr.nodes > MOST_NODES:
        tile = named(cx, tile, "partial", value)
    return cx.remember(key(cx, value), tile)


def compute(cx: Context, value: Value) -> Tile:
    return next(filter(None, (rule(cx, value) for rule in cx.rules[value.op])))


def named(cx: Context, tile: Tile, name: str, value: Value | None = None) -> Tile:
    """In a variable, as far out as it is valid."""
    scope = cx.deepest(tile.scope)
    return replace(
        tile, expr=cx.define(name, tile.expr, scope, cx.kernel.stage_of(value) if value else None), scope=scope
    )


def named_here(cx: Context, tile: Tile, name: str, value: Value | None = None) -> Tile:
    """In a new variable, which may be assigned again."""
    return named(cx, replace(tile, scope=cx.scope), name, value)


def convert(cx: Context, tile: Tile, dtype: DType) -> Tile:
    return (
        tile if tile.dtype == dtype else replace(tile, expr=ops.cast(tile.expr, element_type(cx, dtype)), dtype=dtype)
    )


def renamed(tile: Tile, new: Mapping[Axis, Axis]) -> Tile:
    return replace(tile, axes=tuple(new.get(axis, axis) for axis in tile.axes))


def align(cx: Context, tile: Tile, axes: Sequence[Axis]) -> Tile:
    """Transposed and expanded, so that it broadcasts against a tile with these axes."""
    order, expr = tuple(axis for axis in axes if axis in tile.axes), tile.expr
    if order != tile.axes and not cx.frame:
        expr = ops.trans(expr, *([tile.axes.index(axis) for axis in order] if len(order) > 2 else []))
    return replace(tile, expr=spread(cx, expr, order, axes), axes=order)


def uniform(cx: Context, number: float, axes: Sequence[Axis], dtype: DType = F32) -> Tile:
    """A whole tile of one number."""
    sizes, kind = shape(cx, cx.unit.dimensions(axes)), element_type(cx, dtype)
    expr = ops.full(sizes, number, kind) if number else ops.zeros(sizes, kind)
    return Tile(expr, cx.unit.dimensions(axes), dtype, scope_of(cx, axes))


def read(cx: Context, value: Value) -> Tile:
    param, axes = value.param, cx.unit.dimensions(value.axes)
    mask, scope = tensor_mask(cx, param, axes), scope_of(cx, [*param.axes, *axes])
    load = ops.load(address(cx, param, axes), mask=mask, other=param.dtype.blank)
    return align(cx, Tile(load, axes, param.dtype, scope), ordered(cx.plan, axes))


def loaded(cx: Context, tile: Tile, value: Value, name: str) -> Tile:
    """Name a load. What only feeds arithmetic is widened once, here."""
    computed_with = any(value in user.args and cx.unit.owns(user) for user in cx.unit.values)
    if tile.dtype.kind == "float" and computed_with and value not in cx.usage.narrow:
        tile = convert(cx, tile, F32)
    return named(cx, tile, name, value)


def tensor(cx: Context, value: Value) -> Tile:
    return loaded(cx, read(cx, value), value, cx.kernel.name_of(value) or value.param.name)


def constant(cx: Context, value: Value) -> Tile:
    return Tile(lift(value.number), (), F32, cx.root)


def size(cx: Context, value: Value) -> Tile:
    if not value.axis.ragged:
        return Tile(ops.f32(extent(cx, value.axis)), (), F32, cx.root)
    return Tile(ops.i64(cx.fact("length", value.axis)), (), I64, scope_of(cx, [value.axis.ragged]))


def position(cx: Context, value: Value) -> Tile:
    if not value.axes:
        return Tile(ops.f32(cx.fact("point", value.axis)), (), F32, scope_of(cx, [value.axis]))
    lane = cx.lane(value.axis)
    return Tile(ops.cast(lane.index, value.dtype), cx.unit.dimensions(value.axes), value.dtype, lane.scope)


def block_edge(cx: Context, value: Value) -> Tile:
    start = cx.fact("start", value.axis)
    last = ops.minimum(start + block(cx, value.axis), end(cx, value.axis)) - 1
    return Tile(ops.i64(start if value.op is graph.FIRST else last), (), I64, cx.scope)


def scalar(cx: Context, value: Value) -> Tile:
    return Tile(cx.fact("scalar", value.param), (), value.dtype, cx.root)


def rename(cx: Context, value: Value) -> Tile:
    return renamed(get(cx, value.args[0]), value.renaming)
