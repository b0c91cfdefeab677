"""The machines that kernels are made for. The rest of the generator asks a target what it can do, not its name."""

from collections import ChainMap

from ..errors import CubeloomError, suggest
from .ascend import ASCEND
from .cuda import CUDA
from .hopper import HOPPER
from .target import Target, Workaround

__all__ = ["ALL_TARGETS", "TARGETS", "Target", "Workaround", "find_target"]

TARGETS = {target.name: target for target in (ASCEND, CUDA)}  # those on which operators run
ALL_TARGETS = ChainMap(TARGETS, {HOPPER.name: HOPPER})  # those for which a kernel may have a schedule


def find_target(name: str) -> Target:
    if name not in ALL_TARGETS:
        raise CubeloomError(f"unknown target `{name}`{suggest(name, ALL_TARGETS)}")
    return ALL_TARGETS[name]
