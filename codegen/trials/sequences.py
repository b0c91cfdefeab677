"""Packed and paged calls. Each sequence is drawn and prepared as a padded batch of one, and then they are joined."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.functional import pad

from ..graph import Axis, Operator, Param, Role, elements, first_ragged
from .cases import Case, Inputs, Prepare, draw_arguments, make_cotangents

SEQUENCES = 4
PACKED, PAGED, BOTH = "packed", "paged", "packed and paged"


def _described(operator: Operator, *roles: Role) -> dict[Axis, Param]:
    return {param.detail: param for param in operator.params if param.role in roles}


def forms(operator: Operator) -> list[str]:
    """The ways other than padded in which it takes its sequences."""
    if not _described(operator, Role.STARTS, Role.ENDS):
        return []
    packs = operator.packs_by_bounds or any(param.is_layout for param in operator.params)
    pages = bool(_described(operator, Role.PAGES))
    possible = {PACKED: packs, PAGED: pages and not operator.packs_by_bounds, BOTH: packs and pages}
    return [form for form, taken in possible.items() if taken]


def _lengths(total: int, count: int, piece: int, leading: bool) -> list[int]:
    """Uneven, with the second empty. The third starts at an odd place, and is longer than a piece if there is room.

    Along all but the leading axis the last is empty too, as when a query has no keys.
    """
    last = int(leading and total > 2)
    first = min(total // 3 | 1, total - last)
    if total - last - 1 > piece > 0:
        first = min(first, total - last - piece - 1)
    lengths = [first, 0, total - first - last, last, *[0] * (count - SEQUENCES)]
    return [*lengths[: count - 1], sum(lengths[count - 1 :])]


def _dimensions(param: Param, tensor: torch.Tensor) -> Iterable[tuple[int, Axis]]:
    axes = param.axes[param.listed :]
    for position, axis in enumerate(axes):
        after_several = any(each.rank for each in axes[: position + 1])
        yield position + (tensor.dim() - len(axes)) * after_several, axis


@dataclass
class _Batch:
    operator: Operator
    form: str
    sequence: Axis
    cases: list[Case]  # one for each sequence

    def __post_init__(self) -> None:
        self.tables: dict[Axis, torch.Tensor] = {}
        for axis in _described(self.operator, Role.PAGES) if self.form != PACKED else ():
            each = max(-(-max(self.lengths(axis)) // self.page(axis)), 1)
            self.tables[axis] = torch.randperm(len(self.cases) * each, dtype=torch.int32).view(-1, each)

    def lengths(self, axis: Axis) -> list[int]:
        return [axis.size(case.extents) for case in self.cases]

    def page(self, axis: Axis) -> int:
        assert axis.page
        return axis.page.size(self.cases[0].extents)

    def has_sequences(self, param: Param) -> bool:
        return any(elements([axis])[:1] == (self.sequence,) for axis in param.axes)

    def joined(self, param: Param, parts: Sequence[Any]) -> Any:
        if isinstance(parts[0], list):
            return [self.joined(param, each) for each in zip(*parts, strict=True)]
        dimensions, leading = list(_dimensions(param, parts[0])), first_ragged(param.axes)
        batch = next(dim for dim, axis in dimensions if elements([axis])[:1] == (self.sequence,))
        if not leading:
            return torch.cat(list(parts), batch)
        (along, _), *later = ((dim, axis) for dim, axis in dimensions if axis.ragged)
        for dim, axis in later:
            room = (max if self.form == PAGED and axis not in self.tables else sum)(self.lengths(axis))
            room = self.tables[axis].shape[1] * self.page(axis) if axis in self.tables else room
            parts = [_resized(part, dim, room) for part in parts]
        if (table := self.tables.get(leading)) is not None:
            rows = torch.cat([_resized(part, along, table.shape[1] * self.page(leading)) for part in parts], batch)
            return rows.unflatten(1, (table.shape[1], -1)).flatten(0, 1)[table.flatten().argsort()]
        if self.form == PAGED:
            return torch.cat(list(parts), batch)
        packed = torch.cat([p.narrow(along, 0, n) for p, n in zip(parts, self.lengths(leading), strict=True)], along)
        return packed if self.operator.packs_by_bounds else packed.squeeze(batch)

    def descriptions(self, device: str) -> Inputs:
        """The layout, the bounds and the tables."""
        given: Inputs = {p.name: p.detail[self.form != PAGED] for p in self.operator.params if p.is_layout}
        for axis, param in _described(self.operator, Role.STARTS, Role.ENDS).items():
            if self.form != PAGED or axis in self.tables:
                ends = torch.tensor(self.lengths(axis), device=device).cumsum(0).int()
                given[param.name] = pad(ends, (int(param.role is Role.STARTS), 0))
        pages = _described(self.operator, Role.PAGES)
        return given | {pages[axis].name: table.to(device) for axis, table in self.tables.items()}


def _resized(tensor: torch.Tensor, dim: int, size: int) -> torch.Tensor:
    """Rows repeat, so that one which is read by mistake is not zero."""
    return tensor.index_select(dim, torch.arange(size, device=tensor.device) % tensor.shape[dim])


def _batch(operator: Operator, case: Case, form: str) -> _Batch:
    bounded, paged = _described(operator, Role.STARTS, Role.ENDS), _described(operator, Role.PAGES)
    sequence = next(iter(bounded)).ragged
    assert sequence
    count = sequence.size(case.extents)
    count = min(max(count, SEQUENCES), sequence.at_most) if sequence.dynamic else count
    cuts = [call.kernel.cut.cut for call in operator.calls("ascend") if call.kernel.cut]
    pieces = {cut[0]: cut[1].size(case.extents) for cut in cuts if cut}
    lengths = {
        axis.extent: _lengths(axis.size(case.extents), count, pieces.get(axis, 0), position == 0)
        for position, axis in enumerate(bounded)
        if form != PAGED or axis in paged
    }
    extents = [{sequence.extent: 1} | {name: each[n] for name, each in lengths.items()} for n in range(count)]
    cases = [replace(case, extents={**case.extents, **each}, seed=n + 1) for n, each in enumerate(extents)]
    torch.manual_seed(0)
    return _Batch(operator, form, sequence, cases)


def uneven_call(
    operator: Operator,
    case: Case,
    form: str,
    device: str,
    spread: dict[str, float] | None,
    prepare: Prepare | None,
) -> tuple[Inputs, list[torch.Tensor]]:
    """The arguments and the gradients of the results."""
    batch, params = _batch(operator, case, form), {param.name: param for param in operator.params}
    ragged = [axis.extent for axis in _described(operator, Role.STARTS, Role.ENDS)]
    # An empty sequence is prepared with one position, which is then left out.
    cases = [replace(c, extents={**c.extents, **{name: c.extents[name] or 1 for name in ragged}}) for c in batch.cases]
    calls = [draw_arguments(operator, each, device, True, spread, bool(prepare)) for each in cases]
    shared = {name: value for name, value in calls[0].items() if not batch.has_sequences(params[name])}
    if prepare:
        with torch.no_grad():
            calls = [prepare(call | shared, case.everything) for call in calls]
    inputs = {
        name: batch.joined(params[name], [call[name] for call in calls])
        if value is not None and batch.has_sequences(params[name])
        else value
        for name, value in calls[max(range(len(cases)), key=lambda n: cases[n].extents[ragged[0]])].items()
    }
    drawn = zip(*(make_cotangents(operator, each, device, checking=True) for each in cases), strict=True)
    results = [operator.types[name] for name in operator.cotangents]
    cotangents = [
        batch.joined(result, parts) if batch.has_sequences(result) else parts[0]
        for result, parts in zip(results, drawn, strict=True)
    ]
    return inputs | batch.descriptions(device), cotangents
