"""Matrix products and their operands."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..graph import BOOL, F32, Axis, DType, Value, added_product, cone, operand_type
from ..graph import ops as graph
from ..schedule.plan import Plan, product_axes
from ..tile import Symbol, ops
from . import slots
from .arithmetic import combine
from .context import Context, Tile, Usage
from .lanes import shape
from .loops import in_parts
from .padding import with_identity
from .positions import switch
from .values import align, convert, get, key, named, named_here, renamed


def usage_of(plan: Plan) -> Usage:
    kernel = plan.kernel
    counts = Counter(operand for value in kernel.values for operand in value.args)
    counts.update([*(store.value for store in kernel.stores), *(carry.update for carry in kernel.carries)])
    operands = [(each, operand_type(value)) for value in kernel.values if value.op is graph.DOT for each in value.args]
    products = {
        each.source
        for each, dtype in operands
        if plan.target.multiplies_narrow and _is_narrow_product(each.source, dtype)
    }
    narrow = {value for each, _ in operands for value in (each, each.source)}
    narrow.update(cone(products, lambda value: value.op is graph.ROUNDED))
    return Usage(counts, frozenset(narrow), frozenset(products))


def _is_narrow(value: Value, dtype: DType) -> bool:
    """Whether a tile is exactly of a type that can be narrower than f32."""
    own = value.rounding if value.op is graph.ROUNDED else value.dtype if value.op is graph.TENSOR else None
    return dtype != F32 and dtype == own


def _is_narrow_product(value: Value, dtype: DType) -> bool:
    if value.op is graph.WHERE:
        return all(_is_narrow_product(arm, dtype) for arm in value.numbers)
    return value.op is graph.MUL and all(_is_narrow(factor, dtype) for factor in value.args)


def operand_key(cx: Context, value: Value, product: Value) -> Hashable:
    return key(cx, value), product.axis, operand_type(product)


def operand(cx: Context, value: Value, product: Value) -> Tile:
    """Masked and rounded."""
    if cx.plan.groups:
        return slots.operand(cx, value, product)
    source, dtype = value.source, operand_type(product)  # with no mask to apply, one copy serves under all its names
    exact = cx.plan.is_exact(product.axis) and not cx.recall(operand_key(cx, value, product))
    kept = (key(cx, source), dtype) if exact else operand_key(cx, value, product)
    if not (tile := cx.recall(kept)):
        own = source if exact else value
        tile = _in_type(cx, own) if source in cx.usage.narrow_products else get(cx, own)
        tile = convert(cx, tile if exact else with_identity(cx, value, product, tile), dtype)
        if not isinstance(tile.expr, Symbol):
            stem = cx.kernel.name_of(value) or cx.kernel.name_of(source) or "operand"
            tile = named(cx, tile, f"{stem}_{dtype.name}", source)
        cx.remember(kept, tile)
    return renamed(tile, dict(zip(source.axes, value.axes, strict=True))) if exact else tile


def _in_type(cx: Context, value: Value) -> Tile:
    """A product of narrow values, in their type. It rounds the same, and is formed two at a time."""
    if value.op is graph.TENSOR:
        return get(cx, value)
    if value.op is graph.RENAME:
        return renamed(_in_type(cx, value.args[0]), value.renaming)
    if not (tile := cx.recall(kept := (key(cx, value), "narrow"))):
        if value.rounding:
            tile = convert(cx, get(cx, value.args[0]), value.rounding)
        else:
            parts = [get(cx, each) if each.dtype == BOOL else _in_type(cx, each) for each in value.args]
            tile = replace(combine(cx, value, parts, parts[-1].dtype), dtype=parts[-1].dtype)
        name = cx.kernel.name_of(value)
        tile = cx.remember(kept, named(cx, tile, f"{name}_{tile.dtype.name}", value) if name else tile)
    return tile


def result_axes(cx: Context, product: Value) -> tuple[Axis, ...]:
    """The cube cannot transpose a result, so there a product is formed the way round that it is stored."""
    if not cx.plan.pipelined:
        return product_axes(cx.plan, cx.unit, product)
    stored = [(ring.value, ring.layout) for ring in cx.plan.rings if ring.writer is cx.unit]
    stored += [(store.value, cx.kernel.lanes(store.param.axes)) for store in cx.unit.stores]
    layouts = (axes for value, axes in stored if product in cone([value], lambda each: each.op is graph.DOT))
    return cx.unit.dimensions(next(layouts))


def is_in_pieces(cx: Context, product: Value) -> bool:
    """The last bit of a large logit shows in its exponential, and a backward must find the forward's again."""
    if not (cx.needs("logits_in_pieces") and "f32" in operand_type(product).choices):
        return False
    powers = (value for value in cx.kernel.values if value.op is graph.EXP)
    return product in cone(powers, lambda each: each.op is graph.DOT or each.op is graph.CARRY)


def dot(cx: Context, product: Value, total: Tile | None = None) -> Tile:
    rows, columns = total.axes if total else result_axes(cx, product)
    left, right = product.args if rows in product.args[0].axes else reversed(product.args)
    a = align(cx, operand(cx, left, product), (rows, product.axis))
    b = align(cx, operand(cx, right, product), (product.axis, columns))
    tiles = [a, b, *filter(None, [total])]
    form = ops.dot_in_pieces if is_in_pieces(cx, product) else ops.dot
    formed = form(*(each.expr for each in tiles), shape=shape(cx, (rows, columns)) if cx.plan.groups else None)
    formed = formed if product.dtype == F32 else formed.with_options(out_dtype=product.dtype)
    return Tile(formed, (rows, columns), product.dtype, cx.deepest(*(each.scope for each in tiles)))


def _adds_product(cx: Context, value: Value) -> bool:
    product, uses = added_product(value), cx.usage.counts
    if not product or not cx.unit.owns(product) or uses[product] + uses[value.args[1]] > 2:
        return False
    return set(value.args[0].axes) == set(product.axes) and not in_parts(cx, product.axis)


def _added_products(cx: Context, value: Value) -> Sequence[Value]:
    total, addend = value.args
    if addend.op is graph.DOT:
        return [addend] * _adds_product(cx, value)
    alone = cx.unit.owns(addend) and all(cx.usage.counts[each] == 1 for each in (addend, *addend.args))
    if not (alone and addend.op is graph.ADD and set(total.axes) == set(addend.axes)):
        return ()
    stage = cx.kernel.stage_of(addend)
    direct = (
        each.op is graph.DOT and not in_parts(cx, each.axis) and cx.kernel.stage_of(each) == stage
        for each in addend.args
    )
    return addend.args if all(direct) else ()


def add_products(cx: Context, value: Value) -> Tile | None:
    """`x + dot(...)` or `x + (dot(...) + dot(...))`, formed straight onto x."""
    if not (products := _added_products(cx, value)):
        return None
    total = convert(cx, get(cx, value.args[0]), F32)
    for product in products:
        total = dot(cx, product, total)
    return total


def add_switched_product(cx: Context, value: Value) -> Tile | None:
    """`x + (dot(...) if switch else 0.0)`."""
    if not (value.args[1].op is graph.SWITCH and _adds_product(cx, value)):
        return None
    total, addend = named_here(cx, convert(cx, get(cx, value.args[0]), F32), "total", value), value.args[1]
    condition = ops.every_switch(switch(cx, name) for name, _ in addend.when)
    cx.branch(condition, lambda inner: inner.assign(total.variable, dot(inner, addend.args[0], total).expr))
    return total
