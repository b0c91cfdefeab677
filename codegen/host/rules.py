"""A plan's rule for sizes, as calls into `templates/runtime/sizing.py`, and the sizes that were tuned."""

from dataclasses import dataclass
from typing import Any

import sympy

from ..errors import SpecError
from ..graph import F32, Axis
from ..schedule.budget import (
    ITEMSIZE,
    SHARED_BYTES,
    VECTOR_CORES,
    WITHHELD,
    group_bytes,
    group_tiles,
    step_bytes,
    widest_tiles,
)
from ..schedule.plan import DEFAULT_STAGES, MAX_DYNAMIC_BLOCK, Knob, Plan, block_name
from ..schedule.sizes import core_counts, product_shapes, size_names
from ..tuning import Tuning

PER_CORE = 4  # programs for each multiprocessor of a GPU: whole waves, whether one, two or four fit at once
_FUNCTIONS = ("block", "dict", "enough_warps", "fits", "power_of_two", "prefetch", "tile", "two_powers", "warps")


@dataclass(frozen=True)
class Formula:
    """`function` may also be `//`, or empty for a tuple. Arguments are formulas, numbers and sympy's expressions."""

    function: str
    arguments: tuple[Any, ...]


@dataclass(frozen=True)
class Rule:
    plan: Plan
    steps: dict[str, Any]  # each size with its formula
    extents: list[str]  # the static sizes that the kernel has
    tuned: dict[int, dict[tuple[int, ...], tuple[int, ...]]]  # by the vector cores, and then by those


def _call(function: str, *arguments: Any) -> Formula:
    return Formula(function, arguments)


def rule_of(plan: Plan, tuning: Tuning) -> Rule:
    family, names = plan.family, size_names(plan)
    taken = {*_FUNCTIONS, *names, *map(str, (ITEMSIZE, SHARED_BYTES, VECTOR_CORES, WITHHELD))}
    for axis in (axis for axis in family.axes if not axis.dynamic and axis.extent in taken):
        raise SpecError(axis.where, f"the generated code has its own `{axis.extent}`: choose another name")
    formulas = [
        *(_formula(plan, knob) for knob in plan.knobs),
        *(_launch_formulas(plan) if plan.target.has_warps else _group_formulas(plan) if plan.groups else ()),
    ]
    tuned = {
        cores: {
            family.tuning_key(plan.kernel, variant): tuple(choice.sizes[name] for name in names)
            for variant in family.variants
            if (choice := tuning.choice(variant, plan, cores))
        }
        for cores in core_counts(plan)
        if not plan.groups
    }
    return Rule(plan, dict(zip(names, formulas, strict=True)), family.static_extents(plan.kernel), tuned)


def _group_formulas(plan: Plan) -> list[Any]:
    tiles = [_call("max", *each) if len(each) > 1 else each[0] for each in map(group_tiles, plan.launched_groups)]
    copied = (ring.layout[-1] for ring in plan.rings if plan.group_of(ring.writer).copies)
    spare = SHARED_BYTES - group_bytes(plan.short_of_room())
    narrow = ITEMSIZE if any(ring.dtype == plan.family.working_type != F32 for ring in plan.rings) else 2
    return [
        _call("group_warps", *tiles),
        _call("registers_at_launch", "warps"),
        _call("group_registers", "warps", *tiles),
        _call("fits", _call("//", SHARED_BYTES, group_bytes(plan))),
        _call("groups_fit", narrow, spare, "registers", *map(_size, dict.fromkeys(copied))),
    ]


def _size(axis: Axis) -> sympy.Expr:
    return sympy.Add(*(sympy.Mul(*(sympy.Symbol(each.extent) for each in term)) for term in axis.terms))


def _launch_formulas(plan: Plan) -> list[Any]:
    least, most = plan.warps
    warps = (
        most
        if least == most
        else _call("enough_warps", least, most, plan.schedule.for_each_thread, *widest_tiles(plan))
    )
    if (shapes := product_shapes(plan)) and most > 4:
        warps = _call("warps", warps, *(Formula("", shape) for shape in shapes))
    stages: Any = plan.schedule.stages or DEFAULT_STAGES
    if plan.prefetches and not plan.has_products:
        stages = _call("prefetch", stages, SHARED_BYTES, step_bytes(plan))
    return [warps, stages, *[PER_CORE] * plan.persistent]


def _formula(plan: Plan, knob: Knob) -> Any:
    axis, size = knob.axis, knob.size
    limits: list[Any] = [size.limit] if size and size.limit else []
    limits += [room // price if (room / price).is_number else _call("//", room, price) for room, price in knob.bounds]
    if knob.held:
        return _call("fits", *limits[1:]) if knob.bounds else 1
    span: Any
    if knob.unit and knob.divides:
        span, function = sympy.Symbol(block_name(axis)), "tile"
        span = _call("//", span, VECTOR_CORES) if knob.unit.split == axis else span
    else:
        span, function = _size(axis), "block"
        if axis.dynamic or (size and size.padded):  # the same block for every size, so that one compile serves all
            span = limits.pop(0) if size and size.limit else MAX_DYNAMIC_BLOCK
    if size and not size.auto:
        return _call("tile", span, knob.granule, size.limit) if knob.divides else size.limit
    if plan.target.powers_of_two:
        function = "two_powers" if axis == plan.schedule.two_powers else "power_of_two"
    return _call(function, span, knob.granule, *limits)
