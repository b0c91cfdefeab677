"""What the kernels that slide share: their taps, their task's rows, and sums that are kept on chip.

Each tap is a variable of its own, named by its age: `weight_2` goes with the row two before the position. The code has
as many as the axis can have, each under a compile-time `if`.

With a step, a task has the positions of one remainder, and its block counts those. They are its *rows*.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ..graph import F32, Param, Role, Slide, Store, Value, optional_inputs
from ..graph import ops as graph
from ..tile import ONE, Expr, ops
from .addresses import address
from .context import Context, Copy, Lane, Tile
from .fused import for_each_task
from .lanes import copies, mask, open_lanes
from .positions import block, end, extent, switch
from .residents import start_totals, total_of
from .stores import Effect, effect_of, run, write
from .values import align, get

Addend = Callable[[Context, Store], Tile]  # what a step adds to a `Sum`


def slide_of(cx: Context) -> Slide:
    assert cx.kernel.slide
    return cx.kernel.slide


def width(cx: Context) -> Expr:
    return extent(cx, slide_of(cx).taps)


def gap(cx: Context) -> Expr:
    return extent(cx, step) if (step := slide_of(cx).step) else ONE


def age(cx: Context) -> int:
    return cx.lane(slide_of(cx).taps).age


def of_kind(cx: Context, op: graph.Op) -> list[Value]:
    return [value for value in cx.unit.values if value.op is op]


def position(cx: Context, row: Expr) -> Expr:
    """Where a row lies in its sequence, in 64 bits."""
    return cx.fact("point", step) + row * gap(cx) if (step := slide_of(cx).step) else ops.i64(row)


def lead_in(cx: Context, param: Param) -> tuple[Expr, Expr]:
    """Whether a tensor has the rows before the task's sequence, and the int64 number of the first that it needs."""
    slide, sequence = slide_of(cx), cx.fact("point", cx.kernel.tasks[0].axis)
    owners, rows = (extent(cx, axis) for axis in param.axes[:2])
    reach = (width(cx) - 1) * gap(cx)
    found = cx.fact("start", slide.axis).equals(0) & (sequence < owners) & (rows - reach >= 0)
    first = ops.total([sequence * rows + rows - reach, *(cx.fact("point", axis) for axis in [slide.step] if axis)])
    return cx.define(f"has_{param.name}", found), cx.define(f"{param.name}_at", first)


def row_effects(cx: Context) -> list[Effect]:
    """All but the folds. A sum over the rows is formed step by step, so nothing may ask for all of it."""
    effects = []
    for store in (store for store in cx.unit.stores if store.value.op is not graph.FOLD):
        summed = store.value.op is graph.SUM and store.value.axis == slide_of(cx).axis
        effects.append(replace(effect_of(cx, store), value=store.value.args[0] if summed else store.value))
    return effects


def lower_sliding(cx: Context, walk_rows: Callable[[Context], None], addend: Addend) -> None:
    for_each_task(cx, partial(_work, walk_rows=walk_rows, addend=addend), _visibility)


def _visibility(cx: Context) -> list[Expr]:
    slide = slide_of(cx)
    rows = end(cx, slide.axis)
    if slide.step:
        rows = ops.cdiv(ops.maximum(rows - ops.i32(cx.fact("point", slide.step)), 0), gap(cx))
    return [cx.fact("start", slide.axis) < cx.state("rows", slide.axis, rows)]


def _open_taps(cx: Context) -> Context:
    """The newest comes first. What has no taps is formed with that one, under no `if`."""
    slide, taps = slide_of(cx), []
    for number in range(slide.taps.at_most):
        lane = Lane(cx.scope, ONE, width(cx) - (number + 1), width(cx), age=number)
        taps.append(
            Copy(lane, width(cx) > number if number >= slide.taps.at_least else None, f"_{number}" * bool(number))
        )
    assert taps[0].lane
    return replace(cx.with_lane(slide.taps, taps[0].lane), copies={slide.taps: taps, slide.axis: [Copy(None)]})


def _work(cx: Context, walk_rows: Callable[[Context], None], addend: Addend) -> None:
    cx, axis = _open_taps(open_lanes(cx, cx.kernel.lane_axes())), slide_of(cx).axis
    cx.state("stop", axis, ops.minimum(cx.fact("start", axis) + block(cx, axis), cx.fact("rows", axis)))
    for value in (each for each in cx.unit.values if each.tensors and axis not in each.axes):
        given = replace(cx, copy=Copy(None, switch(cx, value.param.name) if optional_inputs(value) else None))
        for copy in copies(given, value.axes):
            get(copy, value)
    sums = [store for store in cx.unit.stores if store.param.role is Role.SUM and axis not in store.param.axes]
    totals = {store.param: store for store in sums}
    for param, store in totals.items():
        start_totals(cx, param, cx.kernel.store_axes(store))
    cx.scope.sinks |= {store: partial(_add, store=store, addend=addend) for store in sums}
    walk_rows(cx)
    run(cx, [_flush(cx, store) for store in totals.values()])


def _add(cx: Context, store: Store, addend: Addend) -> None:
    total = total_of(cx, store.param)
    cx.assign(total.variable, total.expr + align(cx, addend(cx, store), total.axes).expr, store.stage)


def _flush(cx: Context, store: Store) -> Effect:
    def add(inner: Context) -> None:
        total = total_of(inner, store.param)
        write(inner, store.param, address(inner, store.param, total.axes), total, mask(inner, total.axes))

    nothing, alone = Value(graph.CONSTANT, (), (), F32, store.where), cx.kernel.stores_to(store.param.whole) == [store]
    return Effect(nothing, cx.kernel.store_axes(store), add, store.when if alone else ())
