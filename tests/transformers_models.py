"""Small random models of `transformers`, batches for them, and ways to compare them with and without the swap.

The models share their sizes, so that each kernel compiles once.
"""

import copy
import gc
import importlib
import sys
from collections import Counter
from contextlib import ExitStack
from functools import partial

import torch
import transformers
from delta_calls import LIMITS, assert_within

from cubeloom import generated
from cubeloom.codegen.trials.check import relative_error
from cubeloom.layers import use_in_transformers

VOCABULARY, TOKENS = 50, 22
OUTPUTS, GRADIENTS = LIMITS[torch.float32]

COMMON = {"vocab_size": VOCABULARY, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
COMMON |= {"initializer_range": 0.2, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
GDN = HYBRID | {"num_key_value_heads": 1, "head_dim": 32, "linear_num_key_heads": 1, "linear_num_value_heads": 4}
GDN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}
KDA = HYBRID | {"linear_num_heads": 2, "linear_head_dim": 16}
DENSE = {"intermediate_size": 16}
# Every token goes to every expert, so that rounding cannot change the routing.
ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS = ROUTED | {"num_experts": 2, "shared_expert_intermediate_size": 8}
GROUPED = ROUTED | DENSE | {"num_local_experts": 2, "n_group": 1, "topk_group": 1}
MLA = GROUPED | {"num_key_value_heads": 2, "kv_lora_rank": 32, "q_lora_rank": 16, "qk_rope_head_dim": 16}
MLA |= {"qk_nope_head_dim": 8, "v_head_dim": 12, "mlp_layer_types": ["dense", "sparse", "dense"]}
# With few heads, many scores would be exactly 0 and tie.
INDEXER = {"index_n_heads": 16, "index_head_dim": 32, "index_topk": 4}
QSA = {"indexer_n_heads": 16, "indexer_head_dim": 32, "indexer_budget": 8, "hc_count": 3, "hc_lowrank": 8}
NGRAMS = {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 30, "eos_token_id": 0}
WINDOWS = {"layer_types": ["linear_attention", "sliding_attention", "full_attention"], "sliding_window": 4}
POOLED = {"qk_rope_head_dim": 0, "index_kpool": 4, "index_topk": 8, "swiglu_limit": 1.0}
V4 = {
    "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
    "mlp_layer_types": ["moe"] * 3,
    "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
    "partial_rotary_factor": 0.5,
    **{"head_dim": 32, "q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "n_routed_experts": 2},
    **{"sliding_window": 6, "swiglu_limit": 1.0, "index_topk": 2},
}

LINEAR, SPARSE = {"convolution", "gated_norm"}, {"latent_attention", "indexer"}
STREAMS = {"mhc_pre", "mhc_post", "swiglu"}
# Each model's class of configuration, its sizes, and the parts that are replaced in it.
MODELS = {
    "qwen3_next": ("Qwen3NextConfig", GDN | EXPERTS, LINEAR | {"gdn"}),
    "qwen3_5": ("Qwen3_5TextConfig", GDN | DENSE, LINEAR | {"gdn"}),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", GDN | EXPERTS, LINEAR | {"gdn"}),
    "qwen4": ("Qwen4TextConfig", GDN | DENSE | QSA | {"output_gate_type": "sigmoid"}, LINEAR | {"gdn"}),
    "qwen4_moe": ("Qwen4MoeTextConfig", GDN | EXPERTS | QSA | NGRAMS, LINEAR | {"gdn"}),
    "olmo_hybrid": ("OlmoHybridConfig", GDN | DENSE, LINEAR | {"gdn"}),
    "lara_mini": ("LaraMiniConfig", GDN | EXPERTS | WINDOWS, LINEAR | {"gdn"}),
    "kimi_linear": ("KimiLinearConfig", KDA | MLA, LINEAR | {"kda"}),
    "glm5_next": ("Glm5NextTextConfig", KDA | MLA | INDEXER | POOLED, LINEAR | SPARSE | STREAMS | {"kda"}),
    "bailing_hybrid": ("BailingHybridConfig", HYBRID | MLA | {"head_dim": 16}, LINEAR | {"kda"}),
    "deepseek_v4": (
        "DeepseekV4Config",
        ROUTED | INDEXER | V4,
        STREAMS | {"window_attention", "indexer", "compressor", "rope", "mhc_head"},
    ),
    "deepseek_v32": ("DeepseekV32Config", MLA | INDEXER, SPARSE),
    "glm_moe_dsa": ("GlmMoeDsaConfig", MLA | INDEXER | {"indexer_types": ["full", "shared", "full"]}, SPARSE),
}
# With larger weights, the gradients of any model in 16 bits are a tenth off, which would hide a fault.
GENTLE = {"initializer_range": 0.08}
INDEXED = [name for name, (_, _, parts) in MODELS.items() if "indexer" in parts]
ONLY_16_BITS = {"window_attention", "indexer", "mhc_pre", "mhc_post"}
# Each part's family and operators.
OPERATORS = {
    "gdn": ("gated_delta", "chunk_gated_delta_rule"),
    "kda": ("kda", "chunk_kda"),
    "convolution": ("short_conv", "causal_short_conv"),
    "gated_norm": ("gated_norm", "gated_rms_norm"),
    "latent_attention": ("latent_attention", "latent_sparse_attention"),
    "window_attention": ("sparse_mla", "npu_sparse_flash_mla"),
    "indexer": ("indexer", "npu_lightning_indexer"),
    "compressor": ("compressor", "pool_groups", "pool_overlapping_groups"),
    "rope": ("rope", "partial_rope"),
    "mhc_pre": ("mhc", "npu_mhc_pre_sinkhorn"),
    "mhc_post": ("mhc", "npu_mhc_post"),
    "mhc_head": ("mhc_head", "mhc_head"),
    "swiglu": ("swiglu", "clamped_swiglu"),
}
STEPS = {"gdn": ("recurrent", "recurrent_delta_rule"), "convolution": ("conv_cache", "conv_update")}


def small(name="qwen3_5", **options):
    torch.manual_seed(0)
    kind, sizes, _ = MODELS[name]
    config = getattr(transformers, kind)(**copy.deepcopy(COMMON | sizes | options))
    if name == "glm5_next":  # it has a head only together with its vision tower
        vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 32}
        whole = transformers.Glm5NextConfig(text_config=config, vision_config=vision)
        model = transformers.Glm5NextForConditionalGeneration(whole)
        model.set_attn_implementation(options.get("attn_implementation", "sdpa"))
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for label, parameter in model.named_parameters():
            if label.endswith("A_log"):  # as transformers draws them, most heads forget within a token
                parameter.uniform_(-4, -1)
            elif parameter.min() == parameter.max():  # zeros and ones would hide a parameter that is left out
                parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model


def plain_batch(device="cpu"):
    text = torch.randint(1, VOCABULARY, (2, TOKENS), generator=torch.Generator().manual_seed(1))
    return {"input_ids": text.to(device)}


def padded_batch(device="cpu", gaps=True):
    """Padding on the left of one row, and within and on the right of the other."""
    mask = torch.ones(2, TOKENS, dtype=torch.long, device=device)
    mask[1, :3] = 0
    if gaps:
        mask[0, 9] = mask[0, -2:] = 0
    return plain_batch(device) | {"attention_mask": mask}


def gradients(model, logits):
    model.zero_grad()
    (logits.float() * torch.arange(logits.numel(), device=logits.device).view_as(logits).sin()).sum().backward()
    return {name: each.grad.clone() for name, each in model.named_parameters() if each.grad is not None}


def logits_and_gradients(model, batch):
    logits = model(**batch).logits
    return logits.detach(), gradients(model, logits)


def assert_close(logits, expected):
    assert_within("logits", logits.detach(), expected.detach().double(), OUTPUTS)


def assert_same_gradients(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_within(name, actual[name], expected[name].double(), GRADIENTS)


def patched(model):
    """All that a swap could have left behind in the model's source file, and in the registry of attention."""
    source = vars(sys.modules[type(model).__module__]) | {"registry": transformers.AttentionInterface}
    classes = {name: each for name, each in source.items() if isinstance(each, type)}
    gc.collect()
    functions = {name: each for name, each in source.items() if callable(each)}
    methods = "__call__", "forward", "expand_kv", "_apply_gate", "get_interface"
    return functions | {(name, way): vars(each).get(way) for name, each in classes.items() for way in methods}


def watch_operators(monkeypatch, references):
    """Lists the part and the keywords of each call of an operator. With `references`, those run in its place."""
    calls = []

    def call(part, function, *args, **options):
        calls.append(("kda" if "gk" in options else part, options))
        return function(*args, **options)

    def stand_in(reference, first, *args, **options):
        with torch.autocast("cpu", enabled=False):
            results = reference(first, *args, **{key: each for key, each in options.items() if key != "chunk_size"})
        out, *others = results if isinstance(results, tuple) else (results,)
        out = out.to(first.dtype) if out.is_floating_point() else out
        others = [None if each is None else each.float() for each in others]
        return (out.contiguous(), *others) if isinstance(results, tuple) else out.contiguous()

    for part, (family, *names) in [*OPERATORS.items(), *STEPS.items()]:
        for name in names:
            function = getattr(generated, name)
            if references:
                module = importlib.import_module(f"cubeloom.specs.{family}.reference")
                function = partial(stand_in, getattr(module, "chunk_kda_states" if part == "kda" else name))
            monkeypatch.setattr(generated, name, partial(call, part, function))
    return calls


def assert_ran(swap, calls, parts):
    assert set(swap.calls) == parts and swap.calls == Counter(part for part, _ in calls)


def compare_in_f32(model, batch, calls, parts):
    """Returns the error of the logits, and the worst of a gradient."""
    expected_logits, expected = logits_and_gradients(model, batch)
    assert not calls
    with use_in_transformers(model, chunk_size=16) as swap:
        logits, actual = logits_and_gradients(model, batch)
    assert_ran(swap, calls, parts)
    assert_close(logits, expected_logits)
    assert_same_gradients(actual, expected)
    return relative_error(logits, expected_logits), max(relative_error(actual[key], expected[key]) for key in expected)


def compare_in_16_bits(model, dtype, batch, calls, parts):
    """Against the f32 model. Returns our errors of the logits and of all gradients, and then transformers' own.

    One near tie that falls the other way outweighs all rounding. So every run attends to the keys that ours selected,
    and the selections are compared apart.
    """
    narrow = copy.deepcopy(model).to(dtype)
    wide, lists, agreed = copy.deepcopy(narrow).float(), {}, []

    def pin(name, indexer, args, found):
        if name in lists:
            agreed.append((found.sort().values == lists[name].sort().values).all(-1).float().mean())
        return lists.setdefault(name, found)

    def run(model):
        with ExitStack() as hooks:
            for name in swap.parts["indexer"]:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(pin, name)))
            logits, found = logits_and_gradients(model, batch)
        return logits, torch.cat([found[name].flatten() for name in sorted(found)])

    with use_in_transformers(narrow, chunk_size=16) as swap:
        ours = run(narrow)
    theirs, exact = run(narrow), run(wide)
    assert_ran(swap, calls, parts)
    assert min(agreed) > 0.8
    errors = [relative_error(*pair) for each in (ours, theirs) for pair in zip(each, exact, strict=True)]
    assert errors[0] < 1.5 * errors[2] and errors[1] < 2 * errors[3], errors
    return errors
