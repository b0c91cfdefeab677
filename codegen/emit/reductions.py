"""Sums, extremes and running sums, and the loops that form them, or a product, tile by tile."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace

from ..ir import (
    F32,
    REDUCTIONS,
    SCANS,
    Phase,
    Value,
    cone,
    optional_inputs,
    summed_product,
)
from ..schedule.plan import Plan, ordered
from .products import IDENTITY, Products
from .scopes import ATOM, PRODUCT, Code, Scope
from .values import call

LONG_PRODUCT = 2048  # tensor cores truncate as they accumulate, so the tiles of a longer product are added outside them


class Reductions(Products):
    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(plan, reserved)
        self.postponed: set[Value] = set()  # needed only by stages whose turn has not come

    def get(self, value: Value) -> Code:
        if self.terms(value) and not self.recall(self.key(value)):
            self.accumulate(value)
        return super().get(value)

    def compute(self, value: Value) -> Code:
        if value.op in REDUCTIONS:
            return self.reduce(value)
        return self._running_sum(value) if value.op in SCANS else super().compute(value)

    def reduce(self, value: Value) -> Code:
        operand = self.convert(self._masked(value.args[0], value), F32)
        if value.detail not in operand.axes:
            return operand
        if not self.frame:
            options = [f"axis={operand.axes.index(value.detail)}"]
        else:
            options = [f"axis={self.frame.index(value.detail)}", "keep_dims=True"] if value.axes else []
        text = call(value.op, operand.text, *options)
        return Code(text, tuple(axis for axis in operand.axes if axis != value.detail), F32, operand.scope)

    def _running_sum(self, value: Value) -> Code:
        code, axis = self.convert(self._masked(value.args[0], value), F32), value.detail
        back, exclusive = "back" in value.op, "exclusive" in value.op
        if value.rounding and not self.on_ascend:
            options = [
                self.triton_type(value.rounding),
                str(code.axes.index(axis)),
                f"REVERSE={back}",
                f"OWN={not exclusive}",
            ]
            return replace(code, text=f"cumsum_by_product({', '.join([code.text, *options])})", binding=ATOM)
        if self.on_ascend and code.axes[-1] == axis:  # along the last axis it would be a scalar loop
            code = self.align(code, (axis, *code.axes[:-1]))
        dimension = f"axis={(self.frame or code.axes).index(axis)}"
        if exclusive and not self.on_ascend:
            return replace(code, text=f"cumsum_before({code.text}, {dimension.upper()}, REVERSE={back})", binding=ATOM)
        if exclusive:
            code = self.align(code, (axis, *(each for each in code.axes if each != axis)))
            code, dimension = replace(code, text=f"shifted({code.text}, REVERSE={back})"), "axis=0"
        return replace(code, text=call("cumsum", code.text, dimension, *["reverse=True"] * back), binding=ATOM)

    def terms(self, value: Value) -> list[Value]:
        """If a value is formed part by part, the reduction that it is, or the products that it adds up."""
        if not self.unit.owns(value):
            return []
        if value.op in IDENTITY:
            return [value] if self.in_parts(self.unit, value.detail) else []
        if value.op != "add" or any(self.uses[operand] > 1 for operand in value.args):
            return []
        left, right = map(self.terms, value.args)
        kinds = {(term.op, term.detail, frozenset(term.axes)) for term in left + right}
        return left + right if left and right and len(kinds) == 1 and left[0].op == "dot" else []

    def home(self, value: Value) -> Scope:
        """Where a value that is formed part by part has its loop."""
        assert value.stage
        in_loop = self.loop_scope if value.stage.phase is Phase.LOOP else self.root
        return self.deepest(self.scope_of(value.axes), in_loop, self.task_scope)

    def accumulate(self, value: Value, alongside: Callable[[], None] = lambda: None) -> None:
        """Reduce over an axis part by part. Like reductions share the loop, and so their loads."""
        axis = self.terms(value)[0].detail
        summed = {
            operand for each in self.unit.values if each.op == "add" and self.terms(each) for operand in each.args
        }

        def kind(each: Value) -> Hashable:
            parted = frozenset(lane for lane in each.axes if self.in_parts(self.unit, lane))
            when = each.stage if self.plan.pipelined else each.stage and each.stage.phase
            return when, self.terms(each)[0].detail, parted, frozenset(optional_inputs(each))

        def joins(other: Value) -> bool:
            alike = other not in summed | self.postponed and self.terms(other) and kind(other) == kind(value)
            independent = value not in cone(other.args) and not any(each in group for each in cone(other.args))
            return bool(alike) and independent and other not in cone([value]) and not self.recall(self.key(other))

        group = [value]
        group += filter(joins, self.unit.values)
        with self.back_in(scope := self.home(value)):
            totals = {}
            for each in sorted(group, key=self.unit.values.index):
                first = summed_product(each) or self.terms(each)[0]
                axes = self.product_axes(first) if first.op == "dot" else ordered(self.plan, each.axes)
                start = self.filled(replace(each, op="constant", detail=IDENTITY[first.op]), axes)
                totals[each] = self.name(replace(start, scope=scope), each.name or f"{first.op}_{axis.name}", each)
            if self.plan.pipelined and self.unit.engine == "vector" and self.unit.dimensions([axis]):
                self.add("tl.debug_barrier()  # back end 1.0.0 may still be reading where the total starts")
            # The cube has no zeros to start from: its first product overwrites what is there.
            for _ in self.parts(self.unit, axis, at_least_once=self.unit.engine == "cube"):
                for each, total in totals.items():
                    for text in self._with_part(total, self.terms(each)):
                        self.add(f"{total.text} = {text}")
                alongside()
            for each, total in totals.items():
                self.remember(each, total)

    def _with_part(self, total: Code, terms: list[Value]) -> Iterator[str]:
        """The total, as each term's part joins it."""
        first = terms[0]
        if (inner := summed_product(first)) and not self.terms(inner):
            yield self._dot(inner, total).text
            return
        if first.op != "dot":
            part = self.align(self.reduce(first), total.axes).within(PRODUCT)
            yield f"{total.text} + {part}" if first.op == "sum" else call(f"{first.op}imum", total.text, part)
            return
        block = self.plan.schedule.blocks.get(first.detail)
        if self.on_ascend or ((block and block.limit) or first.detail.at_most) <= LONG_PRODUCT:
            yield from (self._dot(term, total).text for term in terms)
            return
        # The option means nothing for these types, but keeps Triton from folding the sum back into the product.
        product = self._dot(first, None, "max_num_imprecise_acc=1")
        for term in terms[1:]:
            product = self._dot(term, product)
        yield f"{total.text} + {product.text}"

    @property
    def task_scope(self) -> Scope:
        return self.deepest(*filter(None, (self.point(walk.axis) for walk in self.kernel.tasks)))
