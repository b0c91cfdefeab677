"""Packed sequences that run across ranks: what a rank holds of them."""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from .agreement import Call
from .arguments import beside
from .neighbours import Neighbours


def rising_bounds(name: str, given: Any, total: int, whose: str) -> list[int]:
    """Bounds that run from 0 to `total`. Unless they are on the CPU, the host waits."""
    listed = isinstance(given, list | tuple) and all(type(each) is int for each in given)
    if not listed and getattr(given, "dtype", None) not in (torch.int32, torch.int64):
        found = getattr(given, "dtype", type(given).__name__)
        raise TypeError(f"{name}: expected an int32 or int64 tensor, or a list of integers, got {found}")
    shape = [len(given)] if listed else list(given.shape)
    if len(shape) != 1 or shape[0] < 2:
        raise ValueError(f"{name}: expected shape [sequences + 1], got {shape}")
    bounds: list[int] = list(given) if listed else given.tolist()
    if bounds[0] != 0 or bounds[-1] != total or any(end < start for start, end in pairwise(bounds)):
        shown = bounds if len(bounds) <= 10 else f"[{bounds[0]}, ..., {bounds[-1]}]"
        raise ValueError(f"{name}: must rise from 0 to {whose}, {total}; got {shown}")
    return bounds


def read_bounds(cu_seqlens: torch.Tensor | None, tokens: torch.Tensor, ranks: int) -> list[int] | None:
    """The global bounds, checked against this rank's `[1, T, ...]`."""
    if cu_seqlens is None:
        return None
    if tokens.shape[0] != 1:
        raise ValueError(f"cu_seqlens: needs a batch of 1, got {tokens.shape[0]}")
    return rising_bounds("cu_seqlens", cu_seqlens, ranks * tokens.shape[1], f"the tokens of {ranks} equal parts")


@dataclass(frozen=True)
class Shard:
    """The fragments of sequences on one rank."""

    call: Call
    neighbours: Neighbours  # those with which it shares a sequence
    cu_seqlens: torch.Tensor | None = None  # of the fragments, if there are several
    behind: int | None = None  # if packed: the tokens that the first fragment's sequence has on earlier ranks

    @staticmethod
    def of(call: Call, neighbours: Neighbours, tokens: torch.Tensor, whole: list[int] | None) -> "Shard":
        if whole is None:
            return Shard(call, neighbours)
        length = tokens.shape[1]
        local = [bound - neighbours.position * length for bound in whole]
        inner = sorted({bound for bound in local if 0 < bound < length})
        bounds = beside(torch.tensor([0, *inner, length], dtype=torch.int32), tokens) if inner else None
        before, after = None if 0 in local else neighbours.before, None if length in local else neighbours.after
        behind = -max(bound for bound in local if bound <= 0)
        return Shard(call, replace(neighbours, before=before, after=after), bounds, behind)

    @property
    def passes_through(self) -> bool:
        """Whether what it sends on depends on what it receives."""
        return self.cu_seqlens is None and None not in (self.neighbours.before, self.neighbours.after)
