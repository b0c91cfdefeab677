"""Positions, addresses and masks. Bases are 64-bit scalars; offsets within a tile are 32-bit."""

import math
import textwrap
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from ..axes import UNIT, Axis, formula
from ..errors import SpecError
from ..ir import F32, Param, Walk
from ..schedule.plan import MAX_DYNAMIC_BLOCK, Plan, Unit, ordered, tile_name
from . import names
from .render import Loop
from .scopes import Code, Lane, Scope, Scopes

Positions = Mapping[Axis, str | None]  # in int64, along the axes that are indexed; None for the first


def _indexed(text: str, have: Sequence[Axis], want: Sequence[Axis]) -> str:
    if not have or len(have) == len(want):
        return text
    return f"{text}[{', '.join(':' if axis in have else 'None' for axis in want)}]"


def product(factors: Sequence[str]) -> str:
    return " * ".join(factor for factor in factors if factor != "1") or "1"


def _nested(terms: Sequence[list[str]]) -> list[str]:
    """Products, each as its factors, with shared last ones taken out: `a * m * n + b * n` is `(a * m + b) * n`."""
    merged: list[list[str]] = []
    for first, *shared in terms:
        if merged and shared and len(merged[-1]) > len(shared) + 1 and merged[-1][-len(shared) :] == shared:
            first = f"({product(merged.pop()[: -len(shared)])} + {first})"
        merged.append([first, *shared])
    return list(map(product, merged))


def _frame(plan: Plan) -> tuple[Axis, ...]:
    """The dimensions that every tile has, with size 1 for the axes that it lacks; or none, if each has only its own.

    Triton on CUDA lays tiles of different ranks out differently, and moves data between them through shared memory.
    """
    if plan.target != "cuda" or not plan.schedule.last:
        return ()
    needs_own_rank = any(
        value.is_product or value.op in ("gather", "fetch", "within", "visited", "rename")
        for value in plan.kernel.values()
    )
    return (
        ()
        if needs_own_rank or any(size.each for size in plan.schedule.tiles[""].values())
        else ordered(plan, plan.kernel.lane_axes())
    )


class Addressing(Scopes):
    unit: Unit  # subclasses set it

    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(reserved)
        self.plan, self.kernel = plan, plan.kernel
        self.frame = _frame(plan)
        self._starts: dict[Axis, list[str]] = {}
        # The variables that bound a ranged axis in the task at hand. Without a first, it begins at 0.
        self.firsts: dict[Axis, str] = {}
        self.ends: dict[Axis, str] = {}
        for axis in (axis for axis in plan.family.derived if not (axis.origin or axis.links)):
            self.offer(names.extent(axis), formula(axis.terms, names.extent), constexpr=not axis.dynamic)
        for walk in self.kernel.walks:
            if walk.blocked and not self.counted_for_each_task(walk):
                extent, block = names.extent(walk.axis), names.block(walk.axis)
                text = f"tl.cdiv({extent}, {block})" if walk.axis.dynamic else f"({extent} + {block} - 1) // {block}"
                self.offer(self.count(walk), text, constexpr=not walk.axis.dynamic)

    def spread(self, text: str, have: Sequence[Axis], want: Sequence[Axis]) -> str:
        """Index a tile so that it broadcasts to more axes: `x[:, None]`."""
        return text if self.frame else _indexed(text, self.unit.dimensions(have), self.unit.dimensions(want))

    def steps(self, axis: Axis, size: str) -> str:
        return _indexed(f"tl.arange(0, {size})", [axis], self.frame or [axis])

    def counted_for_each_task(self, walk: Walk) -> bool:
        phantom = self.plan.pipelined and walk.axis.dynamic and walk.blocked  # a step even where there is no block
        return walk in self.kernel.loop and (self.kernel.is_ranged(walk.axis) or phantom)

    def count(self, walk: Walk) -> str:
        if not walk.blocked:
            return f"{walk.axis.name}_steps" if walk.axis.cut else names.extent(walk.axis)
        at_run_time = walk.axis.dynamic or self.counted_for_each_task(walk)
        return f"{walk.axis.name}_blocks" if at_run_time else f"{names.block(walk.axis)}S"

    def end(self, axis: Axis) -> str:
        return self.ends.get(axis.leader) or names.extent(axis)

    def locate(self, counter: str, walks: Sequence[Walk], only: Container[Walk] | None = None) -> None:
        """Split a counter into a position along each walk, the last moving fastest."""
        for position, walk in enumerate(walks):
            if only is not None and walk not in only:
                continue
            text = " // ".join([counter, *map(self.count, walks[:position:-1])])
            text += f" % {self.count(walk)}" if position else ""
            axis = walk.axis
            if walk.backwards:
                text = f"({self.count(walk)} - 1 - {text})"
            if axis == self.kernel.chunked:
                text = f"chunk_start + {text}"
            if walk.blocked:
                first = [self.firsts[axis]] if axis in self.firsts else []
                self.set_start(axis, " + ".join([*first, f"{text} * {names.block(axis)}"]))
            else:
                self.set_point(axis, f"tl.cast({text}, tl.int64)")
                self.enter_piece(axis)

    def enter_piece(self, axis: Axis) -> None:
        """If an axis is cut from another, that one now stands at the piece's first row."""
        if axis.cut:
            whole, rows = axis.cut[0], names.extent(axis.cut[1])
            self.set_point(whole, f"{axis.name} * {rows}")
            filled = f"tl.minimum({whole.name}_length - {whole.name}.to(tl.int32), {rows})"
            self.offer(f"{axis.name}_filled", f"{rows} if ALL_FILLED else " * (self.plan.target == "cuda") + filled)
            for name, extent in ((each.name, each.extent) for each in (axis, whole)):
                self.offer(f"{name}_at", f"{name}_row * {extent} + {name}_begin + {name}")

    def set_start(self, axis: Axis, text: str) -> None:
        self._starts[axis] = [self.offer(f"{axis.name}_start", text)]

    def set_point(self, axis: Axis, text: str) -> None:
        self.offer(axis.name, text)
        self.current.points.add(axis)

    def open_lanes(self, unit: Unit, axes: Sequence[Axis]) -> None:
        """Take up the axes that the unit holds all at once. The others are taken up by `parts`."""
        for axis in axes:
            if axis == unit.split and self.plan.shares_evenly(axis):
                self._share(axis)
            if axis == self.plan.schedule.two_powers:
                self._open_pieces(unit, axis)
            elif axis not in unit.tiles:
                self._open_lane(unit, axis, self.span(unit, axis), [])

    def _share(self, axis: Axis) -> None:
        start, granule = self._starts[axis.leader][0], self.plan.share_granule(axis)
        left = f"tl.minimum(tl.maximum({self.end(axis)} - {start}, 0), {names.block(axis)})"
        rounded = f"tl.cdiv({left}, VECTOR_CORES * {granule}) * {granule}"
        share = self.offer(f"{axis.name}_share", rounded if granule > 1 else f"tl.cdiv({left}, VECTOR_CORES)")
        self.offer(f"{axis.name}_stop", f"tl.minimum({self.end(axis)}, {start} + (core + 1) * {share})")

    def core_range(self, unit: Unit, axis: Axis) -> tuple[list[str], str]:
        """Where in the block this core's part begins, and where in the axis the masks end."""
        if axis != unit.split:
            return [], self.end(axis)
        if self.plan.shares_evenly(axis):
            return [f"core * {axis.name}_share"], f"{axis.name}_stop"
        return [f"core * {self.span(unit, axis)}"], self.end(axis)

    def _open_pieces(self, unit: Unit, axis: Axis) -> None:
        block, stem = names.block(axis), axis.name.upper()
        self.add(f"# {block} is one power of two, or the sum of two.")
        first = self.offer(f"{stem}_FIRST", f"{block} & -{block}", constexpr=True)
        rest = self.offer(f"{stem}_REST", f"{block} - {first}", constexpr=True)
        self.guard = f"{rest} > 0"
        self._open_lane(unit, axis, rest, [first])
        self._rest, self.guard = (self.guard, self.lane(axis)), None
        self._open_lane(unit, axis, first, [])

    def pieces(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Run a loop's body once, and if one of the axes is held in pieces, again for the second piece."""
        yield
        if (axis := self.plan.schedule.two_powers) and axis in axes:
            first = self.lane(axis)
            self.guard, first.scope.lanes[axis] = self._rest
            yield
            self.guard, first.scope.lanes[axis] = None, first

    def in_parts(self, unit: Unit, axis: Axis) -> bool:
        return axis in unit.tiles or axis == self.plan.schedule.two_powers

    def parts(self, unit: Unit, axis: Axis, at_least_once: bool = False) -> Iterator[None]:
        """Run a loop's body for each tile or piece of an axis. Tiles beyond a run-time end are left out."""
        if axis not in unit.tiles:
            yield from self.pieces([axis])
            return
        size = tile_name(unit, axis).upper()
        whole = self._tiled_whole(unit, axis)
        with self.nested() as scope:
            scope.stage = self.chain[-2].stage
            index = self.fresh(f"{axis.name}_tile")
            self._open_lane(unit, axis, size, [index])
            yield
        stop, each = names.extent(axis) if whole else self.span(unit, axis), unit.tiles[axis].each
        if not whole and (each or axis.leader in self.ends):
            offset, end = self.core_range(unit, axis)
            left = " - ".join([end, *self._starts.get(axis.leader, []), *offset])
            stop = f"tl.minimum({f'tl.maximum({left}, 1)' if at_least_once else left}, {stop})"
        if each and self.plan.schedule.stages:
            self.add(Loop(index, ["0", stop, "num_stages=STAGES"], scope.body, "tl.range"))
        else:
            self.add(Loop(index, [stop] if each else ["0", stop, size], scope.body))

    def _tiled_whole(self, unit: Unit, axis: Axis) -> bool:
        """In a fused kernel, the tiles of an axis that is not walked cover its extent and no padding beyond."""
        return not self.plan.pipelined and axis in unit.tiles and axis.leader not in self._starts

    @staticmethod
    def span(unit: Unit, axis: Axis) -> str:
        return f"{axis.name.upper()}_SHARE" if axis == unit.split else names.block(axis)

    def _open_lane(self, unit: Unit, axis: Axis, size: str, tile: list[str]) -> None:
        offset, extent = self.core_range(unit, axis)
        local_start, at_run_time = offset + tile, axis.dynamic or axis.leader in self.ends
        start, steps = self._starts.get(axis.leader, []), self.steps(axis, size)
        index = self.fresh(axis.name)
        if not unit.dimensions([axis]):
            local = self.offer(self.fresh(f"{axis.name}_local"), " + ".join(local_start))
            self.offer(index, f"tl.cast({' + '.join(start + local_start)}, tl.int64)")
            self.current.lanes[axis] = Lane(
                self.current, size, start + local_start, local_start, index, local, "", "", extent
            )
            return
        if start and self.plan.pipelined:
            local = self.offer(self.fresh(f"{axis.name}_local"), " + ".join([*local_start, steps]))
            self.offer(index, " + ".join([*start, local]))
        else:
            local = self.offer(index, " + ".join([*start, *local_start, steps]))

        def inside(positions: str) -> str:
            unit_size = size if self._tiled_whole(unit, axis) else names.block(axis)
            return f"{positions} < {extent}" if at_run_time else f"inside({positions}, {extent}, {unit_size})"

        mask = real = self.offer(self.fresh(f"{axis.name}_ok"), inside(index))
        if self.plan.target == "ascend":  # a select on an integer comparison becomes a scalar loop
            remaining = f"{steps}.to(tl.float32) < {' - '.join([extent, *start, *local_start])}"
            real = self.offer(
                self.fresh(f"{axis.name}_real"), remaining if at_run_time else inside(f"{index}.to(tl.float32)")
            )
        self.current.lanes[axis] = Lane(
            self.current, size, start + local_start, local_start, index, local, mask, real, extent
        )

    def shape(self, axes: Sequence[Axis]) -> str:
        dimensions = self.frame if axes and self.frame else self.unit.dimensions(axes)
        return f"[{', '.join(self.lane(axis).size if axis in axes else '1' for axis in dimensions)}]"

    def scope_of(self, axes: Sequence[Axis]) -> Scope:
        return self.deepest(*(self.point(axis) or self.lane(axis).scope for axis in axes if axis != UNIT))

    def mask(self, axes: Sequence[Axis], given: Mapping[Axis, str] | None = None) -> str:
        masks = {axis: self.lane(axis).mask for axis in self.unit.dimensions(axes) if not self.plan.is_exact(axis)}
        masks |= given or {}
        return " & ".join(self.spread(masks[axis], [axis], axes) for axis in axes if axis in masks)

    def tensor_mask(self, param: Param, axes: Sequence[Axis]) -> str:
        """A sequence's last piece may lack rows. Only in memory: on chip and in rings, it has them all."""
        return self.short_mask(axes, self.kernel.rows_of(param).values())

    def short_mask(self, axes: Sequence[Axis], short: Iterable[Axis]) -> str:
        given = {}
        for rows in short:
            assert self.kernel.cut
            present = f"{self.lane(rows).index} < {self.kernel.cut.name}_filled"
            given[rows] = self.base(f"{rows.name}_present", [present], self.scope_of([rows, self.kernel.cut]))
        return self.mask(axes, given)

    def address(
        self, param: Param, axes: Sequence[Axis], given: Positions | None = None, tensor: str | None = None
    ) -> str:
        """Pointers to a tile with these axes. For a list, `tensor` points at another tensor than the step's own."""
        shared, offsets, scope = self.terms_of_address(param, axes, given or {})
        if param.listed:
            scope = self.current if tensor else self.deepest(scope, self.scope_of(param.axes[:1]))
        return " + ".join([self.base(f"{param.name}_base", [tensor or names.pointer(param), *shared], scope), *offsets])

    def terms_of_address(
        self, param: Param, axes: Sequence[Axis], given: Positions
    ) -> tuple[list[str], list[str], Scope]:
        """The offsets that a whole tile shares, those within it, and the outermost scope that has the first kind."""
        strided = names.strided_axes(self.plan.family, self.kernel, param)
        packed = next((axis for axis in param.axes if axis.ragged), None)
        base: list[list[str]] = []  # each term as its factors
        offsets: list[str] = []
        reach, scope = 0, self.root
        layout = list(self._layout(param))
        for axis, later in layout:
            if rows := self.kernel.rows_of(param).get(axis):
                factors = [names.stride(param, axis)] if axis in strided else list(map(names.extent, later))
                offsets.append(product([self.spread(self.lane(rows).index, [rows], axes), *factors]))
                reach += (rows.at_most - 1) * math.prod(each.at_most for each in later)
        if packed and not strided and self.point(packed) and layout[1][0] == packed and packed not in given:
            scope = self.scope_of([packed])
            base.append([f"{packed.name}_at", *map(names.extent, layout[1][1])])
            del layout[:2]
        for axis, later in layout:
            factors = [names.stride(param, axis)] if axis in strided else [names.extent(each) for each in later]
            begin = [f"{axis.original.name}_begin"] * (axis == packed)
            if axis.parts and param.part_name in dict(axis.parts):
                if start := axis.part_start(param.part_name):
                    first = formula(start, names.extent)
                    wide = any(each.dynamic for each in later)
                    term = product([f"tl.cast({first}, tl.int64)" if wide else first, *factors])
                    single = not axes or not (wide or dict(axis.parts)[param.part_name])
                    offsets.append(term) if base and single else base.append([term])  # single elements share a base
                continue
            if axis in given:
                base += [[f"tl.cast({each}, tl.int64)", *factors] for each in begin]
                offsets += [product([position, *factors]) for position in [given[axis]] if position]
            elif (point := self.point(axis)) or not self.unit.dimensions([axis]):
                scope = self.deepest(scope, point or self.lane(axis).scope)
                at = axis.name if point else self.lane(axis).index
                at = f"{packed.original.name}_row" if packed and axis == packed.ragged else at
                base.append([f"({begin[0]} + {at})" if begin else at, *factors])
            elif axis.dynamic:
                lane = self.lane(axis)
                scope = self.deepest(scope, lane.scope)
                base.append([f"tl.cast({' + '.join(begin + lane.start)}, tl.int64)", *factors])
                offsets.append(product([self.spread(self.steps(axis, lane.size), [axis], axes), *factors]))
                block = self.plan.schedule.blocks[axis.leader].limit or MAX_DYNAMIC_BLOCK
                reach += (block - 1) * math.prod(each.at_most for each in later)
            else:
                offsets.append(product([self.spread(self.lane(axis).index, [axis], axes), *factors]))
                reach += (axis.at_most - 1) * math.prod(each.at_most for each in later)
        if reach >= 2**31:
            raise SpecError(
                param.where, f"offsets within a tile of `{param.name}` can pass 2^31: lower `at_most` of its axes"
            )
        return _nested(base), offsets, scope

    @staticmethod
    def _layout(param: Param) -> Iterator[tuple[Axis, tuple[Axis, ...]]]:
        """Each axis with those that follow it in memory. A part's axes come after the axis that they lie in."""
        axes = tuple(axis for axis in param.whole.axes[param.listed :] if axis != UNIT)
        for position, axis in enumerate(axes):
            yield axis, axes[position + 1 :]
            inner = dict(axis.parts).get(param.part_name or "", ())
            yield from ((each, inner[index + 1 :] + axes[position + 1 :]) for index, each in enumerate(inner))

    def choose_tensor(self, param: Param, name: str, step: str) -> str:
        """Point at one tensor of a list's chunk."""
        pointers = names.pointers(param)
        rows = textwrap.fill(", ".join([step, *pointers]), 100, initial_indent="    ", subsequent_indent="    ")
        return self.offer(name, f"pick_of_{len(pointers)}(\n{rows}\n)  # fmt: skip")

    def base(self, name: str, terms: Sequence[str], scope: Scope) -> str:
        """A variable for a sum of scalars, such as a pointer and the offsets that a whole tile shares."""
        text = " + ".join(terms)
        if " " in text and not self.recall(text):
            scope = self.deepest(scope)
            scope.known[text] = Code(self.fresh(name, scope), (), F32, scope)
            self.add(f"{scope.known[text].text} = {text}", scope)
        return known.text if (known := self.recall(text)) else text
