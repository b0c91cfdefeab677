"""A kernel for one cube and two vector cores: units in one software-pipelined loop, joined by rings and flags."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from ..axes import Axis
from ..ir import F32, Phase, Store, Value, cone, optional_inputs
from ..schedule.plan import Buffer, Flag, Unit
from . import names
from .addressing import product
from .effects import Effect, Effects
from .render import Line, Loop, Statement, When
from .scopes import Code
from .values import call

BARRIER_PERIOD = 4


class Pipelined(Effects):
    _unchanged = False  # within a branch for a loop of no steps, where a carried value ends as it starts

    def body(self) -> list[Statement]:
        plan, looped = self.plan, bool(self.kernel.loop)
        self.blocks = product([self.count(walk) for walk in self.kernel.loop])
        self.blocks += f" * {plan.turns}" * (plan.turns > 1)
        if " " in self.blocks and not plan.has_cursors:
            self.blocks = self.offer("BLOCKS", self.blocks, constexpr=True)
        for axis in dict.fromkeys(unit.split for unit in plan.units if unit.split):
            self.offer(f"{axis.name.upper()}_SHARE", f"{names.block(axis)} // VECTOR_CORES", constexpr=True)
        self.offer("program", "tl.program_id(0)")
        self.offer("programs", "tl.num_programs(0)")
        self.offer("core", "vector_core(VECTOR_CORES)")
        fill = max(unit.delay for unit in plan.units)
        if plan.has_cursors:
            self._start_cursors(fill)
        else:
            self.offer("steps", "tl.cdiv(tasks - program, programs)" + f" * {self.blocks}" * looped)
        if any(unit.engine == "vector" for unit in plan.units):
            sure = [*(names.pointer(p) for p in self.kernel.results if not p.on_demand), *map(names.ring, plan.buffers)]
            sure += [names.pointer(param) for param in self.kernel.inputs if param.axes and not param.optional]
            self.add(When("VECTOR_CORES == 1", [Line(f"forbid_halving({sure[0]}, tasks)")]))
        with self.nested() as scope:
            for unit in plan.units:
                self._unit(unit)
            if plan.has_cursors:
                self._advance_cursors(fill)
            if not all(map(plan.always_works, plan.units)):
                self.add("# A core with no work is held back by nothing else, and a flag can count only to 15.")
                self.add(When(f"tick % {BARRIER_PERIOD} == {BARRIER_PERIOD - 1}", [Line("tl.debug_barrier()")]))
        remark = Line("# Always true. Without a branch here, back end 1.2.0 rebuilds the loop and drops its flags.")
        self.add(Loop("tick", [f"steps + {fill}" if fill else "steps"], [remark, When("tasks > 0", scope.body)]))
        return self.root.body

    def _start_cursors(self, fill: int) -> None:
        self.unit = self.plan.units[0]
        self.add("steps = 0")
        with self.nested(sealed=True) as scope:
            self._take_up("counted", "0")  # a loop's own variable would outlive it
            self.add(f"steps += {self.blocks}")
        self.add(Loop("counted", ["program", "tasks", "programs"], scope.body))
        self.add(
            "# Tasks differ in length. For each delay: which of this program's tasks its step is in, and which block."
        )
        for delay in range(fill + 1):
            self.add(f"turn_{delay}, block_{delay} = 0, 0")

    def _advance_cursors(self, fill: int) -> None:
        self.add("# Each delay takes over the step of the one before it, and the first moves on.")
        for delay in range(fill, 0, -1):
            self.add(f"turn_{delay}, block_{delay} = turn_{delay - 1}, block_{delay - 1}")
        with self.nested(sealed=True) as scope:
            self._take_up("program + turn_0 * programs", "0")
            self.add(f"ends_task = block_0 == {self.blocks} - 1")
            self.add("turn_0, block_0 = tl.where(ends_task, turn_0 + 1, turn_0), tl.where(ends_task, 0, block_0 + 1)")
        self.add(When("tick < steps", scope.body))

    def _take_up(self, number: str, member: str) -> list[str]:
        """Locate a task by the number of its team and its place in that. Returns the tests for whether there is one."""
        plan, tests = self.plan, []
        if plan.whole_tasks:
            number, tests = f"({number}) * {plan.members} + {member}", ["task < members"]
        elif plan.turns > 1:  # a team's members differ in all but the first axis, and so have the same steps
            others = f"({product([self.count(walk) for walk in self.kernel.tasks[1:]])})"
            self.offer("team", number)
            self.offer("place", "team % teams" + f" + ({member}) * teams" * (member != "0"))
            number, tests = f"team // teams * {others} + place % {others}", [f"place < {others}"]
        self.offer("task", number)
        if not plan.whole_tasks:
            self.locate_task()
        return tests

    def _unit(self, unit: Unit) -> None:
        self.unit = unit
        share = f"half of {unit.split.name} each" if unit.split else "a task each"
        engine = "cube" if unit.engine == "cube" else f"vector cores, {share}"
        self.add(f"# {unit.name} ({unit.where.brief}): {engine}")
        self.offer("step", f"tick - {unit.delay}" if unit.delay else "tick")
        with self.nested(sealed=True) as scope:
            self.offer("block", f"block_{unit.delay}" if self.plan.has_cursors else f"step % {self.blocks}")
            for flag in self.plan.flags:
                if flag.receiver is unit:
                    self._flag("wait", flag, f"step >= {flag.ahead}")
            self._members() if self.plan.whole_tasks else self._task()
            for flag in self.plan.flags:
                if flag.sender is unit:
                    self._flag("set", flag, f"step + {flag.ahead} < steps")
        self.add(When("(step >= 0) & (step < steps)" if unit.delay else "step < steps", scope.body))

    def _task(self) -> None:
        tests = self._take_up(f"program + {self._task_number} * programs", f"block % {self.plan.turns}")
        tests += filter(None, [self.task_is_visible()])
        if self.unit.phase is not Phase.LOOP and self.kernel.loop:
            tests.append("block == 0" if self.unit.phase is Phase.BEFORE else self._last)
        self._work(tests)

    def _members(self) -> None:
        with self.nested(sealed=True) as scope:
            (exists,) = self._take_up("program + step * programs", "member")
            with self.nested(sealed=True) as inner:
                self.locate_task()
                self._work(list(filter(None, [self.task_is_visible()])))
            self.add(When(exists, inner.body))
        count = str(self.plan.members)
        self.add(Loop("member", [count] if self.unit.engine == "cube" else ["core", count, "VECTOR_CORES"], scope.body))

    def _flag(self, action: str, flag: Flag, condition: str) -> None:
        sender, receiver = flag.sender, flag.receiver
        written = [b.name for b in self.plan.buffers if b.writer is sender and any(r.unit is receiver for r in b.reads)]
        read = [b.name for b in self.plan.buffers if b.writer is receiver and any(r.unit is sender for r in b.reads)]
        meaning = (
            f"{', '.join(written)} ready" if written else f"{', '.join(read)} free" if read else f"{sender.name} done"
        )
        line = Line(f'al.sync_block_{action}("{sender.engine}", "{receiver.engine}", {flag.id})  # {meaning}')
        self.add(When(condition, [line]) if flag.ahead else line)

    def _work(self, tests: list[str]) -> None:
        if tests:
            with self.nested(sealed=True) as scope:
                self._work(tests[1:])
            self.add(When(tests[0], scope.body))
            return
        unit = self.unit
        self.locate_step("block" + f" // {self.plan.turns}" * (self.plan.turns > 1))
        self.open_lanes(unit, self.kernel.lane_axes())
        effects = [self._buffer_effect(buffer) for buffer in self.plan.buffers if buffer.writer is unit]
        work = partial(self.run, effects + [self._store_effect(store) for store in unit.stores])
        if any(map(self.counted_for_each_task, self.kernel.loop)) and unit.phase is not Phase.BEFORE:
            self.if_else("has_steps", [work, self._without_steps])
        else:
            work()

    def _without_steps(self) -> None:
        """The one step that a pipeline has for an empty loop only passes the flags, so only what follows it runs."""
        written = [b for b in self.plan.buffers if b.writer is self.unit and self.unit.phase is Phase.AFTER]
        stores = [store for store in self.unit.stores if store.stage.phase is Phase.AFTER]
        self._unchanged = True
        self.run([*map(self._buffer_effect, written), *map(self.store_effect, stores)])
        self._unchanged = False

    def get(self, value: Value) -> Code:
        for carry in (carry for carry in self.kernel.carries if self._unchanged and carry.update is value):
            return self._opaque(carry.initial, value.axes)
        return super().get(value)

    def _opaque(self, value: Value, axes: Sequence[Axis]) -> Code:
        """A tile that the compiler cannot fold to a scalar, since it would send arithmetic on that to the cube."""
        tile = self.filled(value, axes)
        if not tile.axes or self.unit.dimensions(value.axes):
            return tile
        always = self.spread(f"({self.lane(tile.axes[-1]).index}.to(tl.float32) >= 0)", tile.axes[-1:], tile.axes)
        other = "0.0" if value.op == "constant" and value.detail else "1.0"
        return Code(call("where", always, tile.text, other), tile.axes, F32, self.deepest(tile.scope, self.current))

    @property
    def _last(self) -> str:
        return f"block {'>=' if self.plan.turns > 1 else '=='} {self.blocks} - {self.plan.turns}"

    @property
    def _task_number(self) -> str:
        if self.plan.has_cursors:
            return f"turn_{self.unit.delay}"
        return f"step // {self.blocks}" if self.kernel.loop else "step"

    def _at_end(self, effect: Effect, value: Value) -> Effect:
        """An effect of a stage that joined the loop's last one runs at the task's last step."""

        def from_loop(each: Value) -> bool:
            return each.stage is not None and each.stage.phase is not Phase.AFTER

        shared = [each for each in cone([value], from_loop) if from_loop(each) and self.unit.owns(each)]
        shared = [each for each in shared if set(each.axes) & set(self.unit.tiles) <= set(effect.axes)]
        return replace(effect, condition=self._last, shared=shared)

    def _store_effect(self, store: Store) -> Effect:
        effect = self.store_effect(store)
        return effect if store.stage.phase is self.unit.phase else self._at_end(effect, store.value)

    def _buffer_effect(self, buffer: Buffer) -> Effect:
        when = tuple((name, True) for name in sorted(optional_inputs(buffer.value)))
        effect = Effect(buffer.value, buffer.layout, partial(self._write, buffer), when)
        if buffer.value.op == "fetch" and buffer.layout[0].links:
            return replace(effect, write=partial(self.in_each_link, effect.write, listed_only=True))
        if buffer.value.op == "fetch":
            return replace(effect, condition=self._through_ring(buffer))
        if buffer.only_carried:
            return replace(effect, condition=f"block < {self.blocks} - {self.plan.turns}", shared=[buffer.value])
        assert buffer.value.stage
        return effect if buffer.value.stage.phase is self.unit.phase else self._at_end(effect, buffer.value)

    @staticmethod
    def _through_ring(buffer: Buffer) -> str:
        """When fetched rows pass through their ring. Otherwise they lie side by side, and are read where they are."""
        axis = buffer.layout[0]
        return f"{axis.name}_listed" if axis.links else names.paged(axis)

    def _fetched(self, buffer: Buffer, slot: str) -> str:
        """The first row of the step's block, in the ring or in its tensor."""
        axis, params, test = buffer.layout[0], buffer.value.detail, self._through_ring(buffer)
        pitch, ring = names.extent(buffer.layout[1]), names.ring(buffer)
        if not axis.links:
            direct = f"{names.pointer(params[0])} + {self.origin(params[0])} + {axis.name}_start.to(tl.int64) * {pitch}"
            return self.base(f"{buffer.name}_base", [f"{ring} + {slot} if {test} else {direct}"], self.root)
        # The front end crashes on a choice between pointers, so this is one between addresses.
        tensor = self.by_link([f"{names.pointer(param)}.to(tl.int64)" for param in params])
        pointer = f"tl.where({test}, {ring}.to(tl.int64), {tensor}).to({ring}.dtype)"
        origin = self.by_link([self.origin(param) for param in params])
        lane = self.lane(axis)
        direct = f"{origin} + tl.cast({axis.name}_low + {lane.start[0]} - {lane.local_start[0]}, tl.int64) * {pitch}"
        return self.base(f"{buffer.name}_base", [pointer, call("where", test, slot, direct)], lane.scope)

    def _ring(self, buffer: Buffer, distance: int) -> tuple[str, list[str]]:
        """Pointers to the tile at hand in the step's slot, and the options that mask them."""
        counter = f"(step - {distance})" if distance else self._task_number if buffer.per_task else "step"
        slot = f"program * {buffer.depth} + {counter} % {buffer.depth}" if buffer.depth > 1 else "program"
        slot = f"({slot}) * {self.plan.members} + member" if self.plan.whole_tasks else slot
        blocks = [names.block(axis) for axis in buffer.layout]
        stem = f"{'previous_' if distance else 'task_' * (counter != 'step')}slot_of_{buffer.depth}"
        start = [names.ring(buffer), product([self.base(stem, [call("cast", slot, "tl.int64")], self.root), *blocks])]
        if buffer.value.op == "fetch":  # its rows are as far apart as the tensor's
            blocks[1] = names.extent(buffer.layout[1])
        if buffer.value.op == "fetch" and buffer.writer is not self.unit:
            terms = [self._fetched(buffer, start[1])]
        else:
            terms = [self.base(f"{buffer.name}_{'previous' if distance else 'base'}", start, self.root)]
        for position, axis in enumerate(buffer.layout):
            terms.append(product([self.spread(self.lane(axis).local, [axis], buffer.layout), *blocks[position + 1 :]]))
        short = self.plan.short_axes(buffer.value)
        mask = self.short_mask(buffer.layout, [axis for axis in buffer.layout if axis in short])
        return " + ".join(terms), [f"mask={mask}"] * bool(mask)

    def _write(self, buffer: Buffer) -> None:
        code = self.filled(buffer.value, buffer.layout, buffer.dtype)
        address, mask = self._ring(buffer, 0)
        self.add(call("store", address, code.text, *mask))

    def _read(self, buffer: Buffer, distance: int) -> Code:
        address, mask = self._ring(buffer, distance)
        load = call("load", address, *mask, *["other=0.0"] * len(mask))
        return Code(load, self.unit.dimensions(buffer.layout), buffer.dtype, self.scope_of(buffer.layout))

    def _buffer_of(self, value: Value) -> Buffer:
        return next(buffer for buffer in self.plan.buffers if buffer.value is value)

    def foreign(self, value: Value) -> Code:
        if value.op != "carry":
            buffer = self._buffer_of(value)
            return self.loaded(self._read(buffer, 0), value, buffer.name)
        buffer, scope = self._buffer_of(value.detail.update), self.scope_of(value.axes)
        name = self.fresh(value.detail.name, scope)
        with self.back_in(scope):
            previous = Line(f"{name} = {self.convert(self._read(buffer, self.plan.turns), F32).text}")
            with self.nested(sealed=True) as first:
                self.add(f"{name} = {self.filled(value.detail.initial, buffer.layout).text}")
            self.add(
                When(f"block < {self.plan.turns}" if self.plan.turns > 1 else "block == 0", first.body, [previous])
            )
        return Code(name, self.unit.dimensions(buffer.layout), F32, scope)

    def product_axes(self, product: Value) -> tuple[Axis, ...]:
        """The cube cannot transpose a result, so a product is formed the way round that it is stored."""
        stored: list[tuple[Value, Sequence[Axis]]] = [
            (b.value, b.layout) for b in self.plan.buffers if b.writer is self.unit
        ]
        stored += [(store.value, self.kernel.lanes(store.param.axes)) for store in self.unit.stores]
        layouts = (axes for value, axes in stored if product in cone([value], lambda each: each.op == "dot"))
        return self.unit.dimensions(next(layouts))
