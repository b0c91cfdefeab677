"""GPU baseline for the head of hyper-connections: torch.compile."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def torch_head(
    x: Tensor,
    weight: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None = None,
    *,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """In fp32. The norm's factor comes after the projection and gamma joins the weight, which spares a pass over x."""
    flat = x.flatten(-2).float()
    inv_rms = (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    mixes = linear(flat, weight if gamma is None else weight * gamma) * inv_rms
    h_pre = (alpha * mixes + bias).sigmoid() + hc_eps
    return (h_pre[..., None] * x.float()).sum(-2).to(x.dtype), h_pre


PEERS = {"mhc_head": {"torch.compile": torch.compile(torch_head, dynamic=False)}}
