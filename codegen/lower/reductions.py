"""Sums, extremes and running sums, and the loops that form them, or a product, tile by tile."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from ..graph import F32, Phase, Value, cone, optional_inputs
from ..graph import ops as graph
from ..schedule.plan import ordered
from ..tile import Apply, Expr, lift, ops
from .arithmetic import apply
from .context import Context, Scope, Tile
from .lanes import copies, shape
from .loops import in_parts, parts
from .padding import with_identity
from .positions import element_type, point, scope_of, tile_size
from .products import dot, is_in_pieces, result_axes
from .values import align, convert, key, named, uniform

LONG_PRODUCT = 2048


def reduce(cx: Context, value: Value) -> Tile:
    """Over the part of its axis that is at hand."""
    operand = convert(cx, with_identity(cx, value.args[0], value), F32)
    if value.axis not in operand.axes:
        return operand
    function = ops.REDUCTIONS[value.op.name]
    if not cx.frame:
        expr = function(operand.expr, axis=operand.axes.index(value.axis))
    else:
        expr = (
            function(operand.expr, axis=cx.frame.index(value.axis), keep_dims=True)
            if value.axes
            else function(operand.expr)
        )
    return Tile(expr, tuple(axis for axis in operand.axes if axis != value.axis), F32, operand.scope)


def running_sum(cx: Context, value: Value) -> Tile:
    tile, axis, target = convert(cx, with_identity(cx, value.args[0], value), F32), value.axis, cx.plan.target
    if value.rounding and target.scans_by_product:
        how = element_type(cx, value.rounding), tile.axes.index(axis)
        return tile.becomes(ops.cumsum_by_product(tile.expr, *how, REVERSE=value.reverse, OWN=not value.exclusive))
    if tile.axes[-1] == axis and cx.needs("transpose_scans"):  # along the last axis it would be a scalar loop
        tile = align(cx, tile, (axis, *tile.axes[:-1]))
    dimension = (cx.frame or tile.axes).index(axis)
    if value.exclusive and target.scans_any_function:
        return tile.becomes(ops.cumsum_before(tile.expr, AXIS=dimension, REVERSE=value.reverse))
    if value.exclusive:
        tile = align(cx, tile, (axis, *(each for each in tile.axes if each != axis)))
        tile, dimension = tile.becomes(ops.shifted(tile.expr, REVERSE=value.reverse)), 0
    return tile.becomes(ops.cumsum(tile.expr, axis=dimension, reverse=value.reverse or None))


def terms(cx: Context, value: Value) -> list[Value]:
    """If a value is formed part by part, the reduction that it is, or the products that it adds up."""
    if not cx.unit.owns(value):
        return []
    if value.reduces:
        return [value] if in_parts(cx, value.axis) else []
    if value.op is not graph.ADD or any(cx.usage.counts[operand] > 1 for operand in value.args):
        return []
    left, right = (terms(cx, operand) for operand in value.args)
    kinds = {(term.op, term.axis, frozenset(term.axes)) for term in left + right}
    return left + right if left and right and len(kinds) == 1 and left[0].op is graph.DOT else []


def home(cx: Context, value: Value) -> Scope:
    """Where a value that is formed part by part has its loop."""
    in_loop = [cx.loop] if cx.loop and cx.kernel.staging[value].phase is Phase.LOOP else []
    task = filter(None, (point(cx, walk.axis) for walk in cx.kernel.tasks))
    return cx.deepest(scope_of(cx, value.axes), *in_loop, *task)


def part_by_part(cx: Context, value: Value) -> Tile | None:
    if not terms(cx, value):
        return None
    if cx.kernel.slide:
        return _over_taps(cx, value)
    accumulate(cx, value)
    return cx.recall(key(cx, value))


def _over_taps(cx: Context, value: Value) -> Tile:
    """The total starts from the newest tap's part."""
    outer = cx.back_in(home(cx, value))
    newest, *older = copies(outer, [value.axis])
    name = cx.kernel.name_of(value) or value.op.name
    total = named(newest, replace(reduce(newest, value), scope=outer.scope), name, value)
    for tap in older:
        tap.assign(total.variable, next(_with_part(tap, total, [value])))
    return outer.remember(key(outer, value), total)


def _companions(cx: Context, value: Value) -> list[Value]:
    """A reduction, and those like it that can share its loop, and so its loads."""
    summed = {operand for each in cx.unit.values if each.op is graph.ADD and terms(cx, each) for operand in each.args}

    def kind(each: Value) -> Hashable:
        stage, parted = cx.kernel.staging[each], frozenset(lane for lane in each.axes if in_parts(cx, lane))
        return (
            stage if cx.plan.pipelined else stage.phase,
            terms(cx, each)[0].axis,
            parted,
            frozenset(optional_inputs(each)),
        )

    def joins(other: Value) -> bool:
        if other in summed or other in cx.postponed or not terms(cx, other) or kind(other) != kind(value):
            return False
        independent = not any(each in group for each in cone(other.args)) and other not in cone([value])
        return independent and not cx.recall(key(cx, other))

    group = [value]
    group += filter(joins, cx.unit.values)
    return sorted(group, key=cx.unit.values.index)


def accumulate(cx: Context, value: Value, alongside: Callable[[Context], None] = lambda _: None) -> None:
    """Reduce over an axis part by part."""
    axis, group, cx = terms(cx, value)[0].axis, _companions(cx, value), cx.back_in(home(cx, value))
    totals, late = {}, [each for each in group if cx.plan.folds_late(cx.unit, each)]
    for each in group:
        first = cx.kernel.summed_product(each) or terms(cx, each)[0]
        axes = result_axes(cx, first) if first.op is graph.DOT else ordered(cx.plan, each.axes)
        start = replace(uniform(cx, first.op.identity, axes, each.dtype), scope=cx.scope)
        if each in late:
            sizes = [*shape(cx, start.axes), tile_size(cx, cx.unit, axis)]
            start = replace(start, expr=ops.zeros(sizes, lift(F32)), axes=(*start.axes, axis))
        name = cx.kernel.name_of(each) or f"{first.op.name}_{axis.name}"
        totals[each] = named(cx, start, f"{name}_parts" if each in late else name, each)
    for part in parts(cx, axis, adds_products=cx.unit.engine == "cube"):
        for each, total in totals.items():
            if each in late:
                addend = convert(part, with_identity(part, each.args[0], each), F32)
                part.assign(total.variable, total.expr + align(part, addend, total.axes).expr)
                continue
            for expr in _with_part(part, total, terms(cx, each)):
                part.assign(total.variable, expr)
        alongside(part)
    for each, total in totals.items():
        if each in late:
            folded = replace(total, expr=ops.REDUCTIONS["sum"](total.expr, axis=1), axes=total.axes[:1])
            total = named(cx, folded, cx.kernel.name_of(each) or f"sum_{axis.name}", each)
        cx.remember(key(cx, each), total)


def _with_part(cx: Context, total: Tile, summands: list[Value]) -> Iterator[Expr]:
    """The total, as each term's part joins it."""
    first = summands[0]
    if (inner := cx.kernel.summed_product(first)) and not terms(cx, inner):
        yield dot(cx, inner, total).expr
    elif first.op is not graph.DOT:
        yield apply(graph.JOINS[first.op], [total.expr, align(cx, reduce(cx, first), total.axes).expr])
    elif _is_long(cx, first) and is_in_pieces(cx, first):
        for term in summands:
            added = dot(cx, term, total).expr
            assert isinstance(added, Apply)
            yield added.with_options(ADD_OUTSIDE=True) if added.op is ops.dot_in_pieces else added
    elif _is_long(cx, first):
        product = dot(cx, first)
        assert isinstance(product.expr, Apply)
        # The option means nothing for these types, but keeps Triton from folding the sum back into the product.
        product = product.becomes(product.expr.with_options(max_num_imprecise_acc=1))
        for term in summands[1:]:
            product = dot(cx, term, product)
        yield total.expr + product.expr
    else:
        yield from (dot(cx, term, total).expr for term in summands)


def _is_long(cx: Context, product: Value) -> bool:
    """Tensor cores truncate as they accumulate, so the tiles of a long product are added outside them."""
    block = cx.plan.schedule.blocks.get(product.axis)
    depth = (block and block.limit) or product.axis.at_most
    return depth > LONG_PRODUCT and product.dtype == F32 and cx.needs("add_long_products_outside")
