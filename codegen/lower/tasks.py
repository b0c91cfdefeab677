"""Finds a task's place among ragged sequences, and its windows."""

from ..graph import I32, Axis, Value, Walk
from ..tile import ONE, ZERO, Assign, Expr, Loop, Over, Symbol, Type, ops
from .addresses import address
from .arithmetic import whole
from .chains import count_chain
from .context import Context
from .ordering import among_all_tasks
from .positions import (
    block,
    element_type,
    end,
    enter_piece,
    extent,
    first,
    length,
    locate,
    point,
    quotient,
    set_point,
    state_place,
)
from .values import get


def locate_task(cx: Context, task: Expr) -> None:
    """Take up the task of a number, and count the steps of its loop."""
    kernel, task = cx.kernel, among_all_tasks(cx, task)
    rest = kernel.tasks[2:] if kernel.joint else kernel.tasks
    windowed = [walk for walk in rest if walk.axis in kernel.windows]
    if kernel.joint:
        _locate_joint(cx, kernel.joint, quotient(cx, task, rest))
    locate(cx, task, kernel.tasks, [walk for walk in rest if walk not in windowed])
    for axis in (axis for axis in cx.plan.family.axes if axis.ragged and point(cx, axis.ragged)):
        (_find_pieces if axis.cut else _find_sequence)(cx, axis)
    if kernel.joint:
        enter_piece(cx, kernel.joint.axis)
    for axis in kernel.windows:
        _narrow(cx, axis)
    for axis in sorted(kernel.limits, key=lambda axis: bool(axis.links)):
        _hold_whole(cx, axis)
    locate(cx, task, kernel.tasks, windowed)
    for walk in (counted := [walk for walk in kernel.loop if cx.plan.counts_for_each_task(walk)]):
        steps = count_chain(cx, walk.axis) if walk.axis.links else length(cx, walk.axis)
        steps = ops.cdiv(steps, block(cx, walk.axis)) if walk.blocked and not walk.axis.links else steps
        name = f"{walk.axis.name}_{'blocks' if walk.blocked else 'steps'}"
        cx.state("blocks", walk.axis, ops.maximum(steps, 1) if cx.plan.pipelined else steps, name)
    if cx.plan.pipelined and counted:
        cx.state("has_steps", None, ops.every(length(cx, walk.axis) > 0 for walk in counted))


def visibility(cx: Context) -> list[Expr]:
    """A test that fails for a task whose block lies beyond a run-time end, if there can be one."""
    kernel = cx.kernel
    ranged = [walk.axis for walk in kernel.tasks if walk.blocked and kernel.is_ranged(walk.axis)]
    tests = [cx.fact("start", axis) < end(cx, axis) for axis in ranged]
    tests += [cx.fact("point", walk.axis) < end(cx, walk.axis) for walk in kernel.tasks if walk.axis.cut]
    if (joint := kernel.joint) and not joint.blocked and not joint.axis.cut:
        tests.append(ops.in_sequence(cx.fact("ends", joint.axis), cx.fact("point", joint.axis), end(cx, joint.axis)))
    return [ops.every(tests)] if tests else []


def _packing(cx: Context, axis: Axis) -> tuple[Expr, Expr, Expr]:
    """The arguments that say where an axis's sequences lie."""
    origin = cx.fact("origin", axis) if axis == cx.plan.family.chunks_of(cx.kernel) else ZERO
    return cx.fact("ends", axis), origin, extent(cx, axis)


def _locate_joint(cx: Context, walk: Walk, number: Expr) -> None:
    axis, rows = walk.axis, block(cx, walk.axis) if walk.blocked else ONE
    if cut := axis.cut:
        axis, rows = cut[0], extent(cx, cut[1])
    assert axis.ragged
    number = number if isinstance(number, Symbol) else cx.define(f"{walk.axis.name}_number", number)
    sequence = set_point(cx, axis.ragged, ops.find_sequence(*_packing(cx, axis), extent(cx, axis.ragged), number, rows))
    found = ops.find_block(*_packing(cx, axis), sequence, number, rows)
    cx.state("start", axis, found * rows) if walk.blocked else set_point(cx, walk.axis, ops.i64(found))


def _find_pieces(cx: Context, axis: Axis) -> None:
    assert axis.cut and axis.ragged
    uncut, rows, sequence = axis.cut[0], extent(cx, axis.cut[1]), cx.fact("point", axis.ragged)
    cx.scope.facts["row", axis] = cx.fact("row", uncut)
    bounds = cx.fact("ends", uncut), cx.fact("ends", axis)
    cx.state("begin", axis, ops.first_piece(*bounds, sequence, cx.fact("begin", uncut), rows))
    cx.scope.facts["end", axis] = cx.state("length", axis, ops.cdiv(cx.fact("length", uncut), rows))


def _find_sequence(cx: Context, axis: Axis) -> None:
    assert axis.ragged
    where = *_packing(cx, axis), cx.fact("point", axis.ragged)
    size: Expr = ops.sequence_length(*where)
    if axis.page:
        size = ops.choose(cx.fact("paged", axis), ops.paged_length(*where), size)
    cx.state("row", axis, ops.sequence_row(*where))
    cx.state("begin", axis, ops.sequence_begin(*where))
    if point(cx, axis):
        state_place(cx, axis)
    cx.scope.facts["end", axis] = cx.state("length", axis, size)


def _narrow(cx: Context, axis: Axis) -> None:
    window, size = cx.kernel.windows[axis], cx.fact("length", axis) if axis.ragged else extent(cx, axis)
    if not window.from_zero:
        cx.state("first", axis, ops.confine(_bound(cx, window.first, "min"), 0, size))
    cx.state("end", axis, ops.confine(_bound(cx, window.end, "max"), first(cx, axis), size))


def _hold_whole(cx: Context, axis: Axis) -> None:
    if axis.links:
        count_chain(cx, axis)
    start = cx.state("start", axis, first(cx, axis))
    cx.state("end", axis, start + ops.minimum(length(cx, axis), cx.kernel.limits[axis]))


def _bound(cx: Context, bound: Value, extreme: str) -> Expr:
    """Of a tensor of bounds, the extreme within the task's block."""
    if not bound.axes:
        return (get if bound.dtype == I32 else whole)(cx, bound).expr
    (axis,) = bound.axes
    start, size, name = cx.fact("start", axis), block(cx, axis), f"{cx.kernel.name_of(bound)}_{extreme}"
    count, neutral = end(cx, axis) - start, 0 if extreme == "max" else 2**31 - 1

    def place(offsets: Expr) -> Expr:
        return address(cx, bound.param, (), {axis: ops.i64(start + offsets)})

    if not cx.plan.target.has_engines:
        steps = ops.arange(0, size)
        return cx.define(name, ops.REDUCTIONS[extreme](ops.load(place(steps), mask=steps < count, other=neutral)))
    # One by one, since the cube needs the result too and has no vector unit.
    found, offset = cx.define(name, ops.full([], neutral, element_type(cx, bound.dtype))), Symbol("offset", Type(I32))
    joined = (ops.maximum if extreme == "max" else ops.minimum)(found, ops.load(place(offset)))
    cx.add(Loop(Over.ELEMENTS, offset, ops.minimum(count, size), [Assign((found,), (joined,))]))
    return found
