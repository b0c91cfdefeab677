"""Writes down what one core does, for the timeline."""

from collections.abc import Hashable, Iterable

from ..chips import Chip
from ..memory import Memory, View
from .timeline import Event, Step

LINE, CACHED_LINES = 64, 256  # the scalar unit's cache of global memory


class Meter:
    def __init__(self, chip: Chip, name: str, traffic: list[tuple[View, int, bool]]) -> None:
        self.chip, self.name = chip, name
        self.traffic = (
            traffic  # the whole program's transfers: what moves, its bytes in sectors, and whether it is stored
        )
        self.trace: list[Event] = []
        self.instructions = 0  # the translated program adds to it
        self.stalls = 0.0  # the scalar unit's cycles beyond one for each instruction
        self.scalar_accesses = 0
        self.flags = 0
        self._each = chip.scalar["instruction"]
        self._lines: dict[tuple[Memory, int], None] = {}

    @property
    def cycles(self) -> float:
        return self.instructions * self._each + self.stalls

    def record(self, step: Step, pipe: str, detail: object = None) -> None:
        self.trace.append((step, pipe, self.instructions * self._each + self.stalls, detail))

    def work(self, pipe: str, cycles: float, latency: float) -> None:
        self.record(Step.WORK, pipe, (cycles, latency))

    def set(self, pipe: str, key: Hashable, latency: float = 0.0) -> None:
        self.record(Step.SET, pipe, (key, latency + self.chip.vector_head * (pipe == "V")))

    def wait(self, pipe: str, key: Hashable) -> None:
        self.record(Step.WAIT, pipe, key)

    def follow(self, first: str, then: str, latency: float = 0.0) -> None:
        """An event inside a function of the op library."""
        self.set(first, key := (self.name, first, then), latency)
        self.wait(then, key)

    def issue(self, instructions: float) -> None:
        self.stalls += instructions * self._each

    def access(self, ub_reads: int = 0, writes: int = 0, cache_reads: int = 0) -> None:
        """By the scalar unit. An index or a length that it reads from global memory is no mark of a scalarised tile."""
        self.scalar_accesses += ub_reads + writes
        self.stalls += ub_reads * self.chip.scalar["read from UB"] + (writes + cache_reads) * self.chip.scalar["access"]

    def fetch(self, memory: Memory, lines: Iterable[int]) -> None:
        """The scalar unit waits for each line that its cache lacks. A program starts with none."""
        for line in lines:
            if self._lines.pop((memory, line), True):
                self.stalls += self.chip.scalar["miss"]
                if len(self._lines) == CACHED_LINES:
                    del self._lines[next(iter(self._lines))]
            self._lines[memory, line] = None


class NoMeter(Meter):
    """For a launch whose time nobody will ask for."""

    def record(self, step: Step, pipe: str, detail: object = None) -> None:
        pass
