"""The templates, and what they print with."""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from importlib import resources
from typing import Any

import jinja2

from ..graph import FULL_NAMES, Axis, DType, Param, first_ragged, multiplied
from ..graph.terms import (
    All,
    Binary,
    Fits,
    Given,
    Literal,
    Name,
    Needs,
    Not,
    Select,
    Several,
    SizeOf,
    Some,
    Term,
    TypeOf,
    opposite,
)
from ..host.bodies import IsNot, OnTarget
from ..host.declarations import Declaration, spelled
from ..host.unwritten import Packed

_BINDING = {"**": 8, "*": 6, "/": 6, "+": 5, "-": 5}  # comparisons have 4


@cache
def environment() -> jinja2.Environment:
    made = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(resources.files("cubeloom.templates"))),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    made.filters |= {
        each.__name__: each
        for each in (docstring, literal, as_tuple, size, shape, packing, torch_type, term, opposite, arguments)
    }
    return made


def render(template: str, **context: Any) -> str:
    return environment().get_template(f"{template}.j2").render(context)


class Imports:
    """What a module's text has used, as its `import` lines."""

    def __init__(self) -> None:
        self._names: defaultdict[str, set[str]] = defaultdict(set)
        self.bound: set[str] = set()

    def __call__(self, module: str, name: str, alias: str = "") -> str:
        self._names[module].add(f"{name} as {alias}" if alias else name)
        self.bound.add(alias or name)
        return alias or name

    def lines(self) -> str:
        groups: defaultdict[int, list[str]] = defaultdict(list)
        for module in sorted(self._names, key=lambda each: (not each.startswith(".."), each)):
            names, relative = sorted(self._names[module]), module.startswith(".")
            if module:
                groups[2 * relative].append(f"from {module} import {', '.join(names)}")
            for name in names if not module else ():
                groups[name != "math"].append(f"import {name}")
        return "\n\n".join("\n".join(groups[number]) for number in sorted(groups))


def docstring(text: str, depth: int = 1) -> str:
    """A spec's prose as a string literal. Whatever it holds, it cannot end the literal."""
    printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
    lines = printable.replace("\\", "\\\\").replace('"""', "'''").splitlines()
    margin = "    " * depth
    rest = "".join(f"\n{margin}{line}".rstrip(" ") for line in lines[1:])
    return f'"""{"".join(lines[:1])}{rest}' + (f"\n{margin}" if rest else " " * text.endswith('"')) + '"""'


def literal(value: Any) -> str:
    match value:
        case float() if not math.isfinite(value):
            return f'float("{value}")'
        case str():
            return f'"{repr(value)[1:-1]}"' if '"' not in value else repr(value)
        case tuple():
            return as_tuple(map(literal, value))
        case list():
            return f"[{', '.join(map(literal, value))}]"
        case dict():
            return f"{{{', '.join(f'{literal(key)}: {literal(each)}' for key, each in value.items())}}}"
    return repr(value)


def as_tuple(items: Iterable[str]) -> str:
    listed = list(items)
    return f"({listed[0]},)" if len(listed) == 1 else f"({', '.join(listed)})"


def size(axes: Axis | Iterable[Axis]) -> str:
    """The number of elements, on the host."""
    return spelled(multiplied([axes] if isinstance(axes, Axis) else axes), "problem.")


def packing(axis: Axis) -> str:
    return f"problem.{axis.extent}_packing"


def shape(param: Param, single: Axis | None = None) -> str:
    """A tensor's sizes as kernels see it, or with 1 for an axis. Packed sequences are one row of a batch."""
    packed = first_ragged(param.axes)
    return as_tuple(
        "1" if axis == single else f"{packing(packed)}.rows" if packed and axis == packed.ragged else size(axis)
        for axis in param.axes[param.listed :]
    )


def torch_type(dtype: DType) -> str:
    return f"problem.{dtype.name}" if dtype.is_variable else f"torch.{FULL_NAMES[dtype.name]}"


def arguments(declaration: Declaration) -> str:
    given = list(map(literal, declaration.arguments))
    if (dtype := declaration.dtype) and dtype.is_variable:
        given += [f"_{dtype.name.upper()}", literal(dtype.name)]
    elif dtype:
        given.append(as_tuple([torch_type(dtype)]))
    return ", ".join([*given, *(f"{name}={literal(value)}" for name, value in declaration.options.items())])


def term(node: Term, within: int = 0) -> str:
    """In brackets if it binds less tightly than its place needs."""
    text, binding = _term(node)
    return f"({text})" if binding < within else text


def _term(node: Term) -> tuple[str, int]:
    match node:
        case Name(name):
            return name, 9
        case Literal(value):
            return literal(value), 7 if isinstance(value, int | float) and value < 0 else 9
        case SizeOf(axis):
            return size(axis), 9 if axis.terms == ((axis.original,),) else 6
        case TypeOf(dtype):
            return torch_type(dtype), 9
        case Packed(axis, what):
            return f"{packing(axis)}.{what}", 9
        case OnTarget(target):
            return f'device.target == "{target}"', 4
        case Fits(kernel):
            return f"launch.{kernel}_fits(device, problem)", 9
        case Needs(name):
            return f"_needs_{name}", 9
        case Given(name):
            return f"{name} is not None", 4
        case IsNot(name, other):
            return f"{name} is not {other}", 4
        case Not(Given(name)):
            return f"{name} is None", 4
        case Not(Binary("==" | "!=" as sign, left, right)):
            return _term(Binary("!=" if sign == "==" else "==", left, right))
        case Not(test):  # NaN fails a comparison and its opposite
            return f"not {term(test, 3)}", 3
        case Binary(sign, left, right):
            binding = _BINDING.get(sign, 4)
            return f"{term(left, binding + (sign == '**'))} {sign} {term(right, min(binding + 1, 7))}", binding
        case All(tests) | Some(tests):
            return (" and " if isinstance(node, All) else " or ").join(term(each, 3) for each in tests), 2
        case Select(test, chosen, otherwise):
            return f"{term(chosen, 1)} if {term(test, 1)} else {term(otherwise)}", 0
        case Several(items):
            return ", ".join(map(term, items)), -1
    raise TypeError(node)
