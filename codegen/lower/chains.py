"""Walks a chain, and finds the link that some of its slots are in.

In a fused kernel each link begins a block of its own. A step of a pipeline costs far more, so there the links lie end
to end, a block may span several, and it is a stage's tiles that each keep to one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from ..graph import BOOL, I32, Axis, Value
from ..graph import ops as graph
from ..tile import ZERO, Branch, Expr, Loop, Over, Type, lift, ops
from .context import Context, Lane, Scope, Tile
from .lanes import core_range, masked, remaining, span, steps
from .positions import block, end, first, length, locate, switch, tile_size


def links(cx: Context) -> tuple[Axis, ...]:
    assert cx.kernel.chain
    return cx.kernel.chain.links


def picks(cx: Context, link: Axis) -> Value | None:
    return cx.kernel.windows[link].picks if link in cx.kernel.windows else None


def is_listed(cx: Context, link: Axis) -> Expr:
    """Whether a chain follows a list through this link. It is known at compile time."""
    found = picks(cx, link)
    if not found or not found.param.optional or (link == cx.link and cx.listed):
        return lift(bool(found))
    return switch(cx, found.param.name)


def link_scope(cx: Context) -> Scope | None:
    """Where the link was found, if the slots at hand keep to one."""
    return cx.scope_of_fact("in", links(cx)[0])


def before(cx: Context, link: Axis | None, kind: str) -> list[Expr]:
    """A fact of each link before one, or of all."""
    return [cx.fact(kind, each) for each in links(cx)[: links(cx).index(link) if link else None]]


def count_chain(cx: Context, chain: Axis) -> Expr:
    """Its blocks."""
    for number, link in enumerate(chain.links):
        count = size = length(cx, link)
        if listed := picks(cx, link):  # with nothing in the window, a list has nothing to name
            count = ops.choose(is_listed(cx, link), ops.where(size > 0, length(cx, listed.axes[0]), 0), size)
        sources = (
            value.params[number] for value in cx.kernel.values if value.op is graph.FETCH and chain in value.axes
        )
        given = ops.every_switch(switch(cx, name) for name in sorted({each.name for each in sources if each.optional}))
        cx.state("count", link, ops.choose(given, count, ops.full([], 0, I32)))
    if cx.plan.pipelined:
        return ops.cdiv(cx.state("end", chain, ops.total(before(cx, None, "count"))), block(cx, chain))
    for link in chain.links:
        cx.state("steps", link, ops.cdiv(cx.fact("count", link), block(cx, chain)))
    return ops.total(before(cx, None, "steps"))


def locate_step(cx: Context, counter: Expr) -> None:
    if not (chain := cx.kernel.chain) or cx.plan.pipelined:
        locate(cx, counter, cx.kernel.loop)
        return
    cx.state("start", chain, _find_link(cx, chain, counter, "steps") * block(cx, chain))
    cx.state("end", chain, by_link(cx, before(cx, None, "count")))


def _find_link(cx: Context, chain: Axis, counter: Expr, kind: str) -> Expr:
    """State the bounds of the link that a step or tile is in, and return its number within that link."""
    starts = [ops.total(before(cx, link, kind)) for link in chain.links]
    for link, start, stop in zip(chain.links, starts, [*starts[1:], None], strict=True):
        tests = [counter >= start] * (start != ZERO or not stop) + ([counter < stop] if stop else [])
        cx.state("in", link, ops.every(tests), f"in_{link.name}")
    cx.state("listed", chain, by_link(cx, [ops.full([], is_listed(cx, link), BOOL) for link in chain.links]))
    cx.state("low", chain, by_link(cx, [first(cx, link) for link in chain.links]))
    cx.state("high", chain, by_link(cx, [end(cx, link) for link in chain.links]))
    return counter - by_link(cx, starts)


def tiles_by_link(cx: Context, chain: Axis, bound: Callable[[Expr], Expr]) -> Iterator[Context]:
    """A loop over tiles that each keep to one link. `bound` gives its steps from the number of tiles."""
    name, size, (own, stop) = chain.name, tile_size(cx, cx.unit, chain), core_range(cx, chain)
    # Links differ in what a slot costs, so where the cores are free to, they halve each link's part of the block.
    halves = chain == cx.unit.split and cx.plan.shares_evenly(chain)
    start = ops.total([cx.fact("start", chain), *(() if halves else own)])
    stop = (
        ops.minimum(end(cx, chain), start + block(cx, chain)) if halves else ops.minimum(stop, start + span(cx, chain))
    )
    for link in chain.links:  # what this core has of each, counted from the link's beginning
        skipped, count = before(cx, link, "count"), cx.fact("count", link)
        low = cx.state("from", link, ops.confine(remaining(start, skipped), 0, count))
        high = cx.state("to", link, ops.confine(remaining(stop, skipped), low, count))
        if halves:
            half = cx.define(f"{link.name}_half", ops.cdiv(high - low, cx.fact("vector_cores")))
            low = cx.state("from", link, low + cx.fact("core") * half)
            high = cx.state("to", link, ops.minimum(high, low + half))
        cx.state("tiles", link, ops.cdiv(high - low, size))
    inner, counter = cx.nested(), cx.symbol(f"{name}_tile", Type(I32))
    number = _find_link(inner, chain, counter, "tiles")
    start = inner.define(f"{name}_first", by_link(inner, before(cx, None, "from")) + number * size)
    stop = inner.define(f"{name}_last", by_link(inner, before(cx, None, "to")))
    earlier = by_link(inner, [ops.total(before(cx, link, "count")) for link in chain.links])
    place, relative = inner.define(f"{name}_place", earlier + start - cx.fact("start", chain)), steps(cx, chain, size)
    index, local = inner.define(name, start + relative), inner.define(f"{name}_local", place + relative)
    lane = Lane(inner.scope, size, index, stop, (start,), (place,), local, relative)
    yield inner.with_lane(chain, masked(inner, chain, lane))
    cx.add(Loop(Over.TILES, counter, bound(ops.total(before(cx, None, "tiles"))), inner.scope.body))


def by_link(cx: Context, choices: Sequence[Expr]) -> Expr:
    """One of several scalars: that of the link which the step is in."""
    if cx.link or len(set(choices)) == 1:
        return choices[links(cx).index(cx.link) if cx.link else 0]
    chosen = choices[0]
    for link, later in zip(links(cx)[1:], choices[1:], strict=True):
        chosen = ops.where(cx.fact("in", link), later, chosen)
    return chosen


def branches_on_link(cx: Context) -> bool:
    """If vector code chose between pointers, the cube would be left the remains of that choice."""
    return cx.needs("branch_on_link")


def in_each_link(cx: Context, action: Callable[[Context], None], listed_only: bool = False) -> None:
    for link in (link for link in links(cx) if picks(cx, link) or not listed_only):
        action(inner := replace(cx.nested(sealed=True), link=link, listed=listed_only))
        branch = Branch(cx.fact("in", link), inner.scope.body)
        cx.add(Branch(is_listed(cx, link), [branch]) if listed_only else branch)


def from_link(cx: Context, name: str, form: Callable[[Context], Tile], among: Sequence[Axis] = ()) -> Tile:
    """The same for a tile."""
    if cx.link or not branches_on_link(cx):
        return form(cx)
    *earlier, last = among or links(cx)
    if not earlier:
        return form(replace(cx, link=last))
    return cx.either(
        name,
        cx.fact("in", last),
        lambda inner: form(replace(inner, link=last)),
        lambda inner: from_link(inner, name, form, earlier),
    )
