"""The blocks of the docs that stand alone, run as they are printed."""

import re

import pytest
import torch
from helpers import ROOT, build

pytestmark = pytest.mark.toolchain
LONG = ("docs/gated_delta.md", "docs/kda.md", "docs/layers.md", "docs/latent_attention.md", "docs/small_operators.md")


def first_block(page):
    return re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]


@pytest.mark.parametrize(
    "page", ["README.md", "docs/short_conv.md", *(pytest.param(page, marks=pytest.mark.matrix) for page in LONG)]
)
def test_an_operator_gives_gradients(page):
    exec(first_block(page), names := {})
    tensors = list(names["layer"].parameters()) if "layer" in names else filter(torch.is_tensor, names.values())
    leaves = [each for each in tensors if each.is_leaf and each.requires_grad]
    assert leaves and all(each.grad.isfinite().all() for each in leaves)


def test_the_simulator_reports_a_run():
    exec(first_block("docs/simulator.md"), names := {})
    assert names["run"].cycles > 0


def test_the_whole_spec(tmp_path):
    x = torch.randn(3, 50)
    torch.testing.assert_close(build(tmp_path, first_block("docs/spec.md"), "rows").package.softmax(x), x.softmax(1))


@pytest.mark.matrix
def test_a_layer_decodes():
    exec(first_block("docs/decoding.md"), names := {})
    assert names["cache"].states.flatten(1).any(1).nonzero().tolist() == [[2]]
