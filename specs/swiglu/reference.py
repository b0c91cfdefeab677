"""Float64 reference for SwiGLU with a limit, differentiable by autograd."""

from torch import Tensor
from torch.nn.functional import silu


def clamped_swiglu(x: Tensor, limit: float) -> Tensor:
    """An input that is exactly at the limit keeps its whole gradient, as `clamp` has it. In 16 bits, many are."""
    a, b = x.double().chunk(2, -1)
    return silu(a.clamp(max=limit)) * b.clamp(-limit, limit)


CASES = [{"tokens": 141, "width": 37}, {"tokens": 3, "width": 9000}]
PREPARE = {"clamped_swiglu": lambda call, everything: call | {"limit": 1.0}}  # which random inputs often pass
