"""The constructs of the language, on both targets, through operators that have nothing to do with attention."""

import re
import shutil

import pytest
from calls import running_on, targets
from helpers import BACKENDS, ROOT, build, cuda_place, replaced

from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.trials.cases import Case
from cubeloom.codegen.trials.check import check
from cubeloom.simulator import simulate

OPERATORS = ("gated", "scanned", "rowwise_softmax", "summed")
SHAPES = {
    "even": {"items": 4, "rows": 64, "columns": 64, "depth": 32},
    "ragged": {"items": 3, "rows": 37, "columns": 150, "depth": 19},
    "one block": {"items": 7, "rows": 3, "columns": 32, "depth": 16},
}


def built(tmp_path_factory, name):
    folder = tmp_path_factory.mktemp(name)
    shutil.copytree(ROOT / "tests/specs" / name, folder / "specs" / name)
    return build(folder, (ROOT / "tests/specs" / name / "spec.py").read_text(), name)


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    return built(tmp_path_factory, "toys")


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    return built(tmp_path_factory, "history")


def failures(toys, name, shape, place):
    operator = next(operator for operator in toys.family.operators if operator.name == name)
    return check(toys, operator, Case(SHAPES[shape], {"io": "f32"}), place).failures


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "backend", [pytest.param(each, marks=() if each == BACKENDS[-1] else pytest.mark.matrix) for each in BACKENDS]
)
@pytest.mark.parametrize("vector_cores", [2, pytest.param(1, marks=pytest.mark.matrix)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_on_ascend(toys, name, shape, backend, vector_cores):
    with simulate(backend=backend, vector_cores=vector_cores, cores=1):
        assert not failures(toys, name, shape, "cpu")


@pytest.mark.cuda_kernels
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("name", OPERATORS)
def test_on_cuda(toys, name, shape, monkeypatch):
    assert not failures(toys, name, shape, cuda_place(toys.module("toys"), monkeypatch))


@targets(("1.2.0", 2))
@pytest.mark.parametrize("layers, width", [(5, 160), (1, 40)])
def test_lists_options_and_derived_axes(history, layers, width, target):
    case = Case({"layers": layers, "tokens": 37, "width": width, "heads": 3, "depth": 24}, {"io": "f32"})
    with running_on(target, history.module("history"), "f32") as device:
        assert not [each for op in history.family.operators for each in check(history, op, case, device).failures]


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    return built(tmp_path_factory, "slides")


@targets(("1.2.0", 2))
def test_sliding(slides, target):
    case = Case({"batch_size": 2, "tokens": 75, "width": 20, "window_size": 4}, {"io": "f32"})
    with running_on(target, slides.module("slides"), "f32") as device:
        assert not check(slides, slides.family.operators[0], case, device).failures


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("    slide(token, tap)\n", "", "in a kernel that begins with `slide(axis, taps)`"),
        ("slide(token, tap)", "slide(token, dim)", "at_most=16 or less"),
        ("(sequence, blocks(token))", "(sequence, token)", "walk its blocks or its pieces"),
        ("unfold(x)", "unfold(x * 2)", "takes a whole input"),
        ("fold(ramp * x)", "fold(ramp * x) + 1", "goes straight to a result"),
        ("fold(ramp * x)", "fold(rows)", "must vanish past a sequence's end"),
        ("sum(x * x, over", "sum(x + 1, over", "must vanish past a sequence's end"),
        ("auto(8)}", "auto(2)}", "must be a multiple of 4"),
        ("auto(32)}", "auto(32)}, hold=x", "does not apply to a kernel that slides"),
        ("@operator", "@operator(internal=True, also='other')", "has no other option"),
        ("    top, ahead", "    assert dim == tap / 2, 'x: no'\n    top, ahead", "the sizes of declared axes"),
    ],
)
def test_a_mistake_around_a_slide(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=re.escape(message)):
        build(tmp_path, replaced((ROOT / "tests/specs/slides/spec.py").read_text(), old, new), "slides")


def test_an_internal_operator_runs_only_kernels_that_are_checked(tmp_path):
    spec = (ROOT / "tests/specs/slides/spec.py").read_text()
    step = spec[spec.index("@operator") :].replace("@operator", "@operator(internal=True)").replace("pooled", "step")
    family = build(tmp_path / "shared", spec + step, "slides")
    assert hasattr(family.module("slides"), "step") and family.package.__all__ == ["pooled"]
    kernel = spec[spec.index("@kernel") : spec.index("@operator")]
    with pytest.raises(SpecError, match="nothing checks `other`"):
        build(tmp_path / "alone", spec + re.sub(r"(?<=[ (])pool\b", "other", kernel + step), "slides")
