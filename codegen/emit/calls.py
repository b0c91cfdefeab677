"""An operator's calls of its kernels, as the lines of its forward or backward."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from ..axes import Axis
from ..ir import BYTES, TARGETS, Call, Condition, Family, Operator, Param, Role, Target
from . import names, unwritten


@dataclass
class CallCode:
    assigned: str
    kernel: str
    arguments: list[str]  # after the device
    bypass: str = ""
    atomic: bool = False  # whether it adds to a `Sum`
    fills: list[tuple[str, str]] = field(default_factory=list)  # statements that follow it, each with its test
    freed: list[str] = field(default_factory=list)  # what nothing needs after it


@dataclass(frozen=True)
class Branch:
    """Calls that run together."""

    opening: str  # the `if` or `else`, if there is one
    calls: list[CallCode]
    loop: str = ""  # the arguments of `token_chunks`, if they run chunk by chunk
    kept: dict[str, str] = field(default_factory=dict)  # how to allocate the results that outlast such a loop


@dataclass(frozen=True)
class Body:
    spare: dict[str, str]  # the sizes that follow from the device's cores
    unset: list[str]  # names that some branch computes, and that are used whether it has run or not
    branches: list[Branch]
    fills: list[tuple[str, str]]
    returned: list[str]


def test(operator: Operator, switch: str, holds: bool) -> str:
    if switch in operator.types:
        return unwritten.switch_test(operator.types[switch], switch, holds)
    return "not " * (not holds) + switch


def all_hold(operator: Operator, when: Condition) -> str:
    return " and ".join(test(operator, switch, holds) for switch, holds in when)


def body(
    family: Family, operator: Operator, by_target: Mapping[Target, list[Call]], results: Sequence[str], shown: list[str]
) -> Body:
    """Of the `results`, those that are `shown` reach the caller."""
    calls = [call for target in TARGETS for call in by_target[target]]
    pairs = (pair for call in calls for pair in zip(call.arguments, call.kernel.inputs, strict=True))
    used = {*results, *(name for name, formal in pairs if formal.optional)} - operator.empty_unless.keys()
    computed = {name: result for call in calls for name, result in zip(call.results, call.kernel.results, strict=True)}
    lasting = {*results, *(name for call in calls if not call.chunks for name in call.uses)}
    runs = _runs(operator, by_target)
    branches = [
        _chunked(family, operator, opening, run, computed, lasting)
        if run[0].chunks
        else Branch(opening, list(map(_plain, run)))
        for opening, run in runs
    ]
    for (_, run), branch in zip(runs, branches, strict=True):
        for call, code in zip(run, branch.calls, strict=True):
            code.fills = unwritten.after_call(call, calls, shown)
    _free_early(runs, branches, results)
    returned = [
        f"{name} if {test(operator, switch, True)} else device.empty((0,), {names.torch_type(computed[name].dtype)})"
        if (switch := operator.empty_unless.get(name))
        else name
        for name in results
    ]
    branched = {name for call in calls if call.when for name in call.results}
    unset = [name for name in computed if name in used & branched and operator.exists.get(name)]
    spare = {axis.extent: _spare(axis) for call in calls for axis in call.kernel.spare_axes}
    return Body(spare, unset, branches, unwritten.tails(operator, calls, shown), returned)


def _spare(axis: Axis) -> str:
    counts = (f"{names.packing(each)}.rows * " * bool(each.ragged) + names.size([each]) for each in axis.spare)
    return f"device.cores_for_each({' * '.join(counts)}, {axis.at_most})"


def _arguments(call: Call, texts: Sequence[str]) -> list[str]:
    tests = dict(call.tests)
    return [
        f"{text} if {tests[position]} else None" if position in tests else text for position, text in enumerate(texts)
    ]


def _free_early(runs: Sequence[tuple[str, list[Call]]], branches: Sequence[Branch], results: Sequence[str]) -> None:
    """Let go of an intermediate after its last use, so that later kernels' results can take its memory."""
    calls = [call for _, run in runs for call in run]
    codes = [code for branch in branches for code in branch.calls]
    always = [call for opening, run in runs for call in run if not opening and not call.chunks]
    for name in dict.fromkeys(name for call in always for name in call.results if name not in (*results, "_")):
        last = max(position for position, call in enumerate(calls) if name in (*call.uses, *call.results))
        if calls[last] in always and last < len(calls) - 1:
            codes[last].freed.append(name)


def _plain(call: Call) -> CallCode:
    bypass = f" if {call.bypass.test} else ({', '.join(call.bypass.results)})" if call.bypass else ""
    arguments = ["problem", *_arguments(call, call.arguments)]
    return CallCode(", ".join(call.results), call.kernel.name, arguments, bypass, _adds(call))


def _adds(call: Call) -> bool:
    return any(result.role is Role.SUM for result in call.kernel.results)


def _chunked(
    family: Family, operator: Operator, opening: str, run: list[Call], computed: Mapping[str, Param], lasting: set[str]
) -> Branch:
    """A result that nothing uses after the loop is made for each chunk. The others are filled in piece by piece."""
    axis = run[0].chunks
    assert axis
    made = {name: call.kernel for call in run for name in call.results}
    kept = [name for name in made if name in lasting or axis not in computed[name].axes]
    passing = [name for name in made if name not in kept]

    def piece(name: str) -> str:
        param = computed.get(name) or operator.types.get(name)
        if not param or axis not in param.axes or name in passing:
            return name
        # Counted from the end, since a caller's packed tensor has no axis of sequences.
        rows, positions = (param.axes.index(each) - len(param.axes) for each in (axis.ragged, axis))
        return f"piece.of({name}, {rows}, {positions})"

    calls = []
    for call in run:
        given = [
            f"{formal.name}={piece(name)}"
            for name, formal in zip(call.results, call.kernel.results, strict=True)
            if name in kept
        ]
        assigned = ", ".join(name if name in passing else "_" for name in call.results) * (
            len(given) < len(call.results)
        )
        arguments = _arguments(call, list(map(piece, call.arguments)))
        calls.append(CallCode(assigned, call.kernel.name, ["piece.problem", *arguments, *given], atomic=_adds(call)))
    cost = " + ".join(_bytes_for_each(computed[name], axis) for name in passing) or "0"
    return Branch(
        opening,
        calls,
        f"problem, {axis.extent!r}, {cost}",
        {name: unwritten.allocation(family, made[name], computed[name]) for name in kept},
    )


def _bytes_for_each(param: Param, axis: Axis) -> str:
    rest = [each for each in param.axes if each not in (axis, axis.ragged)]
    return f"{max(map(BYTES.__getitem__, param.dtype.choices))} * {names.size(rest)}"


def _runs(operator: Operator, calls: Mapping[Target, list[Call]]) -> list[tuple[str, list[Call]]]:
    """The calls that both targets start with, those of each target, and those that both end with."""
    ascend, cuda = (list(calls[target]) for target in TARGETS)
    loops = [[call for call in each if call.chunks] for each in (ascend, cuda)]
    head: list[Call] = []
    tail: list[Call] = []

    def shared(end: int) -> bool:
        return bool(ascend and cuda) and ascend[end] == cuda[end] and (not ascend[end].chunks or loops[0] == loops[1])

    while shared(0):
        head.append(ascend.pop(0))
        cuda.pop(0)
    while shared(-1):
        tail.insert(0, ascend.pop())
        cuda.pop()
    runs = []
    opposite = None  # of the last run's condition
    for target, part in (("", head), ("ascend", ascend), ("cuda", cuda), ("", tail)):
        for (when, _), run in groupby(part, lambda call: (call.when, call.chunks)):
            tests = [f'device.target == "{target}"'] * bool(target) + [all_hold(operator, when)] * bool(when)
            line = "else:" if tests == [opposite] else f"if {' and '.join(tests)}:" if tests else ""
            runs.append((line, list(run)))
            opposite = None
            if line != "else:" and bool(target) + len(when) == 1:
                opposite = test(operator, when[0][0], not when[0][1]) if when else 'device.target == "cuda"'
    return runs
