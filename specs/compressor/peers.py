"""GPU baselines for the compressor's pooling: torch.compile. They take padded batches only."""

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm


def pool(u: Tensor, s: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    return rms_norm((s.softmax(2) * u.float()).sum(2), norm_weight.shape, norm_weight.float(), eps).to(u.dtype)


def overlap(x: Tensor, fill: float) -> Tensor:
    """[B, G, r, 2 D] as [B, G, 2 r, D]: the first channels of the group before, and then the group's own last ones."""
    early, own = x.chunk(2, 3)
    return torch.cat([pad(early[:, :-1], (0, 0, 0, 0, 1, 0), value=fill), own], 2)


def torch_groups(kv: Tensor, score: Tensor, ape: Tensor, norm_weight: Tensor, eps: float = 1e-6) -> Tensor:
    return pool(kv, score.float() + ape, norm_weight, eps)


def torch_overlapping_groups(kv: Tensor, score: Tensor, ape: Tensor, norm_weight: Tensor, eps: float = 1e-6) -> Tensor:
    return pool(overlap(kv, 0), overlap(score.float() + ape, -torch.inf), norm_weight, eps)


PEERS = {
    "pool_groups": {"torch.compile": torch.compile(torch_groups, dynamic=False)},
    "pool_overlapping_groups": {"torch.compile": torch.compile(torch_overlapping_groups, dynamic=False)},
}
