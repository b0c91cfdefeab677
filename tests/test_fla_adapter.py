"""flash-linear-attention's options, each against the recurrence or the convolution in float64."""

import inspect
from itertools import pairwise

import pytest
import torch
from calls import assert_close, exact, run, running_on, targets
from torch.nn.functional import conv1d, normalize, pad, silu, softplus

from cubeloom import generated
from cubeloom.adapters import fla

QUICK = ("1.2.0", 2)
BOUNDS = [0, 2, 45, 45, 70]
LOGITS = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "use_qk_l2norm_in_kernel": True}
OPTIONS = {"activated": {}, "logits": LOGITS | {"allow_neg_eigval": True, "state_v_first": True}}


def recurrence(q, k, v, g, beta, initial_state, A_log=None, dt_bias=None, **options):
    """The decay is for each head, or for each channel."""
    g = g.view(*beta.shape, -1)
    if options:
        g = -A_log.exp()[:, None] * softplus(g + dt_bias.view(g.shape[2:]))
        q, k, beta, initial_state = normalize(q, dim=3), normalize(k, dim=3), 2 * beta.sigmoid(), initial_state.mT
    outputs, states = [], []
    for state, (first, end) in zip(initial_state, pairwise(BOUNDS), strict=True):
        for t in range(first, end):
            state = state * g[0, t, :, :, None].exp()
            error = v[0, t] - (k[0, t, :, :, None] * state).sum(1)
            state = state + k[0, t, :, :, None] * (beta[0, t, :, None] * error)[:, None]
            outputs.append((q[0, t, :, :, None] * state).sum(1) * q.shape[3] ** -0.5)
        states.append(state.mT if options else state)
    return torch.stack(outputs)[None], torch.stack(states)


def delta_call(name, options, dtype, device):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 70, 1, 16), torch.randn(1, 70, 1, 16), torch.randn(1, 70, 2, 32)
    g, beta = torch.randn(1, 70, 2, *[16] * (name == "chunk_kda")), torch.randn(1, 70, 2)
    call = {"initial_state": torch.randn(4, 2, *((32, 16) if options else (16, 32)))}
    if options:
        call |= {"A_log": torch.randn(2) - 1, "dt_bias": torch.randn(g[0, 0].numel())}
    else:
        k, g, beta = normalize(k, dim=3), -g.abs() / 8, beta.sigmoid()
        beta[0, ::5], beta[0, 1::7] = 0.0, 1e-7
    call |= {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "g": g, "beta": beta}
    seeds = [torch.randn_like(v), torch.randn_like(call["initial_state"])]
    return {name: each.to(device) for name, each in call.items()}, [each.to(device) for each in seeds]


@pytest.mark.matrix
@targets(modes=[QUICK])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.parametrize("name", ["chunk_gated_delta_rule", "chunk_kda"])
def test_the_delta_rules(name, options, dtype, target):
    with running_on(target, generated.kda, "bf16") as device:
        call, seeds = delta_call(name, options, dtype, device)
        how = options | {
            "cu_seqlens": torch.tensor(BOUNDS, device=device),
            "output_final_state": True,
            "chunk_size": 32,
        }
        found = run(lambda **given: getattr(fla, name)(**given, **how), call, seeds)
        expected = exact(lambda **given: recurrence(**given, **options), call, seeds)
        assert_close(found, expected, 2e-2 if dtype == torch.bfloat16 else 3e-3)
        with torch.no_grad():
            o, _, states = getattr(fla, name)(**call, **how, return_intermediate_states=True)
    assert_close({"o": o}, {"o": expected["out.0"]})
    assert torch.equal(states[0, [0, 1, 3]], call["initial_state"][[0, 1, 3]].to(dtype)) and states.shape[1] == 4


def convolution(x, weight, bias, residual, initial_state, activation):
    outputs, states = [], []
    for state, (first, end) in zip(initial_state, pairwise(BOUNDS), strict=True):
        rows = torch.cat([state, x[0, first:end].T], 1)
        z = conv1d(rows, weight[:, None], bias, groups=len(weight))[:, 1:].T
        outputs.append(silu(z) if activation else z)
        states.append(rows[:, -weight.shape[1] :])
    return torch.cat(outputs)[None] + residual, torch.stack(states)


@targets(QUICK)
@pytest.mark.parametrize("activation", [None, "swish"])
def test_the_convolution_reads_a_slice_in_place(activation, target, monkeypatch):
    torch.manual_seed(0)
    shapes = {"x": (1, 70, 24), "weight": (24, 4), "bias": (24,), "residual": (1, 70, 24), "initial_state": (4, 24, 4)}
    launch, copied = generated.short_conv.launch, []

    def dense(tensor, *how, real=launch.dense, **more):
        copied.append((view := real(tensor, *how, **more)).data_ptr() != tensor.data_ptr())
        return view

    def ours(x, **given):
        inside = pad(x, (8, 40), value=torch.nan)[..., 8:32]
        return fla.causal_conv1d(inside, **given, output_final_state=True, activation=activation, cu_seqlens=bounds)

    monkeypatch.setattr(launch, "dense", dense)
    with running_on(target, generated.short_conv, "f32") as device:
        call, bounds = {name: torch.randn(shape).to(device) for name, shape in shapes.items()}, BOUNDS
        seeds = [torch.randn_like(call[name]) for name in ("x", "initial_state")]
        found = run(ours, call, seeds)
    assert_close(found, exact(lambda **given: convolution(**given, activation=activation), call, seeds))
    assert not any(copied[:2])


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


DELTA = [*[meta(1, 8, 2, 16)] * 3, meta(1, 8, 2), meta(1, 8, 2)]
CHANNELS = [*[meta(1, 8, 2, 16)] * 4, meta(1, 8, 2)]


@pytest.mark.parametrize(
    "function, tensors, option",
    [
        (fla.chunk_gated_delta_rule, DELTA, {"cp_context": object()}),
        (fla.chunk_gated_delta_rule, DELTA, {"head_first": True}),
        (fla.chunk_gated_delta_rule, DELTA, {"use_gate_in_kernel": True}),
        (fla.chunk_gated_delta_rule, DELTA, {"allow_neg_eigval": True}),
        (fla.chunk_kda, CHANNELS, {"return_intermediate_states": True}),
        (fla.chunk_kda, CHANNELS, {"safe_gate": True, "use_gate_in_kernel": True}),
        (fla.chunk_kda, CHANNELS, {"a_log": meta(2)}),
        (fla.causal_conv1d, [meta(1, 8, 4), meta(4, 3)], {"activation": "relu"}),
        (fla.causal_conv1d, [meta(1, 8, 4), meta(4, 3)], {"seq_idx": meta(1, 8)}),
        (fla.causal_conv1d, [meta(1, 8, 4), meta(4, 3)], {"initial_state": meta(1, 4, 2)}),
    ],
    ids=lambda each: next(iter(each)) if isinstance(each, dict) else "",
)
def test_what_is_not_honoured_raises(function, tensors, option):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=next(iter(option))):
        function(*tensors, **option)


@pytest.fixture
def library():
    pytest.importorskip("fla.backends")
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.ops import attnres, gated_delta_rule, kda

    return [gated_delta_rule.chunk_gated_delta_rule, kda.chunk_kda, attnres.fused_attnres, causal_conv1d]


def test_the_signatures_are_flas(library):
    for theirs in library:
        own, expected = (
            inspect.signature(each).parameters.values() for each in (getattr(fla, theirs.__name__), theirs)
        )
        named = [[(p.name, p.default) for p in each if p.kind is p.POSITIONAL_OR_KEYWORD] for each in (own, expected)]
        assert named[0] == named[1]


def test_flas_own_functions_run_ours_once_registered(library, monkeypatch):
    fla.register()
    seen, real = [], generated.chunk_kda
    monkeypatch.setattr(generated, "chunk_kda", lambda *given, **how: seen.append(1) or real(*given, **how))
    assert library[1](*CHANNELS)[0].shape == (1, 8, 2, 16) and len(seen) == 2
    assert library[0](*DELTA, output_final_state=True)[1].shape == (1, 2, 16, 16)
    with pytest.raises(ValueError, match="must be either 32 or 64 for KDA"):  # in fla's own words
        library[1](*CHANNELS, chunk_size=16)


@targets(QUICK, modes=[QUICK])
def test_flas_convolution_runs_ours_once_registered(library, target):
    fla.register()
    torch.manual_seed(0)
    shapes = {"x": (1, 70, 24), "weight": (24, 4), "bias": (24,), "residual": (1, 70, 24), "initial_state": (4, 24, 4)}
    with running_on(target, generated.short_conv, "f32") as device:
        call = {name: torch.randn(shape).to(device) for name, shape in shapes.items()}
        seeds = [torch.randn_like(call[name]) for name in ("x", "initial_state")]
        how = {"output_final_state": True, "activation": "silu", "cu_seqlens": torch.tensor(BOUNDS, device=device)}
        found, expected = (
            run(lambda f=f, **given: f(**given, **how), call, seeds) for f in (library[3], fla.causal_conv1d)
        )
    assert_close(found, expected)
    assert_close(found, exact(lambda **given: convolution(**given, activation="silu"), call, seeds))


@pytest.mark.parametrize("function", [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule])
def test_the_older_name_of_the_states_layout(function):
    q, v, g = (torch.empty(1, 2, 1, *width, device="meta") for width in ([16], [32], []))
    with pytest.warns(DeprecationWarning, match="state_v_first"):
        _, state = function(q, q, v, g=g, beta=g, output_final_state=True, transpose_state_layout=True)
    assert state.shape == (1, 1, 32, 16)
    with pytest.raises(ValueError, match="^transpose_state_layout: "):
        function(q, q, v, g=g, beta=g, state_v_first=True, transpose_state_layout=True)
