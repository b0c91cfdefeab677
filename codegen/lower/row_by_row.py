"""A kernel that slides on a GPU: a thread reads each row once, and keeps the last few in registers."""

from collections.abc import Mapping, Sequence
from functools import partial

from ..graph import F32, I32, Axis, Param, Store, Value
from ..graph import ops as graph
from ..tile import ONE, TRUE, Assign, Comment, Expr, Loop, Over, Symbol, Type, ops
from . import taps
from .addresses import address
from .arithmetic import filled
from .context import Context, Lane, Tile
from .lanes import copies, gated, mask
from .positions import end, set_point, state_place, switch
from .stores import Effect, run, write
from .values import convert, get, named_here, uniform

Kept = Mapping[Value, Sequence[Symbol]]  # the variables of each `unfold` and `fold`, from the age of 1


def lower_row_by_row(cx: Context) -> None:
    taps.lower_sliding(cx, _walk_rows, lambda inner, store: convert(inner, get(inner, store.value.args[0]), F32))


def _walk_rows(cx: Context) -> None:
    slide, unfolds, folds = taps.slide_of(cx), taps.of_kind(cx, graph.UNFOLD), taps.of_kind(cx, graph.FOLD)
    kept = {
        value: [
            cx.define(f"{cx.kernel.name_of(value) or value.op.name}_{age}", uniform(cx, 0.0, value.axes[-1:]).expr)
            for age in range(1, slide.taps.at_most)
        ]
        for value in unfolds + folds
    }
    _read_earlier(cx, {value: kept[value] for value in unfolds})
    step, stop = Symbol("step", Type(I32)), cx.fact("stop", slide.axis)
    # For a `fold` the loop runs on past the block, and may leave the sequence.
    loop = _stand_at(cx.nested().in_loop(), step, step < cx.fact("rows", slide.axis) if folds else None)
    loop.scope.sources |= {value: partial(_tap, value=value, kept=kept[value]) for value in unfolds}
    for value in unfolds:
        get(loop, value)  # before any branch, each of which would read the row again
    for value in folds:
        _fold(loop, value, kept[value], step)
    work = partial(run, effects=taps.row_effects(loop))
    loop.branch(step < stop, work) if folds else work(loop)
    for value in unfolds:
        _age(loop, kept[value], get(loop, value).expr)
    stages = cx.fact("knob", "num_stages") if cx.plan.prefetches else None
    stop = stop + taps.width(cx) - 1 if folds else stop
    cx.add(Loop(Over.STEPS, step, stop, loop.scope.body, cx.fact("start", slide.axis), stages=stages))


def _stand_at(cx: Context, row: Expr, gate: Expr | None = None) -> Context:
    axis = taps.slide_of(cx).axis
    position = set_point(cx, axis, taps.position(cx, row))
    state_place(cx, axis)
    return cx.with_lane(axis, Lane(cx.scope, ONE, position, end(cx, axis), gate=gate))


def _tap(cx: Context, value: Value, kept: Sequence[Symbol]) -> Tile:
    row = convert(cx, get(cx, value.args[0]), F32)
    return row.becomes(kept[age - 1]) if (age := taps.age(cx)) else row


def _age(cx: Context, kept: Sequence[Symbol], newest: Expr) -> None:
    """The compiler drops the variables that are older than the last tap."""
    for age in reversed(range(len(kept))):
        cx.assign(kept[age], kept[age - 1] if age else newest)


def _load_if(cx: Context, condition: Expr, place: Expr, axes: Sequence[Axis]) -> Expr:
    return ops.f32(ops.load(place, mask=gated(condition, mask(cx, axes)), other=0.0))


def _in_lead_in(cx: Context, param: Param, row: Expr, axes: Sequence[Axis]) -> tuple[Expr, Expr]:
    """Whether a tensor of rows before the sequences has this one, and its address."""
    found, first = taps.lead_in(cx, param)
    number = first + (row + taps.width(cx) - 1) * taps.gap(cx)
    return found & (row < 0), address(cx, param, axes, {param.axes[0]: None, param.axes[1]: number})


def _read_earlier(cx: Context, kept: Kept) -> None:
    step, start = Symbol("step", Type(I32)), cx.fact("start", taps.slide_of(cx).axis)
    loop = _stand_at(cx.nested(sealed=True), step)

    def add_lead_in(inner: Context, row: Symbol, param: Param, axes: Sequence[Axis]) -> None:
        inner.assign(row, row + _load_if(inner, *_in_lead_in(inner, param, step, axes), axes))

    for value, variables in kept.items():
        tensor, axes = value.args[0].param, value.axes[-1:]
        row = loop.define(f"{tensor.name}_row", _load_if(loop, step >= 0, address(loop, tensor, axes), axes))
        for param in value.params:
            loop.branch(
                switch(cx, param.name) if param.optional else TRUE,
                partial(add_lead_in, row=row, param=param, axes=axes),
            )
        _age(loop, variables, row)
    if kept:
        cx.add(Comment("The rows before the task's first."))
        cx.add(Loop(Over.ELEMENTS, step, start, loop.scope.body, start - (taps.width(cx) - 1)))


def _fold(cx: Context, value: Value, kept: Sequence[Symbol], step: Expr) -> None:
    """Each tap's term joins what earlier steps have added to its row. That completes the oldest row."""
    newest, *older = copies(cx, [value.axis])
    total = named_here(newest, filled(newest, value.args[0], value.axes), cx.kernel.name_of(value) or "folded", value)
    for tap, earlier in zip(older, kept, strict=True):
        tap.add(Assign((total.variable, earlier), (earlier + filled(tap, value.args[0], value.axes).expr, total.expr)))
    oldest, stores = cx.define("oldest", step - (taps.width(cx) - 1)), [s for s in cx.unit.stores if s.value is value]
    run(
        cx,
        [Effect(value.args[0], (), partial(_store_oldest, store=s, total=total, row=oldest), s.when) for s in stores],
    )


def _store_oldest(cx: Context, store: Store, total: Tile, row: Expr) -> None:
    param, axes, axis = store.param, total.axes, taps.slide_of(cx).axis
    if cx.kernel.leads_in(param):
        condition, place = _in_lead_in(cx, param, row, axes)
    else:
        condition, place = row >= cx.fact("start", axis), address(cx, param, axes, {axis: taps.position(cx, row)})
    write(cx, param, place, convert(cx, total, param.dtype), gated(condition, mask(cx, axes)))
