"""A kernel whose stages fuse: every kernel on CUDA, and those without a cube stage on Ascend."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial

from ..ir import F32, Carry, Param, Phase, Stage, Store, Value, cone, optional_inputs
from ..schedule.plan import ordered
from . import names
from .addressing import product
from .render import Line, Loop, Statement, When
from .residents import Resident, Residents
from .scopes import Code
from .values import call


class Fused(Residents):
    def body(self) -> list[Statement]:
        held, walked = self.plan.schedule.held, [walk.axis for walk in self.kernel.walks]
        self._variables: dict[Hashable, Code] = {}  # of the carried values that have no tiled axis
        # What is held across tasks needs its axes taken up outside the loop over them.
        self._lanes = [axis for axis in self.kernel.lane_axes() if axis.leader not in walked and held]
        self.open_lanes(self.unit, self._lanes)
        self._hold(None)
        self._carries = [carry for carry in self.kernel.carries if carry.update in self.unit.values]
        # These live through all tasks. Made anew for each, they would be copies of a second such tile, of zeros.
        self._sliced = {
            carry: Resident(self.fresh(f"{carry.name}_all"), ordered(self.plan, carry.axes))
            for carry in self._carries
            if self.plan.is_sliced(carry.axes)
        }
        for resident in self._sliced.values():
            self.declare(resident)
        if self.plan.persistent:
            with self.nested(sealed=True) as scope:
                self._task()
            self.add(Loop("task", ["tl.program_id(0)", "tasks", "tl.num_programs(0)"], scope.body))
        else:
            self.offer("task", "tl.program_id(0)")
            self._task()
        for param in (each for each in held if isinstance(each, Param)):
            self.flush(param)
        return self.root.body

    def _hold(self, level: Phase | None) -> None:
        """Take up what changes with each step of the loop, with each task (BEFORE), or never (None)."""
        stepped = {walk.axis for walk in self.kernel.loop}
        order = [*self.unit.values, *self.kernel.params]
        for held in sorted(self.plan.schedule.held, key=order.index):
            axes = self.kernel.walked_by(held) if isinstance(held, Value) else set()
            if level is (Phase.LOOP if axes & stepped else Phase.BEFORE if axes else None):
                self.hold(held)

    def _task(self) -> None:
        self.locate_task()
        if not (visible := self.task_is_visible()):
            self._work()
            return
        with self.nested(sealed=True) as scope:
            self._work()
        self._when(visible, scope.body, *Phase)

    def _work(self) -> None:
        kernel, stepped = self.kernel, [walk.axis for walk in self.kernel.loop]
        self.open_lanes(self.unit, [a for a in kernel.lane_axes() if a.leader not in stepped and a not in self._lanes])
        self._hold(Phase.BEFORE)
        if not kernel.chunked:
            self._stores(Phase.BEFORE)
            if stepped:
                self._loop(product([self.count(walk) for walk in kernel.loop]))
                self._stores(Phase.AFTER)
            return
        with self.branch() as first:
            self._stores(Phase.BEFORE)
        self._when("chunk_start == 0", first, Phase.BEFORE)
        self._loop("chunk_size")
        with self.branch() as last:
            self._stores(Phase.AFTER)
        with self.branch() as onward:
            if self._carries and not self.on_ascend:
                self.add("tl.debug_barrier()  # every warp has read the state that this replaces")
            states = kernel.states()
            stores = [Store(states[c], c.update, c.update.stage, c.where) for c in self._carries if c.update.stage]
            self.run([self.store_effect(store) for store in stores])
        self._when(f"chunk_start + chunk_size == {kernel.chunked.extent}", last, Phase.AFTER)
        self.add(When(f"chunk_start + chunk_size < {kernel.chunked.extent}", onward))

    def _when(self, condition: str, body: list[Statement], *phases: Phase) -> None:
        adds = any(store.param in self.plan.schedule.held for store in self.unit.stores if store.stage.phase in phases)
        if (adds or (self._sliced and Phase.LOOP in phases)) and self.on_ascend:
            self.add("# A loop of one step or none. Under an `if`, back end 1.0.0 gives a held sum's room away.")
            self.add(Loop("_", [f"({condition}).to(tl.int32)"], body))
        else:
            self.add(When(condition, body))

    def _stores(self, phase: Phase, needed_later: Sequence[Value] = ()) -> None:
        stores = [store for store in self.unit.stores if store.stage.phase is phase]
        while stores:
            count = next(n for n in range(1, len(stores) + 1) if self._can_pause(stores[:n], stores[n:]))
            now, stores = stores[:count], stores[count:]
            later = [store.value for store in stores]
            self.postponed = set(cone(later)) - set(cone(store.value for store in now))
            self.run(list(map(self.store_effect, now)), [*needed_later, *later])
            self._hand_on(now[-1].stage, later)

    def _can_pause(self, done: Sequence[Store], rest: Sequence[Store]) -> bool:
        """Over pieces, stages are finished one by one so that little stays in registers, unless they share tiles."""
        if not rest:
            return True
        stage, users = done[-1].stage, cone(store.value for store in rest)
        taken = (each for user in users if user.stage != stage for each in user.args if each.stage == stage)
        ends_stage = bool(self.kernel.cut) and rest[0].stage != stage
        return ends_stage and not any(self.plan.is_sliced(value.axes) for value in taken)

    def _hand_on(self, stage: Stage, later: Sequence[Value]) -> None:
        """Form what later stages take from this one, where that is smaller than what it is formed from."""
        for user in cone(later):
            for operand in user.args if user.stage != stage else ():
                if operand.source.stage != stage or optional_inputs(operand) or self.plan.is_sliced(operand.axes):
                    continue
                if user.op == "dot":
                    self.operand(operand, user)
                elif len(operand.axes) == 1 and operand.name:
                    self.get(operand)

    def _loop(self, steps: str) -> None:
        kernel, carries = self.kernel, self._carries
        plain = [carry for carry in carries if carry not in self._sliced]
        self.assign({resident: partial(self._start, carry) for carry, resident in self._sliced.items()})
        for carry in plain:
            for _ in self.pieces(carry.axes):
                self._variables[carry, self.key(carry.update)] = self._start(carry)
        for held in self.plan.read_ahead:
            self.read_first(held)
        with self.nested() as self.loop_scope:
            self.locate_step("step")
            for param in (param for param in kernel.params if param.listed):
                self.choose_tensor(param, names.pointer(param), "step")
            blocked = [walk.axis for walk in kernel.loop if walk.blocked]
            twins = [axis for axis in kernel.lane_axes() if axis.leader in blocked and axis not in blocked]
            self.open_lanes(self.unit, blocked + twins)
            for value in (value for value in self.unit.values if value.op == "carry"):
                self._give(value, value.detail)
            self._hold(Phase.LOOP)
            self._detach()
            self._stores(Phase.LOOP, [carry.update for carry in carries])
            self._update(plain)
        if self.plan.prefetches:
            self.add(Loop("step", ["0", steps, "num_stages=STAGES"], self.loop_scope.body, "tl.range"))
        else:
            self.add(Loop("step", [steps], self.loop_scope.body))
        for carry in carries:
            self._give(carry.update, carry)

    def _start(self, carry: Carry) -> Code:
        """A variable with the initial value or, in a later chunk, the one that the launch before has left."""
        axes = ordered(self.plan, carry.axes)
        state = self.kernel.states().get(carry)
        if state and not axes:
            left = Code(call("load", self.address(state, ())), (), F32, self.current)
            return self.either(carry.name, "chunk_start == 0", lambda: self.filled(carry.initial, ()), lambda: left)
        # No `if` for a tile: Ascend's compiler may then let it share its room with a load in the loop.
        if state and carry.initial.op == "constant":
            code = self.align(self.read_if("chunk_start > 0", state, carry.initial.detail), axes)
        else:
            code = self.filled(carry.initial, axes)
            if state:
                left = self.align(self.read_if("chunk_start > 0", state, 0.0), axes)
                code = replace(left, text=call("where", "chunk_start == 0", code.text, left.text))
        return self.name(replace(code, scope=self.current), carry.name)

    def _give(self, value: Value, carry: Carry) -> None:
        """From here on, a value is what the carried variable holds."""
        if carry in self._sliced:
            self.residents[value] = self._sliced[carry]
            return
        for _ in self.pieces(carry.axes):
            self.remember(value, replace(self._variables[carry, self.key(carry.update)], scope=self.current))

    def _update(self, plain: Sequence[Carry]) -> None:
        """All at once, and after everything that reads the old values."""
        updates: defaultdict[str | None, dict[str, str]] = defaultdict(dict)
        for carry in plain:
            for _ in self.pieces(carry.axes):
                variable = self._variables[carry, self.key(carry.update)]
                updates[self.guard][variable.text] = self.filled(carry.update, variable.axes).text
        self.assign({each: partial(self.filled, carry.update, each.axes) for carry, each in self._sliced.items()})
        for guard, pairs in updates.items():
            line = Line(f"{', '.join(pairs)} = {', '.join(pairs.values())}")
            self.add(When(guard, [line]) if guard else line)

    def _detach(self) -> None:
        """Compute the detached stages under a condition that always holds.

        When one product feeds another, Triton gives each warp group all of the first. A branch hides the chain.
        """
        inside = [
            value for value in self.unit.values if value.stage and value.stage.name in self.plan.schedule.detached
        ]
        if not inside:
            return
        outside = [value for value in self.unit.values if value not in inside]
        for value in cone(inside, lambda value: value not in inside):
            for _ in self.pieces(value.axes) if value not in inside else ():
                self.get(value)
        products = [
            (operand, user) for user in outside if user.op == "dot" for operand in user.args if operand in inside
        ]
        needed = [operand for user in outside if user.op != "dot" for operand in user.args]
        needed += [carry.update for carry in self.kernel.carries] + [store.value for store in self.unit.stores]
        with self.nested(sealed=True) as scope:
            exports = {self.key(value): self._variable(value) for value in inside if value in needed}
            for operand, user in products:
                exports[self.operand_key(operand, user)] = self.operand(operand, user)
        otherwise: list[Statement] = []
        for key, code in exports.items():
            self.current.names.add(code.text)
            self.current.known[key] = replace(code, scope=self.current)
            kind = "tl.int1" if code.dtype.kind == "bool" else self.triton_type(code.dtype)
            otherwise.append(Line(f"{code.text} = {call('zeros', self.shape(code.axes), kind)}"))
        self.add(
            "# Always true. The branch makes Triton share the first product among the warps instead of repeating it."
        )
        self.add(When("tasks > 0", scope.body, otherwise))

    def _variable(self, value: Value) -> Code:
        code = self.get(value)
        return code if code.text.isidentifier() else self.name(code, value.op, value)
