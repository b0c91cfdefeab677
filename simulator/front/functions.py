"""Makes `@triton.jit` functions and compile-time values again, from the data that `source.py` packs."""

from __future__ import annotations

import importlib
import linecache
from typing import Any

import triton
import triton.language as tl


def resolve(reference: list[Any], functions: list[Any]) -> Any:
    kind, detail = reference
    if kind == "module":
        return importlib.import_module(detail)
    if kind == "builtin":
        module, name = detail
        return getattr(importlib.import_module(module), name, None) or getattr(tl.math, name, None) or getattr(tl, name)
    if kind == "constexpr":
        return tl.constexpr(resolve(detail, functions))
    if kind in ("tuple", "list"):
        items = [resolve(item, functions) for item in detail]
        return tuple(items) if kind == "tuple" else items
    if kind == "member":
        return getattr(resolve(detail[0], functions), detail[1])
    if kind == "dtype":
        return tl.dtype(detail)
    return functions[detail] if kind == "function" else detail


def rebuild(packed: list[dict[str, Any]]) -> Any:
    """The kernel. Each function is defined at its original line, so that locations in the IR are the author's."""
    functions: list[Any] = []
    scopes = []
    for function in packed:
        text = "\n" * (function["line"] - 1) + function["text"]
        lines = linecache.cache.setdefault(function["file"], (0, None, [], function["file"]))[2]  # type: ignore[misc]
        own = function["text"].splitlines(True)
        lines += ["\n"] * (function["line"] + len(own) - len(lines))
        lines[function["line"] - 1 : function["line"] - 1 + len(own)] = own
        scope = {name: resolve(value, []) for name, value in function["globals"].items() if value[0] != "function"}
        scope |= {"__name__": "__main__", "__annotations__": dict.fromkeys(function["constexprs"], tl.constexpr)}
        exec(compile(text, function["file"], "exec", dont_inherit=True), scope)
        functions.append(triton.jit(scope[function["name"]]))
        scopes.append(scope)
    for function, scope in zip(packed, scopes):  # noqa: B905 (Python 3.9)
        scope.update({name: resolve(value, functions) for name, value in function["globals"].items()})
    return functions[0]
