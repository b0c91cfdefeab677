"""Reads the types of parameters."""

import ast
from dataclasses import replace

from ..graph import BOOL, F32, I32, I64, Axis, DType, Param, Role, elements, first_ragged, ops
from .expressions import Expressions, axis_names
from .syntax import Syntax, TypeName, callee, items

LEAST, MOST = -(2**63), 2**63 - 1


def read_param(syntax: Syntax, argument: ast.arg, of_operator: bool = False) -> Param:
    if argument.annotation is None:
        syntax.fail(argument, f"`{argument.arg}` needs a type, such as `f32` or `f32[row, column]`")
    param = _typed(
        syntax,
        Param(syntax.host_name(argument, argument.arg), Role.INPUT, F32, (), syntax.at(argument)),
        argument.annotation,
    )
    checked = param.role in (Role.SIZE, Role.CHOICE) or param.is_layout or callee(argument.annotation) == "integer"
    if not of_operator and (param.flat or param.other_shapes or param.describes_axis or checked):
        syntax.fail(argument.annotation, "only an operator's parameter may have this type")
    if of_operator and sum(bool(axis.rank) for axis in elements(param.axes)) > 1:
        syntax.fail(argument.annotation, "an argument may have one axis with a `rank`")
    return param


def read_alias(syntax: Syntax, node: ast.expr) -> TypeName:
    _typed(syntax, Param("", Role.INPUT, F32, (), syntax.at(node)), node)
    return TypeName(_resolved(syntax, node))


def _resolved(syntax: Syntax, node: ast.expr) -> ast.expr:
    meaning = syntax.names.get(node.id) if isinstance(node, ast.Name) else None
    return meaning.definition if isinstance(meaning, TypeName) else node


def view_axes(syntax: Syntax, node: ast.expr, param: Param) -> tuple[Axis, ...]:
    """Other axes for the same elements. `1` adds a dimension of one."""
    axes = syntax.axes(items(node), units=True)
    if elements(axes) != elements(param.axes):
        syntax.fail(node, f"{axis_names(axes)} is not a view of the elements of {axis_names(param.axes)}")
    return axes


def _typed(syntax: Syntax, blank: Param, node: ast.expr) -> Param:
    match node := _resolved(syntax, node):
        case ast.Name("bool"):
            return replace(blank, role=Role.BOOL, dtype=BOOL)
        case ast.Name("i64"):
            return replace(blank, role=Role.INTEGER, dtype=I64, detail=(LEAST, MOST))
        case ast.Call() if callee(node) == "integer":
            given = syntax.arguments(node, [], ["at_least", "at_most"], by_position=2)
            least = syntax.integer(given["at_least"], LEAST, MOST) if "at_least" in given else LEAST
            most = syntax.integer(given["at_most"], least, MOST) if "at_most" in given else MOST
            return replace(blank, role=Role.INTEGER, dtype=I64, detail=(least, most))
        case ast.Call() if callee(node) == "layouts":
            given = syntax.arguments(node, ["padded", "packed"])
            if len({padded := syntax.label(given["padded"]), packed := syntax.label(given["packed"])}) < 2:
                syntax.fail(node, "the two layouts need different names")
            return replace(blank, role=Role.BOOL, dtype=BOOL, detail=(padded, packed))
        case ast.Subscript(ast.Name("Starts" | "Ends" | "Pages" as wrapper), inner):
            axis = syntax.lookup(inner, Axis)
            if not axis.ragged or axis.origin or axis.cut or (wrapper == "Pages" and not axis.page):
                syntax.fail(
                    inner, f"this needs an axis that is declared `{'paged' if wrapper == 'Pages' else 'ragged'}`"
                )
            return replace(blank, role=Role(wrapper), dtype=I32, axes=(axis.ragged,), optional=True, detail=axis)
        case ast.Subscript(ast.Name("size"), inner):
            if (axis := syntax.lookup(inner, Axis)).terms != ((axis,),) or axis.rank or axis.ragged:
                syntax.fail(inner, "`size` takes an axis that is declared with `axis(...)`, with no `rank` or `ragged`")
            return replace(blank, role=Role.SIZE, detail=axis)
        case ast.Call(args=choices, keywords=[]) if callee(node) == "choice" and choices:
            return replace(
                blank, role=Role.CHOICE, dtype=I64, detail=tuple(syntax.integer(each, 0) for each in choices)
            )
        case ast.Subscript(ast.Name("Out"), ast.Tuple([inner, written])):
            param, fill = _tensor(syntax, blank, inner), Expressions(syntax).value(written)
            fits = param.dtype.kind == "float" or (fill.is_whole and abs(fill.number) < 2**7)
            if fill.op is not ops.CONSTANT or not fits:
                syntax.fail(written, "expected a number that the result can hold where no task writes it")
            return replace(param, role=Role.OUT, fill=fill.number)
        case ast.Subscript(ast.Name("Out" | "Sum" as wrapper), inner):
            param = replace(_tensor(syntax, blank, inner), role=Role(wrapper))
            if param.role is Role.SUM and param.dtype != F32:
                syntax.fail(inner, "a `Sum` accumulates in f32: in the operator, write `rounded(total, dtype)`")
            return param
        case ast.Subscript(ast.Name("InOut"), inner):
            return replace(_tensor(syntax, blank, inner), in_place=True)
        case ast.Subscript(ast.Name("Optional"), ast.Subscript(ast.Name("InOut"))):
            syntax.fail(node, "an `InOut` is always given: write a second operator without it")
        case ast.Subscript(ast.Name("List"), inner):
            param = _tensor(syntax, blank, inner)
            if not param.axes[0].per_launch or len(param.axes) < 2 or param.dtype.kind != "float":
                syntax.fail(inner, "a `List` has a float type, a first axis with `per_launch`, then its tensors' axes")
            if first_ragged(param.axes):
                syntax.fail(inner, "the tensors of a `List` cannot be ragged")
            return replace(param, listed=True)
        case ast.Subscript(ast.Name("Optional"), ast.Name("f32")):
            return replace(blank, role=Role.SCALAR, optional=True)
        case ast.Subscript(ast.Name("Optional"), ast.Subscript(ast.Name("Out")) as inner):
            return replace(_typed(syntax, blank, inner), on_demand=True)
        case ast.Subscript(ast.Name("Optional"), ast.Subscript(ast.Name("Flat")) as inner):
            return replace(_typed(syntax, blank, inner), optional=True)
        case ast.Subscript(ast.Name("Optional"), inner):
            return replace(_tensor(syntax, blank, inner), optional=True)
        case ast.Subscript(ast.Name("Flat"), inner):
            if len((param := _tensor(syntax, blank, inner)).axes) != 1 or param.axes[0].rank:
                syntax.fail(inner, "a `Flat` tensor has one axis, with no `rank`")
            return replace(param, flat=True)
        case ast.BinOp(left, ast.BitOr(), ast.Subscript(kind, shape)):
            param = _typed(syntax, blank, left)
            if param.role is not Role.INPUT or param.listed or syntax.lookup(kind, DType) != param.dtype:
                syntax.fail(node, "`|` joins shapes of one input tensor, with one dtype")
            return replace(param, other_shapes=(*param.other_shapes, view_axes(syntax, shape, param)))
        case ast.Subscript():
            return _tensor(syntax, blank, node)
    if syntax.lookup(node, DType) != F32:
        syntax.fail(node, "expected `f32` or `i64` for a number, or a dtype with axes for a tensor")
    return replace(blank, role=Role.SCALAR)


def _tensor(syntax: Syntax, blank: Param, node: ast.expr) -> Param:
    if not isinstance(node := _resolved(syntax, node), ast.Subscript):
        syntax.fail(node, "expected a dtype with axes, such as `f32[row, column]`")
    dtype = syntax.lookup(node.value, DType)
    if not items(node.slice):
        syntax.fail(node, "a tensor has at least one axis")
    axes = syntax.axes(items(node.slice), units=True)
    for position, axis in enumerate(axes):
        if axis.links:
            syntax.fail(node, f"no tensor has the chain `{axis.name}`: each has one of its links")
        if axis.ragged and axis.ragged not in axes[:position]:
            syntax.fail(node, f"`{axis.name}` is ragged, so `{axis.ragged.name}` must come before it")
    return replace(blank, dtype=dtype, axes=axes)
