"""The axes along which an operator can run on each shard by itself, and give exactly what the whole call would."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from ..graph import Alias, Axis, Call, Family, Kernel, Operator, Param, Role, Step, Value, cone, elements, ops
from ..graph.terms import Given, SizeOf


class Kind(IntEnum):
    """What a tensor is, if it is computed from one shard."""

    EXACT = 0
    SUMMAND = 1  # the shards' results add up to it
    WRONG = 2


@dataclass(frozen=True)
class Split:
    summed: tuple[str, ...]  # results
    unless: tuple[str, ...]  # optional arguments that rule it out


def splits(family: Family, operator: Operator) -> dict[str, Split]:
    """By the name of each axis's size."""
    shown = [
        *(param for param in operator.params if param.role is Role.INPUT),
        *map(operator.types.get, operator.results),
    ]
    shapes = [axes for param in filter(None, shown) for axes in (param.axes, *param.other_shapes)]
    found = {axis.extent: _split(operator, axis) for axis in family.axes if _leads(axis, shapes)}
    return {extent: split for extent, split in found.items() if split}


def leading_extents(param: Param) -> tuple[tuple[str, ...], ...]:
    """For each of a tensor's shapes, the slowest factor of each dimension."""
    shapes = (axes[param.listed :] for axes in (param.axes, *param.other_shapes))
    return tuple(tuple(next((each.extent for each in elements([axis])), "1") for axis in axes) for axes in shapes)


def _is_in(axis: Axis, other: Axis) -> bool:
    return any(axis in term for term in other.terms) or axis in (other.cut or ())


def _leads(axis: Axis, shapes: Sequence[Sequence[Axis]]) -> bool:
    """Whether a shard of it is a run of one dimension, in every tensor that has it."""
    having = [[each for each in axes if _is_in(axis, each)] for axes in shapes]
    is_whole = all(
        len(own) == 1 and elements(own).count(axis) == 1 == (elements(own)[0] == axis) for own in having if own
    )
    return any(having) and is_whole and not (axis.per_launch or axis.cut)


def _split(operator: Operator, axis: Axis) -> Split | None:
    if any(param.role is Role.SIZE and param.detail == axis for param in operator.params):
        return None
    related = [test for test, _ in operator.demands if SizeOf(axis) in test.parts()]
    optional = [[part.name for part in test.parts() if isinstance(part, Given)][:1] for test in related]
    kinds = [_kinds(axis, steps) for steps in operator.forward.values()]
    summed = [name for name in operator.results if not any(_is_in(axis, each) for each in operator.types[name].axes)]
    fitting = all(each.get(name, Kind.EXACT) == (name in summed) for each in kinds for name in operator.results)
    return Split(tuple(summed), tuple({name: 0 for (name,) in optional})) if fitting and all(optional) else None


def _kinds(axis: Axis, steps: Iterable[Step]) -> dict[str, Kind]:
    found: dict[str, Kind] = {}
    for step in steps:
        made = (
            {step.name: found.get(step.source or "", Kind.EXACT)}
            if isinstance(step, Alias)
            else _made(axis, step, found)
        )
        found |= {name: max(kind, found.get(name, Kind.EXACT)) for name, kind in made.items()}
    return found


def _made(axis: Axis, call: Call, known: Mapping[str, Kind]) -> dict[str, Kind]:
    kernel, spoilt = call.kernel, {formal.name for formal, name in call.passed if known.get(name)}
    bounds = [each for window in kernel.windows.values() for each in (window.first, window.end, window.picks) if each]

    def is_wrong(roots: Iterable[Value]) -> bool:
        return any(_mixes(axis, each) or spoilt & {t.name for t in each.tensors} for each in cone(roots, _is_diagonal))

    def kind(result: Param) -> Kind:
        if kernel.ranks:
            return Kind.WRONG if spoilt or any(each.axes[-1] == axis for each in kernel.params[::2]) else Kind.EXACT
        stores, adds = kernel.stores_to(result), result.role is Role.SUM
        roots = [_summand(store.value) if adds else store.value for store in stores]
        if _goes_along(kernel, axis) or is_wrong(
            [*roots, *bounds, *(each for store in stores for each in store.tests)]
        ):
            return Kind.WRONG
        walked = any(_is_in(axis, walk.axis) for walk in kernel.walks)
        spanned = walked or any(_is_in(axis, each) for root in roots for each in root.axes)
        return Kind.SUMMAND if adds and spanned and not any(_is_in(axis, each) for each in result.axes) else Kind.EXACT

    return {name: kind(result) for result, name in call.made}


def _summand(value: Value) -> Value:
    return _summand(value.args[0]) if value.op is ops.SUM else value


def _goes_along(kernel: Kernel, axis: Axis) -> bool:
    """Whether what it computes at one position can depend on where that is, or on the others."""
    along = [*kernel.windows, *kernel.limits, *(walk.axis for walk in kernel.loop if kernel.carries)]
    along += [walk.axis for walk in kernel.walks if walk.axis.cut]
    along += [kernel.slide.axis, kernel.slide.taps] if kernel.slide else []
    return any(_is_in(axis, each) for each in along)


def _is_diagonal(value: Value) -> bool:
    """The one test that a dynamic axis and its twin allow. It holds at the same pairs wherever a block lies."""
    places = [each.axis for each in value.args if each.op is ops.POSITION]
    return value.op is ops.EQ and len(places) == 2 and places[0].dynamic and places[0].leader == places[1].leader


def _mixes(axis: Axis, value: Value) -> bool:
    placed = value.op in (
        ops.CUMSUM,
        ops.POSITION,
        ops.EXTENT,
        ops.LENGTH,
        ops.WITHIN,
        ops.VISITED,
        ops.FIRST,
        ops.LAST,
    )
    if (placed or (value.reduces and value.axis.leader == value.axis)) and _is_in(axis, value.axis):
        return True
    return sum(_is_in(axis, each) for each in value.axes if not each.dynamic) > 1
