"""The adapters of the Ascend stacks: their callers' calls, the meaning of what they translate, and their refusals."""

import importlib
import inspect
import re
import sys
import types
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from calls import running_on, targets
from helpers import ROOT

from cubeloom import generated
from cubeloom.adapters import cann, mindspeed, sglang, torch_npu, torchtitan, vllm_ascend
from cubeloom.codegen.trials.check import TOLERANCE, relative_error
from cubeloom.generated import indexer, latent_attention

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
        inspect.signature(eval(function)).bind(*args, **kwargs)
        assert outline(eval(function)(*args, **kwargs)) == outline(results)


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
        eval(function)(*args, **kwargs)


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


# The adapters over the operators' float64 references, against each library's maths.


@pytest.fixture
def references(monkeypatch):
    for name in generated.__all__:
        family = getattr(generated, name).__module__.split(".")[2]
        reference = importlib.import_module(f"cubeloom.specs.{family}.reference")
        if hasattr(reference, name):
            monkeypatch.setattr(generated, name, getattr(reference, name))
    torch.manual_seed(0)


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def lengths(*values):
    return torch.tensor(values, dtype=torch.int32)


def assert_same(actual, expected, *inputs):
    """And the gradients of the first result, for these inputs."""
    torch.testing.assert_close(actual, expected, check_dtype=False, rtol=1e-6, atol=1e-6)
    if inputs:
        first = [each[0] if isinstance(each, tuple | list) else each for each in (actual, expected)]
        seed = torch.randn_like(first[1])
        assert_same(*(torch.autograd.grad(each, inputs, seed, retain_graph=True) for each in first))


def sees(queries, keys, ratio=1, tokens=None):
    """[queries, keys], where the last query is the last of `tokens`, and a key stands for `ratio` of those."""
    passed = torch.arange(1, queries + 1) + (keys * ratio if tokens is None else tokens) - queries
    return (torch.arange(1, keys + 1) * ratio) <= passed[:, None]


def named(lists, keys):
    return (lists[:, 0, :, None] == torch.arange(keys)).any(1)


def some_lists(*lead, keys, count):
    return torch.rand(*lead, 1, keys).argsort()[..., :count].int()


def attention(q, k, v, allowed, scale, sinks=None):
    """One sequence's output, and its logits [S, N, keys]."""
    z = (scale * q @ k[:, 0].T).masked_fill(~allowed[:, None], -torch.inf)
    z = z if sinks is None else torch.cat([z, sinks[:, None].expand(len(q), -1, 1)], -1)
    return z.softmax(-1)[..., : len(k)] @ v[:, 0], z


def index_scores(q, k, w, allowed):
    return (w[..., None] * (q @ k[:, 0].T).relu()).sum(1).masked_fill(~allowed, -torch.inf)


def best(scores, count):
    values, order = F.pad(scores, (0, count), value=-torch.inf).sort(descending=True, stable=True)
    return order.where(values > -torch.inf, -1)[:, None, :count].int(), values[:, None, :count].detach()


def kl_loss(logits, scores):
    p, log_y = logits.detach().softmax(-1).mean(1), scores.log_softmax(-1)
    return (p.xlogy(p) - p * log_y.where(p > 0, 0)).sum()


@pytest.mark.parametrize("mode", [0, 3])
@pytest.mark.parametrize(
    "layout, queries, keys", [("BSND", [4, 2], [6, 7]), ("BSND", [3], [6]), ("TND", [4, 4], [7, 7])]
)
def test_sparse_attention(layout, queries, keys, mode, references):
    inputs = q, q_rope, k, k_rope, v = [
        draw(2, *shape) for shape in ((4, 2, 8), (4, 2, 4), (7, 1, 8), (7, 1, 4), (7, 1, 8))
    ]
    lists = some_lists(2, 4, keys=6, count=5)
    view, count = (lambda x: x.flatten(0, 1), lambda x: x.cumsum(0)) if layout == "TND" else (lambda x: x,) * 2
    options = {"query_rope": view(q_rope), "key_rope": view(k_rope), "sparse_mode": mode}
    used_q, used_k = count(lengths(*queries)), count(lengths(*keys))
    out, top, total = torch_npu.npu_sparse_flash_attention(
        *map(view, (q, k, v, lists)),
        0.3,
        actual_seq_lengths_query=used_q,
        actual_seq_lengths_kv=used_k,
        layout_query=layout,
        layout_kv=layout,
        return_softmax_lse=True,
        **options,
    )
    expected = torch.zeros_like(q)
    for b in range(2):
        m, n = queries[b % len(queries)], keys[b % len(keys)]
        allowed = named(lists[b, :m], n) & (sees(m, n) | (mode == 0))
        whole = torch.cat([q, q_rope], -1)[b, :m], torch.cat([k, k_rope], -1)[b, :n]
        expected[b, :m], z = attention(*whole, v[b, :n], allowed, 0.3)
        assert_same(top.view(2, 4, 2)[b, :m], z.amax(-1))
        assert_same((top + total.log()).view(2, 4, 2)[b, :m], z.logsumexp(-1))
    assert_same(out, view(expected), *inputs)
    with torch.no_grad():
        dq, dk, dv, dq_rope, dk_rope, _ = cann.sparse_flash_attention_grad(
            *map(view, (q, k, v, lists, q)),
            *(out, top, total, None, 0.3, 1),
            actual_seq_qlen=used_q,
            actual_seq_kvlen=used_k,
            layout=layout,
            **options,
        )
    assert_same([dq, dq_rope, dk, dk_rope, dv], list(map(view, torch.autograd.grad(expected, inputs, q))))


def test_values_are_left_out_only_if_they_are_the_keys(monkeypatch):
    monkeypatch.setattr(generated, "latent_sparse_attention", lambda *_, value, **rest: (value is None, None, None))

    def merged(k, v):
        return torch_npu.npu_sparse_flash_attention(k, k, v, k, 1.0, query_rope=k, key_rope=k, return_softmax_lse=True)[
            0
        ]

    k = draw(1, 4, 1, 4)
    assert merged(k, k) and not merged(k, k.detach()) and not merged(k[:], k[:])
    with torch.no_grad():
        assert merged(k, k[:]) and not merged(k, k.clone()) and not merged(k, k.transpose(1, 3))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_selection_with_lengths(layout, references):
    q, k, w = draw(2, 5, 2, 4), draw(2, 6, 1, 4), draw(2, 5, 2)
    given = [each.flatten(0, 1) if layout == "TND" else each for each in (q, k, w)]

    def expected(queries, keys, ratio=1, residuals=(0, 0), causal=True):
        allowed = torch.zeros(2, 5, 6, dtype=torch.bool)
        for b, (m, n) in enumerate(zip(queries, keys, strict=True)):
            allowed[b, :m, :n] = sees(m, n, ratio, n * ratio + residuals[b]) | (not causal)
        found = best(torch.cat([index_scores(q[b], k[b], w[b], allowed[b]) for b in range(2)]), 3)
        return tuple(each.view(*given[0].shape[:-2], 1, 3) for each in found)

    queries, keys = ([5, 10], [6, 12]) if layout == "TND" else ([5, 3], [4, 6])
    options = {"layout_query": layout, "layout_key": layout, "sparse_count": 3, "return_value": True}
    found = torch_npu.npu_lightning_indexer(
        *given, actual_seq_lengths_query=queries, actual_seq_lengths_key=keys, **options
    )
    assert_same(found, expected([5, 5], [6, 6]) if layout == "TND" else expected(queries, keys))
    options = {"layout_q": layout, "layout_k": layout, "return_value": 1}
    options |= {"cu_seqlens_q": lengths(0, 5, 10), "cu_seqlens_k": lengths(0, 6, 12)} if layout == "TND" else {}
    assert_same(cann.lightning_indexer(*given, 3, **options), expected([5, 5], [6, 6], causal=False))
    options |= {"seqused_q": lengths(4, 5), "seqused_k": lengths(2, 9), "cmp_residual_k": lengths(1, 0)}
    found = cann.lightning_indexer(*given, 3, mask_mode=3, cmp_ratio=2, **options)
    assert_same(found, expected([4, 5], [2, 6], 2, (1, 0)))


def dsa_step(q, q_rope, k, k_rope, iq, ik, w, ends):
    """V3.2's selection, attention and loss, as hyper-parallel and MindSpeed-LLM chain them."""
    packed, ropes = (
        {"actual_seq_lengths_query": ends, "layout_query": "TND"},
        {"query_rope": q_rope, "key_rope": k_rope},
    )
    lists, _ = torch_npu.npu_lightning_indexer(
        iq, ik, w, actual_seq_lengths_key=ends, layout_key="TND", sparse_count=4, **packed
    )
    out, top, total = torch_npu.npu_sparse_flash_attention(
        q, k, k, lists, 0.2, actual_seq_lengths_kv=ends, layout_kv="TND", return_softmax_lse=True, **packed, **ropes
    )
    results = torch_npu.npu_sparse_lightning_indexer_grad_kl_loss(
        q, k, iq, ik, w, lists, top, total, 0.2, actual_seq_qlen=ends, actual_seq_klen=ends, layout="TND", **ropes
    )
    return lists, out, *torch.autograd.grad(out, (q, k), q), *results


def exact_dsa_step(q, q_rope, k, k_rope, iq, ik, w):
    """For sequences of 7 and 5 tokens."""
    visible = torch.block_diag(sees(7, 7), sees(5, 5))
    lists, _ = best(index_scores(iq, ik, w, visible), 4)
    out, z = attention(torch.cat([q, q_rope], -1), torch.cat([k, k_rope], -1), k, named(lists, 12), 0.2)
    loss = kl_loss(z, index_scores(iq, ik, w, named(lists, 12)))
    lists[7:] = (lists[7:] - 7).clamp(min=-1)
    return lists, out, *torch.autograd.grad(out, (q, k), q), *torch.autograd.grad(loss, (iq, ik, w)), loss[None]


DSA_SHAPES = (12, 4, 32), (12, 4, 16), (12, 1, 32), (12, 1, 16), (12, 4, 16), (12, 1, 16), (12, 4)


def test_the_statistics_feed_the_loss(references):
    inputs = [(draw(*shape) / 2).detach().requires_grad_() for shape in DSA_SHAPES]
    assert_same(dsa_step(*inputs, lengths(7, 12)), exact_dsa_step(*inputs))


@targets(modes=[("1.2.0", 2)])
def test_a_step_on_the_kernels(target):
    torch.manual_seed(0)
    inputs = [(torch.randn(shape) / 2).half() for shape in DSA_SHAPES]
    with running_on(target, indexer, "f16"), running_on(target, latent_attention, "f16") as device:
        lists, *actual = dsa_step(*(each.to(device, copy=True).requires_grad_() for each in inputs), [7, 12])
    expected_lists, *expected = exact_dsa_step(*(each.double().requires_grad_() for each in inputs))
    assert torch.equal(lists.cpu(), expected_lists)
    assert max(relative_error(a.cpu(), b, 1e-30) for a, b in zip(actual, expected, strict=True)) <= TOLERANCE["f16"]


@targets(modes=[("1.2.0", 2)])
def test_padding_on_the_kernels(target):
    torch.manual_seed(0)
    q, k, w = ((torch.randn(2, 6, *shape[1:]) / 2).half() for shape in DSA_SHAPES[4:])
    with running_on(target, indexer, "f16") as device:
        used = {"actual_seq_lengths_query": [3, 6], "actual_seq_lengths_key": [5, 6]}
        lists, _ = torch_npu.npu_lightning_indexer(q.to(device), k.to(device), w.to(device), sparse_count=4, **used)
    for b, allowed in enumerate([F.pad(sees(3, 5), (0, 1, 0, 3)), sees(6, 6)]):
        assert torch.equal(lists[b].cpu(), best(index_scores(q[b].double(), k[b].double(), w[b], allowed), 4)[0])


def test_the_dense_warm_up(references):
    q, k, iq, ik, w = draw(1, 4, 2, 8), draw(1, 6, 1, 8), draw(1, 4, 2, 4), draw(1, 6, 1, 4), draw(1, 4, 2)
    _, z = attention(q[0], k[0], k[0], sees(4, 6), 0.3)
    statistics = z.amax(-1)[None, None], (z.logsumexp(-1) - z.amax(-1)).exp()[None, None]
    statistics += torch_npu.npu_dense_lightning_indexer_softmax_lse(iq, ik, w)
    loss = kl_loss(z, index_scores(iq[0], ik[0], w[0], sees(4, 6)))
    found = torch_npu.npu_dense_lightning_indexer_grad_kl_loss(q, k, iq, ik, w, *statistics, 0.3)
    assert_same(found, (*torch.autograd.grad(loss, (iq, ik, w)), loss[None]))


@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize("masked", [False, True])
def test_sparse_mla(masked, layout, references):
    """By default a query sees every key, and the scale is 1."""
    inputs = q, near, far, sinks = draw(7, 2, 4), draw(7, 1, 4), draw(3, 1, 4), draw(2)
    view = (lambda x: x) if layout == "TND" else (lambda x: x[None])
    options = {"ori_kv": view(near), "cmp_kv": view(far), "sinks": sinks, "layout_q": layout, "layout_kv": layout}
    if layout == "TND":
        options |= {
            "cu_seqlens_q": lengths(0, 7),
            "cu_seqlens_ori_kv": lengths(0, 7),
            "cu_seqlens_cmp_kv": lengths(0, 3),
        }
    allowed = torch.ones(7, 10, dtype=torch.bool)
    if masked:
        options |= {"ori_mask_mode": 4, "ori_win_left": 2, "ori_win_right": 1, "cmp_mask_mode": 3, "cmp_ratio": 2}
        options |= {"cmp_residual_kv": lengths(1), "softmax_scale": 0.5}
        allowed = torch.cat([allowed[:, :7].tril(1).triu(-2), sees(7, 3, 2, 7)], 1)
    expected, z = attention(q, *[torch.cat([near, far])] * 2, allowed, 0.5 if masked else 1.0, sinks)
    out, lse = cann.sparse_flash_mla(view(q), return_softmax_lse=True, **options)
    assert_same((out, lse), (view(expected), view(z.logsumexp(-1)[None])))
    *wanted, dsinks = torch.autograd.grad(expected, inputs, q)
    assert_same(
        cann.sparse_flash_mla_grad(view(q), view(q), out, lse, **options), (*map(view, wanted), dsinks, None, None)
    )


def test_the_loss_for_a_given_target_is_packed_and_causal_by_default(references):
    q, k, w = draw(5, 2, 4), draw(5, 1, 4), draw(5, 2)
    lists = torch.arange(5).where(sees(5, 5), -1)[:, None].int()
    p, log_y = torch.rand(5, 5).double().tril(), index_scores(q, k, w, sees(5, 5)).log_softmax(-1)
    bounds = {"cu_seqlens_q": lengths(0, 5), "cu_seqlens_k": lengths(0, 5)}
    found = cann.sparse_lightning_indexer_kl_loss_grad(q, k, w, lists, p[:, None], **bounds)
    assert_same(found, (*torch.autograd.grad(log_y, (q, k, w), -p), log_y.exp()[:, None]))


@pytest.mark.parametrize("queries, tokens", [(15, 15), (16, 16), (4, 16)])
def test_a_v4_step_of_torchtitan(queries, tokens, references):
    groups, modes = tokens // 4, (4, 4, 3)
    q, near, far, sinks = draw(1, queries, 2, 4), draw(1, tokens, 1, 4), draw(1, groups, 1, 4), draw(2)
    iq, ik, w = draw(1, queries, 2, 4), draw(1, groups, 1, 4), draw(1, queries, 2)
    visible = sees(queries, groups, 4, tokens)
    lists, scores = torchtitan.npu_lightning_indexer(iq, ik, w, *[None] * 3, *["BSND"] * 2, 2, 3, 99, 99, 4, True)
    assert_same((lists[0], scores[0]), best(index_scores(iq[0], ik[0], w[0], visible), 2))

    chosen, window = named(lists[0], groups), sees(queries, tokens).triu(tokens - queries - 2)
    expected, _ = attention(q[0], *[torch.cat([near[0], far[0]])] * 2, torch.cat([window, chosen], 1), 0.5, sinks)
    out, lse = torchtitan.npu_sparse_attn_sharedkv(
        q, near, far, None, lists, *[None] * 7, sinks, None, 0.5, *modes, 0, 0, 2, 0, "BSND", "BSND", True
    )
    found = torchtitan.npu_sparse_attn_sharedkv_grad(
        q, near, far, q, out, lse, None, lists, *[None] * 3, sinks, 0.5, *modes, 2, 0, "BSND"
    )
    assert_same((out[0], *found), (expected, *torch.autograd.grad(expected, (q, near, far, sinks), q[0])))

    live = chosen.any(1)
    _, z = attention(q[0, live], far[0], far[0], chosen[live], 0.5)
    loss = kl_loss(z, index_scores(iq[0, live], ik[0], w[0, live], chosen[live]))
    hidden = lists.where(lists >= 0, groups - 1)  # slots that name a key from the future
    found = torchtitan.npu_sparse_lightning_indexer_grad_kl_loss(
        q, far, iq, ik, w, hidden, *[None] * 6, "BSND", 3, 99, 99, 4, 0.5, False
    )
    assert_same(found, (*torch.autograd.grad(loss, (iq, ik, w)), loss[None]))


def unit_rms(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def test_hyper_connections(references):
    inputs = x, phi, alpha, bias = draw(2, 3, 2, 4), draw(8, 8), draw(3), draw(8)
    flat, layer = x.flatten(2), draw(2, 3, 4)

    def pre(hc_eps, norm_eps):
        z = unit_rms(flat, norm_eps) @ phi.T * alpha[[0, 0, 1, 1, 2, 2, 2, 2]] + bias
        logits, gates = z[..., 4:].unflatten(-1, (2, 2)), z[..., :2].sigmoid() + hc_eps
        mixer = logits.softmax(-1) + hc_eps
        for dim in (-2, -1, -2):
            mixer = mixer / (mixer.sum(dim, keepdim=True) + hc_eps)
        return (gates[..., None] * x).sum(2), 2 * z[..., 2:4].sigmoid(), mixer, logits, gates

    y, post, mixer, logits, gates = pre(0.01, 0.3)
    assert_same(cann.mhc_pre_sinkhorn(*inputs, 2, 2, 0.01, 0.3), (y, post, mixer.flatten(2)), *inputs)
    assert_same(vllm_ascend.npu_hc_pre_v2(*inputs, 2, 2, 0.3, 0.01), (y, post, mixer))
    assert_same(torchtitan.MHCPreTriton.apply(flat, *inputs[1:], None, False, 2, 2, 0.1), pre(0.1, 0.1)[:3], *inputs)
    records = (flat.square().mean(-1) + 0.3).rsqrt(), flat @ phi.T, gates
    assert_same(torch_npu.npu_mhc_pre(*inputs, norm_eps=0.3, hc_eps=0.01, out_flag=1), (y, post, logits, *records))

    written = post[..., None] * layer[:, :, None]
    assert_same(cann.mhc_post(x, None, layer, post), written + x)
    assert_same(vllm_ascend.npu_hc_post(layer, x, post, mixer), written + mixer.mT @ x)
    assert_same(torchtitan.MHCPostTriton.apply(layer, flat, post, mixer), (written + mixer.mT @ x).flatten(2), x, layer)

    head, gamma = (flat, phi[:2], alpha[:1], bias[:2]), draw(8)
    y, *_, gates = pre(0.1, 0.1)
    assert_same(mindspeed.MHCPreOnlyTriton.apply(*head, gamma, False, 2, 0.1), (y, gates), *inputs)
    assert_same(torchtitan.MHCPreOnlyTriton.apply(flat, phi[:2] / gamma, *head[2:], gamma, True, 0.1, 2), y)


@pytest.mark.parametrize("shape", [(6,), (3, 6), (2, 1, 2, 2, 6)])
def test_the_gated_norm(shape, references):
    inputs = x, weight, bias, z = draw(*shape), draw(6), draw(6), draw(*shape)
    grouped = unit_rms((x * F.silu(z)).unflatten(-1, (2, 3)), 0.1).flatten(-2)
    assert_same(mindspeed.LayerNormFn.apply(*inputs, 0.1, 3, False, True), grouped * weight + bias, *inputs)
    assert_same(mindspeed.rmsnorm_fn(*inputs), (unit_rms(x, 1e-6) * weight + bias) * F.silu(z), *inputs)
    norm = mindspeed.RMSNorm(6, dtype=torch.float64)
    assert list(norm.state_dict()) == ["weight"]
    assert_same(norm(x / 100), unit_rms(x / 100, 1e-5), x)


def test_the_convolution_with_channels_first(references):
    inputs = x, weight, bias, before = draw(2, 3, 2), draw(3, 4), draw(3), draw(2, 3, 3)
    whole = torch.cat([before, x], -1)
    found = mindspeed.causal_conv1d_fn(x, weight, bias, None, before, True, None, "silu")
    assert_same(found, (F.silu(F.conv1d(whole, weight[:, None], bias, groups=3)), whole[..., -3:]), *inputs)
    assert_same(mindspeed.causal_conv1d_fn(x, weight), F.conv1d(F.pad(x, (3, 0)), weight[:, None], groups=3))


def test_the_gates(references):
    A_log, a, b, dt_bias = draw(3), draw(5, 3), draw(5, 3), draw(3)
    expected = -A_log.exp() * F.softplus(a + dt_bias)[None], b.sigmoid()[None]
    assert_same(sglang.fused_gdn_gating_npu(A_log, a, b, dt_bias), expected)


def test_the_delta_rules(references):
    q, k, v, beta, states = draw(5, 2, 3), draw(5, 2, 3) / 2, draw(5, 2, 4), draw(5, 2).sigmoid(), draw(2, 2, 3, 4)
    g, channels, cu = -draw(5, 2).abs(), -draw(5, 2, 3).abs(), lengths(0, 2, 5)

    def recur(q, k, decays, scale):
        out, ends = [], []
        for state, tokens in zip(states, (range(2), range(2, 5)), strict=True):
            for t in tokens:
                state = decays[t].exp().view(2, -1, 1) * state
                state = state + k[t, :, :, None] * beta[t, :, None, None] * (v[t, :, None] - k[t, :, None] @ state)
                out.append(scale * (q[t, :, None] @ state)[:, 0])
            ends.append(state)
        return torch.stack(out), torch.stack(ends)

    options = {"beta": beta, "initial_state": states.mT, "actual_seq_lengths": lengths(2, 3)}
    for given, decays in (g, g), (None, 0 * g):
        o, end = torch_npu.npu_chunk_gated_delta_rule(q, k, v, g=given, **options)
        assert_same((o, end.mT), recur(q, k, decays, 1.0))
    units, rows = [unit_rms(each, 1e-6 / 3) / 3**0.5 for each in (q, k)], (q[None], k[None], v[None])
    options = {"output_final_state": True, "cu_seqlens": cu, "use_qk_l2norm_in_kernel": True}
    o, end = vllm_ascend.chunk_gated_delta_rule(*rows, g[None], beta[None], initial_state=states, **options)
    assert_same((o[0], end), recur(*units, g, 3**-0.5))
    o, end = mindspeed.ChunkGatedDeltaRuleFunction.apply(*rows, g[None], beta[None], 0.7, states, True, cu, True)
    assert_same((o[0], end), recur(*units, g, 0.7), q, v, states)
    o, end = vllm_ascend.chunk_kda(*rows, channels[None], beta[None], initial_state=states.mT, **options)
    assert_same((o[0], end.mT), recur(*units, channels, 3**-0.5))
