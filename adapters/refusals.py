"""What an adapter does with an argument that no operator honours."""

from collections.abc import Mapping
from typing import Any


def demand(name: str, given: Any, *supported: Any, advice: str = "") -> None:
    """Raises unless the argument has one of the values that are supported."""
    if not any(given is each or (isinstance(given, int | float | str) and given == each) for each in supported):
        shown = repr(given) if isinstance(given, int | float | str) else f"a {type(given).__name__}"
        choices = " or ".join(map(repr, supported))
        raise NotImplementedError(f"{name}: only {choices} is supported, and this is {shown}. {advice}".strip())


def refuse_unknown(function: str, rest: Mapping[str, Any]) -> None:
    """For a library that takes `**kwargs`, and would ignore a misspelt option."""
    if rest:
        raise TypeError(f"{function}() got an unexpected keyword argument {next(iter(rest))!r}")
