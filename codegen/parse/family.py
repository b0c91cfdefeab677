"""Reads the top level of a spec."""

import ast
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import cast

from ..derive import Line, default_schedule, suits_groups
from ..errors import Location, Mistakes, SpecError, suggest
from ..graph import I8, Axis, DType, Family, Kernel, Role, Schedule, Variant, elements, ops
from ..graph.terms import All, Fits, SizeOf
from ..schedule import arrange
from ..targets import ALL_TARGETS, TARGETS, Target, find_target
from .axes import read_axis
from .definitions import Definitions, check_imported, decorator_name
from .expressions import Expressions
from .kernels import read_kernel
from .operators import read_backward, read_operator
from .params import read_alias
from .plain import expand_operator
from .schedules import read_schedule
from .supplied import supplied_schedules
from .syntax import Syntax, TypeName, callee, items, span_of, split_doc
from .windows import read_beyond_window

VERSION = 1  # of the language; a spec that states none has version 1
_PARTS = ("forward", "backward", "layouts")  # of an operator's generated code


def read_family(path: Path) -> Family:
    """Raises for every statement that is wrong by itself, all at once."""
    syntax = Syntax(path)
    doc, body = split_doc(syntax.tree)
    family = Family(path.resolve().parent.name, doc)
    top = _TopLevel(syntax, family, path, body)
    with Mistakes() as mistakes:
        for node in (node for node in body if node not in top.consumed and mistakes.may_try(node)):
            with mistakes.of(node):
                top.read(node)
        for call in (call for call in top.variants if not mistakes.spoilt):
            with mistakes.of():
                variant = _variant(syntax, family, call)
                family.variants = list({each.name: each for each in (*family.variants, variant)}.values())
    family.schedules += top.kernels.imported_schedules()
    for kernel in (kernel for kernel in syntax.supplied.values() if not kernel.ranks):
        if kernel.name in syntax.names:
            raise SpecError(kernel.where, f"this call generates a kernel `{kernel.name}`: give yours another name")
        family.kernels.append(kernel)
        family.schedules += supplied_schedules(kernel)
    top.add_schedules()
    _check_complete(family, Location(syntax.file, 1, 1))
    family.read_beyond_window = read_beyond_window(family)
    return family


class _TopLevel:
    def __init__(self, syntax: Syntax, family: Family, path: Path, body: Sequence[ast.stmt]) -> None:
        self.syntax, self.family, self.path, self.body = syntax, family, path, body
        self.kernels = Definitions(syntax, family)
        self.variants: list[ast.Call] = []
        self.consumed: list[ast.stmt] = []  # the backwards that were read along with their operators
        self.bare: dict[Schedule, ast.stmt] = {}  # the schedules that state nothing

    def read(self, node: ast.stmt) -> None:
        syntax, family = self.syntax, self.family
        match node:
            case ast.Assign([target], ast.Call() as call) if callee(call) == "retype":
                self.kernels.retype(target, call)
            case ast.Assign([target], source) if len(items(target)) == len(items(source)):
                for name, definition in zip(items(target), items(source), strict=True):
                    syntax.declare(name, syntax.name(name), _definition(syntax, family, name, definition))
            case ast.ImportFrom(str(module), level=0) if module.startswith("fragments."):
                self.kernels.import_from(node, self.path.parent.resolve().parent)
            case ast.ImportFrom("cubeloom.language", level=0):
                check_imported(syntax, node)
            case ast.FunctionDef(decorator_list=[decorator]) if decorator_name(decorator) == "kernel":
                self.kernels.define(node)
            case ast.FunctionDef(decorator_list=[decorator]) if (
                decorator_name(decorator) == "operator" and node.returns
            ):
                self._plain(node)
            case ast.FunctionDef(decorator_list=[decorator]):
                _function(syntax, family, node, decorator)
            case ast.Expr(ast.Call() as call) if callee(call) == "schedule":
                schedule = read_schedule(syntax, call)
                if any((old.kernel, old.target) == (schedule.kernel, schedule.target) for old in family.schedules):
                    syntax.fail(call, f"`{schedule.kernel.name}` already has a schedule for {schedule.target}")
                family.schedules.append(schedule)
                self.bare |= {schedule: node} if len(call.args + call.keywords) == 2 else {}
            case ast.Expr(ast.Call() as call) if callee(call) == "version":
                earlier = self.body[: self.body.index(node)]
                _check_version(
                    syntax, call, all(getattr(each, "module", "") == "cubeloom.language" for each in earlier)
                )
            case ast.Expr(ast.Call() as call) if callee(call) == "variant":
                self.variants.append(call)
            case _:
                syntax.fail(
                    node, "expected a declaration, a function with one decorator, `schedule(...)` or `variant(...)`"
                )

    def _plain(self, function: ast.FunctionDef) -> None:
        later = (each for each in self.body[self.body.index(function) :] if isinstance(each, ast.FunctionDef))
        wanted = (f"backward({function.name})", f"backward(operator={function.name})")
        backward = next((each for each in later if any(ast.unparse(d) in wanted for d in each.decorator_list)), None)
        plain = expand_operator(self.syntax, function, backward, self._can_run)
        before = len(self.family.kernels)
        for node in self.syntax.derived(plain.lines):
            self.read(node)
        self.syntax.derived_kernels.update(self.family.kernels[before:])
        operator = self.syntax.names[function.name]
        operator.maths, operator.derives_backward = plain.maths, not backward
        self.family.expansions.append((span_of(function), "\n".join(text for text, _ in plain.lines)))
        if backward and plain.has_backward:
            self.consumed.append(backward)
            self.family.expansions.append((span_of(backward), ""))

    def add_schedules(self) -> None:
        """For each kernel that runs on a target and has none there, and in place of those that state nothing."""
        family, added = self.family, []
        for schedule, node in self.bare.items():
            family.schedules[family.schedules.index(schedule)], text = self._default(schedule.kernel, schedule.target)
            family.expansions.append((span_of(node), text))
        scheduled = {(schedule.kernel, schedule.target) for schedule in family.schedules}
        operators = family.operators + family.internal
        calls = [(call, target) for target in TARGETS for operator in operators for call in operator.calls(target)]
        run = {(call.kernel, target) for call, target in calls if Fits(call.kernel.name) not in call.when}
        for target in (each for each in ALL_TARGETS.values() if each.has_groups):
            free = {call.kernel for call, own in calls if own == target.refines and (call.kernel, own) not in scheduled}
            run |= {
                (kernel, target.name)
                for kernel in free & self.syntax.derived_kernels
                if suits_groups(kernel) and self._has_plan(kernel, target)
            }
        for pair in (pair for pair in product(family.kernels, sorted(ALL_TARGETS)) if pair in run - scheduled):
            schedule, text = self._default(*pair)
            family.schedules.append(schedule)
            added.append(text)
        if added:
            family.expansions.append((range(end := len(self.syntax.lines), end), "\n".join(["", *added])))

    def _default(self, kernel: Kernel, target: str) -> tuple[Schedule, str]:
        text = default_schedule(kernel, find_target(target))
        (statement,) = self.syntax.derived([(text, kernel.where)])
        assert isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
        return read_schedule(self.syntax, statement.value, kernel), text

    def _has_plan(self, kernel: Kernel, target: Target) -> bool:
        try:
            arrange(self.family, self._default(kernel, target.name)[0])
        except SpecError:
            return False
        return True

    def _can_run(self, lines: list[Line], target: Target) -> bool:
        try:
            return self._has_plan(
                read_kernel(self.syntax, cast(ast.FunctionDef, self.syntax.derived(lines)[0])), target
            )
        except SpecError:
            return False


def _check_version(syntax: Syntax, call: ast.Call, is_first: bool) -> None:
    if not is_first:
        syntax.fail(call, "`version` says how to read the rest: put it first, after any docstring")
    if (stated := syntax.integer(syntax.arguments(call, ["number"])["number"])) > VERSION:
        syntax.fail(call, f"this release reads specs up to version {VERSION}, not {stated}: upgrade cubeloom")


def _definition(syntax: Syntax, family: Family, target: ast.expr, node: ast.expr) -> Axis | DType | TypeName | float:
    name = syntax.name(target)
    if isinstance(node, ast.Subscript) or isinstance(syntax.names.get(ast.unparse(node)), DType | TypeName):
        return read_alias(syntax, node)
    if axis := read_axis(syntax, family, name, node):
        return axis
    if isinstance(node, ast.Call) and callee(node) == "dtype":
        choices = [syntax.lookup(choice, DType) for choice in node.args]
        if node.keywords or len({each.kind for each in choices}) != 1 or any(c.is_variable or c == I8 for c in choices):
            syntax.fail(node, "list float types or index types, as in `dtype(bf16, f16, f32)` or `dtype(i32, i64)`")
        family.dtypes.append(DType(name, tuple(choice.name for choice in choices)))
        if family.working_type.kind != "float":
            syntax.fail(node, "declare the working float type first")
        return family.dtypes[-1]
    value = Expressions(syntax).value(node) if not isinstance(node, ast.Call) else None
    if value is None or value.op is not ops.CONSTANT:
        forms = "`axis(...)`, `twin(...)`, `parts(...)`, `chain(...)`, `cut(...)`, `a * b`, `dtype(...)`"
        syntax.fail(node, f"expected {forms}, a tensor's type or a number")
    return value.number


def _function(syntax: Syntax, family: Family, node: ast.FunctionDef, decorator: ast.expr) -> None:
    if (kind := decorator_name(decorator)) == "fragment":
        syntax.declare(node, node.name, syntax.fragment(node, {}))
    elif kind == "operator":
        operator = read_operator(syntax, node, decorator)
        (family.internal if operator.internal else family.operators).append(operator)
        for name in operator.names:
            syntax.declare(node, syntax.host_name(node, name), operator)
    elif kind == "backward":
        read_backward(syntax, node, decorator)
    else:
        known = ("kernel", "fragment", "operator", "backward")
        syntax.fail(decorator, f"unknown decorator `{kind}`{suggest(kind, known)}")


def _variant(syntax: Syntax, family: Family, call: ast.Call) -> Variant:
    static = [axis for axis in family.axes if not axis.dynamic]
    if call.args:
        syntax.fail(call, f"name the sizes, as in `variant({', '.join(f'{a.extent}={a.typical}' for a in static)})`")
    given = syntax.arguments(call, [], [axis.extent for axis in static])
    sizes = [syntax.integer(given[a.extent], a.at_least, a.at_most) if a.extent in given else a.typical for a in static]
    for axis, size in zip(static, sizes, strict=True):
        if axis.choices and size not in axis.choices:
            syntax.fail(given[axis.extent], f"`{axis.extent}` is one of {', '.join(map(str, axis.choices))}")
    return Variant(tuple((axis.extent, size) for axis, size in zip(static, sizes, strict=True)), syntax.at(call))


def _check_complete(family: Family, start: Location) -> None:
    if not family.operators:
        raise SpecError(start, "a spec needs an `@operator`")
    operators = family.operators + family.internal
    derived = {f"{operator.name}_{part}": operator.name for operator in operators for part in _PARTS}
    for operator in operators:
        if other := derived.get(operator.name):
            raise SpecError(operator.where, f"the code for `{other}` uses the name `{operator.name}`: choose another")
        tested = [part for test, _ in operator.demands for part in test.parts()]
        shown = [axis for param in (*operator.params, *operator.outputs) for axis in elements(param.axes)]
        shown += [param.detail for param in operator.params if param.role is Role.SIZE]
        for axis in (a for a in family.axes if a.spare and (a in shown or SizeOf(a) in tested)):
            problem = f"the device sizes `{axis.name}`, so no argument, `assert`, result or saved tensor can have it"
            raise SpecError(operator.where, f"{problem}: add it up in a kernel first")
    grouped = {schedule.kernel.name for schedule in family.schedules if schedule.groups}
    for step in (step for operator in operators for step in operator.steps()):
        for test in (part for part in All(step.when).parts() if isinstance(part, Fits) and part.kernel not in grouped):
            raise SpecError(step.where, f"`fits({test.kernel})` needs `schedule({test.kernel}, hopper, groups=...)`")
    for target in TARGETS:
        calls = [call for operator in family.operators for call in operator.calls(target)]
        for call in (call for operator in family.internal for call in operator.calls(target)):
            if not any(each.kernel is call.kernel and each.chunks == call.chunks for each in calls):
                raise SpecError(call.where, f"nothing checks `{call.kernel.name}`: a public operator must run it too")
