"""Operators, which call kernels, and the family that holds both."""

from dataclasses import dataclass, field

from ..axes import Axis
from ..errors import Location
from .kernels import Kernel
from .params import F32, Condition, DType, Param, Role
from .schedules import TARGETS, Schedule, Target
from .values import Value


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
    def mentions(self) -> list[str]:
        """The text of its arguments and of every test on which it depends."""
        bypass = [self.bypass.test] if self.bypass else []
        return [*self.uses, *dict(self.tests).values(), *dict(self.when), *bypass]

    @property
    def uses(self) -> tuple[str, ...]:
        return self.arguments + (self.bypass.results if self.bypass else ())


@dataclass(eq=False)
class Operator:
    name: str
    doc: str
    params: list[Param]
    defaults: dict[str, Value | int | str | None]
    as_class: str | None  # also offered as `as_class.apply(...)`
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
    omitted: dict[str, Location] = field(default_factory=dict)  # the float tensors that it leaves out, with its end
    types: dict[str, Param] = field(default_factory=dict)  # of every name above

    @property
    def names(self) -> list[str]:
        return [name for name in (self.name, self.also, self.as_class) if name]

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

    @property
    def callers_tensors(self) -> set[str]:
        """The names that can stand for what a caller or autograd has passed."""
        given = {*(param.name for param in self.params), *self.cotangents.values()}
        for call in (call for target in TARGETS for call in self.calls(target)):
            pairs = zip(call.results, call.bypass.results if call.bypass else (), strict=False)
            given |= {name for name, stand_in in pairs if stand_in in given}
        return given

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
    read_beyond_window: set[Param] = field(default_factory=set)  # results of its kernels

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
