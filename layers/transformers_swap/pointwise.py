"""The small functions of one token: the gated norm, clamped SwiGLU and partial RoPE."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import generated
from ..patches import Replacement
from .parts import Call, Part, looked_up, source_of, uses, uses_just
from .state import count

LIMITS = ("limit", "swiglu_limit")


def _gated_norm(original: Call, norm: Any, hidden_states: Tensor, gate: Any = None) -> Tensor:
    x = hidden_states
    if norm.activation not in ("silu", "swish", "sigmoid") or gate is None or gate.shape != x.shape:
        return original(norm, x, gate)
    count("gated_norm")
    both, width = torch.promote_types(x.dtype, gate.dtype), x.shape[-1]
    rows = (each.to(both).reshape(-1, width) for each in (x, gate))
    options = {"group_size": width, "eps": norm.variance_epsilon, "silu": norm.activation != "sigmoid"}
    return generated.gated_rms_norm(*rows, norm.weight, **options).view(x.shape).to(x.dtype)


def _clamps_before_silu(kind: Any, method: str) -> bool:
    """Other models clamp after the activation, with the very same names. So the method is tried on a few numbers."""
    if not (uses(kind, "clamp", method) and looked_up(kind, method) & set(LIMITS)):
        return False
    gate = torch.linspace(-4, 4, 9, dtype=torch.float32, device="cpu")
    up = gate.roll(2)
    projections = {"gate_proj": lambda x: gate, "up_proj": lambda x: up, "down_proj": lambda x: x}
    module = SimpleNamespace(act_fn=F.silu, **projections, **dict.fromkeys(LIMITS, 1.5))
    try:
        found = getattr(kind, method)(module, torch.cat([gate, up]))
        return torch.allclose(found, F.silu(gate.clamp(max=1.5)) * up.clamp(-1.5, 1.5))
    except (AttributeError, TypeError, RuntimeError):  # it takes more than that
        return False


def _swiglu_methods(kind: Any) -> list[Replacement]:
    methods: dict[str, Call] = {"_apply_gate": _gate_of_experts, "forward": _feed_forward}
    return [(kind, method, ours) for method, ours in methods.items() if _clamps_before_silu(kind, method)]


def _limit(module: Any) -> float | None:
    """None if this call is left to transformers."""
    limit = getattr(module, "limit", None) or getattr(module, "swiglu_limit", None)
    is_silu = not hasattr(module, "act_fn") or type(module.act_fn).__name__ in ("SiLU", "SiLUActivation")
    return float(limit) if is_silu and limit and limit > 0 else None


def _gate_of_experts(original: Call, experts: Any, gate_up: Tensor) -> Tensor:
    if (limit := _limit(experts)) is None:
        return original(experts, gate_up)
    count("swiglu")
    return generated.clamped_swiglu(gate_up, limit)


def _feed_forward(original: Call, mlp: Any, x: Tensor) -> Tensor:
    if (limit := _limit(mlp)) is None:
        return original(mlp, x)
    count("swiglu")
    both = torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], -1)
    return mlp.down_proj(generated.clamped_swiglu(both.flatten(0, -2), limit).unflatten(0, both.shape[:-1]))


def _rotates_last_pairs(kind: Any) -> bool:
    return (
        uses(kind, "apply_rotary_pos_emb")
        and uses_just(source_of(kind), "unsqueeze split rotate_half cat", "apply_rotary_pos_emb")
        and uses_just(source_of(kind), "stack flatten", "rotate_half")
    )


def _rotate(original: Call, x: Tensor, cos: Tensor, sin: Tensor, unsqueeze_dim: int = 1) -> Tensor:
    """The heads of x lie along `unsqueeze_dim`. The tables have each angle twice."""
    width = cos.shape[-1]
    if x.dim() != 4 or not 0 < width < x.shape[-1] or cos.requires_grad:
        return original(x, cos, sin, unsqueeze_dim)
    count("rope")
    rows = x.transpose(unsqueeze_dim, 2)
    tables = (each[..., ::2].expand(*rows.shape[:2], -1) for each in (cos, sin))
    return generated.partial_rope(rows, *tables, rope_dim=width).transpose(unsqueeze_dim, 2)


GATED_NORM = Part(
    "gated_norm",
    lambda kind: uses_just(kind, "pow mean rsqrt variance_epsilon weight ACT2FN activation"),
    lambda kind: [(kind, "forward", _gated_norm)],
)
SWIGLU = Part("swiglu", lambda kind: bool(_swiglu_methods(kind)), _swiglu_methods)
ROPE = Part("rope", _rotates_last_pairs, lambda kind: [(source_of(kind), "apply_rotary_pos_emb", _rotate)])
