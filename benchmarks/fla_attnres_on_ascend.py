"""Models fla's own Triton-Ascend AttnRes, host code and kernels unmodified, on the virtual Ascend chip.

    pip install fla-core==0.6.2
    python benchmarks/fla_attnres_on_ascend.py > benchmarks/fla_attnres.ascend.json

It first checks fla's numbers against the reference, at small shapes. fla also stacks, fills, casts and sums with torch
ops. Those are listed as `host`, and charged only for moving their operands once at the whole chip's HBM rate.

Read the cycles with care. fla targets triton-ascend 3.6.0 and the simulator has the front end of 3.2.0, so loops that
are scalarised here (see `scalar_accesses`) may not be there. `hbm_floor_ms` does not depend on that: it is the time
left if computing and hits in L2 were free.
"""

import argparse
import importlib
import json
from collections import Counter
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cubeloom import simulator
from cubeloom.simulator.chips import find_chip
from cubeloom.simulator.script import npu_stand_in
from cubeloom.specs.attnres import reference

CHIP = find_chip("Ascend910B2")
SHAPES = [(8, 8192, 4096), (32, 4096, 7168)]  # sources, tokens, width
CHECKED_SHAPES = [(8, 3, 4096), (10, 3, 4096), (10, 3, 7168)]  # fla picks its code paths by width
SAMPLE = 6
TOLERANCE = 2**-7  # of a tensor's largest element; twice the rounding of bf16


class HostTraffic(TorchDispatchMode):
    """Counts the bytes that each kind of torch op reads and writes."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not func.is_view and "empty" not in name:
            read = args[1:] if name in ("copy_", "zeros_like") else args  # these two never read their first operand
            self.bytes[name] += sum(leaf.nbytes for leaf in tree_leaves([read, result]) if torch.is_tensor(leaf))
        return result


def make_inputs(shape: tuple[int, int, int], fill: Callable[..., torch.Tensor]) -> list[torch.Tensor]:
    """The query, the norm's weight, and the residuals."""
    sources, tokens, width = shape
    sizes = [(width,), (width,), *[(tokens, width)] * sources]
    return [fill(size, dtype=torch.bfloat16, device="npu").requires_grad_() for size in sizes]


def check(ascend: ModuleType, backend: str, shape: tuple[int, int, int]) -> dict[str, Any]:
    """The largest error in the output and the gradients, with every program run and eight sources to a chunk."""
    sources, tokens, width = shape
    query, weight, *residuals = inputs = make_inputs(shape, torch.randn)
    cotangent = torch.randn_like(residuals[0])

    def results(function: Callable[..., Any]) -> list[torch.Tensor]:
        out = function(query, residuals, weight, scale=width**-0.5)
        return [tensor.detach().double() for tensor in (out, *torch.autograd.grad(out, inputs, cotangent))]

    eight_sources = 8 * tokens * width * cotangent.itemsize
    small_chunks = mock.patch.object(ascend, "_MAX_L_CHUNK_BYTES", eight_sources)
    facts = {"sources": sources, "tokens": tokens, "width": width}
    with simulator.simulate(CHIP.name, backend), small_chunks:
        pairs = zip(results(ascend.fused_attnres_npu), results(reference.fused_attnres), strict=True)
    error = torch.stack([(found - wanted).abs().max() / wanted.abs().max() for found, wanted in pairs]).max().item()
    if not error <= TOLERANCE:
        raise SystemExit(f"fla differs from the reference by {error:.3g} at {shape}")
    return facts | {"error": round(error, 5)}


def model_pass(call: Callable[[], Any], backend: str, tokens: int) -> tuple[Any, dict[str, Any]]:
    """What `call` returns, and what it costs."""
    host = HostTraffic()
    with simulator.simulate(CHIP.name, backend, sample=SAMPLE) as run, host:
        result = call()
    host_bytes = host.bytes.total()
    host_cycles = round(host_bytes / (CHIP.chip_hbm_rate * CHIP.cores))
    hbm_cycles = sum(launch.pipes["HBM"] for launch in run.launches)
    cycles, gm_bytes = run.cycles + host_cycles, run.gm_bytes + host_bytes
    launches = [
        {
            "name": launch.kernel,
            "cycles": launch.cycles,
            "gm_bytes": launch.gm_bytes,
            "scalar_accesses": launch.scalar_accesses,
            "pipes": launch.pipes,
        }
        for launch in run.launches
    ]
    return result, {
        "cycles": cycles,
        "ms": round(cycles / CHIP.mhz / 1000, 3),
        "gm_bytes": gm_bytes,
        "hbm_floor_ms": round((hbm_cycles + host_cycles) / CHIP.mhz / 1000, 3),
        "cycles_per_token": round(cycles * CHIP.cores / tokens),
        "gm_bytes_per_token": round(gm_bytes / tokens),
        "kernels": {"cycles": run.cycles, "gm_bytes": run.gm_bytes, "launches": launches},
        "host": {"cycles": host_cycles, "gm_bytes": host_bytes, "gm_bytes_by_op": dict(host.bytes.most_common())},
    }


def model(ascend: ModuleType, backend: str, shape: tuple[int, int, int]) -> dict[str, Any]:
    sources, tokens, width = shape
    query, weight, *residuals = inputs = make_inputs(shape, torch.empty)
    out, forward = model_pass(lambda: ascend.fused_attnres_npu(query, residuals, weight), backend, tokens)
    _, backward = model_pass(lambda: torch.autograd.grad(out, inputs, torch.empty_like(out)), backend, tokens)
    return {"shape": {"sources": sources, "tokens": tokens, "width": width}, "forward": forward, "backward": backward}


@npu_stand_in()
def main() -> None:
    parser = argparse.ArgumentParser(description="Model fla's Ascend AttnRes on the virtual chip.")
    parser.add_argument("--backend", default="1.2.0", help="the version of ascendnpu-ir")
    parser.add_argument("--check", action="store_true", help="stop after the comparison with the reference")
    options = parser.parse_args()

    ascend = importlib.import_module("fla.ops.attnres.backends.triton_ascend")
    torch.manual_seed(0)
    report: dict[str, Any] = {
        "operator": "fused_attnres",
        "peer": f"fla-core {importlib.import_module('fla').__version__}",
        "kind": "modelled",
        "device": CHIP.name,
        "backend": options.backend,
        "dtype": "bfloat16",
        "checks": [check(ascend, options.backend, shape) for shape in CHECKED_SHAPES],
    }
    if not options.check:
        report["cases"] = [model(ascend, options.backend, shape) for shape in SHAPES]
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
