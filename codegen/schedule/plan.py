"""The scheduled IR.

A pipelined kernel numbers the blocks of all of a program's tasks as consecutive *steps*. At each tick of its one
loop, every unit works on step `tick - delay`, so a lead reaches across the end of a task as it does within one.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import Location
from ..graph import (
    Axis,
    DType,
    Family,
    Kernel,
    Param,
    Phase,
    Role,
    Schedule,
    Size,
    Stage,
    Store,
    Value,
    Walk,
    cone,
    ops,
    optional_inputs,
)
from ..targets import Target

DEFAULT_STAGES = 2
MAX_DYNAMIC_BLOCK = 128  # for a bare `auto` on an axis whose size is not known when the kernel is compiled


@dataclass(eq=False)
class Unit:
    """Stages that run as one piece of code: one stage of a pipeline, or all the stages of a fused kernel."""

    kernel: Kernel
    name: str
    engine: str  # "cube", "vector", or a warp group
    split: Axis | None
    stages: list[Stage]
    tiles: dict[Axis, Size]
    delay: int = 0
    stores: list[Store] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)  # what it computes or loads, operands first

    @property
    def phase(self) -> Phase:
        return self.stages[0].phase

    @property
    def in_loop(self) -> bool:
        return self.phase is Phase.LOOP

    @property
    def where(self) -> Location:
        return self.stages[0].where

    def dimensions(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        """Those of its tiles: an axis that it takes `each` element of is none."""
        return tuple(axis for axis in axes if not (axis in self.tiles and self.tiles[axis].each))

    def adds(self, value: Value) -> bool:
        """Whether a value goes into what it adds to a `Sum`."""
        addends = (store.value for store in self.stores if store.param.role is Role.SUM)
        return value in cone(addends, lambda each: not self.owns(each))

    def owns(self, value: Value) -> bool:
        return value.op is not ops.CARRY and self.kernel.stage_of(value) in (None, *self.stages)


@dataclass(eq=False)
class Group:
    """Warps that run some of a kernel's stages, beside other such groups."""

    whole: Unit  # all of its stages, as one piece of code
    units: dict[Phase, Unit]  # the same by phase, as rings and flags see them
    copies: bool  # it only starts copies from global memory, which end by themselves
    kept: list[Value] = field(default_factory=list)  # what it forms before its loop, for later


@dataclass(frozen=True)
class Read:
    unit: Unit
    distance: int  # for a carried value, how many steps back its task's last one was


@dataclass(eq=False)
class Ring:
    """Slots that are private to a program, through which a value leaves its unit. On Ascend, in global memory."""

    name: str
    value: Value
    writer: Unit
    reads: list[Read]
    dtype: DType
    layout: tuple[Axis, ...]
    depth: int
    where: Location
    operands: list[tuple[Value, Value]] = field(default_factory=list)  # among warp groups: each with its product
    elastic: bool = False  # it has one slot where the plan is short of room

    @property
    def rounds(self) -> bool:
        """Whether the schedule has made it narrower than the value, for a reader that would not round it anyway."""
        return self.dtype != self.value.dtype and any(read.unit.engine == "vector" for read in self.reads)

    @property
    def per_task(self) -> bool:
        return self.writer.phase is not Phase.LOOP

    @property
    def only_carried(self) -> bool:
        """Nothing reads a task's last step, so a task of one block never touches this ring."""
        return all(read.distance for read in self.reads)


@dataclass(frozen=True, eq=False)
class Flag:
    """Once `sender` has finished step i, `receiver` may begin step i + `ahead`."""

    id: int
    sender: Unit
    receiver: Unit
    ahead: int
    where: Location
    per_task: bool = False  # it counts tasks, and not steps
    roomy: bool | None = None  # if it is needed only where elastic rings have all of their slots, or only where not


@dataclass(eq=False)
class Knob:
    """A block or tile size, or whether something is held (1) or not (0): one compile-time parameter of the kernel."""

    name: str
    axis: Axis
    size: Size | None  # None: the axis is held whole
    unit: Unit | None  # the tile's; None for a block
    granule: int  # sizes are multiples of it
    divides: bool = False  # a tile that must divide its block. The others leave a last tile that is masked.
    held: bool = False
    bounds: list[tuple[Any, Any]] = field(default_factory=list)  # sympy expressions: the size is at most each a // b


@dataclass(eq=False)
class Plan:
    family: Family
    schedule: Schedule
    target: Target
    units: list[Unit] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    rings: list[Ring] = field(default_factory=list)
    flags: list[Flag] = field(default_factory=list)
    knobs: list[Knob] = field(default_factory=list)  # in the order in which the rule settles them

    @property
    def kernel(self) -> Kernel:
        return self.schedule.kernel

    @property
    def name(self) -> str:
        return f"{self.kernel.name}_{self.target.name}"

    @property
    def pipelined(self) -> bool:
        return self.schedule.pipelined

    @property
    def whole_tasks(self) -> bool:
        """Whether each vector core of a pipeline takes tasks of its own, and not half of each. A step has several."""
        vector = [stage for stage in self.kernel.stages if stage.engine == "vector"]
        return self.pipelined and bool(vector) and not self.kernel.loop and not any(stage.split for stage in vector)

    @property
    def members(self) -> int:
        """The tasks in a step, if the vector cores take whole ones."""
        return self.schedule.interleave or 2 if self.whole_tasks else 1

    @property
    def turns(self) -> int:
        """How many tasks take turns at the steps of a pipeline's loop."""
        return self.schedule.interleave or 1 if self.kernel.loop else 1

    @property
    def leading(self) -> int:
        """On how many of the tasks' first axes their steps depend. Those that take turns differ only in the others."""
        bounds = cone(each for window in self.kernel.windows.values() for each in (window.first, window.end))
        used = {axis for value in bounds for param in value.tensors for axis in param.axes}
        used |= {value.axis for value in bounds if value.op in (ops.POSITION, ops.FIRST, ops.LAST)}
        return max((place for place, walk in enumerate(self.kernel.tasks, 1) if walk.axis in used), default=1)

    @property
    def persistent(self) -> bool:
        """Whether a program takes many tasks. That always pays if it holds something from one to the next."""
        held = self.schedule.held
        return self.target.persistent or any(isinstance(x, Param) or not self.kernel.walked_by(x) for x in held)

    @property
    def has_products(self) -> bool:
        return any(value.is_product for value in self.kernel.values)

    @property
    def warps(self) -> tuple[int, int]:
        """The least and the most. Products want one warp group, or two."""
        stated = self.schedule.warps
        return (stated, stated) if stated else (4, 8) if self.has_products else (1, 16)

    @property
    def prefetches(self) -> bool:
        """Triton pipelines a loop's loads by itself only if they feed a product. A scan waits for every one."""
        return bool(self.schedule.stages and (self.kernel.loop or self.kernel.slide)) and (
            not self.has_products or bool(self.kernel.cut)
        )

    @property
    def free_step(self) -> str | None:
        """The block of a loop with products, if no other size depends on it."""
        blocks = (walk.axis for walk in self.kernel.loop if walk.blocked and self.has_products)
        free = (axis for axis in blocks if self.schedule.blocks[axis].auto and axis not in self.schedule.tiles[""])
        return next(map(block_name, free), None)

    @property
    def has_residents(self) -> bool:
        return any(self.is_sliced(each.axes) for each in (*self.kernel.carries, *self.schedule.held))

    @property
    def read_ahead(self) -> list[Value]:
        """The held lists of a kernel with residents."""
        loads = (each for each in self.schedule.held if isinstance(each, Value) and each.op is ops.TENSOR)
        return [value for value in loads if value.param.listed and self.is_sliced(value.axes)]

    @property
    def multibuffered(self) -> bool:
        """Whether Ascend's compiler may keep two copies of what a loop loads.

        Beside a list that is read ahead, the room is better spent on longer tiles. And where a loop's only vector
        instruction adds a load to a total, back ends from 1.1.0 on would leave out the barrier between its steps.
        """
        totals = [carry.update.args for carry in self.kernel.carries]
        totals += [(store.value,) for store in self.kernel.stores if store.param in self.schedule.held]
        bare = any(all(not operand.args for operand in operands) for operands in totals)
        return self.pipelined or not (self.read_ahead or (bare and self.target.needs("single_buffer_sums")))

    @property
    def has_cursors(self) -> bool:
        """Whether a pipeline's tasks can differ in their number of steps."""
        return any(map(self.counts_for_each_task, self.kernel.loop))

    def counts_for_each_task(self, walk: Walk) -> bool:
        phantom = self.pipelined and walk.axis.dynamic and walk.blocked  # a step even where there is no block
        return walk in self.kernel.loop and (self.kernel.is_ranged(walk.axis) or phantom)

    def arrives_rounded(self, unit: Unit, value: Value) -> bool:
        """Whether it rounds what its ring has already rounded so, and is then no work."""
        if not (self.pipelined and value.op is ops.ROUNDED) or unit.owns(value.args[0]):
            return False
        return any((ring.value, ring.dtype) == (value.args[0], value.rounding) for ring in self.rings)

    def folds_late(self, unit: Unit, value: Value) -> bool:
        """Whether a sum along rows adds up whole tiles, and folds each row once. A fold costs as much as 200 adds."""
        if not (self.pipelined and unit.engine == "vector" and value.op is ops.SUM and value.axis in unit.tiles):
            return False
        axes = unit.dimensions(ordered(self, value.args[0].axes))
        return len(axes) == 2 and axes[1] == value.axis and not value.axis.links

    def always_works(self, unit: Unit) -> bool:
        """Whether a unit loads and stores something whenever its turn comes."""
        written = [ring.value for ring in self.rings if ring.writer is unit]
        sure = [value for value in written if not optional_inputs(value) and value.op is not ops.FETCH]
        idles = self.kernel.skips or self.whole_tasks or self.turns > 1
        return not idles and bool(sure or unit.stores)

    def is_sequential(self, unit: Unit) -> bool:
        """Whether its signals are sure to follow its waits. An Ascend core has a pipe for loads and one for stores.

        A group that copies signals only that its copies have landed.
        """
        return not self.group_of(unit).copies if self.groups else self.always_works(unit)

    @property
    def launched_groups(self) -> list[Group]:
        """The last has the kernel's own warps, and its arguments take no registers. So it is one that carries."""
        return sorted(self.groups, key=lambda group: any(v.carried and len(v.axes) > 1 for v in group.whole.values))

    def short_of_room(self) -> "Plan":
        return replace(self, rings=[replace(ring, depth=1) if ring.elastic else ring for ring in self.rings], flags=[])

    def group_of(self, unit: Unit) -> Group:
        return next(group for group in self.groups if unit in group.units.values())

    def meaning(self, flag: Flag) -> tuple[str, ...]:
        """The rings that it is about, and then their state."""
        ends = {"ready": (flag.sender, flag.receiver), "free": (flag.receiver, flag.sender)}
        for state, (writer, reader) in ends.items():
            rings = (each for each in self.rings if each.writer is writer and any(r.unit is reader for r in each.reads))
            if names := [ring.name for ring in rings]:
                return *names, state
        return flag.sender.name, "done"

    def adds_parts(self, unit: Unit, store: Store) -> bool:
        """Whether each vector core and each tile adds its own part of a sum to a `Sum`."""
        value = store.value
        if not (self.pipelined and store.param.role is Role.SUM and value.op is ops.SUM and unit.owns(value)):
            return False
        users = [each for each in self.kernel.values if value in each.args]
        alone = not users and sum(other.value is value for other in self.kernel.stores) == 1
        plain = not (store.live or store.targets) and set(value.axes) == set(self.kernel.store_axes(store))
        return alone and plain and value.axis == unit.split

    def is_shared(self, value: Value, writer: Unit, reader: Unit) -> bool:
        """Without `sub_vec_id`, one vector core writes a ring, and both read it for their halves of an atomic add."""
        shared = self.whole_tasks and writer.engine == reader.engine == "vector" and reader.adds(value)
        return shared and self.target.needs("spare_slot")

    def follows_links(self, unit: Unit) -> bool:
        """Whether a unit reads or writes the tensors of a chain's links."""
        fetches = any(value.op is ops.FETCH and value.axes[0].links for value in unit.values)
        return fetches or any(store.targets for store in unit.stores)

    def shares_evenly(self, axis: Axis) -> bool:
        """Whether the vector cores halve what there is of a block, not the block.

        Which core has an element then varies, so no ring may pass it from one vector stage to another.
        """
        pairs = ((ring.writer, read.unit) for ring in self.rings for read in ring.reads)
        return self.kernel.is_ranged(axis) and not any(a.split == axis and b.split for a, b in pairs)

    def share_granule(self, axis: Axis) -> int:
        """What each vector core's part of a block is a multiple of."""
        return next(knob.granule for knob in self.knobs if knob.name == block_name(axis)) // 2

    def short_axes(self, value: Value) -> set[Axis]:
        """The axes along which the cube leaves out what a sequence's last piece lacks, instead of forming zeros."""
        if not self.target.needs("mask_short_products"):
            return set()
        if value.op is ops.TENSOR:
            return set(self.kernel.rows_of(value.param).values())
        if (stage.engine != "cube") if (stage := self.kernel.stage_of(value)) else value.op is not ops.RENAME:
            return set()
        names = value.renaming
        return {names.get(axis, axis) for operand in value.args for axis in self.short_axes(operand)} & set(value.axes)

    def is_exact(self, axis: Axis) -> bool:
        """Whether its tiles span it exactly, at every size that it can have."""
        parted = any(axis.original in (a.original for a in (*unit.tiles, unit.split) if a) for unit in self.units)
        whole = not parted and axis not in self.schedule.blocks and axis != self.schedule.two_powers
        whole &= not self.groups  # their tiles have at least 64
        return whole and bool(axis.choices) and all(size >= 16 and size.bit_count() == 1 for size in axis.choices)

    def is_sliced(self, axes: Iterable[Axis]) -> bool:
        """Whether something with these axes, if it stays on chip, is worked on one tile at a time."""
        return not self.pipelined and any(axis in self.schedule.tiles[""] for axis in axes)


def ordered(plan: Plan, axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: axis == plan.schedule.last))


def product_axes(plan: Plan, unit: Unit, product: Value) -> tuple[Axis, ...]:
    """The rows and columns of a product in a fused kernel, or in a warp group.

    There it is formed the way round that it is carried or stored. Otherwise its rows are the task's: a thread has few
    rows and many columns, so what a task has for each row then takes few registers.
    """
    if plan.groups:
        kernel = plan.kernel
        kept = (*(carry.axes for carry in kernel.carries), *map(kernel.store_axes, kernel.stores))
        own = tuple(sorted(product.axes, key=lambda axis: Walk(axis, blocked=True) not in kernel.tasks))
        return next((axes for axes in kept if set(axes) == set(own)), own)
    return ordered(plan, unit.dimensions(product.axes))


def is_strided(unit: Unit, param: Param) -> bool:
    """Whether a unit takes a matrix of a tensor, but only one element of each row."""
    lanes = unit.dimensions(unit.kernel.lanes(param.axes))
    return len(lanes) > 1 and param.axes[-1] not in lanes and param.axes[-1].at_most > 1


def block_name(axis: Axis) -> str:
    return f"{axis.leader.name}_block"


def name_of(plan: Plan, held: Value | Param) -> str:
    return held.name if isinstance(held, Param) else plan.kernel.name_of(held)


def held_name(plan: Plan, held: Value | Param) -> str:
    return f"{name_of(plan, held)}_held".lower()


def tile_name(unit: Unit, axis: Axis) -> str:
    return f"{unit.name.lower()}_{axis.name}" if unit.name else f"{axis.name}_tile"
