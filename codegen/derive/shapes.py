"""The ways in which a kernel could go through its axes: which its tasks walk, which its loop, and in what steps."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import combinations

from ..graph import F32, Axis, Phase, Value, Walk, ops
from .algebra import memory_order
from .groups import Group, last_axes, stored_type, takes_columns
from .nodes import RESULT, ROWS, SCATTER, VIEW, WEIGHT

# The most elements, by `at_most`, along the axes that stay whole on chip and cannot be taken in tiles.
MOST_BESIDE_PRODUCTS, MOST_ALONE = 1024, 4096
MOST_SCORES = 128  # of a product's result that is reduced further
SHORT = 8  # if it must, a tile has such an axis beside two others
MOST_VALUES = 150  # leaves room for what a function or an online sum expands to
Axes = frozenset[Axis]
NO_AXES: Axes = frozenset()


@dataclass(frozen=True)
class State:
    """What is known of a value where a kernel has formed it."""

    phase: Phase
    partial: Axes = NO_AXES  # it is a reduction along these, of the blocks at hand alone
    kind: ops.Op = ops.SUM  # of that reduction
    peaks: tuple[Value, ...] = ()  # it is relative to these maxima, as they stand at this step


@dataclass
class Flow:
    tasks: Axes
    loop: Axes
    states: dict[Value, State] = field(default_factory=dict)
    carried: dict[Value, State] = field(default_factory=dict)  # each with its state within a step
    added: set[Value] = field(default_factory=set)  # the roots that tasks add to atomically


@dataclass(frozen=True)
class Shape:
    group: Group
    flow: Flow
    tasks: tuple[Walk, ...]
    loop: tuple[Walk, ...]
    order: Sequence[Axis]  # of the axes of its values

    @property
    def singles(self) -> Axes:
        return frozenset(walk.axis for walk in self.tasks + self.loop if not walk.blocked)


@lru_cache(maxsize=1024)
def _subsets(axes: Axes) -> list[Axes]:
    listed = sorted(axes, key=lambda axis: axis.name)
    return [frozenset(each) for size in range(len(listed) + 1) for each in combinations(listed, size)]


def shapes_of(group: Group, order: Sequence[Axis]) -> Iterator[Shape]:
    """`order` has the axes as they mostly lie in memory."""
    types = {stored_type(each) for each in (*group.sources, *group.roots)}
    if len(group.values) > MOST_VALUES or any(
        each.rounding not in types for each in group.having(ops.ROUNDED) if each.rounding and each.rounding.is_variable
    ):
        return
    stored = max((root.param.axes for root in group.roots if root.op is RESULT), key=len, default=())[-2:]
    places = iter(axis for axis in stored if axis in order)
    order = [next(places) if axis in stored else axis for axis in order]
    axes, covered = frozenset(group.axes), dict[Value, Axes]()
    runs: dict[Value, Axes] = {}
    for value in group.values:
        own = NO_AXES if value in group.leaves else frozenset([value.axis] * value.reduces)
        runs[value] = own.union(*(runs[each] for each in group.operands(value) if own or each in group.summands))
        covered[value] = group.spans[value].union(*map(covered.__getitem__, group.operands(value)))
    whole = {each.axis for each in group.having(ops.CUMSUM)} | {each.axis for each in group.having(VIEW) if each.part}
    whole |= {axis for write in group.writes if write.part for axis in set(write.root.axes) - write.axes}
    kept = whole | {each.axis for each in group.having(ops.MAX, ops.MIN)}
    kept = kept.union(*(axes - write.axes - covered[write.value] for write in group.writes))
    dynamic = frozenset(axis for axis in axes if axis.dynamic)
    for loop in dict.fromkeys(each for run in (NO_AXES, *runs.values()) for each in _subsets(run - whole)):
        for shared in _subsets(axes - dynamic - loop - kept) if kept & dynamic <= loop else ():
            if flow := _flow(group, shared | dynamic - loop, loop):
                yield from _with_steps(group, flow, order)


def _flow(group: Group, tasks: Axes, loop: Axes) -> Flow | None:
    flow = Flow(tasks, loop)
    for value in group.values:
        if not (state := _state(group, flow, value)):
            return None
        if loop and loop <= state.partial and value not in group.summands and not group.forms(value, SCATTER):
            if any(not {*peak.axes} <= {*value.axes} for peak in state.peaks):
                return None
            flow.carried[value], state = state, State(Phase.AFTER, state.partial - loop, state.kind)
        flow.states[value] = state
    for write in group.writes:
        state, scatters = flow.states[write.value], group.forms(write.value, SCATTER)
        walked = tasks | loop if state.phase is Phase.LOOP or write.axes & loop and not scatters else tasks
        late = state.phase is Phase.AFTER and write.axes & loop
        if state.peaks or late or not walked <= (group.spans[write.value] if scatters else write.axes) | state.partial:
            return None
        if state.partial or scatters:
            if state.kind is not ops.SUM or stored_type(write.root) != F32:
                return None
            flow.added.add(write.root)
    return flow


def _state(group: Group, flow: Flow, value: Value) -> State | None:
    if any(group.forms(each, SCATTER) for each in group.operands(value)):  # it is whole only once all tasks have ended
        return None
    operands = [flow.states[each] for each in group.operands(value)]
    phases = {each.phase for each in operands} | ({Phase.LOOP} if group.spans[value] & flow.loop else set())
    if Phase.LOOP in phases and Phase.AFTER in phases:
        online = value.op is WEIGHT and value.args[1] in flow.carried and operands[0] == State(Phase.LOOP)
        return State(Phase.LOOP, peaks=value.args[1:]) if online and not operands[1].partial else None
    phase = Phase.LOOP if Phase.LOOP in phases else Phase.AFTER if Phase.AFTER in phases else Phase.BEFORE
    own = frozenset([value.axis]) & (flow.tasks | flow.loop) if operands and value.reduces else NO_AXES
    unfinished = [each for each in operands if each.partial or each.peaks]
    if not unfinished:
        return State(phase, own, value.op if own and value.op is not ops.DOT else ops.SUM)
    first, partial = unfinished[0], NO_AXES.union(*(each.partial for each in unfinished))
    peaks = tuple(sorted((peak for each in unfinished for peak in each.peaks), key=group.values.index))
    if value.reduces and any(value.axis in peak.axes for peak in peaks):
        return None
    if value.op in (ops.MAX, ops.MIN):
        return State(phase, partial | own, value.op) if first.kind is value.op and not peaks else None
    if any(each.kind is not ops.SUM for each in unfinished) or partial & group.spans[value]:
        return None
    if value.op in (ops.ADD, ops.SUB):
        return first if operands[0] == operands[1] else None
    if value.op is SCATTER:  # its other axes are the rows'
        return (
            first if unfinished == operands[:1] and not peaks and {*value.args[0].axes} == group.spans[value] else None
        )
    linear = {
        **dict.fromkeys((ops.SUM, ops.NEG, ops.DETACH), True),
        **dict.fromkeys((ops.DOT, ops.ROUNDED), not partial),
        ops.MUL: sum(bool(each.partial) for each in operands) < 2,
        ops.WHERE: not partial and unfinished == operands[1:2] and value.args[-1].is_constant(0),
    }
    return State(phase, partial | own, ops.SUM, peaks) if linear.get(value.op) else None


def _with_steps(group: Group, flow: Flow, order: Sequence[Axis]) -> Iterator[Shape]:
    """Each walked axis goes in blocks or by single elements. It yields the choice with the fullest tiles."""
    walked, axes = flow.tasks | flow.loop, frozenset(group.axes)
    if not _fits(group, flow, axes - walked):
        return
    tensors = [axis for each in group.sources for axis in each.axes] + [a for each in group.roots for a in each.axes]
    lengths = (each.axis for each in group.having(ops.LENGTH, ops.WITHIN))
    sequences = {axis.ragged for axis in (*axes, *tensors, *lengths) if axis.ragged}
    if len(sequences) > 1 or not sequences <= flow.tasks:
        return
    least = max(2, *(len(span - walked) for span in group.spans.values())) if not group.products else 2
    most = least + (not group.products and least == 2 and any(axis.at_most <= SHORT for axis in axes - walked))
    ends = {axis for each in (*group.sources, *group.roots) if len(each.axes) > 1 for axis in last_axes(each)}

    def fullness(singles: Axes) -> tuple[int, bool, int, int]:
        blocked, is_flat = walked - singles, all(len(each - singles) <= least for each in group.kinds)
        size = math.prod(min(axis.typical, 128) for axis in blocked)
        return -len(singles & ends), is_flat, size, sum(map(order.index, blocked))

    choices = sorted((each | sequences for each in _subsets(walked - sequences)), key=fullness, reverse=True)
    if (singles := next((each for each in choices if _allows(group, flow, each, most)), None)) is None:
        return
    joint = min((a for a in flow.tasks if a.ragged), key=lambda a: (a not in singles, order.index(a)), default=None)

    def walks(along: Axes) -> tuple[Walk, ...]:
        ranked = sorted(along, key=lambda a: (a not in sequences, a != joint, a not in singles, order.index(a)))
        return tuple(Walk(axis, axis not in singles) for axis in ranked)

    yield Shape(group, flow, walks(flow.tasks), walks(flow.loop), order)


def _fits(group: Group, flow: Flow, whole: Axes) -> bool:
    """At every size that the axes may have."""

    def most(value: Value) -> int:
        return math.prod(axis.at_most for axis in value.axes if axis in whole)

    room = MOST_BESIDE_PRODUCTS if group.products else MOST_ALONE
    if any(most(each) > room for each in flow.carried) or any(v.axis.at_most > room for v in group.having(ops.CUMSUM)):
        return False
    free: dict[Value, Axes] = {}
    for value in group.values:
        free[value] = NO_AXES.union(*map(free.__getitem__, group.operands(value)))
        if value.reduces and value.axis in free[value] and value.axis.at_most > MOST_SCORES:
            return False
        free[value] = (free[value] | whole if group.forms(value, ops.DOT) else free[value]) & group.spans[value]
    return True


def _allows(group: Group, flow: Flow, singles: Axes, most_lanes: int) -> bool:
    ragged = [axis for axis in singles if axis.ragged]
    if len(ragged) > 1 or not flow.tasks.issuperset(ragged) or any(len(e - singles) > most_lanes for e in group.kinds):
        return False
    lanes: Mapping[Value, Axes] = {value: span - singles for value, span in group.spans.items()}
    for value in group.having(ROWS, SCATTER):
        stored = memory_order(value.args[0] if value.op is ROWS else value)
        index = lanes[value.args[1]]
        others = {*stored[:-1]} - {value.axis}
        if value.axis in singles or len(index) != 1:
            return False
        if not takes_columns(value) and (stored[-1] in singles or not others <= singles):
            return False
    if not group.products:
        return True
    for value in group.products:
        a, b = (lanes[each] for each in value.args)
        if (len(a), len(b), a & b) != (2, 2, {value.axis}):
            return False
    if any(axis.dynamic and not axis.at_least for axis in flow.loop & singles):
        return False
    # The two vector cores share each stage along one of its axes.
    last = {write.value for write in group.writes if write.root in flow.added and group.uses[write.value] == 1}
    reduced = (each for each in group.having(*ops.REDUCTIONS) if each.axis not in singles or each in flow.carried)
    halved = [lanes[each] for each in reduced if each not in last or each in flow.carried]
    halved += [lanes[each] - {each.axis} for each in group.having(ops.CUMSUM)]
    halved += [
        w.axes - singles
        for w in group.writes
        if not (w.value in last and w.value.op is ops.SUM and lanes[w.value.args[0]] and w.value.axis not in singles)
    ]
    return all(halved)
