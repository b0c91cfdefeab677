"""Every model of `transformers` that the swap covers, on the real kernels. `pytest -rP` shows the errors."""

import inspect
import sys
from contextlib import contextmanager

import pytest
import torch
import transformers
from delta_calls import assert_within
from helpers import needs_gpu
from transformers_models import (
    GENTLE,
    INDEXED,
    MODELS,
    ONLY_16_BITS,
    OUTPUTS,
    TOKENS,
    assert_close,
    compare_in_16_bits,
    compare_in_f32,
    padded_batch,
    plain_batch,
    small,
    watch_operators,
)

from cubeloom.layers import GatedDeltaNet, use_in_transformers
from cubeloom.simulator import simulate

TARGETS = [
    pytest.param("cpu", id="ascend", marks=[pytest.mark.toolchain, pytest.mark.matrix]),
    pytest.param("cuda", marks=[pytest.mark.cuda_kernels, needs_gpu]),
]
# Where fla or causal-conv1d is installed these run its kernels, which are coarser than the limits.
PLUGGED_IN = {"torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", "chunk_kimi_delta_attention"}
PLUGGED_IN |= {"recurrent_kimi_delta_attention", "causal_conv1d_fn", "causal_conv1d_update"}
on_both = pytest.mark.parametrize("device", TARGETS)


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # for transformers' own convolution
    return watch_operators(monkeypatch, references=False)


@contextmanager
def on(device, name, **options):
    """Yields the model."""
    if not hasattr(transformers, MODELS[name][0]):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    if device == "cuda":
        model = small(name, **options).cuda()
        source = sys.modules[type(model).__module__]
        with pytest.MonkeyPatch.context() as patch:
            for function in vars(source).keys() & PLUGGED_IN:
                patch.setattr(source, function, inspect.unwrap(getattr(source, function)))
            yield model
        return
    with simulate(cores=2) as run:
        yield small(name, **options)
    assert run.launches


@on_both
@pytest.mark.parametrize("name", MODELS)
def test_in_f32(calls, device, name):
    with on(device, name) as model:
        errors = compare_in_f32(model, padded_batch(device), calls, MODELS[name][2] - ONLY_16_BITS)
    print(name, "logits {:.1e}, worst gradient {:.1e}".format(*errors))


@on_both
@pytest.mark.parametrize(("name", "batch"), [*((name, padded_batch) for name in INDEXED), ("deepseek_v4", plain_batch)])
def test_in_bf16(calls, device, name, batch):
    with on(device, name, **GENTLE) as model:
        errors = compare_in_16_bits(model, torch.bfloat16, batch(device), calls, MODELS[name][2])
    print(name, "logits {:.1e}, gradients {:.1e}; unmodified {:.1e} and {:.1e}".format(*errors))


@on_both
@pytest.mark.parametrize("name", ["qwen3_5", "glm5_next"])
@torch.no_grad()
def test_packed_sequences_stay_apart(calls, device, name):
    """Other tokens in the first sequence change no bit of the second, which is also what it would be alone."""
    text, bounds = plain_batch(device)["input_ids"], torch.tensor([0, 7, TOKENS])
    with on(device, name) as model:
        model = model.bfloat16() if name in INDEXED else model
        with use_in_transformers(model, chunk_size=16) as swap:
            rows = text[:1], torch.cat([text[1:, :7], text[:1, 7:]], 1)
            first, second = (model(each, cu_seq_lens_q=bounds).logits[:, 7:] for each in rows)
            alone = model(text[:1, 7:], use_cache=False).logits
    assert set(swap.calls) == MODELS[name][2] and torch.equal(first, second)
    assert_within("logits", first, alone.double(), 0.03 if name in INDEXED else OUTPUTS)


@on_both
@pytest.mark.parametrize("name", ["qwen3_5", "kimi_linear"])
def test_generation_with_a_cache(calls, device, name):
    options = {"max_new_tokens": 4, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    options |= padded_batch(device, gaps=False) | {"pad_token_id": 0}
    with on(device, name) as model:
        expected = model.eval().generate(**options)
        with use_in_transformers(model, chunk_size=16):
            actual = model.generate(**options)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@on_both
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
@torch.no_grad()
def test_steps_of_sparse_attention_equal_the_whole(calls, device, name):
    text = plain_batch(device)["input_ids"][:, :17]
    with on(device, name, **GENTLE) as model, use_in_transformers(model.bfloat16().eval()) as swap:
        whole, cache = model(text, use_cache=False).logits, model(text[:, :14], use_cache=True).cache
        before = swap.calls.copy()
        steps = torch.cat([model(each, cache=cache).logits for each in text[:, 14:].split(1, 1)], 1)
    assert set(swap.calls - before) == MODELS[name][2]
    assert_within("logits", steps, whole[:, 14:].double(), 0.05)


@on_both
@pytest.mark.parametrize("name", ["deepseek_v32", "deepseek_v4"])
@torch.no_grad()
def test_a_whole_graph_compiles(device, name):
    batch = plain_batch(device) | {"use_cache": False}
    with on(device, name) as model, use_in_transformers(model.bfloat16().eval()):
        compiled = torch.compile(model, backend="eager", fullgraph=True)
        # A compiled block keeps transformers' sums of the streams, which round more often.
        assert_within("logits", compiled(**batch).logits, model(**batch).logits.double(), 0.05)


@on_both
def test_autocast_keeps_f32_streams(calls, device):
    name, batch = "deepseek_v4", padded_batch(device)
    with on(device, name, **GENTLE) as model:
        with torch.autocast(device, torch.bfloat16):
            expected = model(**batch).logits
            with use_in_transformers(model) as swap:
                logits = model(**batch).logits
        logits.sum().backward()
    assert set(swap.calls) == MODELS[name][2] - {"mhc_pre", "mhc_post"}
    assert_within("logits", logits, expected.double(), 0.05)


@pytest.mark.toolchain
def test_our_layer_loads_the_weights_of_qwens():
    theirs, x = small().model.layers[0].linear_attn, torch.randn(1, TOKENS, 32)
    ours = GatedDeltaNet(32, 1, 16, num_value_heads=4, chunk_size=16)
    ours.load_state_dict(theirs.state_dict())
    with simulate(cores=2):
        assert_close(ours(x), theirs(x))
