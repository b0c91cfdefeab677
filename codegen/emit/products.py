"""Matrix products and their operands."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..axes import Axis
from ..ir import (
    BOOL,
    F32,
    DType,
    Phase,
    Value,
    added_product,
    cone,
    operand_type,
)
from ..schedule.plan import Plan, product_axes
from .padding import padding
from .scopes import ATOM, Code
from .values import Values, call, number, renamed

IDENTITY = {"dot": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


def _is_narrow(value: Value, dtype: DType) -> bool:
    """Whether a tile is exactly of a type that can be narrower than f32."""
    return dtype != F32 and dtype == (value.detail if value.op == "rounded" else value.op == "tensor" and value.dtype)


def _is_narrow_product(value: Value, dtype: DType) -> bool:
    if value.op == "where":
        return all(_is_narrow_product(arm, dtype) for arm in value.args[1:])
    return value.op == "mul" and all(_is_narrow(factor, dtype) for factor in value.args)


class Products(Values):
    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(plan, reserved)
        values = self.kernel.values()
        self.narrow_products = {
            operand.source
            for value in values
            for operand in (value.args if value.op == "dot" and not self.on_ascend else ())
            if _is_narrow_product(operand.source, operand_type(value))
        }
        self.kept_narrow |= set(cone(self.narrow_products, lambda value: value.op == "rounded"))

    def compute(self, value: Value) -> Code:
        if value.op == "dot":
            return self._dot(value, None)
        if value.op == "add" and (products := self._added_products(value)):
            total = self.convert(self.get(value.args[0]), F32)
            for product in products:
                total = self._dot(product, total)
            return total
        return super().compute(value)

    def _masked(self, operand: Value, reduction: Value, formed: Code | None = None) -> Code:
        """An operand with the reduction's identity past the end of the reduced axis."""
        code, axis, identity = formed or self.get(operand), reduction.detail, IDENTITY.get(reduction.op, 0.0)
        if axis not in code.axes or self.plan.is_exact(axis):
            return code
        # A ring is read with zeros. After a loop, a carried value may still be its initial one.
        given: dict[Value, float | None] = {value: 0.0 for value in self.unit.values if not self.unit.owns(value)}
        if reduction.stage and reduction.stage.phase is Phase.AFTER and not self.plan.pipelined:
            given |= {carry.update: None for carry in self.kernel.carries}
        if padding(operand, axis, given, not self.on_ascend) == identity:
            return code
        text = call("where", self.spread(self.lane(axis).real, [axis], code.axes), code.text, number(identity))
        return replace(code, text=text, binding=ATOM)

    def _adds_product(self, value: Value) -> bool:
        product = added_product(value)
        if not product or not self.unit.owns(product) or self.uses[product] + self.uses[value.args[1]] > 2:
            return False
        return set(value.args[0].axes) == set(product.axes) and not self.in_parts(self.unit, product.detail)

    def _added_products(self, value: Value) -> Sequence[Value]:
        """Those of `x + dot(...)` or `x + (dot(...) + dot(...))`, if they can be formed straight onto x."""
        total, addend = value.args
        if addend.op == "dot":
            return [addend] * self._adds_product(value)
        alone = self.unit.owns(addend) and all(self.uses[each] == 1 for each in (addend, *addend.args))
        if not (alone and addend.op == "add" and set(total.axes) == set(addend.axes)):
            return ()
        whole = all(
            each.op == "dot" and not self.in_parts(self.unit, each.detail) and each.stage == addend.stage
            for each in addend.args
        )
        return addend.args if whole else ()

    def operand(self, operand: Value, product: Value) -> Code:
        """A product's operand, masked and rounded."""
        source = operand.source  # with no mask to apply, one copy serves under all of its names
        exact = self.plan.is_exact(product.detail) and not self.recall(self.operand_key(operand, product))
        key = (self.key(source), operand_type(product)) if exact else self.operand_key(operand, product)
        if not (code := self.recall(key)):
            whole = source if exact else operand
            formed = self._in_type(whole) if whole.source in self.narrow_products else self.get(whole)
            code = self.convert(formed if exact else self._masked(operand, product, formed), operand_type(product))
            if not code.text.isidentifier():
                code = self.name(code, f"{operand.name or source.name or 'operand'}_{code.dtype.name}", source)
            self.deepest(code.scope).known[key] = code
        return renamed(code, dict(zip(source.axes, operand.axes, strict=True))) if exact else code

    def _in_type(self, value: Value) -> Code:
        """A product of narrow values, in their type. It rounds the same, and a GPU forms two at a time."""
        if value.op == "tensor":
            return self.get(value)
        if value.op == "rename":
            return renamed(self._in_type(value.args[0]), value.detail)
        key = (self.key(value), "narrow")
        if not (code := self.recall(key)):
            if value.op == "rounded":
                code = self.convert(self.get(value.args[0]), value.detail)
            else:
                parts = [self.get(each) if each.dtype == BOOL else self._in_type(each) for each in value.args]
                code = self._combine(value, parts, parts[-1].dtype)
                code = replace(code, dtype=parts[-1].dtype)
            code = self.name(code, f"{value.name}_{code.dtype.name}", value) if value.name else code
            self.deepest(code.scope).known[key] = code
        return code

    def operand_key(self, operand: Value, product: Value) -> Hashable:
        return self.key(operand), product.detail, operand_type(product)

    def product_axes(self, product: Value) -> tuple[Axis, ...]:
        return product_axes(self.plan, self.unit, product)

    def _dot(self, product: Value, total: Code | None, *options: str) -> Code:
        rows, columns = total.axes if total else self.product_axes(product)
        left, right = product.args if rows in product.args[0].axes else reversed(product.args)
        a = self.align(self.operand(left, product), (rows, product.detail))
        b = self.align(self.operand(right, product), (product.detail, columns))
        # Plain TF32 would round f32 operands to 10 bits. The option is ignored for narrower types.
        precision = ('input_precision="tf32x3"',) if not self.on_ascend and "f32" in a.dtype.choices else ()
        text = call("dot", a.text, b.text, *([total.text] if total else []), *precision, *options)
        return Code(text, (rows, columns), F32, self.deepest(a.scope, b.scope, total.scope if total else self.root))
