"""Qwen3-Next and Qwen3.5 of `transformers` on the generated kernels, against the same models unmodified."""

import subprocess
import sys

import pytest
import torch
from delta_calls import assert_within
from qwen_models import CONFIGS, GRADIENTS, OUTPUTS, TOKENS, VOCABULARY, logits_and_gradients, padded_batch, qwen

from cubeloom.layers import GatedDeltaNet, use_in_transformers
from cubeloom.simulator import simulate


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "config", ["Qwen3NextConfig", *[pytest.param(each, marks=pytest.mark.matrix) for each in list(CONFIGS)[1:]]]
)
def test_logits_and_gradients_match(config):
    model, batch = qwen(config), padded_batch()
    with simulate(cores=2) as ours, use_in_transformers(model, chunk_size=16), pytest.MonkeyPatch.context() as patch:
        # transformers' own convolution and delta rule cannot run without these.
        patch.delattr(torch.nn.functional, "conv1d")
        patch.delattr(torch.linalg, "solve_triangular")
        logits, gradients = logits_and_gradients(model, batch)
    with simulate() as theirs:
        expected_logits, expected = logits_and_gradients(model, batch)

    assert ours.launches and not theirs.launches
    assert_within("logits", logits, expected_logits.double(), OUTPUTS)
    for name, gradient in gradients.items():
        assert_within(name, gradient, expected[name].double(), GRADIENTS)


@pytest.mark.toolchain
def test_generation_with_a_cache_matches():
    model, batch = qwen().eval(), padded_batch()
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    expected = model.generate(**batch, **options, pad_token_id=0)
    with simulate(cores=2) as run, use_in_transformers(model, chunk_size=16):
        actual = model.generate(**batch, **options, pad_token_id=0)
    assert run.launches and actual.past_key_values is not None
    assert torch.equal(actual.sequences, expected.sequences)
    assert_within("logits", torch.stack(actual.logits), torch.stack(expected.logits).double(), OUTPUTS)


@pytest.mark.toolchain
@pytest.mark.matrix
@torch.no_grad()
def test_a_prompt_continues_from_a_cache():
    model, text = qwen().eval(), torch.randint(VOCABULARY, (1, TOKENS))
    expected = model(text).logits
    with simulate(cores=2), use_in_transformers(model, chunk_size=16):
        first = model(text[:, :2], use_cache=True)
        rest = model(text[:, 2:], cache=first.past_key_values)
    assert_within("logits", torch.cat([first.logits, rest.logits], 1), expected.double(), OUTPUTS)


@pytest.mark.toolchain
@pytest.mark.matrix
@torch.no_grad()
def test_packed_sequences_stay_apart():
    layer, x = qwen().model.layers[0].linear_attn, torch.randn(1, TOKENS, 32)
    expected = torch.cat([layer(x[:, :7]), layer(x[:, 7:])], 1)
    with simulate(cores=2), use_in_transformers(layer, chunk_size=16):
        actual = layer(x, cu_seq_lens_q=torch.tensor([0, 7, TOKENS]))
    assert_within("out", actual, expected.double(), OUTPUTS)


@pytest.mark.toolchain
def test_our_layer_loads_the_weights_of_qwens():
    theirs, x = qwen().model.layers[0].linear_attn, torch.randn(1, TOKENS, 32)
    ours = GatedDeltaNet(32, 1, 16, num_value_heads=4, chunk_size=16)
    ours.load_state_dict(theirs.state_dict())
    with simulate(cores=2):
        assert_within("out", ours(x).detach(), theirs(x).detach().double(), OUTPUTS)


def test_what_cannot_be_swapped_raises(monkeypatch):
    model = qwen()
    with pytest.raises(ValueError, match="^model: Linear has no layer"):
        use_in_transformers(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="^chunk_size: "):
        use_in_transformers(model, chunk_size=128)
    monkeypatch.delattr(sys.modules[type(model).__module__], "causal_conv1d_forward")
    with pytest.raises(RuntimeError, match="^model: .* use transformers 5"):
        use_in_transformers(model)


@pytest.mark.matrix
def test_the_layers_import_without_transformers():
    script = "import sys; sys.modules['transformers'] = None; import cubeloom.layers"
    subprocess.run([sys.executable, "-c", script], check=True)
