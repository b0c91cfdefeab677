"""Where kernels run: an NPU, a CUDA GPU, or for CPU tensors cubeloom's virtual Ascend chip."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

import torch
import triton
from triton.runtime.errors import OutOfResources

from .compiling import remedied
from .primitives import al, count_atomics

Shape = Sequence[int]
Start = Callable[[list], Any]
MAX_TASKS = 2**30  # kernels count tasks in 32 bits
HOPPER_SHARED_BYTES = 232448
LEAST_STEP = 32  # a narrower product could need fewer warps
KNOWN_TRITONS = ("3.6.", "3.7.", "3.8.", "3.9.")
PLAIN_FORMATS = (0, 1, 2, 30)  # of torch_npu: NCHW, NHWC, ND and NCDHW


class Device:
    target: str  # which kernels it runs: "ascend" or "cuda"
    capacity: int  # what the rules for sizes need to know: vector cores in use, or bytes of shared memory
    as_tuned = True  # whether tuned sizes fit it
    borrows_sizes = False  # whether other shapes may take the tuned sizes of a variant
    has_groups = False  # whether it runs the kernels of a family's `hopper.py`
    replays = False  # whether calls on it are recorded: see `recordings.py`
    takes_addresses = False  # whether a launch that is repeated has those in place of tensors
    cores: int  # AI cores, or multiprocessors

    def __init__(self, place: torch.device) -> None:
        self.place = place
        self.runtime = getattr(torch, place.type)
        self.withheld: dict[tuple, int] = {}  # by a rule and its extents: see `sizing.refitted`

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        """Where results must be reproducible, `torch.empty` spends a pass on filling what kernels will overwrite."""
        if not torch.are_deterministic_algorithms_enabled():
            return torch.empty(shape, dtype=dtype, device=self.place)
        storage = torch.UntypedStorage(math.prod(shape) * dtype.itemsize, device=self.place)
        return torch.empty(0, dtype=dtype, device=self.place).set_(storage).resize_(shape)

    def zeros(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.place)

    def filled(self, shape: Shape, dtype: torch.dtype, value: float | None) -> torch.Tensor:
        return self.empty(shape, dtype) if value is None else torch.full(shape, value, dtype=dtype, device=self.place)

    def cores_for_each(self, tasks: int, most: int, turns: int = 1) -> int:
        """On Ascend, so many tasks may take turns on one."""
        teams = -(-tasks // turns) if self.target == "ascend" else tasks
        return max(min(self.cores // max(teams, 1), most), 1)

    def or_stand_in(self, tensor: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor:
        """A kernel that chooses among pointers needs one for each tensor, even if that is absent or empty."""
        return tensor if tensor is not None and tensor.numel() else self.empty((1,), dtype)

    def launch(self, kernel: Any, tasks: int, programs: int, *args: Any, **kwargs: Any) -> None:
        if tasks > MAX_TASKS:
            raise ValueError(f"these shapes make {tasks} tasks, and a launch may have {MAX_TASKS}")
        if tasks:
            self.start(kernel, (programs,), args, kwargs)

    def start(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns the compiled kernel."""
        if self.runtime.current_device() == self.place.index:  # Triton launches on the current device
            return kernel[grid](*args, **kwargs)
        with self.runtime.device(self.place.index):
            return kernel[grid](*args, **kwargs)

    def may_replay(self) -> bool:
        return self.replays and not torch.are_deterministic_algorithms_enabled()

    def restart(self, compiled: Any, kernel: Any, grid: tuple[int, ...], count: int, kwargs: dict[str, Any]) -> Start:
        """A launch that has been made, as a function of its first `count` arguments."""
        return lambda args: self.start(kernel, grid, tuple(args), kwargs)


class Cuda(Device):
    target = "cuda"
    borrows_sizes = takes_addresses = True

    def __init__(self, place: torch.device, shared_bytes: int = HOPPER_SHARED_BYTES, cores: int = 1) -> None:
        super().__init__(place)
        self.cores = cores
        self.capacity, self.as_tuned = shared_bytes, shared_bytes >= HOPPER_SHARED_BYTES
        # What fits, by kernel and then by options, where those that were asked for do not.
        self._lowered: dict[Any, dict[tuple, dict[str, int]]] = {}

    def launch(self, kernel: Any, tasks: int, programs: int, *args: Any, step: str = "", **kwargs: Any) -> None:
        """Only the compiler knows how much shared memory a kernel takes.

        If that is too much, it prefetches less, and then halves `step`, the block of its loop.
        """
        lowered = self._lowered[kernel].get(tuple(kwargs.values())) if kernel in self._lowered else None
        while True:
            options = {**kwargs, **lowered} if lowered else kwargs
            try:
                return super().launch(kernel, tasks, programs, *args, **options)
            except OutOfResources:
                if (stages := options.get("num_stages", 1)) > 1:
                    less = {name: stages - 1 for name in options if name in ("num_stages", "STAGES")}
                elif options.get(step, 0) > LEAST_STEP:
                    less = {step: options[step] // 2}
                else:
                    raise
                lowered = self._lowered.setdefault(kernel, {})[tuple(kwargs.values())] = {**(lowered or {}), **less}

    def may_replay(self) -> bool:
        """Not while a profiler has asked Triton to tell it of each launch."""
        if not super().may_replay() or torch._C._cuda_getDevice() != self.place.index:
            return False
        hook = triton.knobs.runtime.launch_enter_hook
        return not getattr(hook, "calls", hook)

    def restart(self, compiled: Any, kernel: Any, grid: tuple[int, ...], count: int, kwargs: dict[str, Any]) -> Start:
        """Straight to Triton's launcher."""
        run, stream, index = compiled.run, triton.runtime.driver.active.get_current_stream, self.place.index
        constants = [kwargs[name] for name in kernel.arg_names[count:]]
        return lambda args: run(
            *grid, 1, 1, stream(index), compiled.function, compiled.packed_metadata, None, None, None, *args, *constants
        )


class Ascend(Device):
    target = "ascend"

    def __init__(self, place: torch.device, cores: int, vector_cores: int) -> None:
        super().__init__(place)
        self.cores = cores
        self.capacity = self.vector_cores = vector_cores
        # For kernels that carry their own flags. Workaround `own_flags_only`: injected ones can collide with them.
        self.manual_sync = {
            "disable_auto_inject_block_sync": True,
            # With one vector core in use, this is what keeps the other from storing the same results again.
            "enable_auto_bind_sub_block": vector_cores == 1,
            # Workaround `state_multibuffering`: the defaults of these two can hang the compiler.
            "limit_auto_multi_buffer_only_for_local_buffer": True,
            "set_workspace_multibuffer": 1,
        }

    @cached_property
    def atomic_share(self) -> float:
        """The factor for what a kernel with a cube stage adds atomically.

        Without `sub_vec_id` both vector cores run the same code, and the compiler turns off the stores of one. Back
        ends from 1.1.0 on overlook atomic adds, which then count twice. One probe tells which kind is installed.
        """
        count = 1 if self.vector_cores == 2 else self.count_atomics()
        if count not in (1, 2):
            raise RuntimeError(f"a probe added 1 atomically and got {count}: this compiler cannot be relied on")
        return 1 / count

    def count_atomics(self) -> float:
        tensors = (
            self.zeros((16, 16), torch.float16),
            self.empty((16, 16), torch.float32),
            self.zeros((16,), torch.float32),
        )
        self.start(count_atomics, (1,), (*tensors, 1), self.manual_sync)
        return tensors[2][0].item()


class Npu(Ascend):
    replays = True

    def __init__(self, place: torch.device) -> None:
        if not hasattr(al, "sync_block_set"):
            raise RuntimeError(
                "NPU tensors need triton-ascend, which upstream Triton overwrites. Uninstall both, then install "
                "pybind11 and the release of triton-ascend that matches your CANN"
            )
        chip = triton.runtime.driver.active.get_current_target().arch
        if not chip.startswith(("Ascend910B", "Ascend910_93")):
            raise RuntimeError(f"these kernels are made for Atlas A2 and A3 (910B and 910_93), not {chip}")
        super().__init__(place, _properties(place)["num_aicore"], 2 if hasattr(al, "sub_vec_id") else 1)
        self.torch_npu = importlib.import_module("torch_npu")

    def start(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for name, value in zip(kernel.arg_names, args):  # noqa: B905 (Python 3.9)
            # torch_npu can keep a tensor in a blocked format that its strides do not show.
            if isinstance(value, torch.Tensor) and int(self.torch_npu.get_npu_format(value)) not in PLAIN_FORMATS:
                raise ValueError(f"{name}: has a private NPU format; pass torch_npu.npu_format_cast(tensor, 2) instead")
        return super().start(remedied(kernel), grid, args, kwargs)


class Virtual(Ascend):
    def __init__(self, place: torch.device) -> None:
        try:
            self.simulator = importlib.import_module("cubeloom.simulator")
        except ModuleNotFoundError as error:
            raise RuntimeError(
                "CPU tensors run on cubeloom's virtual Ascend chip, and cubeloom is not installed"
            ) from error
        self.run = self.simulator.current()
        super().__init__(place, self.run.chip.cores, self.run.vector_cores)

    def count_atomics(self) -> float:
        with self.simulator.simulate(
            self.run.chip.name, self.run.backend, vector_cores=1
        ):  # not among the run's launches
            return super().count_atomics()

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        return self.simulator.empty(shape, dtype)

    def start(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.simulator.launch(kernel, grid, *args, **kwargs)


def device_of(tensor: torch.Tensor) -> Device:
    return Virtual(tensor.device) if tensor.device.type == "cpu" else _accelerator(tensor.device)


@cache
def _accelerator(place: torch.device) -> Device:
    if place.type == "cuda":
        if torch.version.hip:
            raise RuntimeError(f"{place} is an AMD GPU (ROCm {torch.version.hip}), and the GPU kernels need NVIDIA's")
        device = Cuda(place, _properties(place)["max_shared_mem"], _properties(place)["multiprocessor_count"])
        device.replays = is_known_triton()
        device.has_groups = is_known_triton() and torch.cuda.get_device_capability(place) == (9, 0)
        return device
    if place.type == "npu":
        return Npu(place)
    raise ValueError(f"expected tensors on an NPU, a CUDA GPU or the CPU, got {place}")


def is_known_triton() -> bool:
    """Gluon is experimental, and Triton's launcher is its own affair. With other releases, neither is used."""
    return triton.__version__.startswith(KNOWN_TRITONS) and not triton.knobs.runtime.interpret


def _properties(place: torch.device) -> dict:
    return triton.runtime.driver.active.utils.get_device_properties(place.index)
