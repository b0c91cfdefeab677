"""What a spec means. Every node knows its place in the spec, and none holds target syntax.

    family   = axis* dtype* kernel* operator* schedule* variant*
    kernel   = param* tasks:walk* window* slide? loop:walk* stage* carry* store*
    value    = constant | extent | length | position | first | last | scalar | tensor | carry | within(index)
             | gather(within) | visited | fetch | switch(a, b) | rename(x) | rounded(x) | dot(a, b)
             | sum(x) | max(x) | min(x) | unfold(tensor) | fold(x) | <scan>(x) | <elementwise>(value*)
    operator = param* call* results, and for its backward: cotangents call* gradients

A value's axes are its *lanes*: the axes along which a program holds a range of elements. An axis that a task or the
loop walks one element at a time is no lane; it only selects where tensors are read and written.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal

from .axes import UNIT, Axis, elements
from .errors import Location

Target = Literal["ascend", "cuda"]
TARGETS: tuple[Target, ...] = ("ascend", "cuda")
Engine = Literal["cube", "vector"]
# Flags and optional tensors, each with whether it must be set or given. In an operator, also other tests as text.
Condition = tuple[tuple[str, bool], ...]

BYTES = {"bf16": 2, "f16": 2, "f32": 4, "i32": 4, "i64": 8, "bool": 1}
REDUCTIONS = ("sum", "max", "min")
SCANS = ("cumsum", "cumsum_back", "cumsum_exclusive", "cumsum_back_exclusive")
COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
WHOLE_ARITHMETIC = ("add", "sub", "mul", "floordiv", "neg", "maximum", "minimum", "where")
LOGICAL = ("and", "or", "not")
FUNCTIONS = {
    **dict.fromkeys(("exp", "exp2", "log", "sqrt", "rsqrt", "sigmoid", "abs", "floor"), 1),
    **{"maximum": 2, "minimum": 2, "where": 3},
}
OPTIONS = {  # of a schedule
    "accumulators": (1, 2),
    "interleave": (1, 2, 3, 4, 6, 8),
    "warps": (1, 2, 4, 8, 16),
    "stages": (1, 2, 3, 4, 5),
    "registers": (64, 80, 96, 128, 168),
}


@dataclass(frozen=True)
class DType:
    """A concrete type, or a variable that each call binds to one of its choices."""

    name: str
    choices: tuple[str, ...]

    @property
    def is_variable(self) -> bool:
        return self.choices != (self.name,)

    @property
    def kind(self) -> Literal["float", "index", "bool"]:
        return "bool" if self.choices == ("bool",) else "index" if self.choices[0][0] == "i" else "float"


F32, I32, I64, BOOL = (DType(name, (name,)) for name in ("f32", "i32", "i64", "bool"))


class Role(Enum):
    SCALAR = "scalar"
    INTEGER = "integer"
    FLAG = "bool"  # kernels are compiled for each value
    SIZE = "size"  # an operator's argument that gives an axis its size
    CHOICE = "choice"  # an operator's integer that has one of a few values
    STARTS = "Starts"  # an operator's argument that says where packed sequences begin, and where the last one ends
    ENDS = "Ends"  # the same without the leading 0
    PAGES = "Pages"  # an operator's table of each sequence's pages
    INPUT = "input"
    OUT = "Out"  # every element is written once
    SUM = "Sum"  # starts at zero and is added to atomically


@dataclass(frozen=True)
class Param:
    name: str
    role: Role
    dtype: DType
    axes: tuple[Axis, ...]  # none if it is no tensor
    where: Location
    listed: bool = False  # a sequence of tensors, one for each position of its first axis
    optional: bool = False
    flat: bool = False  # any shape with as many elements will do
    other_shapes: tuple[tuple[Axis, ...], ...] = ()  # of the same elements
    keyword_only: bool = False
    on_demand: bool = False  # a result that is None unless it is written
    declared: tuple[Axis, ...] = ()  # its axes as they are written, if the kernel takes a product of them apart
    # size, Starts, Ends, Pages: the axis. choice: the numbers. integer: the least and the most. A flag that tells
    # padded from packed sequences: the names of the two layouts. A part of a tensor: the whole and the part's name.
    detail: Any = None

    @property
    def is_result(self) -> bool:
        return self.role in (Role.OUT, Role.SUM)

    @property
    def is_switch(self) -> bool:
        """Whether an `if` may test it."""
        return self.optional or self.role is Role.FLAG

    @property
    def is_layout(self) -> bool:
        return self.role is Role.FLAG and self.detail is not None

    @property
    def describes_axis(self) -> bool:
        """Whether kernels get it along with a ragged axis, and not as an argument."""
        return self.role in (Role.STARTS, Role.ENDS, Role.PAGES)

    @property
    def whole(self) -> "Param":
        return self.detail[0] if self.part_name else self

    @property
    def part_name(self) -> str | None:
        return self.detail[1] if self.detail and self.role in (Role.INPUT, Role.OUT, Role.SUM) else None

    def part(self, name: str) -> "Param":
        """A view in which the axis that has parts gives way to the axes of one of them."""
        axes = (each for axis in self.axes for each in dict(axis.parts).get(name, [axis]))
        return replace(self, axes=tuple(axes), detail=(self, name))


@dataclass(frozen=True)
class Walk:
    """An axis that tasks or the loop go along, in blocks or one element at a time."""

    axis: Axis
    blocked: bool
    backwards: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Slide:
    """Each position of an axis has the last few rows at hand."""

    axis: Axis
    taps: Axis  # those rows; the last is the position's own
    step: Axis | None  # its size is the distance between taps, and a task has the positions of one remainder


class Phase(Enum):
    BEFORE = "before"  # the loop; also every stage of a kernel that has none
    LOOP = "loop"
    AFTER = "after"


@dataclass(frozen=True)
class Stage:
    name: str
    engine: Engine
    split: Axis | None
    phase: Phase
    where: Location


@dataclass(eq=False)
class Value:
    op: str
    args: tuple["Value", ...]
    axes: tuple[Axis, ...]
    dtype: DType
    where: Location
    stage: Stage | None = None  # None: cheap and made from inputs alone, so each stage that needs it computes it
    # constant: the number. extent, length, position, within, visited, dot, reductions and scans: the axis.
    # first, last: the axis, of whose block they are those positions.
    # scalar, tensor, gather: the param. fetch: the params. switch: the condition for its first operand.
    # carry: the Carry, whose value from the step before this is. rename: each old axis's new one. rounded: the dtype.
    # unfold: the param with the rows before each sequence, or None. fold: the taps.
    # An elementwise op on whole numbers: their dtype.
    detail: Any = None
    name: str | None = None
    rounding: DType | None = None  # what a product's operands, or a scan's two pieces, are rounded to if that is stated

    @property
    def source(self) -> "Value":
        """The same elements before any renaming."""
        return self.args[0].source if self.op == "rename" else self

    @property
    def renamed(self) -> set[Axis]:
        return {*self.detail, *self.detail.values()} if self.op == "rename" else set()

    @property
    def is_product(self) -> bool:
        """Whether the cube or tensor cores can form it."""
        return self.op == "dot" or bool(self.rounding)

    @cached_property
    def is_whole(self) -> bool:
        """Whether it is one whole number, which integer arithmetic can take. Until some does, it may be an f32."""
        if self.op == "constant":
            return bool(self.detail.is_integer() and abs(self.detail) < 2**53)  # a spec's numbers are read as floats
        if self.op in WHOLE_ARITHMETIC and not self.axes:
            return all(operand.is_whole for operand in self.args[self.op == "where" :])
        return not self.axes and (self.dtype.kind == "index" or self.op in ("extent", "position"))

    @property
    def tensors(self) -> tuple[Param, ...]:
        """Those that it reads itself."""
        return self.detail if self.op == "fetch" else (self.detail,) if self.op in ("tensor", "gather") else ()


@dataclass(frozen=True)
class Window:
    """The part of an axis that a task sees. Where the bounds vary within the task's block, it is their hull."""

    first: Value
    end: Value
    picks: Value | None  # an index list: a chain visits what it names instead of the whole window
    where: Location
    inside: Value | None = None  # if the bounds move with a block's positions: the test against each one's own

    @property
    def from_zero(self) -> bool:
        return (self.first.op, self.first.detail) == ("constant", 0.0)


@dataclass(eq=False)
class Carry:
    name: str
    axes: tuple[Axis, ...]
    initial: Value
    update: Value  # at the end of a step; after the loop, the result
    where: Location


@dataclass(frozen=True)
class Store:
    param: Param
    value: Value
    stage: Stage
    where: Location
    live: Value | None = None  # for a scatter: `within(index, axis)`
    when: Condition = ()
    targets: tuple[Param, ...] = ()  # for a scatter along a chain: one for each link, the first being `param`


@dataclass(eq=False)
class Kernel:
    name: str
    doc: str
    params: list[Param]
    tasks: list[Walk]
    where: Location
    loop: list[Walk] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    carries: list[Carry] = field(default_factory=list)
    stores: list[Store] = field(default_factory=list)
    windows: dict[Axis, Window] = field(default_factory=dict)
    slide: Slide | None = None
    ranks: bool = False  # `top(...)`, which has no body: the support code runs it

    @property
    def inputs(self) -> list[Param]:
        return [param for param in self.params if not param.is_result]

    @property
    def results(self) -> list[Param]:
        return [param for param in self.params if param.is_result]

    @property
    def walks(self) -> list[Walk]:
        return self.tasks + self.loop

    @property
    def chunked(self) -> Axis | None:
        """The axis of the kernel's lists. Its loop walks them, in as many launches as they have chunks."""
        return next((param.axes[0] for param in self.params if param.listed), None)

    @property
    def chain(self) -> Axis | None:
        return next((walk.axis for walk in self.loop if walk.axis.links), None)

    @property
    def cut(self) -> Axis | None:
        """The pieces that it walks. Tensors along the axis that they are cut from show a piece's rows."""
        return next((walk.axis for walk in self.walks if walk.axis.cut), None)

    @property
    def joint(self) -> Walk | None:
        """The ragged axis that tasks walk along with its sequences, so that there are few tasks beyond their ends."""
        return self.tasks[1] if len(self.tasks) > 1 and self.tasks[1].axis.ragged == self.tasks[0].axis else None

    @property
    def spare_axes(self) -> list[Axis]:
        return list(dict.fromkeys(a for param in self.params for a in elements(param.axes) if a.spare))

    @property
    def skips(self) -> bool:
        """Whether some work depends on run-time bounds, and may be left out."""
        ranged = any(self.is_ranged(walk.axis) for walk in self.walks if walk.blocked or walk.axis.cut)
        return ranged or any(walk.axis.dynamic for walk in self.loop)

    def is_ranged(self, axis: Axis) -> bool:
        """Whether each task has bounds of its own along an axis."""
        return bool(axis.ragged or axis.links or axis.leader in self.windows)

    def store_axes(self, store: Store) -> tuple[Axis, ...]:
        """The lanes that a store writes, in the order of memory."""
        lanes = self.lanes(store.param.axes[2 * self.leads_in(store.param) :])
        if store.targets:
            assert self.chain
            return self.chain, *lanes[1:]
        return (store.live.axes[0], lanes[1]) if store.live else lanes

    def leads_in(self, result: Param) -> bool:
        """Whether a result takes what is folded onto the rows before each sequence. Its first two axes find them."""
        folded = any(store.value.op == "fold" for store in self.stores_to(result))
        return bool(self.slide and folded and self.slide.axis not in result.axes)

    def rows_of(self, param: Param) -> dict[Axis, Axis]:
        """If a tensor has the axis that the kernel cuts: that axis, with a piece's rows."""
        return dict(walk.axis.cut for walk in self.walks if walk.axis.cut and walk.axis.cut[0] in param.axes)

    def stores_to(self, result: Param) -> list[Store]:
        return [store for store in self.stores if result in (store.param.whole, *store.targets)]

    def states(self) -> dict[Carry, Param]:
        """The tensors through which carried values pass from one chunk's launch to the next."""
        walked = tuple(walk.axis for walk in self.tasks)
        return {
            carry: Param(f"{carry.name}_state", Role.OUT, F32, tuple(dict.fromkeys(walked + carry.axes)), carry.where)
            for carry in self.carries
            if self.chunked
        }

    def written_when(self, result: Param) -> list[Condition]:
        """The conditions of a result's stores, with the two arms of an `if` merged. A `Sum` always has contents."""
        found = {() if result.role is Role.SUM else s.when for s in self.stores_to(result)}
        while arms := [when for when in found if when and (*when[:-1], (when[-1][0], not when[-1][1])) in found]:
            found = found - set(arms) | {when[:-1] for when in arms}
        return [()] if self.ranks else sorted(found)

    def switches_results(self, switch: Param) -> bool:
        return any(switch.name in dict(when) for result in self.results for when in self.written_when(result))

    def walked_by_tensor(self, param: Param) -> set[Axis]:
        """Its axes, and the pieces of any that is cut."""
        return {*param.axes, *([self.cut] if self.cut and self.rows_of(param) else [])}

    def walked_by(self, value: Value) -> set[Axis]:
        """The walked axes along which a value changes."""
        axes: set[Axis] = set()
        for part in cone([value]):
            axes.update(part.axes, *map(self.walked_by_tensor, part.tensors))
            axes.update([part.detail.ragged] if part.op == "length" else ())
            axes.update(walk.axis for walk in self.tasks if self.windows and part.op not in ("constant", "scalar"))
            axes.update([part.detail] if part.op == "position" else ())
            axes.update(walk.axis for walk in self.loop if part.op == "carry")
        return {axis.leader for axis in axes} & {walk.axis for walk in self.walks}

    def lanes(self, axes: Iterable[Axis]) -> tuple[Axis, ...]:
        rows = dict(walk.axis.cut for walk in self.walks if walk.axis.cut)
        return tuple(
            rows.get(axis, axis) for axis in axes if axis != UNIT and Walk(axis, blocked=False) not in self.walks
        )

    def values(self) -> list[Value]:
        """Everything that reaches a result, operands first."""
        return cone([*(store.value for store in self.stores), *(store.live for store in self.stores if store.live)])

    def lane_axes(self) -> list[Axis]:
        stored = (axis for store in self.stores for axis in self.store_axes(store))
        return list(dict.fromkeys([*(axis for value in self.values() for axis in value.axes), *stored]))

    def indexed_axis(self, param: Param) -> Axis | None:
        """The axis whose positions an index tensor holds."""
        found = [axis for axis, window in self.windows.items() if window.picks and window.picks.detail == param]
        found += [value.detail for value in self.values() if value.op == "within" and value.args[0].detail == param]
        return found[0] if found else None

    def fetched(self) -> list[Param]:
        """The inputs that are read along a chain or through pages, where one address serves several tensors."""
        fetches = [value for value in self.values() if value.op == "fetch"]
        return [tensor for value in (*self.picks(), *fetches) for tensor in value.tensors]

    def picks(self) -> list[Value]:
        """The index lists of its windows."""
        return [window.picks for window in self.windows.values() if window.picks]


def cone(roots: Iterable[Value], stop: Callable[[Value], bool] = lambda _: False) -> list[Value]:
    """The roots and all they depend on, operands first. A value at which `stop` holds is listed but not entered."""
    seen: set[Value] = set()
    order: list[Value] = []

    def visit(value: Value) -> None:
        if value not in seen:
            seen.add(value)
            if not stop(value):
                for operand in (value.detail.initial, value.detail.update) if value.op == "carry" else value.args:
                    visit(operand)
            order.append(value)

    for root in roots:
        visit(root)
    return order


def optional_inputs(value: Value) -> set[str]:
    """Those without which a value does not exist. A carried value needs none, and to a chain an absent one is empty."""
    needed: set[str] = set()
    for part in cone([value], lambda each: each.op in ("switch", "carry")):
        if part.op == "switch":
            needed |= optional_inputs(part.args[0]) - dict(part.detail).keys() | optional_inputs(part.args[1])
        elif part.op in ("tensor", "gather", "scalar") and part.detail.optional:
            needed.add(part.detail.name)
    return needed


def added_product(value: Value) -> Value | None:
    """The product in `x + dot(...)` or `x + (dot(...) if switch else 0.0)`."""
    if value.op != "add":
        return None
    match value.args[1]:
        case Value("dot") as product:
            return product
        case Value("switch", (Value("dot") as product, Value("constant", detail=0.0))):
            return product
    return None


def summed_product(value: Value) -> Value | None:
    """The product in `sum(dot(...), over=axis)`, if one cube stage forms both."""
    on_cube = value.op == "sum" and value.stage and value.stage.engine == "cube"
    return value.args[0] if on_cube and (value.args[0].op, value.args[0].stage) == ("dot", value.stage) else None


def operand_type(dot: Value) -> DType:
    """What a product's operands are rounded to: unless stated, the storage type of either, if it is not f32."""
    return dot.rounding or next((operand.dtype for operand in dot.args if operand.dtype != F32), F32)


@dataclass(frozen=True)
class Size:
    """A block or tile: exactly `limit`, or if `auto` the largest that fits, up to `limit`."""

    auto: bool
    limit: int | None
    where: Location
    each: bool = False  # a tile of one element, which drops out of the stage's values
    padded: bool = False  # an `auto` block that is not cut down to a shorter axis


@dataclass(frozen=True)
class Ring:
    depth: int | None  # None: what the leads need
    dtype: DType | None
    layout: tuple[Axis, ...] | None
    where: Location


@dataclass(frozen=True)
class Signal:
    """Once `sender` has finished step i, `receiver` may begin step i + `ahead`."""

    sender: str
    receiver: str
    ahead: int
    where: Location


@dataclass(eq=False)
class Schedule:
    kernel: Kernel
    target: Target
    where: Location
    blocks: dict[Axis, Size] = field(default_factory=dict)
    tiles: dict[str, dict[Axis, Size]] = field(default_factory=dict)  # by stage; "" for all of them
    rings: dict[str, Ring] = field(default_factory=dict)
    leads: dict[str, int] = field(default_factory=dict)
    signals: list[Signal] | None = None  # None: derive them
    detached: tuple[str, ...] = ()  # stages, on CUDA
    pieces: Axis | None = None  # on CUDA, held as two powers of two instead of being padded to one
    spread: Axis | None = None  # on CUDA, its block is halved if that gives idle multiprocessors a task
    held: list[Value | Param] = field(default_factory=list)  # values and `Sum`s that stay on chip, the first first
    first: Axis | None = None  # where a tile has this axis, it is its first dimension
    last: Axis | None = None  # and likewise its last
    accumulators: int = 1  # copies of each product in L0C; with 2, one is written out while the next is formed
    interleave: int | None = None  # how many tasks a program has under way at once
    warps: int | None = 4  # None: as many as give each thread the next number's elements of the largest tile
    for_each_thread: int = 32
    stages: int | None = None  # of Triton's own pipeline
    registers: int | None = None  # the most for a variant's threads, so that more programs fit a multiprocessor

    @property
    def pipelined(self) -> bool:
        """Whether the stages stay apart, on their engines. Otherwise they fuse into one program."""
        return self.target == "ascend" and any(stage.engine == "cube" for stage in self.kernel.stages)


@dataclass(frozen=True)
class Bypass:
    """Unless a test holds, a call is not made, and other tensors stand for its results."""

    test: str
    results: tuple[str, ...]


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[str, ...]  # names, or the text of literals
    results: tuple[str, ...]
    where: Location
    when: Condition = ()
    chunks: Axis | None = None  # it stands in a loop over chunks of this axis
    tests: tuple[tuple[int, str], ...] = ()  # arguments, by position, that are None unless a test holds
    bypass: Bypass | None = None

    @property
    def uses(self) -> tuple[str, ...]:
        return self.arguments + (self.bypass.results if self.bypass else ())


@dataclass(eq=False)
class Operator:
    name: str
    doc: str
    params: list[Param]
    defaults: dict[str, Value | int | str | None]
    alias: str | None  # also offered as `alias.apply(...)`
    also: str | None  # and under this name
    where: Location
    differentiable: bool = True  # if not, it records no graph
    internal: bool = False  # a step for other host code: not exported, and with no reference
    demands: list[tuple[str, str]] = field(default_factory=list)  # tests that refuse a call, each with its message
    empty_unless: dict[str, str] = field(default_factory=dict)  # results that have no elements without a switch
    forward: dict[Target, list[Call]] = field(default_factory=dict)
    results: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()  # the results, with any numbers among its parameters that it hands back
    none_unless: dict[str, str] = field(default_factory=dict)  # results that are None without a switch
    shortcut: tuple[str, str] | None = None  # if the first argument is None, the second is returned as it is
    ignored: dict[str, str] = field(default_factory=dict)  # optional arguments that count as None without a flag
    extra_results: tuple[str, int] | None = None  # a switch, and how many results there are without it
    exists: dict[str, Condition] = field(default_factory=dict)  # when each name has a value
    written: dict[str, Condition | None] = field(default_factory=dict)  # and when that has contents; None: never
    cotangents: dict[str, str] = field(default_factory=dict)  # by result
    backward: dict[Target, list[Call]] = field(default_factory=dict)
    gradients: dict[str, str] = field(default_factory=dict)  # by parameter
    types: dict[str, Param] = field(default_factory=dict)  # of every name above

    @property
    def names(self) -> list[str]:
        return [name for name in (self.name, self.also, self.alias) if name]

    @property
    def packs_by_bounds(self) -> bool:
        """Whether giving the bounds is what makes its tensors packed. They then keep a batch of one."""
        roles = {param.role for param in self.params}
        return bool(roles & {Role.STARTS, Role.ENDS}) and not any(param.is_layout for param in self.params)

    @property
    def outputs(self) -> list[Param]:
        """Of the forward: its results, then what else the backward needs."""
        wanted = {name for calls in self.backward.values() for call in calls for name in call.uses}
        intermediates = [name for call in self.forward["ascend"] for name in call.results if name in wanted]
        return [self.types[name] for name in dict.fromkeys([*self.results, *intermediates])]

    def calls(self, target: Target) -> list[Call]:
        return self.forward[target] + self.backward.get(target, [])

    def indexed_axis(self, param: Param) -> Axis | None:
        for call in self.calls("ascend"):
            for argument, formal in zip(call.arguments, call.kernel.inputs, strict=True):
                if argument == param.name and (axis := call.kernel.indexed_axis(formal)):
                    return axis
        return None


@dataclass(frozen=True)
class Variant:
    extents: tuple[tuple[str, int], ...]  # of every static axis, in the order of declaration
    where: Location

    @property
    def name(self) -> str:
        return ",".join(f"{extent}={size}" for extent, size in self.extents)


@dataclass(eq=False)
class Family:
    name: str
    doc: str
    axes: list[Axis] = field(default_factory=list)  # those with a size of their own
    derived: list[Axis] = field(default_factory=list)  # twins, products, parts and chains
    dtypes: list[DType] = field(default_factory=list)  # the variables; the first is the working type
    kernels: list[Kernel] = field(default_factory=list)
    operators: list[Operator] = field(default_factory=list)
    internal: list[Operator] = field(default_factory=list)  # they run only kernels that `operators` run too
    schedules: list[Schedule] = field(default_factory=list)
    variants: list[Variant] = field(default_factory=list)

    @property
    def working_type(self) -> DType:
        """Tiles depend on its size. Any other dtype variable is budgeted at its widest."""
        return self.dtypes[0] if self.dtypes else F32

    def calls(self) -> list[Call]:
        return [call for operator in self.operators for target in TARGETS for call in operator.calls(target)]

    def chunks_of(self, kernel: Kernel) -> Axis | None:
        """The axis in whose chunks some operator runs a kernel."""
        return next((call.chunks for call in self.calls() if call.kernel is kernel and call.chunks), None)

    def static_extents(self, kernel: Kernel) -> list[str]:
        """The sizes for which a kernel is compiled."""
        axes = [*(axis for param in kernel.params for axis in param.axes), *kernel.lane_axes()]
        axes += [axis for walk in kernel.walks for axis in walk.axis.cut or ()]
        used = {
            factor for axis in (*axes, *(walk.axis for walk in kernel.walks)) for term in axis.terms for factor in term
        }
        return [axis.extent for axis in self.axes if axis in used and not axis.dynamic]

    def tuning_key(self, kernel: Kernel, variant: Variant) -> tuple[int, ...]:
        """Variants that agree in this share the kernel's sizes."""
        return tuple(map(dict(variant.extents).__getitem__, self.static_extents(kernel)))

    def typical(self, variant: Variant | None = None) -> dict[str, int]:
        sizes = {axis.extent: axis.typical for axis in self.axes if not axis.cut}
        return sizes | dict(variant.extents if variant else ())
