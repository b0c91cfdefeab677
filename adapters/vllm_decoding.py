"""vllm-ascend's operators on states and caches that last between calls. `vllm_ascend.py` exports them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .. import generated
from . import paged
from .refusals import demand, refuse_unknown
from .vendor import NO_BOUND, no_window


def _batch_of_one(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor[None]


def npu_recurrent_gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    state: Tensor,
    *,
    beta: Tensor | None = None,
    scale: float | None = None,
    actual_seq_lengths: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    g: Tensor | None = None,
    gk: Tensor | None = None,
) -> Tensor:
    """Returns o like value [T, HV, V]. The state after each token goes to its slot of state [slots, HV, V, K].

    actual_seq_lengths has the number of tokens before the first sequence, and then each sequence's.
    """
    lengths = paged.required("actual_seq_lengths", actual_seq_lengths, "a pool of states")
    slots = paged.required("ssm_state_indices", ssm_state_indices, "a pool of states")
    if len(slots) < len(query):
        raise ValueError(f"ssm_state_indices: expected a slot for each of {len(query)} tokens, got {len(slots)}")
    accepted = torch.ones_like(lengths[1:]) if num_accepted_tokens is None else num_accepted_tokens
    # The tokens before the first sequence are one more, which has accepted nothing and so has no slot.
    o: Tensor = generated.delta_rule_update_v_first(
        *(query[None], key[None], value[None], state),
        g=_batch_of_one(g),
        gk=_batch_of_one(gk),
        beta=_batch_of_one(beta),
        token_slots=slots[None, : len(query)],
        accepted=pad(accepted, (1, 0)),
        scale=scale,
        cu_seqlens=pad(lengths, (1, 0)).cumsum(0, dtype=torch.int32),
    )
    return o[0]


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    inplace_final_state: bool = True,
    use_qk_l2norm_in_kernel: bool = True,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """Returns o and the pool [slots, HV, V, K], which it has advanced. Slots from 0 down are skipped."""
    refuse_unknown("fused_recurrent_kda", kwargs)
    demand("inplace_final_state", inplace_final_state, True, advice="fla's function of this name returns new states")
    pool = paged.required("initial_state", initial_state, "a pool of states")
    o = generated.delta_rule_update_v_first(
        *(q, k, v, pool),
        gk=g,
        beta=beta,
        slots=paged.required("ssm_state_indices", ssm_state_indices, "a pool of states"),
        idle_slot=0,
        scale=scale,
        l2_norm=use_qk_l2norm_in_kernel,
        cu_seqlens=cu_seqlens,
    )
    return o, pool


def npu_causal_conv1d_custom(
    output: Tensor,
    x: Tensor,
    weight: Tensor,
    conv_state: Tensor,
    bias_opt: Tensor | None,
    query_start_loc_opt: Tensor | None,
    cache_indices_opt: Tensor | None,
    initial_state_mode_opt: Tensor | None,
    num_accepted_tokens_opt: Tensor | None,
    activation_mode: int,
    pad_slot_id: int,
    run_mode: int,
) -> Tensor:
    """Convolves x [T, D] or [B, T, D] into `output`, and updates conv_state [slots, L, D]. weight is [W, D]."""
    demand("activation_mode", activation_mode, 0, 1)
    demand("run_mode", run_mode, 0, 1)
    if output.shape != x.shape:
        raise ValueError(f"output: expected the shape of x, {list(x.shape)}, got {list(output.shape)}")
    flags, slots = initial_state_mode_opt, cache_indices_opt
    y = generated.conv_update_rows(
        x if x.dim() == 3 else x[:, None] if query_start_loc_opt is None else x[None],
        conv_state[:, : max(len(weight) - 1, 1)] if num_accepted_tokens_opt is None else conv_state,
        *(weight, bias_opt),
        silu=activation_mode == 1,
        slots=slots[:, 0] if slots is not None and slots.dim() == 2 else slots,
        accepted=num_accepted_tokens_opt,
        continues=None if flags is None else flags.bool().view(torch.int8),
        idle_slot=pad_slot_id,
        cu_seqlens=query_start_loc_opt,
    )
    return output.copy_(y.view(x.shape))


def npu_sparse_attn_sharedkv_metadata(*_: Any, **sizes: Any) -> Tensor:
    """The vendor's plan for its cores, of which these kernels have no need."""
    return torch.zeros(1024, dtype=torch.int32, device=sizes.get("device"))


npu_vllm_quant_lightning_indexer_metadata = npu_sparse_attn_sharedkv_metadata


def npu_sparse_attn_sharedkv(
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
    seqused_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    metadata: Tensor | None = None,
    softmax_scale: float = 0,
    cmp_ratio: int = 0,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 128,
    ori_win_right: int = 0,
    layout_q: str = "BSND",
    layout_kv: str = "PA_ND",
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp [..., N, 1]: empty without return_softmax_lse.

    seqused_kv counts the original keys. ori_sparse_indices names rows of their pool, and takes the window's place.
    As the vendor documents for paged keys, cu_seqlens_ori_kv and cu_seqlens_cmp_kv have no effect.
    """
    demand("layout_kv", layout_kv, *paged.PAGED_LAYOUTS, advice="cann.sparse_flash_mla takes keys with no pages")
    queries, lengths = paged.queries_from_starts(q, layout_q, cu_seqlens_q, seqused_q), ("seqused_kv", seqused_kv)
    ori = None if ori_kv is None else paged.cache_of(ori_kv, ("ori_block_table", ori_block_table), lengths)
    cmp = None if cmp_kv is None else paged.cache_of(cmp_kv, ("cmp_block_table", cmp_block_table), lengths)
    if cmp and cmp_ratio < 1:
        raise ValueError(f"cmp_ratio: is {cmp_ratio}, and with cmp_kv it must be at least 1")
    out, lse = paged.sparse_mla(
        *(q, queries, ori, cmp and cmp._replace(ratio=cmp_ratio), ori_sparse_indices, cmp_sparse_indices),
        *(sinks, softmax_scale),
        ori_mask_mode=ori_mask_mode,
        cmp_mask_mode=cmp_mask_mode,
        ori_win_left=ori_win_left,
        ori_win_right=ori_win_right,
    )
    return out, lse if return_softmax_lse else lse.new_empty(0)


def npu_vllm_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    metadata: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = NO_BOUND,
    next_tokens: int = NO_BOUND,
    cmp_ratio: int = 1,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns each query's best keys, and their scores in f32: empty without return_value.

    actual_seq_lengths_key counts tokens, of which cmp_ratio make one key.
    """
    demand("query_quant_mode", query_quant_mode, 0)
    demand("key_quant_mode", key_quant_mode, 0)
    demand("sparse_mode", sparse_mode, 0, 3)
    demand("layout_key", layout_key, *paged.PAGED_LAYOUTS, advice="int8_lightning_indexer takes keys with no pages")
    no_window(sparse_mode, None, pre_tokens=pre_tokens, next_tokens=next_tokens)
    queries = paged.queries_of(
        query, "layout_query", layout_query, "actual_seq_lengths_query", actual_seq_lengths_query
    )
    cache = paged.cache_of(key, ("block_table", block_table), ("actual_seq_lengths_key", actual_seq_lengths_key))
    indices, scores = generated.int8_lightning_indexer(
        *(query, key, weights, query_dequant_scale, key_dequant_scale, sparse_count),
        seqused_q=queries.used,
        causal=sparse_mode == 3,
        **paged.indexer_options(queries, cache._replace(ratio=cmp_ratio)),
    )
    return indices, scores if return_value else scores.new_empty(0)


def npu_lightning_indexer_quant(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    query_quant_mode: int = 0,
    key_quant_mode: int = 0,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
) -> Tensor:
    """V3.2's form, which returns only the lists."""
    given = query, key, weights, query_dequant_scale, key_dequant_scale, query_quant_mode, key_quant_mode
    cache = actual_seq_lengths_query, actual_seq_lengths_key, block_table, None, layout_query, layout_key
    return npu_vllm_quant_lightning_indexer(*given, *cache, sparse_count, sparse_mode)[0]
