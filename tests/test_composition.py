"""Constructs that share a kernel: compiled against the evaluator, which `test_evaluate.py` holds to the reference."""

import pytest
import torch
from calls import assert_close, running_on, targets
from helpers import ROOT, build, replaced

import cubeloom
from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.trials.cases import Case, forward_backward
from cubeloom.codegen.trials.probes import draw, plain_probes, uneven_probes

FOLDER = ROOT / "tests/specs/composed"
SPEC = (FOLDER / "spec.py").read_text()
CASE = Case({"batch_size": 3, "tokens": 53, "sources": 61, "rows": 16, "taps": 3, "width": 24})


@pytest.fixture(scope="module")
def composed(tmp_path_factory):
    return build(tmp_path_factory.mktemp("composed"), SPEC, "composed")


@targets(("1.2.0", 2))
@pytest.mark.parametrize("name", ["strided", "summed", "looked_back", "two_pieces", "doubled"])
def test_padded_and_packed(composed, name, target):
    operator = next(each for each in composed.family.operators if each.name == name)
    evaluated = getattr(cubeloom.evaluate(FOLDER), name)
    with running_on(target, composed.module("composed"), "f32") as device:
        for probe in [*plain_probes(operator, CASE), *uneven_probes(composed, operator, CASE)]:
            call = draw(composed, operator, CASE, probe, device)
            assert_close(
                *(forward_backward(operator, each, *call) for each in (composed.operator(operator), evaluated))
            )


def test_a_packed_batch_is_its_sequences_one_by_one():
    spec, q, k, w = cubeloom.evaluate(FOLDER), torch.randn(60, 8), torch.randn(70, 8), torch.randn(3, 8)
    packed = spec.looked_back(q, k, w, 5, [0, 19, 19, 60], [0, 30, 35, 70], "packed")
    alone = [spec.looked_back(q[None, :19], k[None, :30], w, 5), spec.looked_back(q[None, 19:], k[None, 35:], w, 5)]
    torch.testing.assert_close(packed, torch.cat(alone, 1)[0])


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("2 * position(token) + first", "position(token) / 2", "arithmetic on integer inputs, positions and whole"),
        ("cumsum(sum(unfold(x) * w, over=tap), over=row)", "fold(x * w)", "`fold` needs a kernel that slides"),
        ("(sequence, blocks(token)))\ndef every", "(sequence, source))\ndef every", r"walk `blocks\(source\)`"),
        ("look_back(q, k, w, reach)", "look_back(k, q, w, reach)", "`q` is io.sequence, token, dim., and `k` is"),
        ("window(piece, first", "window(token, first", "give the window to `piece`"),
        ("retype(double, y=", "retype(double, z=", "`double` has no parameter `z`"),
        ("once = x", "once = twice", "only a tensor can get a new name"),
    ],
)
def test_mistakes(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=message):
        build(tmp_path, replaced(SPEC, old, new), "composed")
