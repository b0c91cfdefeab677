"""The Gated DeltaNet operator against its recurrence, on the virtual Ascend core and on CUDA.

Each new combination of widths, chunk size, dtype, flags and optional tensors is compiled afresh. The quick tests keep
to two, both 16 by 32 with both states: a batch with unit keys, and packed sequences with the l2norm.
"""

from functools import partial

import pytest
import torch
from delta_calls import (
    GDN,
    LONG,
    assert_agree,
    assert_end_matches,
    assert_matches,
    assert_never_waits,
    assert_same_parameters,
    changed,
    coarse_type,
    edit,
    every_mode,
    exact,
    gdn_call,
    golden_call,
    head_major,
    in_halves,
    nan_heads,
    nan_margins,
    nan_sequence,
    one_back_end,
    resized,
    run,
    slack_for,
    strided,
    usual_type,
    widened,
    without,
)
from helpers import ROOT, needs_gpu

import cubeloom
from cubeloom import generated

GOLDEN = ["varlen_grouped_strong_decay", "dense_l2norm", "similar_keys"]
NARROW = ("q", "k", "v", "beta", "do")
packed = partial(gdn_call, l2norm=True)


def with_resets(call):
    """Tokens that wipe the state, among others that hardly decay it. exp(-G) would overflow after one of them."""
    call["g"][:, 5::23] = -200.0
    return call


def with_zero_rows(call):
    """Only its epsilon keeps the l2norm of these finite."""
    call["q"][:, 2] = call["k"][:, 3] = 0
    return call


CASES = {
    "one token": lambda **kw: gdn_call(1, batch=2, **kw),
    "one whole chunk": lambda **kw: gdn_call(64, **kw),
    "three chunks, the last of one row": lambda **kw: gdn_call(129, scale=0.7, **kw),
    "a batch with two groups of three": lambda **kw: gdn_call(19, batch=2, heads=(2, 6), **kw),
    "no decay": lambda **kw: gdn_call(decay=(0, 0), **kw),
    "strong decay": lambda **kw: gdn_call(decay=(4, 8), **kw),
    "decay that leaves nothing": lambda **kw: gdn_call(decay=(100, 1000), **kw),
    "resets": lambda **kw: with_resets(gdn_call(**kw)),
    "similar keys": lambda **kw: gdn_call(100, similar=True, **kw),
    "beta of 0 and 1": lambda **kw: (call := gdn_call(**kw)) | {"beta": call["beta"].round()},
    "no cotangent for the state": lambda **kw: without(gdn_call(**kw), "dht"),
    "no cotangent for the output": lambda **kw: without(gdn_call(12, **kw), "do"),
    "a cotangent with strides of 0": lambda **kw: (
        (call := gdn_call(20, **kw)) | {"do": call["do"][0, 0, 0, 0].expand_as(call["do"])}
    ),
    "strided elements": lambda **kw: strided(gdn_call(20, heads=(1, 2), **kw)),
    "head-major memory": lambda **kw: head_major(gdn_call(20, heads=(2, 2), **kw)),
    "NaN in the next head": lambda **kw: nan_heads(gdn_call(20, heads=(2, 2), **kw)),
    "packed": lambda **kw: packed([65, 1, 64, 7], **kw),
    "packed, empty sequences": lambda **kw: packed([0, 9, 0, 0, 20, 0], heads=(1, 2), **kw),
    "packed, NaN in the next sequence": lambda **kw: nan_sequence(packed([5, 9, 20], **kw), 1),
    "packed, rows of zeros": lambda **kw: with_zero_rows(packed([20], **kw)),
}
# The combinations that the quick tests leave out. A dtype of None is the coarsest that the target has.
SLOW_CASES = {
    "chunks of 16, no final state": ("f32", dict(tokens=37, batch=2, dims=(100, 60), chunk_size=16, final=False)),
    "chunks of 32, no initial state": ("f16", dict(tokens=[33, 0, 40], dims=(24, 7), chunk_size=32, initial=False)),
    "similar keys in f32": ("f32", dict(tokens=130, similar=True)),
    "strong decay in f32": ("f32", dict(decay=(2, 4))),
    "128 wide, no states": (None, dict(dims=(128, 128), l2norm=True, initial=False, final=False)),
    "256 wide": (None, dict(dims=(256, 256), l2norm=True)),
}


@pytest.mark.parametrize("case", GOLDEN)
def test_reference_matches_golden(golden, case):
    call, expected = golden_call(golden / GDN.name / f"{case}.npz", NARROW, "f32")
    assert_agree(call, exact(GDN, call), expected, (3e-6, 3e-6))


@one_back_end
@pytest.mark.parametrize("case", [GOLDEN[0], *(pytest.param(case, marks=pytest.mark.matrix) for case in GOLDEN[1:])])
def test_golden(golden, case, target):
    dtype = usual_type(target)
    with GDN.on(target, dtype) as device:
        assert_matches(GDN, *golden_call(golden / GDN.name / f"{case}.npz", NARROW, dtype, device))


@one_back_end
@pytest.mark.parametrize("case", CASES)
def test_case(case, target):
    dtype = usual_type(target)
    with GDN.on(target, dtype) as device:
        assert_matches(GDN, CASES[case](dtype=dtype, device=device), slack=slack_for(case))


@one_back_end
def test_two_halves_make_the_whole(target):
    with GDN.on(target, "f16") as device:
        assert_matches(GDN, gdn_call(100, device=device), function=in_halves(GDN, 30))


@pytest.mark.matrix
@one_back_end
@pytest.mark.parametrize("case", SLOW_CASES)
def test_other_combination(case, target):
    dtype, options = SLOW_CASES[case]
    dtype = dtype or coarse_type(target)
    with GDN.on(target, dtype) as device:
        assert_matches(GDN, nan_margins(gdn_call(dtype=dtype, device=device, **options)), slack=slack_for(case))


@pytest.mark.matrix
@every_mode
def test_broad_case(target):
    dtype = coarse_type(target)
    with GDN.on(target, dtype) as device:
        broad = partial(packed, dims=(60, 100), index=torch.int64, wide_beta=True, dtype=dtype, device=device)
        assert_matches(GDN, nan_margins(broad([70, 0, 17], heads=(1, 3))))
        assert_matches(GDN, nan_heads(broad([66], heads=(2, 2), decay=(4, 8))))


SHARED = {
    "weak decay": dict(tokens=4100, decay=(0, 0.001)),
    "similar keys, no states": dict(tokens=4096, similar=True, initial=False, final=False),
    "packed, with shares that are empty": dict(tokens=[3900, 0, 200], l2norm=True, decay=(0, 0.001)),
}


@pytest.mark.matrix
@every_mode
@pytest.mark.parametrize("case", SHARED)
def test_a_long_sequence_is_shared_among_idle_cores(case, target, monkeypatch):
    dtype, launches = coarse_type(target), generated.gated_delta.launch
    options = dict(SHARED[case])
    if target == "cuda":  # it takes longer sequences to share
        options["tokens"] = [4 * n for n in lengths] if isinstance(lengths := options["tokens"], list) else 4 * lengths
    monkeypatch.setattr(generated.device.Device, "cores_for_each", lambda *_, **__: 13 if target == "cuda" else 7)
    monkeypatch.setattr(launches, "scan", None)
    monkeypatch.setattr(launches, "scan_back", None)
    with GDN.on(target, dtype) as device:
        assert_matches(GDN, gdn_call(dtype=dtype, device=device, **options), slack=slack_for(case))


def test_shares_mean_the_same_as_one_scan():
    call = gdn_call(4100, dtype="f32", decay=(0, 0.001))
    shared, whole = (
        run(cubeloom.evaluate(ROOT / "specs/gated_delta", cores=n).chunk_gated_delta_rule, widened(call))
        for n in (7, 1)
    )
    assert not torch.equal(shared["out.0"], whole["out.0"])
    torch.testing.assert_close(shared, whole, rtol=1e-9, atol=1e-9)


def test_parameters():
    assert_same_parameters(GDN.references, GDN.name)


# Whether the call is packed, a change to it, and the arguments that the message may begin with.
ERRORS = {
    "k in another dtype": (False, edit("k", torch.Tensor.bfloat16), "k"),
    "v in another dtype": (False, edit("v", torch.Tensor.float), "v"),
    "beta of rank 2": (False, edit("beta", lambda beta: beta[..., 0]), "beta"),
    "beta of rank 4": (False, edit("beta", lambda beta: beta[..., None]), "beta"),
    "q of rank 3": (False, edit("q", lambda q: q[:, :, 0]), "q|k"),
    "a gate for each channel": (False, edit("g", lambda g: g[..., None].expand(-1, -1, -1, 16)), "g"),
    "k of another width": (False, resized(3, 8, "k"), "k"),
    "k with the heads of v": (False, resized(2, 4, "k"), "k"),
    "v of another length": (False, resized(1, 4, "v"), "v"),
    "g of another batch": (False, resized(0, 1, "g"), "g"),
    "g with the heads of q": (False, resized(2, 2, "g"), "g"),
    "beta with the heads of q": (False, resized(2, 2, "beta"), "beta"),
    "uneven groups": (False, resized(2, 3, "q", "k"), "q|v"),
    "keys too wide": (False, lambda call: resized(3, 257, "q", "k")(call) | {"initial_state": None}, "q|k"),
    "values too wide": (False, lambda call: resized(3, 257, "v")(call) | {"initial_state": None}, "v"),
    "a transposed state": (False, edit("initial_state", lambda state: state.mT), "initial_state"),
    "a state for another batch": (False, resized(0, 3, "initial_state"), "initial_state"),
    "a packed batch": (False, {"cu_seqlens": torch.tensor([0, 2, 5], dtype=torch.int32)}, "cu_seqlens|q"),
    "one state for two sequences": (True, resized(0, 1, "initial_state"), "initial_state|cu_seqlens"),
    "cu_seqlens of rank 2": (True, edit("cu_seqlens", lambda bounds: bounds[None]), "cu_seqlens"),
    "chunks of 48": (False, {"chunk_size": 48}, "chunk_size"),
    "chunks of 128": (False, {"chunk_size": 128}, "chunk_size"),
    "head_first": (False, {"head_first": True}, "head_first"),
}


@pytest.mark.parametrize("case", ERRORS)
def test_bad_argument_is_named(case):
    is_packed, change, names = ERRORS[case]
    call = gdn_call([2, 3], heads=(2, 4)) if is_packed else gdn_call(5, batch=2, heads=(2, 4))
    with pytest.raises(ValueError, match=rf"^({names})\b"):
        GDN.ours(**changed(call, change))


qwen = partial(gdn_call, dims=(128, 128), l2norm=True, dtype="bf16", device="cuda")


@needs_gpu
@pytest.mark.parametrize("value_heads", [16, 32, 48, 64])
def test_qwen_shape(value_heads):
    call = qwen(1000, heads=(16, value_heads), initial=False, final=False)
    rates = torch.logspace(-1, 2, value_heads, device="cuda")  # heads differ widely in how long they remember
    assert_matches(GDN, call | {"g": call["g"] * rates})


@needs_gpu
def test_qwen_shape_packed():
    assert_matches(GDN, qwen([300, 0, 1, 513, 128], heads=(16, 48)))


@needs_gpu
@pytest.mark.parametrize("tokens", [200, [70, 0, 130]], ids=str)
def test_never_waits_for_the_gpu(tokens):
    assert_never_waits(GDN, qwen(tokens, heads=(2, 4)))


@needs_gpu
def test_offsets_past_32_bits():
    assert_end_matches(GDN, qwen(**LONG))


@pytest.mark.matrix
@pytest.mark.toolchain
def test_what_a_packed_call_saves_is_written_whole():
    call = gdn_call([7, 0, 33])
    q, k, v, g, beta = (call[name].requires_grad_() for name in GDN.activations)
    arguments = (q, k, v, g, beta, 0.25, call["initial_state"], True, False, call["cu_seqlens"], 64, False)
    assert all(each.isfinite().all() for each in torch.ops.cubeloom.chunk_gated_delta_rule(*arguments))
