"""vllm-ascend's operators for Gated DeltaNet, KDA, DeepSeek's sparse attentions and mHC.

Arguments that only schedule its own work are accepted and have no effect: `prebuilt_meta`, `chunk_indices`,
`chunk_offsets`, `metadata` and `run_mode`.
"""

from typing import Any, NoReturn

from torch import Tensor

from .. import generated
from . import cann, fla
from .mindspeed import LayerNormFn, layernorm_fn
from .refusals import demand, refuse_unknown
from .sglang import fused_gdn_gating_npu as fused_gdn_gating_patch
from .torch_npu import npu_lightning_indexer, npu_sparse_flash_attention
from .vendor import refuse
from .vllm_decoding import (
    fused_recurrent_kda,
    npu_causal_conv1d_custom,
    npu_lightning_indexer_quant,
    npu_recurrent_gated_delta_rule,
    npu_sparse_attn_sharedkv,
    npu_sparse_attn_sharedkv_metadata,
    npu_vllm_quant_lightning_indexer,
    npu_vllm_quant_lightning_indexer_metadata,
)

__all__ = [
    "LayerNormFn",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_gdn_gating_patch",
    "fused_recurrent_kda",
    "layernorm_fn",
    "npu_causal_conv1d_custom",
    "npu_hc_post",
    "npu_hc_pre_v2",
    "npu_lightning_indexer",
    "npu_lightning_indexer_quant",
    "npu_recurrent_gated_delta_rule",
    "npu_sparse_attn_sharedkv",
    "npu_sparse_attn_sharedkv_metadata",
    "npu_sparse_flash_attention",
    "npu_vllm_quant_lightning_indexer",
    "npu_vllm_quant_lightning_indexer_metadata",
]

_LACKING = {
    "compressor": "it keeps a paged state in place. cubeloom.generated.pool_groups pools whole groups",
    "inplace_partial_rotary_mul": "it writes in place. cubeloom.generated.partial_rope returns a new tensor",
    "npu_kv_quant_sparse_flash_attention": "its keys are quantised",
    "npu_quant_lightning_indexer": "only A5 chips call it. npu_lightning_indexer_quant takes int8",
}


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(f"{name}: is not offered" + (f", since {_LACKING[name]}" if name in _LACKING else ""))


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    prebuilt_meta: Any = None,
    head_first: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_indices: Tensor | None = None,
    chunk_offsets: Tensor | None = None,
    core_attn_out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns o, and the final state [N, HV, K, V] or None."""
    refuse("Nothing is written in place", core_attn_out=core_attn_out)
    demand("head_first", head_first, False)
    return generated.chunk_gated_delta_rule(
        q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens
    )


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    prebuilt_meta: Any = None,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Returns o, and the final state or None. g is the log decay itself, and states are [N, HV, V, K]."""
    refuse_unknown("chunk_kda", kwargs)
    given = q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel
    return fla.chunk_kda(*given, state_v_first=True, cu_seqlens=cu_seqlens)


def npu_hc_pre_v2(
    x: Tensor,
    hc_fn: Tensor,
    hc_scale: Tensor,
    hc_base: Tensor,
    hc_mult: int,
    hc_sinkhorn_iters: int,
    norm_eps: float,
    hc_eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mixture [..., C] of the streams x [..., n, C], post [..., n] and comb [..., n, n]."""
    y, post, comb = cann.mhc_pre_sinkhorn(x, hc_fn, hc_scale, hc_base, hc_mult, hc_sinkhorn_iters, hc_eps, norm_eps)
    return y, post, comb.unflatten(-1, (hc_mult, hc_mult))


def npu_hc_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Tensor:
    """Writes a layer's output x [..., C] back into the streams `residual` [..., n, C]."""
    return generated.npu_mhc_post(residual, comb, x, post)
