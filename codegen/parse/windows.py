"""Finds the results that one kernel writes within a window, and another reads beyond it."""

from collections.abc import Hashable
from itertools import product

from ..errors import SpecError
from ..graph import UNIT, Axis, Call, Family, Kernel, Param, Role, Value, calls_in, cone, ops, sources_of
from ..graph.moving import saturated, values_outside
from ..targets import TARGETS


def read_beyond_window(family: Family) -> set[Param]:
    """They must be filled before the first kernel runs. The others are left as they are allocated."""
    found = set()
    for operator, target in product(family.operators + family.internal, TARGETS):
        steps = operator.steps(target)
        shown = {each for name in (*operator.results, *operator.gradients.values()) for each in sources_of(name, steps)}
        taken = [(call, formal, sources_of(name, steps)) for call in calls_in(steps) for formal, name in call.passed]
        for writer in calls_in(steps):
            for result, name in (pair for pair in writer.made if pair[0].role is Role.OUT):
                beyond = [_reads_beyond(writer, result, call, formal) for call, formal, names in taken if name in names]
                if any(beyond) or (name in shown and writer.kernel.narrowed(result)):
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


def _reads_beyond(writer: Call, result: Param, reader: Call, formal: Param) -> bool:
    windows = writer.kernel.windows
    narrowed = writer.kernel.narrowed(result)
    if reader.kernel.ranks and result.axes[-1].ragged and not narrowed:
        return formal.name == "x"  # `among` may reach past a sequence's end
    seen = reader.kernel.walked_by_tensor(formal)
    differing = [axis for axis in narrowed if axis not in seen or _bounds(reader, axis) != _bounds(writer, axis)]
    selects = any(value.op is ops.WHERE for value in reader.kernel.values)
    moving = [axis for axis, window in windows.items() if window.first.axes or window.end.axes]
    for axis in (axis for axis in differing if axis in moving and not selects):
        raise SpecError(
            reader.where,
            f"how far `{writer.kernel.name}` writes along `{axis.name}` depends on the size of its blocks: "
            f"give `{reader.kernel.name}` the same window, or select by `where` what it takes of `{formal.name}`",
        )
    return bool(differing)


def _bounds(call: Call, axis: Axis) -> tuple[int, ...] | None:
    """Equal for the windows of two calls if they are made from the same arguments in the same way, and as limited."""
    kernel = call.kernel
    limit = (kernel.limits[axis],) if axis in kernel.limits else ()
    if kernel.ranks:
        is_ranked = axis == kernel.inputs[0].axes[-1]
        return (_mark(ops.CONSTANT), _mark(ops.TENSOR, read=((call.arguments[1], None),))) if is_ranked else None
    if not (window := kernel.windows.get(axis)):
        return limit or None
    given = {formal.name: term for formal, term in zip(kernel.inputs, call.arguments, strict=True)}
    roots, marks = list(filter(None, [window.first, window.end, window.inside])), dict[Value, int]()
    for value in cone(roots):
        read = [(given[param.name], param.part_name) for param in value.params]
        tested = [given[name] for name, _ in value.when]
        marks[value] = _mark(value.op, value.number, value.axis, (*read, *tested, *map(marks.__getitem__, value.args)))
    return *map(marks.__getitem__, roots), *limit


def _mark(op: ops.Op, number: float = 0.0, axis: Axis = UNIT, read: tuple[Hashable, ...] = ()) -> int:
    return hash((op, number.hex(), axis, read))
