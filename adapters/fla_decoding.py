"""flash-linear-attention's functions for decoding. `fla.py` exports them."""

import warnings
from typing import Any

from torch import Tensor

from .. import generated
from .refusals import demand, refuse_unknown


def doubles_beta(allow_neg_eigval: bool, use_beta_sigmoid_in_kernel: bool) -> bool:
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("`allow_neg_eigval=True` requires `use_beta_sigmoid_in_kernel=True`")
    return allow_neg_eigval


def _options(
    v: Tensor, beta: Tensor | None, l2_norm: bool, beta_logits: bool, allow_neg_eigval: bool
) -> dict[str, Any]:
    if beta is not None and beta.dim() == v.dim():
        raise NotImplementedError("beta: only one for each head is supported, and this has one for each channel")
    if beta is None and beta_logits:
        raise ValueError("beta: use_beta_sigmoid_in_kernel needs it")
    most = 2.0 if doubles_beta(allow_neg_eigval, beta_logits) else 1.0
    return {"beta": beta, "l2_norm": l2_norm, "beta_logits": beta_logits, "max_beta": most}


def is_v_first(state_v_first: bool, rest: dict[str, Any]) -> bool:
    """Takes fla's older name for it out of the further keywords, and warns of that as fla does."""
    if "transpose_state_layout" not in rest:
        return state_v_first
    if state_v_first:
        raise ValueError("transpose_state_layout: is the older name of state_v_first, so pass only one of them")
    warnings.warn("transpose_state_layout: fla now calls it state_v_first", DeprecationWarning, stacklevel=4)
    return bool(rest.pop("transpose_state_layout"))


def _is_v_first(function: str, state_v_first: bool, rest: dict[str, Any]) -> bool:
    v_first = is_v_first(state_v_first, rest)
    refuse_unknown(function, rest)
    return v_first


def fused_recurrent_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns o and the final state or None. As in fla, it has no backward."""
    v_first = _is_v_first("fused_recurrent_gated_delta_rule", state_v_first, kwargs)
    options = _options(v, beta, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    if use_gate_in_kernel:
        demand("gk", gk, None, advice="With use_gate_in_kernel, only g may be given")
        if A_log is None or g is None:
            raise ValueError(f"{'g' if g is None else 'A_log'}: use_gate_in_kernel needs it")
        options |= {"A_log": A_log.flatten(), "dt_bias": None if dt_bias is None else dt_bias.flatten()}
    return (generated.recurrent_delta_rule_v_first if v_first else generated.recurrent_delta_rule)(
        *(q, k, v),
        g=g,
        gk=gk,
        gv=gv,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        cu_seqlens=cu_seqlens,
        **options,
    )


def fused_recurrent_kda_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    scale: float | None = None,
    output_final_state: bool = False,
    inplace_final_state: bool = True,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    ssm_state_indices: Tensor | None = None,
    num_accepted_tokens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    out: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """`fused_recurrent_kda`, and with inplace_final_state the same on a pool."""
    v_first = _is_v_first("fused_recurrent_kda", state_v_first, kwargs)
    options = _options(v, beta, use_qk_l2norm_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval)
    options |= {"gk": g, "scale": scale, "cu_seqlens": cu_seqlens}
    if use_gate_in_kernel:
        if A_log is None and lower_bound is None:
            raise ValueError("A_log: use_gate_in_kernel needs it, or a lower_bound")
        bias = None if dt_bias is None else dt_bias.view(-1, g.shape[-1])
        options |= {"A_log": None if A_log is None else A_log.flatten(), "dt_bias_k": bias, "lower_bound": lower_bound}
    if not inplace_final_state:
        demand("ssm_state_indices", ssm_state_indices, None, advice="Slots need inplace_final_state")
        operator = generated.recurrent_delta_rule_v_first if v_first else generated.recurrent_delta_rule
        o, end = operator(q, k, v, initial_state=initial_state, output_final_state=output_final_state, **options)
    else:
        operator = generated.delta_rule_update_v_first if v_first else generated.delta_rule_update
        o = operator(q, k, v, end := initial_state, slots=ssm_state_indices, accepted=num_accepted_tokens, **options)
    return o if out is None else out.copy_(o), end


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    """Returns o and the final state or None. A_log, dt_bias and lower_bound count only with use_gate_in_kernel."""
    return fused_recurrent_kda_fwd(
        *(q, k, v, g, beta, A_log, dt_bias, initial_state, scale, output_final_state, False),
        state_v_first=_is_v_first("fused_recurrent_kda", state_v_first, kwargs),
        cu_seqlens=cu_seqlens,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        lower_bound=lower_bound,
    )


def causal_conv1d_update(
    x: Tensor,
    cache: Tensor,
    residual: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> tuple[Tensor, Tensor]:
    """x has one token for each entry of cache [N, D, W], as [N, D], [N, 1, D] or [1, N, D]. Returns y and the cache."""
    demand("activation", activation, None, "silu", "swish")
    if weight is None:
        raise ValueError("weight: is needed")
    if x.numel() != len(cache) * len(weight):
        raise ValueError(f"x: expected one token for each of the cache's {len(cache)} entries, got {list(x.shape)}")
    shape = len(cache), 1, len(weight)
    added = None if residual is None else residual.reshape(shape)
    y = generated.conv_update(x.reshape(shape), cache, weight, bias, residual=added, silu=activation is not None)
    return y.view(x.shape), cache
