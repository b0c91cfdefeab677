"""Reads expressions into values, inferring their axes and types."""

import ast
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

from ..errors import suggest
from ..graph import (
    BOOL,
    F32,
    I8,
    I32,
    I64,
    MAX_BLOCK,
    Axis,
    DType,
    Param,
    Stage,
    Value,
    ops,
)
from ..graph.formulas import Formula
from ..graph.integers import EXACT_IN_F32, as_run, exact, is_integer, magnitude, needs_exact
from ..graph.ops import Form, Op
from .ranking import greatest
from .syntax import Syntax, callee

_OPERATORS: dict[type, Op] = {
    ast.Add: ops.ADD,
    ast.Sub: ops.SUB,
    ast.Mult: ops.MUL,
    ast.Div: ops.DIV,
    ast.FloorDiv: ops.FLOORDIV,
    ast.Mod: ops.MOD,
    ast.Pow: ops.POW,
    ast.USub: ops.NEG,
    ast.BitAnd: ops.AND,
    ast.BitOr: ops.OR,
    ast.Invert: ops.NOT,
    **dict(zip((ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq), ops.COMPARISONS, strict=True)),
}
_REDUCTIONS = {op.name: op for op in (*ops.REDUCTIONS, ops.DOT, ops.SOFTMAX, ops.LOGSUMEXP)}
BUILTINS = (
    *ops.FUNCTIONS,
    *_REDUCTIONS,
    "mean",
    "cumsum",
    "gather",
    "slice",
    "within",
    "position",
    "rename",
    "rounded",
    "argmax",
    "top",
)
_CONVERSIONS = {
    ("bool", "float"): "write `where(condition, 1.0, 0.0)`",
    ("index", "float"): "write `x * 1.0`",
    **dict.fromkeys([("float", "bool"), ("index", "bool")], "compare it, as in `x > 0`"),
}
_LOOSE = 'this belongs in a stage: put it under `with vector("name"):` or `with cube("name"):`'
MAX_VALUES = 400  # a kernel's; passes recurse over them


def axis_names(axes: Sequence[Axis]) -> str:
    return f"[{', '.join(axis.name for axis in axes)}]"


def _broadcast(args: Sequence[Value]) -> list[Axis]:
    widest_first = sorted(args, key=lambda operand: -len(operand.axes))
    return list(dict.fromkeys(axis for operand in widest_first for axis in operand.axes))


class Expressions:
    """Subclasses say what local names and other calls mean."""

    def __init__(self, syntax: Syntax) -> None:
        self.syntax = syntax
        self.stage: Stage | None = None
        self.staging: dict[Value, Stage] = {}
        self.naming: dict[Value, str] = {}
        self.locals: dict[str, Value] = {}
        self.tests: dict[tuple[Value | None, Axis], Value] = {}  # of an index against an axis
        self._made = 0

    def lanes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(axes)

    def local(self, node: ast.Name) -> Value:
        return self.locals[node.id]

    def other_call(self, node: ast.Call) -> Value:
        name = ast.unparse(node.func)
        self.syntax.fail(node, f"unknown function `{name}`{suggest(name, BUILTINS)}")

    def fetch(self, node: ast.Call) -> Value:
        self.syntax.fail(node, "write `gather(tensor, axis=index)`")

    def in_window(self, node: ast.AST, axis: Axis) -> Value:
        self.syntax.fail(node, "write `within(index, axis)`; or `within(axis)`, of a chain or a window that moves")

    def make(
        self, node: ast.AST, op: Op, args: Sequence[Value], axes: Sequence[Axis], dtype: DType, **fields: Any
    ) -> Value:
        self.count(node, "a kernel")
        value = Value(op, tuple(args), tuple(axes), dtype, self.syntax.at(node), **fields)
        only_relabels = op is ops.RENAME and args[0].op is ops.TENSOR
        staged = any(operand in self.staging or operand.op is ops.CARRY for operand in args)
        kinds = {each.dtype.kind for each in args} | {each.dtype.kind for each in value.tensors}
        counts = not axes and not staged and "index" in kinds
        reads = op in (ops.GATHER, ops.FETCH, ops.UNFOLD, ops.FOLD) or (op is ops.LOOKUP and not counts)
        if self.stage and (args or op is ops.FETCH) and op is not ops.WITHIN and not (only_relabels or counts):
            self.staging[value] = self.stage
        elif staged or reads or op.form in (Form.REDUCTION, Form.SCAN):
            self.staging[value] = self.stage_for(node, _LOOSE)
        return value

    def count(self, node: ast.AST, what: str) -> None:
        self._made += 1
        if self._made > MAX_VALUES:
            self.syntax.fail(node, f"{what} may have {MAX_VALUES} operations; split this one")

    def stage_for(self, node: ast.AST, problem: str) -> Stage:
        """Of something that needs one. `problem` says so, should it stand in none."""
        self.syntax.fail(node, problem)

    def formula(self, node: ast.AST, value: Value) -> Formula:
        def form(op: Op, args: Sequence[Value | float]) -> Value:
            return self.elementwise(node, op, [self.constant(node, x) if isinstance(x, float) else x for x in args])  # type: ignore[misc]

        return Formula(value, form)

    def folded(self, node: ast.AST, op: Op, args: Sequence[Value]) -> Value | None:
        """The sign of a number, or a power of two numbers."""
        if op not in (ops.NEG, ops.POW) or any(each.op is not ops.CONSTANT for each in args):
            return None
        try:
            number = -args[0].number if op is ops.NEG else math.pow(args[0].number, args[1].number)
        except (ValueError, OverflowError):
            number = math.nan
        if op is ops.POW and not abs(number) < 3.4e38:
            self.syntax.fail(node, "this power is no f32 number")
        return self.constant(node, number)

    def constant(self, node: ast.AST, number: float) -> Value:
        return self.make(node, ops.CONSTANT, (), (), F32, number=number)

    def size(self, node: ast.AST, axis: Axis) -> Value:
        if axis.ragged:
            return self.make(node, ops.LENGTH, (), (), I64, axis=axis.original)
        return self.make(node, ops.EXTENT, (), (), F32, axis=axis)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool) and abs(number) < 3.4e38:
                return self.constant(node, float(number))
            case ast.Name():
                return self._name(node)
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self.elementwise(node, _OPERATORS[type(op)], [self.value(operand)])
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return self.elementwise(node, _OPERATORS[type(op)], [self.value(left), self.value(right)])
            case ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return self.elementwise(node, _OPERATORS[type(op)], [self.value(left), self.value(right)])
            case ast.Call():
                return self._call(node)
        self.syntax.fail(
            node, "expected a name, an f32 number, a call, or one of + - * / // % ** < <= > >= == != & | ~"
        )

    def _name(self, node: ast.Name) -> Value:
        if node.id in self.locals:
            return self.local(node)
        meaning = self.syntax.names.get(node.id)
        if isinstance(meaning, float):
            return self.constant(node, meaning)
        if isinstance(meaning, Axis) and meaning.links:
            self.syntax.fail(node, f"the chain `{meaning.name}` has no size of its own: use those of its links")
        if isinstance(meaning, Axis):
            return self.size(node, meaning)
        self.syntax.fail(node, f"unknown value `{node.id}`{suggest(node.id, self.locals)}")

    def elementwise(self, node: ast.AST, op: Op, args: list[Value]) -> Value:
        if folded := self.folded(node, op, args):
            return folded
        if op is ops.MOD and all(map(is_integer, args)):
            x, y = (self.formula(node, each) for each in args)
            multiple = (x // y * y).value
            return (
                self._exactly(node, ops.SUB, [x.value, multiple])
                if multiple.axes
                else (x - self.formula(node, multiple)).value
            )
        if op.expansion:
            return cast(Value, op.expansion(*(self.formula(node, each) for each in args)).value)
        args = [self._as_number(node, each) if each.axes and each.dtype.kind == "index" else each for each in args]
        for operand, kind in zip(args, op.takes, strict=False):
            self.require(node, operand, kind)
        for unit, other in (args, args[::-1]) if op is ops.MUL else ():  # a fragment's factor that its caller lacks
            is_own = self.stage and self.staging.get(other) == self.stage and other.dtype == F32
            if is_own and unit.is_constant(1):
                return other
        numbers, compares = args[op is ops.WHERE :], op in ops.COMPARISONS
        counted = op is ops.FLOORDIV or any(operand.dtype.kind == "index" for operand in numbers)
        if (op.whole or compares) and counted and all(each.is_whole for each in numbers) and not args[0].axes:
            return self.make(node, op, args, (), BOOL if compares else I64, exact=True)
        if needs_exact(op, args) or (op is ops.FLOORDIV and all(map(is_integer, args))):
            return self._exactly(node, op, args)
        if op is ops.FLOORDIV:
            self.syntax.fail(node, "`//` takes integers: for other numbers write `floor(x / y)`")
        return self.make(node, op, args, _broadcast(args), BOOL if op.gives == "bool" else F32)

    def exactly(self, node: ast.AST, value: Value) -> Value:
        """Integers that f32 may not hold, formed again in 64 bits."""

        def remake(value: Value, operands: list[Value]) -> Value:
            return self.make(node, value.op, operands, value.axes, I64, axis=value.axis, exact=bool(operands))

        return exact(value, remake, {})

    def _exactly(self, node: ast.AST, op: Op, args: list[Value]) -> Value:
        """A comparison, a difference or a quotient of those."""
        operands, compares = [self.exactly(node, each) for each in args], op in ops.COMPARISONS
        result = self.make(node, op, operands, _broadcast(args), BOOL if compares else I64, exact=True)
        return result if compares else self._as_number(node, result)

    def as_integers(self, node: ast.AST, value: Value, result: Param) -> Value:
        """What is stored in a tensor of integers."""
        if result.dtype == I8:
            if I8 not in (value.dtype, value.rounding) or value.op is ops.DOT:
                self.syntax.fail(node, f"`{result.name}` holds i8, so write `rounded(..., i8)`, which saturates")
            return value
        if is_integer(value):
            return self.exactly(node, value)
        if value.op is not ops.FLOOR and magnitude(value) > EXACT_IN_F32:
            problem = f"`{result.name}` holds integers, and this may be a fraction, or an f32 above 2^24"
            self.syntax.fail(node, f"{problem}: write `floor(...)` to store it all the same")
        return value if value.op is ops.FLOOR else self.elementwise(node, ops.FLOOR, [value])

    def _as_number(self, node: ast.AST, tile: Value) -> Value:
        """A tile of integers in f32, where they are exact up to 2^24. It has the stage of that tile, if any."""
        number = self.make(node, ops.COPY, (tile,), tile.axes, F32)
        if tile.op is ops.DOT or tile.dtype == I8:  # these pass between stages as they are
            return number
        self.staging.pop(number, None)
        if tile in self.staging:
            self.staging[number] = self.staging[tile]
        return number

    def require(self, node: ast.AST, value: Value, kind: str) -> Value:
        if value.dtype.kind != kind and not (kind == "float" and value.is_whole):
            words = {"float": "a number", "bool": "a condition", "index": "an index tensor"}
            found = f"`{self.naming[value]}` is" if value in self.naming else "this is"
            remedy = _CONVERSIONS.get((value.dtype.kind, kind), "pass an integer input of the kernel")
            self.syntax.fail(node, f"expected {words[kind]}, and {found} {words[value.dtype.kind]}: {remedy}")
        return value

    def _call(self, node: ast.Call) -> Value:
        syntax, name = self.syntax, callee(node)
        if function := ops.FUNCTIONS.get(name or ""):
            given = syntax.arguments(node, function.parameters)
            return self.elementwise(node, function, [self.value(given[each]) for each in function.parameters])
        if name == "mean":
            return self.mean(node)
        if reduction := _REDUCTIONS.get(name or ""):
            return self.reduction(node, reduction)
        if name == "cumsum":
            given = syntax.arguments(node, ["x", "over"], ["reverse", "exclusive", "dtype"])
            how = {each: each in given and syntax.literal(given[each], bool) for each in ("reverse", "exclusive")}
            return self.running_sum(node, given, **how)
        if name == "within" and len(node.args) == 1 and not node.keywords:
            axis = syntax.lookup(node.args[0], Axis)
            return self.visited(node, axis) if axis.links else self.in_window(node, axis)
        if name == "within":
            given = syntax.arguments(node, ["index", "axis"])
            return self.within(given["index"], syntax.lookup(given["axis"], Axis))
        if name == "position":
            axis = self.comparable(node, syntax.lookup(syntax.arguments(node, ["axis"])["axis"], Axis))
            return self.position(node, axis)
        if name == "rename":
            return self._rename(node)
        if name == "rounded":
            given = syntax.arguments(node, ["x", "dtype"])
            if syntax.lookup(given["dtype"], DType) == I8:
                return self.saturated(node, self.number(given["x"]))
            value = self.require(node, self.value(given["x"]), "float")
            return self.make(node, ops.ROUNDED, (value,), value.axes, F32, rounding=self.rounding(given))
        if name == "argmax":
            given = syntax.arguments(node, ["x", "over"])
            return next(greatest(self, node, *self.ranked(given)))[0].value  # type: ignore[no-any-return]
        if name == "top":
            syntax.fail(node, "`top` gives two values: write `indices, values = top(x, over=a, into=b)`")
        if name == "gather" and not node.keywords:
            return self.fetch(node)
        if name == "gather":
            if len(node.args) != 1 or not all(each.arg for each in node.keywords):
                syntax.fail(node, "write `gather(tensor, axis=index)`")
            return self.gathered(node, node.args[0], {each: self.value(each.value) for each in node.keywords})
        return self._slice(node) if name == "slice" else self.other_call(node)

    def _slice(self, node: ast.Call) -> Value:
        """Shorthand for a gather at `start + step * position(shorter)`."""
        options = {each.arg: each.value for each in node.keywords if each.arg in ("start", "step")}
        if len(node.args) != 1 or len(along := [each for each in node.keywords if each.arg not in options]) != 1:
            self.syntax.fail(node, "write `slice(x, axis=shorter, start=0, step=1)`")
        index = self.formula(node, self.position(node, self.comparable(node, self.syntax.lookup(along[0].value, Axis))))
        index = index * self.syntax.integer(options["step"], 1, MAX_BLOCK) if "step" in options else index
        if "start" in options:
            start = self.formula(node, self.value(options["start"]))
            if not is_integer(start.value) or any(
                axis != getattr(index.value.axis, "ragged", None) for axis in start.value.axes
            ):
                self.syntax.fail(options["start"], "a slice starts at one whole number: for others, write a `gather`")
            index = index + (start if as_run((index + start).value) else start.maximum(0.0))
        return self.gathered(node, node.args[0], {along[0]: index.value})

    def gathered(self, node: ast.Call, tensor: ast.expr, indices: Mapping[ast.keyword, Value]) -> Value:
        self.syntax.fail(tensor, "`gather` reads an input of a kernel")

    def saturated(self, node: ast.AST, x: Value) -> Value:
        return self.make(node, ops.ROUNDED, (x,), x.axes, I8, rounding=I8)

    def ranked(self, given: Mapping[str, ast.expr]) -> tuple[Value, Axis]:
        over = self.comparable(given["over"], self.syntax.lookup(given["over"], Axis))
        if (x := self.value(given["x"])).dtype.kind != "float" and x.dtype not in (I8, BOOL):
            self.syntax.fail(
                given["x"], "ranking is in f32, which merges integers above 2^24: for less, rank `x * 1.0`"
            )
        return self._along(given["x"], over, x), over

    def reduced(self, node: ast.AST, op: Op, x: Formula, over: Axis) -> Formula:
        axes = [axis for axis in x.value.axes if axis != over]
        return self.formula(node, self.make(node, op, [x.value], axes, F32, axis=over))

    def mean(self, node: ast.Call) -> Value:
        total = self.reduction(node, ops.SUM)
        return self.elementwise(node, ops.DIV, [total, self.size(node, total.axis)])

    def running_sum(self, node: ast.Call, given: Mapping[str, ast.expr], **how: Any) -> Value:
        value = self._along(given["x"], over := self.syntax.lookup(given["over"], Axis))
        return self.make(node, ops.CUMSUM, [value], value.axes, F32, axis=over, rounding=self.rounding(given), **how)

    def _softmax(self, node: ast.Call, op: Op, logits: Value, over: Axis) -> Value:
        """Where every logit is -inf, the weights are zeros."""
        top = self.reduced(node, ops.MAX, x := self.formula(node, logits), over)
        weights = (x - top.where(top != -math.inf, 0.0)).exp()
        total = self.reduced(node, ops.SUM, weights, over).maximum(1.0)
        return cast(Value, (weights * (1 / total) if op is ops.SOFTMAX else top + total.log()).value)

    def position(self, node: ast.AST, axis: Axis) -> Value:
        if axis.links:
            self.syntax.fail(node, "a chain has no positions of its own: `within(chain)` tells which are live")
        return self.make(node, ops.POSITION, (), self.lanes([axis]), F32, axis=axis)

    def visited(self, node: ast.AST, chain: Axis) -> Value:
        for link in chain.links:
            self.comparable(node, link)
        return self.tests.setdefault((None, chain), self.make(node, ops.VISITED, (), [chain], BOOL, axis=chain))

    def rounding(self, given: Mapping[str, ast.expr]) -> DType | None:
        dtype = self.syntax.lookup(given["dtype"], DType) if "dtype" in given else None
        if dtype and dtype.kind != "float":
            self.syntax.fail(given["dtype"], "expected a float type")
        return dtype

    def _rename(self, node: ast.Call) -> Value:
        """All at once, so that two axes may trade places."""
        if len(node.args) != 1 or not node.keywords:
            self.syntax.fail(node, "write `rename(x, axis=twin)`")
        value, names = self.value(node.args[0]), dict[Axis, Axis]()
        kept = [axis for axis in value.axes if all(axis.name != given.arg for given in node.keywords)]
        for given in node.keywords:
            old = next((axis for axis in value.axes if axis.name == given.arg), None)
            new = self.syntax.lookup(given.value, Axis)
            if old is None or new in (old, *kept, *names.values()):
                problem = f"this needs `{given.arg}` and no `{new.name}`, and has {axis_names(value.axes)}"
                self.syntax.fail(given, problem)
            if old.original != new.original:
                self.syntax.fail(
                    given, f"`{new.name}` is not a twin of `{old.name}`: declare one by `twin({old.name})`"
                )
            names[old] = new
        axes = [names.get(axis, axis) for axis in value.axes]
        return self.make(node, ops.RENAME, (value,), axes, value.dtype, renaming=names)

    def comparable(self, node: ast.AST, axis: Axis) -> Axis:
        if axis.at_most > 2**24:
            self.syntax.fail(
                node, f"indices are compared in f32, so declare `{axis.name}` with at_most={2**24} or less"
            )
        return axis

    def number(self, node: ast.expr, value: Value | None = None) -> Value:
        """A tile of integers in f32, and any other number as it is."""
        value = value or self.value(node)
        is_integers = value.axes and value.dtype.kind == "index"
        return self.require(node, self._as_number(node, value) if is_integers else value, "float")

    def _along(self, node: ast.expr, axis: Axis, value: Value | None = None, narrow: bool = False) -> Value:
        value = value if value and narrow else self.number(node, value)
        if axis not in value.axes:
            self.syntax.fail(
                node, f"this has the axes {axis_names(value.axes)}, and no `{axis.name}`: name one of those"
            )
        return value

    def reduction(self, node: ast.Call, op: Op) -> Value:
        names = ["a", "b"] if op is ops.DOT else ["x"]
        given = self.syntax.arguments(node, [*names, "over"], ["dtype"] * (op is ops.DOT))
        over = self.syntax.lookup(given["over"], Axis)
        args = [self.value(given[each]) for each in names]
        stated = self.syntax.lookup(given["dtype"], DType) if "dtype" in given else I8
        exact = op is ops.DOT and all(each == I8 for each in (stated, *(operand.dtype for operand in args)))
        args = [self._along(given[name], over, each, exact) for name, each in zip(names, args, strict=True)]
        if op in (ops.SOFTMAX, ops.LOGSUMEXP):
            return self._softmax(node, op, args[0], over)
        axes = list(dict.fromkeys(axis for operand in args for axis in operand.axes if axis != over))
        if op is ops.DOT:
            if set(args[0].axes) <= set(args[1].axes) or set(args[1].axes) <= set(args[0].axes):
                found = " and ".join(axis_names(operand.axes) for operand in args)
                problem = f"`dot` takes two matrices that share only `{over.name}`, not {found}"
                self.syntax.fail(node, f"{problem}: `rename` an axis to its twin, or write `sum(a * b, over=...)`")
            if len({operand.dtype for operand in args} - {F32}) > 1:
                problem = f"`dot` cannot mix {args[0].dtype.name} and {args[1].dtype.name}"
                self.syntax.fail(node, f"{problem}: widen one in a vector stage, as `x * 1.0`")
        return self.make(
            node, op, args, axes, I32 if exact else F32, axis=over, rounding=None if exact else self.rounding(given)
        )

    def within(self, node: ast.expr, axis: Axis) -> Value:
        return self.in_range(node, self.value(node), axis)

    def in_range(self, node: ast.AST, index: Value, axis: Axis) -> Value:
        self.syntax.fail(node, "`within` stands in a kernel")
