"""An operator as a Python function: its signature, its checks, and what it tells autograd."""

from dataclasses import dataclass

from ..graph import F32, I8, I32, Family, Operator, Param, Role, calls_in, ops
from ..graph.terms import Guard, Term, assuming, joined, opposite
from .bodies import Body, body
from .declarations import Declaration, declarations
from .launches import View, view
from .splits import Split, leading_extents, splits


@dataclass(frozen=True)
class Layout:
    """The shape and type of an output."""

    output: Param
    when: Guard  # unless these hold, it is None
    filled: Term | None  # unless this does, it has no elements


@dataclass(frozen=True)
class Wrapper:
    operator: Operator
    inputs: list[Param]  # what reaches the kernels
    first: Param  # a tensor that is always given
    lists: list[Param]  # that a caller may give as lists of integers
    conversions: dict[str, list[str]]  # the tensors that each function of `conversions.py` gets
    declarations: dict[str, Declaration]
    layouts: list[Layout]
    needs: dict[Term, Term]  # tests under which the forward has not written what is saved, each with what it lacked
    forward: Body
    backward: Body | None
    omitted: dict[str, str]  # the inputs that the backward says nothing of, each with the place where it should
    splits: dict[str, Split]
    updates: list[tuple[str, View]]  # how kernels see each tensor that they update

    @property
    def shapes(self) -> dict[str, tuple[tuple[str, ...], ...]]:
        """Of the tensors that can be split."""
        names = [*(param.name for param in self.inputs if param.role is Role.INPUT), *self.operator.results]
        found = {name: leading_extents(self.operator.types[name]) for name in names}
        return {name: shapes for name, shapes in found.items() if not self.splits.keys().isdisjoint(shapes[0])}

    @property
    def flat(self) -> tuple[str, ...]:
        return tuple(param.name for param in self.inputs if param.flat and param.name in self.shapes)


def wrapper(family: Family, operator: Operator) -> Wrapper:
    params, outputs, gradients = operator.params, operator.outputs, list(operator.gradients.values())
    tests = [*operator.empty_unless.values(), *(test for each in outputs for test in operator.exists[each.name])]
    mentioned = {name for step in operator.steps() for name in step.uses} | {
        name for test in tests for name in test.names()
    }
    return Wrapper(
        operator=operator,
        inputs=[param for param in params if param.role not in (Role.CHOICE, Role.INTEGER) or param.name in mentioned],
        first=next(param for param in params if param.axes and not param.optional),
        lists=[
            param
            for param in params
            if param.dtype.blank == -1 and len(param.axes) == 1 and param.role is not Role.PAGES and not param.in_place
        ],
        conversions=_conversions(family, operator),
        declarations=declarations(family, operator),
        layouts=[_layout(operator, output) for output in outputs],
        needs=_needs(operator),
        forward=body(family, operator, operator.forward, [output.name for output in outputs], operator.results),
        backward=body(family, operator, operator.backward, gradients, gradients) if operator.backward else None,
        omitted={name: f"{family.name}/{where.brief}" for name, where in operator.omitted.items()},
        splits={} if operator.internal or operator.updated else splits(family, operator),
        updates=list(
            dict.fromkeys(
                (name, view(family, call.kernel, formal))
                for call in operator.calls()
                for formal, name in call.passed
                if formal.in_place and len(operator.calls()) > 1
            )
        ),
    )


def _conversions(family: Family, operator: Operator) -> dict[str, list[str]]:
    """Autocast is for products of floats. An operator that has none is left in f32, if it can be."""
    values = (value for steps in operator.forward.values() for call in calls_in(steps) for value in call.kernel.values)
    working = family.working_type
    multiplies = any(value.op is ops.DOT and value.args[0].dtype != I8 for value in values)
    casts = working.is_variable and ("f32" not in working.choices or multiplies)
    wanted = {"autocast": working if casts else None, "widened": F32, "narrowed": I32}
    tensors = [param for param in operator.params if param.role is Role.INPUT and not param.in_place]
    return {
        name: found
        for name, dtype in wanted.items()
        if (found := [each.name for each in tensors if each.dtype == dtype])
    }


def _layout(operator: Operator, output: Param) -> Layout:
    filled = operator.empty_unless.get(output.name)
    assured = assuming((), filled) if filled else ()
    return Layout(output, tuple(test for test in operator.exists[output.name] if test not in assured), filled)


def _needs(operator: Operator) -> dict[Term, Term]:
    needs: dict[Term, Term] = {}
    for call in (call for steps in operator.backward.values() for call in calls_in(steps)):
        for name in (name for name in operator.saved if name in call.uses):
            when = assuming(call.when, *operator.exists[name])
            needs |= {
                joined((*when, opposite(test))): test for test in operator.written[name] or () if test not in when
            }
    return needs
