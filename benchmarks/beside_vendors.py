"""Models our forward at the shapes at which others timed their own kernels on real chips.

    python benchmarks/beside_vendors.py

It writes `results.beside.json`, from which `make benchmark-page` makes the table.
"""

import json
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from cubeloom import generated
from cubeloom.codegen.project import write_files
from cubeloom.simulator import simulate

RESULTS = Path(__file__).with_name("results.beside.json")
FEW, ALL = 6, sys.maxsize  # the tasks of one program that run; masks make them uneven


class Row(NamedTuple):
    title: str
    chip: str
    call: Callable[[], Any]
    sample: int
    theirs: str  # what was measured, in ms


def bf16(*shape: int) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)


def sparse_mla(tokens: int, keys: int, listed: int | None) -> None:
    """A window of 128, and perhaps a list of keys that are compressed by 4."""
    arguments: dict[str, Any] = {"ori_kv": bf16(1, keys, 1, 512), "sinks": torch.zeros(64)}
    if listed:
        visible = (torch.arange(keys - tokens, keys)[:, None] + 1) // 4
        indices = (torch.rand(tokens, listed) * visible).int().view(1, tokens, 1, listed)
        arguments |= {"cmp_kv": bf16(1, keys // 4, 1, 512), "cmp_sparse_indices": indices, "cmp_ratio": 4}
    generated.npu_sparse_flash_mla(bf16(1, tokens, 64, 512), **arguments)


def sparse_attention(tokens: int) -> None:
    indices = torch.randint(4096, (tokens, 1, 2048), dtype=torch.int32)
    generated.sparse_flash_attention(bf16(tokens, 1, 16, 576), bf16(4096, 1, 576), torch.zeros(16), indices)


def indexer(tokens: int) -> None:
    query, key, weights = bf16(1, tokens, 64, 128), bf16(1, 4096, 1, 128), bf16(1, tokens, 64)
    generated.npu_lightning_indexer(query, key, weights, 2048, sparse_mode=3)


def gated_delta() -> None:
    rows = (16, 8192, 16)
    generated.chunk_gated_delta_rule(*(bf16(*rows, 128) for _ in "qkv"), torch.empty(rows), bf16(*rows))


ROWS = [
    Row(
        "Sparse MLA, T8192 H64 D512, a window of 128",
        "910B2",
        partial(sparse_mla, 8192, 8192, None),
        ALL,
        "Ascend C 1.85; TileLang 1.49",
    ),
    Row("the same, and K512 at ratio 4", "910B2", partial(sparse_mla, 8192, 8192, 512), ALL, "6.88; 6.02"),
    Row("the same, one token, the window alone", "A3", partial(sparse_mla, 1, 8192, None), ALL, "Huawei 0.041"),
    Row("the same, one token, and K512", "A3", partial(sparse_mla, 1, 8192, 512), ALL, "Huawei 0.052"),
    Row("Sparse attention, T4096 N4096 H16 D576 K2048", "910B4", partial(sparse_attention, 4096), FEW, "Huawei 13.0"),
    Row("the same, T8", "910B4", partial(sparse_attention, 8), ALL, "Huawei 0.089"),
    Row("Indexer, T4096 N4096 H64 D128 K2048, causal", "910B4", partial(indexer, 4096), ALL, "Huawei 1.18"),
    Row("the same, T8", "910B4", partial(indexer, 8), ALL, "Huawei 0.026"),
    Row("GDN, B16 T8192 H16 D128", "910B2", gated_delta, FEW, "C++ 23.9; vllm-ascend's Triton 51.4"),
]


def model(row: Row) -> dict[str, Any]:
    torch.manual_seed(0)
    with simulate(row.chip, sample=row.sample) as run:
        row.call()
    kernels = [
        {"name": launch.kernel, "cycles": launch.cycles, "busiest": max(launch.pipes, key=launch.pipes.__getitem__)}
        for launch in run.launches
    ]
    ms = round(run.cycles / run.chip.mhz / 1000, 3)
    print(row.title, ms, flush=True)
    return {"title": row.title, "chip": row.chip, "modelled_ms": ms, "measured_ms": row.theirs, "kernels": kernels}


if __name__ == "__main__":
    write_files({RESULTS: "[\n" + ",\n".join(json.dumps(model(row)) for row in ROWS) + "\n]\n"})
