"""The greatest entries of each row, in descending order. Of equal ones, the earlier comes first."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from . import ragged
from .device import Device
from .primitives import al, confine
from .sizing import power_of_two

SORT_BYTES = 24  # that torch's sort takes for each entry: two copies, 64-bit positions and room to work
TILE = 2048
BIAS = tl.constexpr(0x20000000)  # makes the bits of a small integer of either sign those of a normal float
MOST_KEPT, MOST_SORTED = 2048, 3072  # entries in UB. A sort takes eight times the room of its tile.


def rank_rows(
    device: Device, x: torch.Tensor, among: torch.Tensor, indices: torch.Tensor, values: torch.Tensor
) -> None:
    """Fill `indices` and `values` from the first `among` entries of each row of x, and the rest with -1 and -inf.

    On a GPU a kernel finds the entries, and torch sorts only those. On Ascend a kernel does both, unless there are too
    many to keep on chip: then torch sorts whole rows.
    """
    rows, width, kept = among.numel(), x.shape[-1], indices.shape[-1]
    x, among = x.reshape(rows, width), among.reshape(rows)
    indices, values = indices.view(rows, kept), values.view(rows, kept)
    if device.target == "ascend" and kept <= MOST_KEPT:
        tensors = x.contiguous() if width else device.empty((1,), x.dtype), among.contiguous(), indices, values
        sizes = {"KEEP": power_of_two(kept, 512), "BOTH": MOST_SORTED, "multibuffer": False}
        device.launch(sort_greatest, rows, min(rows, 2 * device.cores), *tensors, rows, width, kept, **sizes)
        return
    step = max(ragged.CHUNK_BYTES // max(SORT_BYTES * (kept if device.target == "cuda" else width), 1), 1)
    for first in range(0, rows, step):
        pieces = (
            (x, among, indices, values)
            if step >= rows
            else [each[first : first + step] for each in (x, among, indices, values)]
        )
        (_select_and_sort if device.target == "cuda" else _sort)(device, *pieces)


def _sort(device: Device, x: torch.Tensor, among: torch.Tensor, indices: torch.Tensor, values: torch.Tensor) -> None:
    count = min(x.shape[1], indices.shape[1])
    beyond = torch.arange(x.shape[1], device=x.device) >= among[:, None]
    ranked, order = x.masked_fill(beyond, -torch.inf).add_(0.0).sort(descending=True, stable=True)  # -0 + 0 is +0
    values.fill_(-torch.inf)[:, :count] = ranked[:, :count]
    indices.fill_(-1)[:, :count] = order[:, :count].masked_fill(beyond[:, :count], -1)


def _select_and_sort(
    device: Device, x: torch.Tensor, among: torch.Tensor, indices: torch.Tensor, values: torch.Tensor
) -> None:
    (rows, width), kept = x.shape, indices.shape[1]
    places, found = device.empty((rows, kept), torch.int32), device.empty((rows, kept), torch.float32)
    device.launch(
        keep_greatest,
        rows,
        rows,
        x.contiguous(),
        among.contiguous(),
        places,
        found,
        width,
        kept,
        TILE=TILE,
        num_warps=4,
    )
    order = device.empty((rows, kept), torch.int64)
    torch.sort(found, descending=True, stable=True, out=(values, order))
    torch.gather(places, 1, order, out=indices)


@triton.jit
def _load_keys(x_ptr, column, count):
    """Numbers, and integers in the same order. Past the end there is the least integer, which no number gives."""
    x = tl.load(x_ptr + column, mask=column < count, other=0.0)
    bits = x.to(tl.int32, bitcast=True)
    size = bits & 0x7FFFFFFF
    keys = tl.where((bits < 0) & (size <= 0x7F800000), -size, size)  # both zeros give 0, and any NaN comes first
    return x, tl.where(column < count, keys, -2147483648)


@triton.jit(do_not_specialize=["kept"])
def keep_greatest(x_ptr, among_ptr, places_ptr, found_ptr, width, kept, TILE: tl.constexpr):
    """Copy the `kept` greatest entries of a row, in the order in which they lie."""
    row = tl.program_id(0).to(tl.int64)
    x_ptr, places_ptr, found_ptr = x_ptr + row * width, places_ptr + row * kept, found_ptr + row * kept
    count = confine(tl.load(among_ptr + row), 0, width)
    wanted = tl.minimum(count, kept)

    # Raise a floor, two bits at a time, while enough keys reach it. `above` counts those that are sure to be kept.
    floor, reaching, above, shift = tl.full([], -2147483648, tl.int32), count, 0, 30
    while (reaching > wanted) & (shift >= 0):
        unit = 1 << shift
        first, second, third = 0, 0, 0
        for start in range(0, count, TILE):
            _, keys = _load_keys(x_ptr, start + tl.arange(0, TILE), count)
            pair = tl.sum(tl.where(keys >= floor + unit, 1, 0) + tl.where(keys >= floor + 2 * unit, 65536, 0))
            first, second = first + pair % 65536, second + pair // 65536
            third += tl.sum(tl.where(keys >= floor + 3 * unit, 1, 0))
        digit = (first >= wanted).to(tl.int32) + (second >= wanted).to(tl.int32) + (third >= wanted).to(tl.int32)
        reaching = tl.where(digit == 0, reaching, tl.where(digit == 1, first, tl.where(digit == 2, second, third)))
        above = tl.where(digit == 0, first, tl.where(digit == 1, second, tl.where(digit == 2, third, above)))
        floor, shift = floor + digit * unit, shift - 2

    ties_wanted = tl.where(reaching > wanted, wanted - above, wanted)
    greater_before, ties_before = 0, 0
    for start in range(0, count, TILE):
        column = start + tl.arange(0, TILE)
        x, keys = _load_keys(x_ptr, column, count)
        is_greater, is_tie = keys > floor, (keys == floor) & (column < count)
        marks = tl.where(is_greater, 1, 0) + tl.where(is_tie, 65536, 0)
        running, total = tl.cumsum(marks, 0), tl.sum(marks)
        ties = ties_before + running // 65536
        place = greater_before + running % 65536 + tl.minimum(ties, ties_wanted) - 1
        chosen = is_greater | (is_tie & (ties <= ties_wanted))
        tl.store(places_ptr + place, column, mask=chosen)
        tl.store(found_ptr + place, tl.where(keys == 0, 0.0, x), mask=chosen)
        greater_before, ties_before = greater_before + total % 65536, ties_before + total // 65536
    for start in range(wanted, kept, TILE):
        place = start + tl.arange(0, TILE)
        tl.store(places_ptr + place, -1, mask=place < kept)
        tl.store(found_ptr + place, float("-inf"), mask=place < kept)


@triton.jit
def _ordered(x):
    """Integers in the order of the numbers. Both zeros give 0."""
    return tl.abs(x).to(tl.int32, bitcast=True) * ((x.to(tl.int32, bitcast=True) >> 31) * 2 + 1)


@triton.jit
def _number(key):
    return (key * ((key >> 31) * 2 + 1) + (key >> 31) * -2147483648).to(tl.float32, bitcast=True)


@triton.jit
def _low_bits(x, BITS: tl.constexpr):
    """An `&` would keep a whole tile of its mask on chip."""
    return x + (x >> BITS) * -(2**BITS)


@triton.jit
def _sorted_with_places(digits):
    """Ascend sorts only floats fast, and gives no positions. So each digit and its position are the bits of one."""
    packed = digits * 4096 + tl.arange(0, digits.shape[0]) + BIAS
    return al.sort(packed.to(tl.float32, bitcast=True))


@triton.jit
def _greatest(x, COUNT: tl.constexpr):
    """The greatest entries and their positions: a radix sort of their negatives, in two passes of 16 bits."""
    keys = _ordered(x) * -1
    by_low = _sorted_with_places(_low_bits(keys, 16))
    moved = tl.gather(keys.to(tl.float32, bitcast=True), _low_bits(by_low.to(tl.int32, bitcast=True), 12), 0)
    by_high = _sorted_with_places(moved.to(tl.int32, bitcast=True) >> 16)
    if x.shape[0] > COUNT:
        by_high = al.extract_slice(by_high, [0], [COUNT], [1])
    high = by_high.to(tl.int32, bitcast=True) - BIAS
    low = tl.gather(by_low, _low_bits(high, 12), 0).to(tl.int32, bitcast=True) - BIAS
    return _number((high >> 12) * -65536 - (low >> 12)), _low_bits(low, 12)


@triton.jit
def _load_entries(x_ptr, column, count):
    """A NaN of either sign must come before what stands in past the end."""
    x = tl.load(x_ptr + column, mask=column < count, other=float("-inf"))
    return tl.where(x == x, x, float("nan"))


@triton.jit
def _store_ranked(indices_ptr, values_ptr, places, best, count, kept):
    slot = tl.arange(0, best.shape[0])
    tl.store(indices_ptr + slot, tl.where(places < count, places, -1.0).to(tl.int32), mask=slot < kept)
    tl.store(values_ptr + slot, best, mask=slot < kept)


@triton.jit(do_not_specialize=["tasks", "width", "kept"])
def sort_greatest(
    x_ptr, among_ptr, indices_ptr, values_ptr, tasks, width, kept, KEEP: tl.constexpr, BOTH: tl.constexpr
):
    """On Ascend: sorts the best entries so far along with the next ones, and keeps the first."""
    slot = tl.arange(0, KEEP)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row = tl.cast(task, tl.int64)
        count = confine(tl.load(among_ptr + row), 0, width)
        row_ptr, to_indices, to_values = x_ptr + row * width, indices_ptr + row * kept, values_ptr + row * kept
        best = _load_entries(row_ptr, slot, count)
        if count <= KEEP:
            found, order = _greatest(best, KEEP)
            _store_ranked(to_indices, to_values, order.to(tl.float32), found, count, kept)
        else:
            places = slot.to(tl.float32)
            for start in range(KEEP, count, BOTH - KEEP):
                following = _load_entries(row_ptr, start + tl.arange(0, BOTH - KEEP), count)
                both = al.insert_slice(tl.zeros([BOTH], tl.float32), best, [0], [KEEP], [1])
                best, later = _greatest(al.insert_slice(both, following, [KEEP], [BOTH - KEEP], [1]), KEEP)
                # A gather straight from a tile that a loop carries would make each element take 32 bytes.
                earlier = tl.gather(places - (start - KEEP), tl.minimum(later, KEEP - 1), 0)
                places = tl.where(later.to(tl.float32) < KEEP, earlier, later.to(tl.float32)) + (start - KEEP)
            _store_ranked(to_indices, to_values, places, best, count, kept)
