"""The commands' results as text."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]


def table(rows: Sequence[Mapping[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    lines = [columns, *([row.get(column, "-") for column in columns] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _pairs(sizes: Mapping[str, int]) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes.items())


def check(row: Row) -> Iterator[dict[str, str]]:
    yield {
        "operator": row["operator"],
        "shape": _pairs(row["shape"]),
        "on": row["on"],
        "worst error": f"{max(row['errors'].values()):.1e}" if row.get("errors") else "-",
        "result": f"FAILED: {'; '.join(row['failures'])}" if row["failures"] else "ok",
    }


def tune(row: Row) -> Iterator[dict[str, str]]:
    cost = (
        {"modelled cycles": f"{row['cost']:,.0f}"}
        if row["target"] == "ascend"
        else {"measured ms": f"{row['cost']:.3f}"}
    )
    yield {"variant": row["variant"], "kernel": row["kernel"], **cost, "sizes": _pairs(row["sizes"])}


def _peers(peers: Mapping[str, Row]) -> str:
    return ", ".join(
        f"{name} {peer['ms']:.3f}" if "ms" in peer else f"{name} did not run" for name, peer in peers.items()
    )


def bench(row: Row) -> Iterator[dict[str, str]]:
    if row.get("failures"):
        yield {"operator": row["operator"], "shape": _pairs(row["shape"]), "FAILED": "; ".join(row["failures"])}
    for name in filter(row.__contains__, ("forward", "backward", "forward_backward")):
        times = row[name]
        line = {"operator": row["operator"], "shape": _pairs(row["shape"]), "pass": name.replace("_", "+")}
        if row["kind"] == "modelled":
            yield line | {
                "modelled for": f"{row['device']}, {row['backend']}",
                "ms": f"{times['ms']:.2f}",
                "cycles/token/core": f"{times['cycles_per_token']:,}",
                "GM MB/token": f"{times['gm_bytes_per_token'] / 1e6:.3f}",
                "least": f"{times['least_bytes_per_token'] / 1e6:.3f}",
                "buffers MiB": f"{times['buffer_bytes'] / 2**20:.1f}",
            }
        else:
            line |= {"measured on": row["device"], "ms": f"{times['ms']:.3f}"}
            line |= {"device ms": f"{times['device_ms']:.3f}"} if "device_ms" in times else {}
            line |= {"floor ms": f"{times['floor_ms']:.3f}", "peers ms": _peers(times["peers"]) or "-"}
            line |= {"speed-up": f"{times['speedup']:.2f}x" if times["speedup"] else "-"}
            if name in (model := row.get("model", {})).get("ms", {}):
                line |= {"modelled ms": f"{model['ms'][name]:.2f} for {model['device']}"}
            yield line


def script(row: Row) -> Iterator[dict[str, str]]:
    line = {"modelled for": f"{row['device']}, {row['backend']}"}
    for kernel in row["kernels"]:
        yield line | {
            "kernel": kernel["name"],
            "launches": str(kernel["launches"]),
            "cycles": f"{kernel['cycles']:,}",
            "ms": f"{kernel['ms']:.4f}",
            "busiest": max(kernel["pipes"], key=kernel["pipes"].get, default="-"),
            "bytes on chip": _pairs({name: size for name, size in kernel["on_chip"].items() if size}),
        }
