"""What `bind` in `templates/runtime/arguments.py` checks a call against, as the arguments of its classes."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..graph import Axis, DType, Family, Operator, Param, Role, Terms, first_ragged


@dataclass(frozen=True)
class Declaration:
    kind: str  # the class
    arguments: tuple[Any, ...]
    options: Mapping[str, Any] = field(default_factory=dict)  # those that are empty or false are left out
    dtype: DType | None = None  # of a tensor: it follows the other arguments


def _declare(kind: str, *arguments: Any, dtype: DType | None = None, **options: Any) -> Declaration:
    return Declaration(kind, arguments, {name: value for name, value in options.items() if value}, dtype)


def spelled(terms: Terms, prefix: str = "") -> str:
    """A size as messages name it, such that it may stand in a product."""
    summands = [
        " * ".join([str(count)] * (count > 1 or not term) + [prefix + axis.extent for axis in term])
        for term, count in Counter(terms).items()
    ]
    return summands[0] if len(summands) == 1 else f"({' + '.join(summands)})"


def _label(axis: Axis) -> str:
    return spelled(axis.terms).strip("()")


def extents(family: Family) -> dict[str, Declaration]:
    table, operators = {}, family.operators + family.internal
    for axis in family.axes:
        table[axis.extent] = _declare(
            "Extent",
            axis.at_least,
            axis.at_most,
            rank=axis.rank,
            ragged=axis.ragged and axis.ragged.extent,
            page=axis.page and axis.page.extent,
            cut=axis.cut and tuple(each.extent for each in axis.cut),
            choices=axis.choices,
        )
    params = [param for operator in operators for param in operator.params]
    for axis in (axis for param in params for axes in (param.axes, *param.other_shapes) for axis in axes):
        terms = tuple(tuple(factor.extent for factor in term) for term in axis.terms)
        table.setdefault(_label(axis), _declare("Extent", terms=terms))
    if any(operator.packs_by_bounds for operator in operators):
        table.setdefault("1", _declare("Extent", terms=((),)))
    return table


def declarations(family: Family, operator: Operator) -> dict[str, Declaration]:
    """Of the arguments that give sizes, in the order in which they are checked."""
    shaping = [param for param in operator.params if param.axes or param.role is Role.SIZE or param.is_layout]
    # How a ragged tensor is read depends on the layout and the pages, and whether its bounds count depends on it.
    shaping.sort(
        key=lambda p: (not p.is_layout, p.role is not Role.PAGES, not first_ragged(p.axes), not p.describes_axis)
    )
    shaping.sort(key=lambda param: not (operator.packs_by_bounds and param.describes_axis))
    return {param.name: _declaration(family, operator, param) for param in shaping}


def _declaration(family: Family, operator: Operator, param: Param) -> Declaration:
    if param.is_layout:
        return _declare("Layout", param.name)
    if param.role in (Role.SIZE, Role.PAGES):
        return _declare("Size" if param.role is Role.SIZE else "Pages", param.name, param.detail.extent)
    if param.describes_axis:
        shown = (operator.types[name] for name in (*operator.results, *(each.name for each in operator.params)))
        slides = any(call.kernel.slide for call in operator.calls())
        return _declare(
            "Bounds",
            param.name,
            param.detail.extent,
            param.role is Role.STARTS,
            packs=operator.packs_by_bounds,
            read=not operator.internal and any(axis.cut for each in shown for axis in each.axes),
            cover=slides or any(axis.cut and axis.cut[0] == param.detail for axis in family.axes),
        )
    shapes = tuple(tuple(map(_label, axes[param.listed :])) for axes in (param.axes, *param.other_shapes))
    length = param.listed and param.axes[0].extent
    return _declare(
        "Tensor", param.name, shapes, dtype=param.dtype, length=length, optional=param.optional, flat=param.flat
    )
