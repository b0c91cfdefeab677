"""What holds for every shipped family alike."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials import bench
from cubeloom.codegen.trials.cases import Case, small_case
from cubeloom.codegen.trials.hopper import compile_for_hopper
from cubeloom.codegen.trials.subject import Subject


@pytest.mark.parametrize("marks", ["not matrix", pytest.param("matrix", marks=pytest.mark.matrix)])
@pytest.mark.parametrize(
    "file", ["attention_cuda", "attnres", "mhc", "sparse_mla", "indexer", "training_chains", "language"]
)
def test_under_the_interpreter(file, marks):
    """Triton reads the variable when it is imported, so those tests need a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", f"cuda_kernels and {marks}", "-W", "ignore"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run([*command, ROOT / f"tests/test_{file}.py"], env=environment, capture_output=True, text=True)
    if marks == "matrix" and done.returncode == pytest.ExitCode.NO_TESTS_COLLECTED:
        pytest.skip("all of this file's cases are quick ones")
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]


def subject(name):
    return Subject(read_source(ROOT / "specs" / name), ROOT / "generated")


@pytest.mark.parametrize(
    "name, sizes, dtype",
    [
        ("attnres", {}, "bf16"),
        ("mhc", {}, "bf16"),
        pytest.param("attnres", {"width": 16384}, "f32", marks=pytest.mark.matrix),
        pytest.param("attnres", {"width": 9001}, "f16", marks=pytest.mark.matrix),
        pytest.param("mhc", {"hc_mult": 8, "width": 7168}, "f16", marks=pytest.mark.matrix),
        pytest.param("mhc", {"hc_mult": 3, "width": 33}, "bf16", marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_compiles_for_sm90_and_fits(name, sizes, dtype):
    tried = subject(name)
    case = Case(small_case(tried.family).extents | sizes, {"io": dtype}, everything=True)
    for plan in tried.source.plans_for("cuda"):
        assert ".target sm_90" in compile_for_hopper(tried, plan.kernel, case).asm["ptx"]


# For each pass: the most traffic and the most cycles, as multiples of those for moving every argument and result once.
# The aim is 1.3 and 2, after a second read of `x` for mHC's pre operator. Where it is missed, this is today's figure.
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "family, name, forward, backward",
    [
        ("attnres", "fused_attnres", (1.3, 2.3), (1.3, 2)),
        ("mhc", "npu_mhc_post", (1.3, 2), (1.3, 2)),
        ("mhc", "npu_mhc_pre_sinkhorn", (2.2, 3.4), (4.5, 2.8)),
    ],
)
def test_modelled_speed_does_not_slip(family, name, forward, backward):
    tried = subject(family)
    operator = next(each for each in tried.family.operators if each.name == name)
    result = bench.model(tried, operator, Case(tried.family.typical()), "Ascend910B2", "1.2.0")
    for figures, (traffic, cycles) in ((result["forward"], forward), (result["backward"], backward)):
        assert 1 <= figures["gm_bytes_per_token"] / figures["least_bytes_per_token"] <= traffic
        assert 1 <= figures["cycles_per_token"] / figures["least_cycles_per_token"] <= cycles
