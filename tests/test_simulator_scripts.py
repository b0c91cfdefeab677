"""Hand-written scripts and libraries, under the stand-in for an NPU."""

import ast
from pathlib import Path

import pytest
import torch

from cubeloom.simulator import CompileFailure, simulate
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
    with simulate(vector_cores=1), pytest.raises(CompileFailure, match="chained boolean"):
        run_script(LIBRARY)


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
