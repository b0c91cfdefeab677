"""The convolution with a cache in float64, one sequence at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def conv_update_rows(
    x: Tensor,
    cache: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    silu: bool = True,
    slots: Tensor | None = None,
    accepted: Tensor | None = None,
    continues: Tensor | None = None,
    idle_slot: int = -1,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    width, length, z = len(weight), cache.shape[1], torch.zeros_like(x, dtype=torch.float64)
    spans = [(row, 0, x.shape[1]) for row in range(len(x))]
    spans = spans if cu_seqlens is None else [(0, *bounds) for bounds in pairwise(cu_seqlens.tolist())]
    for number, (row, first, end) in enumerate(spans):
        slot, count = number if slots is None else int(slots[number]), end - first
        is_live = 0 <= slot < len(cache) and slot != idle_slot
        counts = is_live and (continues is None or continues[number])
        old = cache[slot].double() if counts else z.new_zeros(cache.shape[1:])
        stream = torch.cat(
            [old if accepted is None else old[: accepted[number] + width - 2], x[row, first:end].double()]
        )
        for t in range(count):
            stop = len(stream) - count + t + 1
            z[row, first + t] = (stream[stop - width : stop] * weight.double()).sum(0)
        kept = length if accepted is None else min(count + width - 2, length)
        if is_live and count:
            cache[slot, :kept] = stream[len(stream) - kept :]
    z = z if bias is None else z + bias.double()
    y = functional.silu(z) if silu else z
    return y if residual is None else y + residual.double()


def conv_update(x: Tensor, cache: Tensor, weight: Tensor, bias: Tensor | None = None, **rest: Any) -> Tensor:
    return conv_update_rows(x, cache.mT, weight.flatten(1).T, bias, **rest)


def _like_decoding(call: dict[str, Any], everything: bool) -> dict[str, Any]:
    if not everything:
        slots = torch.randperm(max(len(call["x"]), len(call["cache"])))[: len(call["x"])].to(call["slots"])
        return {name: call[name] for name in ("x", "cache", "weight")} | {"slots": slots}
    return call | {"accepted": call["accepted"] % 2 + 1, "continues": (call["continues"] % 3).sign()}


CASES = [
    {"batch_size": 4, "tokens": 2, "channels": 300, "cache_length": 6, "slots": 9},
    {"batch_size": 2, "tokens": 11, "channels": 37, "width": 3, "cache_length": 3, "slots": 5},
]
PREPARE = {"conv_update": _like_decoding, "conv_update_rows": _like_decoding}
