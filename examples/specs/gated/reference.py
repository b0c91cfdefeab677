"""Float64 reference for a projection and its activation."""

import torch

SPREAD = {"weight": 0.05}
CASES = [{"tokens": 131, "inputs": 50, "outputs": 277}, {"tokens": 3, "inputs": 1100, "outputs": 17}]


def gated(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(x.double() @ weight.double())
