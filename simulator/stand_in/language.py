"""The names of triton-ascend's language that upstream Triton lacks. The front end has the real ones."""

import enum
import sys
from collections.abc import Callable
from typing import Any

import triton.language  # noqa: F401

from .. import front_end
from ..session import current
from .patching import Patches


def _builtin(module: str, name: str) -> Any:
    if name == "PIPE":
        pipes = [f"PIPE_{pipe}" for pipe in ("S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "FIX")]
        return enum.Enum(name, pipes, module=module)

    def only_in_a_kernel(*_: Any, **__: Any) -> None:
        raise ValueError(f"{name} can be called only inside a kernel")

    function: Callable[..., None] = only_in_a_kernel
    function.__name__, function.__module__ = name, module
    return function


def install(patches: Patches) -> None:
    for module, names in front_end.ask("spellings", {"later": current().later})["names"].items():
        for each in (module.rpartition(".")[0], module):
            if each not in sys.modules:
                patches.module(each)
        missing = [name for name in names if not hasattr(sys.modules[module], name)]
        patches.set(sys.modules[module], **{name: _builtin(module, name) for name in missing})
