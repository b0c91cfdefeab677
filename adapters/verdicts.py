"""Tells whether a function would take a call, by trying it on tensors that have no data."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

MOST_REMEMBERED = 1024
Verdict = tuple[bool, str | None]  # with the reason for a refusal


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    return value if isinstance(value, int | float | str | None) else type(value)


def verifier_of(function: Callable[..., Any]) -> Callable[..., Verdict]:
    known: dict[Any, Verdict] = {}

    def verify(*args: Any, **kwargs: Any) -> Verdict:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if (key := (structure, torch.is_grad_enabled(), *map(_outline, leaves))) not in known:
            if len(known) >= MOST_REMEMBERED:
                known.clear()
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda each: torch.empty_like(each, device="meta"), (args, kwargs)
            )
            try:
                function(*args, **kwargs)
                known[key] = True, None
            except (TypeError, ValueError, NotImplementedError) as refusal:
                known[key] = False, str(refusal)
        return known[key]

    return verify
