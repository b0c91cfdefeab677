"""What a fused kernel keeps on chip: carried values, and the values and `Sum`s that its schedule holds.

If one has a tiled axis it is a *resident*: a variable that spans the whole axis, from which tiles are sliced.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..graph import F32, Axis, DType, Param, Store, Value, cone
from ..graph import ops as graph
from ..schedule.plan import held_name, name_of, ordered, tile_name
from ..tile import ONE, TRUE, ZERO, Assign, Expr, Symbol, Type, lift, ops
from .addresses import address, members
from .arithmetic import filled
from .context import Context, Lane, Tile
from .lanes import copies, mask, shape
from .loops import parts
from .positions import block, extent, scope_of, tile_size
from .stores import to_memory, write
from .values import align, compute, convert, get, key, named, named_here, read, uniform


@dataclass(frozen=True, eq=False)
class Resident:
    stem: str
    variable: Symbol
    axes: tuple[Axis, ...]
    axis: Axis  # the one that is tiled
    switch: Expr = TRUE  # the compile-time condition under which it is held


def new_resident(cx: Context, stem: str, axes: Sequence[Axis], dtype: DType = F32, suffix: str = "all") -> Resident:
    return Resident(
        stem, Symbol(f"{stem}_{suffix}", Type(dtype, len(axes) + 1)), ordered(cx.plan, axes), next(iter(cx.unit.tiles))
    )


def held_resident(cx: Context, held: Value | Param, suffix: str = "all") -> Resident:
    dtype = held.dtype if isinstance(held, Value) and held.op is graph.TENSOR else F32
    resident = new_resident(cx, name_of(cx.plan, held), held.axes, dtype, suffix)
    return replace(resident, switch=cx.fact("knob", held_name(cx.plan, held)))


def state_span(cx: Context) -> Lane:
    """The whole of the tiled axis, rounded up to tiles."""
    (axis,) = cx.unit.tiles
    size, tile = extent(cx, axis), tile_size(cx, cx.unit, axis)
    count = cx.state("tiles", axis, (size + tile - 1) // tile, f"{tile_name(cx.unit, axis).upper()}S", constant=True)
    span = cx.define(f"{axis.name.upper()}_SPAN", count * tile, constant=True)
    index = cx.define(f"{axis.name}_all", ops.arange(0, span))
    inside = cx.define(f"{axis.name}_all_ok", ops.inside(index, size, tile))
    return Lane(cx.root, span, index, size, local=index, mask=inside, real=inside)


def _spanning(cx: Context) -> Context:
    assert cx.span
    return cx.with_lane(next(iter(cx.unit.tiles)), cx.span)


def _dimensions(cx: Context, resident: Resident, rows: Sequence[Expr]) -> list[Expr]:
    """Workaround `row_for_each_tile`: at a run-time offset within a row, each element would take 32 bytes."""
    tile = tile_size(cx, cx.unit, resident.axis)
    return [size for axis in resident.axes for size in ([*rows, tile] if axis == resident.axis else [block(cx, axis)])]


def _window(cx: Context, resident: Resident) -> tuple[list[Expr], ...]:
    """The offsets, sizes and strides of the tile at hand."""
    sizes, offsets = _dimensions(cx, resident, [ONE]), [ZERO] * (len(resident.axes) + 1)
    row = cx.lane(resident.axis).local_start[0] // tile_size(cx, cx.unit, resident.axis)
    offsets[resident.axes.index(resident.axis)] = row
    return offsets, sizes, [ONE] * len(sizes)


def _if_rows(cx: Context, resident: Resident, several: Expr, one: Expr) -> Expr:
    """A resident of one tile is just that tile: a reshape would cost a copy at each use."""
    return ops.choose(cx.fact("tiles", resident.axis) > 1, several, one)


def extract(cx: Context, resident: Resident) -> Tile:
    row = ops.reshape(ops.extract_slice(resident.variable, *_window(cx, resident)), shape(cx, resident.axes))
    dtype, scope = resident.variable.type.dtype, scope_of(cx, resident.axes)
    return Tile(_if_rows(cx, resident, row, resident.variable), resident.axes, dtype, scope)


def _insert(cx: Context, resident: Resident, tile: Tile) -> None:
    tile = tile if isinstance(tile.expr, Symbol) else named_here(cx, tile, "tile")
    row = ops.reshape(tile.expr, _dimensions(cx, resident, [ONE]))
    inserted = ops.insert_slice(resident.variable, row, *_window(cx, resident))
    cx.assign(resident.variable, _if_rows(cx, resident, inserted, tile.expr))


def _fill(cx: Context, resident: Resident, whole: Tile) -> None:
    loaded = named_here(cx, whole, "loaded").expr
    rows = ops.reshape(loaded, _dimensions(cx, resident, [cx.fact("tiles", resident.axis)]))
    cx.assign(resident.variable, _if_rows(cx, resident, rows, loaded))


def assign(cx: Context, values: Mapping[Resident, Callable[[Context], Tile]]) -> None:
    """In each tile, every new value is formed before an old one is replaced."""
    for part in parts(cx, next(iter(values)).axis) if values else ():
        for resident, tile in {resident: form(part) for resident, form in values.items()}.items():
            _insert(part, resident, tile)


def declare(cx: Context, resident: Resident, zeros: bool = False) -> None:
    """Workaround `distinct_fills`: residents that start equal would be copies of one more such tile."""
    sizes = (lift(_dimensions(cx, resident, rows)) for rows in ([cx.fact("tiles", resident.axis)], []))
    chosen = _if_rows(cx, resident, *sizes)
    cx.root.facts["fill", resident] = number = lift(1.0 + sum(kind == "fill" for kind, _ in cx.root.facts))
    start = ops.zeros(chosen, F32) if zeros else ops.full(chosen, number, F32)
    cx.add(Assign((resident.variable,), (start,), "overwritten before it is read" * (not zeros)))


def give(cx: Context, value: Value, resident: Resident) -> None:
    """From here on, a value's tiles are sliced from a resident."""

    def afresh(inner: Context, axes: Sequence[Axis]) -> Tile:
        tile = read(inner, value) if value.op is graph.TENSOR else compute(inner, value)
        return convert(inner, align(inner, tile, axes), F32)

    def source(inner: Context) -> Tile:
        tile = convert(inner, extract(inner, resident), F32)
        if resident.switch == TRUE:
            return inner.remember(key(inner, value), named(inner, tile, resident.stem))
        chosen = inner.back_in(tile.scope).either(
            resident.stem, resident.switch, lambda _: tile, partial(afresh, axes=tile.axes)
        )
        return inner.remember(key(inner, value), chosen)

    cx.scope.sources[value] = source


def hold_value(cx: Context, held: Value, ahead: Resident | None) -> None:
    """Bring it on chip at the place where the code now stands. `ahead` has it if the step before has read it."""
    axes, is_load = ordered(cx.plan, held.axes), held.op is graph.TENSOR
    if not cx.plan.is_sliced(axes):
        for copy in copies(cx, axes):
            get(copy, held)
        return
    resident = held_resident(cx, held)
    for value in cone([held], lambda value: not cx.plan.is_sliced(value.axes)):
        if value in cx.kernel.staging and not cx.plan.is_sliced(value.axes):
            get(cx, value)  # what its tiles share is needed whether it is held or not
    if is_load:
        address(_spanning(cx), held.param, held.axes)  # and so is its base

    def take_up(inner: Context) -> None:
        if ahead:
            inner.assign(resident.variable, ahead.variable)
            read_ahead(inner, held, ahead, cx.fact("step") + 1)
        elif is_load:
            _fill(inner, resident, read(_spanning(inner), held))
        else:
            declare(inner, resident)
            assign(inner, {resident: partial(filled, value=held, axes=axes)})

    cx.branch(resident.switch, take_up)
    give(cx, held, resident)


def read_ahead(cx: Context, held: Value, ahead: Resident, step: Expr | None) -> None:
    """A list is read one step ahead: a wait for a scalar would otherwise hold back the next load."""
    cx, pointers = _spanning(cx), members(cx, held.param)
    tensor = cx.define(f"{ahead.variable.name}_ptr", ops.pick(step, *pointers)) if step else pointers[0]
    tile = read_if(cx, step < cx.fact("group_size") if step else None, held.param, 0.0, tensor)
    _fill(cx, ahead, align(cx, tile, ahead.axes))


def read_if(cx: Context, condition: Expr | None, param: Param, otherwise: float, tensor: Expr | None = None) -> Tile:
    """A load whose length is zero unless a condition holds."""
    axes = cx.kernel.lanes(param.axes[param.listed :])
    given = {axes[-1]: cx.lane(axes[-1]).index < ops.where(condition, extent(cx, axes[-1]), 0)} if condition else None
    inside = mask(cx, axes, given)
    return Tile(
        ops.load(address(cx, param, axes, tensor=tensor), mask=inside, other=otherwise), axes, param.dtype, cx.scope
    )


def total_key(cx: Context, param: Param) -> Hashable:
    return param, *(cx.lane(axis) for axis in cx.kernel.lanes(param.axes))


def start_totals(cx: Context, param: Param, axes: Sequence[Axis]) -> None:
    for copy in copies(cx, axes):
        copy.remember(total_key(copy, param), named_here(copy, uniform(copy, 0.0, axes), f"{param.name}_total"))


def total_of(cx: Context, param: Param) -> Tile:
    total = cx.recall(total_key(cx, param))
    assert total
    return total


def hold_sum(cx: Context, param: Param) -> Callable[[], None]:
    """Add a `Sum` up on chip. The function that this returns adds it to the tensor."""
    axes, stores = ordered(cx.plan, param.axes), cx.kernel.stores_to(param)

    def flush(inner: Context, total: Tile) -> None:
        write(inner, param, address(inner, param, param.axes), align(inner, total, param.axes), mask(inner, param.axes))

    if not cx.plan.is_sliced(axes):
        start_totals(cx, param, axes)
        cx.scope.sinks |= {store: partial(_add_to_total, store=store) for store in stores}

        def flush_all() -> None:
            for copy in copies(cx, param.axes):
                flush(copy, total_of(copy, param))

        return flush_all
    resident = held_resident(cx, param)
    cx.branch(resident.switch, partial(declare, resident=resident, zeros=True))
    cx.scope.sinks |= {store: partial(_add_to_resident, store=store, resident=resident) for store in stores}

    def flush_resident(inner: Context) -> None:
        inner = _spanning(inner)
        flush(inner, Tile(ops.reshape(resident.variable, shape(inner, axes)), axes, F32, cx.root))

    return lambda: cx.branch(resident.switch, flush_resident)


def _add_to_total(cx: Context, store: Store) -> None:
    total = total_of(cx, store.param)
    cx.assign(total.variable, total.expr + filled(cx, store.value, total.axes).expr, store.stage)


def _add_to_resident(cx: Context, store: Store, resident: Resident) -> None:
    addend, old = filled(cx, store.value, resident.axes), extract(cx, resident)
    on_chip = partial(_insert, resident=resident, tile=replace(old, expr=old.expr + addend.expr))
    cx.branch(resident.switch, on_chip, partial(to_memory, store=store))
