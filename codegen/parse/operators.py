"""Reads `@operator` and `@backward` functions: their parameters, results and gradients."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from ..errors import suggest
from ..graph import Operator, Param, Role, Step, calls_in, elements, first_ragged, switch_test
from ..graph.terms import NONE, Guard, Literal, Name, Needs, Select, Several, SizeOf, Term, assuming
from ..targets import TARGETS
from .calls import SIZE_REMEDY, Calls, Known, check_exists, check_written, describe, fixed, match
from .params import read_param, view_axes
from .syntax import Syntax, items, split_doc
from .terms import read_number, read_test


def read_operator(syntax: Syntax, function: ast.FunctionDef, decorator: ast.expr) -> Operator:
    options = ["as_class", "also", "differentiable", "internal"]
    given = syntax.arguments(decorator, [], options) if isinstance(decorator, ast.Call) else {}
    signature = function.args
    params = [
        replace(read_param(syntax, argument, of_operator=True), keyword_only=argument in signature.kwonlyargs)
        for argument in syntax.parameters(function, defaults=True)
    ]
    written = [None] * (len(signature.args) - len(signature.defaults)) + signature.defaults + signature.kw_defaults
    defaults = {param.name: _default(syntax, param, node) for param, node in zip(params, written, strict=True) if node}
    if any(param.is_result for param in params) or not any(param.axes and not param.optional for param in params):
        syntax.fail(function, "an operator takes input tensors and numbers, and returns its results")
    doc, body = split_doc(function)
    if shortcut := _shortcut(syntax, body[0], params) if body else None:
        params, body = [replace(p, optional=False) if p.name == shortcut[0] else p for p in params], body[1:]
    as_class, also = (syntax.label(given[name]) if name in given else None for name in ("as_class", "also"))
    operator = Operator(function.name, doc, params, defaults, as_class, also, syntax.at(function), shortcut=shortcut)
    operator.internal = "internal" in given and syntax.literal(given["internal"], bool)
    if operator.internal and len(given) > 1:
        syntax.fail(decorator, "an internal operator is not differentiable and has one name, so it has no other option")
    operator.differentiable = not operator.internal
    if "differentiable" in given:
        operator.differentiable = syntax.literal(given["differentiable"], bool)
    operator.types = {param.name: param for param in params}
    _check_ragged(syntax, function, params)
    while body and (ignored := _ignored(syntax, body[0], params)):
        operator.ignored, body = operator.ignored | ignored, body[1:]
    while body and isinstance(demand := body[0], ast.Assert):
        if not demand.msg:
            syntax.fail(demand, 'give the error\'s text, as in `assert a or b, "a: pass it, or b"`')
        operator.demands.append((read_test(syntax, operator, demand.test), syntax.literal(demand.msg, str)))
        body = body[1:]
    for param in params:
        if not fixed(operator, [axis for axis in param.axes if axis.terms != ((axis.original,),)]):
            syntax.fail(function, f"no input of `{operator.name}` fixes every part of {describe(param)}: {SIZE_REMEDY}")
        _check_shapes(syntax, function, param, params)
    for param, node in zip(params, written, strict=True):
        default = defaults.get(param.name)
        for axis in (
            (part.axis for part in default.parts() if isinstance(part, SizeOf)) if isinstance(default, Term) else ()
        ):
            if node and (axis.spare or not fixed(operator, [axis])):
                syntax.fail(node, f"no argument of `{operator.name}` gives `{axis.name}` its size: {SIZE_REMEDY}")
    is_silent = bool(operator.updated) and not any(isinstance(node, ast.Return) for node in body[-1:])
    returned, steps = (None, body) if is_silent else (_returned(syntax, function, body), body[:-1])
    inner: set[str] = set()
    for target in TARGETS:
        known: Known = {param.name: (switch_test(param),) * param.optional for param in params}
        operator.forward[target] = Calls(syntax, operator, target, set()).read(steps, known, ())
        if returned:
            _results(
                syntax, operator, returned, {name: known[name] for name in known.keys() - {p.name for p in params}}
            )
            _check_whole(syntax, returned, operator.forward[target], operator.results)
        for name, when in known.items():
            if operator.exists.setdefault(name, when) != when:
                syntax.fail(function, f"`{name}` is computed under different conditions on the two targets")
        inner |= _within_branches(operator.forward[target], known)
    operator.exists = {name: when for name, when in operator.exists.items() if name not in inner}
    changed = {name for call in operator.calls() for formal, name in call.passed if formal.in_place}
    for param in (param for param in operator.updated if param.name not in changed):
        syntax.fail(function, f"no kernel updates `{param.name}`: leave out `InOut`")
    return operator


def _within_branches(steps: Sequence[Step], known: Known) -> set[str]:
    """The names that do not outlast their `if`. On another target they may, but nothing can count on that."""
    return {name for step in steps for name in step.results} - known.keys()


def _shortcut(syntax: Syntax, node: ast.stmt, params: Sequence[Param]) -> tuple[str, str] | None:
    """`if not a: return b`, before anything else. After it, `a` is always there."""
    match node:
        case ast.If(ast.UnaryOp(ast.Not(), ast.Name(absent)), [ast.Return(ast.Name(returned))], []):
            tensors = {param.name: param for param in params if param.role is Role.INPUT}
            if {absent, returned} - tensors.keys() or not tensors[absent].optional or tensors[returned].optional:
                syntax.fail(node, "write `if not a: return b`, of an optional argument and one that is always given")
            return absent, returned
    return None


def _ignored(syntax: Syntax, node: ast.stmt, params: Sequence[Param]) -> dict[str, str]:
    """`if not switch: a = b = None`. Those arguments are then not even checked."""
    match node:
        case ast.If(ast.UnaryOp(ast.Not(), ast.Name(switch)), [ast.Assign(targets, ast.Constant(None))], []):
            booleans = [param.name for param in params if param.role is Role.BOOL and not param.is_layout]
            names = list(map(syntax.name, targets))
            if switch not in booleans or not set(names) <= {param.name for param in params if param.optional}:
                syntax.fail(node, "write `if not switch: a = None`, of a `bool` and optional arguments")
            return dict.fromkeys(names, switch)
    return {}


def _check_ragged(syntax: Syntax, function: ast.FunctionDef, params: Sequence[Param]) -> None:
    layouts = [param for param in params if param.is_layout]
    bounded = [param.detail for param in params if param.role in (Role.STARTS, Role.ENDS)]
    paged = [param.detail for param in params if param.role is Role.PAGES]
    if len(layouts) > 1 or len(set(bounded)) < len(bounded) or len(set(paged)) < len(paged):
        syntax.fail(function, "a ragged axis has one `Starts` or `Ends` and one `Pages`, and a call one layout")
    if not layouts and len(bounded) + len(paged) > 1:
        syntax.fail(function, "with more than one `Starts`, `Ends` or `Pages`, an operator needs a `layouts(...)`")
    for axis in (*paged, *(first_ragged(param.axes) for param in params if layouts or bounded)):
        if (axis := axis.cut[0] if axis and axis.cut else axis) and axis not in bounded:
            syntax.fail(function, f"to be packed or paged, `{axis.name}` needs a parameter `Starts[{axis.name}]`")


def _check_shapes(syntax: Syntax, function: ast.FunctionDef, param: Param, params: Sequence[Param]) -> None:
    """A call's tensor is matched to one of several shapes by its rank, or by the places of its dimensions of one."""
    shapes = (param.axes, *param.other_shapes)
    plain = [tuple(axis for axis in axes if elements([axis])) for axes in shapes]
    if len({len(axes) for axes in shapes}) < len(shapes) and (len(set(plain)) > 1 or len(set(shapes)) < len(shapes)):
        syntax.fail(function, f"the shapes of `{param.name}` need different numbers of axes")
    for axis in elements(param.axes) if param.other_shapes else ():
        others = params[: params.index(param)] if axis.rank else params
        given = [
            each.axes if each.axes else (each.detail,) for each in others if not (each.optional or each.other_shapes)
        ]
        in_each = not axis.rank and all(axis in (each.original for each in axes) for axes in shapes)
        if not (axis.parts or in_each or any(axis in axes for axes in given)):
            which = "an earlier" if axis.rank else "another"
            syntax.fail(function, f"`{param.name}` has several shapes, so {which} argument must fix `{axis.name}`")


def _default(syntax: Syntax, param: Param, node: ast.expr) -> Term | float | str | None:
    if param.role is Role.SCALAR and not (param.optional and ast.unparse(node) == "None"):
        if isinstance(number := read_number(syntax, node), Literal):
            return number.value
        if param.optional:
            syntax.fail(node, "the default of an `Optional` number is None or a constant")
        return number
    if param.is_layout:
        if syntax.literal(node, str) not in param.detail:
            syntax.fail(node, "the default is one of the layouts")
        return syntax.literal(node, str)
    if param.role is Role.INTEGER:
        return syntax.integer(node, *param.detail)
    if param.role is Role.BOOL:
        return syntax.literal(node, bool)
    if param.role is Role.SIZE:
        size = syntax.integer(node, param.detail.at_least, param.detail.at_most)
        if size not in (param.detail.choices or [size]):
            syntax.fail(node, "the default is one of the sizes in `one_of`")
        return size
    if param.role is Role.CHOICE:
        if syntax.integer(node, 0) not in param.detail:
            syntax.fail(node, "the default is one of the choices")
        return syntax.integer(node, 0)
    if not param.optional or ast.unparse(node) != "None":
        syntax.fail(node, "only a number may have a default, or an `Optional` tensor the default None")
    return None


def _results(syntax: Syntax, operator: Operator, node: ast.expr, known: Known) -> None:
    """`a, b[axis, ...], c if test else empty, d if test else None, number`, or `(a, b) if test else a`."""
    nodes, always, more = items(node), items(node), None
    numbers = [param.name for param in operator.params if param.role is Role.SCALAR]
    if isinstance(node, ast.IfExp) and ast.unparse(node.orelse) not in ("empty", "None"):
        nodes, always, more = items(node.body), items(node.orelse), read_test(syntax, operator, node.test)
        if not 0 < len(always) < len(nodes) or list(map(ast.dump, always)) != list(map(ast.dump, nodes[: len(always)])):
            syntax.fail(node, "a test adds results at the end, as in `(a, b) if test else a`")
    names, terms = [], list[Term]()
    for position, each in enumerate(nodes):
        assured = assuming((), more) if more and position >= len(always) else ()
        name, term = (
            (name, Name(name))
            if (name := ast.unparse(each)) in numbers
            else _result(syntax, operator, each, known, assured)
        )
        names.append(name)
        terms.append(term)
    fewer, every = (each[0] if len(each) == 1 else Several(tuple(each)) for each in (terms[: len(always)], terms))
    operator.returns = Select(more, every, fewer) if more else every
    if len(set(names)) < len(names):
        syntax.fail(node, "a tensor is returned twice")
    operator.returned, operator.results = tuple(names), tuple(name for name in names if name not in numbers)
    if not operator.results:
        syntax.fail(node, "an operator returns at least one tensor")


def _result(syntax: Syntax, operator: Operator, node: ast.expr, known: Known, when: Guard) -> tuple[str, Term]:
    test, absent = None, ""
    if isinstance(node, ast.IfExp) and (absent := ast.unparse(node.orelse)) in ("empty", "None"):
        test, node = read_test(syntax, operator, node.test), node.body
        when = assuming(when, test)
    tensor = node.value if isinstance(node, ast.Subscript) else node
    name = _computed(syntax, tensor, known, when)
    if operator.types[name].on_demand:
        check_written(syntax, operator, tensor, when)
    if isinstance(node, ast.Subscript):
        operator.types[name] = replace(operator.types[name], axes=view_axes(syntax, node.slice, operator.types[name]))
    if test and absent == "empty":
        operator.empty_unless[name] = test
    return name, Select(test, Name(name), NONE) if test and absent == "None" else Name(name)


def read_backward(syntax: Syntax, function: ast.FunctionDef, decorator: ast.expr) -> None:
    if not isinstance(decorator, ast.Call):
        syntax.fail(decorator, "write `@backward(operator)`")
    operator = syntax.lookup(syntax.arguments(decorator, ["operator"])["operator"], Operator)
    if operator.backward or not operator.differentiable:
        syntax.fail(decorator, f"`{operator.name}` already has a backward, or is not differentiable")
    for param in operator.updated:
        syntax.fail(decorator, f"`{operator.name}` overwrites `{param.name}`, so it has no backward")
    for argument in syntax.parameters(function):
        match argument.annotation:
            case ast.Subscript(ast.Name("Grad"), ast.Name(result)) if (
                result in operator.results
                and result not in (*operator.cotangents, *operator.empty_unless)
                and operator.types[result].dtype.kind == "float"
                and argument.arg not in operator.types
            ):
                operator.cotangents[result] = argument.arg
                operator.types[argument.arg] = replace(operator.types[result], name=argument.arg)
                operator.exists[argument.arg] = operator.exists[result]
            case _:
                syntax.fail(
                    argument, f"expected a new name for a result's gradient, as in `grad: Grad[{operator.results[0]}]`"
                )
    body = split_doc(function)[1]
    entries = syntax.entries(_returned(syntax, function, body))
    declined: set[str] = set()  # the parameters for which the backward returns None
    if not operator.cotangents or all(ast.unparse(node) == "None" for _, node in entries):
        syntax.fail(function, "a backward takes the gradient of a result and returns `{input: gradient}`")
    # The backward is the same program for autograd on both targets, so it sees what both forwards compute.
    given = operator.shared | operator.given
    inputs = {param.name: param for param in operator.params if param.axes and param.dtype.kind == "float"}
    inner: set[str] = set()
    for target in TARGETS:
        known = {name: operator.exists[name] for name in given}
        operator.backward[target] = Calls(syntax, operator, target, given).read(body[:-1], known, ())
        fresh = {name: when for name, when in known.items() if name not in given}
        for key, node in entries:
            if (name := syntax.name(key)) not in inputs:
                syntax.fail(key, f"`{name}` is not a float tensor of `{operator.name}`{suggest(name, inputs)}")
            if ast.unparse(node) == "None":
                declined.add(name)
                continue
            operator.gradients[name] = _computed(syntax, node, fresh, wanted := (*known[name], Needs(name)))
            match(syntax, node, operator.types[operator.gradients[name]], inputs[name])
            check_written(syntax, operator, node, wanted)
        _check_whole(syntax, body[-1], operator.backward[target], list(operator.gradients.values()))
        # What one target computes under a test may not be there, whatever the other does.
        operator.exists |= {name: when or operator.exists.get(name, ()) for name, when in fresh.items()}
        inner |= _within_branches(operator.backward[target], known)
    operator.exists = {name: when for name, when in operator.exists.items() if name not in inner}
    if len(set(operator.gradients.values())) < len(operator.gradients):
        syntax.fail(body[-1], "each input needs a gradient tensor of its own")
    mentioned = {*operator.gradients, *declined}
    operator.omitted = {name: syntax.at(body[-1]) for name in inputs if name not in mentioned}


def _check_whole(syntax: Syntax, node: ast.AST, steps: Sequence[Step], returned: Sequence[str]) -> None:
    for call in calls_in(steps):
        for result, name in call.made:
            if (
                name in returned
                and result.role is Role.OUT
                and not (call.kernel.ranks or call.kernel.is_scattered(result))
            ):
                later = [axis for axis in result.axes if axis.ragged][1:]
                for axis in (*call.kernel.narrowed(result), *later):
                    syntax.fail(
                        node, f"`{name}` is written along only a part of `{axis.name}`, so it cannot be returned"
                    )


def _returned(syntax: Syntax, function: ast.FunctionDef, body: Sequence[ast.stmt]) -> ast.expr:
    if not body or not isinstance(body[-1], ast.Return) or body[-1].value is None:
        syntax.fail(function, "this function must end with `return`")
    return body[-1].value


def _computed(syntax: Syntax, node: ast.expr, known: Known, when: Guard) -> str:
    if (name := syntax.name(node)) not in known:
        syntax.fail(node, f"`{name}` is not the result of a kernel here, on every target{suggest(name, known)}")
    check_exists(syntax, node, known[name], when)
    return name
