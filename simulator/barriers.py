"""Barriers across the programs of a launch: one series among the cubes, and one among the vector cores."""

from collections import defaultdict
from dataclasses import dataclass, field

SERIES = 2  # a vector clock ends with how many barriers of each series it has passed


@dataclass
class Barrier:
    series: int
    number: int = 0  # its place in the series, once all have arrived
    arrivals: defaultdict[int, list[list[int]]] = field(default_factory=lambda: defaultdict(list))  # clocks, by program
    missing: int = 0


class Barriers:
    def __init__(self, programs: int) -> None:
        self._programs = programs
        self._open: dict[tuple[int, int, int], Barrier] = {}
        self._arrived: defaultdict[tuple[int, int, int], int] = defaultdict(int)
        self._passed: list[list[Barrier]] = [[] for _ in range(SERIES)]

    def arrive(self, program: int, core: int, peers: int, flag: int, clock: list[int]) -> Barrier:
        """`peers` is how many cores of its kind a program has."""
        series = min(core, 1)
        self._arrived[program, core, flag] += 1
        key = (series, flag, self._arrived[program, core, flag])
        barrier = self._open.setdefault(key, Barrier(series, missing=self._programs * peers))
        barrier.arrivals[program].append(clock)
        barrier.missing -= 1
        if not barrier.missing:
            self._passed[series].append(barrier)
            barrier.number = len(self._passed[series])
        return barrier

    def releases(self, program: int) -> list[list[list[int]]]:
        """For each series and each of its barriers, the clock of what the program had finished by then."""
        return [[join(barrier.arrivals[program]) for barrier in series] for series in self._passed]


def join(clocks: list[list[int]]) -> list[int]:
    return [max(ticks) for ticks in zip(*clocks, strict=True)]
