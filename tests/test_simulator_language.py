"""Each kind of op that the front end of 3.2.0 can lead to, against torch."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from cubeloom import simulator
from cubeloom.simulator import casts, empty, launch, simulate
from cubeloom.simulator.memory import DTYPES

N = tl.constexpr(32)
every_backend = pytest.mark.parametrize(
    "backend", ["1.2.0", *(pytest.param(older, marks=pytest.mark.matrix) for older in ("1.1.0", "1.0.0"))]
)


@triton.jit
def square():
    return tl.arange(0, N)[:, None] * N + tl.arange(0, N)[None, :]


@triton.jit
def apply(x_ptr, y_ptr, out, WHAT: tl.constexpr):
    x, y = tl.load(x_ptr + square()), tl.load(y_ptr + square())
    if WHAT == "sort":
        result = tl.sort(x)
    elif WHAT == "sort downwards":
        result = tl.sort(x, descending=True)
    elif WHAT == "flip":
        result = tl.flip(x, 1)
    elif WHAT == "gather":
        result = tl.gather(x, (y.abs() * 4).to(tl.int32), 1)
    elif WHAT == "bias":
        result = tl.dot(x, y) + tl.load(y_ptr + tl.arange(0, N))[None, :]
    elif WHAT == "int8 product":
        result = tl.dot((x * 20).to(tl.int8), (y * 20).to(tl.int8))
    elif WHAT == "high half":
        result = tl.umulhi((x.abs() * 1e6).to(tl.int32), (y.abs() * 1e6).to(tl.int32))
    elif WHAT == "saturate":
        result = (x * 200).cast(tl.int8, overflow_mode="saturate")
    elif WHAT == "saturate integers":
        result = (x * 4e4).to(tl.int32).cast(tl.int16, overflow_mode="saturate")
    elif WHAT == "wrap":
        result = (x * 4e4).to(tl.int32).to(tl.int16)
    elif WHAT == "too large":
        result = (x * 1e30).to(tl.int32)
    elif WHAT == "erf and sin":
        result = tl.erf(x) + tl.sin(y)
    elif WHAT == "atan2":
        result = tl.extra.cann.libdevice.atan2(x, y)
    elif WHAT == "tanh of bf16":
        result = tl.extra.cann.libdevice.tanh(x.to(tl.bfloat16))
    tl.store(out + square(), result)


EXPECTED = {
    "sort": lambda x, y: x.sort().values,
    "sort downwards": lambda x, y: x.sort(descending=True).values,
    "flip": lambda x, y: x.flip(1),
    "gather": lambda x, y: x.gather(1, (y.abs() * 4).long()),
    "bias": lambda x, y: x @ y + y[0],
    "int8 product": lambda x, y: (x * 20).trunc() @ (y * 20).trunc(),
    "high half": lambda x, y: ((x.abs() * 1e6).long() * (y.abs() * 1e6).long() >> 32).int(),
    "saturate": lambda x, y: (x * 200).clamp(-128, 127).char(),
    "saturate integers": lambda x, y: (x * 4e4).clamp(-32768, 32767).short(),
    "wrap": lambda x, y: (x * 4e4).int().short(),
    "too large": lambda x, y: torch.where(x > 0, 2**31 - 1, -(2**31)).int(),
    "erf and sin": lambda x, y: x.erf() + y.sin(),
    "atan2": torch.atan2,
    "tanh of bf16": lambda x, y: x.bfloat16().tanh(),
}


@pytest.mark.toolchain
@every_backend
@pytest.mark.parametrize("what", EXPECTED)
def test_tile_op(what, backend):
    x, y = torch.randn(2, 32, 32, generator=torch.Generator().manual_seed(0))
    x = x.bfloat16().float() if "bf16" in what else x  # back end 1.0.0 folds the cast away
    expected = EXPECTED[what](x, y)
    with simulate(backend=backend):
        launch(apply, (1,), x, y, out := empty((32, 32), expected.dtype), what)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=1e-4)


@triton.jit
def batched(x, y, out):
    at = tl.arange(0, 2)[:, None, None] * N * N + square()[None]
    tl.store(out + at, tl.dot(tl.load(x + at), tl.load(y + at)))


@pytest.mark.toolchain
def test_a_batched_product():
    x, y = torch.randn(2, 2, 32, 32)
    launch(batched, (1,), x, y, out := empty(x.shape, torch.float32))
    torch.testing.assert_close(out, x @ y, atol=1e-4, rtol=1e-4)


@triton.jit
def add_product(x, y, out, scale):
    product = tl.dot(tl.load(x + square()), tl.load(y + square()))
    if scale is not None:
        product *= scale
    tl.atomic_add(out + square(), product)


@pytest.mark.toolchain
@every_backend
def test_an_atomic_add_that_the_back_end_doubles_is_a_warning(backend):
    x, doubles = torch.randn(32, 32), backend != "1.0.0"
    with simulate(backend=backend) as run:
        launch(add_product, (1,), x, torch.eye(32), out := torch.zeros(32, 32), 2.0)
    assert torch.equal(out, x * (4 if doubles else 2))
    assert ["counts twice" in str(warning) for warning in run.warnings] == [True] * doubles


@pytest.mark.toolchain
def test_a_product_that_the_back_end_loses_is_a_fault():
    with pytest.raises(simulator.CompileFailure, match="left a product in L1"):
        launch(add_product, (1,), *torch.zeros(3, 32, 32), None)


@triton.jit(noinline=True)
def put(out, value):
    if value > 5:
        return
    tl.store(out + tl.program_id(0), value)


@triton.jit
def leave_early(values, out):
    value = tl.load(values + tl.program_id(0))
    if value < 0:
        return
    if value == 2:
        tl.store(out + tl.program_id(0), 20)
        return
    put(out, value)


@pytest.mark.toolchain
@every_backend
def test_returns_and_calls(backend):
    with simulate(backend=backend):
        launch(leave_early, (4,), torch.tensor([-1, 2, 3, 9]).int(), out := torch.zeros(4).int())
    assert out.tolist() == [0, 20, 3, 0]


@triton.jit
def count_values(values, counts):
    tl.store(counts + tl.arange(0, 8), tl.histogram(tl.load(values + tl.arange(0, 64)), 8))


@pytest.mark.toolchain
def test_histogram():
    values = torch.randint(8, (64,)).int()
    launch(count_values, (1,), values, counts := empty((8,), torch.int32))
    assert counts.tolist() == values.bincount(minlength=8).tolist()


@triton.jit
def pass_round(x, middle, out, MODE: tl.constexpr):
    own, other = tl.program_id(0), (tl.program_id(0) + 1) % tl.num_programs(0)
    tile = tl.load(x + own * N * N + square())
    if MODE == "all":
        tile = tl.dot(tile, tile) + 1
    tl.store(middle + own * N * N + square(), tile)
    if MODE != "":
        tl.sync_block_all(MODE, 9)
    tl.store(out + own * N * N + square(), tl.load(middle + other * N * N + square()) * 2)


def passed_round(mode, programs=3):
    x, middle, out = torch.randn(programs, 32, 32), *(empty((programs, 32, 32), torch.float32) for _ in range(2))
    launch(pass_round, (programs,), x, middle, out, mode)
    return x.roll(-1, 0), out


@pytest.mark.toolchain
def test_a_barrier_orders_programs_that_are_all_on_the_chip():
    x, out = passed_round("all_vector")
    assert torch.equal(out, 2 * x)
    x, out = passed_round("all")
    torch.testing.assert_close(out, 2 * (x @ x + 1), atol=1e-4, rtol=1e-4)
    with pytest.raises(simulator.Race, match="`middle`"):
        passed_round("")
    with pytest.raises(simulator.Deadlock, match="all 49 programs, and the chip holds 48"):
        passed_round("all_vector", 49)


@triton.jit
def talk(x, out):
    values = tl.load(x + tl.arange(0, 4))
    tl.device_print("values", values)
    tl.device_print("program", tl.program_id(0) + 255, hex=True)
    tl.device_assert(values > 0, "must be positive")
    tl.store(out + tl.arange(0, 4), values)


@triton.jit
def show_product(x, out):
    tile = tl.load(x + square())
    tl.device_print("operand", tile)
    product = tl.dot(tile, tile)
    tl.device_print("product", product)
    tl.store(out + square(), product)


@pytest.mark.toolchain
@every_backend
def test_printing_and_assertions_follow_the_environment(backend, monkeypatch, capsys):
    x = torch.tensor([1.5, -2, 3, 4])
    with simulate(backend=backend) as run:
        launch(talk, (1,), x, torch.zeros(4))
        assert not capsys.readouterr().out and "TRITON_DEVICE_PRINT=1" in str(run.warnings[0])
        monkeypatch.setenv("TRITON_DEVICE_PRINT", "1")
        monkeypatch.setenv("TRITON_DEBUG", "1")
        with pytest.raises(simulator.DeviceAssertion, match="must be positive"):
            launch(talk, (1,), x, torch.zeros(4))
        assert capsys.readouterr().out == "values:\n[1.500000,-2.000000,3.000000,4.000000]\nprogram:\n0xff\n"
        launch(show_product, (1,), torch.full((32, 32), 0.5).half(), torch.zeros(32, 32))
    printed = capsys.readouterr().out
    assert "operand:\n[[0.500000," in printed and "product:\n[[8.000000," in printed


@pytest.mark.parametrize(
    "mode, expected",
    [
        ("rint", [2048, 2052, -2052, np.inf]),
        ("round", [2050, 2052, -2052, np.inf]),
        ("trunc", [2048, 2050, -2050, 65504]),
        ("floor", [2048, 2050, -2052, 65504]),
        ("ceil", [2050, 2052, -2050, np.inf]),
        ("odd", [2050, 2050, -2050, 65504]),
    ],
)
def test_rounding_to_f16(mode, expected):
    with np.errstate(over="ignore"):
        assert (
            casts.convert(np.array([2049, 2051, -2051.5, 1e9], DTYPES["f32"]), "f32", "f16", mode, False).tolist()
            == expected
        )
