"""torch_npu's operators, with its signatures, defaults and result shapes. `register()` puts them in its place.

Lengths may be tensors or lists. In the layout TND they are running totals with no leading 0, and in BSND plain lengths.
"""

import importlib

import torch
from torch import Tensor

from .. import generated
from . import paged
from .refusals import demand
from .vendor import (
    NO_BOUND,
    NO_PAGES,
    NO_SINKS,
    Lengths,
    as_tensor,
    attention_options,
    from_zero,
    needed,
    no_window,
    one_layout,
    only_in_tnd,
    raising_in_backward,
    refuse,
    select_keys,
    wants_gradient,
)

__all__ = [
    "npu_chunk_gated_delta_rule",
    "npu_dense_lightning_indexer_grad_kl_loss",
    "npu_dense_lightning_indexer_softmax_lse",
    "npu_lightning_indexer",
    "npu_mhc_post",
    "npu_mhc_pre",
    "npu_sparse_flash_attention",
    "npu_sparse_lightning_indexer_grad_kl_loss",
]


def _same(key: Tensor, value: Tensor) -> bool:
    """Two views of one memory can have different histories, so they count only where no gradient is wanted."""
    if key is value:
        return True
    if torch.compiler.is_compiling() or wants_gradient(key, value):
        return False
    if any(type(each) is not Tensor or each.is_meta for each in (key, value)):
        return False
    places = [(each.device, each.data_ptr(), each.dtype, each.shape, each.stride()) for each in (key, value)]
    return places[0] == places[1]


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Lengths | None = None,
    actual_seq_lengths_kv: Lengths | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = NO_BOUND,
    next_tokens: int = NO_BOUND,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, and the softmax's maximum and sum: [B, 1, S, N] with return_softmax_lse, and else empty.

    With one head of keys, the attention modes 0 and 2 are the same. It is faster if `value` is the object `key`.
    """
    is_paged, values = layout_kv in paged.PAGED_LAYOUTS, None if _same(key, value) else value
    no_window(sparse_mode, None if is_paged else key, pre_tokens=pre_tokens, next_tokens=next_tokens)
    lengths = {"actual_seq_lengths_query": actual_seq_lengths_query, "actual_seq_lengths_kv": actual_seq_lengths_kv}
    layout = one_layout(layout_query=layout_query, **{} if is_paged else {"layout_kv": layout_kv})
    options = attention_options(query, layout, lengths, sinks, sparse_block_size, sparse_mode, attention_mode)
    query_rope, key_rope = needed("query_rope", query_rope), needed("key_rope", key_rope)
    if is_paged:
        demand("return_softmax_lse", return_softmax_lse, False, advice="A paged cache gives no statistics")
        queries = paged.Queries(layout, options.get("query_ends"), options.get("seqused_q"))
        cache = paged.cache_of(key, ("block_table", block_table), ("actual_seq_lengths_kv", actual_seq_lengths_kv))
        given = queries, cache, key_rope, values, sparse_indices, scale_value, options["causal"]
        out, none = paged.latent_attention(query, query_rope, *given), query.new_empty(0, dtype=torch.float32)
        return out, none, none.clone()
    refuse(NO_PAGES, block_table=block_table)
    out, top, total = generated.latent_sparse_attention(
        query, query_rope, key, key_rope, sparse_indices, scale_value, value=values, **options
    )
    return (out, top, total) if return_softmax_lse else (out, top.new_empty(0), total.new_empty(0))


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Lengths | None = None,
    actual_seq_lengths_key: Lengths | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = NO_BOUND,
    next_tokens: int = NO_BOUND,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each query's best keys, and their scores in the type of `query`: empty without return_value."""
    is_paged = layout_key in paged.PAGED_LAYOUTS
    no_window(sparse_mode, None if is_paged else key, pre_tokens=pre_tokens, next_tokens=next_tokens)
    used = {"actual_seq_lengths_query": actual_seq_lengths_query, "actual_seq_lengths_key": actual_seq_lengths_key}
    if is_paged:
        of_queries, of_keys = used.items()
        queries = paged.queries_of(query, "layout_query", layout_query, *of_queries)
        cache = paged.cache_of(key, ("block_table", block_table), of_keys)
        indices, scores = paged.best_keys(query, weights, queries, cache, sparse_count, sparse_mode)
    else:
        refuse(NO_PAGES, block_table=block_table)
        layout = one_layout(layout_query=layout_query, layout_key=layout_key)
        bounds: dict[str, Tensor | None] = dict.fromkeys(used)
        if layout == "TND":
            bounds, used = {name: None if ends is None else from_zero(ends, query) for name, ends in used.items()}, {}
        indices, scores = select_keys(query, key, weights, sparse_count, layout, bounds, used, sparse_mode=sparse_mode)
    if not return_value:
        return indices, query.new_empty(0)
    message = "sparse_values: has no gradient. Train the indexer with npu_sparse_lightning_indexer_grad_kl_loss"
    return indices, raising_in_backward(message, scores.to(query.dtype), query, key, weights)


def _loss_options(
    key: Tensor,
    queries: Lengths | None,
    keys: Lengths | None,
    layout: str | None,
    sparse_mode: int | None,
    pre_tokens: int | None,
    next_tokens: int | None,
) -> dict[str, object]:
    layout = one_layout(layout=layout or "BSND")
    only_in_tnd(layout, actual_seq_qlen=queries, actual_seq_klen=keys)
    demand("sparse_mode", sparse_mode, 3, None)
    no_window(3, key, pre_tokens=pre_tokens, next_tokens=next_tokens)
    return {"actual_seq_qlen": queries, "actual_seq_klen": keys, "layout": layout}


def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Lengths | None = None,
    actual_seq_klen: Lengths | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = NO_BOUND,
    next_tokens: int | None = NO_BOUND,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of query_index, key_index and weights, and the summed loss [1]."""
    refuse(NO_SINKS, sinks=sinks)
    return generated.npu_sparse_lightning_indexer_grad_kl_loss(
        *(query, key, query_index, key_index, weights, sparse_indices, softmax_max, softmax_sum, scale_value),
        query_rope=query_rope,
        key_rope=key_rope,
        **_loss_options(key, actual_seq_qlen, actual_seq_klen, layout, sparse_mode, pre_tokens, next_tokens),
    )


def npu_dense_lightning_indexer_softmax_lse(
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    *,
    actual_seq_qlen: Lengths | None = None,
    actual_seq_klen: Lengths | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = NO_BOUND,
    next_tokens: int | None = NO_BOUND,
) -> tuple[Tensor, Tensor]:
    """Returns each query's greatest score, and its sum of exp(score - greatest)."""
    options = _loss_options(key_index, actual_seq_qlen, actual_seq_klen, layout, sparse_mode, pre_tokens, next_tokens)
    return generated.npu_dense_lightning_indexer_softmax_lse(query_index, key_index, weights, **options)


def npu_dense_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    softmax_max_index: Tensor,
    softmax_sum_index: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Lengths | None = None,
    actual_seq_klen: Lengths | None = None,
    layout: str | None = "BSND",
    sparse_mode: int | None = 3,
    pre_tokens: int | None = NO_BOUND,
    next_tokens: int | None = NO_BOUND,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of query_index, key_index and weights, and the summed loss [1]."""
    return generated.npu_dense_lightning_indexer_grad_kl_loss(
        *(query, key, query_index, key_index, weights),
        *(softmax_max, softmax_sum, softmax_max_index, softmax_sum_index, scale_value),
        query_rope=query_rope,
        key_rope=key_rope,
        **_loss_options(key, actual_seq_qlen, actual_seq_klen, layout, sparse_mode, pre_tokens, next_tokens),
    )


def npu_mhc_pre(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    *,
    gamma: Tensor | None = None,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
    out_flag: int = 0,
    inner_precise: int = 0,
) -> tuple[Tensor | None, ...]:
    """Returns h_in, h_post and h_res before Sinkhorn's iteration; then inv_rms, h_mix and h_pre, or None for each.

    inner_precise=1 only permits narrower products.
    """
    refuse("Multiply phi by it", gamma=gamma)
    demand("out_flag", out_flag, 0, 1)
    demand("inner_precise", inner_precise, 0, 1)
    h_in, h_post, _, h_pre, h_mix, inv_rms, _, _, logits = generated.npu_mhc_pre_clamp_sinkhorn(
        x, phi, alpha, bias, hc_mult=x.shape[-2], num_iters=1, hc_eps=hc_eps, norm_eps=norm_eps
    )
    message = "h_res: has no gradient before Sinkhorn's iteration. Use cubeloom.adapters.cann.mhc_pre_sinkhorn"
    records = (inv_rms.squeeze(-1), h_mix, h_pre) if out_flag else (None, None, None)
    return h_in, h_post, raising_in_backward(message, logits, x, phi, alpha, bias), *records


def npu_mhc_post(x: Tensor, h_res: Tensor | None, h_out: Tensor, h_post: Tensor) -> Tensor:
    """Without h_res, the streams are not mixed."""
    if h_res is None:
        streams = x.shape[-2]
        h_res = torch.eye(streams, dtype=torch.float32, device=x.device).expand(*x.shape[:-1], streams)
    return generated.npu_mhc_post(x, h_res, h_out, h_post)


def npu_chunk_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    actual_seq_lengths: Lengths | None = None,
    scale: float | None = None,
    g: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns o like value [T, HV, V], and the final states like initial_state [N, HV, V, K].

    The lengths are plain, and scale defaults to 1.
    """
    if beta is None or initial_state is None or actual_seq_lengths is None:
        name = "beta" if beta is None else "initial_state" if initial_state is None else "actual_seq_lengths"
        raise ValueError(f"{name}: is needed")
    g = torch.zeros_like(beta, dtype=torch.float32) if g is None else g
    o, end = generated.chunk_gated_delta_rule(
        *(each[None] for each in (query, key, value, g, beta)),
        scale=1.0 if scale is None else scale,
        initial_state=generated.transpose_state(initial_state),
        output_final_state=True,
        cu_seqlens=from_zero(as_tensor(actual_seq_lengths, query).cumsum(0), query),
    )
    return o[0], generated.transpose_state(end).to(initial_state.dtype)


def register() -> None:
    """From now on torch_npu's attributes of these names are these functions. Its others stay as they are."""
    library = importlib.import_module("torch_npu")
    for name in __all__:
        setattr(library, name, globals()[name])
