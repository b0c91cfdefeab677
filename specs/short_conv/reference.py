"""Float64 reference for the causal short convolution, differentiable by autograd."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

SPREAD = {"weight": 0.5}  # of random inputs: four taps then sum to order 1, where SiLU bends


def causal_short_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    halo: Tensor | None = None,
    *,
    dilation: int = 1,
    cu_seqlens: Tensor | None = None,
    silu: bool = True,
    residual: Tensor | None = None,
) -> Tensor:
    """Convolve each channel of x [B, T, D] along time, apply SiLU, and add the residual. The last tap is the token's.

    The halo holds the inputs before each sequence. Packed sequences that it has no entry for start from zeros.
    """
    taps = weight.double().flatten(1).unbind(1)
    zeros = x.new_zeros(len(x), (len(taps) - 1) * dilation, x.shape[2], dtype=torch.float64)
    sums = []
    for number, (first, end) in enumerate(pairwise([0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist())):
        given = zeros if halo is None else halo.double()[number * len(x) : (number + 1) * len(x)]
        before = given if len(given) else zeros
        rows = torch.cat([before, x[:, first:end].double()], 1)
        sums.append(torch.stack([tap * rows.narrow(1, j * dilation, end - first) for j, tap in enumerate(taps)]).sum(0))
    z = torch.cat(sums, 1)
    z = z if bias is None else z + bias.double()
    y = functional.silu(z) if silu else z
    return y if residual is None else y + residual.double()


def last_inputs(x: Tensor, width: int, before: Tensor | None = None, cu_seqlens: Tensor | None = None) -> Tensor:
    """Append each sequence of x [B, T, D] to its entry of before [N, width, D], or to zeros, and keep the last rows."""
    bounds = list(pairwise([0, x.shape[1]] if cu_seqlens is None else cu_seqlens.tolist()))
    caches = x.new_zeros(len(x) * len(bounds), width, x.shape[2]) if before is None else before
    pairs = zip(caches.double().split(len(x)), bounds, strict=True)
    return torch.cat([torch.cat([cache, x[:, first:end].double()], 1)[:, -width:] for cache, (first, end) in pairs])


def _fit_halo(arguments: dict[str, Any], everything: bool) -> dict[str, Any]:
    """The usual call has no bias, halo or residual."""
    x, weight = arguments["x"], arguments["weight"]
    halo = torch.randn(len(x), (weight.shape[-1] - 1) * arguments["dilation"], x.shape[2], device=x.device).to(x.dtype)
    return arguments | {"halo": halo} if everything else {"x": x, "weight": weight, "dilation": arguments["dilation"]}


CASES = [{"batch_size": 2, "tokens": 19, "channels": 37}]  # packed, some sequences are longer than the taps
HARD = {"causal_short_conv": {"no activation": lambda call: call | {"silu": False}}}
PREPARE = {"causal_short_conv": _fit_halo}
