"""The public names of MindSpeed-LLM's Triton files, and the convolution that its Qwen3-Next imports.

The classes stand for autograd functions, and have only `apply`.
"""

import torch
from torch import Tensor

from .. import generated
from ..generated import SparseFlashAttentionTriton, chunk_gated_delta_rule
from .refusals import demand
from .vendor import refuse

__all__ = [
    "ChunkGatedDeltaRuleFunction",
    "LayerNormFn",
    "MHCPreOnlyTriton",
    "RMSNorm",
    "SparseFlashAttentionTriton",
    "SwiGLUWithLimitFunction",
    "causal_conv1d_fn",
    "chunk_gated_delta_rule",
    "flash_gated_delta_rule",
    "layernorm_fn",
    "rmsnorm_fn",
    "triton_swiglu_with_limit",
]

flash_gated_delta_rule = chunk_gated_delta_rule


class ChunkGatedDeltaRuleFunction:
    @staticmethod
    def apply(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        scale: float | None,
        initial_state: Tensor | None,
        output_final_state: bool,
        cu_seqlens: Tensor | None = None,
        use_qk_l2norm_in_kernel: bool = False,
        chunk_size: int = 64,
    ) -> tuple[Tensor, Tensor | None]:
        return generated.chunk_gated_delta_rule(
            q, k, v, g, beta, scale, initial_state, output_final_state, use_qk_l2norm_in_kernel, cu_seqlens, chunk_size
        )


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """As in the package causal_conv1d: x and the result are [B, D, T], and a state [B, D, W - 1]."""
    refuse("cubeloom.generated.causal_short_conv takes cu_seqlens", seq_idx=seq_idx)
    refuse("Nothing is written in place", final_states_out=final_states_out)
    demand("activation", activation, None, "silu", "swish")
    rows, before = x.transpose(1, 2), None if initial_states is None else initial_states.transpose(1, 2)
    y = generated.causal_short_conv(rows, weight, bias, before, silu=activation is not None).transpose(1, 2)
    return (y, generated.last_inputs(rows, weight.shape[-1] - 1, before).transpose(1, 2)) if return_final_states else y


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Tensor:
    """The RMS norm of each group of channels, times silu(z). Unless norm_before_gate is set, x is gated first."""
    options = {"group_size": x.shape[-1] if group_size is None else group_size, "eps": eps}
    rows, bias = x.reshape(-1, x.shape[-1]), None if bias is None else bias.to(weight.dtype)
    if z is None:
        return generated.rms_norm(rows, weight, bias, **options).view(x.shape)
    if z.shape != x.shape:
        raise ValueError(f"z: expected the shape {list(x.shape)}, got {list(z.shape)}")
    wide = torch.promote_types(x.dtype, z.dtype)
    rows, gate = rows.to(wide), z.reshape(rows.shape).to(wide)
    y = generated.gated_rms_norm(rows, gate, weight, bias, norm_before_gate=norm_before_gate, **options)
    return (y if z.dtype == x.dtype else y.to(x.dtype)).view(x.shape)


def layernorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
) -> Tensor:
    demand("is_rms_norm", is_rms_norm, True, advice="No operator subtracts the mean")
    return rmsnorm_fn(x, weight, bias, z, eps, group_size, norm_before_gate)


class LayerNormFn:
    apply = staticmethod(layernorm_fn)


class RMSNorm(torch.nn.Module):
    """`rmsnorm_fn` with a weight of its own, and no bias."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.group_size, self.norm_before_gate = eps, group_size, norm_before_gate
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.bias: Tensor | None = None

    def reset_parameters(self) -> None:
        self.weight.detach().fill_(1.0)

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        return rmsnorm_fn(x, self.weight, self.bias, z, self.eps, self.group_size, self.norm_before_gate)


class MHCPreOnlyTriton:
    @staticmethod
    def apply(
        x: Tensor,
        weight: Tensor,
        branch_alpha: Tensor,
        branch_beta: Tensor,
        norm_gamma: Tensor | None,
        mhc_use_gamma: bool = True,
        num_stream: int = 4,
        eps: float = 1e-6,
    ) -> tuple[Tensor, Tensor]:
        """Returns the mixture [B, S, C] of the streams x [B, S, n * C], and its weights [B, S, n]."""
        if mhc_use_gamma and norm_gamma is None:
            raise ValueError("norm_gamma: mhc_use_gamma needs it")
        streams, gamma = x.unflatten(-1, (num_stream, -1)), norm_gamma if mhc_use_gamma else None
        return generated.mhc_head(streams, weight, branch_alpha, branch_beta, gamma, norm_eps=eps, hc_eps=eps)


def triton_swiglu_with_limit(x: Tensor, limit: float) -> Tensor:
    """With a and b the halves of the last dimension: silu(min(a, limit)) * clamp(b, -limit, limit)."""
    return generated.clamped_swiglu(x, float(limit))


class SwiGLUWithLimitFunction:
    apply = staticmethod(triton_swiglu_with_limit)
