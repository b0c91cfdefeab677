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


def _worst(row: Row) -> str:
    return f"{max(row['errors'].values()):.1e}" if row.get("errors") else "-"


def _failures(row: Row) -> list[str]:
    heading = f"{row['operator']} in {row['dtype']} at {_pairs(row['shape'])}, on {row['on']}:"
    return [heading, *(f"  FAILED: {failure}" for failure in row["failures"])] if row["failures"] else []


def family_line(row: Row) -> str:
    """It is printed before the next row is known, so its columns have fixed widths."""
    line = (
        f"{row['family']:18} {row['operator']:30} worst error {_worst(row):8} {'FAILED' if row['failures'] else 'ok'}"
    )
    return "\n".join([line + ", against the evaluator" * (row.get("against") == "evaluator"), *_failures(row)])


def checks(rows: Sequence[Row]) -> str:
    """A table that has only the sizes and places which tell an operator's rows apart, and then each failure in full."""
    places, lines = list(dict.fromkeys(row["on"] for row in rows)), []
    for row in rows:
        shapes = [other["shape"] for other in rows if other["operator"] == row["operator"]]
        own = {name: size for name, size in row["shape"].items() if any(shape[name] != size for shape in shapes)}
        line = {"operator": row["operator"], "shape": _pairs(own) or "-", "on": row["on"]}
        line |= {"calls": str(len(row.get("calls", ())) or "-"), "worst error": _worst(row)}
        lines.append(line | {"result": "FAILED" if row["failures"] else "ok"})
    idle = [column for column in ("shape", "on") if len({line[column] for line in lines}) == 1]
    text = table([{column: cell for column, cell in line.items() if column not in idle} for line in lines])
    heading = [f"on {place}" for place in places if "on" in idle]
    evaluated = dict.fromkeys(row["operator"] for row in rows if row.get("against") == "evaluator")
    heading += [f"{name} has no reference, so it is compared with its spec, evaluated in float64" for name in evaluated]
    return "\n".join([*heading, text, *(line for row in rows for line in _failures(row))])


def tune(row: Row) -> Iterator[dict[str, str]]:
    cost = (
        {"modelled cycles": f"{row['cost']:,.0f}"}
        if row["target"] == "ascend"
        else {"measured ms": f"{row['cost']:.3f}"}
    )
    kernel = row["kernel"] + ", one vector core" * (row.get("vector_cores") == 1)
    yield {"variant": row["variant"], "kernel": kernel, **cost, "sizes": _pairs(row["sizes"])}


def schedule(row: Row) -> str:
    start = f"# {row['where']}, at {row['variant']}: {row['cycles_before']:,} modelled cycles"
    if not row["schedule"]:
        return f"{start}, and no better schedule was found"
    return f"{start}; {row['cycles']:,} with this, and {_pairs(row['sizes'])}\n{row['schedule']}"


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
                "rings MiB": f"{times['buffer_bytes'] / 2**20:.1f}",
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
