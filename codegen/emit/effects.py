"""Emits a unit's writes, each within the tile loops and conditions that it needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ..axes import Axis
from ..ir import Condition, Param, Role, Store, Value, cone
from . import names
from .render import When
from .rows import Rows
from .scopes import PRODUCT, Code
from .values import call


@dataclass
class Effect:
    """A write of a value, to be made once for each tile of its axes."""

    value: Value
    axes: Sequence[Axis]
    write: Callable[[], None]
    when: Condition = ()  # known at compile time
    condition: str | None = None  # known at run time
    shared: Sequence[Value] = ()  # computed outside the condition, since other effects need them too


class Effects(Rows):
    def store_effect(self, store: Store) -> Effect:
        axes = store.value.args[0].axes if self.plan.adds_parts(self.unit, store) else self.kernel.store_axes(store)
        return Effect(store.value, axes, lambda: self.store(store), store.when)

    def store(self, store: Store) -> None:
        param, axes = store.param, self.kernel.store_axes(store)
        if self.plan.adds_parts(self.unit, store):
            code = self.align(self.reduce(store.value), axes)
        else:
            code = self.filled(store.value, axes, param.dtype)
        if param.role is Role.SUM and self.plan.pipelined:
            code = replace(code, text=f"{code.within(PRODUCT)} * ATOMIC_SHARE", binding=PRODUCT)
        if store.targets and self.on_ascend:
            self.in_each_link(partial(self._put, store, self.name(code, "addend")), listed_only=len(axes) == 1)
        else:
            self._put(store, code)

    def _put(self, store: Store, code: Code) -> None:
        param, axes = store.param, self.kernel.store_axes(store)
        indexed = store.live or store.targets
        place = self.scatter(store, code) if indexed else (self.address(param, axes), self.tensor_mask(param, axes))
        if place:
            self.add(self.write(param, place[0], code, place[1]), stage=None if self.plan.pipelined else store.stage)

    def write(self, param: Param, address: str, code: Code, mask: str) -> str:
        """The store to an `Out`, or the atomic add to a `Sum`."""
        options = [f"mask={mask}"] * bool(mask) + ['sem="relaxed"'] * (param.role is Role.SUM and not self.on_ascend)
        return call("store" if param.role is Role.OUT else "atomic_add", address, code.text, *options)

    def run(self, effects: Sequence[Effect], needed_later: Sequence[Value] = ()) -> None:
        tiled = [*self.unit.tiles, *filter(None, [self.plan.schedule.two_powers])]
        self._nest([effect for effect in effects if not effect.when], tiled)
        for name in dict.fromkeys(effect.when[0][0] for effect in effects if effect.when):
            arms = [
                [replace(effect, when=effect.when[1:]) for effect in effects if effect.when[:1] == ((name, holds),)]
                for holds in (True, False)
            ]
            first, second = (cone((effect.value for effect in arm), self.is_given) for arm in arms)
            later = cone(needed_later, self.is_given)
            for value in (value for value in first + second if value in later or (value in first and value in second)):
                if value.name and not set(value.axes).intersection(tiled):
                    self.get(value)
            bodies = []
            for arm, holds in zip(arms, (True, False), strict=True):
                with self.branch() as body, self.assuming(((name, holds),)):
                    self.run(arm)
                bodies.append(body)
            switch = names.switch(next(param for param in self.kernel.params if param.name == name))
            self.add(When(switch, *bodies) if bodies[0] else When(f"not {switch}", bodies[1]))

    def _ride(self, effects: list[Effect], tiled: Sequence[Axis]) -> list[Effect]:
        """Make tiled writes in the loop of a reduction that they do not need, to share its loads. Returns the rest."""
        several = self.plan.whole_tasks or (self.kernel.cut and not self.plan.pipelined)
        if not several and (self.plan.pipelined or len(self.unit.tiles) != 1):
            return effects
        for axis in tiled:
            inner = [effect for effect in effects if [each for each in tiled if each in effect.axes] == [axis]]
            outer = [effect for effect in effects if axis not in effect.axes]
            needed = cone(effect.value for effect in inner)
            for value in cone((e.value for e in outer), lambda v: bool(self.terms(v)) or self.is_given(v)):
                along = inner and self.terms(value) and self.terms(value)[0].detail == axis
                free = along and value not in needed and not self.is_given(value) and not {*tiled} & {*value.axes}
                if free and not self.recall(self.key(value)) and self.home(value) is self.current:
                    self.accumulate(value, partial(self._nest, inner, []))
                    effects = [effect for effect in effects if not any(effect is done for done in inner)]
                    break
        return effects

    def _nest(self, effects: Sequence[Effect], tiled: Sequence[Axis]) -> None:
        """Nest the effects in loops over the tiled axes that each has."""
        effects = self._ride(list(effects), tiled)
        first_tiled = [next((axis for axis in tiled if axis in effect.axes), None) for effect in effects]
        here = [effect for effect, axis in zip(effects, first_tiled, strict=True) if axis is None]
        for condition in dict.fromkeys([None, *(effect.condition for effect in here)]):
            chosen = [effect for effect in here if effect.condition == condition]
            for value in (value for effect in chosen for value in effect.shared):
                self.get(value)
            if condition is None:
                for effect in chosen:
                    effect.write()
                continue
            with self.nested(sealed=True) as scope:
                for effect in chosen:
                    effect.write()
            self.add(When(condition, scope.body))
        for position, axis in enumerate(tiled):
            if inner := [effect for effect, first in zip(effects, first_tiled, strict=True) if first == axis]:
                for _ in self.parts(self.unit, axis):
                    self._nest(inner, tiled[position + 1 :])
