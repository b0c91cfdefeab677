"""The operators of SGLang's sgl-kernel-npu for Gated DeltaNet and KDA."""

from typing import Any

from torch import Tensor

from .. import generated
from .refusals import demand
from .vendor import refuse

__all__ = ["causal_conv1d_update_npu", "fused_gdn_gating_npu", "fused_sigmoid_gating_delta_rule_update_npu"]


def fused_gdn_gating_npu(
    A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor, beta: float = 1.0, threshold: float = 20.0
) -> tuple[Tensor, Tensor]:
    """Returns the log decay in f32, and sigmoid(b) in the type of b [T, HV]. Both are [1, T, HV]."""
    demand("beta", beta, 1.0)
    demand("threshold", threshold, 20.0)
    return generated.gdn_log_decay(a[None], A_log, dt_bias), generated.gdn_strength(b[None]).to(b.dtype)


def fused_sigmoid_gating_delta_rule_update_npu(
    A_log: Tensor,
    a: Tensor,
    dt_bias: Tensor,
    softplus_beta: float,
    softplus_threshold: float,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    b: Tensor,
    initial_state_source: Tensor,
    initial_state_indices: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
    is_kda: bool = False,
) -> Tensor:
    """Returns o, and advances the pool [slots, HV, K, V] in place. A negative slot starts from zeros."""
    demand("softplus_beta", softplus_beta, 1.0)
    demand("softplus_threshold", softplus_threshold, 20.0)
    heads, width = v.shape[:3], k.shape[-1]
    gate: dict[str, Any] = (
        {"gk": a.reshape(*heads, width), "dt_bias_k": dt_bias.reshape(-1, width)}
        if is_kda
        else {"g": a.reshape(heads), "dt_bias": dt_bias.flatten()}
    )
    return generated.delta_rule_update(
        *(q, k, v, initial_state_source),
        beta=b.reshape(heads),
        slots=initial_state_indices,
        A_log=A_log.flatten(),
        scale=scale,
        l2_norm=use_qk_l2norm_in_kernel,
        eps_outside=True,
        beta_logits=True,
        cu_seqlens=cu_seqlens,
        **gate,
    )


def causal_conv1d_update_npu(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: bool | str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    intermediate_conv_window: Tensor | None = None,
    pad_slot_id: int = -1,
    metadata: Any = None,
    validate_data: bool = False,
) -> Tensor:
    """Returns a new y like x [B, D] or [B, D, T], and updates conv_state [slots, D, L] in place."""
    refuse("The cache is no ring", cache_seqlens=cache_seqlens)
    refuse("With num_accepted_tokens, the cache keeps those inputs", intermediate_conv_window=intermediate_conv_window)
    demand("activation", activation, None, False, True, "silu", "swish")
    by_row = conv_state.stride(1) == 1 and conv_state.stride(2) != 1
    y = (generated.conv_update_rows if by_row else generated.conv_update)(
        x[:, None] if x.dim() == 2 else x.mT,
        *((conv_state.mT, weight.T) if by_row else (conv_state, weight)),
        bias,
        silu=bool(activation),
        slots=conv_state_indices,
        accepted=num_accepted_tokens,
        idle_slot=pad_slot_id,
    )
    return y[:, 0] if x.dim() == 2 else y.mT
