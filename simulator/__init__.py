"""A virtual Ascend chip. It compiles a Triton-Ascend kernel with Huawei's compiler and executes the result."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import (
    CompileFailure,
    Deadlock,
    DeviceAssertion,
    DroppedFlag,
    Fault,
    FlagLeftSet,
    FlagOverflow,
    GridTooLarge,
    HostPointer,
    KernelWarning,
    Misaligned,
    OnChipOverflow,
    OutOfBounds,
    Race,
    Runaway,
    SimulatorError,
    ToolchainError,
    UnknownOp,
)

if TYPE_CHECKING:
    from .driver import launch
    from .session import Run, current, empty, simulate

__all__ = [
    "CompileFailure",
    "Deadlock",
    "DeviceAssertion",
    "DroppedFlag",
    "Fault",
    "FlagLeftSet",
    "FlagOverflow",
    "GridTooLarge",
    "HostPointer",
    "KernelWarning",
    "Misaligned",
    "OnChipOverflow",
    "OutOfBounds",
    "Race",
    "Run",
    "Runaway",
    "SimulatorError",
    "ToolchainError",
    "UnknownOp",
    "current",
    "empty",
    "launch",
    "simulate",
]


def __getattr__(name: str) -> Any:
    """The edge imports torch, which the toolchain's commands have no use for."""
    if name in __all__:
        return getattr(importlib.import_module(".driver" if name == "launch" else ".session", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
