"""What a transfer or a product of the dump costs.

The rules are those of AscendNPU-IR 1.2.0, in `bishengir/lib/Template/lib/DMA` and `lib/Cube`.
"""

import math

import numpy as np

from ..alignment import BLOCK, starts_on_edge, strides_on_edges
from ..memory import View, element_bits
from .meter import LINE, Meter
from .timeline import Step, Transfer
from .vector_costs import LOOP

CALL = 20  # scalar instructions that test and pack the operands of one transfer
LONGEST_PITCH = 65535  # elements between the rows of one transfer to L1
_PIPES = {"to UB": "MTE2", "to L1": "MTE2", "from UB": "MTE3", "from L0C": "FIX"}


def _elements_by_scalar(route: str, outer: View, inner: View) -> int:
    """How many at the start of each row the scalar unit moves, one at a time."""
    width = outer.shape[-1]
    is_dense = all(view.span()[1] - view.span()[0] == view.bytes for view in (outer, inner))
    strided = [width > 1 and view.strides[-1] != 1 for view in (outer, inner)]
    transposes = any(strided) and any(view.strides[0] < view.strides[-1] for view in (outer, inner))
    if not strides_on_edges(inner) and (route == "to UB" or not is_dense):
        return width
    if strided == [True, False] and (route == "to UB" or transposes):
        return width
    if starts_on_edge(inner):
        return 0
    return width if strided[1] else min(width, -inner.span()[0] % BLOCK * 8 // element_bits(inner.element))


def _lines(view: View) -> list[int]:
    """The cache lines that a walk over its elements enters, in order."""
    steps = [np.arange(size) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    offsets = np.ravel(view.offset + sum(np.ix_(*steps)))
    lines = (view.allocation.start + offsets * element_bits(view.element) // 8) // LINE
    return lines[np.append(True, lines[1:] != lines[:-1])].tolist()  # type: ignore[no-any-return]


def scalar_access(meter: Meter, element: View, stores: bool) -> None:
    memory = element.allocation.memory
    is_global = memory.space == "gm"
    meter.access(not stores and not is_global, stores, not stores and is_global)
    if is_global:
        meter.fetch(memory, (element.span()[0] // LINE,))


def transfer(meter: Meter, route: str, outer: View, inner: View | None = None, atomic: bool = False) -> None:
    """`outer` is in global memory, and `inner` in UB."""
    pipe, sector, (low, high) = _PIPES[route], meter.chip.sector, outer.span()
    meter.issue(CALL)
    if low == high:
        return
    memory, stores, count = outer.allocation.memory, pipe != "MTE2", math.prod(outer.shape)
    if inner and outer.shape and (head := _elements_by_scalar(route, outer, inner)):
        part = outer.reinterpret(outer.offset, (*outer.shape[:-1], head), outer.strides)
        meter.follow(pipe, "S")
        meter.fetch(memory, _lines(part))
        elements = math.prod(part.shape)
        meter.access(elements * stores, elements, elements * (not stores))
        meter.issue(LOOP * elements)
        if head == outer.shape[-1]:
            return meter.traffic.append((outer, outer.bytes, stores))
    is_dense = outer.strides[-1:] == (1,) and (inner is None or inner.strides[-1] == 1)
    rows = count // outer.shape[-1] if is_dense else count
    size = outer.bytes
    if high - low != size or inner is None and rows == 1:
        size = rows * (-(-(low % sector + size // rows) // sector) * sector)
    axes = sorted(outer.shape[:-1] if is_dense else outer.shape)
    calls = math.prod(axes[:-1])
    if route == "to L1" and outer.strides[0] >= LONGEST_PITCH:
        calls = rows
    meter.issue(CALL * (calls - 1))
    meter.traffic.append((outer, size, stores))
    if atomic:  # the mode is set and cleared between barriers
        meter.record(Step.BARRIER, pipe)
    meter.record(Step.TRANSFER, pipe, Transfer(memory, route, size, rows))
    if atomic:
        meter.record(Step.BARRIER, pipe)


def product(meter: Meter, m: int, k: int, n: int, size: int, overlaps_calls: bool) -> None:
    """K is sliced to fit half of L0A and L0B. MTE1 fills one half while M multiplies from the other."""
    chip, emptied = meter.chip, "L0 emptied"
    depth = max(chip.l0_bytes // 2 // (max(m, n) * size) // 16 * 16, 16)
    slices, macs = math.ceil(k / depth), chip.macs[str(size)]
    if not overlaps_calls:
        meter.follow("M", "MTE1")
    for index in range(slices):
        unit = {1: 32, 2: 16, 4: 4}[size]
        piece = -(-min(depth, k - index * depth) // unit) * unit
        meter.issue(3 * CALL)
        if index >= 2:
            meter.wait("MTE1", emptied)
        meter.work("MTE1", piece * size * (m / chip.l0a_rate + n / chip.l0b_rate), chip.latency["MTE1"])
        meter.follow("MTE1", "M")
        meter.work("M", m * n * piece / macs, chip.latency["M"])
        if index + 2 < slices:
            meter.set("M", emptied)
