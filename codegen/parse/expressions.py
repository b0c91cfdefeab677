"""Reads expressions into values, inferring their axes and types."""

import ast
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..axes import Axis
from ..errors import suggest
from ..ir import (
    BOOL,
    COMPARISONS,
    F32,
    FUNCTIONS,
    I64,
    LOGICAL,
    REDUCTIONS,
    SCANS,
    WHOLE_ARITHMETIC,
    DType,
    Param,
    Stage,
    Value,
)
from .integers import exact, needs_exact
from .syntax import Syntax, callee

_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.FloorDiv: "floordiv",
    ast.USub: "neg",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.Invert: "not",
    **dict(zip((ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq, ast.NotEq), COMPARISONS, strict=True)),
}
BUILTINS = (*FUNCTIONS, *REDUCTIONS, "clamp", "cumsum", "dot", "gather", "within", "position", "rename", "rounded")
_CONVERSIONS = {
    ("bool", "float"): "write `where(condition, 1.0, 0.0)`",
    ("index", "float"): "write `x * 1.0`",
    **dict.fromkeys([("float", "bool"), ("index", "bool")], "compare it, as in `x > 0`"),
}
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
        self.locals: dict[str, Value] = {}
        self._within: dict[tuple[Value | None, Axis], Value] = {}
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
        self, node: ast.AST, op: str, args: Sequence[Value], axes: Sequence[Axis], dtype: DType, detail: Any = None
    ) -> Value:
        self._made += 1
        if self._made > MAX_VALUES:
            self.syntax.fail(node, f"a kernel may have {MAX_VALUES} operations; split this one")
        only_relabels = op == "rename" and args[0].op == "tensor"
        staged = any(operand.stage or operand.op == "carry" for operand in args)
        counts = not axes and not staged and any(operand.dtype.kind == "index" for operand in args)
        stage = self.stage if (args or op == "fetch") and op != "within" and not (only_relabels or counts) else None
        if stage is None and (op in ("dot", "gather", "fetch", *REDUCTIONS, *SCANS) or staged):
            self.syntax.fail(
                node, 'this belongs in a stage: put it under `with vector("name"):` or `with cube("name"):`'
            )
        return Value(op, tuple(args), tuple(axes), dtype, self.syntax.at(node), stage, detail)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool) and abs(number) < 3.4e38:
                return self.make(node, "constant", (), (), F32, float(number))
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
        self.syntax.fail(node, "expected a name, an f32 number, a call, or one of + - * / // < <= > >= == != & | ~")

    def _name(self, node: ast.Name) -> Value:
        if node.id in self.locals:
            return self.local(node)
        meaning = self.syntax.names.get(node.id)
        if isinstance(meaning, float):
            return self.make(node, "constant", (), (), F32, meaning)
        if isinstance(meaning, Axis) and meaning.links:
            self.syntax.fail(node, f"the chain `{meaning.name}` has no size of its own: use those of its links")
        if isinstance(meaning, Axis) and meaning.ragged:
            return self.make(node, "length", (), (), I64, meaning.original)
        if isinstance(meaning, Axis):
            return self.make(node, "extent", (), (), F32, meaning)
        self.syntax.fail(node, f"unknown value `{node.id}`{suggest(node.id, self.locals)}")

    def elementwise(self, node: ast.AST, op: str, args: list[Value]) -> Value:
        args = [self._as_number(node, each) if each.axes and each.dtype.kind == "index" else each for each in args]
        for position, operand in enumerate(args):
            wanted = "bool" if op in LOGICAL or (op, position) == ("where", 0) else "float"
            self.require(node, operand, wanted)
        if op == "neg" and args[0].op == "constant":
            return self.make(node, "constant", (), (), F32, -args[0].detail)
        for unit, other in (args, args[::-1]) if op == "mul" else ():  # a fragment's factor that its caller lacks
            is_own = other.stage and other.stage == self.stage and other.dtype == F32
            if is_own and (unit.op, unit.detail) == ("constant", 1.0):
                return other
        numbers = args[op == "where" :]
        counted = op == "floordiv" or any(operand.dtype.kind == "index" for operand in numbers)
        if (
            op in WHOLE_ARITHMETIC + COMPARISONS
            and counted
            and all(each.is_whole for each in numbers)
            and not args[0].axes
        ):
            return self.make(node, op, args, (), BOOL if op in COMPARISONS else I64, I64)
        if needs_exact(op, args):
            return self._exactly(node, op, args)
        if op == "floordiv":
            self.syntax.fail(node, "`//` takes two single whole numbers: for others write `floor(x / y)`")
        return self.make(node, op, args, _broadcast(args), BOOL if op in COMPARISONS + LOGICAL else F32)

    def _exactly(self, node: ast.AST, op: str, args: list[Value]) -> Value:
        """A comparison or difference of integers that f32 may not hold."""

        def remake(value: Value, operands: list[Value]) -> Value:
            detail = value.detail if value.op == "position" else I64
            return self.make(node, value.op, operands, value.axes, I64, detail)

        operands = [exact(each, remake, {}) for each in args]
        result = self.make(node, op, operands, _broadcast(args), I64 if op == "sub" else BOOL, I64)
        return self._as_number(node, result) if op == "sub" else result

    def _as_number(self, node: ast.AST, tile: Value) -> Value:
        """Ascend would take integers one at a time. In f32 they are exact up to 2^24."""
        return replace(self.make(node, "copy", (tile,), tile.axes, F32), stage=tile.stage)

    def require(self, node: ast.AST, value: Value, kind: str) -> Value:
        if value.dtype.kind != kind and not (kind == "float" and value.is_whole):
            words = {"float": "a number", "bool": "a condition", "index": "an index tensor"}
            found = f"`{value.name}` is" if value.name else "this is"
            remedy = _CONVERSIONS.get((value.dtype.kind, kind), "pass an integer input of the kernel")
            self.syntax.fail(node, f"expected {words[kind]}, and {found} {words[value.dtype.kind]}: {remedy}")
        return value

    def _call(self, node: ast.Call) -> Value:
        syntax, name = self.syntax, callee(node)
        if name in FUNCTIONS:
            names = {1: ["x"], 2: ["x", "y"], 3: ["condition", "x", "y"]}[FUNCTIONS[name]]
            given = syntax.arguments(node, names)
            return self.elementwise(node, name, [self.value(given[each]) for each in names])
        if name == "clamp":
            given = syntax.arguments(node, ["x", "low", "high"])
            raised = self.elementwise(node, "maximum", [self.value(given["x"]), self.value(given["low"])])
            return self.elementwise(node, "minimum", [raised, self.value(given["high"])])
        if name in REDUCTIONS or name == "dot":
            return self._reduction(node, name)
        if name == "cumsum":
            given = syntax.arguments(node, ["x", "over"], ["reverse", "exclusive", "dtype"])
            over = syntax.lookup(given["over"], Axis)
            back, exclusive = (each in given and syntax.literal(given[each], bool) for each in ("reverse", "exclusive"))
            value = self._along(given["x"], over)
            total = self.make(node, SCANS[back + 2 * exclusive], [value], value.axes, F32, over)
            total.rounding = self._float_type(given["dtype"]) if "dtype" in given else None
            return total
        if name == "within" and len(node.args) == 1 and not node.keywords:
            axis = syntax.lookup(node.args[0], Axis)
            return self.visited(node, axis) if axis.links else self.in_window(node, axis)
        if name == "within":
            given = syntax.arguments(node, ["index", "axis"])
            return self.within(given["index"], syntax.lookup(given["axis"], Axis))
        if name == "position":
            axis = self._exact(node, syntax.lookup(syntax.arguments(node, ["axis"])["axis"], Axis))
            return self.position(node, axis)
        if name == "rename":
            return self._rename(node)
        if name == "rounded":
            given = syntax.arguments(node, ["x", "dtype"])
            value = self.require(node, self.value(given["x"]), "float")
            return self.make(node, "rounded", (value,), value.axes, F32, self._float_type(given["dtype"]))
        if name == "gather" and not node.keywords:
            return self.fetch(node)
        if name == "gather":
            if len(node.args) != 1:
                syntax.fail(node, "write `gather(tensor, axis=index)`")
            source = self.value(node.args[0])
            if source.op != "tensor" or source.dtype.kind != "float":
                syntax.fail(node.args[0], "`gather` reads rows of a float input of the kernel")
            live, axes = self.rows(node, source.detail)
            return self.make(node, "gather", (live,), axes, source.dtype, source.detail)
        return self.other_call(node)

    def position(self, node: ast.AST, axis: Axis) -> Value:
        if axis.links:
            self.syntax.fail(node, "a chain has no positions of its own: `within(chain)` tells which slots are live")
        return self.make(node, "position", (), self.lanes([axis]), F32, axis)

    def visited(self, node: ast.AST, chain: Axis) -> Value:
        for link in chain.links:
            self._exact(node, link)
        return self._within.setdefault((None, chain), self.make(node, "visited", (), [chain], BOOL, chain))

    def _float_type(self, node: ast.expr) -> DType:
        if (dtype := self.syntax.lookup(node, DType)).kind != "float":
            self.syntax.fail(node, "expected a float type")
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
        return self.make(node, "rename", (value,), [names.get(axis, axis) for axis in value.axes], value.dtype, names)

    def _exact(self, node: ast.AST, axis: Axis) -> Axis:
        if axis.at_most > 2**24:
            self.syntax.fail(
                node, f"indices are compared in f32, so declare `{axis.name}` with at_most={2**24} or less"
            )
        return axis

    def _along(self, node: ast.expr, axis: Axis) -> Value:
        if axis not in (value := self.require(node, self.value(node), "float")).axes:
            self.syntax.fail(
                node, f"this has the axes {axis_names(value.axes)}, and no `{axis.name}`: name one of those"
            )
        return value

    def _reduction(self, node: ast.Call, name: str) -> Value:
        names = ["a", "b"] if name == "dot" else ["x"]
        given = self.syntax.arguments(node, [*names, "over"], ["dtype"] * (name == "dot"))
        over = self.syntax.lookup(given["over"], Axis)
        args = [self._along(given[each], over) for each in names]
        axes = list(dict.fromkeys(axis for operand in args for axis in operand.axes if axis != over))
        if name == "dot":
            if set(args[0].axes) <= set(args[1].axes) or set(args[1].axes) <= set(args[0].axes):
                found = " and ".join(axis_names(operand.axes) for operand in args)
                problem = f"`dot` takes two matrices that share only `{over.name}`, not {found}"
                self.syntax.fail(node, f"{problem}: `rename` an axis to its twin, or write `sum(a * b, over=...)`")
            if len({operand.dtype for operand in args} - {F32}) > 1:
                problem = f"`dot` cannot mix {args[0].dtype.name} and {args[1].dtype.name}"
                self.syntax.fail(node, f"{problem}: widen one in a vector stage, as `x * 1.0`")
        value = self.make(node, name, args, axes, F32, over)
        value.rounding = self._float_type(given["dtype"]) if "dtype" in given else None
        return value

    def within(self, node: ast.expr, axis: Axis) -> Value:
        index = self.require(node, self.value(node), "index")
        self._exact(node, axis)
        if axis.links or axis.origin and axis.dynamic:
            self.syntax.fail(node, f"an index cannot point into `{axis.name}`: name a declared axis")
        if (index, axis) not in self._within:
            self._within[index, axis] = self.make(node, "within", (index,), index.axes, BOOL, axis)
        return self._within[index, axis]

    def rows(self, node: ast.Call, tensor: Param) -> tuple[Value, tuple[Axis, ...]]:
        """Read `axis=index` of a gather or scatter: which rows are live, and the axes of the rows."""
        if len(node.keywords) != 1 or not node.keywords[0].arg:
            self.syntax.fail(
                node, f"name the axis of `{tensor.name}` and its index, as in `{tensor.axes[0].name}=index`"
            )
        given, lanes = node.keywords[0], self.lanes(tensor.axes)
        if tensor.listed or tensor.part_name:
            self.syntax.fail(node, "the rows of a list or of a part cannot be indexed")
        if len(lanes) != 2 or lanes[0].name != given.arg or lanes[1] != tensor.axes[-1]:
            self.syntax.fail(
                given,
                f"rows of `{tensor.name}` need `{given.arg}`, then its last axis; a task sees {axis_names(lanes)}",
            )
        if lanes[1].dynamic:
            self.syntax.fail(given, f"rows of `{tensor.name}` need a static length, and `{lanes[1].name}` is dynamic")
        live = self.within(given.value, lanes[0])
        if len(live.axes) != 1 or live.axes[0] in lanes:
            self.syntax.fail(given.value, f"the index needs one axis of its own, and it has {axis_names(live.axes)}")
        return live, (live.axes[0], lanes[1])
