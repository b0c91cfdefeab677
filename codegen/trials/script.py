"""`cubeloom check --script`: a hand-written kernel's faults and modelled time."""

import sys
from contextlib import redirect_stdout
from itertools import groupby
from pathlib import Path
from typing import Any

from ... import simulator
from ...simulator import toolchain
from ...simulator.script import run_script
from ..errors import CubeloomError, raised_at


def check_script(path: Path, chip: str, backend: str, vector_cores: int) -> dict[str, Any]:
    """What the script prints goes to stderr. A fault counts even if the script catches it."""
    if not path.is_file():
        raise CubeloomError(f"--script: {path} is not a file")
    toolchain.require()
    failures = []
    with simulator.simulate(chip, backend, vector_cores=vector_cores) as run, redirect_stdout(sys.stderr):
        try:
            run_script(path)
        except simulator.Fault as fault:
            run.faults += [fault] * (fault not in run.faults)
        except SystemExit as ending:
            failures += [f"the script exited with {ending.code!r}"] * (ending.code not in (None, 0))
        except Exception as error:
            failures.append(f"{raised_at(error, path)}: {type(error).__name__}: {error}")
    failures[:0] = dict.fromkeys(f"{type(fault).__name__}: {fault}" for fault in run.faults)
    if not run.launches and not run.compiles and not failures:
        failures.append("the script launched no kernel")
    kernels = []
    for name, group in groupby(sorted(run.launches, key=lambda each: each.kernel), lambda each: each.kernel):
        launches = list(group)
        slowest, cycles = max(launches, key=lambda each: each.cycles), sum(each.cycles for each in launches)
        figures = {"cycles": cycles, "ms": cycles / run.chip.mhz / 1000, "pipes": slowest.pipes}
        kernels.append({"name": name, "launches": len(launches), **figures, "on_chip": slowest.on_chip})
    facts = {"script": str(path), "kind": "modelled", "device": run.chip.name, "backend": backend}
    return facts | {"kernels": kernels, "failures": failures, "warnings": list(map(str, run.warnings))}
