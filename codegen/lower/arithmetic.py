"""Elementwise operations, on floats and on whole numbers."""

from collections.abc import Sequence
from dataclasses import replace

from ..graph import BOOL, F32, I8, I64, Axis, DType, Value, cone
from ..graph import ops as graph
from ..schedule.plan import ordered
from ..tile import SIGNS, Expr, lift, ops
from .context import Context, Tile
from .lanes import shape, spread
from .positions import element_type, extent, scope_of
from .values import MOST_NODES, align, compute, convert, get, key, named, uniform

WHOLE_ONLY = 1.5 * 2**23


def apply(op: graph.Op, operands: Sequence[Expr], exact: bool = False) -> Expr:
    if op in (graph.MAXIMUM, graph.MINIMUM):
        # Without that option, Ascend spends six more instructions on choosing the operand that is not NaN.
        function = ops.maximum if op is graph.MAXIMUM else ops.minimum
        return function(*operands, propagate_nan=None if exact else True)
    divide = ops.floor_divide_tiles if any(each.type.rank for each in operands) else ops.floor_divide
    special = {graph.WHERE: ops.where, graph.FLOORDIV: divide}
    return (special.get(op) or SIGNS.get(op.name) or ops.function(op.name))(*operands)


def combine(cx: Context, value: Value, operands: Sequence[Tile], kind: DType = F32) -> Tile:
    """A value's operation, of these operands in one type."""
    lanes, widest = cx.unit.dimensions(value.axes), max(operands, key=lambda operand: len(operand.axes))
    axes = ordered(cx.plan, widest.axes if len(widest.axes) == len(lanes) else lanes)
    aligned = [align(cx, each if each.dtype == BOOL else convert(cx, each, kind), axes).expr for each in operands]
    return Tile(
        apply(value.op, aligned, kind == I64), axes, value.dtype, cx.deepest(*(each.scope for each in operands))
    )


def elementwise(cx: Context, value: Value) -> Tile:
    lanes = cx.unit.dimensions(value.axes)
    operands = [whole(cx, each) if value.exact and each.is_whole else _beside(cx, each, lanes) for each in value.args]
    if lanes and not any(operand.axes for operand in operands):
        first, always, kind = operands[0], _always(cx, lanes[0]), BOOL if operands[0].dtype == BOOL else F32
        filling = always & first.expr if kind == BOOL else ops.where(always, convert(cx, first, F32).expr, 0.0)
        operands[0] = Tile(filling, lanes, kind, cx.deepest(first.scope, scope_of(cx, lanes)))
    return combine(cx, value, operands, I64 if value.exact else F32)


def _always(cx: Context, axis: Axis) -> Expr:
    """A condition for a select that makes a scalar a vector. The compiler moves a plain broadcast out of the way."""
    return ops.f32(cx.lane(axis).index) >= 0


def _scalars_as_vectors(cx: Context) -> bool:
    """In a pipeline, the compiler sends arithmetic on a float scalar to the cube too, with nothing to order it."""
    return cx.plan.pipelined and cx.needs("scalars_as_vectors")


def _beside(cx: Context, operand: Value, lanes: Sequence[Axis]) -> Tile:
    """An operand of an operation along some lanes."""
    tests = cone([operand], lambda each: each.op not in (graph.AND, graph.OR, graph.NOT))
    of_floats = operand.dtype == F32 or any(each.op in graph.COMPARISONS and not each.exact for each in tests)
    if not (_scalars_as_vectors(cx) and lanes and of_floats) or cx.unit.dimensions(operand.axes):
        return get(cx, operand)
    parts = cone([operand])
    inner = {each.op for each in parts if each.args}
    folds = all(each.args or each.op in (graph.CONSTANT, graph.EXTENT) for each in parts)
    folds &= inner <= {graph.ADD, graph.SUB, graph.MUL, graph.DIV, graph.NEG, graph.FLOORDIV, *graph.COMPARISONS}
    at_run_time = not folds or any(each.op is graph.EXTENT and each.axis.dynamic for each in parts)
    if inner and at_run_time and operand.is_whole:
        return convert(cx, whole(cx, operand), F32)  # integers stay on the scalar unit
    apart = (graph.COPY, graph.ROUNDED, graph.FLOORDIV)
    if (
        not inner
        or any(op.form is not graph.Form.ELEMENTWISE or op in apart for op in inner - {graph.SWITCH})
        or inner == {graph.SWITCH}
        or operand.is_whole
        or not at_run_time
    ):
        return get(cx, operand)
    along = key(cx, operand), cx.lane(lanes[-1])
    if not (tile := cx.recall(along)):
        wide = _along(operand, lanes[-1])
        tile = compute(cx, wide) if operand.op is graph.SWITCH else elementwise(cx, wide)
        tile = cx.remember(along, named(cx, tile, name) if (name := cx.kernel.name_of(operand)) else tile)
    return tile


def _along(value: Value, axis: Axis) -> Value:
    """The same number all along an axis. So are the choices of a switch, where they are computed."""
    choices = (_along(each, axis) if each.args and value.op is graph.SWITCH else each for each in value.args)
    return replace(value, axes=(*value.axes, axis), args=tuple(choices))


def opaque(cx: Context, value: Value, axes: Sequence[Axis]) -> Tile:
    """As `filled`, but such that the compiler cannot fold it to a scalar."""
    tile = filled(cx, value, axes)
    if not (tile.axes and _scalars_as_vectors(cx)) or cx.unit.dimensions(value.axes):
        return tile
    always = spread(cx, _always(cx, tile.axes[-1]), tile.axes[-1:], tile.axes)
    other = 0.0 if value.op is graph.CONSTANT and value.number else 1.0
    return Tile(ops.where(always, tile.expr, other), tile.axes, F32, cx.deepest(tile.scope, cx.scope))


def whole(cx: Context, value: Value) -> Tile:
    """A whole number, in 64 bits."""
    if value.op is graph.CONSTANT:
        number = int(value.number)
        return Tile(lift(number) if abs(number) < 2**31 else ops.full([], number, I64), (), I64, cx.root)
    if value.op is graph.EXTENT:
        return Tile(ops.i64(extent(cx, value.axis)), (), I64, cx.root)
    if value.op is graph.POSITION:
        return Tile(cx.fact("point", value.axis), (), I64, scope_of(cx, [value.axis]))
    if value.dtype != F32:
        return convert(cx, get(cx, value), I64)
    if not (tile := cx.recall((value, I64))):  # arithmetic on positions and sizes, formed again exactly
        tile, name = elementwise(cx, replace(value, dtype=I64, exact=True)), cx.kernel.name_of(value)
        long = name or tile.expr.nodes > MOST_NODES
        tile = cx.remember((value, I64), named(cx, tile, name or "partial") if long else tile)
    return tile


def filled(cx: Context, value: Value, axes: Sequence[Axis], dtype: DType = F32) -> Tile:
    """A value as a whole tile with exactly these axes."""
    if (counted := dtype.kind == "index" and value.is_whole) and not cx.unit.dimensions(axes):
        return convert(cx, whole(cx, value), dtype)
    if counted:
        number = convert(cx, whole(cx, value), dtype).expr
        return Tile(
            ops.full(shape(cx, axes), number, element_type(cx, dtype)), cx.unit.dimensions(axes), dtype, cx.scope
        )
    if value.op is graph.CONSTANT:
        return uniform(cx, value.number, axes, dtype)
    scope, axes = scope_of(cx, axes), cx.unit.dimensions(axes)
    tile = get(cx, value)
    if value.op is graph.SCALAR and axes and cx.needs("fill_scalars"):  # it may be a Python float, with no shape
        return Tile(
            ops.full(shape(cx, axes), convert(cx, tile, dtype).expr, element_type(cx, dtype)), axes, dtype, scope
        )
    tile = convert(cx, align(cx, tile, axes), dtype)
    return (
        tile
        if len(tile.axes) == len(axes)
        else Tile(ops.broadcast_to(tile.expr, shape(cx, axes)), axes, dtype, cx.scope)
    )


def copy(cx: Context, value: Value) -> Tile:
    return convert(cx, get(cx, value.args[0]), F32)


def saturated(cx: Context, value: Value) -> Tile | None:
    """Beside 1.5 * 2^23, an f32 has no bits for a fraction. So adding that rounds to the nearest, and ties to even."""
    if value.dtype != I8:
        return None
    tile = named(cx, convert(cx, get(cx, value.args[0]), F32), "unrounded", value)
    bounded = ops.minimum(
        ops.maximum(ops.where(tile.expr.equals(tile.expr), tile.expr, 0.0), -128.0, propagate_nan=True),
        127.0,
        propagate_nan=True,
    )
    return convert(cx, tile.becomes(bounded + WHOLE_ONLY - WHOLE_ONLY), I8)


def rounded(cx: Context, value: Value) -> Tile:
    assert value.rounding
    if cx.plan.arrives_rounded(cx.unit, value):
        return convert(cx, get(cx, value.args[0]), F32)
    narrow = convert(cx, get(cx, value.args[0]), value.rounding)
    if cx.needs("keep_rounding"):  # a cast that is cast back is deleted, unless something stands between the two
        narrow = named(cx, narrow, "narrow", value)
        narrow = narrow.becomes(ops.where(cx.fact("tasks") > 0, narrow.expr, ops.zeros_like(narrow.expr)))
    return convert(cx, narrow, F32)


def exp_of_negated(cx: Context, value: Value) -> Tile | None:
    """A minus takes two instructions, and a product one."""
    if not (value.args[0].op is graph.NEG and value.axes and cx.needs("negate_by_multiplying")):
        return None
    power = convert(cx, get(cx, value.args[0].args[0]), F32)
    return combine(cx, value, [power.becomes(power.expr * -1.0)])


def exp_by_exp2(cx: Context, value: Value) -> Tile | None:
    """`tl.exp` spends three instructions on denormal results."""
    return (
        combine(cx, replace(value, op=graph.EXP2), [_to_base_two(cx, value.args[0])])
        if cx.needs("exp_by_exp2")
        else None
    )


def _to_base_two(cx: Context, power: Value) -> Tile:
    """The factor joins a smaller one if it can."""
    if power.op is graph.MUL and power.dtype == F32 and not cx.kernel.name_of(power):
        small, large = sorted(power.args, key=lambda each: len(each.axes))
        if len(small.axes) < len(large.axes):
            return combine(cx, power, [get(cx, large), _to_base_two(cx, small)])
    tile = convert(cx, get(cx, power), F32)
    return tile.becomes(tile.expr * ops.LOG2E())
