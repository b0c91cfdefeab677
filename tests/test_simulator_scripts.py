"""Hand-written scripts and libraries, under the stand-in for an NPU."""

import ast
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cubeloom.codegen.trials.script import check_script
from cubeloom.simulator import simulate
from cubeloom.simulator.backport import _pair_operands
from cubeloom.simulator.script import npu_stand_in, run_script

LIBRARY = Path(__file__).with_name("scripts") / "npu_library.py"


@pytest.mark.toolchain
def test_a_library_runs_forward_and_backward():
    with simulate() as run:
        run_script(LIBRARY)
    assert [(launch.kernel, launch.constants["BLOCK"]) for launch in run.launches] == [("squash", 64)]


@pytest.mark.toolchain
def test_release_3_2_0_gets_no_later_spellings():
    with simulate(vector_cores=1), pytest.raises(ModuleNotFoundError, match="extra.cann"):
        run_script(LIBRARY)


@pytest.mark.toolchain
def test_the_stand_in_ends_with_its_block():
    with npu_stand_in():
        tensor = torch.zeros(1, device="npu")
        assert tensor.device.type == "npu"
    assert tensor.device.type == "cpu" and not hasattr(torch, "npu")


@pytest.mark.parametrize(
    "chain, paired",
    [
        ("a and b", "a and b"),
        ("(a) or (b) or (c) or (d)", "((a or b) or c) or d"),
        ("(a or b or c) and d and 'é'", "(((a or b) or c) and d) and 'é'"),
        ("(a or b  # this or that\n or c)", "(a or b) or c"),
    ],
)
def test_chains_are_paired_on_their_own_lines(chain, paired):
    found = _pair_operands(chain)
    assert ast.dump(ast.parse(found)) == ast.dump(ast.parse(paired))
    assert found.count("\n") == chain.count("\n")


@pytest.mark.toolchain
def test_the_plugin_runs_tests_for_an_npu(tmp_path):
    shutil.copy(LIBRARY.with_name("npu_tests.py"), tmp_path / "test_kernels.py")
    (tmp_path / "conftest.py").write_text("import torch_npu\n")
    command = [sys.executable, "-m", "pytest", "-p", "cubeloom.simulator.plugin", "-v"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    outcomes = re.findall(r"^test_kernels.py::test_\w+_(\w+) (\w+)", printed, re.MULTILINE)
    assert len(outcomes) == 7 and all(expected.upper() == found for expected, found in outcomes), printed
    assert "test_kernels.py:16: kernel `double`: read outside `x`" in printed
    assert "SimulatorWarning: kernel `double`: 8 of the 40 elements of `out` are left unwritten" in printed


@pytest.mark.toolchain
def test_check_reports_a_fault_that_the_script_caught(tmp_path):
    script = tmp_path / "quiet.py"
    script.write_text(LIBRARY.with_name("npu_tests.py").read_text() + "\ntest_caught_fault_failed()\n")
    assert [line.partition(":")[0] for line in check_script(script, "A2", "1.2.0", 2)["failures"]] == ["OutOfBounds"]
