"""The compiler on seeded random input: specs that must give the right numbers, and damage that must be reported."""

import re
from random import Random

import pytest
import torch
from calls import running_on, targets
from helpers import ROOT, build, write_family
from random_specs import RandomSpec

from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.project import Project, read_source, write_files
from cubeloom.codegen.schedule.proof import prove
from cubeloom.codegen.trials.check import TOLERANCE, relative_error
from cubeloom.codegen.trials.subject import Subject
from cubeloom.generated import causal_short_conv
from cubeloom.simulator import Race, simulate
from cubeloom.simulator.mlir import read_functions


def seeds(quick, count):
    return pytest.mark.parametrize(
        "seed", [pytest.param(n, marks=[pytest.mark.matrix] * (n >= quick)) for n in range(count)]
    )


@seeds(2, 16)
@targets(("1.2.0", 2), modes=[("1.2.0", 2), ("1.0.0", 1)])
def test_a_random_spec_gives_the_numbers_of_a_direct_evaluation(tmp_path, seed, target):
    spec = RandomSpec(seed)
    subject = build(tmp_path, spec.text, "random")
    with running_on(target, subject.module("random"), "f32") as device:
        inputs = spec.inputs(device)
        results = subject.package.chained(*inputs)
    for actual, expected in zip(results, spec.evaluate(*inputs), strict=True):
        assert relative_error(actual, expected) <= TOLERANCE["f32"], spec.text


@pytest.mark.toolchain
@seeds(1, 12)
def test_the_proof_and_the_simulator_both_catch_a_removed_flag(tmp_path, seed):
    spec = RandomSpec(seed)
    write_family(tmp_path, spec.text, "random")
    project = Project(tmp_path / "specs", tmp_path / "generated")
    (plan,) = project.sources[0].plans_for("ascend")
    prove(plan)
    plan.flags.pop(Random(seed).randrange(len(plan.flags)))
    with pytest.raises(SpecError):
        prove(plan)
    write_files(project.changes())
    chained = Subject(project.sources[0], project.out).package.chained
    with simulate(cores=1), pytest.raises(Race, match="_ring"):
        for shape in ((5, *spec.shape[1:]), (1, 20, 20, 20)):  # some flags matter only where there are few steps
            spec.shape = shape
            chained(*spec.inputs("cpu"))


def damaged(random, text):
    """With a word or sign dropped, doubled, or replaced by another of the text's."""
    tokens = list(re.finditer(r"\w+|[^\w\s]", text))
    words = [token for token in tokens if token[0].isidentifier() or token[0].isdigit()]
    victim = random.choice(words if random.random() < 0.85 else tokens)
    new = random.choice([*(random.choice(words)[0] for _ in range(8)), "0", "-1", "None", "()", "", victim[0] * 2])
    return text[: victim.start()] + new + text[victim.end() :]


@seeds(1, 8)
@pytest.mark.parametrize("name", ["toys", "slides", "history", "pieces", "windows"])
def test_a_damaged_spec_is_read_or_refused_with_a_place(tmp_path, name, seed):
    random, text, refused = Random(seed), (ROOT / "tests/specs" / name / "spec.py").read_text(), 0
    for _ in range(60):
        try:
            assert read_source(write_family(tmp_path, damaged(random, text), name)).plans
        except SpecError as error:
            refused += 1
            assert re.match(r".*\.py:\d+:\d+: \S", str(error))
    assert refused >= 30


@pytest.mark.toolchain
@seeds(1, 8)
def test_damaged_ir_is_read_or_refused(seed):
    """The driver reports a `ValueError` as the back end's failure. Any other exception would be a traceback."""
    with simulate(compile_only=True) as run:
        causal_short_conv(torch.zeros(1, 4, 24).half(), torch.zeros(24, 4).half())
    random, lines, refused = Random(seed), run.launches[0].ir.splitlines(), 0
    assert read_functions("\n".join(lines))
    for _ in range(300):
        at, copy = random.randrange(len(lines)), list(lines)
        copy[at] = random.choice(
            [damaged(random, lines[at] + " x"), lines[at][: random.randrange(80)], "^bb0:", "}, {", "})"]
        )
        try:
            read_functions("\n".join(copy))
        except ValueError:
            refused += 1
    assert 0 < refused < 300
