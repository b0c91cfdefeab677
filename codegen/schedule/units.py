"""Groups stages into units, and gives a ring to each value that passes from one unit to another."""

from collections import defaultdict

from ..errors import SpecError, suggest
from ..graph import I8, Phase, Role, Size, Value, cone, operand_type, ops
from ..graph.integers import moving_and_fixed
from .plan import Plan, Read, Ring, Unit, is_strided, name_of


def build_units(plan: Plan) -> None:
    kernel = plan.kernel
    if not plan.pipelined:
        unit = Unit(kernel, "", "vector", None, kernel.stages, plan.schedule.tiles[""], stores=kernel.stores)
        unit.values = kernel.values
        plan.units = [unit]
        if kernel.slide:  # the taps are separate variables, and without slices rows go one at a time
            each, where = Size(False, 1, plan.schedule.where, each=True), plan.schedule.where
            rows = Size(True, None, where) if plan.target.has_slices else each
            unit.tiles = {kernel.slide.taps: each, kernel.slide.axis: rows}
        _check_residents(plan, unit)
        check_shapes(plan, unit)
        return
    for walk in kernel.loop:
        if walk.axis.dynamic and not (walk.blocked or walk.axis.cut or walk.axis.at_least):
            raise SpecError(
                plan.schedule.where,
                f"with a cube stage on Ascend, the loop must walk the dynamic `{walk.axis.name}` in blocks, "
                "unless it is declared with at_least=1",
            )
    _group(plan)
    _connect(plan)
    _check_turns(plan)
    for unit in plan.units:
        if kernel.chain and plan.follows_links(unit) and kernel.chain not in unit.tiles:
            unit.tiles = unit.tiles | {kernel.chain: Size(True, None, unit.where)}  # each tile keeps to one link
        _check_unit(plan, unit)
        check_shapes(plan, unit)


def check_shapes(plan: Plan, unit: Unit) -> None:
    _check_twins(plan, unit)
    _check_dimensions(plan, unit)
    _check_lookups(plan, unit)


def _check_lookups(plan: Plan, unit: Unit) -> None:
    kernel = plan.kernel
    for axis in kernel.untiled() & {*unit.tiles, plan.schedule.two_powers}:
        problem = f"`{kernel.name}` reads what it updates, so it holds all of `{axis.name}` at once"
        raise SpecError(plan.schedule.where, f"{problem}: tile another axis, or walk this one in blocks")
    reads = [(each.param, each.args, each.where) for each in unit.values if each.op is ops.LOOKUP and unit.owns(each)]
    for param, at, where in (*reads, *((each.param, each.at, each.where) for each in unit.stores if each.at)):
        moving, others = map(unit.dimensions, moving_and_fixed(kernel, param, at))
        if moving and others and plan.target.clamps_gathers:
            problem = f"on {plan.target.name}, an index along `{moving[0].name}` names single elements or is single"
            raise SpecError(
                where, f"{problem}: tile either that axis or `{min(each.name for each in others)}` by `each`"
            )


def _check_turns(plan: Plan) -> None:
    kernel, where = plan.kernel, plan.schedule.where
    if plan.schedule.interleave and not kernel.loop and (not plan.whole_tasks or plan.members % 2):
        raise SpecError(where, "with no loop, `interleave` is even, and for vector stages that have no `split`")
    if plan.turns > 1 and (kernel.joint or any(unit.phase is not Phase.LOOP for unit in plan.units)):
        raise SpecError(
            where,
            "tasks can take turns only if they walk no ragged axis, "
            "and the only stage outside the loop is a vector stage that continues its last one",
        )
    stepped = {walk.axis for walk in kernel.loop}
    if plan.turns > 1 and kernel.windows and (kernel.windows.keys() - stepped or plan.leading == len(kernel.tasks)):
        raise SpecError(
            where, "tasks can take turns only if their windows are on the loop's axes, and do not vary along their last"
        )


def _check_dimensions(plan: Plan, unit: Unit) -> None:
    """A product's operands must be matrices, once the axes that are taken an element at a time are left out."""
    whole = [axis for store in unit.stores if store.live or store.targets for axis in plan.kernel.store_axes(store)]
    whole += [axis for each in (*plan.kernel.carries, *plan.schedule.held) if not plan.pipelined for axis in each.axes]
    whole += [walk.axis.cut[1] for walk in plan.kernel.walks if walk.axis.cut]
    for value in filter(unit.owns, unit.values):
        whole += value.axes if value.op in (ops.FETCH, ops.VISITED) else value.renamed
        if value.op is ops.GATHER:
            whole += value.axes[-1:] if len(value.axes) > 2 else value.axes
            if len(value.axes) > 2 and len(unit.dimensions(value.axes)) != 2:
                problem = (
                    f"a gather gives a matrix: on {plan.target.name}, tile all but one axis of its index by `each`"
                )
                raise SpecError(value.where, problem)
        if value.op is ops.CUMSUM and value.rounding and len(unit.dimensions(value.axes)) != 2:
            raise SpecError(value.where, "with a `dtype`, a running sum takes a matrix")
        if plan.kernel.summed_product(value) and unit.dimensions([value.axis]):
            raise SpecError(
                value.where, f"the cube adds up whole products: on {plan.target.name}, tile this axis by `each`"
            )
        if (inner := plan.kernel.summed_product(value)) and plan.pipelined and inner.axis in unit.tiles:
            raise SpecError(value.where, f"where the cube adds up products, `{inner.axis.name}` cannot be tiled")
        if value.op is ops.DOT:
            shapes = [unit.dimensions(each.axes) for each in (*value.args, value)]
            if any(len(shape) != 2 for shape in shapes) or value.axis not in shapes[0]:
                found = " and ".join(f"[{', '.join(axis.name for axis in shape)}]" for shape in shapes[:2])
                raise SpecError(
                    value.where,
                    f"`dot` takes two matrices that share only `{value.axis.name}`, not {found}: "
                    f"on {plan.target.name}, tile any other axis by `each`",
                )
    for axis in (axis for axis in whole if not unit.dimensions([axis])):
        problem = (
            f"`each` cannot take apart `{axis.name}`, which is indexed, renamed, held or carried here: give a size"
        )
        raise SpecError(unit.tiles[axis].where, problem)


def _check_residents(plan: Plan, unit: Unit) -> None:
    for resident in (*(value for value in unit.values if value.op is ops.CARRY), *plan.schedule.held):
        for axis in (axis for axis in resident.axes if axis in unit.tiles):
            name, how = name_of(plan, resident), "held" if resident in plan.schedule.held else "carried"
            if not plan.target.has_slices:
                problem = f"`{name}` is {how} on chip, so `{axis.name}` cannot be tiled; walk it in the tasks"
                raise SpecError(unit.tiles[axis].where, problem)
            if len(unit.tiles) > 1 or any(walk.axis == axis for walk in plan.kernel.walks):
                problem = f"`{name}` is {how} on chip, so only one axis may be tiled, and not a walked one"
                raise SpecError(unit.tiles[axis].where, problem)


def _check_twins(plan: Plan, unit: Unit) -> None:
    parted = {*unit.tiles, unit.split, plan.schedule.two_powers}
    for value in unit.values:
        if unit.owns(value) and parted & value.renamed:
            raise SpecError(value.where, "an axis that is renamed cannot be tiled, split or in `two_powers` here")
        if unit.owns(value) and value.op is ops.CUMSUM and value.axis in parted:
            raise SpecError(value.where, "the axis of a running sum cannot be tiled, split or in `two_powers` here")


def _group(plan: Plan) -> None:
    """A stage that directly follows the loop joins the loop's last stage if it can, which saves a round trip."""
    schedule, used = plan.schedule, set(map(plan.kernel.stage_of, plan.kernel.values))
    longest = max(schedule.leads.values(), default=0)
    for stage in plan.kernel.stages:
        stores = [store for store in plan.kernel.stores if store.stage == stage]
        if not stores and stage not in used:
            raise SpecError(stage.where, f'nothing that "{stage.name}" computes reaches a result: use it, or remove it')
        last = plan.units[-1].stages[-1] if plan.units else stage
        follows = (last.phase, stage.phase) == (Phase.LOOP, Phase.AFTER) and stage.engine == last.engine == "vector"
        if not (follows and last.split == stage.split and stage.name not in (*schedule.tiles, *schedule.leads)):
            delay = longest - schedule.leads.get(stage.name, 0)
            plan.units.append(
                Unit(plan.kernel, stage.name, stage.engine, stage.split, [], schedule.tiles.get(stage.name, {}), delay)
            )
        plan.units[-1].stages.append(stage)
        plan.units[-1].stores += stores


def _connect(plan: Plan) -> None:
    owner = {stage: unit for unit in plan.units for stage in unit.stages}
    needed: defaultdict[Unit, list[Value]] = defaultdict(list)
    for value in plan.kernel.values:
        if stage := plan.kernel.stage_of(value):
            needed[owner[stage]].append(value)
    reads: defaultdict[Value, list[Read]] = defaultdict(list)
    for unit in plan.units:
        roots = [*needed[unit], *(part for store in unit.stores for part in store.needs)]

        def foreign(value: Value, unit: Unit = unit) -> bool:
            return not unit.owns(value)

        initial = [value.carry.initial for value in cone(roots, foreign) if value.op is ops.CARRY]
        initial += _if_no_steps(plan, unit, roots)
        unit.values = cone([*initial, *roots], foreign)
        axes = {axis for value in unit.values for axis in value.axes}
        unit.tiles = {axis: size for axis, size in plan.schedule.tiles[""].items() if axis in axes} | unit.tiles
        for value in filter(foreign, unit.values):
            carried = value.op is ops.CARRY
            reads[value.carry.update if carried else value].append(Read(unit, plan.turns * carried))

    carried_as = {carry.update: carry.name for carry in plan.kernel.carries}
    for value, readers in reads.items():
        stage = plan.kernel.staging[value]
        name = carried_as.get(value) or plan.kernel.name_of(value) or value.op.name
        while any(ring.name == name for ring in plan.rings):
            name += f"_{stage.name}"
        plan.rings.append(_ring(plan, name, value, owner[stage], readers))
    names = [ring.name for ring in plan.rings]
    for name, stated in plan.schedule.rings.items():
        if name not in names:
            raise SpecError(stated.where, f"no value `{name}` passes between stages{suggest(name, names)}")


def _if_no_steps(plan: Plan, unit: Unit, roots: list[Value]) -> list[Value]:
    """The initial values from earlier stages, which take the place of the loop's results if it has no step."""
    if not plan.has_cursors or unit.stages[-1].phase is not Phase.AFTER:
        return []
    used = cone(roots, lambda value: not unit.owns(value))
    carries = (carry for carry in plan.kernel.carries if carry.update in used)
    return [carry.initial for carry in carries if carry.initial in plan.kernel.staging]


def _ring(plan: Plan, name: str, value: Value, writer: Unit, reads: list[Read]) -> Ring:
    stated = plan.schedule.rings.get(name)
    where = stated.where if stated else value.where
    if value.dtype.kind != "float" and value.op is not ops.DOT and value.dtype != I8:
        raise SpecError(value.where, f"the condition `{name}` cannot pass between stages: form it where it is used")
    depth = 1
    for read in reads:
        # How many ticks after the write the read comes, and whether it is later in its tick.
        gap = read.unit.delay + read.distance - writer.delay
        later = plan.units.index(read.unit) > plan.units.index(writer)
        if gap < (0 if later else 1):
            raise SpecError(
                plan.schedule.where,
                f'"{read.unit.name}" would read `{name}` before "{writer.name}" has written it: lower its lead',
            )
        depth = max(depth, gap + (later or read.unit is writer))
        if read.distance and read.unit.engine == "cube":
            raise SpecError(
                read.unit.where, f"the cube cannot read the carried `{name}`: compute its operand in a vector stage"
            )
    if stated and stated.depth and stated.depth < depth:
        raise SpecError(where, f"with these leads {depth} slots of `{name}` are in use at once: write `ring({depth})`")

    users = (user for read in reads for user in read.unit.values if user.op is ops.DOT and read.unit.owns(user))
    products = [user for user in users if any(value in (operand, operand.source) for operand in user.args)]
    if writer.engine == "cube" and value.op is ops.RENAME:
        raise SpecError(value.where, "the cube writes only its products: rename this where it is used")
    wanted = {operand_type(product) for product in products}
    only_products = bool(wanted) and all(read.unit.engine == "cube" for read in reads)
    dtype = (stated and stated.dtype) or (next(iter(wanted)) if only_products else value.dtype)
    if wanted - {dtype}:
        needed = min(each.name for each in wanted - {dtype})
        raise SpecError(
            where, f"the cube needs `{name}` as {needed}: write `{name}: ring({depth}, {needed})` in `buffers`"
        )
    if dtype.kind != value.dtype.kind:
        raise SpecError(where, f"`{name}` has integers, so its ring keeps their type")
    layout = (stated and stated.layout) or value.axes
    if value.op is ops.FETCH and (layout, dtype) != (value.axes, value.dtype):
        raise SpecError(where, f"`{name}` can be read from its tensor directly, so its ring keeps that type and layout")
    if any(not unit.dimensions(layout[-1:]) for unit in (writer, *(read.unit for read in reads)) if len(layout) > 1):
        raise SpecError(
            where, f"a stage takes `each` of `{layout[-1].name}`, so give `{name}` a `layout` that starts with it"
        )
    if set(layout) != set(value.axes):
        raise SpecError(where, f"a layout of `{name}` orders its axes: {', '.join(axis.name for axis in value.axes)}")
    # One slot more than the least lets a writer on the other engine run on while the reader is at work.
    crosses = any(read.unit.engine != writer.engine for read in reads)
    depth += any(plan.is_shared(value, writer, read.unit) for read in reads)
    return Ring(name, value, writer, reads, dtype, layout, (stated and stated.depth) or max(depth, 1 + crosses), where)


def _check_unit(plan: Plan, unit: Unit) -> None:
    axes = {axis for value in unit.values for axis in value.axes}
    for axis, size in unit.tiles.items():
        if axis not in axes:
            raise SpecError(size.where, f'no value in "{unit.name}" has the axis `{axis.name}`: leave this tile out')
    for store in (store for store in unit.stores if plan.pipelined and store.param.role is Role.SUM):
        if not unit.dimensions(plan.kernel.store_axes(store)):  # the compiler would let the cube add it too
            problem = "beside a cube stage, a single number cannot be added to a `Sum`"
            raise SpecError(store.where, f"{problem}: keep an axis, and add along it in another kernel")
    if unit.engine == "cube":
        for product in (value for value in unit.values if value.op is ops.DOT and unit.owns(value)):
            for operand in filter(unit.owns, product.args):
                read = operand.source
                if unit.owns(read) and (read.op is not ops.TENSOR or read.dtype != operand_type(product)):
                    raise SpecError(
                        product.where, "the cube cannot compute or convert an operand: do that in a vector stage"
                    )
        touched = [(each.param, each.where) for each in unit.values if each.op is ops.TENSOR and unit.owns(each)]
        for param, where in (*touched, *((store.param, store.where) for store in unit.stores)):
            if is_strided(unit, param):  # the compiler would go through a vector core, with nothing to order that
                problem = f"the cube takes dense rows, and this has one element of `{param.axes[-1].name}` at a time"
                raise SpecError(where, f"{problem}: pass `{param.name}` through a vector stage")
        products = [ring.value for ring in plan.rings if ring.writer is unit] + [s.value for s in unit.stores]
        for store in unit.stores:
            if products.count(store.value) > 1:
                raise SpecError(store.where, "the cube writes each product once: write this from a vector stage")
            if set(store.value.axes) != set(plan.kernel.lanes(store.param.axes)):
                raise SpecError(store.where, "the cube cannot broadcast a product: write it from a vector stage")
            masked = {*plan.kernel.lanes(store.param.axes)} - {*store.param.axes}
            if short := plan.short_axes(store.value) - masked:
                problem = (
                    f"the cube leaves out the missing rows along `{short.pop().name}`: write this from a vector stage"
                )
                raise SpecError(store.where, problem)
        return
    if plan.whole_tasks:
        return
    if unit.split is None:
        raise SpecError(unit.where, f'say which axis the two vector cores share: `vector("{unit.name}", split=axis)`')
    written = [(ring.value.axes, ring.value.where) for ring in plan.rings if ring.writer is unit]
    in_parts = [store.value for store in unit.stores if plan.adds_parts(unit, store)]
    written += [(plan.kernel.store_axes(store), store.where) for store in unit.stores if store.value not in in_parts]
    for lanes, where in written:
        if unit.split not in lanes:
            raise SpecError(
                where,
                f"this has no axis `{unit.split.name}`, so both vector cores would write the same place: "
                "split along one of its own",
            )
    for value in filter(unit.owns, unit.values):
        if value.op in ops.REDUCTIONS and value.axis == unit.split and value not in in_parts:
            raise SpecError(
                value.where, f"each vector core holds half of `{unit.split.name}`: split along another axis"
            )
