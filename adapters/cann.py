"""`cann_ops_transformer`'s operators, with its signatures, defaults and result shapes. `register()` takes its place.

Arguments that only schedule its own work are accepted and have no effect: `metadata` and `max_seqlen_q`.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from typing import Any

import torch
from torch import Tensor

from .. import generated
from . import paged
from .refusals import demand
from .torch_npu import npu_mhc_post as mhc_post
from .vendor import (
    NO_BOUND,
    NO_PAGES,
    attention_options,
    heads_last,
    needed,
    no_window,
    one_layout,
    only_in_tnd,
    refuse,
    select_keys,
    wants_gradient,
)

__all__ = [
    "lightning_indexer",
    "lightning_indexer_metadata",
    "mhc_post",
    "mhc_pre_sinkhorn",
    "sparse_flash_attention_grad",
    "sparse_flash_mla",
    "sparse_flash_mla_grad",
    "sparse_flash_mla_grad_metadata",
    "sparse_flash_mla_metadata",
    "sparse_lightning_indexer_kl_loss_grad",
    "sparse_lightning_indexer_kl_loss_grad_metadata",
]

_LIBRARY = "cann_ops_transformer"


def _no_schedule() -> Tensor:
    """The operators divide their work themselves."""
    return torch.empty(0, dtype=torch.int32)


def _sequences(
    layout_q: str, layout_kv: str, seqused_q: Tensor | None, **bounds: Tensor | None
) -> dict[str, Tensor | str | None]:
    layout = one_layout(layout_q=layout_q, layout_kv=layout_kv)
    only_in_tnd(layout, **bounds)
    if layout == "TND":
        refuse('In the layout "TND", every query of a sequence counts', seqused_q=seqused_q)
    ours = {name.replace("seqlens", "seq_lens"): given for name, given in bounds.items()}
    return {"layout": layout, "seqused_q": seqused_q, **ours}


def _compressed(cache: paged.Cache, ratio: int, residual: Tensor | None) -> paged.Cache:
    """From one whose lengths count its keys."""
    return cache._replace(lengths=cache.lengths * ratio + (0 if residual is None else residual), ratio=ratio)


def sparse_flash_mla_metadata(
    num_heads_q: int,
    num_heads_kv: int,
    head_dim: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_ori_kv: Tensor | None = None,
    cu_seqlens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_ori_kv: int | None = None,
    max_seqlen_cmp_kv: int | None = None,
    ori_topk: int | None = None,
    cmp_topk: int | None = None,
    cmp_ratio: int | None = None,
    ori_mask_mode: int | None = None,
    cmp_mask_mode: int | None = None,
    ori_win_left: int | None = None,
    ori_win_right: int | None = None,
    layout_q: str | None = None,
    layout_kv: str | None = None,
    has_ori_kv: bool | None = None,
    has_cmp_kv: bool | None = None,
) -> Tensor:
    return _no_schedule()


sparse_flash_mla_grad_metadata = sparse_flash_mla_metadata


def sparse_flash_mla(
    q: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    ori_block_table: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_ori_kv: Tensor | None = None,
    cu_seqlens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
    topk_value_mode: int = 1,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp [B, 1, S, N] or [1, T, N]: a scalar 0 without return_softmax_lse."""
    lengths = {"ori_topk_length": ori_topk_length, "cmp_topk_length": cmp_topk_length}
    refuse("Only the gradient takes it", ori_sparse_indices=ori_sparse_indices, **lengths)
    demand("topk_value_mode", topk_value_mode, 1)
    bounds = {"cu_seqlens_ori_kv": cu_seqlens_ori_kv, "cu_seqlens_cmp_kv": cu_seqlens_cmp_kv}
    mask = {"ori_mask_mode": ori_mask_mode, "cmp_mask_mode": cmp_mask_mode}
    mask |= {"ori_win_left": ori_win_left, "ori_win_right": ori_win_right}
    if layout_kv in paged.PAGED_LAYOUTS:
        refuse("The lengths of a paged cache are seqused_ori_kv and seqused_cmp_kv", **bounds)
        ori, cmp, queries = None, None, paged.queries_from_starts(q, layout_q, cu_seqlens_q, seqused_q)
        if ori_kv is not None:
            ori = paged.cache_of(ori_kv, ("ori_block_table", ori_block_table), ("seqused_ori_kv", seqused_ori_kv))
        if cmp_kv is not None:
            cmp = paged.cache_of(cmp_kv, ("cmp_block_table", cmp_block_table), ("seqused_cmp_kv", seqused_cmp_kv))
            cmp = _compressed(cmp, cmp_ratio, cmp_residual_kv)
        out, lse = paged.sparse_mla(q, queries, ori, cmp, None, cmp_sparse_indices, sinks, softmax_scale, **mask)
        return out, heads_last(lse) if return_softmax_lse else lse.new_zeros(())
    refuse(NO_PAGES, ori_block_table=ori_block_table, cmp_block_table=cmp_block_table)
    out, lse = generated.npu_sparse_flash_mla(
        q,
        ori_kv=ori_kv,
        cmp_kv=cmp_kv,
        cmp_sparse_indices=cmp_sparse_indices,
        seqused_ori_kv=seqused_ori_kv,
        seqused_cmp_kv=seqused_cmp_kv,
        cmp_residual_kv=cmp_residual_kv,
        sinks=sinks,
        softmax_scale=softmax_scale,
        cmp_ratio=1 if cmp_kv is None else cmp_ratio,
        return_softmax_lse=True,
        **mask,
        **_sequences(layout_q, layout_kv, seqused_q, cu_seqlens_q=cu_seqlens_q, **bounds),
    )
    return out, heads_last(lse) if return_softmax_lse else lse.new_zeros(())


def sparse_flash_mla_grad(
    q: Tensor,
    dout: Tensor,
    attn_out: Tensor,
    softmax_lse: Tensor,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_ori_kv: Tensor | None = None,
    cu_seqlens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float | None = None,
    cmp_ratio: int | None = None,
    ori_mask_mode: int = 0,
    cmp_mask_mode: int = 0,
    ori_win_left: int = -1,
    ori_win_right: int = -1,
    layout_q: str = "BSND",
    layout_kv: str = "BSND",
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of q, ori_kv, cmp_kv and sinks, and each list's mean weights: None for what is absent."""
    bounds = {"cu_seqlens_ori_kv": cu_seqlens_ori_kv, "cu_seqlens_cmp_kv": cu_seqlens_cmp_kv}
    results = generated.npu_sparse_flash_mla_grad(
        *(q, dout, attn_out, softmax_lse),
        ori_kv=ori_kv,
        cmp_kv=cmp_kv,
        cmp_sparse_indices=cmp_sparse_indices,
        seqused_ori_kv=seqused_ori_kv,
        seqused_cmp_kv=seqused_cmp_kv,
        cmp_residual_kv=cmp_residual_kv,
        sinks=sinks,
        ori_mask_mode=ori_mask_mode,
        cmp_mask_mode=cmp_mask_mode,
        ori_win_left=ori_win_left,
        ori_win_right=ori_win_right,
        ori_sparse_indices=ori_sparse_indices,
        ori_topk_length=ori_topk_length,
        cmp_topk_length=cmp_topk_length,
        softmax_scale=1.0 if softmax_scale is None else softmax_scale,
        cmp_ratio=1 if cmp_kv is None or cmp_ratio is None else cmp_ratio,
        **_sequences(layout_q, layout_kv, seqused_q, cu_seqlens_q=cu_seqlens_q, **bounds),
    )
    inputs = q, ori_kv, cmp_kv, sinks, ori_sparse_indices, cmp_sparse_indices
    return tuple(None if given is None else result for given, result in zip(inputs, results, strict=True))


def sparse_flash_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    d_out: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    sinks: Tensor | None,
    scale_value: float,
    sparse_block_size: int,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_kvlen: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    win_left: int = NO_BOUND,
    win_right: int = NO_BOUND,
    attention_mode: int = 0,
) -> tuple[Tensor, ...]:
    """Returns the gradients of query, key, value, both rope parts and sinks: empty for what is absent.

    Without `value`, the keys are the values.
    """
    no_window(sparse_mode, key, win_left=win_left, win_right=win_right)
    lengths: dict[str, Any] = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    modes = sparse_block_size, sparse_mode, attention_mode
    dq, dq_rope, dk, dk_rope, dv = generated.latent_sparse_attention_grad(
        *(query, needed("query_rope", query_rope), key, needed("key_rope", key_rope), sparse_indices, scale_value),
        *(d_out, out, softmax_max, softmax_sum),
        value=value,
        **attention_options(query, one_layout(layout=layout), lengths, sinks, *modes),
    )
    return dq, dk, query.new_empty(0) if dv is None else dv, dq_rope, dk_rope, query.new_empty(0)


def lightning_indexer_metadata(
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    topk: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    layout_q: str | None = None,
    layout_k: str | None = None,
    mask_mode: int | None = None,
    cmp_ratio: int | None = None,
) -> Tensor:
    return _no_schedule()


def lightning_indexer(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    topk: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    block_table: Tensor | None = None,
    output_idx_offset: Tensor | None = None,
    metadata: Tensor | None = None,
    max_seqlen_q: int = -1,
    layout_q: str = "BSND",
    layout_k: str = "BSND",
    mask_mode: int = 0,
    cmp_ratio: int = 1,
    return_value: int = 0,
) -> tuple[Tensor, Tensor]:
    """Returns each query's best keys, and their scores in f32: empty without return_value."""
    refuse("Add it to the result", output_idx_offset=output_idx_offset)
    demand("mask_mode", mask_mode, 0, 3)
    if layout_k in paged.PAGED_LAYOUTS:
        refuse("The lengths of a paged cache are seqused_k", cu_seqlens_k=cu_seqlens_k)
        cache = paged.cache_of(k, ("block_table", block_table), ("seqused_k", seqused_k))
        queries, cache = (
            paged.queries_from_starts(q, layout_q, cu_seqlens_q, seqused_q),
            _compressed(cache, cmp_ratio, cmp_residual_k),
        )
        indices, scores = paged.best_keys(q, w, queries, cache, topk, mask_mode)
        return indices, scores if return_value else scores.new_empty(0)
    refuse(NO_PAGES, block_table=block_table)
    indices, scores = select_keys(
        *(q, k, w, topk, one_layout(layout_q=layout_q, layout_k=layout_k)),
        bounds={"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k},
        used={"seqused_q": seqused_q, "seqused_k": seqused_k},
        residual=cmp_residual_k,
        sparse_mode=mask_mode,
        cmp_ratio=cmp_ratio,
    )
    return indices, scores if return_value else scores.new_empty(0)


def sparse_lightning_indexer_kl_loss_grad_metadata(
    num_heads_q: int,
    num_heads_k: int,
    head_dim: int,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    batch_size: int | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    topk: int | None = None,
    layout_q: str | None = None,
    layout_k: str | None = None,
    mask_mode: int | None = None,
    cmp_ratio: int | None = None,
) -> Tensor:
    return _no_schedule()


def sparse_lightning_indexer_kl_loss_grad(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    sparse_indices: Tensor,
    attn_softmax_l1_norm: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    metadata: Tensor | None = None,
    layout_q: str = "TND",
    layout_k: str = "TND",
    mask_mode: int = 3,
    cmp_ratio: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and w in their types, and the indexer's softmax over each list."""
    layout = one_layout(layout_q=layout_q, layout_k=layout_k)
    only_in_tnd(layout, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    dq, dk, dw, softmax = generated.npu_sparse_lightning_indexer_kl_loss_grad(
        *(q, k, w, sparse_indices, attn_softmax_l1_norm),
        cu_seq_lens_q=cu_seqlens_q,
        cu_seq_lens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
        cmp_residual_k=cmp_residual_k,
        layout=layout,
        mask_mode=mask_mode,
        cmp_ratio=cmp_ratio,
    )
    return dq, dk, dw.to(w.dtype), softmax


def mhc_pre_sinkhorn(
    x: Tensor,
    phi: Tensor,
    alpha: Tensor,
    bias: Tensor,
    hc_mult: int,
    num_iters: int,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns h_in [..., C], h_post [..., n] and h_res [..., n * n]."""
    return generated.npu_mhc_pre_sinkhorn(
        *(x, phi, alpha, bias),
        hc_mult=hc_mult,
        num_iters=num_iters,
        hc_eps=hc_eps,
        norm_eps=norm_eps,
        out_flag=wants_gradient(x, phi, alpha, bias),
    )[:3]


def register() -> None:
    """From now on `cann_ops_transformer` and its `ops` have these functions, whether or not it is installed."""
    if _LIBRARY not in sys.modules and find_spec(_LIBRARY) is None:
        library, ops = (module_from_spec(ModuleSpec(_LIBRARY + part, None, is_package=True)) for part in ("", ".ops"))
        vars(library)["ops"] = ops
        sys.modules.update({each.__name__: each for each in (library, ops)})
    for module in (_LIBRARY, f"{_LIBRARY}.ops"):
        vars(importlib.import_module(module)).update({name: globals()[name] for name in __all__})
