"""Operators whose kernels, schedules and backward are derived."""

import ast
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from calls import running_on, targets
from helpers import ROOT, build, replaced, write_family
from random_maths import RandomMaths

from cubeloom import evaluate, language
from cubeloom.codegen.cli import main
from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.graph import ops
from cubeloom.codegen.listing import expanded
from cubeloom.codegen.parse.maths import FUNCTIONS
from cubeloom.codegen.project import Project, read_source
from cubeloom.codegen.trials.cases import Case, forward_backward
from cubeloom.codegen.trials.check import TOLERANCE, check, relative_error, widened
from cubeloom.codegen.trials.probes import Probe, draw, plain_probes, uneven_probes
from cubeloom.codegen.trials.subject import Subject
from cubeloom.simulator import OnChipOverflow, simulate

QUICK = ("1.2.0", 2)
FORMULAS = ROOT / "tests/specs/formulas"
EXAMPLES = sorted(path.parent for path in ROOT.glob("examples/specs/*/spec.py") if "@kernel" not in path.read_text())
AXES = """
row = axis("rows", dynamic=True, at_most=65536, typical=2048)
dim = axis("width", at_most=256, typical=64)
unit = axis("units", at_most=4096, typical=512)
io = dtype(f32, bf16)
"""
PROJECTION = f"""{AXES}
@operator
def project(x: io[row, dim], w: io[dim, unit], bias: io[unit]) -> io[row, unit]:
    y = tanh(dot(x, w, over=dim) * 0.2 + bias)
    return y
"""
SEEDS = range(40)
SMALL = Case({"rows": 21, "width": 24, "units": 40})


def failures(subject, case, target, operator=None):
    operator = operator or subject.family.operators[0]
    probes = [*plain_probes(operator, case), *uneven_probes(subject, operator, case)]
    with running_on(target, subject.module(subject.family.name), case.choice(subject.family.working_type)) as device:
        return check(subject, operator, case, device, probes=probes).failures


@pytest.fixture(scope="module")
def formulas(tmp_path_factory):
    shutil.copytree(FORMULAS, (folder := tmp_path_factory.mktemp("formulas")) / "specs/formulas")
    return build(folder, (FORMULAS / "spec.py").read_text(), "formulas")


@targets(QUICK)
@pytest.mark.parametrize("name", re.findall(r"@operator\ndef (\w+)", (FORMULAS / "spec.py").read_text()))
def test_a_construct(formulas, name, target):
    (operator,) = (each for each in formulas.family.operators if each.name == name)
    assert not failures(formulas, Case(formulas.shapes()[0]), target, operator)


@targets(QUICK, modes=[QUICK, ("1.1.0", 2), ("1.0.0", 1)])
@pytest.mark.parametrize("seed", [pytest.param(n, marks=[pytest.mark.matrix] * (n not in range(4, 9))) for n in SEEDS])
def test_a_random_spec_matches_the_evaluator_and_its_autograd(tmp_path, seed, target):
    maths = RandomMaths(seed)
    assert not failures(build(tmp_path, maths.text, "formula"), Case(maths.shape), target), maths.text


@targets(QUICK, modes=[QUICK])
def test_a_wrong_rule_of_differentiation_is_found(tmp_path, monkeypatch, target):
    monkeypatch.setitem(vars(ops.TANH), "gradient", lambda g, y, x: [g * (1 - y * y * 0.99)])
    found = failures(build(tmp_path, PROJECTION, "project"), SMALL, target)
    assert [each.split()[0] for each in found] == ["dx", "dw", "dbias"]
    assert all("The derived kernels are at fault" in each for each in found)


@pytest.mark.parametrize("folder", [*EXAMPLES, FORMULAS], ids=lambda folder: folder.name)
def test_the_expanded_spec_generates_the_same_kernels(tmp_path, folder):
    def kernels(place, text):
        write_family(place, text, folder.name)
        files = Project(place / "specs", place / "generated").emit()
        chosen = (name for name in files if re.search(r"(ascend|cuda|hopper|sizes|launch)\.py$", str(name)))
        return {str(name)[-12:]: ast.dump(ast.parse(re.sub(r"spec\.py:\d+", "", files[name]))) for name in chosen}

    explicit = expanded(read_source(folder))
    assert "->" not in explicit and "schedule(" in explicit
    assert kernels(tmp_path / "a", explicit) == kernels(tmp_path / "b", (folder / "spec.py").read_text())


@pytest.mark.parametrize("name", ["flash_attention", "sink_attention", "linear_cross_entropy"])
def test_no_scores_reach_memory(name):
    results = [each for kernel in read_source(ROOT / "examples/specs" / name).family.kernels for each in kernel.results]
    shapes = [{axis.name for axis in each.axes} for each in results]
    assert shapes and not [each for each in shapes if "token" in each and each & {"key", "slot", "word"}]


@pytest.mark.toolchain
@pytest.mark.parametrize("wanted", [(0,), (1,), (2,), (0, 2)])
def test_gradients_that_nobody_needs_are_skipped(tmp_path, wanted):
    project, tensors = build(tmp_path, PROJECTION, "project").package.project, torch.randn(3, 40, 40)

    def run(places):
        inputs = [each.clone().requires_grad_(n in places) for n, each in enumerate([*tensors[:2], tensors[2, 0]])]
        y = project(*inputs)
        with simulate(cores=2) as run:
            return torch.autograd.grad(y.sum(), [inputs[n] for n in wanted]), run.cycles

    (some, less), (every, more) = run(wanted), run((0, 1, 2))
    torch.testing.assert_close(some, every)
    assert less < more


@pytest.mark.toolchain
def test_it_compiles_with_torch(formulas):
    x, w = torch.randn(5, 24), torch.randn(5, requires_grad=True)
    compiled = torch.compile(formulas.package.cropped, backend="aot_eager", fullgraph=True)
    compiled(x, w).sum().backward()
    torch.testing.assert_close(w.grad, x[:, 3:8].sum(0))


def test_a_size_follows_from_its_parts(formulas):
    with pytest.raises(ValueError, match=r"x: has 7 elements where it must have 2 \* width"):
        formulas.package.clamped_gate(torch.ones(3, 7))


@targets(QUICK, modes=[QUICK])
def test_a_backward_of_written_kernels(tmp_path, target):
    spec = f"""{AXES}
@operator
def squash(x: io[row, dim]) -> io[row, dim]:
    top = max(x, over=dim)
    y = exp(x - detach(top))
    return y

@kernel(tasks=blocks(row))
def again(x: io[row, dim], top: f32[row], dy: io[row, dim], dx: Out[io[row, dim]]):
    dx = dy * exp(x - top)

@backward(squash)
def gradients(dy: Grad[y]):
    dx = again(x, top, dy)
    return {{x: dx}}
"""
    assert not failures(build(tmp_path, spec, "squash"), SMALL, target)


@targets(QUICK, modes=[QUICK, ("1.0.0", 1)])
@pytest.mark.parametrize("stages", [False, True])
def test_a_kernel_needs_no_stages_split_or_schedule(tmp_path, stages, target):
    lines = [
        ('cube("a")', "z = dot(x, w, over=dim)"),
        ('vector("b")', "p = sigmoid(z)"),
        ('cube("c")', "part = dot(p, w, over=unit)"),
        ('vector("d")', "total += part"),
    ]
    body = "".join(f"        {f'with {stage}: ' * stages}{line}\n" for stage, line in lines)
    spec = f"""{AXES}
@kernel(tasks=blocks(row))
def mix(x: io[row, dim], w: io[dim, unit], y: Out[io[row, dim]]):
    total = carry(0.0, row, dim)
    for _ in blocks(unit):
{body}    {'with vector("e"): ' * stages}y = total

@operator
def mixed(x: io[row, dim], w: io[dim, unit]):
    y = mix(x, w)
    return y
"""
    assert not failures(build(tmp_path, spec, "mixed"), SMALL, target)


@targets(QUICK, modes=[QUICK])
def test_a_kernel_that_reads_nothing(tmp_path, target):
    spec = f"{AXES}\n@operator\ndef ramp(x: io[row, dim]) -> io[row, dim]:\n    return position(dim) * 0.5\n"
    assert not failures(build(tmp_path, spec, "ramp"), SMALL, target)


@pytest.mark.toolchain
def test_sizes_are_lowered_until_they_fit(tmp_path, monkeypatch):
    body = "    return (1 + x * x) ** tanh(y) * x + softplus(x * y) ** erf(y)\n"
    spec = (
        f"{AXES}\n@operator(differentiable=False)\ndef heavy(x: io[row, dim], y: io[row, dim]) -> io[row, dim]:\n{body}"
    )
    subject, case = build(tmp_path, spec, "heavy"), Case({"rows": 3, "width": 48, "units": 1})
    assert not failures(subject, case, ("1.1.0", 2))
    monkeypatch.setattr(subject.module("sizing"), "WITHHELD", ())
    with pytest.raises(OnChipOverflow):
        failures(subject, case, ("1.1.0", 2))


@targets(QUICK, modes=[QUICK])
def test_offsets_within_a_tile_may_pass_32_bits(tmp_path, target):
    spec = replaced(AXES, "at_most=256", "at_most=65536").replace("4096", "65536")
    spec += "@operator\ndef doubled(x: io[row, unit, dim]) -> io[row, unit, dim]:\n    return 2 * x\n"
    subject = build(tmp_path, spec, "doubled")
    assert re.search(r"\.to\(tl\.int64\)", (tmp_path / "generated/doubled/cuda.py").read_text())
    assert not failures(subject, replace(SMALL, extents=SMALL.extents | {"rows": 2}), target)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("dot(x, w, over=dim)", "x @ w", r"write `dot\(a, b, over=axis\)`"),
        ("over=dim", "over=unit", "no `unit`"),
        ("-> io[row, unit]", "-> io[row]", "reduce over the others"),
        ("-> io[row, unit]", "-> (io[row, unit], f32[row])", "gives 1 values"),
        ("tanh(", "tan(", "did you mean `tanh`"),
        ("+ bias)", "+ cumsum(x, over=row))", "one static axis"),
        ("+ bias)", "+ cumsum(dot(x, w, over=dim), over=unit) // 2)", "takes integers"),
        ("bias: io[unit]", "bias: Optional[io[unit]]", "is optional"),
        ("    return y", "    x += 1\n    return y", "is an input"),
        ("    return y", "    for _ in row:\n        pass\n    return y", "write a `@kernel`"),
        ("    return y\n", "    return y\nschedule(project_y, ascend)\n", "is derived"),
    ],
)
def test_it_is_refused_with_the_reason(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=rf"spec.py:\d+:\d+: .*{message}"):
        read_source(write_family(tmp_path, replaced(PROJECTION, old, new), "project"))


@pytest.mark.parametrize(
    "result, line, message",
    [
        ("s: Sum[f32[1]]", "s += sum(sum(dot(x, w, over=dim), over=unit), over=row)", "a single number cannot"),
        ("s: Out[f32[row, unit]]", "s = dot(strided, w, over=dim)", "the cube takes dense rows"),
    ],
)
def test_what_the_compiler_would_leave_unordered_is_refused(tmp_path, result, line, message):
    tasks, stage = ("(blocks(row), part)", 'with cube("a"): ') if "Out" in result else ("blocks(row)", "")
    inputs = "x: io[row, dim], strided: io[row, dim, part], w: io[dim, unit]"
    spec = f"""{AXES}part = axis("parts", at_most=4)
@kernel(tasks={tasks})
def k({inputs}, {result.replace("row, unit", "part, row, unit")}):
    {stage}{line}

@operator
def run({inputs}):
    s = k(x, strided, w)
    return s
"""
    with pytest.raises(SpecError, match=message):
        read_source(write_family(tmp_path, spec, "run")).plans  # noqa: B018


def test_gen_reports_several_mistakes_at_once(tmp_path, capsys):
    spec = replaced(
        PROJECTION, "    y = tanh(", "    a = expp(x)\n    b = a + 1\n    c = sum(x, over=unit)\n    y = tanh("
    )
    write_family(tmp_path, spec + "variant(width=0)\nschedule(nothing, cuda)\n", "project")
    assert main(["gen", "--specs", str(tmp_path / "specs")]) == 1
    assert re.findall(r"spec.py:(\d+):", capsys.readouterr().err) == ["9", "11", "15"]
    assert not (tmp_path / "generated").exists()


def test_a_linter_knows_the_names_of_a_new_spec(tmp_path):
    assert main(["new", "mine", "--specs", str(tmp_path)]) == 0
    assert not subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "-n", tmp_path]).returncode
    assert set(FUNCTIONS) <= vars(language).keys()


def rounded_errors(name, dtype, hardship, change=lambda inputs: inputs):
    """Of an example's kernels in float64, but with their roundings."""
    subject = Subject(read_source(folder := ROOT / "examples/specs" / name), ROOT / "generated")
    (operator,) = subject.family.operators
    inputs, seeds = draw(subject, operator, Case(subject.shapes()[0], {"io": dtype}), Probe(hard=hardship), "cpu")
    inputs = {name: widened(value) for name, value in change(inputs).items()}
    ours = getattr(evaluate(folder, rounding=True, dtypes={"io": dtype}), name)
    found, true = (forward_backward(operator, each, inputs, seeds) for each in (ours, subject.reference(operator)))
    return {name: relative_error(found[name], true[name]) for name in true}


@pytest.mark.parametrize("name", ["flash_attention", "linear_cross_entropy"])
def test_gradients_that_cancel_keep_the_usual_tolerance(name):
    assert max(rounded_errors(name, "bf16", "nearly equal rows").values()) < TOLERANCE["bf16"]


def test_f16_operands_neither_underflow_nor_overflow():
    def huge_hidden_layer(inputs):
        factors = {"x": 512.0, "w_down": 2**-10}
        return inputs | {name: (inputs[name] * factor).detach().requires_grad_() for name, factor in factors.items()}

    errors = rounded_errors("linear_cross_entropy", "f16", "large inputs and small gradients")
    assert max(errors.values()) < TOLERANCE["f16"]
    assert rounded_errors("moe_swiglu", "f16", "", huge_hidden_layer)["out"] < TOLERANCE["f16"]
