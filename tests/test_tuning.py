"""What the tuner searches, and how it ranks what it finds."""

import json
import re
from pathlib import Path

import pytest
import torch
from helpers import ROOT, build, write_family

from cubeloom.codegen.cli import main
from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.project import read_source
from cubeloom.codegen.schedule import make_plan
from cubeloom.codegen.schedule.alternatives import as_text, changes
from cubeloom.codegen.trials.search import Cost, Search
from cubeloom.simulator import simulate

SPEC = """
row = axis("rows", dynamic=True, typical=65536)
dim = axis("width", at_most=128, typical=64)
column = axis("columns", at_most=128, typical=64)
io = dtype(bf16, f16)

@kernel(tasks=blocks(row))
def project(x: io[row, dim], w: io[dim, column], y: Out[io[row, column]]):
    with vector("scale", split=row):
        doubled = 2 * x
    with cube("product"):
        z = dot(doubled, w, over=dim)
    with vector("activate", split=row):
        y = maximum(z, 0.0)

@kernel(tasks=blocks(row))
def narrow(x: io[row, dim], y: Out[io[row, dim]]):
    with vector("copy"):
        y = x * 1.0

schedule(project, ascend, block={row: 128})
schedule(project, cuda)
schedule(narrow, ascend)
schedule(narrow, cuda)

@operator
def rectified(x: io[row, dim], w: io[dim, column]):
    if dim < 16 and row > 1:
        copied = narrow(x)
    else:
        copied = x
    y = project(copied, w)
    return y

variant(width=64)
"""
STATED = "schedule(project, ascend, block={row: 128})"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    family = write_family(tmp_path, SPEC, "rectify")
    (family / "reference.py").write_text("def rectified(x, w):\n    return (2 * x @ w).relu()\n")
    return family


def shape_of(plan):
    units = [(unit.delay, [(axis.name, size.limit) for axis, size in unit.tiles.items()]) for unit in plan.units]
    rings = [(ring.name, ring.depth, ring.dtype.name, [axis.name for axis in ring.layout]) for ring in plan.rings]
    return units, rings, plan.turns, plan.members, plan.schedule.accumulators, plan.schedule.prefetch


def test_each_alternative_is_what_its_text_states(folder):
    source = read_source(folder)
    shapes = []
    for change in changes(source.plans[0]).values():
        try:
            plan = make_plan(source.family, schedule) if (schedule := change(source.plans[0])) else None
        except SpecError:
            continue
        if plan:
            (folder / "spec.py").write_text(SPEC.replace(STATED, as_text(schedule)))
            shapes.append(shape_of(plan))
            assert shape_of(read_source(folder).plans[0]) == shapes[-1] != shape_of(source.plans[0])
    assert len(shapes) > 8


def test_a_variant_leaves_out_the_kernels_that_its_sizes_rule_out(folder):
    source = read_source(folder)
    assert [plan.kernel.name for plan in source.plans_for("ascend")] == ["project", "narrow"]
    assert [plan.kernel.name for plan in source.plans_for("ascend", source.family.variants[0])] == ["project"]


def test_the_score_decides_and_not_the_time():
    source = read_source(ROOT / "specs/attnres")
    variant, plan = source.family.variants[0], source.plans_for("ascend")[0]
    search = Search(plan, variant, [source.tuning.choice(variant, plan).sizes], trials=2)
    brittle, robust = search.propose()
    search.learn([Cost(score=120, time=100), Cost(score=110, time=105)])
    assert search.best == robust != brittle


@pytest.mark.toolchain
def test_a_rate_matters_as_far_as_it_binds(tmp_path):
    with simulate(sample=3) as run:
        build(tmp_path, SPEC, "rectify").package.rectified(
            torch.ones(65536, 64).bfloat16(), torch.ones(64, 64).bfloat16()
        )
    (launch,) = run.launches
    assert launch.cycles_if() == launch.cycles == launch.cycles_if(l2=0.7)
    assert launch.cycles_if(transfers=0.7) < launch.cycles < launch.cycles_if(transfers=1.3) < 1.3 * launch.cycles
    assert launch.cycles_if(flags=100) == pytest.approx(100 * launch.pipes["flags"], rel=0.01)


@pytest.mark.toolchain
def test_one_vector_core_has_sizes_of_its_own(folder):
    assert main(["gen"]) == 0
    tuning = json.loads((folder / "tuning.json").read_text())
    (entries,) = tuning["variants"].values()
    assert entries["ascend, one vector core"]["project"]["cost"] > entries["ascend"]["project"]["cost"]
    entries["ascend, one vector core"]["project"]["sizes"]["dim_block"] = 80
    (folder / "tuning.json").write_text(json.dumps(tuning))
    tried = build(Path("."), SPEC, "rectify")
    for cores, block in ((1, 80), (2, 64)):
        with simulate(vector_cores=cores, compile_only=True) as run:
            tried.package.rectified(torch.ones(5, 64).bfloat16(), torch.ones(64, 64).bfloat16())
        assert run.launches[-1].constants["DIM_BLOCK"] == block


@pytest.mark.matrix
@pytest.mark.toolchain
def test_the_printed_schedule_is_faster_and_right(folder, capsys):
    assert main(["tune", "--schedules", "--trials", "2"]) == 0
    assert [path.name for path in sorted(folder.iterdir()) if path.is_file()] == ["reference.py", "spec.py"]
    comment, schedule = capsys.readouterr().out.split("\n", 1)
    before, after = (int(each.replace(",", "")) for each in re.findall(r"(\d+,[\d,]+)", comment)[:2])
    assert after < 0.8 * before and "lead=" in schedule
    (folder / "spec.py").write_text(SPEC.replace(STATED, schedule))
    assert main(["gen"]) == 0 and main(["check", "--variants"]) == 0


@pytest.mark.parametrize(
    "options, message",
    [
        (["--kernel", "project"], "--kernel goes with --schedules"),
        (["--schedules", "--kernel", "projet"], "no pipeline `projet`.*`project`"),
        (["--schedules", "--target", "cuda"], "pipelines of Ascend"),
    ],
)
def test_options_that_do_not_fit(folder, capsys, options, message):
    assert main(["tune", *options]) == 1 and re.search(message, capsys.readouterr().err)
