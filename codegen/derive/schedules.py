"""The schedule of a kernel whose spec states none. Its sizes are all `auto`, so it suits every shape."""

import math
from collections.abc import Iterable, Mapping, Sequence

from ..graph import Axis, Kernel, Phase, Role, Stage, Value, Walk, cone, ops, optional_inputs
from ..graph.integers import moving_and_fixed
from ..targets import Target
from .blocks import COLUMNS, ROWS, usual_blocks
from .spelling import listed
from .warp_groups import group_options

Sizes = dict[Axis, str]
SHORT = 1024  # an axis of at most so many elements is not tiled beside a product
LONG_STEP = 2048  # the block of a loop that carries a matrix, so that this passes through its ring seldom
GPU_ROWS, GPU_COLUMNS, GPU_DEPTH, GPU_TILE = 64, 128, 64, 4096


def _auto(most: int | None = None) -> str:
    return f"auto({most})" if most else "auto"


def _table(entries: Sizes | Mapping[str, str]) -> str:
    texts = (f"{key.name if isinstance(key, Axis) else key}: {text}" for key, text in entries.items() if text)
    return f"{{{joined}}}" if (joined := ", ".join(texts)) else ""


def default_schedule(kernel: Kernel, target: Target) -> str:
    multiplies = any(value.op is ops.DOT for value in kernel.values)
    if kernel.slide:
        options = {}
    elif target.has_groups:
        options = group_options(kernel)
    elif target.has_engines:
        options = _pipeline(kernel) if multiplies else _on_vector_cores(kernel)
    else:
        options = _on_tensor_cores(kernel) if multiplies else _on_warps(kernel)
    stated = [kernel.name, target.name, *(f"{name}={text}" for name, text in options.items() if text)]
    return f"schedule({', '.join(stated)})"


def _whole(kernel: Kernel) -> list[Axis]:
    """The axes that are neither walked nor taken an element at a time, in the order of memory."""
    taken = {*(walk.axis for walk in kernel.walks), *_by_element(kernel)}
    return [axis for axis in kernel.lane_axes() if axis.leader not in taken]


def _uncut(kernel: Kernel, values: Iterable[Value]) -> set[Axis]:
    """The axes that these values need in one piece."""
    found = {walk.axis.cut[1] for walk in kernel.walks if walk.axis.cut} | kernel.untiled()
    for value in values:
        found |= value.renamed | ({value.axis} if value.op is ops.CUMSUM else set())
        found |= {axis for axis in value.axes if axis.leader != axis for axis in (axis, axis.leader)}
    return found


def _by_element(kernel: Kernel) -> Sizes:
    """Products and gathers take matrices. Of the axes that could be a side, the longest is."""
    found = dict.fromkeys(kernel.by_element, "each")
    for value in kernel.values:
        sides = [list(value.axes[:-1])] if value.op is ops.GATHER else []
        if value.op is ops.DOT:
            a, b = (each.axes for each in value.args)
            found |= {axis: "each" for axis in a if axis in b and axis != value.axis}
            sides = [[axis for axis in a if axis not in b], [axis for axis in b if axis not in a]]
        for side in ([axis for axis in each if axis not in found] for each in sides):
            found |= dict.fromkeys(sorted(side, key=lambda axis: (axis.dynamic, axis.typical))[:-1], "each")
    return found


def _single_indices(kernel: Kernel) -> Sizes:
    """For Ascend, which moves either single elements by a tile of indices, or a tile by single ones."""
    found: Sizes = {}
    reads = [(value.param, value.args) for value in kernel.values if value.op is ops.LOOKUP]
    for param, at in (*reads, *((store.param, store.at) for store in kernel.stores if store.at)):
        moving, others = moving_and_fixed(kernel, param, at)
        if moving and others:
            found |= dict.fromkeys(others if {*others} < {*moving} else moving, "each")
    return found


def _widest(kernel: Kernel) -> tuple[Axis, ...]:
    shapes = [*(value.axes for value in kernel.values if value.tensors), *map(kernel.store_axes, kernel.stores)]
    stored = max(shapes, key=_volume)
    return tuple(sorted(max([stored, *(v.axes for v in kernel.values)], key=_volume), key=lambda a: a in stored[-1:]))


def _volume(axes: Sequence[Axis]) -> int:
    return math.prod(axis.typical for axis in axes)


def _held_sums(kernel: Kernel) -> list[str]:
    walked = {walk.axis for walk in kernel.walks}
    sums = [each for each in kernel.results if each.role is Role.SUM and walked.isdisjoint(each.axes)]
    plain = (each for each in sums if not any(s.live or s.targets or s.param.detail for s in kernel.stores_to(each)))
    return [each.name for each in plain if kernel.lanes(each.axes)]


def _on_vector_cores(kernel: Kernel) -> dict[str, str]:
    """A long axis is tiled. If it is the only one, what several passes need stays on chip while there is room."""
    widest, tiles = _widest(kernel), _by_element(kernel) | _single_indices(kernel)
    long = [a for a in _whole(kernel) if a not in {*tiles, *_uncut(kernel, kernel.values)} and a.at_most > 16]
    long = sorted(long, key=lambda axis: (axis != widest[-1], -axis.at_most))
    while long and math.prod(axis.at_most for axis in _whole(kernel) if axis not in tiles) > SHORT * 2:
        axis = long.pop(long.index(max(long, key=lambda each: each.at_most)))
        carried = any(axis in carry.axes for carry in kernel.carries)
        tiles |= {} if carried and tiles or any(a in c.axes for c in kernel.carries for a in tiles) else {axis: "auto"}
    held = []
    if len(tiles) <= 1 and "each" not in tiles.values():
        reads = [v for v in kernel.values if v.op is ops.TENSOR and {*v.axes} & {*tiles} and _can_hold(kernel, v)]
        later = cone(value for value in kernel.values if not (value.reduces or tiles.keys().isdisjoint(value.axes)))
        passes = any(value.reduces and value.axis in tiles for value in later)
        again = [v for v in reads if (passes and len(v.axes) == len(widest)) or not kernel.walked_by(v)]
        held = [*_held_sums(kernel), *map(kernel.name_of, sorted(again, key=lambda value: -len(value.axes)))]
    blocks = usual_blocks(kernel.tasks, kernel.loop, widest, multiplies=False)
    crossed = any(axis in value.axes[:-1] for axis in widest[-1:] for value in kernel.values if not value.tensors)
    return {
        "last": widest[-1].name if crossed else "",
        "block": _table(
            {
                axis: _auto(_even(blocks[axis], axis, kernel, widest[-1:] * crossed))
                for axis in _last_first(blocks, widest)
            }
        ),
        "tile": _table(tiles),
        "hold": listed(held) if held else "",
    }


def _even(most: int, axis: Axis, kernel: Kernel, last: Sequence[Axis]) -> int:
    """The last axis of a matrix goes by sixteens."""
    shapes = (sorted(value.axes, key=last.__contains__) for value in kernel.values)
    return max(most, 16) if any(axes[1:][-1:] == [axis] for axes in shapes) else most


def _last_first(axes: Iterable[Axis], order: Sequence[Axis]) -> list[Axis]:
    """Sizes are settled in the order in which they are stated, and long rows are worth most."""
    return sorted(axes, key=lambda axis: -order.index(axis) if axis in order else 1)


def _can_hold(kernel: Kernel, value: Value) -> bool:
    alone = sum(kernel.name_of(each) == kernel.name_of(value) for each in kernel.values) == 1
    return (
        alone
        and value.dtype.kind == "float"
        and not (optional_inputs(value) or value.param.part_name or value.param.in_place)
    )


def _read_first(kernel: Kernel, widest: Sequence[Axis]) -> list[str]:
    """No load overtakes a store or a sum among warps. So the large ones all start before the first of those."""
    walked = {walk.axis for walk in kernel.walks if walk.axis in widest}
    reads = [v for v in kernel.values if v.op is ops.TENSOR and {*widest} <= {*v.axes} and _can_hold(kernel, v)]
    waits = len(kernel.stores) > 1 or any(value.reduces for value in kernel.values)
    return list(map(kernel.name_of, reads)) if waits and walked and len(reads) > 1 else []


def _on_warps(kernel: Kernel) -> dict[str, str]:
    widest, tiles, whole = _widest(kernel), _by_element(kernel), _whole(kernel)
    fixed = _uncut(kernel, kernel.values) | {axis for carry in kernel.carries for axis in carry.axes}
    for axis in sorted((axis for axis in whole if axis not in fixed), key=lambda axis: -axis.at_most):
        rest = [each for each in whole if each not in tiles]
        if math.prod(a.at_most for a in rest) > 16 * GPU_TILE or math.prod(a.typical for a in rest) > 4 * GPU_TILE:
            tiles[axis] = _auto(GPU_TILE)
    held = [] if tiles else [*_held_sums(kernel), *_read_first(kernel, widest)]
    blocks = usual_blocks(kernel.tasks, kernel.loop, widest, multiplies=False)
    first = next((axis for axis in widest if axis in blocks), None)
    sums = [each for each in kernel.results if each.role is Role.SUM and each.name not in held]
    if first and not (len(kernel.lanes(widest)) == 2 and any(first not in each.axes for each in sums)):
        blocks[first] = max(blocks[first] // 2, 1)  # unless each block adds atomically, which larger ones do less
    indexed = any(value.op in (ops.GATHER, ops.FETCH, ops.LOOKUP) for value in kernel.values)
    indexed |= any(store.tests for store in kernel.stores)
    row = [a for a in whole if a.at_most > SHORT and widest[-1] == a not in _uncut(kernel, kernel.values)]
    return {
        "block": _table({axis: _auto(blocks[axis]) for axis in _last_first(blocks, widest)}),
        "tile": _table(tiles),
        "hold": listed(held) if held else "",
        "last": widest[-1].name if any(len(value.axes) > 2 for value in kernel.values) and not indexed else "",
        "two_powers": row[0].name if row and not (tiles or indexed) else "",
        "warps": "per_thread(32)",
        "stages": "3" if any(walk.blocked for walk in kernel.loop) and not (tiles or indexed) else "",
    }


def _on_tensor_cores(kernel: Kernel) -> dict[str, str]:
    tiles, carried = _by_element(kernel), {axis for carry in kernel.carries for axis in carry.axes}
    free = [axis for axis in _whole(kernel) if axis not in carried | _uncut(kernel, kernel.values)]
    tiles |= {
        axis: _auto(GPU_DEPTH) for axis in free if axis.at_most > (2 * GPU_COLUMNS if len(free) == 1 else GPU_COLUMNS)
    }
    products = [value for value in kernel.values if value.op is ops.DOT]
    blocked, depths = [walk.axis for walk in kernel.walks if walk.blocked], {each.axis for each in products}
    matrices = [carry for carry in kernel.carries if len(carry.axes) > 1]
    bare = all(each.source.op is ops.TENSOR for product in products for each in product.args)
    if matrices and not bare:
        blocks = dict.fromkeys(blocked, GPU_ROWS)
    elif kernel.carries and not matrices:  # only rows give tasks
        blocks = {axis: 2 * GPU_COLUMNS if place else GPU_ROWS for place, axis in enumerate(blocked)}
    else:
        blocks = {axis: GPU_DEPTH if matrices and axis in depths else GPU_COLUMNS for axis in blocked}
    roomy = bare or not matrices
    wide = any(axis.at_most > 2 * GPU_COLUMNS for axis in carried if axis in _whole(kernel))
    return {
        "block": _table({axis: _auto(most) for axis, most in blocks.items()}),
        "tile": _table(tiles),
        "warps": "per_thread(128)" if wide else "8" if roomy else "4",
        "stages": "3" if roomy else "2",
    }


def _accumulators(values: Sequence[Value]) -> int:
    """A product that is added to another needs none of its own."""
    products = {value for value in values if value.op is ops.DOT}
    for value in values:
        if value.op is ops.ADD and products.issuperset(value.args):
            products = products - {*value.args} | {value}
    return len(products)


def _units(kernel: Kernel) -> dict[Stage, list[Value]]:
    """The values that each stage forms or takes. One that continues the loop's last counts as part of that."""
    units: dict[Stage, list[Stage]] = {}
    for before, stage in zip([None, *kernel.stages], kernel.stages, strict=False):
        follows = before and (before.phase, stage.phase) == (Phase.LOOP, Phase.AFTER)
        if before and follows and (before.engine, before.split) == ("vector", stage.split) and stage.engine == "vector":
            units[before].append(stage)
        else:
            units[stage] = [stage]

    def values(stages: list[Stage]) -> list[Value]:
        roots = [value for value in kernel.values if kernel.stage_of(value) in stages]
        roots += [store.value for store in kernel.stores if store.stage in stages]
        return cone(roots, lambda each: each.op is ops.CARRY or kernel.stage_of(each) not in (None, *stages))

    return {first: values(stages) for first, stages in units.items()}


def _pipeline(kernel: Kernel) -> dict[str, str]:
    blocks = usual_blocks(kernel.tasks, kernel.loop, (), multiplies=True)
    each = _by_element(kernel) | _single_indices(kernel)
    added = [store for store in kernel.stores if store.param.role is Role.SUM and len(store.value.axes) > 1]
    if any(len(carry.axes) > 1 for carry in kernel.carries):
        moves = any(window.inside for window in kernel.windows.values())
        step = LONG_STEP // (4 if moves else 2 if _accumulators(kernel.values) > 1 else 1)
        blocks |= {walk.axis: step for walk in kernel.loop if walk.blocked}
    elif any(not store.live for store in added):  # a block adds once, so larger ones add less
        blocks = dict.fromkeys(blocks, COLUMNS)
    sizes = {axis: _auto(most) for axis, most in blocks.items()}
    if any(axis.at_most > SHORT and axis in _whole(kernel) for store in added for axis in store.value.axes):
        sizes = {
            axis: str(most) if axis.dynamic or axis.at_most >= most else sizes[axis] for axis, most in blocks.items()
        }
    spans = {
        axis: min(blocks.get(axis.leader, axis.at_most), axis.at_most)
        for axis in kernel.lane_axes()
        if axis not in each
    }
    tiles = {
        f'"{stage.name}"': _table(
            (_cube_tiles if stage.engine == "cube" else _vector_tiles)(kernel, stage, values, spans)
        )
        for stage, values in _units(kernel).items()
    }
    return {
        "block": _table(sizes),
        "tile": _table({**{axis.name: text for axis, text in each.items()}, **tiles}),
        "buffers": _table(_turned(kernel)),
        "lead": "" if _is_recurrent(kernel) else "auto",
    }


def _is_recurrent(kernel: Kernel) -> bool:
    """Whether a stage needs what a later one has left at the step before, so that it cannot run ahead."""
    order = {stage: place for place, stage in enumerate(kernel.stages)}
    for value in (value for value in kernel.values if value in kernel.staging):
        for old in (each for each in value.args if each.op is ops.CARRY):
            if order[kernel.staging[old.carry.update]] > order[kernel.staging[value]]:
                return True
    return False


def _cube_tiles(kernel: Kernel, stage: Stage, values: Sequence[Value], spans: Mapping[Axis, int]) -> Sizes:
    """An operand stays in L1 while the tiles of the other go by, unless their shared axis is tiled too."""
    products = [value for value in values if value.op is ops.DOT and kernel.stage_of(value) == stage]
    count = _accumulators([value for value in values if kernel.stage_of(value) == stage])
    sides = [axis for axis in dict.fromkeys(axis for each in products for axis in each.axes) if axis in spans]
    most = {axis: COLUMNS if count == 1 and axis == sides[-1] else ROWS for axis in sides}
    tiles = {axis: _auto(most[axis]) for axis in sides if spans[axis] > most[axis] or count > 2}
    summed = {inner.axis for value in values if (inner := kernel.summed_product(value))}
    for axis in (each.axis for each in products if each.axis not in sides and each.axis not in summed):
        walked = Walk(axis, blocked=True) in kernel.walks
        tiles |= {axis: "auto"} if spans[axis] > (COLUMNS if walked else SHORT) or axis.typical > SHORT // 2 else {}
    return {axis: size for axis, size in tiles.items() if axis not in _uncut(kernel, values)}


def _vector_tiles(kernel: Kernel, stage: Stage, values: Sequence[Value], spans: Mapping[Axis, int]) -> Sizes:
    """A few whole rows at a time, or pieces of rows that are too long."""
    given = sorted(
        (value for value in values if value.dtype.kind != "bool"), key=lambda v: bool(v.tensors or v.op is ops.DOT)
    )
    shapes = [*{frozenset(v.axes): [axis for axis in v.axes if axis in spans] for v in given}.values()]
    matrices = [shape for shape in shapes if len(shape) > 1]
    tiles = {shape[-1]: _auto(SHORT) for shape in filter(None, shapes) if spans[shape[-1]] > SHORT}
    tiles |= {axis: "auto" for shape in matrices for axis in shape[:-1] if axis not in tiles}
    return {axis: size for axis, size in tiles.items() if axis not in _uncut(kernel, values)}


def _turned(kernel: Kernel) -> dict[str, str]:
    """The products that the cube should write the other way round, to suit the tensors that they meet."""
    wanted = [*map(kernel.store_axes, kernel.stores), *(carry.axes for carry in kernel.carries)]
    taken = {each for v in kernel.values for each in v.args if kernel.stage_of(v) != kernel.stage_of(each)}
    taken |= {store.value for store in kernel.stores if store.stage != kernel.stage_of(store.value)}
    formed = [v for v in kernel.values if v in taken and (stage := kernel.stage_of(v)) and stage.engine == "cube"]
    wanted += [value.axes for value in formed]
    names, found = [kernel.name_of(value) for value in kernel.values], {}
    for value in (each for each in formed if kernel.name_of(each) and names.count(kernel.name_of(each)) == 1):
        axes = next(each for each in wanted if {*each} == {*value.axes}) if len(value.axes) == 2 else value.axes
        if (axes := tuple(sorted(axes, key=lambda axis: axis not in _by_element(kernel)))) != value.axes:
            found[kernel.name_of(value)] = f"ring(auto, layout=({', '.join(axis.name for axis in axes)}))"
    return found
