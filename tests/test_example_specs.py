"""The specs under examples/ generate, and agree with their references on both targets."""

import functools
import runpy
import shutil
import sys

import pytest
import torch
from calls import running_on, targets
from helpers import ROOT, build, replaced

from cubeloom.codegen.trials.cases import Case
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.probes import all_probes
from cubeloom.simulator import simulate

SPECS = ROOT / "examples/specs"
BY_HAND = ROOT / "benchmarks/by_hand"
FAMILIES = sorted(path.parent.name for path in SPECS.glob("*/spec.py"))
QUICK = ("1.2.0", 2)
OLDEST = ("1.0.0", 1)
CASES_OF_ATTENTION = runpy.run_path(str(SPECS / "flash_attention/reference.py"))["CASES"]


def runs():
    """Each reference's cases. Only the first is quick: in bf16 on the newest back end, and in f32 on CUDA."""
    for name in FAMILIES:
        for number, shape in enumerate(runpy.run_path(str(SPECS / name / "reference.py"))["CASES"]):
            for target, dtype in [
                (QUICK, "bf16"),
                (QUICK, "f32"),
                (("1.1.0", 2), "f16"),
                (OLDEST, "bf16"),
                ("cuda", "bf16"),
                ("cuda", "f32"),
                ("cuda", "f16"),
            ]:
                marks = [pytest.mark.cuda_kernels if target == "cuda" else pytest.mark.toolchain]
                if number or (target, dtype) not in [(QUICK, "bf16"), ("cuda", "f32")]:
                    marks.append(pytest.mark.matrix)
                place = target if target == "cuda" else f"{target[0]}-{target[1]}"
                yield pytest.param(name, shape, target, dtype, marks=marks, id=f"{name}-{number}-{place}-{dtype}")


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    @functools.cache
    def family(name):
        folder = tmp_path_factory.mktemp(name)
        shutil.copytree(SPECS / name, folder / "specs" / name)
        return build(folder, (SPECS / name / "spec.py").read_text(), name)

    return family


@pytest.mark.parametrize("name, shape, target, dtype", list(runs()))
def test_against_the_reference(generated, name, shape, target, dtype):
    subject = generated(name)
    case = Case(subject.family.typical() | shape, {"io": dtype})
    with running_on(target, subject.module(name), dtype) as device:
        for operator in subject.family.operators:
            assert not check(subject, operator, case, device, probes=all_probes(subject, operator, case)).failures


@pytest.mark.toolchain
@pytest.mark.parametrize("name", sorted(path.parent.name for path in BY_HAND.glob("*/spec.py")))
def test_what_the_benchmarks_compare_them_with_is_right(tmp_path, name):
    shutil.copytree(SPECS / name, tmp_path / "specs" / name)
    subject = build(tmp_path, (BY_HAND / name / "spec.py").read_text(), name)
    with simulate(cores=2):
        assert not check(subject, subject.family.operators[0], Case(subject.shapes()[0])).failures


@pytest.mark.matrix
@pytest.mark.toolchain
def test_causal_attention_skips_the_future(generated):
    """With as many keys as queries, about half of the blocks are walked. With 1024 keys more, three quarters are."""
    subject = generated("flash_attention")
    (operator,) = subject.family.operators

    def traffic(keys):
        shape = CASES_OF_ATTENTION[0] | {"batch_size": 1, "tokens": 1024, "keys": keys}
        with simulate(cores=1, sample=sys.maxsize) as run, torch.no_grad():
            subject.operator(operator)(**subject.inputs(operator, Case(shape), "cpu"))
        return run.gm_bytes

    assert traffic(1024) < 0.42 * traffic(2048)


@targets(modes=[QUICK])
def test_a_value_may_have_the_name_of_a_bound(tmp_path, target):
    """The generated kernel calls the end of the window `key_end`, and defines it after this value."""
    shutil.copytree(SPECS / "flash_attention", tmp_path / "specs/flash_attention")
    spec = replaced(
        (BY_HAND / "flash_attention/spec.py").read_text(),
        "    window(key, 0, position(token) - token + key + 1)\n",
        "    key_end = key - token + 1\n    window(key, 0, position(token) + key_end)\n",
    )
    subject = build(tmp_path, spec, "flash_attention")
    with running_on(target, subject.module("flash_attention"), "f32") as device:
        case = Case(CASES_OF_ATTENTION[0], {"io": "f32"})
        assert not check(subject, subject.family.operators[0], case, device).failures
