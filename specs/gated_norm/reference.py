"""Float64 references for the RMS norm over groups of channels, with and without a gate. Differentiable by autograd."""

from typing import Any

from torch import Tensor

Call = dict[str, Any]


def rms_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group_size: int, eps: float = 1e-6) -> Tensor:
    """Each run of `group_size` channels has its own mean square. The weight and the bias span all channels."""
    groups = x.double().unflatten(-1, (-1, group_size))
    y = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2) * weight.double()
    return y if bias is None else y + bias.double()


def gated_rms_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group_size: int,
    eps: float = 1e-6,
    norm_before_gate: bool = True,
    silu: bool = True,
) -> Tensor:
    """The gate multiplies the norm's result, bias included, or else its input."""
    gate = z.double().sigmoid() * (z.double() if silu else 1)
    if norm_before_gate:
        return rms_norm(x, weight, bias, group_size=group_size, eps=eps) * gate
    return rms_norm(x.double() * gate, weight, bias, group_size=group_size, eps=eps)


def _prepare(call: Call, everything: bool) -> Call:
    """The usual call is GDN's. The other has a bias, and KDA's sigmoid."""
    return call | {"silu": False} if everything else {name: value for name, value in call.items() if name != "bias"}


CASES = [{"tokens": 141, "groups": 3, "group_size": 37}, {"tokens": 3, "groups": 2, "group_size": 4100}]
HARD = {"gated_rms_norm": {"the gate first": lambda call: call | {"norm_before_gate": False}}}
PREPARE = {"gated_rms_norm": _prepare}
