"""Operators, which call kernels, and the family that holds both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ..dtypes import F32, DType
from ..errors import Location
from . import ops
from .axes import Axis
from .kernels import Kernel
from .params import Condition, Param, Role
from .schedules import Schedule
from .terms import NONE, All, Given, Guard, Name, Needs, Select, Term, decided
from .values import Value, cone


@dataclass(frozen=True)
class Call:
    kernel: Kernel
    arguments: tuple[Term, ...]
    results: tuple[str, ...]
    where: Location
    when: Guard = ()
    chunks: Axis | None = None  # it stands in a loop over chunks of this axis

    @property
    def passed(self) -> list[tuple[Param, str]]:
        """The kernel's inputs for which it may pass one of the operator's values, each with that name."""
        chosen = (each.chosen if isinstance(each, Select) else each for each in self.arguments)
        pairs = zip(self.kernel.inputs, chosen, strict=True)
        return [(formal, given.name) for formal, given in pairs if isinstance(given, Name)]

    def may_run(self, extents: Mapping[str, int]) -> bool:
        """In a call with these sizes."""
        return decided(All(self.when), extents) is not False

    @property
    def made(self) -> list[tuple[Param, str]]:
        return list(zip(self.kernel.results, self.results, strict=True))

    @property
    def uses(self) -> list[str]:
        return [name for term in (*self.arguments, *self.when) for name in term.names()]


@dataclass(frozen=True)
class Alias:
    """A new name for a tensor, or for None."""

    name: str
    source: str | None
    where: Location
    when: Guard = ()
    chunks: None = None

    @property
    def results(self) -> tuple[str]:
        return (self.name,)

    @property
    def uses(self) -> list[str]:
        return [*filter(None, [self.source]), *(name for test in self.when for name in test.names())]


Step = Call | Alias


def calls_in(steps: Sequence[Step]) -> list[Call]:
    return [step for step in steps if isinstance(step, Call)]


def sources_of(name: str, steps: Sequence[Step]) -> list[str]:
    """A name, and all that it may stand for."""
    found = [name]
    for step in reversed(steps):
        if isinstance(step, Alias) and step.name in found and step.source and step.source not in found:
            found.append(step.source)
    return found


def switch_test(param: Param) -> Term:
    return Given(param.name) if param.optional else Name(param.name)


@dataclass(frozen=True)
class Maths:
    """The body of a plain operator, at one setting of its switches. Its values have all of their axes."""

    when: Condition
    inputs: Mapping[str, Value]  # the tensors that are given
    results: Mapping[Param, Value]
    names: Mapping[str, Value]  # what the body has assigned
    cotangents: Mapping[str, Value]  # by result, if it has a gradient
    gradients: Mapping[str, Value] | None = None  # by input, if the spec states them as maths


@dataclass(eq=False)
class Operator:
    name: str
    doc: str
    params: list[Param]
    defaults: dict[str, Term | float | str | None]  # a term follows from the call's sizes
    as_class: str | None  # also offered as `as_class.apply(...)`
    also: str | None  # and under this name
    where: Location
    differentiable: bool = True  # if not, it records no graph
    internal: bool = False  # a step for other host code: not exported, and with no reference
    shortcut: tuple[str, str] | None = None  # if the first argument is None, the second is returned as it is
    ignored: dict[str, str] = field(default_factory=dict)  # optional arguments that count as None without a `bool`
    demands: list[tuple[Term, str]] = field(default_factory=list)  # tests that must hold, each with its message
    forward: dict[str, list[Step]] = field(default_factory=dict)  # by target
    results: tuple[str, ...] = ()
    returned: tuple[str, ...] = ()  # the results, with any numbers among its parameters that it hands back
    returns: Term = NONE  # how it hands them back
    empty_unless: dict[str, Term] = field(default_factory=dict)  # results that have no elements unless a test holds
    exists: dict[str, Guard] = field(default_factory=dict)  # when each name has a value
    written: dict[str, Guard | None] = field(default_factory=dict)  # and when that has contents; None: never
    cotangents: dict[str, str] = field(default_factory=dict)  # by result
    backward: dict[str, list[Step]] = field(default_factory=dict)
    gradients: dict[str, str] = field(default_factory=dict)  # by parameter
    omitted: dict[str, Location] = field(default_factory=dict)  # the float tensors that it leaves out, with its end
    types: dict[str, Param] = field(default_factory=dict)  # of every name above
    maths: list[Maths] = field(default_factory=list)  # if its steps are derived from those
    derives_backward: bool = False

    @property
    def names(self) -> list[str]:
        return [name for name in (self.name, self.also, self.as_class) if name]

    @property
    def updated(self) -> list[Param]:
        return [param for param in self.params if param.in_place]

    @property
    def packs_by_bounds(self) -> bool:
        """Whether giving the bounds is what makes its tensors packed. They then keep a batch of one."""
        roles = {param.role for param in self.params}
        return bool(roles & {Role.STARTS, Role.ENDS}) and not any(param.is_layout for param in self.params)

    @property
    def saved(self) -> list[str]:
        """What the forward makes and the backward uses."""
        wanted = {name for steps in self.backward.values() for step in steps for name in step.uses}
        made = [name for steps in self.forward.values() for step in steps for name in step.results]
        return [name for name in dict.fromkeys([*self.results, *made]) if name in wanted and name in self.shared]

    @property
    def shared(self) -> set[str]:
        """What the forward makes on every target."""
        made = ({name for step in steps for name in step.results} for steps in self.forward.values())
        return set.intersection(*made) & self.exists.keys()

    @property
    def outputs(self) -> list[Param]:
        """Of the forward: its results, then what else the backward needs."""
        return [self.types[name] for name in dict.fromkeys([*self.results, *self.saved])]

    @property
    def given(self) -> set[str]:
        """What a caller or autograd passes."""
        return {*(param.name for param in self.params), *self.cotangents.values()}

    def steps(self, target: str | None = None) -> list[Step]:
        """Forward and backward, on one target or on all."""
        targets = [target] if target else self.forward
        return [step for each in targets for step in self.forward[each] + self.backward.get(each, [])]

    def calls(self, target: str | None = None) -> list[Call]:
        return calls_in(self.steps(target))

    def may_be_given(self, name: str) -> bool:
        return not self.given.isdisjoint(sources_of(name, self.steps()))

    def indexed_axis(self, param: Param) -> Axis | None:
        uses = ((call, formal) for call in self.calls() for formal, name in call.passed if name == param.name)
        values = (value for maths in self.maths for value in cone(maths.results.values()) if value.op is ops.TAKE)
        taken = (value.axis for value in values if any(each.name == param.name for each in value.args[1].tensors))
        return next(filter(None, (*taken, *(call.kernel.indexed_axis(formal) for call, formal in uses))), None)

    def destinations(self) -> set[str]:
        return {name for call in self.calls() for formal, name in call.passed if formal in call.kernel.destinations()}

    @property
    def skippable(self) -> list[str]:
        """The inputs of which the backward asks whether their gradients are needed."""
        steps = [step for each in self.backward.values() for step in each]
        tests = [*(test for step in steps for test in step.when), *(a for c in calls_in(steps) for a in c.arguments)]
        asked = {part.name for test in tests for part in test.parts() if isinstance(part, Needs)}
        return [param.name for param in self.params if param.name in asked]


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
    expansions: list[tuple[range, str]] = field(default_factory=list)  # lines of the spec, and what they stand for

    @property
    def working_type(self) -> DType:
        """Tiles depend on its size. Any other dtype variable is budgeted at its widest."""
        return self.dtypes[0] if self.dtypes else F32

    def calls(self) -> list[Call]:
        return [call for operator in self.operators for call in operator.calls()]

    def may_be_given(self, kernel: Kernel, param: Param) -> bool:
        """Whether some operator may pass a kernel one of its caller's tensors."""
        return any(
            operator.may_be_given(name)
            for operator in self.operators
            for call in operator.calls()
            if call.kernel is kernel
            for formal, name in call.passed
            if formal == param
        )

    def chunks_of(self, kernel: Kernel) -> Axis | None:
        """The axis in whose chunks some operator runs a kernel."""
        return next((call.chunks for call in self.calls() if call.kernel is kernel and call.chunks), None)

    def turns_along(self, spare: Axis) -> int:
        """How many tasks take turns on a core, in the kernels that have a spare axis."""
        sharing = (each for each in self.schedules if spare in each.kernel.spare_axes and each.kernel.loop)
        return max((each.interleave or 1 for each in sharing), default=1)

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
