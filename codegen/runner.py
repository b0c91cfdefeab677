"""Where the trials of `check` and `bench` run. With `--device`, that is in a worker, and there is a report."""

import json
from argparse import Namespace
from collections.abc import Callable, Generator, Sequence
from datetime import datetime, timezone

from ..simulator import toolchain
from .doctor import installed
from .pool import cores, workers
from .project import write_files
from .trials.trial import Row, Trial, device_name
from .trials.worker import Stopped, Worker

REPORT_VERSION = 1
START_SECONDS = 300  # the least for loading torch and finding the device
FEW_OPERATORS = 2  # for these, starting workers takes longer than it saves


def device_of(options: Namespace) -> str:
    return str(options.device or ("cuda" if options.target == "cuda" else "cpu"))


class Runner:
    def __init__(self, options: Namespace) -> None:
        self.options, self.rows = options, list[Row]()
        self.device = device_of(options)
        self.hardware = ""  # the device's name, if it is a real one
        self._worker = Worker(max(options.time_limit, START_SECONDS)) if options.device else None

    def __enter__(self) -> "Runner":
        if self.device == "cpu":
            toolchain.require()
        elif self._worker:  # this process never opens the device
            self.hardware = self._worker.run(device_name, self.device)
        else:
            self.hardware = device_name(self.device)
        if self._worker:
            self._worker.seconds = self.options.time_limit
        return self

    def __exit__(self, *_: object) -> None:
        if self._worker:
            self._worker.stop()

    def attempt(self, function: Callable[[Trial], Row], trial: Trial) -> Row:
        try:
            return self._worker.run(function, trial) if self._worker else function(trial)
        except Stopped as stopped:
            return {"failures": [str(stopped)]}

    def attempt_all(self, function: Callable[[Trial], Row], trials: Sequence[Trial]) -> Generator[Row, None, None]:
        """In order. Virtual chips work side by side, unless the run is a guarded one."""
        few = len({trial.operator for trial in trials}) <= FEW_OPERATORS
        if self._worker or self.device != "cpu" or few or cores() == 1:
            yield from (self.attempt(function, trial) for trial in trials)
        else:
            with workers(len(trials)) as pool:
                yield from pool.map(function, trials)

    def record(self, row: Row) -> None:
        """The report is written again after each row, so a run that is cut short loses nothing."""
        self.rows.append(row)
        if self._worker:
            report = {
                "version": REPORT_VERSION,
                "command": self.options.command,
                "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "device": self.hardware or f"virtual {self.options.chip}",
                "installed": installed(),
                "results": self.rows,
            }
            write_files({self.options.report: json.dumps(report, indent=1) + "\n"})
