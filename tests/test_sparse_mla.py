"""The two sparse MLA operators, on the virtual Ascend core and on CUDA.

Each new combination of heads, width, dtype, back end, layout and index lists is compiled afresh. The quick tests keep
to three: BSND with no list, TND with the compressed list, and BSND with both lists.
"""

import pytest
import torch
from calls import ALLOWED, assert_close, each_tensor, load_golden, running_on, targets
from helpers import MODES, needs_gpu
from mla_cases import (
    changed,
    for_forward,
    for_grad,
    inputs,
    malformed,
    poisoned,
    run_forward,
    run_grad,
    strided,
    widened,
    with_topk_lengths,
)

from cubeloom.generated import sparse_mla
from cubeloom.simulator import simulate
from cubeloom.specs.sparse_mla import reference

FORWARD, GRAD = "npu_sparse_flash_mla", "npu_sparse_flash_mla_grad"
BOTH = (FORWARD, GRAD)
GOLDEN = ["bsnd_dense_r128_defaults", "bsnd_window_empty_rows", "tnd_sparse_r4"]
HALF = ["query", "ori_kv", "cmp_kv", "dout", "attn_out"]
QUICK = ("1.2.0", 2)
LEAST, MOST = -(2**31), 2**31 - 1
one_back_end = targets(QUICK, modes=[QUICK])


def padded(**options):
    """BSND with no list. Both sequences have padding, and the second starts with rows that see nothing."""
    lengths = {"seqused_q": [4, 5], "seqused_ori_kv": [19, 3], "seqused_cmp_kv": [4, 0], "cmp_residual_kv": [3, 3]}
    return inputs([6, 6], [21, 21], [6, 6], **lengths | {"cmp_ratio": 4, "ori_win_left": 5} | options)


def packed(q=(6, 1, 3), ori=(6, 3, 42), cmp=(1, 0, 10), **options):
    """TND with the compressed list."""
    usual = {"layout": "TND", "cmp_ratio": 4, "cmp_residual_kv": [2, 3, 2], "topk": 6, "ori_win_left": 5}
    return inputs(q, ori, cmp, **usual | options)


def listed(**options):
    """BSND with both lists, for the grad operator."""
    return padded(**{"topk": 5, "ori_topk": 7} | options)


def plain(q=5, ori=12, cmp=None, **options):
    """One sequence in BSND."""
    return inputs([q], ori and [ori], cmp and [cmp], **options)


def spare_tokens(**kw):
    call = packed(**kw)
    return poisoned(changed(call, cu_seq_lens_q=[0, 6, 7, 8], seqused_ori_kv=[4, 3, 40], seqused_cmp_kv=[1, 0, 9]))


def foreign_results(**kw):
    """Nothing may be recomputed, and d_sinks may not lean on attn_out."""
    call = for_grad(packed(**kw))
    return call | {"attn_out": torch.randn_like(call["attn_out"]), "softmax_lse": call["softmax_lse"] + 0.5}


def vendor_lse(call):
    lse = for_grad(call)["softmax_lse"]
    return call | {"softmax_lse": lse.squeeze(-1).unsqueeze(-3)}


# Each takes `dtype` and `device`.
CASES = {
    "defaults, a context of 130": lambda **kw: plain(4, 130, softmax_scale=None, sinks=None, **kw),
    "padding": padded,
    "padding, no sinks": lambda **kw: padded(sinks=None, **kw),
    "lengths are clamped": lambda **kw: padded(seqused_q=[7, -1], seqused_ori_kv=[99, 5], seqused_cmp_kv=[7, 2], **kw),
    "no masks": lambda **kw: padded(ori_mask_mode=0, cmp_mask_mode=0, **kw),
    "causal, whatever the widths": lambda **kw: plain(ori_mask_mode=3, ori_win_left=1, ori_win_right=2, **kw),
    "window to the right": lambda **kw: plain(7, 4, ori_win_left=1, ori_win_right=2, **kw),
    "window open on the left": lambda **kw: plain(3, 140, ori_win_left=-1, ori_win_right=1, **kw),
    "window open on the right": lambda **kw: plain(ori_win_left=2, ori_win_right=-1, **kw),
    "window open on both sides": lambda **kw: plain(3, 140, ori_win_left=-1, ori_win_right=-1, **kw),
    "window of one key": lambda **kw: plain(ori_win_left=0, **kw),
    "widest window": lambda **kw: plain(3, ori_win_left=MOST, ori_win_right=MOST, **kw),
    "ratio 1": lambda **kw: plain(cmp=12, **kw),
    "ratio 4, no residual": lambda **kw: plain(6, 14, 3, cmp_ratio=4, **kw),
    "ratio 128": lambda **kw: plain(5, 258, 2, cmp_ratio=128, cmp_residual_kv=[2], **kw),
    "no ori_kv": lambda **kw: plain(9, None, 2, cmp_ratio=4, cmp_residual_kv=[1], **kw),
    "rows with compressed keys alone": lambda **kw: plain(5, 2, 6, cmp_ratio=4, **kw),
    "several blocks of keys": lambda **kw: plain(2, 700, 530, ori_mask_mode=3, **kw),
    "no tokens": lambda **kw: plain(0, 12, 3, cmp_ratio=4, **kw),
    "no keys": lambda **kw: inputs([2], [0], [0], **kw),
    "cu_seq_lens is ignored": lambda **kw: plain(cu_seq_lens_q=[0, 2], cu_seq_lens_ori_kv=[0, 3], **kw),
    "NaN where nothing is read": lambda **kw: poisoned(padded(**kw)),
    "strided tokens": lambda **kw: strided(padded(**kw), 1),
    "TND": packed,
    "TND, seqused": lambda **kw: packed(seqused_q=[2, 0, 1], seqused_ori_kv=[4, 3, 30], seqused_cmp_kv=[1, 0, 7], **kw),
    "TND, a list at ratio 1": lambda **kw: packed(cmp_ratio=1, cmp_residual_kv=None, **kw),
    "TND, a list at ratio 2": lambda **kw: packed(cmp_ratio=2, cmp_residual_kv=[1, 0, 1], **kw),
    "TND, no masks": lambda **kw: packed(ori_mask_mode=0, cmp_mask_mode=0, **kw),
    "TND, no ori_kv, no sinks": lambda **kw: packed(ori=None, sinks=None, **kw),
    "TND, empty sequences": lambda **kw: packed(
        (0, 3, 0, 0, 2, 0), (4, 9, 0, 5, 0, 0), (1, 2, 0, 1, 0, 0), cmp_residual_kv=None, **kw
    ),
    "TND, no tokens": lambda **kw: packed((0, 0, 0), **kw),
    "TND, a list of several blocks": lambda **kw: packed((1, 0, 1), cmp=(520, 0, 700), topk=600, **kw),
    "TND, malformed lists": lambda **kw: malformed(packed(cmp=(4, 9, 10), **kw)),
    "TND, NaN where nothing is read": spare_tokens,
    "TND, strided elements": lambda **kw: strided(packed(**kw), -1),
}
FORWARD_CASES = {
    "without the lse": lambda **kw: plain(return_softmax_lse=False, **kw),
}
GRAD_CASES = {
    "attn_out and lse as given": foreign_results,
    "the vendor's lse shape": lambda **kw: vendor_lse(padded(**kw)),
    "TND, the vendor's lse shape": lambda **kw: vendor_lse(packed(**kw)),
    "TND, cmp_topk_length": lambda **kw: with_topk_lengths(packed(**kw)),
    "both lists": listed,
    "both lists, topk_length, no masks": lambda **kw: with_topk_lengths(listed(ori_mask_mode=0, cmp_mask_mode=0, **kw)),
    "both lists malformed": lambda **kw: malformed(
        listed(ori_win_left=9, ori_win_right=1, seqused_cmp_kv=[6, 5], **kw)
    ),
    "both lists malformed, causal": lambda **kw: with_topk_lengths(malformed(listed(ori_mask_mode=3, **kw))),
    "both lists, NaN where nothing is read": lambda **kw: poisoned(with_topk_lengths(listed(**kw))),
    "both lists, several blocks": lambda **kw: plain(2, 700, 600, ori_mask_mode=0, ori_topk=530, topk=520, **kw),
}
# The combinations that the quick tests leave out.
SLOW_CASES = {
    "BSND with a list": (BOTH, lambda **kw: poisoned(malformed(padded(topk=5, **kw)))),
    "TND with no list": (BOTH, lambda **kw: packed(topk=None, **kw)),
    "TND with the original list": ([GRAD], lambda **kw: with_topk_lengths(packed(topk=None, ori_topk=7, **kw))),
    "5 heads of 40": (BOTH, lambda **kw: packed(heads=5, dim=40, **kw)),
    "5 heads of 40, both lists": ([GRAD], lambda **kw: listed(heads=5, dim=40, **kw)),
    "one head": (BOTH, lambda **kw: padded(heads=1, **kw)),
}
# Either side of each bound at which Ascend takes all keys at once: the window's reach, the list, and the kernel.
AT_ONCE = [(127, None, "forward_window"), (128, None, "forward"), (127, 512, "forward_at_once"), (127, 513, "forward")]


def results(module, name, call):
    if name == FORWARD:
        return run_forward(getattr(module, name), *for_forward(call))
    return run_grad(getattr(module, name), call)


def assert_results(name, actual, expected, half):
    """The gradient of the sinks is float32, but may be summed from P and dS in the half type."""
    sinks, wide = ("grad.sinks", ["out.1"]) if name == FORWARD else ("out.3", ["out.4", "out.5"])
    assert actual.keys() == expected.keys()
    for key, tensor in actual.items():
        assert tensor.dtype == (torch.float32 if key in (sinks, *wide) else half), key
        assert_close({key: tensor}, {key: expected[key]}, at_least=ALLOWED[half] * (key == sinks))


def assert_matches(name, call):
    call = for_grad(call) if name == GRAD else call
    assert_results(name, results(sparse_mla, name, call), results(reference, name, widened(call)), call["query"].dtype)


def golden_case(golden, name, case, dtype, device="cpu"):
    call, cotangents, expected = load_golden(golden / name / f"{case}.npz", HALF, dtype, device)
    return call | ({"dout": cotangents[0]} if name == FORWARD else {}), expected


def half_type(target):
    return "bf16" if target != "cuda" or torch.cuda.is_available() else "f16"


@pytest.mark.parametrize("case", GOLDEN)
@pytest.mark.parametrize("name", BOTH)
def test_reference_matches_golden(golden, name, case):
    call, expected = golden_case(golden, name, case, "f32")
    assert_close(each_tensor(torch.Tensor.float, results(reference, name, widened(call))), expected)


@pytest.mark.parametrize("case", CASES)
def test_reference_formulas_match_autograd(case, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 2000)
    call = widened(CASES[case]())
    call["attn_out"], call["softmax_lse"] = reference.forward(call)
    gradients = {key: value for key, value in results(reference, FORWARD, call).items() if key.startswith("grad.")}
    formulas = dict(zip(("query", "ori_kv", "cmp_kv", "sinks"), getattr(reference, GRAD)(**call), strict=False))
    for key, gradient in gradients.items():
        torch.testing.assert_close(formulas[key.removeprefix("grad.")], gradient)


@targets(QUICK)
@pytest.mark.parametrize("case", GOLDEN)
@pytest.mark.parametrize("name", BOTH)
def test_golden(golden, name, case, target):
    dtype = "f16" if target == QUICK else half_type(target)
    with running_on(target, sparse_mla, dtype) as device:
        call, expected = golden_case(golden, name, case, dtype, device)
        assert_results(name, results(sparse_mla, name, call), expected, call["query"].dtype)


@one_back_end
@pytest.mark.parametrize(
    "name, case", [*((FORWARD, case) for case in CASES | FORWARD_CASES), *((GRAD, case) for case in CASES | GRAD_CASES)]
)
def test_case(name, case, target):
    with running_on(target, sparse_mla, "f16") as device:
        assert_matches(name, (CASES | FORWARD_CASES | GRAD_CASES)[case](device=device))


@pytest.mark.toolchain
@pytest.mark.parametrize("left, topk, kernel", AT_ONCE)
def test_no_key_is_lost_to_a_limit(left, topk, kernel):
    call = plain(2, 140, topk and 600, topk=topk, ori_win_left=left)
    with simulate(cores=1) as run:
        assert_matches(FORWARD, call)
    assert run.launches[1].kernel == kernel


@targets(QUICK)
def test_a_window_alone_with_rows_that_see_nothing(target):
    lengths = {"seqused_q": [4, 5], "seqused_ori_kv": [19, 3]}
    with running_on(target, sparse_mla, "f16") as device:
        assert_matches(FORWARD, poisoned(inputs([6, 6], [21, 21], ori_win_left=5, device=device, **lengths)))


@pytest.mark.matrix
@one_back_end
@pytest.mark.parametrize("case", SLOW_CASES)
def test_other_combination(case, target):
    names, build = SLOW_CASES[case]
    with running_on(target, sparse_mla, "f16") as device:
        for name in names:
            assert_matches(name, build(device=device))


@pytest.mark.matrix
@targets(modes=[MODES[0], QUICK])
@pytest.mark.parametrize("heads, topk", [(64, 512), (128, 1024)])
def test_real_heads(heads, topk, target):
    dtype = half_type(target)
    with running_on(target, sparse_mla, dtype) as device:
        call = plain(2, 4400, 1100, heads=heads, dim=512, topk=topk, cmp_ratio=4, dtype=dtype, device=device)
        for name in BOTH:
            assert_matches(name, call)


WRONG = {
    "negative": lambda size: [-3 - 5 * index for index in range(size)],
    "decreasing": lambda size: [9 - 3 * index for index in range(size)],
    "huge": lambda size: [2**26 * (index + 1) for index in range(size)],
    "extremes": lambda size: [(LEAST, MOST)[index % 2] for index in range(size)],
    "extremes reversed": lambda size: [(MOST, LEAST)[index % 2] for index in range(size)],
}


@one_back_end
@pytest.mark.parametrize("wrong", WRONG)
@pytest.mark.parametrize("layout", ["BSND", "TND"])
def test_wrong_lengths_do_not_fault(layout, wrong, target, monkeypatch):
    """The queries' side and the keys' side in turn, since a query that is not used hides what its keys would do."""
    if layout == "TND" and wrong in ("decreasing", "extremes"):  # these sequences overlap, so two programs write a row
        monkeypatch.setattr("cubeloom.simulator.races.Footprints.clashes", lambda _: ())
    with running_on(target, sparse_mla, "f16") as device:
        if layout == "TND":
            lengths = {"seqused_ori_kv": [6, 3, 42], "seqused_cmp_kv": [1, 0, 10]}
            call = for_grad(with_topk_lengths(packed((1, 1, 1), device=device, **lengths)))
            groups = [["cu_seq_lens_q"], ["cu_seq_lens_ori_kv", "cu_seq_lens_cmp_kv"], list(lengths)]
        else:
            lengths = {"seqused_q": [2, 2], "seqused_ori_kv": [9, 9], "seqused_cmp_kv": [2, 2]}
            call = for_grad(
                inputs([2, 2], [9, 9], [2, 2], device=device, cmp_ratio=4, cmp_residual_kv=[1, 1], **lengths)
            )
            groups = [list(lengths)[:1], list(lengths)[1:]]
        groups.append([key for key in ("cmp_residual_kv", "cmp_topk_length") if key in call])
        for name in BOTH:
            shapes = each_tensor(torch.Tensor.size, results(reference, name, call))
            for group in groups:
                spoilt = {key: call[key].new_tensor(WRONG[wrong](len(call[key]))).view_as(call[key]) for key in group}
                assert each_tensor(torch.Tensor.size, results(sparse_mla, name, call | spoilt)) == shapes


@one_back_end
def test_grad_builds_no_graph(target):
    with running_on(target, sparse_mla, "f16") as device:
        call = for_grad(packed(device=device))
        for name in (*HALF, "softmax_lse", "sinks"):
            call[name].requires_grad_()
        assert not any(each.requires_grad for each in getattr(sparse_mla, GRAD)(**call))


@one_back_end
def test_backward_of_a_sum_for_the_keys_alone(target):
    """The cotangent of a sum has strides of 0."""
    with running_on(target, sparse_mla, "f16") as device:
        arguments, _ = for_forward(plain(device=device, return_softmax_lse=False))
        keys = arguments["ori_kv"].requires_grad_()
        found = [
            {"ori_kv": torch.autograd.grad(getattr(module, FORWARD)(**arguments).sum(), keys)[0]}
            for module in (sparse_mla, reference)
        ]
        assert_close(*found)


def edit(name, function):
    return lambda call: {name: function(call[name])}


# The operators, the call, a change to it or a function that gives one, the error, and the argument that it names.
ERRORS = [
    (BOTH, padded, {"layout": "BNSD"}, ValueError, "layout"),
    (BOTH, padded, {"ori_mask_mode": 2}, ValueError, "ori_mask_mode"),
    (BOTH, padded, {"cmp_mask_mode": 4}, ValueError, "cmp_mask_mode"),
    (BOTH, padded, {"cmp_ratio": 0}, ValueError, "cmp_ratio"),
    (BOTH, padded, {"ori_kv": None, "cmp_kv": None}, ValueError, "ori_kv"),
    (BOTH, packed, {"cu_seq_lens_q": None}, ValueError, "cu_seq_lens_q"),
    (BOTH, packed, {"cu_seq_lens_ori_kv": None}, ValueError, "cu_seq_lens_ori_kv"),
    (BOTH, packed, {"cu_seq_lens_cmp_kv": None}, ValueError, "cu_seq_lens_cmp_kv"),
    (BOTH, packed, {"cu_seq_lens_cmp_kv": [0, 11]}, ValueError, "cu_seq_lens_cmp_kv"),
    (BOTH, packed, {"layout": "BSND"}, ValueError, "query"),
    (BOTH, padded, {"seqused_ori_kv": [1, 2, 3]}, ValueError, "seqused_ori_kv"),
    (BOTH, padded, edit("ori_kv", lambda kv: kv[..., :16]), ValueError, "ori_kv"),
    (BOTH, padded, edit("ori_kv", lambda kv: kv.repeat(1, 1, 2, 1)), ValueError, "ori_kv"),
    (BOTH, padded, edit("cmp_kv", lambda kv: kv[:1]), ValueError, "cmp_kv"),
    (BOTH, padded, edit("sinks", lambda sinks: sinks[:3]), ValueError, "sinks"),
    (BOTH, packed, edit("cmp_sparse_indices", lambda lists: lists[1:]), ValueError, "cmp_sparse_indices"),
    (BOTH, padded, edit("query", torch.Tensor.float), TypeError, "query"),
    (BOTH, padded, edit("cmp_kv", torch.Tensor.bfloat16), TypeError, "cmp_kv"),
    (BOTH, padded, edit("sinks", torch.Tensor.double), TypeError, "sinks"),
    (BOTH, padded, edit("seqused_q", torch.Tensor.float), TypeError, "seqused_q"),
    (BOTH, packed, edit("cmp_sparse_indices", torch.Tensor.float), TypeError, "cmp_sparse_indices"),
    ([GRAD], padded, edit("dout", lambda dout: dout[:, 1:]), ValueError, "dout"),
    ([GRAD], padded, edit("attn_out", torch.Tensor.float), TypeError, "attn_out"),
    ([GRAD], padded, edit("softmax_lse", lambda lse: lse.transpose(1, 2)), ValueError, "softmax_lse"),
    ([GRAD], padded, edit("softmax_lse", torch.Tensor.double), TypeError, "softmax_lse"),
    ([GRAD], listed, edit("ori_sparse_indices", lambda lists: lists[:1]), ValueError, "ori_sparse_indices"),
    ([GRAD], packed, {"cmp_topk_length": [[1], [2]]}, ValueError, "cmp_topk_length"),
]


@pytest.mark.parametrize(
    "name, build, change, error, argument", [(name, *rest) for names, *rest in ERRORS for name in names]
)
def test_bad_argument_is_named(name, build, change, error, argument):
    call = for_grad(build())
    call = changed(call, **change(call) if callable(change) else change)
    with pytest.raises(error, match=rf"^{argument}\b"):
        getattr(sparse_mla, name)(**for_forward(call)[0] if name == FORWARD else call)


def training(tokens, heads, ratio, topk):
    sizes = {"heads": heads, "dim": 512, "cmp_ratio": ratio, "topk": topk}
    return plain(tokens, tokens, tokens // ratio, dtype="bf16", device="cuda", **sizes)


@needs_gpu
@pytest.mark.parametrize("heads, ratio, topk", [(64, 4, 512), (64, 128, None), (128, 4, 1024), (128, 128, None)])
@pytest.mark.parametrize("name", BOTH)
def test_real_shape(name, heads, ratio, topk):
    assert_matches(name, training(4096, heads, ratio, topk))


@needs_gpu
@pytest.mark.parametrize("build", [padded, packed])
@pytest.mark.parametrize("name", BOTH)
def test_never_waits_for_the_gpu(name, build):
    call = for_grad(build(device="cuda"))
    results(sparse_mla, name, call)  # loading a kernel may wait
    torch.cuda.set_sync_debug_mode("error")
    try:
        results(sparse_mla, name, call)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_128k_tokens():
    """Only the last tokens have a gradient. Queries align with the end of the keys, so those alone are a valid call."""
    call, last = training(128 * 1024, 64, 4, 512), 48
    call["dout"][:, :-last] = 0
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = results(sparse_mla, FORWARD, call)
    accumulators = 4 * (call["ori_kv"].numel() + call["cmp_kv"].numel())
    extra = torch.cuda.max_memory_allocated() - before - sum(each.nbytes for each in actual.values()) - accumulators
    assert extra < 2 * 2**30

    call |= {key: call[key][:, -last:] for key in ("query", "dout", "cmp_sparse_indices")}
    actual |= {key: actual[key][:, -last:] for key in ("out.0", "out.1", "grad.query")}
    assert_results(FORWARD, actual, results(reference, FORWARD, widened(call)), torch.bfloat16)
