"""Attention and the indexer on paged caches, for the adapters of Huawei's libraries.

To the attentions, a pool of pages is one long sequence of keys, and `paged_rows` lists those that each query sees.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import generated
from .refusals import demand
from .vendor import Lengths, as_tensor, each_length, from_zero, only_in_tnd, raising_in_backward, refuse

PAGED_LAYOUTS = ("PA_BSND", "PA_BBND", "PA_ND")
_NO_GRADIENT = "Attention on a paged cache has no gradient"


class Queries(NamedTuple):
    """Where each sequence's are."""

    layout: str
    ends: Tensor | None  # in TND
    used: Tensor | None  # in BSND, if not all


class Cache(NamedTuple):
    pool: Tensor  # [pages, page, 1, D]
    table: Tensor
    lengths: Tensor  # in tokens, of which `ratio` make one key
    ratio: int = 1


def queries_of(query: Tensor, layout_name: str, layout: str, name: str, lengths: Lengths | None) -> Queries:
    """In TND, lengths are running totals with no leading 0."""
    demand(layout_name, layout, "BSND", "TND")
    if layout == "BSND":
        return Queries(layout, None, each_length(lengths, query))
    return Queries(layout, as_tensor(required(name, lengths, 'the layout "TND"'), query), None)


def queries_from_starts(q: Tensor, layout_q: str, cu_seqlens_q: Tensor | None, seqused_q: Tensor | None) -> Queries:
    only_in_tnd(layout_q, cu_seqlens_q=cu_seqlens_q)
    if layout_q != "TND":
        return queries_of(q, "layout_q", layout_q, "seqused_q", seqused_q)
    refuse('In the layout "TND", every query of a sequence counts', seqused_q=seqused_q)
    return queries_of(q, "layout_q", layout_q, "cu_seqlens_q", None if cu_seqlens_q is None else cu_seqlens_q[1:])


def required(name: str, given: Any, by: str = "a paged cache") -> Any:
    if given is None:
        raise ValueError(f"{name}: {by} needs it")
    return given


def cache_of(pool: Tensor, table: tuple[str, Tensor | None], lengths: tuple[str, Lengths | None]) -> Cache:
    """`table` and `lengths` come with the caller's names."""
    return Cache(pool, required(*table), as_tensor(required(*lengths), pool))


def _rows(query: Tensor, queries: Queries, cache: Cache, indices: Tensor | None, causal: bool, span: int = 0) -> Tensor:
    """For all queries as one sequence."""
    room = cache.table.shape[-1] * cache.pool.shape[1]
    count = min(span or room, room) if indices is None else indices.shape[-1]
    rows = generated.paged_rows(
        *(query.detach(), cache.table, cache.lengths, cache.pool.shape[1], count, indices),
        causal=causal,
        ratio=cache.ratio,
        span=span,
        seqused_q=queries.used,
        query_ends=queries.ends,
        layout=queries.layout,
    )
    return _as_one(rows)


def _as_one(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3)[None]


def latent_attention(
    query: Tensor,
    query_rope: Tensor,
    queries: Queries,
    cache: Cache,
    key_rope: Tensor,
    value: Tensor | None,
    indices: Tensor,
    scale: float,
    causal: bool,
) -> Tensor:
    given = map(_as_one, (query, query_rope, cache.pool, key_rope))
    rows, values = _rows(query, queries, cache, indices, causal), None if value is None else _as_one(value)
    out: Tensor = generated.latent_sparse_attention(*given, rows, scale, value=values, causal=False)[0]
    return out.view(query.shape)


def sparse_mla(
    query: Tensor,
    queries: Queries,
    ori: Cache | None,
    cmp: Cache | None,
    ori_rows: Tensor | None,
    cmp_indices: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    *,
    ori_mask_mode: int,
    cmp_mask_mode: int,
    ori_win_left: int,
    ori_win_right: int,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp [..., N, 1]. `ori_rows` names rows of the pool, in place of the window."""
    demand("ori_mask_mode", ori_mask_mode, 0, 3, 4)
    demand("cmp_mask_mode", cmp_mask_mode, 0, 3)
    seen: dict[str, Tensor] = {}
    if ori and ori_rows is not None:
        seen |= {"ori_kv": _as_one(ori.pool), "ori_indices": _as_one(ori_rows)}
    elif ori:
        if ori_mask_mode == 4:
            demand("ori_win_right", ori_win_right, 0, advice="On a paged cache, a window ends at its query")
        span = max(ori_win_left + 1, 0) if ori_mask_mode == 4 else 0
        seen |= {"ori_kv": _as_one(ori.pool), "ori_indices": _rows(query, queries, ori, None, ori_mask_mode != 0, span)}
    if cmp:
        seen |= {
            "cmp_kv": _as_one(cmp.pool),
            "cmp_indices": _rows(query, queries, cmp, cmp_indices, cmp_mask_mode == 3),
        }
    out, lse = generated.listed_sparse_mla(_as_one(query), sinks=sinks, softmax_scale=scale, **seen)
    trained = (query, *seen.values(), *([] if sinks is None else [sinks]))
    return raising_in_backward(_NO_GRADIENT, out.view(query.shape), *trained), lse.view(*query.shape[:-1], 1)


def indexer_options(queries: Queries, cache: Cache) -> dict[str, Any]:
    """Those that both indexers have."""
    keys = cache.lengths // cache.ratio if cache.ratio > 1 else cache.lengths
    return {
        "cu_seq_lens_q": None if queries.ends is None else from_zero(queries.ends, keys),
        "cu_seq_lens_k": from_zero(keys.cumsum(0, dtype=torch.int32), keys),
        "cmp_residual_k": cache.lengths % cache.ratio if cache.ratio > 1 else None,
        "block_table": cache.table,
        "layout": queries.layout,
        "cmp_ratio": cache.ratio,
    }


def best_keys(
    query: Tensor, weights: Tensor, queries: Queries, cache: Cache, count: int, mode: int
) -> tuple[Tensor, Tensor]:
    """The indexer's lists and scores."""
    demand("the lengths of the queries", queries.used, None, advice='On a paged cache, pass them in the layout "TND"')
    return generated.npu_lightning_indexer(  # type: ignore[no-any-return]
        query, cache.pool, weights, count, sparse_mode=mode, return_value=True, **indexer_options(queries, cache)
    )
