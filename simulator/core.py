"""One cube or vector core: its memories, its pipes' clocks and its flags."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .barriers import SERIES, Barrier, Barriers, join
from .chips import SPACE_NAMES, Chip
from .clock.meter import Meter, NoMeter
from .clock.timeline import PIPES, Step
from .errors import Deadlock, FlagLeftSet, FlagOverflow, KernelWarning, OnChipOverflow, OutOfBounds, Race, Runaway, Site
from .memory import Allocation, Memory, View, dense_strides
from .races import ATOMIC, READ, WRITE, Access, History

CORE_NAMES = ("cube", "vector 0", "vector 1")
SELF_ORDERED = ("S", "M", "MTE1", "FIX")  # the others need a barrier even between their own ops
MAX_OUTSTANDING = 15
MAX_INSTRUCTIONS = 50_000_000


class Token(NamedTuple):
    """One set of a flag that no wait has taken yet."""

    clock: list[int]
    site: Site


class OnChipBuffer(NamedTuple):
    memory: str
    start: int
    end: int
    element: str
    shape: tuple[int, ...]
    site: Site


@dataclass
class Program:
    """What the cores of one program share."""

    kernel: str
    index: int
    count: int  # the launch's programs
    chip: Chip
    backend: str
    history: History | None  # None when races are not checked
    timed: bool
    one_vector_stores: bool  # the compiler has turned off the stores of vector core 1
    split: bool  # the source tells the vector cores apart
    holder: Callable[[int], Allocation | None]  # the tensor in which an address lies
    barriers: Barriers
    traffic: list[tuple[View, int, bool]] = field(default_factory=list)
    warnings: list[KernelWarning] = field(default_factory=list)
    cores: list["Core"] = field(default_factory=list)
    # Cross-core flags, by (sender, receiver, id). The compiler uses one id in both directions.
    flags: defaultdict[tuple[int, int, int], deque[Token]] = field(default_factory=lambda: defaultdict(deque))
    taken: defaultdict[tuple[int, int, int], list[int]] = field(default_factory=lambda: defaultdict(list))
    workspace: dict[int, Allocation] = field(default_factory=dict)
    memories: list[Memory] = field(default_factory=list)  # its own
    adders: dict[tuple[Any, ...], int] = field(default_factory=dict)  # the first core to add at each site and place

    def new_memory(self, space: str, size: int) -> Memory:
        self.memories.append(Memory.poisoned(space, size))
        return self.memories[-1]

    def release(self) -> None:
        for memory in self.memories:
            memory.release()

    def warn(self, site: Site, problem: str) -> None:
        if (warning := KernelWarning(self.kernel, site, problem)) not in self.warnings:
            self.warnings.append(warning)

    def note_add(self, core: int, site: Site, target: View) -> None:
        if self.split or len(self.cores) < len(CORE_NAMES) or not target.bytes:
            return
        if self.adders.setdefault((site, target.allocation, target.span()), core) != core:
            self.warn(site, f"back end {self.backend} has both vector cores make this atomic add, so it counts twice")


class Core:
    def __init__(self, program: Program, number: int) -> None:
        self.program, self.number = program, number
        self.name = CORE_NAMES[number]
        self.chip = program.chip
        self.sub_block = max(number - 1, 0)
        self.meter = (Meter if program.timed else NoMeter)(program.chip, self.name, program.traffic)
        self.waiting: tuple[int, Site] | None = None
        self._arrivals: deque[Barrier] = deque()
        self._locked = False
        self._locks: dict[int, bool] = {}  # for each lock that it has taken, whether it still holds it
        self._memories: dict[str, Memory] = {}
        self._buffers: dict[tuple[Any, ...], View] = {}
        self._ids = {pipe: number * len(PIPES) + index for index, pipe in enumerate(PIPES)}
        self._ticks = dict.fromkeys(PIPES, 0)
        self._clocks = {pipe: [0] * (len(CORE_NAMES) * len(PIPES) + SERIES) for pipe in PIPES}
        self._events: defaultdict[tuple[str, str, int], deque[Token]] = defaultdict(deque)

    def buffer(self, space: str, address: int, element: str, shape: tuple[int, ...], site: Site) -> View:
        key = (space, address, element, shape, site)
        if key not in self._buffers:
            capacity = self.chip.capacity[space]
            if space not in self._memories:
                self._memories[space] = self.program.new_memory(space, capacity)
            name = f"the {SPACE_NAMES[space]} buffer at {address} (from line {site.line})"
            view = View(
                Allocation(name, self._memories[space], address, address), element, 0, shape, dense_strides(shape)
            )
            view.allocation.end += -(-view.bytes // 32) * 32
            if view.allocation.end > capacity:
                problem = f"{name} ends at {view.allocation.end}, and {SPACE_NAMES[space]} holds {capacity} bytes"
                raise OnChipOverflow(self.program.kernel, site, problem)
            self._buffers[key] = view
        return self._buffers[key]

    def buffers(self) -> Iterator[OnChipBuffer]:
        for (space, address, element, shape, site), view in self._buffers.items():
            yield OnChipBuffer(SPACE_NAMES[space], address, view.allocation.end, element, shape, site)

    def tensor_at(self, address: int, element: str, shape: tuple[int, ...]) -> View:
        """A pointer made from a number. It may reach to the end of the tensor in which it lies, if any."""
        if not (whole := self.program.holder(address)):
            nowhere = Allocation(f"{address:#x}, which is in no tensor", Memory.poisoned("gm", 0), 0, 0)
            return View(nowhere, element, 0, shape, dense_strides(shape))
        part = Allocation(whole.name, whole.memory, whole.start + address - whole.address, whole.end)
        return View(part, element, 0, shape, dense_strides(shape))

    def workspace(self, offset: int, element: str, shape: tuple[int, ...]) -> View:
        """A buffer of the compiler's hidden workspace, which is private to the program."""
        view = View(Allocation("", Memory.poisoned("gm", 0), 0, 0), element, 0, shape, dense_strides(shape))
        known = self.program.workspace.get(offset)
        if known is None or known.end < view.bytes:
            memory = self.program.new_memory("gm", view.bytes)
            known = Allocation(f"the hidden workspace at {offset}", memory, 0, view.bytes)
            self.program.workspace[offset] = known
        view.allocation = known
        return view

    def check_progress(self, site: Site) -> None:
        if (issued := self.meter.instructions) > MAX_INSTRUCTIONS:
            problem = f"{self.name} has issued {issued} instructions: this loop is scalarised or does not end"
            raise Runaway(self.program.kernel, site, problem)

    def touch(
        self,
        pipe: str,
        site: Site,
        reads: Sequence[View],
        writes: Sequence[View],
        atomic: bool = False,
        repeats: Callable[[], bool] | None = None,
    ) -> None:
        """Issue one op on a pipe, checking its accesses for bounds and races.

        `repeats` tells whether it writes the bytes that are there already, which the other vector core may then do too.
        """
        clock = self._clocks[pipe]
        if pipe in SELF_ORDERED:
            clock[self._ids[pipe]] = self._ticks[pipe]
        clock[self._ids["S"]] = self._ticks["S"]
        self._ticks[pipe] += 1
        for view in reads:
            self._access(pipe, site, view, READ)
        for view in writes:
            self._access(pipe, site, view, ATOMIC if atomic else WRITE, repeats)

    def _access(self, pipe: str, site: Site, view: View, kind: str, repeats: Callable[[], bool] | None = None) -> None:
        low, high = view.span()
        if low == high:
            return
        allocation, program = view.allocation, self.program
        if low < allocation.start or high > allocation.end:
            raise OutOfBounds(
                program.kernel,
                site,
                f"{kind} outside {allocation.name}: program {program.index} touches bytes "
                f"{low - allocation.start} to {high - allocation.start} of {allocation.end - allocation.start}",
            )
        if (history := program.history) is None:
            return
        clock = self._clocks[pipe]
        access = Access(
            self._ticks[pipe], low, high, view, site, kind, self._ids[pipe], self._locked, (clock[-2], clock[-1])
        )
        other = history.race(access, clock)
        # With `one_vector_stores`, the other vector core's copy of a value reaches nothing.
        if other and self.number and other.pipe // len(PIPES) == 3 - self.number:
            same_values = bool(repeats and repeats()) and (other.kind == WRITE or allocation.memory.is_private)
            if same_values and not program.one_vector_stores and not allocation.memory.is_private:
                program.warn(site, f"both vector cores store the same values in {allocation.name}")
            if same_values or program.one_vector_stores:
                first = (3 - self.number) * len(PIPES)
                other = history.race(
                    access, [*clock[:first], *[MAX_INSTRUCTIONS] * len(PIPES), *clock[first + len(PIPES) :]]
                )
        if other:
            raise Race(
                program.kernel,
                site,
                f"race on {allocation.name}: nothing orders this {kind} by {_who(access)} "
                f"and the {other.kind} by {_who(other)} at {other.site}",
            )
        history.add(access)

    def _finished(self, pipe: str) -> list[int]:
        """The clock of the moment when everything issued to a pipe so far is done."""
        clock = self._clocks[pipe].copy()
        clock[self._ids[pipe]], clock[self._ids["S"]] = self._ticks[pipe], self._ticks["S"]
        return clock

    def _learn(self, pipe: str, clock: list[int]) -> None:
        for held in PIPES if pipe == "S" else (pipe,):  # the scalar unit issues to every other pipe
            self._clocks[held] = [a if a > b else b for a, b in zip(self._clocks[held], clock, strict=False)]

    def order(self, first: str, then: str) -> None:
        """An order between pipes that the hardware keeps by itself."""
        self._learn(then, self._finished(first))

    def barrier(self, pipe: str) -> None:
        if pipe == "ALL":
            everything = list(map(max, *map(self._finished, PIPES)))
            self._clocks = {each: everything.copy() for each in PIPES}
        else:
            self._clocks[pipe][self._ids[pipe]] = self._ticks[pipe]
        self.meter.record(Step.BARRIER, pipe)

    def set_event(self, source: str, target: str, event: int, site: Site) -> None:
        self._events[source, target, event].append(Token(self._finished(source), site))
        self.meter.set(source, (self.number, source, target, event))

    def wait_event(self, source: str, target: str, event: int, site: Site) -> None:
        tokens = self._events[source, target, event]
        if not tokens:
            problem = f"deadlock: {self.name} waits for event {event} from {source} to {target}, which is not set"
            raise Deadlock(self.program.kernel, site, problem)
        self._learn(target, tokens.popleft().clock)
        self.meter.wait(target, (self.number, source, target, event))

    @property
    def _partners(self) -> tuple[int, ...]:
        """A cube's set releases both vector cores, and its wait needs a set from both."""
        return (0,) if self.number else (1, 2)

    def set_flag(self, pipe: str, flag: int, site: Site) -> None:
        clock = self._finished(pipe)
        for partner in self._partners:
            key = (self.number, partner, flag)
            tokens, taken = self.program.flags[key], self.program.taken[key]
            tokens.append(Token(clock, site))
            # Whatever ran first here, the counter overflows on some schedule unless the set 15 back is known taken.
            must_be_taken = len(taken) + len(tokens) - MAX_OUTSTANDING
            seen = clock[partner * len(PIPES)]
            if must_be_taken > 0 and (must_be_taken > len(taken) or taken[must_be_taken - 1] > seen):
                problem = f"flag {flag} from {self.name} can have more than {MAX_OUTSTANDING} sets outstanding"
                raise FlagOverflow(self.program.kernel, site, problem)
            self.meter.set(pipe, key, self.chip.latency["flag"])
        self.meter.flags += 1

    def wait_flag(self, pipe: str, flag: int, site: Site) -> Iterator[None]:
        """Yields until the flag can be taken. The whole core stalls, yet only `pipe` counts as ordered."""
        keys = [(partner, self.number, flag) for partner in self._partners]
        self.waiting = (flag, site)
        while not all(self.program.flags[key] for key in keys):
            yield
        self.waiting = None
        self._ticks["S"] += 1
        for key in keys:
            clock = self.program.flags[key].popleft().clock
            # The cube passes a barrier across programs on to its vector cores by a flag, which must hold every pipe.
            relays_barrier = any(clock[series] > self._clocks["S"][series] for series in range(-SERIES, 0))
            self._learn("S" if relays_barrier else pipe, clock)
            self.program.taken[key].append(self._ticks["S"])
            self.meter.wait("S", key)

    def arrive(self, pipe: str, flag: int) -> None:
        """At a barrier across programs."""
        peers = sum(bool(core.number) == bool(self.number) for core in self.program.cores)
        self._arrivals.append(
            self.program.barriers.arrive(self.program.index, self.number, peers, flag, self._finished(pipe))
        )
        self.meter.set(
            pipe,
            (self.number, "barrier"),
            self.chip.latency["flag"] + self.program.count * peers * self.chip.flag_cycles,
        )
        self.meter.flags += 1

    def pass_barrier(self, flag: int, site: Site) -> Iterator[None]:
        barrier, self.waiting = self._arrivals.popleft(), (flag, site)
        while barrier.missing:
            yield
        self.waiting = None
        clock = join(barrier.arrivals[self.program.index])
        clock[barrier.series - SERIES] = barrier.number
        self._learn("S", clock)  # the whole core waits here
        self.meter.wait("S", (self.number, "barrier"))

    def lock(self, lock: int, site: Site) -> None:
        """The compiler's lock admits each program once, by rising index, which is the order in which they run here."""
        if lock in self._locks:
            raise Deadlock(self.program.kernel, site, f"deadlock: {self.name} waits for a second turn at a lock")
        self._locks[lock] = self._locked = True

    def unlock(self, lock: int) -> None:
        self._locks[lock] = False
        self._locked = any(self._locks.values())

    def check_events_cleared(self) -> None:
        for (source, target, event), tokens in self._events.items():
            if tokens:
                problem = f"{self.name} ends with event {event} from {source} to {target} still set"
                raise FlagLeftSet(self.program.kernel, tokens[0].site, problem)


def _who(access: Access) -> str:
    core, pipe = divmod(access.pipe, len(PIPES))
    return f"{CORE_NAMES[core]} (pipe {PIPES[pipe]})"


def run_programs(programs: Sequence[tuple[Program, Sequence[Iterator[None]]]]) -> None:
    """Run each core's thread until it waits, in turn, until all have ended or none can move."""
    running = {core: thread for each, threads in programs for core, thread in zip(each.cores, threads, strict=True)}
    while running:
        before = [(core.meter.instructions, core.waiting) for core in running]
        for core, thread in list(running.items()):
            if next(thread, True):
                del running[core]
        if before == [(core.meter.instructions, core.waiting) for core in running]:
            program = next(iter(running)).program
            waits = [(core.name, *core.waiting) for core in program.cores if core.waiting]
            stuck = "; ".join(f"{name} waits for flag {flag} at {site}" for name, flag, site in waits)
            raise Deadlock(program.kernel, waits[0][2], f"deadlock in program {program.index}: {stuck}")
    for program, _threads in programs:
        for (sender, _, flag), tokens in program.flags.items():
            if tokens:
                problem = f"flag {flag} from {CORE_NAMES[sender]} is left set {len(tokens)} time(s): no wait takes it"
                raise FlagLeftSet(program.kernel, tokens[0].site, problem)
        for core in program.cores:
            core.check_events_cleared()
