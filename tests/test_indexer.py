"""The five lightning-indexer operators, on the virtual Ascend core and on CUDA.

Each new combination of static sizes, dtypes, layout and back end is compiled for seconds. So most tests vary only
lengths and values, on one back end, and BSND is quick only on CUDA.
"""

import pytest
import torch
from calls import assert_close, each_tensor, load_golden, running_on, targets
from helpers import needs_gpu
from indexer_cases import (
    ALL,
    COMPRESSED,
    DENSE,
    GIVEN,
    HIGHEST,
    LISTED,
    LOSSES,
    LOWEST,
    LSE,
    SELECT,
    SPARSE,
    assert_results,
    inputs,
    integers,
    length_vectors,
    result_types,
    strided,
    trained,
)

from cubeloom import generated
from cubeloom.generated import indexer
from cubeloom.simulator import simulate
from cubeloom.specs.indexer import reference

HOME = ("1.2.0", 2)
GOLDEN = [
    *((SELECT, case) for case in ("bsnd_mode0_ties", "bsnd_paged_causal", "tnd_causal_r4")),
    *((GIVEN, case) for case in ("bsnd_r1", "bsnd_r4_seqused", "tnd_r4_residual")),
    *((LSE, case) for case in ("bsnd", "tnd_ragged")),
    *((DENSE, case) for case in ("bsnd_peaked_floor", "bsnd_rope", "tnd_no_rope")),
    *((SPARSE, case) for case in ("bsnd_no_rope_unnormalised", "bsnd_rope", "tnd_rope")),
]
HALF = ["query", "key", "query_index", "key_index", "query_rope", "key_rope"]

at_home = targets(HOME, modes=[HOME])


def at_home_with(names, quick, slow):
    """Each of some tuples of values on CUDA and on one back end, where the slow ones are left to the long matrix."""
    rows = []
    for values in (*quick, *slow):
        label, marks = "-".join(map(str, values)), [pytest.mark.toolchain, *[pytest.mark.matrix] * (values in slow)]
        rows.append(pytest.param(*values, HOME, id=f"{label}-{HOME[0]}-{HOME[1]}", marks=marks))
        rows.append(pytest.param(*values, "cuda", id=f"{label}-cuda", marks=pytest.mark.cuda_kernels))
    return pytest.mark.parametrize(f"{names}, target", rows)


both_layouts = at_home_with("layout", quick=[("TND",)], slow=[("BSND",)])
both_pagings = at_home_with("layout, page", quick=[("BSND", 16)], slow=[("TND", 7)])


def assert_matches(name, arguments, expected=None):
    actual = getattr(generated, name)(**arguments)
    assert [each.dtype for each in actual] == result_types(name, arguments)
    assert_results(name, actual, expected or getattr(reference, name)(**arguments))
    return actual


@targets(("1.2.0", 2))
def test_many_packed_queries(target):
    with running_on(target, indexer, "f16") as device:
        assert_matches(SELECT, inputs(SELECT, queries=(250, 0, 9), keys=(600, 4, 9), device=device))


@pytest.mark.matrix
@pytest.mark.toolchain
def test_a_packed_batch_does_not_pay_for_other_sequences_keys():
    def cycles(layout):
        with simulate(sample=10**9) as run:
            generated.npu_lightning_indexer(**inputs(SELECT, (256,) * 16, (256,) * 16, layout))
        return run.cycles

    assert cycles("TND") < 1.2 * cycles("BSND")


def half_type(target):
    """bf16 wherever it runs."""
    return "bf16" if target != "cuda" or torch.cuda.is_available() else "f16"


def golden_case(golden, name, case, dtype, device="cpu"):
    arguments, _, expected = load_golden(golden / name / f"{case}.npz", HALF, dtype, device)
    return arguments, [expected[key] for key in sorted(expected)]


@pytest.mark.parametrize("name, case", GOLDEN)
def test_reference_matches_golden(golden, name, case):
    arguments, expected = golden_case(golden, name, case, "f32")
    actual = getattr(reference, name)(**arguments)
    assert_results(name, [each.float() if each.is_floating_point() else each for each in actual], expected)


@targets(modes=[HOME])
@pytest.mark.parametrize("name, case", GOLDEN)
def test_golden(golden, name, case, target):
    with running_on(target, indexer, half_type(target)) as device:
        assert_matches(name, *golden_case(golden, name, case, half_type(target), device))


RAGGED = {"queries": (6, 0, 3, 4), "keys": (3, 5, 0, 17)}
USED = {"queries": (7, 7, 7), "keys": (15, 15, 15)}
# The operators that a case is for, and the options of `inputs`.
CASES = {
    "plain": (ALL, {}),
    "one token": ((SELECT, LSE), {"queries": (1,), "keys": (1,)}),
    "K above every length": (ALL, {"queries": (5, 3), "keys": (5, 8)}),
    "empty sequences and rows": (ALL, RAGGED),
    "no queries": (ALL, {"queries": (0, 0), "keys": (5, 3)}),
    "no keys": (ALL, {"queries": (2, 1), "keys": (0, 0)}),
    "no tokens": (ALL, {"queries": (0,), "keys": (0,)}),
    "4 queries in a context of 130": (ALL, {"queries": (4,), "keys": (130,)}),
    "several blocks of keys": (ALL, {"queries": (3, 2), "keys": (1100, 613)}),
    "mode 0": (COMPRESSED, RAGGED | {"mode": 0}),
    "mode 0 ignores the ratio": (COMPRESSED, {"queries": (5,), "keys": (14,), "mode": 0, "ratio": 4, "residuals": [1]}),
    "ratio 4": (COMPRESSED, {"queries": (12, 5), "keys": (3, 20), "ratio": 4}),
    "ratio 4, residuals": (COMPRESSED, {"queries": (11, 9), "keys": (2, 14), "ratio": 4, "residuals": (3, 1)}),
    "ratio 128, residuals": (
        COMPRESSED,
        {"queries": (6,) * 3, "keys": (13, 1, 2), "ratio": 128, "residuals": (2, 3, 127)},
    ),
    "used prefixes": ([GIVEN], USED | {"used_q": (7, 3, 0), "used_k": (4, 14, 9), "nan": ["padding"]}),
    "used queries only": ([GIVEN], USED | {"used_q": (2, 7, 5)}),
    "used keys only, ratio 4": ([GIVEN], USED | {"used_k": (1, 0, 13), "ratio": 4, "residuals": (2, 0, 3)}),
    "used lengths are clamped": ([GIVEN], USED | {"used_q": (HIGHEST, LOWEST, 8), "used_k": (16, HIGHEST, -1)}),
    "malformed lists": (LISTED, {"bad_lists": True, "nan": ["padding"]}),
    "NaN in padding": (ALL, RAGGED | {"spare": 3, "nan": ["padding"]}),
    "NaN in empty rows": (ALL, RAGGED | {"bad_lists": True, "nan": ["empty rows"]}),
    "NaN in unlisted keys": (
        LISTED,
        {"queries": (3, 2), "keys": (90, 40), "bad_lists": True, "nan": ["unlisted keys"]},
    ),
    "statistics are used as given": (LOSSES, {"queries": (6,), "keys": (15,), "statistics": False}),
}


@both_layouts
@pytest.mark.parametrize("name, case", [(name, case) for case, (names, _) in CASES.items() for name in names])
def test_edge_case(name, case, layout, target):
    with running_on(target, indexer, "f16") as device:
        assert_matches(name, inputs(name, layout=layout, device=device, **CASES[case][1]))


@targets(modes=[("1.0.0", 1)])
@pytest.mark.parametrize("name", ALL)
def test_awkward_sizes_f32_weights_and_no_rope(name, target):
    sizes = {"H": 5, "Di": 40, "K": 7, "N1": 5, "N2": 1, "D": 40, "Dr": 0}
    with running_on(target, indexer, "f16") as device:
        assert_matches(name, inputs(name, layout="BSND", weights="f32", device=device, **sizes))


@targets(modes=[("1.1.0", 2)])
@pytest.mark.parametrize("name", ALL)
def test_several_blocks_of_slots(name, target):
    sizes = {"H": 24, "Di": 128, "K": 600, "N1": 6, "N2": 3, "D": 72, "Dr": 8}
    with running_on(target, indexer, half_type(target)) as device:
        assert_matches(name, inputs(name, (3, 4), (900, 601), dtype=half_type(target), device=device, **sizes))


@at_home
@pytest.mark.parametrize("name", LOSSES)
def test_floors_of_the_loss(name, target):
    """Both softmaxes are so sharp that most of their terms are below 1e-8."""
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(name, (8,), (20,), device=device)
        arguments |= {"weights": 16 * arguments["weights"], "scale_value": 2.0}
        assert_matches(name, arguments | reference.statistics(arguments))


@at_home
@pytest.mark.parametrize("name", [GIVEN, *LOSSES])
def test_a_product_of_exactly_zero_has_no_gradient(name, target):
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(name, (6,), (11,), device=device)
        q, k, _ = (arguments[each] for each in trained(name))
        q[:, 1], k[2] = 0, 0
        d_q, d_k, *_ = assert_matches(name, arguments | (reference.statistics(arguments) if name in LOSSES else {}))
        assert not d_q[:, 1].any() and not d_k[2].any()


@at_home
class TestTies:
    """The expected indices are written out, so that they do not rest on the reference."""

    def select(self, target, first, second, weights):
        """For one query, whose first two heads have these products with the keys."""
        with running_on(target, indexer, "f16") as device:
            arguments = inputs(SELECT, (1,), (len(first),), device=device)
            q, k, w = (arguments[each].zero_() for each in trained(SELECT))
            q[0, 0, 0], q[0, 1, 1] = 1, 1
            k[:, 0, 0], k[:, 0, 1], w[0] = torch.tensor(first), torch.tensor(second), torch.tensor(weights)
            return assert_matches(SELECT, arguments)[0].flatten().tolist()

    def test_all_equal(self, target):
        assert self.select(target, [1] * 700, [0] * 700, [1, 0, 0, 0]) == list(range(12))

    def test_at_the_cut_and_across_blocks(self, target):
        products = [2 if j in (699, 300) else 1 if j % 50 == 7 else 0 for j in range(700)]
        assert self.select(target, products, [0] * 700, [1, 0, 0, 0]) == [300, 699, *range(7, 500, 50)]

    def test_negative_scores(self, target):
        assert self.select(target, [3, 1, 2] * 5, [0] * 15, [-1, 0, 0, 0]) == [1, 4, 7, 10, 13, 2, 5, 8, 11, 14, 0, 3]

    def test_zeros_of_both_signs(self, target):
        """A zero of ReLU times a negative weight is -0, and two terms that cancel give +0."""
        first, second = [-1, 1, 0, 1] * 5, [-1, 1, 0, 2] * 5
        assert self.select(target, first, second, [1, -1, -1, -1]) == [j for j in range(16) if j % 4 != 3]

    def test_zeros_with_only_negative_weights(self, target):
        first, second = [-1, 0, -0.0, 1] * 5, [0, -1, -0.0, 0] * 5
        assert self.select(target, first, second, [-1, -1, -1, -1]) == [j for j in range(16) if j % 4 != 3]


@at_home
def test_indexer_defaults_to_mode_0_and_still_returns_scores(target):
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(SELECT, (5,), (14,), mode=0, device=device)
        expected = reference.npu_lightning_indexer(**arguments)
        del arguments["sparse_mode"], arguments["cmp_ratio"], arguments["return_value"]
        assert_matches(SELECT, arguments, expected)


@at_home
@pytest.mark.parametrize("name", [LSE, *LOSSES])
def test_pre_and_next_tokens_have_no_effect(name, target):
    with running_on(target, indexer, "f16") as device:
        assert_matches(name, inputs(name, (4,), (9,), device=device) | {"pre_tokens": 1, "next_tokens": 2})


@targets(modes=[HOME])
@pytest.mark.parametrize("name", ALL)
def test_length_vectors_are_ignored_in_bsnd(name, target):
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(name, (3, 3), (9, 9), "BSND", device=device)
        vector = integers([0, 1, 2] if name in COMPRESSED else [1, 2], device)
        assert_matches(name, arguments | dict.fromkeys(length_vectors(name), vector))


@at_home_with("layout, page", quick=[("BSND", 16)], slow=[("TND", 16), ("BSND", 7), ("TND", 7)])
@pytest.mark.parametrize("options", [{"mode": 0}, {"ratio": 4, "residuals": (1, 0, 3, 2)}], ids=["mode 0", "ratio 4"])
def test_paged_keys(options, layout, page, target):
    with running_on(target, indexer, "f16") as device:
        assert_matches(
            SELECT, inputs(SELECT, (3, 2, 0, 4), (650, 0, 5, 112), layout, page=page, device=device, **options)
        )


@both_layouts
@pytest.mark.parametrize("dim", [0, 3], ids=["first axis", "last axis"])
@pytest.mark.parametrize("name", ALL)
def test_strided_inputs(name, dim, layout, target):
    options = {"ratio": 4, "residuals": (1, 2)} if name in COMPRESSED else {}
    with running_on(target, indexer, "f16") as device:
        assert_matches(name, strided(inputs(name, (3, 4), (14, 6), layout, device=device, **options), dim))


@both_pagings
@pytest.mark.parametrize("dim", [0, 1, 3])
def test_strided_pages(dim, layout, page, target):
    with running_on(target, indexer, "f16") as device:
        assert_matches(SELECT, strided(inputs(SELECT, (2, 3), (40, 17), layout, page=page, device=device), dim))


# From one query in a chunk to several sequences, whatever an operator needs for each query.
budgets = pytest.mark.parametrize("budget", [1, 2**9, 2**11, 2**13, 2**15])


@both_layouts
@budgets
@pytest.mark.parametrize("name", ALL)
def test_chunks_of_queries(name, budget, layout, target, monkeypatch):
    monkeypatch.setattr("cubeloom.generated.ragged.CHUNK_BYTES", budget)
    options = {"ratio": 4, "residuals": (3, 0, 1, 2, 1)} if name in COMPRESSED else {}
    options |= {"used_q": (3, 2, 0, 6, 1), "used_k": (18, 2, 1, 14, 9)} if name == GIVEN else {}
    with running_on(target, indexer, "f16") as device:
        assert_matches(
            name, inputs(name, (3, 2, 0, 7, 1), (20, 2, 4, 15, 9), layout, spare=1, device=device, **options)
        )


@both_pagings
@budgets
def test_chunks_of_queries_with_paged_keys(budget, layout, page, target, monkeypatch):
    monkeypatch.setattr("cubeloom.generated.ragged.CHUNK_BYTES", budget)
    with running_on(target, indexer, "f16") as device:
        assert_matches(SELECT, inputs(SELECT, (3, 5, 1), (40, 3, 17), layout, page=page, device=device))


def assert_survives(name, arguments, wrong):
    """The virtual core raises on any access out of bounds, and a GPU by the time that the results are copied."""
    device = arguments["weights"].device
    actual = getattr(generated, name)(**arguments | {key: integers(value, device) for key, value in wrong.items()})
    assert [each.cpu().shape for each in actual] == [each.shape for each in getattr(reference, name)(**arguments)]


WRONG = {
    "negative": [-3, -1, -9],
    "decreasing": [5, 3, 1],
    "huge": [0, 1000, 10**9],
    "extremes": [LOWEST, HIGHEST, LOWEST],
    "extremes, rising": [LOWEST, 2, HIGHEST],
}


@at_home
@pytest.mark.parametrize("wrong", WRONG)
@pytest.mark.parametrize("name", ALL)
def test_wrong_length_vectors_do_not_fault(name, wrong, target):
    values = WRONG[wrong] if name in COMPRESSED else WRONG[wrong][1:]
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(name, (2, 2), (14, 6), device=device)
        for vector in length_vectors(name):
            assert_survives(name, arguments, {vector: values})


@at_home
@pytest.mark.parametrize("name", COMPRESSED)
def test_wrong_residuals_do_not_fault(name, target):
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(name, (2,) * 4, (14, 6, 3, 5), ratio=128, device=device)
        assert_survives(name, arguments, {"cmp_residual_k": [HIGHEST, LOWEST, -1, 1000]})


@both_pagings
@pytest.mark.parametrize("wrong", WRONG)
def test_wrong_pages_do_not_fault(wrong, layout, page, target):
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(SELECT, (2, 2), (2 * page, page + 1), layout, page=page, device=device)
        assert_survives(SELECT, arguments, {"block_table": [WRONG[wrong], WRONG[wrong][::-1]]})
        assert_survives(SELECT, arguments, {"cu_seq_lens_k": WRONG[wrong]})


def requiring_grad(arguments):
    return each_tensor(lambda tensor: tensor.requires_grad_(tensor.is_floating_point()), arguments)


@at_home
@pytest.mark.parametrize("name", LOSSES)
def test_the_loss_hands_on_the_gradients_times_its_cotangent(name, target):
    with running_on(target, indexer, "f16") as device:
        arguments = requiring_grad(inputs(name, (4, 3), (14, 6), device=device))
        *gradients, loss = assert_matches(name, arguments)
        assert loss.requires_grad and not any(each.requires_grad for each in gradients)
        expected = {key: -2.5 * each.double() for key, each in zip(trained(name), gradients, strict=True)}
        (-2.5 * loss).sum().backward()
    found = {key: value.grad for key, value in arguments.items() if getattr(value, "grad", None) is not None}
    assert_close(found, expected)


@at_home
@pytest.mark.parametrize("name", LOSSES)
def test_only_the_weights_are_trained(name, target):
    with running_on(target, indexer, "f16") as device:
        arguments = inputs(name, (4,), (9,), device=device)
        weights = arguments["weights"].requires_grad_()
        *_, d_weights, loss = getattr(generated, name)(**arguments)
        assert torch.equal(torch.autograd.grad(loss, weights)[0], d_weights)


@at_home
@pytest.mark.parametrize("name", [SELECT, GIVEN, LSE])
def test_the_others_record_no_graph(name, target):
    with running_on(target, indexer, "f16") as device:
        results = assert_matches(name, requiring_grad(inputs(name, (4,), (9,), device=device)))
    assert not any(each.requires_grad for each in results)


@pytest.mark.parametrize("name", LOSSES)
def test_reference_gradients_are_those_of_its_loss(name):
    """By finite differences, with statistics that follow the inputs."""
    arguments = inputs(name, (4, 2), (6, 3), H=2, Di=3, K=4, dtype="f32")
    lengths = {key: arguments[key] for key in ("layout", *length_vectors(name))}

    def loss(*tensors):
        given = arguments | dict(zip(trained(name), tensors, strict=True))
        if name == DENSE:
            given["softmax_max_index"], given["softmax_sum_index"] = getattr(reference, LSE)(*tensors, **lengths)
        return getattr(reference, name)(**given)[3]

    assert torch.autograd.gradcheck(loss, [arguments[key].double().requires_grad_() for key in trained(name)])


def narrower(tensor):
    return tensor[..., :-1]


def shorter(tensor):
    return tensor[:-1]


def two_heads(tensor):
    return torch.cat([tensor, tensor], -2)


# The operators, the argument, its new value or a function of its old one, and the error.
BAD = [
    (ALL, "layout", "SBND", ValueError),
    ((SELECT, LSE, *LOSSES), "sparse_mode", 4, ValueError),
    ((LSE, *LOSSES), "sparse_mode", 0, ValueError),
    ([GIVEN], "mask_mode", 4, ValueError),
    (COMPRESSED, "cmp_ratio", 0, ValueError),
    (COMPRESSED, "cmp_ratio", -4, ValueError),
    ([SELECT], "sparse_count", -1, ValueError),
    (COMPRESSED, "cu_seq_lens_q", None, ValueError),
    (COMPRESSED, "cu_seq_lens_k", None, ValueError),
    (COMPRESSED, "cu_seq_lens_k", shorter, ValueError),
    (COMPRESSED, "cu_seq_lens_q", torch.Tensor.float, TypeError),
    (COMPRESSED, "cmp_residual_k", integers([0] * 3), ValueError),
    ((LSE, *LOSSES), "actual_seq_qlen", None, ValueError),
    ((LSE, *LOSSES), "actual_seq_klen", None, ValueError),
    ((LSE, *LOSSES), "actual_seq_klen", shorter, ValueError),
    ([GIVEN], "seqused_q", integers([1] * 3), ValueError),
    ([GIVEN], "seqused_k", torch.ones(2), TypeError),
    ((*COMPRESSED, *LOSSES), "query", torch.Tensor.float, TypeError),
    ((*COMPRESSED, *LOSSES), "key", torch.Tensor.bfloat16, TypeError),
    ((*COMPRESSED, *LOSSES), "key", narrower, ValueError),
    ((*COMPRESSED, SPARSE), "key", two_heads, ValueError),
    ([DENSE], "softmax_max", lambda most: most[[0, 1, 0]], ValueError),
    ((LSE, *LOSSES), "key_index", torch.Tensor.bfloat16, TypeError),
    ((LSE, *LOSSES), "key_index", narrower, ValueError),
    ((LSE, *LOSSES), "key_index", two_heads, ValueError),
    (ALL, "weights", torch.Tensor.double, TypeError),
    (ALL, "weights", narrower, ValueError),
    (ALL, "weights", shorter, ValueError),
    (LISTED, "sparse_indices", torch.Tensor.float, TypeError),
    (LISTED, "sparse_indices", shorter, ValueError),
    ([GIVEN], "attn_softmax_l1_norm", torch.Tensor.double, TypeError),
    ([GIVEN], "attn_softmax_l1_norm", narrower, ValueError),
    (LOSSES, "softmax_max", torch.Tensor.double, TypeError),
    (LOSSES, "softmax_sum", narrower, ValueError),
    ([DENSE], "softmax_sum_index", narrower, ValueError),
    (LOSSES, "key_rope", narrower, ValueError),
]


@pytest.mark.parametrize(
    "name, argument, change, error",
    [(name, *rest) for names, *rest in BAD for name in names],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_bad_argument_is_named(name, argument, change, error):
    arguments = inputs(name)
    arguments[argument] = change(arguments[argument]) if callable(change) else change
    with pytest.raises(error, match=rf"^{argument}\b"):
        getattr(generated, name)(**arguments)


@pytest.mark.parametrize("missing", ["query_rope", "key_rope"])
@pytest.mark.parametrize("name", LOSSES)
def test_rope_tensors_come_together(name, missing):
    with pytest.raises(ValueError, match="^query_rope"):
        getattr(generated, name)(**inputs(name) | {missing: None})


@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_paged_keys_need_their_lengths(layout):
    with pytest.raises(ValueError, match="^cu_seq_lens_k"):
        generated.npu_lightning_indexer(**inputs(SELECT, layout=layout, page=16) | {"cu_seq_lens_k": None})


REAL = {"H": 64, "Di": 128, "dtype": "bf16", "device": "cuda"}
MODEL = {
    SELECT: {"K": 2048},
    GIVEN: {"K": 512, "ratio": 4},
    LSE: {},
    DENSE: {"N1": 128, "N2": 128, "D": 128, "Dr": 64},
    SPARSE: {"K": 2048, "N1": 128, "D": 512, "Dr": 64},
}


@needs_gpu
@pytest.mark.parametrize(
    "name, keys, options",
    [
        pytest.param(SELECT, 8192, {}, id="V3.2 indexer"),
        pytest.param(SELECT, 1024, {"K": 512, "ratio": 4}, id="V4 Flash indexer"),
        pytest.param(GIVEN, 1024, {}, id="V4 Flash loss"),
        pytest.param(GIVEN, 1024, {"K": 1024, "weights": "f32"}, id="V4 Pro loss"),
        pytest.param(LSE, 4096, {}, id="V3.2 statistics"),
        pytest.param(DENSE, 4096, {}, id="V3.2 dense loss"),
        pytest.param(SPARSE, 4096, {}, id="V3.2 sparse loss"),
    ],
)
def test_real_shape(name, keys, options):
    assert_matches(name, inputs(name, (4096,), (keys,), "BSND", **REAL | MODEL[name] | options))


@needs_gpu
@pytest.mark.parametrize("layout", ["BSND", "TND"])
@pytest.mark.parametrize(
    "name, options",
    [
        *((name, {}) for name in ALL),
        (SELECT, {"page": 16, "ratio": 4, "residuals": (1, 2)}),
        (GIVEN, {"used_q": (5, 6), "used_k": (9, 8), "ratio": 4, "residuals": (1, 2)}),
    ],
    ids=str,
)
def test_the_host_never_waits(name, options, layout):
    arguments = requiring_grad(inputs(name, layout=layout, device="cuda", **options))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = getattr(generated, name)(**arguments)
        if name in LOSSES:
            results[3].sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize("name", ALL)
def test_128k_tokens_need_little_memory(name):
    S, rows = 2**17, 8
    arguments = inputs(name, (S,), (S // MODEL[name].get("ratio", 1),), "BSND", statistics=False, **REAL | MODEL[name])
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = getattr(generated, name)(**arguments)
    accumulator = 0 if name in (SELECT, LSE) else 4 * actual[1].numel()
    assert torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in actual) - accumulator < 2**31

    # The mask is aligned at the end, so the last queries see the same keys when the others are left out.
    def last(tensor):
        return tensor.narrow(tensor.shape.index(S), S - rows, rows)

    tail = {
        key: last(value) for key, value in arguments.items() if torch.is_tensor(value) and not key.startswith("key")
    }
    expected = getattr(reference, name)(**arguments | tail)
    by_row = {GIVEN: (0, 2, 3), DENSE: (0, 2), SPARSE: (0, 2)}.get(name, (0, 1))
    assert_results(name, [last(actual[index]) for index in by_row], [expected[index] for index in by_row])
    assert name in (SELECT, LSE) or (actual[1].isfinite().all() and actual[3].isfinite().all())
