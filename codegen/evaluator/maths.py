"""Evaluates plain maths as the spec has written it, with nothing derived. Autograd gives its gradients."""

import math
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..graph import I8, Axis, Maths, Param, Role, Value, cone, ops
from .tasks import Named, Sizes
from .values import running_sum, saturated
from .watching import Intermediate, Watcher


def evaluate_maths(maths: Maths, sizes: Sizes, given: Mapping[str, Any], watcher: Watcher) -> dict[str, torch.Tensor]:
    """Its results, in the shapes that kernels see."""
    axes = (axis for value in cone(maths.results.values()) for axis in (*value.axes, value.axis))
    ragged = [axis for axis in (*axes, *(a for param in maths.results for a in param.axes)) if axis.ragged]
    evaluation = _Evaluation(sizes, given, ragged[0].ragged if ragged else None)
    for name in (name for name in maths.names if name in watcher.names):
        value = maths.names[name]
        tensor = evaluation.stored(value, Param(name, Role.OUT, value.dtype, value.axes, value.where), math.nan)
        watcher.seen[name] = Intermediate(tensor.detach(), tuple(axis.name for axis in value.axes))
    return {param.name: evaluation.stored(value, param, 0) for param, value in maths.results.items()}


@dataclass
class _Evaluation:
    """Sequences have lengths of their own, so a value that has them is formed for each by itself."""

    sizes: Sizes
    given: Mapping[str, Any]
    sequences: Axis | None
    known: dict[tuple[Value, int], Named] = field(default_factory=dict)

    def length(self, axis: Axis, at: int) -> int:
        return self.sizes.stretch(axis, at).length if axis.ragged else self.sizes.of(axis)

    def own(self, axes: tuple[Axis, ...]) -> tuple[Axis, ...]:
        return tuple(axis for axis in axes if axis != self.sequences)

    def view(self, param: Param, tensor: torch.Tensor, at: int) -> torch.Tensor:
        """What belongs to one sequence."""
        packed, index = param.packed_axis, list[Any]()
        for axis in param.axes:
            begin = self.sizes.stretch(axis, at).begin if axis == packed else 0
            row = self.sizes.stretch(packed, at).row if packed else at
            index.append(row if axis == self.sequences else slice(begin, begin + self.length(axis, at)))
        return tensor[tuple(index)]

    def stored(self, value: Value, param: Param, fill: float) -> torch.Tensor:
        dtype = torch.int64 if param.dtype.kind == "index" and not fill else torch.float64
        tensor = torch.full(self.sizes.shape(param), fill, dtype=dtype)
        for at in range(self.sizes.of(self.sequences)) if self.sequences in param.axes and self.sequences else [0]:
            self.view(param, tensor, at).copy_(self.get(value, at).along(self.own(param.axes)))
        return tensor

    def get(self, value: Value, at: int) -> Named:
        at = at if self.sequences in value.axes else 0
        if (value, at) not in self.known:
            rule = _RULES.get(value.op, _Evaluation._across if value.over else _Evaluation._elementwise)
            self.known[value, at] = Named(rule(self, value, at), self.own(value.axes))
        return self.known[value, at]

    def _filled(self, value: Value, at: int, axes: tuple[Axis, ...]) -> torch.Tensor:
        return self.get(value, at).along(axes).expand([self.length(axis, at) for axis in axes])

    def _elementwise(self, value: Value, at: int) -> torch.Tensor:
        operands = (self.get(each, at).along(self.own(value.axes)) for each in value.args)
        dtype = torch.int64 if value.exact else torch.float64
        found: torch.Tensor = (saturated if value.rounding == I8 else value.op.value)(
            *(each if each.dtype == torch.bool else each.to(dtype) for each in operands)
        )
        return found.expand([self.length(axis, at) for axis in self.own(value.axes)])

    def _terms(self, value: Value, at: int) -> torch.Tensor:
        """Of a reduction within one sequence, along a last dimension. A product has added them up already."""
        kept, over = tuple(axis for axis in self.own(value.axes) if axis not in value.over), self.own(value.over)
        if value.op is not ops.DOT:
            terms = self._filled(value.args[0], at, kept + over).double()
            return terms.reshape(*terms.shape[: len(kept)], math.prod(terms.shape[len(kept) :]))
        operands, letters = (
            [self.get(each, at) for each in value.args],
            dict(zip(kept + over, string.ascii_letters, strict=False)),
        )
        left, right, result = (
            "".join(map(letters.__getitem__, axes)) for axes in (*(each.axes for each in operands), kept)
        )
        return torch.einsum(f"{left},{right}->{result}", *(each.tensor.double() for each in operands))[..., None]

    def _all_terms(self, value: Value, at: int) -> torch.Tensor:
        if not self.sequences or self.sequences not in value.over:
            return self._terms(value, at)
        shape = [self.length(axis, at) for axis in self.own(value.axes) if axis not in value.over]
        parts = (self._terms(value, each) for each in range(self.sizes.of(self.sequences)))
        return torch.cat([torch.zeros(*shape, 0, dtype=torch.float64), *parts], -1)

    def _across(self, value: Value, at: int) -> torch.Tensor:
        terms = self._all_terms(value, at)
        if value.op in (ops.SOFTMAX, ops.LOGSUMEXP):
            return self._softmax(value, at, terms)
        if value.op is ops.DOT or not terms.shape[-1]:
            return terms.sum(-1) + value.op.identity
        found: torch.Tensor = value.op.value(terms, -1)
        return found

    def _softmax(self, value: Value, at: int, logits: torch.Tensor) -> torch.Tensor:
        """Where every logit is -inf, the weights and their gradients are zeros."""
        empty = (logits == -math.inf).all(-1, keepdim=True)
        total = logits.masked_fill(empty, 0.0).logsumexp(-1, keepdim=True)
        if value.op is ops.LOGSUMEXP:
            return total.masked_fill(empty, -math.inf)[..., 0]
        own = self.own(value.axes)
        kept = tuple(axis for axis in own if axis not in value.over)
        return (
            self._filled(value.args[0], at, own) - Named(total.masked_fill(empty, 0.0)[..., 0], kept).along(own)
        ).exp()

    def _tensor(self, value: Value, at: int) -> torch.Tensor:
        return self.view(value.param, self.given[value.param.name].reshape(self.sizes.shape(value.param)), at)

    def _number(self, value: Value, at: int) -> torch.Tensor:
        if value.op is ops.POSITION:
            return torch.tensor(at) if value.axis == self.sequences else torch.arange(self.length(value.axis, at))
        number = self.given[value.param.name] if value.params else value.number
        number = self.length(value.axis, at) if value.op in (ops.EXTENT, ops.LENGTH) else number
        return torch.tensor(number, dtype=torch.int64 if isinstance(number, int) else torch.float64)

    def _scan(self, value: Value, at: int) -> torch.Tensor:
        own = self.own(value.axes)
        return running_sum(value, self._filled(value.args[0], at, own).double(), own.index(value.axis))

    def _rename(self, value: Value, at: int) -> torch.Tensor:
        return self.get(value.args[0], at).tensor

    def _within(self, value: Value, at: int) -> torch.Tensor:
        index = self._filled(value.args[0], at, self.own(value.axes))
        return (index >= 0) & (index < self.length(value.axis, at))

    def _take(self, value: Value, at: int) -> torch.Tensor:
        (x, index), own = value.args, self.own(value.axes)
        if value.axis == self.sequences:
            table = torch.stack([self.get(x, each).tensor for each in range(self.sizes.of(value.axis))])
            axes = (value.axis, *self.own(x.axes))
        else:
            table, axes = self.get(x, at)
        length, place = table.shape[axes.index(value.axis)], axes.index(value.axis)
        table = torch.cat([table, table.new_zeros(*table.shape[:place], 1, *table.shape[place + 1 :])], place)
        named = self.get(index, at).along(own).long()
        others = {
            axis: Named(torch.arange(size), (axis,)).along(own)
            for axis, size in zip(axes, table.shape, strict=True)
            if axis != value.axis
        }
        found = table[tuple(others.get(axis, named.where((named >= 0) & (named < length), length)) for axis in axes)]
        return found.expand([self.length(axis, at) for axis in own])

    def _part(self, value: Value, at: int) -> torch.Tensor:
        tensor, axes = self.get(value.args[0], at)
        first = sum(math.prod(map(self.sizes.of, term)) for term in value.axis.part_start(value.part))
        size = math.prod(map(self.sizes.of, dict(value.axis.parts)[value.part]))
        return tensor.narrow(axes.index(value.axis), first, size).reshape(
            [self.length(a, at) for a in self.own(value.axes)]
        )

    def _join(self, value: Value, at: int) -> torch.Tensor:
        outer = self.own(value.axes)[:-1]
        parts = (
            self._filled(x, at, outer + own).double() for x, (_, own) in zip(value.args, value.axis.parts, strict=True)
        )
        return torch.cat([x.reshape(*x.shape[: len(outer)], math.prod(x.shape[len(outer) :])) for x in parts], -1)


_RULES: dict[ops.Op, Callable[[_Evaluation, Value, int], torch.Tensor]] = {
    **dict.fromkeys((ops.CONSTANT, ops.SCALAR, ops.EXTENT, ops.LENGTH, ops.POSITION), _Evaluation._number),
    ops.TENSOR: _Evaluation._tensor,
    ops.CUMSUM: _Evaluation._scan,
    ops.RENAME: _Evaluation._rename,
    ops.WITHIN: _Evaluation._within,
    ops.TAKE: _Evaluation._take,
    ops.PART: _Evaluation._part,
    ops.JOIN: _Evaluation._join,
}
