"""Everything the simulator raises. A fault names the kernel, the source line and the tensor, buffer or flag."""

from typing import NamedTuple


class Site(NamedTuple):
    """A line of kernel source."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class KernelWarning(NamedTuple):
    """Something that is worth a look, but need not be wrong."""

    kernel: str
    site: Site
    problem: str

    def __str__(self) -> str:
        return f"{self.site}: kernel `{self.kernel}`: {self.problem}"


class SimulatorError(Exception):
    """Base of all errors raised here."""


class ToolchainError(SimulatorError):
    """The Ascend compiler is not installed, or cannot be."""


class Fault(SimulatorError):
    """Something is wrong with a kernel or its launch."""

    raised_as: str | None = None  # the exception by which triton-ascend refuses the same launch, if it does

    def __init__(self, kernel: str, site: Site, problem: str) -> None:
        super().__init__(kernel, site, problem)
        self.kernel, self.site, self.problem = kernel, site, problem

    def __str__(self) -> str:
        return f"{self.site}: kernel `{self.kernel}`: {self.problem}"


class CompileFailure(Fault):
    """The compiler refused the kernel, crashed or ran out of time."""

    def __init__(self, kernel: str, site: Site, problem: str, raised_as: str | None = "MLIRCompilationError") -> None:
        super().__init__(kernel, site, problem)
        self.raised_as = raised_as


class OnChipOverflow(CompileFailure):
    """The tiles do not fit UB, L1 or L0C."""


class DroppedFlag(CompileFailure):
    """A cross-core flag of the source is missing from the compiled program."""


class UnknownOp(Fault):
    """The compiled program uses an op that the virtual core cannot execute."""


class GridTooLarge(Fault, RuntimeError):
    """The grid has more programs than one launch may have."""

    raised_as = "RuntimeError"


class HostPointer(Fault, ValueError):
    """A kernel was given a tensor that is not on the NPU."""

    raised_as = "ValueError"


class Deadlock(Fault):
    """A wait can never pass."""


class Race(Fault):
    """Two accesses overlap, one of them writes, and nothing orders them."""


class FlagLeftSet(Fault):
    """A flag was set more often than it was waited for."""


class FlagOverflow(Fault):
    """A flag's counter can exceed what the hardware holds."""


class OutOfBounds(Fault):
    """An access leaves its tensor or buffer."""


class Misaligned(Fault):
    """An operand in UB does not lie on the 32-byte edges that its instruction needs."""


class DeviceAssertion(Fault):
    """A `device_assert` failed."""


class Runaway(Fault):
    """A program issued so many instructions that it is scalarised or does not end."""
