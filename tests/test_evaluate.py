"""`cubeloom.evaluate` against each family's independent reference. No compiler is needed, so these go wide."""

import inspect
import subprocess
import sys
from functools import cache

import pytest
import torch
from helpers import ROOT, replaced, write_family

import cubeloom
from cubeloom.codegen.errors import CubeloomError
from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import Case, forward_backward, small_case, with_own_states
from cubeloom.codegen.trials.check import relative_error, widened
from cubeloom.codegen.trials.probes import draw, plain_probes, uneven_probes
from cubeloom.codegen.trials.subject import Subject, import_path

FOLDERS = [
    path.parent
    for pattern in ("specs", "examples/specs", "tests/specs")
    for path in ROOT.glob(f"{pattern}/*/reference.py")
]
SOURCES = {folder.name: read_source(folder) for folder in sorted(FOLDERS)}
OPERATORS = [(name, operator.name) for name, source in SOURCES.items() for operator in source.family.operators]
WIDEST = 24  # of a static axis, which keeps a call to milliseconds


@cache
def spec_of(family, target, cores):
    return cubeloom.evaluate(SOURCES[family].folder, target=target, cores=cores)


def odd_case(family, seed):
    """Sizes that no kernel is tuned for, and that differ from one another."""
    extents = dict(small_case(family).extents)
    for number, axis in enumerate(axis for axis in family.axes if not axis.dynamic):
        size = min(axis.choices, default=min(axis.typical, WIDEST - 3 * ((number + seed) % 5)))
        extents[axis.extent] = max(size, axis.at_least)
    return Case(extents, seed=seed)


@pytest.mark.parametrize("target, seed", [("ascend", 0), ("cuda", 1)])
@pytest.mark.parametrize("family, name", OPERATORS)
def test_agrees_with_the_reference(family, name, target, seed):
    subject = Subject(SOURCES[family], ROOT / "generated")
    (operator,), case = [each for each in subject.family.operators if each.name == name], odd_case(subject.family, seed)
    reference = subject.reference(operator)
    packs = all(each.name in inspect.signature(reference).parameters for each in operator.params if each.describes_axis)
    for probe in [*plain_probes(operator, case), *(uneven_probes(subject, operator, case) if packs else ())]:
        inputs, cotangents = draw(subject, operator, case, probe, "cpu")
        inputs = {key: widened(value) for key, value in inputs.items()}
        states = [each.name for each in operator.updated if inputs[each.name].is_floating_point()]
        inputs |= {key: inputs[key].double() for key in states}
        evaluated = getattr(spec_of(family, target, probe.cores or 1), name)
        actual, expected = (
            forward_backward(operator, each, with_own_states(operator, inputs), cotangents)
            for each in (evaluated, reference)
        )
        assert actual.keys() == expected.keys()
        for key in actual:
            assert relative_error(actual[key], expected[key]) < 1e-9, f"{key} with {probe}"


@pytest.fixture
def project(tmp_path):
    text = (ROOT / "tests/specs/started/spec.py").read_text().replace("started", "project")
    return lambda *edit: write_family(tmp_path, replaced(text, *edit) if edit else text, "project")


def test_an_operator_with_no_backward_has_autograd(project):
    x, w = (torch.randn(*shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (4, 5)))
    assert torch.autograd.gradcheck(cubeloom.evaluate(project()).project, (x, w))


def test_a_kernels_intermediate(project):
    spec, x, w = cubeloom.evaluate(project(), watch=["forward.z"]), torch.randn(3, 4), torch.randn(4, 5)
    with pytest.raises(KeyError, match="no call has formed it yet"):
        spec["forward.z"]
    spec.project(x, w)
    assert spec["forward.z"].axes == ("token", "target")
    torch.testing.assert_close(spec["forward.z"].values, x.double() @ w.double())


def test_intermediates_are_joined_over_tasks_and_steps():
    spec, x = cubeloom.evaluate(ROOT / "tests/specs/composed", watch=["add_pieces.total", "once"]), torch.ones(2, 40, 3)
    spec.two_pieces(x, 1)
    totals = spec["add_pieces.total"]
    assert totals.axes == ("sequence", "piece", "dim")
    assert totals.values[1, :, 0].nan_to_num(-1).tolist() == [-1, 0, 16]
    spec.doubled(x, twice=True)
    assert torch.equal(spec["once"].values, 2 * x.double())


def test_a_computed_index_can_be_watched():
    spec = cubeloom.evaluate(ROOT / "tests/specs/composed", watch=["every_other.at"])
    spec.strided(torch.ones(1, 3, 4), torch.ones(1, 5, 4), -1)
    assert spec["every_other.at"].values.tolist() == [[-1, 1, 3]]


def test_rounding_follows_the_spec_and_its_schedule(project):
    folder = project('tile={"project"', 'buffers={z: ring(2, io)}, tile={"project"')
    x, w = torch.randn(30, 4).half(), torch.randn(4, 50).half()
    z = x.double() @ w.double()
    for target, seen in (("ascend", z.half().double()), ("cuda", z)):
        y = cubeloom.evaluate(folder, target=target, rounding=True).project(x, w)
        assert torch.equal(y, (seen * seen.sigmoid()).half().double())


def test_a_familys_api_runs_on_the_evaluated_operators():
    (q, k, v), (g, beta) = torch.randn(3, 1, 70, 2, 16).double(), torch.rand(2, 1, 70, 2).double()
    spec, reference = spec_of("gated_delta", "ascend", 1), import_path(ROOT / "specs/gated_delta/reference.py")
    call = q, k, v, -g, beta, None, None, True
    torch.testing.assert_close(*(each.chunk_gated_delta_rule_fwd_saved(*call) for each in (spec, reference)))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"target": "ascent"}, "unknown target `ascent`; did you mean `ascend`"),
        ({"watch": ["forward.zz"]}, "watch: .*did you mean `forward.z`"),
        ({"dtypes": {"io": "f64"}}, "dtypes: `io` is one of bf16, f16, f32"),
        ({"cores": 0}, "cores: "),
    ],
)
def test_a_bad_option_is_named(project, options, message):
    with pytest.raises(CubeloomError, match=message):
        cubeloom.evaluate(project(), **options)


def test_a_bad_argument_is_named(project):
    with pytest.raises(ValueError, match="weight: inputs"):
        cubeloom.evaluate(project()).project(torch.ones(3, 4), torch.ones(5, 6))
    with pytest.raises(AttributeError, match="did you mean `project`"):
        cubeloom.evaluate(project()).projekt  # noqa: B018


def test_it_needs_neither_triton_nor_ruff_nor_a_toolchain(project, monkeypatch):
    monkeypatch.setenv("CUBELOOM_TOOLCHAIN", "nowhere")
    script = "import sys; sys.modules.update(triton=None, ruff=None); import cubeloom, torch; "
    script += f"print(cubeloom.evaluate({str(project())!r}).project(torch.ones(1, 1), torch.zeros(1, 1)).item())"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "0.0\n"
