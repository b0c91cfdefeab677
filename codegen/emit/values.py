"""Emits the values of one unit, on demand, opening tile loops where they are needed."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from ..axes import Axis
from ..ir import (
    BOOL,
    F32,
    FUNCTIONS,
    I64,
    SCANS,
    Condition,
    DType,
    Phase,
    Role,
    Value,
    added_product,
    cone,
    operand_type,
    optional_inputs,
    summed_product,
)
from ..schedule.plan import Plan, ordered, product_axes
from . import names
from .addressing import Addressing
from .padding import padding
from .render import Line, When
from .scopes import ATOM, LOOSE, PRODUCT, SUM, Code, Scope

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    **{op: (sign, LOOSE) for op, sign in (("and", "&"), ("or", "|"), ("eq", "=="), ("ne", "!="))},
    **{op: (sign, LOOSE) for op, sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="))},
}
_ON_INTEGERS = {"floordiv": "floor_divide", "maximum": "tl.maximum", "minimum": "tl.minimum"}
_VECTOR_ONLY = {"exp", "exp2", "log", "sqrt", "rsqrt", "sigmoid"}
LONG_PRODUCT = 2048  # tensor cores truncate as they accumulate, so the tiles of a longer product are added outside them
_IDENTITY = {"dot": 0.0, "sum": 0.0, "max": -math.inf, "min": math.inf}


def number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def call(function: str, *arguments: str) -> str:
    # Without this flag Ascend spends six more instructions on choosing the operand that is not NaN.
    flag = ("tl.PropagateNan.ALL",) if function in ("maximum", "minimum") else ()
    return f"tl.{function}({', '.join(arguments + flag)})"


def _is_narrow(value: Value, dtype: DType) -> bool:
    """Whether a tile is exactly of a type that can be narrower than f32."""
    return dtype != F32 and dtype == (value.detail if value.op == "rounded" else value.op == "tensor" and value.dtype)


def _is_narrow_product(value: Value, dtype: DType) -> bool:
    if value.op == "where":
        return all(_is_narrow_product(arm, dtype) for arm in value.args[1:])
    return value.op == "mul" and all(_is_narrow(factor, dtype) for factor in value.args)


class Values(Addressing):
    """Subclasses provide the values that the unit does not compute itself, and those that are read by index."""

    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(plan, reserved)
        self.on_ascend = plan.target == "ascend"
        self.loop_scope = self.root
        self.postponed: set[Value] = set()  # needed only by stages whose turn has not come
        self.assumed: set[tuple[str, bool]] = set()  # what the branch at hand knows of the switches
        for name in (names.scalar(param) for param in self.kernel.params if param.role is Role.INTEGER):
            self.offer(name, call("cast", name, "tl.int64"))
        values = self.kernel.values()
        self.uses = Counter(operand for value in values for operand in value.args)
        self.uses.update(each.value for each in self.kernel.stores)
        self.uses.update(carry.update for carry in self.kernel.carries)
        self.kept_narrow = {operand for value in values if value.op == "dot" for operand in value.args}
        self.kept_narrow |= {value.source for value in self.kept_narrow}
        self.narrow_products = {
            operand.source
            for value in values
            for operand in (value.args if value.op == "dot" and not self.on_ascend else ())
            if _is_narrow_product(operand.source, operand_type(value))
        }
        self.kept_narrow |= set(cone(self.narrow_products, lambda value: value.op == "rounded"))

    def foreign(self, value: Value) -> Code:
        raise NotImplementedError

    def indexed(self, value: Value) -> Code:
        raise NotImplementedError

    def triton_type(self, dtype: DType) -> str:
        if not dtype.is_variable:
            return f"tl.{names.TRITON_TYPES[dtype.name]}"
        return dtype.name.upper()

    def key(self, value: Value) -> Hashable:
        return value, *map(self.lane, value.axes)

    def name(self, code: Code, name: str, value: Value | None = None) -> Code:
        """Put code in a variable, as far out as it is valid."""
        scope = self.deepest(code.scope)
        name = self.fresh(name, scope)
        line = Line(f"{name} = {code.text}", defines=name if code.dtype.kind == "index" and not code.axes else None)
        self.add(line, scope, value.stage if value and not self.plan.pipelined else None)
        return Code(name, code.axes, code.dtype, scope)

    def remember(self, value: Value, code: Code) -> Code:
        self.deepest(code.scope).known[self.key(value)] = code
        return code

    def get(self, value: Value) -> Code:
        if known := self.recall(self.key(value)):
            return known
        if not self.unit.owns(value):
            return self.remember(value, self.foreign(value))
        if self.terms(value):
            self.accumulate(value)
            return self.get(value)
        code = self.compute(value)
        if value.op in ("within", "visited"):
            code = self.name(code, value.name or "live")
        elif value.name and value.op not in ("scalar", "switch") and not value.tensors:
            code = self.name(code, value.name, value)
        return self.remember(value, code)

    def convert(self, code: Code, dtype: DType) -> Code:
        if code.dtype == dtype:
            return code
        text = (
            f"{code.within(ATOM)}.to({self.triton_type(dtype)})"
            if code.axes
            else call("cast", code.text, self.triton_type(dtype))
        )
        return replace(code, text=text, dtype=dtype, binding=ATOM)

    def whole(self, value: Value) -> Code:
        """A whole number, in 64 bits."""
        if value.op == "constant" and abs(value.detail) >= 2**31:
            return Code(f"tl.full([], {int(value.detail)}, tl.int64)", (), I64, self.root)
        if value.op == "constant":
            return Code(str(int(value.detail)), (), I64, self.root, PRODUCT if value.detail < 0 else ATOM)
        if value.op == "extent":
            return Code(call("cast", names.extent(value.detail), "tl.int64"), (), I64, self.root)
        if value.op == "position":
            return Code(value.detail.name, (), I64, self.scope_of([value.detail]))
        if value.dtype == F32:  # arithmetic on positions and sizes, formed again exactly
            if not (code := self.recall((value, I64))):
                code = self.name(self._elementwise(replace(value, dtype=I64, detail=I64)), value.name or "whole")
                code.scope.known[value, I64] = code
            return code
        return self.convert(self.get(value), I64)

    def align(self, code: Code, axes: Sequence[Axis]) -> Code:
        """Transpose and index a tile so that it broadcasts against one with these axes."""
        order = tuple(axis for axis in axes if axis in code.axes)
        if self.frame:
            return replace(code, axes=order)
        if order != code.axes:
            moves = [str(code.axes.index(axis)) for axis in order] if len(order) > 2 else []
            code = replace(code, text=call("trans", code.text, *moves), axes=order, binding=ATOM)
        if code.axes and len(order) < len(self.unit.dimensions(axes)):
            code = replace(code, text=self.spread(code.within(ATOM), order, axes), binding=ATOM)
        return code

    def filled(self, value: Value, axes: Sequence[Axis], dtype: DType = F32) -> Code:
        """A value as a whole tile with exactly these axes."""
        if dtype.kind == "index":
            return self.convert(self.whole(value), dtype)
        scope, axes = self.scope_of(axes), self.unit.dimensions(axes)
        if value.op == "constant":
            shape, kind = self.shape(axes), self.triton_type(dtype)
            text = call("full", shape, number(value.detail), kind) if value.detail else call("zeros", shape, kind)
            return Code(text, axes, dtype, scope)
        code = self.convert(self.align(self.get(value), axes), dtype)
        if len(code.axes) < len(axes):
            code = Code(call("broadcast_to", code.text, self.shape(axes)), axes, dtype, self.current)
        return code

    def loaded(self, code: Code, value: Value, name: str) -> Code:
        """Name a load. What only feeds arithmetic is widened once, here."""
        computed_with = any(value in user.args and self.unit.owns(user) for user in self.unit.values)
        if code.dtype.kind == "float" and computed_with and value not in self.kept_narrow:
            code = self.convert(code, F32)
        return self.name(code, name, value)

    def compute(self, value: Value) -> Code:
        match value.op:
            case "constant":
                return Code(number(value.detail), (), F32, self.root, PRODUCT if value.detail < 0 else ATOM)
            case "extent":
                return Code(call("cast", names.extent(value.detail), "tl.float32"), (), F32, self.root)
            case "length":
                length = call("cast", f"{value.detail.name}_length", "tl.int64")
                return Code(length, (), I64, self.scope_of([value.detail.ragged]))
            case "position" if value.axes:
                lane = self.lane(value.detail)
                return Code(f"{lane.index}.to(tl.float32)", self.unit.dimensions(value.axes), F32, lane.scope)
            case "position":
                return Code(call("cast", value.detail.name, "tl.float32"), (), F32, self.scope_of([value.detail]))
            case "rename":
                code = self.get(value.args[0])
                return replace(code, axes=tuple(value.detail.get(axis, axis) for axis in code.axes))
            case op if op in SCANS:
                return self._running_sum(value)
            case "rounded":
                return self._rounded(value)
            case "scalar":
                return Code(names.scalar(value.detail), (), value.dtype, self.root)
            case "tensor":
                return self._load(value)
            case "within" | "gather" | "visited" | "fetch":
                return self.indexed(value)
            case "switch":
                return self._switch(value)
            case "dot":
                return self._dot(value, None)
            case "sum" | "max" | "min":
                return self.reduce(value)
            case "copy":
                return self.convert(self.get(value.args[0]), F32)
            case "add" if self._adds_product(value):
                return self._add_product(value)
            case "add" if products := self._added_products(value):
                total = self.convert(self.get(value.args[0]), F32)
                for product in products:
                    total = self._dot(product, total)
                return total
        return self._elementwise(value)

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
        first, second = (cone([each], lambda v: not self.unit.owns(v) or bool(self.terms(v))) for each in value.args)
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

    def _add_product(self, value: Value) -> Code:
        total, addend = self.convert(self.get(value.args[0]), F32), value.args[1]
        if addend.op == "dot":
            return self._dot(addend, total)
        total = self.name(replace(total, scope=self.current), "total", value)
        with self.branch() as body:
            self.add(f"{total.text} = {self._dot(addend.args[0], total).text}")
        self.add(When(self._switched_on(addend), body))
        return total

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
        code = self.name(code, "terms") if exclusive and not code.text.isidentifier() else code
        text = call("cumsum", code.text, f"axis={(self.frame or code.axes).index(axis)}", *["reverse=True"] * back)
        return replace(code, text=text + f" - {code.text}" * exclusive, binding=SUM if exclusive else ATOM)

    def _rounded(self, value: Value) -> Code:
        narrow = self.convert(self.get(value.args[0]), value.detail)
        if self.on_ascend:  # back end 1.0.0 deletes a cast that is cast back, unless something stands between the two
            narrow = self.name(narrow, "narrow", value)
            narrow = replace(narrow, text=call("where", "tasks > 0", narrow.text, call("zeros_like", narrow.text)))
        return self.convert(narrow, F32)

    def _beside(self, operand: Value, lanes: Sequence[Axis]) -> Code:
        """In a pipeline, a function of a scalar is formed as a vector. A scalar would be sent to the cube, unordered."""
        if not (self.plan.pipelined and lanes and operand.dtype == F32 and not operand.axes):
            return self.get(operand)
        inner = [each for each in cone([operand]) if each.args]
        if (
            not all(each.op in (*_INFIX, "neg", *FUNCTIONS) for each in inner)
            or not {e.op for e in inner} & _VECTOR_ONLY
        ):
            return self.get(operand)
        key = (operand, self.lane(lanes[-1]))
        if not (code := self.recall(key)):
            code = self._elementwise(replace(operand, axes=(lanes[-1],)))
            code = self.name(code, operand.name) if operand.name else code
            self.deepest(code.scope).known[key] = code
        return code

    def _elementwise(self, value: Value) -> Code:
        kind, lanes = value.detail or F32, self.unit.dimensions(value.axes)
        operands = [
            self.whole(each) if kind == I64 and each.is_whole else self._beside(each, lanes) for each in value.args
        ]
        if lanes and not any(operand.axes for operand in operands):
            always = f"{self.lane(lanes[0]).index}.to(tl.float32) >= 0"  # a plain broadcast is moved past the function
            filling = call("where", always, self.convert(operands[0], F32).text, "0.0")
            operands[0] = Code(filling, lanes, F32, self.deepest(operands[0].scope, self.scope_of(lanes)))
        return self._combine(value, operands, kind)

    def _combine(self, value: Value, operands: Sequence[Code], kind: DType) -> Code:
        lanes = self.unit.dimensions(value.axes)
        widest = max(operands, key=lambda operand: len(operand.axes))
        axes = ordered(self.plan, widest.axes if len(widest.axes) == len(lanes) else lanes)
        operands = [self.align(self.convert(each, kind) if each.dtype != BOOL else each, axes) for each in operands]
        if kind == I64 and value.op in _ON_INTEGERS:
            text, binding = f"{_ON_INTEGERS[value.op]}({operands[0].text}, {operands[1].text})", ATOM
        elif value.op in _INFIX:
            sign, binding = _INFIX[value.op]
            text = f"{operands[0].within(min(binding, SUM))} {sign} {operands[1].within(binding - 1)}"
        elif value.op in ("neg", "not"):
            text, binding = ("-" if value.op == "neg" else "~") + operands[0].within(ATOM), PRODUCT
        else:
            text, binding = call(value.op, *(operand.text for operand in operands)), ATOM
        return Code(text, axes, value.dtype, self.deepest(*(operand.scope for operand in operands)), binding)

    def _load(self, value: Value) -> Code:
        return self.loaded(self.read(value), value, value.name or value.detail.name)

    def read(self, value: Value) -> Code:
        param, axes = value.tensors[0], self.unit.dimensions(value.axes)
        mask, scope = self.tensor_mask(param, axes), self.scope_of([*param.axes, *axes])
        guard = (f"mask={mask}", f"other={-1 if param.dtype.kind == 'index' else 0.0}") if mask else ()
        code = Code(call("load", self.address(param, axes), *guard), axes, param.dtype, scope)
        return self.align(code, ordered(self.plan, axes))

    def _masked(self, operand: Value, reduction: Value, formed: Code | None = None) -> Code:
        """An operand with the reduction's identity past the end of the reduced axis."""
        code, axis, identity = formed or self.get(operand), reduction.detail, _IDENTITY.get(reduction.op, 0.0)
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

    def _adds_product(self, value: Value) -> bool:
        product = added_product(value)
        if not product or not self.unit.owns(product) or self.uses[product] + self.uses[value.args[1]] > 2:
            return False
        return set(value.args[0].axes) == set(product.axes) and not self.in_parts(self.unit, product.detail)

    def _added_products(self, value: Value) -> Sequence[Value]:
        """Those of `x + (dot(...) + dot(...))`, if they can be formed straight onto x."""
        total, addend = value.args
        alone = self.unit.owns(addend) and all(self.uses[each] == 1 for each in (addend, *addend.args))
        if not (alone and addend.op == "add" and set(total.axes) == set(addend.axes)):
            return ()
        whole = all(each.op == "dot" and not self.terms(each) and each.stage == addend.stage for each in addend.args)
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
        renamed = dict(zip(source.axes, operand.axes, strict=True)) if exact else {}
        return replace(code, axes=tuple(renamed.get(axis, axis) for axis in code.axes))

    def _in_type(self, value: Value) -> Code:
        """A product of narrow values, in their type. It rounds the same, and a GPU forms two at a time."""
        if value.op == "tensor":
            return self.get(value)
        if value.op == "rename":
            code = self._in_type(value.args[0])
            return replace(code, axes=tuple(value.detail.get(axis, axis) for axis in code.axes))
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

    def terms(self, value: Value) -> list[Value]:
        """If a value is formed part by part, the reduction that it is, or the products that it adds up."""
        if not self.unit.owns(value):
            return []
        if value.op in _IDENTITY:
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
                start = self.filled(replace(each, op="constant", detail=_IDENTITY[first.op]), axes)
                totals[each] = self.name(replace(start, scope=scope), each.name or f"{first.op}_{axis.name}", each)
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
