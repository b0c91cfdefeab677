"""A plan's rule for sizes as Python, beside the sizes that were tuned."""

from dataclasses import dataclass

from ..axes import formula
from ..schedule.budget import step_bytes, widest_tiles
from ..schedule.plan import DEFAULT_STAGES, MAX_DYNAMIC_BLOCK, Knob, Plan, block_name
from ..schedule.sizes import product_shapes, size_names
from ..tuning import Tuning

PER_CORE = 4  # programs for each multiprocessor of a GPU: whole waves, whether one, two or four fit at once


@dataclass(frozen=True)
class RuleCode:
    name: str
    plan: Plan
    steps: list[tuple[str, str]]  # each size with its formula
    extents: list[str]  # the static sizes that the kernel has
    tuned: dict[tuple[int, ...], list[int]]  # by those


def rule_name(plan: Plan) -> str:
    return f"{plan.kernel.name}_{plan.target}"


def rule_code(plan: Plan, tuning: Tuning) -> RuleCode:
    formulas = [_formula(plan, knob) for knob in plan.knobs]
    if plan.target == "cuda":
        formulas += _launch_formulas(plan)
    tuned = {
        plan.family.tuning_key(plan.kernel, variant): [choice.sizes[name] for name in size_names(plan)]
        for variant in plan.family.variants
        if (choice := tuning.choice(variant, plan))
    }
    extents = plan.family.static_extents(plan.kernel)
    return RuleCode(rule_name(plan), plan, list(zip(size_names(plan), formulas, strict=True)), extents, tuned)


def _launch_formulas(plan: Plan) -> list[str]:
    least, most = plan.warps
    choice = (least, most, plan.schedule.for_each_thread, *widest_tiles(plan))
    warps = str(most) if least == most else f"enough_warps({', '.join(map(str, choice))})"
    if (shapes := product_shapes(plan)) and most > 4:
        warps = f"warps({warps}, {', '.join(f'({rows}, {columns})' for rows, columns in shapes)})"
    stages = str(plan.schedule.stages or DEFAULT_STAGES)
    if plan.prefetches and not plan.has_products:
        stages = f"prefetch({stages}, shared_bytes, {step_bytes(plan)})"
    return [warps, stages, *[str(PER_CORE)] * plan.persistent]


def _formula(plan: Plan, knob: Knob) -> str:
    axis, size = knob.axis, knob.size
    limits = [str(size.limit)] if size and size.limit else []
    limits += [
        str(room // price) if (room / price).is_number else f"({room}) // ({price})" for room, price in knob.bounds
    ]
    if knob.held:
        return f"fits({', '.join(limits[1:])})" if knob.bounds else "1"
    if knob.unit and knob.divides:
        span, function = block_name(axis) + " // vector_cores" * (knob.unit.split == axis), "tile"
    else:
        span, function = formula(axis.terms, lambda each: each.extent), "block"
        if axis.dynamic or (size and size.padded):  # the same block for every size, so that one compile serves all
            span = limits.pop(0) if size and size.limit else str(MAX_DYNAMIC_BLOCK)
    if size and not size.auto:
        return f"tile({span}, {knob.granule}, {size.limit})" if knob.divides else str(size.limit)
    if plan.target == "cuda":
        function = "two_powers" if axis == plan.schedule.two_powers else "power_of_two"
    return f"{function}({', '.join([span, str(knob.granule), *limits])})"
