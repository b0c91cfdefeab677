"""The Kimi Delta Attention operator against its recurrence, on the virtual Ascend core and on CUDA.

Each new combination of widths, chunk size, dtype, flags and optional tensors is compiled afresh. The quick tests keep
to two, both with both states: a batch with the softplus gate, and packed sequences with the bounded, safe gate.
"""

from functools import partial

import pytest
import torch
from delta_calls import (
    KDA,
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
    golden_call,
    head_major,
    in_halves,
    kda_call,
    nan_heads,
    nan_margins,
    nan_sequence,
    one_back_end,
    resized,
    slack_for,
    strided,
    usual_type,
    without,
)
from helpers import needs_gpu

GOLDEN = ["varlen_state", "dense", "grouped_strong_decay"]
NARROW = (*KDA.activations, "do")
SOFTPLUS = {"lower_bound": None, "safe_gate": False}
SATURATED = {"rates": (8, 16), "bias": (-1, 1), "spread": 1.0, "heads": (1, 2)}
# Every bounded gate is near its bound, and every softplus gate near -5, but both still have a slope.
STRONG = {"rates": (1, 1.2), "bias": (4, 5), "heads": (1, 2)}
softplus = partial(kda_call, **SOFTPLUS)
packed = partial(kda_call, dims=(16, 16))


def with_resets(call):
    """Logits whose exponential overflows, at both ends, in every other channel."""
    call["gate"][:, 5::23, :, ::2], call["gate"][:, 9::23, :, ::2] = 150.0, -150.0
    return call


def reshaped(call):
    heads = len(call["a_log"])
    return call | {"a_log": call["a_log"].view(1, 1, heads, 1), "dt_bias": call["dt_bias"].view(heads, -1)}


CASES = {
    "one token": lambda **kw: softplus(1, batch=2, **kw),
    "one whole chunk": lambda **kw: softplus(64, **kw),
    "three chunks, the last of one row": lambda **kw: softplus(129, scale=0.7, **kw),
    "a batch with two groups of three": lambda **kw: softplus(19, batch=2, heads=(2, 6), **kw),
    "saturated": lambda **kw: softplus(**SATURATED, **kw),
    "strong decay": lambda **kw: softplus(**STRONG, **kw),
    "resets": lambda **kw: with_resets(softplus(**kw)),
    "similar keys": lambda **kw: softplus(100, similar=True, **kw),
    "saturated beta": lambda **kw: (call := softplus(**kw)) | {"beta": 50 * call["beta"]},
    "no cotangent for the state": lambda **kw: without(softplus(**kw), "dht"),
    "no cotangent for the output": lambda **kw: without(softplus(12, **kw), "do"),
    "parameters of other ranks": lambda **kw: reshaped(softplus(20, heads=(1, 2), **kw)),
    "strided elements": lambda **kw: strided(softplus(20, heads=(1, 2), **kw)),
    "head-major memory": lambda **kw: head_major(softplus(20, heads=(2, 2), **kw)),
    "NaN in the next head": lambda **kw: nan_heads(softplus(20, heads=(2, 2), **kw)),
    "packed": lambda **kw: packed([65, 1, 64, 7], **kw),
    "packed, empty sequences": lambda **kw: packed([0, 9, 0, 0, 20, 0], heads=(1, 2), **kw),
    "packed, NaN in the next sequence": lambda **kw: nan_sequence(packed([5, 9, 20], **kw), 1),
    "packed, saturated": lambda **kw: packed([70], **SATURATED, **kw),
    "packed, resets": lambda **kw: with_resets(packed([70], **kw)),
    "packed, similar keys": lambda **kw: packed([100], similar=True, **kw),
    # The last rows of these fall before, on and after the middle of a block of 16.
    "packed, strong decay": lambda **kw: packed([67, 25, 47], **STRONG, **kw),
    "packed, every gate at the bound": lambda **kw: packed([70], rates=(16, 16), bias=(8, 9), **kw),
    "packed, every gate at 0": lambda **kw: packed([70], rates=(16, 16), bias=(-9, -8), **kw),
}
# The combinations that the quick tests leave out. A dtype of None is the coarsest that the target has.
SLOW_CASES = {
    "chunks of 16, no final state": ("f32", dict(tokens=37, batch=2, dims=(100, 60), chunk_size=16, final=False)),
    "chunks of 32, no initial state": (
        "f16",
        dict(tokens=[33, 0, 40], dims=(24, 7), chunk_size=32, initial=False, **SOFTPLUS),
    ),
    "similar keys in f32": ("f32", dict(tokens=130, similar=True)),
    "saturated in f32": ("f32", SATURATED),
    "the usual bound without safe_gate": ("f16", dict(safe_gate=False)),
    "a bound of -30": ("f16", dict(safe_gate=False, lower_bound=-30.0, **SATURATED)),
    "128 wide, no states": (None, dict(dims=(128, 128), heads=(1, 2), initial=False, final=False)),
    "200 wide, packed": ("f32", dict(tokens=[33, 0, 40], dims=(200, 24), chunk_size=32, **SOFTPLUS)),
    "256 wide": (None, dict(dims=(256, 256), heads=(1, 2))),
}


@pytest.mark.parametrize("case", GOLDEN)
def test_reference_matches_golden(golden, case):
    call, expected = golden_call(golden / KDA.name / f"{case}.npz", NARROW, "f32")
    assert_agree(call, exact(KDA, call), expected, (3e-6, 3e-6))


@one_back_end
@pytest.mark.parametrize("case", [GOLDEN[0], *(pytest.param(case, marks=pytest.mark.matrix) for case in GOLDEN[1:])])
def test_golden(golden, case, target):
    dtype = usual_type(target)
    with KDA.on(target, dtype) as device:
        assert_matches(KDA, *golden_call(golden / KDA.name / f"{case}.npz", NARROW, dtype, device))


@one_back_end
@pytest.mark.parametrize("case", CASES)
def test_case(case, target):
    dtype = usual_type(target)
    with KDA.on(target, dtype) as device:
        assert_matches(KDA, CASES[case](dtype=dtype, device=device), slack=slack_for(case))


@one_back_end
def test_two_halves_make_the_whole(target):
    with KDA.on(target, "f16") as device:
        assert_matches(KDA, softplus(100, device=device), function=in_halves(KDA, 30))


@pytest.mark.matrix
@one_back_end
@pytest.mark.parametrize("case", SLOW_CASES)
def test_other_combination(case, target):
    dtype, options = SLOW_CASES[case]
    dtype = dtype or coarse_type(target)
    with KDA.on(target, dtype) as device:
        assert_matches(KDA, nan_margins(kda_call(dtype=dtype, device=device, **options)), slack=slack_for(case))


@pytest.mark.matrix
@every_mode
def test_broad_case(target):
    """Each back end gets both gates: one in each of its modes."""
    dtype, gate = coarse_type(target), SOFTPLUS if target[1] == 1 else {}
    with KDA.on(target, dtype) as device:
        broad = partial(kda_call, dims=(60, 100), index=torch.int64, dtype=dtype, device=device, **gate)
        assert_matches(KDA, nan_margins(broad([70, 0, 17], heads=(1, 3))))
        assert_matches(KDA, nan_heads(broad([66], **STRONG | {"heads": (2, 4)})))


def test_parameters():
    assert_same_parameters(KDA.references, KDA.name)


def too_wide(call):
    return resized(3, 257, "query", "key", "gate")(call) | {"dt_bias": torch.zeros(4 * 257), "initial_state": None}


# A change to the call, the error, and the arguments that its message may begin with.
ERRORS = {
    "query of rank 3": (edit("query", lambda query: query[:, :, 0]), ValueError, "query"),
    "one gate for a head": (edit("gate", lambda gate: gate[..., 0]), ValueError, "gate"),
    "beta of rank 4": (edit("beta", lambda beta: beta[..., None]), ValueError, "beta"),
    "key of another width": (resized(3, 8, "key"), ValueError, "key"),
    "key with the heads of value": (resized(2, 4, "key"), ValueError, "key"),
    "value of another length": (resized(1, 4, "value"), ValueError, "value"),
    "gate with the heads of key": (resized(2, 2, "gate"), ValueError, "gate"),
    "gate of the width of value": (resized(3, 32, "gate"), ValueError, "gate"),
    "beta of another batch": (resized(0, 1, "beta"), ValueError, "beta"),
    "too few of a_log": (resized(0, 2, "a_log"), ValueError, "a_log"),
    "too few of dt_bias": (resized(0, 16, "dt_bias"), ValueError, "dt_bias"),
    "uneven groups": (resized(2, 3, "query", "key"), ValueError, "query|value"),
    "keys too wide": (too_wide, ValueError, "query|key"),
    "values too wide": (lambda call: resized(3, 257, "value")(call) | {"initial_state": None}, ValueError, "value"),
    "gate on another device": (edit("gate", lambda gate: gate.to("meta")), ValueError, "gate"),
    "a_log on another device": (edit("a_log", lambda a_log: a_log.to("meta")), ValueError, "a_log"),
    "a transposed state": (edit("initial_state", lambda state: state.mT), ValueError, "initial_state"),
    "a packed batch": ({"cu_seqlens": torch.tensor([0, 2, 5], dtype=torch.int32)}, ValueError, "cu_seqlens|query"),
    "two states for three sequences": (
        lambda call: resized(0, 1, *KDA.activations)(call) | {"cu_seqlens": torch.tensor([0, 2, 3, 5])},
        ValueError,
        "initial_state|cu_seqlens",
    ),
    "chunks of 48": ({"chunk_size": 48}, ValueError, "chunk_size"),
    "a bound of 0": ({"lower_bound": 0.0}, ValueError, "lower_bound"),
    "a bound of 0 without safe_gate": ({"lower_bound": 0.0, "safe_gate": False}, ValueError, "lower_bound"),
    "a positive bound": ({"lower_bound": 1.0, "safe_gate": False}, ValueError, "lower_bound"),
    "safe_gate below -5": ({"lower_bound": -5.01}, ValueError, "lower_bound|safe_gate"),
    "safe_gate with no bound": ({"lower_bound": None}, ValueError, "lower_bound|safe_gate"),
    **{f"{name} in f32": (edit(name, torch.Tensor.float), TypeError, name) for name in ("key", "value")},
    **{f"{name} in f64": (edit(name, torch.Tensor.double), TypeError, name) for name in ("gate", "beta", "a_log")},
}


@pytest.mark.parametrize("case", ERRORS)
def test_bad_argument_is_named(case):
    change, error, names = ERRORS[case]
    with pytest.raises(error, match=rf"^({names})\b"):
        KDA.ours(**changed(kda_call(5, batch=2, heads=(2, 4)), change))


kimi = partial(kda_call, dims=(128, 128), rates=(1, 16), bias=(-4, 0), spread=1.0, dtype="bf16", device="cuda")


@needs_gpu
@pytest.mark.parametrize("heads, gate", [(32, SOFTPLUS), (96, {})], ids=["Linear", "K3"])
@pytest.mark.parametrize("tokens", [1000, [300, 0, 1, 513, 128]], ids=["batch", "packed"])
def test_kimi_shape(tokens, heads, gate):
    states = isinstance(tokens, list)
    assert_matches(KDA, kimi(tokens, heads=(heads, heads), initial=states, final=states, **gate))


@needs_gpu
@pytest.mark.parametrize("gate", [SOFTPLUS, {}], ids=["softplus", "bounded"])
@pytest.mark.parametrize("tokens", [200, [70, 0, 130]], ids=str)
def test_never_waits_for_the_gpu(tokens, gate):
    assert_never_waits(KDA, kimi(tokens, heads=(2, 4), **gate))


@needs_gpu
def test_offsets_past_32_bits():
    assert_end_matches(KDA, kimi(**LONG))
