"""Compares an operator, forward and backward, with its float64 reference."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from ...simulator import Fault, Race
from ..errors import CubeloomError, raised_at
from ..graph import Operator, switch_test
from ..graph.terms import holding
from .blame import blamer
from .cases import Case, Inputs, alike, forward_backward, leaves, with_own_states
from .compare import is_rounded, relative_error, share_unequal, where_wrong
from .probes import Probe, draw, plain_probes
from .subject import Subject

# For the norm of the error over the norm of the reference: a few roundings of the narrowest type in the call.
TOLERANCE = {"bf16": 1e-2, "f16": 2e-3, "f32": 2e-5}
_NAMES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "f32", torch.float64: "f32"}
DISTURBANCES = 3  # the most that are tried for a hard call; one may happen to leave a small result as it is
MOST_TOLERANCES = 10  # however sensitive a result is to its inputs: a kernel gets them exactly
CANCELLED = 1e-13  # what is left of a sum that cancels, in float64
FEW = 32  # elements, whose norm can be small by chance
DRAWS = 16  # the most over which such a result is judged
Results = dict[str, torch.Tensor]


@dataclass
class Outcome:
    tolerance: float
    errors: dict[str, float] = field(default_factory=dict)  # the worst on random inputs, by result and gradient
    hard: dict[str, dict[str, tuple[float, float]]] = field(default_factory=dict)  # by call: each error and its bound
    calls: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def check(
    subject: Subject,
    operator: Operator,
    case: Case,
    device: str = "cpu",
    reference_on: str = "",
    probes: Sequence[Probe] | None = None,
) -> Outcome:
    """By default on padded, random inputs. A result that is wrong in several calls is reported for the first."""
    case = alike(subject.family, case)
    floats = [case.choice(param.dtype) for param in operator.types.values() if param.dtype.kind == "float"]
    outcome, reported = Outcome(max(map(TOLERANCE.__getitem__, floats or ["f32"]))), set()
    norms: dict[str, float] = {}
    for probe in plain_probes(operator, case) if probes is None else probes:
        call = draw(subject, operator, case, probe, reference_on or device)
        outcome.calls.append(str(probe) or "defaults")
        comparison = _Comparison(subject, operator, case, probe, *call, outcome, norms)
        for name, problem in comparison.problems(device, reference_on or device):
            if name not in reported:
                reported.add(name)
                outcome.failures.append(f"with {probe}, {name} {problem}" if str(probe) else f"{name} {problem}")
    return outcome


@dataclass
class _Comparison:
    """Of one call."""

    subject: Subject
    operator: Operator
    case: Case
    probe: Probe
    inputs: Inputs
    cotangents: list[torch.Tensor]
    outcome: Outcome
    norms: dict[str, float]  # of the true results in the first call that had them
    disturbed: list[Results] = field(default_factory=list)

    def _actual(self, device: str, back_to: str) -> Results:
        placed = {
            name: _each(_moved, value, device) for name, value in with_own_states(self.operator, self.inputs).items()
        }
        with self.subject.with_device(cores=self.probe.cores) if self.probe.cores else nullcontext():
            seeds = _each(_moved, self.cotangents, device)
            results = forward_backward(self.operator, self.subject.operator(self.operator), placed, seeds)
        return {name: tensor.to(back_to) for name, tensor in results.items()}

    def _wide(self, inputs: Inputs) -> Inputs:
        wide = {name: widened(value) for name, value in with_own_states(self.operator, inputs).items()}
        return wide | {
            each.name: wide[each.name].double() for each in self.operator.updated if each.dtype.kind == "float"
        }

    def _reference(self, inputs: Inputs, cotangents: Sequence[torch.Tensor]) -> Results:
        reference = self.subject.reference(self.operator)
        try:
            return forward_backward(self.operator, reference, self._wide(inputs), cotangents)
        except Exception as error:  # the author's own code
            where = raised_at(error, self.subject.source.folder / "reference.py")
            advice = f"If {self.probe.hard or 'random arguments'} do not suit it, add a "
            advice += "`HARD` there" if self.probe.hard else "`PREPARE` there"
            if self.probe.form:
                advice = f"The operator takes {self.probe.form} sequences, so its reference must take them too"
            raise CubeloomError(
                f"{where}: the reference of `{self.operator.name}` raised {type(error).__name__}: {error}\n{advice}"
            ) from None

    def problems(self, device: str, reference_on: str) -> Iterator[tuple[str, str]]:
        """The name of each thing that is wrong, and the rest of a sentence about it."""
        operator = self.operator
        for name, end in operator.omitted.items() if self.probe.every_gradient else ():
            yield f"d{name}", f"is missing: return it at {end}, or write `{name}: None` there if it has none"
        try:
            actual = self._actual(device, reference_on)
        except Fault as fault:
            fault.problem += f" (with {self.probe})" * bool(str(self.probe))
            if isinstance(fault, Race) and operator.destinations():
                fault.problem += ". If random indices make tasks share a slot, draw others in the reference's `PREPARE`"
            raise
        except (ValueError, TypeError) as refusal:
            yield f"`{operator.name}`", f"raised {type(refusal).__name__}: {refusal}"
            return
        expected = self._reference(self.inputs, self.cotangents)
        if len(expected) != len(actual):
            raise CubeloomError(f"`{operator.name}` and its reference return different numbers of results")
        machine = self.subject.module(self.subject.family.name).device_of(torch.empty(0, device=device))
        call, cores = (self._wide(self.inputs), self.cotangents), self.probe.cores or machine.cores
        blame = blamer(self.subject, operator, self.case, call, machine.target, cores)
        for name in self._written(actual):
            if self.probe.hard:
                if self._out_of_range(name, actual, expected):
                    continue
                error, allowed = self._with_allowance(name, actual[name], expected)
                self.outcome.hard.setdefault(str(self.probe), {})[name] = error, allowed
            else:
                least = self._norm_of_cancelled(name, expected)
                error, allowed = relative_error(actual[name], expected[name], least), self.outcome.tolerance
                if allowed < error < math.inf and actual[name].numel() < FEW:
                    error = self._over_more_draws(name, actual[name], expected[name], device, reference_on)
                self.outcome.errors[name] = max(error, self.outcome.errors.get(name, 0.0))
                self.norms.setdefault(name, _norm(expected[name]))
            if error > allowed:
                place = where_wrong(actual[name], expected[name], allowed)
                scale = self._least_norm(name) if self.probe.hard else 1e-30
                cause = blame(name, partial(relative_error, expected=expected[name], scale=scale), allowed)
                if not self.probe.hard and expected[name].isnan().any():
                    cause = "On these random inputs the maths gives NaN: draw others in the reference's `PREPARE`"
                yield name, f"is off by {error:.1e} (allowed: {allowed:.1e}): {place}. {cause}"

    def _over_more_draws(self, name: str, ours: torch.Tensor, true: torch.Tensor, device: str, back_to: str) -> float:
        """The error of a small result, joined with those of other random inputs until it passes."""
        error = math.inf
        for seed in range(self.case.seed + 1, self.case.seed + DRAWS):
            inputs, cotangents = draw(self.subject, self.operator, replace(self.case, seed=seed), self.probe, back_to)
            other = replace(self, inputs=inputs, cotangents=cotangents)
            ours = torch.cat([ours.flatten(), other._actual(device, back_to)[name].flatten()])
            true = torch.cat([true.flatten(), other._reference(inputs, cotangents)[name].flatten()])
            error = relative_error(ours, true)
            if not 1 < error / self.outcome.tolerance < MOST_TOLERANCES:
                break
        return error

    def _written(self, results: Results) -> list[str]:
        operator, given = self.operator, self.operator.defaults | self.inputs
        on = {p: given[p.name] is not None and given[p.name] is not False for p in operator.params if p.is_switch}
        unmet = {holding(switch_test(param), not holds) for param, holds in on.items()}
        conditions = {name: operator.written[name] if name in operator.results else () for name in results}
        return [name for name, when in conditions.items() if when is not None and unmet.isdisjoint(when)]

    def _out_of_range(self, name: str, actual: Results, expected: Results) -> bool:
        """Whether its type cannot hold the true result. A loss scaler drops all gradients if one of them overflows."""
        gradients = [*leaves(self.operator, self.inputs)]
        together = gradients if name in gradients else [name]
        pairs = [(expected[each], expected[each].to(actual[each].dtype)) for each in together]
        return any(bool((true.isnan() | (held.isinf() & true.isfinite())).any()) for true, held in pairs)

    def _norm_of_cancelled(self, name: str, expected: Results) -> float:
        """A derived gradient may be a sum that cancels exactly, as that of a bias before a softmax is.

        The rounding of its terms is then judged against the largest gradient of the call.
        """
        if not self.operator.derives_backward or name in self.operator.returned:
            return 1e-30
        gradients = [*self.cotangents, *(expected[each] for each in leaves(self.operator, self.inputs))]
        largest = max(map(_norm, gradients))
        return largest if _norm(expected[name]) < CANCELLED * largest else 1e-30

    def _least_norm(self, name: str) -> float:
        """A result may vanish, and leave only the rounding of its terms."""
        hardship = self.probe.hardship(self.subject, self.operator)
        usual = self.norms.get(name, 0.0) * (1 if name in self.operator.returned else hardship.gradients)
        return max(hardship.negligible * usual / self.outcome.tolerance, 1e-30)

    def _with_allowance(self, name: str, actual: torch.Tensor, true: Results) -> tuple[float, float]:
        """The error and its bound: the tolerance, plus what rounding the true result and the inputs would cause."""
        floating, tolerance = is_rounded(actual), self.outcome.tolerance
        expected, scale = true[name], max(self._least_norm(name), self._norm_of_cancelled(name, true))
        measure = partial(relative_error, scale=scale) if floating else share_unequal
        error, rounding = measure(actual, expected), measure(expected.to(actual.dtype), expected)
        least, most = (tolerance, MOST_TOLERANCES * tolerance) if floating else (0.0, 1.0)
        allowed = least
        for number in range(DISTURBANCES):
            if error <= rounding + allowed or allowed == most:
                break
            if number == len(self.disturbed):
                torch.manual_seed(number)
                inputs = {each: _each(_disturbed, value) for each, value in self.inputs.items()}
                self.disturbed.append(self._reference(inputs, _each(_disturbed, self.cotangents)))
            if math.isfinite(change := measure(self.disturbed[number][name], expected)):
                allowed = min(max(allowed, least + change), most)
        return error, rounding + allowed


def _each(function: Callable[..., torch.Tensor], value: Any, *arguments: Any) -> Any:
    """An argument with its tensors changed."""
    if isinstance(value, list):
        return [_each(function, each, *arguments) for each in value]
    return function(value, *arguments) if torch.is_tensor(value) else value


def _norm(tensor: torch.Tensor) -> float:
    return float(tensor.detach().double().nan_to_num(0, 0, 0).norm())


def _moved(tensor: torch.Tensor, device: str) -> torch.Tensor:
    return tensor.detach().to(device).requires_grad_(tensor.requires_grad)


def _disturbed(tensor: torch.Tensor) -> torch.Tensor:
    """With each element off by the tolerance of its own type, at random."""
    if not tensor.is_floating_point():
        return tensor
    factors = 1 + TOLERANCE[_NAMES[tensor.dtype]] * torch.randn_like(tensor, dtype=torch.float64)
    return (tensor.detach() * factors).to(tensor.dtype).requires_grad_(tensor.requires_grad)


def widened(value: Any) -> Any:
    """An input as the reference takes it: in float64 if it has a gradient."""
    return _each(lambda tensor: tensor.detach().double().requires_grad_() if tensor.requires_grad else tensor, value)
