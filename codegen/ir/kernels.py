"""A kernel: what its tasks and its loop walk, what it carries, and what it stores."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..axes import UNIT, Axis, elements
from ..errors import Location
from .params import F32, Condition, Param, Role
from .values import Stage, Value, cone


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

    @property
    def from_zero(self) -> bool:
        return (self.first.op, self.first.detail) == ("constant", 0.0)


@dataclass(eq=False)
class Carry:
    name: str
    axes: tuple[Axis, ...]
    initial: Value
    update: Value  # at the end of a step; after the loop, the result
    where: Location


@dataclass(frozen=True)
class Store:
    param: Param
    value: Value
    stage: Stage
    where: Location
    live: Value | None = None  # for a scatter: `within(index, axis)`
    when: Condition = ()
    targets: tuple[Param, ...] = ()  # for a scatter along a chain: one for each link, the first being `param`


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
    slide: Slide | None = None
    ranks: bool = False  # `top(...)`, which has no body: the support code runs it

    @property
    def inputs(self) -> list[Param]:
        return [param for param in self.params if not param.is_result]

    @property
    def results(self) -> list[Param]:
        return [param for param in self.params if param.is_result]

    @property
    def walks(self) -> list[Walk]:
        return self.tasks + self.loop

    @property
    def chunked(self) -> Axis | None:
        """The axis of the kernel's lists. Its loop walks them, in as many launches as they have chunks."""
        return next((param.axes[0] for param in self.params if param.listed), None)

    @property
    def chain(self) -> Axis | None:
        return next((walk.axis for walk in self.loop if walk.axis.links), None)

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
        return ranged or bool(self.joint) or any(walk.axis.dynamic for walk in self.loop)

    def is_ranged(self, axis: Axis) -> bool:
        """Whether each task has bounds of its own along an axis."""
        return bool(axis.ragged or axis.links or axis.leader in self.windows)

    def store_axes(self, store: Store) -> tuple[Axis, ...]:
        """The lanes that a store writes, in the order of memory."""
        lanes = self.lanes(store.param.axes[2 * self.leads_in(store.param) :])
        if store.targets:
            assert self.chain
            return self.chain, *lanes[1:]
        return (store.live.axes[0], lanes[1]) if store.live else lanes

    def leads_in(self, result: Param) -> bool:
        """Whether a result takes what is folded onto the rows before each sequence. Its first two axes find them."""
        folded = any(store.value.op == "fold" for store in self.stores_to(result))
        return bool(self.slide and folded and self.slide.axis not in result.axes)

    def rows_of(self, param: Param) -> dict[Axis, Axis]:
        """If a tensor has the axis that the kernel cuts: that axis, with a piece's rows."""
        return dict(walk.axis.cut for walk in self.walks if walk.axis.cut and walk.axis.cut[0] in param.axes)

    def stores_to(self, result: Param) -> list[Store]:
        return [store for store in self.stores if result in (store.param.whole, *store.targets)]

    def states(self) -> dict[Carry, Param]:
        """The tensors through which carried values pass from one chunk's launch to the next."""
        walked = tuple(walk.axis for walk in self.tasks)
        return {
            carry: Param(f"{carry.name}_state", Role.OUT, F32, tuple(dict.fromkeys(walked + carry.axes)), carry.where)
            for carry in self.carries
            if self.chunked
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

    def walked_by(self, value: Value) -> set[Axis]:
        """The walked axes along which a value changes."""
        axes: set[Axis] = set()
        for part in cone([value]):
            axes.update(part.axes, *map(self.walked_by_tensor, part.tensors))
            axes.update([part.detail.ragged] if part.op == "length" else ())
            axes.update(walk.axis for walk in self.tasks if self.windows and part.op not in ("constant", "scalar"))
            axes.update([part.detail] if part.op == "position" else ())
            axes.update(walk.axis for walk in self.loop if part.op == "carry")
        return {axis.leader for axis in axes} & {walk.axis for walk in self.walks}

    def lanes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        rows = dict(walk.axis.cut for walk in self.walks if walk.axis.cut)
        return tuple(
            rows.get(axis, axis) for axis in axes if axis != UNIT and Walk(axis, blocked=False) not in self.walks
        )

    def values(self) -> list[Value]:
        """Everything that reaches a result, operands first."""
        return cone([*(store.value for store in self.stores), *(store.live for store in self.stores if store.live)])

    def lane_axes(self) -> list[Axis]:
        stored = (axis for store in self.stores for axis in self.store_axes(store))
        return list(dict.fromkeys([*(axis for value in self.values() for axis in value.axes), *stored]))

    def indexed_axis(self, param: Param) -> Axis | None:
        """The axis whose positions an index tensor holds."""
        found = [axis for axis, window in self.windows.items() if window.picks and window.picks.detail == param]
        found += [value.detail for value in self.values() if value.op == "within" and value.args[0].detail == param]
        return found[0] if found else None

    def fetched(self) -> list[Param]:
        """The inputs that are read along a chain or through pages, where one address serves several tensors."""
        fetches = [value for value in self.values() if value.op == "fetch"]
        return [tensor for value in (*self.picks(), *fetches) for tensor in value.tensors]

    def picks(self) -> list[Value]:
        """The index lists of its windows."""
        return [window.picks for window in self.windows.values() if window.picks]
