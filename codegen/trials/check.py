"""Compares an operator, forward and backward, with its float64 reference."""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import torch

from ..errors import CubeloomError, raised_at
from ..ir import TARGETS, Operator
from .cases import Case, forward_backward, make_cotangents
from .subject import Subject

# For the norm of the error over the norm of the reference: a few roundings of the narrowest type in the call.
TOLERANCE = {"bf16": 1e-2, "f16": 2e-3, "f32": 2e-5}
CORES = (1, 16)  # with the second, a small case has a few for each task


def relative_error(actual: torch.Tensor, expected: torch.Tensor, scale: float = 1e-30) -> float:
    """Infinite if shapes, integers or infinities differ, or anything is NaN. The expected norm is at least `scale`."""
    if actual.shape != expected.shape:
        return math.inf
    if not actual.is_floating_point():
        return 0.0 if bool((actual == expected).all()) else math.inf
    actual, expected = actual.detach().double(), expected.detach().double()
    agreed = expected.isinf() & (actual == expected)
    difference = (actual - expected).masked_fill_(agreed, 0).norm().item()
    if not math.isfinite(difference):
        return math.inf
    return difference and difference / max(expected.masked_fill(agreed, 0).norm().item(), scale)


@dataclass(frozen=True)
class Outcome:
    errors: dict[str, float]  # by result and gradient
    tolerance: float

    @property
    def failures(self) -> list[str]:
        return [
            f"{name} is off by {error:.1e} (allowed: {self.tolerance:.0e})"
            for name, error in self.errors.items()
            if error > self.tolerance
        ]


def check(subject: Subject, operator: Operator, case: Case, device: str = "cpu", reference_on: str = "") -> Outcome:
    """With the operator's defaults, with everything given, and with and without spare cores: where those differ."""
    switched = any(param.is_switch and not operator.defaults.get(param.name) for param in operator.params)
    spares = any(call.kernel.spare_axes for target in TARGETS for call in operator.calls(target))
    errors: dict[str, float] = {}
    for everything, cores in product(sorted({case.everything, case.everything or switched}), CORES if spares else [0]):
        with subject.with_cores(cores) if cores else nullcontext():
            found = _errors(subject, operator, replace(case, everything=everything), device, reference_on or device)
        errors |= {name: max(error, errors.get(name, 0.0)) for name, error in found.items()}
    floats = [case.choice(param.dtype) for param in operator.types.values() if param.dtype.kind == "float"]
    return Outcome(errors, max(map(TOLERANCE.__getitem__, floats)))


def _errors(subject: Subject, operator: Operator, case: Case, device: str, reference_on: str) -> dict[str, float]:
    inputs = subject.inputs(operator, case, reference_on, checking=True)
    cotangents = make_cotangents(operator, case, reference_on, checking=True)
    placed = {name: _moved(value, device) for name, value in inputs.items()}
    actual = forward_backward(operator, subject.operator(operator), placed, _moved(cotangents, device))
    exact = {name: widened(value) for name, value in inputs.items()}
    reference = subject.reference(operator)
    try:
        expected = forward_backward(operator, reference, exact, cotangents)
    except Exception as error:  # the author's own code
        where = raised_at(error, subject.source.folder / "reference.py")
        raise CubeloomError(
            f"{where}: the reference of `{operator.name}` raised "
            f"{type(error).__name__}: {error}\nIf random arguments do not suit it, add a `PREPARE` there"
        ) from None
    if len(expected) != len(actual):
        raise CubeloomError(f"`{operator.name}` and its reference return different numbers of results")
    given = operator.defaults | inputs
    switches = {
        p.name: given[p.name] is not None and given[p.name] is not False for p in operator.params if p.is_switch
    }
    conditions = {name: operator.written[name] if name in operator.results else () for name in actual}
    written = [name for name, when in conditions.items() if when is not None and set(when) <= switches.items()]
    return {name: relative_error(actual[name].to(reference_on), expected[name]) for name in written}


def _moved(value: Any, device: str) -> Any:
    if isinstance(value, list):
        return [_moved(each, device) for each in value]
    return value.detach().to(device).requires_grad_(value.requires_grad) if torch.is_tensor(value) else value


def widened(value: Any) -> Any:
    """An input as the reference takes it: in float64 if it has a gradient."""
    if isinstance(value, list):
        return list(map(widened, value))
    return value.detach().double().requires_grad_() if getattr(value, "requires_grad", False) else value
