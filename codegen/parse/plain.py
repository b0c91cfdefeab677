"""Reads an operator that has a result type, and states the kernels, operator and backward that it stands for."""

import ast
import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

from ..derive import Line, Names, Program, Writer, derive_programs, indented
from ..errors import Location, suggest
from ..graph import UNIT, Axis, Condition, DType, Maths, Param, Role, Value, cone, ops
from ..targets import TARGETS, Target
from .maths import FUNCTIONS, MathsReader
from .params import read_param
from .syntax import HOST_NAMES, Fragment, Syntax, items, split_doc

MAX_SWITCHES = 4  # each setting is derived by itself
Programs = Mapping[Condition, Mapping[str, Program]]  # by the setting of the switches, and by target


@dataclass(frozen=True)
class Plain:
    lines: list[Line]
    maths: list[Maths]
    has_backward: bool  # the lines have it, so the spec's own is not read


def is_maths(syntax: Syntax, function: ast.FunctionDef, depth: int = 0) -> bool:
    """Whether it calls nothing but the language's functions, and fragments of those."""
    names = {ast.unparse(node.func) for each in function.body for node in ast.walk(each) if isinstance(node, ast.Call)}
    meanings = {name: syntax.names.get(name) for name in names}
    return all(
        depth < 8 and is_maths(syntax, meaning.definition, depth + 1)
        if isinstance(meaning, Fragment)
        else name in FUNCTIONS
        for name, meaning in meanings.items()
    )


def expand_operator(
    syntax: Syntax,
    function: ast.FunctionDef,
    backward: ast.FunctionDef | None,
    can_run: Callable[[list[Line], Target], bool],
) -> Plain:
    """`backward` is the one that the spec has for it, further down."""
    header = copy.copy(function)
    body = split_doc(function)[1]
    demands = body[: next((place for place, node in enumerate(body) if not isinstance(node, ast.Assert)), len(body))]
    header.returns = None
    params = [read_param(syntax, each, of_operator=True) for each in syntax.parameters(header, defaults=True)]
    for param in (param for param in params if param.listed or param.role is Role.PAGES or param.is_result):
        syntax.fail(
            function, f"plain maths takes no `List`, `Pages`, `Out` or `Sum`, such as `{param.name}`: write a kernel"
        )
    for param in (param for param in params if param.in_place):
        syntax.fail(function, f"plain maths changes no input: to update `{param.name}` in place, write a kernel")
    mentioned = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
    switches = [p.name for p in params if p.is_switch and not p.describes_axis and (p.name in mentioned or p.optional)]
    if len(switches) > MAX_SWITCHES:
        syntax.fail(
            function,
            f"plain maths may have {MAX_SWITCHES} `bool` and `Optional` parameters, and this has {len(switches)}",
        )
    names = Names([*syntax.names, *HOST_NAMES, *_later_names(syntax), function.name, *(p.name for p in params)])
    spec_names, results = [*syntax.names, *HOST_NAMES], _results(syntax, function, names)
    stated = backward if backward and is_maths(syntax, backward) else None
    kept = _kept(function, backward, [*params, *results]) if backward and not stated else []
    names.taken |= {node.id for node in ast.walk(backward) if isinstance(node, ast.Name)} if backward else set()
    options = {each.arg: ast.unparse(each.value) for each in getattr(function.decorator_list[0], "keywords", ())}
    derives = not (backward or options.get("differentiable") == "False" or options.get("internal") == "True")
    seeds = (
        _seeds(syntax, stated, results)
        if stated
        else {p.name: names.fresh(f"d{p.name}") for p in results if derives and p.dtype.kind == "float"}
    )
    names.taken |= {*seeds.values()}
    settings = [tuple(zip(switches, each, strict=True)) for each in product((True, False), repeat=len(switches))]
    reading = _Reading(
        syntax,
        function,
        body[len(demands) :],
        params,
        results,
        seeds,
        stated,
        _apart(syntax, params, results, mentioned),
    )
    found = [reading.at(when) for when in settings]
    for name in (name for name in kept for maths in found if name not in maths.names or not maths.names[name].axes):
        syntax.fail(backward or function, f"this uses `{name}`, which is no tensor at every setting of the switches")
    floats = [param.name for param in params if param.axes and param.dtype.kind == "float"]
    graded = [name for name in floats if seeds and any(_has_gradient(maths, name) for maths in found)]
    writer = Writer(function.name, spec_names, names, can_run, {name: names.fresh(f"d{name}") for name in graded})
    programs = {maths.when: derive_programs(writer, maths, kept, graded or None) for maths in found}
    if test := " or ".join(sorted(f"{dtype.name} == f16" for dtype in writer.at_risk)):
        programs = {(*when, (test, False)): each for when, each in programs.items()}
        programs |= {(*m.when, (test, True)): derive_programs(writer, m, kept, graded or None, True) for m in found}
    where = syntax.at(function)
    lines = [line for _, kernel in writer.kernels.values() for line in (*kernel, ("", where), ("", where))]
    lines += [(text, where) for text in _header(function)] + indented(
        (ast.unparse(each), syntax.at(each)) for each in demands
    )
    returned = [
        p.name + f"[{', '.join(a.name for a in p.axes) or '()'}]" * (p.axes != own.axes or not p.axes)
        for p, own in zip(results, found[0].results, strict=True)
    ]
    lines += indented(
        [*_body(programs, lambda program: program.forward, where), (f"return {', '.join(returned)}", where)]
    )
    if graded:
        lines += _backward(
            function.name, names, seeds, programs, {name: writer.gradient_names.get(name) for name in floats}, where
        )
    return Plain(lines, found, bool(stated) or not backward)


def _header(function: ast.FunctionDef) -> list[str]:
    """Its lines up to the end of the docstring, without the result's type."""
    given = function.args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults + given.kw_defaults
    pairs = zip(given.args + given.kwonlyargs, defaults, strict=True)
    parameters = [ast.unparse(each) + (f" = {ast.unparse(default)}" if default else "") for each, default in pairs]
    parameters[len(given.args) : len(given.args)] = ["*"] * bool(given.kwonlyargs)
    doc = ast.unparse(ast.Module(function.body[:1], [])) if ast.get_docstring(function) else ""
    head = [f"@{ast.unparse(function.decorator_list[0])}", f"def {function.name}({', '.join(parameters)}):"]
    return head + f"    {doc}".split("\n") * bool(doc)


def _later_names(syntax: Syntax) -> list[str]:
    defined = [node.name for node in syntax.tree.body if isinstance(node, ast.FunctionDef)]
    assigned = (each for node in syntax.tree.body if isinstance(node, ast.Assign) for each in items(node.targets[0]))
    return [*defined, *map(ast.unparse, assigned)]


def _results(syntax: Syntax, function: ast.FunctionDef, names: Names) -> list[Param]:
    """They have the names that the last `return` gives them."""
    assert function.returns
    kinds = function.returns
    kinds = kinds.slice if isinstance(kinds, ast.Subscript) and ast.unparse(kinds.value) == "tuple" else kinds
    last = function.body[-1]
    hints = items(last.value) if isinstance(last, ast.Return) and last.value else []
    found = []
    for place, kind in enumerate(items(kinds)):
        hint = hints[place] if len(hints) == len(items(kinds)) else None
        name = names.fresh(hint.id if isinstance(hint, ast.Name) else "out")
        if isinstance(dtype := syntax.names.get(ast.unparse(kind)), DType):
            found.append(Param(name, Role.OUT, dtype, (), syntax.at(kind)))
            continue
        param = read_param(syntax, syntax.placed(ast.arg(name, kind), syntax.at(kind)))
        if param.role is not Role.INPUT or param.listed or param.optional:
            syntax.fail(kind, "a result's type is a dtype with its axes, as in `io[row, dim]`, or a tuple of those")
        found.append(replace(param, role=Role.OUT))
    if not found:
        syntax.fail(kinds, "an operator returns at least one tensor")
    return found


def _kept(function: ast.FunctionDef, backward: ast.FunctionDef, shown: Sequence[Param]) -> list[str]:
    """The forward's names that a written backward uses."""

    def names(node: ast.AST, context: type) -> list[str]:
        return [each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, context)]

    others = {*names(backward, ast.Store), *(param.name for param in shown)}
    return [n for n in dict.fromkeys(names(function, ast.Store)) if n in names(backward, ast.Load) and n not in others]


def _seeds(syntax: Syntax, backward: ast.FunctionDef, results: Sequence[Param]) -> dict[str, str]:
    """The name of each result's gradient."""
    seeds, floats = {}, [param.name for param in results if param.dtype.kind == "float"]
    for argument in syntax.parameters(backward):
        match argument.annotation:
            case ast.Subscript(ast.Name("Grad"), ast.Name(result)) if result in floats and result not in seeds:
                seeds[result] = argument.arg
            case _:
                syntax.fail(
                    argument, f"expected a new name for a result's gradient, as in `grad: Grad[{results[0].name}]`"
                )
    return seeds


def _apart(syntax: Syntax, params: Sequence[Param], results: Sequence[Param], mentioned: set[str]) -> set[Axis]:
    """The products of which the operator has a factor by itself, or one with parts."""
    axes = [each for each in syntax.names.values() if isinstance(each, Axis)]
    seen = {axis for param in (*params, *results) for axis in param.axes} | {a for a in axes if a.name in mentioned}
    seen |= {factor for axis in axes for _, own in axis.parts if axis in seen for factor in own}
    products = [axis for axis in axes if axis.factors and axis in seen]
    shared = [factor for axis in products for factor in axis.factors or ()]
    return {a for a in products if any(f in seen or f.parts or shared.count(f) > 1 for f in a.factors or ())}


@dataclass(frozen=True)
class _Reading:
    syntax: Syntax
    function: ast.FunctionDef
    body: Sequence[ast.stmt]
    params: Sequence[Param]
    results: Sequence[Param]
    seeds: Mapping[str, str]
    backward: ast.FunctionDef | None  # if it is plain maths too
    apart: set[Axis]

    def at(self, when: Condition) -> Maths:
        syntax, reader = self.syntax, MathsReader(self.syntax, self.params, dict(when), self.apart)
        inputs = {name: value for name, value in reader.locals.items() if value.op is ops.TENSOR}
        if not (returned := reader.statements(self.body)):
            syntax.fail(self.function, "this function must end with `return`")
        if len(values := reader.values(returned)) != len(self.results):
            syntax.fail(returned, f"this gives {len(values)} values, and the result's type has {len(self.results)}")
        nodes = items(returned) if len(items(returned)) == len(values) else [returned] * len(values)
        results = dict(map(reader.result, nodes, values, self.results))
        names = {name: value for value, name in reader.naming.items()} | reader.locals
        cotangents = {
            param.name: reader.given(replace(param, name=seed, role=Role.INPUT, axes=param.axes or (UNIT,)))
            for param in self.results
            if (seed := self.seeds.get(param.name))
        }
        reader.locals |= {param.name: value for param, value in results.items()}
        reader.locals |= {self.seeds[name]: value for name, value in cotangents.items()}
        gradients = self._gradients(reader, self.backward, inputs) if self.backward else None
        return Maths(
            when,
            inputs,
            results,
            {n: v for n, v in names.items() if n not in inputs or v is not inputs[n]},
            cotangents,
            gradients,
        )

    def _gradients(
        self, reader: MathsReader, backward: ast.FunctionDef, inputs: Mapping[str, Value]
    ) -> dict[str, Value]:
        syntax, floats = self.syntax, {p.name: p for p in self.params if p.axes and p.dtype.kind == "float"}
        if not (returned := reader.statements(split_doc(backward)[1])):
            syntax.fail(backward, "this function must end with `return`")
        entries = {syntax.name(key): (key, node) for key, node in syntax.entries(returned)}
        for name in (name for name in entries if name not in floats):
            syntax.fail(
                entries[name][0], f"`{name}` is not a float tensor of `{self.function.name}`{suggest(name, floats)}"
            )
        for name in (name for name in floats if name not in entries and name in inputs):
            syntax.fail(returned, f"give the gradient of `{name}`, or write `{name}: None` if it has none")
        stated = {name: node for name, (_, node) in entries.items() if name in inputs and ast.unparse(node) != "None"}
        return {name: reader.result(node, reader.value(node), floats[name])[1] for name, node in stated.items()}


def _has_gradient(maths: Maths, name: str) -> bool:
    if maths.gradients is not None:
        return name in maths.gradients
    return maths.inputs.get(name) in cone(value for p, value in maths.results.items() if p.name in maths.cotangents)


def _body(programs: Programs, part: Callable[[Program], list[Line]], where: Location) -> list[Line]:
    first, second = ({when: part(each[target]) for when, each in programs.items()} for target in TARGETS)
    arms = [_branches(bodies, where) for bodies in (first, second)]
    if first == second:
        return arms[0]
    return [(f"if {next(iter(TARGETS))}:", where), *indented(arms[0]), ("else:", where), *indented(arms[1])]


def _branches(bodies: Mapping[Condition, list[Line]], where: Location, depth: int = 0) -> list[Line]:
    """The body of each setting, under the tests of the switches."""
    if len(first := next(iter(bodies))) == depth:
        return bodies[first]
    chosen, other = (
        _branches({when: lines for when, lines in bodies.items() if when[depth][1] == holds}, where, depth + 1)
        for holds in (True, False)
    )
    if [text for text, _ in chosen] == [text for text, _ in other]:
        return chosen
    nothing = [("pass", where)]
    return [
        (f"if {first[depth][0]}:", where),
        *indented(chosen or nothing),
        ("else:", where),
        *indented(other or nothing),
    ]


def _backward(
    operator: str,
    names: Names,
    seeds: Mapping[str, str],
    programs: Programs,
    gradients: Mapping[str, str | None],
    where: Location,
) -> list[Line]:
    parameters = ", ".join(f"{seed}: Grad[{result}]" for result, seed in seeds.items())
    head = ["", "", f"@backward({operator})", f"def {names.fresh(f'{operator}_gradients')}({parameters}):"]
    returned = f"return {{{', '.join(f'{name}: {gradient}' for name, gradient in gradients.items())}}}"
    body = _body(programs, lambda program: program.backward, where)
    return [*((text, where) for text in head), *indented([*body, (returned, where)])]
