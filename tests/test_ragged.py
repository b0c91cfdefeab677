"""Windows, chains, pages and chunks on both targets and in both layouts, through operators that are not attention."""

import re
import shutil

import pytest
import torch
from calls import assert_close, each_tensor, running_on, targets
from helpers import ROOT, build, replaced

from cubeloom.codegen.errors import SpecError

FOLDER = ROOT / "tests/specs/windows"
SPEC = (FOLDER / "spec.py").read_text()
TOKENS, SOURCES, WIDTH = (5, 0, 7), (40, 3, 9), 20

everywhere = targets(("1.2.0", 2))
in_both_layouts = pytest.mark.parametrize("layout", ["padded", "packed"])


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    shutil.copytree(FOLDER, folder / "specs/windows")
    return build(folder, SPEC, "windows")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def reference(subject, name):
    return subject.reference(next(each for each in subject.family.operators if each.name == name))


def starts(lengths):
    return torch.tensor([0, *lengths]).cumsum(0).int()


def results(returned):
    return dict(enumerate(returned if isinstance(returned, tuple) else (returned,)))


def call(subject, name, target, arguments):
    with running_on(target, subject.module(subject.family.name), "f32") as device:
        returned = getattr(subject.package, name)(**each_tensor(lambda tensor: tensor.to(device), arguments))
    return each_tensor(torch.Tensor.cpu, results(returned))


def compare(subject, name, target, layout, make, shared, lengths, summed=(), exact=None):
    """`make` gives one sequence's tensors. The results numbered in `summed` are totals over all sequences."""
    exact, sizes = exact or reference(subject, name), list(zip(*lengths.values(), strict=True))
    sequences = [make(*each) for each in (sizes if layout == "packed" else sizes[:1] * 2)]
    join = torch.cat if layout == "packed" else torch.stack
    arguments = {key: join([each[key] for each in sequences]) for key in sequences[0]}
    arguments |= {key: starts(each) for key, each in lengths.items() if layout == "packed"}
    alone = [results(exact(**each_tensor(lambda tensor: tensor[None], each), **shared)) for each in sequences]
    expected = {
        key: sum(each[key] for each in alone) if key in summed else join([each[key][0] for each in alone])
        for key in alone[0]
    }
    assert_close(call(subject, name, target, arguments | shared | {"layout": layout}), expected)


@everywhere
@in_both_layouts
@pytest.mark.parametrize("reach, with_start", [(12, False), (3, True), (-2, True)])
def test_windows_that_do_not_begin_at_zero(windows, reach, with_start, layout, target):
    def make(tokens, sources):
        return {"x": torch.randn(sources, 3, WIDTH), "centre": torch.linspace(-1, sources + 9, tokens).int()}

    shared = {"start": torch.randn(WIDTH) if with_start else None, "reach": reach}
    compare(windows, "banded", target, layout, make, shared, {"cu_tokens": TOKENS, "cu_sources": SOURCES})


@everywhere
@in_both_layouts
@pytest.mark.parametrize(
    "first, picks, coded",
    [(2, 19, 1), (50, 19, 1), (0, 0, 1), (2, 19, 0)],
    ids=["three links", "dead lists", "empty lists", "absent link whose axis has a size"],
)
def test_a_chain_with_no_cube_stage(windows, first, picks, coded, layout, target):
    def make(tokens, sources):
        return {"x": torch.randn(sources, WIDTH), "idx": torch.randint(-2, sources + 2, (tokens, picks)).int()}

    shared = {"table": torch.randn(21, WIDTH), "codebook": torch.randn(5, WIDTH), "first": first, "coded": coded}
    compare(windows, "pooled", target, layout, make, shared, {"cu_tokens": TOKENS, "cu_sources": SOURCES}, [2])


@everywhere
@in_both_layouts
@pytest.mark.parametrize("codes, chunk_bytes", [(70, 2**29), (0, 2**29), (5, 20)])
def test_a_pipeline_over_a_plain_dynamic_axis(windows, codes, chunk_bytes, layout, target, monkeypatch):
    def make(tokens):
        return {"q": torch.randn(tokens, WIDTH)}

    monkeypatch.setattr(windows.module("ragged"), "CHUNK_BYTES", chunk_bytes)
    shared = {"codebook": torch.randn(codes, WIDTH)}
    compare(windows, "matched", target, layout, make, shared, {"cu_tokens": (37, 0, 7)}, [1])


def compare_paged(subject, exact, storage, target):
    lengths, w = (40, 40, 40) if storage == "padded" else (37, 0, 9), torch.randn(3)
    pool, pages = torch.randn(24, 5, WIDTH), torch.randperm(24).view(3, 8)
    rows = [each[:length] for each, length in zip(pool[pages].flatten(1, 2), lengths, strict=True)]
    arguments = {
        "padded": lambda: {"x": torch.stack(rows)},
        "packed": lambda: {"x": torch.cat(rows), "cu_keys": starts(lengths), "layout": "packed"},
        "pages": lambda: {"x": pool, "cu_keys": starts(lengths), "pages": pages.int()},
    }[storage]()
    expected = torch.cat([exact(each[None], weight[None]) for each, weight in zip(rows, w, strict=True)])
    assert_close(call(subject, "paged", target, arguments | {"w": w}), {0: expected})


@everywhere
@pytest.mark.parametrize("storage", ["padded", "packed", "pages"])
def test_pages_with_no_cube_stage(windows, storage, target):
    compare_paged(windows, reference(windows, "paged"), storage, target)


def test_pages_cannot_be_walked_with_their_sequences(tmp_path):
    spec = replaced(SPEC, "@kernel(tasks=sequence)", "@kernel(tasks=(sequence, blocks(key)))")
    spec = replaced(spec, '    for _ in blocks(key):\n        with vector("add"):', '    with vector("add"):')
    with pytest.raises(SpecError, match="`key` may be in pages here"):
        build(tmp_path, spec, "jointly")


@pytest.fixture(scope="module")
def documented(tmp_path_factory):
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/ragged.md").read_text(), re.DOTALL)[1]
    return build(tmp_path_factory.mktemp("recent"), example, "recent")


@everywhere
@in_both_layouts
def test_the_documented_example(documented, layout, target):
    def make(tokens, sources):
        return {"like": torch.randn(tokens, WIDTH), "x": torch.randn(sources, WIDTH)}

    def exact(like, x, span):
        tokens, sources = like.shape[1], x.shape[1]
        behind = torch.arange(tokens)[:, None] + sources - tokens - torch.arange(sources)
        return like + ((behind >= 0) & (behind < span)).double() @ x.double()

    lengths = {"cu_tokens": (5, 0, 12), "cu_sources": SOURCES}
    compare(documented, "recent_sum", target, layout, make, {"span": 35}, lengths, exact=exact)
