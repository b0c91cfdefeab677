"""What the replacements know of the call that they are part of."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...generated.conversions import autocast

KEYWORD = "cubeloom_batch"
HALVES = (torch.bfloat16, torch.float16)
TALLIES: dict[object, Counter[str]] = {}  # one for each open swap


class Batch:
    """One forward's settings. The model hands them down under KEYWORD, and a checkpoint keeps them for its rerun.

    It is no dataclass or tuple, since wrappers of modules would copy those.
    """

    def __init__(self, chunk_size: int, bounds: torch.Tensor | None) -> None:
        self.chunk_size, self.bounds = chunk_size, bounds
        self.reads = 0

    def read_bounds(self) -> torch.Tensor | None:
        if not torch.compiler.is_compiling():
            self.reads += 1
        return self.bounds


# For the functions that get no keywords. Each thread sees its own.
_now = threading.local()


def attention() -> Any:
    """The running call of sparse attention, if that is to end in a generated kernel."""
    return getattr(_now, "attention", None)


def leave_attention() -> None:
    """The rest of that call is transformers' own."""
    _now.attention = None


@contextmanager
def during(name: str, value: Any) -> Iterator[None]:
    before = getattr(_now, name, None)
    setattr(_now, name, value)
    try:
        yield
    finally:
        setattr(_now, name, before)


def count(part: str) -> None:
    if not torch.compiler.is_compiling():
        for tally in list(TALLIES.values()):
            tally[part] += 1


def in_16_bits(tensor: torch.Tensor) -> bool:
    """Whether a product would take it so. The swap never narrows what transformers keeps in f32."""
    return autocast(tensor[:0]).dtype in HALVES
