"""What a value holds past the end of an axis. Where that is known, a reduction or product needs no mask."""

from collections.abc import Mapping
from functools import cache

from ..axes import Axis
from ..ir import Value


def padding(value: Value, axis: Axis, given: Mapping[Value, float | None], masked_gather: bool) -> float | None:
    """The number in the padded lanes (0 for a false condition), or None if it is not known.

    `given` has the answer for the values that are not computed here.
    """

    @cache
    def beyond(value: Value, axis: Axis) -> float | None:
        if value.op == "constant":
            return float(value.detail)
        if axis not in value.axes or value.op == "carry":
            return None
        if value in given:
            return given[value]
        if value.op in ("tensor", "within", "visited"):
            return -1.0 if value.dtype.kind == "index" else 0.0
        if value.op in ("gather", "fetch"):  # on Ascend, padded slots hold some row of the tensor
            return 0.0 if axis == value.axes[1] or masked_gather else None
        if value.op == "rename":
            old = {new: old for old, new in value.detail.items()}
            return beyond(value.args[0], old.get(axis, axis))
        if value.op == "where":
            return beyond(value.args[2], axis) if beyond(value.args[0], axis) == 0 else None
        if value.op in ("add", "sub", "mul", "neg", "copy", "rounded", "and", "or"):
            combine = any if value.op == "and" else all
            return 0.0 if combine(beyond(operand, axis) == 0 for operand in value.args) else None
        return None

    return beyond(value, axis)
