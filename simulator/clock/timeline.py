"""Times one program from the traces of its cores, as if it had the chip to itself.

Pipes are in order. An op occupies its pipe for size / rate, and completes one latency later. The scalar unit hands each
op to its pipe, and runs ahead until it must wait.
"""

from collections import defaultdict, deque
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from ..chips import Chip
from ..memory import Memory

PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "FIX")


class Step(Enum):
    WORK = auto()  # detail: (cycles, latency)
    TRANSFER = auto()  # detail: a Transfer
    SET = auto()  # detail: (the event or flag, its latency)
    WAIT = auto()  # detail: the event or flag; on pipe S it holds the whole core
    BARRIER = auto()


class Transfer(NamedTuple):
    memory: Memory
    route: str  # a key of the chip's rates
    size: int  # bytes, with each row rounded out to whole sectors
    rows: int


Event = tuple[Step, str, float, Any]  # step, pipe, the scalar unit's cycles so far, detail
Process = Iterator[None]  # yields while it is blocked


class Span(NamedTuple):
    """A time for which a pipe is at work, or is held by a flag."""

    core: str
    pipe: str
    start: float
    end: float
    waiting: bool


@dataclass
class Timing:
    cycles: float = 0.0
    busy: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by "core.pipe"
    spans: list[Span] | None = None  # if they are asked for


class Stretch(NamedTuple):
    """Factors for the times that follow from the less certain rates."""

    scalar: float = 1.0
    vector: float = 1.0
    transfers: float = 1.0  # of one core
    l2: float = 1.0
    flags: float = 1.0
    starts: float = 1.0


AS_FITTED = Stretch()


class _Timeline:
    def __init__(self, chip: Chip, cold: Mapping[Memory, float], spans: bool, stretch: Stretch) -> None:
        self.chip, self.cold, self.stretch = chip, cold, stretch
        self.tokens: defaultdict[Hashable, deque[Any]] = defaultdict(deque)
        self.sleepers: dict[Hashable, Process] = {}
        self.ready: list[Process] = []
        self.current: Process = iter(())
        self.timing = Timing(spans=[] if spans else None)

    def note(self, core: str, pipe: str, start: float, end: float, waiting: bool) -> None:
        if self.timing.spans is not None and end > start:
            self.timing.spans.append(Span(core, pipe, start, end, waiting))

    def post(self, key: Hashable, value: Any) -> None:
        self.tokens[key].append(value)
        if key in self.sleepers:
            self.ready.append(self.sleepers.pop(key))

    def sleep(self, key: Hashable) -> Process:
        while not self.tokens[key]:
            self.sleepers[key] = self.current
            yield None

    def issue(self, core: str, trace: Sequence[Event], total: float) -> Process:
        """The scalar unit: hands each event to its pipe, stamped with the time of issue."""
        stalled, total = 0.0, total * self.stretch.scalar
        for step, pipe, issued, detail in trace:
            worked = issued * self.stretch.scalar
            now = worked + stalled
            awaited: Sequence[Hashable] = ()
            if pipe == "ALL":
                awaited = [(core, other, "drained") for other in PIPES[1:]]
                for other, drained in zip(PIPES[1:], awaited, strict=True):
                    self.post((core, other), (Step.SET, now, (drained, 0)))
            elif pipe != "S":
                self.post((core, pipe), (step, now, detail))
            elif step is Step.SET:
                self.post(detail[0], now + detail[1])
            elif step is Step.WAIT:
                awaited = (detail,)
            for key in awaited:
                yield from self.sleep(key)
                before, stalled = stalled, max(stalled, self.tokens[key].popleft() - worked)
                self.note(core, "S", worked + before, worked + stalled, True)
        self.timing.busy[f"{core}.S"] = total
        self.timing.cycles = max(self.timing.cycles, total + stalled)

    def cost(self, pipe: str, transfer: Transfer) -> tuple[float, float]:
        """Stores end in L2, so only loads wait for HBM."""
        chip, route = self.chip, transfer.route
        per_byte, latency = 1 / chip.l2_rate[route], float(chip.latency[pipe])
        if route in chip.hbm_rate and (cold := self.cold.get(transfer.memory)):
            per_byte += cold * (1 / chip.hbm_rate[route] - per_byte)
            latency += cold * chip.latency["HBM"]
        return max(transfer.size * per_byte, transfer.rows * chip.row_cycles), latency

    def pipe(self, core: str, pipe: str) -> Process:
        queue, name, busy = self.tokens[core, pipe], f"{core}.{pipe}", self.timing.busy
        free = done = 0.0
        factor = self.stretch.vector if pipe == "V" else 1.0 if pipe in ("M", "MTE1") else self.stretch.transfers
        while True:
            if not queue:
                self.timing.cycles = max(self.timing.cycles, done)
                yield from self.sleep((core, pipe))
            step, issued, detail = queue.popleft()
            free = start = max(free, issued)
            if step is Step.SET:
                self.post(detail[0], max(free, done) + detail[1])
                continue
            if step is Step.WAIT:
                yield from self.sleep(detail)
                free = max(free, self.tokens[detail].popleft())
            else:
                if step is Step.BARRIER:
                    free = max(free, done)
                else:
                    cycles, latency = detail if step is Step.WORK else self.cost(pipe, detail)
                    free += cycles * factor
                    done = max(done, free + latency * factor)
                busy[name] += free - start
            self.note(core, pipe, start, free, step is Step.WAIT)

    def run(self) -> Timing:
        while self.ready:
            self.current = self.ready.pop()
            next(self.current, None)
        return self.timing


def time_program(
    traces: Mapping[str, tuple[Sequence[Event], float]],
    chip: Chip,
    cold: Mapping[Memory, float],
    spans: bool = False,
    stretch: Stretch = AS_FITTED,
) -> Timing:
    """`traces` gives each core's events and its scalar unit's cycles, and `cold` the part of each memory's loads that
    come from HBM."""
    timeline = _Timeline(chip, cold, spans, stretch)
    for core, (trace, total) in traces.items():
        timeline.ready += [timeline.pipe(core, pipe) for pipe in PIPES[1:]]
        timeline.ready.append(timeline.issue(core, trace, total))
    return timeline.run()
