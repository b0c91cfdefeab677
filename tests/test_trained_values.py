"""Values that trained models hold and `randn` does not: shared directions, outliers, saturation and loss scales."""

from functools import partial

import attention_cases
import delta_calls
import indexer_cases
import mla_cases
import pytest
import test_attnres
import test_indexer
import test_mhc
import test_sparse_mla
import torch
from calls import exact, run, running_on
from delta_calls import GDN, KDA, coarse_type, gdn_call, kda_call, one_back_end
from torch.nn.functional import pad

from cubeloom import generated
from cubeloom.codegen.trials.check import relative_error
from cubeloom.specs.attnres import reference as attnres
from cubeloom.specs.sparse_attention import reference as attention

NORMED = {
    "GDN": (GDN, partial(gdn_call, [70], l2norm=True)),
    "KDA": (KDA, partial(kda_call, [70], dims=(16, 16))),
}
# From a row that all sources share, one source's own row, and its number.
SOURCES = {
    "a tenth apart": lambda shared, own, n: shared + own / 10,
    "alike and growing": lambda shared, own, n: (shared + own / 20) * (1 + n),
    "an outlier channel": lambda shared, own, n: own + 1000 * (torch.arange(72, device=own.device) == 5),
    "three outlier channels": lambda shared, own, n: own + 50 * (torch.arange(72, device=own.device) % 24 == 5),
}


@one_back_end
@pytest.mark.parametrize("case", SOURCES)
def test_attnres_with_sources_that_are_alike(case, target):
    with running_on(target, generated.attnres, coarse_type(target)) as device:
        arguments, cotangents = test_attnres.inputs(4, (9,), dtype=coarse_type(target), weights="f32", device=device)
        shared, *owns = arguments["residuals"]
        arguments["residuals"] = [SOURCES[case](shared, own, n).to(own.dtype) for n, own in enumerate(owns)]
        actual = run(generated.fused_attnres, arguments, cotangents)
    for name, true in exact(attnres.fused_attnres, arguments, cotangents).items():
        assert relative_error(actual[name], true) < 5e-3, name


@one_back_end
@pytest.mark.parametrize("sink", [-torch.inf, 0.0])
def test_attention_with_keys_that_are_alike(sink, target):
    with running_on(target, generated.sparse_attention, "f16") as device:
        q, kv, sinks, idx, dout = attention_cases.inputs(device=device)
        call = {"q": q, "kv": kv[:1] + kv / 8, "attn_sink": torch.full_like(sinks, sink)}
        actual = run(partial(generated.sparse_flash_attention, topk_idxs=idx), call, [dout])
    true = exact(partial(attention.sparse_flash_attention, topk_idxs=idx), call, [dout])
    assert all(relative_error(actual[name], true[name]) < 2e-3 for name in ("out.0", "grad.q", "grad.kv"))


@one_back_end
def test_sparse_mla_with_keys_that_are_alike(target):
    with running_on(target, generated.sparse_mla, "f16") as device:
        call = test_sparse_mla.packed(device=device)
        call |= {name: call["ori_kv"][:1] + call[name] / 8 for name in ("ori_kv", "cmp_kv")}
        call["sinks"] -= 30
        actual = test_sparse_mla.results(generated, test_sparse_mla.FORWARD, call)
    true = test_sparse_mla.results(test_sparse_mla.reference, test_sparse_mla.FORWARD, mla_cases.widened(call))
    assert relative_error(actual["grad.query"], true["grad.query"]) < 2e-3


@one_back_end
@pytest.mark.parametrize("size, gradient", [(30, 1e-2), (0.03, 100), (3000, 10)])
@pytest.mark.parametrize("family", NORMED)
def test_f16_gradients_do_not_depend_on_sizes_before_the_norm(family, size, gradient, target):
    operator, draw = NORMED[family]
    with operator.on(target, "f16") as device:
        call = draw(device=device)
        call |= {name: call[name] * size for name in operator.activations[:2]}
        delta_calls.assert_matches(operator, call | {name: call[name] * gradient for name in ("do", "dht")})


@one_back_end
@pytest.mark.parametrize("a_log", [20.0, 100.0, 1e4])
@pytest.mark.parametrize(
    "gate", [{"tokens": [70], "dims": (16, 16)}, {"lower_bound": None, "safe_gate": False}], ids=str
)
def test_kda_with_a_rate_past_the_range_of_f32(gate, a_log, target):
    with KDA.on(target, "f16") as device:
        call = kda_call(**gate, device=device)
        call["a_log"] = torch.full_like(call["a_log"], min(a_log, 100))
        true = delta_calls.exact(KDA, call)
        actual = delta_calls.run(KDA.ours, call | {"a_log": torch.full_like(call["a_log"], a_log)})
    assert all(each.isfinite().all() for each in actual.values())
    for name in ("out.0", "out.1", "grad.query", "grad.key", "grad.value", "grad.beta"):
        assert relative_error(actual[name], true[name]) < 5e-3, name
    assert all(actual[name].abs().max() < 1e-3 for name in ("grad.gate", "grad.a_log", "grad.dt_bias"))


@one_back_end
@pytest.mark.parametrize("size, gradient", [(100, 1e-4), (0.01, 100)])
def test_mhc_in_f16_keeps_the_gradient_of_phi(size, gradient, target):
    name = test_mhc.CLAMPED
    with running_on(target, generated.mhc, "f16") as device:
        arguments, cotangents = test_mhc.inputs(name, device=device)
        arguments["x"] *= size
        cotangents = [each * gradient for each in cotangents]
        actual = run(getattr(generated, name), arguments, cotangents)
    true = exact(getattr(test_mhc.reference, name), arguments, cotangents)
    assert relative_error(actual["grad.phi"], true["grad.phi"]) < 2e-5


@one_back_end
def test_the_indexer_in_f16_keeps_gradients_whose_terms_are_tiny(target):
    """Small weights times small probabilities, which large keys and queries make count."""
    with running_on(target, generated.indexer, "f16") as device:
        call = indexer_cases.inputs(indexer_cases.GIVEN, device=device)
        factors = {"query": 1024, "key": 4, "weights": 2**-12, "attn_softmax_l1_norm": 2**-4}
        call |= {name: call[name] * factor for name, factor in factors.items()}
        _, dk, *_ = getattr(generated, indexer_cases.GIVEN)(**call)
    assert relative_error(dk, getattr(test_indexer.reference, indexer_cases.GIVEN)(**call)[1]) < 2e-3


@one_back_end
@pytest.mark.parametrize("family", ["GDN", pytest.param("KDA", marks=pytest.mark.matrix)])
def test_bounds_may_be_lists_and_states_and_gates_of_any_float_type(family, target):
    operator, draw = NORMED[family]
    with operator.on(target, "f16") as device:
        call = draw(device=device)
        call |= {name: call[name].half() for name in ("g", "initial_state", "a_log", "dt_bias") if name in call}
        call |= {name: call[name].float() for name in ("gate", "beta") if name in call}
        listed = lambda **given: operator.ours(**given | {"cu_seqlens": [0, 70]})  # noqa: E731
        delta_calls.assert_matches(operator, call, function=listed)


@one_back_end
@pytest.mark.parametrize("family", NORMED)
def test_tokens_after_the_last_sequence_change_nothing(family, target, monkeypatch):
    """Bounds on a device are not read by the host, so nothing refuses them."""
    operator, draw = NORMED[family]
    monkeypatch.setattr(generated.arguments, "_at_hand", lambda totals: None)
    with operator.on(target, "f16") as device:
        call = draw(device=device)

        def padded(**given):
            more = {
                n: pad(given[n], (0, 0) * (given[n].dim() - 2) + (0, 61), value=torch.nan) for n in operator.activations
            }
            o, state = operator.ours(**given | more)
            assert not o[:, 70:].any()
            return o[:, :70], state

        delta_calls.assert_matches(operator, call, function=padded)
