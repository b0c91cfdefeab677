"""Byte-addressed memories and the strided views (memrefs) that a compiled program takes of them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import mul
from typing import Any

import ml_dtypes
import numpy as np

POISON = 0xFF  # NaN in every float type, -1 in every integer type

DTYPES: dict[str, np.dtype] = {
    "i1": np.dtype(np.bool_),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}


def element_bits(element: str) -> int:
    return 1 if element == "i1" else 8 * DTYPES[element].itemsize


class Memory:
    """One tensor's storage ("gm"), or one core's "ub", "cbuf" (L1) or "cc" (L0C)."""

    def __init__(self, space: str, data: np.ndarray, is_private: bool = False) -> None:
        self.space, self.data, self.is_private = space, data, is_private  # whether only one program can reach it

    @classmethod
    def poisoned(cls, space: str, size: int) -> "Memory":
        return cls(space, np.full(size, POISON, np.uint8), is_private=True)

    def release(self) -> None:
        """A launch's record outlives the bytes, and needs only their number."""
        self.data = np.broadcast_to(np.uint8(0), self.data.shape)


@dataclass(slots=True, eq=False)
class Allocation:
    """The bytes `start` to `end` of a memory: what an access through one pointer may touch."""

    name: str
    memory: Memory
    start: int
    end: int

    @property
    def address(self) -> int:
        """What `data_ptr()` gives for a tensor."""
        return int(self.memory.data.ctypes.data) + self.start


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(slots=True, eq=False)
class View:
    """Offsets and strides count elements. Elements of type i1 are single bits, lowest first."""

    allocation: Allocation
    element: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    _span: tuple[int, int] | None = None

    @property
    def bytes(self) -> int:
        return -(-math.prod(self.shape) * _BITS[self.element] // 8)

    def span(self) -> tuple[int, int]:
        """The first byte and the one after the last, as addresses in the memory. Equal if the view is empty."""
        if self._span:
            return self._span
        low = high = self.offset
        for size, stride in zip(self.shape, self.strides, strict=True):
            if size <= 0:
                return 0, 0
            if stride > 0:
                high += (size - 1) * stride
            else:
                low += (size - 1) * stride
        bits, start = _BITS[self.element], self.allocation.start
        self._span = start + low * bits // 8, start - (-(high + 1) * bits // 8)
        return self._span

    def array(self) -> np.ndarray:
        """The elements. It aliases the memory, except for i1, so write through `assign`."""
        dtype = DTYPES[self.element]
        if self.shape and min(self.shape) <= 0:
            return np.empty([max(size, 0) for size in self.shape], dtype)
        if self.element == "i1":
            return self._bits()[1]
        size, allocation = dtype.itemsize, self.allocation
        strides = [stride * size for stride in self.strides]
        return np.ndarray(self.shape, dtype, allocation.memory.data, allocation.start + self.offset * size, strides)

    def assign(self, values: Any) -> None:
        if self.element != "i1":
            self.array()[...] = values
        elif math.prod(self.shape):
            unpacked, elements = self._bits()
            elements[...] = values
            low, high = self.span()
            self.allocation.memory.data[low:high] = np.packbits(unpacked, bitorder="little")

    def cells(self, table: np.ndarray, unit: int) -> np.ndarray:
        """Its part of a table with an entry for every `unit` bytes of the memory. A last axis spans one element."""
        width, size = DTYPES[self.element].itemsize // unit, table.itemsize
        first = self.allocation.start // unit + self.offset * width
        strides = [stride * width * size for stride in self.strides]
        return np.ndarray((*self.shape, width), table.dtype, table, first * size, (*strides, size))

    def _bits(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = self.span()
        unpacked = np.unpackbits(self.allocation.memory.data[low:high], bitorder="little")
        return unpacked, np.ndarray(self.shape, np.bool_, unpacked, self.offset % 8, self.strides)

    def overlaps(self, other: "View") -> bool:
        """Given that their spans meet, whether two views share a byte. Bit views count their whole span."""
        return "i1" in (self.element, other.element) or bool(np.shares_memory(self.array(), other.array()))

    def reinterpret(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> "View":
        return View(self.allocation, self.element, offset, shape, strides)

    def subview(
        self, offsets: Sequence[int], shape: Sequence[int], steps: Sequence[int], kept: Sequence[int]
    ) -> "View":
        offset = self.offset + sum(map(mul, offsets, self.strides))
        strides = tuple([self.strides[axis] * steps[axis] for axis in kept])
        return View(self.allocation, self.element, offset, tuple([shape[axis] for axis in kept]), strides)

    def at(self, *indices: int) -> "View":
        return View(self.allocation, self.element, self.offset + sum(map(mul, indices, self.strides)), (), ())

    def collapse(self, groups: Sequence[Sequence[int]]) -> "View":
        shape, strides = [], []
        for group in groups:
            size, stride = 1, self.strides[group[-1]]
            for axis in group:
                if self.shape[axis] != 1:
                    size, stride = size * self.shape[axis], self.strides[axis]
            shape.append(size)
            strides.append(stride)
        return View(self.allocation, self.element, self.offset, tuple(shape), tuple(strides))

    def expand(self, groups: Sequence[Sequence[int]], shape: tuple[int, ...]) -> "View":
        strides = [1] * len(shape)
        for group, stride in zip(groups, self.strides, strict=True):
            for axis in reversed(group):
                strides[axis] = stride
                stride *= shape[axis]
        return View(self.allocation, self.element, self.offset, shape, tuple(strides))

    def retype(self, element: str) -> "View":
        return View(self.allocation, element, self.offset, self.shape, self.strides)

    def shifted(self, shift: int, element: str, shape: tuple[int, ...]) -> "View":
        """A dense view of another type, `shift` bytes into this view of bytes."""
        whole = self.allocation
        part = Allocation(whole.name, whole.memory, whole.start + self.offset + shift, whole.end)
        return View(part, element, 0, shape, dense_strides(shape))


_BITS = {element: element_bits(element) for element in DTYPES}
