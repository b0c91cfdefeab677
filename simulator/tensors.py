"""Torch tensors as the virtual chip's global memory, and what the simulator remembers about their storage."""

import ctypes
import gc
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from .memory import POISON, Allocation, Memory, View


def _bytes(storage: Any) -> np.ndarray:
    raw = (ctypes.c_uint8 * storage.nbytes()).from_address(storage.data_ptr())
    return np.frombuffer(memoryview(raw), np.uint8)


def _storage(tensor: torch.Tensor) -> Any:
    """Views share this object, so a mark on it holds for them all. None if the tensor has no plain bytes."""
    with torch._C.DisableTorchFunction():
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu
        return tensor.untyped_storage() if plain and torch._C._has_storage(tensor) else None


def mark_on_host(tensor: torch.Tensor, on_host: bool = True) -> None:
    if (storage := _storage(tensor)) is not None:
        storage.on_host = on_host


def is_on_host(tensor: torch.Tensor) -> bool:
    """Only the stand-in for an NPU marks tensors so."""
    return getattr(_storage(tensor), "on_host", False)


def shares_storage(tensor: torch.Tensor, others: Iterable[torch.Tensor]) -> bool:
    storage = _storage(tensor)
    return any(_storage(other) is storage for other in others)


def poison(tensor: torch.Tensor) -> None:
    """For a new tensor. It uses no torch op, which a script's profiler would count."""
    if (storage := _storage(tensor)) is not None and storage.nbytes():
        _bytes(storage).fill(POISON)
        storage.unwritten = np.broadcast_to(True, storage.nbytes())


def count_unwritten(tensor: torch.Tensor, stored: Iterable[View]) -> int:
    """The elements of a poisoned tensor that neither torch nor any launch has written, given the latest stores."""
    storage = _storage(tensor)
    if not hasattr(storage, "unwritten") or len(storage.unwritten) != storage.nbytes() or not tensor.numel():
        return 0
    storage.unwritten = unwritten = storage.unwritten & (_bytes(storage) == POISON)
    for view in stored:
        view.cells(unwritten, 1)[...] = False
    if not unwritten.any():
        del storage.unwritten
        return 0
    size = tensor.itemsize
    strides = [*(stride * size for stride in tensor.stride()), 1]
    own = np.ndarray((*tensor.shape, size), np.bool_, unwritten, int(tensor.storage_offset()) * size, strides)
    return int(own.all(-1).sum())


class GlobalMemory:
    """What one launch can reach."""

    def __init__(self) -> None:
        self._memories: dict[int, Memory] = {}
        self._arguments: list[Allocation] = []

    def _allocation(self, name: str, tensor: torch.Tensor) -> Allocation:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in self._memories:
            self._memories[storage.data_ptr()] = Memory("gm", _bytes(storage))
        start = int(tensor.storage_offset()) * tensor.itemsize
        reach = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        end = start + reach * tensor.itemsize if tensor.numel() else start
        return Allocation(name, self._memories[storage.data_ptr()], start, end)

    def argument(self, name: str, tensor: torch.Tensor, element: str) -> View:
        self._arguments.append(whole := self._allocation(f"`{name}`", tensor))
        return View(whole, element, 0, ((whole.end - whole.start) // tensor.itemsize,), (1,))

    @cached_property
    def _live(self) -> list[torch.Tensor]:
        tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter))
        return [each for each in tensors if _storage(each) is not None and not is_on_host(each)]

    def holder(self, address: int) -> Allocation | None:
        """The argument in which an address lies, or else any tensor that is alive."""

        def holders() -> list[Allocation]:
            return [each for each in self._arguments if 0 <= address - each.address <= each.end - each.start]

        if not holders():
            for tensor in self._live:
                if 0 <= address - tensor.untyped_storage().data_ptr() <= tensor.untyped_storage().nbytes():
                    self._arguments.append(self._allocation(f"the tensor at {tensor.data_ptr():#x}", tensor))
        return max(holders(), key=lambda each: each.address + each.end - each.start, default=None)

    def release(self) -> None:
        vars(self).pop("_live", None)
        for memory in self._memories.values():
            memory.release()
