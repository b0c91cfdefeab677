"""Finds races from what orders accesses, not from the order in which they happened to run.

Inside a program each pipe has a vector clock that only flags, barriers and issue order advance. Only the compiler's
lock and barriers across programs order two programs, so any other overlap between them that includes a write is a race.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations_with_replacement, product
from operator import le
from typing import NamedTuple

import numpy as np

from .errors import Site
from .memory import DTYPES, Memory, View

READ, WRITE, ATOMIC = "read", "write", "atomic update"


class Access(NamedTuple):
    tick: int  # how many ops its pipe had issued, this one included
    low: int
    high: int
    view: View
    site: Site
    kind: str
    pipe: int  # its place in a vector clock
    locked: bool
    after: tuple[int, ...]  # how many barriers of each series it follows


@dataclass(slots=True)
class _Log:
    accesses: list[Access] = field(default_factory=list)
    low: float = math.inf
    high: int = 0


class History:
    """The accesses of one program, by memory, pipe and kind."""

    def __init__(self) -> None:
        self.logs: defaultdict[Memory, dict[tuple[int, str], _Log]] = defaultdict(dict)

    def race(self, access: Access, clock: Sequence[int]) -> Access | None:
        """An earlier access that this one races with."""
        tick, low, high, view, _, kind, pipe, _, _ = access
        for (other_pipe, other_kind), log in self.logs[view.allocation.memory].items():
            if (kind == other_kind and kind != WRITE) or log.high <= low or high <= log.low:
                continue
            ordered = clock[other_pipe]
            for other in reversed(log.accesses):
                if other.tick <= ordered:
                    break
                same_op = other_pipe == pipe and other.tick == tick
                if other.low < high and low < other.high and not same_op and view.overlaps(other.view):
                    return other
        return None

    def add(self, access: Access) -> None:
        logs, key = self.logs[access.view.allocation.memory], (access.pipe, access.kind)
        own = logs.get(key) or logs.setdefault(key, _Log())
        own.accesses.append(access)
        if access.low < own.low:
            own.low = access.low
        if access.high > own.high:
            own.high = access.high


class Mark(NamedTuple):
    program: int
    access: Access
    left: np.ndarray | None  # for a write, the bytes there when its program ended


class Clash(NamedTuple):
    program: int
    access: Access
    other_program: int
    other: Access
    same_value: bool


Phase = tuple[tuple[int, ...], tuple[float, ...]]  # in each series: the barriers behind an access, and the first ahead


class Footprints:
    """What the programs of a launch have touched in global memory."""

    def __init__(self) -> None:
        self._marks: defaultdict[Memory, defaultdict[Phase, list[Mark]]] = defaultdict(lambda: defaultdict(list))

    def add(self, program: int, history: History, releases: Sequence[Sequence[Sequence[int]]], settled: bool) -> None:
        """`settled` means that no other program has run since this one started."""
        for memory, logs in history.logs.items():
            if memory.space != "gm" or memory.is_private:
                continue
            every = (access for log in logs.values() for access in log.accesses)
            distinct = {(a.low, a.view.shape, a.view.strides, a.kind, a.pipe, a.locked, a.after): a for a in every}
            for access in distinct.values():
                ahead = tuple(
                    next((n for n, clock in enumerate(series, 1) if access.tick <= clock[access.pipe]), math.inf)
                    for series in releases
                )
                left = access.view.cells(memory.data, 1).copy() if settled and access.kind == WRITE else None
                self._marks[memory][access.after, ahead].append(Mark(program, access, left))

    def stored(self) -> dict[Memory, list[View]]:
        return {
            memory: [mark.access.view for marks in phases.values() for mark in marks if mark.access.kind != READ]
            for memory, phases in self._marks.items()
        }

    def clashes(self) -> Iterator[Clash]:
        """For each memory, a race between two programs, or else two that store the same values."""
        for memory, phases in self._marks.items():
            found = [
                _clash(memory, phases[one] if one == other else phases[one] + phases[other])
                for one, other in combinations_with_replacement(phases, 2)
                if not any(map(le, one[1], other[0])) and not any(map(le, other[1], one[0]))
            ]
            yield from sorted(filter(None, found), key=lambda clash: clash.same_value)[:1]


def _apart(marks: Sequence[Mark]) -> bool:
    reach: dict[int, tuple[int, int]] = {}
    for program, access, _ in marks:
        low, high = reach.get(program, (access.low, access.high))
        reach[program] = min(low, access.low), max(high, access.high)
    spans = sorted(reach.values())
    return all(before[1] <= after[0] for before, after in zip(spans, spans[1:], strict=False))


def _clash(memory: Memory, marks: Sequence[Mark]) -> Clash | None:
    if all(mark.access.kind == READ for mark in marks) or _apart(marks):
        return None
    unit, harmless = min(DTYPES[mark.access.view.element].itemsize for mark in marks), None
    for (kind, against), locked in product(((WRITE, (READ, WRITE, ATOMIC)), (ATOMIC, (READ,))), (False, True)):
        painted = [mark for mark in marks if mark.access.kind == kind and mark.access.locked == locked]
        probed = [mark for mark in marks if mark.access.kind in against and not (locked and mark.access.locked)]
        if not painted or not probed:
            continue
        owners = np.zeros(len(memory.data) // unit, np.int32)  # 0 for nobody, else program + 1; -1 for several
        for program, access, _ in painted:
            cells = access.view.cells(owners, unit)
            cells[...] = np.where((cells == 0) | (cells == program + 1), program + 1, -1)
        for program, access, left in probed:
            cells = access.view.cells(owners, unit)
            if not (shared := (cells != 0) & (cells != program + 1)).any():
                continue
            same = left is not None and (left == access.view.cells(memory.data, 1))[shared.repeat(unit, -1)].all()
            if not same:
                return Clash(program, access, *_culprit(painted, program, access), False)
            harmless = harmless or Clash(program, access, *_culprit(painted, program, access), True)
    return harmless


def _culprit(painted: Sequence[Mark], program: int, access: Access) -> tuple[int, Access]:
    return next(
        (other_program, other)
        for other_program, other, _ in painted
        if other_program != program and other.low < access.high and access.low < other.high
        if access.view.overlaps(other.view)
    )
