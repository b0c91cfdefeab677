"""Takes the maths as a spec has written it to the normal form of `algebra.py`."""

from collections.abc import Iterable, Sequence

from ..errors import SpecError
from ..graph import F32, I8, Axis, DType, Value, cone, ops
from ..graph.integers import as_run, is_direct
from ..graph.ops import Form
from .algebra import Algebra, memory_order

Shift = tuple[
    str, float
]  # as an input grows by d: ("added", k) grows by k * d, and ("scaled", k) by a factor e^(k * d)
UNMOVED: Shift = ("added", 0.0)


def normal_forms(algebra: Algebra, roots: Sequence[Value], for_gradients: bool) -> dict[Value, Value]:
    """For each value that the roots need. With gradients, it is done again once the rounded weights are known."""
    values = cone(roots)
    algebra.detaches = any(value.op is ops.DETACH for value in values)
    stabilising = {value for value in values if _follows_a_maximum(value) and _cancels(value, values, roots)}
    while True:
        before, made = len(algebra.narrowed), dict[Value, Value]()
        for value in values:
            algebra.where = value.where
            found = _normal(algebra, value, [made[each] for each in value.args])
            made[value] = algebra.apply(ops.DETACH, found) if value in stabilising else found
        if not for_gradients or len(algebra.narrowed) == before:
            return made


def _normal(algebra: Algebra, value: Value, args: list[Value]) -> Value:
    op, axis = value.op, value.axis
    if op is ops.CONSTANT:
        return algebra.value(value.number)
    if op in (ops.EXTENT, ops.LENGTH, ops.POSITION):
        return algebra.position(axis) if op is ops.POSITION else algebra.size(axis)
    if op in (ops.TENSOR, ops.SCALAR):
        return algebra.node(op, (), value.axes, value.dtype, params=value.params)
    if op in (ops.SOFTMAX, ops.LOGSUMEXP):
        return _softmax(algebra, value, args[0])
    if op is ops.DOT:
        return algebra.contract(args[0], args[1], value.over, value.rounding or _operand_type(value))
    if op.form is Form.REDUCTION:
        return algebra.reduce(op, args[0], value.over)
    if op is ops.CUMSUM:
        return algebra.scan(args[0], axis, reverse=value.reverse, exclusive=value.exclusive)
    if op is ops.TAKE:
        return _take(algebra, args[0], args[1], axis)
    if op is ops.WITHIN:
        if is_direct(args[0]) and not any(each.parts or each.origin for each in value.axes):
            return algebra.node(op, args[:1], value.axes, value.dtype, axis=axis)
        index, size = map(algebra.formula, args)
        return ((index >= 0) & (index < size)).value
    if op is ops.PART:
        return algebra.part(args[0], axis, value.part)
    if op is ops.JOIN:
        return algebra.join(args, axis)
    return algebra.renamed(args[0], value.renaming) if op is ops.RENAME else algebra.again(value, args)


def _softmax(algebra: Algebra, value: Value, x: Value) -> Value:
    """The greatest weight is 1, so the total is 0 only where every logit is -inf. The weights are then zeros."""
    greatest = algebra.reduce(ops.MAX, x, value.over)
    weights = algebra.weight(x, greatest)
    total = algebra.formula(algebra.reduce(ops.SUM, weights, value.over))
    total = total.where(total != 0, 1.0)
    algebra.names.setdefault(greatest, "top")
    algebra.names.setdefault(total.value.args[1] if total.value.op is ops.WHERE else total.value, "total")
    if value.op is ops.SOFTMAX:
        return algebra.apply(ops.DIV, weights, total.value)
    return algebra.apply(ops.ADD, algebra.apply(ops.DETACH, greatest), total.log().value)


def _operand_type(dot: Value) -> DType:
    """That of an operand that is a tensor. If both are computed, that of the tensors behind both."""

    def stored(value: Value) -> DType:
        moves = value.op in (ops.TAKE, ops.PART, ops.RENAME, ops.DETACH)
        return (
            stored(value.args[0])
            if moves
            else value.rounding
            if value.op is ops.ROUNDED and value.rounding
            else value.dtype
        )

    def behind(value: Value) -> set[DType]:
        return {each.dtype for each in cone([value]) if each.op is ops.TENSOR and each.dtype.kind == "float"}

    if {*map(stored, dot.args)} == {I8}:
        return I8
    found = {stored(each) for each in dot.args if stored(each).kind == "float"} - {F32}
    found = found or behind(dot.args[0]) & behind(dot.args[1]) - {F32}
    return found.pop() if len(found) == 1 else F32


def _take(algebra: Algebra, x: Value, index: Value, axis: Axis) -> Value:
    """Whole rows, or a run along the last axis, are read from memory. Single elements are picked out by a sum."""
    if x.op is ops.JOIN and x.axis != axis:
        return algebra.join([_take(algebra, part, index, axis) for part in x.args], x.axis)
    x = algebra.spread(x, [axis])
    last, own = memory_order(x)[-1], {*index.axes} - {*x.axes} - {axis.ragged}
    by_rows = axis != last and not last.dynamic and last not in index.axes and (own or axis in index.axes)
    if x.op is not ops.JOIN and (by_rows or (axis == last and as_run(index) and (own or axis in index.axes))):
        return algebra.rows(x, index if is_direct(index) else algebra.in_memory(index), axis)
    if axis in index.axes:
        raise SpecError(
            algebra.where,
            f"an index along `{axis.name}` that has that axis itself takes whole rows of a static last axis, "
            "or is a `slice`",
        )
    hit = algebra.apply(ops.EQ, algebra.position(axis), index)
    return algebra.reduce(ops.SUM, algebra.apply(ops.WHERE, hit, x, 0.0), [axis])


def _follows_a_maximum(value: Value) -> bool:
    return value.op is ops.MAX or (value.op is ops.MAXIMUM and any(map(_follows_a_maximum, value.args)))


def _cancels(moved: Value, values: Iterable[Value], roots: Sequence[Value]) -> bool:
    """Whether the roots stay the same if a value is shifted, as they do for the maximum of a softmax."""
    shifts: dict[Value, Shift | None] = {}
    for value in values:
        operands = [shifts[each] for each in value.args]
        known = [each for each in operands if each]
        along = not set(value.over or [value.axis]).isdisjoint(moved.axes) and any(each != UNMOVED for each in known)
        found = None if along or len(known) < len(operands) else _shift(value, known)
        shifts[value] = ("added", 1.0) if value is moved else UNMOVED if found and not found[1] else found
    return all(shifts[root] == UNMOVED for root in roots)


def _shift(value: Value, operands: list[Shift]) -> Shift | None:
    kinds, rates = {kind for kind, rate in operands if rate}, [rate for _, rate in operands]
    match value.op, [*kinds]:
        case _, []:
            return UNMOVED
        case ops.ADD | ops.SUB, ["added"]:
            return "added", rates[0] + rates[1] * (1 if value.op is ops.ADD else -1)
        case ops.MUL | ops.DOT | ops.DIV, ["scaled"]:
            return "scaled", rates[0] + rates[1] * (-1 if value.op is ops.DIV else 1)
        case (ops.EXP, ["added"]) | (ops.LOG, ["scaled"]):
            return "scaled" if value.op is ops.EXP else "added", rates[0]
        case ops.ADD | ops.SUB | ops.SUM | ops.NEG, ["scaled"] if len(set(rates)) == 1:
            return operands[0]
        case ops.WHERE, ["scaled"] if not rates[0] and value.args[2].is_constant(0):
            return operands[1]
    return None
