"""Decoding with states and caches: a prompt and its steps against the whole sequence."""

import copy
import importlib
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from calls import running_on, targets
from delta_calls import assert_within
from helpers import needs_gpu
from test_layers import plain_delta

from cubeloom import generated
from cubeloom.adapters import fla, sglang, vllm_ascend
from cubeloom.layers import GatedDeltaNet, KimiDeltaAttention, ShortConv
from cubeloom.specs.recurrent.reference import recurrent_delta_rule
from cubeloom.specs.short_conv.reference import causal_short_conv

QUICK = ("1.2.0", 2)
FAMILIES = [importlib.import_module(f"cubeloom.generated.{name}") for name in ("recurrent", "conv_cache")]
FAMILIES += [importlib.import_module(f"cubeloom.generated.{name}") for name in ("gated_delta", "kda")]
LAYERS = {
    "gdn": partial(GatedDeltaNet, 32, 1, 16, num_value_heads=4, chunk_size=16),
    "kda": partial(KimiDeltaAttention, 32, 2, 16, chunk_size=16),
}
each_layer = pytest.mark.parametrize("name", ["gdn", pytest.param("kda", marks=pytest.mark.matrix)])


@contextmanager
def decoding(target):
    torch.manual_seed(0)
    with running_on(target, FAMILIES, "f32") as device, torch.no_grad():
        yield device


def assert_close(actual, expected):
    assert_within("result", actual, expected.double(), 1e-4)


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def layer_and_whole(name, device):
    layer = LAYERS[name](device=device)
    layer.A_log.uniform_(-4, -1)  # so that the prompt is remembered
    return layer, lambda x: plain_delta(copy.deepcopy(layer).double(), x.double())


def used_cache(layer, slots, **options):
    cache = layer.new_cache(slots, **options)
    for tensor in cache:
        tensor.normal_()
    return cache


@targets(QUICK, modes=[QUICK, ("1.0.0", 1), ("1.1.0", 2)])
@each_layer
@pytest.mark.parametrize("prompt", [2, pytest.param(21, marks=pytest.mark.matrix)])
def test_a_prompt_and_steps_in_slots_that_were_used(name, prompt, target):
    with decoding(target) as device:
        layer, whole = layer_and_whole(name, device)
        cache, slots = used_cache(layer, 5), integers([3, -1, 0], device)
        x, before = torch.randn(3, prompt + 3, 32, device=device), copy.deepcopy(cache)
        cache.reset(slots)
        y = torch.cat([layer(each, cache=cache, slots=slots) for each in x.split([prompt, 1, 1, 1], 1)], 1)
    assert_close(y[::2], whole(x)[::2])
    assert all(torch.equal(new[[1, 2, 4]], old[[1, 2, 4]]) for new, old in zip(cache, before, strict=True))


@targets(QUICK, modes=[QUICK])
@each_layer
def test_rejected_drafts_are_undone(name, target):
    """Each call has one token and two drafts, of which the two sequences accept different numbers."""
    with decoding(target) as device:
        layer, whole = layer_and_whole(name, device)
        cache, slots = used_cache(layer, 7, drafts=2), integers([[5, 0, 2], [1, 6, 3]], device)
        before = copy.deepcopy(cache)
        cache.reset(slots)
        prompt = torch.randn(2, 4, 32, device=device)
        kept = [[pair] for pair in zip(prompt, layer(prompt, cache=cache, slots=slots), strict=True)]
        accepted = [1, 1]
        for counts in ([1, 3], [2, 1], [3, 2], [3, 3]):
            x = torch.randn(2, 3, 32, device=device)
            y = layer(x, cache=cache, slots=slots, accepted=integers(accepted, device))
            for row, count in enumerate(accepted := counts):
                kept[row].append((x[row, :count], y[row, :count]))
    for pairs in kept:
        x, y = (torch.cat(each)[None] for each in zip(*pairs, strict=True))
        assert_close(y, whole(x))
    assert all(torch.equal(new[4], old[4]) for new, old in zip(cache, before, strict=True))


@targets(modes=[QUICK])
@each_layer
@pytest.mark.parametrize("longest", [5, 60])
def test_a_prompt_packed_with_the_steps_of_others(name, longest, target):
    with decoding(target) as device:
        layer, whole = layer_and_whole(name, device)
        cache, (old, new) = layer.new_cache(3), torch.randn(2, 1, longest, 32, device=device)
        layer(old[:, :4], cache=cache, slots=integers([2], device))
        bounds, slots = integers([0, 1, 1, 1 + longest], device), integers([2, 1, 0], device)
        y = layer(torch.cat([old[:, 4:5], new], 1), bounds, cache=cache, slots=slots)
    assert_close(y, torch.cat([whole(old)[:, 4:5], whole(new)], 1))
    assert not any(each[1].any() for each in cache)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("tokens, drafted", [(1, False), (3, True), (40, False)])
@torch.no_grad()
def test_no_call_reads_the_device(name, tokens, drafted):
    """A tensor on `meta` has nothing to read."""
    layer, slots = LAYERS[name](device="meta"), integers([[0, 1, 2]] * 2, "meta")
    cache, x = layer.new_cache(6, drafts=2), torch.empty(2, tokens, 32, device="meta")
    cache.reset(slots)
    assert layer(x, cache=cache, slots=slots, accepted=slots[:, 0] if drafted else None).shape == x.shape


@needs_gpu
@pytest.mark.cuda_kernels
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_step_replays_in_a_cuda_graph(name):
    layer, whole = layer_and_whole(name, "cuda")
    cache, slots, x = layer.new_cache(4), integers([0, 1], "cuda"), torch.randn(2, 5, 32, device="cuda")
    token, graph, found = x[:, :1].clone(), torch.cuda.CUDAGraph(), []
    layer(token, cache=cache, slots=slots)
    with torch.cuda.graph(graph):
        y = layer(token, cache=cache, slots=slots)
    slots += 2
    for each in x.split(1, 1):
        token.copy_(each)
        graph.replay()
        found.append(y.clone())
    assert_close(torch.cat(found, 1), whole(x))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda cache, slots: {"slots": slots}, "^slots: needs a cache"),
        (lambda cache, slots: {"cache": cache.states}, "^cache: expected what `new_cache` returns"),
        (
            lambda cache, slots: {"cache": cache, "slots": slots[:, 0], "accepted": slots[:, 0]},
            "^slots: with `accepted`",
        ),
        (
            lambda cache, slots: {"cache": cache, "slots": slots, "accepted": slots[:, 0]},
            "^cache: has room for 1 draft",
        ),
    ],
)
@torch.no_grad()
def test_a_bad_call_is_named_and_changes_nothing(call, message):
    layer = LAYERS["gdn"]()
    cache = layer.new_cache(6, drafts=1)
    with pytest.raises((TypeError, ValueError), match=message):
        layer(torch.ones(2, 3, 32), **call(cache, torch.arange(6).view(2, 3)))
    assert not any(each.any() for each in cache)


def test_a_dilated_convolution_keeps_no_cache():
    with pytest.raises(ValueError, match="^dilation: "):
        ShortConv(8, dilation=2).new_cache(1)


def delta_inputs(device, by_channel):
    q, k = torch.nn.functional.normalize(torch.randn(2, 2, 5, 1, 16, device=device), dim=-1)
    g = -torch.rand(2, 5, 4, *[16] * by_channel, device=device) / 4
    return q, k, torch.randn(2, 5, 4, 24, device=device), g, torch.rand(2, 5, 4, device=device)


@targets(modes=[QUICK])
@pytest.mark.parametrize("by_channel", [False, True])
@pytest.mark.parametrize("v_first", [False, True])
def test_flas_recurrences_continue_its_chunks(by_channel, v_first, target):
    pair = (fla.chunk_kda, fla.fused_recurrent_kda), (fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule)
    chunked, recurrent = pair[not by_channel]
    with decoding(target) as device:
        q, k, v, g, beta = delta_inputs(device, by_channel)
        options = {"output_final_state": True, "state_v_first": v_first, "use_qk_l2norm_in_kernel": True}
        whole, end = chunked(q, k, v, g=g, beta=beta, **options)
        state = None
        for function, t in ((chunked, slice(3)), (recurrent, slice(3, 4)), (recurrent, slice(4, 5))):
            o, state = function(q[:, t], k[:, t], v[:, t], g=g[:, t], beta=beta[:, t], initial_state=state, **options)
            assert_close(o, whole[:, t])
    assert_close(state, end)


@targets(modes=[QUICK])
def test_vllms_pool_has_the_state_after_each_token(target):
    with decoding(target) as device:
        q, k, v, g, beta = delta_inputs(device, False)
        pool, slots = torch.randn(12, 4, 24, 16, device=device), integers([[7, 0, 9, 3, 4], [11, 1, 2, 10, 8]], device)
        before, packed = pool.clone(), [each.flatten(0, 1) for each in (q, k, v, g, beta, slots)]
        o = vllm_ascend.npu_recurrent_gated_delta_rule(
            *(*packed[:3], pool),
            **dict(zip(("g", "beta", "ssm_state_indices"), packed[3:], strict=True)),
            actual_seq_lengths=integers([0, 5, 5], device),
            num_accepted_tokens=integers([3, 1], device),
        )
    options = {"initial_state": before[[9, 11]].mT, "output_final_state": True}
    for t in range(1, 6):
        expected, state = recurrent_delta_rule(q[:, :t], k[:, :t], v[:, :t], g=g[:, :t], beta=beta[:, :t], **options)
        assert_close(pool[slots[:, t - 1].long()].mT, state)
    assert_close(o, expected.flatten(0, 1))
    assert torch.equal(pool[5:7], before[5:7])


@targets(modes=[QUICK])
def test_vllms_kda_skips_slot_0(target):
    with decoding(target) as device:
        q, k, v, g, beta = (each[:, :1] for each in delta_inputs(device, True))
        before = (pool := torch.randn(3, 4, 24, 16, device=device)).clone()
        o, _ = vllm_ascend.fused_recurrent_kda(q, k, v, g, beta, None, pool, ssm_state_indices=integers([0, 2], device))
    expected, state = recurrent_delta_rule(
        q, k, v, gk=g, beta=beta, initial_state=before[::2].mT, output_final_state=True, l2_norm=True
    )
    assert_close(o[1], expected[1])
    assert_close(pool[2].mT, state[1])
    assert torch.equal(pool[:2], before[:2])


@targets(modes=[QUICK])
@pytest.mark.parametrize("is_kda", [False, True])
def test_sglangs_gates_are_formed_inside(is_kda, target):
    with decoding(target) as device:
        q, k, v, a, b = delta_inputs(device, is_kda)
        A_log, bias, pool = (torch.randn(shape, device=device) for shape in (4, a.shape[2:], (3, 4, 16, 24)))
        before, slots = pool.clone(), integers([-1, 1], device)
        o = sglang.fused_sigmoid_gating_delta_rule_update_npu(
            A_log, a, bias.flatten(), 1.0, 20.0, 3 * q, 3 * k, v, b, pool, slots, None, True, is_kda=is_kda
        )
    decay = {"gk" if is_kda else "g": -A_log.exp().view(4, *[1] * is_kda) * torch.nn.functional.softplus(a + bias)}
    start = torch.stack([0 * before[0], before[1]])
    expected, state = recurrent_delta_rule(
        q, k, v, beta=b.sigmoid(), initial_state=start, output_final_state=True, **decay
    )
    assert_close(o, expected)
    assert_close(pool[1], state[1])
    assert torch.equal(pool[::2], before[::2])


def by_fla(x, weight, bias):
    cache = x.new_zeros(2, 96, 4)
    return [fla.causal_conv1d_update(each, cache, None, weight, bias, "silu")[0] for each in x.split(1, 1)]


def by_sglang(x, weight, bias):
    cache, slots = x.new_zeros(3, 3, 96).mT, integers([2, 0], x.device)
    update = partial(sglang.causal_conv1d_update_npu, conv_state_indices=slots)
    return [update(each.mT, cache, weight, bias, "silu").mT for each in x.split([2, 1, 3], 1)]


def by_vllm(x, weight, bias):
    """The prompt finds its slots used."""
    cache, slots, found = torch.randn(3, 5, 96, device=x.device), integers([2, 0], x.device), []
    for number, each in enumerate(x.split([2, 1, 3], 1)):
        rows, bounds = each.flatten(0, 1), integers([0, 1, 2], x.device) * each.shape[1]
        flags = None if number else torch.zeros(2, dtype=torch.bool, device=x.device)
        vllm_ascend.npu_causal_conv1d_custom(
            out := torch.empty_like(rows),
            rows,
            weight.T,
            cache,
            bias,
            bounds,
            slots,
            flags,
            None,
            1,
            -1,
            min(number, 1),
        )
        found.append(out.view(each.shape))
    return found


@targets(modes=[QUICK])
@pytest.mark.parametrize("steps", [by_fla, by_sglang, by_vllm])
def test_the_convolution_in_steps(steps, target):
    with decoding(target) as device:
        x, weight, bias = (torch.randn(shape, device=device) for shape in ((2, 6, 96), (96, 4), 96))
        assert_close(torch.cat(steps(x, weight, bias), 1), causal_short_conv(x, weight[:, None], bias))


def test_values_may_be_narrower_than_keys():
    q, v = torch.empty(1, 1, 1, 16, device="meta"), torch.empty(1, 1, 1, 16, dtype=torch.float16, device="meta")
    assert fla.fused_recurrent_gated_delta_rule(q, q, v)[0].dtype == torch.float16


def test_a_gradient_through_a_step_is_refused():
    q, states = torch.empty(1, 1, 1, 16, device="meta", requires_grad=True), torch.empty(1, 1, 16, 16, device="meta")
    with pytest.raises(RuntimeError, match="delta_rule_update.* no autograd formula"):
        generated.delta_rule_update(q, q, q, states).sum().backward()
