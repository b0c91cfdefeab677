"""Float64 reference for the rotary embedding of each head's last channels, differentiable by autograd."""

import math
from typing import Any

import torch
from torch import Tensor

Call = dict[str, Any]


def partial_rope(x: Tensor, cos: Tensor, sin: Tensor, *, rope_dim: int = 64) -> Tensor:
    """Each pair of neighbours is a complex number, which is multiplied by cos + i sin. Those two get no gradient."""
    plain, rotary = x.double().split([x.shape[-1] - rope_dim, rope_dim], -1)
    turn = torch.complex(cos.double(), sin.double()).detach()[..., None, :]
    turned = torch.complex(rotary[..., 0::2], rotary[..., 1::2]) * turn
    return torch.cat([plain, torch.view_as_real(turned).flatten(-2)], -1)


def _prepare(call: Call, everything: bool) -> Call:
    """Cosines and sines of random angles. The number of pairs follows from rope_dim, which is rounded down to even."""
    cos, pairs = call["cos"], call["rope_dim"] // 2
    angles = 2 * math.pi * torch.rand(*cos.shape[:-1], pairs, device=cos.device)
    return call | {"cos": angles.cos().to(cos), "sin": angles.sin().to(cos), "rope_dim": 2 * pairs}


CASES = [
    {"tokens": 41, "heads": 1, "plain_dim": 64, "rope_dim": 64, "pairs": 32},  # the indexer's keys
    {"tokens": 3, "heads": 71, "plain_dim": 37, "rope_dim": 10, "pairs": 5},
]
PREPARE = {"partial_rope": _prepare}
