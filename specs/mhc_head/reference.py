"""Float64 reference for the head of hyper-connections, differentiable by autograd."""

from torch import Tensor

SPREAD = {"weight": 0.01}  # of random inputs: gates that are not saturated
CASES = [{"tokens": 141, "hc_mult": 3, "width": 37}, {"tokens": 19, "hc_mult": 8, "width": 1100}]


def mhc_head(
    x: Tensor,
    weight: Tensor,
    alpha: Tensor,
    bias: Tensor,
    gamma: Tensor | None = None,
    *,
    norm_eps: float = 1e-6,
    hc_eps: float = 1e-6,
) -> tuple[Tensor, Tensor]:
    """Map x [..., n, C], weight [n, n * C], alpha [1], bias [n] and gamma [n * C] to y [..., C] and h_pre [..., n]."""
    flat = x.double().flatten(-2)
    normed = flat * (flat.square().mean(-1, keepdim=True) + norm_eps).rsqrt()
    normed = normed if gamma is None else normed * gamma.double()
    h_pre = (alpha.double() * (normed @ weight.double().T) + bias.double()).sigmoid() + hc_eps
    return (h_pre[..., None] * x.double()).sum(-2), h_pre
