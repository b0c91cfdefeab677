"""The warp groups of a kernel that carries a matrix too wide for one group to do all else beside it."""

from ..graph import Kernel, Phase, Role, Stage, ops
from .spelling import listed

WIDE = 256
TILE = 64  # columns of a product that is only added to memory


def suits_groups(kernel: Kernel) -> bool:
    """Whether they are likely to pay. Its stages do not matter."""
    walked = {walk.axis for walk in kernel.walks}
    matrices = [carry for carry in kernel.carries if len(carry.axes) > 1 and carry.update in kernel.values]
    wide = [axis for carry in matrices for axis in carry.axes if axis not in walked]
    products = [value for value in kernel.values if value.op is ops.DOT]
    return len(matrices) == len(wide) == len(kernel.loop) == 1 and wide[0].typical > WIDE and len(products) > 1


def group_options(kernel: Kernel) -> dict[str, str]:
    """A second group has the products that are added to memory, if there are any, and otherwise the last."""
    gathered = {kernel.staging[each]: each for each in kernel.values if each.op is ops.GATHER}
    busy = {stage for value, stage in kernel.staging.items() if value.op not in (ops.GATHER, ops.WITHIN)}
    stages = [
        s for s in kernel.stages if s in busy or s not in gathered or any(each.stage == s for each in kernel.stores)
    ]
    (wide,) = (
        a
        for carry in kernel.carries
        if len(carry.axes) == 2
        for a in carry.axes
        if a not in (w.axis for w in kernel.walks)
    )
    adds = [
        s for s in kernel.stores if s.param.role is Role.SUM and s.stage.phase is Phase.LOOP and wide in s.value.axes
    ]
    if adds:
        apart = {
            *(store.stage for store in adds),
            *(kernel.staging.get(store.value.source, store.stage) for store in adds),
        }
    else:
        apart = {*stages[max(place for place, stage in enumerate(stages) if stage.engine == "cube") :]}
    first, second = ([stage for stage in stages if (stage in apart) == side] for side in (False, True))
    rings = [kernel.name_of(each) for each in gathered.values()] if adds else _handed_over(kernel, apart)
    return {
        "groups": f"[{_names(first)}, {_names(second)}]",
        "tile": f'{{"{second[0].name}": {{{wide.name}: {TILE}}}}}' if adds else "",
        "two_powers": "" if adds else wide.name,
        "buffers": f"{{{', '.join(f'{name}: ring(auto(2))' for name in rings)}}}" if rings else "",
        "when": "" if adds else f"{wide.name} > {WIDE}",
    }


def _handed_over(kernel: Kernel, second: set[Stage]) -> list[str]:
    products = (value for value in kernel.values if value.op is ops.DOT and kernel.staging[value] in second)
    formed = (x.source for each in products for x in each.args if x.source.op not in (ops.TENSOR, ops.GATHER))
    return list(dict.fromkeys(filter(None, map(kernel.name_of, formed))))


def _names(stages: list[Stage]) -> str:
    return listed([f'"{name}"' for name in dict.fromkeys(stage.name for stage in stages)])
