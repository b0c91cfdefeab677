"""Compares the time model with timings that others measured on real NPUs and published.

    pip install --no-deps --target build/peers fla-core==0.6.2 einops
    PYTHONPATH=build/peers python benchmarks/published_timings.py > benchmarks/published_timings.json

The kernels are not those that were timed. The first four are written here from a study's description. fla's are those
of release 0.6.2, which is later than its notes, and the notes name no chip: a 910B2 has their count of cores.
"""

import importlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from peer_launches import BACKENDS, PASSES

from cubeloom import simulator
from cubeloom.simulator.script import launch_script_kernel, npu_stand_in

STUDY = "https://github.com/JasonLee-03/tilelang-ascend, examples/gqa/perf_tuning/roofline_analysis_iter6.md"
NOTES = "https://github.com/fla-org/flash-linear-attention, .agents/skills/fla-ascend-performance/references"
STUDY_CHIP, NOTES_CHIP = "Ascend910_9362", "Ascend910B2"
COMPILE_SECONDS = 35
NOT_REPRODUCED = {
    "Triton attention on a 910B3, 389 to 424 us": "nearly all launch overhead, which is not modelled",
    "sparse MLA, 1.85 and 6.88 ms": "not a Triton kernel, and its chip is not stated",
}


class Timing(NamedTuple):
    name: str
    published_us: float
    call: Callable[[], Any]
    kernel: str = ""  # a part of the name of the kernel that was timed, where the call launches others too
    fitted: bool = False  # a rate of the model comes from this timing


@triton.jit
def matmul(a, b, c, tasks, N: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        rows = task // (N // BN) * BM + tl.arange(0, BM)[:, None]
        columns = task % (N // BN) * BN + tl.arange(0, BN)[None, :]
        total = tl.zeros((BM, BN), tl.float32)
        for start in range(0, N, BK):
            depth = start + tl.arange(0, BK)
            total = tl.dot(tl.load(a + rows * N + depth[None, :]), tl.load(b + depth[:, None] * N + columns), total)
        tl.store(c + rows * N + columns, total.to(tl.float16))


@triton.jit
def copy(source, target, steps, tiles, TILE: tl.constexpr):
    for step in range(steps):
        at = (tl.program_id(0) * tiles + step % tiles) * TILE + tl.arange(0, TILE)
        tl.store(target + at, tl.load(source + at))


@triton.jit
def add_chain(x, y, steps, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    total, term = tl.load(x + at), tl.load(y + at)
    for _ in range(steps):
        total += term
    tl.store(x + at, total)


def study() -> Iterator[Timing]:
    def blank(count: int, *shape: int) -> list[torch.Tensor]:
        return [torch.empty(shape, dtype=torch.float16) for _ in range(count)]

    yield Timing("matmul 4096^3", 572, lambda: matmul[(20,)](*blank(3, 4096, 4096), 512, 4096, 128, 256, 256))
    yield Timing("copy through HBM", 385, lambda: copy[(40,)](*blank(2, 40, 96, 2**15), 96, 96, 2**15), fitted=True)
    yield Timing("copy inside L2", 94, lambda: copy[(40,)](*blank(2, 40, 4, 2**15), 64, 4, 2**15), fitted=True)
    yield Timing("vector add", 343, lambda: add_chain[(40,)](*blank(2, 40, 4096), 6000, 4096))


def notes() -> Iterator[Timing]:
    conv, state, output = (
        importlib.import_module(f"fla.{name}")
        for name in ("modules.causal_conv1d.ops", "ops.common.chunk_delta_h", "ops.common.chunk_o")
    )
    blank = partial(torch.empty, dtype=torch.bfloat16)

    def convolve() -> None:
        inputs = [blank(shape).requires_grad_() for shape in ((1, 8192, 4096), (4096, 4), (4096,))]
        out = conv.causal_conv1d(*inputs, activation="silu")[0]
        torch.autograd.grad(out, inputs, torch.empty_like(out))

    def state_backward(width: int) -> None:
        tensors = {name: blank(8, 2048, 32, width) for name in ("q", "k", "w", "do", "dv")}
        state.chunk_gated_delta_rule_bwd_dhu(**tensors, g=torch.zeros(8, 2048, 32), scale=width**-0.5)

    def dv_local(contiguous: bool) -> None:
        """The notes timed the kernel that works in sub-blocks, which release 0.6.2 keeps for when no full tile fits."""
        ascend = importlib.import_module("fla.ops.common.backends.triton_ascend.chunk_o")
        q, k, do = (blank(2, 2048, heads, 64) for heads in (4, 4, 8))
        gate = ascend._g_npu_arg if contiguous else lambda g, HV: (g, False)
        with patch.multiple(ascend, _get_dv_full_tiles=lambda **_: None, _g_npu_arg=gate):
            output.chunk_bwd_dv_local(q=q, k=k, do=do, g=torch.zeros(2, 2048, 8), scale=0.125)

    yield Timing("causal conv1d forward", 350, convolve, "fwd")
    yield Timing("causal conv1d backward", 759 + 23, convolve, "conv1d_bwd")
    yield Timing("gated-delta state backward, D128", 3300, partial(state_backward, 128), "h_bwd")
    yield Timing("gated-delta state backward, D256", 11400, partial(state_backward, 256), "h_bwd")
    yield Timing("dv_local, contiguous gate", 180, partial(dv_local, True))
    yield Timing("dv_local, strided gate", 6500, partial(dv_local, False))


def model(timing: Timing, chip: str) -> dict[str, Any]:
    """Under the first setting that compiles it. No program here is busier than the first."""
    facts = {"name": timing.name, "device": chip, "fitted": timing.fitted, "published_us": timing.published_us}
    refusals = {}
    for passes, backend in product(({}, PASSES), BACKENDS):
        setting, stand_in = (
            backend + " with passes" * bool(passes),
            npu_stand_in(partial(launch_script_kernel, **passes)),
        )
        try:
            with simulator.simulate(chip, backend, sample=1, time_limit=COMPILE_SECONDS) as run, stand_in:
                timing.call()
        except simulator.CompileFailure as fault:
            refusals[setting] = fault.problem.splitlines()[0]
            continue
        [launch] = [each for each in run.launches if timing.kernel in each.kernel]
        modelled = launch.cycles / run.chip.mhz
        facts |= {"modelled_us": round(modelled, 1), "error": round(modelled / timing.published_us - 1, 2)}
        facts |= {"kernel": launch.kernel, "setting": setting, "scalar_accesses": launch.scalar_accesses}
        facts["busiest_pipe"] = max(launch.pipes, key=launch.pipes.__getitem__)
        break
    print(facts, refusals, file=sys.stderr)
    return facts | {"refused": refusals}


def main() -> None:
    report: dict[str, Any] = {}
    for source, chip, timings in ((STUDY, STUDY_CHIP, study), (NOTES, NOTES_CHIP, notes)):
        with simulator.simulate(chip, sample=1), npu_stand_in():
            report[source] = [model(timing, chip) for timing in timings()]
    print(json.dumps({"kind": "modelled", "by_source": report, "not_reproduced": NOT_REPRODUCED}, indent=1))


if __name__ == "__main__":
    main()
