"""Float64 reference for Kimi Delta Attention, and the random calls on which it is tried.

The operator is the recurrence, one token at a time. All is worked out on head-major tensors [B, HV, T, width].
"""

import math
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, normalize
from torch.utils.checkpoint import checkpoint

Call = dict[str, Any]


def _steps(state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for q, k, v, g, beta in zip(*(each.split(1, 2) for each in rows), strict=True):
        state = g.mT.exp() * state
        state = state + k.mT * (beta * (v - k @ state))
        outputs.append(q @ state)
    return torch.cat(outputs, 2), state


def chunk_kda_states(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    l2_norm: bool = False,
    gate_logits: bool = False,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    beta_logits: bool = False,
    double_beta: bool = False,
    cu_seqlens: Tensor | None = None,
    chunk_size: int = 64,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """The gated delta rule with a decay for each key channel: o, the final state, and the state entering each chunk.

    The last has no gradient. Each packed sequence starts a chunk, and an empty one has none.
    """
    batch, tokens, heads, width = gate.shape
    q, k, g, strength = query.double(), key.double(), gate.double(), beta.double()
    if l2_norm:
        q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    if gate_logits:
        z = g if dt_bias is None else g + dt_bias.double().reshape(heads, width)
        a = 1.0 if a_log is None else a_log.double().reshape(heads, 1).exp()
        g = a * logsigmoid(-z) if lower_bound is None else lower_bound * (a * z).sigmoid()
    if beta_logits:
        strength = (2 if double_beta else 1) * strength.sigmoid()
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    wide = [each.transpose(1, 2) for each in (q, k, value.double(), g, strength[..., None])]

    bounds = list(pairwise([0, tokens] if cu_seqlens is None else cu_seqlens.tolist()))
    zero = q.new_zeros(batch * len(bounds), heads, width, value.shape[3])
    entering, outputs, states, leaving = zero if initial_state is None else initial_state.double(), [], [], []
    for state, (first, end) in zip(entering.split(batch), bounds, strict=True):
        for start in range(first, end, chunk_size):
            states.append(state.detach())
            rows = (each[:, :, start : min(start + chunk_size, end)] for each in wide)
            # Autograd keeps one state for each chunk, since all of them would not fit at real sizes.
            o, state = checkpoint(_steps, state, *rows, use_reentrant=False)
            outputs.append(o)
        leaving.append(state)
    o = (width**-0.5 if scale is None else scale) * torch.cat(outputs, 2).transpose(1, 2).contiguous()
    return o, torch.cat(leaving) if output_final_state else None, torch.stack(states, 1)


def chunk_kda(*tensors: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
    return chunk_kda_states(*tensors, **options)[:2]


def fused_chunk_kda(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gate: Tensor,
    beta: Tensor,
    *,
    a_log: Tensor,
    dt_bias: Tensor,
    scale: float | None = None,
    lower_bound: float | None = -5.0,
    chunk_size: int = 64,
    safe_gate: bool = True,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The same from raw queries, keys and logits."""
    o, final_state = chunk_kda(
        query,
        key,
        value,
        gate,
        beta,
        scale=scale,
        initial_state=initial_state,
        output_final_state=output_final_state,
        l2_norm=True,
        gate_logits=True,
        a_log=a_log,
        dt_bias=dt_bias,
        lower_bound=lower_bound,
        beta_logits=True,
        cu_seqlens=cu_seqlens,
    )
    return o if final_state is None else (o, final_state)


def _chunks(size: int, gate: Tensor, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    """For each chunk, its whole decay as a column, and then its rows of each tensor."""
    pieces = zip(*(each.double().transpose(1, 2).split(size, 2) for each in (gate, *tensors)), strict=True)
    return [(G[:, :, -1:].mT.exp2(), *rows) for G, *rows in pieces]


@torch.no_grad()
def kda_state_summary_forward_from_prepared(
    key: Tensor, w: Tensor, u: Tensor, gate: Tensor, *, chunk_size: int = 64, output_transition: bool = True
) -> tuple[Tensor, Tensor | None]:
    """S and M, where the tokens take a state to `M @ state + S`. The keys come decayed, and the gate in base 2."""
    batch, _, heads, width = key.shape
    S = u.new_zeros(batch, heads, width, u.shape[3], dtype=torch.float64)
    M = torch.eye(width).to(S)
    for decay, ks, ws, us in _chunks(chunk_size, gate, key, w, u):
        S, M = decay * S + ks.mT @ (us - ws @ S), decay * M - ks.mT @ (ws @ M)
    return S, M if output_transition else None


@torch.no_grad()
def kda_state_gradient_summary_from_prepared(
    query: Tensor,
    key: Tensor,
    w: Tensor,
    gate: Tensor,
    grad_output: Tensor,
    grad_value: Tensor,
    scale: float,
    *,
    chunk_size: int = 64,
) -> Tensor:
    """The gradient of the entering state, when the leaving one has none."""
    Z = key.new_zeros(len(key), *key.shape[2:], grad_output.shape[3], dtype=torch.float64)
    for decay, qs, ks, ws, do, local in reversed(_chunks(chunk_size, gate, query, key, w, grad_output, grad_value)):
        Z = decay * Z + scale * qs.mT @ do - ws.mT @ (local + ks @ Z)
    return Z


def apply_kda_state_summary(state_ext: Tensor, transition: Any, initial_state: Tensor | None) -> Tensor:
    return state_ext if initial_state is None else transition.double() @ initial_state.double() + state_ext


def apply_kda_state_gradient_summary(
    grad_state_ext: Tensor, transition: Any, grad_final_state: Tensor | None
) -> Tensor:
    if grad_final_state is None:
        return grad_state_ext
    return transition.double().mT @ grad_final_state.double() + grad_state_ext


def _gate_parameters(inputs: Call) -> Call:
    """Rates of 1 to 16 saturate the gate at both ends. The bias is low, so that some channels outlast a chunk."""
    return {"a_log": (1 + 15 * torch.special.ndtr(inputs["a_log"])).log(), "dt_bias": inputs["dt_bias"] - 2}


def _prepare_chunk(inputs: Call, everything: bool) -> Call:
    """What the operator is not told to activate comes activated."""
    call = {name: value for name, value in inputs.items() if everything or name != "initial_state"}
    key, gate, beta = call["key"], call["gate"], call["beta"]
    if not call.get("l2_norm"):
        call["key"] = normalize(key.float(), dim=3).to(key)
    if call.get("gate_logits"):
        call |= _gate_parameters(call) | {"lower_bound": None}
    else:
        rates = torch.logspace(-8, 3, gate.shape[3], base=2, device=gate.device)  # memories of many chunks, to none
        call = {name: value for name, value in call.items() if name not in ("a_log", "dt_bias", "lower_bound")}
        call["gate"] = (rates * logsigmoid(gate.float())).to(gate)
    if not call.get("beta_logits"):
        # Zeros, as masked tokens have, and values too small to divide by. The clamp makes some ones.
        factors = torch.tensor([1, 0, 1, 1, 1e-6, 1, 4, 1, 1e-30, 1, 1], device=beta.device)
        turns = torch.arange(beta.numel(), device=beta.device).view(beta.shape) % len(factors)
        call["beta"] = (beta.float().sigmoid() * factors[turns]).clamp(max=1).to(beta)
    return call


def _prepare_operator(inputs: Call, everything: bool) -> Call:
    call = {name: value for name, value in inputs.items() if everything or name != "initial_state"}
    call |= _gate_parameters(call)
    return call | ({"lower_bound": None, "safe_gate": False, "output_final_state": True} if everything else {})


def _prepare_summary(inputs: Call, everything: bool) -> Call:
    """Unit rows with their decays applied. `w` is as if the keys were orthogonal and beta small."""
    sums = [each.cumsum(1) for each in (logsigmoid(inputs["gate"]) / 16).split(inputs.get("chunk_size", 64), 1)]
    G, to_end = torch.cat(sums, 1), torch.cat([each[:, -1:] - each for each in sums], 1)
    k = normalize(inputs["key"].float(), dim=3)
    made = {"gate": G / math.log(2), "key": k * to_end.exp(), "w": k * G.exp() / 4}
    if "query" in inputs:
        made["query"] = normalize(inputs["query"].float(), dim=3) * G.exp()
    return inputs | {name: tensor.to(inputs[name]) for name, tensor in made.items()}


def _prepare_apply(inputs: Call, everything: bool) -> Call:
    return inputs | {"transition": inputs["transition"] / inputs["transition"].shape[-1] ** 0.5}


def _saturate(call: Call) -> Call:
    """A rate past the range of f32. Only a gate with a lower bound stays finite there."""
    return call if call.get("lower_bound", 0) is None else call | {"a_log": call["a_log"] + 100}


def _saturate_chunk(call: Call) -> Call:
    """The same for logits, under a lower bound. A log decay is made to wipe the state at every 23rd token."""
    if call.get("gate_logits"):
        return _saturate(call | {"lower_bound": -5.0})
    gate = call["gate"].clone()
    gate[:, 11::23] = -200
    return call | {"gate": gate}


HARD = {"fused_chunk_kda": {"saturated gates": _saturate}, "chunk_kda": {"saturated gates": _saturate_chunk}}
PREPARE = {
    "chunk_kda": _prepare_chunk,
    "chunk_kda_states": _prepare_chunk,
    "fused_chunk_kda": _prepare_operator,
    "kda_state_summary_forward_from_prepared": _prepare_summary,
    "kda_state_gradient_summary_from_prepared": _prepare_summary,
    "apply_kda_state_summary": _prepare_apply,
    "apply_kda_state_gradient_summary": _prepare_apply,
}
