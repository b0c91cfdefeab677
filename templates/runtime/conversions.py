"""Brings arguments to the types and layouts that kernels take. What does not convert is left for the checks."""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import torch

HALVES = (torch.float16, torch.bfloat16)
INT32 = torch.iinfo(torch.int32)


def autocast(tensor: Any) -> Any:
    """Under autocast, a float tensor in the lower precision, as for a matrix product."""
    if isinstance(tensor, (list, tuple)):
        return [autocast(each) for each in tensor]
    if not isinstance(tensor, torch.Tensor) or tensor.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if kind != "meta" and torch.is_autocast_enabled(kind) else tensor


def widened(tensor: Any) -> Any:
    """A 16-bit float tensor in float32, which is exact. Autograd gives its gradient the type that it had."""
    if isinstance(tensor, (list, tuple)):
        return [widened(each) for each in tensor]
    return tensor.float() if isinstance(tensor, torch.Tensor) and tensor.dtype in HALVES else tensor


def narrowed(tensor: Any) -> Any:
    """An int64 tensor in int32. A length or an index that is out of range stays so."""
    if isinstance(tensor, (list, tuple)):
        return [narrowed(each) for each in tensor]
    is_wide = isinstance(tensor, torch.Tensor) and tensor.dtype == torch.int64 and tensor.layout == torch.strided
    return tensor.clamp(INT32.min, INT32.max).int() if is_wide else tensor


def from_list(name: str, values: Any, like: Any) -> Any:
    """A list or tuple of integers as a vector beside `like`. The checks find the values in its attribute `listed`."""
    if not isinstance(values, (list, tuple)):
        return values
    for position, value in enumerate(values):
        if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)):
            raise TypeError(f"{name}[{position}]: expected a whole number, got {type(value).__name__}")
        if value < INT32.min or value > INT32.max:  # type: ignore[operator]
            raise ValueError(f"{name}[{position}]: is {value}, which does not fit 32 bits")
    like = like[0] if isinstance(like, (list, tuple)) and like else like
    vector = torch.tensor(values, dtype=torch.int32, device=like.device if isinstance(like, torch.Tensor) else None)
    if not torch.compiler.is_compiling():
        vector.listed = [int(value) for value in values]  # type: ignore[attr-defined]
    return vector


def contiguous(*tensors: torch.Tensor | None) -> list[torch.Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


def dense(
    tensor: torch.Tensor, shape: tuple[int, ...], first: int, rows: int = 1, along: int | None = None
) -> torch.Tensor:
    """The tensor in a kernel's shape: a view if its axes from `first` on are contiguous, or else a copy.

    A tile spans `rows` of the axis `along`, or else of the one before those, with 32-bit offsets.
    """
    if tensor.shape != shape:
        tensor = tensor.reshape(shape)
    if tensor.is_contiguous():
        return tensor
    step = 1
    for axis in reversed(range(first, tensor.dim())):
        if tensor.shape[axis] != 1 and tensor.stride(axis) != step:
            return tensor.contiguous()
        step *= tensor.shape[axis]
    pitch = tensor.stride(first - 1 if along is None else along)
    return tensor if (rows - 1) * pitch + step < 2**31 else tensor.contiguous()


def aligned(tensor: torch.Tensor | None) -> torch.Tensor | None:
    """A tensor whose rows can be copied 16 bytes at a time: itself, or else a copy."""
    if tensor is None or not (tensor.data_ptr() % 16 or math.gcd(16, *tensor.stride()[:-1]) < 16):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


class Group(NamedTuple):
    """The tensors of a list that one launch reads."""

    start: int
    size: int
    pointers: int  # that the kernel has for each list

    def of(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return tensors[self.start : self.start + self.size] + [tensors[self.start]] * (self.pointers - self.size)


def split(pointers: int, *lists: list[torch.Tensor]) -> list[Group]:
    """A launch has one set of strides for each list, so a group also ends where they change."""
    strides = list(zip(*[[tensor.stride() for tensor in tensors] for tensors in lists]))  # noqa: B905 (Python 3.9)
    starts = [0]
    for index in range(1, len(strides)):
        if index - starts[-1] == pointers or strides[index] != strides[index - 1]:
            starts.append(index)
    ends = [*starts[1:], len(strides)]
    return [Group(start, ends[number] - start, pointers) for number, start in enumerate(starts)]
