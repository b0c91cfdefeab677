"""Sequences of different lengths: where they lie in a tensor, and how to work through them in chunks.

Padded sequences are the rows of a batch. Packed ones lie end to end in a single row, and `ends` says where each one
stops. Nothing here waits for the device, and whatever `ends` holds, every position stays within the tensor.
Gluon kernels call these helpers too, so they make no tile: `tl.full` would need a layout.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .arguments import Packing
from .device import Device
from .primitives import confine

CHUNK_BYTES = 2**29  # for what passes between the kernels of one chunk
CHUNK_GRANULE = 128  # so that a long chunk ends where a block does
TAIL_BLOCK = 4096


class Chunk(NamedTuple):
    problem: Any
    rows: tuple[int, int] | None = None  # the first and how many
    positions: tuple[int, int] | None = None

    def of(self, tensor: torch.Tensor | None, row_axis: int, position_axis: int) -> torch.Tensor | None:
        for axis, span in ((row_axis, self.rows), (position_axis, self.positions)):
            if span and tensor is not None:
                tensor = tensor.narrow(axis, *span)
        return tensor


def token_chunks(problem: Any, name: str, bytes_for_each: int) -> Iterator[Chunk]:
    """Cut a ragged axis into chunks that are dense in memory: whole rows, or parts of one."""
    extent, packing = getattr(problem, name), getattr(problem, f"{name}_packing")
    most = max(CHUNK_BYTES // max(bytes_for_each, 1), 1)
    if packing.rows * extent <= most:
        yield Chunk(problem)
        return
    step = min(most - most % CHUNK_GRANULE if CHUNK_GRANULE < most < extent else most, extent)
    for row in range(0, packing.rows, most // step):
        rows = min(most // step, packing.rows - row)
        for first in range(0, extent, step):
            size = min(step, extent - first)
            part = packing._replace(rows=rows, origin=first if packing.packed else row)
            smaller = problem._replace(**{name: size, f"{name}_packing": part})
            yield Chunk(smaller, None if packing.packed else (row, rows), (first, size))


def fill_tail(device: Device, tensor: torch.Tensor, packing: Packing, extent: int, row: int, value: float) -> None:
    """Fill the rows after the last sequence, in a dense tensor whose `extent` rows of `row` elements may repeat."""
    if tensor.numel():
        programs = min(-(-extent * row // TAIL_BLOCK), 2 * device.cores)
        sizes = packing.sequences, tensor.numel() // (extent * row), extent, row
        device.launch(fill_rows, programs, programs, tensor, packing.ends, *sizes, value, BLOCK=TAIL_BLOCK)


@triton.jit(do_not_specialize=["sequences", "repeats", "extent", "row"])
def fill_rows(x_ptr, ends_ptr, sequences, repeats, extent, row, value, BLOCK: tl.constexpr):
    first = confine(tl.load(ends_ptr + sequences - 1), 0, extent).to(tl.int64) * row
    size = extent.to(tl.int64) * row
    blocks, index = tl.cdiv(size - first, BLOCK).to(tl.int32), tl.arange(0, BLOCK)
    filling = tl.full([BLOCK], value, tl.float32).to(x_ptr.dtype.element_ty)
    for repeat in range(repeats):
        for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
            start = first + tl.cast(block, tl.int64) * BLOCK
            tl.store(x_ptr + (size * repeat + start) + index, filling, mask=index < confine(size - start, 0, BLOCK))


@triton.jit
def sequence_row(ends_ptr, origin, extent, sequence):
    if ends_ptr is None:
        row = sequence - origin
    else:
        row = 0 * sequence
    return row


@triton.jit
def sequence_begin(ends_ptr, origin, extent, sequence):
    """The first sequence begins at 0, whatever a caller's vector says."""
    if ends_ptr is None:
        begin = tl.cast(0, tl.int32)
    else:
        before = tl.load(ends_ptr + tl.maximum(sequence - 1, 0))
        begin = tl.where(sequence > 0, confine(before - origin, 0, extent), 0)
    return begin


@triton.jit
def sequence_length(ends_ptr, origin, extent, sequence):
    if ends_ptr is None:
        length = extent
    else:
        begin = sequence_begin(ends_ptr, origin, extent, sequence)
        length = confine(tl.load(ends_ptr + sequence) - origin, begin, extent) - begin
    return length


@triton.jit
def in_sequence(ends_ptr, position, length):
    """Whether a task is not in the tail. A constant for padded sequences, so that the compiler drops the branch."""
    if ends_ptr is None:
        holds = tl.cast(1, tl.int1)
    else:
        holds = position < length
    return holds


@triton.jit
def first_piece(ends_ptr, piece_ends_ptr, sequence, begin, ROWS: tl.constexpr):
    """Where a sequence's pieces begin: after the last one's if the host has counted them, or else as its blocks do."""
    if ends_ptr is None:
        first = tl.cast(0, tl.int32)
    elif piece_ends_ptr is None:
        first = begin // ROWS + sequence.to(tl.int32)
    else:
        first = tl.where(sequence > 0, tl.load(piece_ends_ptr + tl.maximum(sequence - 1, 0)), 0)
    return first


@triton.jit
def paged_length(ends_ptr, origin, extent, sequence):
    """Each sequence has room for `extent` positions in its row of the table."""
    before = tl.load(ends_ptr + tl.maximum(sequence - 1, 0))
    return confine(tl.load(ends_ptr + sequence) - tl.where(sequence > 0, before, 0), 0, extent)


@triton.jit
def find_sequence(ends_ptr, origin, extent, sequences, number, BLOCK: tl.constexpr):
    """The sequence that a block is in.

    A packed sequence's blocks are numbered from `begin // BLOCK + sequence`, which leaves room for a partial one, and
    needs no running total. Blocks of one element need no such room.
    """
    if ends_ptr is None:
        low = origin + number // tl.cdiv(extent, BLOCK)
    else:
        low, high = 0 * sequences, sequences - 1
        while low < high:
            middle = (low + high + 1) // 2
            reached = _first_block(ends_ptr, origin, extent, middle, BLOCK) <= number
            low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low.to(tl.int64)


@triton.jit
def find_block(ends_ptr, origin, extent, sequence, number, BLOCK: tl.constexpr):
    """Which of its sequence's blocks it is."""
    if ends_ptr is None:
        block = number % tl.cdiv(extent, BLOCK)
    else:
        block = number - _first_block(ends_ptr, origin, extent, sequence.to(tl.int32), BLOCK)
    return block


@triton.jit
def _first_block(ends_ptr, origin, extent, sequence, BLOCK: tl.constexpr):
    first = sequence_begin(ends_ptr, origin, extent, sequence)
    if BLOCK > 1:
        first = first // BLOCK + sequence
    return first
