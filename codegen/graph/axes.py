"""Axes: those that are declared with a size, and those derived from them."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from ..errors import Location

Terms = tuple[tuple["Axis", ...], ...]  # a size, as a sum of products of declared axes


@dataclass(frozen=True)
class Axis:
    name: str
    extent: str  # the name of its size, in variants and messages
    dynamic: bool  # a run-time size; otherwise kernels are compiled for each value
    at_most: int
    typical: int  # the size at which variants are tuned and timed
    where: Location
    at_least: int = 1
    rank: tuple[int, int] | None = None  # the least and most dimensions that it stands for in a caller's tensor
    per_launch: int | None = None  # how many tensors of a list one launch takes
    origin: "Axis | None" = field(default=None, compare=False)  # of a twin
    factors: "tuple[Axis, ...] | None" = field(default=None, compare=False)  # of a product
    parts: tuple[tuple[str, tuple["Axis", ...]], ...] = field(default=(), compare=False)  # each with its factors
    ragged: "Axis | None" = field(default=None, compare=False)  # the sequences, of which each has a length of its own
    page: "Axis | None" = field(default=None, compare=False)  # the rows of a page, if a caller may pass it in pages
    links: tuple["Axis", ...] = field(default=(), compare=False)  # of a chain
    cut: "tuple[Axis, Axis] | None" = field(default=None, compare=False)  # of a ragged axis, and the rows of a piece
    choices: tuple[int, ...] = field(default=(), compare=False)  # if it has only these sizes
    spare: tuple["Axis", ...] = field(default=(), compare=False)  # its size is the cores for each element of these

    @property
    def original(self) -> "Axis":
        """The same for an axis and all of its twins."""
        return self.origin or self

    @property
    def leader(self) -> "Axis":
        """The axis whose blocks it has. The twin of a dynamic axis spans the block of its origin."""
        return self.original if self.dynamic else self

    @property
    def terms(self) -> Terms:
        if self.origin:
            return self.origin.terms
        if self.links:
            return tuple(term for link in self.links for term in link.terms)
        if self.parts:
            return tuple(term for _, factors in self.parts for term in multiplied(factors))
        return ((self,),) if self.factors is None else multiplied(self.factors)

    def size(self, extents: Mapping[str, int]) -> int:
        if self.cut:
            return -(-self.cut[0].size(extents) // self.cut[1].size(extents))
        return _evaluate(self.terms, lambda axis: extents[axis.extent])

    def part_start(self, name: str) -> Terms:
        before = self.parts[: [part for part, _ in self.parts].index(name)]
        return tuple(term for _, factors in before for term in multiplied(factors))


def multiplied(axes: Iterable[Axis]) -> Terms:
    terms: Terms = ((),)
    for axis in axes:
        terms = tuple(left + right for left in terms for right in axis.terms)
    return terms


def _evaluate(terms: Terms, size: Callable[[Axis], int]) -> int:
    return sum(math.prod(map(size, term)) for term in terms)


def derive(name: str, where: Location, terms: Terms) -> Axis:
    """An axis whose size follows from others'. The caller adds what it is made of."""
    return Axis(
        name=name,
        extent=f"{name}_size",
        dynamic=any(axis.dynamic for term in terms for axis in term),
        at_most=_evaluate(terms, lambda axis: axis.at_most),
        typical=_evaluate(terms, lambda axis: axis.typical),
        where=where,
    )


def elements(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """Axes with products and twins undone. Two shapes for which this is equal are views of the same elements."""
    result: list[Axis] = []
    for axis in axes:
        inner = (axis.origin,) if axis.origin else axis.factors
        result += [axis] if inner is None else elements(inner)
    return tuple(result)


def first_ragged(axes: Iterable[Axis]) -> Axis | None:
    """The axis along which a tensor's sequences are packed. Any later ragged axis counts from its sequence's start."""
    return next((axis.original for axis in axes if axis.ragged), None)


UNIT = Axis("1", "1", False, 1, 1, Location("", 1, 1), factors=())
