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
    # For each operand, from the result's gradient `g`, the result `y` and the operands. All are `Formula`s.
    gradient: Callable[..., Sequence[Any]] | None = None
    expansion: Callable[..., Any] | None = None  # of a function that kernels form from others

    def __repr__(self) -> str:
        return self.name


FUNCTIONS: dict[str, Op] = {}
SERIES_BELOW = 0.01  # where a closed form would cancel
MOST_FACTORS = 16  # of a whole power that is multiplied out


def _function(name: str, value: Callable[..., Any], *parameters: str, **rest: Any) -> Op:
    FUNCTIONS[name] = Op(name, Form.ELEMENTWISE, value, parameters or ("x",), **rest)
    return FUNCTIONS[name]


def _sign(name: str, value: Callable[..., Any], **rest: Any) -> Op:
    return Op(name, Form.ELEMENTWISE, value, **rest)


def _floor_divide(x: Any, y: Any) -> Any:
    return x.div(y.where(y != 0, 1), rounding_mode="floor")


def _to_the_first(g: Any, wins: Any, ties: Any) -> Any:
    """Equal operands share the gradient, as in torch."""
    return g.where(wins, (g * 0.5).where(ties, 0.0))


def _tanh(x: Any) -> Any:
    square = x * x
    return (x * (1 + square * (square * (2 / 15) - 1 / 3))).where(square < SERIES_BELOW, 2 * (2 * x).sigmoid() - 1)


def _softplus(x: Any) -> Any:
    small = (-x.abs()).exp()
    return x.maximum(0.0) + (small * (1 + small * (small * (1 / 3) - 0.5))).where(
        small < SERIES_BELOW, (1 + small).log()
    )


def _power(x: Any, y: Any) -> Any:
    if (known := y.number) is not None and abs(known) == 0.5:
        return x.sqrt() if known > 0 else x.rsqrt()
    if known is not None and known.is_integer() and 0 < abs(known) <= MOST_FACTORS:
        if known < 0:
            return 1 / x**-known
        half = x ** (known // 2) if known > 1 else None
        return x if half is None else half * half * x if known % 2 else half * half
    if x.number is not None and x.number > 0:
        return (y * math.log(x.number)).exp()
    if known is not None and not known.is_integer():
        return (x.log() * known).exp()
    size = (y * x.abs().where(y.floor() == y, x).log()).exp()
    return (-size).where((x < 0) & ((y * 0.5).floor() * 2 != y), size).where(y != 0, 1.0)


def _power_gradient(g: Any, z: Any, x: Any, y: Any) -> Sequence[Any]:
    of_base = g * y * x ** (y - 1)
    return of_base if y.number else of_base.where(y != 0, 0.0), (g * z * x.log()).where(x != 0, 0.0)


def _remainder(x: Any, y: Any) -> Any:
    """A quotient that is nearly whole may be rounded either way."""
    rest = x - (x / y).floor() * y
    return (rest + y).where(rest * y < 0, (rest - y).where(rest.abs() >= y.abs(), rest))


EXP = _function("exp", lambda x: x.exp(), gradient=lambda g, y, x: [g * y])
EXP2 = _function("exp2", lambda x: x.exp2(), gradient=lambda g, y, x: [g * y * math.log(2)])
LOG = _function("log", lambda x: x.log(), singular=True, gradient=lambda g, y, x: [g / x])
SQRT = _function("sqrt", lambda x: x.sqrt(), gradient=lambda g, y, x: [g * 0.5 / y])
RSQRT = _function("rsqrt", lambda x: x.rsqrt(), singular=True, gradient=lambda g, y, x: [g * y * -0.5 * y * y])
SIGMOID = _function("sigmoid", lambda x: x.sigmoid(), gradient=lambda g, y, x: [g * y * (1 - y)])
SIN = _function("sin", lambda x: x.sin(), scratch=10, gradient=lambda g, y, x: [g * x.cos()])
COS = _function("cos", lambda x: x.cos(), scratch=10, gradient=lambda g, y, x: [-g * x.sin()])
ERF = _function(
    "erf", lambda x: x.erf(), scratch=1, gradient=lambda g, y, x: [g * (-(x * x)).exp() * (2 / math.sqrt(math.pi))]
)
ABS = _function("abs", lambda x: x.abs(), gradient=lambda g, y, x: [g.where(x > 0, (-g).where(x < 0, 0.0))])
FLOOR = _function("floor", lambda x: x.floor(), gradient=lambda g, y, x: [None])
TANH = _function("tanh", lambda x: x.tanh(), expansion=_tanh, gradient=lambda g, y, x: [g * (1 - y * y)])
SOFTPLUS = _function(
    "softplus", lambda x: x.logaddexp(x.new_zeros(())), expansion=_softplus, gradient=lambda g, y, x: [g * x.sigmoid()]
)
MAXIMUM = _function(
    "maximum",
    lambda x, y: x.maximum(y),
    *("x", "y"),
    whole=True,
    gradient=lambda g, z, x, y: [_to_the_first(g, x > y, x == y), _to_the_first(g, x < y, x == y)],
)
MINIMUM = _function(
    "minimum",
    lambda x, y: x.minimum(y),
    *("x", "y"),
    whole=True,
    gradient=lambda g, z, x, y: [_to_the_first(g, x < y, x == y), _to_the_first(g, x > y, x == y)],
)
CLAMP = _function(
    "clamp",
    lambda x, low, high: x.clamp(low, high),
    *("x", "low", "high"),
    takes=("float",) * 3,
    whole=True,
    expansion=lambda x, low, high: x.maximum(low).minimum(high),
    gradient=lambda g, y, x, low, high: [
        g.where(y == x, 0.0),
        g.where((x < low) & (low < high), 0.0),
        g.where((x > high) | (high < low), 0.0),
    ],
)
WHERE = _function(
    "where",
    lambda condition, x, y: x.where(condition, y),
    *("condition", "x", "y"),
    takes=("bool", "float", "float"),
    padding=_other_arm,
    whole=True,
    gradient=lambda g, z, condition, x, y: [None, g.where(condition, 0.0), g.where(~condition, 0.0)],
)

ADD = _sign("add", operator.add, padding=_zero_if_all, whole=True, gradient=lambda g, z, x, y: [g, g])
SUB = _sign("sub", operator.sub, padding=_zero_if_all, whole=True, gradient=lambda g, z, x, y: [g, -g])
MUL = _sign("mul", operator.mul, padding=_zero_if_all, whole=True, gradient=lambda g, z, x, y: [g * y, g * x])
DIV = _sign("div", operator.truediv, singular=True, gradient=lambda g, z, x, y: [g / y, -(g / y) * z])
FLOORDIV = _sign("floordiv", _floor_divide, whole=True)
MOD = _sign(
    "mod", operator.mod, expansion=_remainder, gradient=lambda g, z, x, y: [g, -g * ((x - z) / y + 0.5).floor()]
)
POW = _sign("pow", operator.pow, expansion=_power, gradient=_power_gradient)
NEG = _sign("neg", operator.neg, padding=_zero_if_all, whole=True, gradient=lambda g, y, x: [-g])
AND = _sign("and", operator.and_, takes=("bool", "bool"), gives="bool", padding=_zero_if_any)
OR = _sign("or", operator.or_, takes=("bool", "bool"), gives="bool", padding=_zero_if_all)
NOT = _sign("not", operator.invert, takes=("bool",), gives="bool")
LT, LE, GT, GE, EQ, NE = COMPARISONS = tuple(
    _sign(name, getattr(operator, name), gives="bool") for name in ("lt", "le", "gt", "ge", "eq", "ne")
)
COPY = _sign("copy", lambda x: x, padding=_zero_if_all)  # to f32
ROUNDED = _sign("rounded", lambda x: x, padding=_zero_if_all, gradient=lambda g, y, x: [g])  # to `rounding`, and back
SWITCH = Op("switch", Form.ELEMENTWISE)  # the first operand if `when` holds, and else the second

# These run along `axis`.
SUM = Op("sum", Form.REDUCTION, lambda x, dim: x.sum(dim))
MAX = Op("max", Form.REDUCTION, lambda x, dim: x.amax(dim), identity=-math.inf)
MIN = Op("min", Form.REDUCTION, lambda x, dim: x.amin(dim), identity=math.inf)
DOT = Op("dot", Form.REDUCTION)  # of operands that are rounded to `operand_type`
CUMSUM = Op("cumsum", Form.SCAN, lambda x, dim: x.cumsum(dim))  # `reverse`, `exclusive`; in two pieces of `rounding`
JOINS = {SUM: ADD, MAX: MAXIMUM, MIN: MINIMUM}  # of two parts of each
REDUCTIONS = tuple(JOINS)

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
LOOKUP = Op("lookup", Form.ACCESS)  # any part of `param`, at the indices of its operands, each a WITHIN
VISITED = Op("visited", Form.ACCESS, gives="bool")  # whether a slot of the chain `axis` is live
FETCH = Op("fetch", Form.ACCESS)  # the rows of `params` along a chain, or of `param` through pages
UNFOLD = Op("unfold", Form.ACCESS)  # a tensor's rows at each tap; `params` may have the rows before each sequence
FOLD = Op("fold", Form.ACCESS)  # its transpose, over the taps `axis`

# Only plain maths has these. None reaches a kernel.
SOFTMAX = Op("softmax", Form.SCAN)  # along the axes `over`
LOGSUMEXP = Op("logsumexp", Form.REDUCTION)
DETACH = _sign("detach", lambda x: x.detach(), gradient=lambda g, y, x: [None])
TAKE = Op("take", Form.ACCESS)  # the first operand at the second's positions along `axis`
PART = Op("part", Form.ACCESS)  # the `part` of `axis`
JOIN = Op("join", Form.ACCESS)  # an operand for each part of `axis`
