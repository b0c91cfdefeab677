"""Says which stage overflows a memory on Ascend, and what would fit. It goes by the budget's estimates."""

from collections.abc import Mapping

import sympy

from ..errors import SpecError
from .budget import ITEMSIZE, VECTOR_CORES, WITHHELD, tile_elements, unit_limits
from .plan import Plan, Unit


def blame(plan: Plan, sizes: Mapping[str, int], itemsize: int, vector_cores: int, problem: str) -> SpecError:
    """`problem` is the compiler's finding, which begins with the memory's name."""

    def number(expression: sympy.Expr, **changed: int) -> float:
        values = {sympy.Symbol(name): size for name, size in {**sizes, **changed}.items()}
        values |= {ITEMSIZE: itemsize, VECTOR_CORES: vector_cores, WITHHELD: 0}
        return float(sympy.sympify(expression).subs(values))

    def fullness(unit: Unit, **changed: int) -> float:
        return max(number(use / capacity, **changed) for use, capacity in unit_limits(plan, unit))

    engine = "vector" if problem.startswith("UB") else "cube"
    unit = max((unit for unit in plan.units if unit.engine == engine), key=fullness)
    named = {plan.kernel.naming[each]: each for each in unit.values if each in plan.kernel.naming and each.axes}
    largest = sorted(named.values(), key=lambda value: -number(tile_elements(unit, value.axes)))[:3]
    tiles = ", ".join(
        f"`{plan.kernel.name_of(value)}` "
        f"[{', '.join(f'{axis.name} {number(tile_elements(unit, [axis])):.0f}' for axis in value.axes)}]"
        for value in largest
    )
    stages = " and ".join(f'"{stage.name}"' for stage in unit.stages)
    remedy = "Give it smaller blocks, or more axes in `tile`"
    for knob in sorted(
        (knob for knob in plan.knobs if knob.size and not knob.held), key=lambda k: (not k.unit, -sizes[k.name])
    ):
        smaller = range(sizes[knob.name] - knob.granule, 0, -knob.granule)
        even = (
            size for size in smaller if size.bit_count() == 1 and (not knob.divides or sizes[knob.name] % size == 0)
        )
        if fit := next((size for size in even if fullness(unit, **{knob.name: size}) <= min(1, fullness(unit) / 2)), 0):
            remedy = f"A {'tile' if knob.unit else 'block'} of {fit} along `{knob.axis.name}` should fit"
            break
    else:
        whole = [axis for value in largest for axis in value.axes if axis not in (*unit.tiles, *plan.schedule.blocks)]
        remedy = f"Add `{whole[0].name}: auto` to its `tile`" if whole else remedy
    return SpecError(plan.schedule.where, f"{problem}. The fullest stage is {stages}, with {tiles}. {remedy}")
