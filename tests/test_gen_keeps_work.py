"""`gen` and `tune` lose nothing: not a user's files, not entries of `tuning.json`, and not finished variants."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from helpers import ROOT, replaced

from cubeloom.codegen.cli import main
from cubeloom.codegen.errors import CubeloomError
from cubeloom.codegen.pool import descendants
from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.search import Cost, Search
from cubeloom.codegen.tuning import read_tuning

SPEC = """
row = axis("rows", dynamic=True, typical=8)
column = axis("columns", at_most=64, typical=16)
io = dtype(f32)

@kernel(tasks=row)
def first(x: io[row, column], y: Out[io[row, column]]):
    with vector("one"):
        y = x * 2

@kernel(tasks=row)
def second(x: io[row, column], y: Out[io[row, column]]):
    with vector("two"):
        y = x + 3

schedule(first, ascend)
schedule(second, ascend)
schedule(first, cuda)
schedule(second, cuda)

@operator
def NAME(x: io[row, column]):
    h = first(x)
    y = second(h)
    return y
"""
KERNELS = Path("generated/line/ascend.py")


def add_family(name, specs="specs"):
    (folder := Path(specs, name)).mkdir(parents=True)
    (folder / "spec.py").write_text(SPEC.replace("NAME", name))
    (folder / "reference.py").write_text(f"def {name}(x):\n    return x.double() * 2 + 3\n")


def edit(path, old, new):
    Path(path).write_text(replaced(Path(path).read_text(), old, new))


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: path.read_bytes() for path in files}


def copies():
    return list(contents("generated/.cubeloom/replaced").values())


def git(*arguments):
    settings = ["-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *settings, *arguments], check=True, capture_output=True)


@pytest.fixture
def generated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    add_family("line")
    assert main(["gen"]) == 0


def refused(capsys, *arguments):
    before = contents()
    assert main(list(arguments)) == 1 and contents() == before
    return capsys.readouterr().err


def test_only_a_removed_family_goes_and_copies_stay(generated):
    add_family("gone")
    assert main(["gen"]) == 0
    shutil.copytree("generated", "snapshot")
    shutil.move("snapshot", "generated/vendored")
    shutil.copytree("generated/gone", "generated/gone_backup")
    Path("generated/mine.py").write_text(KERNELS.read_text() + "# mine\n")
    shutil.copy(KERNELS, "generated/line/ascend_old.py")
    before = contents("generated")
    shutil.rmtree("specs/gone")
    assert main(["gen"]) == 0 and not Path("generated/gone").exists()
    changed = {path for path, text in before.items() if contents("generated").get(path) != text}
    assert {path.parts[1] for path in changed} == {"gone", "__init__.py", ".cubeloom"}


@pytest.mark.parametrize("removed", [False, True])
def test_an_edited_file_is_replaced_only_by_force_and_then_kept(generated, capsys, removed):
    KERNELS.write_bytes(mine := KERNELS.read_bytes() + b"# caf\xe9\n")
    if removed:
        add_family("other")
        shutil.rmtree("specs/line")
    for command in (["gen"], ["gen", "--check"]):
        assert f"{KERNELS} is not as `gen` wrote it" in (error := refused(capsys, *command)) and "--force" in error
    assert main(["gen", "--force"]) == main(["gen", "--check"]) == 0
    assert copies() == [mine] and KERNELS.exists() != removed and "replaced has a copy" in capsys.readouterr().err


@pytest.mark.parametrize("recorded", [True, False])
def test_a_package_of_other_specs_is_refused(generated, capsys, recorded):
    if not recorded:
        shutil.rmtree("generated/.cubeloom")
    add_family("other", "more")
    assert "choose another --out" in refused(capsys, "gen", "--force", "--specs", "more", "--out", "generated")


def test_specs_may_move_but_a_copy_of_them_does_not_take_over(generated, capsys):
    shutil.copytree("specs", "moved")
    assert "not from moved" in refused(capsys, "gen", "--specs", "moved")
    shutil.rmtree("specs")
    assert main(["gen", "--specs", "moved"]) == 0 and "from ../moved" in Path("generated/.cubeloom/written").read_text()


def test_a_package_with_no_record_is_updated_and_what_it_held_is_kept(generated):
    shutil.rmtree("generated/.cubeloom")
    assert main(["gen", "--check"]) == 0
    KERNELS.write_bytes(mine := KERNELS.read_bytes() + b"# mine\n")
    assert main(["gen"]) == 0 and copies() == [mine] and KERNELS.read_bytes() != mine


def test_an_edited_copy_in_a_folder_that_is_no_package_is_refused(generated, capsys):
    Path("model").mkdir()
    Path("model/device.py").write_text(Path("generated/device.py").read_text() + "# mine\n")
    assert "device.py is not as" in refused(capsys, "gen", "--out", "model")


def test_a_clone_with_crlf_and_a_merge(generated, monkeypatch):
    def commit():
        git("add", "specs", "generated", ":!*__pycache__*")
        git("commit", "-m", "step")

    git("init", "-b", "main")
    commit()
    git("clone", "-c", "core.autocrlf=true", ".", "clone")
    monkeypatch.chdir("clone")
    assert b"\r\n" in KERNELS.read_bytes() and main(["gen", "--check"]) == 0
    for branch, old, new in (("left", "x * 2", "x * 4"), ("right", "x + 3", "x + 5")):
        git("checkout", "-b", branch, "main")
        edit("specs/line/spec.py", old, new)
        assert main(["gen"]) == 0 and not copies()
        commit()
    git("merge", "left", "-m", "both")
    assert main(["gen", "--check"]) == 0
    edit("specs/line/spec.py", "x * 4", "x * 7")
    assert main(["gen"]) == main(["gen", "--check"]) == 0 and "* 7" in KERNELS.read_text()


def entry(size=1):
    return json.dumps({"sizes": {"a": size}, "cost": 1, "device": "chip"})


def nested(keys, inner):
    return inner if not keys else f'{{"{keys[0]}": {nested(keys[1:], inner)}}}'


def twice(path, level, first, second):
    """A tuning file with two entries, each given as its keys and its text, that part at a level."""
    both = ",".join(nested(keys[level:], text)[1:-1] for keys, text in (first, second))
    path.write_text('{"version": 1,' + nested(first[0][:level], f"{{{both}}}")[1:])
    return path


@pytest.mark.parametrize("level", range(4))
def test_a_key_that_appears_twice_loses_no_entry(tmp_path, level):
    first, second = (["variants", "n=1", "cuda", kernel] for kernel in "ab")
    tuning = read_tuning(twice(tmp_path / "tuning.json", level, (first, entry(1)), (second, entry(2))))
    assert {kernel: choice.sizes["a"] for kernel, choice in tuning.variants["n=1"]["cuda"].items()} == {"a": 1, "b": 2}


@pytest.mark.parametrize("level", range(4))
def test_only_a_contradiction_is_an_error(tmp_path, level):
    path, keys = tmp_path / "tuning.json", ["variants", "n=1", "cuda", "k"]
    assert read_tuning(twice(path, level, (keys, entry()), (keys, entry()))).variants["n=1"]["cuda"]["k"].cost == 1
    with pytest.raises(CubeloomError, match="n=1 > cuda > k > sizes > a is given twice, as 1 and as 2"):
        read_tuning(twice(path, level, (keys, entry(1)), (keys, entry(2))))


def test_a_merge_conflict_is_named_with_its_line(generated, capsys):
    lines = ['{"version": 1,', "<<<<<<< HEAD", '"variants": {}', "=======", '"variants": {}', ">>>>>>> theirs", "}"]
    Path("specs/line/tuning.json").write_bytes("\r\n".join(lines).encode())
    assert "specs/line/tuning.json:2: a merge conflict" in (error := refused(capsys, "gen")) and "delete" not in error


def state(pid):
    """Its command line, which is empty once it has ended."""
    try:
        return Path(f"/proc/{pid}/cmdline").read_bytes()
    except OSError:
        return b""


def wait_for(condition, seconds):
    end = time.monotonic() + seconds
    while not (found := condition()) and time.monotonic() < end:
        time.sleep(0.01)
    return found


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "command, number",
    [
        ("gen", signal.SIGKILL),
        pytest.param("gen", signal.SIGINT, marks=pytest.mark.matrix),
        pytest.param("tune", signal.SIGTERM, marks=pytest.mark.matrix),
    ],
)
def test_an_interrupted_run_leaves_no_process_and_the_next_goes_on(generated, monkeypatch, command, number):
    monkeypatch.setenv("CUBELOOM_CACHE", str(Path("cache").resolve()))
    monkeypatch.setenv("TMPDIR", os.getcwd())
    edit("specs/line/spec.py", "@operator", "variant(columns=16)\nvariant(columns=32)\n@operator")
    arguments, package = [sys.executable, "-m", "cubeloom.codegen.cli", command], contents("generated")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True, start_new_session=True) as run:
        assert wait_for(Path("specs/line/tuning.json").exists, 300)
        compilers = wait_for(lambda: [pid for pid in descendants(run.pid) if b"bishengir" in state(pid)], 60)
        started = descendants(run.pid)
        for pid in set(compilers) & set(started):
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGSTOP)  # as if it hung
        (os.killpg if number == signal.SIGINT else os.kill)(run.pid, number)
        assert compilers and wait_for(lambda: not any(map(state, started)), 20)
        assert "Traceback" not in run.communicate()[1] and run.returncode in (-number, 128 + number)
    assert contents("generated") == package
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0 and "columns=32" in done.stderr and "columns=16" not in done.stderr
    assert len(read_tuning(Path("specs/line/tuning.json")).variants) == 2 and main(["gen", "--check"]) == 0


def test_a_kept_size_that_a_back_end_rejects_gives_way_to_a_search():
    source = read_source(ROOT / "specs/attnres")
    variant, plan = source.family.variants[0], source.plans_for("ascend")[0]
    kept = source.tuning.choice(variant, plan).sizes
    search = Search(plan, variant, [kept], trials=1)
    search.learn([Cost(1.0, 1.0) for _ in search.propose()])
    search.reject("UB overflows")
    assert not search.ranking()
    search.trials = 4
    search.learn([Cost(2.0, 2.0) for _ in search.propose()])
    assert search.ranking() and kept not in [sizes for _, sizes in search.ranking()]
