"""Finds a task's place among ragged sequences, and its windows."""

from ..axes import Axis
from ..ir import I32, Value, Walk
from . import names
from .render import Line, Loop
from .switches import Switches


def _all(tests: list[str]) -> str:
    return " & ".join(f"({test})" if len(tests) > 1 else test for test in tests)


class Ranges(Switches):
    def count_chain(self, chain: Axis) -> str:
        raise NotImplementedError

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
                self._pieces(axis) if axis.cut else self._sequence(axis)
        if kernel.joint:
            self.enter_piece(kernel.joint.axis)
        for axis in kernel.windows:
            self._narrow(axis)
        self.locate("task", kernel.tasks, windowed)
        for walk in (counted := list(filter(self.counted_for_each_task, kernel.loop))):
            blocks = self.count_chain(walk.axis) if walk.axis.links else self.size(walk.axis)
            blocks = blocks if walk.axis.links or walk.axis.cut else self.blocks_in(blocks, walk.axis)
            self.offer(self.count(walk), f"tl.maximum({blocks}, 1)" if self.plan.pipelined else blocks)
        if self.plan.pipelined and counted:
            self.offer("has_steps", _all([f"{self.size(walk.axis)} > 0" for walk in counted]))

    def task_is_visible(self) -> str | None:
        """A test that fails for a task whose block lies beyond a run-time end."""
        ranged = [walk.axis for walk in self.kernel.tasks if walk.blocked and self.kernel.is_ranged(walk.axis)]
        tests = [f"{axis.name}_start < {self.end(axis)}" for axis in ranged]
        tests += [f"{walk.axis.name} < {self.end(walk.axis)}" for walk in self.kernel.tasks if walk.axis.cut]
        if (joint := self.kernel.joint) and not joint.blocked and not joint.axis.cut:
            tests.append(f"in_sequence({joint.axis.name}_ends_ptr, {joint.axis.name}, {self.end(joint.axis)})")
        return _all(tests) or None

    def _packing(self, axis: Axis) -> str:
        """The arguments that say where an axis's sequences lie."""
        origin = f"{axis.name}_origin" if axis == self.plan.family.chunks_of(self.kernel) else "0"
        return f"{axis.name}_ends_ptr, {origin}, {axis.extent}"

    def _locate_joint(self, walk: Walk, number: str) -> None:
        axis, block = walk.axis, names.block(walk.axis) if walk.blocked else "1"
        if cut := axis.cut:
            axis, block = cut[0], names.extent(cut[1])
        assert axis.ragged
        sequence = axis.ragged
        number = number if number.isidentifier() else self.offer(f"{walk.axis.name}_number", number)
        self.set_point(sequence, f"find_sequence({self._packing(axis)}, {sequence.extent}, {number}, {block})")
        found = f"find_block({self._packing(axis)}, {sequence.name}, {number}, {block})"
        if walk.blocked:
            self.set_start(axis, f"{found} * {block}")
        else:
            self.set_point(walk.axis, f"{found}.to(tl.int64)")

    def _pieces(self, axis: Axis) -> None:
        assert axis.cut and axis.ragged
        name, whole, rows = axis.name, axis.cut[0].name, names.extent(axis.cut[1])
        self.offer(f"{name}_row", f"{whole}_row")
        where = f"{whole}_ends_ptr, {name}_ends_ptr, {axis.ragged.name}, {whole}_begin, {rows}"
        self.offer(f"{name}_begin", f"first_piece({where})")
        self.ends[axis] = self.offer(f"{name}_length", f"tl.cdiv({whole}_length, {rows})")

    def _sequence(self, axis: Axis) -> None:
        assert axis.ragged
        name, where = axis.name, f"{self._packing(axis)}, {axis.ragged.name}"
        length = f"sequence_length({where})"
        if axis.page:
            length = f"paged_length({where}) if {names.paged(axis)} else {length}"
        self.offer(f"{name}_row", f"sequence_row({where})")
        self.offer(f"{name}_begin", f"sequence_begin({where})")
        if self.point(axis):
            self.offer(f"{name}_at", f"{name}_row * {axis.extent} + {name}_begin + {name}")
        self.ends[axis] = self.offer(f"{name}_length", length)

    def _narrow(self, axis: Axis) -> None:
        window, length = self.kernel.windows[axis], f"{axis.name}_length" if axis.ragged else names.extent(axis)
        if not window.from_zero:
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

    def size(self, axis: Axis) -> str:
        return " - ".join([self.end(axis), *([self.firsts[axis]] if axis in self.firsts else [])])

    @staticmethod
    def blocks_in(size: str, axis: Axis) -> str:
        return f"tl.cdiv({size}, {names.block(axis)})"
