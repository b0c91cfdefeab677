"""All that a launch can pass to a kernel. Each parameter is a fact of the outermost scope, under its key."""

from collections.abc import Hashable, Iterator

from ..graph import BOOL, F32, I32, I64, Axis, Family, Kernel, Param, Role, elements, ops
from ..schedule.order import order_of
from ..schedule.plan import Plan
from ..tile import Parameter, Symbol, Type

INTEGER, SIZE, SWITCH = Type(I32), Type(I32, constant=True), Type(BOOL, constant=True)


def size_name(axis: Axis) -> str:
    return axis.extent if axis.dynamic else axis.extent.upper()


def strided_axes(family: Family, kernel: Kernel, param: Param) -> tuple[Axis, ...]:
    """The leading axes of an input whose strides are passed. The rest must be dense, and are copied if they are not.

    They are those that the kernel reaches with 64-bit scalars, in a tensor that may come from the caller.
    """
    if param.whole not in kernel.inputs or param.optional or param in kernel.fetched():
        return ()
    param = param.whole
    if not family.may_be_given(kernel, param):
        return ()
    uses = [value for value in kernel.values if any(tensor.whole == param for tensor in value.tensors)]
    lanes = {axis for value in uses for axis in value.axes}
    lanes |= {axis for store in kernel.stores_to(param) for axis in kernel.store_axes(store)}
    looked_up = [*(value.args for value in uses if value.op is ops.LOOKUP), *(s.at for s in kernel.stores_to(param))]
    lanes |= {each.axis for at in looked_up for each in at if each.axes and each.axis == param.axes[-1]}
    count = next((index for index, axis in enumerate(param.axes) if axis in lanes or axis.parts), len(param.axes))
    if param.listed and count < len(param.axes) - 1 and param.axes[count].dynamic:
        count += 1  # copies of a list's tensors would take memory that grows with its length
    elif kernel.slide and param.axes[count : count + 1] == (kernel.slide.axis,):
        count += 1  # it is often a slice of a wider tensor
    # An Ascend core reads every argument as it starts, which is much of a short kernel's time.
    indexed = [each.axis for at in looked_up for each in at]
    stepped = [walk.axis for walk in kernel.loop if walk.axis.ragged and not (walk.blocked or walk.axis.cut)]
    last = max((at for at, axis in enumerate(param.axes) if axis in (*indexed, *stepped)), default=count)
    return param.axes[param.listed : min(count, last + 1)]


def _parameter(name: str, kind: Type, key: tuple[str, Hashable], role: str = "", **how: bool) -> Parameter:
    return Parameter(Symbol(name, kind), role or key[0], key=key, **how)


def parameters(plan: Plan) -> list[Parameter]:
    """Those that are known at compile time come last."""
    found = [*_pointers(plan), *_numbers(plan), *_constants(plan)]
    return sorted(found, key=lambda each: each.symbol.type.constant)


def _pointers(plan: Plan) -> Iterator[Parameter]:
    kernel, axes, bounds = plan.kernel, plan.family.axes, Type(I32, pointer=True)
    for param in (*(param for param in kernel.params if param.axes), *kernel.states().values()):
        pointer, role = (
            Type(param.dtype, pointer=True),
            "result" if param in (*kernel.results, *kernel.updated) else "input",
        )
        if not param.listed:
            optional = param.optional or param.on_demand
            yield _parameter(f"{param.name}_ptr", pointer, ("tensor", param), role, optional=optional)
        for number in range(param.axes[0].per_launch or 0) if param.listed else ():
            yield _parameter(f"{param.name}_{number}_ptr", pointer, ("member", (param, number)), role)
    yield from (_parameter(f"{axis.name}_ends_ptr", bounds, ("ends", axis)) for axis in axes if axis.ragged)
    yield from (_parameter(f"{axis.name}_pages_ptr", bounds, ("table", axis)) for axis in axes if axis.page)
    if order := order_of(plan):
        yield _parameter("copies_ptr", bounds, ("copies", None), optional=True)
        for param in (each.targets[0] for each in order.logged):
            yield _parameter(f"{param.name}_places_ptr", bounds, ("places", param), optional=True)
    yield from (_parameter(f"{ring.name}_ring", Type(ring.dtype, pointer=True), ("ring", ring)) for ring in plan.rings)


def _fixed_pitches(plan: Plan) -> set[Axis]:
    """Most of a short task can go on addresses unless the distance between a piece's rows is a constant."""
    if not (plan.kernel.cut and plan.kernel.cut.cut and plan.target.constant_strides):
        return set()
    whole = plan.kernel.cut.cut[0]
    later = (param.axes[param.axes.index(whole) + 1 :] for param in plan.kernel.params if whole in param.axes)
    return {whole, *(axis for axes in later for axis in elements(axes))}


def _numbers(plan: Plan) -> Iterator[Parameter]:
    kernel, axes, fixed = plan.kernel, plan.family.axes, _fixed_pitches(plan)

    def count(name: str, kind: str, subject: Hashable = None) -> Parameter:
        return _parameter(name, INTEGER, (kind, subject), specialised=False)

    for param in (param for param in kernel.params if param.role is Role.SCALAR):
        yield _parameter(param.name, Type(F32), ("scalar", param))
    for param in (param for param in kernel.params if param.role is Role.INTEGER):
        yield _parameter(param.name, Type(I64), ("scalar", param), specialised=False)
    yield from (count(name, name) for name in ("tasks", "members", "teams", "first_task", "log_steps"))
    for axis in (axis for axis in axes if axis.dynamic):
        is_fixed = axis in fixed and not axis.ragged
        yield (
            _parameter(axis.extent, SIZE, ("size", axis.extent))
            if is_fixed
            else count(axis.extent, "size", axis.extent)
        )
    yield from (count(f"{axis.name}_origin", "origin", axis) for axis in axes if axis.ragged)
    yield from (count(f"{axis.name}_pages", "pages", axis) for axis in axes if axis.page)
    yield from (count(f"group_{part}", f"group_{part}") for part in ("start", "size") if kernel.list_axis)
    for param in (param for param in kernel.params if param.axes):
        for axis in strided_axes(plan.family, kernel, param):
            kind = SIZE if axis in fixed and axis.ragged else INTEGER
            yield _parameter(f"{param.name}_{axis.name}_stride", kind, ("stride", (param, axis)))


def _constants(plan: Plan) -> Iterator[Parameter]:
    kernel, axes = plan.kernel, plan.family.axes
    yield from (_parameter(size_name(axis), SIZE, ("size", axis.extent)) for axis in axes if not axis.dynamic)
    for param in (param for param in kernel.params if param.is_switch):
        yield _parameter(f"{'HAS_' * param.optional}{param.name.upper()}", SWITCH, ("switch", param.name))
    yield from (_parameter(f"{axis.name.upper()}_PAGED", SWITCH, ("paged", axis)) for axis in axes if axis.page)
    yield from (_parameter(f"{axis.name.upper()}_RUN", SIZE, ("run", axis)) for axis in axes if axis.page)
    yield from (
        _parameter(each.name.upper(), SWITCH if each.held else SIZE, ("knob", each.name)) for each in plan.knobs
    )
    yield _parameter("STAGES", SIZE, ("knob", "num_stages"))
    yield from (_parameter(name.upper(), SIZE, ("workers", name)) for name in ("warps", "registers") if plan.groups)
    yield from [_parameter("ROOMY", SWITCH, ("knob", "roomy"))] * bool(plan.groups)
    yield _parameter("ORDERED", SWITCH, ("ordered", None))
    yield _parameter("VECTOR_CORES", SIZE, ("vector_cores", None))
    yield _parameter("ATOMIC_SHARE", Type(F32, constant=True), ("atomic_share", None))
    if _fixed_pitches(plan):
        yield _parameter("ALL_FILLED", SWITCH, ("all_filled", None))
