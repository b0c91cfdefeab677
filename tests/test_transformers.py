"""Models of `transformers` with and without the swap. The references stand in for the kernels."""

import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode
from transformers_models import (
    GENTLE,
    INDEXED,
    MODELS,
    ONLY_16_BITS,
    TOKENS,
    assert_close,
    assert_ran,
    assert_same_gradients,
    compare_in_16_bits,
    compare_in_f32,
    gradients,
    logits_and_gradients,
    padded_batch,
    patched,
    plain_batch,
    small,
    watch_operators,
)

from cubeloom import generated
from cubeloom.layers import use_in_transformers
from cubeloom.layers.transformers_swap import state

ATTENTION = {"deepseek_v32": "latent_attention", "deepseek_v4": "window_attention"}


def long(*values):
    return [pytest.param(each, marks=pytest.mark.matrix) for each in values]


@pytest.fixture
def calls(monkeypatch):
    return watch_operators(monkeypatch, references=True)


@pytest.fixture
def all_in_f32(monkeypatch, calls):
    """The references take any type, so every part can be held to the limits of f32."""
    monkeypatch.setattr(state, "HALVES", (torch.float32,))
    return calls


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_match(all_in_f32, name):
    model, parts = small(name), MODELS[name][2]
    with use_in_transformers(model) as swap:
        assert swap.parts.keys() == parts
    compare_in_f32(model, padded_batch(), all_in_f32, parts)


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("tokens", [1, 3, 16, TOKENS])
def test_without_padding_or_a_cache(all_in_f32, name, tokens):
    model, text = small(name), plain_batch()["input_ids"][:, :tokens]
    with torch.no_grad():
        expected = model(text, use_cache=False).logits
        with use_in_transformers(model) as swap:
            assert_close(model(text, use_cache=False).logits, expected)
    assert_ran(swap, all_in_f32, MODELS[name][2])


@pytest.mark.parametrize("name", ["glm5_next", "deepseek_v32"])
def test_eager_attention_is_replaced_only_without_padding(all_in_f32, name):
    model, parts = small(name, attn_implementation="eager"), MODELS[name][2]
    compare_in_f32(model, plain_batch(), all_in_f32, parts)
    all_in_f32.clear()
    compare_in_f32(model, padded_batch(), all_in_f32, parts - {"latent_attention"})


@pytest.mark.parametrize("name", INDEXED)
def test_f32_is_never_narrowed(calls, name):
    compare_in_f32(small(name), plain_batch(), calls, MODELS[name][2] - ONLY_16_BITS)


@pytest.mark.parametrize("name", INDEXED)
def test_16_bits_are_as_close_as_without_the_swap(calls, name):
    compare_in_16_bits(small(name, **GENTLE), torch.bfloat16, padded_batch(), calls, MODELS[name][2])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("cache", ["dynamic", *long("static")])
def test_each_token_of_a_generation_is_ours(all_in_f32, name, cache):
    model, batch = small(name).eval(), padded_batch(gaps=False)
    options = {"do_sample": False, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    options |= batch | {"cache_implementation": cache}
    expected = model.generate(**options, max_new_tokens=4)
    with use_in_transformers(model) as prompt:
        model.generate(**options, max_new_tokens=1)
    with use_in_transformers(model) as swap:
        actual = model.generate(**options, max_new_tokens=4)
    steps = swap.calls - prompt.calls
    assert steps and (cache == "static" or set(steps) >= MODELS[name][2] - {"compressor"})
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("name", ["qwen4_moe", "kimi_linear", *INDEXED])
@torch.no_grad()
def test_a_prompt_continues_from_a_cache(all_in_f32, name):
    model, text = small(name).eval(), plain_batch()["input_ids"]
    expected = model(text).logits
    with use_in_transformers(model):
        first = model(text[:, :7], use_cache=True)
        rest = model(text[:, 7:], cache=first.cache)
    assert_close(torch.cat([first.logits, rest.logits], 1), expected)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "deepseek_v4"])
@torch.no_grad()
def test_packed_sequences_get_what_they_would_alone(all_in_f32, name):
    model, text, lengths = small(name).eval(), plain_batch()["input_ids"][:1], [6, 1, 15]
    expected = torch.cat([model(each, use_cache=False).logits for each in text.split(lengths, 1)], 1)
    positions = torch.cat([torch.arange(each) for each in lengths])[None]
    mask = torch.ones_like(text).index_fill(1, torch.tensor(6), 0)
    with use_in_transformers(model) as swap:
        assert_close(model(text, position_ids=positions).logits, expected)
        assert_ran(swap, all_in_f32, MODELS[name][2])
        logits = model(text, attention_mask=mask, cu_seq_lens_q=torch.tensor([0, 6, 7, 7, TOKENS])).logits
    assert_close(logits[mask.bool()], expected[mask.bool()])


@pytest.mark.parametrize(("name", "rows"), [("deepseek_v4", 1), ("deepseek_v32", 2), ("qwen4", 2)])
def test_packing_that_would_leak_raises(calls, name, rows):
    model = small(name)
    with use_in_transformers(model), pytest.raises(ValueError, match="^input_ids: "):
        model(plain_batch()["input_ids"][:rows], position_ids=torch.arange(TOKENS)[None] % 11)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CAUSAL = torch.full((2, 1, TOKENS, TOKENS), -1e30).triu(1)
COUNTS = torch.arange(TOKENS + 1).expand(2, -1)
LEFT_ALONE = [
    *((name, {"attention_dropout": 0.5}, {}) for name in ATTENTION),
    *((name, {"attn_implementation": "eager"}, {"output_attentions": True}) for name in ATTENTION),
    ("deepseek_v4", {}, {"attention_mask": {"sliding_attention": CAUSAL, "compression": COUNTS}}),
    ("deepseek_v4", {}, {"position_ids": torch.arange(TOKENS)[None] * 2, "use_cache": False}),
    ("deepseek_v4", {}, {"is_causal": False}),
]


@pytest.mark.parametrize(("name", "config", "options"), LEFT_ALONE)
@torch.no_grad()
def test_attention_that_the_kernels_cannot_give_stays(all_in_f32, name, config, options):
    model, results = small(name, **config).train(), []
    for swapped in (False, True):
        torch.manual_seed(0)
        with use_in_transformers(model) if swapped else nullcontext() as swap:
            results.append(model(**plain_batch(), **options))
    assert swap.calls["indexer"] and not swap.calls[ATTENTION[name]]
    assert_close(results[1].logits, results[0].logits)
    for actual, expected in zip(*(each.attentions or () for each in results), strict=True):
        assert_close(actual, expected)


def test_an_adapted_projection_is_not_absorbed(all_in_f32):
    model = small("deepseek_v32")
    model.model.layers[0].self_attn.kv_b_proj.__class__ = Doubled
    model.model.layers[1].self_attn.kv_b_proj.register_forward_hook(lambda module, args, out: -out)
    compare_in_f32(model, padded_batch(), all_in_f32, MODELS["deepseek_v32"][2])
    assert [part for part, _ in all_in_f32].count("latent_attention") == 1


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("bound", ["before", "during"])
@torch.no_grad()
def test_modules_with_a_forward_of_their_own(all_in_f32, name, bound):
    """As accelerate leaves them."""
    model, batch = small(name), padded_batch()
    expected = model(**batch).logits
    with use_in_transformers(model) if bound == "during" else nullcontext():
        for module in model.modules():
            module.forward = module.forward
    with use_in_transformers(model) as swap:
        assert_close(model(**batch).logits, expected)
    assert swap.calls["indexer"]


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.seen |= {result.shape} if torch.is_tensor(result) else set()
        return result


@pytest.mark.parametrize("name", INDEXED)
@pytest.mark.parametrize("padding", [0, 3])
@torch.no_grad()
def test_nothing_has_an_entry_for_each_token_and_key(all_in_f32, monkeypatch, name, padding):
    """But for the references' own work, and V4's one column for each heavily compressed key."""
    tokens, shapes = 148, Shapes()

    def unseen(operator):
        def call(*args, **options):
            before, result = set(shapes.seen), operator(*args, **options)
            shapes.seen = before
            return result

        return call

    for operator in ("npu_lightning_indexer", "npu_sparse_flash_mla", "latent_sparse_attention"):
        monkeypatch.setattr(generated, operator, unseen(getattr(generated, operator)))
    model, found = small(name), []
    batch = {"input_ids": torch.randint(50, (1, tokens)), "attention_mask": torch.arange(tokens)[None] >= padding}
    keys = {tokens, tokens + 1, tokens // 4, tokens // 4 + 1, tokens + tokens // 4}
    for swapped in (False, True):
        shapes.seen = set()
        with use_in_transformers(model) if swapped else nullcontext(), shapes:
            model(**batch)
        found.append([shape for shape in shapes.seen if tokens in shape and sum(size in keys for size in shape) > 1])
    assert found[0] and not found[1]


@pytest.mark.parametrize("name", ["glm5_next", "deepseek_v4"])
@pytest.mark.parametrize("kind", ["non-reentrant", *long("reentrant", "torch's")])
def test_checkpoints_rerun_every_part_after_the_swap_is_closed(all_in_f32, name, kind):
    model, batch = small(name).train(), padded_batch() | {"use_cache": False}
    before, expected = patched(model), list(logits_and_gradients(model, batch)[1].values())
    if kind == "torch's":
        model.get_decoder().layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.get_decoder().layers))
    else:
        model.activation_checkpointing_enable({"use_reentrant": kind == "reentrant"})
    with use_in_transformers(model):
        logits = model(**batch).logits
    all_in_f32.clear()
    actual = gradients(model, logits)
    assert {part for part, _ in all_in_f32} == MODELS[name][2] - {"mhc_head"}
    assert_same_gradients(actual, dict(zip(actual, expected, strict=True)))
    del logits
    assert patched(model) == before


@torch.no_grad()
def test_swaps_of_several_families_close_in_any_order(all_in_f32):
    models = [small(name) for name in ATTENTION]
    before = [patched(each) for each in models]
    first, second = map(use_in_transformers, models)
    first.close()
    for model in models:
        model(**plain_batch())
    second.close()
    assert not first.calls and set(second.calls) == MODELS["deepseek_v4"][2]
    assert [patched(each) for each in models] == before


def test_the_swap_names_the_modules():
    with use_in_transformers(small()) as swap:
        assert swap.parts["gdn"] == ["model.layers.0.linear_attn", "model.layers.2.linear_attn"]


def test_what_cannot_be_swapped_raises(monkeypatch):
    model = small()
    llama = transformers.LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
    namesake = type(type(model.model.layers[0].linear_attn).__name__, (torch.nn.Module,), {})
    for other in (torch.nn.Linear(2, 2), transformers.LlamaModel(llama), namesake()):
        with pytest.raises(ValueError, match=f"^model: {type(other).__name__} has no layer"):
            use_in_transformers(other)
    with pytest.raises(ValueError, match="^chunk_size: "):
        use_in_transformers(model, chunk_size=128)
    monkeypatch.delattr(sys.modules[type(model).__module__], "causal_conv1d_forward")
    with pytest.raises(RuntimeError, match="^model: .* use transformers 5"):
        use_in_transformers(model)


@pytest.mark.matrix
def test_the_layers_import_without_transformers():
    script = "import sys; sys.modules['transformers'] = None; import cubeloom.layers"
    subprocess.run([sys.executable, "-c", script], check=True)
