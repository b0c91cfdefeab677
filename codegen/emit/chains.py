"""Walks a chain, and finds the link that some of its slots are in.

In a fused kernel each link begins a block of its own. A step of a pipeline costs far more, so there the links lie end
to end, a block may span several, and it is a stage's tiles that each keep to one.
"""

from collections.abc import Callable, Iterator, Sequence

from ..axes import Axis
from ..ir import Value
from ..schedule.plan import Unit, tile_name
from . import names
from .ranges import Ranges
from .render import Loop, When
from .scopes import Code, Lane, Scope
from .values import call


class Chains(Ranges):
    link: Axis | None = None  # within a branch that is for one link alone
    link_scope: Scope | None = None  # where the link was found, if the slots at hand keep to one
    _listed_only = False  # the branch runs only if its link has a list

    def picks(self, link: Axis) -> Value | None:
        return self.kernel.windows[link].picks if link in self.kernel.windows else None

    def is_listed(self, link: Axis) -> str:
        """Whether a chain follows a list through this link. It is known at compile time."""
        picks = self.picks(link)
        if not picks or not picks.detail.optional or (link == self.link and self._listed_only):
            return str(bool(picks))
        return names.switch(picks.detail)

    def count_chain(self, chain: Axis) -> str:
        for link in chain.links:
            count = size = self.size(link)
            if picks := self.picks(link):  # with nothing in the window, a list has nothing to name
                count = f"tl.where({size} > 0, {self.size(picks.axes[0])}, 0)"
                count += f" if {self.is_listed(link)} else {size}" * picks.detail.optional
            sources = (
                value.detail[chain.links.index(link)]
                for value in self.kernel.values()
                if value.op == "fetch" and chain in value.axes
            )
            if given := sorted({names.switch(param) for param in sources if param.optional}):
                count = f"({count}) if {' and '.join(given)} else tl.full([], 0, tl.int32)"
            self.offer(f"{link.name}_count", count)
        if self.plan.pipelined:
            self.ends[chain] = self.offer(f"{chain.name}_end", self.before(None, "count"))
            return self.blocks_in(self.ends[chain], chain)
        for link in chain.links:
            self.offer(f"{link.name}_steps", self.blocks_in(f"{link.name}_count", chain))
        return self.before(None, "steps")

    def before(self, link: Axis | None, what: str) -> str:
        """A total over the links before one, or over all."""
        assert self.kernel.chain
        links = self.kernel.chain.links
        return " + ".join(f"{each.name}_{what}" for each in links[: links.index(link) if link else None]) or "0"

    def locate_step(self, counter: str) -> None:
        self.link_scope = None
        if not (chain := self.kernel.chain) or self.plan.pipelined:
            self.locate(counter, self.kernel.loop)
            return
        self.set_start(chain, f"{self._find_link(chain, counter, 'steps')} * {names.block(chain)}")
        self.ends[chain] = self.offer(f"{chain.name}_end", self.by_link([f"{link.name}_count" for link in chain.links]))

    def _find_link(self, chain: Axis, counter: str, what: str) -> str:
        """Offer the bounds of the link that a step or tile is in, and return its number within that link."""
        links, name, self.link_scope = chain.links, chain.name, self.current
        before = [self.before(link, what) for link in links]
        for link, first, end in zip(links, before, [*before[1:], None], strict=True):
            tests = [f"{counter} >= {first}"] * (first != "0" or not end) + [f"{counter} < {end}"] * bool(end)
            self.offer(f"in_{link.name}", tests[0] if len(tests) == 1 else f"({tests[0]}) & ({tests[1]})")
        self.offer(f"{name}_listed", self.by_link([f"tl.full([], {self.is_listed(link)}, tl.int1)" for link in links]))
        self.offer(f"{name}_low", self.by_link([self.firsts.get(link, "0") for link in links]))
        self.offer(f"{name}_high", self.by_link([self.end(link) for link in links]))
        return f"({counter} - {self.by_link(before)})"

    def parts(self, unit: Unit, axis: Axis, at_least_once: bool = False) -> Iterator[None]:
        if not (axis.links and self.plan.pipelined and self.plan.follows_links(unit)):
            yield from super().parts(unit, axis, at_least_once)
            return
        name, size, (offset, stop) = axis.name, tile_name(unit, axis).upper(), self.core_range(unit, axis)
        first = " + ".join([f"{name}_start", *offset])
        for link in axis.links:  # what this core has of each, counted from the link's beginning
            base = "".join(f" - {each.name}_count" for each in axis.links[: axis.links.index(link)])
            self.offer(f"{link.name}_from", f"confine({first}{base}, 0, {link.name}_count)")
            last = f"tl.minimum({stop}, {first} + {self.span(unit, axis)}){base}"
            self.offer(f"{link.name}_to", f"confine({last}, {link.name}_from, {link.name}_count)")
            self.offer(f"{link.name}_tiles", f"tl.cdiv({link.name}_to - {link.name}_from, {size})")
        with self.nested() as scope:
            counter = self.fresh(f"{name}_tile")
            number = self._find_link(axis, counter, "tiles")
            link_from = self.by_link([f"{link.name}_from" for link in axis.links])
            skipped = self.by_link([self.before(link, "count") for link in axis.links])
            start = self.offer(f"{name}_first", f"{link_from} + {number} * {size}")
            end = self.offer(f"{name}_last", self.by_link([f"{link.name}_to" for link in axis.links]))
            place = self.offer(f"{name}_place", f"{skipped} + {start} - {name}_start")
            steps = self.steps(axis, size)
            index, local = (
                self.offer(self.fresh(name), f"{start} + {steps}"),
                self.offer(self.fresh(f"{name}_local"), f"{place} + {steps}"),
            )
            mask = self.offer(self.fresh(f"{name}_ok"), f"{index} < {end}")
            real = self.offer(self.fresh(f"{name}_real"), f"{steps}.to(tl.float32) < {end} - {start}")
            scope.lanes[axis] = Lane(scope, size, [start], [place], index, local, mask, real, end)
            yield
        self.link_scope, tiles = None, self.before(None, "tiles")
        self.add(Loop(counter, [f"tl.maximum({tiles}, 1)" if at_least_once else tiles], scope.body))

    def by_link(self, texts: Sequence[str]) -> str:
        """One of several scalars: that of the link which the step is in."""
        assert self.kernel.chain
        if self.link:
            return texts[self.kernel.chain.links.index(self.link)]
        text = texts[0]
        for link, later in zip(self.kernel.chain.links[1:], texts[1:], strict=True):
            text = text if len(set(texts)) == 1 else call("where", f"in_{link.name}", later, text)
        return text

    def in_each_link(self, action: Callable[[], None], listed_only: bool = False) -> None:
        """Branch on the step's link, for Ascend. Its cube would be left the remains of a choice between pointers."""
        assert self.kernel.chain
        for link in (link for link in self.kernel.chain.links if self.picks(link) or not listed_only):
            self.link, self._listed_only = link, listed_only
            with self.nested(sealed=True) as scope:
                action()
            self.link, self._listed_only = None, False
            branch, listed = When(f"in_{link.name}", scope.body), self.is_listed(link)
            self.add(When(listed, [branch]) if listed_only and listed != "True" else branch)

    def from_link(self, name: str, form: Callable[[], Code], links: Sequence[Axis] = ()) -> Code:
        """The same for a tile."""
        assert self.kernel.chain
        if self.link or not self.on_ascend:
            return form()
        *earlier, last = links or self.kernel.chain.links

        def in_last() -> Code:
            self.link = last
            code, self.link = form(), None
            return code

        if not earlier:
            return in_last()
        return self.either(name, f"in_{last.name}", in_last, lambda: self.from_link(name, form, earlier))
