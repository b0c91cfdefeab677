"""Calls of the context-parallel layers: how the ranks run them, and what their values and messages must be."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from unittest.mock import patch

import torch
import torch.distributed as dist
from calls import each_tensor
from delta_calls import (
    GATES,
    GDN,
    KDA,
    LIMITS,
    assert_unchanged,
    assert_within,
    each_float,
    floors,
    gdn_call,
    kda_call,
    widened,
    without,
)
from ranks import Message, recording
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.checkpoint import checkpoint

from cubeloom import layers
from cubeloom.specs.short_conv.reference import causal_short_conv

K, V = 16, 32
PROJECTED = KDA.activations[:3]
ALONG_TOKENS = {*GDN.activations, *KDA.activations, "do"}
SOFTPLUS = {"lower_bound": None, "safe_gate": False}


def data_among(messages):
    """Without those by which the ranks compare their calls."""
    return [each for each in messages if each.dtype != torch.int32]


def chain(place):
    """The ends name no sound neighbour, and a lone rank has no sound group, since neither may be used."""
    ranks = (-1, *place.order, place.order[-1])
    return {
        "cp_group": place.group if len(place.order) > 1 else object(),
        "prev_rank": ranks[place.position],
        "next_rank": ranks[place.position + 2],
        "cp_rank": place.position,
        "cp_size": len(place.order),
    }


def gdn_p2p(place, **given):
    return layers.chunk_gated_delta_rule_p2p(**chain(place) | given)


def kda_p2p(place, **given):
    return layers.fused_chunk_kda_p2p(**chain(place) | given)


def gdn_ulysses(place, **given):
    return layers.chunk_gated_delta_rule_ulysses(**given, cp_group=place.group)


def kda_ulysses(place, **given):
    return layers.fused_chunk_kda_ulysses(**given, cp_group=place.group)


def through_module(name, place, query, key, value, gate, beta, *, a_log, dt_bias, scale=None, **options):
    """Every rank must help to make a mesh that is out of order."""
    in_order = list(place.order) == sorted(place.order)
    mesh = DeviceMesh.from_group(place.group, "cpu") if in_order else DeviceMesh("cpu", place.order)
    module = getattr(layers, name)(mesh, **options)
    return module(query, key, value, gate, beta, a_log=a_log, dt_bias=dt_bias, scale=scale)


def gdn_whole(**given):
    return GDN.reference(**given)[0]


def convolved(place, given):
    """Query, key and value after their convolutions: over the ranks, or with no place by the reference."""
    projected = [given.pop(name).flatten(2) for name in PROJECTED]
    weights, biases = ([given.pop(f"{name}_{kind}", None) for name in PROJECTED] for kind in ("weight", "bias"))
    options = {"dilation": given.pop("dilation"), "cu_seqlens": given.get("cu_seqlens")}
    if place is None:
        return [causal_short_conv(*each, **options) for each in zip(projected, weights, biases, strict=True)]
    biases = None if biases[0] is None else biases
    links = {name: given.get(name, value) for name, value in chain(place).items()}
    outputs = layers.causal_short_convs_with_cp_halo(projected, weights, biases, **links, **options)
    assert isinstance(outputs, tuple)
    return outputs


def convolutions(place, **given):
    outputs = convolved(place, given)
    with torch.autocast("cpu", enabled=False):
        return torch.cat(outputs, 2)


def block(place, **given):
    """The convolutions and then the recurrence, as in a model. Their messages pass between the same ranks."""
    shapes = {name: given[name].shape for name in PROJECTED}
    outputs = {name: y.view(shape) for (name, shape), y in zip(shapes.items(), convolved(place, given), strict=True)}
    return KDA.reference(**outputs, **given) if place is None else kda_p2p(place, **outputs, **given)


# The usual decays are weak, so that a state still counts several ranks further on.
SIZES = {"heads": (1, 2), "dims": (K, V), "chunk_size": 16, "initial": False, "final": False}
gdn, kda = partial(gdn_call, l2norm=True, **SIZES), partial(kda_call, **SIZES)


def block_call(tokens, *, W=4, dilation=1, bias=True, **options):
    call, generator = kda(tokens, **options) | {"dilation": dilation}, torch.Generator().manual_seed(1)
    for name in PROJECTED:
        width = call[name][0, 0].numel()
        call[f"{name}_weight"] = torch.randn(width, 1, W, generator=generator).half() / 2
        if bias:
            call[f"{name}_bias"] = torch.randn(width, generator=generator).half() / 2
    return call


def convolutions_call(tokens, **options):
    call = block_call(tokens, **options)
    joined = torch.cat([call[name].flatten(2) for name in PROJECTED], 2)
    unused = ("gate", "beta", "a_log", "dt_bias", "chunk_size")
    return {name: value for name, value in call.items() if name not in unused} | {"do": joined.flip(1, 2)}


def states(call):
    value = call["v" if "v" in call else "value"]
    return [((len(value), value.shape[2], K, V), torch.float32)]


def halos(call):
    rows = (call["query_weight"].shape[-1] - 1) * call["dilation"]
    width = sum(len(call[f"{name}_weight"]) for name in PROJECTED)
    return [((len(call["query"]), rows, width), call["query"].dtype)] if rows else []


def halos_and_states(call):
    return halos(call) + states(call)


@dataclass(frozen=True)
class Layer:
    on_rank: Callable
    whole: Callable
    draw: Callable
    crossing: Callable | None = None  # shapes and dtypes of what crosses a cut in one pass; None for Ulysses

    def call(self, tokens, size, **options):
        return self.draw(tokens, **({} if self.crossing else {"heads": (size, 2 * size)}) | options)


LAYERS = {
    "GDN P2P": Layer(gdn_p2p, gdn_whole, gdn, states),
    "KDA P2P": Layer(kda_p2p, KDA.reference, kda, states),
    "GDN Ulysses": Layer(gdn_ulysses, gdn_whole, gdn),
    "KDA Ulysses": Layer(kda_ulysses, KDA.reference, kda),
    "P2P module": Layer(partial(through_module, "KimiDeltaAttentionP2PCP"), KDA.reference, kda, states),
    "Ulysses module": Layer(partial(through_module, "KimiDeltaAttentionUlyssesCP"), KDA.reference, kda),
    "halo": Layer(convolutions, partial(convolutions, None), convolutions_call, halos),
    "halo and KDA": Layer(block, partial(block, None), block_call, halos_and_states),
}
MODULES = ["P2P module", "Ulysses module"]


def forward(function, call, wanted=None):
    """Returns a function that runs the backward, and gives the result and the gradients of the tensors in `wanted`."""
    floats = [name for name, value in call.items() if torch.is_tensor(value) and value.is_floating_point()]
    leaves = {name: call[name].detach().requires_grad_() for name in wanted or floats if name != "do"}
    out = function(**without(call, "do") | leaves)

    def backward():
        out.backward(call["do"].to(out.dtype))
        return {"out.0": out.detach()} | {f"grad.{name}": leaf.grad for name, leaf in leaves.items()}

    return backward


def forwards_first(function, calls, wanted=None, step=1):
    backwards = [forward(function, call, wanted) for call in calls]
    return [backward() for backward in backwards[::step]][::step]


def with_options(function, calls, **options):
    return forwards_first(partial(function, **options), calls)


def by_position(function, names, *values):
    return function(**dict(zip(names, values, strict=True)))


def checkpointed(function, calls, reentrant):
    def recomputed(**given):
        return checkpoint(partial(by_position, function, list(given)), *given.values(), use_reentrant=reentrant)

    return forwards_first(recomputed, calls)


def with_two_backwards(function, calls):
    def after_one_backward(**given):
        out = function(**given)
        leaves = [value for value in given.values() if getattr(value, "requires_grad", False)]
        torch.autograd.grad(out, leaves, torch.ones_like(out), retain_graph=True)
        return out

    return forwards_first(after_one_backward, calls)


def without_gradients(function, calls):
    (call,) = calls
    with torch.no_grad():
        out = function(**each_float(lambda tensor: tensor.detach().requires_grad_(), without(call, "do")))
    assert not out.requires_grad
    return [{"out.0": out}]


def under_autocast(function, calls, widen, dtype=torch.float16):
    (call,) = calls
    with torch.autocast("cpu", dtype):
        return forwards_first(function, [call | {name: call[name].float() for name in widen}])


def losing_messages(function, calls, sender):
    send = dist.ProcessGroup.send

    def send_zeros(group, tensors, *rest):
        return send(group, [tensor.zero_() for tensor in tensors], *rest)

    with patch.object(dist.ProcessGroup, "send", send_zeros) if dist.get_rank() == sender else nullcontext():
        return forwards_first(function, calls)


def shards(call, lengths):
    pieces = {name: call[name].split(lengths, 1) for name in ALONG_TOKENS & call.keys()}
    return [call | {name: each[position] for name, each in pieces.items()} for position in range(len(lengths))]


def drive_rank(place, function, drive, calls):
    before = [each_tensor(torch.clone, call) for call in calls]
    with recording() as messages:
        results = drive(partial(function, place), calls)
    for call, copy in zip(calls, before, strict=True):
        assert_unchanged(call, copy)
    assert all(each["out.0"].is_contiguous() for each in results)
    return results, messages


def joined(results):
    """What belongs to tokens is laid end to end, and the parameters' gradients are summed."""

    def join(name):
        parts = [result[name] for result in results]
        by_token = name == "out.0" or name.removeprefix("grad.") in ALONG_TOKENS
        return torch.cat(parts, 1) if by_token else torch.stack(parts).double().sum(0)

    return {name: join(name) for name in results[0]}


def assert_values(layer, call, actual):
    expected, io = forward(layer.whole, widened(call))(), call["do"].dtype
    least = floors(call, expected) if "beta" in call else {}
    assert actual["out.0"].dtype == io
    for name, tensor in actual.items():
        assert_within(name, tensor, expected[name], LIMITS[io][name in GATES], least.get(name, 1e-30))


def assert_messages(layer, call, order, lengths, said, forwards, backwards):
    if layer.crossing is None:
        moved = sum(call[name].nbytes for name in ALONG_TOKENS & call.keys()) // len(order) * (len(order) > 1)
        for messages in said:
            exchanges = data_among(messages)
            assert len(messages) - len(exchanges) == (forwards + 2 * backwards) * (len(order) > 1)
            assert {each.method for each in exchanges} <= {"all_to_all"}
            sizes = [torch.Size(each.shape).numel() * each.dtype.itemsize for each in exchanges]
            assert sum(sizes) == (forwards + backwards) * moved
        return
    expected, starts = {rank: Counter() for rank in order}, call["cu_seqlens"].tolist() if "cu_seqlens" in call else []
    for earlier, later, cut in zip(order, order[1:], accumulate(lengths), strict=False):
        for tensor in layer.crossing(call) if cut not in starts else []:
            for sender, receiver, count in ((earlier, later, forwards), (later, earlier, backwards)):
                expected[sender][Message("send", receiver, *tensor)] += count
                expected[receiver][Message("recv", sender, *tensor)] += count
    compared = backwards if layer.crossing(call) else 0  # a convolution of width 1 sends nothing back
    comparisons = (forwards + compared) * (2 if layer.on_rank is block else 1) * (len(order) > 1)
    for counter in expected.values():
        counter += {Message("allreduce", None, (len(order), 7), torch.int32): comparisons}
    assert {rank: Counter(messages) for rank, messages in zip(order, said, strict=True)} == expected


def assert_every_message_is_received(order, said):
    sent, received = Counter(), Counter()
    for rank, messages in zip(order, said, strict=True):
        sent.update((rank, each.peer, each.shape) for each in messages if each.method == "send")
        received.update((each.peer, rank, each.shape) for each in messages if each.method == "recv")
    assert sent == received


def assert_matches(pool, name, lengths, calls=None, *, order=None, drive=forwards_first, passes=(1, 1), **options):
    """Values and messages. `passes` counts the forwards and backwards that communicate, and is None if that is open."""
    layer, order = LAYERS[name], order or range(len(lengths))
    calls = calls or [layer.call(options.pop("packed", sum(lengths)), len(lengths), **options)]
    by_rank = zip(*(shards(call, lengths) for call in calls), strict=True)
    results, said = zip(*pool.run(drive_rank, order, [(layer.on_rank, drive, own) for own in by_rank]), strict=True)
    for call, found in zip(calls, zip(*results, strict=True), strict=True):
        assert_values(layer, call, joined(found))
    assert_every_message_is_received(order, said)
    if passes:
        assert_messages(layer, calls[0], order, lengths, said, *passes)
