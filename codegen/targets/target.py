"""What the generator knows of a target."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from ..tile import Function


@dataclass(frozen=True)
class Workaround:
    """For a fault or a trap of a compiler. docs/workarounds.md describes each one under its name."""

    name: str
    versions: str  # of the compilers that need it. Kernels are generated for all of them at once.
    rewrite: Callable[[Function], Function] | None = None  # if it is a pass; otherwise one place asks `needs(name)`


def as_pass(rewrite: Callable[[Function], Function], versions: str) -> Workaround:
    return Workaround(rewrite.__name__, versions, rewrite)


@dataclass(frozen=True, eq=False)
class Target:
    name: str  # in specs, on the command line, and of its module of kernels
    title: str
    dialect: str  # the template that prints its kernels
    memories: Mapping[str, int]  # what the budget may count on
    capacity: str  # what its rules for sizes get from the device
    workarounds: tuple[Workaround, ...]  # those that are passes run in this order
    options: tuple[str, ...] = ()  # of a schedule, which not every target takes
    refines: str = ""  # the target in place of whose kernels its own run, on some devices. Operators know only that one
    has_engines: bool = False  # a cube and vector cores, so that a kernel with products is a pipeline
    has_groups: bool = False  # of warps, which run a kernel's stages side by side, with rings in shared memory
    outstanding: int = 0  # how often a flag may be set before the first of those is awaited
    has_warps: bool = False  # a launch says how many, and how far loads run ahead
    has_slices: bool = False  # it can take a part out of a tile that is on chip, or put one in
    persistent: bool = False  # programs are costly to start, so each takes many tasks
    powers_of_two: bool = False  # every dimension of a tile is one
    row_granule: int = 1  # the last dimension of a matrix is a multiple of this
    scans_by_product: bool = False  # a running sum is faster as a product with a triangle
    scans_any_function: bool = False
    multiplies_narrow: bool = False  # 16-bit floats, two at a time
    constant_strides: bool = False  # a short task is faster if it is compiled for the strides of its tensors

    def needs(self, workaround: str) -> bool:
        return any(each.name == workaround for each in self.workarounds)

    @property
    def clamps_gathers(self) -> bool:
        """Whether a mask fails to protect a gathered address."""
        return self.needs("clamp_gathers")

    def without(self, workaround: str) -> "Target":
        """For the tests that show a trap."""
        kept = tuple(each for each in self.workarounds if each.name != workaround)
        if len(kept) == len(self.workarounds):
            raise KeyError(f"{self.name} has no workaround `{workaround}`")
        return replace(self, workarounds=kept)
