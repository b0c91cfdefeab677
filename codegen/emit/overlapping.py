"""A kernel that slides on Ascend, where an instruction should span many rows: its tiles overlap.

A step stores the rows of its tile. For a `fold` it computes as many more as there are older taps, and for an `unfold`
it also reads that many before them. Each tap is then a slice.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..axes import Axis
from ..ir import F32, Param, Store, Value
from ..schedule.plan import tile_name
from . import names
from .effects import Effect
from .render import Loop, When
from .scopes import ATOM, Code, Lane
from .taps import Taps
from .values import call


class Overlapping(Taps):
    def walk_rows(self) -> None:
        along, stem = self.along, self.along.upper()
        self._tile = tile_name(self.unit, self.slide.axis).upper()
        self._older = self.offer(f"{stem}_OLDER", f"{self.width} - 1", constexpr=True)
        self._span = self.offer(f"{stem}_SPAN", self._tile + f" + {self._older}" * bool(self.folds), constexpr=True)
        self._read = self.offer(f"{stem}_READ", f"{self._span} + {self._older}", constexpr=True)
        self._extended: dict[Value, Code] = {}
        with self.nested() as self.loop_scope:
            self.current.lanes[self.slide.axis] = self._lane(along, "step", self._span)
            self._own = self._lane(f"{along}_own", "step", self._tile) if self.folds else self.lane(self.slide.axis)
            for value in self.unfolds:
                self._extended[value] = self._extend(value)
            for value in self.folds:
                self._fold(value)
            self.run([self.store_effect(store) for store in self.unit.stores if store.value.op != "fold"])
        self.add(Loop("step", [f"{along}_start", f"{along}_stop", self._tile], self.loop_scope.body))

    def _lane(self, name: str, row: str, size: str) -> Lane:
        first = self.offer(self.fresh(f"{name}_first"), self.position(row))
        index = self.offer(self.fresh(f"{name}_index"), f"{first} + {self.steps(self.slide.axis, size)}")
        present = f"{self.along}_rows - {row if row.isidentifier() else f'({row})'}"
        mask = self.offer(self.fresh(f"{name}_ok"), f"tl.arange(0, {size}) < {present}")
        return Lane(self.current, size, [first], [], index, index, mask, mask, self.end(self.slide.axis))

    def steps(self, axis: Axis, size: str) -> str:
        """Rows far apart could pass 32 bits. The compiler makes a stride of this, and no tile."""
        text = super().steps(axis, size)
        return f"({text} * tl.cast({self.gap}, tl.int64))" if axis == self.slide.axis and self.slide.step else text

    @contextmanager
    def _on(self, lane: Lane) -> Iterator[None]:
        lanes = self.loop_scope.lanes
        usual, lanes[self.slide.axis] = lanes[self.slide.axis], lane
        yield
        lanes[self.slide.axis] = usual

    def _rows(self, code: Code, first: str, count: str) -> Code:
        """Some of a tile's rows, which are its first dimension."""
        code = self.align(code, sorted(code.axes, key=lambda axis: axis != self.slide.axis))
        sizes = [count, *(self.lane(axis).size for axis in code.axes[1:])]
        offsets, strides = [first, *["0"] * len(sizes[1:])], ["1"] * len(sizes)
        window = ", ".join(f"[{', '.join(each)}]" for each in (offsets, sizes, strides))
        return replace(code, text=f"al.extract_slice({code.text}, {window})", binding=ATOM)

    def _with_rows(self, whole: str, rows: str, first: str, count: str, columns: Axis) -> str:
        return f"al.insert_slice({whole}, {rows}, [{first}, 0], [{count}, {self.lane(columns).size}], [1, 1])"

    def _lead_in_place(self, param: Param, axes: Sequence[Axis]) -> tuple[str, str, str]:
        """Whether a tensor has the rows before the sequence, and their address and mask."""
        found, first = self.lead_in(param)
        base = self.base(
            f"{param.name}_base", [names.pointer(param), f"{first} * {names.extent(axes[1])}"], self.current
        )
        rows = f"{self.spread(self.steps(axes[0], self._older), axes[:1], axes)} * {names.extent(axes[1])}"
        columns = self.lane(axes[1])
        return found, f"{base} + {rows} + {columns.index}[None, :]", f"{columns.mask}[None, :]"

    def _extend(self, value: Value) -> Code:
        """The tile with the rows before it. A mask cannot leave out rows at the front, so the first is put together."""
        (tensor,), before, axes = value.args, value.detail, value.args[0].axes
        name, kind = self.fresh(f"{tensor.name}_all"), self.triton_type(tensor.dtype)
        with self.branch() as later, self._on(self._lane(name, f"step - {self._older}", self._read)):
            self.add(f"{name} = {self.read(tensor).text}")
        with self.branch() as first:
            zeros = call("zeros", f"[{self._read}, {self.lane(axes[1]).size}]", kind)
            self.add(f"{name} = {self._with_rows(zeros, self.read(tensor).text, self._older, self._span, axes[1])}")
            if before:
                with self.branch() as body:
                    found, address, mask = self._lead_in_place(before, axes)
                    rows = f"(tl.arange(0, {self._older}) < tl.where({found}, {self._older}, 0))[:, None]"
                    earlier = self.fresh(before.name)
                    self.add(f"{earlier} = {call('load', address, f'mask={rows} & {mask}', 'other=0.0')}.to({kind})")
                    self.add(f"{name} = {self._with_rows(name, earlier, '0', self._older, axes[1])}")
                self.add(When(self._if_lead_in(before), body))
        self.add(When("step > 0", later, first))
        return self.name(Code(f"formed_once({name}.to(tl.float32))", axes, F32, self.current), f"{tensor.name}_wide")

    def _if_lead_in(self, param: Param) -> str:
        return " and ".join([*[names.switch(param)] * param.optional, f"{self.width} > 1"])

    def get(self, value: Value) -> Code:
        if known := self.recall(self.key(value)):
            return known
        if value.op == "unfold":
            rows = self._rows(self._extended[value], f"{self._older} - {self.age}".removesuffix(" - 0"), self._span)
            return self.remember(value, self.name(rows, value.name or "rows"))
        code, taps = super().get(value), self.slide.taps
        sliced = self.folds and any(taps in user.axes and value in user.args for user in self.unit.values)
        if sliced and value.args and self.slide.axis in value.axes and taps not in value.axes:
            once = replace(code, text=f"formed_once({code.text})")
            code = self.remember(value, self.name(once, f"{value.name or value.op}_once", value))
        return code

    def addend(self, store: Store) -> Code:
        terms = self.convert(self.get(store.value.args[0]), F32)
        own = self._rows(terms, "0", self._tile) if self.folds else terms
        text = call("sum", own.text, f"axis={own.axes.index(self.slide.axis)}")
        return Code(text, tuple(axis for axis in own.axes if axis != self.slide.axis), F32, own.scope)

    def _put(self, store: Store, code: Code) -> None:
        if self.folds and store.value.op != "fold":
            code = self.align(self._rows(code, "0", self._tile), code.axes)
        with self._on(self._own):
            super()._put(store, code)

    def _fold(self, value: Value) -> None:
        total, stores = None, [store for store in self.unit.stores if store.value is value]
        for _ in self.pieces([self.slide.taps]):
            term = self._rows(self.filled(value.args[0], value.axes), str(self.age), self._tile)
            if total:
                self.add(f"{total.text} += {term.text}")
            else:
                total = self.name(replace(term, scope=self.current), value.name or "folded", value)
        assert total
        self.run([Effect(value.args[0], (), partial(self._store_folded, each, total), each.when) for each in stores])

    def _store_folded(self, store: Store, total: Code) -> None:
        """The rows before a sequence take the terms of its first rows that reach back that far."""
        param, value = store.param, store.value
        if not self.kernel.leads_in(param):
            self._put(store, self.convert(total, param.dtype))
            return
        with self.branch() as body:
            found, address, mask = self._lead_in_place(param, value.axes)
            with self.nested(sealed=True) as scope:
                edge = self.fresh(f"{total.text}_before")
                zeros = call("zeros", f"[{self._older}, {self.lane(value.axes[1]).size}]", "tl.float32")
                self.add(f"{edge} = {zeros}")
                for _ in self.pieces([self.slide.taps]):
                    if age := self.age:
                        rows = self._rows(self.filled(value.args[0], value.axes), "0", str(age)).text
                        placed = self._with_rows(zeros, rows, f"{self._older} - {age}", str(age), value.axes[1])
                        self.add(f"{edge} += {placed}")
                self.add(self.write(param, address, self.convert(replace(total, text=edge), param.dtype), mask))
            self.add(When(f"{found} & (step == 0)", scope.body))
        self.add(When(f"{self.width} > 1", body))
