"""The state summaries of Gated DeltaNet and Kimi Delta Attention, and the functions that apply them.

The quick tests keep to one combination for each family, 16 by 32 in chunks of 64. Where they run an operator, it is in
a combination of that operator's own quick tests.
"""

import math
from functools import partial

import pytest
import torch
from calls import each_tensor
from delta_calls import (
    GDN,
    KDA,
    LIMITS,
    assert_agree,
    assert_same_parameters,
    assert_unchanged,
    assert_within,
    changed,
    coarse_type,
    edit,
    every_mode,
    exact,
    gdn_call,
    golden_call,
    kda_call,
    nan_margins,
    one_back_end,
    part,
    resized,
    run,
    strided,
    usual_type,
    widened,
)
from torch.nn.functional import softplus

from cubeloom import generated

# The summary of the state and that of its gradient, and then the function that applies each.
NAMES = {
    GDN: (
        "chunk_gated_delta_rule_state_summary_fwd",
        "chunk_gated_delta_rule_state_gradient_summary_bwd",
        "apply_gdn_state_summary",
        "apply_gdn_state_gradient_summary",
    ),
    KDA: (
        "kda_state_summary_forward_from_prepared",
        "kda_state_gradient_summary_from_prepared",
        "apply_kda_state_summary",
        "apply_kda_state_gradient_summary",
    ),
}
CALLS = {GDN: gdn_call, KDA: partial(kda_call, lower_bound=None, safe_gate=False)}
STRONG = {GDN: {"decay": (4, 8)}, KDA: {"bias": (-6, 8)}}
GOLDEN = ["tail_strong_decay", "full_chunks"]
NARROW = ("query", "key", "w", "u", "grad_output", "dv", "grad_value")
both_families = pytest.mark.parametrize("operator", NAMES, ids=lambda operator: operator.family)


def gdn_prepared(call, scale, size):
    q, k, v, g, beta = (call[name] for name in GDN.activations)
    G, A, w, u = GDN.references.chunk_gated_delta_rule_fwd_prepare(k, v, g, beta, None, size)
    *_, dv = GDN.references.chunk_gated_delta_rule_bwd_prepare(q, k, v, G, beta, A, scale, None, call["do"], None, size)
    shared = {"key": k, "w": w, "g": G}
    return shared | {"u": u}, shared | {"query": q, "dv": dv}


def kda_prepared(call, scale, size):
    """The chunked form up to the scans, for the softplus gate."""
    heads = len(call["a_log"])
    q, k = (x * (x.square().sum(3, keepdim=True) + 1e-6).rsqrt() for x in (call["query"], call["key"]))
    q, k = (x.repeat_interleave(heads // x.shape[2], 2) for x in (q, k))
    g = -call["a_log"].exp()[:, None] * softplus(call["gate"] + call["dt_bias"].view(heads, -1))
    tensors, chunks = (q, k, call["value"], g, call["beta"].sigmoid()[..., None], call["do"]), []
    for q, k, v, g, beta, do in zip(*(each.transpose(1, 2).split(size, 2) for each in tensors), strict=True):
        G = g.cumsum(2)
        seen = k[:, :, None] * (G[:, :, :, None] - G[:, :, None]).clamp(max=0).exp()
        P, L = (torch.einsum("bhic,bhijc->bhij", rows, seen).tril() for rows in (scale * q, beta * k))
        solve = partial(torch.linalg.solve_triangular, L, upper=False, unitriangular=True)
        decayed = q * G.exp(), k * (G[:, :, -1:] - G).exp()
        chunks.append((*decayed, solve(beta * k * G.exp()), solve(beta * v), G / math.log(2), P.mT @ do))
    query, key, w, u, gate, dv = (torch.cat(each, 2).transpose(1, 2) for each in zip(*chunks, strict=True))
    shared = {"key": key, "w": w, "gate": gate}
    return shared | {"u": u}, shared | {"query": query, "grad_value": dv}


def prepared(operator, call, size=64):
    """The arguments of the two summaries for an operator's call, in the dtypes that go with it."""
    io, scale = call["do"].dtype, call[operator.activations[0]].shape[3] ** -0.5
    forward, backward = (gdn_prepared if operator is GDN else kda_prepared)(widened(call), scale, size)
    types = dict.fromkeys(NARROW, io) | dict.fromkeys(("g", "gate"), torch.promote_types(io, torch.float32))
    forward, backward = (
        {name: tensor.to(types[name]).contiguous() for name, tensor in each.items()} | {"chunk_size": size}
        for each in (forward, backward | {"grad_output": call["do"]})
    )
    return forward, backward | {"scale": scale}


def results(module, name, call):
    returned = getattr(module, name)(**call)
    assert isinstance(returned, tuple) == ("u" in call)
    return {f"out.{index}": each for index, each in enumerate(returned if "u" in call else [returned])}


def assert_summary(operator, name, call, expected=None):
    """A transition is applied beside others of order 1, so one that has decayed to nothing need not be exact."""
    before = each_tensor(torch.clone, call)
    actual, expected = results(generated, name, call), expected or results(operator.references, name, call)
    assert_unchanged(call, before)
    assert actual.keys() == expected.keys()
    for key, found in actual.items():
        if expected[key] is None:
            assert found is None
            continue
        assert found.dtype == torch.float32 and found.is_contiguous() and not found.requires_grad, key
        assert_within(f"{key} of {name}", found, expected[key], LIMITS[call["key"].dtype][0], floor=1e-3)


def assert_summaries(operator, call, size=64, change=dict):
    for name, arguments in zip(NAMES[operator], prepared(operator, call, size), strict=False):
        assert_summary(operator, name, change(arguments))


def through_summaries(module, operator, call, cut):
    """As on two ranks: each half learns its entering state, and the cotangent of its leaving one, from summaries."""
    summarise, summarise_gradient, apply, apply_gradient = (getattr(module, name) for name in NAMES[operator])
    halves = part(call, 0, cut), part(call, cut, None)
    arguments = [prepared(operator, half) for half in halves]
    (S1, M1), (S2, M2) = (summarise(**forward) for forward, _ in arguments)
    G1, G2 = (summarise_gradient(**backward) for _, backward in arguments)
    state, cotangent = apply(S1, M1, call["initial_state"]), apply_gradient(G2, M2, call["dht"])

    function = getattr(module, operator.name)
    first, second = run(function, halves[0] | {"dht": cotangent}), run(function, halves[1] | {"initial_state": state})
    found = {"out.1": apply(S2, M2, state), "grad.initial_state": apply_gradient(G1, M1, cotangent)}
    for key in first.keys() - found.keys():
        found[key] = first[key] + second[key] if first[key].dim() == 1 else torch.cat([first[key], second[key]], 1)
    return found


@both_families
@pytest.mark.parametrize("case", GOLDEN)
def test_reference_matches_golden(golden, case, operator):
    for name in NAMES[operator][:2]:
        call, expected = golden_call(golden / name / f"{case}.npz", NARROW, "f32")
        for key, found in results(operator.references, name, call).items():
            assert_within(f"{key} of {name}", found, expected[key], 3e-6)


@both_families
def test_reference_halves_make_the_whole(operator):
    call = widened(CALLS[operator](140, batch=2, heads=(1, 3)))
    assert_agree(call, through_summaries(operator.references, operator, call, 70), exact(operator, call), (1e-9, 1e-9))


@one_back_end
@both_families
@pytest.mark.parametrize("case", [GOLDEN[0], pytest.param(GOLDEN[1], marks=pytest.mark.matrix)])
def test_golden(golden, case, operator, target):
    dtype = usual_type(target)
    with operator.on(target, dtype) as device:
        for name in NAMES[operator][:2]:
            assert_summary(operator, name, *golden_call(golden / name / f"{case}.npz", NARROW, dtype, device))


def needing_gradients(arguments):
    return each_tensor(torch.Tensor.requires_grad_, arguments)


# How the operator's call is drawn, and what is then done to the summaries' arguments.
CASES = {
    "one token that needs gradients": (dict(tokens=1, batch=2), needing_gradients),
    "one whole chunk": (dict(tokens=64), dict),
    "three chunks, the last of one row": (dict(tokens=129), dict),
    "two groups of three, strided": (dict(tokens=19, heads=(2, 6)), strided),
}


@one_back_end
@both_families
@pytest.mark.parametrize("case", CASES)
def test_case(case, operator, target):
    (options, change), dtype = CASES[case], usual_type(target)
    with operator.on(target, dtype) as device:
        assert_summaries(operator, CALLS[operator](dtype=dtype, device=device, **options), change=change)


@one_back_end
@both_families
def test_strong_decay(operator, target):
    with operator.on(target, "f16") as device:
        assert_summaries(operator, CALLS[operator](device=device, **STRONG[operator]))


@one_back_end
def test_kda_reads_only_the_last_gate_of_a_chunk(target):
    def keep_last_rows(arguments):
        arguments["gate"][:, :63] = arguments["gate"][:, 64:69] = torch.nan
        return arguments

    with KDA.on(target, "f16") as device:
        assert_summaries(KDA, CALLS[KDA](70, device=device), change=keep_last_rows)


@one_back_end
def test_block_size_changes_nothing(target):
    with GDN.on(target, "f16") as device:
        forward, _ = prepared(GDN, gdn_call(device=device))
        assert_summary(GDN, NAMES[GDN][0], forward | {"block_size": 64})


@one_back_end
@both_families
def test_two_halves_make_the_whole(operator, target):
    with operator.on(target, "f16") as device:
        call = CALLS[operator](100, device=device)
        assert_agree(call, through_summaries(generated, operator, call, 30), exact(operator, call))


@pytest.mark.matrix
@one_back_end
@both_families
def test_chunks_of_16_in_f32_without_the_transition(operator, target):
    with operator.on(target, "f32") as device:
        forward, backward = prepared(operator, CALLS[operator](37, dims=(100, 60), dtype="f32", device=device), 16)
        assert_summary(operator, NAMES[operator][0], forward | {"output_transition": False})
        assert_summary(operator, NAMES[operator][1], backward)


@pytest.mark.matrix
@one_back_end
@both_families
def test_chunks_of_32_at_the_greatest_widths(operator, target):
    dtype = coarse_type(target)
    with operator.on(target, dtype) as device:
        assert_summaries(operator, CALLS[operator](dims=(256, 256), dtype=dtype, device=device), 32)


@pytest.mark.matrix
@every_mode
@both_families
def test_broad_case(operator, target):
    dtype = coarse_type(target)
    with operator.on(target, dtype) as device:
        call = CALLS[operator](70, batch=2, heads=(1, 3), dims=(60, 100), dtype=dtype, device=device)
        assert_summaries(operator, call, change=nan_margins)


@one_back_end
@both_families
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_apply(dtype, operator, target):
    generator = torch.Generator().manual_seed(0)
    with operator.on(target, "f32") as device:
        summary, M, state = (torch.randn(2, 3, 16, width, generator=generator).to(device) for width in (32, 16, 32))
        for name, matrix in zip(NAMES[operator][2:], (M, M.mT), strict=True):
            found = getattr(generated, name)(summary, M, state.to(dtype))
            assert found.dtype == torch.float32
            assert_within(name, found, matrix.double() @ state.to(dtype).double() + summary, 1e-5)


@both_families
@pytest.mark.parametrize(
    "transition", [None, torch.empty(0), torch.full((1, 2, 4, 4), torch.nan)], ids=["None", "empty", "NaN"]
)
def test_apply_to_no_state(transition, operator):
    summary = torch.ones(1, 2, 4, 8)
    for name in NAMES[operator][2:]:
        assert getattr(generated, name)(summary, transition, None) is summary


@both_families
def test_parameters(operator):
    for name in NAMES[operator]:
        assert_same_parameters(operator.references, name)


def of_gate(function):
    return lambda call: {name: function(call[name]) for name in ("g", "gate") if name in call}


# An argument that the function must have, a change, and the arguments that the message may begin with.
ERRORS = {
    "chunks of 48": ("key", {"chunk_size": 48}, "chunk_size"),
    "key of rank 3": ("key", edit("key", lambda key: key[:, :, 0]), "key"),
    "a gate of one more rank": ("key", of_gate(lambda gate: gate[..., None]), "g|gate"),
    "a gate of another length": ("key", of_gate(lambda gate: gate[:, 1:]), "g|gate"),
    "w of another width": ("key", resized(3, 8, "w"), "w"),
    "no tokens": ("key", resized(1, 0, *NARROW, "g", "gate"), "query|key"),
    "u of another batch": ("u", resized(0, 3, "u"), "u"),
    "key unlike query": ("query", resized(3, 8, "key"), "key"),
    "grad_output of another length": ("query", resized(1, 4, "grad_output"), "grad_output"),
    "local gradients of another width": ("query", resized(3, 8, "dv", "grad_value"), "dv|grad_value"),
}


@both_families
@pytest.mark.parametrize("case", ERRORS)
def test_bad_argument_is_named(case, operator):
    needed, change, names = ERRORS[case]
    for name, call in zip(NAMES[operator], prepared(operator, CALLS[operator](5, batch=2, heads=(2, 4))), strict=False):
        if needed in call:
            with pytest.raises(ValueError, match=rf"^({names})\b"):
                getattr(generated, name)(**changed(call, change))


@pytest.mark.parametrize("size", [32, 256])
def test_bad_block_size_is_named(size):
    forward, _ = prepared(GDN, gdn_call(5))
    with pytest.raises(ValueError, match=r"^block_size\b"):
        generated.chunk_gated_delta_rule_state_summary_fwd(**forward, block_size=size)
