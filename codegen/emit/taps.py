"""What the kernels that slide share: their taps, the loop through a task's rows, and sums that are kept on chip.

Each tap is a variable of its own, named by its age: `weight_2` goes with the row two before the position. The text has
as many as the axis can have, each under a compile-time `if`.

With a step, a task has the positions of one remainder, and its block counts those. They are its *rows*.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..axes import Axis
from ..ir import F32, Param, Role, Store, Value, optional_inputs
from ..schedule.plan import Plan, Unit
from . import names
from .effects import Effect
from .fused import Fused
from .scopes import Code, Lane, Scope
from .values import call


class Taps(Fused):
    """Subclasses say how rows are read, and what `unfold` and `fold` do with them."""

    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        assert plan.kernel.slide
        self.slide, self.age = plan.kernel.slide, 0
        super().__init__(plan, reserved)
        self.along, self.width = self.slide.axis.name, names.extent(self.slide.taps)
        self.gap = names.extent(self.slide.step) if self.slide.step else "1"
        self.unfolds, self.folds = ([each for each in self.unit.values if each.op == op] for op in ("unfold", "fold"))
        self._taps: list[Lane] = []  # by age

    def walk_rows(self) -> None:
        raise NotImplementedError

    def addend(self, store: Store) -> Code:
        """What a step adds to a `Sum`."""
        raise NotImplementedError

    def fresh(self, name: str, scope: Scope | None = None) -> str:
        guard, self.guard = self.guard, None
        name = super().fresh(f"{name}_{self.age}" if self.age else name, scope)
        self.guard = guard
        return name

    def open_lanes(self, unit: Unit, axes: Sequence[Axis]) -> None:
        super().open_lanes(unit, axes)
        if self.slide.taps in axes:
            indices = [f"({self.width} - {age + 1})" for age in range(self.slide.taps.at_most)]
            self._taps = [Lane(self.current, "1", [], [], index, index, "", "", self.width) for index in indices]
            self.current.lanes[self.slide.taps] = self._taps[0]

    def pieces(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Run a loop's body for each tap, the newest first. What has no taps is formed with that one, under no `if`."""
        if self.slide.taps not in axes:
            yield
            return
        outer, lanes = (self.age, self.guard), self._taps[0].scope.lanes
        for age, lane in enumerate(self._taps):
            tests = [outer[1], f"{self.width} > {age}" * (age >= self.slide.taps.at_least)]
            self.age, self.guard, lanes[self.slide.taps] = age, " and ".join(filter(None, tests)) or None, lane
            yield
        self.age, self.guard = outer
        lanes[self.slide.taps] = self._taps[self.age]

    def parts(self, unit: Unit, axis: Axis, at_least_once: bool = False) -> Iterator[None]:
        return self.pieces([axis])

    def _ride(self, effects: list[Effect], tiled: Sequence[Axis]) -> list[Effect]:
        return effects

    def accumulate(self, value: Value, alongside: Callable[[], None] = lambda: None) -> None:
        """The total starts from the newest tap's part."""
        total = None
        with self.back_in(scope := self.home(value)):
            for _ in self.pieces([value.detail]):
                if total:
                    self.add(f"{total.text} = {next(self._with_part(total, [value]))}")
                else:
                    total = self.name(replace(self.reduce(value), scope=scope), value.name or value.op, value)
            assert total
            self.remember(value, total)

    def compute(self, value: Value) -> Code:
        if value.op == "position" and value.detail == self.slide.taps:
            return Code(call("cast", self.lane(value.detail).index, "tl.float32"), (), F32, self.root)
        return super().compute(value)

    def task_is_visible(self) -> str:
        rows = end = self.end(self.slide.axis)
        if self.slide.step:
            rows = f"tl.cdiv(tl.maximum({end} - {self.slide.step.name}.to(tl.int32), 0), {self.gap})"
        return f"{self.along}_start < {self.offer(f'{self.along}_rows', rows)}"

    def position(self, row: str) -> str:
        """Where a row lies in its sequence, in 64 bits."""
        if not self.slide.step:
            return call("cast", row, "tl.int64")
        return f"{self.slide.step.name} + {row if row.isidentifier() else f'({row})'} * {self.gap}"

    def zeros(self, axes: Sequence[Axis]) -> Code:
        return Code(call("zeros", self.shape(axes), "tl.float32"), self.unit.dimensions(axes), F32, self.current)

    def lead_in(self, param: Param) -> tuple[str, str]:
        """Whether a tensor has the rows before the task's sequence, and the int64 number of the first that it needs."""
        (owners, rows), sequence = map(names.extent, param.axes[:2]), self.kernel.tasks[0].axis.name
        spare = f"{rows} - ({self.width} - 1) * {self.gap}"
        found = f"({self.along}_start == 0) & ({sequence} < {owners}) & ({spare} >= 0)"
        first = " + ".join([f"{sequence} * {rows} + {spare}", *(axis.name for axis in [self.slide.step] if axis)])
        return self.offer(self.fresh(f"has_{param.name}"), found), self.offer(self.fresh(f"{param.name}_at"), first)

    def _work(self) -> None:
        self.open_lanes(self.unit, self.kernel.lane_axes())
        along = self.along
        self.offer(f"{along}_stop", f"tl.minimum({along}_start + {names.block(self.slide.axis)}, {along}_rows)")
        for value in (each for each in self.unit.values if each.tensors and self.slide.axis not in each.axes):
            self.guard = names.switch(value.detail) if optional_inputs(value) else None
            for _ in self.pieces(value.axes):
                self.get(value)
        self.guard = None
        sums = (store for store in self.unit.stores if store.param.role is Role.SUM)
        totals = {store.param: store for store in sums if self.slide.axis not in store.param.axes}
        for param, store in totals.items():
            for _ in self.pieces(axes := self.kernel.store_axes(store)):
                self._totals[self._total_key(param)] = self.name(self.zeros(axes), f"{param.name}_total")
        self.walk_rows()
        self.run([self._flush(store) for store in totals.values()])

    def _total_key(self, param: Param) -> tuple[Param, int]:
        return param, self.age * (self.slide.taps in param.axes)

    def store(self, store: Store) -> None:
        if total := self._totals.get(self._total_key(store.param)):
            self.add(f"{total.text} += {self.align(self.addend(store), total.axes).text}", stage=store.stage)
        else:
            super().store(store)

    def store_effect(self, store: Store) -> Effect:
        """A sum over the rows is formed step by step, so nothing may ask for all of it."""
        summed = store.value.op == "sum" and store.value.detail == self.slide.axis
        return replace(super().store_effect(store), value=store.value.args[0] if summed else store.value)

    def _flush(self, store: Store) -> Effect:
        def add() -> None:
            total = self._totals[self._total_key(store.param)]
            self.add(self.write(store.param, self.address(store.param, total.axes), total, self.mask(total.axes)))

        nothing = Value("constant", (), (), F32, store.where, detail=0.0)
        alone = self.kernel.stores_to(store.param.whole) == [store]
        return Effect(nothing, self.kernel.store_axes(store), add, store.when if alone else ())
