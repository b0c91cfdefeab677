"""A kernel for one cube and two vector cores: units in one software-pipelined loop, joined by rings and flags."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..graph import I32, Phase, Value, cone
from ..graph import ops as graph
from ..schedule.plan import Flag, Ring
from ..tile import (
    ZERO,
    Assign,
    Branch,
    Comment,
    Expr,
    Loop,
    Over,
    Run,
    Signal,
    Stage,
    Symbol,
    Type,
    Wait,
    is_atom,
    lift,
    ops,
)
from . import rings
from .arithmetic import opaque
from .chains import locate_step
from .context import Context
from .lanes import open_lanes
from .positions import block, count
from .stores import Effect, effect_of, run
from .tasks import locate_task, visibility

Cursor = tuple[Symbol, Symbol]  # which of a program's tasks a step is in, and which of that task's steps it is


def lower_pipeline(cx: Context) -> None:
    plan, fill = cx.plan, max(unit.delay for unit in cx.plan.units)
    if not plan.has_cursors and not is_atom(each_task := _task_steps(cx)):
        known = each_task.type.constant
        cx.state("task_steps", None, each_task, "BLOCKS" if known else "blocks", constant=known)
    for axis in dict.fromkeys(unit.split for unit in plan.units if unit.split):
        cx.state("half", axis, block(cx, axis) // cx.fact("vector_cores"), f"{axis.name.upper()}_SHARE", constant=True)
    program, programs = cx.state("program", None, ops.program_id(0)), cx.state("programs", None, ops.num_programs(0))
    cx.state("core", None, ops.vector_core(cx.fact("vector_cores")))
    if plan.has_cursors:
        cursors = _start_cursors(cx, fill)
    else:
        cursors = []
        cx.state("steps", None, ops.cdiv(cx.fact("tasks") - program, programs) * _task_steps(cx))
    loop, tick = cx.nested(), Symbol("tick", Type(I32))
    for unit in plan.units:
        _unit(replace(loop, unit=unit), tick, cursors[unit.delay] if cursors else None)
    if cursors:
        _advance_cursors(loop, tick, cursors)
    cx.add(Loop(Over.TICKS, tick, cx.fact("steps") + fill, loop.scope.body))


def _task_steps(cx: Context) -> Expr:
    """Those of the task at hand, with those of the tasks that take turns with it."""
    return cx.find("task_steps") or ops.product([*(count(cx, walk) for walk in cx.kernel.loop), cx.plan.turns])


def _start_cursors(cx: Context, fill: int) -> list[Cursor]:
    steps, inner, team = cx.state("steps", None, 0), cx.nested(sealed=True), Symbol("counted", Type(I32))
    _take_up(inner, team, ZERO)
    inner.assign(steps, steps + _task_steps(inner))
    cx.add(Loop(Over.TASKS, team, cx.fact("tasks"), inner.scope.body, cx.fact("program"), cx.fact("programs")))
    cx.add(
        Comment(
            "Tasks differ in length. For each delay: which of this program's tasks its step is in, and which block."
        )
    )
    cursors = [(Symbol(f"turn_{delay}", Type(I32)), Symbol(f"block_{delay}", Type(I32))) for delay in range(fill + 1)]
    for cursor in cursors:
        cx.add(Assign(cursor, (ZERO, ZERO)))
    return cursors


def _advance_cursors(cx: Context, tick: Expr, cursors: Sequence[Cursor]) -> None:
    cx.add(Comment("Each delay takes over the step of the one before it, and the first moves on."))
    for delay in range(len(cursors) - 1, 0, -1):
        cx.add(Assign(cursors[delay], cursors[delay - 1]))
    inner, (turn, number) = cx.nested(sealed=True), cursors[0]
    _take_up(inner, cx.fact("program") + turn * cx.fact("programs"), ZERO)
    ends = inner.define("ends_task", number.equals(_task_steps(inner) - 1))
    inner.add(Assign(cursors[0], (ops.where(ends, turn + 1, turn), ops.where(ends, 0, number + 1))))
    cx.add(Branch(tick < cx.fact("steps"), inner.scope.body))


def _take_up(cx: Context, team: Expr, member: Expr) -> list[Expr]:
    """Locate a task by the number of its team and its place in that. Returns the tests for whether there is one."""
    tests = []
    if cx.plan.turns > 1:  # a team's members agree in the leading axes, and so have the same steps
        others, teams = ops.product(count(cx, walk) for walk in cx.kernel.tasks[cx.plan.leading :]), cx.fact("teams")
        team = cx.define("team", team)
        place = cx.define("place", team % teams if member == ZERO else team % teams + member * teams)
        team, tests = team // teams * others + place % others, [place < others]
    _locate(cx, cx.define("task", team))
    return tests


def _locate(cx: Context, task: Expr) -> None:
    body, before = cx.scope.body, len(cx.scope.body)
    locate_task(cx, task)
    body[before:] = [Run("task", body[before:], "Where the task of a number lies, and how far it reaches.")]


def _unit(cx: Context, tick: Expr, cursor: Cursor | None) -> None:
    unit, plan, steps = cx.unit, cx.plan, cx.fact("steps")
    share = f"half of {unit.split.name} each" if unit.split else "a task each"
    summary = f"{unit.name} ({unit.where.brief}): {'cube' if unit.engine == 'cube' else f'vector cores, {share}'}"
    step, inner = cx.state("step", None, tick - unit.delay), cx.nested(sealed=True)
    inner.scope.facts["turn", None] = cursor[0] if cursor else step // _task_steps(cx)
    inner.state("block", None, cursor[1] if cursor else step % _task_steps(cx))
    for flag in (flag for flag in plan.flags if flag.receiver is unit):
        _flag(inner, Wait, flag, step >= flag.ahead)
    work = inner.nested(sealed=True)
    work.scope.sources |= {value: partial(rings.received, value=value) for value in unit.values if not unit.owns(value)}
    _members(work) if plan.whole_tasks else _task(work)
    ahead = plan.schedule.prefetch.get(unit.name, 0)
    inner.add(Stage(unit.name, unit.engine, work.scope.body, summary, not plan.always_works(unit), ahead))
    for flag in (flag for flag in plan.flags if flag.sender is unit):
        _flag(inner, Signal, flag, step + flag.ahead < steps)
    cx.add(Branch((step >= 0) & (step < steps) if unit.delay else step < steps, inner.scope.body))


def _flag(cx: Context, kind: type[Wait | Signal], flag: Flag, condition: Expr) -> None:
    *names, state = cx.plan.meaning(flag)
    statement = kind(flag.sender.engine, flag.receiver.engine, flag.id, f"{', '.join(names)} {state}")
    cx.add(Branch(condition, [statement]) if flag.ahead else statement)


def _task(cx: Context) -> None:
    number = cx.fact("block")
    tests = _take_up(cx, cx.fact("program") + cx.fact("turn") * cx.fact("programs"), number % cx.plan.turns)
    tests += visibility(cx)
    if cx.unit.phase is not Phase.LOOP and cx.kernel.loop:
        tests.append(number.equals(0) if cx.unit.phase is Phase.BEFORE else _is_last(cx))
    _work(cx, tests)


def _members(cx: Context) -> None:
    """Each vector core takes whole tasks, and the cube goes through all of a step's."""
    loop, member, size = cx.nested(sealed=True), Symbol("member", Type(I32)), cx.plan.members
    loop.scope.facts["member", None] = member
    task = loop.define("task", (cx.fact("program") + cx.fact("step") * cx.fact("programs")) * size + member)

    def work(inner: Context) -> None:
        _locate(inner, task)
        _work(inner, visibility(inner))

    loop.branch(task < cx.fact("members"), work)
    shared = () if cx.unit.engine == "cube" else (cx.fact("core"), cx.fact("vector_cores"))
    cx.add(Loop(Over.TASKS, member, lift(size), loop.scope.body, *shared))


def _is_last(cx: Context) -> Expr:
    number, last = cx.fact("block"), _task_steps(cx) - cx.plan.turns
    return number >= last if cx.plan.turns > 1 else number.equals(last)


def _work(cx: Context, tests: Sequence[Expr]) -> None:
    if tests:
        cx.branch(tests[0], partial(_work, tests=tests[1:]))
        return
    locate_step(cx, cx.fact("block") // cx.plan.turns)
    cx, unit = open_lanes(cx, cx.kernel.lane_axes()), cx.unit
    effects = [_ring_effect(cx, ring) for ring in cx.plan.rings if ring.writer is unit]
    for store in unit.stores:
        effect = effect_of(cx, store)
        effects.append(effect if store.stage.phase is unit.phase else _at_end(cx, effect))
    if cx.plan.has_cursors and unit.phase is not Phase.BEFORE:
        cx.branch(cx.fact("has_steps"), partial(run, effects=effects), _without_steps)
    else:
        run(cx, effects)


def _without_steps(cx: Context) -> None:
    """The one step that a pipeline has for an empty loop only passes the flags, so only what follows it runs."""
    unit = cx.unit
    cx.scope.sources |= {
        each.update: partial(opaque, value=each.initial, axes=each.update.axes) for each in cx.kernel.carries
    }
    effects = [_ring_effect(cx, ring) for ring in cx.plan.rings if ring.writer is unit and unit.phase is Phase.AFTER]
    run(cx, effects + [effect_of(cx, store) for store in unit.stores if store.stage.phase is Phase.AFTER])


def _at_end(cx: Context, effect: Effect) -> Effect:
    """An effect of a stage that joined the loop's last one runs at the task's last step."""

    def from_loop(value: Value) -> bool:
        return (stage := cx.kernel.stage_of(value)) is not None and stage.phase is not Phase.AFTER

    shared = [each for each in cone([effect.value], from_loop) if from_loop(each) and cx.unit.owns(each)]
    shared = [each for each in shared if set(each.axes) & set(cx.unit.tiles) <= set(effect.axes)]
    return replace(effect, condition=_is_last(cx), shared=shared)


def _ring_effect(cx: Context, ring: Ring) -> Effect:
    effect = rings.written(cx, ring)
    if ring.value.op is graph.FETCH:
        return effect
    if ring.only_carried:
        return replace(effect, condition=cx.fact("block") < _task_steps(cx) - cx.plan.turns, shared=[ring.value])
    return effect if cx.kernel.staging[ring.value].phase is cx.unit.phase else _at_end(cx, effect)
