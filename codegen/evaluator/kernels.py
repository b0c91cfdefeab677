"""Runs a kernel: its tasks one after another, and their stores."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from ..graph import Kernel, Param, Phase, Role, Store, Walk
from .tasks import Named, Place, Sizes, confined
from .values import Run, Step


def run_kernel(kernel: Kernel, sizes: Sizes, run: Run) -> list[torch.Tensor | None]:
    """`run` has its inputs as an operator holds them."""
    arguments = {param.name: _as_seen(sizes, param, run.arguments[param.name]) for param in kernel.inputs}
    if kernel.ranks:
        return [*_top(arguments["x"], arguments["among"], sizes.of(kernel.results[0].axes[-1]))]
    run.updated.update(
        {each.name: arguments[each.name].clone(memory_format=torch.contiguous_format) for each in kernel.updated}
    )
    run = replace(run, arguments=arguments)
    for result in kernel.results:
        written = all(run.holds(name) == holds for name, holds in kernel.written_when(result)[0])
        dtype = torch.float64 if result.dtype.kind == "float" else torch.int64
        arguments[result.name] = (
            torch.full(sizes.shape(result), result.fill, dtype=dtype) if written or not result.on_demand else None
        )
    for place in _places(Place(kernel, sizes), kernel.tasks):
        _task(run, place)
    return [arguments[result.name] for result in kernel.results]


def _as_seen(sizes: Sizes, param: Param, given: Any) -> Any:
    if given is None or not param.axes:
        return given
    if (packed := param.packed_axis) and (table := sizes.packing(packed).table) is not None:
        given = given[table.long().clamp(0, len(given) - 1)]
    return (torch.stack(list(given)) if param.listed else given).reshape(sizes.shape(param))


def _top(x: torch.Tensor, among: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.nn.functional.pad(x, (0, max(count - x.shape[-1], 0)))
    beyond = torch.arange(x.shape[-1]) >= among[..., None].clamp(max=x.shape[-1])
    values, order = (x.masked_fill(beyond, -math.inf) + 0.0).sort(descending=True, stable=True)
    return order.masked_fill(beyond, -1)[..., :count], values[..., :count]


def _places(place: Place, walks: Sequence[Walk]) -> Iterator[Place]:
    """One for each combination of single positions. An axis that is walked in blocks is one block."""
    if not walks:
        yield place
        return
    walk, *rest = walks
    if walk.blocked:
        yield from _places(place, rest)
        return
    for position in place.span(walk.axis)[:: -1 if walk.backwards else 1]:
        yield from _places(place.at(walk.axis, position), rest)


def _is_empty(step: Step, walks: Sequence[Walk]) -> bool:
    return any(walk.blocked and not step.size(walk.axis) for walk in walks)


def _task(run: Run, place: Place) -> None:
    kernel = place.kernel
    if _is_empty(Step(run, place), kernel.tasks):
        return
    for axis, window in kernel.windows.items():
        bounds, length = Step(run, place), place.stretch(axis).length
        first = confined(int(bounds(window.first).tensor.min()), 0, length)
        place = place.narrowed(axis, range(first, confined(int(bounds(window.end).tensor.max()), first, length)))
    for axis, most in kernel.limits.items():
        place = place if axis.links else place.narrowed(axis, place.span(axis)[:most])
    if _is_empty(outer := Step(run, place), kernel.tasks):
        return
    _stores(outer, Phase.BEFORE)
    carries = [carry for carry in kernel.carries if carry.update in kernel.values]
    state = {carry: outer.filled(carry.initial, carry.axes) for carry in carries}
    for inner in _places(place, kernel.loop) if kernel.loop and not _is_empty(outer, kernel.loop) else ():
        step = Step(run, inner, dict(outer.known))
        for value in (value for value in kernel.values if value.carried):
            step.give(value, state[value.carry])
        _stores(step, Phase.LOOP)
        state = {carry: step.filled(carry.update, carry.axes) for carry in carries}
    outer.known |= {carry.update: found for carry, found in state.items()}
    _stores(outer, Phase.AFTER)


def _stores(step: Step, phase: Phase) -> None:
    for store in (store for store in step.place.kernel.stores if store.stage.phase is phase):
        if all(step.run.holds(name) == holds for name, holds in store.when):
            (_scatter_along_chain if store.targets else _scatter if store.live else _store_at if store.at else _store)(
                step, store
            )


def _store(step: Step, store: Store) -> None:
    param, kernel = store.param, step.place.kernel
    if kernel.leads_in(param):
        if (rows := step.lead_in(param)) is not None:
            rows.copy_(step.run.round(step.folded(store.value)[: len(rows)], param.dtype))
        return
    target, axes = step.place.view(param, step.run.target(param))
    tensor = step.filled(store.value, axes).tensor[tuple(map(slice, target.shape))]
    if param.role is Role.SUM:
        target.add_(tensor)
    else:
        target.copy_(step.run.round(tensor.double(), param.dtype) if param.dtype.kind == "float" else tensor)


def _store_at(step: Step, store: Store) -> None:
    param, (numbers, live) = store.param, step.elements(store.param, store.at)
    target, tensor = step.run.target(param), step.filled(store.value, step.place.kernel.store_axes(store)).tensor
    target.view(-1)[numbers[live]] = step.run.round(tensor[live], param.dtype).to(target.dtype)


def _add_rows(target: Named, positions: torch.Tensor, live: torch.Tensor, rows: torch.Tensor) -> None:
    target.tensor.index_add_(0, positions[live].long(), rows[live])


def _scatter(step: Step, store: Store) -> None:
    assert (live := store.live)
    rows = step.filled(store.value, step.place.kernel.store_axes(store)).tensor
    target = step.view(store.param, live.axis)
    if live.axis == store.param.axes[-1]:
        target, rows = Named(target.tensor.movedim(-1, 0), ()), rows.movedim(-1, 0)
    _add_rows(target, step(live.args[0]).tensor, step(live).tensor, rows)


def _scatter_along_chain(step: Step, store: Store) -> None:
    axes = step.place.kernel.store_axes(store)
    parts = step.filled(store.value, axes).tensor.split([len(link.positions) for link in step.links])
    for param, link, part in zip(store.targets, step.links, parts, strict=True):
        if len(part) and len(axes) == 2:
            _add_rows(step.view(param, link.axis), link.positions, link.live, part)
        elif len(part) and link.listed:
            step.view(param).tensor.add_(part)
