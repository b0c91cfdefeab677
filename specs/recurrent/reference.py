"""The delta rule in float64, one token of one sequence at a time."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

Arguments = dict[str, Any]


def _spans(v: Tensor, cu_seqlens: Tensor | None) -> list[tuple[int, range]]:
    """Each sequence's row of the batch, and its tokens."""
    if cu_seqlens is None:
        return [(row, range(v.shape[1])) for row in range(len(v))]
    return [(0, range(*bounds)) for bounds in pairwise(cu_seqlens.tolist())]


def _steps(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    gv: Tensor | None = None,
    beta: Tensor | None = None,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_bias_k: Tensor | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    l2_norm: bool = False,
    eps_outside: bool = False,
    beta_logits: bool = False,
    max_beta: float = 1.0,
) -> Callable[[Tensor, int, range], Iterator[Tensor]]:
    """A function from a sequence's first state [HV, K, V] to the state after each token. It fills in `o`."""

    def log_decay(logits: Tensor, bias: Tensor | None) -> Tensor:
        shifted = logits.double() + (0 if bias is None else bias.double().view(logits.shape[2:]))
        steepness = 1 if A_log is None else A_log.double().exp()[:, None]
        if lower_bound is not None:
            return lower_bound * (steepness * shifted).sigmoid()
        return shifted if A_log is None else -steepness * functional.softplus(shifted)

    def unit(x: Tensor) -> Tensor:
        x = x.double().repeat_interleave(v.shape[2] // x.shape[2], 2)
        square = x.square().sum(-1, keepdim=True)
        return x / (square.sqrt() + 1e-6 if eps_outside else (square + 1e-6).sqrt()) if l2_norm else x

    decay = v.new_zeros(*v.shape[:3], 1, 1, dtype=torch.float64)
    decay = decay if g is None else decay + log_decay(g[..., None], dt_bias)[..., None]
    decay = decay if gk is None else decay + log_decay(gk, dt_bias_k)[..., None]
    decay = decay if gv is None else decay + gv.double()[..., None, :]
    strength = torch.ones_like(v[..., 0]).double() if beta is None else beta.double()
    strength = max_beta * strength.sigmoid() if beta_logits and beta is not None else strength
    queries, keys = unit(q) * (q.shape[-1] ** -0.5 if scale is None else scale), unit(k)

    def run(state: Tensor, row: int, tokens: range) -> Iterator[Tensor]:
        for t in tokens:
            state = state * decay[row, t].exp()
            error = v[row, t].double() - torch.einsum("hk,hkv->hv", keys[row, t], state)
            state = state + torch.einsum("hk,hv,h->hkv", keys[row, t], error, strength[row, t])
            o[row, t] = torch.einsum("hk,hkv->hv", queries[row, t], state)
            yield state

    return run


def recurrent_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    cu_seqlens: Tensor | None = None,
    **gates: Any,
) -> tuple[Tensor, Tensor | None]:
    o, spans = torch.zeros_like(v, dtype=torch.float64), _spans(v, cu_seqlens)
    run, zeros = _steps(q, k, v, o, **gates), o.new_zeros(len(spans), v.shape[2], k.shape[3], v.shape[3])
    starts = zeros if initial_state is None else initial_state.double()
    ends = [[start, *run(start, *span)][-1] for start, span in zip(starts, spans, strict=True)]
    return o, torch.stack(ends) if output_final_state else None


def recurrent_delta_rule_v_first(
    q: Tensor, k: Tensor, v: Tensor, initial_state: Tensor | None = None, **rest: Any
) -> tuple[Tensor, Tensor | None]:
    o, end = recurrent_delta_rule(q, k, v, None if initial_state is None else initial_state.mT, **rest)
    return o, None if end is None else end.mT


def delta_rule_update(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    states: Tensor,
    slots: Tensor | None = None,
    token_slots: Tensor | None = None,
    accepted: Tensor | None = None,
    idle_slot: int = -1,
    cu_seqlens: Tensor | None = None,
    **gates: Any,
) -> Tensor:
    o = torch.zeros_like(v, dtype=torch.float64)
    run, usable = _steps(q, k, v, o, **gates), set(range(len(states))) - {idle_slot}
    for number, (row, tokens) in enumerate(_spans(v, cu_seqlens)):
        own = [number] if slots is None else slots[number].flatten().tolist()
        own = own if token_slots is None else token_slots[row, tokens.start : tokens.stop].tolist()
        column = 0 if accepted is None else int(accepted[number]) - 1
        first = own[column] if 0 <= column < len(own) else -1
        start = states[first].double().clone() if first in usable else torch.zeros_like(states[0]).double()
        for t, state in enumerate(run(start, row, tokens)):
            if first in usable and (place := own[min(t, len(own) - 1)]) in usable:
                states[place] = state
    return o


def delta_rule_update_v_first(q: Tensor, k: Tensor, v: Tensor, states: Tensor, **rest: Any) -> Tensor:
    return delta_rule_update(q, k, v, states.mT, **rest)


def read_states(states: Tensor, slots: Tensor) -> Tensor:
    return torch.stack([states[n] if 0 <= n < len(states) else torch.zeros_like(states[0]) for n in slots.tolist()])


def write_states(states: Tensor, slots: Tensor, new: Tensor) -> None:
    for n, state in zip(slots.tolist(), new, strict=True):
        if 0 <= n < len(states):
            states[n] = state


def _like_decoding(call: Arguments, everything: bool, gate: str = "g", by_token: bool = False) -> Arguments:
    """The usual call is GDN's, or with the gate gk KDA's. With everything, some draft tokens were accepted."""
    usual = {"q", "k", "v", gate, "beta", "initial_state", "states", "slots"}
    call = call | {gate: -functional.softplus(call[gate]), "beta": call["beta"].sigmoid()}
    if "states" in call and not everything:
        call["slots"] = torch.randperm(max(len(call["q"]), len(call["states"])))[: len(call["q"])].to(call["slots"])
    if not everything:
        options = {"l2_norm": True} | ({} if "states" in call else {"output_final_state": True})
        return {name: call[name] for name in call.keys() & usual} | options
    if "states" not in call:
        return call | {"gv": -functional.softplus(call["gv"]), "lower_bound": -2.0, "max_beta": 2.0}
    drafts = call["token_slots" if by_token else "slots"].flatten(1).shape[1]
    return call | {"slots" if by_token else "token_slots": None, "accepted": call["accepted"] % drafts + 1}


def _saturated(call: Arguments) -> Arguments:
    """Gates that forget everything or nothing."""
    return call | {name: call[name] * 40 for name in ("g", "gk") if call.get(name) is not None}


CASES = [{"batch_size": 3, "tokens": 4, "heads": 2, "key_dim": 40, "value_dim": 150, "slots": 13, "drafts": 3}]
PREPARE = {
    "recurrent_delta_rule": _like_decoding,
    "recurrent_delta_rule_v_first": partial(_like_decoding, gate="gk"),
    "delta_rule_update": _like_decoding,
    "delta_rule_update_v_first": partial(_like_decoding, gate="gk", by_token=True),
}
HARD = {name: {"saturated gates": _saturated} for name in PREPARE}
