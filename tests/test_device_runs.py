"""`check --device` and `bench --device`: time limits, failures that stay with their operator, and the report."""

import json
import os
import signal
import subprocess
import time

import pytest
import torch
from helpers import needs_gpu, start

from cubeloom.codegen.cli import main
from cubeloom.codegen.project import Project, write_files
from cubeloom.codegen.trials.worker import Stopped, Worker

PEERS = 'PEERS = {"first": {"clone": lambda x, *_: x.clone(), "absent": lambda *_: __import__("no_such_library")}}\n'


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        start(tmp_path, name)
    write_files(Project(tmp_path / "specs", tmp_path / "generated").changes())
    return tmp_path


def spoil(project, name, body):
    with (project / "specs" / name / "reference.py").open("a") as file:
        file.write(f"\n\nCASES, right = [], {name}\n\n\ndef {name}(*args):\n    {body}\n")


def results(project):
    return json.loads((project / "cubeloom-report.json").read_text())["results"]


def test_worker_outlives_a_hang_a_crash_and_an_error(tmp_path):
    worker, trace = Worker(60), tmp_path / "trace"
    try:
        first = worker.run(os.getpid)
        assert worker.run(os.getpid) == first != os.getpid()
        worker.seconds = 0.5
        with pytest.raises(Stopped, match="no result within 0.5 s"):
            worker.run(subprocess.call, ["sh", "-c", f"sleep 1.5; touch {trace}"])
        worker.seconds = 60
        with pytest.raises(Stopped, match=f"ended with status -{signal.SIGKILL}"):
            worker.run(signal.raise_signal, signal.SIGKILL)
        with pytest.raises(Stopped, match="ValueError: invalid literal"):
            worker.run(int, "x")
        assert worker.run(os.getpid) != first
    finally:
        worker.stop()
    time.sleep(1.5)
    assert not trace.exists()  # what the hung call had started ended with it


@pytest.mark.toolchain
def test_crash_fails_only_its_own_operator(project, capsys):
    spoil(project, "first", "__import__('os')._exit(7)")
    spoil(project, "second", "return right(*args)")
    assert main(["check", "--device", "cpu", "--dtype", "f32"]) == 1
    crashed, fine = results(project)
    assert crashed["failures"] == ["its process ended with status 7"] and "FAILED" in capsys.readouterr().out
    assert (fine["failures"], fine["dtype"], fine["tolerance"]) == ([], "f32", 2e-5) and fine["errors"]


@pytest.mark.toolchain
def test_wrong_operator_is_not_timed(project, capsys):
    spoil(project, "first", "return 2 * right(*args)")
    assert main(["bench", "--device", "cpu"]) == 1
    wrong, fine = results(project)
    assert "is off by" in wrong["failures"][0] and "forward" not in wrong and "is off by" in capsys.readouterr().out
    assert fine["kind"] == "modelled" and fine["forward"]["cycles"] > 0 and not fine["failures"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["check", "--device", "npu"], "torch_npu is not installed"),
        (["check", "--device", "npu", "--target", "cuda"], "leave out `--target cuda`"),
        (["bench", "--device", "cpu", "--report", "specs"], "--report: specs is a folder"),
        *([] if torch.cuda.is_available() else [(["bench", "--device", "cuda"], "needs a CUDA GPU")]),
    ],
)
def test_run_that_cannot_start_writes_no_report(project, capsys, arguments, message):
    assert main(arguments) == 1 and message in capsys.readouterr().err
    assert not (project / "cubeloom-report.json").exists()


@needs_gpu
def test_gpu_is_timed_beside_its_peers_and_a_hang_is_cut_short(project):
    (project / "specs/first/peers.py").write_text(PEERS)
    spoil(project, "second", "__import__('time').sleep(600)")
    assert main(["bench", "--device", "cuda", "--time-limit", "40"]) == 1
    timed, hung = results(project)
    assert timed["forward"]["ms"] > timed["forward"]["floor_ms"] / 2 > 0 and "model" in timed and not timed["failures"]
    peers = timed["forward"]["peers"]
    assert peers["clone"]["ms"] > 0 and "no_such_library" in peers["absent"]["error"]
    assert "no result within 40 s" in hung["failures"][0]
