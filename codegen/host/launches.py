"""The function that allocates a kernel's results and rings, and launches it on the device's target."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..graph import Axis, Family, Kernel, Param, Role, Walk, ops
from ..lower.signature import strided_axes
from ..schedule.order import order_of
from ..schedule.plan import MAX_DYNAMIC_BLOCK, Plan
from ..tile import Function
from .unwritten import Allocation, allocation


@dataclass(frozen=True)
class View:
    """An input, made dense from the first axis whose stride is not passed."""

    param: Param
    strided: tuple[Axis, ...]
    rows: int | Axis | None = None  # that a tile spans of a strided axis
    along: int | None = None  # which one, unless it is the last


@dataclass(frozen=True)
class Launcher:
    kernel: Kernel
    views: dict[str, View]
    gathered: dict[Param, Axis]  # the inputs that are read by index. With no rows, they give way to one that has one.
    allocations: list[Allocation]
    in_chunks: bool  # a caller may then pass the results
    functions: Mapping[Plan, Function]

    order = staticmethod(order_of)

    @property
    def adds(self) -> bool:
        return any(result.role is Role.SUM for result in self.kernel.results)

    @staticmethod
    def copied(plan: Plan) -> list[str]:
        """The inputs that warp groups copy to shared memory."""
        rings = (ring for ring in plan.rings if plan.group_of(ring.writer).copies)
        return list(dict.fromkeys(tensor.whole.name for ring in rings for tensor in ring.value.tensors))


def launcher(family: Family, kernel: Kernel, functions: Mapping[Plan, Function]) -> Launcher:
    return Launcher(
        kernel,
        {param.name: view(family, kernel, param) for param in kernel.inputs if param.axes and not kernel.ranks},
        {
            value.param: value.args[0].axis
            for value in kernel.values
            if value.op is ops.GATHER and value.args[0].axis != value.param.axes[-1]
        },
        [allocation(family, kernel, result) for result in kernel.results],
        bool(family.chunks_of(kernel)),
        functions,
    )


def view(family: Family, kernel: Kernel, param: Param) -> View:
    axes = strided_axes(family, kernel, param)
    if axes and (param.listed or kernel.slide) and Walk(axes[-1], blocked=True) in kernel.walks:
        limits = (each.blocks[axes[-1]].limit for each in family.schedules if each.kernel is kernel)
        return View(param, axes, max(limit or MAX_DYNAMIC_BLOCK for limit in limits))
    for whole, rows in kernel.rows_of(param).items():
        if whole in axes:
            return View(param, axes, rows, axes.index(whole))
    return View(param, axes)
