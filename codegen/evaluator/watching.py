"""Keeps the intermediates that a user has named."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ..errors import CubeloomError, suggest
from ..graph import Family, Kernel, Value
from .tasks import Named, Place


class Intermediate(NamedTuple):
    values: torch.Tensor  # NaN where no task has formed it
    axes: tuple[str, ...]


class Watcher:
    def __init__(self, family: Family, names: Iterable[str]) -> None:
        self.names = {names} if isinstance(names, str) else set(names)
        known = {name for operator in family.operators for step in operator.steps() for name in step.results}
        known |= {name for operator in family.operators for maths in operator.maths for name in maths.names}
        # Of several values with one name, the last counts.
        named = {
            f"{kernel.name}.{kernel.naming[value]}": value
            for kernel in family.kernels
            for value in kernel.values
            if value in kernel.naming
        }
        for name in sorted(self.names - known - named.keys()):
            raise CubeloomError(f"watch: the spec has no intermediate `{name}`{suggest(name, [*known, *named])}")
        self._values = {value: name for name, value in named.items() if name in self.names}
        self._parts: dict[Value, list[tuple[Place, Named]]] = {}
        self.seen: dict[str, Intermediate] = {}

    def observe(self, place: Place, value: Value, found: Named) -> None:
        if value in self._values:
            self._parts.setdefault(value, []).append((place, found))

    def after(self, kernel: Kernel) -> None:
        """Join what a kernel's tasks and steps have formed."""
        for value, parts in self._parts.items():
            points = [walk.axis for walk in kernel.walks if all(walk.axis in place.points for place, _ in parts)]
            indices: list[list[int | slice]]
            indices = [[*(place.points[axis] for axis in points), *_slices(place, found)] for place, found in parts]
            ends = ([each + 1 if isinstance(each, int) else each.stop for each in index] for index in indices)
            whole = torch.full([max(sizes) for sizes in zip(*ends, strict=True)], math.nan, dtype=torch.float64)
            for index, (_, found) in zip(indices, parts, strict=True):
                whole[tuple(index)] = found.tensor.detach().double()
            self.seen[self._values[value]] = Intermediate(whole, tuple(a.name for a in (*points, *parts[0][1].axes)))
        self._parts = {}


def _slices(place: Place, found: Named) -> list[slice]:
    spans = (
        range(size) if axis.links else place.span(axis)
        for axis, size in zip(found.axes, found.tensor.shape, strict=True)
    )
    return [slice(span.start, span.stop, span.step) for span in spans]
