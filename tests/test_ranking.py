"""The selection behind `top`, against torch's stable sort."""

import pytest
import torch
from calls import running_on, targets

from cubeloom import generated
from cubeloom.generated import ranking
from cubeloom.simulator import simulate


def hard_rows(width):
    torch.manual_seed(0)
    x = torch.randn(8, width)
    x[1] = (4 * x[1]).round() / 4  # ties, and zeros of both signs
    x[2] = 1 + torch.randint(50, (width,)) * 2.0**-23  # only the last bits differ
    x[3, ::3], x[3, 1], x[4, 3], x[4, 4] = -torch.inf, torch.inf, 1e-42, -1e-42
    x[7] = -torch.inf
    return x, torch.tensor([width, width - 1, 3073, 2048, 20, 0, width + 9, width], dtype=torch.int32)


def ranked(x, among, kept):
    results = x.new_empty(len(x), kept, dtype=torch.int32), x.new_empty(len(x), kept)
    ranking.rank_rows(generated.indexer.device_of(x), x, among, *results)
    return [each.cpu() for each in results]


@targets(("1.2.0", 2))
@pytest.mark.parametrize("kept", [100, 2048, *(pytest.param(n, marks=pytest.mark.matrix) for n in (1000, 2049))])
def test_long_rows(kept, target):
    x, among = hard_rows(5000)
    beyond = torch.arange(5000) >= among[:, None]
    values, order = x.masked_fill(beyond, -torch.inf).sort(descending=True, stable=True)
    with running_on(target, generated.indexer, "f32") as device:
        found = ranked(x.masked_fill(beyond, torch.nan).to(device), among.to(device), kept)
    assert found[0].tolist() == order.masked_fill(beyond, -1)[:, :kept].tolist()
    assert torch.equal(found[1], values[:, :kept])


@pytest.mark.toolchain
def test_a_nan_of_either_sign_names_no_position_past_the_end():
    x = torch.tensor([[0.5, torch.nan, 1.0, 7.0]])
    for signed in (x, -x):
        with simulate():
            assert sorted(ranked(signed, torch.tensor([3], dtype=torch.int32), 4)[0][0].tolist()) == [-1, 0, 1, 2]


@pytest.mark.toolchain
def test_a_row_costs_the_same_however_wide_its_tensor():
    def cycles(width):
        with simulate() as run:
            ranked(torch.randn(1, width), torch.tensor([600], dtype=torch.int32), 100)
        return run.cycles

    assert cycles(60000) < 1.01 * cycles(600)
