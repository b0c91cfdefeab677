"""What an operator computes on the host: its kernels' arguments, its tests, its defaults and what it returns."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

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


def joined(guard: Guard) -> Term:
    return guard[0] if len(guard) == 1 else All(guard)
