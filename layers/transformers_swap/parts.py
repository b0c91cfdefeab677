"""What a replaceable part of a model is, and how one is known by the names in its code."""

import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from ..patches import Replacement

TESTED_VERSION = "5.27"
Call = Callable[..., Any]


@dataclass(frozen=True)
class Part:
    name: str
    fits: Callable[[Any], bool]  # whether a class has this part
    replacements: Callable[[Any], list[Replacement]]  # for such a class
    # The functions that its source file must have. A part that needs none is replaced only beside one that does.
    needs: tuple[str, ...] = ()


def looked_up(owner: Any, function: str = "forward") -> set[str]:
    """The globals, attributes and methods that a function of a class or a source file names. None are inherited."""
    code = getattr(inspect.unwrap(vars(owner).get(function, object)), "__code__", None)
    return set() if code is None else _names(code)


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def uses(owner: Any, names: str, function: str = "forward") -> bool:
    return looked_up(owner, function) >= set(names.split())


def uses_just(owner: Any, names: str, function: str = "forward") -> bool:
    """For a function that is replaced whole. One more name, or one less, would mean other maths."""
    return looked_up(owner, function) - {"torch", "F", "to", "float", "float32", "dtype", "shape"} == set(names.split())


def source_of(kind: type) -> ModuleType:
    return sys.modules[kind.__module__]


def parameters_of(kind: Any) -> list[str]:
    return list(inspect.signature(kind.forward).parameters)[1:]


def by_name(names: list[str], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(names, args, strict=False)) | kwargs


def both_ways_in(kind: Any, enter: Call) -> list[Replacement]:
    """accelerate gives a module a `forward` of its own, and PEFT calls `forward` directly. So `enter` may run twice."""
    return [(kind, way, partial(enter, parameters_of(kind))) for way in ("__call__", "forward")]


def unforeseen(what: str) -> RuntimeError:
    return RuntimeError(f"model: {what}, unlike the layers of transformers {TESTED_VERSION} that can be swapped")
