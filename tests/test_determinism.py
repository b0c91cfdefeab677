"""Under `torch.use_deterministic_algorithms(True)`, no two cores add to the same element, and results stay right."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from calls import running_on
from helpers import INTERPRETED, ROOT, build, deterministic, needs_gpu, shipped

from cubeloom.codegen.graph import Role
from cubeloom.codegen.schedule.order import order_of
from cubeloom.codegen.trials.cases import Case, forward_backward, make_cotangents
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.probes import plain_probes, uneven_probes
from cubeloom.simulator import races, simulate

FAMILIES = sorted(path.parent.name for path in ROOT.glob("specs/*/spec.py"))
QUICK = ("1.2.0", 2)
INDEXER = {"tokens": 70, "keys": 90, "index_heads": 8, "index_dim": 32, "heads": 8, "latent_dim": 32, "head_dim": 32}
INDEXER |= {"batch_size": 2, "rope_dim": 16, "sparse_count": 24, "key_heads": 1}
MLA = {"batch_size": 2, "tokens": 7, "ori_keys": 700, "cmp_keys": 40, "cmp_topk": 24, "heads": 16, "head_dim": 32}
LATENT = {"batch_size": 2, "tokens": 7, "keys": 40, "heads": 16, "topk": 24, "head_dim": 32, "rope_dim": 16}
DELTA = {"batch_size": 2, "tokens": 70, "heads": 2, "key_dim": 16, "value_dim": 16, "chunk_size": 16}
CALLS = [
    ("sparse_attention", "sparse_flash_attention", LATENT | {"tokens": 30, "topk": 40, "head_dim": 40}),
    ("short_conv", "causal_short_conv", {"batch_size": 2, "tokens": 450, "channels": 40}),
    ("attnres", "fused_attnres", {"tokens": 37, "width": 40, "sources": 3}),
    ("mhc", "npu_mhc_pre_sinkhorn", {"tokens": 1100, "width": 16, "num_iters": 2}),
    ("kda", "fused_chunk_kda", DELTA),
    ("sparse_mla", "npu_sparse_flash_mla", MLA),
    ("sparse_mla", "npu_sparse_flash_mla_grad", MLA | {"ori_topk": 20}),
    ("latent_attention", "latent_sparse_attention", LATENT),
    ("indexer", "npu_dense_lightning_indexer_grad_kl_loss", INDEXER),
    ("indexer", "npu_sparse_lightning_indexer_grad_kl_loss", INDEXER),
    ("gated_norm", "rms_norm", {"tokens": 900, "groups": 2, "group_size": 24}),
]  # fmt: skip


def runs():
    for number, (family, name, sizes) in enumerate(CALLS):
        for target in (QUICK, ("1.1.0", 2), ("1.0.0", 1), "cuda"):
            marks = [pytest.mark.cuda_kernels if target == "cuda" else pytest.mark.toolchain]
            marks += [pytest.mark.matrix] * (number > 1 or target not in (QUICK, "cuda"))
            yield pytest.param(family, name, sizes, target, marks=marks, id=f"{name}-{''.join(target[:1])}")


def call_of(family, name, sizes):
    subject = shipped(family)
    operator = next(each for each in subject.family.operators if each.name == name)
    extents = {extent: sizes.get(extent, usual) for extent, usual in subject.family.typical().items()}
    return subject, operator, Case(extents, {"io": "f16" if INTERPRETED else "bf16"})


@pytest.fixture
def shared_adds(monkeypatch):
    """The lines of atomic adds to elements that another core has added to in the same launch."""
    found, owners, real = set(), defaultdict(dict), races.Footprints.add

    def add(footprints, program, history, *rest, **how):
        for memory, logs in history.logs.items():
            for access in (each for (_, kind), log in logs.items() if kind == races.ATOMIC for each in log.accesses):
                marks = owners[footprints].setdefault(memory, np.zeros(len(memory.data) // 4, np.int32))
                cells, core = access.view.cells(marks, 4), 1 + 64 * program + access.pipe
                found.update([str(access.site)] * bool(((cells != 0) & (cells != core)).any()))
                cells[...] = core
        real(footprints, program, history, *rest, **how)

    monkeypatch.setattr(races.Footprints, "add", add)
    return found


@pytest.mark.parametrize("family, name, sizes, target", list(runs()))
def test_results_are_right_and_no_cores_meet(family, name, sizes, target, shared_adds, monkeypatch):
    """With so little memory, a launch takes several turns."""
    subject, operator, case = call_of(family, name, sizes)
    monkeypatch.setattr(subject.module("ordering"), "SCRATCH_BYTES", 2**17)
    probes = [*plain_probes(operator, case), *uneven_probes(subject, operator, case)]
    with running_on(target, subject.module(family), case.dtypes["io"]) as device, deterministic():
        assert not check(subject, operator, case, device, "cpu", probes).failures
    assert not shared_adds


@pytest.mark.toolchain
def test_cores_do_meet_otherwise(shared_adds):
    with simulate(cores=2):
        assert not check(*call_of(*CALLS[0])).failures
    assert shared_adds


@pytest.mark.parametrize("family", FAMILIES)
def test_every_shipped_kernel_can_be_ordered(family):
    adding = [plan for plan in shipped(family).source.plans if any(p.role is Role.SUM for p in plan.kernel.results)]
    assert all(map(order_of, adding))


@needs_gpu
@pytest.mark.cuda_kernels
@pytest.mark.parametrize("family, name", [call[:2] for call in CALLS], ids=lambda each: each)
def test_every_bit_repeats_at_the_typical_sizes(family, name):
    subject, operator, case = call_of(family, name, {})
    call = subject.inputs(operator, case, "cuda"), make_cotangents(operator, case, "cuda")
    with deterministic():
        first, *others = (forward_backward(operator, subject.operator(operator), *call) for _ in range(3))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0, equal_nan=True)


TWICE = """
row = axis("rows", dynamic=True, typical=64)
key = axis("keys", dynamic=True, at_most=256, typical=16)
slot = axis("slots", at_most=16, typical=4)
dim = axis("width", at_most=64, typical=16)


@kernel(tasks=row)
def count(x: f32[row, slot, dim], first: i32[row, slot], second: i32[row, slot], total: Sum[f32[key, dim]]):
    with vector("add"):
        scatter_add(total, x, key=first)
        scatter_add(total, x, key=second)


@operator
def twice(x: f32[row, slot, dim], first: i32[row, slot], second: i32[row, slot], keys: size[key]):
    total = count(x, first, second)
    return total
"""


@pytest.mark.toolchain
def test_adds_that_cannot_be_ordered_raise_as_torchs_do(tmp_path):
    twice, idx = build(tmp_path, TWICE, "twice").package.twice, torch.zeros(3, 4, dtype=torch.int32)
    with deterministic(), pytest.raises(RuntimeError, match="count does not have a deterministic"):
        twice(torch.ones(3, 4, 16), idx, idx, 2)
    with deterministic(warn_only=True), pytest.warns(UserWarning, match="count does not have a deterministic"):
        assert twice(torch.ones(3, 4, 16), idx, idx, 2)[:, 0].tolist() == [24, 0]
