"""Concrete sizes for a variant: which are legal, and which lie next to a given choice."""

import sympy

from ..graph import BYTES, OPTIONS, Variant, ops
from .budget import ITEMSIZE, ring_bytes
from .plan import MAX_DYNAMIC_BLOCK, Knob, Plan, block_name, product_axes, tile_name

Sizes = dict[str, int]
Move = tuple[str, bool]  # a size's name, and whether to raise it
VECTOR_TILES = "*"  # in place of a name: all the tiles of a pipeline's vector stages
_LAUNCH = {"num_warps": OPTIONS["warps"], "num_stages": OPTIONS["stages"], "per_core": (1, 2, 3, 4, 6, 8, 12, 16)}


def _launch_names(plan: Plan) -> list[str]:
    """`per_core` is the number of programs for each multiprocessor."""
    if not plan.target.has_warps:
        return ["warps", "at_launch", "registers", "roomy", "usable"] * plan.target.has_groups
    return ["num_warps", "num_stages", *["per_core"] * plan.persistent]


def size_names(plan: Plan) -> list[str]:
    return [knob.name for knob in plan.knobs] + _launch_names(plan)


def product_shapes(plan: Plan) -> list[tuple[str, ...]]:
    """The products that may limit a kernel to one warp group, each as the names of its rows and its columns."""
    if not plan.target.needs("four_warps"):
        return []
    (unit,) = plan.units
    products = (product_axes(plan, unit, value) for value in unit.values if value.op is ops.DOT)
    named = (tuple(tile_name(unit, a) if a in unit.tiles else block_name(a) for a in axes) for axes in products)
    return list(dict.fromkeys(named))


def core_counts(plan: Plan) -> tuple[int, ...]:
    """The numbers of vector cores for which a kernel has sizes of its own. triton-ascend 3.2.0 gives a pipeline one."""
    return (2, 1) if plan.pipelined else (2,)


def is_legal(plan: Plan, variant: Variant, sizes: Sizes, cores: int = 2) -> bool:
    """Whether sizes obey the schedule and give a right result. Whether they fit on chip is the compiler's to say."""
    if set(sizes) != set(size_names(plan)) or any(sizes[name] not in _LAUNCH[name] for name in _LAUNCH.keys() & sizes):
        return False
    if not all(_allows(plan, variant, sizes, knob, sizes[knob.name], cores) for knob in plan.knobs):
        return False
    if sizes.get("num_warps", 0) > 4 and any(sizes[m] >= 64 and sizes[n] < 32 for m, n in product_shapes(plan)):
        return False  # see `warps` in the generated sizing.py
    free = [knob for knob in plan.knobs if knob.size and knob.size.auto and not knob.unit]
    if not plan.rings or all(sizes[knob.name] == knob.granule for knob in free):  # the rings cannot be smaller
        return True
    values = {sympy.Symbol(name): size for name, size in sizes.items()}
    values[ITEMSIZE] = BYTES[plan.family.working_type.choices[0]]
    return bool(ring_bytes(plan).xreplace(values) <= plan.target.memories["rings"])


def _span(knob: Knob, sizes: Sizes, cores: int) -> int:
    return sizes[block_name(knob.axis)] // (cores if knob.unit and knob.unit.split == knob.axis else 1)


def _allows(plan: Plan, variant: Variant, sizes: Sizes, knob: Knob, size: int, cores: int) -> bool:
    if knob.held:
        return size in (0, 1)
    powers = 2 if knob.axis == plan.schedule.two_powers else 1
    if size < 1 or size % knob.granule or (plan.target.powers_of_two and size.bit_count() > powers):
        return False
    if knob.size is None:
        extent = knob.axis.size(dict(variant.extents))
        return size == extent if plan.is_exact(knob.axis) else size >= extent
    limit = knob.size.limit or (MAX_DYNAMIC_BLOCK if knob.axis.dynamic and not knob.unit else size)
    if knob.divides:
        return size <= limit and _span(knob, sizes, cores) % size == 0
    return size <= limit if knob.size.auto or knob.unit else size == limit


def moves(plan: Plan) -> list[Move]:
    """Those most likely to pay come first: the rule errs on the small side."""
    free = [knob for knob in plan.knobs if knob.size and knob.size.auto and knob.axis != plan.schedule.spread]
    tiles, blocks = ([knob.name for knob in free if bool(knob.unit) == is_tile] for is_tile in (True, False))
    launch = _launch_names(plan)
    order = (([VECTOR_TILES] * plan.pipelined + blocks + launch + tiles, True), (blocks[::-1] + launch + tiles, False))
    return [(name, up) for names, up in order for name in names]


def neighbour(plan: Plan, variant: Variant, sizes: Sizes, move: Move, cores: int = 2) -> Sizes | None:
    """The sizes with one changed by a good step."""
    name, up = move
    if name == VECTOR_TILES:
        for knob in (each for each in plan.knobs if each.unit and each.unit.engine == "vector"):
            sizes = neighbour(plan, variant, sizes, (knob.name, up), cores) or sizes
        return sizes
    old = sizes[name]
    if name in _LAUNCH:
        ladder = [size for size in _LAUNCH[name] if size != old]
    else:
        knob = next(knob for knob in plan.knobs if knob.name == name)
        ladder = [size for size in _ladder(plan, variant, sizes, knob, cores) if not 0.8 * old < size < 1.25 * old]
    onward = sorted((size for size in ladder if (size > old) == up), reverse=not up)
    if not onward:
        return None
    return fitted(plan, variant, {**sizes, name: onward[0]}, cores)


def fitted(plan: Plan, variant: Variant, sizes: Sizes, cores: int = 2) -> Sizes | None:
    """With the tiles cut down to divide their blocks, if that makes them legal."""
    changed = dict(sizes)
    for knob in (knob for knob in plan.knobs if knob.divides):
        fitting = [size for size in _ladder(plan, variant, changed, knob, cores) if size <= changed[knob.name]]
        changed[knob.name] = max(fitting, default=knob.granule)
    return changed if is_legal(plan, variant, changed, cores) else None


def _ladder(plan: Plan, variant: Variant, sizes: Sizes, knob: Knob, cores: int) -> list[int]:
    extent = knob.axis.size(plan.family.typical(variant))
    if knob.held:
        candidates = {0, 1}
    elif knob.divides:
        candidates = set(range(knob.granule, _span(knob, sizes, cores) + 1, knob.granule))
    elif plan.target.powers_of_two:
        candidates = {1 << power for power in range((extent - 1).bit_length() + 1)}
    elif knob.axis.dynamic:
        odds = (1, 3, 5) if knob.axis.links else (1, 3)
        candidates = {odd << power for power in range((extent - 1).bit_length() + 1) for odd in odds}
    else:
        candidates = {
            -(-extent // (count * knob.granule)) * knob.granule for count in range(1, extent // knob.granule + 2)
        }
    return [size for size in candidates if _allows(plan, variant, sizes, knob, size, cores)]
