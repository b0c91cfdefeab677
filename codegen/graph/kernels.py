"""A kernel: what its tasks and its loop walk, what it carries, and what it stores."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Literal

from ..dtypes import F32
from ..errors import Location
from . import ops
from .axes import UNIT, Axis, elements
from .params import Condition, Param, Role
from .values import Carry, Value, cone, index_tensors

Engine = Literal["cube", "vector"]


class Phase(Enum):
    BEFORE = "before"  # the loop; also every stage of a kernel that has none
    LOOP = "loop"
    AFTER = "after"


@dataclass(frozen=True)
class Stage:
    name: str
    engine: Engine
    split: Axis | None
    phase: Phase
    where: Location


def loose_stage(phase: Phase, where: Location) -> Stage:
    """That of a kernel which states none: all of a phase."""
    return Stage({Phase.BEFORE: "form", Phase.LOOP: "step", Phase.AFTER: "finish"}[phase], "vector", None, phase, where)


@dataclass(frozen=True)
class Walk:
    """An axis that tasks or the loop go along, in blocks or one element at a time."""

    axis: Axis
    blocked: bool
    backwards: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Slide:
    """Each position of an axis has the last few rows at hand."""

    axis: Axis
    taps: Axis  # those rows; the last is the position's own
    step: Axis | None  # its size is the distance between taps, and a task has the positions of one remainder


@dataclass(frozen=True)
class Window:
    """The part of an axis that a task sees. Where the bounds vary within the task's block, it is their hull."""

    first: Value
    end: Value
    picks: Value | None  # an index list: a chain visits what it names instead of the whole window
    where: Location
    inside: Value | None = None  # if the bounds move with a block's positions: the test against each one's own
    stated: tuple[Value, ...] = ()  # the first and the end of each position
    among: Axis | None = None  # the tasks along this axis have windows that cover the axis, and do not overlap

    @property
    def from_zero(self) -> bool:
        return self.first.is_constant(0)


@dataclass(frozen=True)
class Store:
    param: Param
    value: Value
    stage: Stage
    where: Location
    live: Value | None = None  # for a scatter: `within(index, axis)`
    when: Condition = ()
    targets: tuple[Param, ...] = ()  # for a scatter along a chain: one for each link, the first being `param`
    at: tuple[Value, ...] = ()  # for a plain store by index: `within(index, axis)` of each axis that is indexed

    @property
    def tests(self) -> tuple[Value, ...]:
        """Those of its indices."""
        return *filter(None, [self.live]), *self.at

    @property
    def needs(self) -> tuple[Value, ...]:
        return self.value, *self.tests


@dataclass(eq=False)
class Kernel:
    name: str
    doc: str
    params: list[Param]
    tasks: list[Walk]
    where: Location
    loop: list[Walk] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    windows: dict[Axis, Window] = field(default_factory=dict)
    limits: dict[Axis, int] = field(default_factory=dict)  # a task has so many positions at most, and holds them whole
    slide: Slide | None = None
    by_element: tuple[Axis, ...] = ()  # tiled by `each`, whatever the schedule
    supplied: bool = False  # by the generator, with its schedules
    ranks: bool = False  # `top(...)`, which has no body: the support code runs it
    # A value with no stage is cheap and made from inputs alone, so each stage that needs it computes it.
    staging: dict[Value, Stage] = field(default_factory=dict)
    naming: dict[Value, str] = field(default_factory=dict)

    def stage_of(self, value: Value) -> Stage | None:
        return self.staging.get(value)

    def name_of(self, value: Value) -> str:
        """Empty if the spec gives it none."""
        return self.naming.get(value, "")

    def summed_product(self, value: Value) -> Value | None:
        """The product in `sum(dot(...), over=axis)`, if one cube stage forms both."""
        stage = self.stage_of(value)
        if not (value.op is ops.SUM and stage and stage.engine == "cube"):
            return None
        return value.args[0] if (value.args[0].op, self.stage_of(value.args[0])) == (ops.DOT, stage) else None

    @property
    def inputs(self) -> list[Param]:
        return [param for param in self.params if not param.is_result]

    @property
    def results(self) -> list[Param]:
        return [param for param in self.params if param.is_result]

    @property
    def updated(self) -> list[Param]:
        return [param for param in self.params if param.in_place]

    @property
    def walks(self) -> list[Walk]:
        return self.tasks + self.loop

    @property
    def list_axis(self) -> Axis | None:
        """The axis of the kernel's lists. Its loop walks them, in one launch for each group of their tensors."""
        return next((param.axes[0] for param in self.params if param.listed), None)

    @property
    def chain(self) -> Axis | None:
        return next((axis for axis in (*(walk.axis for walk in self.loop), *self.limits) if axis.links), None)

    @property
    def cut(self) -> Axis | None:
        """The pieces that it walks. Tensors along the axis that they are cut from show a piece's rows."""
        return next((walk.axis for walk in self.walks if walk.axis.cut), None)

    @property
    def joint(self) -> Walk | None:
        """The ragged axis that tasks walk along with its sequences, so that there are few tasks beyond their ends."""
        return self.tasks[1] if len(self.tasks) > 1 and self.tasks[1].axis.ragged == self.tasks[0].axis else None

    @property
    def spare_axes(self) -> list[Axis]:
        return list(dict.fromkeys(a for param in self.params for a in elements(param.axes) if a.spare))

    @property
    def skips(self) -> bool:
        """Whether some work depends on run-time bounds, and may be left out."""
        ranged = any(self.is_ranged(walk.axis) for walk in self.walks if walk.blocked or walk.axis.cut)
        ranged |= any(walk.axis in self.windows for walk in self.loop)
        return ranged or bool(self.joint or self.limits) or any(walk.axis.dynamic for walk in self.loop)

    def is_ranged(self, axis: Axis) -> bool:
        """Whether each task has bounds of its own along an axis."""
        return bool(axis.ragged or axis.links or axis.leader in self.windows or axis.leader in self.limits)

    def store_axes(self, store: Store) -> tuple[Axis, ...]:
        """The lanes that a store writes, in the order of memory."""
        if store.at:
            return self.indexed_lanes(store.param, store.at)
        lanes = self.lanes(store.param.axes[2 * self.leads_in(store.param) :])
        if store.targets:
            assert self.chain
            return self.chain, *lanes[1:]
        if store.live and store.live.axis == store.param.axes[-1]:
            return *lanes[:-1], store.live.axes[0]
        return (store.live.axes[0], lanes[1]) if store.live else lanes

    def indexed_lanes(self, param: Param, at: Sequence[Value]) -> tuple[Axis, ...]:
        """A tensor's, with those of each index in place of the axis that it points into."""
        indices = {each.axis: each.axes for each in at}
        return tuple(dict.fromkeys(lane for axis in param.axes for lane in indices.get(axis, self.lanes([axis]))))

    def is_scattered(self, result: Param) -> bool:
        return any(store.at for store in self.stores_to(result))

    def old_values(self, roots: Iterable[Value], carried: bool = True) -> list[Value]:
        """The reads of `InOut` tensors that some values need: with `carried`, also by way of earlier steps."""
        found = cone(roots, lambda each: each.op is ops.CARRY and not carried)
        return [value for value in found if any(tensor.in_place for tensor in value.tensors)]

    def untiled(self) -> set[Axis]:
        """Where it reads what it updates, the axes along which a tile could be read after it is written."""
        if not (reads := self.old_values(self.values)):
            return set()
        updates = [store for store in self.stores if store.param.in_place]
        accesses = [*((each.axes, each.args) for each in reads), *((self.store_axes(s), s.at) for s in updates)]
        found = {axis for axes, _ in accesses for axis in axes}
        if self.loop:
            return found
        own = ({*axes}.difference(*(index.axes for index in at)) for axes, at in accesses)
        found -= set.intersection(*own)
        walked = {walk.axis for walk in self.walks}
        for value in (each for each in cone(store.value for store in updates) if each.reduces):
            # Within the tiles of its other axes, a reduction would be formed again.
            found |= {*value.axes} if walked.issuperset(value.axes) else {value.axis}
        return found

    def leads_in(self, result: Param) -> bool:
        """Whether a result takes what is folded onto the rows before each sequence. Its first two axes find them."""
        folded = any(store.value.op is ops.FOLD for store in self.stores_to(result))
        return bool(self.slide and folded and self.slide.axis not in result.axes)

    def rows_of(self, param: Param) -> dict[Axis, Axis]:
        """If a tensor has the axis that the kernel cuts: that axis, with a piece's rows."""
        return dict(walk.axis.cut for walk in self.walks if walk.axis.cut and walk.axis.cut[0] in param.axes)

    def stores_to(self, result: Param) -> list[Store]:
        return [store for store in self.stores if result in (store.param.whole, *store.targets)]

    def states(self) -> dict[Carry, Param]:
        """The tensors through which carried values pass from one group's launch to the next."""
        walked = tuple(walk.axis for walk in self.tasks)
        return {
            carry: Param(f"{carry.name}_state", Role.OUT, F32, tuple(dict.fromkeys(walked + carry.axes)), carry.where)
            for carry in self.carries
            if self.list_axis
        }

    def written_when(self, result: Param) -> list[Condition]:
        """The conditions of a result's stores, with the two arms of an `if` merged. A `Sum` always has contents."""
        found = {() if result.role is Role.SUM else s.when for s in self.stores_to(result)}
        while arms := [when for when in found if when and (*when[:-1], (when[-1][0], not when[-1][1])) in found]:
            found = found - set(arms) | {when[:-1] for when in arms}
        return [()] if self.ranks else sorted(found)

    def switches_results(self, switch: Param) -> bool:
        return any(switch.name in dict(when) for result in self.results for when in self.written_when(result))

    def walked_by_tensor(self, param: Param) -> set[Axis]:
        """Its axes, and the pieces of any that is cut."""
        return {*param.axes, *([self.cut] if self.cut and self.rows_of(param) else [])}

    def narrowed(self, param: Param) -> list[Axis]:
        """The axes along which it sees only a window of a tensor."""
        parted = {**{axis: None for axis, window in self.windows.items() if not window.among}, **self.limits}
        return [axis for axis in parted if axis in self.walked_by_tensor(param)]

    def walked_by(self, value: Value) -> set[Axis]:
        """The walked axes along which a value changes."""
        axes: set[Axis] = set()
        for part in cone([value]):
            axes.update(part.axes, *map(self.walked_by_tensor, part.tensors))
            axes.update([part.axis.ragged] if part.op is ops.LENGTH and part.axis.ragged else ())
            axes.update(walk.axis for walk in self.tasks if self.windows and part.op not in (ops.CONSTANT, ops.SCALAR))
            axes.update([part.axis] if part.op is ops.POSITION else ())
            axes.update(walk.axis for walk in self.loop if part.op is ops.CARRY)
        return {axis.leader for axis in axes} & {walk.axis for walk in self.walks}

    def lanes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        rows = dict(walk.axis.cut for walk in self.walks if walk.axis.cut)
        return tuple(
            rows.get(axis, axis) for axis in axes if axis != UNIT and Walk(axis, blocked=False) not in self.walks
        )

    @cached_property
    def values(self) -> list[Value]:
        """Everything that reaches a result, operands first."""
        return cone([*(store.value for store in self.stores), *(each for store in self.stores for each in store.tests)])

    def lane_axes(self) -> list[Axis]:
        stored = (axis for store in self.stores for axis in self.store_axes(store))
        return list(dict.fromkeys([*(axis for value in self.values for axis in value.axes), *stored]))

    def indexed_axis(self, param: Param) -> Axis | None:
        """The axis whose positions an index tensor holds."""
        found = [axis for axis, window in self.windows.items() if window.picks and window.picks.param == param]
        found += [value.axis for value in self.values if value.op is ops.WITHIN and param in value.args[0].params]
        tests = [each for value in self.values if value.op is ops.LOOKUP for each in value.args]
        tests += [each for store in self.stores for each in store.at]
        found += [each.axis for each in tests if param in index_tensors(each.args[0])]
        return found[0] if found else None

    def destinations(self) -> set[Param]:
        """The index tensors of its plain stores. Two tasks must not find the same position there."""
        found: set[Param] = set()
        for index in (each.args[0] for store in self.stores for each in store.at):
            sources = {param for value in cone([index]) for param in value.tensors if param.dtype.kind == "index"}
            found |= index_tensors(index) or sources
        return found

    def fetched(self) -> list[Param]:
        """The inputs that are read along a chain or through pages, where one address serves several tensors."""
        fetches = [value for value in self.values if value.op is ops.FETCH]
        return [tensor for value in (*self.picks(), *fetches) for tensor in value.tensors]

    def picks(self) -> list[Value]:
        """The index lists of its windows."""
        return [window.picks for window in self.windows.values() if window.picks]
