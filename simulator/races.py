"""Finds races from what orders accesses, not from the order in which they happened to run.

Inside a program each pipe has a vector clock that only flags, barriers and issue order advance. Nothing orders
two programs but the compiler's lock, so any other overlap between them that includes a write is a race.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import product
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
    who: str
    locked: bool = False


@dataclass(slots=True)
class _Log:
    accesses: list[Access] = field(default_factory=list)
    low: float = math.inf
    high: int = 0


class History:
    """The accesses of one program, by memory, pipe and kind."""

    def __init__(self) -> None:
        self.logs: dict[Memory, dict[tuple[int, str], _Log]] = {}

    def add(self, access: Access, pipe: int, clock: Sequence[int]) -> Access | None:
        """Record an access, and return an earlier one that it races with."""
        tick, low, high, view, _, kind, _, _ = access
        logs = self.logs.setdefault(view.allocation.memory, {})
        for (other_pipe, other_kind), log in logs.items():
            if (kind == other_kind and kind != WRITE) or log.high <= low or high <= log.low:
                continue
            ordered = clock[other_pipe]
            for other in reversed(log.accesses):
                if other.tick <= ordered:
                    break
                same_op = other_pipe == pipe and other.tick == tick
                if other.low < high and low < other.high and not same_op and view.overlaps(other.view):
                    return other
        own = logs.get((pipe, kind)) or logs.setdefault((pipe, kind), _Log())
        own.accesses.append(access)
        own.low, own.high = min(own.low, low), max(own.high, high)
        return None

    def footprints(self) -> Iterator[tuple[Memory, list[Access]]]:
        """The distinct accesses to each global memory."""
        for memory, logs in self.logs.items():
            if memory.space == "gm":
                every = (access for log in logs.values() for access in log.accesses)
                yield memory, list({(a.low, a.view.shape, a.view.strides, a.kind, a.locked): a for a in every}.values())


def between_programs(memory: Memory, footprints: dict[int, list[Access]]) -> tuple[int, Access, int, Access] | None:
    """Two programs that race on a memory, each with its access."""
    spans = sorted((min(a.low for a in each), max(a.high for a in each)) for each in footprints.values())
    if all(before[1] <= after[0] for before, after in zip(spans, spans[1:], strict=False)):
        return None
    unit = min(DTYPES[access.view.element].itemsize for each in footprints.values() for access in each)
    every = [(program, access) for program, accesses in footprints.items() for access in accesses]
    for (kind, clashes), locked in product(((WRITE, (READ, WRITE, ATOMIC)), (ATOMIC, (READ,))), (False, True)):
        painted = [(program, a) for program, a in every if a.kind == kind and a.locked == locked]
        probed = [(program, a) for program, a in every if a.kind in clashes and not (locked and a.locked)]
        if not painted or not probed:
            continue
        owners = np.zeros(len(memory.data) // unit, np.int32)  # 0 for nobody, else program + 1; -1 for several
        for program, access in painted:
            cells = _cells(owners, access.view, unit)
            cells[...] = np.where((cells == 0) | (cells == program + 1), program + 1, -1)
        for program, access in probed:
            cells = _cells(owners, access.view, unit)
            if ((cells != 0) & (cells != program + 1)).any():
                return program, access, *_culprit(painted, program, access)
    return None


def _cells(owners: np.ndarray, view: View, unit: int) -> np.ndarray:
    width = DTYPES[view.element].itemsize // unit
    first = view.allocation.start // unit + view.offset * width
    strides = [stride * width * owners.itemsize for stride in view.strides]
    return np.ndarray((*view.shape, width), owners.dtype, owners, first * owners.itemsize, (*strides, owners.itemsize))


def _culprit(painted: list[tuple[int, Access]], program: int, access: Access) -> tuple[int, Access]:
    return next(
        (other_program, other)
        for other_program, other in painted
        if other_program != program and other.low < access.high and access.low < other.high
        if access.view.overlaps(other.view)
    )
