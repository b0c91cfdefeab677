"""How long a tiny call keeps the host busy, on a machine with a CUDA GPU: `python benchmarks/host_time.py`."""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from suite import FOLDER

from cubeloom import generated
from cubeloom.codegen.project import write_files
from cubeloom.generated.device import device_of

CALLS = 300


def tiny_calls() -> dict[str, Callable[[], Any]]:
    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, device="cuda", dtype=torch.bfloat16)

    idx = torch.randint(5120, (1, 1, 640), device="cuda", dtype=torch.int32)
    heads, gates = [randn(1, 64, 4, 128) for _ in range(3)], [-randn(1, 64, 4).float().abs(), randn(1, 64, 4).sigmoid()]
    return {
        "torch.add": partial(torch.add, randn(8), randn(8)),
        "Sparse attention, one query": partial(
            generated.sparse_flash_attention, randn(1, 1, 64, 512), randn(5120, 1, 512), randn(64).float(), idx
        ),
        "GDN, T64 H4": partial(generated.chunk_gated_delta_rule, *heads, *gates, use_qk_l2norm_in_kernel=True),
        "AttnRes, L8 T8": partial(
            generated.fused_attnres, randn(4096), [randn(8, 4096) for _ in range(8)], randn(4096)
        ),
    }


def microseconds(call: Callable[[], Any]) -> float:
    """The median until it returns, with the device idle at its start."""
    times = []
    for _ in range(CALLS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return round(1e6 * statistics.median(times), 1)


@torch.no_grad()
def main() -> None:
    device, times = device_of(torch.empty(0, device="cuda")), dict[str, dict[str, float]]()
    for name, call in tiny_calls().items():
        for way, device.replays in (("new", False), ("repeated", True)):
            times.setdefault(name, {})[way] = microseconds(call)
    results = {"device": torch.cuda.get_device_name(), "torch": torch.__version__, "microseconds": times}
    write_files({FOLDER / "results.host.json": json.dumps(results, indent=1) + "\n"})


if __name__ == "__main__":
    main()
