"""What the stand-in accepts, refuses and warns of, as triton-ascend's driver would."""

import subprocess

import hand_written
import pytest
import torch
import triton
import triton.language as tl

from cubeloom import simulator
from cubeloom.generated import causal_short_conv
from cubeloom.simulator import options, simulate, toolchain
from cubeloom.simulator.script import npu_stand_in

pytestmark = pytest.mark.toolchain


@pytest.fixture
def run():
    with simulate() as run, npu_stand_in():
        yield run


def ones(size=8):
    return torch.ones(size, device="npu")


def test_the_options_are_those_of_the_installed_driver():
    code = "from triton.backends.ascend.compiler import NPUOptions; print(*NPUOptions.__dataclass_fields__)"
    fields = subprocess.check_output([toolchain.front_end_python(), "-I", "-c", code], text=True).split()
    assert set(options.accepted(later=False)) == set(fields)


def test_a_later_option_is_refused_on_3_2_0():
    arguments = (hand_written.copy, (1,), torch.ones(8), torch.zeros(8), 1, 8)
    simulator.launch(*arguments, auto_blockify_size=1, num_warps=8)
    with simulate(vector_cores=1), pytest.raises(KeyError, match="compile option of triton-ascend 3.2.0"):
        simulator.launch(*arguments, auto_blockify_size=1)


@triton.jit
def fill(out, unused, value):
    tl.store(out + tl.arange(0, 8), value)


def test_a_tensor_on_the_host_is_refused_where_a_driver_or_the_chip_would(run):
    assert ones().cpu().device.type == "cpu" and (ones() + 1)[2:].device.type == "npu"
    with pytest.raises(ValueError, match="`unused` cannot be accessed"):
        fill[(1,)](ones(), torch.ones(8), 2.0)
    with simulate(vector_cores=1):
        fill[(1,)](out := ones(), torch.ones(8), 2.0)
        assert out.cpu().eq(2).all()
        with pytest.raises(simulator.HostPointer, match="`out` cannot be accessed"):
            fill[(1,)](ones().cpu(), ones(), 2.0)


def test_compiling_runs_nothing(run, monkeypatch):
    compiled = fill.warmup(torch.float32, torch.float32, 2.0, grid=(1,))
    assert "tt.store" in compiled.asm["ttir"] and not run.launches
    compiled[(1, 1, 1)](out := ones(), ones(), 3.0)
    monkeypatch.setenv("TRITON_COMPILE_ONLY", "1")
    fill[(1,)](out, ones(), 4.0)
    assert out.eq(3).all()


def test_a_large_grid_needs_its_variable(monkeypatch):
    x = torch.zeros(70000 * 8)
    with simulate(sample=1) as run:
        with pytest.raises(RuntimeError, match="TRITON_ALL_BLOCKS_PARALLEL"):
            simulator.launch(hand_written.silu, (70000,), x, x.clone(), len(x), 8)
        monkeypatch.setenv("TRITON_ALL_BLOCKS_PARALLEL", "1")
        with simulate(compile_only=True) as run:
            simulator.launch(hand_written.silu, (70000,), x, x.clone(), len(x), 8)
    assert run.launches[0].programs == 48


def test_the_autotuner_skips_what_overflows_and_takes_the_fastest(run):
    configs = [triton.Config({"BLOCK": size}) for size in (2**16, 64, 1024)]
    tuned, x = triton.autotune(configs, key=["size"])(hand_written.silu), ones(2**14)
    tuned[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, torch.empty_like(x), len(x))
    assert [each.constants["BLOCK"] for each in run.launches] == [1024] and not run.faults
    assert ["skipped {'BLOCK': 65536}: UB overflows" in each.problem for each in run.warnings] == [True]


@triton.jit
def refuse(out, SIZE: tl.constexpr):
    tl.static_print("size", SIZE)
    tl.static_assert(SIZE < 8, "too wide")


def test_the_compilers_words_reach_the_user_as_the_drivers_exception(run):
    with pytest.raises(triton.compiler.errors.CompileTimeAssertionFailure, match="(?s)size 8.*too wide") as caught:
        refuse[(1,)](ones(), 8)
    assert run.faults == [caught.value]


def test_unwritten_elements_are_a_warning_until_a_launch_fills_them(run):
    out = torch.empty(16, device="npu")
    fill[(1,)](out, ones(), 2.0)
    assert [each.problem for each in run.warnings] == ["8 of the 16 elements of `out` are left unwritten"]
    fill[(1,)](out[8:], ones(), 2.0)
    assert not run.warnings


@triton.jit
def all_store(out, step):
    tl.store(out + tl.arange(0, 8), 7 + step * tl.program_id(0))


def test_programs_that_store_the_same_value_are_a_warning_and_others_a_race(run):
    all_store[(3,)](ones(), 0)
    assert "store the same values in one part of `out`" in run.warnings[0].problem
    with pytest.raises(simulator.Race, match="race on `out`"):
        all_store[(3,)](ones(), 2)


@triton.jit
def sort_a_slice(x, out, START: tl.constexpr):
    part = tl.extract_slice(tl.load(x + tl.arange(0, 64)), [START], [16], [1])
    tl.store(out + tl.arange(0, 16), tl.sort(part))


def test_an_operand_off_its_edge_is_a_fault(run):
    sort_a_slice[(1,)](-torch.arange(64.0).npu(), out := ones(16), 8)
    assert out.tolist() == list(range(-23, -7))
    with pytest.raises(simulator.Misaligned, match="32-byte edges"):
        sort_a_slice[(1,)](ones(64), out, 3)


def test_a_generated_operator_runs_on_the_stand_ins_tensors(run):
    x, weight = torch.randn(1, 5, 64).bfloat16().npu().requires_grad_(), torch.zeros(64, 4).npu()
    weight[:, -1] = 2
    y = causal_short_conv(x, weight)
    y.sum().backward()
    torch.testing.assert_close(y, torch.nn.functional.silu(2 * x))
    assert y.device.type == x.grad.device.type == "npu" and not run.warnings
