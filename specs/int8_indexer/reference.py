"""The int8 indexer in float64, one query at a time."""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def _sequences(x: Tensor, starts: Tensor | None, packed: bool, table: Tensor | None = None) -> list[Tensor]:
    if starts is None or not (packed or table is not None):
        return list(x.double())
    spans = list(pairwise(starts.tolist()))
    if table is None:
        return [x[first:end].double() for first, end in spans]
    return [
        x[pages.long()].flatten(0, 1)[: end - first].double() for pages, (first, end) in zip(table, spans, strict=True)
    ]


def int8_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_scale: Tensor,
    key_scale: Tensor,
    sparse_count: int,
    *,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    block_table: Tensor | None = None,
    layout: str = "BSND",
    causal: bool = True,
    cmp_ratio: int = 1,
) -> tuple[Tensor, Tensor]:
    asking = (_sequences(each, cu_seq_lens_q, layout == "TND") for each in (query, weights, query_scale))
    cached = (_sequences(each, cu_seq_lens_k, layout == "TND", block_table) for each in (key, key_scale))
    values = torch.full((query.shape[:-2].numel(), sparse_count), -math.inf, dtype=torch.float64, device=query.device)
    indices, row = torch.full_like(values, -1, dtype=torch.int32), 0
    for number, (q, w, q_scale, k, k_scale) in enumerate(zip(*asking, *cached, strict=True)):
        used = len(q) if seqused_q is None else min(max(int(seqused_q[number]), 0), len(q))
        tokens = len(k) * cmp_ratio + (0 if cmp_residual_k is None else int(cmp_residual_k[number]))
        for i in range(used):
            seen = min(max((tokens - used + i + 1) // cmp_ratio, 0), len(k)) if causal else len(k)
            scores = ((k[:seen, 0] * k_scale[:seen]) @ q[i].T * q_scale[i]).relu() @ w[i]
            best, order = (each[:sparse_count] for each in scores.sort(descending=True, stable=True))
            values[row + i, : len(best)], indices[row + i, : len(best)] = best, order
        row += len(q)
    shape = *query.shape[:-2], 1, sparse_count
    return indices.view(shape), values.view(shape)


def _without_near_ties(call: dict[str, Any], everything: bool) -> dict[str, Any]:
    """Small numbers and powers of two make every score exact in f32, so the order is that of float64."""
    coarse = {name: call[name] // 32 for name in ("query", "key")}
    coarse |= {name: (call[name].clamp(-1, 1).round() - 3).exp2() for name in ("query_scale", "key_scale")}
    options = {"cmp_ratio": 4} if everything else {"seqused_q": None, "cmp_residual_k": None}
    return call | coarse | {"weights": (call["weights"] * 2).round().clamp(-8, 8)} | options


CASES = [
    {
        "batch_size": 2,
        "tokens": 9,
        "keys": 531,
        "index_heads": 20,
        "index_dim": 72,
        "sparse_count": 40,
        "block_size": 48,
    }
]
PREPARE = {"int8_lightning_indexer": _without_near_ties}
