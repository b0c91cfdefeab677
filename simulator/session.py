"""The simulator's edge: `simulate`, and `launch` for torch tensors and Triton kernels."""

import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from . import source, toolchain
from .chips import DEFAULT_CHIP, Chip, find_chip
from .compiler import OPTIONS, TIME_LIMIT, Request, compile_kernel
from .launcher import Launch, execute
from .memory import POISON, Allocation, Memory, View

# Triton's name and the IR's for each dtype.
_TYPES = {
    torch.float32: ("fp32", "f32"),
    torch.float16: ("fp16", "f16"),
    torch.bfloat16: ("bf16", "bf16"),
    torch.bool: ("i1", "i8"),
    torch.uint8: ("u8", "i8"),
    **{getattr(torch, f"int{bits}"): (f"i{bits}", f"i{bits}") for bits in (8, 16, 32, 64)},
}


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
    launches: list[Launch] = field(default_factory=list)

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
) -> Iterator[Run]:
    """Choose how launches on CPU tensors are compiled, and record them.

    `vector_cores=1` hides `sub_vec_id`, as on triton-ascend 3.2.0. `cores` shrinks the chip, so that few tasks
    are enough to wrap a persistent kernel's rings. With `sample=n`, a launch is timed from about n of its tasks;
    with `compile_only`, it is not run. Either way its outputs are meaningless. A launch with no float tensor is never
    sampled, since the integers that it writes may steer later ones. `later_defaults` turns on the compile options that
    releases of triton-ascend after 3.2.0 do.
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
    )
    try:
        yield _active.run
    finally:
        _active.run = outer


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor of NaNs (-1 for integers), so that an element that no kernel writes shows."""
    tensor, run = torch.empty(shape, dtype=dtype, device="cpu"), current()
    if not run.sample and not run.compile_only:
        tensor.view(-1).view(torch.uint8).fill_(POISON)
    return tensor


def launch(
    kernel: Any, grid: Sequence[int] | Callable[[dict[str, Any]], Sequence[int]], *args: Any, **kwargs: Any
) -> None:
    """Do what `kernel[grid](*args, **kwargs)` does on an NPU, with CPU tensors."""
    run, packed = current(), source.pack(kernel)
    options = {name: kwargs.pop(name) for name in list(kwargs) if name not in packed.signature.parameters}
    if unknown := options.keys() - OPTIONS.keys():
        raise TypeError(f"{packed.name}: {min(unknown)!r} is neither a parameter nor a compile option")
    bound = packed.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    grid = tuple(grid(dict(bound.arguments)) if callable(grid) else grid)
    if not 1 <= len(grid) <= 3 or not all(isinstance(size, int) and size >= 0 for size in grid):
        raise ValueError(f"grid: expected one to three sizes, got {grid!r}")

    signature, constants, arguments = {}, {}, {}
    memories: dict[int, Memory] = {}
    for name, value in bound.arguments.items():
        is_one = type(value) is int and value == 1 and name not in packed.unspecialised
        if name in packed.constexprs or value is None or is_one:
            constants[name] = source.constant(value)
            if constants[name] is None:
                raise TypeError(f"{name}: a {type(value).__name__} cannot be a compile-time argument here")
        else:
            signature[name], arguments[name] = _argument(name, value, memories)

    request = Request(
        packed,
        signature,
        constants,
        options,
        run.chip,
        run.backend,
        run.vector_cores == 2,
        run.time_limit,
        run.later_defaults,
    )
    sizes = {
        name: view.allocation.end - view.allocation.start for name, view in arguments.items() if isinstance(view, View)
    }
    record = Launch(compile_kernel(request), grid, run.chip, sizes, {name: bound.arguments[name] for name in constants})
    if not run.compile_only:
        steers = not any(kind.startswith(("*fp", "*bf")) for kind in signature.values())
        execute(record, arguments, timed=run is _active.run, sample=None if steers else run.sample)
    for memory in memories.values():  # the record outlives the tensors, and needs only their sizes
        memory.data = np.broadcast_to(np.uint8(0), memory.data.shape)
    run.launches.append(record)


def _argument(name: str, value: Any, memories: dict[int, Memory]) -> tuple[str, Any]:
    """A run-time argument's Triton type, and its value for the virtual core."""
    if isinstance(value, bool):
        return "i1", int(value)
    if isinstance(value, int):
        return "i32" if -(2**31) <= value < 2**31 else "i64", value
    if isinstance(value, float):
        return "fp32", float(np.float32(value))
    if not isinstance(value, torch.Tensor) or value.device.type != "cpu" or value.dtype not in _TYPES:
        found = f"{value.dtype} on {value.device}" if isinstance(value, torch.Tensor) else type(value).__name__
        raise TypeError(f"{name}: expected a number or a CPU tensor of a type that Ascend has, got {found}")
    storage = value.untyped_storage()
    if storage.data_ptr() not in memories:
        raw = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
        memories[storage.data_ptr()] = Memory("gm", np.frombuffer(memoryview(raw), np.uint8))
    start = int(value.storage_offset()) * value.itemsize
    reach = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
    elements = reach if value.numel() else 0
    allocation = Allocation(f"`{name}`", memories[storage.data_ptr()], start, start + elements * value.itemsize)
    triton_type, element = _TYPES[value.dtype]
    return f"*{triton_type}", View(allocation, element, 0, (elements,), (1,))
