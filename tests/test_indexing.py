"""Gathers, scatters, updates in place, int8 and ranking: kernels, wrappers, and specs that are refused."""

import shutil

import pytest
import torch
from calls import running_on, targets
from helpers import ROOT, build, replaced

from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.trials.cases import Case
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.probes import plain_probes, uneven_probes
from cubeloom.simulator import simulate

QUICK = ("1.2.0", 2)
FOLDER = ROOT / "tests/specs/indexed"
SPEC = (FOLDER / "spec.py").read_text()
OPERATORS = [
    "gathers",
    "scatters",
    "swap",
    "turn",
    "running_sum",
    "products",
    "ranking",
    "plain_ranking",
    "plain_product",
    "add_norm",
    "flat_slots",
]


def built(folder, spec):
    shutil.copytree(FOLDER, folder / "specs/indexed")
    return build(folder, spec, "indexed")


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return built(tmp_path_factory.mktemp("indexed"), SPEC)


def failures(subject, name, target):
    operator = next(each for each in subject.family.operators if each.name == name)
    case = Case(subject.family.typical(), {"io": "f32" if target == "cuda" else "bf16"})
    probes = [*plain_probes(operator, case), *uneven_probes(subject, operator, case)]
    with running_on(target, subject.module("indexed"), "f32") as device:
        return check(subject, operator, case, device, probes=probes).failures


@targets(QUICK, modes=[QUICK, ("1.0.0", 1), ("1.1.0", 2)])
@pytest.mark.parametrize("name", OPERATORS)
def test_against_the_reference(subject, name, target):
    assert not failures(subject, name, target)


@pytest.mark.toolchain
def test_check_finds_a_wrong_update(tmp_path):
    spec = SPEC[: SPEC.index("@kernel")] + SPEC[SPEC.index("@kernel(tasks=blocks(row))\ndef turn_halves") :]
    spec = replaced(spec[: spec.index("@kernel(tasks=sequence)")], "steps += 1", "steps += 2")
    assert "steps" in str(failures(built(tmp_path, spec), "turn", QUICK))


@targets(QUICK, modes=[QUICK, ("1.0.0", 1)])
def test_ranking_with_ties_and_no_finite_values(subject, target):
    x = torch.full((4, 50), -torch.inf)
    x[0], x[1, [7, 30]], x[2, [9, 4, 2]] = 1.0, 2.0, torch.tensor([torch.nan, torch.inf, 3.0])
    with running_on(target, subject.module("indexed"), "f32") as device:
        first, best, values, _ = subject.package.ranking(x.to(device), torch.ones(50, 40, device=device), 3)
    assert best.tolist() == [[0, 1, 2], [7, 30, 0], [4, 9, 2], [0, 1, 2]] and torch.equal(first, best[:, 0])
    torch.testing.assert_close(values.cpu()[[0, 1, 3]], x.gather(1, best.cpu().long())[[0, 1, 3]])


@targets(QUICK, modes=[QUICK, ("1.0.0", 1)])
def test_int8_saturates_and_sums_exactly(subject, target):
    """The sums are odd and above 2 ** 24, so f32 could not hold them."""
    x = torch.zeros(21, 40)
    x[0, :8] = torch.tensor([0.5, 1.5, -2.5, 127.5, -1e30, torch.inf, -torch.inf, torch.nan]) / 64
    a, b, w = (torch.full(shape, 127, dtype=torch.int8) for shape in ((21, 2200), (2200, 50), (50, 40)))
    a[:, 0] = 0
    with running_on(target, subject.module("indexed"), "f32") as device:
        exact, q, _ = subject.package.products(*(each.to(device) for each in (a, b, x, w)))
    assert q[0, :8].tolist() == [0, 2, -2, 127, -128, 127, -128, 0] and (exact == 2199 * 127 * 127).all()


def exchange(dtype=torch.bfloat16):
    at = torch.tensor([4, -1, 0, 6, 2**31 - 1], dtype=torch.int32)
    return torch.randn(5, 3, 40).to(dtype), at, torch.randn(6, 3, 40).to(dtype)


@pytest.mark.toolchain
@pytest.mark.parametrize("compiled", [False, True])
def test_a_pool_with_gaps_is_updated_where_it_lies(subject, compiled):
    new, at, _ = exchange()
    before = (both := torch.randn(6, 2, 3, 40).bfloat16()).clone()
    swap = subject.package.swap
    swap = torch.compile(swap, backend="aot_eager", fullgraph=True) if compiled else swap
    with simulate(cores=2):
        old = swap(new, at, both[:, 1])
    assert torch.equal(old[[0, 2]], before[[4, 0], 1]) and not old[[1, 3, 4]].any()
    before[[4, 0], 1] = new[[0, 2]]
    assert torch.equal(both, before)


@pytest.mark.toolchain
def test_torch_knows_of_the_update(subject):
    new, at, pool = exchange()
    saved = (pool * torch.ones((), requires_grad=True)).sum()
    with simulate(cores=2):
        subject.package.swap(new, at, pool)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved.backward()


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda new, pool: pool.mT.contiguous().mT, "must be contiguous"),
        (lambda new, pool: pool[:1].expand(6, -1, -1), "at one address"),
        (lambda new, pool: pool.requires_grad_(), "cannot require a gradient"),
        (lambda new, pool: new[1:], "cannot share memory with new"),
    ],
)
def test_a_tensor_that_cannot_be_updated_is_refused(subject, spoil, message):
    new, at, pool = exchange()
    with simulate(cores=2) as run, pytest.raises(ValueError, match=f"^pool: is updated in place, .*{message}"):
        subject.package.swap(new, at, spoil(new, pool))
    assert not run.launches


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("tasks=row)\ndef exchange", "tasks=(row, blocks(slot)))\ndef exchange", "would all write the same place"),
        (
            "    x.front, x.back = -x.back, x.front\n",
            "    x.front, x.back = gather(steps, row=0) * x.back, x.front\n",
            "one task could read what another",
        ),
        ("        x = total\n", "", "`x` is never written"),
        (
            "def swap(new: io[row, head, dim], at: i32[row], pool: InOut[Pool])",
            "def swap(new: io[row, head, dim], at: i32[row], pool: Pool)",
            "InOut",
        ),
        ("def gathers(pool: Pool", "def gathers(pool: InOut[Pool]", "no kernel updates `pool`"),
        ("scatter(pool, new, slot=at)", "scatter(pool, new, slots=at)", "did you mean `slot`"),
        ("tasks=row)\ndef choose", "tasks=blocks(row))\ndef choose", "`top` ranks one row at a time"),
        ("x: f32[row, column]) -> i32", "x: i64[row, column]) -> i32", "merges integers"),
        (
            "\n@operator\ndef running_sum",
            "schedule(add_along, ascend, tile={dim: auto})\n@operator\ndef running_sum",
            "all of `dim`",
        ),
        ('"picks", at_most=16', '"picks", at_most=17', "at_most=16 or less"),
        (
            "    return argmax(x, over=column)",
            "    i, v = top(x, over=column, into=pick)\n    return i",
            "write a kernel",
        ),
    ],
)
def test_a_bad_spec_is_refused_at_its_line(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=rf"(?s)spec\.py:\d+.*({message})"):
        built(tmp_path, replaced(SPEC, old, new))
