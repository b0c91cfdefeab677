"""With a few queries, both attention operators share each one's slots among the idle cores."""

import copy

import attention_cases
import pytest
import test_sparse_mla as mla
import torch
from calls import running_on, targets

from cubeloom.generated import sparse_attention, sparse_flash_attention, sparse_mla
from cubeloom.simulator import simulate

QUICK = ("1.2.0", 2)
LONG_LISTS = {
    "padding": lambda **kw: attention_cases.padded(K=130, **kw),
    "extreme sinks": lambda **kw: attention_cases.extreme_sinks(K=130, **kw),
    "unnamed keys are NaN": lambda **kw: attention_cases.unnamed_keys_are_nan(K=130, **kw),
    "first blocks padded": attention_cases.first_blocks_padded,
    "no keys": lambda **kw: attention_cases.inputs(K=130, N=0, **kw),
    "no tokens": lambda **kw: attention_cases.inputs(K=130, S=0, **kw),
}
MLA_CASES = mla.CASES | mla.FORWARD_CASES


def plan_for(monkeypatch, family, shares):
    """Every call gets so many shares, whatever its device. Returns the names of the kernels that are launched."""
    real, launched = family.device_of, []

    def device_of(tensor):
        device = copy.copy(real(tensor))
        launch = device.launch
        device.cores_for_each = lambda *_: shares
        device.launch = lambda kernel, *args, **kw: (launched.append(kernel.fn.__name__), launch(kernel, *args, **kw))
        return device

    monkeypatch.setattr(family, "device_of", device_of)
    return launched


@targets(QUICK, modes=[QUICK, ("1.0.0", 1), ("1.1.0", 2)])
@pytest.mark.parametrize("shares", [4, pytest.param(1, marks=pytest.mark.matrix)])
@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=() if case == "extreme sinks" else pytest.mark.matrix) for case in LONG_LISTS]
)
def test_sparse_attention(case, shares, target):
    with running_on(target, sparse_attention, "f16") as device, pytest.MonkeyPatch.context() as patch:
        launched = plan_for(patch, sparse_attention, shares)
        attention_cases.assert_matches(LONG_LISTS[case](device=device))
    assert launched[0] in (["attend_share"] if shares > 1 else ["forward", "forward_at_once"])


@pytest.mark.matrix
@targets(modes=[QUICK])
@pytest.mark.parametrize("case", MLA_CASES)
def test_sparse_mla(case, target):
    """A GPU has cores to spare for all of these cases, so the other tests leave its kernel for many queries out."""
    for shares in (3, 1) if target == "cuda" and torch.cuda.is_available() else (3,):
        with running_on(target, sparse_mla, "f16") as device, pytest.MonkeyPatch.context() as patch:
            launched = plan_for(patch, sparse_mla, shares)
            mla.assert_matches(mla.FORWARD, MLA_CASES[case](device=device))
        assert launched[1] == ("attend_share" if shares > 1 else "forward")


@pytest.mark.toolchain
@pytest.mark.parametrize("queries, most_cycles", [(1, 56_000), (8, 86_000)])
def test_few_queries_fill_the_chip(queries, most_cycles):
    given = attention_cases.inputs(S=queries, B=1, H=64, D=512, N=5120, K=640, dtype="bf16")
    with simulate(sample=3) as run:
        sparse_flash_attention(*given[:4])
    assert run.launches[0].grid[0] >= 16 and run.cycles <= most_cycles
