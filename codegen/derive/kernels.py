"""Makes the kernel that has a shape. Its values have phases, and no stages yet."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from ..graph import (
    BOOL,
    F32,
    I8,
    UNIT,
    Axis,
    Carry,
    DType,
    Kernel,
    Param,
    Phase,
    Role,
    Store,
    Value,
    Window,
    loose_stage,
    ops,
)
from .algebra import Algebra
from .groups import Write, stored_type
from .names import Names
from .nodes import ROWS, SCATTER, VIEW, WEIGHT
from .shapes import Shape
from .windows import window_of

# The same operation with its operands the other way round. Those of two vectors give the order of a matrix's axes.
_MIRRORED = {ops.LT: ops.GT, ops.GT: ops.LT, ops.LE: ops.GE, ops.GE: ops.LE}
_MIRRORED |= {op: op for op in (ops.EQ, ops.NE, ops.ADD, ops.MUL, ops.AND, ops.OR, ops.MAXIMUM, ops.MINIMUM)}


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    arguments: list[Value]  # for its inputs
    results: Sequence[Value]


def make_kernel(algebra: Algebra, shape: Shape, layouts: Mapping[Value, tuple[Axis, ...]], names: Names) -> Launch:
    """`layouts` has the axes of the tensors that kernels write."""
    return _Maker(algebra, shape, layouts, names).launch()


class _Maker:
    def __init__(self, algebra: Algebra, shape: Shape, layouts: Mapping[Value, tuple[Axis, ...]], names: Names) -> None:
        self.algebra, self.shape, self.layouts, self.names = algebra, shape, layouts, names
        self.group, self.flow, self.singles = shape.group, shape.flow, shape.singles
        self.where = shape.group.roots[0].where
        self.kernel = Kernel("", "", [], list(shape.tasks), self.where, list(shape.loop))
        self.made: dict[Value, Value] = {}
        self.inputs: dict[tuple[Value, tuple[Axis, ...]], Param] = {}
        self.olds: dict[Value, Value] = {}  # what each carried value was before this step
        self.shifts: dict[Value, Value] = {}
        self.keeps: dict[Value, Value] = {}
        self.phase = Phase.BEFORE

    def launch(self) -> Launch:
        self._window()
        for value in self.group.values:
            self.get(value)
        results = {root: self._result(root) for root in self.group.roots}
        for write in self.group.writes:
            self._store(write, results[write.root])
        self.kernel.params = [*self.inputs.values(), *results.values()]
        return Launch(self.kernel, [source for source, _ in self.inputs], self.group.roots)

    def _input(self, source: Value, renaming: Mapping[Axis, Axis] | None = None) -> Param:
        own = source.param.axes if source.op in (ops.TENSOR, ops.SCALAR) else self.layouts[source]
        axes = tuple((renaming or {}).get(axis, axis) for axis in own)
        if (source, axes) not in self.inputs:
            name = self.names.fresh(self.algebra.hint(source))
            if source.op is ops.SCALAR:
                role = Role.SCALAR if source.dtype == F32 else Role.INTEGER
                self.inputs[source, axes] = Param(name, role, source.dtype, (), source.where)
            else:
                self.inputs[source, axes] = Param(name, Role.INPUT, stored_type(source), axes or (UNIT,), source.where)
        return self.inputs[source, axes]

    def _result(self, root: Value) -> Param:
        role, name = Role.SUM if root in self.flow.added else Role.OUT, self.names.fresh(self.algebra.hint(root))
        return Param(name, role, stored_type(root), self.layouts[root] or (UNIT,), root.where)

    def node(
        self, op: ops.Op, args: Sequence[Value], axes: Sequence[Axis] | None = None, dtype: DType = F32, **fields: Any
    ) -> Value:
        spanned = (axis for each in args for axis in each.axes) if axes is None else axes
        lanes = self._lanes(spanned)
        value = Value(op, tuple(args), lanes, BOOL if op.gives == "bool" else dtype, self.where, **fields)
        staged = any(each in self.kernel.staging or each.op is ops.CARRY for each in args)
        if staged or value.reduces or op in (ops.GATHER, ops.CUMSUM):
            self.kernel.staging[value] = loose_stage(self.phase, self.where)
        return value

    def _lanes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        return tuple(sorted({*axes} - self.singles, key=self.shape.order.index))

    def _number(self, number: float) -> Value:
        return self.node(ops.CONSTANT, (), number=number)

    def _read(self, param: Param) -> Value:
        return self.node(
            ops.TENSOR if param.axes or param.part_name else ops.SCALAR,
            (),
            [a for a in param.axes if a != UNIT],
            param.dtype,
            params=(param,),
        )

    def get(self, value: Value) -> Value:
        if value not in self.made:
            operands = [self.get(each) for each in self.group.operands(value)]
            state = self.flow.carried.get(value) or self.flow.states.get(value)
            self.where, self.phase = value.where, state.phase if state else Phase.BEFORE
            found = self._formed(value, operands)
            self.made[value] = found = self._carried(value, found) if value in self.flow.carried else found
            only_stored = self.group.uses[value] == 1 and any(write.value is value for write in self.group.writes)
            if (name := self.algebra.names.get(value)) and found.args and not (only_stored and found.op is not ops.DOT):
                self.kernel.naming.setdefault(
                    found, f"{name}_part" if name in self.names.taken or value in self.group.roots else name
                )
        return self.made[value]

    def _formed(self, value: Value, operands: list[Value]) -> Value:
        if value in self.group.leaves or value.op in (ops.TENSOR, ops.SCALAR):
            return self._read(self._input(value))
        if value.op is VIEW:
            param = self._input(value.args[0], value.renaming)
            return self._read(param.part(value.part) if value.part else param)
        if value.op is ROWS:
            live = self.node(ops.WITHIN, operands, axis=value.axis)
            return self.node(ops.GATHER, [live], value.axes, value.dtype, params=(self._input(value.args[0]),))
        if value.op is WEIGHT:
            return self.node(ops.EXP, [self.node(ops.SUB, [operands[0], self._shift(value.args[1])])])
        if value.op in (ops.DETACH, SCATTER) or (value.op in ops.REDUCTIONS and value.axis in self.singles):
            return operands[0]
        if value.op is ops.DOT:  # it rounds for itself
            operands = [
                each.args[0] if self._only_multiplied(old) else each
                for old, each in zip(value.args, operands, strict=True)
            ]
            rows = min({*value.axes} - self.singles, key=self.shape.order.index)
            operands.sort(key=lambda each: rows not in each.axes)
        elif value.op in _MIRRORED and [each.axes for each in operands[::-1]] == [
            (a,) for a in self._lanes(value.axes)
        ]:
            return self.node(_MIRRORED[value.op], operands[::-1], value.axes, value.dtype, exact=value.exact)
        how = {name: getattr(value, name) for name in ("number", "axis", "rounding", "reverse", "exclusive", "exact")}
        return self.node(value.op, operands, value.axes, value.dtype, **how)

    def _only_multiplied(self, operand: Value) -> bool:
        return self.group.forms(operand, ops.ROUNDED) and operand.args[0].dtype == F32 and operand.rounding != I8

    def _shift(self, peak: Value) -> Value:
        """Where every logit is -inf, nothing is taken off them."""
        if peak not in self.shifts:
            top = self.made[peak]
            outer, stage = self.phase, self.kernel.stage_of(top)
            self.phase = stage.phase if stage else outer
            empty = self.node(ops.EQ, [top, self._number(-float("inf"))])
            self.shifts[peak], self.phase = self.node(ops.WHERE, [empty, self._number(0.0), top]), outer
            self.kernel.naming[self.shifts[peak]] = "shift"
        return self.shifts[peak]

    def _carried(self, value: Value, term: Value) -> Value:
        """What has been summed relative to a maximum is scaled down as that rises."""
        state = self.flow.carried[value]
        start, lanes = self._number(state.kind.identity), self._lanes(value.axes)
        name = self.algebra.hint(value)
        carry = Carry(f"running_{name}" if value in self.group.roots else name, lanes, start, start, self.where)
        self.olds[value] = old = Value(ops.CARRY, (), lanes, F32, self.where, carried=carry)
        for peak in state.peaks:
            if peak not in self.keeps:
                self.keeps[peak] = self.node(ops.EXP, [self.node(ops.SUB, [self.olds[peak], self._shift(peak)])])
                self.kernel.naming[self.keeps[peak]] = "keep"
            old = self.node(ops.MUL, [old, self.keeps[peak]])
        carry.update = self.node(ops.JOINS[state.kind], [old, term])
        self.kernel.carries.append(carry)
        return carry.update

    def _store(self, write: Write, param: Param) -> None:
        value, live = self.made[write.value], None
        self.where, phase = write.root.where, self.flow.states[write.value].phase
        self.phase = phase = Phase.LOOP if write.axes & self.flow.loop and phase is Phase.BEFORE else phase
        if self.group.forms(write.value, SCATTER):
            self.phase = phase = self.flow.states[write.value].phase
            live = self.node(ops.WITHIN, [self.made[write.value.args[1]]], axis=write.value.axis)
            for axis in self._lanes(self.group.spans[write.value] - {*value.axes}):
                always = self.node(ops.GE, [self.node(ops.POSITION, (), [axis], axis=axis), self._number(0.0)])
                value = self.node(ops.WHERE, [always, value, self._number(0.0)])
        elif self.group.forms(write.value, ops.ROUNDED) and write.value.rounding == param.dtype != I8:
            value = value.args[0]
        target = param.part(write.part) if write.part else param
        self.kernel.stores.append(Store(target, value, loose_stage(phase, self.where), self.where, live))

    def _window(self) -> None:
        """If it moves, the language's own test stands in for the comparisons that it comes from."""
        if not (found := window_of(self.algebra, self.shape)):
            return
        first, end, inside = self.get(found.first), self.get(found.end), None
        if found.moves:
            inside = self.node(ops.VISITED, (), [*first.axes, *end.axes, found.axis], axis=found.axis)
            both: Callable[[Value, Value], Value] = lambda x, y: self.node(ops.AND, [x, y])  # noqa: E731
            rest = list(map(self.get, found.rest))
            self.phase = Phase.LOOP
            counts = reduce(both, rest, inside)
            self.made[found.mask] = counts if found.holds else self.node(ops.NOT, [counts])
        self.kernel.windows[found.axis] = replace(Window(first, end, None, self.where, inside), stated=(first, end))
