"""Runs the programs of a compiled kernel on the virtual chip, and reports on the launch."""

import gc
import linecache
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from .barriers import Barriers
from .chips import Chip, find_chip
from .clock.meter import LINE
from .clock.timeline import Span, Stretch
from .clock.whole_chip import WholeChip
from .compiler import Compiled
from .core import Core, OnChipBuffer, Program, run_programs
from .errors import Deadlock, KernelWarning, Race
from .memory import Allocation, Memory, View, element_bits
from .mlir import Op
from .races import READ, Footprints, History
from .translate import translate

TASKS = "tasks"  # a persistent kernel's argument of this name lets a launch be timed from a few tasks
Holder = Callable[[int], Allocation | None]


@dataclass
class Launch:
    """One launch. Times are modelled cycles."""

    compiled: Compiled
    grid: tuple[int, ...]
    chip: Chip
    arguments: Mapping[str, int]  # the size in bytes of each tensor
    constants: Mapping[str, Any] = field(default_factory=dict)  # the arguments that it was compiled for
    warm_l2: bool = False
    # The programs that ran. A launch's totals are these, weighted; with sampling, weights extrapolate.
    runs: list[tuple[float, Program]] = field(default_factory=list, repr=False)
    extrapolated: bool = False
    fill: float = 1.0  # the mean program's tasks over those of the busiest, which is the one that is sampled
    warnings: list[KernelWarning] = field(default_factory=list)

    @property
    def kernel(self) -> str:
        return self.compiled.source.name

    @property
    def ir(self) -> str:
        return self.compiled.ir

    @property
    def on_chip(self) -> dict[str, int]:
        return self.compiled.on_chip

    @property
    def slots(self) -> int:
        """How many programs the chip runs at once."""
        return self.chip.cores * (1 if self.compiled.cube else 2)

    @property
    def programs(self) -> int:
        """How many the driver starts. A loop over programs strides by the real chip's cores, even on a shrunk one."""
        cores = find_chip(self.chip.name).cores * self.slots // self.chip.cores
        return min(math.prod(self.grid), cores) if self.compiled.loops_over_programs else math.prod(self.grid)

    @cached_property
    def _clock(self) -> WholeChip:
        runs = [(weight, [core.meter for core in program.cores]) for weight, program in self.runs]
        lines = [_argument_lines(function) for function in _functions(self.compiled).values()]
        return WholeChip(self.chip, runs, self.programs, self.slots, lines, self.extrapolated, self.fill, self.warm_l2)

    @property
    def gm_bytes(self) -> int:
        return round(self._clock.gm_bytes)

    @property
    def scalar_accesses(self) -> int:
        """Elements read from on-chip memory or written one at a time: the mark of a scalarised tile op."""
        return round(sum(weight * meter.scalar_accesses for weight, meters in self._clock.runs for meter in meters))

    @property
    def cycles(self) -> int:
        return round(self._clock.timing.cycles)

    def cycles_if(self, **factors: float) -> int:
        """With some kinds of time stretched, as in `cycles_if(flags=1.3)`. `Stretch` lists them."""
        return round(self._clock.stretched(Stretch(**factors)).cycles)

    @property
    def pipes(self) -> dict[str, int]:
        """The busy time of each pipe of the AI core that ends last, and of what all cores share."""
        return {name: round(busy) for name, busy in sorted(self._clock.timing.busy.items()) if busy}

    @property
    def spans(self) -> list[Span]:
        """What each pipe does and when, in the first program that ran, if it had the chip to itself."""
        return self._clock.spans

    @property
    def buffers(self) -> list[OnChipBuffer]:
        """Where the compiler has put that program's tiles. The second vector core's are like the first's."""
        cores = self.runs[0][1].cores if self.runs else []
        return sorted({buffer for core in cores for buffer in core.buffers()}, key=lambda buffer: buffer[:3])


def _functions(compiled: Compiled) -> dict[int, Op]:
    """By the number of the core that runs each."""
    functions = enumerate((compiled.cube, compiled.vector, compiled.cube and compiled.vector))
    return {number: function for number, function in functions if function}


def _argument_lines(function: Op) -> int:
    """The cache lines that hold the arguments that it uses. The driver packs them in order, each on its own edge."""
    body, lines, end = function.regions[0], set(), 0
    used = {operand for op in function.walk() for operand in op.operands}
    for argument, kind in zip(body.arguments, body.types, strict=True):
        size = 8 if kind.startswith("memref") else max(element_bits(kind) // 8, 4)
        end += -end % size + size
        if argument in used:
            lines.add((end - 1) // LINE)
    return len(lines)


@contextmanager
def _without_collections() -> Iterator[None]:
    """A launch makes millions of objects that stay alive, and Python's collector would walk them again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@_without_collections()
def execute(
    launch: Launch, arguments: dict[str, Any], holder: Holder, timed: bool, sample: int | None
) -> dict[Memory, list[View]]:
    """Run and check every program, and return what they stored. With `sample`, run just enough to time them."""
    programs = launch.programs
    persistent = programs <= launch.slots and isinstance(arguments.get(TASKS), int)
    if not sample or (programs <= sample and not persistent):
        return _check(launch, arguments, holder, timed)

    def run(weight: float, index: int, values: Mapping[str, Any]) -> None:
        program = _program(launch, index, holder, Barriers(1), None, True)
        _run([(program, _threads(launch, program, values))])
        launch.runs.append((weight, program))

    launch.extrapolated = True
    each = math.ceil(arguments[TASKS] / programs) if persistent and programs else 0
    launch.fill = arguments[TASKS] / programs / each if each else 1.0
    if each > 3 * sample:
        # Time is linear in the number of tasks once the pipeline is full, so two short runs fix the line.
        beyond = (each - sample) / sample
        for tasks, weight in ((sample, 1 - beyond), (2 * sample, beyond)):
            run(weight * programs, 0, {**arguments, TASKS: tasks * programs})
    elif programs:
        chosen = [0] if persistent else [index * programs // sample for index in range(sample)]
        for index in chosen:
            run(programs / len(chosen), index, arguments)
    return {}


def _check(launch: Launch, arguments: Mapping[str, Any], holder: Holder, timed: bool) -> dict[Memory, list[View]]:
    """Programs run one after another, unless a barrier needs them all at once."""
    compiled, programs, footprints = launch.compiled, launch.programs, Footprints()
    barriers, barrier = Barriers(programs), compiled.barrier
    if barrier and programs > launch.slots:
        problem = f"deadlock: a barrier waits for all {programs} programs, and the chip holds {launch.slots} at once"
        raise Deadlock(launch.kernel, compiled.site(barrier), problem)
    for together in [range(programs)] if barrier else ([index] for index in range(programs)):
        started = [_program(launch, index, holder, barriers, History(), timed) for index in together]
        _run([(program, _threads(launch, program, arguments)) for program in started])
        for program in started:
            assert program.history
            footprints.add(program.index, program.history, barriers.releases(program.index), settled=not barrier)
            launch.warnings += [each for each in program.warnings if each not in launch.warnings]
            program.history = None
            if timed:
                launch.runs.append((1.0, program))
    for clash in footprints.clashes():
        access, other, name = clash.access, clash.other, clash.access.view.allocation.name
        if not clash.same_value:
            problem = (
                f"race on {name}: nothing orders this {access.kind} by program {clash.program} "
                f"and the {other.kind} by program {clash.other_program} at {other.site}"
            )
            if access.site == other.site and access.kind == READ and "atomic" in linecache.getline(*access.site):
                problem += f". Back end {compiled.backend} reads what this atomic returns with a plain load"
            raise Race(launch.kernel, access.site, problem)
        problem = f"programs {clash.program} and {clash.other_program} store the same values in one part of {name}"
        launch.warnings.append(KernelWarning(launch.kernel, access.site, problem))
    return footprints.stored()


def _program(
    launch: Launch, index: int, holder: Holder, barriers: Barriers, history: History | None, timed: bool
) -> Program:
    compiled = launch.compiled
    return Program(
        launch.kernel,
        index,
        launch.programs,
        launch.chip,
        compiled.backend,
        history,
        timed,
        compiled.one_vector_stores,
        compiled.lowered["split"],
        holder,
        barriers,
    )


def _threads(launch: Launch, program: Program, arguments: Mapping[str, Any]) -> list[Iterator[None]]:
    values = (0, None, None, *arguments.values(), *(*launch.grid, 1, 1)[:3])  # first the compiler's hidden arguments
    functions = _functions(launch.compiled)
    program.cores += [Core(program, number) for number in functions]
    return [translate(launch.compiled, functions[core.number])(core, *values) for core in program.cores]


def _run(programs: Sequence[tuple[Program, Sequence[Iterator[None]]]]) -> None:
    with np.errstate(all="ignore"):
        run_programs(programs)
    for program, _ in programs:
        program.release()
