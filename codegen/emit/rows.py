"""Rows that are read or added to by index, along a chain, or through pages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..axes import Axis
from ..ir import BOOL, F32, I32, DType, Param, Store, Value
from . import names
from .chains import Chains
from .render import GatherPages, GatherRows, RowLoop, ScatterRows, When
from .scopes import LOOSE, Code
from .values import call


@dataclass(frozen=True)
class _Index:
    """How the slots of a tile name rows."""

    name: str  # for a position
    slots: Axis
    tile: Callable[[], Code]  # the position that each slot names
    one: Callable[[str], str]  # that of a single slot, read from memory
    live: Callable[[], Code]
    low: str  # a position is live from this one
    high: str  # to before this one
    floor: str  # the least position that is in the tensor
    address: Callable[[str, Sequence[Axis]], str]  # of the rows at some int64 positions


class Rows(Chains):
    def indexed(self, value: Value) -> Code:
        if value.op == "within":
            return self._in_range(self.get(value.args[0]), self.firsts.get(value.detail, "0"), self.end(value.detail))
        if value.op == "visited":
            return self._visited()
        if value.op == "gather":
            return self._gather(value, self._by_list(value.detail, value.args[0]))
        if value.axes[0].links:
            return self.from_link(value.name or "rows", lambda: self._gather(value, self._along_chain(value.detail)))
        if self.plan.pipelined and not self._is_used_here(value):  # it goes to its ring, and only if it is in pages
            return self._pages(value)
        with self.back_in(self.scope_of(value.detail[0].axes)):
            paged = names.paged(value.axes[0])
            return self.either(value.name or "rows", paged, partial(self._pages, value), partial(self.read, value))

    def _is_used_here(self, value: Value) -> bool:
        users = [each for each in self.unit.values if value in each.args and self.unit.owns(each)]
        return bool(users) or any(store.value is value for store in self.unit.stores)

    def _in_range(self, index: Code, low: str, high: str) -> Code:
        if self.on_ascend and index.axes and index.dtype != F32:  # integer tiles are compared one element at a time
            index = self.name(self.convert(index, F32), f"{index.text}_f32")
        return Code(f"({index.text} >= {low}) & ({index.text} < {high})", index.axes, BOOL, index.scope, LOOSE)

    def _by_list(self, param: Param, live: Value) -> _Index:
        axis, (slots,), index = live.detail, live.axes, live.args[0]
        return _Index(
            name=axis.name,
            slots=slots,
            tile=partial(self.get, index),
            one=lambda slot: call("load", self.address(index.detail, (), {slots: slot})),
            live=partial(self.get, live),
            low=self.firsts.get(axis, "0"),
            high=self.end(axis),
            floor=f"-{axis.name}_begin" if axis.ragged else "0",
            address=lambda positions, axes: self.address(param, axes, {axis: positions}),
        )

    def _along_chain(self, params: Sequence[Param]) -> _Index:
        chain = self.kernel.chain
        assert chain
        name, columns = chain.name, params[0].axes[-1]

        def one(slot: str) -> str:
            assert self.link
            listed, direct = self.is_listed(self.link), f"{name}_low + {slot}"
            if listed == "False":
                return direct
            return f"tl.load({self._list()} + {slot})" + f" if {listed} else {direct}" * (listed != "True")

        def address(positions: str, axes: Sequence[Axis]) -> str:
            within_row = self.spread(self.lane(columns).index, [columns], axes)
            return f"{self.chain_base(params)} + {positions} * {names.extent(columns)} + {within_row}"

        visited = (value for value in self.kernel.values() if value.op == "visited")
        live = partial(self.get, next(visited, Value("visited", (), (chain,), BOOL, chain.where, None, chain)))
        low, high = f"{name}_low", f"{name}_high"
        return _Index("at", chain, self._positions, one, live, low, high, low, address)

    def origin(self, param: Param) -> str:
        """The offset of what a task sees of a tensor. For a list, that begins with its window."""
        lanes = self.kernel.lanes(param.axes)
        terms = self.terms_of_address(param, (), dict.fromkeys(lanes))[0]
        first = [self.firsts[lanes[0]]] if len(lanes) == 1 and lanes[0] in self.firsts else []
        return " + ".join(terms + first) or "0"

    def chain_base(self, params: Sequence[Param]) -> str:
        """What the task sees of the tensor of the step's link."""
        pointer = self.by_link([names.pointer(param) for param in params])
        offset = self.by_link([self.origin(param) for param in params])
        return self.base(
            f"{self.by_link([p.name for p in params]) if self.link else 'link'}_base",
            [pointer, offset],
            self.link_scope or self.root,
        )

    def _list(self) -> str:
        """The list of the step's link, if it has one."""
        assert self.kernel.chain
        lists = [picks.detail if (picks := self.picks(link)) else None for link in self.kernel.chain.links]
        stand_in = next(filter(None, lists))
        pointer = self.by_link([names.pointer(each or stand_in) for each in lists])
        offset = self.by_link([self.origin(each) if each else "0" for each in lists])
        return self.base(f"{self.kernel.chain.name}_list", [pointer, offset], self.link_scope or self.root)

    def _positions(self) -> Code:
        chain = self.kernel.chain
        assert chain
        lane, name = self.lane(chain), chain.name
        if known := self.recall(("positions", lane)):
            return known
        direct = Code(f"{name}_low + {lane.index}", (chain,), I32, lane.scope)

        def picked(end: str) -> Code:
            return replace(
                direct, text=call("load", f"{self._list()} + {lane.index}", f"mask={lane.index} < {end}", "other=-1")
            )

        if self.link:
            listed = self.is_listed(self.link)
            named = direct if listed == "False" else picked(lane.end)
            text = named.text + f" if {listed} else {direct.text}" * (listed not in ("False", "True"))
        elif any(map(self.picks, chain.links)):
            named = self.name(picked(f"tl.where({name}_listed, {lane.end}, 0)"), "picked")
            text = call("where", f"{name}_listed", named.text, direct.text)
        else:
            text = direct.text
        code = self.name(replace(direct, text=text), "position")
        code.scope.known["positions", lane] = code
        return code

    def _visited(self) -> Code:
        chain = self.kernel.chain
        assert chain
        if not self.link_scope:
            return self._visited_across_links(chain)
        with self.back_in(self.lane(chain).scope):
            index = (
                self.from_link("named", lambda: self.convert(self._positions(), F32))
                if self.on_ascend
                else self._positions()
            )
        code = self._in_range(index, f"{chain.name}_low", f"{chain.name}_high")
        if self.plan.pipelined:  # what lies beyond this core's part of the block is not its own
            return Code(f"{code.text} & {self.lane(chain).real}", code.axes, BOOL, code.scope, LOOSE)
        return code

    def _visited_across_links(self, chain: Axis) -> Code:
        """Every slot of a link with no list is live, so only the lists can rule one out."""
        lane = self.lane(chain)
        steps = self.steps(chain, lane.size)

        def named(text: str, name: str, dtype: DType = F32) -> Code:
            return self.name(Code(text, (chain,), dtype, self.current), name)

        with self.back_in(lane.scope):
            live = named(lane.real, "named", BOOL).text
            for link in filter(self.picks, chain.links):
                self.link, count = link, f"{link.name}_count"
                with self.branch() as body:
                    skipped = [f"{each.name}_count" for each in chain.links[: chain.links.index(link)]]
                    first = self.base("first", [" - ".join([" + ".join(lane.start), *skipped])], self.current)
                    slots = named(f"tl.maximum({first}, 0) + {steps}", "slots", I32).text
                    index = named(
                        f"tl.load({self._list()} + {slots}, mask={slots} < {count}, other=-1).to(tl.float32)", "picked"
                    )
                    if skipped:  # a mask cannot leave out the start of a load, so the list is moved into place on chip
                        index = named(
                            f"tl.gather({index.text}, tl.maximum({steps} + tl.minimum({first}, 0), 0), 0)", "moved"
                        )
                    place = named(f"({first} + {steps}).to(tl.float32)", "place").text
                    in_range = self._in_range(index, self.firsts.get(link, "0"), self.end(link)).text
                    self.add(f"{live} &= ({place} < 0) | ({place} >= {count}) | ({in_range})")
                self.add(When(self.is_listed(link), body))
            self.link = None
        return Code(live, (chain,), BOOL, lane.scope)

    def _row_loop(self, index: _Index, columns: Axis, tile: str) -> RowLoop:
        """The loop reads its indices from memory: one taken from a tile would also be sent to the cube."""
        slots = self.lane(index.slots)
        first = self.base("first", slots.start or ["0"], slots.scope)
        with self.nested():
            row, position, data = self.fresh("row"), self.fresh(index.name), self.fresh("data")
        return RowLoop(
            tile=tile,
            width=self.lane(columns).size,
            count=f"tl.minimum({slots.size}, {slots.end} - {first})",
            row=row,
            position=position,
            data=data,
            read_position=index.one(f"({first} + {row})"),
            low=index.low,
            high=index.high,
            address=index.address(f"tl.cast({position}, tl.int64)", (index.slots, columns)),
        )

    def _gather(self, value: Value, index: _Index) -> Code:
        axes, positions = value.axes, index.tile()
        outer = [axis for param in value.tensors for axis in param.axes if self.point(axis)]
        scope = self.deepest(positions.scope, self.scope_of([*outer, axes[1]]))
        if not self.on_ascend:
            address = index.address(f"{positions.text}.to(tl.int64)[:, None]", axes)
            load = call("load", address, f"mask={self.mask(axes, {axes[0]: index.live().text})}", "other=0.0")
            return self.loaded(Code(load, axes, value.dtype, scope), value, value.name or "rows")
        tile, clamped = self.fresh(value.name or "rows", scope), self.fresh("clamped", scope)
        rows = GatherRows(
            **vars(self._row_loop(index, axes[1], tile)),
            even=f"{names.extent(axes[1])} % {names.block(axes[1])} == 0",
            height=self.lane(axes[0]).size,
            dtype=self.triton_type(value.dtype),
            index=positions.text,
            floor=index.floor,
            clamped=clamped,
            addresses=index.address(f"{clamped}.to(tl.int64)[:, None]", axes),
            mask=f"{self.lane(axes[1]).mask}[None, :]",
        )
        self.add(rows, scope, None if self.plan.pipelined else value.stage)
        return Code(tile, axes, value.dtype, scope)

    def _pages(self, value: Value) -> Code:
        """A page number that is out of range reads the nearest page."""
        (axis, columns), pointer = value.axes, names.pointer(value.detail[0])
        assert axis.ragged and axis.page
        lane, page, width = self.lane(axis), names.extent(axis.page), names.extent(columns)
        table = f"{axis.name}_pages_ptr + {axis.ragged.name} * ({axis.extent} // {page})"
        within_row = f"{self.lane(columns).index}[None, :]"
        if not self.on_ascend:
            number = call("load", f"{table} + {lane.index} // {page}", f"mask={lane.mask}", "other=0")
            self.add(f"{(name := self.fresh('page'))} = confine({number}, 0, {axis.name}_pages - 1).to(tl.int64)")
            address = f"{pointer} + ({name} * {page} + {lane.index} % {page})[:, None] * {width} + {within_row}"
            return Code(
                call("load", address, f"mask={self.mask(value.axes)}", "other=0.0"),
                value.axes,
                value.dtype,
                self.current,
            )
        pieces = GatherPages(
            tile=self.fresh("pieces"),
            height=lane.size,
            width=self.lane(columns).size,
            dtype=self.triton_type(value.dtype),
            first=self.base("first", lane.start, lane.scope),
            end=lane.end,
            table=table,
            pages=f"{axis.name}_pages",
            page=page,
            piece=f"{axis.name.upper()}_PIECE",
            pointer=pointer,
            pitch=width,
            columns=within_row,
            mask=f"{self.lane(columns).mask}[None, :]",
        )
        self.add(pieces)
        return Code(pieces.tile, value.axes, value.dtype, self.current)

    def scatter(self, store: Store, code: Code) -> tuple[str, str] | None:
        """Add rows to a `Sum`, or return the address and the mask for one atomic add that does."""
        axes = self.kernel.store_axes(store)
        if len(axes) == 1:  # an element for each pick
            lane = self.lane(axes[0])
            end = lane.end if self.link else f"tl.where({axes[0].name}_listed, {lane.end}, 0)"
            return f"{self.chain_base(store.targets)} + {lane.index}", f"{lane.index} < {end}"
        index = self._by_list(store.param, store.live) if store.live else self._along_chain(store.targets)
        if not self.on_ascend:
            address = index.address(f"{index.tile().text}.to(tl.int64)[:, None]", axes)
            return address, self.mask(axes, {axes[0]: index.live().text})
        tile = code if code.text.isidentifier() else self.name(code, "addend")
        rows = ScatterRows(
            **vars(self._row_loop(index, axes[1], tile.text)),
            live=self.fresh("named"),
            columns=f"{self.lane(axes[1]).index}[None, :]",
            length=names.extent(axes[1]),
        )
        self.add(rows, stage=None if self.plan.pipelined else store.stage)
        return None
