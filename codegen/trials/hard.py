"""Inputs like those of trained models, made out of random ones."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from ..graph import Param

OUTLIER = 64  # times the size of the other channels
DIFFERENCE = 1 / 32  # between rows that are nearly equal
LEAST_CHANNELS = 4
F32_ROUNDING = 2**-20  # of a few operations


def _has_rows(param: Param) -> bool:
    """Whether it is like an activation: any number of rows, each of some channels."""
    return any(axis.dynamic for axis in param.axes) and not param.axes[-1].dynamic


def _with_outlier(param: Param, tensor: torch.Tensor) -> torch.Tensor:
    if _has_rows(param) and tensor.shape[-1] >= LEAST_CHANNELS:
        tensor[..., tensor.shape[-1] // 3] += OUTLIER * tensor.square().mean().sqrt()
    return tensor


def _nearly_equal(param: Param, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.flatten(0, -2)[0] + DIFFERENCE * tensor if _has_rows(param) else tensor


@dataclass(frozen=True)
class Hardship:
    change: Callable[[Param, torch.Tensor], torch.Tensor] = lambda _, tensor: tensor  # of each float tensor, in f32
    gradients: float = 1.0  # a factor for those that come in, as a loss scale is
    negligible: float = 2e-5  # an error, as a share of the result's norm on random inputs: saturated, it may vanish

    def apply(self, param: Param, value: torch.Tensor | list[torch.Tensor]) -> torch.Tensor | list[torch.Tensor]:
        tensor = torch.stack(value) if isinstance(value, list) else value
        if not (tensor.is_floating_point() and tensor.numel()):
            return value
        changed = self.change(param, tensor.float()).to(tensor.dtype)
        return [each.clone() for each in changed] if isinstance(value, list) else changed


HARDSHIPS = {
    "outlier channels": Hardship(_with_outlier),
    "nearly equal rows": Hardship(_nearly_equal, negligible=F32_ROUNDING),
    "large inputs and small gradients": Hardship(lambda _, tensor: tensor * 8, 2**-10, negligible=8 * 2e-5),
    "small inputs and large gradients": Hardship(lambda _, tensor: tensor / 32, 2**10, negligible=F32_ROUNDING),
}
