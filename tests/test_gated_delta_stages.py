"""The sixteen staged functions of Gated DeltaNet.

A family of eight is run as a chain, with every argument by position. Each stage is compared with its reference on the
very same arguments, and what the chain arrives at with the recurrence. The quick tests keep to the two combinations of
test_gated_delta.py.
"""

from functools import partial

import pytest
import torch
from calls import each_tensor
from delta_calls import (
    GDN,
    LIMITS,
    assert_agree,
    assert_same_parameters,
    assert_unchanged,
    assert_within,
    coarse_type,
    every_mode,
    exact,
    gdn_call,
    nan_margins,
    one_back_end,
    strided,
    usual_type,
    widened,
)

from cubeloom import generated

# Arguments and results. qn and kn are the normalised rows, qr and kr their factors, and G the accumulated decay.
PLAIN = {
    "fwd_prepare": ("k v g beta", "G A w u"),
    "fwd_apply_state": ("k G w u h0 final", "h v_new ht"),
    "fwd_output": ("q k v_new h G s", "o"),
    "bwd_prepare": ("q k v G beta A s h0 do", "w h v_new dv_local"),
    "bwd_state": ("q k w G h0 dht do dv_local s", "dh dh0 du"),
    "bwd_finish": ("q k v G beta A w h v_new du do dh s", "dq dk dv dbeta dg"),
    "fwd": ("q k v g beta s h0 final", "G o A ht"),
    "bwd": ("q k v G beta A s h0 do dht", "dq dk dv dbeta dg dh0"),
}
SAVED = {
    "fwd_prepare_saved": ("q k v g beta scale l2", "qn kn qr kr G A w u s"),
    "fwd_apply_state_saved": ("kn G w u h0 final", "h v_new ht"),
    "fwd_output_saved": ("qn kn G h v_new s", "o"),
    "bwd_prepare_saved": ("qn kn v G beta A h0 do s", "w h v_new dv_local"),
    "bwd_state_saved": ("qn kn G w h0 dht do dv_local s", "dh dh0 du"),
    "bwd_finish_saved": ("q k qn kn v G beta A w h v_new du do dh qr kr s l2", "dq dk dv dg dbeta"),
    "fwd_saved": ("q k v g beta scale h0 l2", "o ht qn kn qr kr G A s"),
    "bwd_saved": ("q k qn kn v G beta A h0 do dht qr kr s l2", "dq dk dv dg dbeta dh0"),
}
STAGES = PLAIN | SAVED
IN_THE_OPERATOR = {"out.0": "o", "out.1": "ht", "grad.initial_state": "dh0"}
IN_THE_OPERATOR |= {f"grad.{name}": f"d{name}" for name in GDN.activations}


def start(call):
    scale = call.get("scale")
    values = {"h0": call.get("initial_state"), "final": "dht" in call, "l2": call["use_qk_l2norm_in_kernel"]}
    values |= {"scale": scale, "s": scale or call["q"].shape[3] ** -0.5}
    return {"dht": None, "cu_seqlens": None, "chunk_size": 64} | call | values


def stage(module, name, values):
    arguments, results = (each.split() for each in STAGES[name])
    arguments += ["chunk_size", "cu_seqlens"] if name in SAVED else ["cu_seqlens", "chunk_size"]
    returned = getattr(module, f"{GDN.name}_{name}")(*(values[each] for each in arguments))
    return dict(zip(results, returned if len(results) > 1 else [returned], strict=True))


def checked_stage(name, values):
    before, io = each_tensor(torch.clone, values), values["q"].dtype
    actual = stage(generated, name, values)
    assert_unchanged(values, before)
    for key, expected in stage(GDN.references, name, values).items():
        found, label = actual[key], f"{key} of {name}"
        if expected is None:
            assert found is None, label
        elif key == "s":
            assert isinstance(found, float) and found == pytest.approx(expected), label
        elif key in ("qn", "kn") and not values["l2"]:
            assert found is values[key[0]], label
        elif key in ("qr", "kr") and not values["l2"]:
            assert found.numel() == 0, label
        else:
            wide = key in ("G", "dg", "ht", "dh0", "qr", "kr")
            assert found.dtype == (values["beta"].dtype if key == "dbeta" else torch.float32 if wide else io), label
            assert found.is_contiguous() and not found.requires_grad, label
            limit = 1e-5 if key in ("G", "qr", "kr") else LIMITS[io][key in ("dg", "dbeta")]
            assert_within(label, found, expected, limit)
            assert key != "A" or not found[expected == 0].any(), f"{label} is not 0 above the diagonal"
    return actual


def assert_chain(family, call, run_stage=checked_stage, limits=None):
    """The six stages make one run, and the two that do it all make another."""
    expected, names = exact(GDN, call), list(family)
    for chain in (names[:6], names[6:]):
        values = start(call)
        for name in chain:
            values |= run_stage(name, values)
        actual = {key: values[IN_THE_OPERATOR[key]] for key in expected}
        assert_agree(call, actual, expected, limits)


def needing_gradients(call):
    return call | {name: call[name].requires_grad_() for name in (*GDN.activations, "initial_state")}


CASES = {
    "a batch": (PLAIN, lambda **kw: gdn_call(70, batch=2, scale=0.7, **kw)),
    "a group of three, strided": (PLAIN, lambda **kw: strided(gdn_call(20, heads=(1, 3), **kw))),
    "one token that needs gradients": (PLAIN, lambda **kw: needing_gradients(gdn_call(1, **kw))),
    "strong decay": (PLAIN, lambda **kw: gdn_call(decay=(3, 6), **kw)),
    "saved, without the l2norm": (SAVED, lambda **kw: gdn_call(20, scale=0.7, **kw)),
    "saved, packed": (SAVED, lambda **kw: gdn_call([65, 0, 7], heads=(1, 2), l2norm=True, **kw)),
}
# The combinations that the quick tests leave out.
SLOW_CASES = {
    "chunks of 32, no initial state": ("f16", dict(tokens=[33, 0, 40], dims=(24, 7), chunk_size=32, initial=False)),
    "chunks of 16, no final state": ("f32", dict(tokens=37, batch=2, dims=(100, 60), chunk_size=16, final=False)),
}


@pytest.mark.parametrize("tokens", [1, 37, [0, 33, 0, 16, 5]], ids=str)
@pytest.mark.parametrize("states", [False, True])
@pytest.mark.parametrize(
    "family, l2norm", [(PLAIN, False), (SAVED, False), (SAVED, True)], ids=["plain", "saved", "l2"]
)
def test_reference_stages_make_the_recurrence(family, l2norm, states, tokens):
    options = {"batch": 1 if isinstance(tokens, list) else 2, "initial": states, "final": states, "l2norm": l2norm}
    call = widened(gdn_call(tokens, heads=(2, 6), dims=(12, 20), chunk_size=16, decay=(0, 0.3), **options))
    assert_chain(family, call, partial(stage, GDN.references), (1e-10, 1e-10))


@one_back_end
@pytest.mark.parametrize("case", CASES)
def test_case(case, target):
    (family, build), dtype = CASES[case], usual_type(target)
    with GDN.on(target, dtype) as device:
        assert_chain(family, build(dtype=dtype, device=device))


@one_back_end
def test_stages_use_what_they_are_given(target):
    """Across ranks, the tensors of one stage need not be what the stage before it made from these keys."""
    with GDN.on(target, "f16") as device:
        values = start(gdn_call(device=device))
        for name in list(PLAIN)[:5]:
            found = checked_stage(name, values)
            values |= {key: tensor if key in ("G", "A") else tensor.flip(-1) / 2 for key, tensor in found.items()}


@pytest.mark.matrix
@one_back_end
@pytest.mark.parametrize("case", SLOW_CASES)
def test_other_combination(case, target):
    dtype, options = SLOW_CASES[case]
    with GDN.on(target, dtype) as device:
        for family in (PLAIN, SAVED):
            assert_chain(family, gdn_call(dtype=dtype, device=device, **options))


@pytest.mark.matrix
@every_mode
def test_broad_case(target):
    """The combination is that of the operator's broad case."""
    dtype = coarse_type(target)
    with GDN.on(target, dtype) as device:
        options = {"dims": (60, 100), "index": torch.int64, "wide_beta": True, "l2norm": True}
        assert_chain(SAVED, nan_margins(gdn_call([70, 0, 17], heads=(1, 3), dtype=dtype, device=device, **options)))


@pytest.mark.parametrize("name", STAGES)
def test_parameters(name):
    assert_same_parameters(GDN.references, f"{GDN.name}_{name}")


@pytest.mark.parametrize("name", STAGES)
def test_bad_argument_is_named(name):
    values = start(gdn_call(5, batch=2, dtype="f32"))
    for each in SAVED:
        values |= each_tensor(torch.Tensor.float, stage(GDN.references, each, values))
    with pytest.raises(ValueError, match=r"^chunk_size\b"):
        stage(generated, name, values | {"chunk_size": 48})
    with pytest.raises(ValueError, match=r"^(g|g_cumsum)\b"):
        stage(generated, name, values | {key: values[key][..., None] for key in ("g", "G")})
