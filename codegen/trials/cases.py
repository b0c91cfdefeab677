"""Sizes, random inputs and calls with which operators and kernels are tried."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from ..graph import BYTES, FULL_NAMES, I8, Axis, DType, Family, Kernel, Operator, Param, Role, Variant

SCALAR = 0.125  # passed for every number that has no default
COUNTS = 8  # integers that index nothing are below this
Inputs = dict[str, Any]
Prepare = Callable[[Inputs, bool], Inputs]  # makes random arguments fit together


@dataclass(frozen=True)
class Case:
    """The sizes of one call, and the dtype variables that are not at their first choice."""

    extents: Mapping[str, int]
    dtypes: Mapping[str, str] = field(default_factory=dict)
    everything: bool = False  # give every optional tensor and turn every switch on
    seed: int = 0

    def choice(self, dtype: DType) -> str:
        return self.dtypes.get(dtype.name, dtype.choices[0])

    def torch_type(self, dtype: DType) -> torch.dtype:
        chosen: torch.dtype = getattr(torch, FULL_NAMES[self.choice(dtype)])
        return chosen


def alike(family: Family, case: Case) -> Case:
    """Dtype variables that the case leaves open follow the working type, if they have its first choice and this one."""
    first, chosen = family.working_type.choices[0], case.choice(family.working_type)
    following = {each.name: chosen for each in family.dtypes if each.choices[0] == first and chosen in each.choices}
    return replace(case, dtypes=following | dict(case.dtypes))


def small_case(family: Family, variant: Variant | None = None, dtypes: Mapping[str, str] | None = None) -> Case:
    return shrunk(family, alike(family, Case(family.typical(variant), dtypes or {})))


def shrunk(family: Family, case: Case) -> Case:
    """The static sizes in full, with just enough tasks to go round a ring on one core."""
    indexed = {kernel.indexed_axis(param) for kernel in family.kernels for param in kernel.params}
    indexed -= {axis for kernel in family.kernels for param in kernel.updated for axis in param.axes}
    indexed |= {picks.axes[0] for kernel in family.kernels for picks in kernel.picks()}
    cuts = [axis.cut for axis in family.axes if axis.cut]  # two pieces, and so fewer of all else
    dynamic = {
        axis.extent: max(min(axis.typical, 3 if cuts else 200 if axis in indexed else 5), axis.at_least)
        for axis in family.axes
        if axis.dynamic and not axis.cut
    }
    dynamic |= {whole.extent: min(rows.size(case.extents) + 5, whole.at_most) for whole, rows in cuts}
    return replace(case, extents={**case.extents, **dynamic})


def odd_shape(family: Family) -> dict[str, int]:
    """Sizes that fill no block, and that for the two longest dynamic axes take more than one."""
    free = [axis for axis in family.axes if not (axis.choices or axis.cut or axis.spare or axis.page)]
    longest = sorted((axis for axis in free if axis.dynamic), key=lambda axis: -axis.typical)[:2]
    wanted = {axis: 2 if axis.dynamic else min(axis.typical, 48) * 3 // 4 | 1 for axis in free}
    wanted |= {axis: size for axis, size in zip(longest, (141, 531), strict=False) if axis.typical > 32}
    return {axis.extent: max(min(size, axis.at_most), axis.at_least) for axis, size in wanted.items()}


def widest_types(family: Family) -> dict[str, str]:
    """The other dtypes that tuned sizes must serve: the last of the working type's size, and the widest of the rest."""
    widest = {dtype.name: max(dtype.choices, key=BYTES.__getitem__) for dtype in family.dtypes}
    choices = family.working_type.choices
    return widest | {family.working_type.name: [each for each in choices if BYTES[each] == BYTES[choices[0]]][-1]}


def make_tensor(
    param: Param, case: Case, device: str, indexed: Axis | None = None, checking: bool = False, spread: float = 1.0
) -> torch.Tensor:
    """For a list, one of its tensors. When `checking`, some indices are out of range."""
    shape, dtype = [], case.torch_type(param.dtype)
    for axis in param.axes[param.listed :]:
        shape += [1] * max(axis.rank[0] - 1 if axis.rank else 0, 0) + [axis.size(case.extents)]
    if param.dtype == I8:
        return torch.randint(-128, 128, shape, dtype=dtype, device=device)
    if param.dtype.kind == "index":
        size = indexed.size(case.extents) if indexed else COUNTS
        margin = size // 16 + 1 if checking else 0
        return torch.randint(-margin, max(size + margin, 1), shape, dtype=dtype, device=device)
    if device == "cpu" and not checking and torch.Size(shape).numel() > 2**24:
        return torch.empty(shape, dtype=dtype)  # only ever sampled for time, which no float's value changes
    return torch.randn(shape, dtype=dtype, device=device).mul_(spread)


def _distinct(like: torch.Tensor, size: int, checking: bool) -> torch.Tensor:
    """Positions for a plain store, no two alike. When `checking`, some are out of range."""
    margin = (size // 16 + 1) * checking
    return (torch.randperm(max(size + 2 * margin, like.numel()))[: like.numel()] - margin).view(like.shape).to(like)


def without_repeats(indices: torch.Tensor) -> torch.Tensor:
    """With -1 wherever a position comes again."""
    ordered, order = indices.flatten().sort(stable=True)
    return indices.flatten().index_fill(0, order[1:][ordered[1:] == ordered[:-1]], -1).view(indices.shape)


def with_own_states(operator: Operator, inputs: Inputs) -> Inputs:
    """With copies of what the operator updates in place."""
    return inputs | {param.name: inputs[param.name].clone() for param in operator.updated}


def make_inputs(
    owner: Kernel | Operator,
    params: Sequence[Param],
    case: Case,
    device: str,
    checking: bool = False,
    spread: Mapping[str, float] | None = None,
) -> Inputs:
    def make(param: Param) -> Any:
        if not param.axes and not param.optional:
            if param.role is Role.SIZE:
                return param.detail.size(case.extents)
            if param.role is Role.INTEGER:
                return min(max(param.detail[0], 1), param.detail[1])
            return (
                param.detail[0]
                if param.role is Role.CHOICE or param.is_layout
                else case.everything
                if param.is_switch
                else SCALAR
            )
        if param.describes_axis or (param.optional and not case.everything):
            return None
        if not param.axes:
            return SCALAR
        if param.name in destinations:
            size = axis.size(case.extents) if (axis := owner.indexed_axis(param)) else COUNTS
            return _distinct(make_tensor(param, case, device), size, checking)
        how = param, case, device, owner.indexed_axis(param), checking, (spread or {}).get(param.name, 1.0)
        return (
            [make_tensor(*how) for _ in range(param.axes[0].size(case.extents))] if param.listed else make_tensor(*how)
        )

    destinations = {getattr(each, "name", each) for each in owner.destinations()}
    torch.manual_seed(case.seed)
    return {param.name: make(param) for param in params}


def draw_arguments(
    operator: Operator, case: Case, device: str, checking: bool, spread: Mapping[str, float] | None, every_tensor: bool
) -> Inputs:
    """Numbers and switches keep their defaults."""
    drawn = replace(case, everything=True) if every_tensor else case
    params = [
        param
        for param in operator.params
        if param.name not in operator.defaults
        or param.role is Role.SIZE
        or (drawn.everything and param.role is Role.INPUT and param.optional)
        or (case.everything and param.role is Role.BOOL and not param.is_layout)
    ]
    return make_inputs(operator, params, drawn, device, checking, spread)


def operator_inputs(
    operator: Operator,
    case: Case,
    device: str,
    checking: bool = False,
    spread: Mapping[str, float] | None = None,
    prepare: Prepare | None = None,
    change: Callable[[Param, Any], Any] | None = None,
) -> Inputs:
    """A padded call. Tensors with a gradient require it. `prepare` gets every tensor, after `change` has had each."""
    inputs = draw_arguments(operator, case, device, checking, spread, bool(prepare))
    if change:
        tensors = [param for param in operator.params if param.axes and inputs.get(param.name) is not None]
        inputs |= {param.name: change(param, inputs[param.name]) for param in tensors}
    if prepare:
        with torch.no_grad():
            inputs = prepare(inputs, case.everything)
    if all(inputs.get(param.name) is None for param in operator.params if param.describes_axis):
        layouts = [param for param in operator.params if param.is_layout]
        inputs = {p.name: p.detail[0] for p in layouts if operator.defaults.get(p.name) != p.detail[0]} | inputs
    for tensor in leaves(operator, inputs).values():
        tensor.requires_grad_()
    return inputs


def leaves(operator: Operator, inputs: Inputs) -> dict[str, torch.Tensor]:
    """The tensors that get a gradient, by the gradient's name."""
    found: dict[str, torch.Tensor] = {}
    for name in operator.gradients:
        if isinstance(given := inputs.get(name), list):
            found |= {f"d{name}[{index}]": tensor for index, tensor in enumerate(given)}
        elif given is not None:
            found[f"d{name}"] = given
    return found


def forward_backward(
    operator: Operator, function: Callable[..., Any], inputs: Inputs, cotangents: Sequence[torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Every result and gradient, by name. References and peers take the arguments with no default by position."""
    by_position = [p.name for p in operator.params if p.name not in operator.defaults and not p.keyword_only]
    keywords = {name: value for name, value in inputs.items() if name not in by_position}
    returned = function(*(inputs[name] for name in by_position), **keywords)
    named = zip(operator.returned, returned if isinstance(returned, tuple) else (returned,), strict=False)
    results = {name: value for name, value in named if torch.is_tensor(value)}
    results |= {param.name: inputs[param.name] for param in operator.updated}
    pairs = [
        (results[name], given) for name, given in zip(operator.cotangents, cotangents, strict=False) if name in results
    ]
    if not pairs:
        return results
    wanted = leaves(operator, inputs)
    gradients = torch.autograd.grad(
        [out for out, _ in pairs],
        list(wanted.values()),
        [given.to(out.dtype) for out, given in pairs],
        materialize_grads=True,
    )
    return results | dict(zip(wanted, gradients, strict=True))


def make_cotangents(operator: Operator, case: Case, device: str, checking: bool = False) -> list[torch.Tensor]:
    return [make_tensor(operator.types[name], case, device, checking=checking) for name in operator.cotangents]
