"""Values, and questions about them."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ..dtypes import F32, DType
from ..errors import Location
from . import ops
from .axes import UNIT, Axis
from .ops import Op
from .params import Condition, Param


@dataclass(frozen=True, eq=False)
class Value:
    """`ops.py` says which of the fields after `where` each operation has."""

    op: Op
    args: tuple["Value", ...]
    axes: tuple[Axis, ...]
    dtype: DType
    where: Location
    number: float = 0.0
    axis: Axis = UNIT
    params: tuple[Param, ...] = ()
    carried: "Carry | None" = None
    renaming: Mapping[Axis, Axis] = field(default_factory=dict)  # each old axis's new one
    when: Condition = ()
    reverse: bool = False
    exclusive: bool = False
    rounding: DType | None = None
    exact: bool = False  # an elementwise operation on 64-bit integers
    part: str = ""
    over: tuple[Axis, ...] = ()

    @property
    def param(self) -> Param:
        return self.params[0]

    @property
    def carry(self) -> "Carry":
        assert self.carried
        return self.carried

    @property
    def source(self) -> "Value":
        """The same elements before any renaming."""
        return self.args[0].source if self.op is ops.RENAME else self

    @property
    def renamed(self) -> set[Axis]:
        return {*self.renaming, *self.renaming.values()}

    @property
    def numbers(self) -> tuple["Value", ...]:
        """The operands of an elementwise operation, without the condition of a `where`."""
        return self.args[self.op is ops.WHERE :]

    @property
    def is_product(self) -> bool:
        """Whether the cube or tensor cores can form it."""
        return self.op is ops.DOT or (self.op is ops.CUMSUM and bool(self.rounding))

    @property
    def reduces(self) -> bool:
        return self.op.form is ops.Form.REDUCTION

    @cached_property
    def is_whole(self) -> bool:
        """Whether it is one whole number, which integer arithmetic can take. Until some does, it may be an f32."""
        if self.op is ops.CONSTANT:
            return self.number.is_integer() and abs(self.number) < 2**53  # a spec's numbers are read as floats
        if self.op.whole and not self.axes:
            return all(operand.is_whole for operand in self.numbers)
        return not self.axes and (self.dtype.kind == "index" or self.op in (ops.EXTENT, ops.POSITION))

    @property
    def tensors(self) -> tuple[Param, ...]:
        """Those that it reads itself."""
        return self.params if self.op in (ops.TENSOR, ops.GATHER, ops.LOOKUP, ops.FETCH) else ()

    def is_constant(self, number: float) -> bool:
        return self.op is ops.CONSTANT and self.number == number


@dataclass(eq=False)
class Carry:
    name: str
    axes: tuple[Axis, ...]
    initial: Value
    update: Value  # at the end of a step; after the loop, the result
    where: Location


def cone(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """The roots and all they depend on, operands first. A value at which `stop` holds is listed but not entered."""
    seen: set[Value] = set()
    order: list[Value] = []

    def visit(value: Value) -> None:
        if value not in seen:
            seen.add(value)
            if not stop(value):
                for operand in (value.carry.initial, value.carry.update) if value.carried else value.args:
                    visit(operand)
            order.append(value)

    for root in roots:
        visit(root)
    return order


def optional_inputs(value: Value) -> set[str]:
    """Those without which a value does not exist. A carried value needs none, and to a chain an absent one is empty."""
    needs: dict[Value, set[str]] = {}
    for part in cone([value], lambda each: each.op is ops.CARRY):
        parts = [needs[operand] for operand in part.args]
        if part.op is ops.SWITCH:
            parts[0] = parts[0] - dict(part.when).keys()
        elif part.op in (ops.TENSOR, ops.GATHER, ops.LOOKUP, ops.SCALAR) and part.param.optional:
            parts.append({part.param.name})
        needs[part] = set().union(*parts)
    return needs[value]


def added_product(value: Value) -> Value | None:
    """The product in `x + dot(...)` or `x + (dot(...) if switch else 0.0)`."""
    match value:
        case Value(ops.ADD, (_, Value(ops.DOT) as product)):
            return product
        case Value(ops.ADD, (_, Value(ops.SWITCH, (Value(ops.DOT) as product, Value(ops.CONSTANT, number=0.0))))):
            return product
    return None


def operand_type(dot: Value) -> DType:
    """What a product's operands are rounded to: unless stated, the storage type of either, if it is not f32."""
    return dot.rounding or next((operand.dtype for operand in dot.args if operand.dtype != F32), F32)


def index_tensors(index: Value) -> set[Param]:
    """Those of which an index may be an element."""
    if index.op in (ops.WHERE, ops.SWITCH, ops.COPY):
        return {param for each in index.numbers for param in index_tensors(each)}
    return {*index.tensors}
