"""Types, and the parameters of kernels and operators."""

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from ..dtypes import DType
from ..errors import Location
from .axes import Axis, first_ragged

# A kernel's switches (`bool` and optional parameters), each with whether it must be set or given.
Condition = tuple[tuple[str, bool], ...]


class Role(Enum):
    SCALAR = "scalar"
    INTEGER = "integer"
    BOOL = "bool"  # kernels are compiled for each value
    SIZE = "size"  # an operator's argument that gives an axis its size
    CHOICE = "choice"  # an operator's integer that has one of a few values
    STARTS = "Starts"  # an operator's argument that says where packed sequences begin, and where the last one ends
    ENDS = "Ends"  # the same without the leading 0
    PAGES = "Pages"  # an operator's table of each sequence's pages
    INPUT = "input"
    OUT = "Out"  # every element is written once
    SUM = "Sum"  # starts at zero and is added to atomically


@dataclass(frozen=True)
class Param:
    name: str
    role: Role
    dtype: DType
    axes: tuple[Axis, ...]  # none if it is no tensor
    where: Location
    listed: bool = False  # a sequence of tensors, one for each position of its first axis
    optional: bool = False
    flat: bool = False  # any shape with as many elements will do
    other_shapes: tuple[tuple[Axis, ...], ...] = ()  # of the same elements
    keyword_only: bool = False
    in_place: bool = False  # an input that is also written
    on_demand: bool = False  # a result that is None unless it is written
    fill: float = 0.0  # what an `Out` holds where no task writes it
    declared: tuple[Axis, ...] = ()  # its axes as they are written, if the kernel takes a product of them apart
    # size, Starts, Ends, Pages: the axis. choice: the numbers. integer: the least and the most. A `bool` that tells
    # padded from packed sequences: the names of the two layouts. A part of a tensor: the whole and the part's name.
    detail: Any = None

    @property
    def is_result(self) -> bool:
        return self.role in (Role.OUT, Role.SUM)

    @property
    def is_switch(self) -> bool:
        """Whether an `if` may test it."""
        return self.optional or self.role is Role.BOOL

    @property
    def is_layout(self) -> bool:
        return self.role is Role.BOOL and self.detail is not None

    @property
    def describes_axis(self) -> bool:
        """Whether kernels get it along with a ragged axis, and not as an argument."""
        return self.role in (Role.STARTS, Role.ENDS, Role.PAGES)

    @property
    def packed_axis(self) -> Axis | None:
        return first_ragged(self.axes)

    @property
    def whole(self) -> "Param":
        return self.detail[0] if self.part_name else self

    @property
    def part_name(self) -> str | None:
        return self.detail[1] if self.detail and self.role in (Role.INPUT, Role.OUT, Role.SUM) else None

    def part(self, name: str) -> "Param":
        """A view in which the axis that has parts gives way to the axes of one of them."""
        axes = (each for axis in self.axes for each in dict(axis.parts).get(name, [axis]))
        return replace(self, axes=tuple(axes), detail=(self, name))
