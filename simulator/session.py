"""`simulate`: the settings under which launches run, and the record of them."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from . import tensors, toolchain
from .chips import DEFAULT_CHIP, Chip, find_chip
from .errors import Fault, KernelWarning
from .front_end import TIME_LIMIT
from .launcher import Launch


@dataclass
class Run:
    """The settings of a `simulate` block, and the launches made inside it."""

    chip: Chip
    backend: str = toolchain.DEFAULT_BACKEND
    vector_cores: int = 2
    sample: int | None = None
    compile_only: bool = False
    time_limit: float = TIME_LIMIT
    later_defaults: bool = False
    warm_l2: bool = False
    launches: list[Launch] = field(default_factory=list)
    compiles: int = 0
    faults: list[Fault] = field(default_factory=list)  # every one that was raised, even if it was then caught
    noted: dict[object, KernelWarning] = field(default_factory=dict, repr=False)  # by what each is about

    @property
    def warnings(self) -> list[KernelWarning]:
        return list(dict.fromkeys(self.noted.values()))

    @property
    def later(self) -> bool:
        """Whether it stands for a release of triton-ascend after 3.2.0."""
        return self.vector_cores == 2

    @property
    def computes(self) -> bool:
        """Whether outputs mean anything."""
        return not self.sample and not self.compile_only

    @property
    def cycles(self) -> int:
        """Modelled cycles of the whole chip, over all launches."""
        return sum(launch.cycles for launch in self.launches)

    @property
    def gm_bytes(self) -> int:
        return sum(launch.gm_bytes for launch in self.launches)


class _Active(threading.local):
    """Autograd runs the backward of CPU tensors on the calling thread, so a thread's block covers it."""

    run: Run | None = None


_active = _Active()


def in_block() -> bool:
    return _active.run is not None


def current() -> Run:
    """The innermost `simulate` block, or the default settings."""
    return _active.run or Run(find_chip(DEFAULT_CHIP))


@contextmanager
def simulate(
    chip: str = DEFAULT_CHIP,
    backend: str = toolchain.DEFAULT_BACKEND,
    *,
    vector_cores: int = 2,
    cores: int | None = None,
    sample: int | None = None,
    compile_only: bool = False,
    time_limit: float = TIME_LIMIT,
    later_defaults: bool = False,
    warm_l2: bool = False,
) -> Iterator[Run]:
    """Choose how launches on CPU tensors are compiled, and record them.

    `vector_cores=1` hides `sub_vec_id`, as on triton-ascend 3.2.0. `cores` shrinks the chip, so that few tasks
    are enough to wrap a persistent kernel's rings. With `sample=n`, a launch is timed from about n of its tasks;
    with `compile_only`, it is not run. Either way its outputs are meaningless. A launch with no float tensor is never
    sampled, since the integers that it writes may steer later ones. `later_defaults` turns on the compile options that
    releases of triton-ascend after 3.2.0 do. `warm_l2` times each launch as if it had just run once.
    """
    if backend not in toolchain.BACKENDS:
        raise ValueError(f"backend: unknown version {backend!r}; choose from {', '.join(toolchain.BACKENDS)}")
    if vector_cores not in (1, 2):
        raise ValueError(f"vector_cores: expected 1 or 2, got {vector_cores!r}")
    if sample is not None and sample < 1:
        raise ValueError(f"sample: expected a positive number of tasks, got {sample!r}")
    if cores is not None and cores < 1:
        raise ValueError(f"cores: expected a positive number, got {cores!r}")
    outer, model = _active.run, find_chip(chip)
    _active.run = Run(
        replace(model, cores=cores or model.cores),
        backend,
        vector_cores,
        sample,
        compile_only,
        time_limit,
        later_defaults,
        warm_l2,
    )
    try:
        yield _active.run
    finally:
        _active.run = outer


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor of NaNs (-1 for integers), so that an element that no kernel writes shows."""
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if current().computes:
        tensors.poison(tensor)
    return tensor
