"""The parts of a result that no task writes, and how they get their value before anything reads them.

They lie outside a window, after the last packed sequence, or under a switch that is not set.
"""

from dataclasses import dataclass

from ..graph import Axis, Family, Kernel, Param, Role, calls_in, first_ragged, switch_test
from ..graph.terms import Guard, Term, holding


@dataclass(frozen=True)
class Packed(Term):
    """A property of how a call holds a ragged axis."""

    axis: Axis
    what: str


@dataclass(frozen=True)
class Allocation:
    result: Param
    how: str  # the device's method
    only_if: Term | None = None  # it is filled, and otherwise left as it comes
    when: Guard = ()  # and unless these hold, it is None


def allocation(family: Family, kernel: Kernel, result: Param) -> Allocation:
    inputs = {param.name: param for param in kernel.inputs}
    written = (holding(switch_test(inputs[name]), holds) for name, holds in kernel.written_when(result)[0])
    when = tuple(written) if result.on_demand else ()
    if result.role is Role.SUM or kernel.leads_in(result):
        return Allocation(result, "zeros", when=when)
    if result in family.read_beyond_window or kernel.is_scattered(result):
        return Allocation(result, "filled", when=when)
    test = _filled_if(family, kernel, result)
    return Allocation(result, "filled" if test else "empty", test, when)


def _filled_if(family: Family, kernel: Kernel, result: Param) -> Term | None:
    """Integers may be bounds, which a task reads before it finds that it lies after the last sequence.

    Nothing reads the gaps between packed pieces, but `torch.library.opcheck` compares all that a forward saves.
    """
    if not (packed := first_ragged(result.axes)) or kernel.ranks or has_tail(kernel, result):
        return None
    if packed.cut and not _is_saved(family, kernel, result):
        return None
    return Packed(packed, "has_tail" if result.dtype.kind == "index" else "packed")


def has_tail(kernel: Kernel, result: Param) -> bool:
    """Whether it is allocated as it comes, so that the rows after the last packed sequence hold anything."""
    packed = first_ragged(result.axes)
    if (
        not packed
        or packed.cut
        or result.role is not Role.OUT
        or result.dtype.kind == "index"
        or kernel.is_scattered(result)
    ):
        return False
    return bool(kernel.rows_of(result) or (kernel.joint and kernel.joint.axis == packed))


def _is_saved(family: Family, kernel: Kernel, result: Param) -> bool:
    return any(
        call.kernel is kernel and (result, name) in call.made
        for operator in family.operators
        for steps in operator.forward.values()
        for name in operator.saved
        for call in calls_in(steps)
    )
