"""Values that depend on a flag or an optional input, and so are chosen when the kernel is compiled."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..ir import (
    F32,
    Condition,
    Value,
    cone,
    optional_inputs,
)
from ..schedule.plan import Plan, ordered
from . import names
from .reductions import Reductions
from .render import When
from .scopes import Code


class Switches(Reductions):
    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(plan, reserved)
        self.assumed: set[tuple[str, bool]] = set()  # what the branch at hand knows of the switches

    def compute(self, value: Value) -> Code:
        if value.op == "add" and self._adds_product(value) and value.args[1].op == "switch":
            return self._add_switched_product(value)
        return self._switch(value) if value.op == "switch" else super().compute(value)

    @contextmanager
    def assuming(self, when: Condition) -> Iterator[None]:
        outer, self.assumed = self.assumed, self.assumed | set(when)
        yield
        self.assumed = outer

    def _switch(self, value: Value) -> Code:
        def arm(index: int) -> Code:
            with self.assuming(
                value.detail if index == 0 else ((value.detail[0][0], False),) * (len(value.detail) == 1)
            ):
                return self.filled(value.args[index], ordered(self.plan, value.axes), value.dtype)

        if set(value.detail) <= self.assumed or any((name, False) in self.assumed for name, _ in value.detail):
            return arm(not set(value.detail) <= self.assumed)
        # Formed before the branch: what both arms need, and a load that one shares with a product.
        first, second = (cone([each], lambda v: self.is_given(v) or bool(self.terms(v))) for each in value.args)
        for each in (each for each in first + second if each.name and each.axes):
            loaded = each.op == "tensor" and each in self.kept_narrow and not self.plan.pipelined
            at_hand = all(axis in value.axes or not self.in_parts(self.unit, axis) for axis in each.axes)
            given = all((name, True) in self.assumed for name in optional_inputs(each))
            if at_hand and given and (loaded or (each in first and each in second)):
                self.get(each)
        return self.either(value.name or "chosen", self._switched_on(value), partial(arm, 0), partial(arm, 1))

    def _switched_on(self, value: Value) -> str:
        params = {param.name: param for param in self.kernel.params}
        return " and ".join(names.switch(params[name]) for name, _ in value.detail)

    def _add_switched_product(self, value: Value) -> Code:
        total, addend = self.convert(self.get(value.args[0]), F32), value.args[1]
        total = self.name(replace(total, scope=self.current), "total", value)
        with self.branch() as body:
            self.add(f"{total.text} = {self._dot(addend.args[0], total).text}")
        self.add(When(self._switched_on(addend), body))
        return total
