"""Each thing that `check` tries finds a fault that was planted for it, and that random, padded calls miss."""

import json
import math
import re

import pytest
import torch
from helpers import ROOT, build, replaced, write_family

from cubeloom.codegen.cli import main
from cubeloom.codegen.errors import CubeloomError
from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import Case, alike, small_case
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.compare import where_wrong
from cubeloom.codegen.trials.probes import Probe, all_probes, uneven_probes
from cubeloom.codegen.trials.subject import Subject
from cubeloom.simulator import simulate

pytestmark = pytest.mark.toolchain

CENTRED = """
token = axis("tokens", dynamic=True, typical=8)
head = axis("heads", at_most=8, typical=4)
dim = axis("width", at_most=64, typical=16)
io = dtype(f16, f32)
X = io[token, head, dim]

@kernel(tasks=token)
def forward(x: X, w: io[dim], y: Out[X]):
    with vector("centre"):
        mean = sum(x, over=head) / head
        y = (x - mean) * sigmoid(w)

@kernel(tasks=token)
def back(x: X, w: io[dim], dy: X, dx: Out[X], total: Sum[f32[dim]]):
    with vector("slopes"):
        gate = sigmoid(w)
        centred = dy - sum(dy, over=head) / head
        dx = centred * gate
        total += sum(centred * x, over=head) * gate * sigmoid(-w)

schedule(forward, ascend)
schedule(forward, cuda)
schedule(back, ascend)
schedule(back, cuda)

@operator
def centre(x: X, w: io[dim]):
    y = forward(x, w)
    return y

@backward(centre)
def gradients(dy: Grad[y]):
    dx, total = back(x, w, dy)
    dw = rounded(total, io)
    return {x: dx, w: dw}
"""
CENTRED_REFERENCE = "def centre(x, w):\n    return (x.double() - x.double().mean(1, True)) * w.double().sigmoid()\n"
PACKED = """
sequence = axis("batch_size", dynamic=True, typical=2)
token = axis("tokens", ragged=sequence, at_most=1024, typical=8)
dim = axis("width", at_most=64, typical=16)
X = f32[sequence, token, dim]

@kernel(tasks=(sequence, token))
def twice(x: X, y: Out[X]):
    with vector("v"):
        y = 2 * x

schedule(twice, ascend)
schedule(twice, cuda)

@operator
def double(x: X, *, offsets: Starts[token] = None, layout: layouts("padded", "packed") = "DEFAULT"):
    y = twice(x)
    return y
"""


def failures(subject, probes=None):
    operator, case = subject.family.operators[0], small_case(subject.family)
    with simulate(cores=1):
        return check(subject, operator, case, probes=probes and probes(subject, operator, case)).failures


def centred(folder, spec=CENTRED, hints=""):
    subject = build(folder, spec, "mine")
    (folder / "specs/mine/reference.py").write_text(CENTRED_REFERENCE + hints)
    return subject


@pytest.fixture
def start(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def started(spec, reference, name="mine"):
        (write_family(tmp_path, spec, name) / "reference.py").write_text(reference)
        assert main(["gen"]) == 0
        capsys.readouterr()

    return started


def test_a_sound_operator_passes_every_call(start, capsys):
    start(CENTRED, CENTRED_REFERENCE)
    assert main(["check", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert len(row["calls"]) == 5 and all(set(errors) == {"y", "dx", "dw"} for errors in row["hard"].values())
    assert main(["check", "--quick"]) == 0
    assert re.fullmatch(r"mine +centre +worst error \d.\de-04 +ok\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    "kind, old, new, result",
    [
        ("outlier channels", "(x - mean)", "(clamp(x, -50.0, 50.0) - mean)", "y"),
        ("nearly equal rows", "(x - mean)", "(x - rounded(mean, bf16))", "y"),
        (
            "large inputs and small gradients",
            "mean) * sigmoid(w)",
            "mean) * exp(w) * exp(9 * w) / exp(9 * w) / (1 + exp(w))",
            "y",
        ),
        ("small inputs and large gradients", "dx = centred", "dx = clamp(centred, -256.0, 256.0)", "dx"),
    ],
)
def test_hard_inputs_find_what_random_ones_miss(tmp_path, kind, old, new, result):
    subject = centred(tmp_path, replaced(CENTRED, old, new))
    (failure,) = failures(subject, lambda *_: [Probe(), Probe(hard=kind)])
    assert failure.startswith(f"with {kind}, {result} is off by")


@pytest.mark.parametrize(
    "old, new, cause",
    [
        ("(x - mean)", "(x + mean)", "The spec's maths is at fault"),
        ("(x - mean)", "(rounded(x + 100, bf16) - 100 - mean)", "the roundings that it and its schedule state"),
    ],
)
def test_a_failure_blames_the_spec(tmp_path, old, new, cause):
    assert cause in failures(centred(tmp_path, replaced(CENTRED, old, new)), lambda *_: [Probe()])[0]


def test_a_failure_blames_the_compiled_kernel(tmp_path):
    subject, kernels = centred(tmp_path), tmp_path / "generated/mine/ascend.py"
    kernels.write_text(replaced(kernels.read_text(), "tl.sigmoid(", "tl.exp("))
    assert "The compiled kernel is at fault" in failures(subject, lambda *_: [Probe()])[0]


def test_a_reference_adds_and_drops_kinds_of_hard_inputs(tmp_path):
    hints = 'HARD = {"centre": {"outlier channels": None, "a shift": lambda call: call | {"x": call["x"] + 60}}}'
    subject = centred(tmp_path, replaced(CENTRED, "(x - mean)", "(clamp(x, -50.0, 50.0) - mean)"), hints)
    (failure,) = failures(subject, all_probes)
    assert failure.startswith("with a shift, y is off by")


@pytest.mark.parametrize(
    "hints, message",
    [
        ("HARD = [1]", "HARD is written as"),
        ('HARD = {"center": {}}', "did you mean `centre`"),
        ('HARD = {"centre": {"outliers": None}}', "needs a function for 'outliers'"),
        ('HARD = {"centre": {"mine": lambda call: call["z"]}}', "reference.py:3: HARD raised KeyError"),
    ],
)
def test_a_mistake_in_the_hard_inputs_is_named(tmp_path, hints, message):
    with pytest.raises(CubeloomError, match=message):
        failures(centred(tmp_path, hints=hints), lambda *call: all_probes(*call)[-1:])


def test_a_small_result_is_judged_over_several_draws_and_a_real_error_stays(tmp_path, monkeypatch):
    subject = centred(tmp_path)
    right, calls = subject.operator(subject.family.operators[0]), []

    def off_by(share, times):
        def function(x, w):
            calls.append(0)
            if len(calls) <= times:
                w.register_hook(lambda gradient: gradient * (1 + share))
            return right(x, w)

        calls.clear()
        monkeypatch.setattr(subject, "operator", lambda _: function)
        return failures(subject, lambda *_: [Probe()])

    assert not off_by(3e-3, times=1) and 1 < len(calls) < 16
    assert "dw is off by" in off_by(3e-3, times=16)[0] and len(calls) == 16


def test_a_gradient_that_is_left_out_fails(start, capsys):
    start(replaced(CENTRED, "{x: dx, w: dw}", "{x: dx}"), CENTRED_REFERENCE)
    assert main(["check", "--quick"]) == 1
    assert "FAILED: dw is missing" in capsys.readouterr().out


def test_an_operator_that_is_packed_by_default_is_checked_both_ways(start, capsys):
    start(PACKED.replace("DEFAULT", "packed"), "def double(x, *, offsets=None, layout='packed'): return 2 * x.double()")
    assert main(["check", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["calls"][:2] == ["defaults", "packed sequences"]


def test_a_reference_that_refuses_packed_calls_fails(start, capsys):
    start(PACKED.replace("DEFAULT", "padded"), "def double(x): return 2 * x.double()")
    assert main(["check", "--quick"]) == 0 and main(["check"]) == 1
    assert "takes packed sequences, so its reference must" in capsys.readouterr().err


@pytest.mark.parametrize(
    "family, argument, spoil, form",
    [
        ("short_conv", "cu_seqlens", lambda bounds: bounds.where(bounds != bounds[1], bounds + 1), "packed"),
        ("indexer", "block_table", lambda table: table.flatten().sort().values.view_as(table), "paged"),
    ],
)
def test_a_fault_in_bounds_or_pages_is_found(monkeypatch, family, argument, spoil, form):
    subject = Subject(read_source(ROOT / "specs" / family), ROOT / "generated")
    assert not failures(subject, uneven_probes)
    right = subject.operator(subject.family.operators[0])

    def wrong(*args, **kwargs):
        return right(*args, **{name: spoil(each) if name == argument else each for name, each in kwargs.items()})

    monkeypatch.setattr(subject, "operator", lambda _: wrong)
    assert re.match(f"with {form} sequences.* is off by", failures(subject, uneven_probes)[0])


def test_a_failure_says_where_and_by_what_values():
    expected = torch.full((2, 6, 8), 3.0)
    actual = expected.clone()
    actual[1, 4:, 5:], actual[1, 5, 7] = 2.0, math.nan
    assert where_wrong(actual, expected, 1e-2) == (
        "6 of 96 elements are wrong, in rows [1, 4-5] and columns [5-7] of [2, 6, 8]; "
        "the worst, [1, 5, 7], is nan and should be 3"
    )
    assert where_wrong(torch.tensor([7, 2**24]), torch.tensor([7, 2**24 + 1]), 1e-2).endswith(
        "at [1] of [2]; the worst, [1], is 16777216 and should be 16777217"
    )


def test_types_with_the_working_type_s_first_choice_follow_it():
    attnres, attention = (read_source(ROOT / "specs" / name).family for name in ("attnres", "sparse_attention"))
    case = alike(attnres, Case({}, {"io": "f16", "norm_type": "f32"}))
    assert [case.choice(each) for each in attnres.dtypes] == ["f16", "f16", "f16", "f32"]
    assert [alike(attention, Case({}, {"io": "f16"})).choice(each) for each in attention.dtypes] == [
        "f16",
        "f32",
        "i32",
    ]


@pytest.mark.matrix
def test_operators_that_are_checked_side_by_side_keep_their_own_results(start, capsys):
    for name, factor in (("one", 2), ("two", 3), ("three", 2)):
        spec = replaced(PACKED, "def double", f"def {name}").replace("DEFAULT", "padded")
        start(spec, f"def {name}(x, **_): return {factor} * x.double()", name)
    assert main(["check", "--json"]) == 1
    assert [row["operator"] for row in json.loads(capsys.readouterr().out) if row["failures"]] == ["two"]
