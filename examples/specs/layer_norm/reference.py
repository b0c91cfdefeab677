"""Float64 reference for layer norm."""

import torch

CASES = [{"tokens": 131, "width": 50}, {"tokens": 3, "width": 16384}, {"tokens": 7, "width": 1000}]


def layer_norm(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, eps: float = 1e-5) -> torch.Tensor:
    return torch.nn.functional.layer_norm(x.double(), weight.shape, weight.double(), bias.double(), eps)
