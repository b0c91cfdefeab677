"""Reads what an operator computes on the host: tests, and the defaults that follow from sizes."""

import ast

from ..graph import Axis, DType, Operator, Role, ops, switch_test
from ..graph.terms import All, Binary, Given, Literal, Name, Needs, SizeOf, Some, Term, TypeOf, opposite
from .expressions import Expressions
from .params import LEAST, MOST
from .syntax import Syntax

_COMPARISONS: dict[type, str] = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_WHOLE: dict[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*"}
_ARITHMETIC: dict[type, str] = {**_WHOLE, ast.Div: "/", ast.Pow: "**"}


def read_test(syntax: Syntax, operator: Operator | None, node: ast.expr) -> Term:
    """Switches and comparisons (of a parameter with a number, of sizes or of types), with `and`, `or` and `not`.

    Without an operator, there are only sizes to compare.
    """
    params = {param.name: param for param in operator.params} if operator else {}
    match node:
        case ast.BoolOp(op, values):
            tests = tuple(read_test(syntax, operator, value) for value in values)
            return All(tests) if isinstance(op, ast.And) else Some(tests)
        case ast.UnaryOp(ast.Not(), operand):
            return opposite(read_test(syntax, operator, operand))
        case ast.Compare(left, [op], [right]) if type(op) in _COMPARISONS:
            sign = _COMPARISONS[type(op)]
            if not operator:
                return Binary(sign, _size(syntax, left), _size(syntax, right))
            return _comparison(syntax, operator, node, sign, left, right)
        case ast.Call(ast.Name("needs"), [ast.Name(name)], []) if operator:
            if (
                not operator.cotangents
                or name not in params
                or not (params[name].axes and params[name].dtype.kind == "float")
            ):
                syntax.fail(node, "`needs` stands in a backward, and names a float tensor of its operator")
            return Needs(name)
        case ast.Name(name) if name in params and params[name].is_switch:
            return switch_test(params[name])
    if not operator:
        syntax.fail(node, "compare sizes, as in `dim > 256`")
    syntax.fail(node, "`if` tests a target such as `ascend`, a `bool` or `Optional` parameter, or a comparison")


def _comparison(syntax: Syntax, operator: Operator, node: ast.expr, sign: str, left: ast.expr, right: ast.expr) -> Term:
    name = ast.unparse(left)
    param = next((param for param in operator.params if param.name == name), None)
    if isinstance(variable := syntax.names.get(name), DType) and sign in ("==", "!="):
        dtype = syntax.lookup(right, DType)
        if dtype.name not in variable.choices or variable not in (param.dtype for param in operator.params):
            syntax.fail(node, f"compare the type of an argument of `{operator.name}` with one of its choices")
        return Binary(sign, TypeOf(variable), TypeOf(dtype))
    if param and param.role in (Role.INTEGER, Role.CHOICE):
        return Binary(sign, Name(name), Literal(syntax.integer(right, LEAST, MOST)))
    if param and param.role is Role.SCALAR and (bound := Expressions(syntax).value(right)).op is ops.CONSTANT:
        test = Binary(sign, Name(name), Literal(bound.number))
        return All((Given(name), test)) if param.optional else test
    return Binary(sign, _size(syntax, left), _size(syntax, right))


def _size(syntax: Syntax, node: ast.expr) -> Term:
    """Arithmetic on the sizes of declared axes."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in _WHOLE:
            return Binary(_WHOLE[type(op)], _size(syntax, left), _size(syntax, right))
        case ast.Constant():
            return Literal(syntax.integer(node, 0, MOST))
        case ast.Name(name) if isinstance(axis := syntax.names.get(name), Axis) and axis.terms == ((axis,),):
            return SizeOf(axis)
    syntax.fail(node, "compare a parameter with a number, or the sizes of declared axes with + - * and whole numbers")


def read_number(syntax: Syntax, node: ast.expr) -> Term:
    """A default."""
    match node:
        case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
            return Binary(_ARITHMETIC[type(op)], read_number(syntax, left), read_number(syntax, right))
        case ast.UnaryOp(ast.USub(), operand):
            inner = read_number(syntax, operand)
            if isinstance(inner, Literal) and isinstance(inner.value, float):
                return Literal(-inner.value)
            return Binary("*", Literal(-1.0), inner)
        case ast.Constant() | ast.Name():
            if (value := Expressions(syntax).value(node)).op is not ops.LENGTH:
                return Literal(value.number) if value.op is ops.CONSTANT else SizeOf(value.axis)
    syntax.fail(node, "a default is made of numbers, axes that are not ragged, and + - * / **")
