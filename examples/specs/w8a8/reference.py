from typing import Any

from torch import Tensor


def w8a8_linear(x: Tensor, w: Tensor, w_scale: Tensor) -> Tensor:
    unit = x.double().abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
    return (x / unit).round() @ w.double().T * unit * w_scale


def _away_from_ties(call: dict[str, Any], everything: bool) -> dict[str, Any]:
    """An element halfway between two steps may rightly go to either."""
    x = call["x"].float()
    top = x.abs().amax(1, keepdim=True)
    steps = (x / top * 127).round()
    return call | {"x": ((steps + 0.25 * (steps.abs() < 32)) * (top / 127).log2().round().exp2()).to(call["x"].dtype)}


CASES = [{"tokens": 37, "inputs": 200, "outputs": 150}, {"tokens": 3, "inputs": 4096, "outputs": 48}]
PREPARE = {"w8a8_linear": _away_from_ties}
