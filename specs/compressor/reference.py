"""Float64 references for the pooling in DeepSeek V4's compressor, differentiable by autograd.

`kv` and `score` are the two projections of the tokens, in groups of r. The rotation comes afterwards.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad


def _mean(u: Tensor, s: Tensor) -> Tensor:
    """Of the candidates [B, G, candidates, D], with a softmax for each channel."""
    return (s.softmax(2) * u).sum(2)


def _overlapping_mean(u: Tensor, s: Tensor) -> Tensor:
    """The first group has only its own tokens. Each later one also has the first channels of the group before it."""
    (u_early, u_own), (s_early, s_own) = u.chunk(2, 3), s.chunk(2, 3)
    later = _mean(torch.cat([u_early[:, :-1], u_own[:, 1:]], 2), torch.cat([s_early[:, :-1], s_own[:, 1:]], 2))
    return torch.cat([_mean(u_own[:, :1], s_own[:, :1]), later], 1)


def _pool(
    mean: Callable[[Tensor, Tensor], Tensor],
    kv: Tensor,
    score: Tensor,
    ape: Tensor,
    norm_weight: Tensor,
    eps: float,
    cu_groups: Tensor | None,
) -> Tensor:
    bounds = [0, kv.shape[1]] if cu_groups is None else cu_groups.tolist()
    means = [mean(kv[:, a:b].double(), score[:, a:b].double() + ape.double()) for a, b in pairwise(bounds)]
    pooled = torch.cat(means, 1)
    normed = pooled * (pooled.square().mean(2, keepdim=True) + eps).rsqrt() * norm_weight.double()
    return pad(normed, (0, 0, 0, kv.shape[1] - bounds[-1]))


def pool_groups(
    kv: Tensor, score: Tensor, ape: Tensor, norm_weight: Tensor, eps: float = 1e-6, cu_groups: Tensor | None = None
) -> Tensor:
    """Map kv and score [B, G, r, D] and ape [r, D] to [B, G, D]. Rows after the last packed sequence are zeros."""
    return _pool(_mean, kv, score, ape, norm_weight, eps, cu_groups)


def pool_overlapping_groups(
    kv: Tensor, score: Tensor, ape: Tensor, norm_weight: Tensor, eps: float = 1e-6, cu_groups: Tensor | None = None
) -> Tensor:
    """The same for kv and score [B, G, r, 2 D] and ape [r, 2 D]. No group overlaps another sequence's."""
    return _pool(_overlapping_mean, kv, score, ape, norm_weight, eps, cu_groups)


CASES = [
    {"batch_size": 2, "groups": 19, "ratio": 37, "overlapping_groups": 41, "overlapping_ratio": 3, "head_dim": 37},
    {"overlapping_groups": 70, "head_dim": 128},  # the indexer's keys
]
