"""The calls of CANN's operators, against stand-ins that demand what its documents do for A2 and A3."""

import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import ROOT

from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import Case, forward_backward
from cubeloom.codegen.trials.subject import Subject

MASKS = {"cmp_ratio": 4, "ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_left": 127, "ori_win_right": 0}


def sparse_flash_mla_metadata(heads, kv_heads, width, *, has_ori_kv, has_cmp_kv, cmp_residual_kv, **rest):
    assert has_ori_kv and has_cmp_kv and (kv_heads, width) == (1, 512) and rest["cmp_topk"] in (512, 1024)
    assert MASKS.items() <= rest.items() and cmp_residual_kv.shape == (rest["batch_size"],)
    return SimpleNamespace(heads=heads, **rest)


def sparse_flash_mla(
    q, *, ori_kv, cmp_kv, cmp_sparse_indices, cmp_residual_kv, sinks, metadata, softmax_scale, **masks
):
    B, S = metadata.batch_size, metadata.max_seqlen_q
    assert masks == MASKS and q.shape == (B, S, metadata.heads, 512) and sinks.shape == (metadata.heads,)
    assert ori_kv.shape == (B, metadata.max_seqlen_ori_kv, 1, 512)
    assert cmp_kv.shape == (B, metadata.max_seqlen_cmp_kv, 1, 512)
    assert cmp_sparse_indices.shape == (B, S, 1, metadata.cmp_topk)
    assert cmp_sparse_indices.dtype == cmp_residual_kv.dtype == torch.int32 and sinks.dtype == torch.float32
    return torch.empty_like(q), None


def mhc_pre_sinkhorn(x, phi, alpha, bias, streams, iterations, _hc_eps, _norm_eps):
    B, S, N, C = x.shape
    assert N == streams == 4 and iterations == 20 and phi.shape == (N * N + 2 * N, N * C)
    assert x.dtype == torch.bfloat16 and phi.dtype == alpha.dtype == bias.dtype == torch.float32
    return x.new_empty(B, S, C), phi.new_empty(B, S, N), phi.new_empty(B, S, N * N)


def mhc_post(x, h_res, h_out, h_post):
    *tokens, N, C = x.shape
    assert len(tokens) in (1, 2) and h_res.dtype == h_post.dtype == torch.float32
    assert (h_res.shape, h_out.shape, h_post.shape) == ((*tokens, N, N), (*tokens, C), (*tokens, N))
    return torch.empty_like(x)


@pytest.mark.parametrize("name", ["mhc", "sparse_attention", "sparse_mla"])
def test_the_typical_call_suits_the_vendors_operator(monkeypatch, name):
    for module in ("cann_ops_transformer", "cann_ops_transformer.ops"):
        monkeypatch.setitem(sys.modules, module, sys.modules[__name__])
    subject = Subject(read_source(ROOT / "specs" / name), ROOT / "generated")
    device = "cpu" if name == "sparse_mla" else "meta"  # its lists are drawn from the keys that are visible
    case = Case(subject.family.typical(None) | ({"tokens": 8} if device == "cpu" else {}))
    operators = [operator for operator in subject.family.operators if "CANN" in subject.peers(operator, "npu")]
    assert operators
    for operator in operators:
        inputs = subject.inputs(operator, case, device)
        results = forward_backward(operator, subject.peers(operator, "npu")["CANN"], inputs, [])
        shape = [axis.size(case.extents) for axis in operator.types[operator.returned[0]].axes]
        assert [size for size in results[operator.returned[0]].shape if size > 1] == [
            size for size in shape if size > 1
        ]
