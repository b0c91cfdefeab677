"""Tests as they are written for an NPU. Each name ends with the outcome that the plugin should give."""

import contextlib

import pytest
import torch
import torch_npu  # noqa: F401
import triton
import triton.language as tl


@triton.jit
def double(x, out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK <= 64)
    at = tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at))


def doubled(size, block=32):
    double[(1,)](torch.ones(size).npu(), out := torch.empty(size, device="npu"), block)
    return out.cpu()


def test_right_passed():
    assert doubled(32).eq(2).all()


def test_short_tensor_failed():
    assert doubled(24).eq(2).all()


def test_caught_fault_failed():
    with contextlib.suppress(Exception):
        doubled(24)


@pytest.mark.xfail
def test_expected_failure_with_a_caught_fault_failed():
    with contextlib.suppress(Exception):
        doubled(24)


def test_the_drivers_own_refusal_passed():
    with pytest.raises(triton.CompilationError):
        doubled(128, block=128)


def test_unwritten_output_passed():
    assert doubled(40)[:32].eq(2).all()


@pytest.mark.filterwarnings("error::cubeloom.simulator.plugin.SimulatorWarning")
def test_unwritten_output_under_a_filter_failed():
    assert doubled(40)[:32].eq(2).all()
