"""What a spec says about running a kernel on one target."""

from dataclasses import dataclass, field

from ..dtypes import DType
from ..errors import Location
from .axes import Axis
from .kernels import Kernel
from .params import Param
from .terms import Term
from .values import Value

MAX_BLOCK = 65536
MAX_DEPTH = 8  # of a ring, and so of a lead
OPTIONS = {
    "accumulators": (1, 2),
    "interleave": (1, 2, 3, 4, 6, 8),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
    "registers": (64, 80, 96, 128, 168),
}


@dataclass(frozen=True)
class Size:
    """A block or tile: exactly `limit`, or if `auto` the largest that fits, up to `limit`."""

    auto: bool
    limit: int | None
    where: Location
    each: bool = False  # a tile of one element, which drops out of the stage's values
    padded: bool = False  # an `auto` block that is not cut down to a shorter axis


@dataclass(frozen=True)
class RingOptions:
    depth: int | None  # None: what the leads need
    dtype: DType | None
    layout: tuple[Axis, ...] | None
    where: Location
    elastic: bool = False  # among warp groups: it has one slot where so many do not fit


@dataclass(frozen=True)
class Signal:
    """Once `sender` has finished step i, `receiver` may begin step i + `ahead`."""

    sender: str
    receiver: str
    ahead: int
    where: Location
    per_task: bool = False  # it counts tasks, and not steps


@dataclass(eq=False)
class Schedule:
    kernel: Kernel
    target: str
    where: Location
    pipelined: bool = False  # the stages stay apart, on their engines. Otherwise they fuse into one program.
    blocks: dict[Axis, Size] = field(default_factory=dict)
    tiles: dict[str, dict[Axis, Size]] = field(default_factory=dict)  # by stage; "" for all of them
    rings: dict[str, RingOptions] = field(default_factory=dict)
    leads: dict[str, int] = field(default_factory=dict)
    prefetch: dict[str, int] = field(default_factory=dict)  # by stage: how many loads it starts early
    signals: list[Signal] | None = None  # None: derive them
    groups: tuple[tuple[str, ...], ...] = ()  # on Hopper: the stages of each warp group
    when: Term | None = None  # and at which sizes that pays
    detached: tuple[str, ...] = ()  # stages, on CUDA
    two_powers: Axis | None = None  # on CUDA, held as two powers of two instead of being padded to one
    spread: Axis | None = None  # its block is halved if that gives idle cores a task
    held: list[Value | Param] = field(default_factory=list)  # values and `Sum`s that stay on chip, the first first
    typical: dict[Axis, int] = field(default_factory=dict)  # dynamic sizes at which it is tuned
    last: Axis | None = None  # where a tile has this axis, it is its last dimension
    accumulators: int = 1  # copies of each product in L0C; with 2, one is written out while the next is formed
    interleave: int | None = None  # how many tasks a program has under way at once
    warps: int | None = 4  # None: as many as give each thread the next number's elements of the largest tile
    for_each_thread: int = 32
    stages: int | None = None  # of Triton's own pipeline
    registers: int | None = None  # the most for a variant's threads, so that more programs fit a multiprocessor
