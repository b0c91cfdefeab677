"""Hopper's warp groups under NVIDIA's `compute-sanitizer`."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, build, replaced

pytestmark = [
    pytest.mark.matrix,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
    pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="Hopper"),
]
# A family, an operator, its sizes, and the kernels that then run as warp groups.
CALLS = [
    ("sparse_attention", "sparse_flash_attention", {"topk": 200}, {"forward", "all_gradients"}),
    ("sparse_mla", "npu_sparse_flash_mla", {}, {"forward", "all_gradients"}),
    ("sparse_mla", "npu_sparse_flash_mla_grad", {}, {"dq_dkv"}),
    ("latent_attention", "latent_sparse_attention", {"topk": 200}, {"forward"}),
    ("gated_delta", "chunk_gated_delta_rule", {"batch_size": 1, "tokens": 200, "heads": 1}, {"chunk_gradients"}),
    ("groups", "both", {"batch_size": 1, "tokens": 256, "keys": 300, "hidden": 112}, {"feed", "recall"}),
]
# racecheck orders only the threads that themselves arrive at a barrier. It follows neither one thread's signal for a
# group that has met, nor one that waits for copies. With these changes, each flag stands where it did.
EVERY_THREAD = {
    "ARRIVALS)\n    return": "256)\n    return",
    "arrive(flag.index(number & (OUTSTANDING - 1)))": (
        "arrive(flag.index(number & (OUTSTANDING - 1)), count=8 // gl.num_warps())"
    ),
    "async_copy.mbarrier_arrive(flag.index(number & (OUTSTANDING - 1)), increment_count=False)": (
        "async_copy.commit_group()\n    async_copy.wait_group(0)\n    meet()\n    signal(flag, number)"
    ),
}


def edit(path, changes):
    for old, new in changes.items():
        path.write_text(replaced(path.read_text(), old, new))


def report_of(tool, folder, family, operator, sizes, kernels, fault=None):
    spec, package = ROOT / "specs" / family, folder / "generated"
    if family == "groups":
        spec = build(folder, (ROOT / "tests/specs/groups/spec.py").read_text(), family).source.folder
    else:
        shutil.copytree(ROOT / "generated", package)
    edit(package / "warp_groups.py", EVERY_THREAD if tool == "racecheck" else {})
    edit(package / family / "hopper.py", fault or {})
    command = ["compute-sanitizer", "--tool", tool, "--kernel-name-exclude", "kns=at6native", sys.executable]
    command += [ROOT / "tests/sanitized.py", spec, package, operator, repr(sizes), *["all"] * (tool == "racecheck")]
    own = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "TRITON_CACHE_DIR": str(folder / "cache")}
    done = subprocess.run(command, env=os.environ | own, capture_output=True, text=True, timeout=600)
    ran = set(re.findall(r"groups: (\w+)", done.stdout))
    assert fault or (ran == kernels and "Traceback" not in done.stderr), done.stdout + done.stderr
    assert "SUMMARY" in done.stdout, done.stderr
    return done.stdout


def races(folder, family, *call, fault=None):
    """The lines that race. Left out is Triton's own code that starts the groups, which is reported in any kernel."""
    report = report_of("racecheck", folder, family, *call, fault)
    files = {"hopper.py": folder / "generated" / family / "hopper.py"}
    places = re.findall(r"access at .* in (\w+\.py):(\d+)", report)
    lines = (files[name].read_text().split("\n")[int(line) - 1] if name in files else name for name, line in places)
    return {line.strip() for line in lines if not line.startswith(("def ", "    gl.warp_specialize("))}


@pytest.mark.parametrize("call", CALLS, ids=[call[1] for call in CALLS])
def test_no_access_strays(tmp_path, call):
    assert "ERROR SUMMARY: 0 errors" in report_of("memcheck", tmp_path, *call)


@pytest.mark.parametrize("call", CALLS, ids=[call[1] for call in CALLS])
def test_nothing_races(tmp_path, call):
    assert not races(tmp_path, *call)


def test_a_stray_access_is_found(tmp_path):
    fault = {"gl.store(lse_base + head_3,": "gl.store(lse_base + 4096 + head_3,"}
    assert "Invalid __global__ write" in report_of("memcheck", tmp_path, *CALLS[0], fault)


def test_a_missing_wait_is_found(tmp_path):
    assert races(tmp_path, *CALLS[0], fault={"wait(keep_p_ready, steps_taken)": "pass"})
