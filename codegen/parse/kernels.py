"""Reads a `@kernel` function: its stages, loop, carried values and stores."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..derive import Line, add_splits, spell_kernel
from ..errors import suggest
from ..graph import (
    F32,
    I8,
    I64,
    Axis,
    Carry,
    Condition,
    Kernel,
    Param,
    Phase,
    Role,
    Slide,
    Stage,
    Store,
    Value,
    Walk,
    cone,
    loose_stage,
    ops,
)
from .expressions import BUILTINS, axis_names
from .indexing import added_rows, in_range, places, read_gather
from .legality import check_kernel
from .params import read_param
from .ranges import Ranges
from .ranking import read_top
from .slides import SLIDING, can_slide, read_slide, read_sliding
from .syntax import MAX_FRAGMENTS, Fragment, Syntax, callee, items, split_doc

_READ_ONLY = "`{}` is an input, and a kernel cannot change the caller's tensor: choose a new name, or make it `InOut`"


def read_kernel(syntax: Syntax, function: ast.FunctionDef) -> Kernel:
    kernel = _read(syntax, function, sliding=True)
    if kernel.slide and not can_slide(kernel, kernel.slide):
        kernel = _read(syntax, function, sliding=False)
    add_splits(kernel)
    check_kernel(kernel)
    return kernel


def staged_lines(syntax: Syntax, function: ast.FunctionDef) -> list[Line]:
    """Of a kernel that has products and states no stages: the same with stages. Otherwise nothing."""
    if any(isinstance(node, ast.With) for node in ast.walk(function)):
        return []
    kernel = _read(syntax, function, sliding=False)
    is_loose = all(stage == loose_stage(stage.phase, kernel.where) for stage in kernel.stages)
    if not is_loose or not any(value.op is ops.DOT for value in kernel.values):
        return []
    check_kernel(kernel, engines=False)
    return spell_kernel(kernel, syntax.names)


def _read(syntax: Syntax, function: ast.FunctionDef, sliding: bool) -> Kernel:
    if not isinstance(decorator := function.decorator_list[0], ast.Call):
        syntax.fail(decorator, "write `@kernel(tasks=(...))`")
    doc, body = split_doc(function)
    params = [read_param(syntax, argument) for argument in syntax.parameters(function)]
    tasks = syntax.walks(syntax.arguments(decorator, ["tasks"])["tasks"])
    tasks = [each for walk in tasks for each in _by_factors(walk, params)]
    kernel = Kernel(function.name, doc, params, tasks, syntax.at(function))
    for loop in [statement for statement in body if isinstance(statement, ast.For)]:
        if kernel.loop or loop.orelse:
            syntax.fail(loop, "a kernel has one loop, with no `else`; it may walk several axes, as in `(blocks(a), b)`")
        if not (walks := syntax.walks(syntax.loop_over(loop))):
            syntax.fail(loop.iter, "name at least one axis")
        kernel.loop = walks
        if shared := {walk.axis for walk in kernel.loop} & {walk.axis for walk in kernel.tasks}:
            syntax.fail(loop.iter, f"the tasks already walk `{shared.pop().name}`: leave it out of one of the two")
    kernel.params = [_taken_apart(kernel, param) for param in kernel.params]
    reader = _Body(syntax, kernel, sliding)
    reader.statements(body)
    for target in (target for value, target in reader.shadowing.items() if value not in _used(kernel)):
        syntax.fail(target, _READ_ONLY.format(ast.unparse(target)))
    return kernel


def _by_factors(walk: Walk, params: Sequence[Param]) -> list[Walk]:
    """Tasks walk a product factor by factor if a tensor has one of its dynamic factors, which they must walk."""
    factors = walk.axis.factors or ()
    apart = any(axis in factors and axis.dynamic for param in params for axis in param.axes)
    return [replace(walk, axis=factor) for factor in factors] if apart and not walk.blocked else [walk]


def _used(kernel: Kernel) -> list[Value]:
    bounds = (each for window in kernel.windows.values() for each in (window.first, window.end))
    return cone([*kernel.values, *bounds])


def _taken_apart(kernel: Kernel, param: Param) -> Param:
    """Where a kernel walks each factor of a product, its tensors have those factors in the product's place."""
    walked = {walk.axis for walk in kernel.walks}
    axes = tuple(
        each for axis in param.axes for each in (axis.factors if axis.factors and {*axis.factors} <= walked else [axis])
    )
    return param if axes == param.axes else replace(param, axes=axes, declared=param.axes)


class _Body(Ranges):
    def __init__(self, syntax: Syntax, kernel: Kernel, sliding: bool) -> None:
        super().__init__(syntax, kernel)
        self.sliding = sliding  # or else `unfold` gathers
        self.slide: Slide | None = None
        self.results = {param.name: param for param in (*kernel.results, *kernel.updated)}
        self.carries: dict[str, Carry] = {}
        self.expanding: list[Fragment] = []
        self.when: Condition = ()
        self._target = self._prefix = ""  # what a fragment's result is assigned to, and what its names begin with
        self.shadowing: dict[Value, ast.expr] = {}  # the values that have taken an input's name
        self._parts: dict[Param, Value] = {}
        self.has_stages = False
        self.loose: tuple[ast.AST, str] | None = None  # the first thing that needs a stage and stands in none
        self.locals = {param.name: self._input(param) for param in kernel.inputs if param.role is not Role.BOOL}

    def stage_for(self, node: ast.AST, problem: str) -> Stage:
        """A kernel states all of its stages, or none."""
        if self.stage:
            return self.stage
        if self.has_stages:
            self.syntax.fail(node, problem)
        self.loose = self.loose or (node, problem)
        if (stage := loose_stage(self.phase, self.kernel.where)) not in self.kernel.stages:
            self.kernel.stages.append(stage)
        return stage

    def _input(self, param: Param) -> Value:
        op = ops.TENSOR if param.whole.axes else ops.SCALAR
        value = Value(op, (), self.kernel.lanes(param.axes), param.dtype, param.where, params=(param,))
        self.naming[value] = "_".join(filter(None, [param.name, param.part_name]))
        return value

    def _part(self, node: ast.Attribute, param: Param) -> Param:
        owners = [axis for axis in self.lanes(param.axes) if node.attr in dict(axis.parts)]
        if len(owners) != 1 or param.part_name:
            known = [name for axis in self.lanes(param.axes) for name, _ in axis.parts]
            self.syntax.fail(
                node, f"`{param.name}` needs one axis with a part `{node.attr}`{suggest(node.attr, known)}"
            )
        if any(walk.axis == owners[0] for walk in self.kernel.walks):
            self.syntax.fail(node, f"this kernel walks `{owners[0].name}`, so it has no whole part at hand")
        part = param.part(node.attr)
        if len(set(part.axes)) < len(part.axes):
            self.syntax.fail(node, f"this part has the axes {axis_names(part.axes)}, with one twice")
        return part

    def position(self, node: ast.AST, axis: Axis) -> Value:
        if (pieces := self.kernel.cut) and pieces.cut and axis == pieces.cut[0]:
            rows = pieces.cut[1]
            first = self.elementwise(node, ops.MUL, [self.position(node, pieces), self.size(node, rows)])
            return self.elementwise(node, ops.ADD, [first, self.position(node, rows)])
        if self.phase is not Phase.LOOP and any(walk.axis == axis for walk in self.kernel.loop):
            self.syntax.fail(node, f"`{axis.name}` has a position only in the loop: move this there")
        return super().position(node, axis)

    def in_range(self, node: ast.AST, index: Value, axis: Axis) -> Value:
        return in_range(self, node, index, axis)

    def gathered(self, node: ast.Call, tensor: ast.expr, indices: Mapping[ast.keyword, Value]) -> Value:
        return read_gather(self, node, tensor, self.indexed(tensor, [each.arg or "" for each in indices]), indices)

    def indexed(self, node: ast.expr, along: Sequence[str]) -> Value:
        return self.local(node, along) if isinstance(node, ast.Name) and node.id in self.locals else self.value(node)

    def local(self, node: ast.Name, indexed: Sequence[str] = ()) -> Value:
        value = self.locals[node.id]
        if value.op is ops.TENSOR and any(
            store.param.whole == value.param and self._follows(store) for store in self.kernel.stores
        ):
            self.syntax.fail(node, f"`{node.id}` has been written above: read it first, or use the value that it got")
        if self.phase is Phase.BEFORE and value.op is ops.CARRY:
            self.syntax.fail(node, f"`{node.id}` is carried, so it has no value before the loop: use its initial one")
        if self.phase is not Phase.LOOP and value.op is ops.TENSOR:
            for walk in self.kernel.loop:
                if walk.axis in self.kernel.walked_by_tensor(value.param) and (
                    walk.blocked or walk.axis.name not in indexed
                ):
                    self.syntax.fail(
                        node, f"`{node.id}` has the loop's axis `{walk.axis.name}`, so read it in the loop"
                    )
        return value

    def _follows(self, store: Store) -> bool:
        return not any((name, not holds) in self.when for name, holds in store.when)

    def value(self, node: ast.expr) -> Value:
        if isinstance(node, ast.Name) and node.id in self.results and node.id not in self.locals:
            self.syntax.fail(node, f"`{node.id}` is a result and cannot be read back; give the value a name of its own")
        if isinstance(node, ast.Attribute):
            if (whole := self.value(node.value)).op is not ops.TENSOR:
                self.syntax.fail(node, "only a tensor of the kernel's has parts: to gather one, give parts an axis")
            part = self._part(node, whole.param)
            return self._parts.setdefault(part, self._input(part))
        if isinstance(node, ast.IfExp):
            return self._switch(node)
        if isinstance(node, ast.Call) and self._fragment(node):  # first, so that a new builtin changes no spec
            if len(values := self._expand(node)) != 1:
                self.syntax.fail(node, f"this gives {len(values)} values where one is needed")
            return values[0]
        return super().value(node)

    def _tested(self, node: ast.expr) -> str | None:
        """The switch that a test names. A fragment sees the kernel's `bool` parameters."""
        given = self.locals.get(name := ast.unparse(node))
        booleans = (param for param in self.kernel.inputs if param.role is Role.BOOL and param.name == name)
        param = given.param if given and given.op in (ops.TENSOR, ops.SCALAR) else next(booleans, None)
        return param.name if param and param.is_switch else None

    def _switch(self, node: ast.IfExp) -> Value:
        """`a if switch else b`, or `a if switch and other else b`."""
        both = isinstance(node.test, ast.BoolOp) and isinstance(node.test.op, ast.And)
        switches = []
        for test in node.test.values if both else [node.test]:  # type: ignore[attr-defined]
            if not (name := self._tested(test)):
                self.syntax.fail(test, "`if` tests a `bool` or an `Optional` parameter; for values use `where`")
            switches.append((name, True))
        arms = [self.require(arm, self.value(arm), "float") for arm in (node.body, node.orelse)]
        whole = all(arm.is_whole for arm in arms) and any(arm.dtype.kind == "index" for arm in arms)
        axes = dict.fromkeys(axis for arm in arms for axis in arm.axes)
        return self.make(node, ops.SWITCH, arms, list(axes), I64 if whole else F32, when=tuple(switches))

    def _result(self, node: ast.expr) -> Param | None:
        """The result, or the part of one, that a target names."""
        match node:
            case ast.Name(name):
                return self.results.get(name)
            case ast.Attribute(ast.Name(name)) if name in self.results:
                return self._part(node, self.results[name])
        return None

    def statements(self, body: Sequence[ast.stmt]) -> None:
        for node in body:
            match node:
                case ast.With([ast.withitem(call, None)]) if callee(call) in ("cube", "vector") and not self.stage:
                    self._stage(call, node.body)
                case ast.For() if not self.stage and not self.expanding and self.phase is Phase.BEFORE:
                    self._loop(node)
                case ast.Assign([target], source):
                    self._assign(items(target), source)
                case ast.If() if self.stage or not self.has_stages:
                    self._branch(node)
                case ast.Pass():
                    pass
                case ast.AugAssign(target, ast.Add(), source) if (result := self._result(target)) and result.is_result:
                    self._store(node, result, Role.SUM, self.value(source))
                case ast.AugAssign(target, op, source) if self._result(target) and self._result(target).in_place:  # type: ignore[union-attr]
                    self._assign([target], self.syntax.placed(ast.BinOp(target, op, source), self.syntax.at(node)))
                case ast.AugAssign(ast.Name() as target, op, source):
                    if self._names_input(target.id):
                        self.syntax.fail(node, _READ_ONLY.format(target.id))
                    self._assign([target], self.syntax.placed(ast.BinOp(target, op, source), self.syntax.at(node)))
                case ast.Expr(ast.Call() as call) if self._fragment(call):
                    self._expand(call)
                case ast.Expr(ast.Call() as call) if callee(call) in ("window", "divide", "limit"):
                    getattr(self, callee(call) or "")(call)
                case ast.Expr(ast.Call() as call) if callee(call) == "slide":
                    if self.slide:
                        self.syntax.fail(call, "`slide` stands once, at the top of a kernel")
                    self.slide = read_slide(self, call)
                    self.kernel.slide = self.slide if self.sliding else None
                    self.kernel.by_element = () if self.sliding else (self.slide.taps,)
                case ast.Expr(ast.Call() as call) if callee(call) == "scatter_add":
                    self._scatter_add(call)
                case ast.Expr(ast.Call() as call) if callee(call) == "scatter":
                    self._scatter(call)
                case _:
                    allowed = "an `if`, " if self.stage else "a stage, the kernel's one loop, "
                    self.syntax.fail(node, f"expected {allowed}an assignment, `scatter(...)` or `scatter_add(...)`")

    def _stage(self, call: ast.expr, body: Sequence[ast.stmt]) -> None:
        on_cube, self.has_stages = callee(call) == "cube", True
        if self.loose:
            self.syntax.fail(*self.loose)
        given = self.syntax.arguments(call, ["name"], [] if on_cube else ["split"])
        name = self.syntax.label(given["name"])
        if self.expanding and self._target and any(other.name == name for other in self.kernel.stages[:-1]):
            self._prefix = f"{self._target}_"
        name = self._prefix + name
        split = self.syntax.lookup(given["split"], Axis) if "split" in given else None
        stages = self.kernel.stages
        stage = Stage(name, "cube" if on_cube else "vector", split, self.phase, self.syntax.at(call))
        if not stages or replace(stage, where=stages[-1].where) != stages[-1]:  # or else the last one goes on
            if any(other.name.lower() == name.lower() for other in stages):
                self.syntax.fail(given["name"], f'this kernel already has a stage "{name}": choose another name')
            stages.append(stage)
        self.stage = stages[-1]
        self.statements(body)
        self.stage = None

    def _branch(self, node: ast.If) -> None:
        if not (switch := self._tested(node.test)) or switch in dict(self.when):
            self.syntax.fail(node.test, "`if` tests a `bool` or an `Optional` parameter, once; for values use `where`")
        self.stage_for(node, "an `if` belongs in a stage")
        outer, names = self.when, dict(self.locals)
        for holds, body in ((True, node.body), (False, node.orelse)):
            self.when = (*outer, (switch, holds))
            self.statements(body)
            if changed := [name for name, value in names.items() if self.locals[name] is not value]:
                self.syntax.fail(node, f"`{changed[0]}` is from outside this `if`, which may assign only results")
            self.locals = dict(names)
        self.when = outer

    def _loop(self, node: ast.For) -> None:
        before = dict(self.locals)
        self.phase = Phase.LOOP
        self.statements(node.body)
        self.phase = Phase.AFTER
        for name, value in before.items():
            if name in self.carries and self.locals[name] is value:
                self.syntax.fail(node, f"`{name}` is carried, but the loop never assigns it: leave out `carry`")
            if name not in self.carries and self.locals[name] is not value:
                self.syntax.fail(node, f"the loop assigns `{name}`, so declare it with `carry(...)`")
        self.locals = {name: self.locals[name] for name in before}

    def _assign(self, targets: list[ast.expr], source: ast.expr) -> None:
        sources = items(source)
        if not targets:
            self.syntax.fail(source, "assign this to a name")
        if any(callee(each) == "carry" for each in sources) and len(sources) == len(targets):
            for target, each in zip(targets, sources, strict=True):
                self._carry(target, each)
            return
        outer = self._target, self._prefix
        self._target = "" if self._prefix else ast.unparse(targets[0])
        values = self._values(source)
        self._target, self._prefix = outer
        if len(values) != len(targets):
            self.syntax.fail(source, f"this gives {len(values)} values for {len(targets)} names")
        for target, value in zip(targets, values, strict=True):
            if result := self._result(target):
                self._store(target, result, Role.OUT, value)
                continue
            if len(targets) > 1 and ast.unparse(target) == "_":
                continue
            name = self._new_name(target)
            if self.phase is Phase.BEFORE and name in self.carries:
                self.syntax.fail(target, f"`{name}` is carried: only `carry(...)` gives it an initial value")
            if self.phase is Phase.LOOP and (carry := self.carries.get(name)):
                if set(self.require(target, value, "float").axes) != set(carry.axes):
                    self.syntax.fail(
                        target,
                        f"`{name}` has the axes {axis_names(carry.axes)}, not {axis_names(value.axes)}: "
                        "list these in its `carry(...)`, or reduce over the others",
                    )
                stage = self.staging.get(value)
                from_fragment = not self.stage and stage and stage.phase is Phase.LOOP and value.dtype == F32
                own = (
                    stage
                    if from_fragment and value.op is not ops.DOT
                    else self.stage_for(target, f"assign `{name}` in a stage")
                )
                if own and (stage != own or value.dtype != F32 or (value.op is ops.DOT and not self.stage)):
                    value = self.make(target, ops.COPY, (value,), value.axes, F32)
                    self.staging[value] = own
                carry.update = value
                self.naming.setdefault(value, f"{name}_next")
            elif self.stage and value.op is ops.CARRY:  # from here on it is this stage's, and can go to the cube
                value = self.make(target, ops.COPY, (value,), value.axes, F32)
            if value.op not in (ops.CONSTANT, ops.EXTENT, ops.LENGTH):
                self.naming.setdefault(value, self._prefix + name)
            if self._names_input(name):
                self.shadowing[value] = target
            self.locals[name] = value

    def _names_input(self, name: str) -> bool:
        """Whether a name is that of one of the kernel's tensors, and still stands for it."""
        value = self.locals.get(name)
        return bool(value and value.op is ops.TENSOR and value.param.name == name and not value.param.part_name)

    def _new_name(self, target: ast.expr) -> str:
        name = self.syntax.name(target)
        if name in self.syntax.names:
            self.syntax.fail(target, f"`{name}` is already defined at the top of the spec: choose another name")
        return name

    def _values(self, node: ast.expr) -> list[Value]:
        if isinstance(node, ast.Call) and self._fragment(node):
            return self._expand(node)
        if isinstance(node, ast.Call) and callee(node) == "top":
            return read_top(self, node)
        return [self.value(each) for each in items(node)]

    def _carry(self, target: ast.expr, call: ast.expr) -> None:
        if not isinstance(call, ast.Call) or callee(call) != "carry" or not call.args or call.keywords:
            self.syntax.fail(call, "write `carry(initial, axis, ...)`")
        if self.stage or self.phase is not Phase.BEFORE or not self.kernel.loop or self.expanding:
            self.syntax.fail(call, "`carry` stands before the kernel's loop, outside any stage")
        name, axes = self._new_name(target), self.syntax.axes(call.args[1:])
        if name in self.locals or name in self.results:
            self.syntax.fail(target, f"`{name}` is already in use: choose another name")
        initial = self.require(call, self.value(call.args[0]), "float")
        if not set(initial.axes) <= set(axes):
            self.syntax.fail(call, f"list the axes of `{name}`; its initial value has {axis_names(initial.axes)}")
        for axis in axes:
            if self.lanes([axis]) != (axis,) or any(walk.axis == axis for walk in self.kernel.loop):
                self.syntax.fail(call, f"a carried value cannot have `{axis.name}`, which this kernel steps along")
        self.carries[name] = carry = Carry(name, axes, initial, initial, self.syntax.at(target))
        self.kernel.carries.append(carry)
        self.locals[name] = Value(ops.CARRY, (), axes, F32, carry.where, carried=carry)
        self.naming[self.locals[name]] = name

    def _store(self, node: ast.AST, param: Param, role: Role, value: Value, **how: Any) -> None:
        if (param.role is Role.SUM) != (role is Role.SUM):
            remedy = "assign it with `=`" if role is Role.SUM else "add to it with `+=` or `scatter_add`"
            if param.in_place:
                remedy = "`scatter_add` needs a `Sum`. Add up in one, and add that to this tensor in a second kernel"
            self.syntax.fail(
                node, f"`{param.name}` is declared {'InOut' if param.in_place else param.role.value}: {remedy}"
            )
        stage = self.stage_for(node, f"write `{param.name}` in a stage")
        if param.dtype.kind == "index" and value.dtype.kind != "bool":
            value = self.as_integers(node, value, param)
        elif value.dtype.kind == "index" and (value.op is ops.DOT or value.dtype == I8):
            value = self._as_number(node, value)
        else:
            self.require(node, value, "float")
        self.kernel.stores.append(Store(param, value, stage, self.syntax.at(node), when=self.when, **how))

    def _scatter(self, call: ast.Call) -> None:
        param = self._result(call.args[0]) if len(call.args) == 2 else None
        if not (param and call.keywords and all(each.arg for each in call.keywords)):
            self.syntax.fail(call, "write `scatter(tensor, value, axis=index)`, of an `InOut` or an `Out`")
        value = self.value(call.args[1])
        at = places(self, param, {each: self.value(each.value) for each in call.keywords})
        self._store(call, param, Role.OUT, value, at=at)

    def _scatter_add(self, call: ast.Call) -> None:
        targets = tuple(self.results.get(ast.unparse(node)) for node in call.args[:-1])
        if self.kernel.chain and not call.keywords and targets and all(t and t.role is Role.SUM for t in targets):
            sums, addend = tuple(filter(None, targets)), self.value(call.args[-1])
            if set(addend.axes) != set(axes := self.along_chain(call, sums)):
                self.syntax.fail(
                    call.args[-1], f"expected the axes {axis_names(axes)}, and this has {axis_names(addend.axes)}"
                )
            self._store(call, sums[0], Role.SUM, addend, targets=sums)
            return
        if len(call.args) != 2 or self.syntax.name(call.args[0]) not in self.results:
            self.syntax.fail(call, "write `scatter_add(result, rows, axis=index)`, where the result is a `Sum`")
        param = self.results[self.syntax.name(call.args[0])]
        rows = self.value(call.args[1])
        live, axes = added_rows(self, call, param)
        if len(live.axes) > 1:
            self.syntax.fail(call, f"the index needs one axis of its own, and it has {axis_names(live.axes)}")
        if set(rows.axes) != set(axes):
            self.syntax.fail(
                call.args[1], f"expected the axes {axis_names(axes)}, and this has {axis_names(rows.axes)}"
            )
        self._store(call, param, Role.SUM, rows, live=live)

    def _fragment(self, call: ast.Call) -> Fragment | None:
        meaning = self.syntax.names.get(callee(call) or "")
        return meaning if isinstance(meaning, Fragment) else None

    def other_call(self, node: ast.Call) -> Value:
        if (name := ast.unparse(node.func)) in SLIDING:
            return read_sliding(self, self.slide, node, name)
        fragments = [each for each, meaning in self.syntax.names.items() if isinstance(meaning, Fragment)]
        self.syntax.fail(node, f"unknown function `{name}`{suggest(name, [*BUILTINS, *SLIDING, *fragments])}")

    def _passed(self, node: ast.expr) -> Value:
        """Whether a tensor may be read is seen where the fragment does so."""
        given = self.locals.get(ast.unparse(node))
        return given if given and given.op is ops.TENSOR else self.value(node)

    def _expand(self, call: ast.Call) -> list[Value]:
        fragment = self._fragment(call)
        assert fragment
        if fragment in self.expanding or len(self.expanding) >= MAX_FRAGMENTS:
            self.syntax.fail(call, f"fragments cannot call themselves, and nest at most {MAX_FRAGMENTS} deep")
        self.constant(call, 0.0)  # counts towards the kernel's limit, even if the body is empty
        names = [argument.arg for argument in fragment.definition.args.args]
        given, spec_names = self.syntax.arguments(call, names), self.syntax.names
        axes = {
            name: axis for name, node in given.items() if isinstance(axis := spec_names.get(ast.unparse(node)), Axis)
        }
        results = {name: param for name, node in given.items() if (param := self.results.get(ast.unparse(node)))}
        passed = {name: node for name, node in given.items() if name not in axes}
        inner = {
            name: self._passed(node) for name, node in passed.items() if name not in results or results[name].in_place
        }
        for name, value in inner.items():
            if value.op is ops.SWITCH:
                self.naming.setdefault(value, name)
        outer = self.locals, self.results, self.carries
        self.locals, self.results, self.carries = inner, results, {}
        self.expanding.append(fragment)
        body = split_doc(fragment.definition)[1]
        returned = body[-1].value if body and isinstance(body[-1], ast.Return) else None
        with self.syntax.inside(fragment.siblings):
            self.syntax.names |= axes
            self.statements(body[:-1] if returned else body)
            values = self._values(returned) if returned else []
        self.expanding.pop()
        self.locals, self.results, self.carries = outer
        return values
