"""Packs a `@triton.jit` function, and what it refers to, as plain data for the front end's process.

That process has another Triton and no torch, so it cannot import the kernel's module.
"""

import ast
import enum
import inspect
import numbers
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

    def with_paths(self, message: str) -> str:
        """A message of the compiler's, with the author's names for the files."""
        return re.sub(r"\bsource-(\d+)\b", lambda found: self.files[int(found[1])], message)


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
        declared = set(scope)
        text = _flatten_members(text, scope)
        annotations = getattr(sys.modules.get(current.__module__), "__annotations__", {})
        annotations = current.__globals__.get("__annotations__", annotations)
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
                "globals": references,
                "constexprs": [
                    name for name in references if name not in declared or "constexpr" in str(annotations.get(name))
                ],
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


def constant(value: Any) -> list[Any]:
    """A compile-time value as data. What has no such form becomes text."""
    kind = type(value)
    of_triton = kind.__module__.startswith("triton.")
    if isinstance(value, enum.Enum) and of_triton:
        return ["member", [_builtin(kind), value.name]]
    if value is None or isinstance(value, bool | int | float | str):
        return ["value", value]
    if isinstance(value, numbers.Real):
        return ["value", int(value) if isinstance(value, numbers.Integral) else float(value)]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", list(map(constant, value))]
    if of_triton and kind.__name__ == "dtype":
        return ["dtype", value.name]
    if of_triton and kind.__name__ == "constexpr":
        return ["constexpr", constant(value.value)]
    if of_triton and kind.__name__ == "PROPAGATE_NAN":
        return ["member", [["builtin", ["triton.language", "PropagateNan"]], value.name]]
    if isinstance(value, enum.Enum) or kind.__module__ == "torch" and kind.__name__ == "dtype":
        return ["value", str(value)]
    return ["value", f"<{kind.__name__}>"]


def _builtin(value: Any) -> list[Any]:
    """Triton's releases differ in where they define a name, so it is looked up where users import it from."""
    module = value.__module__
    exported = module if module.endswith((".libdevice", ".extension", ".math")) else "triton.language"
    return ["builtin", [exported, value.__name__]]


def _reference(value: Any, found: list[FunctionType]) -> list[Any]:
    if isinstance(value, ModuleType):
        importable = value.__name__.partition(".")[0] in _IMPORTABLE
        return ["module", value.__name__] if importable else ["value", value.__name__]
    function = getattr(value, "fn", value)
    if isinstance(function, FunctionType | type) and function.__module__.startswith("triton."):
        return _builtin(function)
    if function is not value and isinstance(function, FunctionType):
        if function not in found:
            found.append(function)
        return ["function", found.index(function)]
    return constant(value)
