"""Finds a task's place among ragged sequences, its windows, and the link of a chain that a step is in."""

from collections.abc import Callable, Sequence

from ..axes import Axis
from ..ir import I32, Value, Walk
from . import names
from .addressing import product
from .render import Line, Loop, When
from .scopes import Code
from .values import Values, call


class Ranges(Values):
    link: Axis | None = None  # of the chain, within a branch that is for one link alone

    def locate_task(self) -> None:
        """Take up the task whose number is `task`, and count the steps of its loop."""
        kernel = self.kernel
        rest = kernel.tasks[2:] if kernel.joint else kernel.tasks
        windowed = [walk for walk in rest if walk.axis in kernel.windows]
        if kernel.joint:
            self._locate_joint(kernel.joint, " // ".join(["task", *map(self.count, reversed(rest))]))
        self.locate("task", kernel.tasks, [walk for walk in rest if walk not in windowed])
        for axis in self.plan.family.axes:
            if axis.ragged and self.point(axis.ragged):
                self._sequence(axis)
        for axis in kernel.windows:
            self._narrow(axis)
        self.locate("task", kernel.tasks, windowed)
        for walk in filter(self.counted_for_each_task, kernel.loop):
            blocks = self._count_chain(walk.axis) if walk.axis.links else self._blocks(self._size(walk.axis), walk.axis)
            self.offer(self.count(walk), f"tl.maximum({blocks}, 1)" if self.plan.pipelined else blocks)

    def task_is_visible(self) -> str | None:
        """A test that fails for a task whose block lies beyond a run-time end."""
        ranged = [walk.axis for walk in self.kernel.tasks if walk.blocked and self.kernel.is_ranged(walk.axis)]
        tests = [f"{axis.name}_start < {self.end(axis)}" for axis in ranged]
        return " & ".join(f"({test})" for test in tests) if len(tests) > 1 else next(iter(tests), None)

    def _packing(self, axis: Axis) -> str:
        """The arguments that say where an axis's sequences lie."""
        origin = f"{axis.name}_origin" if axis == self.plan.family.chunks_of(self.kernel) else "0"
        return f"{axis.name}_ends_ptr, {origin}, {axis.extent}"

    def _locate_joint(self, walk: Walk, number: str) -> None:
        axis, block = walk.axis, names.block(walk.axis) if walk.blocked else "1"
        assert axis.ragged
        sequence = axis.ragged
        self.set_point(sequence, f"find_sequence({self._packing(axis)}, {sequence.extent}, {number}, {block})")
        start = f"find_start({self._packing(axis)}, {sequence.name}, {number}, {block})"
        if walk.blocked:
            self.set_start(axis, start)
        else:
            self.set_point(axis, f"{start}.to(tl.int64)")

    def _sequence(self, axis: Axis) -> None:
        assert axis.ragged
        name, where = axis.name, f"{self._packing(axis)}, {axis.ragged.name}"
        length = f"sequence_length({where})"
        if axis.page:
            length = f"paged_length({where}) if {name.upper()}_PAGED else {length}"
        self.offer(f"{name}_row", f"sequence_row({where})")
        self.offer(f"{name}_begin", f"sequence_begin({where})")
        if self.point(axis):
            self.offer(f"{name}_at", f"{name}_row * {axis.extent} + {name}_begin + {name}")
        self.ends[axis] = self.offer(f"{name}_length", length)
        if self.kernel.joint and axis == self.kernel.joint.axis:  # tasks also cover what follows the last sequence
            last = f"{axis.ragged.name} == {axis.ragged.extent} - 1"
            self.ends[axis] = self.offer(f"{name}_end", f"tl.where({last}, {axis.extent} - {name}_begin, {name}_length)")

    def _narrow(self, axis: Axis) -> None:
        window, length = self.kernel.windows[axis], f"{axis.name}_length" if axis.ragged else names.extent(axis)
        if (window.first.op, window.first.detail) != ("constant", 0.0):
            first = self._bound(window.first, "min")
            self.firsts[axis] = self.offer(f"{axis.name}_first", f"confine({first}, 0, {length})")
        end = f"confine({self._bound(window.end, 'max')}, {self.firsts.get(axis, 0)}, {length})"
        self.ends[axis] = self.offer(f"{axis.name}_end", end)

    def _bound(self, bound: Value, extreme: str) -> str:
        if not bound.axes:
            return self.get(bound).text if bound.dtype == I32 else self.whole(bound).text
        (axis,) = bound.axes
        start, block = f"{axis.name}_start", names.block(axis)
        count, neutral = f"{self.end(axis)} - {start}", "0" if extreme == "max" else str(2**31 - 1)

        def address(steps: str) -> str:
            return self.address(bound.detail, (), {axis: f"({start} + {steps}).to(tl.int64)"})

        name = self.fresh(f"{bound.name}_{extreme}")
        if self.on_ascend:  # one by one, since the cube needs the result too and has no vector unit
            self.add(f"{name} = tl.full([], {neutral}, {self.triton_type(bound.dtype)})")
            step = Line(f"{name} = tl.{extreme}imum({name}, tl.load({address('offset')}))")
            self.add(Loop("offset", [f"tl.minimum({count}, {block})"], [step]))
        else:
            steps = f"tl.arange(0, {block})"
            self.add(f"{name} = tl.{extreme}(tl.load({address(steps)}, mask={steps} < {count}, other={neutral}))")
        return name

    def _size(self, axis: Axis) -> str:
        return " - ".join([self.end(axis), *([self.firsts[axis]] if axis in self.firsts else [])])

    @staticmethod
    def _blocks(size: str, axis: Axis) -> str:
        return f"tl.cdiv({size}, {names.block(axis)})"

    def picks(self, link: Axis) -> Value | None:
        return self.kernel.windows[link].picks if link in self.kernel.windows else None

    def is_listed(self, link: Axis) -> str:
        """Whether a chain follows a list through this link. It is known at compile time."""
        picks = self.picks(link)
        return "False" if not picks else names.switch(picks.detail) if picks.detail.optional else "True"

    def _count_chain(self, chain: Axis) -> str:
        for link in chain.links:
            count = size = self._size(link)
            if picks := self.picks(link):  # with nothing in the window, a list has nothing to name
                count = f"tl.where({size} > 0, {self._size(picks.axes[0])}, 0)"
                count += f" if {self.is_listed(link)} else {size}" * picks.detail.optional
            self.offer(f"{link.name}_count", count)
            self.offer(f"{link.name}_steps", self._blocks(f"{link.name}_count", chain))
        return " + ".join(f"{link.name}_steps" for link in chain.links)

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
        for self.link in (link for link in self.kernel.chain.links if self.picks(link) or not listed_only):
            with self.nested(sealed=True) as scope:
                action()
            branch = When(f"in_{self.link.name}", scope.body)
            listed = self.is_listed(self.link)
            self.add(When(listed, [branch]) if listed_only and listed != "True" else branch)
        self.link = None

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

    def locate_step(self, counter: str) -> None:
        if not (chain := self.kernel.chain):
            self.locate(counter, self.kernel.loop)
            return
        links, name, self.step_scope = chain.links, chain.name, self.current
        before = [" + ".join(f"{link.name}_steps" for link in links[:position]) or "0" for position in range(len(links))]
        for link, first, end in zip(links, before, [*before[1:], None], strict=True):
            tests = [f"{counter} >= {first}"] * (first != "0" or not end) + [f"{counter} < {end}"] * bool(end)
            self.offer(f"in_{link.name}", tests[0] if len(tests) == 1 else f"({tests[0]}) & ({tests[1]})")
        self.set_start(chain, product([f"({counter} - {self.by_link(before)})", names.block(chain)]))
        self.ends[chain] = self.offer(f"{name}_end", self.by_link([f"{link.name}_count" for link in links]))
        self.offer(f"{name}_listed", self.by_link([f"tl.full([], {self.is_listed(link)}, tl.int1)" for link in links]))
        self.offer(f"{name}_low", self.by_link([self.firsts.get(link, "0") for link in links]))
        self.offer(f"{name}_high", self.by_link([self.end(link) for link in links]))
