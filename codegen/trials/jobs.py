"""Work for the tuner's processes. A job names what it needs, since specs and kernels do not pickle."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
import triton.testing
from triton.runtime.errors import OutOfResources, PTXASError

from ... import simulator
from ...simulator import toolchain
from ...simulator.clock.timeline import Stretch
from ..errors import CubeloomError
from ..graph import Kernel, Operator, Variant
from ..graph.terms import All, SizeOf
from ..schedule.sizes import Sizes
from .cases import Case, small_case, widest_types
from .check import check
from .hopper import compile_for_hopper
from .search import Cost
from .subject import Subject, load_subject

SAMPLE = 3  # tasks: enough to fill a pipeline
DOUBT = 0.3  # candidates are ranked by their mean time as each uncertain rate is off by so much, either way
BACKEND_WITH = {2: toolchain.DEFAULT_BACKEND, 1: "1.0.0"}  # so many vector cores


@dataclass(frozen=True)
class Job:
    folder: Path
    package: Path
    variant: Variant
    target: str
    sizes: dict[str, Sizes]  # by kernel
    cores: int = 2  # vector cores

    def open(self) -> tuple[Subject, list[Kernel]]:
        subject = load_subject(self.folder, self.package)
        kernels = [kernel for kernel in subject.family.kernels if kernel.name in self.sizes]
        for kernel in kernels:
            subject.use_sizes(kernel, self.target, self.variant, self.sizes[kernel.name], self.cores)
        return subject, kernels


def _own_sizes(subject: Subject, job: Job, kernel: Kernel) -> dict[str, int]:
    (schedule,) = (each for each in subject.family.schedules if (each.kernel, each.target) == (kernel, job.target))
    return {axis.extent: size for axis, size in schedule.typical.items()}


def _reaching_sizes(subject: Subject, job: Job, kernel: Kernel) -> dict[str, int]:
    """What a small case needs for an operator to choose a kernel. Those for spare cores can need very large ones."""
    guards = [call.when for call in subject.family.calls() if call.kernel is kernel]
    if kernel.ranks or kernel.spare_axes or not all(guards):
        return {}
    tested = {part.axis.extent for guard in guards for part in All(guard).parts() if isinstance(part, SizeOf)}
    return {name: size for name, size in _own_sizes(subject, job, kernel).items() if name in tested}


def _usual(subject: Subject, job: Job, kernel: Kernel) -> Case:
    """The typical shape. Switches are on, unless the kernel has an optional input or an operator must call it."""
    plain = kernel.windows or kernel.cut or any(param.optional for param in kernel.params)
    few = {each.extent: 1 for axis in kernel.spare_axes for each in axis.spare}  # or no core would be spare
    return Case(subject.family.typical(job.variant) | few | _own_sizes(subject, job, kernel), everything=not plain)


def model(job: Job) -> Cost | str:
    """One kernel's modelled cycles at the typical shape, or why it has none."""
    subject, (kernel,) = job.open()
    try:
        with simulator.simulate(backend=BACKEND_WITH[job.cores], vector_cores=job.cores, sample=SAMPLE) as run:
            launch = subject.launcher(kernel, _usual(subject, job, kernel), subject.device("cpu"), steady=True)
            run.launches.clear()
            launch()
    except simulator.Fault as fault:
        overflow = isinstance(fault, simulator.OnChipOverflow)
        return subject.explained(fault, _usual(subject, job, kernel), job.cores) if overflow else fault.problem
    doubted = ({kind: factor} for kind in Stretch._fields for factor in (1 - DOUBT, 1 + DOUBT))
    return Cost(fmean(sum(each.cycles_if(**how) for each in run.launches) for how in doubted), run.cycles)


def confirm(job: Job, backend: str) -> str | None:
    """Why a back end does not compile one kernel with the widest dtypes, however it is called, if it does not."""
    subject, (kernel,) = job.open()
    case = small_case(subject.family, job.variant, widest_types(subject.family))
    case = replace(case, extents={**case.extents, **_reaching_sizes(subject, job, kernel)})
    try:
        with simulator.simulate(backend=backend, vector_cores=job.cores, cores=1, compile_only=True):
            for everything in {False, any(param.is_switch for param in kernel.params)}:
                subject.launcher(kernel, replace(case, everything=everything), subject.device("cpu"))()
            for operator, everything in product(subject.family.operators, (False, True)):
                if any(call.kernel is kernel for call in operator.calls(job.target)):
                    subject.run_only(kernel, operator, replace(case, everything=everything))
    except simulator.Fault as fault:
        return fault.problem
    return None


def warm(job: Job) -> str | None:
    """Fill Triton's cache with one CUDA kernel, so that `measure` need not wait for the compiler."""
    subject, (kernel,) = job.open()
    try:
        case = replace(_usual(subject, job, kernel), extents=small_case(subject.family, job.variant).extents)
        subject.launcher(kernel, case, subject.device("cuda", has_groups=False))()
    except (OutOfResources, PTXASError) as error:
        return str(error)
    torch.cuda.synchronize()
    return None


def measure(job: Job) -> Cost:
    subject, (kernel,) = job.open()
    launch = subject.launcher(kernel, _usual(subject, job, kernel), subject.device("cuda", has_groups=False))
    time = float(triton.testing.do_bench(launch, warmup=10, rep=40, return_mode="median"))
    return Cost(time, time)


def fit_hopper(job: Job, kernel_name: str, groups: bool) -> str | None:
    subject, _ = job.open()
    kernel = next(kernel for kernel in subject.family.kernels if kernel.name == kernel_name)
    try:
        compile_for_hopper(subject, kernel, small_case(subject.family, job.variant), groups)
    except CubeloomError as error:
        return str(error)
    return None


def _cases(subject: Subject, job: Job) -> Iterator[tuple[Operator, Case]]:
    """A small one for each operator, and one more for each kernel that runs at other sizes."""
    small = small_case(subject.family, job.variant)
    for operator in subject.family.operators:
        calls = (call for call in operator.calls(job.target) if call.may_run(dict(job.variant.extents)))
        own = (_reaching_sizes(subject, job, call.kernel).items() for call in calls)
        for sizes in dict.fromkeys([(), *map(tuple, own)]):
            yield operator, replace(small, extents={**small.extents, **dict(sizes)})


class TooLarge(NamedTuple):
    kernel: str
    problem: str


def verify(job: Job, backend: str | None) -> TooLarge | str | None:
    """What is wrong with the family's operators, run with these sizes on an Ascend back end or (None) the GPU."""
    subject, _ = job.open()
    for operator, case in _cases(subject, job):
        try:
            if backend:
                with simulator.simulate(backend=backend, vector_cores=job.cores, cores=1):
                    failures = check(subject, operator, case).failures
            else:
                with subject.with_device(has_groups=False):  # warp groups would stand in for the tuned kernels
                    failures = check(subject, operator, case, "cuda").failures
        except simulator.OnChipOverflow as fault:
            return TooLarge(fault.kernel, fault.problem)
        except simulator.Fault as fault:
            failures = [f"kernel `{fault.kernel}`: {fault.problem}"]
        if failures:
            return f"`{operator.name}` on {f'back end {backend}' if backend else 'the GPU'}: {'; '.join(failures)}"
    return None
