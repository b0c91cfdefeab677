"""What a value holds past the end of an axis. Where that is known, a reduction or product needs no mask."""

from collections.abc import Mapping
from functools import cache

from ..graph import Axis, Phase, Value
from ..graph import ops as graph
from ..graph.ops import Padding
from ..tile import ops
from .context import Context, Tile
from .lanes import spread
from .values import get


def padding(value: Value, axis: Axis, given: Mapping[Value, Padding], masked_gather: bool) -> Padding:
    """`given` has the answer for the values that are not computed here."""

    @cache
    def beyond(value: Value, axis: Axis) -> Padding:
        if value.op is graph.CONSTANT:
            return value.number
        if axis not in value.axes or value.op is graph.CARRY:
            return None
        if value in given:
            return given[value]
        if value.op is graph.WITHIN and value.args[0].op is not graph.TENSOR:
            return None
        if value.op in (graph.TENSOR, graph.WITHIN, graph.VISITED):
            return float(value.dtype.blank)
        if value.op in (graph.GATHER, graph.FETCH):  # unless it is masked, padded slots hold some row of the tensor
            return 0.0 if axis == value.axes[-1] or masked_gather else None
        if value.op is graph.RENAME:
            old = {new: old for old, new in value.renaming.items()}
            return beyond(value.args[0], old.get(axis, axis))
        return value.op.padding([beyond(operand, axis) for operand in value.args])

    return beyond(value, axis)


def with_identity(cx: Context, operand: Value, reduction: Value, formed: Tile | None = None) -> Tile:
    """An operand with the reduction's identity past the end of the reduced axis."""
    tile, axis, identity = formed or get(cx, operand), reduction.axis, reduction.op.identity
    if axis not in tile.axes or cx.plan.is_exact(axis):
        return tile
    # A ring in global memory is read with zeros. After a loop, a carried value may still be its initial one.
    given: dict[Value, Padding] = {
        value: 0.0 for value in cx.unit.values if not (cx.unit.owns(value) or cx.plan.groups)
    }
    if cx.kernel.staging[reduction].phase is Phase.AFTER and not cx.plan.pipelined:
        given |= {carry.update: None for carry in cx.kernel.carries}
    if padding(operand, axis, given, not cx.plan.target.clamps_gathers) == identity:
        return tile
    other = identity if tile.dtype.kind == "float" else ops.zeros_like(tile.expr)
    return tile.becomes(ops.where(spread(cx, cx.lane(axis).real, [axis], tile.axes), tile.expr, other))
