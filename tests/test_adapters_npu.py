"""The adapters of the Ascend stacks: their callers' calls, and their refusals."""

import inspect
import re
import sys
import types
from collections import Counter

import pytest
import torch
from helpers import ROOT

from cubeloom.adapters import cann, mindspeed, sglang, torch_npu, torchtitan, vllm_ascend

ADAPTERS = {
    each.__name__.rpartition(".")[2]: each for each in (cann, mindspeed, sglang, torch_npu, torchtitan, vllm_ascend)
}
NO_BOUND = 2**63 - 1

# The values that callers pass, as tensors without data.


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def floats(*shape):
    return blank(*shape, dtype=torch.float32)


def integers(*shape):
    return blank(*shape, dtype=torch.int32)


def attention_values(layout):
    """Two sequences, with 4 heads of attention and 2 of the indexer, and lists of 6."""
    batch, packed = ((), True) if layout == "TND" else ((2,), False)
    tokens, short = (*batch, 16), (*batch, 4)
    values = dict(q=blank(*tokens, 4, 32), kv=blank(*tokens, 1, 32), v=blank(*tokens, 1, 32), cmp=blank(*short, 1, 32))
    values |= dict(query_rope=blank(*tokens, 4, 8), key_rope=blank(*tokens, 1, 8), lists=integers(*tokens, 1, 6))
    values |= dict(iq=blank(*tokens, 2, 16), ik=blank(*tokens, 1, 16), icmp=blank(*short, 1, 16), w=blank(*tokens, 2))
    values |= dict(w32=floats(*tokens, 2), stats=floats(*batch, 1, 16, 4), slots32=floats(*tokens, 1, 6))
    values |= dict(slots16=blank(*tokens, 1, 6), sinks=floats(4), loss=floats(1), empty16=blank(0), empty32=floats(0))
    values |= dict(cu=integers(3) if packed else None, each=integers(2), one=integers(1), totals=[8, 16])
    values |= dict(layout=layout, scale=0.1, scale_value=0.1, softmax_scale=0.1, cmp_ratio=4, sparse_count=6, topk=6)
    values |= dict(sparse_mode=3, mask_mode=3, cmp_mask_mode=3, ori_mask_mode=4, ori_win_left=127, ori_win_right=0)
    values |= dict(sparse_block_size=1, attention_mode=2, return_softmax_lse=True, return_value=True, far=NO_BOUND)
    values |= dict(metadata=torch.empty(0, dtype=torch.int32), has_ori_kv=True, has_cmp_kv=True)
    sizes = "num_heads_q num_heads_kv head_dim batch_size max_seqlen_q max_seqlen_k max_seqlen_ori_kv max_seqlen_cmp_kv"
    absent = "block_table ori_block_table cmp_block_table ori_sparse_indices ori_topk_length cmp_topk_length seqused_q"
    alike = {
        "cu": "cu_seqlens_q cu_seqlens_k cu_seqlens_ori_kv cu_seqlens_cmp_kv",
        "each": "cmp_residual_k cmp_residual_kv",
        "layout": "layout_q layout_k layout_kv layout_query layout_key",
        "lists": "sparse_indices cmp_sparse_indices",
        "kv": "ori_kv",
        "cmp": "cmp_kv",
    }
    values |= {name: values[source] for source, names in alike.items() for name in names.split()}
    values |= dict.fromkeys(f"{sizes} ori_topk cmp_topk size".split(), 4)
    return values | dict.fromkeys(f"{absent} seqused_ori_kv seqused_cmp_kv actual_seq_qlen actual_seq_klen".split())


def stream_values():
    values = dict(x=blank(2, 5, 4, 16), flat=blank(2, 5, 64), y=blank(2, 5, 16), phi=floats(24, 64), alpha=floats(3))
    values |= dict(bias=floats(24), gates=floats(2, 5, 4), res=floats(2, 5, 4, 4), pairs=floats(2, 5, 16), eps=1e-6)
    return values | dict(head=floats(4, 64), one=floats(1), four=floats(4), half=blank(2, 5, 32), weight=floats(64))


def delta_values():
    values = dict(q=blank(1, 9, 2, 16), v=blank(1, 9, 2, 32), g=floats(1, 9, 2), beta=blank(1, 9, 2), cu=integers(3))
    values |= {f"packed_{name}": values[name][0] for name in ("q", "v", "g", "beta")}
    values |= dict(state=floats(2, 2, 16, 32), v_first=blank(2, 2, 32, 16), lengths=integers(2), heads=floats(2))
    return values | dict(x=blank(2, 8, 9), weight=blank(8, 4), silu="silu")


def cache_values():
    """16 new tokens of two sequences, with pools of 5 pages or slots."""
    values = attention_values("TND") | dict(pool=blank(5, 8, 1, 32), ropes=blank(5, 8, 1, 8), table=integers(2, 3))
    values |= dict(ik=blank(5, 8, 1, 16), k8=blank(5, 8, 1, 16, dtype=torch.int8), slots=integers(16))
    values |= dict(q8=blank(16, 2, 16, dtype=torch.int8), w16=blank(16, 2, dtype=torch.float16))
    values |= dict(key_scales=blank(5, 8, 1, dtype=torch.float16), flags=blank(2, dtype=torch.bool))
    values |= dict(x=blank(16, 64), weight=blank(4, 64), inputs=blank(5, 6, 64), states=blank(5, 4, 32, 16))
    return values | dict(g=floats(16, 4), beta=blank(16, 4))


SCENES = {
    "caches": cache_values(),
    "BSND": attention_values("BSND"),
    "TND": attention_values("TND"),
    "streams": stream_values(),
    "delta": delta_values(),
}

# A call is written as its words. `a` is positional, `a=b` a keyword, and `a=` stands for `a=a`. Results follow `->`.
ROPES = "query_rope= key_rope="
MODES = "sparse_block_size= layout_query= layout_kv= sparse_mode= attention_mode= return_softmax_lse="
MASKS = "cmp_ratio= ori_mask_mode= cmp_mask_mode= ori_win_left= ori_win_right= layout_q= layout_kv="
CU = "cu_seqlens_q= cu_seqlens_ori_kv= cu_seqlens_cmp_kv="
USED = "seqused_q= seqused_ori_kv= seqused_cmp_kv="
TOPK = "ori_topk_length= cmp_topk_length="
HEADS = "num_heads_q= num_heads_kv= head_dim="
PLAN = f"{MASKS} cmp_residual_kv= batch_size= max_seqlen_q= max_seqlen_ori_kv= max_seqlen_cmp_kv= cmp_topk="
PLAN += " has_ori_kv= has_cmp_kv="
KEYS = f"ori_kv= cmp_kv= cmp_sparse_indices= cmp_residual_kv= sinks= softmax_scale= {MASKS}"
INDEX_CU = "cu_seqlens_q= cu_seqlens_k="
INDEX = "cmp_residual_k= layout_q= layout_k= mask_mode= cmp_ratio="
INDEX_PLAN = f"{INDEX} batch_size= max_seqlen_q= max_seqlen_k="
GRADIENTS = "q kv cmp sinks None slots32"
SELECT = "iq ik w layout_query= layout_key= sparse_count= sparse_mode="
WHOLE = "actual_seq_lengths_query=None actual_seq_lengths_key=None"
KL = f"q kv iq ik w lists stats stats scale_value= {ROPES} actual_seq_qlen= actual_seq_klen= layout= sparse_mode="
CONV = "x= weight= bias=None activation=silu seq_idx=None -> x"
GDN = "q q v g= beta= initial_state=None output_final_state=False use_qk_l2norm_in_kernel=True chunk_size=64"
NPU_GDN = "packed_q packed_q packed_v beta=packed_beta initial_state=v_first actual_seq_lengths=lengths scale=0.25"
NPU_GDN += " g=packed_g -> packed_v v_first"
PAGED = "actual_seq_lengths_query=each block_table=table layout_query=layout sparse_mode="
PAGED_SELECT = f"{PAGED} actual_seq_lengths_key=each layout_key='PA_BSND' sparse_count="
QUANTISED = "query=q8 key=k8 query_dequant_scale=w16 key_dequant_scale=key_scales query_quant_mode=0 key_quant_mode=0"
CACHED = "x x weight conv_state=inputs bias_opt=None query_start_loc_opt=cu activation_mode=1 pad_slot_id=-1"
POOLED = "query=iq key=iq value=q g= beta= state=states scale= actual_seq_lengths=cu ssm_state_indices=slots"
SHARED = "q ori_kv=pool ori_block_table=table cu_seqlens_q= seqused_kv=each sinks= metadata= softmax_scale="
SHARED += " cu_seqlens_ori_kv= ori_mask_mode= ori_win_left= ori_win_right= layout_q= layout_kv='PA_ND'"
COMPRESSED = "cmp_kv=pool cmp_block_table=table cmp_mask_mode= cu_seqlens_cmp_kv="


def attend(lengths):
    given = f"block_table= actual_seq_lengths_query={lengths} actual_seq_lengths_kv={lengths}"
    return f"q kv v sparse_indices= {given} {ROPES} scale_value= {MODES} -> q stats stats"


# MindSpeed-LLM c77308a1, torchtitan-npu 0.2.2.post2, hyper-parallel 05a61267, 362b7590 and 435ccc02, and vllm-ascend
# 182b75ea84. Each row has the file, the lines or functions, the function called, the scenes and the call.
SITES = {
    "MindSpeed-LLM": f"""
        core/transformer/custom_dot_product_attention.py | 380 | torch_npu.npu_sparse_flash_attention | BSND
            | {attend("one")}
        fsdp2/models/glm52/modeling_glm_moe_dsa.py | 547 | torch_npu.npu_sparse_flash_attention | BSND | {attend("one")}
        fsdp2/models/glm52/modeling_glm_moe_dsa.py | 342 | torch_npu.npu_lightning_indexer | BSND
            | {SELECT} {WHOLE} return_value= -> lists slots16
        fsdp2/models/common/indexer_loss.py | 90 | torch_npu.npu_sparse_lightning_indexer_grad_kl_loss | BSND
            | {KL} pre_tokens=1048576 next_tokens=0 -> iq ik w loss
        tasks/models/transformer/dsa_indexer.py | 1023 | torch_npu.npu_lightning_indexer | BSND
            | {SELECT} {WHOLE} return_value= -> lists slots16
        tasks/models/transformer/dsa_indexer.py | 1185 | torch_npu.npu_sparse_lightning_indexer_grad_kl_loss | BSND
            | {KL} pre_tokens=65536 next_tokens=65536 -> iq ik w loss
        tasks/models/transformer/dsa_indexer.py | 1277 | torch_npu.npu_lightning_indexer | BSND
            | {SELECT} return_value= -> lists slots16
        tasks/models/transformer/dsa_indexer.py | 1405 | torch_npu.npu_sparse_flash_attention | BSND | {attend("None")}
        ops/npu_lightning_indexer.py | 38 121 | cann.lightning_indexer_metadata | BSND TND
            | size size size topk {INDEX_CU} {INDEX_PLAN} -> metadata
        ops/npu_lightning_indexer.py | 138 | cann.lightning_indexer | BSND TND
            | iq icmp w32 topk {INDEX_CU} {INDEX} metadata= return_value=1 -> lists slots32
        ops/npu_mhc.py | 42 | cann.mhc_pre_sinkhorn | streams | x phi alpha bias 4 20 eps eps -> y gates pairs
        ops/npu_mhc.py | 79 | cann.mhc_post | streams | x res y gates -> x
        ops/npu_sparse_flash_mla.py | 45 | cann.sparse_flash_mla_metadata | BSND | {HEADS} {PLAN} {TOPK} -> metadata
        ops/npu_sparse_flash_mla.py | 93 | cann.sparse_flash_mla_grad_metadata | BSND
            | {HEADS} {PLAN} {TOPK} {CU} {USED} ori_topk= -> metadata
        ops/npu_sparse_flash_mla.py | 186 | cann.sparse_flash_mla_metadata | TND
            | {HEADS} {PLAN} {TOPK} {CU} -> metadata
        ops/npu_sparse_flash_mla.py | 212 | cann.sparse_flash_mla | BSND TND
            | q {KEYS} {CU} ori_block_table= cmp_block_table= metadata= return_softmax_lse= -> q stats
        ops/npu_sparse_flash_mla.py | 304 | cann.sparse_flash_mla_grad_metadata | TND
            | {HEADS} {PLAN} {TOPK} {CU} ori_topk= -> metadata
        ops/npu_sparse_flash_mla.py | 338 | cann.sparse_flash_mla_grad | BSND TND
            | q q q stats {KEYS} {CU} {USED} {TOPK} ori_sparse_indices= metadata= -> {GRADIENTS}
        ops/npu_sparse_flash_mla_with_indexer_loss.py | 45 351 | cann.sparse_lightning_indexer_kl_loss_grad_metadata
            | BSND TND | size size size {INDEX_CU} {INDEX_PLAN} topk= -> metadata
        ops/npu_sparse_flash_mla_with_indexer_loss.py | 146 | cann.sparse_flash_mla_metadata | TND
            | {HEADS} {PLAN} {TOPK} {CU} -> metadata
        ops/npu_sparse_flash_mla_with_indexer_loss.py | 172 | cann.sparse_flash_mla | BSND TND
            | q {KEYS} {CU} ori_block_table= cmp_block_table= metadata= return_softmax_lse= -> q stats
        ops/npu_sparse_flash_mla_with_indexer_loss.py | 274 | cann.sparse_flash_mla_grad_metadata | TND
            | {HEADS} {PLAN} {TOPK} {CU} ori_topk= -> metadata
        ops/npu_sparse_flash_mla_with_indexer_loss.py | 301 | cann.sparse_flash_mla_grad | BSND TND
            | q q q stats {KEYS} {CU} {USED} {TOPK} ori_sparse_indices= metadata= -> {GRADIENTS}
        ops/npu_sparse_flash_mla_with_indexer_loss.py | 368 | cann.sparse_lightning_indexer_kl_loss_grad | BSND TND
            | iq icmp w32 lists slots32 {INDEX_CU} {INDEX} metadata= -> iq icmp w32 slots32
        fsdp2/ops/npu_lightning_indexer.py | 23 | cann.lightning_indexer_metadata | BSND
            | size 1 size topk {INDEX_PLAN} -> metadata
        fsdp2/ops/npu_lightning_indexer.py | 83 | cann.lightning_indexer | BSND
            | iq icmp w32 topk {INDEX} metadata= return_value=1 -> lists slots32
        fsdp2/ops/npu_mhc.py | 45 | cann.mhc_pre_sinkhorn | streams | x phi alpha bias 4 20 eps eps -> y gates pairs
        fsdp2/ops/npu_mhc.py | 69 | cann.mhc_post | streams | x res y gates -> x
        fsdp2/ops/npu_sparse_flash_mla.py | 30 | cann.sparse_flash_mla_metadata | BSND
            | {HEADS} {PLAN} ori_topk= -> metadata
        fsdp2/ops/npu_sparse_flash_mla.py | 96 | cann.sparse_flash_mla | BSND
            | q {KEYS} metadata= return_softmax_lse= -> q stats
        fsdp2/ops/npu_sparse_flash_mla.py | 141 | cann.sparse_flash_mla_grad_metadata | BSND
            | {HEADS} {PLAN} ori_topk= -> metadata
        fsdp2/ops/npu_sparse_flash_mla.py | 163 | cann.sparse_flash_mla_grad | BSND
            | q q q stats {KEYS} {CU} {USED} {TOPK} ori_sparse_indices= metadata= -> {GRADIENTS}
        fsdp2/ops/npu_sparse_flash_mla_with_indexer_loss.py | 15 | cann.sparse_lightning_indexer_kl_loss_grad_metadata
            | BSND | size 1 size {INDEX_PLAN} topk= -> metadata
        fsdp2/ops/npu_sparse_flash_mla_with_indexer_loss.py | 92 | cann.sparse_flash_mla | BSND
            | q {KEYS} metadata= return_softmax_lse= -> q stats
        fsdp2/ops/npu_sparse_flash_mla_with_indexer_loss.py | 167 | cann.sparse_flash_mla_grad_metadata | BSND
            | {HEADS} {PLAN} ori_topk= -> metadata
        fsdp2/ops/npu_sparse_flash_mla_with_indexer_loss.py | 190 | cann.sparse_flash_mla_grad | BSND
            | q q q stats {KEYS} {CU} {USED} {TOPK} ori_sparse_indices= metadata= -> {GRADIENTS}
        fsdp2/ops/npu_sparse_flash_mla_with_indexer_loss.py | 238 | cann.sparse_lightning_indexer_kl_loss_grad | BSND
            | iq icmp w lists slots32 {INDEX} metadata= -> iq icmp w slots32
        core/fusions/fused_bias_swiglu.py | 41 42 | mindspeed.triton_swiglu_with_limit | streams | flat 7 -> half
        fsdp2/models/deepseek_v4/modeling_deepseek_v4.py | 1187 1239 | mindspeed.triton_swiglu_with_limit | streams
            | flat 7.0 -> half
        fsdp2/ops/triton_swiglu_with_limit.py | 14 | mindspeed.triton_swiglu_with_limit | streams | flat 7.0 -> half
        ops/triton/layernorm_gated.py | 614 | mindspeed.rmsnorm_fn | streams
            | flat weight None z=flat eps= group_size=16 norm_before_gate=True -> flat
        ops/triton/layernorm_gated.py | 560 | mindspeed.LayerNormFn.apply | streams
            | flat weight None None eps None True True -> flat
        tasks/models/transformer/deepseek4/mhc.py | 293 | mindspeed.MHCPreOnlyTriton.apply | streams
            | flat head one four None False 4 eps -> y gates
        tasks/models/transformer/chunk_gated_delta_rule.py | 342 | mindspeed.ChunkGatedDeltaRuleFunction.apply | delta
            | q q v g beta 0.25 state True cu True 64 -> v state
        tasks/models/transformer/flash_gated_delta_rule.py | 412 | mindspeed.ChunkGatedDeltaRuleFunction.apply | delta
            | q q v g beta 0.25 None False None True 64 -> v None
        tasks/models/transformer/qwen3_next_gated_deltanet_attention.py | 402 | mindspeed.causal_conv1d_fn | delta
            | {CONV}
        tasks/models/transformer/qwen3_next_gated_deltanet_attention.py | 436 | mindspeed.chunk_gated_delta_rule | delta
            | {GDN} -> v None
        fsdp2/models/qwen3_next/modeling_qwen3_next.py | 837 | mindspeed.causal_conv1d_fn | delta | {CONV}
        fsdp2/models/qwen3_next/modeling_qwen3_next.py | 878 | mindspeed.flash_gated_delta_rule | delta
            | {GDN} cu_seqlens=cu -> v None
        fsdp2/distributed/context_parallel/gdn_context_parallel.py | 310 459 | mindspeed.causal_conv1d_fn | delta
            | {CONV}
        fsdp2/distributed/context_parallel/gdn_context_parallel.py | 374 495 | mindspeed.chunk_gated_delta_rule | delta
            | {GDN} cu_seqlens=cu -> v None
    """,
    "torchtitan-npu": f"""
        converters/kernels/dsa.py | 157 | torch_npu.npu_sparse_lightning_indexer_grad_kl_loss | BSND
            | {KL} pre_tokens=65536 next_tokens=65536 -> iq ik w loss
        converters/kernels/dsa.py | 219 | torch_npu.npu_lightning_indexer | BSND
            | {SELECT} {WHOLE} return_value=False -> lists empty16
        converters/kernels/dsa.py | 251 | torch_npu.npu_sparse_flash_attention | BSND | {attend("each")}
        distributed/context_parallel/dsa_cp.py | 160 | torch_npu.npu_lightning_indexer | BSND
            | {SELECT} {WHOLE} return_value=False -> lists empty16
        distributed/context_parallel/dsa_cp.py | 199 | torch_npu.npu_sparse_flash_attention | BSND | {attend("each")}
        converters/kernels/deepseek_v4_sfa.py | 58 | torchtitan.npu_sparse_attn_sharedkv_metadata | BSND
            | {"empty32 " * 5} 4 1 32 2 16 16 0 6 4 4 3 127 0 layout layout True True -> metadata
        converters/kernels/deepseek_v4_sfa.py | 88 | torchtitan.npu_sparse_attn_sharedkv | BSND
            | q kv cmp None lists {"None " * 7} sinks metadata scale 4 4 3 512 128 127 0 layout layout True -> q stats
        converters/kernels/deepseek_v4_sfa.py | 149 | torchtitan.npu_sparse_attn_sharedkv_grad | BSND
            | q kv cmp q q stats None lists None None None sinks scale 4 4 3 127 0 layout -> q kv cmp sinks
        converters/kernels/deepseek_v4_sfa.py | 292 | torchtitan.npu_lightning_indexer | BSND
            | iq icmp w None None None layout layout 6 3 far far 4 True -> lists slots32
        converters/kernels/deepseek_v4_sfa.py | 372 | torchtitan.npu_sparse_lightning_indexer_grad_kl_loss | BSND
            | q cmp iq icmp w lists {"None " * 6} layout 3 2147483647 2147483647 4 scale False -> iq icmp w loss
        converters/kernels/mhc_prepost.py | 44 | torchtitan.MHCPreTriton.apply | streams
            | flat phi alpha bias None False 4 20 eps -> y gates res
        converters/kernels/mhc_prepost.py | 83 | torchtitan.MHCPostTriton.apply | streams | y flat gates res -> flat
        converters/kernels/mhc_prepost.py | 118 | torchtitan.MHCPreOnlyTriton.apply | streams
            | flat head one four None False eps -> y
    """,
    "hyper-parallel": f"""
        dsa_sparse_attention.py | _sparse_attention_forward | torch_npu.npu_sparse_flash_attention | TND
            | q kv kv lists scale {ROPES} {MODES} actual_seq_lengths_query=each actual_seq_lengths_kv=each
            | -> q stats stats
        dsa_sparse_attention.py | _sparse_attention_backward | cann.sparse_flash_attention_grad | TND
            | q kv None lists q q stats stats None scale 1 {ROPES} actual_seq_qlen=each actual_seq_kvlen=each layout=
            | sparse_mode= attention_mode= -> q kv empty16 query_rope key_rope empty16
        dsa_kl_loss.py | _sparse_indexer_kl_loss_grad | torch_npu.npu_sparse_lightning_indexer_grad_kl_loss | TND
            | q kv iq ik w lists stats stats scale {ROPES} actual_seq_qlen=totals actual_seq_klen=totals layout=
            | sparse_mode= -> iq ik w loss
        dsa_indexer.py | _cann_lightning_indexer | cann.lightning_indexer_metadata | TND
            | size 1 size topk {INDEX_CU} batch_size= max_seqlen_q= max_seqlen_k= layout_q= layout_k= mask_mode=
            | cmp_ratio=1 -> metadata
        dsa_indexer.py | _cann_lightning_indexer | cann.lightning_indexer | TND
            | iq ik w32 topk {INDEX_CU} layout_q= layout_k= mask_mode= cmp_ratio=1 return_value=0 metadata=
            | -> lists empty32
        lightning_indexer.py | _bsnd_indexer_metadata | cann.lightning_indexer_metadata | BSND
            | size 1 size topk {INDEX_PLAN} -> metadata
        lightning_indexer.py | _bsnd_lightning_indexer | cann.lightning_indexer | BSND
            | iq icmp w32 topk {INDEX} metadata=None -> lists empty32
        lightning_indexer.py | _tnd_indexer_metadata | cann.lightning_indexer_metadata | TND
            | size 1 size topk {INDEX_CU} {INDEX_PLAN} -> metadata
        lightning_indexer.py | lightning_indexer | cann.lightning_indexer | TND
            | iq icmp w32 topk {INDEX_CU} {INDEX} metadata= -> lists empty32
        sparse_flash_mla.py | _attention_metadata | cann.sparse_flash_mla_metadata | BSND
            | size 1 size {PLAN} ori_topk= -> metadata
        sparse_flash_mla.py | _SparseFlashMla.forward | cann.sparse_flash_mla | BSND
            | q {KEYS} metadata= return_softmax_lse= -> q stats
        sparse_flash_mla.py | _SparseFlashMla.backward | cann.sparse_flash_mla_grad | BSND
            | q q q stats {KEYS} -> {GRADIENTS}
        sparse_flash_mla.py | _tnd_attention_metadata | cann.sparse_flash_mla_metadata | TND
            | size 1 size {PLAN} {CU} ori_topk= -> metadata
        sparse_flash_mla.py | _SparseFlashMlaTND.forward | cann.sparse_flash_mla | TND
            | q {KEYS} {CU} metadata= return_softmax_lse= -> q stats
        sparse_flash_mla.py | _SparseFlashMlaTND.backward | cann.sparse_flash_mla_grad | TND
            | q q q stats {KEYS} {CU} -> {GRADIENTS}
        sparse_lightning_indexer_kl_loss_grad.py | _kl_metadata | cann.sparse_lightning_indexer_kl_loss_grad_metadata
            | BSND | size 1 size {INDEX_PLAN} topk= -> metadata
        sparse_lightning_indexer_kl_loss_grad.py | _SparseLightningIndexerKLLoss.forward
            | cann.sparse_lightning_indexer_kl_loss_grad | BSND
            | iq icmp w32 lists slots32 {INDEX} metadata= -> iq icmp w32 slots32
        gated_delta_net.py | chunk_gated_delta_rule | mindspeed.ChunkGatedDeltaRuleFunction.apply | delta
            | q q v g beta 0.25 state True cu False 64 -> v state
    """,
    "vllm-ascend": f"""
        device/device_op.py | 919 1803 | vllm_ascend.fused_gdn_gating_patch | delta
            | heads packed_beta packed_beta heads -> g beta
        models/deepseek_v4/model.py | 705 | vllm_ascend.npu_hc_pre_v2 | streams
            | x phi alpha bias 4 20 eps eps -> y gates res
        models/deepseek_v4/model.py | 711 | vllm_ascend.npu_hc_post | streams | y x gates res -> x
        ops/bailing_moe_linear_attn.py | 113 120 | vllm_ascend.layernorm_fn | streams
            | flat weight bias=None eps= is_rms_norm=True -> flat
        ops/layernorm.py | 197 | vllm_ascend.LayerNormFn.apply | streams
            | flat weight None flat eps 16 True True -> flat
        ops/gdn.py | 77 138 | torch_npu.npu_chunk_gated_delta_rule | delta | {NPU_GDN}
        ops/gdn.py | 538 | vllm_ascend.chunk_gated_delta_rule | delta
            | q= k=q v= g= beta= initial_state=state output_final_state=True cu_seqlens=cu prebuilt_meta=heads
            | head_first=False use_qk_l2norm_in_kernel=True -> v state
        device/device_op.py | 496 509 1695 1708 | torch_npu.npu_lightning_indexer | caches
            | query=iq key=ik weights=w {PAGED_SELECT} -> lists empty16
        device/device_op.py | 567 | torch_npu.npu_sparse_flash_attention | caches
            | query=q key=pool value=pool sparse_indices= scale_value= sparse_block_size= {PAGED} query_rope=
            | actual_seq_lengths_kv=each key_rope=ropes layout_kv='PA_BSND' attention_mode= return_softmax_lse=False
            | -> q empty32 empty32
        device/device_op.py | 479 | vllm_ascend.npu_lightning_indexer_quant | caches
            | {QUANTISED} weights=w {PAGED_SELECT} -> lists
        attention/context_parallel/dsa_cp.py | 1889 | vllm_ascend.npu_vllm_quant_lightning_indexer | caches
            | {QUANTISED} weights=w16 {PAGED_SELECT} metadata= pre_tokens=far next_tokens=far cmp_ratio=
            | return_value=False -> lists empty32
        models/deepseek_v4/indexer.py | 192 | vllm_ascend.npu_vllm_quant_lightning_indexer | caches
            | {QUANTISED} weights=w16 {PAGED_SELECT} metadata= pre_tokens=far next_tokens=far cmp_ratio=
            | return_value=False -> lists empty32
        attention/dsa_v1.py | 1592 | vllm_ascend.npu_sparse_attn_sharedkv | caches
            | {SHARED} cmp_ratio=1 ori_sparse_indices=lists -> q empty32
        attention/context_parallel/dsa_cp.py | 1705 | vllm_ascend.npu_sparse_attn_sharedkv | caches
            | {SHARED} cmp_ratio=1 -> q empty32
        attention/context_parallel/dsa_cp.py | 1719 | vllm_ascend.npu_sparse_attn_sharedkv | caches
            | {SHARED} {COMPRESSED} cmp_ratio=4 cmp_sparse_indices= -> q empty32
        attention/context_parallel/dsa_cp.py | 1737 | vllm_ascend.npu_sparse_attn_sharedkv | caches
            | {SHARED} {COMPRESSED} cmp_ratio=128 -> q empty32
        ops/gdn.py | 312 | vllm_ascend.npu_causal_conv1d_custom | caches
            | {CACHED} cache_indices_opt=table initial_state_mode_opt=None num_accepted_tokens_opt=each run_mode=1 -> x
        ops/gdn.py | 359 382 | vllm_ascend.npu_causal_conv1d_custom | caches
            | {CACHED} cache_indices_opt=each initial_state_mode_opt=flags num_accepted_tokens_opt=None run_mode=0 -> x
        ops/gdn.py | 403 | vllm_ascend.npu_causal_conv1d_custom | caches
            | {CACHED} cache_indices_opt=each initial_state_mode_opt=None num_accepted_tokens_opt=None run_mode=1 -> x
        ops/gdn.py | 457 | vllm_ascend.npu_recurrent_gated_delta_rule | caches | {POOLED} num_accepted_tokens=each -> q
        ops/gdn.py | 481 565 | vllm_ascend.npu_recurrent_gated_delta_rule | caches | {POOLED} -> q
    """,
}

# The rest of vllm-ascend's.
ABSENT_SITES = {
    "compressor": "dsa_cp.py:1651 dsa_cp.py:1802 compressor.py:212",
    "inplace_partial_rotary_mul": "dsa_cp.py:1595 dsa_cp.py:1609 dsa_cp.py:1760 dsa_cp.py:1874 dsa_v1.py:1227"
    " dsa_v1.py:1277 dsa_v1.py:1301 dsa_v1.py:1378 dsa_v1.py:1405 indexer.py:488 indexer.py:599",
    "npu_kv_quant_sparse_flash_attention": "device_op.py:609 device_op.py:1012",
    "npu_quant_lightning_indexer": "device_op.py:1678",
}


def rows_of(table):
    for row in re.sub(r"\n\s+\|", " |", table).strip().splitlines():
        file, places, function, scenes, *call = (cell.strip() for cell in row.split("|"))
        for place in places.split():
            yield pytest.param(function, scenes.split(), " ".join(call), id=f"{file}:{place}")


def read_call(call, scene):
    """Its arguments, its keywords and what its results look like."""
    values = SCENES[scene]
    given, results = (part.split() for part in call.split("->"))
    pairs = [word.split("=") for word in given if "=" in word]
    args = [eval(word, {}, values) for word in given if "=" not in word]
    kwargs = {name: eval(word or name, {}, values) for name, word in pairs}
    assert len(kwargs) == len(pairs)
    return args, kwargs, [eval(word, {}, values) for word in results]


def outline(results):
    results = results if isinstance(results, tuple | list) else [results]
    return [None if each is None else (each.shape, each.dtype) for each in results]


@pytest.mark.parametrize("function, scenes, call", [row for table in SITES.values() for row in rows_of(table)])
def test_a_call_site_binds_and_gets_its_results(function, scenes, call):
    for scene in scenes:
        args, kwargs, results = read_call(call, scene)
        inspect.signature(eval(function, dict(ADAPTERS))).bind(*args, **kwargs)
        assert outline(eval(function, dict(ADAPTERS))(*args, **kwargs)) == outline(results)


@pytest.mark.parametrize("name", ABSENT_SITES)
def test_an_absent_operator_says_why(name):
    with pytest.raises(AttributeError, match=f"^{name}: is not offered, since"):
        getattr(vllm_ascend, name)


def test_the_page_has_these_counts():
    bound = Counter({stack: len(list(rows_of(table))) for stack, table in SITES.items()})
    refused = len(" ".join(ABSENT_SITES.values()).split())
    total = bound + Counter({"vllm-ascend": refused})
    sections = dict(
        re.findall(r"^## (\S+)[^\n]*\n(.*?)(?=^## |\Z)", (ROOT / "docs/adopting.md").read_text(), re.S | re.M)
    )
    assert [stack for stack in SITES if f"{bound[stack]} of {total[stack]} call sites" not in sections[stack]] == []


def test_a_layer_with_a_window_alone():
    """Callers leave the arguments of the compressed keys in place, and some pass the ratio 0."""
    for scene in ("BSND", "TND"):
        (q,), kwargs, _ = read_call(f"q {KEYS} {CU} ->", scene)
        kwargs |= {"cmp_kv": None, "cmp_sparse_indices": None, "cmp_ratio": 0, "sinks": None}
        assert outline(cann.sparse_flash_mla(q, **kwargs)) == outline([q, floats()])
        gradients = cann.sparse_flash_mla_grad(q, q, q, SCENES[scene]["stats"], **kwargs)
        assert outline(gradients) == outline([q, kwargs["ori_kv"], None, None, None, None])


ATTENTION = "torch_npu.npu_sparse_flash_attention", f"q kv v lists scale {ROPES}"
SELECTION = "torch_npu.npu_lightning_indexer", "iq ik w"
LOSS = "torch_npu.npu_sparse_lightning_indexer_grad_kl_loss", "q kv iq ik w lists stats stats scale"
MLA = "cann.sparse_flash_mla", "q ori_kv="
CANN_SELECTION = "cann.lightning_indexer", "iq ik w topk"
TITAN_LOSS = "torchtitan.npu_sparse_lightning_indexer_grad_kl_loss", f"q cmp iq icmp w lists {'None ' * 6} layout 3"
REFUSED = [
    *((*ATTENTION, "BSND", word) for word in ("sinks=", "sparse_block_size=2", "attention_mode=1", "sparse_mode=4")),
    *((*ATTENTION, "BSND", word) for word in ("block_table=lists", "layout_kv='TND'", "pre_tokens=8")),
    (*ATTENTION, "BSND", "sparse_mode=0 next_tokens=0"),
    (ATTENTION[0], "q kv v lists scale", "BSND", "query_rope= key_rope=None"),
    (*ATTENTION, "TND", "layout_query= layout_kv= actual_seq_lengths_query=each actual_seq_lengths_kv=None"),
    (*SELECTION, "BSND", "next_tokens=-1"),
    (*SELECTION, "BSND", "actual_seq_lengths_key=[1,2,3]"),
    (*SELECTION, "TND", "layout_query= layout_key= actual_seq_lengths_query=None"),
    *((*LOSS, "BSND", word) for word in ("actual_seq_qlen=totals", "sinks=", "pre_tokens=4", "sparse_mode=0")),
    *((*MLA, "BSND", word) for word in ("cmp_block_table=lists", "ori_sparse_indices=lists", "cmp_topk_length=each")),
    *((*MLA, "BSND", word) for word in ("topk_value_mode=0", "cu_seqlens_q=each")),
    (*MLA, "BSND", "layout_kv='PA_BBND' ori_block_table=None"),
    (*ATTENTION, "BSND", "layout_kv='PA_BSND' return_softmax_lse="),
    (*MLA, "TND", "layout_q= layout_kv= seqused_q=each"),
    *((*CANN_SELECTION, "BSND", word) for word in ("block_table=lists", "output_idx_offset=each", "mask_mode=4")),
    (*CANN_SELECTION, "BSND", "cu_seqlens_k=each"),
    (*TITAN_LOSS, "BSND", "pre_tokens=far next_tokens=far cmp_ratio= scale_value= deterministic=True"),
    ("torchtitan.MHCPreTriton.apply", "flat phi alpha bias weight", "streams", "mhc_use_gamma=True"),
    ("torch_npu.npu_mhc_pre", "x phi alpha bias", "streams", "gamma=weight"),
    ("torch_npu.npu_chunk_gated_delta_rule", "packed_q packed_q packed_v", "delta", "beta=None"),
    ("mindspeed.MHCPreOnlyTriton.apply", "flat head one four", "streams", "norm_gamma=None"),
    ("mindspeed.layernorm_fn", "flat weight None", "streams", "is_rms_norm=False"),
    ("mindspeed.rmsnorm_fn", "flat weight None", "streams", "z=x"),
    *(("mindspeed.causal_conv1d_fn", "x weight", "delta", word) for word in ("seq_idx=cu", "final_states_out=x")),
    ("vllm_ascend.chunk_gated_delta_rule", "q q v g beta", "delta", "core_attn_out=v"),
    ("sglang.fused_gdn_gating_npu", "heads packed_beta packed_beta heads", "delta", "beta=2.0"),
]


@pytest.mark.parametrize("function, call, scene, words", REFUSED)
def test_a_refusal_names_the_argument(function, call, scene, words):
    args, kwargs, _ = read_call(f"{call} {words} ->", scene)
    with pytest.raises((NotImplementedError, ValueError), match=f"^{list(kwargs)[-1]}: "):
        eval(function, dict(ADAPTERS))(*args, **kwargs)


def test_a_result_without_a_gradient_raises_in_the_backward():
    (q, k, w, *_), (x, *rest) = read_call("iq ik w ->", "BSND")[0], read_call("x phi alpha bias ->", "streams")[0]
    _, scores = torch_npu.npu_lightning_indexer(q.clone().requires_grad_(), k, w, return_value=True)
    for name, result in (
        ("sparse_values", scores),
        ("h_res", torch_npu.npu_mhc_pre(x.clone().requires_grad_(), *rest)[2]),
    ):
        with pytest.raises(NotImplementedError, match=f"^{name}: "):
            result.sum().backward()


@pytest.mark.parametrize("installed", [False, True])
def test_registering(installed, monkeypatch):
    names = ["torch_npu", *["cann_ops_transformer", "cann_ops_transformer.ops"] * installed]
    for name in ("cann_ops_transformer", "cann_ops_transformer.ops"):
        monkeypatch.setitem(sys.modules, name, None)
        del sys.modules[name]
    for name in names:
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
        sys.modules[name].other = name
    cann.register(), cann.register(), torch_npu.register()
    exec(
        "from cann_ops_transformer import mhc_post\nfrom cann_ops_transformer.ops import lightning_indexer", found := {}
    )
    assert (found["mhc_post"], found["lightning_indexer"]) == (cann.mhc_post, cann.lightning_indexer)
    assert installed or sys.modules["cann_ops_transformer"].ops.mhc_post is cann.mhc_post
    assert sys.modules["torch_npu"].npu_lightning_indexer is torch_npu.npu_lightning_indexer
    assert [sys.modules[name].other for name in names] == names
