"""Compile options that change which ops the simulator meets."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import BACKENDS

from cubeloom.simulator import empty, launch, simulate

pytestmark = pytest.mark.toolchain


@triton.jit
def products(a, b, c, count, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    for index in range(count):
        at = index * N * N + tile
        tl.store(c + at, tl.dot(tl.load(a + at), tl.load(b + at)))


def multiply(backend, count, **options):
    """Check some products that take turns in L0C, and return their launch."""
    shape = (count, 128, 128)
    a, b, c = torch.randn(shape).half(), torch.randn(shape).half(), empty(shape, torch.float32)
    with simulate(backend=backend) as run:
        launch(products, (1,), a, b, c, count, N=128, **options)
    torch.testing.assert_close(c, a.float() @ b.float(), atol=1e-3, rtol=1e-3)
    return run.launches[0]


@pytest.mark.parametrize("backend", [backend for backend in BACKENDS if backend != "1.0.0"])
def test_ubuf_saving_is_a_compile_option(backend):
    multiply(backend, 2, enable_ubuf_saving=True)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_unit_flag_lets_a_result_leave_during_its_product(backend):
    plain, flagged = multiply(backend, 1), multiply(backend, 1, unit_flag=True)
    assert "unit_flag<ENABLED" in flagged.ir
    # The overlap can hide the product and its start-up, but not the loads before it.
    assert 0 < plain.cycles - flagged.cycles <= plain.pipes["cube.M"] + 100


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_unit_flag_orders_the_reuse_of_l0c(backend):
    assert "unit_flag<ENABLED" in multiply(backend, 3, unit_flag=True).ir
