"""Emits the values of one unit on demand: loads, and elementwise arithmetic."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

from ..axes import Axis
from ..ir import (
    BOOL,
    F32,
    FUNCTIONS,
    I64,
    DType,
    Role,
    Value,
    cone,
)
from ..schedule.plan import Plan, ordered
from . import names
from .addressing import Addressing
from .render import Line
from .scopes import ATOM, LOOSE, PRODUCT, SUM, Code

_INFIX = {
    "add": ("+", SUM),
    "sub": ("-", SUM),
    "mul": ("*", PRODUCT),
    "div": ("/", PRODUCT),
    **{op: (sign, LOOSE) for op, sign in (("and", "&"), ("or", "|"), ("eq", "=="), ("ne", "!="))},
    **{op: (sign, LOOSE) for op, sign in (("lt", "<"), ("le", "<="), ("gt", ">"), ("ge", ">="))},
}
_ON_INTEGERS = {"floordiv": "floor_divide", "maximum": "tl.maximum", "minimum": "tl.minimum"}
LONGEST_EXPRESSION = 400  # letters. Python nests only so deep, and what has no name is spelled out at each use.


def number(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def call(function: str, *arguments: str) -> str:
    # Without this flag Ascend spends six more instructions on choosing the operand that is not NaN.
    flag = ("tl.PropagateNan.ALL",) if function in ("maximum", "minimum") else ()
    return f"tl.{function}({', '.join(arguments + flag)})"


def renamed(code: Code, new: Mapping[Axis, Axis]) -> Code:
    return replace(code, axes=tuple(new.get(axis, axis) for axis in code.axes))


class Values(Addressing):
    """Subclasses add other operations, the values that the unit does not compute itself, and those read by index."""

    def __init__(self, plan: Plan, reserved: set[str]) -> None:
        super().__init__(plan, reserved)
        self.on_ascend = plan.target == "ascend"
        self.loop_scope = self.root
        for name in (names.scalar(param) for param in self.kernel.params if param.role is Role.INTEGER):
            self.offer(name, call("cast", name, "tl.int64"))
        values = self.kernel.values()
        self.uses = Counter(operand for value in values for operand in value.args)
        self.uses.update(each.value for each in self.kernel.stores)
        self.uses.update(carry.update for carry in self.kernel.carries)
        self.kept_narrow = {operand for value in values if value.op == "dot" for operand in value.args}
        self.kept_narrow |= {value.source for value in self.kept_narrow}

    def foreign(self, value: Value) -> Code:
        raise NotImplementedError

    def indexed(self, value: Value) -> Code:
        raise NotImplementedError

    def triton_type(self, dtype: DType) -> str:
        if not dtype.is_variable:
            return f"tl.{names.FULL_NAMES[dtype.name]}"
        return dtype.name.upper()

    def is_given(self, value: Value) -> bool:
        """Whether a value is given here: by another unit, the step before or, after the loop, its last step."""
        ended = self.loop_scope not in self.chain or self.loop_scope is self.root
        return not self.unit.owns(value) or (ended and any(value is carry.update for carry in self.kernel.carries))

    def key(self, value: Value) -> Hashable:
        return value, *map(self.lane, value.axes)

    def name(self, code: Code, name: str, value: Value | None = None) -> Code:
        """Put code in a variable, as far out as it is valid."""
        scope = self.deepest(code.scope)
        scope.values.add(name := self.fresh(name, scope))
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
        code = self.compute(value)
        if value.op in ("within", "visited"):
            code = self.name(code, value.name or "live")
        elif value.name and value.op not in ("scalar", "switch") and not value.tensors:
            code = self.name(code, value.name, value)
        elif len(code.text) > LONGEST_EXPRESSION:
            code = self.name(code, "partial", value)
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
                code = self._elementwise(replace(value, dtype=I64, detail=I64))
                if value.name or len(code.text) > LONGEST_EXPRESSION:
                    code = self.name(code, value.name or "partial")
                self.deepest(code.scope).known[value, I64] = code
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
        if value.op == "scalar" and axes and not self.on_ascend:  # Triton's interpreter cannot broadcast a Python float
            return Code(call("full", self.shape(axes), code.text, self.triton_type(dtype)), axes, dtype, scope)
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
                text = f"{lane.index}.to({self.triton_type(value.dtype)})"
                return Code(text, self.unit.dimensions(value.axes), value.dtype, lane.scope)
            case "position":
                return Code(call("cast", value.detail.name, "tl.float32"), (), F32, self.scope_of([value.detail]))
            case "first" | "last":
                start, block = f"{value.detail.name}_start", names.block(value.detail)
                edge = start if value.op == "first" else f"tl.minimum({start} + {block}, {self.end(value.detail)}) - 1"
                return Code(call("cast", edge, "tl.int64"), (), I64, self.current)
            case "rename":
                return renamed(self.get(value.args[0]), value.detail)
            case "rounded":
                return self._rounded(value)
            case "scalar":
                return Code(names.scalar(value.detail), (), value.dtype, self.root)
            case "tensor":
                return self._load(value)
            case "within" | "gather" | "visited" | "fetch":
                return self.indexed(value)
            case "copy" if self.on_ascend and (value.args[0].op, value.args[0].detail) == ("sub", I64) and value.axes:
                return self._difference(value.args[0])
            case "lt" | "le" | "gt" | "ge" | "eq" | "ne" if self.on_ascend and value.detail == I64 and value.axes:
                return self._combine(value, [self._difference(value), Code("0.0", (), F32, self.root)], F32)
            case "copy":
                return self.convert(self.get(value.args[0]), F32)
            case "exp" if self.on_ascend and value.args[0].op == "neg" and value.axes:  # a minus takes two instructions
                power = self.convert(self.get(value.args[0].args[0]), F32)
                return self._combine(value, [replace(power, text=f"{power.within(PRODUCT)} * -1.0")], F32)
            case "exp" if not self.on_ascend:
                return self._combine(replace(value, op="exp2"), [self._to_base_two(value.args[0])], F32)
        return self._elementwise(value)

    def _difference(self, value: Value) -> Code:
        """Of the two tiles of integers that a value takes, in f32."""
        operands = [self.whole(each) if each.is_whole else self.get(each) for each in value.args]
        axes = ordered(self.plan, self.unit.dimensions(value.axes))
        texts = [self.align(each, axes).text if each.axes else call("cast", each.text, "tl.int64") for each in operands]
        return Code(f"difference({', '.join(texts)})", axes, F32, self.deepest(*(each.scope for each in operands)))

    def _to_base_two(self, power: Value) -> Code:
        """On CUDA, `tl.exp` spends three instructions on denormal results. The factor joins a smaller one if it can."""
        if power.op == "mul" and power.dtype == F32 and not power.name:
            small, large = sorted(power.args, key=lambda each: len(each.axes))
            if len(small.axes) < len(large.axes):
                return self._combine(power, [self.get(large), self._to_base_two(small)], F32)
        code = self.convert(self.get(power), F32)
        return replace(code, text=f"{code.within(PRODUCT)} * LOG2E", binding=PRODUCT)

    def _rounded(self, value: Value) -> Code:
        narrow = self.convert(self.get(value.args[0]), value.detail)
        if self.on_ascend:  # back end 1.0.0 deletes a cast that is cast back, unless something stands between the two
            narrow = self.name(narrow, "narrow", value)
            narrow = replace(narrow, text=call("where", "tasks > 0", narrow.text, call("zeros_like", narrow.text)))
        return self.convert(narrow, F32)

    def _beside(self, operand: Value, lanes: Sequence[Axis]) -> Code:
        """A pipeline does arithmetic on a scalar as a vector. A scalar result would be sent to the cube, unordered."""
        if not (self.plan.pipelined and lanes and operand.dtype == F32) or self.unit.dimensions(operand.axes):
            return self.get(operand)
        inner = {each.op for each in cone([operand]) if each.args}
        folds = all(each.args or each.op in ("constant", "extent") for each in cone([operand]))
        if inner and folds and operand.is_whole and any(a.op == "extent" and a.detail.dynamic for a in cone([operand])):
            return self.convert(self.whole(operand), F32)  # integers stay on the scalar unit
        if not inner or not inner <= {*_INFIX, "neg", *FUNCTIONS} or operand.is_whole or folds:
            return self.get(operand)
        key = (self.key(operand), self.lane(lanes[-1]))
        if not (code := self.recall(key)):
            code = self._elementwise(replace(operand, axes=(*operand.axes, lanes[-1])))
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
