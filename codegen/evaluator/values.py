"""The value of each operation in one step of one task."""

import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from ..graph import I8, Axis, DType, Param, Value, operand_type, ops
from .tasks import Named, Place

Round = Callable[[torch.Tensor, DType], torch.Tensor]


@dataclass(frozen=True)
class Run:
    """What all tasks of one call of a kernel share."""

    arguments: Mapping[str, Any]  # tensors have the shapes that the kernel sees
    round: Round
    narrowed: Mapping[Value, DType]  # what a schedule rounds
    observe: Callable[[Place, Value, Named], None]
    updated: dict[str, torch.Tensor] = field(default_factory=dict)  # the copies of `InOut` tensors that get the writes

    def target(self, param: Param) -> torch.Tensor:
        return self.updated[param.name] if param.in_place else self.arguments[param.name]  # type: ignore[no-any-return]

    def holds(self, switch: str) -> bool:
        return self.arguments[switch] is not None and self.arguments[switch] is not False


@dataclass(frozen=True)
class Link:
    """The slots that a chain has in one of its links."""

    axis: Axis
    positions: torch.Tensor
    live: torch.Tensor
    listed: bool


def _number(number: float) -> Named:
    return Named(torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float64), ())


def _inside(positions: torch.Tensor, span: range) -> torch.Tensor:
    return (positions >= span.start) & (positions < span.stop)


def _rows(tensor: torch.Tensor, positions: torch.Tensor, live: torch.Tensor) -> torch.Tensor:
    padded = torch.cat([tensor, tensor.new_zeros(1, tensor.shape[1])])
    return padded[positions.long().where(live, len(tensor))]


def saturated(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.nan_to_num(0).clamp(-128, 127).round()


def running_sum(value: Value, tensor: torch.Tensor, dimension: int) -> torch.Tensor:
    tensor = tensor.flip(dimension) if value.reverse else tensor
    if value.exclusive:
        first = torch.zeros_like(tensor.narrow(dimension, 0, 1))
        tensor = torch.cat([first, tensor.narrow(dimension, 0, tensor.shape[dimension] - 1)], dimension)
    tensor = value.op.value(tensor, dimension)
    return tensor.flip(dimension) if value.reverse else tensor


@dataclass
class Step:
    run: Run
    place: Place
    known: dict[Value, Named] = field(default_factory=dict)

    def __call__(self, value: Value) -> Named:
        if value not in self.known:
            tensor, axes = _RULES.get(value.op, _BY_FORM.get(value.op.form, Step._elementwise))(self, value)
            if value in self.run.narrowed:
                tensor = self.run.round(tensor, self.run.narrowed[value])
            self.give(value, Named(tensor, axes))
        return self.known[value]

    def give(self, value: Value, found: Named) -> None:
        self.known[value] = found
        self.run.observe(self.place, value, found)

    def size(self, axis: Axis) -> int:
        return sum(len(link.positions) for link in self.links) if axis.links else len(self.place.span(axis))

    def filled(self, value: Value, axes: tuple[Axis, ...]) -> Named:
        tensor = self(value).along(axes).expand([self.size(axis) for axis in axes])
        return Named(tensor if value.dtype.kind == "index" else tensor.double(), axes)

    def view(self, param: Param, indexed: Axis | None = None) -> Named:
        return self.place.view(param, self.run.arguments[param.name], *filter(None, [indexed]))

    @cached_property
    def links(self) -> list[Link]:
        kernel, found = self.place.kernel, list[Link]()
        assert kernel.chain
        fetched = [value.params for value in kernel.values if value.op is ops.FETCH and kernel.chain in value.axes]
        for number, axis in enumerate(kernel.chain.links):
            span, picks = self.place.span(axis), kernel.windows[axis].picks if axis in kernel.windows else None
            listed = bool(picks and self.run.holds(picks.param.name))
            positions = self.view(picks.param).tensor if picks and listed else torch.arange(span.start, span.stop)
            if not span or not all(self.run.holds(params[number].name) for params in fetched):
                positions = positions[:0]
            if kernel.chain in kernel.limits:
                positions = positions[: kernel.limits[kernel.chain] - sum(len(link.positions) for link in found)]
            found.append(Link(axis, positions, _inside(positions, span), listed))
        return found

    def lead_in(self, param: Param) -> torch.Tensor | None:
        """The rows before the sequence that this task's taps reach, if a tensor has them."""
        place, tensor = self.place, self.run.arguments[param.name]
        assert (slide := place.kernel.slide)
        span, sequence = place.span(slide.axis), place.points[place.kernel.tasks[0].axis]
        if tensor is None or sequence >= len(tensor):
            return None
        spare = tensor.shape[1] - (place.sizes.of(slide.taps) - 1) * span.step
        return tensor[sequence, spare + span.start :: span.step] if spare >= 0 else None

    def folded(self, value: Value) -> torch.Tensor:
        """With the rows before the sequence."""
        terms = self.filled(value.args[0], (value.axis, *value.axes)).tensor
        shifted = (torch.nn.functional.pad(rows, (0, 0, tap, len(terms) - 1 - tap)) for tap, rows in enumerate(terms))
        return torch.stack(list(shifted)).sum(0)

    def _elementwise(self, value: Value) -> Named:
        operands = [self(operand).along(value.axes) for operand in value.args]
        dtype = torch.int64 if value.exact else torch.float64
        result = value.op.value(*(each if each.dtype == torch.bool else each.to(dtype) for each in operands))
        if value.rounding == I8:
            return Named(saturated(result).long(), value.axes)
        return Named(self.run.round(result, value.rounding) if value.rounding else result, value.axes)

    def _switch(self, value: Value) -> Named:
        arm = value.args[not all(self.run.holds(name) for name, _ in value.when)]
        return self.filled(arm, value.axes) if value.axes else self(arm)

    def _reduction(self, value: Value) -> Named:
        tensor, axes = self(value.args[0])
        dimension, rest = axes.index(value.axis), tuple(axis for axis in axes if axis != value.axis)
        if not tensor.shape[dimension]:
            return Named(tensor.sum(dimension) + value.op.identity, rest)
        return Named(value.op.value(tensor, dimension), rest)

    def _dot(self, value: Value) -> Named:
        operands = [self(operand) for operand in value.args]
        letters = dict(zip((value.axis, *value.axes), string.ascii_letters, strict=False))
        shapes = (*(each.axes for each in operands), value.axes)
        left, right, result = ("".join(map(letters.__getitem__, axes)) for axes in shapes)
        rounded = (self.run.round(each.tensor, operand_type(value)).double() for each in operands)
        product = torch.einsum(f"{left},{right}->{result}", *rounded)
        return Named(product if value.dtype.kind == "float" else product.long(), value.axes)

    def _scan(self, value: Value) -> Named:
        tensor, axes = self(value.args[0])
        return Named(running_sum(value, tensor, axes.index(value.axis)), axes)

    def _position(self, value: Value) -> Named:
        if not value.axes:
            return _number(self.place.points[value.axis])
        span = self.place.span(value.axis)
        return Named(torch.arange(span.start, max(span.stop, span.start), span.step, dtype=torch.float64), value.axes)

    def _tensor(self, value: Value) -> Named:
        tensor, axes = self.view(value.param)
        lacking = [each for axis, size in zip(axes, tensor.shape, strict=True) for each in (self.size(axis) - size, 0)]
        return Named(torch.nn.functional.pad(tensor, lacking[::-1]) if any(lacking) else tensor, axes)

    def _rename(self, value: Value) -> Named:
        tensor, axes = self(value.args[0])
        return Named(tensor, tuple(value.renaming.get(axis, axis) for axis in axes))

    def _within(self, value: Value) -> Named:
        index = self(value.args[0])
        return Named(_inside(index.tensor, self.place.span(value.axis)), index.axes)

    def _gather(self, value: Value) -> Named:
        (live,), slots = value.args, value.axes[:-1]
        rows = self.view(value.param, live.axis).tensor
        if live.axis == value.param.axes[-1]:
            columns = self(live.args[0]).tensor.long().where(self(live).tensor, rows.shape[-1])
            return Named(torch.nn.functional.pad(rows, (0, 1))[..., columns], value.axes)
        return Named(_rows(rows, self(live.args[0]).along(slots), self(live).along(slots)), value.axes)

    def elements(self, param: Param, at: Sequence[Value]) -> tuple[torch.Tensor, torch.Tensor]:
        """Where the elements of an indexed access lie in the flattened tensor, and which of them are in range."""
        axes, tests = self.place.kernel.indexed_lanes(param, at), {each.axis: each for each in at}
        whole = self.run.arguments[param.name]
        numbers, own = self.place.view(param, torch.arange(whole.numel()).view(whole.shape), *tests)
        shape = [self.size(axis) for axis in axes]
        positions, live = [], torch.ones(shape, dtype=torch.bool)
        for axis, size in zip(own, numbers.shape, strict=True):
            test = tests.get(axis)
            index = self(test.args[0]) if test else Named(torch.arange(self.size(axis)), (axis,))
            live = live & (self(test).along(axes) if test else index.along(axes) < size)
            positions.append(index.along(axes))
        if not numbers.numel():
            return torch.zeros(shape, dtype=torch.int64), live
        return numbers[tuple(each.where(live, 0).long() for each in positions)].expand(shape), live

    def _lookup(self, value: Value) -> Named:
        (numbers, live), whole = self.elements(value.param, value.args), self.run.arguments[value.param.name].flatten()
        padded = torch.cat([whole, whole.new_full((1,), value.dtype.blank)])
        return Named(padded[numbers.where(live, len(whole))], value.axes)

    def _visited(self, value: Value) -> Named:
        return Named(torch.cat([link.live for link in self.links]), value.axes)

    def _fetch(self, value: Value) -> Named:
        if not value.axes[0].links:
            return self._tensor(value)
        pairs = ((param, link) for param, link in zip(value.params, self.links, strict=True) if len(link.positions))
        parts = [_rows(self.view(param, link.axis).tensor, link.positions, link.live) for param, link in pairs]
        return Named(torch.cat([torch.zeros(0, self.size(value.axes[1]), dtype=torch.float64), *parts]), value.axes)

    def _unfold(self, value: Value) -> Named:
        rows, taps = self(value.args[0]).tensor, self.size(value.axes[0])
        before = self.lead_in(value.param) if value.params else None
        extended = torch.cat([rows.new_zeros(taps - 1, rows.shape[1]) if before is None else before, rows])
        return Named(torch.stack([extended[tap : tap + len(rows)] for tap in range(taps)]), value.axes)


_BY_FORM: dict[ops.Form, Callable[[Step, Value], Named]] = {
    ops.Form.REDUCTION: Step._reduction,
    ops.Form.SCAN: Step._scan,
}
_RULES: dict[ops.Op, Callable[[Step, Value], Named]] = {
    ops.CONSTANT: lambda step, value: _number(value.number),
    ops.EXTENT: lambda step, value: _number(step.place.sizes.of(value.axis)),
    ops.LENGTH: lambda step, value: _number(step.place.stretch(value.axis).length),
    ops.FIRST: lambda step, value: _number(step.place.span(value.axis).start),
    ops.LAST: lambda step, value: _number(step.place.span(value.axis).stop - 1),
    ops.SCALAR: lambda step, value: _number(step.run.arguments[value.param.name]),
    ops.FOLD: lambda step, value: Named(step.folded(value)[step.size(value.axis) - 1 :], value.axes),
    ops.POSITION: Step._position,
    ops.TENSOR: Step._tensor,
    ops.SWITCH: Step._switch,
    ops.DOT: Step._dot,
    ops.RENAME: Step._rename,
    ops.WITHIN: Step._within,
    ops.GATHER: Step._gather,
    ops.LOOKUP: Step._lookup,
    ops.VISITED: Step._visited,
    ops.FETCH: Step._fetch,
    ops.UNFOLD: Step._unfold,
}
