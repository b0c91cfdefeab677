"""The names that a generated kernel keeps for itself, and errors for a spec whose own would take their place."""

import re
from collections.abc import Sequence
from typing import NoReturn

from ..axes import Axis
from ..errors import SpecError
from ..ir import I64, MAX_DEPTH, Role
from ..schedule.plan import Plan
from . import names
from .render import Statement, statements

_ALWAYS = {
    *("tl", "al", "range", "float", "inside", "cumsum_by_product", "forbid_halving", "vector_core", "floor_divide"),
    *("task", "step", "steps", "tick", "block", "core", "program", "programs", "LOG2E"),
}
_FOR_RANGES = {
    *("confine", "find_sequence", "find_block", "paged_length", "sequence_begin", "sequence_length", "sequence_row"),
    *("in_sequence", "first_piece", "counted", "ends_task", "offset"),
    *(f"{name}_{delay}" for name in ("turn", "block") for delay in range(MAX_DEPTH)),
}
_FOR_PAGES = {"piece", "piece_base", "piece_data", "piece_page", "piece_rows"}
# In `sizes.py`, where the static sizes are parameters.
_OF_RULES = {
    *("block", "dict", "enough_warps", "fits", "power_of_two", "prefetch", "tile", "two_powers", "warps"),
    *("itemsize", "shared_bytes", "vector_cores", "num_warps", "num_stages", "per_core"),
}


def reserved_names(plan: Plan, arguments: Sequence[str]) -> set[str]:
    """Those that no value may have. A value gives way by itself, but an axis, a size or a parameter cannot."""
    kernel, own = plan.kernel, _own_names(plan)
    walked = {f"{walk.axis.name}_start" if walk.blocked else walk.axis.name for walk in kernel.walks}
    lists = {names.pointer(param) for param in kernel.params if param.listed}
    taken = [*own, *walked, *lists, *arguments]
    for axis in (walk.axis for walk in kernel.walks if not walk.blocked):
        if axis.name in own | {"tasks", "members", "teams"}:
            _refuse(axis, axis.name)
    for axis in plan.family.axes:
        if taken.count(names.extent(axis)) > 1 or (not axis.dynamic and axis.extent in _OF_RULES):
            _refuse(axis, axis.extent)
    for param in kernel.params:
        spelled = names.pointers(param) if param.axes and not param.listed else []
        spelled += [names.switch(param)] * param.is_switch
        spelled += [names.scalar(param)] * (param.role in (Role.SCALAR, Role.INTEGER))
        for name in spelled:
            if taken.count(name) > 1 or name in (dtype.name.upper() for dtype in plan.family.dtypes):
                raise SpecError(param.where, f"the generated kernel has its own `{name}`: rename `{param.name}`")
    return set(taken)


def check_sizes_are_kept(plan: Plan, body: list[Statement]) -> None:
    """A size can also be named like something that is derived from another axis, such as `row_start`."""
    assigned = set(re.findall(r"^\s*(?:for )?(\w+)(?:: tl.constexpr =| =| in) ", statements(body), re.MULTILINE))
    for axis in (axis for axis in plan.family.axes if names.extent(axis) in assigned):
        _refuse(axis, axis.extent)


def _own_names(plan: Plan) -> set[str]:
    axes, own = plan.family.axes, set(_ALWAYS)
    if plan.kernel.windows or any(axis.ragged for axis in axes) or (plan.pipelined and plan.has_cursors):
        own |= _FOR_RANGES
    if any(axis.page for axis in axes):
        own |= _FOR_PAGES
    if plan.whole_tasks or plan.turns > 1:
        own |= {"member", "team", "place"}
    if any("exclusive" in value.op for value in plan.kernel.values()):
        own |= {"cumsum_before", "shifted"}
    if any(value.axes and value.detail is I64 for value in plan.kernel.values()):
        own |= {"difference"}
    if plan.pipelined and plan.has_cursors:
        own |= {"has_steps"}
    if plan.kernel.slide:
        own |= {"formed_once"}
    return own | {f"pick_of_{axis.chunk}" for axis in axes if axis.chunk}


def _refuse(axis: Axis, name: str) -> NoReturn:
    raise SpecError(axis.where, f"the generated code has its own `{name}`: choose another name")
