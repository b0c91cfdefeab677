"""The greatest entries of each row, in descending order. Of equal ones, the earlier comes first."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from . import ragged
from .device import Device
from .primitives import confine

SORT_BYTES = 24  # that torch's sort takes for each entry: two copies, 64-bit positions and room to work
TILE = 2048


def rank_rows(
    device: Device, x: torch.Tensor, among: torch.Tensor, indices: torch.Tensor, values: torch.Tensor
) -> None:
    """Fill `indices` and `values` from the first `among` entries of each row of x, and the rest with -1 and -inf.

    On a GPU a kernel finds the entries, and torch sorts only those. On Ascend torch sorts whole rows.
    """
    rows, width, kept = among.numel(), x.shape[-1], indices.shape[-1]
    x, among = x.reshape(rows, width), among.reshape(rows)
    indices, values = indices.view(rows, kept), values.view(rows, kept)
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
