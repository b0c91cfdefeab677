"""Packed batches under `use_in_transformers`, against the unmodified model on each sequence alone.

Most tests put the float64 references in the kernels' place, since they are about what the swap asks the kernels for.
"""

import copy
import pickle
import sys
from contextlib import nullcontext
from functools import partial
from itertools import permutations

import pytest
import torch
import transformers
from delta_calls import assert_within
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils.checkpoint import CheckpointError, checkpoint
from transformers_models import (
    GRADIENTS,
    OUTPUTS,
    VOCABULARY,
    assert_close,
    assert_same_gradients,
    gradients,
    patched,
    small,
    watch_operators,
)

from cubeloom import generated
from cubeloom.layers import use_in_transformers
from cubeloom.simulator import simulate

CONFIGS = ["qwen3_next", "qwen3_5", "qwen3_5_moe"]
LENGTHS = [5, 1, 6]
TEXT = torch.randint(1, VOCABULARY, (1, 12), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.cat([torch.arange(each) for each in LENGTHS])[None]
INDEX = torch.arange(3).repeat_interleave(torch.tensor(LENGTHS))[None]
CAUSAL = torch.ones(1, 1, 12, 12, dtype=torch.bool).tril()
BLOCKS = CAUSAL & (INDEX == INDEX.T)
MARKS = {
    "positions": {"position_ids": POSITIONS},
    "positions from 2": {"position_ids": POSITIONS + 2},
    "seq_idx": {"seq_idx": INDEX.int()},
    "bounds": {"cu_seq_lens_q": torch.tensor([0, 5, 6, 6, 12])},
    "bounds and positions that run on": {"cu_seq_lens_q": [0, 5, 6, 12], "position_ids": torch.arange(12)[None]},
    "a mask of ones": {"position_ids": POSITIONS, "attention_mask": torch.ones_like(TEXT)},
    "a mask of blocks": {"attention_mask": BLOCKS},
    "an additive mask": {"position_ids": POSITIONS, "attention_mask": torch.where(BLOCKS, 0, torch.finfo().min)},
    "the collator's": transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)(
        [{"input_ids": each} for each in TEXT[0].split(LENGTHS)]
    ),
}


@pytest.fixture
def chunks(monkeypatch):
    """Puts the references in place, and lists the chunk size of each call of the delta rule."""
    watch_operators(monkeypatch, references=True)
    sizes, reference = [], generated.chunk_gated_delta_rule

    def rule(*inputs, **options):
        sizes.append(options["chunk_size"])
        return reference(*inputs, **options)

    monkeypatch.setattr(generated, "chunk_gated_delta_rule", rule)
    return sizes


def alone(model, text=TEXT, lengths=LENGTHS):
    return torch.cat([model(each, use_cache=False).logits for each in text.split(lengths, 1)], 1)


@pytest.mark.toolchain
@pytest.mark.parametrize("config", [pytest.param(each, marks=pytest.mark.matrix) for each in CONFIGS])
def test_on_the_kernels(config):
    model = small(config)
    expected = alone(model)
    with simulate(cores=2) as run:
        with use_in_transformers(model, chunk_size=16):
            logits = model(TEXT, position_ids=POSITIONS).logits
        actual = gradients(model, logits)
    assert run.launches
    assert_close(logits, expected)
    assert_same_gradients(actual, gradients(model, expected))


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_every_mark_keeps_the_sequences_apart(chunks, config, attention):
    model = small(config, attn_implementation=attention).eval()
    expected = alone(model)
    assert (model(TEXT).logits - expected).norm() > 0.1 * expected.norm()
    with use_in_transformers(model):
        for name, marks in MARKS.items():
            if (name, attention) == ("a mask of blocks", "eager"):
                continue  # transformers would add it to the scores
            for options in ({}, {"use_cache": False}):
                out = model(**{"input_ids": TEXT} | dict(marks), **options)
                assert_within(name, out.logits, expected.double(), OUTPUTS)
                assert out.cache is None


@pytest.mark.parametrize("config", CONFIGS)
@torch.no_grad()
def test_rows_with_padding_around_and_between_their_sequences(chunks, config):
    model, text = small(config).eval(), torch.cat([TEXT, TEXT.flip(1)])
    positions = torch.tensor([[0, 0, 0, 1, 2, 0, 0, 1, 2, 3, 0, 0], list(range(12))])
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 0], [1] * 12])
    expected = torch.cat([alone(model, text[:1, mask[0].bool()], [3, 4])[0], model(text[1:]).logits[0]])
    with use_in_transformers(model):
        logits = model(inputs_embeds=model.model.embed_tokens(text), attention_mask=mask, position_ids=positions).logits
    assert_close(logits[mask.bool()], expected)


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_padding_is_no_packing(chunks, config, cache):
    """`generate` gives the padding positions of 0, and prepares the masks itself for a static cache."""
    model, mask = small(config).eval(), torch.tensor([[1] * 12, [0, 0, 0, 1, 1, 0] + [1] * 6])
    options = {"max_new_tokens": 2, "return_dict_in_generate": True, "output_logits": True, "pad_token_id": 0}
    generate = partial(model.generate, TEXT.repeat(2, 1), attention_mask=mask, cache_implementation=cache, **options)
    expected = torch.stack(generate().logits)
    with use_in_transformers(model):
        assert_close(torch.stack(generate().logits), expected)
    assert chunks


@torch.no_grad()
def test_the_marks_of_one_sequence_continue_a_cache(chunks):
    model = small().eval()
    expected = model(TEXT).logits
    with use_in_transformers(model):
        first = model(TEXT[:, :2], cu_seq_lens_q=torch.tensor([0, 2]))
        rest = model(TEXT[:, 2:], cache=first.cache, cu_seq_lens_q=torch.tensor([0, 10]), seq_idx=INDEX[:, 2:] * 0)
    assert_close(torch.cat([first.logits, rest.logits], 1), expected)


@pytest.mark.parametrize(("family", "name"), [("Qwen3_5", "qwen3_5"), ("Qwen3_5Moe", "qwen3_5_moe")])
@torch.no_grad()
def test_a_model_with_images(chunks, family, name):
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
    config = getattr(transformers, f"{family}Config")(text_config=small(name).config, vision_config=vision)
    model = getattr(transformers, f"{family}ForConditionalGeneration")(config).eval()
    # Two tokens of text, an image of 2 x 2, and more text. Its axes fall and stand still within the one sequence.
    image = torch.tensor([[0, 1, *axis, *range(4, 10)] for axis in ([2, 2, 2, 2], [2, 2, 3, 3], [2, 3, 2, 3])])[:, None]
    whole, expected = model(TEXT, position_ids=image).logits, alone(model)
    with use_in_transformers(model):
        assert_close(model(TEXT, position_ids=image).logits, whole)
        for axes in (POSITIONS, POSITIONS.expand(3, 1, 12), POSITIONS.expand(4, 1, 12)):
            assert_close(model(TEXT, position_ids=axes).logits, expected)


@torch.no_grad()
def test_another_activation(chunks):
    model = small(hidden_act="gelu").eval()
    expected = alone(model)
    with use_in_transformers(model):
        assert_close(model(TEXT, seq_idx=INDEX).logits, expected)


@torch.no_grad()
def test_flash_attention_gets_the_bounds(chunks, monkeypatch):
    def flash(module, q, k, v, mask, *, cu_seq_lens_q, cu_seq_lens_k, max_length_q, max_length_k, **options):
        assert mask is None and (max_length_q, max_length_k) == (6, 6)
        assert cu_seq_lens_q.dtype == torch.int32 and cu_seq_lens_q.tolist() == cu_seq_lens_k.tolist() == [0, 5, 6, 12]
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, BLOCKS, enable_gqa=True).transpose(1, 2), None

    model = small().eval()
    expected = alone(model)
    for name in ("flash_attention_2", "maskless"):
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, flash)
    with use_in_transformers(model):
        model.config._attn_implementation = "flash_attention_2"
        assert_close(model(TEXT, seq_idx=INDEX).logits, expected)
        model.config._attn_implementation = "maskless"
        with pytest.raises(ValueError, match="^attn_implementation: "):
            model(TEXT, seq_idx=INDEX)


@torch.no_grad()
def test_other_ways_in(chunks):
    """A layer or a block alone, `forward` called directly, and modules with a `forward` of their own."""
    model, x = small().eval().model, torch.randn(1, 12, 32)
    block, layer = model.layers[0], model.layers[0].linear_attn
    cases = [
        (layer, lambda call, x, **marks: call(x, **marks), x, {"seq_idx": INDEX}),
        (block, lambda call, x, **marks: block(x, None, **marks), x, {"position_ids": POSITIONS}),
        (model, lambda call, x, **marks: call(x, None, marks.get("positions"))[0], TEXT, {"positions": POSITIONS}),
    ]
    for module, run, inputs, marks in cases:
        expected = torch.cat([run(module, each) for each in inputs.split(LENGTHS, 1)], 1)
        with use_in_transformers(model):
            assert_close(run(module.forward, inputs, **marks), expected)
        module.forward = module.forward
        with use_in_transformers(model):
            assert_close(run(module, inputs, **marks), expected)


def test_a_layer_that_goes_round_the_swap_refuses_a_packed_batch(chunks):
    model = small()
    model.model.layers[2].linear_attn.forward = lambda hidden_states, **options: hidden_states.cumsum(1)
    with use_in_transformers(model):
        model(TEXT)
        with pytest.raises(
            RuntimeError, match="^model: Qwen3_5GatedDeltaNet has a convolution or delta rule of its own"
        ):
            model(TEXT, position_ids=POSITIONS)


HOLE = torch.ones_like(TEXT).index_fill(1, torch.tensor(2), 0)
REFUSED = [
    ("use_cache", {"position_ids": POSITIONS, "use_cache": True}),
    ("seq_idx", {"cu_seq_lens_q": torch.tensor([0, 4, 12]), "seq_idx": INDEX}),
    ("seq_idx", {"seq_idx": INDEX[:, 1:]}),
    ("cu_seq_lens_q", {"cu_seq_lens_q": torch.tensor([0, 4, 11])}),
    ("attention_mask", {"position_ids": POSITIONS, "attention_mask": CAUSAL}),
    ("attention_mask", {"position_ids": POSITIONS, "attention_mask": HOLE}),
]


def test_what_cannot_be_right_is_refused_and_changes_nothing(chunks):
    model = small().eval()
    before, cache = patched(model), model(TEXT).cache
    with use_in_transformers(model):
        for argument, options in [*REFUSED, ("cache", {"seq_idx": INDEX, "cache": cache})]:
            with pytest.raises(ValueError, match=f"^{argument}: "):
                model(TEXT, **options)
        with pytest.raises(ValueError, match="^cache: "):
            model.generate(TEXT, position_ids=POSITIONS, max_new_tokens=1)
        with pytest.raises(ValueError, match="^cache: "):
            model.model.layers[0].linear_attn(torch.randn(1, 12, 32), cache, seq_idx=INDEX)
    assert not chunks and cache.get_seq_length() == 12 and patched(model) == before


@pytest.mark.parametrize("wrapped", [False, True], ids=["transformers' checkpoints", "torch's"])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("still_open", [False, pytest.param(True, marks=pytest.mark.matrix)])
def test_checkpoints_rerun_what_they_ran(chunks, wrapped, reentrant, still_open):
    """Even with another batch in between, and with the swap closed or another in its place."""
    model = small().train()
    before, expected = patched(model), list(gradients(model, alone(model)).values())
    if wrapped:
        kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
        model.model.layers = torch.nn.ModuleList(checkpoint_wrapper(each, kind) for each in model.model.layers)
    else:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with use_in_transformers(model, chunk_size=16):
        logits = model(TEXT, position_ids=POSITIONS).logits
        model(TEXT, cu_seq_lens_q=[0, 3, 12])
    with use_in_transformers(model, chunk_size=32) if still_open else nullcontext():
        actual = gradients(model, logits)
    assert_same_gradients(actual, dict(zip(actual, expected, strict=True)))
    del logits
    assert chunks == [16] * 6 and patched(model) == before


PARTS = ["layer", pytest.param("model", marks=pytest.mark.matrix), "nested"]


def in_own_checkpoint(model, part, reentrant):
    """The outputs of a packed batch through a checkpoint that the swap cannot hand anything to, and those expected."""
    x = torch.randn(1, 12, 32, requires_grad=True)
    run = (
        model.model.layers[0].linear_attn
        if part == "layer"
        else lambda x, **marks: model(inputs_embeds=x, use_cache=False, **marks)[0]
    )
    expected = torch.cat([run(each) for each in x.split(LENGTHS, 1)], 1)
    if part == "nested":
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    with use_in_transformers(model, chunk_size=16):
        return checkpoint(partial(run, position_ids=POSITIONS), x, use_reentrant=reentrant), expected


@pytest.mark.parametrize("part", PARTS)
def test_a_reentrant_checkpoint_of_ones_own_opens_the_swap_again(chunks, part):
    model = small().train()
    before = patched(model)
    actual, expected = (gradients(model, each) for each in in_own_checkpoint(model, part, True))
    assert_same_gradients(actual, expected)
    assert set(chunks) == {16} and patched(model) == before


@pytest.mark.parametrize("part", PARTS)
def test_another_checkpoint_of_ones_own_needs_it_open(chunks, part):
    model = small().train()
    with pytest.raises(CheckpointError):
        in_own_checkpoint(small().train(), part, False)[0].sum().backward()
    outputs, weight = in_own_checkpoint(model, part, False), model.model.layers[0].linear_attn.A_log
    with use_in_transformers(model):
        (actual,) = torch.autograd.grad(outputs[0].square().sum(), weight)
    assert_within("A_log", actual, torch.autograd.grad(outputs[1].square().sum(), weight)[0].double(), GRADIENTS)


@torch.no_grad()
def test_swaps_close_in_any_order_and_twice(chunks):
    models, sizes = [small(), small(), small()], (16, 32, 64)
    before = patched(models[0])
    for order in permutations(range(3)):
        swaps = [use_in_transformers(model, chunk_size=size) for model, size in zip(models, sizes, strict=True)]
        for done, index in enumerate(order, 1):
            swaps[index].close()
            swaps[index].close()
            chunks.clear()
            models[0](TEXT)
            assert chunks == ([sizes[max(order[done:])]] * 2 if done < 3 else [])
    assert patched(models[0]) == before


@torch.no_grad()
def test_other_models_and_copies(chunks):
    model, other_family = small().eval(), small("qwen3_next")
    expected = alone(model)
    with use_in_transformers(model):
        other_family(TEXT)
        assert not chunks
        copies = [small().eval(), copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        for each in copies:
            assert_close(each(TEXT, position_ids=POSITIONS).logits, expected)
    chunks.clear()
    for each in copies:
        assert torch.equal(alone(each), expected) and not chunks


@torch.no_grad()
def test_a_forward_that_raises_leaves_nothing_behind(chunks):
    model = small().eval()
    before, expected = patched(model), model(TEXT).logits
    with use_in_transformers(model):
        with model.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            model(TEXT, position_ids=POSITIONS)
        assert_close(model(TEXT).logits, expected)
    assert patched(model) == before


@torch.no_grad()
def test_another_librarys_patch_on_top_survives(chunks, monkeypatch):
    model = small().eval()
    source = sys.modules[type(model).__module__]
    monkeypatch.setattr(source, "torch_chunk_gated_delta_rule", source.torch_chunk_gated_delta_rule)
    with use_in_transformers(model):
        source.torch_chunk_gated_delta_rule = theirs = partial(source.torch_chunk_gated_delta_rule)
    model(TEXT)
    assert source.torch_chunk_gated_delta_rule is theirs and not chunks


@pytest.mark.matrix
@pytest.mark.toolchain
@torch.no_grad()
def test_under_torch_compile():
    model = small().eval()
    whole, expected = model(TEXT).logits, alone(model)
    with simulate(cores=2), use_in_transformers(model, chunk_size=16):
        assert_close(torch.compile(model, backend="eager", fullgraph=True)(TEXT, use_cache=False).logits, whole)
        assert_close(torch.compile(model, backend="eager")(TEXT, position_ids=POSITIONS).logits, expected)
