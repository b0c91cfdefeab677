"""Reads the body of a plain operator. Its values have all of their axes, and nothing is simplified."""

import ast
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from ..errors import Mistakes, suggest
from ..graph import BOOL, F32, I8, I64, UNIT, Axis, DType, Param, Role, Value, ops
from ..graph.formulas import Formula
from ..graph.integers import is_counted
from ..graph.ops import Op
from .expressions import BUILTINS, Expressions, axis_names
from .syntax import MAX_FRAGMENTS, Fragment, Syntax, callee, items, split_doc

FUNCTIONS = (*BUILTINS, "concat", "detach", "window")


class MathsReader(Expressions):
    """`switches` has the setting of each. Products of axes in `apart` are taken as their factors."""

    def __init__(
        self, syntax: Syntax, params: Sequence[Param], switches: Mapping[str, bool], apart: Collection[Axis]
    ) -> None:
        super().__init__(syntax)
        self.switches, self.apart, self.depth = dict(switches), apart, 0
        self.windows: dict[Axis, Value] = {}
        self.absent = {param.name for param in params if param.optional and not switches.get(param.name)}
        given = (p for p in params if not (p.describes_axis or p.role is Role.BOOL or p.name in self.absent))
        self.locals = {param.name: self.given(param) for param in given}
        self.params = {*self.locals, *self.absent}

    def factors(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return tuple(
            f
            for axis in axes
            if axis != UNIT
            for f in (axis.factors if axis in self.apart and axis.factors else [axis])
        )

    def given(self, param: Param) -> Value:
        if param.role is Role.SIZE:
            return Value(ops.EXTENT, (), (), F32, param.where, axis=param.detail)
        own = Param(param.name, param.role, param.dtype, self.factors(param.axes), param.where)
        value = Value(ops.TENSOR if param.axes else ops.SCALAR, (), own.axes, own.dtype, own.where, params=(own,))
        self.naming[value] = param.name
        return value

    def make(
        self, node: ast.AST, op: Op, args: Sequence[Value], axes: Sequence[Axis], dtype: DType, **fields: Any
    ) -> Value:
        self.count(node, "an operator")
        if len({axis.ragged for axis in axes if axis.ragged}) > 1:
            self.syntax.fail(node, "the ragged axes of a value belong to one axis of sequences")
        for axis in (axis for axis in axes if axis.ragged and axis.ragged not in axes):
            self.syntax.fail(node, f"each sequence has a `{axis.name}` of its own, so reduce over that axis first")
        for axis in (axis for axis in axes if axis.leader != axis or axis.links or axis.cut or axis.spare):
            remedy = "pass the tensor twice, under two axes" if axis.leader != axis else "write a kernel for this"
            self.syntax.fail(
                node,
                f"plain maths has no twin of a dynamic axis, chain, cut or spare axis, such as `{axis.name}`: {remedy}",
            )
        return Value(op, tuple(args), tuple(dict.fromkeys(axes)), dtype, self.syntax.at(node), **fields)

    def size(self, node: ast.AST, axis: Axis) -> Value:
        if axis.ragged:
            return self.make(node, ops.LENGTH, (), [axis.ragged], I64, axis=axis)
        return super().size(node, axis)

    def position(self, node: ast.AST, axis: Axis) -> Value:
        first, *rest = (
            self.make(node, ops.POSITION, (), [*filter(None, [a.ragged]), a], F32, axis=a) for a in self.factors([axis])
        )
        found = self.formula(node, first)
        for each in rest:
            found = found * self.formula(node, self.size(node, each.axis)) + self.formula(node, each)
        return found.value

    def require(self, node: ast.AST, value: Value, kind: str) -> Value:
        return value if (kind, value.dtype.kind) == ("float", "index") else super().require(node, value, kind)

    def elementwise(self, node: ast.AST, op: Op, args: list[Value]) -> Value:
        for operand, kind in zip(args, op.takes, strict=False):
            self.require(node, operand, kind)
        if folded := self.folded(node, op, args):
            return folded
        numbers = args[op is ops.WHERE :]
        counted = all(map(is_counted, numbers)) and (
            op is ops.FLOORDIV or any(each.op is not ops.CONSTANT for each in numbers)
        )
        if op is ops.FLOORDIV and not counted:
            self.syntax.fail(node, "`//` takes integers: for other numbers write `floor(x / y)`")
        if counted and op is ops.MOD:
            x, y = (self.formula(node, each) for each in args)
            return (x - x // y * y).value
        exact = counted and (op.whole or op in ops.COMPARISONS)
        axes = [axis for each in sorted(args, key=lambda each: -len(each.axes)) for axis in each.axes]
        return self.make(node, op, args, axes, BOOL if op.gives == "bool" else I64 if exact else F32, exact=exact)

    def value(self, node: ast.expr) -> Value:
        match node:
            case ast.Name(name) if name in self.absent and name not in self.locals:
                self.syntax.fail(
                    node, f"`{name}` is optional: use it under `if {name}:`, or as `... if {name} else ...`"
                )
            case ast.Name(name) if name in self.switches and name not in self.locals:
                self.syntax.fail(node, f"`{name}` is a switch: write `a if {name} else b`")
            case ast.IfExp(test, chosen, otherwise):
                return self.value(chosen if self._holds(test) else otherwise)
            case ast.Attribute(whole, name):
                return self._part(node, self.value(whole), name)
            case ast.Call() if isinstance(fragment := self.syntax.names.get(callee(node) or ""), Fragment):
                if len(values := self._expand(node, fragment)) != 1:
                    self.syntax.fail(node, f"this gives {len(values)} values where one is needed")
                return values[0]
            case ast.BinOp(op=ast.MatMult()):
                self.syntax.fail(node, "name the axis of a product: write `dot(a, b, over=axis)`")
        return super().value(node)

    def _holds(self, test: ast.expr) -> bool:
        match test:
            case ast.Name(name) if name in self.switches:
                return self.switches[name]
            case ast.UnaryOp(ast.Not(), inner):
                return not self._holds(inner)
            case ast.BoolOp(op, values):
                return (all if isinstance(op, ast.And) else any)(list(map(self._holds, values)))
        self.syntax.fail(test, "`if` tests a `bool` or an `Optional` parameter; for values use `where`")

    def statements(self, body: Sequence[ast.stmt]) -> ast.expr | None:
        """Returns what the first `return` that is reached has. It reports every statement that is wrong by itself."""
        with Mistakes() as mistakes:
            for node in (node for node in body if mistakes.may_try(node)):
                with mistakes.of(node):
                    if returned := self._statement(node):
                        return returned
        return None

    def _statement(self, node: ast.stmt) -> ast.expr | None:
        match node:
            case ast.Return(value) if value:
                return value
            case ast.If(test, chosen, otherwise):
                return self.statements(chosen if self._holds(test) else otherwise)
            case ast.Assign([target], source):
                if len(values := self.values(source)) != len(items(target)):
                    self.syntax.fail(source, f"this gives {len(values)} values for {len(items(target))} names")
                for pair in zip(items(target), values, strict=True):
                    self._assign(*pair)
            case ast.AugAssign(ast.Name(name) as target, op, source):
                if name in self.params and not self.depth:
                    self.syntax.fail(
                        node,
                        f"`{name}` is an input, which an operator cannot change: assign to a new name",
                    )
                self._assign(
                    target, self.value(self.syntax.placed(ast.BinOp(target, op, source), self.syntax.at(node)))
                )
            case ast.Expr(ast.Call() as call) if callee(call) == "window":
                self._window(call)
            case _:
                self.syntax.fail(
                    node,
                    "plain maths has assignments, `if`, `window(...)` and `return`. For loops, write a `@kernel`",
                )
        return None

    def _assign(self, target: ast.expr, value: Value) -> None:
        if ast.unparse(target) == "_":
            return
        if (name := self.syntax.name(target)) in self.syntax.names:
            self.syntax.fail(target, f"`{name}` is already defined at the top of the spec: choose another name")
        self.locals[name] = value
        self.naming.setdefault(value, name)

    def values(self, node: ast.expr) -> list[Value]:
        if isinstance(node, ast.Call) and isinstance(fragment := self.syntax.names.get(callee(node) or ""), Fragment):
            return self._expand(node, fragment)
        if isinstance(node, ast.Call) and callee(node) == "top":
            self.syntax.fail(node, "plain maths has `argmax`: for `top`, write a kernel with a task for each row")
        return [self.value(each) for each in items(node)]

    def _expand(self, call: ast.Call, fragment: Fragment) -> list[Value]:
        if self.depth >= MAX_FRAGMENTS:
            self.syntax.fail(call, f"fragments cannot call themselves, and nest at most {MAX_FRAGMENTS} deep")
        self.count(call, "an operator")
        given = self.syntax.arguments(call, [argument.arg for argument in fragment.definition.args.args])
        texts = {name: ast.unparse(node) for name, node in given.items()}
        axes = {name: axis for name, text in texts.items() if isinstance(axis := self.syntax.names.get(text), Axis)}
        switches = {name: self.switches[text] for name, text in texts.items() if text in self.switches}
        bare = {name for name in switches if texts[name] not in self.locals}
        inner = {name: self.value(node) for name, node in given.items() if name not in axes and name not in bare}
        outer = self.locals, self.switches, self.absent, self.depth
        self.locals, self.switches, self.absent, self.depth = inner, self.switches | switches, bare, self.depth + 1
        try:
            with self.syntax.inside({**fragment.siblings, **axes}):
                returned = self.statements(split_doc(fragment.definition)[1])
                return self.values(returned) if returned else []
        finally:
            self.locals, self.switches, self.absent, self.depth = outer

    def _window(self, call: ast.Call) -> None:
        given = self.syntax.arguments(call, ["axis", "first", "end"])
        axis = self.syntax.lookup(given["axis"], Axis)
        first, end = (
            self.formula(call, self.require(given[each], self.value(given[each]), "float")) for each in ("first", "end")
        )
        if axis in self.windows or axis in self.apart or axis in (*first.value.axes, *end.value.axes):
            self.syntax.fail(call, f"`{axis.name}` may have one window, whose bounds do not have that axis")
        place = self.formula(call, self.position(call, self.comparable(call, axis)))
        self.windows[axis] = (place < end if first.value.is_constant(0) else (place >= first) & (place < end)).value

    def in_window(self, node: ast.AST, axis: Axis) -> Value:
        return self.windows.get(axis) or super().in_window(node, axis)

    def _seen(self, node: ast.AST, x: Value, over: Sequence[Axis], identity: float) -> Value:
        """What a reduction counts of a value."""
        for window in (self.windows[axis] for axis in over if axis in self.windows):
            x = self.elementwise(node, ops.WHERE, [window, x, self.constant(node, identity)])
        return x

    def _over(self, given: Mapping[str, ast.expr], *operands: str) -> tuple[list[Value], tuple[Axis, ...]]:
        over = self.factors(self.syntax.axes(items(given["over"])))
        values = [self.require(given[each], self.value(given[each]), "float") for each in operands]
        for name, value in zip(operands, values, strict=True):
            for axis in (axis for axis in over or [UNIT] if axis not in value.axes):
                problem = f"this has the axes {axis_names(value.axes)}, and no `{axis.name}`: name one of those"
                self.syntax.fail(given[name], problem)
        return values, over

    def reduction(self, node: ast.Call, op: Op) -> Value:
        names = ["a", "b"] if op is ops.DOT else ["x"]
        given = self.syntax.arguments(node, [*names, "over"], ["dtype"] * (op is ops.DOT))
        args, over = self._over(given, *names)
        masks = [axis for each in over if each in self.windows for axis in self.windows[each].axes]
        masked = max(args, key=lambda each: len({*each.axes} & {*masks}))
        identity = -math.inf if op in (ops.SOFTMAX, ops.LOGSUMEXP) else op.identity
        args[args.index(masked)] = self._seen(node, masked, over, identity)
        axes = [axis for each in args for axis in each.axes if axis not in over or op is ops.SOFTMAX]
        return self.make(node, op, args, axes, F32, over=over, rounding=self.rounding(given))

    def mean(self, node: ast.Call) -> Value:
        total = self.reduction(node, ops.SUM)
        counts = [self.formula(node, self.size(node, axis)) for axis in total.over if axis not in self.windows]
        for axis in (axis for axis in total.over if axis in self.windows):
            ones = self._seen(node, self.constant(node, 1.0), [axis], 0.0)
            counts.append(
                self.formula(
                    node, self.make(node, ops.SUM, [ones], [a for a in ones.axes if a != axis], F32, over=(axis,))
                )
            )
        count = reduce(lambda first, second: first * second, counts).value
        if joint := tuple(axis for axis in total.over if axis in count.axes):  # lengths that differ along those
            sizes = reduce(lambda x, y: x * y, (self.formula(node, self.size(node, axis)) for axis in joint))
            count = self.make(
                node,
                ops.SUM,
                [(self.formula(node, count) / sizes).value],
                [a for a in count.axes if a not in joint],
                F32,
                over=joint,
            )
        return self.elementwise(node, ops.DIV, [total, count])

    def running_sum(self, node: ast.Call, given: Mapping[str, ast.expr], **how: Any) -> Value:
        (x,), over = self._over(given, "x")
        if len(over) > 1 or over[0].dynamic or "dtype" in given:
            self.syntax.fail(
                node,
                "in plain maths, a running sum goes along one static axis, in f32: for others, write a kernel",
            )
        x = self._seen(node, x, over, 0.0)
        return self.make(
            node, ops.CUMSUM, [x], x.axes, F32, axis=over[0], reverse=how["reverse"], exclusive=how["exclusive"]
        )

    def in_range(self, node: ast.AST, index: Value, axis: Axis) -> Value:
        if not is_counted(index):
            self.syntax.fail(
                node, "expected an index: an integer tensor, or arithmetic on those, positions and whole numbers"
            )
        return self.make(
            node,
            ops.WITHIN,
            [index, self.size(node, self.comparable(node, axis))],
            [*index.axes, *filter(None, [axis.ragged])],
            BOOL,
            axis=axis,
        )

    def reduced(self, node: ast.AST, op: Op, x: Formula, over: Axis) -> Formula:
        axes = self.factors([over])
        seen = self._seen(node, x.value, axes, op.identity)
        return self.formula(node, self.make(node, op, [seen], [a for a in seen.axes if a not in axes], F32, over=axes))

    def saturated(self, node: ast.AST, x: Value) -> Value:
        """Like `floor`, it passes no gradient on."""
        return self.make(node, ops.ROUNDED, [self.make(node, ops.DETACH, [x], x.axes, F32)], x.axes, F32, rounding=I8)

    def number(self, node: ast.expr, value: Value | None = None) -> Value:
        return self.require(node, value or self.value(node), "float")

    def gathered(self, node: ast.Call, source: ast.expr, indices: Mapping[ast.keyword, Value]) -> Value:
        x = self.value(source)
        for along, index in indices.items():
            x = self._taken(node, source, x, along, index)
        return x

    def _taken(self, node: ast.Call, source: ast.expr, x: Value, along: ast.keyword, index: Value) -> Value:
        if x.dtype.kind != "float":
            self.syntax.fail(source, "`gather` and `slice` read floats")
        if not (axis := next((each for each in x.axes if each.name == along.arg), None)):
            self.syntax.fail(along, f"this has the axes {axis_names(x.axes)}, and no `{along.arg}`: name one of those")
        self.in_range(along.value, index, axis)
        axes = [
            new
            for each in x.axes
            for new in ([a for a in index.axes if a == axis or a not in x.axes] if each == axis else [each])
        ]
        return self.make(node, ops.TAKE, [x, index], axes, x.dtype, axis=axis)

    def _part(self, node: ast.AST, x: Value, name: str) -> Value:
        if len(owners := [axis for axis in x.axes if name in dict(axis.parts)]) != 1:
            known = [part for axis in x.axes for part, _ in axis.parts]
            self.syntax.fail(node, f"this needs one axis with a part `{name}`{suggest(name, known)}")
        axes = [new for axis in x.axes for new in (dict(axis.parts)[name] if axis == owners[0] else [axis])]
        if len(set(axes)) < len(axes):
            self.syntax.fail(node, f"this part has the axes {axis_names(axes)}, with one twice")
        return self.make(node, ops.PART, [x], axes, x.dtype, axis=owners[0], part=name)

    def _concat(self, node: ast.Call) -> Value:
        if not node.args or not (axis := self.syntax.lookup(node.args[0], Axis)).parts:
            self.syntax.fail(
                node, "write `concat(axis, name=value, ...)`, of an axis that is declared as `parts(name=..., ...)`"
            )
        given = self.syntax.arguments(node, ["axis", *dict(axis.parts)])
        parts = [self.require(given[name], self.value(given[name]), "float") for name, _ in axis.parts]
        outer = [
            each for part, (_, own) in zip(parts, axis.parts, strict=True) for each in part.axes if each not in own
        ]
        for each in (each for each in outer if each == axis or any(each in own for _, own in axis.parts)):
            self.syntax.fail(node, f"one of these has the axis `{each.name}`, which its part has not")
        return self.make(node, ops.JOIN, parts, [*outer, axis], F32, axis=axis)

    def other_call(self, node: ast.Call) -> Value:
        if (name := ast.unparse(node.func)) == "concat":
            return self._concat(node)
        if name == "detach":
            x = self.require(node, self.value(self.syntax.arguments(node, ["x"])["x"]), "float")
            return self.make(node, ops.DETACH, [x], x.axes, F32)
        if name in self.syntax.names:
            self.syntax.fail(
                node,
                f"plain maths cannot call `{name}`: to launch kernels, leave out the result's type",
            )
        fragments = [each for each, meaning in self.syntax.names.items() if isinstance(meaning, Fragment)]
        self.syntax.fail(node, f"unknown function `{name}`{suggest(name, [*FUNCTIONS, *fragments])}")

    def result(self, node: ast.expr, value: Value, param: Param) -> tuple[Param, Value]:
        """The tensor that a value is returned as, under the axes that the maths has."""
        own = replace(param, axes=self.factors(param.axes))
        if not {*self.require(node, value, "float").axes} <= {*own.axes}:
            problem = f"this has the axes {axis_names(value.axes)}, and its type has {axis_names(own.axes)}"
            self.syntax.fail(node, f"{problem}: reduce over the others, or add them to the type")
        return own, self.as_integers(node, value, param) if param.dtype.kind == "index" else value

    def exactly(self, node: ast.AST, value: Value) -> Value:
        return value
