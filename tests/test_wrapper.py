"""What generated wrappers do around their kernels."""

import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from attention_cases import assert_matches, inputs, padded
from helpers import ROOT

from cubeloom.generated import SparseFlashAttentionTriton, device, npu_sparse_flash_mla, sparse_flash_attention
from cubeloom.generated.sparse_attention import ascend
from cubeloom.simulator import simulate

Q, KV, SINK, IDX, _ = inputs()


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"q": Q[0]}, ValueError, r"q: expected shape \[tokens, batch_size, heads, head_dim\], got \[2, 5, 48\]"),
        ({"q": Q.double()}, TypeError, "q: expected dtype"),
        ({"q": Q.tolist()}, TypeError, "q: expected a tensor, got list"),
        ({"kv": KV.float()}, TypeError, "kv: has dtype torch.float32, but q has torch.float16"),
        ({"kv": KV[..., :7]}, ValueError, r"kv: head_dim \(axis 2\) is 7, but q has 48"),
        ({"kv": KV.to("meta")}, ValueError, "kv: is on meta, but q is on cpu"),
        ({"attn_sink": None}, TypeError, "attn_sink: expected a tensor"),
        ({"attn_sink": SINK[:4]}, ValueError, "attn_sink: heads"),
        ({"topk_idxs": IDX.float()}, TypeError, "topk_idxs: expected dtype torch.int32 or torch.int64"),
        ({"topk_idxs": IDX[:2]}, ValueError, "topk_idxs: tokens"),
        ({"topk_idxs": IDX[..., :0]}, ValueError, "topk_idxs: topk .* must be from 1 to 65536"),
        ({"q": Q.repeat(1, 1, 1, 22)}, ValueError, "q: head_dim .* must be from 1 to 1024"),
        ({"sm_scale": "0.1"}, TypeError, "sm_scale: expected a number"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        sparse_flash_attention(**{"q": Q, "kv": KV, "attn_sink": SINK, "topk_idxs": IDX} | change)


@pytest.mark.toolchain
class TestOnTheVirtualCore:
    def test_alias(self):
        assert_matches(padded(), function=SparseFlashAttentionTriton.apply, sm_scale=0.3)

    def test_opcheck(self):
        leaves = [tensor.clone().requires_grad_() for tensor in (Q, KV, SINK)]
        results = torch.library.opcheck(torch.ops.cubeloom.sparse_flash_attention.default, (*leaves, IDX, 0.2))
        assert set(results.values()) == {"SUCCESS"}

    def test_traces_as_one_graph(self):
        assert_matches(padded(), function=torch.compile(sparse_flash_attention, fullgraph=True, backend="aot_eager"))

    def test_autocast(self):
        q = Q.float().requires_grad_()
        with torch.autocast("cpu", torch.float16):
            out = sparse_flash_attention(q, KV, SINK, IDX)
        out.sum().backward()
        assert torch.equal(out, sparse_flash_attention(Q, KV, SINK, IDX))
        assert q.grad.dtype == torch.float32 and q.grad.isfinite().all()

    def test_strided_rows_are_read_in_place(self):
        wide = torch.cat([Q, Q], dim=1)
        with simulate() as run:
            sparse_flash_attention(wide[:, :2], KV, SINK, IDX)
        assert run.launches[0].arguments["q_ptr"] > Q.nbytes

    def test_a_copy_works_under_another_name_beside_the_original(self, tmp_path, monkeypatch):
        shutil.copytree(ROOT / "generated", tmp_path / "model_kernels")
        monkeypatch.syspath_prepend(tmp_path)
        assert_matches(padded(), function=__import__("model_kernels").sparse_flash_attention)

    @pytest.mark.parametrize("backend, share", [("1.0.0", 1.0), ("1.1.0", 0.5), ("1.2.0", 0.5)])
    def test_the_probe_finds_the_back_ends_that_add_twice(self, backend, share):
        with simulate(backend=backend, vector_cores=1):
            assert device.device_of(Q).atomic_share == share


def test_a_copy_imports_without_cubeloom_and_explains_cpu_tensors(tmp_path):
    shutil.copytree(ROOT / "generated", tmp_path / "kernels")
    script = (
        "import sys; sys.modules['cubeloom'] = None\n"
        "import torch, kernels\n"
        "q = torch.ones(1, 1, 1, 1)\n"
        "kernels.sparse_flash_attention(q, q[0], torch.ones(1), q[0].int())"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert "RuntimeError: CPU tensors run on cubeloom's virtual Ascend chip" in done.stderr


def test_ascend_kernels_obey_the_launch_rules():
    options = {"debug", "stream", "multibuffer", "arch", "kernel_name", "num_warps", "num_stages", "grid"}
    kernels = [value for value in vars(ascend).values() if getattr(value, "__module__", "") == ascend.__name__]
    kernels = [kernel for kernel in kernels if not kernel.__name__.startswith("_")]  # the rest are their stages
    assert len(kernels) == 8
    for kernel in kernels:
        assert len(kernel.__name__) <= 49 and not options & set(kernel.arg_names)


def test_every_int32_argument_may_be_int64():
    """Those of one operator are converted together."""
    rows, whole = (partial(torch.empty, device="meta", dtype=dtype) for dtype in (torch.bfloat16, torch.int64))
    lists = {"cmp_sparse_indices": whole(2, 3, 1, 4), "seqused_q": whole(2), "seqused_cmp_kv": whole(2)}
    assert npu_sparse_flash_mla(rows(2, 3, 16, 32), cmp_kv=rows(2, 9, 1, 32), **lists).shape == (2, 3, 16, 32)
