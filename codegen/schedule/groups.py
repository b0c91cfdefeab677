"""Deals a kernel's stages to warp groups, and gives a ring in shared memory to what passes between them.

Each group goes through the program's tasks and steps at its own pace. It has a unit for each phase. Tensor cores read
shared memory, so every operand of a product has a ring too, even within one group.
"""

from collections import defaultdict

from ..errors import SpecError, suggest
from ..graph import F32, I8, Axis, DType, Phase, Stage, Value, cone, operand_type, ops
from .plan import Group, Plan, Read, Ring, Unit, product_axes
from .units import check_shapes

COPY = "copy"  # the group that brings matrices from global memory
_LOADS = (ops.TENSOR, ops.GATHER, ops.FETCH)


def build_groups(plan: Plan) -> None:
    kernel, stated = plan.kernel, plan.schedule.groups
    named = {name for names in stated for name in names}
    plan.groups = [_group(plan, COPY, [stage for stage in kernel.stages if stage.name not in named], copies=True)]
    plan.groups += [_group(plan, names[0], [each for each in kernel.stages if each.name in names]) for names in stated]
    for param in (
        param for param in kernel.params if param.in_place or param.dtype == I8 or kernel.is_scattered(param)
    ):
        raise SpecError(plan.schedule.where, f"warp groups have no `InOut`, `scatter` or i8, such as `{param.name}`")
    for value in (value for value in kernel.values if value.op is ops.LOOKUP or value.dtype == I8):
        raise SpecError(value.where, "warp groups gather only whole rows, and have no i8")
    needs = _Needs(plan)
    for store in kernel.stores:
        if (group := needs.owner[store.stage]).copies:
            raise SpecError(plan.schedule.where, f'"{store.stage.name}" writes a result: put it in a group')
        group.whole.stores.append(store)
        for value in filter(None, [store.value, store.live]):
            needs.add(value, group.units[store.stage.phase])
    order = cone([*kernel.values, *(carry.initial for carry in kernel.carries)])
    plan.rings.sort(key=lambda ring: order.index(ring.value))
    for group in plan.groups:
        for unit in group.units.values():
            unit.values = [value for value in order if value in needs.of[unit]]
        group.whole.values = [value for value in order if any(value in needs.of[u] for u in group.units.values())]
        _check_group(plan, group)
    plan.groups = [group for group in plan.groups if group.whole.values]
    plan.units = [unit for group in plan.groups for unit in group.units.values()]
    names = [ring.name for ring in plan.rings]
    for name, options in plan.schedule.rings.items():
        if name not in names:
            raise SpecError(options.where, f"no value `{name}` has a ring{suggest(name, names)}")
        if options.dtype or options.layout:
            raise SpecError(options.where, f"on {plan.target.title}, a schedule gives only a ring's depth")


def _group(plan: Plan, name: str, stages: list[Stage], copies: bool = False) -> Group:
    kernel, schedule, engine = plan.kernel, plan.schedule, name if copies else f'"{name}"'
    tiles = {axis: size for stage in stages for axis, size in schedule.tiles.get(stage.name, {}).items()}
    units = {}
    for phase in list(Phase) if kernel.loop else [Phase.BEFORE]:
        own = Stage(f"{engine} {phase.value}", "vector", None, phase, schedule.where)
        units[phase] = Unit(kernel, own.name, engine, None, [own, *(s for s in stages if s.phase is phase)], tiles)
    return Group(Unit(kernel, name, engine, None, stages, tiles), units, copies)


class _Needs:
    """Works back from the stores to what each unit forms, and makes the rings on the way."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.kernel = plan, plan.kernel
        self.owner = {stage: group for group in plan.groups for stage in group.whole.stages}
        self.groups = {unit: group for group in plan.groups for unit in group.units.values()}
        self.of: defaultdict[Unit, set[Value]] = defaultdict(set)
        # The tensors that are copied: those that products take as they are, and any that the schedule gives a ring.
        operands = [(each.source, operand_type(v)) for v in self.kernel.values if v.op is ops.DOT for each in v.args]
        operands += [(v, v.dtype) for v in self.kernel.values if self.kernel.name_of(v) in plan.schedule.rings]
        self.copied = {value for value, dtype in operands if value.op is ops.TENSOR and value.dtype == dtype}

    def add(self, value: Value, unit: Unit) -> None:
        group, stage = self.groups[unit], self.kernel.stage_of(value)
        if stage and self.owner[stage] is group and stage.phase is not unit.phase:
            group.kept += [value] * (stage.phase is Phase.BEFORE)
            self.add(value, group.units[stage.phase])
        elif value not in self.of[unit]:
            self.of[unit].add(value)
            if stage and self.owner[stage] is not group:
                writer = self._writer(value, stage, unit)
                self._ring(value, value.dtype if self.groups[writer].copies else F32, writer, unit)
            elif value in self.copied and not group.copies:
                self._ring(value, value.dtype, self._copier(value), unit)
            else:
                self._operands(value, unit)

    def _operands(self, value: Value, unit: Unit) -> None:
        group = self.groups[unit]
        if value.carried:
            if self.owner[stage := self.kernel.staging[value.carry.update]] is not group:
                raise SpecError(
                    self.plan.schedule.where,
                    f'`{value.carry.name}` stays in the registers of "{stage.name}": '
                    "put the stages that read it in that group",
                )
            self.add(value.carry.update, group.units[Phase.LOOP])
        for carry in (carry for carry in self.kernel.carries if carry.update is value):
            group.kept.append(carry.initial)
            self.add(carry.initial, group.units[Phase.BEFORE])
        for operand in value.args:
            if value.op is not ops.DOT:
                self.add(operand, unit)
                continue
            source, dtype = operand.source, operand_type(value)
            if not has_16_bits(self.plan, dtype):
                problem = f"on {self.plan.target.title}, a product's operands have 16 bits: give it such a `dtype`"
                raise SpecError(value.where, problem)
            if stage_of_source := self.kernel.stage_of(source):
                writer = self._writer(source, stage_of_source, unit)
            elif source in self.copied and source.dtype == dtype:
                writer = self._copier(source)
            else:
                writer = unit
            self._ring(source, dtype, writer, unit).operands.append((operand, value))

    def _copier(self, tensor: Value) -> Unit:
        stepped = self.kernel.walked_by(tensor) & {walk.axis for walk in self.kernel.loop}
        return self.plan.groups[0].units[Phase.LOOP if stepped else Phase.BEFORE]

    def _writer(self, value: Value, stage: Stage, reader: Unit) -> Unit:
        """What a loop has carried leaves its group once, after the last step."""
        ended = (stage.phase, reader.phase) == (Phase.LOOP, Phase.AFTER)
        return self.owner[stage].units[Phase.AFTER if ended else stage.phase]

    def _ring(self, value: Value, dtype: DType, writer: Unit, reader: Unit) -> Ring:
        plan = self.plan
        ring = next((r for r in plan.rings if (r.value, r.dtype, r.writer) == (value, dtype, writer)), None)
        if not ring:
            carried = (carry.name for carry in self.kernel.carries if carry.update is value and not writer.in_loop)
            name = next(carried, "") or self.kernel.name_of(value) or value.op.name
            ring = Ring(name, value, writer, [], dtype, natural_axes(plan, value), 1, value.where)
            plan.rings.append(ring)
            _check_ring(plan, ring, self.groups[writer])
            self.add(value, writer)
        first, second = (plan.groups.index(self.groups[unit]) for unit in (writer, reader))
        if first > second:
            problem = f"values go from a group to later ones, and `{ring.name}` goes from {writer.engine} back to"
            raise SpecError(plan.schedule.where, f"{problem} {reader.engine}: put those stages in one group")
        ring.reads += [Read(reader, 0)] * (Read(reader, 0) not in ring.reads)
        # A second slot lets the writer run on. What lasts through a whole loop is not worth one.
        lasts = bool(self.kernel.loop) and ring.per_task
        stated = plan.schedule.rings.get(ring.name)
        ring.elastic = bool(stated and stated.elastic)
        ring.depth = (stated and stated.depth) or max(ring.depth, 1 + (first != second and not lasts))
        return ring


def has_16_bits(plan: Plan, dtype: DType) -> bool:
    """The working type counts, since where it is wider, another kernel runs."""
    return dtype.widest == 2 or (dtype.is_variable and dtype == plan.family.working_type)


def natural_axes(plan: Plan, value: Value) -> tuple[Axis, ...]:
    """In the order in which it is formed: a product's, or else that of its first operand that has them all."""
    if value.op is ops.DOT:
        return product_axes(plan, plan.groups[0].whole, value)
    if value.op is ops.RENAME:
        return tuple(value.renaming.get(axis, axis) for axis in natural_axes(plan, value.args[0]))
    alike = (each for each in value.args if len(each.axes) == len(value.axes))
    first = next(alike, None) if value.op.form is ops.Form.ELEMENTWISE and value.op is not ops.SWITCH else None
    return natural_axes(plan, first) if first else value.axes


def _check_ring(plan: Plan, ring: Ring, writer: Group) -> None:
    value = ring.value
    if value.dtype.kind != "float" or not value.axes:
        problem = "a ring holds a vector or a matrix of floats"
        raise SpecError(value.where, f"on {plan.target.title}, {problem}: form `{ring.name}` where it is used")
    if not writer.copies:
        return
    if (stage := plan.kernel.stage_of(value)) and (value.op not in _LOADS or ring.dtype != value.dtype):
        raise SpecError(
            plan.schedule.where, f'"{stage.name}" does more than gather rows for a product: put it in a group'
        )
    if len(value.axes) != 2 or not has_16_bits(plan, value.dtype):
        raise SpecError(value.where, f"only matrices of 16 bits are copied to a ring, and `{ring.name}` is none")
    if value.axes[-1].dynamic or any(tensor.axes[-1] != value.axes[-1] for tensor in value.tensors):
        problem = (
            f"on {plan.target.title}, the rows of `{ring.name}` must lie along its tensor's last axis, a static one"
        )
        raise SpecError(value.where, problem)


def _check_group(plan: Plan, group: Group) -> None:
    whole, where = group.whole, plan.schedule.where
    if group.copies and any(value.op is ops.DOT or value.carried for value in whole.values):
        raise SpecError(where, "a stage that is in no group may only gather rows for a product")
    for value in whole.values:
        if len(value.axes) > 2 or value.op is ops.CUMSUM:
            problem = "a running sum" if value.op is ops.CUMSUM else "a value of more than two axes"
            raise SpecError(value.where, f"warp groups cannot form {problem}: leave out the schedule for them")
    staying = [*group.kept, *(value for value in whole.values if value.carried)]
    for axis, size in whole.tiles.items():
        if size.each or axis.dynamic or axis in plan.schedule.blocks or any(axis in each.axes for each in staying):
            raise SpecError(
                size.where,
                "a group tiles only static axes that are not walked, and along which it carries nothing",
            )
    check_shapes(plan, whole)
