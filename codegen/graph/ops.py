"""The table of operations. For an elementwise function, a row here is all that the generator needs."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any

from ..dtypes import Kind

Padding = float | None  # what a value holds past the end of an axis, if that is known; 0 for a false condition


class Form(Enum):
    """How an operation's axes follow from its operands'."""

    LEAF = "it has no operands"
    ELEMENTWISE = "all of theirs, broadcast by name"
    REDUCTION = "all of theirs but the one that it runs along"
    SCAN = "its operand's"
    ACCESS = "it moves elements, by a rule of its own"


def _unknown(_: Sequence[Padding]) -> Padding:
    return None


def _zero_if_all(operands: Sequence[Padding]) -> Padding:
    return 0.0 if all(each == 0 for each in operands) else None


def _zero_if_any(operands: Sequence[Padding]) -> Padding:
    return 0.0 if 0 in operands else None


def _other_arm(operands: Sequence[Padding]) -> Padding:
    return operands[2] if operands[0] == 0 else None


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # in specs, and of a function also in Triton
    form: Form
    value: Callable[..., Any] = lambda x: x  # of torch tensors; a reduction or a scan also takes the dimension
    parameters: tuple[str, ...] = ()  # if a spec calls it as an elementwise function
    takes: tuple[Kind, ...] = ("float", "float")
    gives: Kind = "float"
    padding: Callable[[Sequence[Padding]], Padding] = _unknown  # from that of its operands
    whole: bool = False  # of whole numbers, it gives a whole number
    singular: bool = False  # it is infinite where its last operand is 0
    scratch: int = 0  # the f32 tiles that Ascend needs for it, beyond what the rule for sizes allows any operation
    identity: float = 0.0  # of a reduction

    def __repr__(self) -> str:
        return self.name


FUNCTIONS: dict[str, Op] = {}


def _function(name: str, value: Callable[..., Any], *parameters: str, **rest: Any) -> Op:
    FUNCTIONS[name] = Op(name, Form.ELEMENTWISE, value, parameters or ("x",), **rest)
    return FUNCTIONS[name]


def _sign(name: str, value: Callable[..., Any], **rest: Any) -> Op:
    return Op(name, Form.ELEMENTWISE, value, **rest)


def _floor_divide(x: Any, y: Any) -> Any:
    return x.div(y.where(y != 0, 1), rounding_mode="floor")


EXP = _function("exp", lambda x: x.exp())
EXP2 = _function("exp2", lambda x: x.exp2())
LOG = _function("log", lambda x: x.log(), singular=True)
SQRT = _function("sqrt", lambda x: x.sqrt())
RSQRT = _function("rsqrt", lambda x: x.rsqrt(), singular=True)
SIGMOID = _function("sigmoid", lambda x: x.sigmoid())
SIN = _function("sin", lambda x: x.sin(), scratch=10)
COS = _function("cos", lambda x: x.cos(), scratch=10)
ABS = _function("abs", lambda x: x.abs())
FLOOR = _function("floor", lambda x: x.floor())
MAXIMUM = _function("maximum", lambda x, y: x.maximum(y), "x", "y", whole=True)
MINIMUM = _function("minimum", lambda x, y: x.minimum(y), "x", "y", whole=True)
WHERE = _function(
    "where",
    lambda condition, x, y: x.where(condition, y),
    *("condition", "x", "y"),
    takes=("bool", "float", "float"),
    padding=_other_arm,
    whole=True,
)

ADD = _sign("add", operator.add, padding=_zero_if_all, whole=True)
SUB = _sign("sub", operator.sub, padding=_zero_if_all, whole=True)
MUL = _sign("mul", operator.mul, padding=_zero_if_all, whole=True)
DIV = _sign("div", operator.truediv, singular=True)
FLOORDIV = _sign("floordiv", _floor_divide, whole=True)
NEG = _sign("neg", operator.neg, padding=_zero_if_all, whole=True)
AND = _sign("and", operator.and_, takes=("bool", "bool"), gives="bool", padding=_zero_if_any)
OR = _sign("or", operator.or_, takes=("bool", "bool"), gives="bool", padding=_zero_if_all)
NOT = _sign("not", operator.invert, takes=("bool",), gives="bool")
LT, LE, GT, GE, EQ, NE = COMPARISONS = tuple(
    _sign(name, getattr(operator, name), gives="bool") for name in ("lt", "le", "gt", "ge", "eq", "ne")
)
COPY = _sign("copy", lambda x: x, padding=_zero_if_all)  # to f32
ROUNDED = _sign("rounded", lambda x: x, padding=_zero_if_all)  # to `rounding`, and back to f32
SWITCH = Op("switch", Form.ELEMENTWISE)  # the first operand if `when` holds, and else the second

# These run along `axis`.
SUM = Op("sum", Form.REDUCTION, lambda x, dim: x.sum(dim))
MAX = Op("max", Form.REDUCTION, lambda x, dim: x.amax(dim), identity=-math.inf)
MIN = Op("min", Form.REDUCTION, lambda x, dim: x.amin(dim), identity=math.inf)
DOT = Op("dot", Form.REDUCTION)  # of operands that are rounded to `operand_type`
CUMSUM = Op("cumsum", Form.SCAN, lambda x, dim: x.cumsum(dim))  # `reverse`, `exclusive`; in two pieces of `rounding`
REDUCTIONS = (SUM, MAX, MIN)

CONSTANT = Op("constant", Form.LEAF)  # `number`
EXTENT = Op("extent", Form.LEAF)  # the size of `axis`
LENGTH = Op("length", Form.LEAF)  # the same, of a ragged axis in the sequence at hand
POSITION = Op("position", Form.LEAF)  # along `axis`
FIRST = Op("first", Form.LEAF)  # the first position in the task's block of `axis`
LAST = Op("last", Form.LEAF)
SCALAR = Op("scalar", Form.LEAF)  # `param`
TENSOR = Op("tensor", Form.LEAF)  # `param`
CARRY = Op("carry", Form.LEAF)  # what `carry` was after the step before

RENAME = Op("rename", Form.ACCESS)  # by `renaming`
WITHIN = Op("within", Form.ACCESS, gives="bool")  # whether an index is in the range of `axis`
GATHER = Op("gather", Form.ACCESS)  # the rows of `param` at the index of its operand, a WITHIN
VISITED = Op("visited", Form.ACCESS, gives="bool")  # whether a slot of the chain `axis` is live
FETCH = Op("fetch", Form.ACCESS)  # the rows of `params` along a chain, or of `param` through pages
UNFOLD = Op("unfold", Form.ACCESS)  # a tensor's rows at each tap; `params` may have the rows before each sequence
FOLD = Op("fold", Form.ACCESS)  # its transpose, over the taps `axis`
