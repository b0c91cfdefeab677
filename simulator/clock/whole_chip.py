"""Times a launch: its programs take turns on the cores, and no launch outruns what all cores share.

Programs drift apart, so while one waits another uses the shared unit. The time is therefore the longest of these, not
their sum.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ..chips import Chip
from ..memory import Memory
from .meter import Meter
from .timeline import AS_FITTED, Span, Stretch, Timing, time_program


@dataclass
class WholeChip:
    chip: Chip
    runs: Sequence[tuple[float, Sequence[Meter]]]  # the programs that ran, each with how many it stands for
    programs: int
    slots: int  # how many run at once
    argument_lines: Sequence[int]  # for each core of a program, the cache lines of arguments that it reads
    sampled: bool
    fill: float  # the mean program's tasks over those of the busiest, which is the one that is sampled
    warm_l2: bool
    _slots: dict[Stretch, list[tuple[float, Timing]]] = field(default_factory=dict)

    @property
    def gm_bytes(self) -> float:
        return self.fill * sum(weight * view.bytes for weight, meters in self.runs for view, _, _ in meters[0].traffic)

    @cached_property
    def _hbm(self) -> tuple[dict[Memory, float], float, float]:
        """The part of each tensor's loads that comes from HBM, and the bytes that HBM reads and writes.

        A tensor that fits L2 crosses once. A larger one crosses once for each program that touches a part of it. What a
        program stores before it loads is in L2.
        """
        loaded: defaultdict[Memory, float] = defaultdict(float)
        distinct: defaultdict[tuple[Memory, bool], float] = defaultdict(float)
        for weight, meters in self.runs:
            spans: defaultdict[tuple[Memory, bool], dict[tuple[int, int], int]] = defaultdict(dict)
            stored_first: dict[Memory, bool] = {}
            for view, size, stores in meters[0].traffic:
                memory = view.allocation.memory
                loaded[memory] += weight * size * (not stores)
                if not stored_first.setdefault(memory, stores) or stores:
                    spans[memory, stores][view.span()] = size
            for key, sizes in spans.items():  # both are upper bounds: tiles can overlap, and spans have gaps
                distinct[key] += weight * min(sum(sizes.values()), _covered(sizes))
        fits = self.chip.l2_mib * 2**20
        if self.warm_l2 and sum(len(memory.data) for memory in {memory for memory, _ in distinct}) <= fits:
            return {}, 0.0, 0.0
        cold, crossing = {}, [0.0, 0.0]
        for (memory, stores), moved in distinct.items():
            if len(memory.data) <= fits and not memory.is_private:
                moved = min(moved, len(memory.data) / self.fill)
            if memory.is_private and self.programs <= self.slots:
                continue
            crossing[stores] += self.fill * moved
            if not stores and loaded[memory] > 0:
                cold[memory] = min(moved / loaded[memory], 1.0)
        return cold, *crossing  # type: ignore[return-value]

    def _alone(self, meters: Sequence[Meter], spans: bool = False, stretch: Stretch = AS_FITTED) -> Timing:
        traces = {meter.name: (meter.trace, meter.cycles) for meter in meters}
        return time_program(traces, self.chip, self._hbm[0], spans, stretch)

    @property
    def spans(self) -> list[Span]:
        return (self._alone(self.runs[0][1], spans=True).spans or []) if self.runs else []

    def _busiest_slot(self, stretch: Stretch) -> list[tuple[float, Timing]]:
        """The programs of the core that ends last, each with how many it stands for."""
        timings = [(weight, self._alone(meters, stretch=stretch)) for weight, meters in self.runs]
        if self.sampled:
            waves = math.ceil(self.programs / self.slots)
            return [(weight / self.programs * waves, timing) for weight, timing in timings]
        slots: list[tuple[float, int, list[tuple[float, Timing]]]] = [(0.0, slot, []) for slot in range(self.slots)]
        for _, timing in timings:
            end, slot, taken = slots[0]
            taken.append((1.0, timing))
            heapq.heapreplace(slots, (end + self._start + timing.cycles, slot, taken))
        return max(slots)[2]

    @property
    def _start(self) -> float:
        return self.chip.program_cycles + max(self.argument_lines) * self.chip.scalar["miss"]

    @cached_property
    def _shared(self) -> dict[str, float]:
        """The busy time of what all cores share."""
        chip, (_, read, written) = self.chip, self._hbm
        moved = sum(weight * size for weight, meters in self.runs for _, size, _ in meters[0].traffic)
        flags = sum(weight * meter.flags for weight, meters in self.runs for meter in meters)
        return {
            "L2": self.fill * moved / (chip.chip_l2_rate * chip.cores),
            "HBM": (read + written + chip.turnaround * min(read, written)) / (chip.chip_hbm_rate * chip.cores),
            "flags": self.fill * flags * chip.flag_cycles,
            "starts": self.programs * sum(self.argument_lines) * chip.argument_line_cycles,
        }

    @cached_property
    def timing(self) -> Timing:
        return self.stretched(AS_FITTED)

    def stretched(self, stretch: Stretch) -> Timing:
        total, on_core = Timing(), stretch._replace(l2=1.0, flags=1.0, starts=1.0)
        if not self.runs:
            return total
        if on_core not in self._slots:
            self._slots[on_core] = self._busiest_slot(on_core)
        for count, timing in self._slots[on_core]:
            total.cycles += count * (self._start + timing.cycles)
            for name, busy in timing.busy.items():
                total.busy[name] += count * busy
        shared = {name: busy * getattr(stretch, name.lower(), 1.0) for name, busy in self._shared.items()}
        # The first programs all ask for their arguments at once, and the last of all must still run once it has them.
        first_wave = shared["starts"] * min(self.slots / self.programs, 1)
        last_program = total.cycles / math.ceil(self.programs / self.slots)
        longest = max(first_wave + total.cycles, shared["starts"] + last_program, *shared.values())
        total.cycles = self.chip.launch_cycles + longest
        total.busy |= shared
        return total


def _covered(spans: Iterable[tuple[int, int]]) -> int:
    """The length of the union of some ranges."""
    length = reached = 0
    for low, high in sorted(spans):
        length += max(high - max(low, reached), 0)
        reached = max(reached, high)
    return length
