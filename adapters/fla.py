"""flash-linear-attention's functions, with its signatures and defaults. `register()` makes them a back end of it.

Arguments that only schedule fla's own work are accepted and have no effect: `cu_seqlens_cpu`, `chunk_indices`,
`disable_recompute`, `use_graph`, `max_num_seqs`, and the convolution's `backend`.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import generated
from ..generated import fused_attnres
from .fla_decoding import (
    causal_conv1d_update,
    doubles_beta,
    fused_recurrent_gated_delta_rule,
    fused_recurrent_kda,
    fused_recurrent_kda_fwd,
    is_v_first,
)
from .refusals import demand, refuse_unknown
from .verdicts import verifier_of

__all__ = [
    "causal_conv1d",
    "causal_conv1d_update",
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_attnres",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "register",
]

_OWN_PARALLELISM = "cubeloom.layers has context parallelism of its own"


def _state_options(state_v_first: bool, with_states: bool, cp_context: Any, rest: dict[str, Any]) -> bool:
    """Whether states are [V, K]."""
    demand("cp_context", cp_context, None, advice=_OWN_PARALLELISM)
    if with_states and torch.is_grad_enabled():
        raise ValueError("return_intermediate_states: needs gradients to be disabled")
    return is_v_first(state_v_first, rest)


def _transposed(state: Tensor | None, wanted: bool) -> Tensor | None:
    return generated.transpose_state(state) if wanted and state is not None else state


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Returns o and the final state or None, and on request the state that enters each chunk."""
    v_first = _state_options(state_v_first, return_intermediate_states, cp_context, kwargs)
    refuse_unknown("chunk_gated_delta_rule", kwargs)
    most = 2.0 if doubles_beta(allow_neg_eigval, use_beta_sigmoid_in_kernel) else 1.0
    if use_gate_in_kernel:
        if A_log is None:
            raise ValueError("A_log: use_gate_in_kernel needs it")
        g = generated.gdn_log_decay(g, A_log.flatten(), None if dt_bias is None else dt_bias.flatten())
    beta = generated.gdn_strength(beta, most) if use_beta_sigmoid_in_kernel else beta
    start, l2, pieces = _transposed(initial_state, v_first), use_qk_l2norm_in_kernel, (chunk_size, cu_seqlens)
    if not return_intermediate_states:
        o, end = generated.chunk_gated_delta_rule(
            q, k, v, g, beta, scale, start, output_final_state, l2, cu_seqlens, chunk_size
        )
        return o, _transposed(end, v_first)
    q, k, _, _, G, _, w, u, scale = generated.chunk_gated_delta_rule_fwd_prepare_saved(
        q, k, v, g, beta, scale, l2, *pieces
    )
    h, v_new, end = generated.chunk_gated_delta_rule_fwd_apply_state_saved(
        k, G, w, u, start, output_final_state, *pieces
    )
    o = generated.chunk_gated_delta_rule_fwd_output_saved(q, k, G, h, v_new, scale, *pieces)
    return o, _transposed(end, v_first), _transposed(h, v_first)


def chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    cp_context: Any = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    chunk_size: int = 64,
    **kwargs: Any,
) -> tuple[Tensor | None, ...]:
    """Returns o and the final state or None, and on request the state that enters each chunk.

    As in fla, A_log, dt_bias and lower_bound count only with use_gate_in_kernel.
    """
    v_first = _state_options(state_v_first, return_intermediate_states, cp_context, kwargs)
    refuse_unknown("chunk_kda", kwargs)
    if chunk_size not in (32, 64):
        raise ValueError(f"`chunk_size` must be either 32 or 64, as in fla, and is {chunk_size}")
    if safe_gate and use_gate_in_kernel and (lower_bound is None or not -5 <= lower_bound < 0):
        raise ValueError(f"lower_bound: with safe_gate it must be from -5 to below 0, and is {lower_bound}")
    gate = {"a_log": A_log, "dt_bias": dt_bias, "lower_bound": lower_bound} if use_gate_in_kernel else {}
    o, *states = (generated.chunk_kda_states if return_intermediate_states else generated.chunk_kda)(
        *(q, k, v, g, beta),
        scale=scale,
        initial_state=_transposed(initial_state, v_first),
        output_final_state=output_final_state,
        l2_norm=use_qk_l2norm_in_kernel,
        gate_logits=use_gate_in_kernel,
        beta_logits=use_beta_sigmoid_in_kernel,
        double_beta=doubles_beta(allow_neg_eigval, use_beta_sigmoid_in_kernel),
        cu_seqlens=cu_seqlens,
        chunk_size=chunk_size,
        **gate,
    )
    return o, *(_transposed(each, v_first) for each in states)


def causal_conv1d(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool | None = False,
    activation: str | None = None,
    backend: str | None = "triton",
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    chunk_indices: Tensor | None = None,
    cp_context: Any = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns y like x [B, T, D], and the final state or None. A state [N, D, W] has each sequence's last W inputs."""
    demand("cp_context", cp_context, None, advice=_OWN_PARALLELISM)
    demand("seq_idx", kwargs.pop("seq_idx", None), None, advice="Pass cu_seqlens")
    demand("activation", activation, None, "silu", "swish")
    demand("backend", backend, "triton", "cuda", "mix", None)
    refuse_unknown("causal_conv1d", kwargs)
    if weight is None:
        raise ValueError("weight: is needed")
    if initial_state is not None:
        shape = [len(x) if cu_seqlens is None else len(cu_seqlens) - 1, len(weight), weight.shape[-1]]
        if list(initial_state.shape) != shape:
            raise ValueError(f"initial_state: expected the shape {shape}, got {list(initial_state.shape)}")
    before = None if initial_state is None else initial_state.to(x.dtype).transpose(1, 2)
    rows = x.flatten(2)
    y = generated.causal_short_conv(
        *(rows, weight, bias, None if before is None else before[:, 1:]),
        cu_seqlens=cu_seqlens,
        silu=activation is not None,
        residual=None if residual is None else residual.flatten(2),
    )
    last = generated.last_inputs(rows, weight.shape[-1], before, cu_seqlens) if output_final_state else None
    return y if x.dim() == 3 else y.view(x.shape), None if last is None else last.transpose(1, 2).contiguous()


def _convolution_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    *_: Any,
    **scheduling: Any,
) -> tuple[Tensor, Tensor | None]:
    """For the convolution, fla lets a back end replace only the two halves of its autograd function."""
    given = x, weight, bias, residual, initial_state, output_final_state, activation
    return causal_conv1d(*given, cu_seqlens=cu_seqlens)


def _convolution_backward(
    x: Tensor,
    dy: Tensor,
    dht: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    initial_state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    *_: Any,
    **scheduling: Any,
) -> tuple[Tensor | None, ...]:
    inputs: list[Any] = [x, weight, bias, residual, initial_state]
    inputs = [None if each is None else each.detach().requires_grad_() for each in inputs]
    with torch.enable_grad():
        options: dict[str, Any] = dict(output_final_state=dht is not None, activation=activation, cu_seqlens=cu_seqlens)
        y, last = causal_conv1d(*inputs, **options)
    results, seeds = ([y], [dy]) if last is None or dht is None else ([y, last], [dy, dht])
    found = iter(torch.autograd.grad(results, [each for each in inputs if each is not None], seeds))
    return tuple(None if each is None else next(found) for each in inputs)


def register() -> None:
    """From now on fla's own functions, and so its layers, run these first. What these refuse runs on fla's kernels."""
    try:
        backends = importlib.import_module("fla.backends")
    except ModuleNotFoundError as error:
        raise ImportError("this needs fla-core 0.6.2 or later, which has `fla.backends`") from error
    backend = type("CubeloomBackend", (backends.BaseBackend,), {"backend_type": "cubeloom", "priority": -1})
    entries: list[tuple[str, str, Callable[..., Any]]] = [
        ("fla.ops.gated_delta_rule", "chunk_gated_delta_rule", chunk_gated_delta_rule),
        ("fla.ops.kda", "chunk_kda", chunk_kda),
        ("fla.ops.kda.fused_recurrent", "fused_recurrent_kda_fwd", fused_recurrent_kda_fwd),
        ("fla.modules.causal_conv1d.ops", "causal_conv1d_update", causal_conv1d_update),
        ("fla.ops.attnres", "fused_attnres", fused_attnres),
        ("fla.modules.causal_conv1d.ops", "causal_conv1d_fwd", _convolution_forward),
        ("fla.modules.causal_conv1d.ops", "causal_conv1d_bwd", _convolution_backward),
    ]
    for module, name, function in entries:
        entry = getattr(importlib.import_module(module), name)
        backends.register(entry, backend=backend, verifier=verifier_of(function))(function)
