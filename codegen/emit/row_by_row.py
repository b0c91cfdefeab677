"""A kernel that slides on a GPU: a thread reads each row once, and keeps the last few in registers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..axes import Axis
from ..ir import F32, Param, Store, Value
from . import names
from .effects import Effect
from .render import Loop, When
from .scopes import PRODUCT, Code, Lane
from .taps import Taps
from .values import call


class RowByRow(Taps):
    def walk_rows(self) -> None:
        along = self.along
        self._kept: dict[Value, list[str]] = {}  # the variables of each `unfold` and `fold`, from the age of 1
        for value in self.unfolds + self.folds:
            self._kept[value] = [self.fresh(f"{value.name or value.op}_{age}") for age in range(1, len(self._taps))]
            for name in self._kept[value]:
                self.add(f"{name} = {self.zeros(value.axes[-1:]).text}")
        self._read_earlier()
        with self.nested() as self.loop_scope:
            self._stand_at("step")
            self._step()
            for value in self.unfolds:
                self._age(value, self.get(value).text)
        bounds = [f"{along}_start", f"{along}_stop" + f" + {self.width} - 1" * bool(self.folds)]
        if self.plan.prefetches:
            self.add(Loop("step", [*bounds, "num_stages=STAGES"], self.loop_scope.body, "tl.range"))
        else:
            self.add(Loop("step", bounds, self.loop_scope.body))

    def _stand_at(self, row: str) -> None:
        along, axis = self.along, self.slide.axis
        self.set_point(axis, self.position(row))
        self.offer(f"{along}_at", f"{along}_row * {axis.extent} + {along}_begin + {along}")
        self.current.lanes[axis] = Lane(self.current, "1", [], [], along, along, "", "", self.end(axis))

    def get(self, value: Value) -> Code:
        if value.op != "unfold":
            return super().get(value)
        row = self.convert(self.get(value.args[0]), F32)
        return replace(row, text=self._kept[value][self.age - 1]) if self.age else row

    def addend(self, store: Store) -> Code:
        return self.convert(self.get(store.value.args[0]), F32)

    def tensor_mask(self, param: Param, axes: Sequence[Axis]) -> str:
        """For a `fold` the loop runs on past the block, and may leave the sequence."""
        leaves = self.folds and self.slide.axis in param.axes and not param.is_result
        return self._mask_if(f"step < {self.along}_rows", axes) if leaves else self.mask(axes)

    def _mask_if(self, condition: str, axes: Sequence[Axis]) -> str:
        """A select, since Triton's interpreter refuses a mask that is a tile and a scalar joined by `&`."""
        return call("where", condition, mask, "False") if (mask := self.mask(axes)) else condition

    def _load_if(self, condition: str, address: str, axes: Sequence[Axis]) -> str:
        return call("load", address, f"mask={self._mask_if(condition, axes)}", "other=0.0") + ".to(tl.float32)"

    def _in_lead_in(self, param: Param, row: str, axes: Sequence[Axis]) -> tuple[str, str]:
        """Whether a tensor of rows before the sequences has this one, and its address."""
        found, first = self.lead_in(param)
        number = f"({first} + ({row} + {self.width} - 1) * {self.gap})"
        return f"{found} & ({row} < 0)", self.address(param, axes, {param.axes[0]: None, param.axes[1]: number})

    def _read_earlier(self) -> None:
        with self.nested(sealed=True) as scope:
            self._stand_at("step")
            for value in self.unfolds:
                tensor, axes = value.args[0].detail, value.axes[-1:]
                row = self.fresh(f"{tensor.name}_row")
                self.add(f"{row} = {self._load_if('step >= 0', self.address(tensor, axes), axes)}")
                if before := value.detail:
                    with self.branch() as body:
                        self.add(f"{row} += {self._load_if(*self._in_lead_in(before, 'step', axes), axes)}")
                    self.current.body += [When(names.switch(before), body)] if before.optional else body
                self._age(value, row)
        self.add("# The rows before the task's first.")
        self.add(Loop("step", [f"{self.along}_start - ({self.width} - 1)", f"{self.along}_start"], scope.body))

    def _age(self, value: Value, newest: str) -> None:
        """The compiler drops the variables that are older than the last tap."""
        kept = self._kept[value]
        if prefetched := self.current is self.loop_scope:
            self.add("# Triton does not prefetch in a loop that hands a variable on unchanged.")
        for age in reversed(range(len(kept))):
            self.add(f"{kept[age]} = {kept[age - 1]}" + " + 0.0" * prefetched if age else f"{kept[age]} = {newest}")

    def _step(self) -> None:
        effects = [self.store_effect(store) for store in self.unit.stores if store.value.op != "fold"]
        if not self.folds:
            self.run(effects)
            return
        for value in self.folds:
            self._fold(value)
        with self.nested(sealed=True) as scope:
            self.run(effects)
        self.add(When(f"step < {self.along}_stop", scope.body))

    def _fold(self, value: Value) -> None:
        """Each tap's term joins what earlier steps have added to its row. That completes the oldest row."""
        total, stores = None, [store for store in self.unit.stores if store.value is value]
        for _ in self.pieces([self.slide.taps]):
            term = self.filled(value.args[0], value.axes)
            if total:
                kept = self._kept[value][self.age - 1]
                self.add(f"{total.text}, {kept} = {kept} + {term.within(PRODUCT)}, {total.text}")
            else:
                total = self.name(replace(term, scope=self.current), value.name or "folded", value)
        assert total
        oldest = self.offer(self.fresh("oldest"), f"step - ({self.width} - 1)")
        self.run([Effect(value.args[0], (), partial(self._store_oldest, s, total, oldest), s.when) for s in stores])

    def _store_oldest(self, store: Store, total: Code, row: str) -> None:
        param, axes = store.param, total.axes
        if self.kernel.leads_in(param):
            condition, address = self._in_lead_in(param, row, axes)
        else:
            condition = f"{row} >= {self.along}_start"
            address = self.address(param, axes, {self.slide.axis: f"({self.position(row)})"})
        self.add(self.write(param, address, self.convert(total, param.dtype), self._mask_if(condition, axes)))
