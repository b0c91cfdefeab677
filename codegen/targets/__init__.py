"""The machines that kernels are made for. The rest of the generator asks a target what it can do, not its name."""

from ..errors import CubeloomError, suggest
from .ascend import ASCEND
from .cuda import CUDA
from .target import Target, Workaround

__all__ = ["TARGETS", "Target", "Workaround", "find_target"]

TARGETS = {target.name: target for target in (ASCEND, CUDA)}


def find_target(name: str) -> Target:
    if name not in TARGETS:
        raise CubeloomError(f"unknown target `{name}`{suggest(name, TARGETS)}")
    return TARGETS[name]
