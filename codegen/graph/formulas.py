"""Values with Python's signs and torch's methods, in which the table of operations states gradients and expansions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from . import ops
from .values import Value

Former = Callable[[ops.Op, Sequence[Value | float]], Value]


def _sign(op: ops.Op, swapped: bool = False) -> Callable[..., Any]:
    return lambda *operands: operands[0].apply(op, *operands[:: -1 if swapped else 1])


@dataclass(frozen=True, eq=False)
class Formula:
    value: Value
    form: Former  # makes the value of an elementwise operation

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_sign, (ops.ADD, ops.SUB, ops.MUL, ops.DIV, ops.POW))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_sign(op, True) for op in (ops.ADD, ops.SUB, ops.MUL, ops.DIV))
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_sign, ops.COMPARISONS)
    __neg__, __invert__, __and__, __or__, __floordiv__ = map(_sign, (ops.NEG, ops.NOT, ops.AND, ops.OR, ops.FLOORDIV))

    @property
    def number(self) -> float | None:
        return self.value.number if self.value.op is ops.CONSTANT else None

    def apply(self, op: ops.Op, *operands: "Formula | float") -> "Formula":
        values = [each.value if isinstance(each, Formula) else float(each) for each in operands]
        return Formula(self.form(op, values), self.form)

    def where(self, condition: "Formula", other: "Formula | float") -> "Formula":
        return self.apply(ops.WHERE, condition, self, other)

    def __getattr__(self, name: str) -> Callable[..., "Formula"]:
        if name not in ops.FUNCTIONS:
            raise AttributeError(name)
        return lambda *others: self.apply(ops.FUNCTIONS[name], self, *others)
