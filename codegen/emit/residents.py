"""What a fused kernel keeps on chip: carried values, and the values and `Sum`s that its schedule holds.

If one has a tiled axis it is a *resident*: a variable that spans the whole axis, from which tiles are sliced. Each
tile is a row of it, since a run-time offset within a row makes Ascend's compiler pad every element to 32 bytes.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from ..axes import Axis
from ..ir import F32, DType, Param, Store, Value, cone
from ..schedule.plan import Plan, held_name, ordered, tile_name
from . import names
from .effects import Effects
from .render import When, as_tuple
from .scopes import ATOM, LOOSE, PRODUCT, SUM, Code, Lane
from .values import call, number


@dataclass(frozen=True)
class Resident:
    name: str
    axes: tuple[Axis, ...]
    dtype: DType = F32
    switch: str | None = None  # the compile-time condition under which it is held


class Residents(Effects):
    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(plan, reserved)
        (self.unit,) = plan.units
        self.residents: dict[Value | Param, Resident] = {}
        self._totals: dict[Hashable, Code] = {}  # of held `Sum`s that have no tiled axis
        self._ahead: dict[Value, Resident] = {}  # the next step's tensor of a list
        self._declared = 0
        self._whole: Lane | None = None
        if plan.has_residents:
            (self.sliced,) = self.unit.tiles
            extent, tile = names.extent(self.sliced), tile_name(self.unit, self.sliced).upper()
            count = self.offer(f"{tile}S", f"({extent} + {tile} - 1) // {tile}", constexpr=True)
            span = self.offer(f"{self.sliced.name.upper()}_SPAN", f"{count} * {tile}", constexpr=True)
            self._tile, self._tiles = tile, count
            steps = f"tl.arange(0, {span})"
            index = self.offer(self.fresh(f"{self.sliced.name}_all"), steps)
            mask = self.offer(self.fresh(f"{index}_ok"), f"inside({index}, {extent}, {tile})")
            self._whole = Lane(self.root, span, [], [], index, index, mask, mask, extent)

    @contextmanager
    def _spanning(self) -> Iterator[None]:
        assert self._whole
        self.current.lanes[self.sliced] = self._whole
        yield
        del self.current.lanes[self.sliced]

    @contextmanager
    def _if_held(self, resident: Resident) -> Iterator[None]:
        assert resident.switch
        with self.branch() as body:
            yield
        self.add(When(resident.switch, body))

    def _dimensions(self, resident: Resident, rows: str | None) -> list[str]:
        sizes = ([rows, self._tile] if axis == self.sliced else [names.block(axis)] for axis in resident.axes)
        return [size for each in sizes for size in each if size]

    def _window(self, resident: Resident) -> str:
        """The offsets, sizes and strides of the tile at hand."""
        sizes = self._dimensions(resident, "1")
        offsets = ["0"] * len(sizes)
        offsets[resident.axes.index(self.sliced)] = f"{self.lane(self.sliced).local_start[0]} // {self._tile}"
        return ", ".join(map(as_tuple, (offsets, sizes, ["1"] * len(sizes))))

    def _extract(self, resident: Resident) -> Code:
        row = f"al.extract_slice({resident.name}, {self._window(resident)}).reshape({self.shape(resident.axes)})"
        text = self._if_rows(row, resident.name)
        return Code(text, resident.axes, resident.dtype, self.scope_of(resident.axes), LOOSE)

    def _if_rows(self, several: str, one: str) -> str:
        """A resident of one tile is just that tile: a reshape would cost a copy at each use."""
        return f"{several} if {self._tiles} > 1 else {one}"

    def _as_rows(self, resident: Resident, code: Code, rows: str) -> str:
        return f"{code.within(ATOM)}.reshape([{', '.join(self._dimensions(resident, rows))}])"

    def _fill(self, resident: Resident, whole: Code) -> None:
        loaded = self.name(replace(whole, scope=self.current), "loaded")
        self.add(f"{resident.name} = {self._if_rows(self._as_rows(resident, loaded, self._tiles), loaded.text)}")

    def _insert(self, resident: Resident, code: Code) -> None:
        code = code if code.text.isidentifier() else self.name(replace(code, scope=self.current), "tile")
        inserted = f"al.insert_slice({resident.name}, {self._as_rows(resident, code, '1')}, {self._window(resident)})"
        self.add(f"{resident.name} = {self._if_rows(inserted, code.text)}")

    def assign(self, values: Mapping[Resident, Callable[[], Code]]) -> None:
        """In each tile, every new value is formed before an old one is replaced."""
        for _ in self.parts(self.unit, self.sliced) if values else ():
            for resident, code in {resident: form() for resident, form in values.items()}.items():
                self._insert(resident, code)

    def declare(self, resident: Resident, zeros: bool = False) -> None:
        """Residents that start equal would be copies of one more such tile, so those that may, start differently."""
        rows = f"[{', '.join(self._dimensions(resident, self._tiles))}]"
        shape = self._if_rows(rows, f"[{', '.join(self._dimensions(resident, None))}]")
        self._declared += 1
        fill = call("zeros", shape, "tl.float32") if zeros else call("full", shape, f"{self._declared}.0", "tl.float32")
        self.add(f"{resident.name} = {fill}" + "  # overwritten before it is read" * (not zeros))

    def hold(self, held: Value | Param) -> None:
        """Bring something on chip at the place where the code now stands."""
        axes = ordered(self.plan, held.axes)
        if not self.plan.is_sliced(axes):
            for _ in self.pieces(axes):
                if isinstance(held, Value):
                    self.get(held)
                else:
                    zeros = Code(call("zeros", self.shape(axes), "tl.float32"), axes, F32, self.current)
                    self._totals[self._total_key(held)] = self.name(zeros, f"{held.name}_total")
            return
        is_load = isinstance(held, Value) and held.op == "tensor"
        resident = Resident(
            self.fresh(f"{held.name}_all"), axes, held.dtype if is_load else F32, held_name(held).upper()
        )
        if isinstance(held, Value):  # what its tiles share is needed whether it is held or not
            for value in cone([held], lambda value: not self.plan.is_sliced(value.axes)):
                if value.stage and not self.plan.is_sliced(value.axes):
                    self.get(value)
            if is_load:
                with self._spanning():
                    self.address(held.detail, held.axes)  # and so is its base
        with self._if_held(resident):
            if isinstance(held, Value) and held in self._ahead:
                self.add(f"{resident.name} = {self._ahead[held].name}")
                self._read_ahead(held, "step + 1")
            elif isinstance(held, Value) and is_load:
                with self._spanning():
                    self._fill(resident, self.read(held))
            else:
                self.declare(resident, zeros=isinstance(held, Param))
                self.assign({resident: partial(self.filled, held, axes)} if isinstance(held, Value) else {})
        self.residents[held] = resident

    def read_first(self, held: Value) -> None:
        """A list is read one step ahead: a wait for a scalar would otherwise hold back the next load."""
        name, switch = self.fresh(f"{held.name}_next"), held_name(held).upper()
        self._ahead[held] = Resident(name, ordered(self.plan, held.axes), held.dtype, switch)
        with self._if_held(self._ahead[held]):
            self._read_ahead(held, "0")

    def _read_ahead(self, held: Value, step: str) -> None:
        param, ahead = held.detail, self._ahead[held]
        with self._spanning():
            first = names.pointers(param)[0]
            tensor = first if step == "0" else self.choose_tensor(param, self.fresh(f"{ahead.name}_ptr"), step)
            code = self.read_if(None if step == "0" else f"{step} < chunk_size", param, 0.0, tensor)
            self._fill(ahead, self.align(code, ahead.axes))

    def read_if(self, condition: str | None, param: Param, otherwise: float, tensor: str | None = None) -> Code:
        """A load whose length is zero unless a condition holds."""
        axes = self.kernel.lanes(param.axes[param.listed :])
        length = call("where", condition or "", names.extent(axes[-1]), "0")
        mask = self.mask(axes, {axes[-1]: f"({self.lane(axes[-1]).index} < {length})"} if condition else None)
        load = call("load", self.address(param, axes, tensor=tensor), f"mask={mask}", f"other={number(otherwise)}")
        return Code(load, axes, param.dtype, self.current)

    def flush(self, param: Param) -> None:
        """Add a held `Sum` to the tensor, once for all of a program's tasks."""

        def add(total: Code) -> None:
            axes = param.axes
            self.add(self.write(param, self.address(param, axes), self.align(total, axes), self.mask(axes)))

        if resident := self.residents.get(param):
            with self._if_held(resident), self._spanning():
                add(Code(f"{resident.name}.reshape({self.shape(resident.axes)})", resident.axes, F32, self.root))
            return
        for _ in self.pieces(param.axes):
            add(self._totals[self._total_key(param)])

    def _total_key(self, param: Param) -> Hashable:
        return param, *map(self.lane, param.axes)

    def get(self, value: Value) -> Code:
        resident = self.residents.get(value)
        if not resident or self.recall(self.key(value)):
            return super().get(value)
        stem, tile = resident.name.rstrip("_").removesuffix("_all"), self.convert(self._extract(resident), F32)
        if not resident.switch:
            return self.remember(value, self.name(tile, stem))

        def afresh() -> Code:
            code = self.read(value) if value.op == "tensor" else self.compute(value)
            return self.convert(self.align(code, tile.axes), F32)

        with self.back_in(tile.scope):
            return self.remember(value, self.either(stem, resident.switch, lambda: tile, afresh))

    def store(self, store: Store) -> None:
        param, direct = store.param, super().store
        if param not in self.plan.schedule.held:
            direct(store)
        elif resident := self.residents.get(param):
            addend, old = self.filled(store.value, resident.axes), self._extract(resident)
            total = replace(old, text=f"{old.within(SUM)} + {addend.within(PRODUCT)}", binding=SUM)
            assert resident.switch
            self.if_else(resident.switch, [lambda: self._insert(resident, total), lambda: direct(store)])
        else:
            variable = self._totals[self._total_key(param)]
            self.add(f"{variable.text} += {self.filled(store.value, variable.axes).text}", stage=store.stage)
