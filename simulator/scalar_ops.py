"""Python expressions for the scalar ops of the `arith`, `math` and `affine` dialects.

Integers are Python ints kept within their type; i1 is 0 or 1. Floats are Python floats rounded to their type.
"""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from .memory import DTYPES
from .mlir import Op

_INTEGER = {
    "addi": "{0} + {1}",
    "subi": "{0} - {1}",
    "muli": "{0} * {1}",
    "shli": "{0} << ({1} & 63)",
    "trunci": "{0}",
    "index_cast": "{0}",
    "absi": "abs({0})",
}
_EXACT = {
    "divsi": "divide({0}, {1})",
    "remsi": "{0} - divide({0}, {1}) * {1}",
    "floordivsi": "{1} and {0} // {1}",
    "ceildivsi": "{1} and -(-{0} // {1})",
    "andi": "{0} & {1}",
    "ori": "{0} | {1}",
    "xori": "{0} ^ {1}",
    "shrsi": "{0} >> ({1} & 63)",
    "minsi": "min({0}, {1})",
    "maxsi": "max({0}, {1})",
    "select": "{1} if {0} else {2}",
    "extf": "{0}",
    "negf": "-{0}",
    "absf": "abs({0})",
}
_UNSIGNED = {
    "divui": "divide({0}, {1})",
    "ceildivui": "divide({0} + {1} - 1, {1})",
    "remui": "{0} - divide({0}, {1}) * {1}",
    "shrui": "{0} >> ({1} & 63)",
    "minui": "min({0}, {1})",
    "maxui": "max({0}, {1})",
    "extui": "{0}",
    "index_castui": "{0}",
    "uitofp": "{0}",
}
_FLOAT = {
    "addf": "{0} + {1}",
    "subf": "{0} - {1}",
    "mulf": "{0} * {1}",
    "divf": "np.divide({0}, {1})",
    "remf": "np.fmod({0}, {1})",
    "maximumf": "np.maximum({0}, {1})",
    "minimumf": "np.minimum({0}, {1})",
    "maxnumf": "np.fmax({0}, {1})",
    "minnumf": "np.fmin({0}, {1})",
    "rsqrt": "1 / np.sqrt({0})",
    "truncf": "{0}",
    "sitofp": "{0}",
    "fma": "{0} * {1} + {2}",
    "powf": "np.power({0}, {1})",
    "erf": "math.erf({0})",
    "roundeven": "np.rint({0})",
    "round": "np.trunc({0} + np.copysign(0.5, {0}))",
    "copysign": "np.copysign({0}, {1})",
    **{name: f"np.{name}({{0}})" for name in ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p")},
    **{name: f"np.{name}({{0}})" for name in ("floor", "ceil", "trunc", "sin", "cos", "tan", "tanh")},
}
_INTEGER_PREDICATES = ("==", "!=", "<", "<=", ">", ">=", "<", "<=", ">", ">=")  # the last four are unsigned
_ORDERED = ("False", "{0} == {1}", "{0} > {1}", "{0} >= {1}", "{0} < {1}", "{0} <= {1}", "{0} < {1} or {0} > {1}")
_FLOAT_PREDICATES = (
    *_ORDERED,
    "{0} == {0} and {1} == {1}",
    *(f"{{0}} != {{0}} or {{1}} != {{1}} or {test}" for test in (*_ORDERED[1:], "False")),
    "True",
)


def _divide(a: int, b: int) -> int:
    """Truncating division. The device does not trap on zero, and such a result is never used by a sound kernel."""
    return 0 if b == 0 else a // b if (a >= 0) == (b > 0) else -(-a // b)


def _to_integer(value: float, bits: int) -> int:
    """It saturates, as the vector unit's conversion does."""
    return 0 if value != value else int(min(max(value, -(2 ** (bits - 1))), 2 ** (bits - 1) - 1))


def _bitcast(value: Any, source: str, target: str) -> Any:
    return np.array(value, DTYPES[source]).view(DTYPES[target]).item()


NAMESPACE: dict[str, Any] = {
    "np": np,
    "math": math,
    "inf": float("inf"),
    "nan": float("nan"),
    "divide": _divide,
    "bitcast": _bitcast,
    "to_integer": _to_integer,
    **{name: DTYPES[name].type for name in ("f16", "bf16", "f32", "f64")},
}


def constant(op: Op) -> int | float:
    text, kind = re.findall(r"value = ([^ }]+)", op.attributes)[0], op.result_types[0]
    if text in ("true", "false"):
        return int(text == "true")
    if "f" not in kind:
        return int(text)
    if text.startswith("0x"):  # infinities and NaNs come as bit patterns
        return float(_bitcast(int(text, 16), f"ui{8 * DTYPES[kind].itemsize}", kind))
    return float(DTYPES[kind].type(float(text)))


def expression(op: Op, operands: Sequence[str]) -> str | None:
    """The op's result in terms of its operands, or None if it is not a scalar op known here."""
    dialect, _, name = op.name.partition(".")
    if dialect == "affine":
        return _affine(op, name, operands) if name in ("apply", "min", "max") else None
    if dialect not in ("arith", "math") or any("<" in kind for kind in op.result_types):
        return _EXACT[name].format(*operands) if op.name == "arith.select" else None
    source, result = op.operand_types[0], op.result_types[0]
    if name in ("mulsi_extended", "mului_extended"):
        whole = " * ".join(_unsigned(operands, source) if name.startswith("mului") else operands)
        return f"{_fit(whole, result)}, {_fit(f'{whole} >> {_width(result)}', result)}"
    if name == "addui_extended":
        whole = " + ".join(_unsigned(operands, source))
        return f"{_fit(whole, result)}, {whole} >> {_width(result)}"
    if name in ("fptosi", "fptoui"):
        return _fit(f"to_integer({operands[0]}, {max(_width(result), 32) + (name == 'fptoui')})", result)
    if name == "cmpf":
        return f"int({_FLOAT_PREDICATES[op.integer('predicate') or 0].format(*operands)})"
    if name == "cmpi":
        predicate = op.integer("predicate") or 0
        left, right = _unsigned(operands, source) if predicate > 5 else operands
        return f"int({left} {_INTEGER_PREDICATES[predicate]} {right})"
    if name == "extsi":
        return f"-{operands[0]}" if source == "i1" else operands[0]
    if name == "bitcast":
        return f"bitcast({operands[0]}, {source!r}, {result!r})"
    if name in _UNSIGNED:
        return _fit(_UNSIGNED[name].format(*_unsigned(operands, source)), result)
    if name in _EXACT:
        return _EXACT[name].format(*operands)
    form = _INTEGER.get(name) or _FLOAT.get(name)
    return _fit(form.format(*operands), result) if form else None


def _width(kind: str) -> int:
    return 64 if kind == "index" else int(kind[1:])


def _unsigned(operands: Sequence[str], kind: str) -> list[str]:
    return [f"({operand} & {2 ** _width(kind) - 1})" for operand in operands]


def _fit(text: str, kind: str) -> str:
    if "f" in kind:
        return f"float({kind}({text}))"
    if kind == "i1":
        return f"({text}) & 1"
    half = 2 ** (_width(kind) - 1)
    return f"(({text}) + {half} & {2 * half - 1}) - {half}"


def _affine(op: Op, name: str, operands: Sequence[str]) -> str:
    dimensions, symbols, results = re.findall(r"affine_map<\((.*?)\)(?:\[(.*?)\])? -> \((.*)\)>", op.attributes)[0]
    names = dict(zip(re.findall(r"\w+", f"{dimensions} {symbols}"), operands, strict=True))
    # `a ceildiv b` has the precedence of a product, like Python's `@`.
    results = re.sub(r"ceildiv", "@ ceiling @", results).replace("floordiv", "//").replace("mod", "%")
    results = re.sub(r"\b[ds]\d+\b", lambda found: names[found[0]], results)
    return results if name == "apply" else f"{name}([{results}])"


class _Ceiling:
    """Makes `a @ ceiling @ b` divide, rounding up."""

    def __init__(self, dividend: int = 0) -> None:
        self.dividend = dividend

    def __rmatmul__(self, dividend: int) -> "_Ceiling":
        return _Ceiling(dividend)

    def __matmul__(self, divisor: int) -> int:
        return -(-self.dividend // divisor)


NAMESPACE["ceiling"] = _Ceiling()
