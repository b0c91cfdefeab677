"""A kernel whose stages fuse into one program."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import MappingProxyType

from ..graph import BOOL, F32, I32, Carry, Param, Phase, Stage, Store, Value, cone, optional_inputs
from ..graph import ops as graph
from ..schedule.plan import ordered
from ..tile import Assign, Barrier, Block, Branch, Comment, Expr, Loop, Over, Symbol, Type, ops
from . import residents
from .addresses import address, members
from .arithmetic import filled
from .chains import locate_step
from .context import Context, Tile
from .lanes import copies, open_lanes, shape
from .positions import count, element_type, extent
from .products import operand, operand_key
from .residents import Resident
from .stores import effect_of, run, updates_of
from .tasks import locate_task, visibility
from .values import align, get, key, named, named_here

Sliced = Mapping[Carry, Resident]


def for_each_task(
    cx: Context, work: Callable[[Context], None], tests: Callable[[Context], list[Expr]] = visibility
) -> None:
    inner = cx.nested(sealed=True) if cx.plan.persistent else cx
    task = Symbol("task", Type(I32)) if cx.plan.persistent else cx.define("task", ops.program_id(0))
    locate_task(inner, task)
    inner.branch(visible[0], work) if (visible := tests(inner)) else work(inner)
    if cx.plan.persistent:
        cx.add(Loop(Over.TASKS, task, cx.fact("tasks"), inner.scope.body, ops.program_id(0), ops.num_programs(0)))


def lower_fused(cx: Context) -> None:
    held, walked = cx.plan.schedule.held, [walk.axis for walk in cx.kernel.walks]
    if cx.plan.has_residents:
        cx = replace(cx, span=residents.state_span(cx))
    # What is held across tasks needs its axes taken up outside the loop over them.
    cx = open_lanes(cx, [axis for axis in cx.kernel.lane_axes() if axis.leader not in walked and held])
    _hold(cx, None)
    flushes = {param: residents.hold_sum(cx, param) for param in cx.kernel.params if param in held}
    # These live through all tasks. Made anew for each, they would be copies of a second such tile, of zeros.
    sliced = {
        carry: residents.new_resident(cx, carry.name, carry.axes)
        for carry in _carries(cx)
        if cx.plan.is_sliced(carry.axes)
    }
    for resident in sliced.values():
        residents.declare(cx, resident)
    for_each_task(cx, partial(_work, sliced=sliced))
    for param in (each for each in held if isinstance(each, Param)):
        flushes[param]()


def _carries(cx: Context) -> list[Carry]:
    return [carry for carry in cx.kernel.carries if carry.update in cx.unit.values and cx.unit.owns(carry.update)]


def _hold(cx: Context, level: Phase | None, ahead: Mapping[Value, Resident] | None = None) -> None:
    """Take up the values that change with each step of the loop, with each task (BEFORE), or never (None)."""
    stepped = {walk.axis for walk in cx.kernel.loop}
    for held in (value for value in cx.unit.values if value in cx.plan.schedule.held):
        axes = cx.kernel.walked_by(held)
        if level is (Phase.LOOP if axes & stepped else Phase.BEFORE if axes else None):
            residents.hold_value(cx, held, (ahead or {}).get(held))


def _work(cx: Context, sliced: Sliced) -> None:
    kernel, stepped, taken = cx.kernel, [walk.axis for walk in cx.kernel.loop], dict(cx.lanes)
    cx = open_lanes(cx, [axis for axis in kernel.lane_axes() if axis.leader not in stepped and axis not in taken])
    _hold(cx, Phase.BEFORE)
    if not kernel.list_axis:
        write_results(cx, Phase.BEFORE)
        if stepped:
            _loop(cx, ops.product(count(cx, walk) for walk in kernel.loop), sliced)
            write_results(cx, Phase.AFTER)
        return
    start, size, length = cx.fact("group_start"), cx.fact("group_size"), extent(cx, kernel.list_axis)
    cx.branch(start.equals(0), partial(write_results, phase=Phase.BEFORE))
    _loop(cx, size, sliced)
    cx.branch((start + size).equals(length), partial(write_results, phase=Phase.AFTER))
    cx.branch(start + size < length, _hand_to_next_launch)


def _hand_to_next_launch(cx: Context) -> None:
    if _carries(cx) and cx.plan.target.has_warps:
        cx.add(Barrier("every warp has read the state that this replaces"))
    states, staging = cx.kernel.states(), cx.kernel.staging
    stores = [Store(states[each], each.update, staging[each.update], each.where) for each in _carries(cx)]
    run(cx, [effect_of(cx, store) for store in stores])


def write_results(cx: Context, phase: Phase, needed_later: Sequence[Value] = ()) -> None:
    own = [store for store in cx.unit.stores if store.stage.phase is phase]
    needs_old = cx.kernel.old_values([*(each for store in own for each in store.needs), *needed_later], carried=False)
    updates = [store for store in own if store.param.in_place and needs_old]
    stores = [store for store in own if store not in updates]
    while stores:
        done = next(n for n in range(1, len(stores) + 1) if _can_pause(cx, stores[:n], stores[n:]))
        now, stores = stores[:done], stores[done:]
        later = [store.value for store in stores]
        turn = replace(cx, postponed=frozenset(cone(later)) - set(cone(store.value for store in now)))
        run(turn, [effect_of(cx, store) for store in now], [*needed_later, *later, *(each.value for each in updates)])
        _hand_on(turn, now[-1].stage, later)
    run(cx, updates_of(cx, updates, needed_later), needed_later)


def _can_pause(cx: Context, done: Sequence[Store], rest: Sequence[Store]) -> bool:
    """Over pieces, stages are finished one by one so that little stays in registers, unless they share tiles."""
    if not rest:
        return True
    stage, stage_of, users = done[-1].stage, cx.kernel.stage_of, cone(store.value for store in rest)
    taken = (each for user in users if stage_of(user) != stage for each in user.args if stage_of(each) == stage)
    ends_stage = bool(cx.kernel.cut) and rest[0].stage != stage
    return ends_stage and not any(cx.plan.is_sliced(value.axes) for value in taken)


def _hand_on(cx: Context, stage: Stage, later: Sequence[Value]) -> None:
    """Form what later stages take from this one, where that is smaller than what it is formed from."""
    kernel = cx.kernel
    for user in (user for user in cone(later) if kernel.stage_of(user) != stage):
        for value in user.args:
            if kernel.stage_of(value.source) != stage or optional_inputs(value) or cx.plan.is_sliced(value.axes):
                continue
            if user.op is graph.DOT:
                operand(cx, value, user)
            elif len(value.axes) == 1 and kernel.name_of(value):
                get(cx, value)


def _loop(cx: Context, steps: Expr, sliced: Sliced) -> None:
    for loop in steps_of(cx, steps, sliced):
        _detach(loop)
        write_results(loop, Phase.LOOP, [carry.update for carry in _carries(cx)])


def steps_of(cx: Context, steps: Expr, sliced: Sliced = MappingProxyType({})) -> Iterator[Context]:
    """Opens the kernel's loop, and once its body is there, updates what it carries."""
    kernel, carries = cx.kernel, _carries(cx)
    residents.assign(cx, {resident: partial(_start, carry=carry) for carry, resident in sliced.items()})
    variables = {
        (carry, key(copy, carry.update)): _start(copy, carry)
        for carry in carries
        if carry not in sliced
        for copy in copies(cx, carry.axes)
    }

    def give(inner: Context, value: Value, carry: Carry) -> None:
        """From here on, a value is what the carried variable holds."""
        if carry in sliced:
            residents.give(inner, value, sliced[carry])
        for copy in copies(inner, carry.axes) if carry not in sliced else ():
            copy.remember(key(copy, value), replace(variables[carry, key(copy, carry.update)], scope=inner.scope))

    ahead = {held: residents.held_resident(cx, held, "next") for held in cx.plan.read_ahead}
    for held, resident in ahead.items():
        cx.branch(resident.switch, partial(residents.read_ahead, held=held, ahead=resident, step=None))
    loop, step = cx.nested().in_loop(), Symbol("step", Type(I32))
    loop.scope.facts["step", None] = step
    locate_step(loop, step)
    for param in (param for param in kernel.params if param.listed):
        loop.scope.facts["tensor", param] = loop.define(f"{param.name}_ptr", ops.pick(step, *members(cx, param)))
    blocked = [walk.axis for walk in kernel.loop if walk.blocked]
    loop = open_lanes(
        loop, blocked + [axis for axis in kernel.lane_axes() if axis.leader in blocked and axis not in blocked]
    )
    for value in (value for value in cx.unit.values if value.carried):
        give(loop, value, value.carry)
    _hold(loop, Phase.LOOP, ahead)
    yield loop
    _update(loop, variables, sliced)
    stages = cx.fact("knob", "num_stages") if cx.plan.prefetches else None
    cx.add(Loop(Over.STEPS, step, steps, loop.scope.body, stages=stages))
    for carry in carries:
        give(cx, carry.update, carry)


def _start(cx: Context, carry: Carry) -> Tile:
    """A variable with the initial value or, in a list's later group, the one that the launch before has left."""
    axes, initial = ordered(cx.plan, carry.axes), carry.initial
    if not (state := cx.kernel.states().get(carry)):
        return named_here(cx, filled(cx, initial, axes), carry.name)
    start = cx.fact("group_start")
    if not axes:
        left = Tile(ops.load(address(cx, state, ())), (), F32, cx.scope)
        return cx.either(carry.name, start.equals(0), partial(filled, value=initial, axes=()), lambda _: left)
    # Workaround `start_without_branch`: after an `if`, a tile may share its room with a load in the loop.
    if initial.op is graph.CONSTANT:
        return named_here(cx, align(cx, residents.read_if(cx, start > 0, state, initial.number), axes), carry.name)
    first, left = filled(cx, initial, axes), align(cx, residents.read_if(cx, start > 0, state, 0.0), axes)
    return named_here(cx, left.becomes(ops.where(start.equals(0), first.expr, left.expr)), carry.name)


def _update(cx: Context, variables: Mapping[tuple[Carry, Hashable], Tile], sliced: Sliced) -> None:
    """All at once, and after everything that reads the old values."""
    updates: defaultdict[Expr | None, dict[Symbol, Expr]] = defaultdict(dict)
    for carry in (carry for carry in _carries(cx) if carry not in sliced):
        for copy in copies(cx, carry.axes):
            variable = variables[carry, key(copy, carry.update)]
            updates[copy.copy.guard][variable.variable] = filled(copy, carry.update, variable.axes).expr
    residents.assign(cx, {each: partial(filled, value=carry.update, axes=each.axes) for carry, each in sliced.items()})
    for guard, pairs in updates.items():
        statement = Assign(tuple(pairs), tuple(pairs.values()))
        cx.add(Branch(guard, [statement]) if guard else statement)


def _detach(cx: Context) -> None:
    """Compute the detached stages under a condition that always holds.

    When one product feeds another, Triton gives each warp group all of the first. A branch hides the chain.
    """
    kernel, detached = cx.kernel, cx.plan.schedule.detached
    inside = [value for value in cx.unit.values if (stage := kernel.stage_of(value)) and stage.name in detached]
    if not inside:
        return
    outside = [value for value in cx.unit.values if value not in inside]
    for value in cone(inside, lambda value: value not in inside):
        for copy in copies(cx, value.axes) if value not in inside else ():
            get(copy, value)
    needed = [each for user in outside if user.op is not graph.DOT for each in user.args]
    needed += [carry.update for carry in kernel.carries] + [store.value for store in cx.unit.stores]
    inner, exports = cx.nested(sealed=True), {}
    for value in (value for value in inside if value in needed):
        tile = get(inner, value)
        exports[key(cx, value)] = tile if isinstance(tile.expr, Symbol) else named(inner, tile, value.op.name, value)
    for user in (user for user in outside if user.op is graph.DOT):
        exports |= {operand_key(cx, each, user): operand(inner, each, user) for each in user.args if each in inside}
    otherwise: Block = []
    for kept, tile in exports.items():
        cx.scope.tiles[kept] = replace(tile, scope=cx.scope)
        if tile.scope is inner.scope:
            kind = element_type(cx, BOOL if tile.dtype.kind == "bool" else tile.dtype)
            otherwise.append(Assign((tile.variable,), (ops.zeros(shape(cx, tile.axes), kind),)))
    cx.add(
        Comment("Always true. The branch makes Triton share the first product among the warps instead of repeating it.")
    )
    cx.add(Branch(cx.fact("tasks") > 0, inner.scope.body, otherwise))
