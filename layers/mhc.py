"""Manifold-constrained hyper-connections around a sublayer."""

import math
from typing import Any

import torch
from torch import nn

from ..generated import npu_mhc_post, npu_mhc_pre_sinkhorn
from ..generated.arguments import whole_number
from ..generated.conversions import autocast
from .module_checks import Device, check_shape, positive

OWN_STREAM_LOGIT = 4.0  # each of four streams starts by keeping 95% of itself


class MHCBlock(nn.Module):
    """Mixes hc_mult residual streams into the sublayer's input, and writes its output back into them."""

    def __init__(
        self,
        sublayer: nn.Module,
        hidden_size: int,
        *,
        hc_mult: int = 4,
        num_iters: int = 20,
        hc_eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(sublayer, nn.Module):
            raise TypeError(f"sublayer: expected an nn.Module, got {type(sublayer).__name__}")
        self.sublayer = sublayer
        self.hidden_size = whole_number("hidden_size", hidden_size, 1, 65536)
        self.hc_mult = whole_number("hc_mult", hc_mult, 2, 8)
        self.num_iters = whole_number("num_iters", num_iters, 1, 4096)
        self.hc_eps, self.norm_eps = positive("hc_eps", hc_eps), positive("norm_eps", norm_eps)
        coefficients = hc_mult * (hc_mult + 2)
        self.phi = nn.Parameter(torch.empty(coefficients, hc_mult * hidden_size, device=device, dtype=dtype))
        self.alpha = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(coefficients, device=device, dtype=dtype))
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Close to a plain residual: read the streams' mean, and add the output to each. The sublayer is left alone."""
        n = self.hc_mult
        self.phi.normal_(std=self.phi.shape[1] ** -0.5)
        self.alpha.fill_(0.01)
        self.bias.zero_()
        self.bias[:n] = -math.log(n - 1)
        self.bias[2 * n :: n + 1] = OWN_STREAM_LOGIT

    def forward(self, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        """The streams, in 16 bits or under autocast, to the next ones. Other arguments go to the sublayer."""
        streams = self.hc_mult, self.hidden_size
        check_shape("x", x, ("batch", "tokens", *streams), ("tokens", *streams))
        x = autocast(x)
        h_in, h_post, h_res, *_ = npu_mhc_pre_sinkhorn(
            x,
            self.phi.float(),
            self.alpha.float(),
            self.bias.float(),
            hc_mult=self.hc_mult,
            num_iters=self.num_iters,
            hc_eps=self.hc_eps,
            norm_eps=self.norm_eps,
        )
        h_out = self.sublayer(h_in, *args, **kwargs)
        check_shape("sublayer's result", h_out, h_in.shape)
        return npu_mhc_post(x, h_res, h_out.to(x.dtype), h_post)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, hc_mult={self.hc_mult}, num_iters={self.num_iters}"
