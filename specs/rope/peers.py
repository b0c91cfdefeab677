"""GPU baseline for the partial rotary embedding: torch.compile."""

import torch
from torch import Tensor


def torch_rope(x: Tensor, cos: Tensor, sin: Tensor, *, rope_dim: int = 64) -> Tensor:
    """In real arithmetic, since Inductor makes no kernels for complex numbers."""
    plain, rotary = x.split([x.shape[-1] - rope_dim, rope_dim], -1)
    even, odd = rotary.float().unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = cos.float()[..., None, :], sin.float()[..., None, :]
    turned = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([plain, turned.flatten(-2).to(x.dtype)], -1)


PEERS = {"partial_rope": {"torch.compile": torch.compile(torch_rope, dynamic=False)}}
