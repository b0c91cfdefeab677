"""Where a task stands, and what it sees of a tensor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from ...templates.runtime.arguments import Packing
from ..graph import UNIT, Axis, Kernel, Param


class Named(NamedTuple):
    tensor: torch.Tensor
    axes: tuple[Axis, ...]

    def along(self, axes: Sequence[Axis]) -> torch.Tensor:
        """Such that it broadcasts against a tensor with these axes."""
        ordered = self.tensor.permute([self.axes.index(axis) for axis in axes if axis in self.axes])
        return ordered[tuple(slice(None) if axis in self.axes else None for axis in axes)]


class Stretch(NamedTuple):
    """Where a sequence lies along a ragged axis."""

    row: int
    begin: int
    length: int


@dataclass(frozen=True)
class Sizes:
    """Of one call, as `bind` has found them."""

    bound: Mapping[str, Any]

    def of(self, axis: Axis) -> int:
        return sum(math.prod(self.bound.get(each.extent, each.at_least) for each in term) for term in axis.terms)

    def packing(self, axis: Axis) -> Packing:
        packing: Packing = self.bound.get(f"{axis.extent}_packing", Packing())
        return packing

    def shape(self, param: Param) -> list[int]:
        """As kernels see it: packed sequences are one row of a batch."""
        packed = param.packed_axis
        return [self.packing(packed).rows if packed and axis == packed.ragged else self.of(axis) for axis in param.axes]

    def stretch(self, axis: Axis, sequence: int) -> Stretch:
        packing, extent = self.packing(axis), self.of(axis)
        if axis.cut:
            (row, begin, length), rows = self.stretch(axis.cut[0], sequence), self.of(axis.cut[1])
            counted = int(packing.ends[sequence - 1]) if packing.ends is not None and sequence else 0
            first = begin // rows + sequence if packing.packed and packing.ends is None else counted
            return Stretch(row, first, -(-length // rows))
        if packing.ends is None:
            return Stretch(sequence, 0, extent)
        before, end = int(packing.ends[sequence - 1]) if sequence else 0, int(packing.ends[sequence])
        if packing.table is not None:
            return Stretch(sequence, 0, confined(end - before, 0, extent))
        begin = confined(before, 0, extent)
        return Stretch(0, begin, confined(end, begin, extent) - begin)


def confined(number: int, least: int, most: int) -> int:
    return min(max(number, least), most)


@dataclass(frozen=True)
class Place:
    kernel: Kernel
    sizes: Sizes
    points: Mapping[Axis, int] = field(default_factory=dict)  # along the axes that are walked one element at a time
    windows: Mapping[Axis, range] = field(default_factory=dict)

    def at(self, axis: Axis, position: int) -> "Place":
        return replace(self, points={**self.points, axis: position})

    def narrowed(self, axis: Axis, positions: range) -> "Place":
        return replace(self, windows={**self.windows, axis: positions})

    def stretch(self, axis: Axis) -> Stretch:
        if not axis.ragged:
            return Stretch(0, 0, self.sizes.of(axis))
        return self.sizes.stretch(axis.original, self.points[axis.ragged])

    def span(self, axis: Axis) -> range:
        """The positions that are at hand."""
        if (slide := self.kernel.slide) and slide.step and axis == slide.axis:
            return range(self.points[slide.step], self.stretch(axis).length, self.sizes.of(slide.step))
        return self.windows[axis.leader] if axis.leader in self.windows else range(self.stretch(axis).length)

    def view(self, param: Param, tensor: torch.Tensor, *indexed: Axis) -> Named:
        """A sequence's last piece may lack rows here. Along the `indexed` axes, it has all of the sequence."""
        packed, rows = param.packed_axis, self.kernel.rows_of(param)
        axes: list[Axis] = []
        for axis in param.whole.axes:
            dimension, begin = len(axes), self.stretch(axis).begin if axis.original == packed else 0
            if axis == UNIT or (axis in self.points and axis not in indexed):
                position = self.stretch(packed).row if packed and axis == packed.ragged else self.points.get(axis, 0)
                tensor = tensor.select(dimension, begin + position)
                continue
            if param.part_name in dict(axis.parts):
                factors = dict(axis.parts)[param.part_name]
                first = sum(math.prod(map(self.sizes.of, term)) for term in axis.part_start(param.part_name))
                shape = [self.sizes.of(each) for each in factors]
                tensor = tensor.narrow(dimension, first, math.prod(shape))
                tensor = tensor.unflatten(dimension, shape) if factors else tensor.squeeze(dimension)
                for factor in factors:
                    tensor = self._taken(tensor, len(axes), factor)
                    axes += [factor] * (factor not in self.points)
                continue
            span = range(self.stretch(axis).length) if axis in indexed or axis in rows else self.span(axis)
            if axis in rows and axis not in indexed and self.kernel.cut:
                size = self.sizes.of(rows[axis])
                span = span[self.points[self.kernel.cut] * size :][:size]
            tensor = tensor[(slice(None),) * dimension + (slice(begin + span.start, begin + span.stop, span.step),)]
            axes.append(axis if axis in indexed else rows.get(axis, axis))
        return Named(tensor, tuple(axes))

    def _taken(self, tensor: torch.Tensor, dimension: int, axis: Axis) -> torch.Tensor:
        if axis in self.points:
            return tensor.select(dimension, self.points[axis])
        return tensor.narrow(dimension, self.span(axis).start, len(self.span(axis)))
