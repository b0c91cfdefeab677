"""What torchtitan-npu has of its own for DeepSeek V4: three compiled extensions, and mHC in Triton.

This module stands for each of the extensions, whose functions take no keywords. `metadata` and the keys' strides only
schedule their work, and have no effect. The classes stand for autograd functions, and have only `apply`.
"""

from typing import Any

import torch
from torch import Tensor

from .. import generated
from . import cann, mindspeed
from .refusals import demand
from .vendor import NO_PAGES, heads_last, no_window, refuse

__all__ = [
    "MHCPostTriton",
    "MHCPreOnlyTriton",
    "MHCPreTriton",
    "npu_lightning_indexer",
    "npu_sparse_attn_sharedkv",
    "npu_sparse_attn_sharedkv_grad",
    "npu_sparse_attn_sharedkv_metadata",
    "npu_sparse_lightning_indexer_grad_kl_loss",
]


def _whole_rows(layouts: dict[str, str], **lengths: Any) -> None:
    advice = "cubeloom.adapters.cann takes other layouts and lengths"
    for name, given in layouts.items():
        demand(name, given, "BSND", advice=advice)
    refuse(advice, **lengths)


def _for_each(batch: Tensor, value: int) -> Tensor:
    return torch.full((len(batch),), value, dtype=torch.int32, device=batch.device)


def _attention_residual(ori_kv: Tensor | None, cmp_kv: Tensor | None, ratio: int) -> Tensor | None:
    """The extensions take no count of the tokens after the last whole group, so it follows from the original keys."""
    return None if ori_kv is None or cmp_kv is None else _for_each(ori_kv, ori_kv.shape[1] - cmp_kv.shape[1] * ratio)


def _indexer_residual(query: Tensor, key: Tensor, ratio: int) -> int:
    """The same from the queries. If they are fewer than the keys stand for, they end with the last group."""
    rest = query.shape[1] - key.shape[1] * ratio
    return rest if 0 < rest < ratio else 0


def npu_sparse_attn_sharedkv_metadata(*problem: Any) -> Tensor:
    return torch.empty(0, dtype=torch.int32)


def npu_sparse_attn_sharedkv(
    query: Tensor,
    ori_kv: Tensor | None,
    cmp_kv: Tensor | None,
    ori_sparse_indices: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    ori_block_table: Tensor | None,
    cmp_block_table: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_ori_kv: Tensor | None,
    cu_seqlens_cmp_kv: Tensor | None,
    seqused_q: Tensor | None,
    seqused_kv: Tensor | None,
    sinks: Tensor | None,
    metadata: Tensor | None,
    softmax_scale: float,
    cmp_ratio: int,
    ori_mask_mode: int,
    cmp_mask_mode: int,
    ori_kv_stride: int,
    cmp_kv_stride: int,
    ori_win_left: int,
    ori_win_right: int,
    layout_q: str,
    layout_kv: str,
    return_softmax_lse: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp for `npu_sparse_attn_sharedkv_grad`."""
    refuse(NO_PAGES, ori_block_table=ori_block_table, cmp_block_table=cmp_block_table)
    bounds = {"cu_seqlens_ori_kv": cu_seqlens_ori_kv, "cu_seqlens_cmp_kv": cu_seqlens_cmp_kv}
    layouts = {"layout_q": layout_q, "layout_kv": layout_kv}
    _whole_rows(layouts, cu_seqlens_q=cu_seqlens_q, seqused_q=seqused_q, seqused_kv=seqused_kv, **bounds)
    return cann.sparse_flash_mla(
        query,
        ori_kv=ori_kv,
        cmp_kv=cmp_kv,
        ori_sparse_indices=ori_sparse_indices,
        cmp_sparse_indices=cmp_sparse_indices,
        cmp_residual_kv=_attention_residual(ori_kv, cmp_kv, cmp_ratio),
        sinks=sinks,
        softmax_scale=softmax_scale,
        cmp_ratio=cmp_ratio,
        ori_mask_mode=ori_mask_mode,
        cmp_mask_mode=cmp_mask_mode,
        ori_win_left=ori_win_left,
        ori_win_right=ori_win_right,
        return_softmax_lse=return_softmax_lse,
    )


def npu_sparse_attn_sharedkv_grad(
    query: Tensor,
    ori_kv: Tensor | None,
    cmp_kv: Tensor | None,
    dout: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    ori_sparse_indices: Tensor | None,
    cmp_sparse_indices: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_ori_kv: Tensor | None,
    cu_seqlens_cmp_kv: Tensor | None,
    sinks: Tensor | None,
    softmax_scale: float,
    cmp_ratio: int,
    ori_mask_mode: int,
    cmp_mask_mode: int,
    ori_win_left: int,
    ori_win_right: int,
    layout: str,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of query, ori_kv, cmp_kv and sinks: None for what is absent."""
    bounds = {"cu_seqlens_ori_kv": cu_seqlens_ori_kv, "cu_seqlens_cmp_kv": cu_seqlens_cmp_kv}
    _whole_rows({"layout": layout}, cu_seqlens_q=cu_seqlens_q, **bounds)
    return cann.sparse_flash_mla_grad(
        *(query, dout, out, softmax_lse, ori_kv, cmp_kv, ori_sparse_indices, cmp_sparse_indices),
        cmp_residual_kv=_attention_residual(ori_kv, cmp_kv, cmp_ratio),
        sinks=sinks,
        softmax_scale=softmax_scale,
        cmp_ratio=cmp_ratio,
        ori_mask_mode=ori_mask_mode,
        cmp_mask_mode=cmp_mask_mode,
        ori_win_left=ori_win_left,
        ori_win_right=ori_win_right,
    )[:4]


def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    actual_seq_lengths_query: Tensor | None,
    actual_seq_lengths_key: Tensor | None,
    block_table: Tensor | None,
    layout_query: str,
    layout_key: str,
    sparse_count: int,
    sparse_mode: int,
    pre_tokens: int,
    next_tokens: int,
    cmp_ratio: int,
    return_value: bool,
) -> tuple[Tensor, Tensor]:
    """Returns each query's best keys, and their scores in f32: empty without return_value."""
    refuse(NO_PAGES, block_table=block_table)
    lengths = {"actual_seq_lengths_query": actual_seq_lengths_query, "actual_seq_lengths_key": actual_seq_lengths_key}
    _whole_rows({"layout_query": layout_query, "layout_key": layout_key}, **lengths)
    demand("sparse_mode", sparse_mode, 0, 3)
    no_window(sparse_mode, key, pre_tokens=pre_tokens, next_tokens=next_tokens)
    return cann.lightning_indexer(
        *(query, key, weights, sparse_count),
        cmp_residual_k=_for_each(query, _indexer_residual(query, key, cmp_ratio)),
        mask_mode=sparse_mode,
        cmp_ratio=cmp_ratio,
        return_value=return_value,
    )


@torch.no_grad()
def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_klen: Tensor | None,
    layout: str,
    sparse_mode: int,
    pre_tokens: int,
    next_tokens: int,
    cmp_ratio: int,
    scale_value: float,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the gradients of query_index, key_index and weights, and the summed loss [1].

    The target is each head's softmax over the listed keys alone, averaged over the heads.
    """
    given = {"softmax_max": softmax_max, "softmax_sum": softmax_sum, "query_rope": query_rope, "key_rope": key_rope}
    refuse("cubeloom.adapters.torch_npu takes statistics and rope parts", **given)
    _whole_rows({"layout": layout}, actual_seq_qlen=actual_seq_qlen, actual_seq_klen=actual_seq_klen)
    demand("sparse_mode", sparse_mode, 3)
    no_window(3, key, pre_tokens=pre_tokens, next_tokens=next_tokens)
    if not torch.are_deterministic_algorithms_enabled():
        demand("deterministic", deterministic, False, advice="Call torch.use_deterministic_algorithms(True)")
    queries, keys, residual = query.shape[1], key.shape[1], _indexer_residual(query, key, cmp_ratio)
    _, lse = generated.npu_sparse_flash_mla(
        query,
        cmp_kv=key,
        cmp_sparse_indices=sparse_indices,
        cmp_residual_kv=_for_each(query, residual),
        softmax_scale=scale_value,
        cmp_ratio=cmp_ratio,
        return_softmax_lse=True,
    )
    # The loss has no ratio in its mask. So the lists take that mask, and padding makes its own show every key.
    passed = torch.arange(1, queries + 1, device=query.device) + (keys * cmp_ratio + residual - queries)
    visible = (passed // cmp_ratio)[:, None, None]
    slots = torch.arange(sparse_indices.shape[-1], device=query.device)
    lists = sparse_indices.masked_fill((sparse_indices >= visible) | (slots >= visible), -1)
    key, key_index = (torch.nn.functional.pad(each, (0, 0, 0, 0, 0, queries)) for each in (key, key_index))
    top = heads_last(lse)
    dq, dk, dw, loss = generated.npu_sparse_lightning_indexer_grad_kl_loss(
        query, key, query_index, key_index, weights, lists, top, torch.ones_like(top), scale_value
    )
    return dq, dk[:, :keys], dw, loss


class MHCPreTriton:
    @staticmethod
    def apply(
        x: Tensor,
        weight: Tensor,
        branch_alpha: Tensor,
        branch_beta: Tensor,
        norm_gamma: Tensor | None,
        mhc_use_gamma: bool = True,
        num_stream: int = 4,
        sinkhorn_iters: int = 20,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the mixture [B, S, C] of the streams x [B, S, n * C], h_post [B, S, n] and h_res [B, S, n, n]."""
        demand("mhc_use_gamma", mhc_use_gamma, False, advice="Multiply weight by norm_gamma")
        y, h_post, h_res = cann.mhc_pre_sinkhorn(
            x.unflatten(-1, (num_stream, -1)), weight, branch_alpha, branch_beta, num_stream, sinkhorn_iters, eps, eps
        )
        return y, h_post, h_res.unflatten(-1, (num_stream, num_stream))


class MHCPostTriton:
    @staticmethod
    def apply(x: Tensor, residual: Tensor, h_post: Tensor, h_res: Tensor) -> Tensor:
        """Writes a layer's output x [B, S, C] back into the streams `residual` [B, S, n * C]."""
        return generated.npu_mhc_post(residual.unflatten(-1, (h_post.shape[-1], -1)), h_res, x, h_post).flatten(-2)


class MHCPreOnlyTriton:
    @staticmethod
    def apply(
        x: Tensor,
        weight: Tensor,
        branch_alpha: Tensor,
        branch_beta: Tensor,
        norm_gamma: Tensor | None,
        mhc_use_gamma: bool = True,
        eps: float = 1e-6,
        num_stream: int = 4,
    ) -> Tensor:
        """Unlike MindSpeed-LLM's, it takes eps first, and returns the mixture alone."""
        given = x, weight, branch_alpha, branch_beta, norm_gamma, mhc_use_gamma
        return mindspeed.MHCPreOnlyTriton.apply(*given, num_stream, eps)[0]
