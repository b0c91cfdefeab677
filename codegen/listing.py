"""What a spec becomes: the explicit spec for `cubeloom expand`, and the Tile IR for `cubeloom explain --ir`."""

from .emit.layout import laid_out
from .errors import CubeloomError, suggest
from .lower import lower
from .parse import Syntax
from .passes import LOWERED, passes_for, run_passes
from .project import Source
from .targets import find_target
from .tile.dump import dump


def expanded(source: Source) -> str:
    lines = Syntax(source.folder / "spec.py").lines
    for span, text in sorted(source.family.expansions, key=lambda each: -each[0].start):
        lines[span.start : span.stop] = laid_out(text).split("\n") if text else []
    return "\n".join(lines).rstrip() + "\n"


def listing(source: Source, name: str, target: str, after: str, kernel: str | None) -> str:
    """`name` is that of an operator, or of the family for all of its kernels."""
    passes = [LOWERED, *(each.__name__ for each in passes_for(find_target(target)))]
    if (after := after or passes[-1]) not in passes:
        raise CubeloomError(f"--ir: {target} has no pass `{after}`; in order, it has {', '.join(passes)}")
    operators = [each for each in source.family.operators if name in each.names] or source.family.operators
    called = {call.kernel for operator in operators for call in operator.calls(find_target(target).refines or target)}
    plans = {plan.kernel.name: plan for plan in source.plans_for(target) if plan.kernel in called}
    if kernel and kernel not in plans:
        raise CubeloomError(f"--kernel: on {target}, `{name}` runs no kernel `{kernel}`{suggest(kernel, plans)}")
    return "\n\n".join(
        f"== {plan.kernel.name} on {target}, after {after}\n{dump(dict(run_passes(lower(plan), plan.target))[after])}"
        for plan in ([plans[kernel]] if kernel else plans.values())
    )
