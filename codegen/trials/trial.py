"""One operator at one shape on one device: what `check` and `bench` do with it, in this process or in a worker."""

import importlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from ... import simulator
from ...simulator import toolchain
from ...simulator.chips import find_chip
from ..errors import CubeloomError, to_stderr
from ..graph import Operator
from . import bench
from .cases import Case
from .check import check
from .probes import all_probes, plain_probes
from .subject import Subject, load_subject

Row = dict[str, Any]


def device_name(device: str) -> str:
    """Of the first CUDA GPU or NPU."""
    try:
        importlib.import_module("torch_npu" if device == "npu" else "torch")
    except ImportError:
        raise CubeloomError("this needs an NPU, and torch_npu is not installed; see `cubeloom doctor`") from None
    if not (runtime := getattr(torch, device)).is_available():
        kind = "an NPU" if device == "npu" else "a CUDA GPU"
        raise CubeloomError(f"this needs {kind}, and torch sees none; see `cubeloom doctor`")
    return str(runtime.get_device_name())


@dataclass(frozen=True)
class Trial:
    """It names what it needs, since specs and kernels do not pickle."""

    folder: Path
    package: Path
    operator: str
    case: Case
    device: str  # "cpu" is the virtual chip, which the rest describes
    chip: str
    backend: str
    vector_cores: int = 2
    calls: Literal["usual", "plain", "all"] = "all"  # the plain ones are padded, and have random inputs

    def open(self) -> tuple[Subject, Operator]:
        if self.device != "cpu":
            device_name(self.device)
        subject = load_subject(self.folder, self.package)
        return subject, next(each for each in subject.family.operators if each.name == self.operator)


def checked(trial: Trial) -> Row:
    subject, operator = trial.open()
    probes = plain_probes(operator, trial.case) if trial.calls == "plain" else all_probes(subject, operator, trial.case)
    probes = probes[:1] if trial.calls == "usual" else probes
    try:
        if trial.device == "cpu":
            with simulator.simulate(trial.chip, trial.backend, vector_cores=trial.vector_cores, cores=1):
                outcome = check(subject, operator, trial.case, probes=probes)
        else:  # an NPU has no float64
            outcome = check(subject, operator, trial.case, trial.device, reference_on="cpu", probes=probes)
    except simulator.Fault as fault:
        return {"errors": {}, "failures": [subject.explained(fault, trial.case, trial.vector_cores)]}
    return asdict(outcome) | {"against": "reference" if subject.has_reference(operator) else "evaluator"}


def timed(trial: Trial) -> Row:
    subject, operator = trial.open()
    if trial.device == "cpu":
        return bench.model(subject, operator, trial.case, trial.chip, trial.backend)
    return bench.measure(subject, operator, trial.case, trial.device, to_stderr)


def modelled(trial: Trial) -> Row:
    """The model's times, to stand beside measured ones. Beside an NPU's, they are for that chip."""
    toolchain.require()
    chip = find_chip(device_name("npu")).name if trial.device == "npu" else trial.chip
    row = timed(replace(trial, device="cpu", chip=chip))
    times = {"forward": row["forward"]["ms"]}
    if "backward" in row:
        times["forward_backward"] = round(row["forward"]["ms"] + row["backward"]["ms"], 3)
    return {"device": chip, "backend": trial.backend, "ms": times}
