"""Rules that a whole kernel must obey on any target. Each guards against a result that is silently wrong."""

from itertools import combinations

from ..errors import SpecError
from ..graph import (
    UNIT,
    Axis,
    Kernel,
    Param,
    Phase,
    Role,
    Store,
    Value,
    Walk,
    added_product,
    cone,
    ops,
    optional_inputs,
)
from ..graph.moving import check_moving
from .expressions import axis_names
from .slides import check_slide
from .updates import check_updates, reached


def check_kernel(kernel: Kernel, engines: bool = True) -> None:
    """Without `engines`, its products are yet to get stages of their own."""
    if not (kernel.results or kernel.updated):
        raise SpecError(kernel.where, "a kernel needs an `Out`, an `InOut` or a `Sum`")
    for param in kernel.updated:
        _check_written(param, kernel.stores_to(param))
    for param in kernel.results:
        _check_written(param, kernel.stores_to(param))
        if len(kernel.written_when(param)) > 1:
            raise SpecError(param.where, f"`{param.name}` must be written under one condition, or under every one")
    for carry in kernel.carries:
        if needed := optional_inputs(carry.update) | optional_inputs(carry.initial):
            raise SpecError(
                carry.where,
                f"a carried value cannot depend on `{min(needed)}`, which is optional: use `if`",
            )
    if kernel.slide and kernel.limits:
        raise SpecError(kernel.where, "a kernel that slides has no limit")
    check_slide(kernel)
    _check_lists(kernel)
    _check_walks(kernel)
    _check_cut(kernel)
    _check_windows(kernel)
    added = [value.args[1] for value in kernel.values if added_product(value)]
    for value in kernel.values:
        if engines:
            _check_engine(kernel, value, added)
        if any(walk.axis in value.renamed and not walk.axis.dynamic for walk in kernel.walks):
            raise SpecError(value.where, "a static axis that the kernel walks cannot be renamed: hold it whole")
        if value.op in (ops.GATHER, ops.FETCH) and kernel.is_ranged(value.axes[-1]):
            raise SpecError(value.where, "a gather reads whole rows, so their axis can have no window")
        if value.op is ops.CUMSUM and Walk(value.axis.leader, blocked=True) in kernel.walks:
            raise SpecError(
                value.where, f"a running sum needs all of `{value.axis.name}`, which is walked in blocks: `cut` it"
            )
        narrow = value.rounding
        if narrow and narrow.is_variable and narrow not in (param.dtype for param in kernel.params):
            raise SpecError(value.where, f"no tensor of this kernel has the type `{narrow.name}`")
    for store in kernel.stores:
        _check_store(kernel, store)
        _check_partial_sums(kernel, store)
    check_updates(kernel)
    for axis in kernel.lane_axes():
        if axis.dynamic and Walk(axis.leader, blocked=True) not in kernel.walks and axis not in kernel.limits:
            raise SpecError(
                kernel.where,
                f"`{axis.leader.name}` has a run-time size, so the tasks or the loop must walk it, as plain maths does",
            )


def _check_written(param: Param, stores: list[Store]) -> None:
    if not stores:
        raise SpecError(param.where, f"`{param.name}` is never written: assign it in a stage, or remove it")
    if param.role is Role.SUM:
        return
    for first, second in combinations(stores, 2):
        parts = {first.param.part_name, second.param.part_name}
        exclusive = any((name, not holds) in second.when for name, holds in first.when)
        if not exclusive and (len(parts) == 1 or None in parts):
            raise SpecError(second.where, f"`{param.name}` is written twice: assign it once, or make it a `Sum`")
    for store in stores if param.is_result else ():
        written = {other.param.part_name for other in stores if set(other.when) <= set(store.when)}
        for parts_of in (dict(axis.parts) for axis in param.axes):
            if store.param.part_name in parts_of and (missing := parts_of.keys() - written):
                raise SpecError(store.where, f"the part `{param.name}.{min(missing)}` is not written along with this")


def _check_lists(kernel: Kernel) -> None:
    for param in kernel.params:
        if param.listed and (kernel.loop != [Walk(param.axes[0], blocked=False)] or kernel.loop[0].backwards):
            raise SpecError(
                param.where, f"a kernel that takes this list needs the loop `for _ in {param.axes[0].name}:`"
            )
    for state in kernel.states().values():
        if any(state.name == param.name for param in kernel.params):
            raise SpecError(state.where, f"the name `{state.name}` is needed for this value between launches")
    for carry in kernel.carries if kernel.list_axis else ():
        for walk in kernel.tasks:
            if walk.blocked and walk.axis not in carry.axes:
                raise SpecError(
                    carry.where, f"to pass between launches, `{carry.name}` needs the axis `{walk.axis.name}`"
                )


def _check_walks(kernel: Kernel) -> None:
    used = [axis for param in kernel.params for axis in param.axes]
    used += [value.axis for value in kernel.values if value.op is ops.LENGTH]
    for axis in (
        *used,
        *kernel.windows,
        *kernel.limits,
        *(walk.axis for walk in kernel.walks),
        *(kernel.chain or UNIT).links,
    ):
        if axis.ragged and kernel.tasks[:1] != [Walk(axis.ragged, blocked=False)]:
            raise SpecError(kernel.where, f"`{axis.name}` is ragged, so `tasks` must begin with `{axis.ragged.name}`")
    for walk in kernel.walks:
        if walk.axis.links and (kernel.loop != [Walk(walk.axis, blocked=True)] or walk.backwards):
            raise SpecError(kernel.where, f"a chain is walked by the loop `for _ in blocks({walk.axis.name}):`")
        if kernel.chain and walk.axis in kernel.chain.links:
            raise SpecError(kernel.where, f"the loop's chain already walks `{walk.axis.name}`")
        single = not (walk.blocked or walk in kernel.loop)
        if walk.axis.ragged and not walk.axis.cut and (walk.backwards if walk == kernel.joint else single):
            raise SpecError(
                kernel.where,
                f"walk `{walk.axis.name}` in blocks, in the loop, or forwards directly after its sequences in `tasks`",
            )


def _check_cut(kernel: Kernel) -> None:
    for axis in (axis for param in kernel.params for axis in param.axes if axis.cut and axis != kernel.cut):
        raise SpecError(kernel.where, f"a tensor has the pieces `{axis.name}`, so the tasks or the loop must walk them")
    if not (pieces := kernel.cut) or not pieces.cut:
        return
    (whole, rows), (walk,) = pieces.cut, (walk for walk in kernel.walks if walk.axis == pieces)
    if walk.blocked or not (kernel.loop == [walk] or (kernel.joint == walk and not walk.backwards)):
        problem = f"walk `{pieces.name}` one at a time: as the whole loop, or directly after its sequences in `tasks`"
        raise SpecError(kernel.where, problem)
    others = [other for other in kernel.walks if other is not walk]
    if any(other.axis in (whole, rows) or other.axis.cut or whole in other.axis.links for other in others):
        problem = f"a kernel that walks `{pieces.name}` walks neither `{whole.name}`, `{rows.name}` nor other pieces"
        raise SpecError(kernel.where, problem)
    for param in (param for param in kernel.params if whole in param.axes and {rows, pieces} & {*param.axes}):
        raise SpecError(
            param.where, f"`{whole.name}` stands for `{pieces.name}` and `{rows.name}` here: leave those out"
        )
    for store in (store for store in kernel.stores if store.live and whole in store.param.axes):
        raise SpecError(store.where, f"`{whole.name}` is cut here, so nothing can be scattered along it")


def _check_windows(kernel: Kernel) -> None:
    stepped = [walk.axis for walk in kernel.loop]
    for axis, window in kernel.windows.items():
        if axis in kernel.limits and (window.inside or window.first.axes or window.end.axes):
            raise SpecError(window.where, f"`{axis.name}` has a limit, so the bounds of its window are single numbers")
        if axis in kernel.lane_axes() and Walk(axis, blocked=True) not in kernel.walks and axis not in kernel.limits:
            raise SpecError(window.where, f"`{axis.name}` has a window, so the tasks or the loop must walk its blocks")
        if Walk(axis, blocked=False) in kernel.loop and (window.inside or window.first.axes or window.end.axes):
            raise SpecError(window.where, f"the loop takes single elements of `{axis.name}`, so bounds are single too")
        if window.picks and window.picks.dtype != kernel.picks()[0].dtype:
            raise SpecError(window.where, "the lists of a chain have one type")
        if window.inside:
            check_moving(kernel, axis, window)
        if not (window.first.axes or window.end.axes):
            continue
        # The hull depends on the size of a block, so nothing may depend on how far it reaches.
        crossing = [v.where for v in kernel.values if v.op in (ops.DOT, ops.WITHIN, *ops.REDUCTIONS) and v.axis == axis]
        crossing += [store.where for store in kernel.stores if store.param.role is Role.SUM]
        if crossing or Walk(axis, blocked=True) not in kernel.walks or (kernel.carries and axis in stepped):
            raise SpecError(
                (*crossing, window.where)[0],
                f"the window of `{axis.name}` varies within a block: walk its blocks, and add nothing along it",
            )


def _check_engine(kernel: Kernel, value: Value, added: list[Value]) -> None:
    if (stage := kernel.stage_of(value)) is None:
        return
    if stage.engine == "vector" and value.op is ops.DOT:
        raise SpecError(value.where, "a `dot` runs on the cube: move it to a cube stage")
    sources = [operand.source for operand in value.args]
    products = [
        each.op in (ops.DOT, ops.ADD, ops.SUM, ops.SWITCH) and kernel.stage_of(each) == stage for each in sources
    ]
    if (value.op is ops.RENAME and not any(products)) or kernel.summed_product(value):
        return
    if stage.engine == "cube" and value.op is ops.DOT and any(products):
        raise SpecError(value.where, "a product cannot feed another in the same stage: start a new cube stage")
    if stage.engine == "cube" and value.op is not ops.DOT and value not in added:
        same_axes = len({frozenset(operand.axes) for operand in value.args}) == 1
        if not added_product(value) or not all(products) or not same_axes or kernel.summed_product(value.args[0]):
            raise SpecError(value.where, "the cube forms only `dot(...) + dot(...) + ...`: move this to a vector stage")


def _check_store(kernel: Kernel, store: Store) -> None:
    param, in_loop = store.param, store.stage.phase is Phase.LOOP
    for name in sorted(set().union(*map(optional_inputs, store.needs))):
        if (name, True) not in store.when:
            raise SpecError(store.where, f"this needs `{name}`, which is optional: write it under `if {name}:`")
    if any(axis.leader != axis for axis in param.axes):
        raise SpecError(store.where, "the twin of a dynamic axis spans one block, so no result can have it")
    if kernel.leads_in(param):
        return
    if not set(store.value.axes) <= set(lanes := kernel.store_axes(store)):
        raise SpecError(
            store.where,
            f"a task writes {axis_names(lanes)} of `{param.name}`, and this has {axis_names(store.value.axes)}: "
            f"reduce over the others, or add them to the type of `{param.name}`",
        )
    if store.stage.engine == "cube" and (
        store.tests or kernel.stage_of(store.value) != store.stage or param.role is not Role.OUT
    ):
        raise SpecError(
            store.where, "the cube writes only its own products, and only to an `Out`: move this to a vector stage"
        )
    for walk in kernel.loop:
        if walk.axis in kernel.walked_by_tensor(param) - {each.axis for each in store.at} and not in_loop:
            raise SpecError(store.where, f"`{param.name}` has the loop's axis `{walk.axis.name}`: write it in the loop")
    if store.live and kernel.is_ranged(lanes[-1]):
        raise SpecError(store.where, "a scatter adds whole rows, so their axis can have no window")
    covered = {*reached(kernel, param, store.at), kernel.slide and kernel.slide.step}
    covered |= {window.among for axis, window in kernel.windows.items() if axis in covered}
    for walk in kernel.walks if in_loop and not store.at else kernel.tasks:
        if walk.axis not in covered and store.at:
            problem = f"neither `{param.name}` nor its index changes along `{walk.axis.name}`"
            raise SpecError(store.where, f"{problem}, so those tasks would all write the same place")
        if walk.axis not in covered and param.role is not Role.SUM:
            raise SpecError(
                store.where,
                f"`{param.name}` has no axis `{walk.axis.name}`, so each step along it would overwrite the last: "
                "give it that axis, or make it a `Sum`",
            )


def _takes_diagonal(value: Value) -> bool:
    match value:
        case Value(ops.SUM, (Value(ops.WHERE, (Value(ops.EQ, sides), _, Value(ops.CONSTANT, number=0.0))),)):
            return {side.axis for side in sides if side.op is ops.POSITION} == {value.axis, value.axis.leader}
    return False


def _check_partial_sums(kernel: Kernel, store: Store) -> None:
    """A task or a step holds one block of an axis. Its sum over that axis is a part, which may only be added up."""
    walks = kernel.walks if store.stage.phase is Phase.LOOP else kernel.tasks
    blocked = {walk.axis for walk in walks if walk.blocked}
    for value in cone([store.value]):
        if value.reduces and value.axis.leader != value.axis and not _takes_diagonal(value):
            twin, origin = value.axis.name, value.axis.leader.name
            raise SpecError(
                value.where,
                f"`{twin}` spans one block, so the only reduction over it is the diagonal: "
                f"sum(where(position({origin}) == position({twin}), x, 0.0), over={twin})",
            )

    def partial(value: Value) -> set[Axis]:
        return {part.axis for part in cone([value]) if part.reduces} & blocked

    for value in cone(store.needs):
        parts = [partial(operand) for operand in value.args]
        linear = {
            ops.ADD: len(parts) == 2 and parts[0] == parts[1] or any(operand.op is ops.CARRY for operand in value.args),
            **dict.fromkeys((ops.SUB, ops.SWITCH), len(parts) == 2 and parts[0] == parts[1]),
            ops.MUL: not all(parts),
            ops.DIV: len(parts) == 2 and not parts[1],
            ops.DOT: not all(parts),
            **dict.fromkeys((ops.NEG, ops.COPY, ops.SUM, ops.CARRY), True),
        }
        if (axes := partial(value)) and (store.param.role is not Role.SUM or not linear.get(value.op)):
            name = min(axis.name for axis in axes)
            holder, remedy = "a task", "walk that axis in the loop"
            if any(walk.axis.name == name for walk in kernel.loop):
                holder, remedy = "a step of the loop", "carry it and write after the loop, or hold the axis whole"
            raise SpecError(
                value.where,
                f"{holder} holds one block of `{name}`, so a reduction over it can only be added to a `Sum`: "
                f"to do more with it, {remedy}",
            )
    covered = {*kernel.walked_by_tensor(store.param), *store.value.axes, *kernel.store_axes(store)}
    if not kernel.leads_in(store.param) and (repeated := blocked - covered - partial(store.value)):
        name = min(axis.name for axis in repeated)
        raise SpecError(
            store.where,
            f"this would be added once for each block of `{name}`: sum it over that axis, or add it in another kernel",
        )
