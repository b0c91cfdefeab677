"""The operator in plain float64 torch. `cubeloom check` compares the kernels with it, gradients included."""

import torch

SPREAD = {"weight": 0.05}  # scales the random inputs
# Shapes to check beside the usual one. Odd sizes find wrong tails.
CASES = [{"tokens": 131, "inputs": 50, "outputs": 37}]


def started(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(x.double() @ weight.double())
