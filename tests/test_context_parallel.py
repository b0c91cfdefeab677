"""Context parallelism on two to four real processes, against the float64 references on the whole sequence.

Each operator takes half a minute to compile, and as long again for a rank that holds several packed sequences. So the
quick tests keep to the convolution and to Kimi Delta Attention with one sequence on a rank, all at one set of sizes.
"""

import os
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
from delta_calls import (
    changed,
    edit,
    head_major,
    resized,
)
from parallel_calls import (
    ALONG_TOKENS,
    LAYERS,
    MODULES,
    PROJECTED,
    SOFTPLUS,
    K,
    V,
    assert_matches,
    checkpointed,
    convolutions_call,
    data_among,
    forward,
    forwards_first,
    losing_messages,
    shards,
    under_autocast,
    with_options,
    with_two_backwards,
    without_gradients,
)
from ranks import Pool, recording


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    pool = Pool(tmp_path_factory.mktemp("ranks"))
    yield pool
    pool.stop()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.matrix)


# Each rank's tokens, and the global ranks in the order of the sequence.
CHAIN_CASES = {
    "two ranks of whole chunks": ([32, 16], (0, 1)),
    "four unequal shards, out of order": ([3, 19, 5, 7], (2, 0, 3, 1)),
    "a subgroup out of order": ([9, 5, 9], (3, 0, 2)),
    "one rank": ([9], (2,)),
}


@pytest.mark.toolchain
class TestValuesAndMessages:
    @pytest.mark.parametrize("case", CHAIN_CASES)
    @pytest.mark.parametrize("name", ["KDA P2P", slow("GDN P2P"), "halo"])
    def test_chain(self, pool, name, case):
        lengths, order = CHAIN_CASES[case]
        assert_matches(pool, name, lengths, order=order)

    @pytest.mark.parametrize("name", ["KDA P2P", slow("GDN P2P")])
    def test_shards_of_one_token(self, pool, name):
        assert_matches(pool, name, [1, 1, 9, 1])

    @pytest.mark.matrix
    @pytest.mark.parametrize("name, size", [("GDN P2P", 3), ("KDA P2P", 3), ("GDN Ulysses", 2)])
    def test_a_head_major_batch_with_groups_of_three_and_a_scale(self, pool, name, size):
        call = LAYERS[name].call(5 * size, size, batch=2, heads=(2, 6), scale=0.7)
        assert_matches(pool, name, [5] * size, [head_major(call)])

    @pytest.mark.parametrize(
        "name, order",
        [
            ("KDA Ulysses", (0, 2, 3)),
            ("KDA Ulysses", (2,)),
            slow("GDN Ulysses", (0, 1, 2, 3)),
            slow("GDN Ulysses", (2,)),
        ],
        ids=str,
    )
    def test_ulysses(self, pool, name, order):
        assert_matches(pool, name, [5] * len(order), order=order)

    @pytest.mark.parametrize(
        "backend, order", [("triton", (1, 3)), slow("eager", (2, 0, 3, 1)), slow("eager", (2,))], ids=str
    )
    @pytest.mark.parametrize("name", MODULES)
    def test_module_with_parameters_of_other_ranks(self, pool, name, backend, order):
        call = LAYERS[name].call(4 * len(order), len(order), scale=0.7, lower_bound=-3.0)
        call |= {"a_log": call["a_log"].view(1, 1, -1, 1), "dt_bias": call["dt_bias"].view(-1, K)}
        assert_matches(pool, name, [4] * len(order), [call], order=order, drive=partial(with_options, backend=backend))

    @pytest.mark.parametrize(
        "lengths, options",
        [
            ([3, 3, 3], {"batch": 2}),
            ([6, 9, 6], {"dilation": 2}),
            ([2], {}),
            slow([1, 5, 1], {"W": 1, "dilation": 2, "bias": False}),
        ],
        ids=str,
    )
    def test_halo(self, pool, lengths, options):
        assert_matches(pool, "halo", lengths, **options)

    def test_halo_with_flat_weights(self, pool):
        call = convolutions_call(10)
        assert_matches(pool, "halo", [5, 5], [call | {f"{x}_weight": call[f"{x}_weight"][:, 0] for x in PROJECTED}])

    @pytest.mark.matrix
    @pytest.mark.parametrize(
        "name, options",
        [("GDN P2P", {"heads": (1, 1), "l2norm": False}), *((name, SOFTPLUS) for name in MODULES)],
        ids=str,
    )
    def test_other_combination(self, pool, name, options):
        assert_matches(pool, name, [5] * 3, **options)

    @pytest.mark.parametrize("name, sender, spoiled", [("KDA P2P", 0, "out.0"), slow("GDN P2P", 1, "grad.k")])
    def test_a_lost_state_would_show(self, pool, name, sender, spoiled):
        with pytest.raises(AssertionError, match=f"{spoiled} is off"):
            assert_matches(pool, name, [9, 9], drive=partial(losing_messages, sender=sender))


# The lengths of the sequences, for four ranks of 6 tokens. A halo has 3.
PACKINGS = {
    "one sequence": [24],
    "ranks with one fragment": [2, 19, 3],
    "two cuts at sequence starts": [6, 8, 4, 6],
    "every cut at a sequence start": [6, 2, 4, 6, 6],
    "a fragment that only sends, and one that only receives": [6, 12, 6],
    "starts inside the halos": [5, 5, 5, 9],
    "two starts inside a halo": [4, 1, 19],
    "starts just after the cuts": [7, 7, 7, 3],
    "empty sequences at the ends, at a cut and within a rank": [0, 6, 0, 0, 8, 0, 10, 0],
}


@pytest.mark.toolchain
class TestPacked:
    @pytest.mark.parametrize("case", PACKINGS)
    @pytest.mark.parametrize("name", [slow("GDN P2P"), "halo"])
    def test_chain(self, pool, name, case):
        assert_matches(pool, name, [6] * 4, packed=PACKINGS[case])

    @pytest.mark.parametrize("name", ["KDA P2P", slow("GDN P2P")])
    def test_shards_of_one_token(self, pool, name):
        assert_matches(pool, name, [1] * 4, packed=[3, 1])

    @pytest.mark.matrix
    @pytest.mark.parametrize("name", ["GDN P2P", "halo and KDA"])
    def test_fragments_of_two_chunks_on_a_subgroup(self, pool, name):
        assert_matches(pool, name, [20] * 3, order=(3, 0, 2), packed=[2, 36, 19, 3], index=torch.int64)

    @pytest.mark.matrix
    @pytest.mark.parametrize("name, size", [("GDN Ulysses", 3), ("KDA Ulysses", 2), ("GDN P2P", 1), ("KDA P2P", 1)])
    def test_whole_sequences_on_a_rank(self, pool, name, size):
        assert_matches(pool, name, [12 // size] * size, packed=[4, 0, 3, 5])

    def test_dilated_halo(self, pool):
        assert_matches(pool, "halo", [7] * 4, packed=[2, 9, 10, 7], dilation=2)

    @pytest.mark.matrix
    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing(self, pool, reentrant):
        drive = partial(checkpointed, reentrant=reentrant)
        assert_matches(pool, "halo and KDA", [5] * 3, packed=[5, 3, 7], drive=drive, passes=(2, 1))


@pytest.mark.toolchain
class TestAutograd:
    @pytest.mark.parametrize("step", [1, -1], ids=["in order", "in reverse"])
    @pytest.mark.parametrize("name", ["halo and KDA", slow("GDN P2P"), slow("GDN Ulysses")])
    def test_two_forwards_before_their_backwards(self, pool, name, step):
        first = LAYERS[name].call(15, 3)
        second = first | {each: first[each].flip(1) for each in ALONG_TOKENS & first.keys()}
        assert_matches(pool, name, [5] * 3, [first, second], drive=partial(forwards_first, step=step), passes=(2, 2))

    @pytest.mark.parametrize("reentrant", [False, True])
    @pytest.mark.parametrize("name", ["halo and KDA", slow("GDN P2P"), slow("GDN Ulysses")])
    def test_checkpointing(self, pool, name, reentrant):
        """Without reentry, recomputation ends at the last kept tensor, which is before Ulysses' last exchange."""
        passes = (2, 1) if reentrant or LAYERS[name].crossing else None
        assert_matches(pool, name, [5] * 3, drive=partial(checkpointed, reentrant=reentrant), passes=passes)

    @pytest.mark.parametrize("name", ["halo", slow("KDA P2P"), slow("GDN P2P")])
    def test_a_retained_graph_serves_again(self, pool, name):
        assert_matches(pool, name, [5] * 3, drive=with_two_backwards, passes=(1, 2))

    @pytest.mark.parametrize("name", ["halo and KDA", "KDA Ulysses", slow("GDN P2P")])
    def test_no_grad(self, pool, name):
        assert_matches(pool, name, [5] * 3, drive=without_gradients, passes=(1, 0))

    @pytest.mark.parametrize(
        "name, wanted",
        [
            ("halo", ["key"]),
            ("halo", ["query_weight", "value_bias"]),
            ("KDA P2P", ["a_log", "dt_bias"]),
            slow("halo and KDA", ["value_weight", "gate"]),
            slow("KDA Ulysses", ["dt_bias"]),
            slow("GDN P2P", ["q"]),
            slow("GDN Ulysses", ["v", "beta"]),
        ],
        ids=str,
    )
    def test_some_gradients_alone(self, pool, name, wanted):
        assert_matches(pool, name, [5] * 3, drive=partial(forwards_first, wanted=wanted), passes=None)

    @pytest.mark.parametrize(
        "name, widen",
        [
            ("KDA P2P", ("query", "gate", "beta")),
            ("halo", ()),
            slow("KDA Ulysses", ("query", "key", "value")),
            slow("GDN P2P", ("q", "k", "v")),
            slow("GDN Ulysses", ("q", "k")),
        ],
        ids=str,
    )
    def test_autocast(self, pool, name, widen):
        """Activations in f32 are converted as on one device, and the states stay in f32."""
        assert_matches(pool, name, [5] * 3, drive=partial(under_autocast, widen=widen))

    def test_a_halo_keeps_its_dtype_under_another_autocast(self, pool):
        assert_matches(pool, "halo", [5] * 3, drive=partial(under_autocast, widen=(), dtype=torch.bfloat16))


def refusal(place, function, given):
    with recording() as messages:
        try:
            function(place, **given)
        except (TypeError, ValueError) as error:
            return error, data_among(messages)
    return None, data_among(messages)


def boundaries(*values):
    return {"cu_seqlens": torch.tensor(values)}


def packed_batch(call):
    return resized(0, 2, *ALONG_TOKENS - {"do"})(call) | boundaries(0, 4, 15)


PLACES = {
    "a position past the end": ({"cp_rank": 3}, ValueError, "cp_rank"),
    "a negative position": ({"cp_rank": -1}, ValueError, "cp_rank"),
}
BOUNDARIES = {
    "the boundaries of one rank": (boundaries(0, 2, 5), ValueError, "cu_seqlens"),
    "boundaries that fall": (boundaries(0, 12, 11, 15), ValueError, "cu_seqlens"),
    "boundaries in f32": (boundaries(0.0, 15.0), TypeError, "cu_seqlens"),
    "a packed batch": (packed_batch, ValueError, "cu_seqlens"),
}
GDN_ERRORS = BOUNDARIES | {
    "k of another width": (resized(3, 8, "k"), ValueError, "k"),
    "v of another length": (resized(1, 4, "v"), ValueError, "v"),
    "beta of rank 4": (edit("beta", lambda beta: beta[..., None]), ValueError, "beta"),
    "v in f32": (edit("v", torch.Tensor.float), ValueError, "v"),
    "chunks of 48": ({"chunk_size": 48}, ValueError, "chunk_size"),
    "a scale that is no number": ({"scale": "1"}, TypeError, "scale"),
}
KDA_ERRORS = BOUNDARIES | {
    "gate of the width of value": (resized(3, V, "gate"), ValueError, "gate"),
    "too many of a_log": (resized(0, 9, "a_log"), ValueError, "a_log"),
    "too few of dt_bias": (resized(0, K, "dt_bias"), ValueError, "dt_bias"),
    "dt_bias in f64": (edit("dt_bias", torch.Tensor.double), TypeError, "dt_bias"),
    "beta in f64": (edit("beta", torch.Tensor.double), TypeError, "beta"),
    "chunks of 48": ({"chunk_size": 48}, ValueError, "chunk_size"),
    "a bound of 0": ({"lower_bound": 0.0}, ValueError, "lower_bound"),
    "safe_gate with no bound": ({"lower_bound": None}, ValueError, "lower_bound|safe_gate"),
}
HALO_ERRORS = BOUNDARIES | {
    "fewer tokens than the halo": ({"dilation": 2}, ValueError, "projected"),
    "halos of two lengths": (resized(2, 3, "value_weight"), ValueError, "weights?"),
    "a weight of other channels": (resized(0, 8, "value_weight"), ValueError, "weights?"),
    "a bias of other channels": (resized(0, 8, "value_bias"), ValueError, "bias(es)?"),
    "a bias of another dtype": (edit("value_bias", torch.Tensor.float), TypeError, "bias(es)?"),
    "tensors of two batches": (resized(0, 2, "value"), ValueError, "projected"),
    "a dilation of 0": ({"dilation": 0}, ValueError, "dilation"),
}
# For three ranks of five tokens: a change to each rank's call, the error, and a word of its message.
ERRORS = {
    "GDN P2P": GDN_ERRORS | PLACES,
    "KDA P2P": KDA_ERRORS | PLACES,
    "halo": HALO_ERRORS | PLACES,
    "GDN Ulysses": GDN_ERRORS | {"heads that do not divide": (resized(2, 2, "q", "k"), ValueError, "heads")},
    "KDA Ulysses": KDA_ERRORS | {"heads that do not divide": (resized(2, 2, "query", "key"), ValueError, "heads")},
    **dict.fromkeys(MODULES, {"an unknown back end": ({"backend": "cuda"}, ValueError, "backend")}),
}


@pytest.mark.parametrize("name, case", [(name, case) for name in ERRORS for case in ERRORS[name]])
def test_bad_argument_raises_before_any_data_moves(pool, name, case):
    layer, (change, kind, word) = LAYERS[name], ERRORS[name][case]
    arguments = [(layer.on_rank, changed(shard, change)) for shard in shards(layer.call(15, 3), [5] * 3)]
    outcomes = pool.run(refusal, range(3), arguments)
    if any(messages for _, messages in outcomes):
        pool.stop()
    for error, messages in outcomes:
        assert error is not None and not messages
        with pytest.raises(kind, match=rf"\b({word})\b"):
            raise error


def outlive(place, function, call, dying):
    """How long this rank takes to get an error, or None if it gets none."""
    dist.barrier(place.group)
    if place.position == dying:
        os._exit(1)
    start = time.monotonic()
    try:
        forward(partial(function, place), call)()
    except RuntimeError:
        return time.monotonic() - start
    return None


@pytest.mark.toolchain
@pytest.mark.parametrize("name", ["KDA P2P", slow("halo")])
def test_a_rank_that_dies_gives_its_peers_an_error(pool, name, patience=4):
    """Rank 3 is no neighbour of the dead rank, so only the group's time-out can end its wait."""
    layer, lengths = LAYERS[name], [5] * 4
    assert_matches(pool, name, lengths)  # compiling takes longer than the time-out
    arguments = [(layer.on_rank, shard, 1) for shard in shards(layer.call(20, 4), lengths)]
    first, _, *later = pool.run(outlive, range(4), arguments, patience, dying=1)
    assert all(seconds is not None and seconds < 4 * patience for seconds in (first, *later))
