"""The time model: each mechanism on a kernel that it bounds, and the stored errors against real chips."""

import csv
import json
from pathlib import Path

import hand_written
import pytest
import torch
import triton
import triton.language as tl

from cubeloom.simulator import launch, simulate

BENCHMARKS = Path(__file__).parents[1] / "benchmarks"


def timed(kernel, grid, *args, chip="A2", sample=None, **constants):
    with simulate(chip, sample=sample) as run:
        launch(kernel, grid, *args, **constants)
    return run.launches[0]


def timed_copy(megabytes, programs, **settings):
    x = torch.empty(megabytes * 2**20, dtype=torch.int8)
    copy = timed(hand_written.copy, (programs,), x, torch.empty_like(x), len(x) // 32768, BLOCK=32768, **settings)
    assert copy.gm_bytes == pytest.approx(2 * len(x), rel=0.01)
    return copy


@pytest.mark.toolchain
def test_a_copy_is_bound_by_the_chips_hbm():
    """A published copy of 252 MB took 385 us on this chip."""
    copy = timed_copy(240, 40, chip="910_9362", sample=4)
    assert copy.cycles / copy.chip.mhz == pytest.approx(385, rel=0.05)


@pytest.mark.toolchain
def test_bandwidth_grows_with_the_cores_until_hbm_is_full():
    one, four, half, every = (timed_copy(24, programs, sample=4).cycles for programs in (1, 4, 24, 48))
    assert one / four == pytest.approx(4, rel=0.05) and half / every < 1.3


@pytest.mark.toolchain
@pytest.mark.parametrize("programs", [48, 768])
def test_sampling_agrees_with_running_everything(programs):
    assert timed_copy(24, programs, sample=4).cycles == pytest.approx(timed_copy(24, programs).cycles, rel=0.02)


@pytest.mark.toolchain
def test_many_small_programs_wait_for_their_arguments():
    x = torch.zeros(4096 * 8)
    many, few = (timed(hand_written.copy, (count,), x, x.clone(), 4096, 8, sample=4) for count in (4096, 48))
    assert max(many.pipes, key=many.pipes.get) == "starts" and many.cycles > 4 * few.cycles


@triton.jit
def strided_copy(x, out, STRIDE: tl.constexpr):
    at = tl.arange(0, 4096)
    tl.store(out + at, tl.load(x + at * STRIDE))


@pytest.mark.toolchain
def test_a_strided_load_is_slow():
    x, out = torch.zeros(4096 * 48), torch.zeros(4096)
    dense, strided = (timed(strided_copy, (1,), x, out, stride).cycles for stride in (1, 48))
    assert strided > 5 * dense


@triton.jit
def hand_over(x, out, steps):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tile = tl.load(x + at)
    for _ in range(steps):
        tile = tl.dot(tile, tile) * 0.5
    tl.store(out + tl.program_id(0) * 256 + at, tile)


@pytest.mark.toolchain
def test_flags_bound_a_full_chip_that_does_little_else():
    """1.4 us was measured for one set by each core of a full chip. The compiler gives a step three such rounds."""

    def step(programs):
        x, out = torch.zeros(256), torch.zeros(24, 256)
        short, long = (timed(hand_over, (programs,), x, out, steps, sample=1) for steps in (4, 24))
        return (long.cycles - short.cycles) / 20 / long.chip.mhz

    assert step(24) == pytest.approx(3 * 1.4, rel=0.02) and step(1) < step(24) / 2


def test_the_stored_errors_cover_the_table_and_meet_the_targets():
    results = json.loads((BENCHMARKS / "results.timings.json").read_text())
    with (BENCHMARKS / "timings/table.csv").open(newline="") as file:
        table = [(row["kernel"], float(row["measured_us"]), row["use"]) for row in csv.DictReader(file)]
    assert [(row["kernel"], row["measured_us"], row["use"]) for row in results["rows"]] == table
    for use in ("fitted", "held out"):
        assert results["summary"][use]["median_error"] <= 0.2 and results["summary"][use]["worst_factor"] <= 2
    pairs = results["summary"]["pairs of tile sizes"]
    assert pairs["in the right order"] == pairs["all"] > 0
