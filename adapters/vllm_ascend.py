"""vllm-ascend's operators that need no paged cache, no state in place and no int8. SGLang's gating is among them.

Arguments that only schedule its own work are accepted and have no effect: `prebuilt_meta`, `chunk_indices` and
`chunk_offsets`.
"""

from typing import Any, NoReturn

from torch import Tensor

from .. import generated
from . import cann, fla
from .mindspeed import LayerNormFn, layernorm_fn
from .refusals import demand, refuse_unknown
from .vendor import refuse

__all__ = [
    "LayerNormFn",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_gdn_gating_npu",
    "fused_gdn_gating_patch",
    "layernorm_fn",
    "npu_hc_post",
    "npu_hc_pre_v2",
]

_LACKING = {
    "compressor": "it keeps a paged state in place. cubeloom.generated.pool_groups pools whole groups",
    "fused_recurrent_kda": "it updates states in place",
    "inplace_partial_rotary_mul": "it writes in place. cubeloom.generated.partial_rope returns a new tensor",
    "npu_causal_conv1d_custom": "it updates states in place",
    "npu_kv_quant_sparse_flash_attention": "it is quantised",
    "npu_lightning_indexer_quant": "it is quantised",
    "npu_quant_lightning_indexer": "it is quantised",
    "npu_recurrent_gated_delta_rule": "it updates states in place",
    "npu_sparse_attn_sharedkv": "it reads a paged cache",
    "npu_vllm_quant_lightning_indexer": "it is quantised",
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


def fused_gdn_gating_npu(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, beta: float = 1.0, threshold: float = 20.0
) -> tuple[Tensor, Tensor]:
    """Returns the log decay in f32, and sigmoid(b) in the type of b [T, HV]. Both are [1, T, HV]."""
    demand("beta", beta, 1.0)
    demand("threshold", threshold, 20.0)
    return generated.gdn_log_decay(a[None], A_log, dt_bias), generated.gdn_strength(b[None]).to(b.dtype)


fused_gdn_gating_patch = fused_gdn_gating_npu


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
