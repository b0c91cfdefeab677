"""GPU baselines for the RMS norm with and without a gate: torch.compile."""

import torch
from torch import Tensor
from torch.nn import functional


def normed(x: Tensor, weight: Tensor, bias: Tensor | None, group_size: int, eps: float) -> Tensor:
    groups = x.float().unflatten(-1, (-1, group_size))
    y = functional.rms_norm(groups, (group_size,), eps=eps).flatten(-2) * weight.float()
    return y if bias is None else y + bias.float()


def torch_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group_size: int, eps: float = 1e-6) -> Tensor:
    return normed(x, weight, bias, group_size, eps).to(x.dtype)


def torch_gated_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int,
    eps: float = 1e-6,
    norm_before_gate: bool = True,
    silu: bool = True,
) -> Tensor:
    gate = functional.silu(z.float()) if silu else z.float().sigmoid()
    if norm_before_gate:
        return (normed(x, weight, bias, group_size, eps) * gate).to(x.dtype)
    return normed(x * gate, weight, bias, group_size, eps).to(x.dtype)


PEERS = {
    "gated_rms_norm": {"torch.compile": torch.compile(torch_gated_norm, dynamic=False)},
    "rms_norm": {"torch.compile": torch.compile(torch_norm, dynamic=False)},
}
