"""Reads the indices of a kernel's gathers and scatters."""

import ast
from collections.abc import Mapping

from ..errors import suggest
from ..graph import BOOL, Axis, Param, Value, ops
from ..graph.integers import as_run, is_direct, is_position, unstaged
from .expressions import axis_names
from .ranges import Ranges

_DIRECT = "an index tensor, or arithmetic on integer inputs, positions and whole numbers by + - * // % minimum maximum"


def in_range(reader: Ranges, node: ast.AST, index: Value, axis: Axis) -> Value:
    if not is_position(index):
        reader.syntax.fail(node, f"expected {_DIRECT}; or a position from `argmax`, `top` or `floor`")
    reader.comparable(node, axis)
    if axis.links or axis.origin and axis.dynamic:
        reader.syntax.fail(node, f"an index cannot point into `{axis.name}`: name a declared axis")
    if not is_direct(index):
        return reader.make(node, ops.WITHIN, (index,), index.axes, BOOL, axis=axis)
    if (index, axis) not in reader.tests:
        copies: dict[Value, Value] = {}
        own = unstaged(index, copies) if index.dtype.kind == "float" else index
        reader.naming |= {copy: reader.naming[value] for value, copy in copies.items() if value in reader.naming}
        reader.tests[index, axis] = reader.make(node, ops.WITHIN, (own,), index.axes, BOOL, axis=axis)
    return reader.tests[index, axis]


def read_gather(
    reader: Ranges, node: ast.Call, tensor: ast.expr, source: Value, indices: Mapping[ast.keyword, Value]
) -> Value:
    """Rows and slices of floats have transfers of their own, which pipelines and warp groups can overlap."""
    if source.op is not ops.TENSOR:
        reader.syntax.fail(tensor, "`gather` reads an input of the kernel: write this value in an earlier one")
    param, (along, index), *others = source.param, *indices.items()
    if param.dtype.kind == "float" and not (others or param.in_place or _unlike_rows(reader, param, along.arg, index)):
        live, axes = rows_at(reader, along, param, along.arg or "", index)
        return reader.make(node, ops.GATHER, (live,), axes, source.dtype, params=source.params)
    at = places(reader, param, indices)
    return reader.make(node, ops.LOOKUP, at, reader.kernel.indexed_lanes(param, at), param.dtype, params=source.params)


def places(reader: Ranges, tensor: Param, indices: Mapping[ast.keyword, Value]) -> tuple[Value, ...]:
    """A test of each index against its axis."""
    axes, found = {axis.name: axis for axis in tensor.axes}, []
    for given, index in indices.items():
        if tensor.listed or tensor.part_name:
            reader.syntax.fail(given, "the rows of a list or of a part cannot be indexed: give them an axis")
        if not (axis := axes.pop(given.arg or "", None)):
            reader.syntax.fail(given, f"`{tensor.name}` has no axis `{given.arg}`{suggest(given.arg or '', axes)}")
        if axis.cut or any(each.ragged == axis for each in tensor.axes):
            reader.syntax.fail(given, f"a task sees only its own sequence of `{tensor.name}`, and its own piece")
        found.append(in_range(reader, given.value, index, axis))
    return tuple(found)


def added_rows(reader: Ranges, node: ast.Call, tensor: Param) -> tuple[Value, tuple[Axis, ...]]:
    """Read `axis=index` of a `scatter_add`."""
    if len(node.keywords) != 1 or not (given := node.keywords[0]).arg:
        reader.syntax.fail(node, f"name the axis of `{tensor.name}` and its index, as in `{tensor.axes[0].name}=index`")
    return rows_at(reader, given, tensor, given.arg, reader.value(given.value))


def rows_at(reader: Ranges, node: ast.AST, tensor: Param, along: str, index: Value) -> tuple[Value, tuple[Axis, ...]]:
    """Which rows are live, and the axes of the rows."""
    if problem := _unlike_rows(reader, tensor, along, index):
        reader.syntax.fail(node, problem)
    axis = next(each for each in tensor.axes if each.name == along)
    live = in_range(reader, getattr(node, "value", node), index, axis)
    if axis == tensor.axes[-1]:
        return live, (*reader.lanes(tensor.axes[:-1]), *live.axes)
    return live, (*live.axes, tensor.axes[-1])


def _unlike_rows(reader: Ranges, tensor: Param, along: str | None, index: Value) -> str:
    """Why an index names neither whole rows, nor evenly spaced elements of each row."""
    own, last = [axis for axis in tensor.axes if reader.lanes([axis])], tensor.axes[-1]
    if tensor.listed or tensor.part_name:
        return "the rows of a list or of a part cannot be indexed"
    if any(axis.name == along and axis not in own for axis in tensor.axes):
        return f"this kernel sees one element of `{along}`: to index it, walk `blocks({along})`"
    if not is_direct(index):
        return f"expected {_DIRECT}"
    if last.name == along:
        is_slice = as_run(index) and index.axes[0] not in reader.lanes(tensor.axes[:-1]) and not last.ragged
        return (not is_slice) * (
            f"`{along}` is the last axis of `{tensor.name}`, so its index is that of a `slice`: "
            "`start + step * position(a)`, where `start` is never negative and the tensor's other axes lack `a`"
        )
    if len(own) != 2 or own[0].name != along or own[1] != last:
        return f"rows of `{tensor.name}` need `{along}`, then its last axis; a task sees {axis_names(own)}"
    if last.dynamic:
        return f"rows of `{tensor.name}` need a static length, and `{last.name}` is dynamic"
    if not index.axes or last in index.axes:
        return f"the index needs an axis of its own, and it has {axis_names(index.axes)}"
    return ""
