"""Replacements of attributes that several holders share, and let go of in any order."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from inspect import isfunction
from threading import RLock
from typing import Any

# An owner, the name of its function, and what runs in its place. That gets the original as its first argument.
Replacement = tuple[Any, str, Callable[..., Any]]


class Patch:
    """In place for as long as anyone holds it."""

    def __init__(self, replacements: Sequence[Replacement]) -> None:
        self.replacements = replacements
        self.holders: dict[int, Any] = {}  # what each asks for, the latest last
        self._holds = 0  # numbers are keys that the compiler of every torch can trace
        self._undo: list[Callable[[], None]] = []
        self._lock = RLock()  # the garbage collector may let go in the middle of a `hold`

    def hold(self, setting: Any = None) -> Callable[[], None]:
        """Returns the function that lets go."""
        with self._lock:
            self._holds = key = self._holds + 1
            self.holders[key] = setting
            if not self._undo:
                self._undo = [self._replace(*each) for each in self.replacements]
        return partial(self._release, key)

    def _release(self, key: int) -> None:
        with self._lock:
            self.holders.pop(key, None)
            while self._undo and not self.holders:
                self._undo.pop()()

    def _replace(self, owner: Any, name: str, replacement: Callable[..., Any]) -> Callable[[], None]:
        original, inherited = getattr(owner, name), name not in vars(owner)

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            # Another library may have kept this function, or put its own on top.
            return replacement(original, *args, **kwargs) if self.holders else original(*args, **kwargs)

        placed = patched if isfunction(original) else _stand_in(patched, type(original))

        def undo() -> None:
            if vars(owner).get(name) is not placed:
                return
            if inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, placed)
        return undo


def _stand_in(function: Callable[..., Any], kind: type) -> Callable[..., Any]:
    """For a callable object. The `kernels` library unpickles one by calling the type of what has its name."""

    class StandIn:
        def __new__(cls) -> Any:
            return kind()

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

    return object.__new__(StandIn)
