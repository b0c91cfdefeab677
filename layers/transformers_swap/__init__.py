"""Puts the generated operators into the models of `transformers`.

A layer is known by the names that its forward looks up. That forward keeps running, so parameters, masks and the cache
are left to transformers, and only the functions and methods that it calls are replaced.
"""

from collections import Counter
from contextlib import ExitStack

import torch

from ...generated.arguments import choice
from .family import PARTS, family_of
from .parts import TESTED_VERSION, source_of
from .state import TALLIES


class Swap(ExitStack):
    """Undoes itself when it is closed, or at the end of a `with` block, unless another swap is still open."""

    def __init__(self, parts: dict[str, list[str]]) -> None:
        super().__init__()
        self.parts = parts  # for each part that is replaced, the names of the model's modules that have it
        self.calls: Counter[str] = Counter()  # how often each has run on the generated kernels
        TALLIES[key := id(self)] = self.calls
        self.callback(TALLIES.pop, key)


def use_in_transformers(model: torch.nn.Module, *, chunk_size: int = 64) -> Swap:
    """Make the model run on the generated kernels, and with it every other model of its source file."""
    choice("chunk_size", chunk_size, (16, 32, 64))
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    layers = [(part, kind) for part in PARTS if part.needs for kind in kinds if part.fits(kind)]
    if not layers:
        raise ValueError(
            f"model: {type(model).__name__} has no layer that calls a delta rule or sparse attention as those of "
            f"transformers {TESTED_VERSION} do"
        )
    for part, kind in layers:
        for name in part.needs:
            if not hasattr(source_of(kind), name):
                raise RuntimeError(f"model: {kind.__module__} has no {name}; use transformers {TESTED_VERSION}")

    families = {family_of(source_of(kind)) for _, kind in layers}
    parts: dict[str, list[str]] = {}
    for name, module in model.named_modules():
        for family in families:
            for each in family.parts_of(module):
                parts.setdefault(each, []).append(name)
    swap = Swap(parts)
    for family in families:
        swap.enter_context(family.open(chunk_size))
    return swap
