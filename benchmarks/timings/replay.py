"""Models each timing of `table.csv`, which others measured on real chips, and writes the errors to the results.

    python benchmarks/timings/replay.py
    python benchmarks/timings/replay.py vllm.wy    # only print the rows whose kernel has this in its name

It installs the libraries that were timed from PyPI, under `build/peers`.
"""

import argparse
import csv
import json
import math
import multiprocessing
import statistics
import subprocess
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from functools import partial
from itertools import combinations, groupby
from pathlib import Path
from typing import Any

from sources import NOT_REPLAYED, SOURCES

from cubeloom import simulator
from cubeloom.codegen.project import write_files
from cubeloom.simulator.script import npu_stand_in
from cubeloom.simulator.stand_in.jit import launch_script_kernel

FOLDER = Path(__file__).parent
RESULTS = FOLDER.parent / "results.timings.json"
PEERS = FOLDER.parents[1] / "build/peers"
# The front end of 3.2.0 has these passes off, and later ones have their like on.
LATER_PASSES = {"enable_linearize": True, "enable_select_analysis": True}
TILE_SIZES = ("tile", "chunk")
Row = dict[str, Any]


def read_table() -> list[Row]:
    with (FOLDER / "table.csv").open(newline="") as file:
        rows: list[Row] = list(csv.DictReader(file))
    for row in rows:
        row["sizes"] = {name: int(size) for name, size in (pair.split("=") for pair in row["sizes"].split())}
        row["measured_us"] = float(row["measured_us"])
    return rows


def install(package: str) -> Path:
    folder = PEERS / package.replace("==", "-")
    if not (folder / "installed").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--upgrade"]
        subprocess.run([*pip, f"--target={folder}", package], check=True)
        (folder / "installed").touch()
    return folder


def model(row: Row) -> Row:
    if row["kernel"] in NOT_REPLAYED:
        return row | {"not_replayed": NOT_REPLAYED[row["kernel"]]}
    name, _, kernel = row["kernel"].partition(".")
    source = SOURCES[name]
    stand_in = npu_stand_in(partial(launch_script_kernel, **LATER_PASSES if source.later else {}))
    block = simulator.simulate(row["chip"], source.backend, sample=1, warm_l2=source.warm_l2)
    with block as run, stand_in, redirect_stdout(sys.stderr):
        source.call(kernel, **row["sizes"])
    modelled, longest = run.cycles / run.chip.mhz, max(run.launches, key=lambda launch: launch.cycles)
    busiest = max(longest.pipes, key=longest.pipes.__getitem__)
    error = round(modelled / row["measured_us"] - 1, 3)
    print(
        row["kernel"],
        row["sizes"],
        f"{row['measured_us']:.0f} us, modelled {modelled:.0f}: {error:+.0%}",
        busiest,
        flush=True,
    )
    return row | {"modelled_us": round(modelled, 1), "error": error, "busiest": busiest}


def replay(folders: Sequence[Path], rows: Sequence[Row]) -> list[Row]:
    """In a process of its own, since two sources need different releases of one library."""
    sys.path[:0] = map(str, folders)
    return list(map(model, rows))


def summarise(rows: Sequence[Row]) -> Row:
    timed = [row for row in rows if "error" in row and row["use"] != "host-bound"]

    def figures(chosen: Sequence[Row]) -> Row:
        return {
            "rows": len(chosen),
            "median_error": round(statistics.median(abs(row["error"]) for row in chosen), 3),
            "worst_factor": round(max(math.exp(abs(math.log1p(row["error"]))) for row in chosen), 2),
        }

    def shape(row: Row) -> Any:
        return row["kernel"], {name: size for name, size in row["sizes"].items() if name not in TILE_SIZES}

    pairs = [(a, b) for a, b in combinations(timed, 2) if shape(a) == shape(b)]
    right = sum((a["measured_us"] < b["measured_us"]) == (a["modelled_us"] < b["modelled_us"]) for a, b in pairs)
    uses = {use: figures([row for row in timed if row["use"] == use]) for use in sorted({row["use"] for row in timed})}
    return uses | {"pairs of tile sizes": {"all": len(pairs), "in the right order": right}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", default="")
    text = parser.parse_args().text
    if not (chosen := [row for row in read_table() if text in row["kernel"]]):
        parser.error(f"no kernel has {text!r} in its name")
    by_source = groupby(chosen, lambda row: row["kernel"].partition(".")[0])
    jobs = [(list(map(install, SOURCES[name].packages)), list(rows)) for name, rows in by_source]
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=1) as pool:
        rows = [row for part in pool.starmap(replay, jobs, chunksize=1) for row in part]
    print(json.dumps(summary := summarise(rows), indent=1))
    if not text:
        sources = {name: {"url": source.url, "method": source.method} for name, source in SOURCES.items()}
        head = json.dumps({"summary": summary, "sources": sources}, indent=1).removesuffix("\n}")
        write_files(
            {RESULTS: head + ',\n "rows": [\n' + ",\n".join(f"  {json.dumps(row)}" for row in rows) + "\n ]\n}\n"}
        )


if __name__ == "__main__":
    main()
