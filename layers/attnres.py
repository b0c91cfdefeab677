"""Attention residuals: a sublayer's input is a learned mix of all earlier outputs, in place of their sum."""

from collections.abc import Sequence

import torch
from torch import nn

from ..generated import fused_attnres
from ..generated.arguments import boolean, real, whole_number
from ..generated.conversions import autocast
from .module_checks import Device, positive


class AttnRes(nn.Module):
    """The parameters of `fused_attnres`. With output_norm, it also serves as the sublayer's RMS norm."""

    def __init__(
        self,
        hidden_size: int,
        *,
        output_norm: bool = False,
        eps: float = 1e-6,
        scale: float = 1.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = whole_number("hidden_size", hidden_size, 1, 16384)
        self.eps, self.scale = positive("eps", eps), real("scale", scale)
        self.operator = fused_attnres

        def vector() -> nn.Parameter:
            return nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))

        self.query, self.rms_weight = vector(), vector()
        self.output_rms_weight = vector() if boolean("output_norm", output_norm) else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """A query of zeros takes the mean of the residuals."""
        nn.init.zeros_(self.query)
        nn.init.ones_(self.rms_weight)
        if self.output_rms_weight is not None:
            nn.init.ones_(self.output_rms_weight)

    def forward(self, residuals: Sequence[torch.Tensor]) -> torch.Tensor:
        """Tensors [..., hidden_size] to one. Under autocast they may differ in dtype, as an embedding does."""
        first = residuals[0] if isinstance(residuals, list | tuple) and residuals else None
        if isinstance(first, torch.Tensor) and first.shape[-1:] != (self.hidden_size,):
            raise ValueError(f"residuals: expected shape [..., {self.hidden_size}], got {list(first.shape)}")
        weights = self.rms_weight, self.output_rms_weight
        return self.operator(self.query, autocast(residuals), *weights, self.eps, self.scale)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, output_norm={self.output_rms_weight is not None}"
