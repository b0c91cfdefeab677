"""Runs an operator: checks its arguments as its wrapper does, takes its steps, and joins its backward to autograd."""

import inspect
import math
import operator as python
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...templates.runtime import arguments as checks
from ...templates.runtime import conversions
from ..graph import FULL_NAMES, I8, Alias, Axis, Call, DType, Family, Operator, Param, Role, Step, Value, calls_in
from ..graph.terms import (
    All,
    Binary,
    Fits,
    Given,
    Literal,
    Name,
    Needs,
    Not,
    Select,
    Several,
    SizeOf,
    Some,
    Term,
    TypeOf,
)
from ..host.declarations import Declaration, extents
from ..host.wrappers import Layout, wrapper
from .kernels import run_kernel
from .maths import evaluate_maths
from .tasks import Sizes
from .values import Run
from .watching import Intermediate, Watcher

_SIGNS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": python.add, "-": python.sub, "*": python.mul, "/": python.truediv, "**": python.pow},
    **{"==": python.eq, "!=": python.ne, "<": python.lt, "<=": python.le, ">": python.gt, ">=": python.ge},
}
_SHORT_NAMES = {getattr(torch, full): short for short, full in FULL_NAMES.items()}


@dataclass(frozen=True)
class Settings:
    family: Family
    target: str  # whose branches it takes
    cores: int
    dtypes: Mapping[str, str]
    narrowed: Mapping[Value, DType] | None  # what the target's schedules round; None: nothing is rounded at all
    watcher: Watcher
    autograd: bool = False  # differentiate the forward, even where the spec has a backward of kernels


@dataclass
class Frame:
    """One call."""

    settings: Settings
    names: dict[str, Any]
    bound: dict[str, Any]
    dtypes: dict[str, str]

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.bound)

    def value(self, term: Term) -> Any:
        match term:
            case Name(name):
                return self.names.get(name)
            case Literal(value):
                return value
            case SizeOf(axis):
                return self.sizes.of(axis)
            case TypeOf(dtype):
                return self.dtypes.get(dtype.name, dtype.name)
            case Given(name):
                return self.names.get(name) is not None
            case Fits() | Needs():
                return isinstance(term, Needs)
            case Not(test):
                return not self.value(test)
            case Binary(sign, left, right):
                return _SIGNS[sign](self.value(left), self.value(right))
            case All(tests) | Some(tests):
                return (all if isinstance(term, All) else any)(map(self.value, tests))
            case Select(test, chosen, otherwise):
                return self.value(chosen if self.value(test) else otherwise)
            case Several(items):
                return tuple(map(self.value, items))
        raise TypeError(term)

    def holds(self, switch: str) -> bool:
        return self.names[switch] is not None and self.names[switch] is not False

    def round(self, tensor: torch.Tensor, dtype: DType) -> torch.Tensor:
        if self.settings.narrowed is None or dtype.kind != "float":
            return tensor
        return tensor.to(getattr(torch, FULL_NAMES[self.dtypes.get(dtype.name, dtype.name)])).double()

    def take(self, steps: Sequence[Step]) -> None:
        for axis in (axis for call in calls_in(steps) for axis in call.kernel.spare_axes):
            self.bound[axis.extent] = max(min(self.settings.cores // max(self._tasks(axis.spare), 1), axis.at_most), 1)
        for step in (step for step in steps if all(map(self.value, step.when))):
            made = [self.names.get(step.source or "")] if isinstance(step, Alias) else self._call(step)
            self.names |= dict(zip(step.results, made, strict=True))

    def _tasks(self, axes: Sequence[Axis]) -> int:
        return math.prod(self.sizes.of(axis) * (self.sizes.packing(axis).rows if axis.ragged else 1) for axis in axes)

    def _call(self, call: Call) -> list[torch.Tensor | None]:
        watcher = self.settings.watcher
        given = {formal.name: self.value(term) for formal, term in zip(call.kernel.inputs, call.arguments, strict=True)}
        run = Run(given, self.round, self.settings.narrowed or {}, watcher.observe)
        made = run_kernel(call.kernel, self.sizes, run)
        self.names |= {name: run.updated[formal.name] for formal, name in call.passed if formal.in_place}
        watcher.after(call.kernel)
        for (result, name), tensor in zip(call.made, made, strict=True):
            if name in watcher.names and tensor is not None:
                watcher.seen[name] = Intermediate(tensor.detach(), tuple(axis.name for axis in result.axes))
        return made


def _each(function: Callable[[torch.Tensor], Any], given: Any) -> Any:
    if isinstance(given, list | tuple | torch.nn.ParameterList):
        return [_each(function, each) for each in given]
    return function(given) if isinstance(given, torch.Tensor) else given


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.cpu().double() if tensor.is_floating_point() else tensor.cpu()


def _integers(dtype: DType) -> tuple[torch.dtype, ...]:
    return (torch.int8,) if dtype == I8 else checks.INDEX_TYPES


def _instance(declared: Declaration) -> Any:
    dtypes = (
        [(torch.float64,) if declared.dtype.kind == "float" else _integers(declared.dtype)] if declared.dtype else []
    )
    return getattr(checks, declared.kind)(*declared.arguments, *dtypes, **declared.options)


class EvaluatedOperator:
    def __init__(self, settings: Settings, operator: Operator) -> None:
        self.settings, self.operator, self.wrapper = settings, operator, wrapper(settings.family, operator)
        self.__name__, self.__doc__ = operator.name, operator.doc
        self.__signature__ = inspect.Signature([self._parameter(param) for param in operator.params])
        self._extents = {name: _instance(each) for name, each in extents(settings.family).items()}
        self._declarations = [_instance(each) for each in self.wrapper.declarations.values()]

    def _parameter(self, param: Param) -> inspect.Parameter:
        kind = inspect.Parameter.KEYWORD_ONLY if param.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
        default = self.operator.defaults.get(param.name, inspect.Parameter.empty)
        return inspect.Parameter(param.name, kind, default=None if isinstance(default, Term) else default)

    def apply(self, *args: Any, **kwargs: Any) -> Any:
        return self(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        operator, call = self.operator, self.__signature__.bind(*args, **kwargs)
        call.apply_defaults()
        if operator.shortcut and call.arguments[operator.shortcut[0]] is None:
            return call.arguments[operator.shortcut[1]]
        frame, first = self._checked(dict(call.arguments)), call.arguments[self.wrapper.first.name]
        with torch.set_grad_enabled(operator.differentiable and torch.is_grad_enabled()):
            results = self._results(frame)
        for param in operator.updated:
            given = call.arguments[param.name]
            given.detach().copy_(frame.names[param.name].detach().view(given.shape))
        place = (first[0] if self.wrapper.first.listed else first).device
        placed = (_each(lambda tensor: tensor.to(place), each) for each in results)
        return Frame(
            frame.settings, frame.names | dict(zip(operator.results, placed, strict=True)), frame.bound, frame.dtypes
        ).value(operator.returns)

    def _results(self, frame: Frame) -> Sequence[torch.Tensor | None]:
        """Plain maths is evaluated as it stands. Only its roundings and a backward of its own need its kernels."""
        operator, settings = self.operator, self.settings
        maths = next((each for each in operator.maths if all(frame.holds(n) == on for n, on in each.when)), None)
        by_autograd = (
            not operator.backward
            or operator.derives_backward
            or (settings.autograd and not (maths and maths.gradients))
        )
        if not maths or not by_autograd or settings.narrowed is not None:
            return (
                self._joined(frame)
                if operator.backward and not (settings.autograd and by_autograd)
                else self._forward(frame)
            )
        frame.names |= evaluate_maths(maths, frame.sizes, frame.names, settings.watcher)
        return [self._result(frame, layout) for layout in self.wrapper.layouts[: len(operator.results)]]

    def _checked(self, given: dict[str, Any]) -> Frame:
        operator = self.operator
        given |= {name: None for name, switch in operator.ignored.items() if not checks.boolean(switch, given[switch])}
        dtypes = {dtype.name: self._choice(dtype, given) for dtype in self.settings.family.dtypes}
        lists = {param.name: conversions.from_list(param.name, given[param.name], None) for param in self.wrapper.lists}
        names = {name: _each(_widened, value) for name, value in (given | lists).items()}
        for param in (param for param in operator.params if param.is_layout):
            names[param.name] = checks.is_packed(param.name, names[param.name], param.detail)
        bound = checks.bind(
            self._extents, self._declarations, dict, [names[name] for name in self.wrapper.declarations]
        )
        frame = Frame(self.settings, names, dict(bound), dtypes)
        for param in (param for param in operator.params if not (param.axes or param.is_layout)):
            names[param.name] = self._number(frame, param, names[param.name])
        for test, message in operator.demands:
            if not frame.value(test):
                raise ValueError(message)
        return frame

    def _choice(self, dtype: DType, given: Mapping[str, Any]) -> str:
        """That of the call's tensors, or if they are float64, the widest."""
        tensors = (given[param.name] for param in self.operator.params if param.axes and param.dtype == dtype)
        firsts = (each[0] if isinstance(each, list | tuple) and each else each for each in tensors)
        found = (_SHORT_NAMES.get(getattr(each, "dtype", None)) for each in firsts)
        widest = max(dtype.members, key=lambda each: each.widest).name
        return (
            self.settings.dtypes.get(dtype.name)
            or next((each for each in found if each in dtype.choices), None)
            or widest
        )

    def _number(self, frame: Frame, param: Param, given: Any) -> Any:
        if given is None and isinstance(default := self.operator.defaults.get(param.name), Term):
            return float(frame.value(default))
        match param.role:
            case Role.SCALAR:
                return None if given is None and param.optional else checks.real(param.name, given)
            case Role.INTEGER:
                return checks.whole_number(param.name, given, *param.detail)
            case Role.CHOICE:
                return checks.choice(param.name, given, param.detail)
        return checks.boolean(param.name, given) if param.role is Role.BOOL else int(given)

    def _forward(self, frame: Frame) -> list[torch.Tensor | None]:
        frame.take(self.operator.forward[self.settings.target])
        return [self._result(frame, layout) for layout in self.wrapper.layouts[: len(self.operator.results)]]

    def _result(self, frame: Frame, layout: Layout) -> torch.Tensor | None:
        if not all(map(frame.value, layout.when)):
            return None
        output, sizes, packed = layout.output, frame.sizes, layout.output.packed_axis
        dtype = (
            torch.float64
            if output.dtype.kind == "float"
            else getattr(torch, FULL_NAMES[frame.value(TypeOf(output.dtype))])
        )
        if layout.filled and not frame.value(layout.filled):
            return torch.empty(0, dtype=dtype)
        shape: list[int] = []
        for axis, size in zip(output.axes, sizes.shape(output), strict=True):
            absent = (
                packed and axis == packed.ragged and sizes.packing(packed).packed and not self.operator.packs_by_bounds
            )
            shape += frame.bound[f"{axis.extent}_shape"] if axis.rank else [] if absent else [size]
        found: torch.Tensor = frame.names[output.name].reshape(shape).to(dtype, copy=True)
        return found

    def _joined(self, frame: Frame) -> Sequence[torch.Tensor | None]:
        """With the spec's own backward."""
        operator, needs, target, forward = self.operator, self.wrapper.needs, self.settings.target, self._forward
        graded = {name: frame.names[name] for name in operator.gradients if frame.names[name] is not None}
        leaves = [each for given in graded.values() for each in (given if isinstance(given, list) else [given])]

        class Joined(torch.autograd.Function):
            @staticmethod
            def forward(ctx: Any, *_: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
                results = forward(frame)
                pairs = zip(operator.results, results, strict=True)
                ctx.mark_non_differentiable(
                    *(each for name, each in pairs if name not in operator.cotangents and each is not None)
                )
                return tuple(results)

            @staticmethod
            @torch.autograd.function.once_differentiable
            def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
                if any(map(frame.value, needs)):
                    raise RuntimeError(f"{operator.name}: this call has not written what its backward needs")
                frame.names |= {
                    operator.cotangents[name]: given[operator.results.index(name)] for name in operator.cotangents
                }
                frame.take(operator.backward[target])
                found = {name: frame.names[operator.gradients[name]] for name in graded}
                parts = [
                    each
                    for name in graded
                    for each in (found[name] if isinstance(graded[name], list) else [found[name]])
                ]
                return tuple(part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=True))

        results: Sequence[torch.Tensor | None] = Joined.apply(*leaves)
        return results
