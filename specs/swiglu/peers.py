"""GPU baseline for SwiGLU with a limit: torch.compile."""

import torch
from torch import Tensor
from torch.nn.functional import silu


def torch_swiglu(x: Tensor, limit: float) -> Tensor:
    a, b = x.float().chunk(2, -1)
    return (silu(a.clamp(max=limit)) * b.clamp(-limit, limit)).to(x.dtype)


PEERS = {"clamped_swiglu": {"torch.compile": torch.compile(torch_swiglu, dynamic=False)}}
