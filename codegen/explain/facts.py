"""Runs an operator on the virtual chip, and joins each launch to the plan that it came from."""

import inspect
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ... import simulator
from ...simulator.chips import SPACE_NAMES, Chip
from ...simulator.clock.timeline import Span
from ...simulator.launcher import Launch
from ..emit import compiled
from ..graph import Operator
from ..schedule.plan import Plan
from ..trials.bench import sample_for
from ..trials.cases import Case, forward_backward, make_cotangents
from ..trials.subject import Subject

PIPES = {
    "S": "scalar unit",
    "V": "vector unit",
    "M": "matrix unit",
    "MTE1": "L1 to L0",
    "MTE2": "loads",
    "MTE3": "stores",
    "FIX": "results out of L0C",
    "L2": "the chip's L2 bandwidth",
    "HBM": "the chip's HBM bandwidth",
    "flags": "the chip's unit for flags",
    "starts": "the start of programs",
}
SATURATED = 0.75  # below this, no pipe bounds a kernel: waits do
Table = list[dict[str, str]]


@dataclass
class KernelFacts:
    plan: Plan
    launch: Launch
    sizes: dict[str, int]
    source: str  # of the generated kernel

    @property
    def stages(self) -> Table:
        if not self.plan.pipelined:
            return [
                {"stage": each.name, "engine": "vector", "at": each.where.brief} for each in self.plan.kernel.stages
            ]
        longest = max(unit.delay for unit in self.plan.units)
        return [
            {
                "stage": ", ".join(stage.name for stage in unit.stages),
                "engine": unit.engine + (f", split on {unit.split.name}" if unit.split else ""),
                "lead": str(longest - unit.delay),
                "at": unit.where.brief,
            }
            for unit in self.plan.units
        ]

    @property
    def rings(self) -> Table:
        sizes = self.launch.arguments
        return [
            {
                "ring": ring.name,
                "from": ring.writer.name,
                "to": ", ".join(dict.fromkeys(read.unit.name for read in ring.reads)),
                "slots": f"{ring.depth} of {ring.dtype.name}[{', '.join(axis.name for axis in ring.layout)}]"
                + ", rounded" * ring.rounds,
                "KiB a program": f"{sizes.get(f'{ring.name}_ring', 0) / self.launch.grid[0] / 1024:,.1f}",
            }
            for ring in self.plan.rings
        ]

    @property
    def flags(self) -> Table:
        return [
            {
                "flag": str(flag.id),
                "set after": flag.sender.name,
                "awaited by": flag.receiver.name,
                "steps ahead": str(flag.ahead),
            }
            for flag in self.plan.flags
        ]

    @property
    def memories(self) -> dict[str, tuple[int, int]]:
        """The bytes in use, and those that there are."""
        room = {SPACE_NAMES[space]: size for space, size in self.launch.chip.capacity.items()}
        return {name: (used, room[name]) for name, used in self.launch.on_chip.items() if used}

    @cached_property
    def busy(self) -> dict[str, float]:
        """Each pipe's share of the time, the busiest first."""
        shares = {name: cycles / max(self.launch.cycles, 1) for name, cycles in self.launch.pipes.items()}
        return dict(sorted(shares.items(), key=lambda pair: -pair[1]))

    @property
    def verdict(self) -> str:
        if not self.busy:
            return "It has no work at this shape."
        name, share = next(iter(self.busy.items()))
        busiest = f"{name} ({PIPES[name.rpartition('.')[2]]}), busy for {share:.0%} of the time"
        if share >= SATURATED:
            return f"Bound by {busiest}."
        remedy = "leads, deeper rings or larger blocks" if self.plan.pipelined else "more elements in each task"
        if self.launch.grid[0] < self.launch.slots:
            remedy = f"smaller blocks, since only {self.launch.grid[0]} of {self.launch.slots} cores have a task"
        return f"Bound by waits: the busiest is {busiest}." + f" Try {remedy}." * (not self.plan.kernel.supplied)

    @cached_property
    def spans(self) -> list[Span]:
        return self.launch.spans


@dataclass
class Explanation:
    operator: str
    shape: dict[str, int]
    chip: Chip
    backend: str
    kernels: list[KernelFacts]  # in the order of their launches, the backward's too

    @property
    def cycles(self) -> int:
        return sum(kernel.launch.cycles for kernel in self.kernels)

    @property
    def heading(self) -> str:
        shape = " ".join(f"{name}={size}" for name, size in self.shape.items())
        time = f"{self.cycles:,} cycles, {self.cycles / self.chip.mhz / 1000:.3f} ms"
        return f"{shape}. Modelled for {self.chip.name}, back end {self.backend}: {time}"


def explain(
    subject: Subject, operator: Operator, case: Case, shape: dict[str, int], chip: str, backend: str
) -> Explanation:
    inputs, cotangents = subject.inputs(operator, case, "cpu"), make_cotangents(operator, case, "cpu")
    with simulator.simulate(chip, backend, sample=sample_for(operator)) as run:
        forward_backward(operator, subject.operator(operator), inputs, cotangents)
    plans = {plan.kernel.name: plan for plan in subject.source.plans_for("ascend")}
    module: Any = subject.module(f"{subject.family.name}.ascend")
    kernels = []
    for launch in (launch for launch in run.launches if launch.kernel in plans):
        plan = plans[launch.kernel]
        knobs = {knob.name: launch.constants.get(knob.name.upper()) for knob in plan.knobs if knob.size}
        sizes = {name: size for name, size in knobs.items() if size is not None}
        functions = (getattr(module, each.name).fn for each in (*compiled(plan).outlined, compiled(plan)))
        kernels.append(KernelFacts(plan, launch, sizes, "\n\n".join(map(inspect.getsource, functions))))
    return Explanation(operator.name, shape, run.chip, backend, kernels)
