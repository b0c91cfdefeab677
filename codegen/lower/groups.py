"""A kernel whose stages run side by side as warp groups. Each is lowered like a fused kernel, with flags between."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from ..graph import Phase, Value, cone, optional_inputs
from ..graph import ops as graph
from ..schedule.plan import Flag, Group, Read, Ring, Unit
from ..tile import (
    Apply,
    Assign,
    Block,
    Branch,
    Comment,
    Expr,
    Perform,
    Stage,
    Statement,
    Together,
    defined_in,
    expanded,
    ops,
    read_in,
)
from ..tile import statements_in as nested_in
from ..tile.verify import InvalidIR
from . import slots
from .arithmetic import filled
from .context import Context
from .fused import for_each_task, steps_of, write_results
from .lanes import copies, open_lanes
from .loops import in_parts
from .padding import with_identity
from .positions import count
from .stores import Effect, run
from .values import compute, convert, get, key, renamed

COPYING_THREADS = 128


def lower_groups(cx: Context) -> None:
    plan = cx.plan
    cx.add(Comment("Rings in shared memory, and the flags that say when their slots are ready or free."))
    for ring in plan.rings:
        slots.allocate(cx, ring)
    for flag in plan.flags:
        arrivals = COPYING_THREADS if plan.group_of(flag.sender).copies else 1
        used = _condition(cx, flag) if cx.needs("no_idle_barriers") else None
        cx.scope.facts["flag", flag] = cx.define("_".join(plan.meaning(flag)), ops.new_flag(arrivals, USED=used))
    stages: Block = []
    for group in plan.launched_groups:
        inner = replace(cx, unit=group.whole).nested(sealed=True)
        taken = (value for value in group.whole.values if _is_received(inner, value))
        inner.scope.sources |= {value: partial(slots.received, value=value) for value in taken}
        inner.state("turn", None, 0)
        inner.state("steps_taken", None, 0)
        for_each_task(inner, partial(_task, group=group))
        stages.append(Stage(group.whole.name, "group", inner.scope.body, _summary(cx, group)))
    workers = cx.fact("workers", "warps"), cx.fact("workers", "registers")
    cx.add(Together(stages, *workers) if len(stages) > 1 else stages[0])


def _is_received(cx: Context, value: Value) -> bool:
    writers = (cx.plan.group_of(ring.writer) for ring in cx.plan.rings if ring.value is value)
    return any(group.whole is not cx.unit and (group.copies or not cx.unit.owns(value)) for group in writers)


def _is_at_hand(cx: Context, value: Value) -> bool:
    """Whether it can be formed outside any loop over tiles, and any branch on a switch."""
    return not (optional_inputs(value) or any(in_parts(cx, axis) for axis in value.axes))


def _summary(cx: Context, group: Group) -> str:
    if group.copies:
        names = (ring.name for ring in cx.plan.rings if ring.writer in group.units.values())
        return f"Copies {', '.join(names)} to shared memory."
    return f"The stages {', '.join(stage.name for stage in group.whole.stages)}."


def _task(cx: Context, group: Group) -> None:
    kernel, stepped = cx.kernel, [walk.axis for walk in cx.kernel.loop]
    cx = open_lanes(cx, [axis for axis in kernel.lane_axes() if axis.leader not in stepped])
    for phase, unit in group.units.items():
        start = len(cx.scope.body)
        if phase is not Phase.LOOP:
            _work(cx, group, unit)
        elif unit.values:
            _loop(cx, group, unit)
        _check_rings(cx, unit, cx.scope.body[start:])
        _pass_flags(cx, unit, start, per_task=True)
    cx.assign(turn := cx.variable("turn"), turn + 1)


def _check_rings(cx: Context, unit: Unit, body: Block) -> None:
    """Values are formed when they are first asked for, and the flags hold only for the accesses that were planned."""
    read = read_in(body)
    for ring in (ring for ring in cx.plan.rings if cx.fact("ring", ring) in read):
        if ring.writer is not unit and Read(unit, 0) not in ring.reads:
            raise InvalidIR(
                f"`{cx.kernel.name}`: {unit.name} touches the ring `{ring.name}`, which no flag guards there"
            )


def _loop(cx: Context, group: Group, unit: Unit) -> None:
    for loop in steps_of(cx, ops.product(count(cx, walk) for walk in cx.kernel.loop)):
        _work(loop, group, unit)
    _pass_flags(loop, unit, 0, per_task=False)
    loop.assign(taken := cx.variable("steps_taken"), taken + 1)


def _work(cx: Context, group: Group, unit: Unit) -> None:
    # No compiler moves a load past a product or a flag, so the small ones all start here.
    for value in (each for each in unit.values if each.op is graph.TENSOR and len(each.axes) < 2):
        if _is_at_hand(cx, value) and not group.copies:
            get(cx, value)
    rings = [ring for ring in cx.plan.rings if ring.writer is unit]
    own = [ring for ring in rings if _is_own(ring, group)]
    for batch in _batches(rings, own):
        # All are formed before the first is written, which may have to wait for its slot.
        for ring in batch if not group.copies else ():
            if _is_at_hand(cx, ring.value):
                get(cx, ring.value)
        if shares := not set(batch).isdisjoint(own):
            cx.add(Perform(ops.meet()))
        run(cx, [_effect(ring, _copy if group.copies else _write) for ring in batch])
        if shares:
            cx.add(Perform(ops.publish()))
    # What rings are read for goes first, since other groups wait for their slots.
    for value in (carry.update for carry in cx.kernel.carries if unit.in_loop and carry.update in unit.values):
        if cx.unit.owns(value) and len(value.axes) > 1:
            for copy in copies(cx, value.axes):
                get(copy, value)
    write_results(cx, unit.phase)
    for value in group.kept if unit.phase is Phase.BEFORE else ():
        for copy in copies(cx, value.axes):
            get(copy, value)
    # A matrix that a later phase needs too is loaded again, so that it takes no registers meanwhile.
    for value in (each for each in unit.values if each.op is graph.TENSOR and len(each.axes) > 1):
        stays = value in cone(group.kept, lambda each: each in cx.kernel.staging) or cx.unit.tiles.keys() & value.axes
        for copy in copies(cx, value.axes) if not stays else ():
            cx.scope.tiles.pop(key(copy, value), None)


def _effect(ring: Ring, write: Callable[[Context, Ring], None]) -> Effect:
    when = tuple((name, True) for name in sorted(optional_inputs(ring.value)))
    return Effect(ring.value, ring.layout, lambda cx: write(cx, ring), when)


def _batches(rings: Sequence[Ring], own: Sequence[Ring]) -> list[list[Ring]]:
    """A new one begins where a value is formed from a product of an operand that the group has just written."""
    batches: list[list[Ring]] = []
    for ring in rings:
        sources = cone([ring.value], lambda value: bool(value.carried))
        latest = (each for batch in batches[-1:] for each in batch if each in own)
        if not batches or any(product in sources for each in latest for _, product in each.operands):
            batches.append([])
        batches[-1].append(ring)
    return batches


def _write(cx: Context, ring: Ring) -> None:
    """An operand has zeros past the end of each axis that a product sums over."""
    tile, masked = filled(cx, ring.value, ring.layout), set()
    for operand, product in ring.operands:
        names = dict(zip(ring.value.axes, operand.axes, strict=True))
        back = {new: old for old, new in names.items()}
        if back[product.axis] not in masked:
            masked.add(back[product.axis])
            tile = renamed(with_identity(cx, operand, product, renamed(tile, names)), back)
    cx.add(Perform(ops.put(slots.slot(cx, ring, ring.layout).expr, convert(cx, tile, ring.dtype).expr)))


def _copy(cx: Context, ring: Ring) -> None:
    """The value is lowered as ever, and each load that would give it becomes a copy into its slot."""
    inner, place = cx.nested(sealed=True), slots.slot(cx, ring, ring.layout).expr
    loaded = compute(inner, ring.value).expr

    def copied(statement: Statement) -> Block:
        match statement:
            case Assign((target,), (Apply(ops.load, (address,)) as load,)) if target is loaded:
                return [Perform(ops.copy(place, address, mask=load.option("mask")))]
        return [statement]

    body = expanded(inner.scope.body, copied)
    if loaded in defined_in(body):
        raise InvalidIR(f"`{cx.kernel.name}`: `{ring.name}` is more than a load, so it cannot be copied")
    cx.scope.body += body


def _pass_flags(cx: Context, unit: Unit, start: int, per_task: bool) -> None:
    """Among the statements from `start` on: as close to those that touch a ring as they can be.

    A wait for a free slot guards only writes.
    """
    plan, body = cx.plan, cx.scope.body
    number, flags = cx.fact("turn" if per_task else "steps_taken"), [f for f in plan.flags if f.per_task == per_task]
    for flag in (flag for flag in flags if flag.receiver is unit):
        guarded = (ops.put, ops.copy) if flag.ahead else (ops.slot,)
        at = next((at for at in range(start, len(body)) if _does(body[at], guarded)), len(body))
        wait = ops.wait_for_copies if plan.group_of(flag.sender).copies else ops.wait
        body.insert(at, _if_needed(cx, flag, wait(cx.fact("flag", flag), number - flag.ahead)))
    group = plan.group_of(unit)
    signal = ops.signal_once_copied if group.copies else ops.signal
    signals = [_if_needed(cx, flag, signal(cx.fact("flag", flag), number)) for flag in flags if flag.sender is unit]
    if signals and not group.copies:
        writes = any(ring.operands for ring in plan.rings if ring.writer is unit and not _is_own(ring, group))
        signals.insert(0, Perform(ops.publish() if writes else ops.meet()))
    touching = (at for at in range(start, len(body)) if _does(body[at], (ops.slot, ops.wait, ops.wait_for_copies)))
    at = max(touching, default=start - 1) + 1
    body[at:at] = signals


def _is_own(ring: Ring, group: Group) -> bool:
    """Whether the group that writes it reads it too."""
    return any(read.unit in group.units.values() for read in ring.reads)


def _condition(cx: Context, flag: Flag) -> Expr | None:
    roomy = cx.fact("knob", "roomy")
    return None if flag.roomy is None else roomy if flag.roomy else ops.unless(roomy)


def _if_needed(cx: Context, flag: Flag, action: Expr) -> Statement:
    return Branch(condition, [Perform(action)]) if (condition := _condition(cx, flag)) else Perform(action)


def _does(statement: Statement, operations: Sequence[object]) -> bool:
    nodes = (node for each in nested_in([statement]) for read in each.reads for node in read.walk())
    return any(isinstance(node, Apply) and node.op in operations for node in nodes)
