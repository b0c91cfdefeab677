"""The way that NPU tensors take: triton-ascend 3.2.0's own JIT, cache and launcher, with no help from the simulator."""

import json
import os
import subprocess
import sys

import pytest
from helpers import ROOT

from cubeloom.codegen.project import read_source
from cubeloom.simulator import toolchain

pytestmark = pytest.mark.toolchain

# The public back end stops short of a binary, so this writes its release in place of one.
COMPILER = """#!/bin/sh
case "$1" in --help|--version) exec {real} "$1";; esac
[ "$MALLOC_TRIM_THRESHOLD_" ] || {{ echo "run without the remedies: $*" >&2; exit 1; }}
echo >> {folder}/compiles
{step}
for last; do :; done
echo {release} > "$last.o"
"""
COMPILE = 'timeout 120 {real} "$@" || exit'
OVERFLOW_EVERY_OTHER_TIME = """if [ $(($(wc -l < {folder}/compiles) % 2)) = 1 ]; then
    echo 'error: ub overflow, requires 1600000 bits while 1572864 bits available' >&2; exit 1
fi"""


class Machine:
    """Has triton-ascend in place of Triton, an empty cache, and none of this process's environment."""

    def __init__(self, folder):
        self.folder = folder
        for name in ("bin", "site", "tmp"):
            (folder / name).mkdir()
        site = next((toolchain.root() / "front-end").glob("lib/*/site-packages"))
        if site.parent.name != "python{}.{}".format(*sys.version_info):
            pytest.skip(f"triton-ascend is installed for {site.parent.name}")
        for name in ("triton", "pybind11"):
            (folder / "site" / name).symlink_to(site / name)

    def install(self, release, step=COMPILE):
        names = {"real": toolchain.backend_executable(release), "folder": self.folder}
        path = self.folder / "bin/bishengir-compile"
        path.write_text(COMPILER.format(step=step.format(**names), release=release, **names))
        path.chmod(0o755)

    def call(self, family, *operators):
        report, compiles = self.folder / "report.json", self.folder / "compiles"
        compiles.write_text("")
        environment = {
            "PATH": f"{self.folder / 'bin'}:{os.defpath}",
            "PYTHONPATH": str(self.folder / "site"),
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder / "tmp"),
            "OMP_NUM_THREADS": "1",
        }
        command = [sys.executable, ROOT / "tests/scripts/without_cann.py", report, family, *operators]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)
        assert done.returncode == 0, done.stderr[-4000:]
        return json.loads(report.read_text()) | {"compiles": len(compiles.read_text())}


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def launched(report, fact):
    return {launch[fact] for launches in report["launches"].values() for launch in launches}


def test_the_backward_that_crashes_the_front_end_if_left_to_itself(machine):
    machine.install("1.0.0")
    assert "chunk_gradients" in launched(machine.call("gated_delta", "chunk_gated_delta_rule"), "kernel")


@pytest.mark.matrix
@pytest.mark.parametrize("name", sorted(path.parent.name for path in ROOT.glob("specs/*/spec.py")))
def test_every_operator_compiles_and_launches(machine, name):
    machine.install("1.0.0")
    source, report = read_source(ROOT / "specs" / name), machine.call(name)
    for operator in source.family.operators:
        assert report["launches"][operator.name], operator.name
    assert not {plan.kernel.name for plan in source.plans_for("ascend")} - launched(report, "kernel")


@pytest.mark.matrix
def test_kernels_and_the_probe_come_from_the_compiler_in_use(machine):
    call = "sparse_attention", "sparse_flash_attention"
    machine.install("1.0.0", OVERFLOW_EVERY_OTHER_TIME)
    old, again = machine.call(*call), machine.call(*call)
    kernels = launched(old, "kernel")
    assert "count_atomics" in kernels and old["atomic_share"] == 1
    assert old["compiles"] == 2 * len(kernels) and again == old | {"compiles": 0}
    machine.install("1.1.0", "")
    new = machine.call(*call)
    assert launched(new, "back_end") == {"1.1.0"} and new["atomic_share"] == 0.5
