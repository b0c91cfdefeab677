"""Values, the stages that form them, and questions about them."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from typing import Any, Literal

from ..axes import Axis
from ..errors import Location
from .params import F32, DType, Param

Engine = Literal["cube", "vector"]

REDUCTIONS = ("sum", "max", "min")
SCANS = ("cumsum", "cumsum_back", "cumsum_exclusive", "cumsum_back_exclusive")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
WHOLE_ARITHMETIC = ("add", "sub", "mul", "floordiv", "neg", "maximum", "minimum", "where")
LOGICAL = ("and", "or", "not")
FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "log", "sqrt", "rsqrt", "sigmoid", "abs", "floor"), 1),
    **{"maximum": 2, "minimum": 2, "where": 3},
}


class Phase(Enum):
    BEFORE = "before"  # the loop; also every stage of a kernel that has none
    LOOP = "loop"
    AFTER = "after"


@dataclass(frozen=True)
class Stage:
    name: str
    engine: Engine
    split: Axis | None
    phase: Phase
    where: Location


@dataclass(eq=False)
class Value:
    op: str
    args: tuple["Value", ...]
    axes: tuple[Axis, ...]
    dtype: DType
    where: Location
    stage: Stage | None = None  # None: cheap and made from inputs alone, so each stage that needs it computes it
    # constant: the number. extent, length, position, within, visited, dot, reductions and scans: the axis.
    # first, last: the axis, of whose block they are those positions.
    # scalar, tensor, gather: the param. fetch: the params. switch: the condition for its first operand.
    # carry: the Carry, whose value from the step before this is. rename: each old axis's new one. rounded: the dtype.
    # unfold: the param with the rows before each sequence, or None. fold: the taps.
    # An elementwise op on whole numbers: their dtype.
    detail: Any = None
    name: str | None = None
    rounding: DType | None = None  # what a product's operands, or a scan's two pieces, are rounded to if that is stated

    @property
    def source(self) -> "Value":
        """The same elements before any renaming."""
        return self.args[0].source if self.op == "rename" else self

    @property
    def renamed(self) -> set[Axis]:
        return {*self.detail, *self.detail.values()} if self.op == "rename" else set()

    @property
    def is_product(self) -> bool:
        """Whether the cube or tensor cores can form it."""
        return self.op == "dot" or bool(self.rounding)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it is one whole number, which integer arithmetic can take. Until some does, it may be an f32."""
        if self.op == "constant":
            return bool(self.detail.is_integer() and abs(self.detail) < 2**53)  # a spec's numbers are read as floats
        if self.op in WHOLE_ARITHMETIC and not self.axes:
            return all(operand.is_whole for operand in self.args[self.op == "where" :])
        return not self.axes and (self.dtype.kind == "index" or self.op in ("extent", "position"))

    @property
    def tensors(self) -> tuple[Param, ...]:
        """Those that it reads itself."""
        return self.detail if self.op == "fetch" else (self.detail,) if self.op in ("tensor", "gather") else ()


def cone(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """The roots and all they depend on, operands first. A value at which `stop` holds is listed but not entered."""
    seen: set[Value] = set()
    order: list[Value] = []

    def visit(value: Value) -> None:
        if value not in seen:
            seen.add(value)
            if not stop(value):
                for operand in (value.detail.initial, value.detail.update) if value.op == "carry" else value.args:
                    visit(operand)
            order.append(value)

    for root in roots:
        visit(root)
    return order


def optional_inputs(value: Value) -> set[str]:
    """Those without which a value does not exist. A carried value needs none, and to a chain an absent one is empty."""
    needs: dict[Value, set[str]] = {}
    for part in cone([value], lambda each: each.op == "carry"):
        parts = [needs[operand] for operand in part.args]
        if part.op == "switch":
            parts[0] = parts[0] - dict(part.detail).keys()
        elif part.op in ("tensor", "gather", "scalar") and part.detail.optional:
            parts.append({part.detail.name})
        needs[part] = set().union(*parts)
    return needs[value]


def added_product(value: Value) -> Value | None:
    """The product in `x + dot(...)` or `x + (dot(...) if switch else 0.0)`."""
    if value.op != "add":
        return None
    match value.args[1]:
        case Value("dot") as product:
            return product
        case Value("switch", (Value("dot") as product, Value("constant", detail=0.0))):
            return product
    return None


def summed_product(value: Value) -> Value | None:
    """The product in `sum(dot(...), over=axis)`, if one cube stage forms both."""
    on_cube = value.op == "sum" and value.stage and value.stage.engine == "cube"
    return value.args[0] if on_cube and (value.args[0].op, value.args[0].stage) == ("dot", value.stage) else None


def operand_type(dot: Value) -> DType:
    """What a product's operands are rounded to: unless stated, the storage type of either, if it is not f32."""
    return dot.rounding or next((operand.dtype for operand in dot.args if operand.dtype != F32), F32)
