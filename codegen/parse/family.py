"""Reads the top level of a spec."""

import ast
from pathlib import Path

from ..errors import Location, SpecError, suggest
from ..graph import Axis, DType, Family, Role, Variant, elements, ops
from ..graph.terms import All, Fits, SizeOf
from ..targets import TARGETS
from .axes import read_axis
from .definitions import Definitions, decorator_name
from .expressions import Expressions
from .operators import read_backward, read_operator
from .params import read_alias
from .schedules import read_schedule
from .supplied import supplied_schedules
from .syntax import Syntax, TypeName, callee, items, split_doc
from .windows import read_beyond_window

VERSION = 1  # of the language; a spec that states none has version 1
_PARTS = ("forward", "backward", "layouts")  # of an operator's generated code


def read_family(path: Path) -> Family:
    syntax = Syntax(path)
    doc, body = split_doc(syntax.tree)
    family = Family(path.resolve().parent.name, doc)
    kernels, variants = Definitions(syntax, family), []
    for node in body:
        match node:
            case ast.Assign([target], ast.Call() as call) if callee(call) == "retype":
                kernels.retype(target, call)
            case ast.Assign([target], source) if len(items(target)) == len(items(source)):
                for name, definition in zip(items(target), items(source), strict=True):
                    syntax.declare(name, syntax.name(name), _definition(syntax, family, name, definition))
            case ast.ImportFrom(str(module), level=0) if module.startswith("fragments."):
                kernels.import_from(node, path.parent.resolve().parent)
            case ast.FunctionDef(decorator_list=[decorator]) if decorator_name(decorator) == "kernel":
                kernels.define(node)
            case ast.FunctionDef(decorator_list=[decorator]):
                _function(syntax, family, node, decorator)
            case ast.Expr(ast.Call() as call) if callee(call) == "schedule":
                schedule = read_schedule(syntax, call)
                if any((old.kernel, old.target) == (schedule.kernel, schedule.target) for old in family.schedules):
                    syntax.fail(call, f"`{schedule.kernel.name}` already has a schedule for {schedule.target}")
                family.schedules.append(schedule)
            case ast.Expr(ast.Call() as call) if callee(call) == "version":
                _check_version(syntax, call, is_first=node is body[0])
            case ast.Expr(ast.Call() as call) if callee(call) == "variant":
                variants.append(call)
            case _:
                syntax.fail(
                    node, "expected a declaration, a function with one decorator, `schedule(...)` or `variant(...)`"
                )
    family.schedules += kernels.imported_schedules()
    for kernel in (kernel for kernel in syntax.supplied.values() if not kernel.ranks):
        if kernel.name in syntax.names:
            raise SpecError(kernel.where, f"this call generates a kernel `{kernel.name}`: give yours another name")
        family.kernels.append(kernel)
        family.schedules += supplied_schedules(kernel)
    read = [_variant(syntax, family, call) for call in variants]
    family.variants = list({variant.name: variant for variant in read}.values())
    _check_complete(family, Location(syntax.file, 1, 1))
    family.read_beyond_window = read_beyond_window(family)
    return family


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
        if node.keywords or len({choice.kind for choice in choices}) != 1 or any(c.is_variable for c in choices):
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
    scheduled = {(schedule.kernel, schedule.target) for schedule in family.schedules}
    grouped = {schedule.kernel.name for schedule in family.schedules if schedule.groups}
    for step in (step for operator in operators for step in operator.steps()):
        for test in (part for part in All(step.when).parts() if isinstance(part, Fits) and part.kernel not in grouped):
            raise SpecError(step.where, f"`fits({test.kernel})` needs `schedule({test.kernel}, hopper, groups=...)`")
    for target in TARGETS:
        calls = [call for operator in family.operators for call in operator.calls(target)]
        for call in (call for operator in family.internal for call in operator.calls(target)):
            if not any(each.kernel is call.kernel and each.chunks == call.chunks for each in calls):
                raise SpecError(call.where, f"nothing checks `{call.kernel.name}`: a public operator must run it too")
        for call in (call for call in calls if Fits(call.kernel.name) not in call.when):
            if (call.kernel, target) not in scheduled and not call.kernel.ranks:
                raise SpecError(call.where, f"this runs on {target}, so add `schedule({call.kernel.name}, {target})`")
