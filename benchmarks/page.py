"""Makes the tables of docs/benchmarks.md and its chart from the stored results: `make benchmark-page`."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from matplotlib.figure import Figure
from suite import FOLDER, SUITE, Entry, stored

from cubeloom.codegen.project import write_files
from cubeloom.simulator.chips import find_chip

PAGE, CHART = FOLDER.parent / "docs/benchmarks.md", FOLDER.parent / "docs/benchmarks.png"
PASSES = {"F": ("forward",), "F+B": ("forward", "backward")}
FLA_NAMES = {"chunk_gated_delta_rule": "chunk_gated_delta_rule", "fused_chunk_kda": "chunk_kda"}
HEADINGS = (
    *("Operator", "Shape", "Pass"),
    *("Measured on", "Ours (device)", "Peer (device)", "Speed-up (device)", "GPU floor"),
    *("Modelled: ours", "fla", "Ascend floor"),
)
BESIDE_FLOOR = (
    *("Shape", "Pass"),
    *("Measured: ours", "Peer", "Speed-up", "GPU floor"),
    *("Modelled: ours", "Ascend floor", "Over the floor"),
)


class Line(NamedTuple):
    entry: Entry
    name: str  # of the pass
    measured: dict[str, Any]  # ours, with the card, and the fastest peer and its name
    modelled: dict[str, float]  # ms: ours, the floor and perhaps fla

    @property
    def labels(self) -> list[str]:
        return [*([self.entry.title, self.entry.label] if self.name == "F" else ["", ""]), self.name]


def _fla_on_ascend(row: dict[str, Any]) -> dict[str, Any] | None:
    shape = row["shape"]
    if row["operator"] in FLA_NAMES:
        results = json.loads((FOLDER / "fla_delta.ascend.json").read_text())
        same = [shape[name] for name in ("batch_size", "tokens", "heads", "key_dim", "value_dim", "chunk_size")]
        return results["operators"][FLA_NAMES[row["operator"]]] if list(results["shape"].values()) == same else None
    results = json.loads((FOLDER / "fla_attnres.ascend.json").read_text())
    return next((case for case in results["cases"] if case["shape"] == shape), None)


def _floor_cycles(figures: dict[str, Any]) -> float:
    return figures["cycles"] * figures["least_cycles_per_token"] / figures["cycles_per_token"]


def _modelled(row: dict[str, Any], passes: tuple[str, ...]) -> dict[str, float]:
    each_ms = 1000 * find_chip(row["device"]).mhz
    floor = sum(row[name].get("floor_ms") or _floor_cycles(row[name]) / each_ms for name in passes)
    times = {"ours": sum(row[name]["cycles"] for name in passes) / each_ms, "floor": floor}
    fla = _fla_on_ascend(row)
    return times | ({"fla": sum(fla[name]["cycles"] for name in passes) / each_ms} if fla else {})


def _measured(row: dict[str, Any], times: dict[str, Any]) -> dict[str, Any]:
    ran = {name: peer for name, peer in times["peers"].items() if "ms" in peer}
    name = min(ran, key=lambda each: ran[each]["ms"], default=None)
    time, on_device = min(((peer["device_ms"], each) for each, peer in ran.items()), default=(None, None))
    fastest = {"name": name, "peer": ran.get(name), "best_device": time, "device_name": on_device}
    return times | fastest | {"card": row["device"].split()[1]}


def lines(table: str = "") -> Iterator[Line]:
    """The passes that the GPU has timed. An indexer's loss forms its gradients in the forward."""
    gpu, ascend = stored("cuda"), stored("ascend")
    for entry in (each for each in SUITE if each.table == table):
        for name, passes in PASSES.items():
            if times := gpu.get(entry.key, {}).get("_".join(passes)):
                yield Line(entry, name, _measured(gpu[entry.key], times), _modelled(ascend[entry.key], passes))


def _ms(time: float | None) -> str:
    return "" if time is None else f"{time:.{3 if time < 1 else 2 if time < 10 else 1}f}"


def _ratio(ratio: float) -> str:
    return f"**{ratio:.2f}**" if ratio < 1 else f"{ratio:.2f}"


def _cells(line: Line) -> list[str]:
    times, model = line.measured, line.modelled
    against = ["", ""]
    if peer := times["peer"]:
        other = f"{times['device_name']} " * (times["device_name"] != times["name"])
        against = [
            f"{times['name']} {_ms(peer['ms'])} ({other}{_ms(times['best_device'])})",
            f"{_ratio(peer['ms'] / times['ms'])} ({_ratio(times['best_device'] / times['device_ms'])})",
        ]
    fla = f"{_ms(model['fla'])}, {_ratio(model['fla'] / model['ours'])}x" if "fla" in model else ""
    return [
        *(*line.labels, times["card"], f"{_ms(times['ms'])} ({_ms(times['device_ms'])})", *against),
        *(_ms(times.get("floor_ms")), _ms(model["ours"]), fla, _ms(model["floor"])),
    ]


def _with_table(text: str, headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """It replaces the one that has the same first two headings."""
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in (headings, ["---"] * len(headings), *rows))
    start = re.escape(f"| {headings[0]} | {headings[1]} |")
    text, found = re.subn(rf"^{start}.*\n(.+\n)+", lambda _: table, text, count=1, flags=re.MULTILINE)
    if not found:
        raise LookupError(f"{PAGE.name} has no table that begins with {headings[0]} and {headings[1]}")
    return text


def _plain_maths() -> Iterator[list[str]]:
    results = json.loads((FOLDER / "results.plain.json").read_text())
    for name, (place, label) in product(results["ascend"]["ms"], enumerate(PASSES)):
        cells = ["" if place else f"`{name}`", label]
        for target in ("ascend", "cuda"):
            derived, written = (results[target]["ms"][name][kind][place] for kind in ("derived", "by hand"))
            cells += [_ms(derived), _ms(written), f"{derived / written:.2f}"]
        yield cells


def _us(time: float) -> str:
    return f"{1000 * time:.{1 if time < 0.1 else 0}f}"


def _beside_floor(line: Line) -> list[str]:
    times, model, peer = line.measured, line.modelled, line.measured["best_device"]
    return [
        *(*line.labels, _us(times["device_ms"])),
        *([f"{times['device_name']} {_us(peer)}", _ratio(peer / times["device_ms"])] if peer else ["", ""]),
        *(_us(times["floor_ms"]), _us(model["ours"]), _us(model["floor"]), f"{model['ours'] / model['floor']:.2f}"),
    ]


def page() -> str:
    """With its tables made again."""
    worst = json.loads((FOLDER / "results.timings.json").read_text())["summary"]["held out"]["worst_factor"]
    beside = [
        (row["title"], row["chip"], _ms(ms), f"{_ms(ms / worst)} to {_ms(ms * worst)}", row["measured_ms"])
        for row in json.loads((FOLDER / "results.beside.json").read_text())
        for ms in [row["modelled_ms"]]
    ]
    host = json.loads((FOLDER / "results.host.json").read_text())["microseconds"]
    add = host["torch.add"]["repeated"]
    calls = [
        (name, f"{times['new']:.0f}", f"{times['repeated']:.0f}", f"{times['repeated'] / add:.1f}")
        for name, times in host.items()
    ]
    text = _with_table(PAGE.read_text(), HEADINGS, map(_cells, lines()))
    headings = (
        "Example",
        "Pass",
        "Ascend, modelled: derived",
        "by hand",
        "ratio",
        "GPU, measured: derived",
        "by hand",
        "ratio",
    )
    text = _with_table(text, headings, _plain_maths())
    for table in ("Small operator", "Step"):
        text = _with_table(text, (table, *BESIDE_FLOOR), map(_beside_floor, lines(table)))
    ordered = json.loads((FOLDER / "results.ordered.json").read_text())["ms"]
    backwards = ((f"`{name}`", _ms(usual), _ms(ms), f"{ms / usual:.2f}") for name, (usual, ms) in ordered.items())
    text = _with_table(text, ("Backward of", "As it is", "Reproducible", "Ratio"), backwards)
    text = _with_table(text, ("Forward call", "A new shape, us", "Repeated, us", "Over `torch.add`"), calls)
    return _with_table(
        text, ("Forward of", "Chip", "Ours, modelled", "At the model's worst error", "Theirs, measured"), beside
    )


def chart() -> Figure:
    """For each charted shape, its last pass."""
    shown = list({line.entry.key: line for line in lines() if line.entry.charted}.values())
    figure = Figure(figsize=(11, 6), dpi=110, layout="constrained")
    gpu, ascend = figure.subplots(1, 2, sharey=True)
    series = {
        gpu: (
            "GPU, measured on the device",
            "The fastest peer",
            [
                (each.measured.get("floor_ms"), each.measured["best_device"], each.measured["device_ms"])
                for each in shown
            ],
        ),
        ascend: (
            "Ascend 910B2, modelled",
            "fla",
            [(each.modelled["floor"], each.modelled.get("fla"), each.modelled["ours"]) for each in shown],
        ),
    }
    for panel, (title, peer, times) in series.items():
        styles = (("Floor of memory", "|", "0.4"), (peer, "s", "C1"), ("Ours", "o", "C0"))
        for column, (label, marker, colour) in zip(zip(*times, strict=True), styles, strict=True):
            panel.plot(column, range(len(shown)), marker, color=colour, label=label, markeredgewidth=1.5)
        panel.set(title=title, xscale="log", xlabel="ms; further left is faster")
        panel.grid(alpha=0.3)
        panel.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, columnspacing=1, handletextpad=0.2)
    gpu.set_yticks(range(len(shown)), [f"{line.entry.key}, {line.name}" for line in shown])
    gpu.invert_yaxis()
    return figure


if __name__ == "__main__":
    write_files({PAGE: page()})
    chart().savefig(CHART)
