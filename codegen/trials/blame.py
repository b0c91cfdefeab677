"""Says whether a wrong result comes from the spec's maths, from its roundings, or from the compiled kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch

from ..evaluator import evaluate
from ..graph import Operator
from .cases import Case, Inputs, forward_backward, with_own_states
from .subject import Subject

Measure = Callable[[torch.Tensor], float]  # the error of a result


def blamer(
    subject: Subject,
    operator: Operator,
    case: Case,
    call: tuple[Inputs, Sequence[torch.Tensor]],
    target: str,
    cores: int,
) -> Callable[[str, Measure, float], str]:
    """For one call in float64. The function that it returns takes a result's name, and the error that is allowed."""
    dtypes = {dtype.name: case.choice(dtype) for dtype in subject.family.dtypes}

    @cache
    def results(rounding: bool, wide: bool = False) -> Mapping[str, torch.Tensor]:
        chosen = dtypes | {each.name: "f32" for each in subject.family.dtypes if wide and "f32" in each.choices}
        spec = evaluate(subject.source.folder, target=target, cores=cores, dtypes=chosen, rounding=rounding)
        return forward_backward(operator, getattr(spec, operator.name), with_own_states(operator, call[0]), call[1])

    def blame(name: str, measure: Measure, allowed: float) -> str:
        if (exact := measure(results(False)[name])) > allowed:
            return f"The spec's maths is at fault, or the reference: evaluated in float64, it is off by {exact:.1e} too"
        if (rounded := measure(results(True)[name])) > allowed:
            if operator.maths and (wide := measure(results(True, True)[name])) > allowed:
                return f"The derived kernels are at fault, or f32 is too narrow: even in f32 they are {wide:.1e} off"
            return (
                f"The spec's maths is right, but the roundings that it and its schedule state put it {rounded:.1e} off"
            )
        return f"The compiled kernel is at fault, or f32 is too narrow: in float64, the spec is within {rounded:.1e}"

    return blame
