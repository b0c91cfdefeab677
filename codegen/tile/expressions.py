"""Typed expressions. Equal trees are equal, but each symbol is equal only to itself."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..dtypes import BOOL, F32, I32, I64, DType


@dataclass(frozen=True)
class Type:
    dtype: DType
    rank: int = 0
    pointer: bool = False
    constant: bool = False  # known at compile time

    @property
    def at_run_time(self) -> "Type":
        return replace(self, constant=False)


class Expr:
    type: Type

    def __add__(self, other: "Operand") -> "Expr":
        return ADD(self, other)

    def __sub__(self, other: "Operand") -> "Expr":
        return SUB(self, other)

    def __mul__(self, other: "Operand") -> "Expr":
        return MUL(self, other)

    def __floordiv__(self, other: "Operand") -> "Expr":
        return FLOORDIV(self, other)

    def __mod__(self, other: "Operand") -> "Expr":
        return MOD(self, other)

    def __and__(self, other: "Operand") -> "Expr":
        return AND(self, other)

    def __or__(self, other: "Operand") -> "Expr":
        return OR(self, other)

    def __neg__(self) -> "Expr":
        return NEG(self)

    def __lt__(self, other: "Operand") -> "Expr":
        return LT(self, other)

    def __gt__(self, other: "Operand") -> "Expr":
        return GT(self, other)

    def __ge__(self, other: "Operand") -> "Expr":
        return GE(self, other)

    def equals(self, other: "Operand") -> "Expr":
        return EQ(self, other)

    @property
    def operands(self) -> tuple["Expr", ...]:
        return ()

    @property
    def nodes(self) -> int:
        """How many it prints as."""
        return 1

    def walk(self) -> Iterator["Expr"]:
        pending: list[Expr] = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.operands)

    def symbols(self) -> Iterator["Symbol"]:
        return (node for node in self.walk() if isinstance(node, Symbol))

    def rewritten(self, rule: Callable[["Expr"], "Expr"]) -> "Expr":
        """With a rule applied to each node, operands first."""
        return rule(self)


@dataclass(frozen=True, eq=False)
class Symbol(Expr):
    name: str  # a wish, until the last pass has settled it
    type: Type


@dataclass(frozen=True)
class Const(Expr):
    value: Any  # a number, a bool, a string or a concrete `DType`
    type: Type


@dataclass(frozen=True, eq=False)
class TileOp:
    name: str
    typing: Callable[..., Type]  # from its operands and options
    home: str = ""  # of a helper: the support module that has it
    method: bool = False  # of its first operand

    def __call__(self, *args: "Operand", **options: "Operand | None") -> "Apply":
        """Options that are None are left out."""
        operands, given = tuple(map(lift, args)), {name: lift(v) for name, v in options.items() if v is not None}
        return Apply(self, operands, tuple(given.items()), self.typing(*operands, **given))

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Apply(Expr):
    op: TileOp
    args: tuple[Expr, ...]
    options: tuple[tuple[str, Expr], ...]
    type: Type = field(compare=False)

    @property
    def operands(self) -> tuple[Expr, ...]:
        return *self.args, *(value for _, value in self.options)

    @cached_property
    def nodes(self) -> int:
        return 1 + sum(operand.nodes for operand in self.operands)

    def option(self, name: str) -> Expr | None:
        return dict(self.options).get(name)

    def with_options(self, **options: "Operand | None") -> "Apply":
        return self.op(*self.args, **{**dict(self.options), **options})

    def rewritten(self, rule: Callable[[Expr], Expr]) -> Expr:
        args = [each.rewritten(rule) for each in self.args]
        options = {name: each.rewritten(rule) for name, each in self.options}
        same = all(new is old for new, old in zip([*args, *options.values()], self.operands, strict=True))
        return rule(self if same else self.op(*args, **options))


Operand = Expr | bool | int | float | str | DType | Sequence["Operand"]


def lift(value: Operand) -> Expr:
    match value:
        case Expr():
            return value
        case DType():
            return Const(value, Type(value, constant=True))
        case bool() | str():
            return Const(value, Type(BOOL, constant=True))
        case int() | float():
            return Const(value, Type(I32 if isinstance(value, int) else F32, constant=True))
    return LIST(*value)


def is_atom(expression: Expr) -> bool:
    return not expression.operands


def promoted(*operands: Expr) -> Type:
    """Of arithmetic: a pointer before a float, that before an integer, and a tensor's type before a literal's."""
    types = [operand.type for operand in operands]
    order = {"float": 2, "index": 1, "bool": 0}
    first = max(types, key=lambda each: (each.pointer, order[each.dtype.kind], not each.constant, each.dtype == I64))
    return Type(first.dtype, max(each.rank for each in types), first.pointer, all(each.constant for each in types))


def _compared(*operands: Expr) -> Type:
    return replace(promoted(*operands), dtype=BOOL, pointer=False)


ADD, SUB, MUL, DIV, FLOORDIV, MOD, NEG, AND, OR, NOT = (
    TileOp(name, promoted) for name in ("add", "sub", "mul", "div", "floordiv", "mod", "neg", "and", "or", "not")
)
LT, LE, GT, GE, EQ, NE = (TileOp(name, _compared) for name in ("lt", "le", "gt", "ge", "eq", "ne"))
SIGNS = {op.name: op for op in (ADD, SUB, MUL, DIV, NEG, AND, OR, NOT, LT, LE, GT, GE, EQ, NE)}
LIST = TileOp("list", lambda *items: Type(I32, constant=all(item.type.constant for item in items)))
ZERO, ONE, TRUE, FALSE = lift(0), lift(1), lift(True), lift(False)
