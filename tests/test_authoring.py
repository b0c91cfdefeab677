"""What the author of a kernel uses: the tutorial, `new`, `explain` and `check --script`."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from helpers import ROOT, replaced, start

from cubeloom.codegen.cli import main

SCRIPT = (ROOT / "tests/scripts/add_rows.py").read_text()


def command(*arguments):
    """In a process of its own, which has imported no earlier kernels."""
    return subprocess.run([sys.executable, "-m", "cubeloom.codegen.cli", *arguments], capture_output=True, text=True)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.toolchain
def test_the_tutorial(folder):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-ec", "".join(blocks)], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert done.stdout.count(" ok\n") == 6 and "torch.Size([64, 128])\n" in done.stdout
    assert done.stdout.count("has no reference") == 1 and "z: Out[io[" in (folder / "specs/gated/spec.py").read_text()
    assert "inputs=64,outputs=128" in (folder / "specs/gated/tuning.json").read_text()


@pytest.mark.parametrize("name", ["Gated", "../up", "class", "token", "sigmoid", "device", "fragments", ""])
def test_new_refuses_a_name_that_would_not_work(folder, capsys, name):
    assert main(["new", name]) == 1
    assert capsys.readouterr().err.startswith("NAME: ") and not list(folder.iterdir())


def test_new_overwrites_nothing(folder, capsys):
    assert main(["new", "mine", "--specs", "deep/down"]) == 0
    (spec := folder / "deep/down/mine/spec.py").write_text("edited")
    assert main(["new", "mine", "--specs", "deep/down"]) == 1
    assert "exists already" in capsys.readouterr().err and spec.read_text() == "edited"


@pytest.mark.toolchain
class TestAStartedFamily:
    @pytest.fixture(autouse=True)
    def started(self, folder, capsys):
        start(folder, "mine")
        assert main(["gen"]) == 0
        capsys.readouterr()

    def edit_reference(self, folder, old, new):
        path = folder / "specs/mine/reference.py"
        path.write_text(replaced(path.read_text(), old, new))

    def test_a_listed_case_can_fail_alone(self, folder, capsys):
        self.edit_reference(folder, "@ weight.double())", "@ weight.double()) * (1 + (len(x) == 131))")
        assert main(["check", "--json"]) == 1
        assert [bool(row["failures"]) for row in json.loads(capsys.readouterr().out)] == [False, True]

    def test_a_reference_that_raises(self, folder, capsys):
        self.edit_reference(folder, "x.double()", "x.double()[99]")
        assert main(["check"]) == 1
        assert re.search(r"reference.py:11: the reference of `mine` raised IndexError", capsys.readouterr().err)

    def test_arithmetic_on_run_time_sizes_stays_off_the_cube(self, folder):
        spec = folder / "specs/mine/spec.py"
        spec.write_text(replaced(spec.read_text(), "z * sigmoid(z)", "z * sigmoid(z) + (token - source)"))
        self.edit_reference(folder, "@ weight.double())", "@ weight.double()) + (len(x) - len(weight))")
        assert main(["gen"]) == main(["check"]) == 0

    def test_a_case_with_an_unknown_size(self, folder, capsys):
        self.edit_reference(folder, '"tokens"', '"rows"')
        assert main(["check"]) == 1 and "CASES has 'rows'" in capsys.readouterr().err

    @pytest.mark.parametrize("stage, tiles", [("activate", (32, 64)), ("project", (512, 8))])
    def test_an_overflow_names_the_stage_and_a_size_that_fits(self, folder, stage, tiles):
        spec = folder / "specs/mine/spec.py"
        usual = replaced(spec.read_text(), "dtype(bf16, f16, f32)", "dtype(f32, f16)")
        usual = replaced(usual, "target: auto(256), token: auto(128)", "target: 1024, token: 128")
        sizes = dict(zip(("project", "activate"), tiles, strict=True))

        def checked():
            text = replaced(usual, "{source: auto}", f"{{source: {sizes['project']}, target: 256}}")
            spec.write_text(replaced(text, "{token: auto}", f"{{token: {sizes['activate']}}}"))
            assert main(["gen"]) == 0
            return command("check", "--shape", "tokens=3")

        report = checked().stdout
        assert re.search(rf'spec.py:19:1: \w+ overflows.* stage is "{stage}", with `\w+` \[', report), report
        sizes[stage] = re.search(r"A tile of (\d+) along", report)[1]
        assert checked().returncode == 0

    def test_explain(self, folder, capsys):
        spec = folder / "specs/mine/spec.py"
        spec.write_text(replaced(spec.read_text(), "sigmoid(z)", "sigmoid(z)  # </pre><script>"))
        assert main(["explain", "mine", "--html", "page.html", "--trace", "trace.json"]) == 0
        text, page = capsys.readouterr().out, (folder / "page.html").read_text()
        assert re.search(r"z +project +activate +2 of f32", text) and re.search(r"UB [\d,]+ of 196,608", text)
        assert 'class="wait"' in page and 'class="tile"' in page and "al.sync_block_wait" in page
        assert "<script>" not in page and "http" not in page

        events = json.loads((folder / "trace.json").read_text())["traceEvents"]
        lanes = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
        work = Counter()
        for event in (event for event in events if event["ph"] == "X" and event["name"] != "wait"):
            work[lanes[event["tid"]]] += event["dur"]
        whole = max(event["ts"] + event["dur"] for event in events if event["ph"] == "X")
        assert work["vector 0: vector unit"] == pytest.approx(work["vector 1: vector unit"], rel=0.01)
        among_others, alone = int(re.search(r"cube.M (\d+)%", text)[1]), 100 * work["cube: matrix unit"] / whole
        assert among_others <= alone <= 1.5 * among_others  # the trace is of a program that has the chip to itself


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "old, new, reported",
    [
        ("", "", "no faults"),
        ("index < count", "index <= count", r"OutOfBounds: \S*script.py:\d+: kernel `add`"),
        ("out_ptr + index", "out_ptr + index - start", "Race: "),
        ("x + y)", "x - y)", r"script.py:25: AssertionError"),
        ("    add[(cores,)](x, y, out, len(x))", "    raise SystemExit", "launched no kernel"),
    ],
)
def test_a_script_for_an_npu(folder, old, new, reported):
    (folder / "script.py").write_text(replaced(SCRIPT, old, new))
    done = command("check", "--script", "script.py")
    assert re.search(reported, done.stdout) and done.returncode == bool(old), done.stdout + done.stderr
