"""The simulator on kernels that are right: numbers and settings."""

import sys

import hand_written
import pytest
import torch
from helpers import BACKENDS

from cubeloom import simulator
from cubeloom.simulator import compiler, empty, front_end, launch, simulate, toolchain

pytestmark = pytest.mark.toolchain
every_backend = pytest.mark.parametrize("backend", BACKENDS)


@every_backend
def test_masks_helpers_and_globals(backend):
    x, y = torch.randn(1000).bfloat16(), empty((1024,), torch.float32)
    with simulate(backend=backend) as run:
        launch(hand_written.silu, lambda meta: (-(-1000 // meta["BLOCK"]),), x, y, 1000, BLOCK=256)
    torch.testing.assert_close(y[:1000], torch.nn.functional.silu(x.float()))
    assert y[1000:].isnan().all()
    assert run.gm_bytes == 6000 and run.launches[0].grid == (4,) and "hivm.hir.vexp" in run.launches[0].ir
    assert 0 < run.launches[0].on_chip["UB"] < 8192 and run.launches[0].on_chip["L1"] == 0


@every_backend
def test_scans_reductions_and_transposes(backend):
    x = torch.randn(16, 32)
    sums, where, flipped = empty((16, 32), torch.float32), empty((16,), torch.int32), empty((32, 16), torch.float32)
    with simulate(backend=backend):
        launch(hand_written.statistics, (1,), x, sums, where, flipped, 16, 32)
    torch.testing.assert_close(sums, x.abs().sqrt().cumsum(0))
    assert where.tolist() == x.argmax(1).tolist()
    assert torch.equal(flipped.T, x * torch.tensor([1, -1] * 8)[:, None])


@every_backend
def test_while_loop_on_a_grid_of_two_axes(backend):
    counts = empty((6,), torch.int32)
    with simulate(backend=backend):
        launch(hand_written.halvings, (2, 3), torch.tensor([1, 2, 7, 8, 1000, 2**30], dtype=torch.int32), counts)
    assert counts.tolist() == [0, 1, 2, 3, 9, 30]


@every_backend
@pytest.mark.parametrize("relu", [False, True])
def test_matmul_with_the_compilers_own_flags(backend, relu):
    a, b, c = torch.randn(64, 96).half(), torch.randn(96, 64).half(), empty((64, 64), torch.float32)
    with simulate(backend=backend) as run:
        launch(hand_written.matmul, (2, 2), a, b, c, 96, N=64, BLOCK=32, RELU=relu)
    product = a.float() @ b.float()
    torch.testing.assert_close(c, product.relu() * 2 if relu else product, atol=1e-4, rtol=1e-4)
    assert run.launches[0].pipes["cube.M"] == 32 * 32 * 96 / 4096


def test_a_pointer_from_a_table_is_followed_and_checked():
    x, y = torch.arange(24.0), torch.zeros(8)

    def read(offset):
        launch(hand_written.read_by_address, (1,), torch.tensor([x.data_ptr() + 4 * offset]), x, y)

    read(8)
    assert torch.equal(y, x[8:16])
    with pytest.raises(simulator.OutOfBounds, match="read outside `x_ptr`"):
        read(17)
    with pytest.raises(simulator.OutOfBounds, match="which is in no tensor"):
        read(2**40)


def test_a_second_process_would_find_the_cache(monkeypatch):
    arguments = (hand_written.copy, (1,), torch.ones(8), torch.zeros(8), 1, 8)
    launch(*arguments)
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(front_end, "_ask_anew", None)
    monkeypatch.setattr(compiler, "_back_end", None)
    launch(*arguments[:3], result := torch.zeros(8), 1, 8)
    assert result.eq(1).all()


def test_time_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBELOOM_CACHE", str(tmp_path))
    with pytest.raises(simulator.CompileFailure, match="did not finish within 0.01 s"), simulate(time_limit=0.01):
        launch(hand_written.copy, (1,), torch.ones(24), torch.zeros(24), 1, 24)
    assert not list(tmp_path.iterdir())
    launch(hand_written.copy, (1,), torch.ones(24), result := torch.zeros(24), 1, 24)
    assert result.eq(1).all()


def test_a_front_end_that_was_killed_starts_again_and_one_that_cannot_start_says_why(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBELOOM_CACHE", str(tmp_path))
    for size in (56, 88):
        launch(hand_written.copy, (1,), torch.ones(size), result := torch.zeros(size), 1, size)
        assert result.eq(1).all()
        front_end._server._process.kill()
        front_end._server._process.wait()
    monkeypatch.setattr(toolchain, "front_end_python", lambda: sys.executable)
    with pytest.raises(simulator.CompileFailure, match="(?s)the front end failed.*(Import|ModuleNotFound)Error"):
        launch(hand_written.copy, (1,), torch.ones(72), torch.zeros(72), 1, 72)


def test_missing_toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBELOOM_TOOLCHAIN", str(tmp_path))
    assert toolchain.missing()
    with pytest.raises(simulator.ToolchainError, match="cubeloom toolchain install"):
        launch(hand_written.copy, (1,), torch.ones(40), torch.zeros(40), 1, 40)


def test_sub_vec_id_is_absent_in_one_core_mode():
    with pytest.raises(simulator.CompileFailure, match="sub_vec_id"), simulate(vector_cores=1):
        launch(hand_written.ping_pong, (1,), torch.ones(512).half(), torch.ones(512), torch.ones(512), 2, True, True)


@pytest.mark.parametrize(
    "setting", [{"chip": "H100"}, {"backend": "2.0"}, {"vector_cores": 3}, {"sample": 0}, {"cores": 0}]
)
def test_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))}: "), simulate(**setting):
        pass


def test_bad_launch_is_named():
    with pytest.raises(KeyError, match="'multi_buffer' is neither"):
        launch(hand_written.copy, (1,), torch.ones(8), torch.ones(8), 1, 8, multi_buffer=True)
    with pytest.raises(TypeError, match="x_ptr: .*complex64"):
        launch(hand_written.copy, (1,), torch.ones(8).cfloat(), torch.ones(8), 1, 8)
    with pytest.raises(ValueError, match="^grid: "):
        launch(hand_written.copy, (1.5,), torch.ones(8), torch.ones(8), 1, 8)
