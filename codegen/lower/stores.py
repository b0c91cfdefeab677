"""A unit's writes, each within the tile loops and conditions that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..graph import Axis, Condition, Param, Role, Stage, Store, Value, cone
from ..tile import Barrier, Expr
from ..tile import Store as Write
from .addresses import address
from .arithmetic import filled
from .chains import branches_on_link, in_each_link
from .context import Context, Tile
from .lanes import tensor_mask
from .lookups import store_at
from .loops import parts
from .positions import switch
from .reductions import accumulate, home, reduce, terms
from .rows import scatter
from .values import align, get, is_given, key, named


@dataclass(frozen=True, eq=False)
class Effect:
    """A write of a value, to be made once for each tile of its axes."""

    value: Value
    axes: Sequence[Axis]
    write: Callable[[Context], None]
    when: Condition = ()  # known at compile time
    condition: Expr | None = None
    shared: Sequence[Value] = ()  # formed outside the condition, since other effects need them too


def effect_of(cx: Context, store: Store) -> Effect:
    def write(inner: Context) -> None:
        sink = next((scope.sinks[store] for scope in reversed(inner.chain) if store in scope.sinks), None)
        sink(inner) if sink else to_memory(inner, store)

    axes = store.value.args[0].axes if cx.plan.adds_parts(cx.unit, store) else cx.kernel.store_axes(store)
    return Effect(store.value, axes, write, store.when)


def to_memory(cx: Context, store: Store) -> None:
    param, axes = store.param, cx.kernel.store_axes(store)
    if cx.plan.adds_parts(cx.unit, store):
        tile = align(cx, reduce(cx, store.value), axes)
    else:
        tile = filled(cx, store.value, axes, param.dtype)
    if param.role is Role.SUM and cx.plan.pipelined and cx.needs("halve_atomics"):  # see `Ascend.atomic_share`
        tile = tile.becomes(tile.expr * cx.fact("atomic_share"))
    if param.in_place:
        _await_reads(cx, store)
    if store.at:
        store_at(cx, store, tile)
    elif store.targets and branches_on_link(cx):
        in_each_link(cx, partial(scatter, store=store, tile=named(cx, tile, "addend")), listed_only=len(axes) == 1)
    elif store.live or store.targets:
        scatter(cx, store, tile)
    else:
        put(cx, store, tile)


def _await_reads(cx: Context, store: Store) -> None:
    """On Ascend, a store waits for the loads that its value needs. On a GPU, it may not for those of other threads."""
    kernel = cx.kernel
    reads = {each for each in kernel.old_values(kernel.values) if each.param.whole == store.param.whole}
    if reads and (cx.plan.target.has_warps or not reads <= {*kernel.old_values([store.value])}):
        cx.add(Barrier("what this replaces has been read"))


def updates_of(cx: Context, stores: Sequence[Store], later: Sequence[Value]) -> list[Effect]:
    """Of `InOut` tensors. All that is made of their old values is formed before the first is written."""
    kernel = cx.kernel
    effects = []
    for store in stores:
        needed = [
            each
            for other in stores
            if other.when == store.when
            for each in (other.value, *(t.args[0] for t in other.at))
        ]
        shared = [*(each for each in needed if kernel.old_values([each], False)), *kernel.old_values(later, False)]
        effects.append(replace(effect_of(cx, store), shared=shared))
    return effects


def put(cx: Context, store: Store, tile: Tile) -> None:
    param, axes = store.param, cx.kernel.store_axes(store)
    write(cx, param, address(cx, param, axes), tile, tensor_mask(cx, param, axes), store.stage)


def write(cx: Context, param: Param, place: Expr, tile: Tile, mask: Expr, stage: Stage | None = None) -> None:
    """The store to an `Out`, or the atomic add to a `Sum`."""
    cx.add(Write(place, tile.expr, mask, param.role is Role.SUM), stage=stage)


def run(cx: Context, effects: Sequence[Effect], needed_later: Sequence[Value] = ()) -> None:
    tiled = [*cx.unit.tiles, *filter(None, [cx.plan.schedule.two_powers])]
    _nest(cx, [effect for effect in effects if not effect.when], tiled)
    given = partial(is_given, cx)
    for name in dict.fromkeys(effect.when[0][0] for effect in effects if effect.when):
        arms = [
            [replace(effect, when=effect.when[1:]) for effect in effects if effect.when[:1] == ((name, holds),)]
            for holds in (True, False)
        ]
        first, second = (cone((effect.value for effect in arm), given) for arm in arms)
        later = cone(needed_later, given)
        for value in (value for value in first + second if value in later or (value in first and value in second)):
            if cx.kernel.name_of(value) and not set(value.axes).intersection(tiled):
                get(cx, value)
        cx.branch(
            switch(cx, name),
            *(partial(_run_arm, (name, holds), arm) for holds, arm in zip((True, False), arms, strict=True)),
        )


def _run_arm(assumed: tuple[str, bool], effects: Sequence[Effect], cx: Context) -> None:
    run(cx.assuming((assumed,)), effects)


def _ride(cx: Context, effects: Sequence[Effect], tiled: Sequence[Axis]) -> Sequence[Effect]:
    """Make tiled writes in the loop of a reduction that they do not need, to share its loads. Returns the rest."""
    plan = cx.plan
    several = plan.whole_tasks or (cx.kernel.cut and not plan.pipelined)
    if cx.kernel.slide or not several and (plan.pipelined or len(cx.unit.tiles) != 1):
        return effects
    for axis in tiled:
        inner = [effect for effect in effects if [each for each in tiled if each in effect.axes] == [axis]]
        outer = [effect.value for effect in effects if axis not in effect.axes]
        needed = cone(effect.value for effect in inner)
        for value in cone(outer, lambda each: bool(terms(cx, each)) or is_given(cx, each)):
            along = inner and terms(cx, value) and terms(cx, value)[0].axis == axis
            free = along and value not in needed and not is_given(cx, value) and not {*tiled} & {*value.axes}
            if free and not cx.recall(key(cx, value)) and home(cx, value) is cx.scope:
                accumulate(cx, value, partial(_nest, effects=inner, tiled=[]))
                effects = [effect for effect in effects if effect not in inner]
                break
    return effects


def _write_all(effects: Sequence[Effect], cx: Context) -> None:
    for effect in effects:
        effect.write(cx)


def _nest(cx: Context, effects: Sequence[Effect], tiled: Sequence[Axis]) -> None:
    """Nest the effects in loops over the tiled axes that each has."""
    outermost = {
        effect: next((axis for axis in tiled if axis in effect.axes), None) for effect in _ride(cx, effects, tiled)
    }
    here = [effect for effect, axis in outermost.items() if axis is None]
    for condition in dict.fromkeys([None, *(effect.condition for effect in here)]):
        chosen = [effect for effect in here if effect.condition == condition]
        for value in (value for effect in chosen for value in effect.shared):
            get(cx, value)
        cx.branch(condition, partial(_write_all, chosen)) if condition else _write_all(chosen, cx)
    for position, axis in enumerate(tiled):
        if inner := [effect for effect, first in outermost.items() if first == axis]:
            for part in parts(cx, axis):
                _nest(part, inner, tiled[position + 1 :])
