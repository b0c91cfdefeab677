"""Float64 reference for a mixture of experts' SwiGLU."""

import torch
import torch.nn.functional as F

SPREAD = dict.fromkeys(("w_gate", "w_up", "w_down"), 0.1)
CASES = [
    {"experts": 3, "tokens": 131, "width": 50, "hidden_width": 37},
    {"experts": 2, "tokens": 5, "width": 300, "hidden_width": 270},
]


def moe_swiglu(
    x: torch.Tensor, w_gate: torch.Tensor, w_up: torch.Tensor, w_down: torch.Tensor, starts: torch.Tensor | None = None
) -> torch.Tensor:
    """Rows after the last expert's give zeros."""
    rows = x.double() if starts is None else x[0].double().tensor_split(starts[1:].tolist())
    experts = zip(rows, w_gate.double(), w_up.double(), w_down.double(), strict=False)
    results = [(F.silu(own @ gate.T) * (own @ up.T)) @ down.T for own, gate, up, down in experts]
    return torch.stack(results) if starts is None else torch.cat([*results, torch.zeros_like(rows[-1])])[None]
