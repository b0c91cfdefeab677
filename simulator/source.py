"""Packs a `@triton.jit` function, and what it refers to, as plain data for the front end's process.

That process has another Triton and no torch, so it cannot import the kernel's module.
"""

import ast
import inspect
import re
import sys
import textwrap
from dataclasses import dataclass
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

from .errors import Site

_IMPORTABLE = {"triton", *sys.stdlib_module_names}


@dataclass(frozen=True)
class KernelSource:
    name: str
    functions: list[dict[str, Any]]  # the kernel first; free of paths, so that copies share a cache entry
    files: list[str]
    signature: inspect.Signature
    constexprs: frozenset[str]
    unspecialised: frozenset[str]

    @property
    def site(self) -> Site:
        return Site(self.files[0], self.functions[0]["line"])

    def locate(self, label: str, line: int) -> Site | None:
        """Map a location in the compiler's output back to the source, if it lies there."""
        number = label.removeprefix("source-")
        return Site(self.files[int(number)], line) if number.isdigit() else None


def pack(kernel: Any) -> KernelSource:
    if isinstance(kernel, KernelSource):
        return kernel
    if not isinstance(getattr(kernel, "fn", None), FunctionType):
        raise TypeError(f"kernel: expected a @triton.jit function, got {type(kernel).__name__}")
    # Under TRITON_INTERPRET the decorator's arguments are kept as they came.
    skipped = getattr(kernel, "do_not_specialize", None) or getattr(kernel, "kwargs", {}).get("do_not_specialize")
    return _pack(kernel.fn, tuple(skipped or ()))


@cache
def _pack(function: FunctionType, skipped: tuple[str | int, ...]) -> KernelSource:
    found, files, packed = [function], [], []
    for current in found:  # grows as helpers are met
        lines, first_line = inspect.getsourcelines(current)
        text = textwrap.dedent("".join(lines))
        scope = {**current.__globals__, **inspect.getclosurevars(current).nonlocals}
        text = _flatten_members(text, scope)
        tree = ast.parse(text).body[0]
        assert isinstance(tree, ast.FunctionDef)
        file = inspect.getfile(current)
        if file not in files:
            files.append(file)
        used = {node.id for part in (tree.args, *tree.body) for node in ast.walk(part) if isinstance(node, ast.Name)}
        references = {name: _reference(scope[name], found) for name in sorted(used & scope.keys())}
        packed.append(
            {
                "name": tree.name,
                "file": f"source-{files.index(file)}",
                "line": first_line + tree.lineno - 1,
                "text": "\n".join(text.splitlines()[tree.lineno - 1 :]) + "\n",
                "globals": {name: reference for name, reference in references.items() if reference},
            }
        )
    signature = inspect.signature(function)
    names = list(signature.parameters)
    return KernelSource(
        name=function.__name__,
        functions=packed,
        files=files,
        signature=signature,
        constexprs=frozenset(name for name in names if "constexpr" in str(signature.parameters[name].annotation)),
        unspecialised=frozenset(names[name] if isinstance(name, int) else name for name in skipped),
    )


def _flatten_members(text: str, scope: dict[str, Any]) -> str:
    """Turn `module.helper` into a name in `scope`, for each module that the front end's process cannot import."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            module, flat = scope.get(node.value.id), f"{node.value.id}__{node.attr}"
            foreign = isinstance(module, ModuleType) and module.__name__.partition(".")[0] not in _IMPORTABLE
            if foreign and hasattr(module, node.attr):
                scope[flat] = getattr(module, node.attr)
                renamed = re.sub(rf"(?<![\w.]){node.value.id}\.{node.attr}\b", flat, text)
                if renamed != text:
                    return _flatten_members(renamed, scope)
    return text


def constant(value: Any) -> list[Any] | None:
    """A compile-time value as data, or None if it has no such form."""
    kind = type(value)
    if value is None or isinstance(value, bool | int | float | str):
        return ["value", value]
    if kind.__module__.startswith("triton.") and kind.__name__ == "dtype":
        return ["dtype", value.name]
    if kind.__module__.startswith("triton.") and kind.__name__ == "constexpr":
        return ["constexpr", constant(value.value)]
    return None


def _reference(value: Any, found: list[FunctionType]) -> list[Any] | None:
    if isinstance(value, ModuleType):
        return ["module", value.__name__]
    function = getattr(value, "fn", value)
    if callable(function) and getattr(function, "__module__", "").startswith("triton.") and not constant(value):
        return ["builtin", function.__name__]
    if function is not value and isinstance(function, FunctionType):
        if function not in found:
            found.append(function)
        return ["function", found.index(function)]
    return constant(value)
