"""Each fault that the simulator reports, planted in a real kernel: mostly the generated sparse attention."""

import re
import shutil

import hand_written
import pytest
import torch
from attention_cases import assert_matches, inputs
from helpers import ROOT, replaced

from cubeloom import simulator
from cubeloom.codegen.trials.subject import import_path
from cubeloom.simulator import compiler, core, empty, launch, simulate, translate

pytestmark = pytest.mark.toolchain
MANUAL = {"disable_auto_inject_block_sync": True, "limit_auto_multi_buffer_only_for_local_buffer": True}


@pytest.fixture
def planted(tmp_path):
    """Run the online forward, which f32 takes, with one edit. Returns the fault and the line that it names."""

    def run(fault, old, new, file="ascend.py", cores=1):
        path = shutil.copytree(ROOT / "generated", tmp_path / "generated") / "sparse_attention" / file
        path.write_text(replaced(path.read_text(), old, new))
        operator = import_path(tmp_path / "generated/__init__.py").sparse_flash_attention
        with pytest.raises(fault) as caught, simulate(cores=cores):
            operator(*inputs(S=6, B=1, H=16, D=64, K=32, dtype="f32")[:4])
        site = caught.value.site
        assert site.file == str(path.with_name("ascend.py")) and f"{site}: kernel `forward`" in str(caught.value)
        return str(caught.value), path.with_name("ascend.py").read_text().splitlines()[site.line - 1]

    return run


def test_deadlock(planted):
    message, line = planted(simulator.Deadlock, 'al.sync_block_set("cube", "vector", 1)', "pass")
    assert "vector 0 waits for flag 1" in message and "sync_block_wait" in line


def test_race_between_cores(planted):
    message, _ = planted(simulator.Race, 'al.sync_block_wait("vector", "cube", 0)', "pass")
    assert "`rows_ring`" in message and "cube (pipe MTE2)" in message and "(pipe MTE3)" in message


def test_race_on_a_slot_that_is_reused_too_soon(planted):
    message, _ = planted(simulator.Race, "program * 3 + step % 3", "program * 3 + step % 2")
    assert "`rows_ring`" in message


def test_race_between_the_vector_cores(planted):
    message, _ = planted(simulator.Race, "core = vector_core(VECTOR_CORES)", "core = vector_core(VECTOR_CORES) // 2")
    assert "vector 0" in message and "vector 1" in message


def test_race_between_programs(planted):
    message, line = planted(simulator.Race, "lse_ptr + (token * batch_size + batch) * HEADS", "lse_ptr", cores=2)
    assert "`lse_ptr`" in message and "program 0" in message and "program 1" in message and "lse_base" in line


@pytest.mark.parametrize(
    "removed", ['"hivm.hir.pipe_barrier".*PIPE_V', '"hivm.hir.wait_flag".*set_pipe = #hivm.pipe<PIPE_MTE2>']
)
def test_race_between_pipes(monkeypatch, removed):
    """The compiler orders pipes itself, so this fault is planted in its output."""
    judge = compiler._judge
    monkeypatch.setattr(compiler, "_compiled", {})
    monkeypatch.setattr(
        compiler, "_judge", lambda request, mode, dump: judge(request, mode, re.sub(f".*{removed}.*", "", dump))
    )
    with pytest.raises(
        simulator.Race, match=r"hand_written.py:\d+: kernel `silu`: race on the UB buffer at \d+ .*pipe V"
    ):
        launch(hand_written.silu, (1,), torch.ones(64), torch.ones(64), 64, 64)


def test_flag_left_set(planted):
    message, line = planted(simulator.FlagLeftSet, "if step + 3 < steps:", "if step + 2 < steps:")
    assert "flag 7" in message and "rows free" in line


def ping_pong(rounds, **kwargs):
    a, out = torch.ones(rounds, 16, 16).half(), empty((rounds, 16, 16), torch.float32)
    launch(hand_written.ping_pong, (1,), a, empty(out.shape, torch.float32), out, rounds, **kwargs, **MANUAL)
    assert out.eq(17).all()


def test_more_than_15_sets_outstanding():
    ping_pong(40, WAIT=True, GUARD=True)
    ping_pong(15, WAIT=False, GUARD=True)
    with pytest.raises(simulator.FlagOverflow, match="kernel `ping_pong`: flag 1 from cube can have more than 15"):
        ping_pong(16, WAIT=False, GUARD=True)


def test_flags_that_the_compiler_dropped():
    with simulate(backend="1.1.0"):
        ping_pong(3, WAIT=True, GUARD=False)
    with pytest.raises(simulator.DroppedFlag, match=r"hand_written.py:\d+: kernel `ping_pong`: back end 1.2.0 dropped"):
        ping_pong(3, WAIT=True, GUARD=False)


def test_read_out_of_bounds(planted):
    message, line = planted(simulator.OutOfBounds, "tl.minimum(idx, keys - 1)", "tl.minimum(idx + 1, keys)")
    assert "read outside `kv_ptr`" in message and "tl.load" in line


def test_write_out_of_bounds(planted):
    message, _ = planted(
        simulator.OutOfBounds, "programs * 3 * size.slot_block", "programs * 2 * size.slot_block", "launch.py"
    )
    assert "write outside `rows_ring`" in message


def test_on_chip_overflow(planted):
    message, _ = planted(simulator.OnChipOverflow, "SCORES_SLOT=size.scores_slot", "SCORES_SLOT=16384", "launch.py")
    assert re.search(r"(UB|L1|L0C) overflows on back end 1.2.0: the tiles need \d+ bytes of \d+", message)


def test_grid_too_large():
    with pytest.raises(simulator.GridTooLarge, match="kernel `halvings`: the grid .* has 65536 programs"):
        launch(hand_written.halvings, (256, 256), torch.ones(8).int(), torch.ones(8).int())


def test_unknown_op(monkeypatch):
    monkeypatch.delitem(translate._BUILDERS, "hivm.hir.vsort")
    with pytest.raises(simulator.UnknownOp, match=r"hand_written.py:\d+: kernel `sort`: .* hivm.hir.vsort"):
        launch(hand_written.sort, (1,), torch.ones(64), torch.ones(64), 64)


def test_loop_that_does_not_end(monkeypatch):
    monkeypatch.setattr(core, "MAX_INSTRUCTIONS", 10_000)
    with pytest.raises(simulator.Runaway, match="kernel `halvings`"):
        launch(hand_written.halvings, (1, 1), torch.zeros(8).int(), torch.ones(8).int())


def test_an_output_that_is_not_written_shows_as_nan(tmp_path):
    path = shutil.copytree(ROOT / "generated", tmp_path / "generated") / "sparse_attention/ascend.py"
    path.write_text(replaced(path.read_text(), "out_ptr + (token * batch_size", "out_ptr + (0 * batch_size"))
    operator = import_path(tmp_path / "generated/__init__.py").sparse_flash_attention
    with simulate(cores=1):
        assert operator(*inputs(dtype="f32")[:4])[1:].isnan().all()
        with pytest.raises(AssertionError, match="out"):
            assert_matches(inputs(dtype="f32"), function=operator)
