"""Runs the Ascend back end of fla or Liger, unmodified, on the virtual chip, and counts how far each kernel gets.

    pip install --no-deps --target build/peers fla-core==0.6.2 liger-kernel==0.8.7 einops
    PYTHONPATH=build/peers python benchmarks/peers_on_ascend.py fla > benchmarks/fla_kernels.ascend.json
    PYTHONPATH=build/peers python benchmarks/peers_on_ascend.py liger > benchmarks/liger_kernels.ascend.json

A kernel is a `@triton.jit` function of the back end that no other one calls. Its stage is that of its worst launch. It
matches if each case that launches it agrees with that case's reference, in outputs and gradients.
"""

import argparse
import ast
import importlib
import importlib.metadata
import json
import re
import sys
import time
import traceback
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from peer_case import TOLERANCE, Case
from peer_launches import BACKENDS, CHIP, CORES, STAGES, Outcome, Recorder, kernel_name

from cubeloom import simulator
from cubeloom.simulator.script import npu_stand_in

# The distribution, its package, and what marks the paths of its Ascend back end.
LIBRARIES = {"fla": ("fla-core", "fla", "triton_ascend"), "liger": ("liger-kernel", "liger_kernel", "backends/_ascend")}

Facts = dict[str, Any]


def list_kernels(package: str, marker: str) -> set[str]:
    jitted = [
        (path, node)
        for path in Path(importlib.import_module(package).__path__[0]).rglob("*.py")
        if marker in str(path)
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and any("triton.jit" in ast.unparse(each) for each in node.decorator_list)
    ]
    called = {ast.unparse(call.func) for _, node in jitted for call in ast.walk(node) if isinstance(call, ast.Call)}
    return {kernel_name(str(path), node.name) for path, node in jitted if node.name not in called}


def run_case(case: Case, recorder: Recorder) -> tuple[float | str, list[Outcome]]:
    """The case's error, or the exception that ended it, and the outcome of each launch."""
    for recorder.cross_check in (False, True):
        recorder.outcomes = []
        try:
            error = case.error()
        except Exception as failure:
            traceback.print_exc(limit=-4)
            return f"{type(failure).__name__}: {str(failure).strip().splitlines()[-1:]}"[:200], recorder.outcomes
        if error <= TOLERANCE:
            outcomes = [each if each.cause else replace(each, stage="matches") for each in recorder.outcomes]
            return float(f"{error:.2g}"), outcomes
    return f"differs by {error:.2g}", recorder.outcomes


def summarise(kernels: set[str], outcomes: list[Outcome]) -> Facts:
    worst: dict[str, Outcome] = {}
    for outcome in sorted(outcomes, key=lambda each: (each.rank, not each.cause, each.setting == BACKENDS[0])):
        worst.setdefault(outcome.kernel, outcome)
    own = [worst[name] for name in sorted(kernels & worst.keys())]
    counts = {stage: sum(each.rank >= rank for each in own) for rank, stage in enumerate(STAGES)}

    def rows(names: set[str]) -> Facts:
        return {name: [value for value in asdict(worst[name]).values() if value][1:] for name in sorted(names)}

    return {
        "counts": {"kernels": len(kernels), **counts},
        "matches_by_setting": Counter(each.setting for each in own if each.stage == "matches"),
        "causes": Counter(each.cause or "its case fails" for each in own if each.stage != "matches"),
        "kernels": rows(kernels & worst.keys()),
        "kernels_shared_with_gpus": rows(worst.keys() - kernels),
        "not_reached": sorted(kernels - worst.keys()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a library's Ascend kernels on the virtual chip.")
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--only", default="", help="a pattern for the names of the cases to run")
    options = parser.parse_args()
    distribution, package, marker = LIBRARIES[options.library]
    recorder, errors, outcomes = Recorder(), {}, []
    torch.manual_seed(0)
    with simulator.simulate(CHIP, cores=CORES), npu_stand_in(recorder.launch):
        kernels = list_kernels(package, marker)
        for case in list(importlib.import_module(f"peer_cases_{options.library}").cases()):
            if re.search(options.only, case.name):
                start = time.monotonic()
                errors[case.name], launched = run_case(case, recorder)
                outcomes += launched
                print(f"{case.name}: {errors[case.name]} ({time.monotonic() - start:.0f} s)", file=sys.stderr)
                for line in {
                    f"  {each.kernel} {each.setting} {each.cause}: {each.detail} {each.others}"
                    for each in launched
                    if each.cause or each.others
                }:
                    print(line, file=sys.stderr)
    peer = f"{distribution} {importlib.metadata.version(distribution)}"
    report = {"peer": peer, "kind": "simulated", "device": CHIP, **summarise(kernels, outcomes), "cases": errors}
    # One line for each kernel.
    print(
        re.sub(r'\n {3}(?=")|\n {2}(?=\])', " ", json.dumps(report, indent=1)).replace('[ "', '["').replace('" ]', '"]')
    )


if __name__ == "__main__":
    main()
