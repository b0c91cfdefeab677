"""Kernels and compile options that change which ops the simulator meets."""

import pytest
import torch
import triton
import triton.language as tl
from helpers import BACKENDS

from cubeloom.simulator import OutOfBounds, Race, empty, launch, simulate, transfer_ops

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


@triton.jit
def weave(x, y, out, N: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(out + tl.arange(0, 2 * N), tl.interleave(tl.load(x + at), tl.load(y + at)))


def test_interleave():
    x, y, out = torch.randn(64), torch.randn(64), empty((64, 2), torch.float32)
    launch(weave, (1,), x, y, out, N=64)
    assert torch.equal(out, torch.stack([x, y], -1))


@triton.jit
def take_tickets(counter, tickets, seen, PEEK: tl.constexpr):
    if PEEK:
        tl.store(seen + tl.program_id(0), tl.load(counter))
    tl.store(tickets + tl.program_id(0), tl.atomic_add(counter, 1))


def test_the_lock_of_an_atomic_orders_only_what_it_encloses():
    counter, tickets, seen = torch.zeros(1, dtype=torch.int32), empty((5,), torch.int32), empty((5,), torch.int32)
    with simulate() as run:
        launch(take_tickets, (5,), counter, tickets, seen, PEEK=False)
    assert "sync_block_lock" in run.launches[0].ir
    assert sorted(tickets.tolist()) == [0, 1, 2, 3, 4] and counter == 5
    with pytest.raises(Race, match="`counter`"):
        launch(take_tickets, (5,), counter, tickets, seen, PEEK=True)


@triton.jit
def narrow_product(a, b, c):
    rows, columns = tl.arange(0, 32)[:, None], tl.arange(0, 8)[None, :]
    product = tl.dot(tl.trans(tl.load(a + rows * 8 + columns)), tl.load(b + rows * 8 + columns))
    tl.store(c + tl.arange(0, 8)[:, None] * 8 + columns, product)


def test_a_product_of_eight_f32_columns():
    a, b, c = torch.randn(32, 8), torch.randn(32, 8), empty((8, 8), torch.float32)
    launch(narrow_product, (1,), a, b, c)
    torch.testing.assert_close(c, a.T @ b)


@triton.jit
def scaled_product(a, b, scales, c, N: tl.constexpr):
    tile = tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]
    scale = tl.sum(tl.load(scales + tl.arange(0, N)))
    if scale > 0:
        tl.store(c + tile, tl.dot(tl.load(a + tile), tl.load(b + tile)) * scale)


def test_both_vector_cores_may_put_one_value_in_the_hidden_workspace(monkeypatch):
    a, b, scales, c = (
        torch.randn(64, 64).half(),
        torch.randn(64, 64).half(),
        torch.rand(64),
        empty((64, 64), torch.float32),
    )
    launch(scaled_product, (1,), a, b, scales, c, N=64)
    torch.testing.assert_close(c, a.float() @ b.float() * scales.sum(), atol=1e-2, rtol=1e-3)
    monkeypatch.setattr(transfer_ops, "_repeats", lambda *_: False)  # as if their values differed
    with pytest.raises(Race, match="hidden workspace"):
        launch(scaled_product, (1,), a, b, scales, c, N=64)


@triton.jit
def every_other(x, out, N: tl.constexpr):
    first = tl.program_id(0)
    tl.store(out + first * N + tl.arange(0, N), tl.load(x + first + 2 * tl.arange(0, N)))


def test_the_compiler_widens_a_load_of_stride_two_past_its_last_element():
    x, out = torch.randn(129), empty((2, 64), torch.float32)
    launch(every_other, (2,), x, out, N=64)
    assert torch.equal(out, x[:128].view(64, 2).T)
    with pytest.raises(OutOfBounds, match="bytes 4 to 516 of 512"):
        launch(every_other, (2,), x[:128], out, N=64)
