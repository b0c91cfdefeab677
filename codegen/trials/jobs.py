"""Work for the tuner's processes. A job names what it needs, since specs and kernels do not pickle."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
import triton.testing
from triton.runtime.errors import OutOfResources, PTXASError

from ... import simulator
from ..errors import CubeloomError
from ..graph import Kernel, Variant
from ..schedule.sizes import Sizes
from .cases import Case, small_case, widest_types
from .check import check
from .hopper import compile_for_hopper
from .subject import Subject, load_subject

SAMPLE = 3  # tasks: enough to fill a pipeline


@dataclass(frozen=True)
class Job:
    folder: Path
    package: Path
    variant: Variant
    target: str
    sizes: dict[str, Sizes]  # by kernel

    def open(self) -> tuple[Subject, list[Kernel]]:
        subject = load_subject(self.folder, self.package)
        kernels = [kernel for kernel in subject.family.kernels if kernel.name in self.sizes]
        for kernel in kernels:
            subject.use_sizes(kernel, self.target, self.variant, self.sizes[kernel.name])
        return subject, kernels


def _usual(subject: Subject, job: Job, kernel: Kernel) -> Case:
    """The typical shape. Switches are on, unless the kernel has an optional input or an operator must call it."""
    plain = kernel.windows or kernel.cut or any(param.optional for param in kernel.params)
    few = {each.extent: 1 for axis in kernel.spare_axes for each in axis.spare}  # or no core would be spare
    return Case(subject.family.typical(job.variant) | few, everything=not plain)


def model(job: Job) -> float | str:
    """One kernel's modelled cycles at the typical shape, or why it has none."""
    subject, (kernel,) = job.open()
    try:
        with simulator.simulate(sample=SAMPLE) as run:
            launch = subject.launcher(kernel, _usual(subject, job, kernel), subject.device("cpu"), steady=True)
            run.launches.clear()
            launch()
    except simulator.Fault as fault:
        overflow = isinstance(fault, simulator.OnChipOverflow)
        return subject.explained(fault, _usual(subject, job, kernel)) if overflow else fault.problem
    return run.cycles


def confirm(job: Job, backend: str) -> str | None:
    """Why a back end does not compile one kernel with the widest dtypes and its switches either way, if it does not."""
    subject, (kernel,) = job.open()
    case = small_case(subject.family, job.variant, widest_types(subject.family))
    try:
        with simulator.simulate(backend=backend, compile_only=True):
            for everything in {False, any(param.is_switch for param in kernel.params)}:
                subject.launcher(kernel, replace(case, everything=everything), subject.device("cpu"))()
    except simulator.Fault as fault:
        return fault.problem
    return None


def warm(job: Job) -> str | None:
    """Fill Triton's cache with one CUDA kernel, so that `measure` need not wait for the compiler."""
    subject, (kernel,) = job.open()
    try:
        case = replace(_usual(subject, job, kernel), extents=small_case(subject.family, job.variant).extents)
        subject.launcher(kernel, case, subject.device("cuda"))()
    except (OutOfResources, PTXASError) as error:
        return str(error)
    torch.cuda.synchronize()
    return None


def measure(job: Job) -> float:
    subject, (kernel,) = job.open()
    launch = subject.launcher(kernel, _usual(subject, job, kernel), subject.device("cuda"))
    return float(triton.testing.do_bench(launch, warmup=10, rep=40, return_mode="median"))


def fit_hopper(job: Job, kernel_name: str) -> str | None:
    subject, _ = job.open()
    kernel = next(kernel for kernel in subject.family.kernels if kernel.name == kernel_name)
    try:
        compile_for_hopper(subject, kernel, small_case(subject.family, job.variant))
    except CubeloomError as error:
        return str(error)
    return None


def verify(job: Job, backend: str | None) -> str | None:
    """What is wrong with the family's operators, run with these sizes on an Ascend back end or (None) the GPU."""
    subject, _ = job.open()
    case = small_case(subject.family, job.variant)
    for operator in subject.family.operators:
        try:
            if backend:
                with simulator.simulate(backend=backend, cores=1):
                    failures = check(subject, operator, case).failures
            else:
                failures = check(subject, operator, case, "cuda").failures
        except simulator.Fault as fault:
            failures = [f"kernel `{fault.kernel}`: {fault.problem}"]
        if failures:
            return f"`{operator.name}` on {f'back end {backend}' if backend else 'the GPU'}: {'; '.join(failures)}"
    return None
