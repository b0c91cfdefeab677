"""Float64 reference for Gated DeltaNet, and the random calls on which it is tried.

The operator is the recurrence, one token at a time. Its stages and summaries are the chunked form, which is worked out
on head-major tensors [B, HV, T, width]. There a gate or a beta has a width of 1.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad
from torch.utils.checkpoint import checkpoint

Call = dict[str, Any]
Maybe = Tensor | None
Results = tuple[Any, ...]
KEPT_EVERY = 64  # tokens between the states that autograd keeps, since all of them would not fit at real sizes


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """Head-major, with the heads of q and k repeated for their groups."""
    heads = max(each.shape[2] for each in tensors)
    wide = (each.double() if each.dim() == 4 else each.double()[..., None] for each in tensors)
    return [each.repeat_interleave(heads // each.shape[2], 2).transpose(1, 2) for each in wide]


def _by_token(chunks: Iterable[Tensor]) -> Tensor:
    return torch.cat(list(chunks), 2).transpose(1, 2).contiguous()


def _sequences(tokens: int, cu_seqlens: Maybe) -> list[tuple[slice, int, int]]:
    """State slots, first token and end. The rows of a batch go together."""
    if cu_seqlens is None:
        return [(slice(None), 0, tokens)]
    return [(slice(n, n + 1), *bounds) for n, bounds in enumerate(pairwise(cu_seqlens.tolist()))]


def _chunks(cu_seqlens: Maybe, size: int, *tensors: Tensor) -> Iterator[Results]:
    """For each chunk, its state slots and then its rows of each tensor."""
    wide = _by_head(*tensors)
    for slots, first, end in _sequences(tensors[0].shape[1], cu_seqlens):
        for start in range(first, end, size):
            yield slots, *(each[:, :, start : min(start + size, end)] for each in wide)


def _state(given: Maybe, k: Tensor, v: Tensor, cu_seqlens: Maybe) -> Tensor:
    if given is not None:
        return given.to(torch.float64, copy=True)
    count = len(k) if cu_seqlens is None else len(cu_seqlens) - 1
    return v.new_zeros(count, v.shape[2], k.shape[3], v.shape[3], dtype=torch.float64)


def _unit(x: Tensor) -> tuple[Tensor, Tensor]:
    factor = (x.double().square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return factor * x, factor


def _decays(G: Tensor) -> Tensor:
    """From column to row, and 0 above the diagonal."""
    return (G - G.mT).tril().exp().tril()


def _steps(state: Tensor, *rows: Tensor) -> tuple[Tensor, Tensor]:
    outputs = []
    for q, k, v, g, beta in zip(*(each.split(1, 2) for each in rows), strict=True):
        state = g.exp() * state
        state = state + k.mT * (beta * (v - k @ state))
        outputs.append(q @ state)
    return torch.cat(outputs, 2), state


def chunk_gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Maybe = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
    head_first: bool = False,
) -> tuple[Tensor, Maybe]:
    """Each token decays the state, moves what its key recalls towards its value, and then reads with its query."""
    if head_first:
        raise ValueError("head_first: tensors must be token-major")
    if use_qk_l2norm_in_kernel:
        q, k = _unit(q)[0], _unit(k)[0]
    entering, wide, outputs, leaving = _state(initial_state, k, v, cu_seqlens), _by_head(q, k, v, g, beta), [], []
    for slots, first, end in _sequences(q.shape[1], cu_seqlens):
        state = entering[slots]
        for start in range(first, end, KEPT_EVERY):
            rows = (each[:, :, start : min(start + KEPT_EVERY, end)] for each in wide)
            o, state = checkpoint(_steps, state, *rows, use_reentrant=False)
            outputs.append(o)
        leaving.append(state)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    return scale * _by_token(outputs), torch.cat(leaving) if output_final_state else None


def _w_and_u(k: Tensor, v: Tensor, g: Tensor, beta: Tensor, A: Tensor, cu_seqlens: Maybe, size: int) -> Results:
    w, u = [], []
    for _, keys, values, G, b, inverse in _chunks(cu_seqlens, size, k, v, g, beta, A):
        weights = inverse[..., : G.shape[2]] * b.mT
        w.append(weights @ (keys * G.exp()))
        u.append(weights @ values)
    return _by_token(w), _by_token(u)


@torch.no_grad()
def chunk_gated_delta_rule_fwd_prepare(
    k: Tensor, v: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Maybe = None, chunk_size: int = 64
) -> Results:
    """G, A, w, u."""
    sums, inverses = [], []
    for _, keys, decay, b in _chunks(cu_seqlens, chunk_size, k, g, beta):
        sums.append(decay.cumsum(2))
        identity = torch.eye(keys.shape[2]).to(keys)
        lower = (b * keys @ keys.mT * _decays(sums[-1])).tril(-1)
        inverse = torch.linalg.solve_triangular(identity + lower, identity, upper=False)
        inverses.append(pad(inverse, (0, chunk_size - len(identity))))
    G, A = _by_token(sums)[..., 0], _by_token(inverses)
    return G, A, *_w_and_u(k, v, G, beta, A, cu_seqlens, chunk_size)


@torch.no_grad()
def chunk_gated_delta_rule_fwd_apply_state(
    k: Tensor,
    g: Tensor,
    w: Tensor,
    u: Tensor,
    initial_state: Maybe,
    output_final_state: bool,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Results:
    """h, v_new, final_state."""
    state, h, v_new = _state(initial_state, k, u, cu_seqlens), [], []
    for slots, keys, G, ws, us in _chunks(cu_seqlens, chunk_size, k, g, w, u):
        h.append(state[slots].clone())
        v_new.append(us - ws @ h[-1])
        state[slots] = G[:, :, -1:].exp() * h[-1] + (keys * (G[:, :, -1:] - G).exp()).mT @ v_new[-1]
    return torch.stack(h, 1), _by_token(v_new), state if output_final_state else None


@torch.no_grad()
def chunk_gated_delta_rule_fwd_output(
    q: Tensor,
    k: Tensor,
    v_new: Tensor,
    h: Tensor,
    g: Tensor,
    scale: float,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Tensor:
    return scale * _by_token(
        G.exp() * qs @ h[:, n].double() + (qs @ ks.mT * _decays(G)) @ new
        for n, (_, qs, ks, new, G) in enumerate(_chunks(cu_seqlens, chunk_size, q, k, v_new, g))
    )


def chunk_gated_delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float,
    initial_state: Maybe,
    output_final_state: bool,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Results:
    """G, o, A, final_state."""
    layout = cu_seqlens, chunk_size
    G, A, w, u = chunk_gated_delta_rule_fwd_prepare(k, v, g, beta, *layout)
    h, v_new, final = chunk_gated_delta_rule_fwd_apply_state(k, G, w, u, initial_state, output_final_state, *layout)
    return G, chunk_gated_delta_rule_fwd_output(q, k, v_new, h, G, scale, *layout), A, final


@torch.no_grad()
def chunk_gated_delta_rule_bwd_prepare(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor,
    scale: float,
    initial_state: Maybe,
    do: Tensor,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Results:
    """w, h, v_new, dv_local."""
    layout = cu_seqlens, chunk_size
    w, u = _w_and_u(k, v, g, beta, A, *layout)
    h, v_new, _ = chunk_gated_delta_rule_fwd_apply_state(k, g, w, u, initial_state, False, *layout)
    local = _by_token((qs @ ks.mT * _decays(G)).mT @ dos for _, qs, ks, G, dos in _chunks(*layout, q, k, g, do))
    return w, h, v_new, scale * local


@torch.no_grad()
def chunk_gated_delta_rule_bwd_state(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    g: Tensor,
    initial_state: Maybe,
    dht: Maybe,
    do: Tensor,
    dv: Tensor,
    scale: float,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Results:
    """dh, dh0, du."""
    Z, dh, du = _state(dht, k, do, cu_seqlens), [], []
    for slots, qs, ks, ws, G, dos, local in reversed(list(_chunks(cu_seqlens, chunk_size, q, k, w, g, do, dv))):
        dh.append(Z[slots].clone())
        du.append(local + (G[:, :, -1:] - G).exp() * ks @ dh[-1])
        Z[slots] = G[:, :, -1:].exp() * dh[-1] + scale * (qs * G.exp()).mT @ dos - ws.mT @ du[-1]
    return torch.stack(dh[::-1], 1), None if initial_state is None else Z, _by_token(du[::-1])


def _finish(scale: float, h: Tensor, dh: Tensor, *rows: Tensor) -> tuple[Tensor, ...]:
    """One chunk's dq, dk, dv, dbeta and dg, for each value head."""
    q, k, v, G, beta, A, v_new, du, do = rows
    decays, last = _decays(G), G[:, :, -1:]
    X = A[..., : G.shape[2]].mT @ du
    dP, dL = scale * do @ v_new.mT * decays, -(X @ v_new.mT * decays).tril(-1)
    dq = scale * G.exp() * do @ h.mT + dP @ k
    # A key acts as a row, which reads what came before it, and as a column, which later rows and the state read.
    as_row, into_state = dL @ k - G.exp() * X @ h.mT, (last - G).exp() * v_new @ dh.mT
    as_column = into_state + dP.mT @ q + dL.mT @ (beta * k)
    dbeta = (X * v).sum(3, keepdim=True) + (as_row * k).sum(3, keepdim=True)
    dG = (q * dq + k * (beta * as_row - as_column)).sum(3, keepdim=True)
    dlast = last.exp() * (h * dh).sum((2, 3), keepdim=True) + (k * into_state).sum((2, 3), keepdim=True)
    return dq, beta * as_row + as_column, beta * X, dbeta, dG.flip(2).cumsum(2).flip(2) + dlast


@torch.no_grad()
def chunk_gated_delta_rule_bwd_finish(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor,
    w: Tensor,
    h: Tensor,
    v_new: Tensor,
    dv: Tensor,
    do: Tensor,
    dh: Tensor,
    scale: float,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Results:
    """dq, dk, dv, dbeta, dg."""
    chunks = _chunks(cu_seqlens, chunk_size, q, k, v, g, beta, A, v_new, dv, do)
    found = [_finish(scale, h[:, n].double(), dh[:, n].double(), *rows) for n, (_, *rows) in enumerate(chunks)]
    dq, dk, dv, dbeta, dg = map(_by_token, zip(*found, strict=True))
    return *(each.unflatten(2, (q.shape[2], -1)).sum(3) for each in (dq, dk)), dv, dbeta[..., 0], dg[..., 0]


def chunk_gated_delta_rule_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    A: Tensor,
    scale: float,
    initial_state: Maybe,
    do: Tensor,
    dht: Maybe,
    cu_seqlens: Maybe = None,
    chunk_size: int = 64,
) -> Results:
    """dq, dk, dv, dbeta, dg, dh0."""
    kept, layout = (q, k, v, g, beta, A), (cu_seqlens, chunk_size)
    w, h, v_new, local = chunk_gated_delta_rule_bwd_prepare(*kept, scale, initial_state, do, *layout)
    dh, dh0, du = chunk_gated_delta_rule_bwd_state(q, k, w, g, initial_state, dht, do, local, scale, *layout)
    return *chunk_gated_delta_rule_bwd_finish(*kept, w, h, v_new, du, do, dh, scale, *layout), dh0


@torch.no_grad()
def chunk_gated_delta_rule_fwd_prepare_saved(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """q_norm, k_norm, q_inv_norm, k_inv_norm, g_cumsum, A, w, u, scale."""
    (q, q_factor), (k, k_factor) = (_unit(x) if use_qk_l2norm_in_kernel else (x, x.new_empty(0)) for x in (q, k))
    prepared = chunk_gated_delta_rule_fwd_prepare(k, v, g, beta, cu_seqlens, chunk_size)
    return q, k, q_factor, k_factor, *prepared, q.shape[3] ** -0.5 if scale is None else scale


def chunk_gated_delta_rule_fwd_apply_state_saved(
    k_norm: Tensor,
    g_cumsum: Tensor,
    w: Tensor,
    u: Tensor,
    initial_state: Maybe = None,
    output_final_state: bool = True,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """h, v_new, final_state."""
    given = k_norm, g_cumsum, w, u, initial_state, output_final_state
    return chunk_gated_delta_rule_fwd_apply_state(*given, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_fwd_output_saved(
    q_norm: Tensor,
    k_norm: Tensor,
    g_cumsum: Tensor,
    h: Tensor,
    v_new: Tensor,
    scale: float,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Tensor:
    return chunk_gated_delta_rule_fwd_output(q_norm, k_norm, v_new, h, g_cumsum, scale, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_fwd_saved(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Maybe = None,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """o, final_state, q_norm, k_norm, q_inv_norm, k_inv_norm, g_cumsum, A, scale."""
    layout = chunk_size, cu_seqlens
    prepared = chunk_gated_delta_rule_fwd_prepare_saved(q, k, v, g, beta, scale, use_qk_l2norm_in_kernel, *layout)
    q, k, q_factor, k_factor, G, A, w, u, s = prepared
    h, v_new, final = chunk_gated_delta_rule_fwd_apply_state_saved(k, G, w, u, initial_state, True, *layout)
    o = chunk_gated_delta_rule_fwd_output_saved(q, k, G, h, v_new, s, *layout)
    return o, final, q, k, q_factor, k_factor, G, A, s


def chunk_gated_delta_rule_bwd_prepare_saved(
    q_norm: Tensor,
    k_norm: Tensor,
    v: Tensor,
    g_cumsum: Tensor,
    beta: Tensor,
    A: Tensor,
    initial_state: Maybe,
    grad_output: Tensor,
    scale: float,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """w, h, v_new, dv_local."""
    kept = q_norm, k_norm, v, g_cumsum, beta, A
    return chunk_gated_delta_rule_bwd_prepare(*kept, scale, initial_state, grad_output, cu_seqlens, chunk_size)


def chunk_gated_delta_rule_bwd_state_saved(
    q_norm: Tensor,
    k_norm: Tensor,
    g_cumsum: Tensor,
    w: Tensor,
    initial_state: Maybe,
    grad_final_state: Maybe,
    grad_output: Tensor,
    dv_local: Tensor,
    scale: float,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """dh, dh0, du."""
    given = q_norm, k_norm, w, g_cumsum, initial_state, grad_final_state, grad_output, dv_local
    return chunk_gated_delta_rule_bwd_state(*given, scale, cu_seqlens, chunk_size)


@torch.no_grad()
def _as_saved(found: Results, normalised: bool, *units: tuple[Tensor, Tensor]) -> Results:
    """Takes dq and dk back through the l2norm, and puts dg before dbeta."""
    dq, dk, dv, dbeta, dg, *rest = found
    if normalised:
        pairs = zip((dq, dk), units, strict=True)
        dq, dk = (gdn_l2norm_bwd(dy, *unit) for dy, unit in pairs)
    return dq, dk, dv, dg, dbeta, *rest


def chunk_gated_delta_rule_bwd_finish_saved(
    q: Tensor,
    k: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    v: Tensor,
    g_cumsum: Tensor,
    beta: Tensor,
    A: Tensor,
    w: Tensor,
    h: Tensor,
    v_new: Tensor,
    dv: Tensor,
    grad_output: Tensor,
    dh: Tensor,
    q_inv_norm: Tensor,
    k_inv_norm: Tensor,
    scale: float,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """dq, dk, dv, dg, dbeta."""
    kept = q_norm, k_norm, v, g_cumsum, beta, A
    found = chunk_gated_delta_rule_bwd_finish(*kept, w, h, v_new, dv, grad_output, dh, scale, cu_seqlens, chunk_size)
    return _as_saved(found, use_qk_l2norm_in_kernel, (q_norm, q_inv_norm), (k_norm, k_inv_norm))


def chunk_gated_delta_rule_bwd_saved(
    q: Tensor,
    k: Tensor,
    q_norm: Tensor,
    k_norm: Tensor,
    v: Tensor,
    g_cumsum: Tensor,
    beta: Tensor,
    A: Tensor,
    initial_state: Maybe,
    grad_output: Tensor,
    grad_final_state: Maybe,
    q_inv_norm: Tensor,
    k_inv_norm: Tensor,
    scale: float,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 64,
    cu_seqlens: Maybe = None,
) -> Results:
    """dq, dk, dv, dg, dbeta, dh0."""
    kept, layout = (q_norm, k_norm, v, g_cumsum, beta, A), (cu_seqlens, chunk_size)
    found = chunk_gated_delta_rule_bwd(*kept, scale, initial_state, grad_output, grad_final_state, *layout)
    return _as_saved(found, use_qk_l2norm_in_kernel, (q_norm, q_inv_norm), (k_norm, k_inv_norm))


def gdn_l2norm_fwd(x: Tensor, cu_seqlens: Maybe = None) -> Results:
    return _unit(x)


def gdn_l2norm_bwd(dy: Tensor, y: Tensor, inv_norm: Tensor, cu_seqlens: Maybe = None) -> Tensor:
    dy, y = dy.double(), y.double()
    return inv_norm * (dy - y * (dy * y).sum(3, keepdim=True))


def chunk_gated_delta_rule_state_summary_fwd(
    key: Tensor,
    w: Tensor,
    u: Tensor,
    g: Tensor,
    *,
    chunk_size: int = 64,
    block_size: int = 128,
    output_transition: bool = True,
) -> tuple[Tensor, Maybe]:
    """What the tokens make of a zero state, and what they make of the identity when they have no values."""
    scan = partial(chunk_gated_delta_rule_fwd_apply_state, key, g, w, output_final_state=True, chunk_size=chunk_size)
    identity = torch.eye(w.shape[3], device=w.device).repeat(len(w), w.shape[2], 1, 1)
    return scan(u, None)[2], scan(torch.zeros_like(w), identity)[2] if output_transition else None


def chunk_gated_delta_rule_state_gradient_summary_bwd(
    query: Tensor,
    key: Tensor,
    w: Tensor,
    g: Tensor,
    grad_output: Tensor,
    dv: Tensor,
    scale: float,
    *,
    chunk_size: int = 64,
) -> Tensor:
    """The gradient of the entering state, when the leaving one has none."""
    zero = _state(None, key, dv, None)
    return chunk_gated_delta_rule_bwd_state(query, key, w, g, zero, None, grad_output, dv, scale, None, chunk_size)[1]


def apply_gdn_state_summary(state_ext: Tensor, transition: Any, initial_state: Maybe) -> Tensor:
    return state_ext if initial_state is None else transition.double() @ initial_state.double() + state_ext


def apply_gdn_state_gradient_summary(grad_state_ext: Tensor, transition: Any, grad_final_state: Maybe) -> Tensor:
    if grad_final_state is None:
        return grad_state_ext
    return transition.double().mT @ grad_final_state.double() + grad_state_ext


def _prepare_operator(inputs: Call, everything: bool) -> Call:
    """Qwen3.5's training call, with a decay weak enough for the state to outlast a chunk."""
    unused = ("head_first",) if everything else ("head_first", "initial_state")
    call = {name: value for name, value in inputs.items() if name not in unused}
    return call | {"g": logsigmoid(call["g"]) / 16, "beta": call["beta"].sigmoid(), "use_qk_l2norm_in_kernel": True}


ALIASES = {"query": "q", "key": "k", "grad_output": "do"}


def _prepare_stage(meanings: dict[str, str], inputs: Call, everything: bool) -> Call:
    """Every argument comes from one forward and backward run, for which those that the stage lacks are made up."""
    names = {name: (ALIASES | meanings).get(name, name) for name in inputs if name != "head_first"}
    run = {meaning: inputs[name] for name, meaning in names.items()}
    k = run["k"]
    like = next(run[name] for name in ("v", "u", "v_new", "do") if name in run)
    q, v, do = run.get("q", torch.randn_like(k)), run.get("v", like), run.get("do", torch.randn_like(like))
    g = logsigmoid(run["G" if "G" in run else "g"]) / 16
    beta = run.get("beta", torch.randn_like(g)).sigmoid()
    h0, dht = (run.get(name) if everything else None for name in ("initial_state", "dht"))
    size, scale = run.get("chunk_size", 64), run.get("scale") or 0.125
    q, k = _unit(q)[0].to(q), _unit(k)[0].to(k)

    G, A, w, u = chunk_gated_delta_rule_fwd_prepare(k, v, g, beta, None, size)
    _, h, v_new, local = chunk_gated_delta_rule_bwd_prepare(q, k, v, G, beta, A, scale, h0, do, None, size)
    dh, _, du = chunk_gated_delta_rule_bwd_state(q, k, w, G, h0, dht, do, local, scale, None, size)
    run |= dict(q=q, k=k, g=g, beta=beta, initial_state=h0, dht=dht)
    run |= dict(G=G, A=A, w=w, u=u, h=h, v_new=v_new, dv_local=local, dh=dh, du=du)
    return {
        name: run[meaning].to(inputs[name]) if torch.is_tensor(run[meaning]) else run[meaning]
        for name, meaning in names.items()
    }


def _prepare_apply(inputs: Call, everything: bool) -> Call:
    return inputs | {"transition": inputs["transition"] / inputs["transition"].shape[-1] ** 0.5}


# What `g` and `dv` stand for in each stage.
STAGES = {
    **dict.fromkeys(("fwd_prepare", "fwd"), ("g", "")),
    **dict.fromkeys(("fwd_apply_state", "fwd_output", "bwd_prepare", "bwd", "state_summary_fwd"), ("G", "")),
    **dict.fromkeys(("bwd_state", "state_gradient_summary_bwd"), ("G", "dv_local")),
    "bwd_finish": ("G", "du"),
}
PREPARE = {
    "chunk_gated_delta_rule": _prepare_operator,
    **{
        f"chunk_gated_delta_rule_{name}": partial(_prepare_stage, {"g": g, "dv": dv})
        for name, (g, dv) in STAGES.items()
    },
    "apply_gdn_state_summary": _prepare_apply,
    "apply_gdn_state_gradient_summary": _prepare_apply,
}
