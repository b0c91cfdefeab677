"""What an operator computes on the host: its kernels' arguments, its tests, its defaults and what it returns."""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields
from typing import Any

from ..dtypes import DType
from .axes import Axis


@dataclass(frozen=True)
class Term:
    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def parts(self) -> Iterator["Term"]:
        """Itself, and all that it is made of."""
        yield self
        for value in (getattr(self, each.name) for each in fields(self)):
            for part in value if isinstance(value, tuple) else (value,):
                yield from part.parts() if isinstance(part, Term) else ()

    def names(self) -> list[str]:
        return [part.name for part in self.parts() if isinstance(part, Name | Given)]


@dataclass(frozen=True)
class Name(Term):
    """A parameter, or a tensor that a step has made."""

    name: str


@dataclass(frozen=True)
class Literal(Term):
    value: bool | int | float | str | None


@dataclass(frozen=True)
class SizeOf(Term):
    axis: Axis


@dataclass(frozen=True)
class TypeOf(Term):
    """A concrete type, or what the call has bound a variable to."""

    dtype: DType


@dataclass(frozen=True)
class Given(Term):
    """Whether an optional value is there."""

    name: str


@dataclass(frozen=True)
class Needs(Term):
    """In a backward: whether an input requires its gradient."""

    name: str


@dataclass(frozen=True)
class Fits(Term):
    """Whether a kernel would run as warp groups, on the call's device and at its sizes."""

    kernel: str


@dataclass(frozen=True)
class Binary(Term):
    """Arithmetic or a comparison, as in Python."""

    sign: str
    left: Term
    right: Term


@dataclass(frozen=True)
class Not(Term):
    test: Term


@dataclass(frozen=True)
class All(Term):
    tests: tuple[Term, ...]


@dataclass(frozen=True)
class Some(Term):
    tests: tuple[Term, ...]


@dataclass(frozen=True)
class Select(Term):
    test: Term
    chosen: Term
    otherwise: Term


@dataclass(frozen=True)
class Several(Term):
    """A tuple of results."""

    items: tuple[Term, ...]


_SIGNS: dict[str, Callable[[Any, Any], int | float]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
NONE = Literal(None)
Guard = tuple[Term, ...]  # tests that must all hold


def opposite(test: Term) -> Term:
    match test:
        case Not(inner):
            return inner
        case All(tests):
            return Some(tuple(map(opposite, tests)))
        case Some(tests):
            return All(tuple(map(opposite, tests)))
    return Not(test)


def holding(test: Term, holds: bool) -> Term:
    return test if holds else opposite(test)


def assuming(guard: Guard, *tests: Term) -> Guard:
    """With more tests. One that joins others by `and` counts as each of them."""
    for test in tests:
        guard = assuming(guard, *test.tests) if isinstance(test, All) else (*guard, test)
    return tuple(dict.fromkeys(guard))


def implies(guard: Guard, test: Term) -> bool:
    """Whether a test is among those that hold, or has one of them among its alternatives."""
    allowed = {*test.tests, test} if isinstance(test, Some) else {test}
    return any(each in allowed or (isinstance(each, Some) and allowed.issuperset(each.tests)) for each in guard)


def decided(term: Term, extents: Mapping[str, int]) -> int | float | None:
    """Its value, if these sizes alone give it."""
    match term:
        case Literal(int() | float() as number):
            return number
        case SizeOf(axis):
            return extents.get(axis.extent)
        case Binary(sign, left, right) if sign in _SIGNS:
            sides = decided(left, extents), decided(right, extents)
            return None if None in sides else _SIGNS[sign](*sides)
        case Not(test):
            return None if (holds := decided(test, extents)) is None else not holds
        case All(tests) | Some(tests):
            found, settling = {decided(test, extents) for test in tests}, isinstance(term, Some)
            return settling if settling in found else None if None in found else not settling
    return None


def joined(guard: Guard) -> Term:
    return guard[0] if len(guard) == 1 else All(guard)
