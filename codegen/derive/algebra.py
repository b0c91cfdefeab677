"""Makes the values of plain maths in a normal form, in which equal values are one and reductions run in few passes.

- Factors with fewer axes are multiplied together first, and leave a sum that does not run along them.
- `exp(x - c)`, where `c` comes from the greatest `x`, is `WEIGHT(x, greatest) * exp(greatest - c)`. A loop can form
  sums of weights while the greatest is still changing.
- An operand of a product is rounded by a value of its own.
- A concatenation rises above whatever is done to it, and so is only ever stored.
"""

import math
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import reduce
from typing import Any

from ..errors import Location, SpecError
from ..graph import BOOL, F32, I64, Axis, DType, Value, cone, ops
from ..graph.formulas import Formula
from ..graph.integers import is_counted
from ..graph.ops import Form, Op
from .nodes import ROWS, SCATTER, VIEW, WEIGHT
from .ranges import factor_of

_FOLDED: dict[Op, Callable[..., float]] = {ops.ADD: operator.add, ops.SUB: operator.sub, ops.NEG: operator.neg}
Operand = Value | float


def is_scaled(value: Value) -> bool:
    """Whether it is a product whose second factor has fewer axes than its first."""
    return (
        value.op is ops.MUL and not value.exact and len(value.args[1].axes) < len(value.args[0].axes) == len(value.axes)
    )


def _is_product(value: Value) -> bool:
    return value.op is ops.MUL and not value.exact


def factors_of(value: Value, splits: Callable[[Value], bool] = is_scaled) -> list[Operand]:
    if value.op is ops.NEG and not value.exact:
        return [*factors_of(value.args[0], splits), -1.0]
    return [each for part in value.args for each in factors_of(part, splits)] if splits(value) else [value]


def memory_order(value: Value) -> tuple[Axis, ...]:
    """The axes of a value that is indexed, or is the gradient of one."""
    return value.param.axes if value.params else value.axes


def reduced_from(value: Value) -> tuple[Value, frozenset[Axis]]:
    """What a run of like reductions starts from, and their axes."""
    op, axes = value.op, set()
    while value.op is op:
        axes.add(value.axis)
        value = value.args[0]
    return value, frozenset(axes)


class Algebra:
    def __init__(self, order: Sequence[Axis], where: Location, in_f16: bool = False) -> None:
        self.in_f16 = in_f16  # the types that may be f16 are taken to be that
        self.at_risk: set[DType] = set()  # those of them to which a value of unknown range is rounded
        self.detaches = False  # the maths itself stops a gradient
        self.where = where  # in the spec, of what is being made
        self.names: dict[Value, str] = {}
        self.pinned: set[Value] = set()  # they must reach memory
        self.narrowed: dict[Value, Value] = {}  # weights that a product rounds. Their total is of the same numbers.
        self.differentiating = False  # several products then share an operand, and so its factors stay in it
        self._order = {axis: place for place, axis in enumerate(order)}
        self._known: dict[Hashable, Value] = {}
        self._passes: dict[Value, frozenset[Axis]] = {}

    def ordered(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted(dict.fromkeys(axes), key=lambda axis: self._order.setdefault(axis, len(self._order))))

    def node(self, op: Op, args: Sequence[Value], axes: Iterable[Axis], dtype: DType = F32, **fields: Any) -> Value:
        axes = self.ordered(axes)
        stated = {name: tuple(each.items()) if isinstance(each, dict) else each for name, each in fields.items()}
        key = op, tuple(args), axes, dtype, *sorted(stated.items())
        if key not in self._known:
            self._known[key] = Value(op, tuple(args), axes, dtype, self.where, **fields)
        return self._known[key]

    def hint(self, value: Value) -> str:
        """For the name of a tensor that holds it."""
        if value.params and value.op is not SCATTER:
            return value.param.name
        usual = self.hint(value.args[0]) if value.op in (ops.ROUNDED, VIEW) else "sums" if value.reduces else "terms"
        return self.names.get(value, usual)

    def value(self, given: Operand) -> Value:
        return given if isinstance(given, Value) else self.node(ops.CONSTANT, (), (), number=float(given) + 0.0)

    def formula(self, value: Value) -> Formula:
        return Formula(value, lambda op, args: self.apply(op, *args))

    def size(self, axis: Axis) -> Value:
        if axis.ragged:
            return self.node(ops.LENGTH, (), [axis.ragged], I64, axis=axis)
        return self.node(ops.EXTENT, (), (), axis=axis)

    def position(self, axis: Axis) -> Value:
        return self.node(ops.POSITION, (), [axis, *filter(None, [axis.ragged])], axis=axis)

    def passes(self, value: Value) -> frozenset[Axis]:
        """The axes that must have been gone through before a value is known."""
        if value not in self._passes:
            own = [value.axis] * value.reduces
            self._passes[value] = frozenset(own).union(*map(self.passes, value.args))
        return self._passes[value]

    def _plain(self, op: Op, *args: Value, **fields: Any) -> Value:
        numbers = args[op is ops.WHERE :]
        exact = (op.whole or op in ops.COMPARISONS) and all(map(is_counted, numbers))
        exact &= any(each.op is not ops.CONSTANT for each in numbers)
        dtype = BOOL if op.gives == "bool" else I64 if exact else F32
        return self.node(op, args, [axis for each in args for axis in each.axes], dtype, exact=exact, **fields)

    def apply(self, op: Op, *operands: Operand) -> Value:
        """An elementwise operation."""
        args = list(map(self.value, operands))
        if joined := self._by_parts(args, lambda *parts: self.apply(op, *parts)):
            return joined
        if op in _FOLDED and all(each.op is ops.CONSTANT for each in args):
            return self.value(_FOLDED[op](*(each.number for each in args)))
        if op is ops.MUL and not all(map(is_counted, args)) or op is ops.NEG and not is_counted(args[0]):
            return self.product([*args, *[-1.0] * (op is ops.NEG)])
        match op, args:
            case ops.MUL, [x, y] if x.is_constant(1) or y.is_constant(1) or x.op is y.op is ops.CONSTANT:
                return self.product(args)
            case ops.DIV, [x, Value(ops.CONSTANT, number=number)] if number and (
                x.op is ops.CONSTANT or not is_counted(x)
            ):
                return self.product([x, 1 / number])
            case ops.DIV, [x, y] if set(y.axes) < set(x.axes) and not is_counted(x):
                return self.product([x, self._plain(ops.DIV, self.value(1.0), y)])
            case ops.ADD | ops.SUB, [x, y]:
                return self._add(x, y, op)
            case ops.WHERE, [Value(ops.NOT, (test,)), x, y]:
                return self.apply(ops.WHERE, test, y, x)
            case ops.WHERE, [test, x, Value(ops.CONSTANT) as y] if set(test.axes) <= set(x.axes) and self._is(
                x, test, y
            ):
                return x
            case ops.WHERE, [_, Value(ops.CONSTANT) as x, y] if x is y:
                return x
            case ops.EXP, [power]:
                return self._exp(power)
            case ops.POW, [x, y] if y.is_constant(0) or y.is_constant(1):
                return x if y.number else self.value(1.0)
            case ops.POW, [x, y] if y.is_constant(2):
                return self.apply(ops.MUL, x, x)
            case ops.DETACH, [x] if x.op in (ops.DETACH, ops.CONSTANT) or x.dtype.kind != "float":
                return x
        return self._plain(op, *args)

    def _is(self, value: Value, test: Value, number: Value) -> bool:
        """Whether a value is a number wherever a test fails."""
        match value:
            case Value(ops.WHERE, (own, inner, other)) if other is number:
                return own is test or self._is(inner, test, number)
            case Value(op, (x, _)) if op is WEIGHT and not number.number:
                return self._is(x, test, self.value(-math.inf))
            case Value(ops.MUL, (x, _)) if not number.number and is_scaled(value):
                return x.op is WEIGHT and self._is(x, test, number)
        return False

    def _add(self, x: Value, y: Value, op: Op) -> Value:
        other = ops.SUB if op is ops.ADD else ops.ADD
        if y.is_constant(0) or x.is_constant(0):
            return x if y.is_constant(0) else y if op is ops.ADD else self.apply(ops.NEG, y)
        if x is y and (op is ops.ADD or x.op is ops.DETACH):
            return self.apply(ops.MUL, x, 2.0) if op is ops.ADD else self.value(0.0)
        if y.op is ops.NEG:
            return self._add(x, y.args[0], other)
        if x.op is ops.NEG and op is ops.ADD:
            return self._add(y, x.args[0], ops.SUB)
        if self.differentiating and x.axes == y.axes and not (is_counted(x) or is_counted(y)):
            first, second = ([self.value(f) for f in factors_of(each, _is_product)] for each in (x, y))
            common = [each for each in dict.fromkeys(first) if each in second and each.axes == x.axes]
            for each in common:
                first.remove(each)
                second.remove(each)
            if common:
                return self.product([*common, self.apply(op, self.product(first), self.product(second))])
        return self._plain(op, x, y)

    def _exp(self, power: Value) -> Value:
        if power.is_constant(0):
            return self.value(1.0)
        x, shift = power, self.value(0.0)
        while x.op in (ops.ADD, ops.SUB) and set(x.args[1].axes) < set(x.args[0].axes):
            x, shift = x.args[0], self.apply(x.op, shift, x.args[1])
            peaks = (each for each in reversed(cone([shift])) if each.op is ops.MAX)
            peak = next((each for each in peaks if reduced_from(each)[0] is x), None)
            if peak and reduced_from(peak)[1].isdisjoint(shift.axes):
                rest = self.apply(ops.EXP, self.apply(ops.ADD, self.apply(ops.DETACH, peak), shift))
                return self.product([self.weight(x, peak), rest])
        return self._plain(ops.EXP, power)

    def weight(self, x: Value, greatest: Value) -> Value:
        return self._by_parts([x], lambda part: self.weight(part, greatest)) or self._plain(WEIGHT, x, greatest)

    def product(self, operands: Sequence[Operand]) -> Value:
        """Each factor joins the smallest other that has its axes."""
        factors = [self.value(f) for each in operands for f in factors_of(self.value(each))]
        number = math.prod(each.number for each in factors if each.op is ops.CONSTANT)
        groups: dict[frozenset[Axis], list[Value]] = {}
        for each in (each for each in factors if each.op is not ops.CONSTANT):
            groups.setdefault(frozenset(each.axes), []).append(each)
        if not groups or not number:
            return self.value(number)
        smallest = min(groups, key=len)
        if negated := number < 0 and (not smallest or number == -1) and len(groups) == 1:
            number = -number
        if number != 1:
            groups.setdefault(frozenset(), []).append(self.value(number))
        tops: list[Value] = []
        for axes in sorted(groups, key=len):
            formed = reduce(lambda x, y: self._plain(ops.MUL, x, y), groups[axes])
            host = min((other for other in groups if axes < other), key=len, default=None)
            (tops if host is None else groups[host]).append(formed)
        found = reduce(lambda x, y: self._plain(ops.MUL, x, y), tops[::-1])
        return self._plain(ops.NEG, found) if negated else found

    def rounded(self, x: Value, dtype: DType) -> Value:
        if joined := self._by_parts([x], lambda part: self.rounded(part, dtype)):
            return joined
        if dtype == F32 or (x.rounding if x.op is ops.ROUNDED else x.dtype) == dtype:
            return x
        return self.node(ops.ROUNDED, [x], x.axes, rounding=dtype)

    def reduce(self, op: Op, x: Value, over: Iterable[Axis], by_terms: bool = True) -> Value:
        """A value that lacks an axis stands for the same number all along it. Sequences go last."""
        for axis in sorted(self.ordered(over)[::-1], key=lambda axis: (axis.dynamic, not axis.ragged)):
            x = self._reduce(op, x, axis, by_terms)
        return x

    def _reduce(self, op: Op, x: Value, axis: Axis, by_terms: bool = True) -> Value:
        if x.op is ops.JOIN and x.axis == axis:
            found = (self.reduce(op, part, own) for part, (_, own) in zip(x.args, axis.parts, strict=True))
            return reduce(lambda first, second: self.apply(ops.JOINS[op], first, second), found)
        if joined := self._by_parts([x], lambda part: self._reduce(op, part, axis)):
            return joined
        if axis not in x.axes:
            return self.apply(ops.MUL, x, self.size(axis)) if op is ops.SUM else x
        if op is ops.SUM and not is_counted(x):
            inner, outer = self._leaving(x, axis, lambda factor: True)
            if outer:
                return self.product([self._reduce(op, inner, axis), *outer])
            if by_terms and x.op in (ops.ADD, ops.SUB) and any(self._only_by_a_factor(term, axis) for term in x.args):
                return self.apply(x.op, *(self._reduce(op, term, axis) for term in x.args))
            x = self.narrowed.get(x, x)
        return self.node(op, [x], (each for each in x.axes if each != axis), axis=axis)

    def _waits(self, value: Value, axis: Axis) -> bool:
        return axis in self.passes(value)

    def _only_by_a_factor(self, term: Value, axis: Axis) -> bool:
        """Whether a sum of this term alone would need one pass fewer."""
        return axis in term.axes and any(
            self._waits(each, axis) for each in self._leaving(term, axis, lambda _: True)[1]
        )

    def _leaving(self, x: Value, axis: Axis, may: Callable[[Value], bool]) -> tuple[Value, list[Value]]:
        """What stays in a sum along an axis, and the factors that leave it."""
        if x.op is ops.WHERE and x.args[2].is_constant(0) and axis in x.args[1].axes:
            inner, outer = self._leaving(x.args[1], axis, lambda factor: self._waits(factor, axis) and may(factor))
            return self.apply(ops.WHERE, x.args[0], inner, 0.0), outer

        def splits(value: Value) -> bool:
            return is_scaled(value) or (value.op is ops.MUL and any(axis not in each.axes for each in value.args))

        factors = list(map(self.value, factors_of(x, splits)))
        outer = [each for each in factors if axis not in each.axes and may(each)]
        return (self.product([each for each in factors if each not in outer]), outer) if outer else (x, [])

    def contract(self, a: Value, b: Value, over: Iterable[Axis], dtype: DType) -> Value:
        """The sum of a * b. It is a product of matrices in `dtype` if each has an axis of its own."""
        over = set(over)
        if parted := next((x.axis for x in (a, b) if x.op is ops.JOIN and x.axis in over), None):
            terms = (
                self.contract(self.part(a, parted, name), self.part(b, parted, name), over - {parted} | {*own}, dtype)
                for name, own in parted.parts
            )
            return reduce(lambda first, second: self.apply(ops.ADD, first, second), terms)
        if joined := self._by_parts([a, b], lambda x, y: self.contract(x, y, over, dtype)):
            return joined
        shared = over & {*a.axes} & {*b.axes}
        if not (shared and {*a.axes} - {*b.axes} - over and {*b.axes} - {*a.axes} - over):
            return self.reduce(ops.SUM, self.apply(ops.MUL, a, b), over)
        alone = {axis for axis in over - shared if axis in (*a.axes, *b.axes)}
        a, b = (self.reduce(ops.SUM, x, alone & {*x.axes}) for x in (a, b))
        axis = max(self.ordered(shared)[::-1], key=lambda each: (not _holds_sequences(each, shared), each.typical))
        (a, first), (b, second) = self._operand(a, axis, dtype), self._operand(b, axis, dtype)
        if not ({*a.axes} - {*b.axes} - over and {*b.axes} - {*a.axes} - over):
            return self.reduce(ops.SUM, self.product([a, b, *first, *second]), over - alone)
        a, b = self._unburdened(*self._unburdened(a, b, dtype)[::-1], dtype)[::-1]
        (a, of_a), (b, of_b) = self._in_range(a, b, axis, dtype), self._in_range(b, a, axis, dtype)
        operands = [self.rounded(x, dtype) for x in (a, b)]
        self.narrowed |= {x: narrow for x, narrow in zip((a, b), operands, strict=True) if x.op is WEIGHT}
        axes = self.ordered(each for each in (*a.axes, *b.axes) if each != axis)
        operands.sort(key=lambda x: [each for each in axes if (each in a.axes) != (each in b.axes)][0] not in x.axes)
        formed = self.node(ops.DOT, operands, axes, axis=axis, rounding=dtype)
        return self.reduce(ops.SUM, self.product([formed, *first, *second, of_a, of_b]), over - alone - {axis})

    def _in_range(self, x: Value, other: Value, axis: Axis, dtype: DType) -> tuple[Value, Operand]:
        """An operand that f16 can hold, and the factor that was taken out of it for that."""
        if "f16" not in dtype.choices or x.op is WEIGHT or self.rounded(x, dtype) is x:
            return x, 1.0
        if dtype.is_variable and not self.in_f16:
            self.at_risk.add(dtype)
            return x, 1.0
        side = max((each for each in x.axes if each not in other.axes), key=lambda each: each.typical, default=axis)
        factor = factor_of(self, x, {axis, side})
        return self.apply(ops.DIV, x, factor), factor

    def as_multiplied(self, x: Value, other: Value, axis: Axis, dtype: DType) -> Value:
        """What a product makes of an operand."""
        scaled, factor = self._in_range(x, other, axis, dtype)
        return self.product([self.rounded(scaled, dtype), factor])

    def _operand(self, x: Value, axis: Axis, dtype: DType) -> tuple[Value, list[Value]]:
        """Factors leave a product if they are known only after it, or if the cube can then read the rest as it is."""
        inner, outer = self._leaving(x, axis, lambda factor: True)
        if inner.dtype == dtype and inner.op in (ops.TENSOR, VIEW, ROWS):
            return inner, outer
        return self._leaving(x, axis, lambda factor: not self.differentiating and self._waits(factor, axis))

    def _unburdened(self, a: Value, b: Value, dtype: DType) -> tuple[Value, Value]:
        """A tensor's factor goes to the other operand, if that is computed anyway."""
        tensor, *rest = map(self.value, factors_of(a))
        own = b.args[0] if b.op is ops.ROUNDED and b.args[0].op is WEIGHT else b
        if rest and tensor.dtype == dtype != own.dtype and own.op is not ops.ROUNDED:
            return (tensor, self.product([own, *rest])) if all({*each.axes} < {*b.axes} for each in rest) else (a, b)
        return a, b

    def scan(self, x: Value, axis: Axis, **how: Any) -> Value:
        if x.op is ops.JOIN and x.axis == axis:
            raise SpecError(self.where, f"a running sum cannot go across the parts of `{axis.name}`")
        joined = self._by_parts([x], lambda part: self.scan(part, axis, **how))
        return joined or self.node(ops.CUMSUM, [x := self.spread(x, [axis])], x.axes, axis=axis, **how)

    def spread(self, x: Value, axes: Iterable[Axis]) -> Value:
        """The same number all along further axes."""
        for axis in (axis for axis in axes if axis not in x.axes):
            x = self._plain(ops.WHERE, self._plain(ops.GE, self.position(axis), self.value(0.0)), x, self.value(0.0))
        return x

    def join(self, parts: Sequence[Value], axis: Axis) -> Value:
        if any(part.op is ops.JOIN for part in parts):
            raise SpecError(self.where, "a value can be a concatenation along one axis, and this is along two")
        outer = (
            each for part, (_, own) in zip(parts, axis.parts, strict=True) for each in part.axes if each not in own
        )
        return self.node(ops.JOIN, parts, [*outer, axis], axis=axis)

    def _by_parts(self, args: Sequence[Value], form: Callable[..., Value]) -> Value | None:
        if not (axis := next((each.axis for each in args if each.op is ops.JOIN), None)):
            return None
        return self.join([form(*(self.part(each, axis, name) for each in args)) for name, _ in axis.parts], axis)

    def part(self, x: Value, axis: Axis, name: str) -> Value:
        """It is taken of the tensors that a value is made from."""
        own, names = dict(axis.parts)[name], [each for each, _ in axis.parts]
        if x.op is ops.JOIN and x.axis == axis:
            return x.args[names.index(name)]
        for clash in (each for each in own if each in x.axes):
            raise SpecError(self.where, f"the part `{name}` has `{clash.name}`, which this has too: give one a twin")
        if axis not in x.axes:
            return x
        if x.op is ops.POSITION:
            before = (self._volume(each) for _, each in axis.parts[: names.index(name)])
            return reduce(lambda first, second: self.apply(ops.ADD, first, second), before, self.flat_position(own))
        if x.op is ROWS and axis not in x.args[1].axes and own:
            return self.rows(self.part(x.args[0], axis, name), x.args[1], x.axis)
        clashes = any(axis in each.axes and not {*own}.isdisjoint(each.axes) for each in cone([x]))
        if x.op.form in (Form.ELEMENTWISE, Form.REDUCTION) and not clashes:
            return self.again(x, [self.part(each, axis, name) for each in x.args])
        return self._view(x, [*(each for each in x.axes if each != axis), *own], axis=axis, part=name)

    def _volume(self, axes: Sequence[Axis]) -> Value:
        return reduce(lambda x, y: self.apply(ops.MUL, x, y), map(self.size, axes), self.value(1.0))

    def flat_position(self, axes: Sequence[Axis]) -> Value:
        found = self.value(0.0)
        for axis in axes:
            found = self.apply(ops.MUL, found, self.size(axis)) if found.axes else found
            found = self.apply(ops.ADD, found, self.position(axis))
        return found

    def renamed(self, x: Value, names: Mapping[Axis, Axis]) -> Value:
        if not (names := {old: new for old, new in names.items() if old in x.axes}):
            return x
        if x.op is ops.JOIN:
            return self.join([self.renamed(part, names) for part in x.args], x.axis)
        if x.op is ops.POSITION:
            return self.position(names[x.axis])
        if x.op.form is Form.ELEMENTWISE and x.op is not WEIGHT:
            return self.again(x, [self.renamed(each, names) for each in x.args])
        if x.op is VIEW and x.renaming:
            twice = {old: names.get(new := x.renaming.get(old, old), new) for old in x.args[0].axes}
            return self.renamed(x.args[0], {old: new for old, new in twice.items() if old != new})
        return self._view(x, [names.get(axis, axis) for axis in x.axes], renaming=names)

    def _view(self, x: Value, axes: Sequence[Axis], **how: Any) -> Value:
        return self.node(VIEW, [self.in_memory(x)], axes, x.dtype, **how)

    def in_memory(self, x: Value) -> Value:
        if x.op is not ops.TENSOR:
            self.pinned.add(x)
        return x

    def rows(self, x: Value, index: Value, axis: Axis) -> Value:
        axes = [*(each for each in x.axes if each != axis), *index.axes]
        return self.node(ROWS, [self.in_memory(x), index], axes, x.dtype, axis=axis)

    def again(self, like: Value, args: Sequence[Value]) -> Value:
        """An elementwise operation or a reduction, of other operands."""
        if like.op is ops.DOT:
            assert like.rounding
            return self.contract(args[0], args[1], [like.axis], like.rounding)
        if like.op is ops.ROUNDED:
            assert like.rounding
            return self.rounded(args[0], like.rounding)
        if like.reduces:
            return self._reduce(like.op, args[0], like.axis)
        return self.weight(*args) if like.op is WEIGHT else self.apply(like.op, *args)


def _holds_sequences(axis: Axis, among: Iterable[Axis]) -> bool:
    return any(each.ragged == axis for each in among)
