"""A mistake on one rank raises on all of them, before any data moves, and leaves the group fit for the next call."""

import re
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from delta_calls import changed, each_float, edit, resized, without
from parallel_calls import ALONG_TOKENS, LAYERS, assert_values, data_among, forward, joined, shards
from ranks import Pool, recording
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh

from cubeloom.layers import GatedDeltaNet, KimiDeltaAttention, ShortConv
from cubeloom.layers.peers import Peers

PATIENCE = 60
TOKENS = ALONG_TOKENS - {"do"}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


def outcome(place, function, *arguments):
    with recording() as messages:
        try:
            function(place, *arguments)
        except (TypeError, ValueError, RuntimeError) as error:
            return str(error), data_among(messages)
    return "no error", data_among(messages)


def assert_all_raise(pool, pattern, arguments, order=range(3)):
    for message, data in pool.run(outcome, order, arguments, PATIENCE):
        assert re.search(pattern, message, re.DOTALL), message
        assert not data


def call_with(place, function, call):
    return function(place, **without(call, "do"))


def bounds(*values):
    return {"cu_seqlens": torch.tensor(values)}


def with_gradients(call):
    return each_float(lambda tensor: tensor.detach().requires_grad_(), call)


def in_bf16(call):
    return {
        name: each.bfloat16() if getattr(each, "dtype", None) == torch.float16 else each for name, each in call.items()
    }


FIRST = r"(q|query|projected\[0\])"
# A change to the call of one of three ranks with five tokens, and what every rank's error must say.
ANY = {
    "another batch": (resized(0, 2, *TOKENS), rf"^{FIRST}: is .*\[1, .* on rank 0, but .*\[2, .* on rank 1"),
    "another dtype": (in_bf16, rf"^{FIRST}: is torch.float16 .* but torch.bfloat16"),
    "gradients": (with_gradients, rf"^{FIRST}: is .* without a gradient on rank 0, but .* with a gradient"),
    "bounds": (bounds(0, 7, 15), r"^cu_seqlens: is None on rank 0, but \[0, 7, 15\] on rank 1"),
    "bad bounds": (bounds(0, 7, 14), "^cu_seqlens: must rise"),
    "a bad tensor": (
        lambda call: call | {"v" if "v" in call else "value": torch.ones(1, 4, 2, 32)},
        r"^(v|value|projected)\b",
    ),
}
RULE = {"another scale": ({"scale": 0.5}, "^scale: is None on rank 0, but 0.5 on rank 1")}
CHAIN = {
    "a position twice": ({"cp_rank": 0}, "^cp_rank: must differ"),
    "a position past the end": ({"cp_rank": 3}, "^cp_rank: "),
    "too many ranks": ({"cp_size": 4}, "^cp_size: is 4"),
    "neighbours the wrong way round": ({"prev_rank": 2, "next_rank": 0}, "^prev_rank: is 2 on rank 1"),
}
LENGTH = {"another length": (resized(1, 6, *TOKENS), rf"^{FIRST}: is .* 5 tokens.* but .* 6 tokens")}
GATE = {"another gate": ({"lower_bound": -3.0}, "^lower_bound: is -5 on rank 0, but -3")}
NORM = {"no norm": ({"use_qk_l2norm_in_kernel": False}, "^use_qk_l2norm_in_kernel: is True on rank 0, but False")}
HALO = {
    "too few tokens": (resized(1, 2, *TOKENS), "^projected: has 2 tokens"),
    "fewer taps": (resized(2, 1, "query_weight", "key_weight", "value_weight"), r"^weights\[0\]: is .* on rank 1"),
    "a frozen weight": (edit("key_weight", lambda each: each.detach().requires_grad_()), r"^weights\[1\]: .* gradient"),
}
DIFFERENCES = {
    "GDN P2P": ANY | RULE | NORM | CHAIN,
    "KDA P2P": ANY | RULE | GATE | CHAIN,
    "halo": ANY | HALO | CHAIN,
    "GDN Ulysses": ANY | RULE | NORM | LENGTH,
    "KDA Ulysses": ANY | RULE | GATE | LENGTH,
    "P2P module": RULE | GATE,
    "Ulysses module": GATE | LENGTH,
}


@pytest.mark.parametrize("name, case", [(name, case) for name in DIFFERENCES for case in DIFFERENCES[name]])
def test_one_rank_differs(pool, name, case):
    layer, (change, pattern) = LAYERS[name], DIFFERENCES[name][case]
    calls = shards(layer.call(15, 3), [5] * 3)
    calls[1] = changed(calls[1], change)
    assert_all_raise(pool, pattern, [(call_with, layer.on_rank, call) for call in calls])


def test_many_bounds_differ_in_one(pool):
    layer, ends = LAYERS["halo"], [0] * 500 + [7, 15]
    calls = [call | {"cu_seqlens": ends} for call in shards(layer.call(15, 3), [5] * 3)]
    calls[2] |= {"cu_seqlens": [*ends[:-2], 8, 15]}
    assert_all_raise(pool, "^cu_seqlens: is .* on rank 2", [(call_with, layer.on_rank, call) for call in calls])


def test_ranks_call_different_functions(pool):
    arguments = [
        (call_with, LAYERS[name].on_rank, LAYERS[name].call(5, 3)) for name in ("halo", "KDA P2P", "GDN Ulysses")
    ]
    assert_all_raise(
        pool, "^the call: is causal_short_convs_with_cp_halo on rank 0, but fused_chunk_kda_p2p", arguments
    )


def through_layer(place, kind, x):
    mesh = DeviceMesh.from_group(place.group, "cpu")
    (ShortConv(8, device_mesh=mesh) if kind is ShortConv else kind(8, 1, 16, device_mesh=mesh))(x)


@pytest.mark.parametrize(
    "kind, x, pattern",
    [
        (ShortConv, torch.ones(1, 5, 9), "^x: expected shape"),
        (GatedDeltaNet, None, "^hidden_states: expected a tensor"),
        (KimiDeltaAttention, torch.ones(1, 5, 8).half(), "dtype"),
        (KimiDeltaAttention, torch.ones(1, 2, 8), "^projected: has 2 tokens"),
    ],
    ids=["width", "no tensor", "dtype", "tokens"],
)
def test_one_rank_of_a_layer_has_a_bad_input(pool, kind, x, pattern):
    assert_all_raise(pool, pattern, [(through_layer, kind, each) for each in (torch.ones(1, 5, 8), x)], range(2))


def compiled_layer(place, x):
    layer = ShortConv(8, device_mesh=DeviceMesh.from_group(place.group, "cpu"))
    torch.compile(layer, backend="eager")(x)


@pytest.mark.matrix
@pytest.mark.parametrize("x, pattern", [(torch.ones(1, 5, 9), "^x: expected"), (torch.ones(2, 5, 8), "^projected")])
def test_one_rank_of_a_compiled_layer_has_a_bad_input(pool, x, pattern):
    assert_all_raise(pool, pattern, [(compiled_layer, each) for each in (torch.ones(1, 5, 8), x)], range(2))


def after_known_lengths(place, function, calls):
    """Each rank comes back to a length that all have had before, with tensors that say they are on an accelerator."""
    with patch.object(torch.Tensor, "is_cpu", False), patch("cubeloom.layers.ulysses.fused_chunk_kda", values_only):
        for call in calls:
            call_with(place, function, call)
        return outcome(place, call_with, function, calls[place.position % 2])


def values_only(query, key, value, *rest, **options):
    return value


def test_ulysses_compares_lengths_that_it_has_seen(pool):
    layer = LAYERS["KDA Ulysses"]
    arguments = layer.on_rank, [layer.call(tokens, 3) for tokens in (5, 6)]
    for message, data in pool.run(after_known_lengths, range(3), [arguments] * 3, PATIENCE):
        assert re.match("query: .* 5 tokens.* 6 tokens", message) and not data


def out_of_step(place, function, call, skipping):
    """Rank 1 takes two backwards in the other order, or goes on to a third forward. Then all do it right."""
    function = partial(function, place)
    first, second = forward(function, call), forward(function, call)
    step = first if place.position != 1 else partial(forward, function, call) if skipping else second
    return outcome(place, lambda _: step()), forward(function, call)()


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "skipping", [False, pytest.param(True, marks=pytest.mark.matrix)], ids=["reordered", "left out"]
)
@pytest.mark.parametrize(
    "name", ["halo", *(pytest.param(name, marks=pytest.mark.matrix) for name in ("KDA P2P", "KDA Ulysses", "GDN P2P"))]
)
def test_backwards_out_of_step(pool, name, skipping):
    layer = LAYERS[name]
    call = layer.call(15, 3)
    arguments = [(layer.on_rank, each, skipping) for each in shards(call, [5] * 3)]
    outcomes, results = zip(*pool.run(out_of_step, range(3), arguments), strict=True)
    for message, data in outcomes:
        assert message.startswith("the call: is the backward of ") and not data
    assert_values(layer, call, joined(results))


def in_the_world(place, function, call):
    """The fourth rank of the default group takes no part."""
    return forward(partial(function, place, cp_group=None), call)()


@pytest.mark.toolchain
def test_a_chain_within_a_larger_group(pool):
    layer, order = LAYERS["halo"], (3, 0, 2)
    call = layer.call(15, 3)
    calls = shards(call, [5] * 3)
    for position, change in enumerate([resized(1, 2, *TOKENS), in_bf16, resized(0, 2, *TOKENS)]):
        wrong = [changed(each, change) if index == position else each for index, each in enumerate(calls)]
        assert_all_raise(pool, r"^projected\b", [(in_the_world, layer.on_rank, each) for each in wrong], order)
    assert_values(layer, call, joined(pool.run(in_the_world, order, [(layer.on_rank, each) for each in calls])))


@pytest.mark.parametrize(
    "backends, kind", [("cpu:gloo,cuda:nccl", "cpu"), ("cuda:nccl,cpu:gloo", "cpu"), ("cuda:nccl", "cuda")]
)
def test_the_hosts_compare_if_the_group_lets_them(monkeypatch, backends, kind):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: backends)
    monkeypatch.setattr(
        torch, "get_device_module", lambda device: SimpleNamespace(is_current_stream_capturing=lambda: True)
    )
    assert Peers(size=2).device.type == kind and Peers(size=2).capturing == (kind == "cuda")


def test_without_a_backend_for_the_cpu_they_compare_where_the_tensors_are(monkeypatch):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: "cuda:nccl")
    with FakeTensorMode():
        tokens = torch.empty(1, device="cuda:3")
    given = tokens, [tokens], torch.ones(1), [], None
    assert [str(Peers(size=2).holding(each).device) for each in given] == ["cuda:3"] * 2 + ["cuda"] * 3
