"""Models fla's own Triton-Ascend Gated DeltaNet and Kimi Delta Attention, launch by launch, on the virtual Ascend chip.

    pip install --no-deps --target build/peers fla-core==0.6.2 einops
    PYTHONPATH=build/peers python benchmarks/fla_delta_on_ascend.py > benchmarks/fla_delta.ascend.json

fla's host code picks the tiles, grids and compile options. It is written for a later front end than the simulator's,
so each launch is tried as it comes and with the optional passes of this one: without them, some kernels overflow UB and
some are scalarised. Each try takes the newest back end that compiles it, and the fastest counts. `tries` has those that
fail or give a new program. The winners then run in full on a short sequence, and `errors` compares them with the
recurrence.

Torch ops between the launches cost nothing here; `host_gm_bytes` lists them. Where `scalar_accesses` is large, or only
one vector core works, a later front end may do better: `ms_without_scalar` is what is left if scalar code is free.
"""

import importlib
import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
import triton
from fla_attnres_on_ascend import CHIP, HostTraffic

from cubeloom import simulator
from cubeloom.simulator.script import npu_stand_in
from cubeloom.simulator.stand_in.jit import launch_script_kernel

TOKENS, HEADS, WIDTH, LOWER_BOUND = 8192, 32, 128, -5.0
CHECKED_TOKENS = 192  # the other sizes are compile-time constants, so the check keeps them
BACKENDS = ("1.2.0", "1.1.0", "1.0.0")
LINEARIZE, SELECT_ANALYSIS = {"enable_linearize": True}, {"enable_select_analysis": True}
FRONT_END_PASSES = ({}, LINEARIZE, SELECT_ANALYSIS, LINEARIZE | SELECT_ANALYSIS)
SAMPLE = 6
TIME_LIMIT = 30

# The steps of the chunked form, by a part of the kernel's name. F1 sums the gates, F2 forms the products within a
# chunk, F3 inverts, F4 decays q and k, F5 gives w and u, F6 scans the state and F7 gives the output. B1 is local to a
# chunk, B2 scans, B3 goes through the state, B4 through the inverse and B5 through F2; B6 gathers dq, dk and
# dbeta, B7 gathers the gate's gradient and B8 undoes F1.
STAGES = {
    "l2norm": "l2norm",
    "beta_sigmoid": "gate",
    "gate_cumsum_fwd": "gate F1",
    "gate_cumsum_bwd": "gate",
    "local_cumsum": "F1",
    "kkt_fwd": "F2",
    "intra_sub_chunk": "F2",
    "inter_solve": "F2 F3",
    "inverse_kernel_npu": "F3",
    "diag_solve": "F3",
    "fwd_kernel_wy_npu": "F4 F5",
    "h_fwd_kernel": "F6",
    "chunk_o_fwd": "F2 F7",
    "fwd_kernel_o_npu": "F7",
    "dv_local": "B1",
    "dAv": "B1",
    "h_bwd_kernel": "B2",
    "dqkwg": "B1 B3 B4 B5 B7",
    "hdh": "B7",
    "wy_kv": "B4 B6 B7",
    "wy_da_": "B4",
    "finalize_k": "B5 B6",
    "finalize_a2_dg": "B7",
    "wy_v_part": "B4 B6",
    "wy_k_part": "B3 B7",
    "wy_dw_part": "B4 B6 B7",
    "wy_dA_finalize": "B4",
    "bwd_kernel_intra": "B5 B6 B7",
}

Facts = dict[str, Any]
Tensors = dict[str, torch.Tensor]


@contextmanager
def launches_go_to(launch: Callable[[Any, Any, Facts, list[Facts]], None]) -> Iterator[None]:
    """`launch` gets the kernel, the grid, the arguments by name, and the configurations that fla would tune over."""

    def plain(kernel: Any, grid: Any, /, *args: Any, configs: Any = ({},), **kwargs: Any) -> None:
        launch(kernel, grid, dict(zip(kernel.arg_names, args, strict=False)) | kwargs, list(configs))

    def tuned(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        tuner.fn.run(*args, configs=[config.kwargs for config in tuner.configs], **kwargs)

    with npu_stand_in(plain), mock.patch.object(triton.runtime.Autotuner, "run", tuned):
        yield


def without_scalar(launch: Any) -> int:
    """A lower bound on its cycles under a front end that scalarises nothing: the scalar unit's time is taken off."""
    scalar = max(busy for pipe, busy in launch.pipes.items() if pipe.endswith(".S"))
    others = [busy for pipe, busy in launch.pipes.items() if not pipe.endswith(".S")]
    return int(max(launch.cycles - scalar, *others))


def time_launch(kernel: Any, grid: Any, arguments: Facts, backend: str) -> Facts:
    """A persistent kernel is timed by its first program, which is its busiest, over all of that program's tasks."""
    tasks = arguments.get("task_num")

    def run(grid: Any, **changes: int) -> Any:
        persistent = tasks or "NT_TOTAL" in arguments
        with simulator.simulate(CHIP.name, backend, sample=1 if persistent else SAMPLE, time_limit=TIME_LIMIT) as block:
            launch_script_kernel(kernel, grid, **arguments | changes)
        return block.launches[0]

    whole = run(grid)
    fill = tasks / grid[0] / math.ceil(tasks / grid[0]) if tasks else 1.0
    parts = [whole]
    if tasks and grid[0] < tasks < 2 * grid[0]:
        # A scan's second round leaves most cores idle. One sampled program would charge the chip for all of them.
        parts, fill = [run((count,), task_num=count, num_core=count) for count in (grid[0], tasks - grid[0])], 1.0
    return {
        "cycles": sum(part.cycles for part in parts) - (len(parts) - 1) * CHIP.launch_cycles,
        "cycles_without_scalar": sum(map(without_scalar, parts)),
        "gm_bytes": round(fill * sum(part.gm_bytes for part in parts)),
        "scalar_accesses": round(fill * sum(part.scalar_accesses for part in parts)),
        "grid": whole.grid,
        "uses_cube": bool(whole.compiled.cube),
        "vector_cores": 1 if "limit_sub_block_id0" in whole.ir else 2,  # those of an AI core whose results are kept
    }


def model_launch(launches: list[Facts], kernel: Any, grid: Any, arguments: Facts, configs: list[Facts]) -> None:
    name, tries, timed, programs = kernel.__name__, [], [], set()
    for config, front_end in product(configs, FRONT_END_PASSES):
        for backend in BACKENDS:
            setting: Facts = {"backend": backend, "options": config | front_end}
            try:
                with simulator.simulate(CHIP.name, backend, compile_only=True, time_limit=TIME_LIMIT) as block:
                    launch_script_kernel(kernel, grid, **arguments | setting["options"])
                if block.launches[0].ir in programs:
                    break
                programs.add(block.launches[0].ir)
                timed.append(setting | time_launch(kernel, grid, arguments | setting["options"], backend))
            except simulator.Fault as fault:
                tries.append(setting | {"fails": fault.problem.splitlines()[0].rstrip(":")})
            else:
                tries.append(setting | {"cycles": timed[-1]["cycles"]})
                break
    stage = "B8" if arguments.get("REVERSE") else next(STAGES[part] for part in STAGES if part in name)
    best = min(timed, key=lambda facts: facts["cycles"], default={})
    launches.append({"stage": stage, "kernel": name, **best, "tries": tries})
    print(stage, name, best.get("cycles"), file=sys.stderr)


def model_pass(call: Callable[[], Any]) -> tuple[Any, Facts]:
    """What `call` returns, and what it costs."""
    launches: list[Facts] = []
    with launches_go_to(partial(model_launch, launches)), HostTraffic() as host:
        result = call()
    cycles = sum(launch.get("cycles", 0) for launch in launches)
    return result, {
        "cycles": cycles,
        "ms": round(cycles / CHIP.mhz / 1000, 3),
        "ms_without_scalar": round(sum(each.get("cycles_without_scalar", 0) for each in launches) / CHIP.mhz / 1000, 3),
        "left_out": [launch["kernel"] for launch in launches if "cycles" not in launch],
        "host_gm_bytes": dict(host.bytes.most_common()),
        "launches": launches,
    }


def make_inputs(operator: str, tokens: int) -> Tensors:
    rows = (1, tokens, HEADS)
    inputs = {name: torch.randn(*rows, WIDTH, dtype=torch.bfloat16) for name in "qkv"}
    inputs["beta"] = torch.rand(rows, dtype=torch.bfloat16)
    if operator == "chunk_kda":
        inputs["g"] = torch.randn(*rows, WIDTH, dtype=torch.bfloat16)
        # A slow decay, so that a chunk's state matters to the next.
        inputs |= {"A_log": torch.randn(HEADS) / 10, "dt_bias": torch.randn(HEADS * WIDTH) - 5}
    else:
        inputs["g"] = -torch.rand(rows) / 20
    return {name: tensor.npu().requires_grad_() for name, tensor in inputs.items()}


def call_fla(operator: str, inputs: Tensors) -> torch.Tensor:
    flags: Facts = {"use_qk_l2norm_in_kernel": True}
    if operator == "chunk_kda":
        flags |= dict.fromkeys(("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "safe_gate"), True)
        flags["lower_bound"] = LOWER_BOUND
    out: torch.Tensor = getattr(importlib.import_module("fla.ops"), operator)(**inputs, **flags)[0]
    return out


def recurrence(inputs: Tensors) -> torch.Tensor:
    q, k, v, g, beta = (inputs[name][0].float() for name in ("q", "k", "v", "g", "beta"))
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    if "A_log" in inputs:
        g = LOWER_BOUND * torch.sigmoid(inputs["A_log"].exp()[:, None] * (g + inputs["dt_bias"].view(HEADS, WIDTH)))
        beta = beta.sigmoid()
    state, rows = torch.zeros(HEADS, WIDTH, WIDTH, device="npu"), []
    for t in range(len(q)):
        state = state * g[t].exp().view(HEADS, -1, 1)
        update = beta[t, :, None] * (v[t] - torch.einsum("hk,hkv->hv", k[t], state))
        state = state + k[t, :, :, None] * update[:, None]
        rows.append(torch.einsum("hk,hkv->hv", q[t], state) * WIDTH**-0.5)
    return torch.stack(rows)[None]


def check(operator: str, forward: Facts, backward: Facts) -> Facts:
    """The relative RMS error of the output and of each gradient, with the settings that were timed."""

    def as_timed(modelled: Facts, kernel: Any, grid: Any, arguments: Facts, _: list[Facts]) -> None:
        best = next(launch for launch in modelled["launches"] if launch["kernel"] == kernel.__name__)
        with simulator.simulate(CHIP.name, best["backend"], time_limit=TIME_LIMIT):
            launch_script_kernel(kernel, grid, **arguments | best["options"])

    if forward["left_out"] or backward["left_out"]:
        return {"not_checked": "a launch is left out"}
    inputs = make_inputs(operator, CHECKED_TOKENS)
    leaves, cotangent = list(inputs.values()), torch.randn_like(inputs["v"])
    try:
        with launches_go_to(partial(as_timed, forward)):
            out = call_fla(operator, inputs)
        with launches_go_to(partial(as_timed, backward)):
            found = [out, *torch.autograd.grad(out, leaves, cotangent)]
    except simulator.Fault as fault:
        return {"not_checked": f"{fault.kernel}: {type(fault).__name__}"}
    exact = recurrence(inputs)
    wanted = [exact, *torch.autograd.grad(exact, leaves, cotangent.float())]
    errors = [(a.double() - b.double()).norm() / b.double().norm() for a, b in zip(found, wanted, strict=True)]
    return {name: round(error.item(), 5) for name, error in zip(["out", *inputs], errors, strict=True)}


def model(operator: str) -> Facts:
    inputs = make_inputs(operator, TOKENS)
    out, forward = model_pass(lambda: call_fla(operator, inputs))
    _, backward = model_pass(lambda: torch.autograd.grad(out, list(inputs.values()), torch.empty_like(out)))
    return {"errors": check(operator, forward, backward), "forward": forward, "backward": backward}


@npu_stand_in()
def main() -> None:
    torch.manual_seed(0)
    report = {
        "peer": f"fla-core {importlib.import_module('fla').__version__}",
        "kind": "modelled",
        "device": CHIP.name,
        "dtype": "bfloat16",
        "shape": {"batch": 1, "tokens": TOKENS, "heads": HEADS, "key": WIDTH, "value": WIDTH, "chunk": 64},
        "operators": {operator: model(operator) for operator in ("chunk_gated_delta_rule", "chunk_kda")},
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
