"""Reads the bodies of operators: which kernels run, in what order, on which tensors."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from ..axes import Axis, elements, first_ragged
from ..errors import suggest
from ..ir import FULL_NAMES, TARGETS, Bypass, Call, Condition, DType, Kernel, Operator, Param, Role, Target, cone
from .expressions import Expressions, axis_names
from .params import LEAST, MOST
from .supplied import ARGUMENTS, supplied_kernel
from .syntax import MAX_FRAGMENTS, Fragment, Syntax, callee, items, split_doc, substituted

Known = dict[str, Condition]  # when each name has a value
UNUSED = "_"  # in place of a result's name
SIZE_REMEDY = "add a tensor or a `size[axis]` that does; a factor of a product may instead be dynamic, with at_least=1"
_SIGNS: dict[type, str] = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}


def check_exists(syntax: Syntax, node: ast.expr, needed: Condition, when: Condition) -> None:
    for switch, holds in needed:
        if (switch, holds) not in when:
            branch = f"`if {switch}:`" if holds else f"the `else` of `if {switch}:`"
            syntax.fail(node, f"`{ast.unparse(node)}` has a value only under {branch}")


def check_written(syntax: Syntax, operator: Operator, node: ast.expr, when: Condition) -> None:
    if (needed := operator.written.get(ast.unparse(node), ())) is None:
        syntax.fail(node, f"with the arguments that it is given, the kernel does not write `{ast.unparse(node)}`")
    check_exists(syntax, node, needed, when)


def read_switch(syntax: Syntax, operator: Operator, node: ast.expr) -> str:
    if not any(param.is_switch and param.name == ast.unparse(node) for param in operator.params):
        syntax.fail(node, "`if` tests `ascend`, `cuda`, or a `bool` or `Optional` parameter")
    return ast.unparse(node)


def read_test(syntax: Syntax, operator: Operator, node: ast.expr, holds: bool = True) -> str:
    """Switches and comparisons (of a parameter with a number, of sizes or of types), with `and`, `or` and `not`.

    Returns it as Python. Unless `holds`, it is the opposite test.
    """
    match node:
        case ast.BoolOp(op, values):
            joined = (" and " if isinstance(op, ast.And) == holds else " or ").join
            return f"({joined(read_test(syntax, operator, value, holds) for value in values)})"
        case ast.UnaryOp(ast.Not(), operand):
            return read_test(syntax, operator, operand, not holds)
        case ast.Compare(ast.Name(name), [ast.Eq() | ast.NotEq() as op], [chosen]) if isinstance(
            variable := syntax.names.get(name), DType
        ):
            dtype = syntax.lookup(chosen, DType)
            if dtype.name not in variable.choices or variable not in (param.dtype for param in operator.params):
                syntax.fail(node, f"compare the type of an argument of `{operator.name}` with one of its choices")
            sign = "==" if isinstance(op, ast.Eq) == holds else "!="
            return f"problem.{name} {sign} torch.{FULL_NAMES[dtype.name]}"
        case ast.Compare(ast.Name(name), [op], [number]) if type(op) in _SIGNS:
            param = next((param for param in operator.params if param.name == name), None)
            compared = f"{'not ' * (not holds)}{name} {_SIGNS[type(op)]}"  # NaN fails a comparison and its opposite
            if param and param.role in (Role.INTEGER, Role.CHOICE):
                return f"{compared} {syntax.integer(number, LEAST, MOST)}"
            if param and param.role is Role.SCALAR and (bound := Expressions(syntax).value(number)).op == "constant":
                text, guard = f"{compared} {_literal(bound.detail)}", "is not None and" if holds else "is None or"
                return f"({name} {guard} {text})" if param.optional else text
    if isinstance(node, ast.Compare) and len(node.ops) == 1 and type(node.ops[0]) in _SIGNS:
        left, right = (_size(syntax, side) for side in (node.left, node.comparators[0]))
        return f"{'not ' * (not holds)}{left} {_SIGNS[type(node.ops[0])]} {right}"
    name = read_switch(syntax, operator, node)
    return f"{name} is {'not ' * holds}None" if operator.types[name].optional else "not " * (not holds) + name


def _size(syntax: Syntax, node: ast.expr) -> str:
    """Arithmetic on the sizes of declared axes."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() as op, right):
            sign = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}[type(op)]
            return f"({_size(syntax, left)} {sign} {_size(syntax, right)})"
        case ast.Constant():
            return str(syntax.integer(node, 0, MOST))
        case ast.Name(name) if isinstance(axis := syntax.names.get(name), Axis) and axis.terms == ((axis,),):
            return f"problem.{axis.extent}"
    syntax.fail(node, "compare a parameter with a number, or the sizes of declared axes with + - * and whole numbers")


def _literal(number: float) -> str:
    return repr(number).replace("inf", 'float("inf")')


def describe(param: Param) -> str:
    if not param.axes:
        return {Role.SCALAR: "f32", Role.INTEGER: "an integer"}.get(param.role, f"a {param.role.value}")
    return param.dtype.name + axis_names(param.axes)


def match(syntax: Syntax, node: ast.expr, actual: Param, formal: Param) -> None:
    same_kind = actual.role is formal.role or (actual.role, formal.role) == (Role.CHOICE, Role.INTEGER)
    same_kind |= bool(actual.axes) and not actual.describes_axis
    if not same_kind or (actual.dtype, elements(actual.axes)) != (formal.dtype, elements(formal.axes)):
        syntax.fail(
            node,
            f"`{formal.name}` is {describe(formal)}, and `{actual.name}` is {describe(actual)}: make their types agree",
        )


def fixed(operator: Operator, axes: Sequence[Axis], inputs: Sequence[Param] = ()) -> bool:
    """Whether every call gives these axes a size. Where a kernel's input is absent, its dynamic axes are empty."""
    given = {axis.original for param in operator.params if not param.optional for axis in param.axes}
    given |= {axis.original for param in inputs for axis in param.axes if not axis.at_least}
    given |= {param.detail for param in operator.params if param.role is Role.SIZE}
    given |= {factor for axis in given for factor in axis.factors or () if factor.dynamic and factor.at_least == 1}
    factors = [each for axis in axes for term in axis.terms for factor in term for each in factor.cut or [factor]]
    return all(factor in given or factor.at_least == factor.at_most or factor.spare for factor in factors)


class Calls:
    def __init__(self, syntax: Syntax, operator: Operator, target: Target, saved: set[str]) -> None:
        """Whether the forward has written what a backward finds `saved` is checked when that runs."""
        self.syntax, self.operator, self.target, self.saved = syntax, operator, target, saved
        self._chunked = False
        self._depth = 0  # of fragments

    def read(self, body: Sequence[ast.stmt], known: Known, when: Condition) -> list[Call]:
        calls = []
        for statement in body:
            match statement:
                case ast.If(ast.Name(name), chosen, otherwise) if name in TARGETS:
                    calls += self.read(chosen if name == self.target else otherwise, known, when)
                case ast.If(test, chosen, otherwise):
                    is_switch, first, second = isinstance(test, ast.Name), dict(known), dict(known)
                    switch = (read_switch if is_switch else read_test)(self.syntax, self.operator, test)
                    calls += self.read(chosen, first, (*when, (switch, True)))
                    calls += self.read(otherwise, second, (*when, (switch, False)))
                    for name in (first.keys() & second.keys()) - known.keys():
                        if first[name][len(when) + 1 :] or second[name][len(when) + 1 :]:
                            self.syntax.fail(
                                test, f"both branches compute `{name}`, so neither may do it under an `if`"
                            )
                        first[name] = when
                    known |= (
                        second | first if is_switch else {name: first[name] for name in first.keys() & second.keys()}
                    )
                case ast.For(iter=ast.Call() as over, orelse=[]) if callee(over) == "chunks":
                    calls += self._chunks(self.syntax.loop_over(statement), statement.body, known, when)
                case ast.Expr(ast.Call() as call) if isinstance(self.syntax.names.get(callee(call) or ""), Fragment):
                    calls += self._expand(call, known, when)
                case ast.Assign([names], ast.Call() as call) if callee(call):
                    calls.append(self._call(items(names), call, known, when))
                case ast.Assign([names], ast.IfExp(body=ast.Call() as call) as choice) if callee(call):
                    calls.append(self._bypassed(items(names), call, choice, known, when))
                case _:
                    self.syntax.fail(
                        statement, "expected `results = kernel(arguments)`, an `if` or `for _ in chunks(axis):`"
                    )
        return calls

    def _expand(self, call: ast.Call, known: Known, when: Condition) -> list[Call]:
        """A fragment of calls. Its parameters stand for its arguments, and its other names are the operator's."""
        if self._depth >= MAX_FRAGMENTS:
            self.syntax.fail(call, f"fragments cannot call themselves, and nest at most {MAX_FRAGMENTS} deep")
        fragment = self.syntax.lookup(call.func, Fragment)
        given = self.syntax.arguments(call, [argument.arg for argument in fragment.definition.args.args])
        self._depth += 1
        with self.syntax.inside(fragment):
            calls = self.read(substituted(split_doc(fragment.definition)[1], given), known, when)
        self._depth -= 1
        return calls

    def _bypassed(self, names: list[ast.expr], call: ast.Call, node: ast.IfExp, known: Known, when: Condition) -> Call:
        """`a, b = kernel(x) if test else (x, None)`, or `a = kernel(x) if axis > 1 else x`."""
        syntax, types, test = self.syntax, self.operator.types, node.test
        axis: Axis | None = None
        match test:
            case ast.Compare(ast.Name(name) as left, [ast.Gt()], [ast.Constant(1)]) if name in syntax.names:
                axis = syntax.lookup(left, Axis)
                if axis.terms != ((axis,),) or axis.ragged or not axis.at_least:
                    syntax.fail(left, "this needs a declared axis that has at least one element and is not ragged")
                text, assured = f"problem.{axis.extent} > 1", when
            case _:
                text = read_test(syntax, self.operator, test)
                assured = (*when, (test.id if isinstance(test, ast.Name) else text, True))
        others = items(node.orelse)
        if len(others) != len(names):
            syntax.fail(node.orelse, "after `else`, give a tensor or None for each result")
        before, made = dict(known), self._call(names, call, known, assured)
        for name, other in zip(made.results, others, strict=True):
            if name != UNUSED and (axis or ast.unparse(other) != "None"):
                actual = self._known(other, before)
                match(
                    syntax,
                    other,
                    replace(actual, axes=(*(a for a in elements(actual.axes) if a != axis),)),
                    types[name],
                )
                check_exists(syntax, other, before[actual.name], when)
                check_written(syntax, self.operator, other, when)
                known[name] = when + known[name][len(assured) :]
        return replace(made, when=when, bypass=Bypass(text, tuple(map(ast.unparse, others))))

    def _chunks(self, over: ast.expr, body: Sequence[ast.stmt], known: Known, when: Condition) -> list[Call]:
        syntax = self.syntax
        axis = syntax.lookup(syntax.arguments(over, ["axis"])["axis"], Axis)
        calls_alone = all(isinstance(each, ast.Assign) and isinstance(each.value, ast.Call) for each in body)
        if not axis.ragged or axis.page or self._chunked or not calls_alone:
            syntax.fail(
                over, "a body may have one loop, of calls alone, over the chunks of a ragged axis with no pages"
            )
        self._chunked = True
        sums: set[str] = set()
        calls = [replace(call, chunks=axis) for call in self.read(body, known, when)]
        for statement, call in zip(body, calls, strict=True):
            kernel = call.kernel
            if UNUSED in call.results or any(result.on_demand for result in kernel.results):
                syntax.fail(statement, "in a loop over chunks, every result has a name and none is `Optional`")
            if not kernel.ranks and (not kernel.joint or kernel.joint.axis != axis):
                syntax.fail(
                    statement, f"to run on a chunk, a kernel's tasks begin with the sequences and `{axis.name}`"
                )
            bounds = (bound for window in kernel.windows.values() for bound in (window.first, window.end))
            if any(
                v.op in ("position", "length", "within") and v.detail.original == axis
                for v in cone([*kernel.values(), *bounds])
            ):
                syntax.fail(
                    statement,
                    f"in a chunk, `{axis.name}` has no position, size or index: use them in a kernel before it",
                )
            if unfinished := sums.intersection(call.arguments):
                syntax.fail(statement, f"`{min(unfinished)}` is complete only after the last chunk")
            for param in (param for param in kernel.params if axis in param.axes):
                if first_ragged(param.axes) != axis or (param.is_result and param.axes[:2] != (axis.ragged, axis)):
                    syntax.fail(
                        statement,
                        f"to be cut into chunks, `{param.name}` must begin with its sequences and `{axis.name}`",
                    )
            for name in (name for name in call.arguments if name in known and self.operator.types[name].other_shapes):
                syntax.fail(statement, f"`{name}` has several shapes, so it cannot be cut into chunks")
            sums |= {name for name, result in zip(call.results, kernel.results, strict=True) if axis not in result.axes}
        return calls

    def _known(self, node: ast.expr, known: Known) -> Param:
        if (name := self.syntax.name(node)) not in known:
            self.syntax.fail(node, f"unknown value `{name}`{suggest(name, known)}")
        return self.operator.types[name]

    def _argument(self, node: ast.expr, formal: Param, known: Known, when: Condition) -> str:
        syntax = self.syntax
        if not isinstance(node, ast.Name) or node.id in syntax.names:
            if formal.role is Role.FLAG and isinstance(node, ast.BoolOp | ast.UnaryOp | ast.Compare):
                return read_test(syntax, self.operator, node)
            if formal.role is Role.FLAG:
                return repr(syntax.literal(node, bool))
            if formal.role is Role.INTEGER:
                return repr(syntax.integer(node, LEAST, MOST))
            if formal.optional and ast.unparse(node) == "None":
                return "None"
            if formal.role is Role.SCALAR and (number := Expressions(syntax).value(node)).op == "constant":
                return _literal(number.detail)
        name = (actual := self._known(node, known)).name
        match(syntax, node, actual, formal)
        if actual.listed != formal.listed:
            syntax.fail(node, f"only one of `{name}` and the kernel's `{formal.name}` is a `List`")
        if not formal.optional:
            check_exists(syntax, node, known[name], when)
        assured = (*when, *known[name], *(self.operator.written.get(name) or () if name in self.saved else ()))
        check_written(syntax, self.operator, node, assured)
        return name

    @staticmethod
    def _written(kernel: Kernel, result: Param, arguments: Sequence[str], known: Known) -> Condition | None:
        """The kernel's condition for writing a result, in terms of the operator's switches."""
        passed = {formal.name: (formal, given) for formal, given in zip(kernel.inputs, arguments, strict=True)}
        needs: list[tuple[str, bool]] = []
        for switch, holds in kernel.written_when(result)[0]:
            formal, given = passed[switch]
            true_when = known.get(given, ()) if formal.optional else ((given, True),) * (given in known)
            if not true_when:  # a literal, or a tensor that is always there
                if holds == (given in ("False", "None")):
                    return None
            elif holds or len(true_when) == 1:
                needs += [(name, value == holds) for name, value in true_when]
            else:
                return None
        return tuple(needs)

    def _call(self, names: list[ast.expr], call: ast.Call, known: Known, when: Condition) -> Call:
        syntax, operator = self.syntax, self.operator
        if (name := callee(call)) in ARGUMENTS and name not in syntax.names:
            given = syntax.arguments(call, ARGUMENTS[name])
            kernel = supplied_kernel(syntax, call, given, self._known(given["x"], known))
        else:
            kernel = syntax.lookup(call.func, Kernel)
            given = syntax.arguments(call, [param.name for param in kernel.inputs])
        tests = []
        for position, formal in enumerate(kernel.inputs):
            if isinstance(node := given[formal.name], ast.IfExp):
                if not formal.optional or ast.unparse(node.orelse) != "None" or kernel.switches_results(formal):
                    syntax.fail(
                        node, "`x if test else None` is for an `Optional` input on which no result's existence rests"
                    )
                tests.append((position, read_test(syntax, operator, node.test)))
                given[formal.name] = node.body
            elif formal.is_switch and kernel.switches_results(formal) and not isinstance(node, ast.Name | ast.Constant):
                syntax.fail(node, f"a result's existence rests on `{formal.name}`, so pass a name or a literal")
        self._check_pages(call, kernel)
        arguments = tuple(self._argument(given[formal.name], formal, known, when) for formal in kernel.inputs)
        if len(names) != len(kernel.results):
            syntax.fail(call, f"`{kernel.name}` returns {', '.join(param.name for param in kernel.results)}")
        sized = [value.detail for value in kernel.values() if value.op in ("extent", "position", "length")]
        sized += [walk.axis.cut[1] for walk in kernel.walks if walk.axis.cut]
        for axis in (*sized, *(walk.axis for walk in kernel.loop)):
            if not fixed(operator, [axis], (*kernel.inputs, *operator.params)):
                syntax.fail(call, f"no argument of `{operator.name}` gives `{axis.name}` its size: {SIZE_REMEDY}")
        dtypes = {param.dtype for param in operator.params}
        for node, result in zip(names, kernel.results, strict=True):
            if ast.unparse(node) == UNUSED and (result.on_demand or fixed(operator, result.axes, kernel.inputs)):
                continue
            if (name := syntax.host_name(node, syntax.name(node))) in known or name in syntax.names:
                syntax.fail(node, f"`{name}` is already defined: choose another name")
            if not fixed(operator, result.axes, kernel.inputs) or (
                result.dtype.is_variable and result.dtype not in dtypes
            ):
                syntax.fail(
                    node, f"no input of `{operator.name}` fixes every part of {describe(result)}: {SIZE_REMEDY}"
                )
            typed = replace(result, name=name, axes=result.declared or result.axes, declared=())
            match(syntax, node, operator.types.setdefault(name, typed), result)
            old, new = operator.written.get(name, ()), self._written(kernel, result, arguments, known)
            known[name] = tuple(dict.fromkeys(when + (new or ()))) if result.on_demand else when
            operator.written[name] = None if old is None or new is None else tuple(dict.fromkeys(old + new))
        return Call(kernel, arguments, tuple(map(ast.unparse, names)), syntax.at(call), when, tests=tuple(tests))

    def _check_pages(self, call: ast.Call, kernel: Kernel) -> None:
        paged = [param.detail for param in self.operator.params if param.role is Role.PAGES]
        if kernel.joint and kernel.joint.axis in paged:
            name = kernel.joint.axis.name
            self.syntax.fail(call, f"`{name}` may be in pages here, so `{kernel.name}` must walk it in its loop")
        direct = [tensor for value in kernel.values() if value.op != "fetch" for tensor in value.tensors]
        for param in (param for param in (*direct, *kernel.results) if first_ragged(param.axes) in paged):
            self.syntax.fail(
                call, f"`{param.name}` may be in pages here, so `{kernel.name}` may only read `gather({param.name})`"
            )
