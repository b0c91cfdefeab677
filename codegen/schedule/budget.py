"""What a plan needs of each memory, beside what there is.

Each limit (UB, L1, L0C, the rings; shared memory and registers) is a sympy expression that is linear in every size. The
byte counts are estimates with room to spare; for a variant, the real compiler has the last word.
"""

from collections.abc import Iterable, Iterator

import sympy

from ..graph import F32, Axis, DType, Param, Phase, Role, Value, added_product, cone, operand_type, ops
from .groups import natural_axes
from .plan import DEFAULT_STAGES, Group, Plan, Unit, block_name, held_name, is_strided, tile_name

UB_RESERVE = 32 * 1024  # constants, masks and scratch, which the compiler keeps for the whole kernel
GATHER_BYTES = 32 * 1024  # a gather of ragged rows starts from a tile of zeros, which stays for the whole kernel
STAGE_RESERVE = 32 * 1024  # so do the other stages' tiles of constants
SLICE_RESERVE = 8 * 1024  # a resident is rounded up to whole tiles, and slices of it are copied
READ_AHEAD_RESERVE = 22 * 1024  # the same, and the zeros of masked loads, where nothing is multibuffered
STRIDED_BYTES = 68  # an element that is moved by itself takes a row of 32 in UB, in two buffers
LAYOUT_RESERVE = 16 * 1024  # of shared memory, for changes of layout
GROUP_RESERVE = 2048  # the same among warp groups, for flags, reductions and vectors that change their layout
ITEMSIZE, VECTOR_CORES, SHARED_BYTES = sympy.symbols("itemsize vector_cores shared_bytes")
WITHHELD = sympy.Symbol("withheld")  # of UB, once the compiler has found the estimates too low
MOST_WITHHELD = 160 * 1024
Limit = tuple[sympy.Expr, sympy.Expr | int]  # use and capacity


def limits(plan: Plan) -> list[Limit]:
    if plan.groups:  # their sizes are the schedule's, and where those do not fit, another kernel runs
        return []
    return list(_engine_limits(plan) if plan.target.has_engines else _warp_limits(plan))


def ring_bytes(plan: Plan) -> sympy.Expr:
    slots = (b.depth * plan.members * tile_elements(None, b.layout) * _itemsize(plan, b.dtype) for b in plan.rings)
    return sympy.Add(*slots)


def _itemsize(plan: Plan, dtype: DType) -> sympy.Expr | int:
    return ITEMSIZE if dtype.is_variable and dtype == plan.family.working_type else dtype.widest


def tile_elements(unit: Unit | None, axes: Iterable[Axis]) -> sympy.Expr:
    def span(axis: Axis) -> sympy.Expr:
        if unit and axis in unit.tiles:
            return sympy.Symbol(tile_name(unit, axis))
        return sympy.Symbol(block_name(axis)) / (VECTOR_CORES if unit and unit.split == axis else 1)

    return sympy.Mul(*map(span, axes))


def _loaded(plan: Plan, unit: Unit) -> dict[Value, DType]:
    rings = {ring.value: ring.dtype for ring in plan.rings}
    return {
        value: rings.get(value, F32) if not unit.owns(value) else value.dtype
        for value in unit.values
        if value.tensors or (plan.pipelined and not unit.owns(value))
    }


def residents(plan: Plan) -> list[tuple[Value | Param, sympy.Expr | int]]:
    """What a fused kernel keeps on chip and works on in tiles, with the bytes for each element."""
    carried = [value for value in plan.units[0].values if value.op is ops.CARRY]
    sizes: list[tuple[Value | Param, sympy.Expr | int]] = [(value, 4) for value in carried]
    for held in plan.schedule.held:
        reloaded = isinstance(held, Value) and held.op is ops.TENSOR and plan.kernel.walked_by(held)
        copies = 2 if held in plan.read_ahead or (reloaded and not plan.read_ahead) else 1  # the next beside this one
        sizes.append((held, sympy.Symbol(held_name(plan, held)) * copies * _itemsize(plan, held.dtype)))
    return [(resident, size) for resident, size in sizes if plan.is_sliced(resident.axes)]


def _sliding_elements(plan: Plan) -> sympy.Expr:
    """What a kernel that slides keeps in f32 for all of its taps: on a GPU rows, and on Ascend overlapping tiles."""
    if not (slide := plan.kernel.slide):
        return sympy.Integer(0)
    (unit,), taps = plan.units, sympy.Symbol(block_name(slide.taps))
    kept = [value.axes for value in unit.values if value.tensors and slide.taps in value.axes]
    kept += [plan.kernel.lanes(param.axes) for param in plan.kernel.results if param.role is Role.SUM]
    rows = taps if not plan.target.has_slices else 2 * sympy.Symbol(tile_name(unit, slide.axis)) + 4 * taps
    moving = (
        rows * tile_elements(None, value.axes[-1:]) for value in unit.values if value.op in (ops.UNFOLD, ops.FOLD)
    )
    return sympy.Add(*(tile_elements(None, axes) for axes in kept), *moving)


def widest_tiles(plan: Plan) -> list[sympy.Expr]:
    """The elements in each of the shapes that a fused kernel loads or carries."""
    (unit,) = plan.units
    shapes = [set(value.axes) for value in unit.values if value.tensors or value.op is ops.CARRY]
    widest = (tile_elements(unit, shape) for shape in shapes if not any(shape < other for other in shapes))
    return list(dict.fromkeys(widest))


def step_bytes(plan: Plan) -> sympy.Expr:
    """What a fused kernel loads at each step of its loop."""
    (unit,), slide = plan.units, plan.kernel.slide
    stepped = {slide.axis} if slide else {walk.axis for walk in plan.kernel.loop}
    loads = [(value, dtype) for value, dtype in _loaded(plan, unit).items() if plan.kernel.walked_by(value) & stepped]
    return sympy.Add(*(tile_elements(unit, value.axes) * _itemsize(plan, dtype) for value, dtype in loads))


def _products(unit: Unit) -> list[Value]:
    """The products that need an accumulator of their own: not those added straight onto something else."""
    sums = [value for value in unit.values if value.op is ops.ADD and unit.owns(value)]
    added = {*map(added_product, sums), *(each.args[1].args[0] for each in sums if each.args[1] in sums)}
    return [value for value in unit.values if value.op is ops.DOT and unit.owns(value) and value not in added]


def _engine_limits(plan: Plan) -> Iterator[Limit]:
    for unit in plan.units:
        yield from unit_limits(plan, unit)
    if plan.rings:
        yield ring_bytes(plan), plan.target.memories["rings"]


def unit_limits(plan: Plan, unit: Unit) -> Iterator[Limit]:
    """On a target with engines."""
    ub, l1, l0c = (plan.target.memories[name] for name in ("UB", "L1", "L0C"))
    ub -= WITHHELD
    gathers = sum(value.op in (ops.GATHER, ops.FETCH) for value in plan.kernel.values)
    for rows in (value for value in unit.values if value.op in (ops.GATHER, ops.FETCH) and unit.owns(value)):
        yield tile_elements(unit, rows.axes) * _itemsize(plan, rows.dtype), GATHER_BYTES
    loads = sum(
        tile_elements(unit, value.axes) * _itemsize(plan, dtype) for value, dtype in _loaded(plan, unit).items()
    )
    if unit.engine == "cube":
        yield 2 * loads, l1
        yield sum(4 * tile_elements(unit, value.axes) for value in _products(unit)), l0c // plan.schedule.accumulators
        return
    strided = [value.param for value in unit.values if value.op is ops.TENSOR] + [store.param for store in unit.stores]
    strided = [param for param in strided if is_strided(unit, param)]
    loads += sum(STRIDED_BYTES * tile_elements(unit, plan.kernel.lanes(param.axes)) for param in strided)
    written = [(ring.value, ring.dtype) for ring in plan.rings if ring.writer is unit]
    written += [(store.value, store.param.dtype) for store in unit.stores if not (store.live or store.targets)]
    stores = sum(tile_elements(unit, value.axes) * _itemsize(plan, dtype) for value, dtype in written)
    shapes = {
        frozenset(unit.dimensions(value.axes))
        for value in unit.values
        if unit.owns(value) and value.args and value.op is not ops.GATHER and not plan.arrives_rounded(unit, value)
    }
    # Two f32 tiles and a broadcast condition for each shape. Vectors are small, and many more are alive at once.
    temporaries = sum((10 if len(shape) > 1 else 24) * tile_elements(unit, shape) for shape in shapes)
    temporaries += sum(4 * each.op.scratch * tile_elements(unit, each.axes) for each in unit.values if unit.owns(each))
    late = (each.args[0] for each in unit.values if unit.owns(each) and plan.folds_late(unit, each))
    temporaries += sum(4 * tile_elements(unit, each.axes) for each in late)
    resident = sum(size * tile_elements(None, each.axes) for each, size in residents(plan))
    if plan.read_ahead:  # nothing is multibuffered, so tiles share their room: a few in f32, one in and one out
        tiles = (shape for shape in shapes if plan.is_sliced(shape) and not any(shape < other for other in shapes))
        per_element = 18 + 2 * _itemsize(plan, plan.family.working_type)
        yield resident + per_element * sum(tile_elements(unit, shape) for shape in tiles), ub - READ_AHEAD_RESERVE
        return
    resident += SLICE_RESERVE * plan.has_residents + 4 * _sliding_elements(plan)
    yield (
        loads + stores + temporaries + resident,
        ub - UB_RESERVE - GATHER_BYTES * gathers - STAGE_RESERVE * plan.pipelined,
    )


def group_bytes(plan: Plan) -> sympy.Expr:
    """The shared memory of warp groups. A product's result passes through it where it is transposed."""
    turned = [0]
    for unit in (group.whole for group in plan.groups):
        wanted = [(store.value, plan.kernel.store_axes(store)) for store in unit.stores]
        wanted += [(carry.update, carry.axes) for carry in plan.kernel.carries if unit.owns(carry.update)]
        wanted += [(each, natural_axes(plan, user)) for user in filter(unit.owns, unit.values) for each in user.args]
        turns = (value for value, axes in wanted if len(axes) == 2 and natural_axes(plan, value) == axes[::-1])
        turned += [4 * tile_elements(unit, value.axes) for value in turns if value in unit.values]
    return sympy.Add(ring_bytes(plan), *turned, GROUP_RESERVE)


def group_tiles(group: Group) -> list[sympy.Expr]:
    """The elements that a group keeps in registers at each stage: its products, and the matrices that it carries."""
    unit, stage_of = group.whole, group.whole.kernel.stage_of
    carried, products = [value for value in unit.values if value.carried and len(value.axes) > 1], _products(unit)
    stages = [[each for each in products if stage_of(each) == stage] for stage in map(stage_of, products)] or [[]]
    return list(dict.fromkeys(sympy.Add(*(tile_elements(unit, v.axes) for v in carried + own)) for own in stages))


def _operand_bytes(plan: Plan) -> Iterator[tuple[sympy.Expr, bool]]:
    """The shared memory for each operand of a product, and whether a loop loads it."""
    (unit,) = plan.units
    loaded, stepped = _loaded(plan, unit), {walk.axis for walk in plan.kernel.loop} | set(unit.tiles)
    for operand, dtype in _operands(unit).items():
        prefetched = operand in loaded and stepped & {*operand.axes, *plan.kernel.walked_by(operand)}
        # An f32 operand is held as two TF32 halves, so 2 bytes cost 2 and 4 cost 8.
        yield tile_elements(unit, operand.axes) * _itemsize(plan, dtype) ** 2 / 2, bool(prefetched)


def _operands(unit: Unit) -> dict[Value, DType]:
    return {operand: operand_type(value) for value in unit.values if value.op is ops.DOT for operand in value.args}


def _warp_limits(plan: Plan) -> Iterator[Limit]:
    (unit,) = plan.units
    loaded, operands = _loaded(plan, unit), _operands(unit)
    copies = 1 if plan.prefetches else plan.schedule.stages or DEFAULT_STAGES  # a launch lowers `stages` to fit
    if operands:
        shared = (size * (copies if prefetched else 1) for size, prefetched in _operand_bytes(plan))
        yield sympy.Add(*shared), SHARED_BYTES - LAYOUT_RESERVE
    threads = 32 * plan.warps[1]
    for values in _live_together(plan, [*_products(unit), *(value for value in loaded if value not in operands)]):
        held = [*(carry.axes for carry in plan.kernel.carries), *(value.axes for value in values)]
        matrices = (axes for axes in held if len(unit.dimensions(axes)) > 1 or not operands)
        yield (
            sympy.Add(_sliding_elements(plan), *(tile_elements(unit, axes) for axes in matrices)),
            plan.target.memories["registers"] * threads,
        )


def _live_together(plan: Plan, values: list[Value]) -> list[list[Value]]:
    """A task that is one piece finishes its stages in turn. Elsewhere, all that the loop needs is live at once."""
    kernel = plan.kernel
    if kernel.cut and not kernel.loop:
        stages = dict.fromkeys(map(kernel.stage_of, values))
        return [[value for value in values if kernel.stage_of(value) == stage] for stage in stages]
    stepped = cone(
        [carry.update for carry in kernel.carries]
        + [s.value for s in kernel.stores if s.stage.phase is not Phase.AFTER]
    )
    return [[value for value in values if value in stepped]]
