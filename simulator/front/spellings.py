"""The names of triton-ascend's language, and those of later releases that the front end of 3.2.0 can be given."""

from __future__ import annotations

import enum
import re
import sys
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.language.extra.ascend import libdevice

CANN = "triton.language.extra.cann"
EXTENSIONS = (
    *("cast", "compile_hint", "extract_slice", "flip", "get_element", "insert_slice", "multibuffer", "parallel"),
    *("sort", "sync_block_all"),
)
PIPE = enum.Enum("PIPE", [f"PIPE_{name}" for name in ("S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "FIX")])  # type: ignore[misc]
PIPE.__module__ = "triton.language"  # or a kernel could not name it
DEFAULT_PIPES = {"cube": ("PIPE_FIX", "PIPE_MTE2"), "vector": ("PIPE_MTE3", "PIPE_MTE2")}


def _flag(original: Any) -> Any:
    def flag(
        sender: Any,
        receiver: Any,
        event_id: Any,
        sender_pipe: Any = None,
        receiver_pipe: Any = None,
        _builder: Any = None,
    ) -> None:
        fixed = DEFAULT_PIPES.get(getattr(sender, "value", sender))
        given = tuple(tl.constexpr(pipe).value for pipe in (sender_pipe, receiver_pipe))
        if fixed and any(given) and tuple(getattr(pipe, "name", None) for pipe in given) != fixed:
            raise ValueError(
                "the simulator's front end, that of 3.2.0, has only the pipes {} and {} here".format(*fixed)
            )
        original(sender, receiver, event_id, _builder=_builder)

    return tl.core.builtin(flag)


@tl.core.builtin
def _tanh(x: Any, _builder: Any = None) -> Any:
    wide = x.to(tl.float32, _builder=_builder) if x.dtype == tl.bfloat16 else x
    return libdevice.tanh(wide, _builder=_builder).to(x.dtype, _builder=_builder)


def _public(module: ModuleType) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if not name.startswith("_") and callable(value)}


def _add_module(name: str, contents: dict[str, Any]) -> None:
    parent, _, own = name.rpartition(".")
    module = sys.modules[name] = ModuleType(name)
    vars(module).update(contents)
    setattr(sys.modules[parent], own, module)


class LaterRelease:
    """Adds the modules of a release after 3.2.0.

    `sub_vec_id` reads the third program id, and `rewrite` then replaces that with the real instruction.
    """

    def __init__(self) -> None:
        self.splits = False

        def sub_vec_id(_builder: Any = None) -> Any:
            self.splits = True
            return tl.program_id(2, _builder=_builder).to(tl.int64, _builder=_builder)

        tl.sub_vec_id = tl.core.builtin(sub_vec_id)
        shared = {name: getattr(tl.math, name) for name in ("atan2", "finitef", "isfinited")}
        extension = {name: getattr(tl, name) for name in (*EXTENSIONS, "sub_vec_id")}
        extension |= {name: _flag(getattr(tl, name)) for name in ("sync_block_set", "sync_block_wait")}
        extension |= {"PIPE": PIPE, "sub_vec_num": tl.core.builtin(lambda _builder=None: tl.constexpr(2))}
        functions = _public(tl.math) | _public(libdevice) | shared | {"tanh": _tanh}
        _add_module(CANN, {})
        _add_module(f"{CANN}.extension", extension | shared)
        _add_module(f"{CANN}.libdevice", functions)
        _add_module("triton.language.extra.libdevice", functions)

    def rewrite(self, linalg: str) -> str:
        if not self.splits:
            return linalg
        header = re.findall(r"func\.func @.*", linalg)[0]
        third_id = re.findall(r"(%arg\d+):", header)[-1]
        before, body = linalg.split(header)
        read = "\n%core64 = hivm.hir.get_sub_block_idx -> i64\n%core = arith.trunci %core64 : i64 to i32"
        return before + header + read + re.sub(third_id + r"\b", "%core", body)


def answer(request: dict[str, Any]) -> dict[str, Any]:
    """What each module of the language offers."""
    modules = ["triton.language", "triton.language.math", "triton.language.extra.ascend.libdevice"]
    if request["later"]:
        LaterRelease()
        modules += [f"{CANN}.extension", f"{CANN}.libdevice"]
    return {"names": {module: sorted(_public(sys.modules[module])) for module in modules}}
