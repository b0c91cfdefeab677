"""A plan as a `@triton.jit` function, with the arguments that its launch must pass."""

from dataclasses import dataclass
from functools import cache

from ..axes import elements
from ..ir import Kernel, Param, Role
from ..schedule.plan import Plan
from ..schedule.rule import CUBE_GRANULE
from . import names
from .clashes import check_sizes_are_kept, reserved_names
from .fused import Fused
from .overlapping import Overlapping
from .pipelined import Pipelined
from .render import Statement, prune
from .row_by_row import RowByRow


@dataclass(frozen=True)
class Argument:
    name: str  # in the kernel
    passed: str | None  # the expression in the launch function; None if the one before covers it
    constexpr: bool = False
    specialised: bool = True


@dataclass(frozen=True)
class KernelCode:
    plan: Plan
    arguments: list[Argument]
    body: list[Statement]
    uses: set[str]


@cache
def lower(plan: Plan) -> KernelCode:
    arguments = _arguments(plan)
    passable = [argument.name for argument in arguments]
    body = _body(plan, reserved_names(plan, passable))
    uses = prune(body)
    check_sizes_are_kept(plan, body)
    lists = (name for param in plan.kernel.params if param.listed for name in names.pointers(param))
    passed = uses.union(lists)  # a list is passed whole or not at all
    return KernelCode(plan, [argument for argument in arguments if argument.name in passed], body, uses)


def _body(plan: Plan, reserved: set[str]) -> list[Statement]:
    sliding = RowByRow if plan.target == "cuda" else Overlapping
    emitter = (Pipelined if plan.pipelined else sliding if plan.kernel.slide else Fused)(plan, reserved)
    tensors = sorted((param for param in plan.kernel.params if param.axes), key=lambda p: p.optional or p.on_demand)
    holders = {param.dtype: names.pointers(param)[0] for param in reversed(tensors)}
    holders = {buffer.dtype: names.ring(buffer) for buffer in plan.buffers} | holders
    for dtype, holder in holders.items():
        if dtype.is_variable:
            emitter.offer(dtype.name.upper(), f"{holder}.dtype.element_ty", constexpr=True)
    body = emitter.body()
    return _body(plan, reserved | emitter.clashes) if emitter.clashes else body


def _pointers(kernel: Kernel, param: Param) -> list[Argument]:
    first, *rest = names.pointers(param)
    passed = f"*chunk.of({param.name})" if param.listed else param.name
    if kernel.chain and param in kernel.fetched():
        passed = f"device.or_stand_in({param.name}, {names.torch_type(param.dtype)})"
    return [Argument(first, passed), *(Argument(name, None) for name in rest)]


def _arguments(plan: Plan) -> list[Argument]:
    kernel, family = plan.kernel, plan.family
    ragged = [(axis.name, names.packing(axis)) for axis in family.axes if axis.ragged]
    paged = [axis for axis in family.axes if axis.page]
    tensors = [param for param in kernel.params if param.axes]
    cuts = [kernel.cut.cut] if kernel.cut and kernel.cut.cut and plan.target == "cuda" else []
    # On a GPU, most of a short task goes on addresses unless the distance between a piece's rows is a constant.
    later = (param.axes[param.axes.index(whole) + 1 :] for whole, _ in cuts for param in tensors if whole in param.axes)
    pitch = {*(whole for whole, _ in cuts), *(axis for axes in later for axis in elements(axes))}
    arguments = [
        *(argument for param in (*tensors, *kernel.states().values()) for argument in _pointers(kernel, param)),
        *(Argument(f"{name}_ends_ptr", f"{packing}.ends") for name, packing in ragged),
        *(Argument(f"{axis.name}_pages_ptr", f"{names.packing(axis)}.table") for axis in paged),
        *(Argument(names.ring(buffer), names.ring(buffer)) for buffer in plan.buffers),
        *(Argument(names.scalar(param), param.name) for param in kernel.params if param.role is Role.SCALAR),
        *(Argument(names.scalar(p), p.name, specialised=False) for p in kernel.params if p.role is Role.INTEGER),
        *(Argument(name, name, specialised=False) for name in ("tasks", "members", "teams")),
        *(
            Argument(axis.extent, f"problem.{axis.extent}", (fixed := axis in pitch and not axis.ragged), fixed)
            for axis in family.axes
            if axis.dynamic
        ),
        *(Argument(f"{name}_origin", f"{packing}.origin", specialised=False) for name, packing in ragged),
        *(Argument(f"{axis.name}_pages", f"{names.packing(axis)}.pages", specialised=False) for axis in paged),
        *(
            Argument(f"chunk_{part}", f"chunk.{part}", specialised=False)
            for part in ("start", "size")
            if kernel.chunked
        ),
        *(
            Argument(
                names.stride(param, axis),
                f"{param.name}{'[chunk.start]' * param.listed}.stride({position})",
                axis in pitch and bool(axis.ragged),
            )
            for param in tensors
            for position, axis in enumerate(names.strided_axes(family, kernel, param))
        ),
        *(Argument(names.extent(axis), f"problem.{axis.extent}", True) for axis in family.axes if not axis.dynamic),
        *(
            Argument(names.switch(param), param.name + " is not None" * param.optional, True)
            for param in kernel.params
            if param.is_switch
        ),
        *(Argument(names.paged(axis), f"{names.packing(axis)}.table is not None", True) for axis in paged),
        *(
            Argument(f"{axis.name.upper()}_PIECE", f"math.gcd({names.size([axis.page])}, {CUBE_GRANULE})", True)
            for axis in paged
            if axis.page
        ),
        *(Argument(knob.name.upper(), f"size.{knob.name}", True) for knob in plan.knobs),
        Argument("STAGES", "size.num_stages", True),
        Argument("VECTOR_CORES", "device.vector_cores", True),
        Argument("ATOMIC_SHARE", "device.atomic_share", True),
        *(
            Argument(
                "ALL_FILLED",
                f"not {names.packing(whole)}.packed and {names.size([whole])} % {names.size([rows])} == 0",
                True,
            )
            for whole, rows in cuts
        ),
    ]
    return sorted(arguments, key=lambda argument: argument.constexpr)
