"""Reverse-mode differentiation of values in the normal form.

A gradient may lack axes of its value. It then stands for the same number all along them.
"""

from collections.abc import Iterator, Mapping, Sequence

from ..errors import SpecError
from ..graph import Axis, Value, cone, ops
from .algebra import Algebra, reduced_from
from .excess import Logits, correction
from .nodes import ROWS, SCATTER, VIEW, WEIGHT

# Their results have the same bits in every kernel that forms them.
_REPEATABLE = (ops.WHERE, ops.ABS, ops.NEG, ops.MAXIMUM, ops.MINIMUM, ops.MUL, ops.DETACH)


def gradients(algebra: Algebra, seeds: Sequence[tuple[Value, Value]], inputs: Mapping[str, Value]) -> dict[str, Value]:
    """`seeds` has each result with its gradient. An input that no result depends on is left out."""
    values = cone(value for value, _ in seeds)
    active = set(inputs.values())
    for value in values:
        follows = value.op is not ops.DETACH or value.args[0].op is ops.MAX  # see `_logits`
        if value.dtype.kind == "float" and follows and not active.isdisjoint(value.args):
            active.add(value)
    found: dict[Value, Value] = {}

    def add(value: Value, term: Value) -> None:
        if value in active and not term.is_constant(0):
            found[value] = algebra.apply(ops.ADD, found[value], term) if value in found else term

    algebra.differentiating = True
    for value, seed in seeds:
        add(value, seed)
    for value in (value for value in reversed(values) if value in found):
        algebra.where = value.where
        if name := algebra.names.get(value):
            algebra.names.setdefault(found[value], f"d{name}")
        ends = not value.args or value.op is ops.DETACH or value in inputs.values()
        for operand, term in () if ends else _terms(algebra, value, found[value], active):
            over = {*value.axes} - {*operand.axes}
            if value.op is ops.DOT and value.rounding and (logits := _logits(algebra, value, over, found)):
                other = value.args[value.args[0] is operand]
                term = algebra.apply(ops.SUB, term, correction(algebra, logits, found[value], other, value.rounding))
            add(operand, term)
    return {name: found[value] for name, value in inputs.items() if value in found}


def _logits(algebra: Algebra, scores: Value, over: set[Axis], found: Mapping[Value, Value]) -> Logits | None:
    """Those of the one softmax that is taken of a product along some axes, if it has such.

    No result depends on the greatest logit that the weights are taken relative to. So what the gradients of the logits
    add up to equals the gradient of that number's other uses, which is 0 unless there is a log-sum-exp.
    """
    weights = [each for each in found if each.op is WEIGHT and scores in cone([each.args[0]], _is_formed_apart)]
    if len(weights) != 1 or algebra.detaches:
        return None
    x, greatest = (weight := weights[0]).args
    if reduced_from(greatest) != (x, over) or x.axes != scores.axes or not over:
        return None
    x, gradient = next(_terms(algebra, weight, found[weight], set()))
    expected = found.get(algebra.apply(ops.DETACH, greatest)) or algebra.value(0.0)
    slope = gradients(algebra, [(x, algebra.value(1.0))], {"scores": scores}).get("scores")
    return Logits(weight, algebra.reduce(ops.SUM, weight, over), gradient, expected, slope) if slope else None


def _is_formed_apart(value: Value) -> bool:
    return value.op.form is not ops.Form.ELEMENTWISE or value.op is WEIGHT


def _terms(algebra: Algebra, y: Value, g: Value, active: set[Value]) -> Iterator[tuple[Value, Value]]:
    """What a value's gradient adds to those of its operands."""
    x = y.args[0]

    def summed(operand: Value, term: Value, axes: Sequence = y.axes) -> tuple[Value, Value]:
        return operand, algebra.reduce(ops.SUM, term, {*axes} - {*operand.axes})

    if y.op is WEIGHT:
        while x.op is ops.WHERE and x.args[2].is_constant(-float("inf")):  # the weight is 0 there already
            x = x.args[1]
        yield summed(x, algebra.apply(ops.MUL, y, g))
    elif y.op is ops.DOT:
        assert y.rounding
        for own, other in (y.args, y.args[::-1]):
            if own in active:
                yield own, algebra.contract(g, other, {*y.axes} - {*own.axes}, y.rounding)
    elif y.op is ops.SUM:
        yield x, g
    elif y.op in (ops.MAX, ops.MIN):
        yield _to_the_extremes(algebra, y, g)
    elif y.op is ops.CUMSUM:
        yield x, algebra.scan(g, y.axis, reverse=not y.reverse, exclusive=y.exclusive)
    elif y.op is ops.JOIN:
        for part, (name, axes) in zip(y.args, y.axis.parts, strict=True):
            yield summed(part, algebra.part(g, y.axis, name), [*({*y.axes} - {y.axis}), *axes])
    elif y.op is VIEW and y.part:
        yield x, algebra.join([g if name == y.part else algebra.value(0.0) for name, _ in y.axis.parts], y.axis)
    elif y.op is VIEW:
        yield x, algebra.renamed(g, {new: old for old, new in y.renaming.items()})
    elif y.op is ROWS and g.op is not ops.JOIN and (back := _shifted_back(algebra, y.args[1], y.axis)):
        yield x, algebra.rows(algebra.spread(g, y.axes), back, y.axis)
    elif y.op is ROWS:
        if g.op is ops.JOIN:
            raise SpecError(y.where, "no gradient is derived for rows that are gathered and then joined to others")
        over = algebra.ordered({*y.axes} - ({*x.axes} - {y.axis}))
        added = algebra.node(SCATTER, [g, y.args[1]], x.axes, axis=y.axis, over=over, params=x.params)
        yield x, algebra.in_memory(added)
    else:
        assert y.op.gradient
        rules = y.op.gradient(*map(algebra.formula, (g, y, *y.args)))
        yield from (
            summed(each, rule.value) for each, rule in zip(y.args, rules, strict=True) if rule and each in active
        )


def _shifted_back(algebra: Algebra, index: Value, axis: Axis) -> Value | None:
    """The inverse of an index that only moves along its own axis. The transpose of its gather is a gather too."""
    moves = index.op in (ops.ADD, ops.SUB) and index.args[0] is algebra.position(axis) and not index.args[1].axes
    return algebra.apply(ops.SUB if index.op is ops.ADD else ops.ADD, *index.args) if moves else None


def _to_the_extremes(algebra: Algebra, y: Value, g: Value) -> tuple[Value, Value]:
    """Equal terms share it. Terms that another kernel might round otherwise are read back, not formed again."""
    x, over = reduced_from(y)
    parts = cone([x], lambda each: each.dtype.kind != "float" or each.op in (VIEW, ROWS))
    if any(each.args and each.dtype.kind == "float" and each.op not in (*_REPEATABLE, VIEW, ROWS) for each in parts):
        algebra.in_memory(x)
    hit = algebra.apply(ops.EQ, x, y)
    count = algebra.reduce(ops.SUM, algebra.apply(ops.WHERE, hit, 1.0, 0.0), over)
    return x, algebra.apply(ops.WHERE, hit, algebra.apply(ops.DIV, g, count), 0.0)
