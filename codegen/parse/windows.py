"""Finds the results that one kernel writes within a window, and another reads beyond it."""

from itertools import product

from ..axes import Axis
from ..errors import SpecError
from ..ir import TARGETS, Call, Family, Kernel, Param, Role, Value, cone
from .moving import saturated, values_outside


def read_beyond_window(family: Family) -> set[Param]:
    """They must be filled before the first kernel runs. The others are left as they are allocated."""
    found = set()
    for operator, target in product(family.operators + family.internal, TARGETS):
        calls, shown = operator.calls(target), {*operator.results, *operator.gradients.values()}
        for position, writer in enumerate(calls):
            for name, result in zip(writer.results, writer.kernel.results, strict=True):
                spellings, readers = _readers(name, calls[position + 1 :])
                returned = spellings & shown and writer.kernel.windows.keys() & result.axes
                if result.role is Role.OUT and any(
                    [returned, *(_reads_beyond(writer, result, *each) for each in readers)]
                ):
                    _check_fill(writer.kernel, result)
                    found.add(result)
    return found


def _check_fill(kernel: Kernel, result: Param) -> None:
    """Outside a window that moves, some positions are written and others are filled. Both must hold the same."""
    for window in (window for window in kernel.windows.values() if window.inside):
        known, fill = values_outside(kernel, window), saturated(result.fill)
        for store in (store for store in kernel.stores_to(result) if known.get(store.value, fill) != fill):
            raise SpecError(
                store.where,
                f"outside the window this is {known[store.value]}, but `{result.name}` is filled with {result.fill} "
                "there: select the same number, or state it as in `Out[f32[a, b], -inf]`",
            )


def _readers(name: str, calls: list[Call]) -> tuple[set[str], list[tuple[Call, Param]]]:
    """The names that a tensor has where calls are skipped, and the calls that take it, each with its parameter."""
    spellings, found = {name}, []
    for call in calls:
        pairs = zip(call.arguments, call.kernel.inputs, strict=True)
        found += [(call, formal) for given, formal in pairs if given in spellings]
        stand_ins = zip(call.results, call.bypass.results if call.bypass else (), strict=False)
        spellings |= {result for result, other in stand_ins if other in spellings}
    return spellings, found


def _reads_beyond(writer: Call, result: Param, reader: Call, formal: Param) -> bool:
    windows = writer.kernel.windows
    narrowed = [axis for axis in result.axes if axis in windows]
    if reader.kernel.ranks and result.axes[-1].ragged and not narrowed:
        return formal.name == "x"  # `among` may reach past a sequence's end
    differing = [axis for axis in narrowed if axis not in formal.axes or _bounds(reader, axis) != _bounds(writer, axis)]
    selects = any(value.op == "where" for value in reader.kernel.values())
    for axis in (axis for axis in differing if (windows[axis].first.axes or windows[axis].end.axes) and not selects):
        raise SpecError(
            reader.where,
            f"how far `{writer.kernel.name}` writes along `{axis.name}` depends on the size of its blocks: "
            f"give `{reader.kernel.name}` the same window, or select by `where` what it takes of `{formal.name}`",
        )
    return bool(differing)


def _bounds(call: Call, axis: Axis) -> tuple[int, ...] | None:
    """Equal for the windows of two calls if they are made from the same arguments in the same way."""
    kernel = call.kernel
    if kernel.ranks:
        is_ranked = axis == kernel.inputs[0].axes[-1]
        return (hash(("constant", 0.0)), hash(("tensor", (call.arguments[1], None)))) if is_ranked else None
    if not (window := kernel.windows.get(axis)):
        return None
    tests = dict(call.tests)
    given = {
        formal.name: f"{name} if {tests[position]}" if position in tests else name
        for position, (formal, name) in enumerate(zip(kernel.inputs, call.arguments, strict=True))
    }
    roots, marks = list(filter(None, [window.first, window.end, window.inside])), dict[Value, int]()
    for value in cone(roots):
        detail = value.detail
        if isinstance(detail, Param):
            detail = given[detail.name], detail.part_name
        elif value.op == "switch":
            detail = tuple((given[name], holds) for name, holds in detail)
        marks[value] = hash((value.op, detail, *map(marks.__getitem__, value.args)))
    return tuple(map(marks.__getitem__, roots))
