"""The closed-form rule for block and tile sizes.

Sizes are settled one after another: each takes the most that the budget allows while those still open are at their
smallest.
"""

from collections.abc import Iterable

import sympy

from ..errors import SpecError
from ..graph import I8, Axis, Size, ops
from .budget import ITEMSIZE, MOST_WITHHELD, SHARED_BYTES, VECTOR_CORES, WITHHELD, limits, residents
from .plan import MAX_DYNAMIC_BLOCK, Knob, Plan, Unit, block_name, held_name, ordered, tile_name

CUBE_GRANULE = 16  # also 32 bytes of a 16-bit type, the unit of a row in UB
BYTE_GRANULE = 32  # the same of i8
GROUP_GRANULE = 64  # the rows of a warp group's product, and 128 bytes of a row in shared memory
TINY = 8  # an axis no longer than this is not worth rounding up to a granule
LEAST_SLICE = 1024  # holding something is not worth tiles smaller than this
LEAST_SHARED_BYTES = 64 * 1024


def derive_rule(plan: Plan) -> None:
    blocks, lanes = plan.schedule.blocks, plan.kernel.lane_axes()
    plan.knobs = [
        Knob(block_name(axis), axis, blocks.get(axis), None, _block_granule(plan, axis))
        for axis in (*(axis for axis in lanes if axis.leader not in blocks), *blocks)
    ]
    plan.knobs += [
        Knob(held_name(plan, held), held.axes[-1], Size(True, 1, plan.schedule.where), None, 1, held=True)
        for held in plan.schedule.held
        if plan.is_sliced(held.axes)
    ]
    for unit in [group.whole for group in plan.groups] or plan.units:
        for axis, size in unit.tiles.items():
            divides = plan.pipelined or plan.target.powers_of_two or axis.leader in blocks
            sliced = any(axis in resident.axes for resident, _ in residents(plan))
            granule = CUBE_GRANULE if sliced else _granule(plan, axis, [unit])
            if plan.pipelined and size.auto and (size.limit or 2) % 2 == 0 and _has_vectors(plan, unit, axis):
                granule = max(granule, 2)
            plan.knobs.append(Knob(tile_name(unit, axis), axis, size, unit, granule, divides))
    if plan.has_residents:  # a longer block is worth less than what is held, and less than longer tiles
        plan.knobs.sort(key=lambda knob: knob.axis in blocks and not knob.held)
    for knob in plan.knobs:
        if knob.unit is None and any(unit.split == knob.axis for unit in plan.units):
            halves = [_half_granule(plan, knob.axis, unit) * 2 for unit in plan.units if unit.split == knob.axis]
            knob.granule = max(knob.granule, *halves)
        if knob.size and knob.size.limit and knob.size.limit % knob.granule:
            raise SpecError(knob.size.where, f"this size of `{knob.axis.name}` must be a multiple of {knob.granule}")

    budget = limits(plan)
    for position, knob in enumerate(plan.knobs):
        if knob.size and knob.size.auto:
            still_open = {sympy.Symbol(later.name): _least(plan, later) for later in plan.knobs[position + 1 :]}
            bounds = (_solve(use.subs(still_open), capacity, knob.name, _most(plan, knob)) for use, capacity in budget)
            knob.bounds = [bound for bound in dict.fromkeys(bounds) if bound and _can_bind(plan, knob, *bound)]


def _has_vectors(plan: Plan, unit: Unit, axis: Axis) -> bool:
    """A vector of one element becomes a scalar, which back end 1.1.0 sends to the cube with nothing to order it."""
    vectors = any(unit.dimensions(value.axes) == (axis,) and value.dtype.kind == "float" for value in unit.values)
    return vectors and plan.target.needs("two_element_vectors")


def _most(plan: Plan, knob: Knob) -> int:
    whole = MAX_DYNAMIC_BLOCK if knob.axis.dynamic else 1 << (max(knob.axis.at_most, knob.granule) - 1).bit_length()
    block = plan.schedule.blocks.get(knob.axis)
    return (knob.size and knob.size.limit) or (block and block.limit) or whole


def _can_bind(plan: Plan, knob: Knob, room: sympy.Expr, price: sympy.Expr) -> bool:
    worst = {sympy.Symbol(each.name): _most(plan, each) for each in plan.knobs}
    worst |= {ITEMSIZE: 4, VECTOR_CORES: 1, SHARED_BYTES: LEAST_SHARED_BYTES, WITHHELD: MOST_WITHHELD}
    return bool((room / price).xreplace(worst) < _most(plan, knob))


def _least(plan: Plan, knob: Knob) -> int:
    if knob.size and knob.size.limit and not knob.size.auto:
        return knob.size.limit
    return 0 if knob.held else LEAST_SLICE if knob.unit and plan.has_residents else knob.granule


def _solve(use: sympy.Expr, capacity: sympy.Expr | int, name: str, most: int) -> tuple[sympy.Expr, sympy.Expr] | None:
    """The room left for a size and the cost of each of its elements; their quotient bounds it.

    Where a tile has the size twice, the second is taken at its most.
    """
    size = sympy.Symbol(name)
    fixed, cost = sympy.expand(use).as_independent(size, as_Add=True)
    if cost == 0:
        return None
    room, price = sympy.fraction(sympy.together((capacity - fixed) / sympy.expand(cost / size).subs(size, most)))
    return room, price


def _block_granule(plan: Plan, axis: Axis) -> int:
    """Twins get the same, so that their tiles have one shape."""
    if (slide := plan.kernel.slide) and axis == slide.axis and not plan.target.has_slices:
        return 1 << max(slide.taps.at_most - 2, 0).bit_length()  # only the first block may reach before its sequence
    twins = [each for each in (axis, *plan.kernel.lane_axes()) if each.original == axis.original]
    return max(_granule(plan, each, plan.units) for each in twins)


def _half_granule(plan: Plan, axis: Axis, unit: Unit) -> int:
    """A stage that only reduces the matrices of others can do with shorter rows, and need not enlarge their blocks."""
    granule = _granule(plan, axis, [unit])
    formed = (value for value in unit.values if not plan.arrives_rounded(unit, value))
    own = [value.axes for value in formed if unit.owns(value) or value.tensors]
    own += [plan.kernel.store_axes(store) for store in unit.stores]
    return granule if any(len(unit.dimensions(axes)) > 1 for axes in own) else min(granule, TINY)


def _granule(plan: Plan, axis: Axis, units: Iterable[Unit]) -> int:
    """Products work on multiples of 16. A target may ask the same of the last axis of any matrix."""
    rows = plan.target.row_granule
    if plan.groups:
        return GROUP_GRANULE
    for unit in (unit for unit in units if unit.dimensions([axis])):
        for value in (each for each in unit.values if each.dtype == I8 and axis in each.axes):
            is_depth = any(each.op is ops.DOT and each.axis == axis for each in plan.kernel.values)
            if is_depth or (rows > 1 and unit.dimensions(value.axes)[1:][-1:] == (axis,)):
                return BYTE_GRANULE
        for value in unit.values:
            if value.op is ops.UNFOLD and rows > 1 and axis in value.axes[1:]:  # no fewer rows than taps
                return rows
            if value.is_product and unit.owns(value) and axis in (*value.axes, value.axis):
                return CUBE_GRANULE
            if value.op is ops.FETCH and axis.page and axis in value.axes:  # pages are read in pieces that divide it
                return CUBE_GRANULE
            stored = [ring.layout for ring in plan.rings if ring.value is value]
            shapes = (ordered(plan, value.axes), *stored) if axis.at_most > TINY or plan.pipelined else ()
            if rows > 1 and any(axes[1:][-1:] == (axis,) for axes in map(unit.dimensions, shapes)):
                return rows
    return 1
