"""Runs an operator on DTensors: each rank on its own shard where that is exact, and otherwise on whole tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

Dimension = tuple[str, int]  # the slowest of its sizes, and which of the dimensions it is that this stands for


class Split(NamedTuple):
    summed: tuple[str, ...] = ()  # the results that the shards add up to
    unless: tuple[str, ...] = ()  # optional arguments that rule it out


class Sharding(NamedTuple):
    """`shapes` has the slowest size of each dimension of each input and result, in every shape that it may have."""

    splits: dict[str, Split]
    shapes: dict[str, tuple[tuple[str, ...], ...]]
    flat: tuple[str, ...] = ()


def is_distributed(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh") and hasattr(tensor, "placements")


def _dimensions(shapes: Sequence[Sequence[str]], tensor: torch.Tensor, problem: Any) -> list[Dimension]:
    """A packed tensor lacks the first, and an axis with a rank stands for several."""
    for names in shapes:
        found = [(name, at) for name in names for at in range(len(getattr(problem, f"{name}_shape", ())) or 1)]
        packed = any(getattr(getattr(problem, f"{name}_packing", None), "packed", False) for name in names)
        found = found[1:] if packed and len(found) == tensor.dim() + 1 else found
        if len(found) == tensor.dim() and all(tensor.shape[at] == 1 for at, each in enumerate(found) if each[0] == "1"):
            return found
    return []


class _Call:
    def __init__(self, sharding: Sharding, extents: dict, problem: Any, arguments: dict[str, Any]) -> None:
        self.sharding, self.extents, self.problem, self.arguments = sharding, extents, problem, arguments
        listed = ((name, value if isinstance(value, list) else [value]) for name, value in arguments.items())
        self.given = [(name, each) for name, values in listed for each in values if is_distributed(each)]
        self.mesh = self.given[0][1].device_mesh
        for name, tensor in self.given:
            if tensor.device_mesh != self.mesh:
                raise ValueError(f"{name}: is on another device mesh than {self.given[0][0]}")
        self.chosen: list[Dimension | None] = []  # for each dimension of the mesh
        for at in range(self.mesh.ndim):
            self.chosen.append(next(filter(self._can_split, self._sharded(at)), None))

    def dimensions(self, name: str, tensor: torch.Tensor) -> list[Dimension]:
        return _dimensions(self.sharding.shapes.get(name, ()), tensor, self.problem)

    def _sharded(self, at: int) -> list[Dimension]:
        """What the arguments are already split along, the largest first."""
        ranked = sorted(self.given, key=lambda pair: -pair[1].numel())
        pairs = [(self.dimensions(name, tensor), tensor.placements[at]) for name, tensor in ranked]
        return [own[placement.dim] for own, placement in pairs if own and placement.is_shard()]

    def _can_split(self, dimension: Dimension) -> bool:
        (name, at), problem = dimension, self.problem
        if name not in self.sharding.splits:
            return False
        ragged = [
            getattr(problem, f"{each}_packing")
            for each, of in self.extents.items()
            if of.ragged and name in (each, of.ragged)
        ]
        if any(each.ends is not None or each.packed for each in ragged):
            return False
        ways = 1
        for place, other in enumerate([*self.chosen, dimension]):
            ways *= self.mesh.size(place) if other == dimension else 1
        size, declared = (getattr(problem, f"{name}_shape", ()) or [getattr(problem, name)])[at], self.extents[name]
        fits = size % ways == 0 and size // ways >= declared.least and not declared.choices
        return fits and all(self.arguments[each] is None for each in self.sharding.splits[name].unless)

    def placements(self, name: str, tensor: torch.Tensor, otherwise: Callable[[str], Any]) -> list:
        """`otherwise` gives the placement of a tensor that lacks the size which is split."""
        from torch.distributed.tensor import Replicate, Shard

        own = self.dimensions(name, tensor)
        return [
            Replicate() if each is None else Shard(own.index(each)) if each in own else otherwise(each[0])
            for each in self.chosen
        ]

    def local(self, name: str, value: Any) -> Any:
        """A plain tensor counts as replicated. The gradient of what every rank has whole is the sum of the ranks'."""
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if isinstance(value, list):
            return [self.local(name, each) for each in value]
        if not isinstance(value, torch.Tensor):
            return value
        wanted = self.placements(name, value, lambda _: Replicate())
        if not is_distributed(value):
            if not value.requires_grad and all(each.is_replicate() for each in wanted):
                return value
            value = DTensor.from_local(value, self.mesh, [Replicate()] * self.mesh.ndim)
        local = value.redistribute(self.mesh, wanted).to_local(
            grad_placements=self.placements(name, value, lambda _: Partial())
        )
        return local.wait() if hasattr(local, "wait") else local

    def whole(self, name: str, local: torch.Tensor | None) -> Any:
        from torch.distributed.tensor import DTensor, Partial, Replicate

        if local is None:
            return None
        splits = self.sharding.splits
        placements = self.placements(
            name, local, lambda size: Partial() if name in splits[size].summed else Replicate()
        )
        return DTensor.from_local(local, self.mesh, placements)


def on_shards(
    run: Callable[[list], Sequence[Any]],
    sharding: Sharding,
    extents: dict,
    problem: Any,
    arguments: dict[str, Any],
    results: Sequence[str],
) -> list:
    """`run` takes plain tensors. `problem` has the sizes of the whole call."""
    flat = {name: arguments[name].flatten() for name in sharding.flat if arguments[name] is not None}
    call = _Call(sharding, extents, problem, {**arguments, **flat})
    found = run([call.local(name, value) for name, value in call.arguments.items()])
    return [call.whole(name, found[at]) for at, name in enumerate(results)]
