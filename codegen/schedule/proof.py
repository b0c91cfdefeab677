"""Proves a plan's flags sufficient and free of deadlock, whether they were stated or derived.

The pipeline is played out symbolically. Every run of a unit is two events, its loads and its stores, and each event
knows the set of events that must precede it. A wait holds back later loads; a set follows earlier stores. For
deadlock the stricter reading applies: a wait stops its whole engine.

All dependences span a bounded number of steps and repeat with each step or task. So every count of steps up to a
little beyond that bound, with one to three blocks a task, covers every run. Where tasks differ in their number of
blocks, long and short ones are also mixed.

Warp groups are engines too. A flag of theirs that counts tasks is awaited at a unit's first step of a task, and set at
its last.
"""

import math
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from itertools import cycle, islice
from typing import NamedTuple

from ..errors import SpecError
from ..graph import Phase
from .plan import Flag, Plan, Ring, Unit


class _Event(NamedTuple):
    bit: int
    past: int  # the bits of this event and all before it
    issued: int  # the same if a wait stops its whole engine

    def precedes(self, other: "_Event") -> bool:
        return bool(self.bit & other.past)


@dataclass
class _Engine:
    agenda: deque[tuple[Unit, int]] = field(default_factory=deque)
    loads: int = 0  # what precedes its next loads
    stores: int = 0
    issued: int = 0


def prove(plan: Plan) -> None:
    _prove(plan)
    if plan.groups and plan.kernel.loop:  # where tasks have no steps, the flags that count tasks are all there is
        flags, rings = [flag for flag in plan.flags if flag.per_task], [ring for ring in plan.rings if ring.per_task]
        _prove(replace(plan, flags=flags, rings=rings))


def _prove(plan: Plan) -> None:
    reach = max(unit.delay for unit in plan.units) + max((ring.depth for ring in plan.rings), default=1)
    outstanding = plan.target.outstanding
    most = 3 * (outstanding + 5 * reach + 3 * plan.turns) if plan.turns > 1 else math.inf
    patterns: list[tuple[int, ...]] = [(1,), (2,), (3,)] if plan.kernel.loop else [(1,)]
    # Flags that count tasks order short ones by themselves, and could hide that another is missing.
    patterns += [(outstanding + reach + 1,)] * bool(plan.groups and plan.kernel.loop)
    for pattern in patterns + [(1, 2), (3, 1, 1)] * plan.has_cursors:
        for tasks in range(1, (outstanding + 2 * reach) * len(pattern) // sum(pattern) + reach + bool(plan.groups)):
            if sum(counts := [plan.turns * each for each in islice(cycle(pattern), tasks)]) <= most:
                _Trial(plan, counts).check()
                if plan.whole_tasks:  # every stage of a step has the same tasks, so all work if one does
                    _Trial(plan, counts, shared=True).check()


class _Trial:
    def __init__(self, plan: Plan, counts: list[int], shared: bool = False) -> None:
        """With `shared`, the rings that both vector cores may read are held to that."""
        self.plan, self.steps, self.shared = plan, sum(counts), shared
        self.sure = {unit for unit in plan.units if shared or plan.is_sequential(unit)}
        # For each step: its task, the blocks of that task before it, and those after it.
        self.places = [(task, block, count - 1 - block) for task, count in enumerate(counts) for block in range(count)]
        self.loads: dict[tuple[Unit, int], _Event] = {}
        self.stores: dict[tuple[Unit, int], _Event] = {}
        self.counters: defaultdict[Flag, deque[_Event]] = defaultdict(deque)
        self.received = {unit: [flag for flag in plan.flags if flag.receiver is unit] for unit in plan.units}
        self.sent = {unit: [flag for flag in plan.flags if flag.sender is unit] for unit in plan.units}
        # For each flag, the steps at which it is set, each with the one that awaits that.
        self.pairs = {flag: self.paired(flag) for flag in plan.flags}
        self.awaiting = {flag: set(pairs.values()) for flag, pairs in self.pairs.items()}

    def paired(self, flag: Flag) -> dict[int, int]:
        sets = waits = list(range(self.steps))
        if flag.per_task:
            firsts, lasts = ([step for step, place in enumerate(self.places) if not place[side]] for side in (1, 2))
            sets = firsts if flag.sender.phase is Phase.BEFORE else lasts
            waits = lasts if flag.receiver.phase is Phase.AFTER else firsts
        return dict(zip(sets, waits[flag.ahead :], strict=False))

    def works(self, unit: Unit, step: int) -> bool:
        """A unit outside the loop passes its flags at every step, but works at one step of each task."""
        return unit.phase is Phase.LOOP or not self.places[step][1 if unit.phase is Phase.BEFORE else 2]

    def check(self) -> None:
        self.play()
        for ring in self.plan.rings:
            self.check_ring(ring)
        most = self.plan.target.outstanding
        for flag, pairs in self.pairs.items():
            for awaited, step in zip(pairs.values(), list(pairs)[most:], strict=False):
                # A wait delays the issue of every later set of its engine, so the sender's loads are the mark.
                if not self.loads[flag.receiver, awaited].bit & self.loads[flag.sender, step].issued:
                    raise SpecError(
                        flag.where,
                        f"nothing keeps this flag from being set more than {most} times: add a signal that goes back",
                    )

    def play(self) -> None:
        engines = {name: _Engine() for name in sorted({unit.engine for unit in self.plan.units})}
        for tick in range(self.steps + max(unit.delay for unit in self.plan.units)):
            for unit in self.plan.units:
                if 0 <= tick - unit.delay < self.steps:
                    engines[unit.engine].agenda.append((unit, tick - unit.delay))
        while waiting := [engine for engine in engines.values() if engine.agenda]:
            before = len(self.loads)
            for engine in waiting:
                while engine.agenda and all(self.counters[flag] for flag in self.awaited(*engine.agenda[0])):
                    self.run(engine)
            if len(self.loads) == before:
                stuck = [f for engine in waiting for f in self.awaited(*engine.agenda[0]) if not self.counters[f]]
                story = ", while ".join(f'"{flag.receiver.name}" waits for "{flag.sender.name}"' for flag in stuck)
                culprit = max(stuck, key=lambda f: (f.sender.delay - f.receiver.delay - f.ahead, f.id))
                raise SpecError(
                    culprit.where, f"deadlock: {story}. Raise `ahead` and the ring's depth, or lower a lead"
                )

    def awaited(self, unit: Unit, step: int) -> list[Flag]:
        return [flag for flag in self.received[unit] if step in self.awaiting[flag]]

    def run(self, engine: _Engine) -> None:
        unit, step = engine.agenda.popleft()
        loads_bit, stores_bit = 1 << 2 * len(self.loads), 2 << 2 * len(self.loads)
        engine.loads |= loads_bit
        engine.issued |= loads_bit
        for flag in self.awaited(unit, step):
            signal = self.counters[flag].popleft()
            engine.loads |= signal.past
            engine.issued |= signal.issued
        engine.stores |= stores_bit
        if self.works(unit, step) and unit in self.sure:
            engine.stores |= engine.loads
        self.loads[unit, step] = _Event(loads_bit, engine.loads, engine.issued)
        self.stores[unit, step] = _Event(stores_bit, engine.stores, engine.issued)
        for flag in self.sent[unit]:
            if step in self.pairs[flag]:
                self.counters[flag].append(self.stores[unit, step])

    def ordered(self, first: tuple[Unit, int], second: tuple[Unit, int], shared: bool) -> bool:
        before, after = first[0], second[0]
        if (before.engine, before.split) == (after.engine, after.split) and not shared:
            # One core on both sides: Huawei's compiler keeps its accesses to a ring in program order.
            return self.stores[first].bit < self.loads[second].bit
        return self.stores[first].precedes(self.loads[second])

    def check_ring(self, ring: Ring) -> None:
        writer = ring.writer
        writes = [step for step in range(self.steps) if self.works(writer, step)]
        # Where a warp group reads what it has just written, its warps meet before and after the write.
        for read in (read for read in ring.reads if read.unit is not writer or not self.plan.groups):
            shared = self.shared and self.plan.is_shared(ring.value, writer, read.unit)
            for step in range(self.steps):
                if not self.works(read.unit, step) or self.places[step][1] < read.distance:
                    continue
                number = self.places[step][0] if ring.per_task else step - read.distance
                if not self.ordered((writer, writes[number]), (read.unit, step), shared):
                    problem = f'"{read.unit.name}" can read `{ring.name}` before "{writer.name}" has written it'
                    raise self.missing(ring, problem, writer, read.unit, read.distance)
                reuse = number + ring.depth
                if reuse < len(writes) and not self.ordered((read.unit, step), (writer, writes[reuse]), shared):
                    problem = f'"{writer.name}" can overwrite `{ring.name}` while "{read.unit.name}" still reads it'
                    raise self.missing(ring, problem, read.unit, writer, ring.depth - read.distance)

    def missing(self, ring: Ring, problem: str, sender: Unit, receiver: Unit, ahead: int) -> SpecError:
        if sender.engine == receiver.engine:
            remedy = "the vector cores cannot signal each other, so split both stages along the same axis"
            if self.plan.whole_tasks:
                remedy = "a value for a `Sum` needs a cube stage between its two vector stages, and a slot to spare"
        else:
            remedy = (
                f'add `signal("{sender.name}", to="{receiver.name}"{f", ahead={ahead}" if ahead else ""})` to `sync`'
            )
        return SpecError(receiver.where, f"{problem}: {remedy}")
