"""The stages of the gated delta rule for callers that keep the normalised queries and keys between them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, Optional

import torch
from torch import Tensor

from ..arguments import boolean, real
from ..conversions import autocast
from . import (
    chunk_gated_delta_rule_bwd,
    chunk_gated_delta_rule_bwd_finish,
    chunk_gated_delta_rule_bwd_prepare,
    chunk_gated_delta_rule_bwd_state,
    chunk_gated_delta_rule_fwd,
    chunk_gated_delta_rule_fwd_apply_state,
    chunk_gated_delta_rule_fwd_output,
    chunk_gated_delta_rule_fwd_prepare,
    gdn_l2norm_bwd,
    gdn_l2norm_fwd,
)

Maybe = Optional[Tensor]  # noqa: UP045 (Python 3.9)
_SAVED = {"q": "q_norm", "k": "k_norm", "g": "g_cumsum", "do": "grad_output", "dht": "grad_final_state"}


def _call(operator: Callable[..., Any], names: dict[str, str], *arguments: Any) -> Any:
    """Its errors name the arguments as the caller knows them."""
    try:
        return operator(*arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(error))) from None


def _normalised(q: Tensor, k: Tensor, l2: bool, cu_seqlens: Maybe) -> tuple[Any, ...]:
    """q and k, and then their factors. Without the norm, those have no elements."""
    q, k = autocast((q, k))
    if not boolean("use_qk_l2norm_in_kernel", l2):
        like = q if isinstance(q, Tensor) else torch.empty(0)
        return q, k, like.new_empty(0, dtype=torch.float32), like.new_empty(0, dtype=torch.float32)
    q, of_q = _call(gdn_l2norm_fwd, {"x": "q"}, q, cu_seqlens)
    k, of_k = _call(gdn_l2norm_fwd, {"x": "k"}, k, cu_seqlens)
    return q, k, of_q, of_k


def _check_keys(q: Tensor, k: Tensor) -> None:
    if not isinstance(q, Tensor):
        raise TypeError(f"q: expected a tensor, got {type(q).__name__}")
    if q.shape != k.shape or q.dtype != k.dtype:
        raise ValueError(f"q: is {q.dtype} {list(q.shape)}, but k is {k.dtype} {list(k.shape)}")


def _scale(scale: float | None, q: Any) -> float:
    if scale is not None:
        return real("scale", scale)
    return max(q.shape[-1], 1) ** -0.5 if isinstance(q, Tensor) and q.dim() else 1.0  # an operator refuses such a q


def _uses_norms(l2: bool, q_inv_norm: Maybe, k_inv_norm: Maybe) -> bool:
    if boolean("use_qk_l2norm_in_kernel", l2) and (q_inv_norm is None or k_inv_norm is None):
        raise ValueError("q_inv_norm, k_inv_norm: the l2 norm needs both")
    return bool(l2)


def _through_norm(name: str, gradient: Tensor, unit: Tensor, inv_norm: Maybe, cu_seqlens: Maybe) -> Tensor:
    names = {"dy": f"{name}_norm", "y": f"{name}_norm", "inv_norm": f"{name}_inv_norm"}
    return _call(gdn_l2norm_bwd, names, gradient, autocast(unit), inv_norm, cu_seqlens)


def chunk_gated_delta_rule_fwd_prepare_saved(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False, chunk_size: int = 64, cu_seqlens: Maybe = None,
) -> tuple[Any, ...]:  # fmt: skip
    """q_norm, k_norm, q_inv_norm, k_inv_norm, g_cumsum, A, w, u and the scale."""
    q, k, *factors = _normalised(q, k, use_qk_l2norm_in_kernel, cu_seqlens)
    prepared = chunk_gated_delta_rule_fwd_prepare(k, v, g, beta, cu_seqlens, chunk_size)
    _check_keys(q, k)
    return q, k, *factors, *prepared, _scale(scale, q)


def chunk_gated_delta_rule_fwd_apply_state_saved(
    k_norm: Tensor, g_cumsum: Tensor, w: Tensor, u: Tensor, initial_state: Maybe = None,
    output_final_state: bool = True, chunk_size: int = 64, cu_seqlens: Maybe = None,
) -> tuple[Tensor, Tensor, Maybe]:  # fmt: skip
    """h, v_new and the final state."""
    given = k_norm, g_cumsum, w, u, initial_state, output_final_state
    return _call(chunk_gated_delta_rule_fwd_apply_state, _SAVED, *given, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_fwd_output_saved(
    q_norm: Tensor, k_norm: Tensor, g_cumsum: Tensor, h: Tensor, v_new: Tensor, scale: float, chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Tensor:  # fmt: skip
    """o."""
    given = q_norm, k_norm, v_new, h, g_cumsum, scale
    return _call(chunk_gated_delta_rule_fwd_output, _SAVED, *given, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_fwd_saved(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float | None = None, initial_state: Maybe = None,
    use_qk_l2norm_in_kernel: bool = False, chunk_size: int = 64, cu_seqlens: Maybe = None,
) -> tuple[Any, ...]:  # fmt: skip
    """o, the final state, q_norm, k_norm, q_inv_norm, k_inv_norm, g_cumsum, A and the scale."""
    q, k, *factors = _normalised(q, k, use_qk_l2norm_in_kernel, cu_seqlens)
    scale = _scale(scale, q)
    G, o, A, state = chunk_gated_delta_rule_fwd(q, k, v, g, beta, scale, initial_state, True, cu_seqlens, chunk_size)
    return o, state, q, k, *factors, G, A, scale


def chunk_gated_delta_rule_bwd_prepare_saved(
    q_norm: Tensor, k_norm: Tensor, v: Tensor, g_cumsum: Tensor, beta: Tensor, A: Tensor, initial_state: Maybe,
    grad_output: Tensor, scale: float, chunk_size: int = 64, cu_seqlens: Maybe = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """w, h, v_new and dv_local."""
    given = q_norm, k_norm, v, g_cumsum, beta, A, scale, initial_state, grad_output
    return _call(chunk_gated_delta_rule_bwd_prepare, _SAVED, *given, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_bwd_state_saved(
    q_norm: Tensor, k_norm: Tensor, g_cumsum: Tensor, w: Tensor, initial_state: Maybe, grad_final_state: Maybe,
    grad_output: Tensor, dv_local: Tensor, scale: float, chunk_size: int = 64, cu_seqlens: Maybe = None,
) -> tuple[Tensor, Maybe, Tensor]:  # fmt: skip
    """dh, dh0 and du."""
    given = q_norm, k_norm, w, g_cumsum, initial_state, grad_final_state, grad_output, dv_local, scale
    return _call(chunk_gated_delta_rule_bwd_state, {**_SAVED, "dv": "dv_local"}, *given, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_bwd_finish_saved(
    q: Tensor, k: Tensor, q_norm: Tensor, k_norm: Tensor, v: Tensor, g_cumsum: Tensor, beta: Tensor, A: Tensor,
    w: Tensor, h: Tensor, v_new: Tensor, dv: Tensor, grad_output: Tensor, dh: Tensor, q_inv_norm: Maybe,
    k_inv_norm: Maybe, scale: float, use_qk_l2norm_in_kernel: bool = False, chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """dq, dk, dv, dg and dbeta, with du as `dv`. q and k are not read."""
    normalised = _uses_norms(use_qk_l2norm_in_kernel, q_inv_norm, k_inv_norm)
    given = q_norm, k_norm, v, g_cumsum, beta, A, w, h, v_new, dv, grad_output, dh, scale
    dq, dk, dv, dbeta, dg = _call(chunk_gated_delta_rule_bwd_finish, _SAVED, *given, cu_seqlens, chunk_size)
    if normalised:
        dq = _through_norm("q", dq, q_norm, q_inv_norm, cu_seqlens)
        dk = _through_norm("k", dk, k_norm, k_inv_norm, cu_seqlens)
    return dq, dk, dv, dg, dbeta


def chunk_gated_delta_rule_bwd_saved(
    q: Tensor, k: Tensor, q_norm: Tensor, k_norm: Tensor, v: Tensor, g_cumsum: Tensor, beta: Tensor, A: Tensor,
    initial_state: Maybe, grad_output: Tensor, grad_final_state: Maybe, q_inv_norm: Maybe, k_inv_norm: Maybe,
    scale: float, use_qk_l2norm_in_kernel: bool = False, chunk_size: int = 64, cu_seqlens: Maybe = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Maybe]:  # fmt: skip
    """dq, dk, dv, dg, dbeta and dh0. q and k are not read."""
    normalised = _uses_norms(use_qk_l2norm_in_kernel, q_inv_norm, k_inv_norm)
    given = q_norm, k_norm, v, g_cumsum, beta, A, scale, initial_state, grad_output, grad_final_state
    dq, dk, dv, dbeta, dg, dh0 = _call(chunk_gated_delta_rule_bwd, _SAVED, *given, cu_seqlens, chunk_size)
    if normalised:
        dq = _through_norm("q", dq, q_norm, q_inv_norm, cu_seqlens)
        dk = _through_norm("k", dk, k_norm, k_inv_norm, cu_seqlens)
    return dq, dk, dv, dg, dbeta, dh0
