"""The calls that `check` makes of an operator at one shape."""

from dataclasses import dataclass, replace
from itertools import product

import torch

from ..graph import Operator
from .cases import Case, Inputs, leaves, make_cotangents, operator_inputs, without_repeats
from .hard import HARDSHIPS, Hardship
from .sequences import forms, uneven_call
from .subject import Subject

CORES = (1, 16)  # with the second, a small case has a few for each task


@dataclass(frozen=True)
class Probe:
    everything: bool = False  # give every optional tensor and turn every switch on
    cores: int = 0  # to plan for, if not the device's own
    form: str = ""  # of the sequences, unless they are padded
    hard: str = ""  # what the inputs have, unless they are random
    every_gradient: bool = False  # fail if the backward says nothing of an input

    def hardship(self, subject: Subject, operator: Operator) -> Hardship:
        """A kind of the reference's own starts from random inputs."""
        usual = self.hard and self.hard not in subject.hardships(operator)
        return HARDSHIPS[self.hard] if usual else Hardship()

    def __str__(self) -> str:
        traits = [
            *[f"{self.form} sequences"] * bool(self.form),
            *[self.hard] * bool(self.hard),
            *["every option"] * self.everything,
            *["spare cores"] * (self.cores > 1),
        ]
        return ", ".join(traits)


def plain_probes(operator: Operator, case: Case) -> list[Probe]:
    """With the operator's defaults, with everything given, and with and without spare cores: where those differ."""
    options = [p for p in operator.params if p.is_switch and not (p.is_layout or p.describes_axis)]
    switched = any(not operator.defaults.get(param.name) for param in options)
    unknown = {axis.extent for call in operator.calls() for axis in call.kernel.spare_axes}
    sizes = {name: size for name, size in case.extents.items() if name not in unknown}
    spares = any(call.kernel.spare_axes and call.may_run(sizes) for call in operator.calls())
    settings = sorted({case.everything, case.everything or switched})
    return [Probe(*each) for each in product(settings, CORES if spares else [0])]


def uneven_probes(subject: Subject, operator: Operator, case: Case) -> list[Probe]:
    """Made from the fullest call that the reference's `PREPARE` does not pack or page by itself."""
    plain, bounds = plain_probes(operator, case), [p.name for p in operator.params if p.describes_axis]
    for everything in sorted({probe.everything for probe in plain if bounds}, reverse=True):
        call = subject.inputs(operator, replace(case, everything=everything), "cpu", checking=True)
        if all(call.get(name) is None for name in bounds):
            return [
                replace(each, form=form)
                for form, each in product(forms(operator), plain)
                if each.everything == everything
            ]
    return []


def hard_probes(subject: Subject, operator: Operator, case: Case) -> list[Probe]:
    """They run the kernels that the plain ones have compiled. An option can change a whole backward."""
    plain, own = plain_probes(operator, case), subject.hardships(operator)
    kinds = [kind for kind in {**HARDSHIPS, **own} if own.get(kind, True)]
    return [replace(probe, hard=kind) for kind, probe in product(kinds, plain if operator.cotangents else plain[-1:])]


def all_probes(subject: Subject, operator: Operator, case: Case) -> list[Probe]:
    """The first is the operator's usual call."""
    plain = [replace(probe, every_gradient=True) for probe in plain_probes(operator, case)]
    return [*plain, *uneven_probes(subject, operator, case), *hard_probes(subject, operator, case)]


def draw(
    subject: Subject, operator: Operator, case: Case, probe: Probe, device: str
) -> tuple[Inputs, list[torch.Tensor]]:
    """The arguments and the gradients of the results."""
    case = replace(case, everything=probe.everything)
    spread, prepare = subject.spread(), subject.preparation(operator)
    if probe.form:
        inputs, cotangents = uneven_call(operator, case, probe.form, device, spread, prepare)
        inputs |= {
            name: without_repeats(inputs[name]) for name in operator.destinations() if inputs.get(name) is not None
        }
    else:
        own, hardship = subject.hardships(operator).get(probe.hard), probe.hardship(subject, operator)
        inputs = operator_inputs(operator, case, device, True, spread, prepare, hardship.apply)
        cotangents = [each * hardship.gradients for each in make_cotangents(operator, case, device, checking=True)]
        if own:
            with torch.no_grad():
                inputs = own(inputs)
    for tensor in leaves(operator, inputs).values():
        tensor.requires_grad_()
    return inputs, cotangents
