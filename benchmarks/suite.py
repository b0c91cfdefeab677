"""The shapes of the benchmark page. This runs them, and keeps what `cubeloom bench --json` prints for each.

    python benchmarks/suite.py ascend
    python benchmarks/suite.py cuda KDA    # only those whose title has this

The peers on CUDA need `pip install fla-core==0.6.2 liger-kernel==0.8.7 flash-qla==0.1.3`.
"""

import argparse
import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NamedTuple

from cubeloom.codegen import cli
from cubeloom.codegen.project import write_files

FOLDER = Path(__file__).parent


class Entry(NamedTuple):
    title: str
    label: str  # of the shape
    operator: str
    shape: dict[str, int]  # what differs from the spec's typical sizes
    charted: bool = False
    table: str = ""  # the first heading of another table that shows it

    @property
    def key(self) -> str:
        return f"{self.title}, {self.label}"


def _delta_rule(title: str, operator: str) -> list[Entry]:
    """Our own shape, and then the six of fla's benchmarks."""
    shapes = [(1, 8192, 32, 128), (2, 16384, 16, 128), (4, 2048, 16, 128), (1, 8192, 96, 128), (4, 4096, 64, 128)]
    shapes += [(8, 1024, 8, 64), (8, 2048, 32, 256)]
    return [
        Entry(
            title,
            f"B{batch} T{tokens} H{heads} D{width}",
            operator,
            {"batch_size": batch, "tokens": tokens, "heads": heads, "key_dim": width, "value_dim": width},
            charted=(heads, width) in ((32, 128), (32, 256)),
        )
        for batch, tokens, heads, width in shapes
    ]


SUITE = [
    *(
        Entry("Sparse attention", f"K{k} D{d}", "sparse_flash_attention", {"topk": k, "head_dim": d}, k + d == 1152)
        for k, d in [*((k, 512) for k in (128, 160, 512, 640, 1024, 2048)), (640, 128), (640, 576)]
    ),
    Entry("Sparse MLA", "T4096 H64", "npu_sparse_flash_mla", {}, True),
    Entry("Sparse MLA", "T4096 H128", "npu_sparse_flash_mla", {"heads": 128}),
    Entry(
        "Sparse MLA", "T16384 H64", "npu_sparse_flash_mla", {"tokens": 16384, "ori_keys": 16384, "cmp_keys": 4096}, True
    ),
    Entry("Indexer selection", "N8192 K2048", "npu_lightning_indexer", {"keys": 8192}, True),
    Entry(
        "Indexer gradient",
        "N1024 K512",
        "npu_sparse_lightning_indexer_kl_loss_grad",
        {"keys": 1024, "sparse_count": 512},
        True,
    ),
    Entry("Indexer statistics", "N4096", "npu_dense_lightning_indexer_softmax_lse", {}, True),
    Entry("Indexer dense loss", "N4096", "npu_dense_lightning_indexer_grad_kl_loss", {}, True),
    Entry("Indexer sparse loss", "N4096 K2048", "npu_sparse_lightning_indexer_grad_kl_loss", {}, True),
    *_delta_rule("GDN", "chunk_gated_delta_rule"),
    *(
        Entry(
            "GDN",
            f"B1 T32768 H{heads * group} D128, {heads} key heads",
            "chunk_gated_delta_rule",
            {"tokens": 32768, "heads": heads, "group_size": group},
        )
        for heads, group in ((16, 2), (2, 4))
    ),
    *_delta_rule("KDA", "fused_chunk_kda"),
    Entry("Short convolution", "T8192 D4096 W4", "causal_short_conv", {}, True),
    Entry("AttnRes", "L8 T8192 D4096", "fused_attnres", {}, True),
    Entry("AttnRes", "L32 T4096 D7168", "fused_attnres", {"sources": 32, "tokens": 4096, "width": 7168}, True),
    Entry("mHC pre", "T8192 C4096", "npu_mhc_pre_sinkhorn", {}, True),
    Entry("mHC post", "T8192 C4096", "npu_mhc_post", {}, True),
    Entry("mHC head", "T8192 C4096", "mhc_head", {}, table="Small operator"),
    Entry("Compressor", "T16384 D512, ratio 128", "pool_groups", {}, table="Small operator"),
    Entry("Compressor", "T16384 D512, ratio 4", "pool_overlapping_groups", {}, table="Small operator"),
    Entry("Gated RMS norm", "T8192 H32 D128", "gated_rms_norm", {}, table="Small operator"),
    Entry("Clamped SwiGLU", "T8192 D2048", "clamped_swiglu", {}, table="Small operator"),
    Entry("Partial RoPE", "T4096 H64 D512", "partial_rope", {}, table="Small operator"),
    *(
        Entry(title, f"B{batch} H32 D128", operator, {"batch_size": batch, "slots": batch} | heads, table="Step")
        for title, operator, heads in (
            ("GDN's step", "delta_rule_update", {}),
            ("KDA's step", "delta_rule_update_v_first", {"heads": 32, "group_size": 1}),
        )
        for batch in (1, 16, 256)
    ),
    Entry("The convolution's update", "B256 D8192 W4, by rows", "conv_update_rows", {}, table="Step"),
    Entry("The convolution's update", "the same, by channels", "conv_update", {}, table="Step"),
    Entry("Rows of pages", "B16 K2048", "paged_rows", {}, table="Step"),
    Entry("The int8 indexer", "B16 N8192 K2048", "int8_lightning_indexer", {}, table="Step"),
]


def stored(target: str) -> dict[str, Any]:
    """By the entries' keys."""
    path = FOLDER / f"results.{target}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def store(target: str, results: dict[str, Any]) -> None:
    lines = (f"{json.dumps(entry.key)}: {json.dumps(results[entry.key])}" for entry in SUITE if entry.key in results)
    write_files({FOLDER / f"results.{target}.json": "{\n" + ",\n".join(lines) + "\n}\n"})


def run(entry: Entry, target: str) -> None:
    shape = ",".join(f"{name}={size}" for name, size in entry.shape.items())
    with redirect_stdout(io.StringIO()) as printed:
        if cli.main(["bench", entry.operator, "--target", target, "--json", *["--shape", shape] * bool(shape)]):
            raise SystemExit(f"{entry.key}: `cubeloom bench` failed")
    (row,) = json.loads(printed.getvalue())
    store(target, stored(target) | {entry.key: row})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=("ascend", "cuda"))
    parser.add_argument("text", nargs="?", default="")
    options = parser.parse_args()
    if not (chosen := [entry for entry in SUITE if options.text in entry.key]):
        parser.error(f"no title has {options.text!r}")
    for entry in chosen:
        run(entry, options.target)


if __name__ == "__main__":
    main()
