"""An operator's forward or backward: its steps in branches, with what is filled in and freed between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ..graph import Axis, Call, Family, Operator, Param, Role, Step, calls_in, first_ragged, sources_of
from ..graph.terms import NONE, Given, Literal, Name, Some, Term, holding, joined, opposite
from .unwritten import Allocation, Packed, allocation, has_tail


@dataclass(frozen=True)
class OnTarget(Term):
    target: str


@dataclass(frozen=True)
class IsNot(Term):
    name: str
    other: str


@dataclass(frozen=True)
class Fill:
    name: str
    number: float
    test: Term | None
    packed: Axis | None = None  # if only the rows after the last sequence are filled
    row: tuple[Axis, ...] = ()


@dataclass(frozen=True)
class Chunks:
    """A loop. A result that nothing uses after it is made for each chunk, and the others are filled in part by part."""

    axis: Axis
    kept: dict[str, Allocation]
    passing: list[tuple[int, list[Axis]]]  # for each position: the bytes of an element, and the other axes
    cut: dict[str, tuple[int, int]]  # the dimensions of the sequences and the axis, counted from the end


@dataclass
class Branch:
    """Steps that run together."""

    test: Term | None
    steps: list[Step]
    is_else: bool = False
    chunks: Chunks | None = None
    fills: dict[int, list[Fill]] = field(default_factory=dict)  # after a step, by its position
    freed: dict[int, list[str]] = field(default_factory=dict)  # the same, or past the last step: after the branch


@dataclass(frozen=True)
class Body:
    spare: list[Axis]  # their sizes follow from the device's cores
    unset: list[str]  # names that some branch computes, and that are used whether it has run or not
    branches: list[Branch]
    tails: list[Fill]
    results: list[Param]


def body(
    family: Family,
    operator: Operator,
    by_target: Mapping[str, list[Step]],
    results: Sequence[str],
    shown: Sequence[str],
) -> Body:
    """Of the `results`, those that are `shown` reach the caller."""
    steps = [step for each in by_target.values() for step in each]
    calls, reaching = calls_in(steps), {source for name in shown for source in sources_of(name, steps)}
    used = {*results, *(name for call in calls for formal, name in call.passed if formal.optional)}
    conditional = dict.fromkeys(
        name for step in steps if step.when for name in step.results if operator.exists.get(name)
    )
    unset = [name for name in conditional if name in used - operator.empty_unless.keys()]
    branches = _branches(
        {target: [s for s in each if isinstance(s, Call) or s.source] for target, each in by_target.items()}
    )
    lasting = {*results, *(name for step in steps if not step.chunks for name in step.uses)}
    for branch in branches:
        branch.chunks = _chunks(family, operator, calls_in(branch.steps), lasting) if branch.steps[0].chunks else None
        branch.fills = {at: _left_out(step, reaching) for at, step in enumerate(branch.steps) if isinstance(step, Call)}
    made = ({name for step in each if not step.chunks for name in step.results} for each in by_target.values())
    _free_early(branches, {name for name in set.intersection(*made) - {*results} if operator.exists.get(name) == ()})
    spare = list(dict.fromkeys(axis for call in calls for axis in call.kernel.spare_axes))
    return Body(spare, unset, branches, _tails(operator, steps, shown), [operator.types[name] for name in results])


def _branches(by_target: Mapping[str, list[Step]]) -> list[Branch]:
    """The steps that all targets start with, those of each target, and those that all end with."""
    own, head, tail = {target: list(steps) for target, steps in by_target.items()}, list[Step](), list[Step]()
    same_loops = len({tuple(step for step in steps if step.chunks) for steps in own.values()}) == 1

    def take(end: int) -> Step | None:
        ends = {steps[end] if steps else None for steps in own.values()}
        if len(ends) > 1 or not (step := ends.pop()) or (step.chunks and not same_loops):
            return None
        for steps in own.values():
            steps.pop(end)
        return step

    while step := take(0):
        head.append(step)
    while step := take(-1):
        tail.insert(0, step)
    branches: list[Branch] = []
    for target, part in (("", head), *own.items(), ("", tail)):
        for (when, _), run in groupby(part, lambda step: (step.when, step.chunks)):
            guard = (OnTarget(target), *when) if target else when
            branch, before = Branch(joined(guard) if guard else None, list(run)), branches[-1] if branches else None
            if before and before.test and branch.test and not before.is_else:
                branch.is_else = branch.test == opposite(before.test) or {before.test, branch.test} == set(
                    map(OnTarget, own)
                )
            branches.append(branch)
    return branches


def _free_early(branches: Sequence[Branch], intermediates: set[str]) -> None:
    """Let go of each after its last use, so that later kernels' results can take its memory."""
    last = {
        name: (number, position)
        for number, branch in enumerate(branches)
        for position, step in enumerate(branch.steps)
        for name in (*step.uses, *step.results)
        if name in intermediates
    }
    for name, (number, position) in last.items():
        if branches[number].test or branches[number].chunks:
            number += any(each.is_else for each in branches[number + 1 : number + 2])
            position = len(branches[number].steps)
        later = [
            *branches[number].steps[position + 1 :],
            *(step for each in branches[number + 1 :] for step in each.steps),
        ]
        if calls_in(later):
            branches[number].freed.setdefault(position, []).append(name)


def _chunks(family: Family, operator: Operator, calls: Sequence[Call], lasting: set[str]) -> Chunks:
    axis = calls[0].chunks
    assert axis
    made = {name: (call.kernel, result) for call in calls for result, name in call.made}
    kept = {
        name: allocation(family, *pair) for name, pair in made.items() if name in lasting or axis not in pair[1].axes
    }
    passing = {name: result for name, (_, result) in made.items() if name not in kept}
    # Counted from the end, since a caller's packed tensor has no axis of sequences.
    types = {name: operator.types[name] for call in calls for _, name in call.passed} | {
        name: made[name][1] for name in made
    }
    cut = {
        name: (param.axes.index(axis.ragged) - len(param.axes), param.axes.index(axis) - len(param.axes))
        for name, param in types.items()
        if axis in param.axes and name not in passing
    }
    costs = [(each.dtype.widest, [a for a in each.axes if a not in (axis, axis.ragged)]) for each in passing.values()]
    return Chunks(axis, kept, costs, cut)


def _left_out(call: Call, reaching: set[str]) -> list[Fill]:
    """For the results that reach a caller, and that this call's switches may leave unwritten."""
    passed = {formal.name: (formal, given) for formal, given in zip(call.kernel.inputs, call.arguments, strict=True)}
    found = []
    for result, name in (pair for pair in call.made if pair[1] in reaching and not pair[0].on_demand):
        needs = [(*passed[switch], holds) for switch, holds in call.kernel.written_when(result)[0]]
        fixed = [
            (given not in (NONE, Literal(False))) == holds for _, given, holds in needs if isinstance(given, Literal)
        ]
        unmet = [
            holding(Given(given.name) if formal.optional else given, not holds)
            for formal, given, holds in needs
            if isinstance(given, Name)
        ]
        if unmet or not all(fixed):
            found.append(
                Fill(name, result.fill, None if not all(fixed) else unmet[0] if len(unmet) == 1 else Some(tuple(unmet)))
            )
    return found


def _tails(operator: Operator, steps: Sequence[Step], shown: Sequence[str]) -> list[Fill]:
    """The same for the rows after the last packed sequence. Host code gives an internal operator none."""
    bounded = [param.detail for param in operator.params if param.role in (Role.STARTS, Role.ENDS)]
    found = []
    for name in shown if not operator.internal else ():
        sources, axes = sources_of(name, steps), operator.types[name].axes
        made = [
            result
            for call in calls_in(steps)
            for result, each in call.made
            if each in sources and has_tail(call.kernel, result)
        ]
        if made and (packed := first_ragged(axes)) and packed in bounded:
            own = (IsNot(name, each) for each in sources if each in operator.given)
            row = axes[[axis.original for axis in axes].index(packed) + 1 :]
            found.append(
                Fill(
                    name, made[0].fill, joined((Packed(packed, "has_tail"), *operator.exists[name], *own)), packed, row
                )
            )
    return found
