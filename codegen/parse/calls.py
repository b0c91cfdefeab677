"""Reads the bodies of operators: which kernels run, in what order, on which tensors."""

import ast
import copy
from collections.abc import Sequence
from dataclasses import replace

from ..errors import suggest
from ..graph import Alias, Axis, Call, Kernel, Operator, Param, Role, Step, calls_in, cone, elements, first_ragged, ops
from ..graph.terms import (
    NONE,
    Binary,
    Fits,
    Given,
    Guard,
    Literal,
    Name,
    Needs,
    Not,
    Select,
    SizeOf,
    Some,
    Term,
    TypeOf,
    assuming,
    implies,
    opposite,
)
from ..targets import TARGETS
from .expressions import Expressions, axis_names
from .params import LEAST, MOST
from .supplied import ARGUMENTS, supplied_kernel
from .syntax import MAX_FRAGMENTS, Fragment, Syntax, callee, items, split_doc, substituted
from .terms import read_test

Known = dict[str, Guard]  # when each name has a value
UNUSED = "_"  # in place of a result's name
SIZE_REMEDY = "add a tensor or a `size[axis]` that does; a factor of a product may instead be dynamic, with at_least=1"


def check_exists(syntax: Syntax, node: ast.expr, needed: Guard, when: Guard) -> None:
    for test in (test for test in needed if not implies(when, test)):
        match test:
            case Name(switch) | Given(switch):
                branch = f"`if {switch}:`"
            case Not(Name(switch) | Given(switch)):
                branch = f"the `else` of `if {switch}:`"
            case Needs(name):
                branch = f"`if needs({name}):`"
            case _:
                branch = "the test of the `if` that computes it"
        syntax.fail(node, f"`{ast.unparse(node)}` has a value only under {branch}")


def check_written(syntax: Syntax, operator: Operator, node: ast.expr, when: Guard) -> None:
    if (needed := operator.written.get(ast.unparse(node), ())) is None:
        syntax.fail(node, f"with the arguments that it is given, the kernel does not write `{ast.unparse(node)}`")
    check_exists(syntax, node, needed, when)


def describe(param: Param) -> str:
    if not param.axes:
        return {Role.SCALAR: "f32", Role.INTEGER: "an integer"}.get(param.role, f"a {param.role.value}")
    return param.dtype.name + axis_names(param.axes)


def match(syntax: Syntax, node: ast.expr, actual: Param, formal: Param) -> None:
    same_kind = actual.role is formal.role or (actual.role, formal.role) == (Role.CHOICE, Role.INTEGER)
    same_kind |= actual.is_result or (bool(actual.axes) and not actual.describes_axis)
    if not same_kind or (actual.dtype, elements(actual.axes)) != (formal.dtype, elements(formal.axes)):
        wanted = f"the parameter `{formal.name}`" if formal.name == actual.name else f"`{formal.name}`"
        syntax.fail(
            node, f"{wanted} is {describe(formal)}, and `{actual.name}` is {describe(actual)}: make their types agree"
        )


def fixed(operator: Operator, axes: Sequence[Axis], inputs: Sequence[Param] = ()) -> bool:
    """Whether every call gives these axes a size. Where a kernel's input is absent, its dynamic axes are empty."""
    given = {axis.original for param in operator.params if not param.optional for axis in param.axes}
    given |= {axis.original for param in inputs for axis in param.axes if not axis.at_least}
    given |= {param.detail for param in operator.params if param.role is Role.SIZE}
    given |= {factor for axis in given for factor in axis.factors or () if factor.dynamic and factor.at_least == 1}
    given |= {
        axis for axis in (f for each in given for term in each.terms for f in term) if axis.at_least == axis.at_most
    }
    while solved := {each for axis in given for each in _sole_unknown(axis, given)}:
        given |= solved
    factors = [each for axis in axes for term in axis.terms for factor in term for each in factor.cut or [factor]]
    return all(factor in given or factor.at_least == factor.at_most or factor.spare for factor in factors)


def _sole_unknown(axis: Axis, given: set[Axis]) -> set[Axis]:
    """The one static size that follows from that of an axis which is made of it, if there is such."""
    unknown = [[factor for factor in term if factor not in given] for term in axis.terms]
    found = {factor for factors in unknown for factor in factors}
    return found if len(found) == 1 == max(map(len, unknown)) and not any(each.dynamic for each in found) else set()


def _is_one_call(statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign(value=ast.IfExp(ast.Name(name), ast.Call(), ast.Call())):
            return name in TARGETS
    return isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Call)


def _is_of_needs(test: Term) -> bool:
    return all(isinstance(part, Needs | Not | Some) for part in test.parts())


def _is_of_types(test: Term) -> bool:
    return all(isinstance(part, TypeOf | Binary | Some) for part in test.parts())


def _single_axes(when: Guard) -> set[Axis]:
    """Those that have exactly one element where some tests hold."""
    found = set()
    for test in when:
        match test:
            case Not(Binary(">", SizeOf(axis), Literal(1))) if axis.at_least and not axis.ragged:
                found.add(axis)
    return found


def _as_statement(statement: ast.Assign, choice: ast.IfExp) -> ast.If:
    """`a = x if test else y` is shorthand for an `if` that assigns `a` in both of its branches."""
    arms: list[list[ast.stmt]] = []
    for value in (choice.body, choice.orelse):
        arms.append([arm := copy.copy(statement)])
        arm.value = value
    return ast.If(choice.test, *arms)


class Calls:
    def __init__(self, syntax: Syntax, operator: Operator, target: str, saved: set[str]) -> None:
        """Whether the forward has written what a backward finds `saved` is checked when that runs."""
        self.syntax, self.operator, self.target, self.saved = syntax, operator, target, saved
        self._chunked: set[Guard] = set()  # the branches that have a loop
        self._depth = 0  # of fragments

    def read(self, body: Sequence[ast.stmt], known: Known, when: Guard) -> list[Step]:
        steps: list[Step] = []
        for statement in body:
            match statement:
                case ast.If(ast.Name(name), chosen, otherwise) if name in TARGETS:
                    steps += self.read(chosen if name == self.target else otherwise, known, when)
                case ast.If():
                    steps += self._branches(statement, known, when)
                case ast.For(iter=ast.Call() as over, orelse=[]) if callee(over) == "chunks":
                    steps += self._chunks(self.syntax.loop_over(statement), statement.body, known, when)
                case ast.Expr(ast.Call() as call) if isinstance(self.syntax.names.get(callee(call) or ""), Fragment):
                    steps += self._expand(call, known, when)
                case ast.Expr(ast.Call() as call) if callee(call):
                    steps.append(self._call([], call, known, when))
                case ast.Assign([names], ast.Call() as call) if callee(call):
                    steps.append(self._call(items(names), call, known, when))
                case ast.Assign([_], ast.IfExp() as choice):
                    steps += self.read([_as_statement(statement, choice)], known, when)
                case ast.Assign([names], ast.Name() | ast.Constant(None) | ast.Tuple() as sources):
                    if len(items(names)) != len(items(sources)):
                        self.syntax.fail(sources, "give a tensor or None for each name")
                    pairs = zip(items(names), items(sources), strict=True)
                    steps += [self._alias(*pair, known, when) for pair in pairs if ast.unparse(pair[0]) != UNUSED]
                case ast.Pass():
                    pass
                case _:
                    forms = "`results = kernel(arguments)`, `name = tensor`, an `if` or `for _ in chunks(axis):`"
                    self.syntax.fail(statement, f"expected {forms}")
        return steps

    def _branches(self, node: ast.If, known: Known, when: Guard) -> list[Step]:
        """A name outlasts an `if` if both branches assign it, or if the test is one switch or compares types."""
        test, first, second = self._test(node.test), dict(known), dict(known)
        holds, fails = assuming(when, test), assuming(when, opposite(test))
        steps = self.read(node.body, first, holds) + self.read(node.orelse, second, fails)
        aliased = {step.name for step in steps if isinstance(step, Alias)}
        for name, guard in (second | first).items():
            if name not in known and name in first and name in second:
                one, other = [each for each in guard if each not in holds], [t for t in second[name] if t not in fails]
                if one != other and name not in aliased and not all(map(_is_of_needs, one + other)):
                    problem = f"both branches compute `{name}`, so neither may do it under an `if` that the other lacks"
                    self.syntax.fail(node.test, problem)
                known[name] = assuming(when, *one, *other)
            elif isinstance(node.test, ast.Name) or name in aliased or _is_of_needs(test) or _is_of_types(test):
                known[name] = guard
        return steps

    def _test(self, node: ast.expr) -> Term:
        if isinstance(node, ast.Call) and callee(node) == "fits":
            return Fits(self.syntax.kernel(self.syntax.arguments(node, ["kernel"])["kernel"]).name)
        return read_test(self.syntax, self.operator, node)

    def _alias(self, target: ast.expr, node: ast.expr, known: Known, when: Guard) -> Alias:
        syntax, operator, name = self.syntax, self.operator, self._new_name(target, known)
        if ast.unparse(node) == "None":
            return Alias(name, None, syntax.at(node), when)
        actual = self._known(node, known)
        if actual.in_place:
            syntax.fail(node, f"`{actual.name}` is updated in place, so it has only that name")
        if not actual.axes or actual.listed or actual.describes_axis:
            syntax.fail(node, f"only a tensor can get a new name, and `{actual.name}` is none")
        check_exists(syntax, node, known[actual.name], when)
        check_written(syntax, operator, node, when)
        wanted = operator.types.setdefault(name, replace(actual, name=name, optional=False, on_demand=False))
        spare = _single_axes(when) - set(elements(wanted.axes))
        match(syntax, node, replace(actual, axes=tuple(a for a in elements(actual.axes) if a not in spare)), wanted)
        known[name] = when
        operator.written.setdefault(name, ())
        return Alias(name, actual.name, syntax.at(node), when)

    def _new_name(self, node: ast.expr, known: Known) -> str:
        if (name := self.syntax.host_name(node, self.syntax.name(node))) in known or name in self.syntax.names:
            self.syntax.fail(node, f"`{name}` is already defined: choose another name")
        return name

    def _expand(self, call: ast.Call, known: Known, when: Guard) -> list[Step]:
        """A fragment of calls. Its parameters stand for its arguments, and its other names are the operator's."""
        if self._depth >= MAX_FRAGMENTS:
            self.syntax.fail(call, f"fragments cannot call themselves, and nest at most {MAX_FRAGMENTS} deep")
        fragment = self.syntax.lookup(call.func, Fragment)
        given = self.syntax.arguments(call, [argument.arg for argument in fragment.definition.args.args])
        self._depth += 1
        with self.syntax.inside(fragment.siblings):
            calls = self.read(substituted(split_doc(fragment.definition)[1], given), known, when)
        self._depth -= 1
        return calls

    def _chunks(self, over: ast.expr, body: Sequence[ast.stmt], known: Known, when: Guard) -> list[Call]:
        syntax = self.syntax
        axis = syntax.lookup(syntax.arguments(over, ["axis"])["axis"], Axis)
        if not axis.ragged or axis.page or when in self._chunked or not all(map(_is_one_call, body)):
            syntax.fail(
                over, "a branch may have one loop, of calls alone, over the chunks of a ragged axis with no pages"
            )
        self._chunked.add(when)
        sums: set[str] = set()
        calls = [replace(call, chunks=axis) for call in calls_in(self.read(body, known, when))]
        for statement, call in zip(body, calls, strict=True):
            kernel = call.kernel
            if UNUSED in call.results or any(result.on_demand for result in kernel.results):
                syntax.fail(statement, "in a loop over chunks, every result has a name and none is `Optional`")
            if kernel.updated or any(map(kernel.is_scattered, kernel.results)):
                syntax.fail(statement, "in a loop over chunks, no kernel has an `InOut` or a `scatter`")
            if not kernel.ranks and (not kernel.joint or kernel.joint.axis != axis):
                syntax.fail(
                    statement, f"to run on a chunk, a kernel's tasks begin with the sequences and `{axis.name}`"
                )
            bounds = (bound for window in kernel.windows.values() for bound in (window.first, window.end))
            if any(
                v.op in (ops.POSITION, ops.LENGTH, ops.WITHIN) and v.axis.original == axis
                for v in cone([*kernel.values, *bounds])
            ):
                syntax.fail(
                    statement,
                    f"in a chunk, `{axis.name}` has no position, size or index: use them in a kernel before it",
                )
            if unfinished := sums.intersection(call.uses):
                syntax.fail(statement, f"`{min(unfinished)}` is complete only after the last chunk")
            for param in (param for param in kernel.params if axis in param.axes):
                if first_ragged(param.axes) != axis or (param.is_result and param.axes[:2] != (axis.ragged, axis)):
                    syntax.fail(
                        statement,
                        f"to be cut into chunks, `{param.name}` must begin with its sequences and `{axis.name}`",
                    )
            for name in (name for _, name in call.passed if self.operator.types[name].other_shapes):
                syntax.fail(statement, f"`{name}` has several shapes, so it cannot be cut into chunks")
            sums |= {name for name, result in zip(call.results, kernel.results, strict=True) if axis not in result.axes}
        return calls

    def _known(self, node: ast.expr, known: Known) -> Param:
        if (name := self.syntax.name(node)) not in known:
            self.syntax.fail(node, f"unknown value `{name}`{suggest(name, known)}")
        return self.operator.types[name]

    def _argument(self, node: ast.expr, formal: Param, known: Known, when: Guard) -> Term:
        syntax = self.syntax
        if not isinstance(node, ast.Name) or node.id in syntax.names:
            if formal.role is Role.BOOL and isinstance(node, ast.BoolOp | ast.UnaryOp | ast.Compare | ast.Call):
                return read_test(syntax, self.operator, node)
            if formal.role is Role.BOOL:
                return Literal(syntax.literal(node, bool))
            if formal.role is Role.INTEGER:
                return Literal(syntax.integer(node, LEAST, MOST))
            if formal.optional and ast.unparse(node) == "None":
                return NONE
            if formal.role is Role.SCALAR and (number := Expressions(syntax).value(node)).op is ops.CONSTANT:
                return Literal(number.number)
        name = (actual := self._known(node, known)).name
        match(syntax, node, actual, formal)
        if formal.in_place and not (actual.in_place and actual in self.operator.params):
            syntax.fail(node, f"the kernel updates `{formal.name}` in place, so pass an `InOut` of the operator")
        if actual.listed != formal.listed:
            syntax.fail(node, f"only one of `{name}` and the kernel's `{formal.name}` is a `List`")
        if not formal.optional:
            check_exists(syntax, node, known[name], when)
        assured = (*when, *known[name], *(self.operator.written.get(name) or () if name in self.saved else ()))
        check_written(syntax, self.operator, node, assured)
        return Name(name)

    @staticmethod
    def _written(kernel: Kernel, result: Param, arguments: Sequence[Term], known: Known) -> Guard | None:
        """The kernel's condition for writing a result, as the operator's tests."""
        passed = {formal.name: (formal, given) for formal, given in zip(kernel.inputs, arguments, strict=True)}
        needs: list[Term] = []
        for switch, holds in kernel.written_when(result)[0]:
            formal, given = passed[switch]
            true_when = () if not isinstance(given, Name) else known[given.name] if formal.optional else (given,)
            if not true_when:  # a literal, or a tensor that is always there
                if holds == (given == NONE if formal.optional else given == Literal(False)):
                    return None
            elif holds or len(true_when) == 1:
                needs += true_when if holds else [opposite(true_when[0])]
            else:
                return None
        return tuple(needs)

    def _passed(self, node: ast.expr, kernel: Kernel, formal: Param, known: Known, when: Guard) -> Term:
        if isinstance(node, ast.IfExp):
            if not formal.optional or ast.unparse(node.orelse) != "None" or kernel.switches_results(formal):
                self.syntax.fail(
                    node, "`x if test else None` is for an `Optional` input on which no result's existence rests"
                )
            test = read_test(self.syntax, self.operator, node.test)
            return Select(test, self._argument(node.body, formal, known, when), NONE)
        if formal.is_switch and kernel.switches_results(formal) and not isinstance(node, ast.Name | ast.Constant):
            self.syntax.fail(node, f"a result's existence rests on `{formal.name}`, so pass a name or a literal")
        return self._argument(node, formal, known, when)

    def _call(self, names: list[ast.expr], call: ast.Call, known: Known, when: Guard) -> Call:
        syntax, operator = self.syntax, self.operator
        if (name := callee(call)) in ARGUMENTS and name not in syntax.names:
            given = syntax.arguments(call, ARGUMENTS[name])
            kernel = supplied_kernel(syntax, call, given, self._known(given["x"], known))
        else:
            kernel = syntax.kernel(call.func)
            given = syntax.arguments(call, [param.name for param in kernel.inputs])
        self._check_pages(call, kernel)
        arguments = tuple(self._passed(given[formal.name], kernel, formal, known, when) for formal in kernel.inputs)
        if len(names) != len(kernel.results):
            syntax.fail(call, f"`{kernel.name}` returns {', '.join(each.name for each in kernel.results) or 'nothing'}")
        used = [name for each in arguments for name in each.names()]
        for node in (given[each.name] for each in kernel.updated if used.count(ast.unparse(given[each.name])) > 1):
            syntax.fail(node, f"`{ast.unparse(node)}` is updated in place, so this call can pass it only once")
        sized = [value.axis for value in kernel.values if value.op in (ops.EXTENT, ops.POSITION, ops.LENGTH)]
        sized += [walk.axis.cut[1] for walk in kernel.walks if walk.axis.cut]
        for axis in (*sized, *(walk.axis for walk in kernel.loop)):
            if not fixed(operator, [axis], (*kernel.inputs, *operator.params)):
                syntax.fail(call, f"no argument of `{operator.name}` gives `{axis.name}` its size: {SIZE_REMEDY}")
        dtypes = {param.dtype for param in operator.params}
        for node, result in zip(names, kernel.results, strict=True):
            if ast.unparse(node) == UNUSED and (result.on_demand or fixed(operator, result.axes, kernel.inputs)):
                continue
            name = self._new_name(node, known)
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
        return Call(kernel, arguments, tuple(map(ast.unparse, names)), syntax.at(call), when)

    def _check_pages(self, call: ast.Call, kernel: Kernel) -> None:
        paged = [param.detail for param in self.operator.params if param.role is Role.PAGES]
        if kernel.joint and kernel.joint.axis in paged:
            name = kernel.joint.axis.name
            self.syntax.fail(call, f"`{name}` may be in pages here, so `{kernel.name}` must walk it in its loop")
        direct = [tensor for value in kernel.values if value.op is not ops.FETCH for tensor in value.tensors]
        for param in (
            param for param in (*direct, *kernel.results, *kernel.updated) if first_ragged(param.axes) in paged
        ):
            self.syntax.fail(
                call, f"`{param.name}` may be in pages here, so `{kernel.name}` may only read `gather({param.name})`"
            )
