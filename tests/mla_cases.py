"""Arguments for the two sparse MLA operators, and runs of them under the keys of the golden files."""

from itertools import accumulate

import torch
from calls import each_tensor, run
from helpers import DTYPES

from cubeloom.specs.sparse_mla import reference

GRAD_ONLY = ("dout", "attn_out", "softmax_lse", "ori_sparse_indices", "ori_topk_length", "cmp_topk_length")


def inputs(q, ori=None, cmp=None, heads=4, dim=32, dtype="f16", device="cpu", topk=None, ori_topk=None, **options):
    """A call with sinks and `dout`, for `for_forward` or `for_grad` to finish.

    `q`, `ori` and `cmp` are the allocated lengths of the sequences, all alike unless the layout is TND. `topk` and
    `ori_topk` are the widths of well-formed index lists. An option that is a list becomes an int32 tensor.
    """
    torch.manual_seed(0)
    packed = options.get("layout") == "TND"

    def randn(lengths, heads):
        assert packed or len(set(lengths)) == 1
        tokens = (sum(lengths),) if packed else (len(lengths), lengths[0])
        return torch.randn(*tokens, heads, dim, device=device, dtype=DTYPES[dtype])

    call = {"query": randn(q, heads), "dout": randn(q, heads), "sinks": torch.randn(heads, device=device)}
    for name, lengths in {"q": q, "ori_kv": ori, "cmp_kv": cmp}.items():
        if lengths is not None:
            call |= {} if name == "q" else {name: randn(lengths, 1)}
            call |= {f"cu_seq_lens_{name}": [0, *accumulate(lengths)]} if packed else {}
    call = changed(call, **{"softmax_scale": dim**-0.5} | options)
    for branch, width in {"ori": ori_topk, "cmp": topk}.items():
        if width is not None:
            call[f"{branch}_sparse_indices"] = reference.random_lists(call, branch, width)
    return call


def changed(call, **options):
    """Lists become int32 tensors, and None removes an argument."""
    return {
        name: torch.tensor(value, dtype=torch.int32, device=call["query"].device) if isinstance(value, list) else value
        for name, value in (call | options).items()
        if value is not None
    }


def for_forward(call):
    """The arguments and the cotangents."""
    arguments = {name: value for name, value in call.items() if name not in GRAD_ONLY}
    return {"return_softmax_lse": True} | arguments, [call["dout"]]


def for_grad(call):
    """The arguments, with the reference's forward results unless the call brings its own."""
    out, lse = reference.forward(call)
    return {"attn_out": out.to(call["query"].dtype), "softmax_lse": lse.float()} | call


def run_forward(function, arguments, cotangents):
    floats = {name: value for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()}
    return run(lambda **leaves: function(**arguments | leaves), floats, cotangents)


def run_grad(function, arguments):
    return {f"out.{index}": out for index, out in enumerate(function(**arguments))}


def widened(arguments):
    return each_tensor(lambda tensor: tensor.double() if tensor.is_floating_point() else tensor, arguments)


def with_topk_lengths(call):
    """From no slot to more than there are."""
    for branch in reference.BRANCHES:
        if (lists := call.get(f"{branch}_sparse_indices")) is not None:
            lengths = torch.arange(lists.shape[:-1].numel()) * 5 % (lists.shape[-1] + 3)
            call[f"{branch}_topk_length"] = lengths.view(lists.shape[:-1]).to(lists)
    return call


def malformed(call):
    """Lists with duplicates, holes, keys that are not visible, and values far out of range."""
    for branch in reference.BRANCHES:
        if (lists := call.get(f"{branch}_sparse_indices")) is not None:
            lists.copy_(torch.randint(int(lists.max()) + 3, lists.shape))
            lists[..., 2] = lists[..., 0]
            # Times a power of two, the large ones wrap round to small offsets.
            wild = torch.tensor([-1, -1, -2, -(2**31), 2**31 - 1, 2**30, 2**27 + 1, 2**16]).to(lists)
            spoilt = lists.view(-1)[::5]
            spoilt.copy_(wild[torch.arange(len(spoilt)) % len(wild)])
    return call


def poisoned(call):
    """NaN in the keys that nothing attends to, and in all that belongs to a token that attends to nothing."""
    call = for_grad(call)
    d_query, d_ori_kv, d_cmp_kv, *_ = reference.npu_sparse_flash_mla_grad(**call)
    empty = (call["attn_out"] == 0).all(-1)
    assert empty.any() and not d_query[empty].any()
    for name in ("query", "dout", "attn_out", "softmax_lse"):
        call[name][empty] = torch.nan
    for name, gradient in {"ori_kv": d_ori_kv, "cmp_kv": d_cmp_kv}.items():
        if name not in call:
            continue
        unread = (gradient == 0).all(-1)
        assert unread.any()
        call[name][unread] = torch.nan
    return call


def strided(call, dim):
    """The same values, with NaN or a wild integer between the slices along a dimension."""

    def spread(tensor):
        axis = dim % tensor.dim()
        filler = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else 2**30)
        return torch.stack([tensor, filler], axis + 1).select(axis + 1, 0)

    return each_tensor(spread, for_grad(call))
