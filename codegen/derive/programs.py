"""From the maths of an operator to its kernels and their calls, forward and backward."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

from ..graph import F32, UNIT, Axis, Condition, DType, Kernel, Maths, Param, Role, Value, cone, ops
from ..targets import ALL_TARGETS, TARGETS, Target
from .algebra import Algebra, is_scaled, memory_order
from .costs import rates_of
from .fusion import Fusion
from .gradients import gradients
from .groups import stored_type
from .kernels import Launch, make_kernel
from .names import Names
from .nodes import RESULT, ROWS, SCATTER, WEIGHT
from .normal import normal_forms
from .shapes import Shape
from .spelling import Line, indented, spell_kernel
from .warp_groups import suits_groups

WORTH_SKIPPING = 0.85  # a kernel gets a version without a gradient if that takes at most this share of its time
MOST_VERSIONS = 2
_USUAL_NAMES = {ops.DOT: "product", WEIGHT: "weights", ops.SUM: "total", ops.MAX: "top", ops.MIN: "least", ROWS: "rows"}


@dataclass
class Writer:
    """Collects the kernels of one operator, over all settings of its switches."""

    operator: str
    spec_names: Iterable[str]
    names: Names  # of kernels, and of what the operator holds
    can_run: Callable[[list[Line], Target], bool]  # whether a kernel's text is legal, with the default schedule
    gradient_names: dict[str, str] = field(default_factory=dict)
    kernels: dict[tuple[str, ...], tuple[str, list[Line]]] = field(
        default_factory=dict
    )  # by their text, without a name
    at_risk: set[DType] = field(default_factory=set)  # the types that need other kernels where they are f16
    tensors: dict[Condition, dict[str, Hashable]] = field(default_factory=dict)  # what each name has been given to
    _verdicts: dict[tuple[tuple[Line, ...], Target], bool] = field(default_factory=dict)

    def accepts(self, kernel: Kernel, target: Target) -> bool:
        lines = spell_kernel(replace(kernel, name="tried"), self.spec_names)
        if (key := (tuple(lines), target)) not in self._verdicts:
            self._verdicts[key] = self.can_run(lines, target)
        return self._verdicts[key]


@dataclass(frozen=True)
class Program:
    forward: list[Line]
    backward: list[Line]


def _axis_order(params: Sequence[Param]) -> list[Axis]:
    """Those that lie nearest the end of some tensor come last, and sequences first."""
    reach: dict[Axis, float] = {}
    for param in sorted(params, key=lambda each: (each.dtype.kind != "float", -len(each.axes))):
        is_matrix = len(param.axes) > 1 and param.dtype.kind == "float"
        for place, axis in enumerate(param.axes):
            reach.setdefault(axis, len(param.axes) - place + (0 if is_matrix else 0.5))
    sequences = {axis.ragged for axis in reach}
    returned = {axis for param in params if param.is_result for axis in param.axes}
    return sorted(reach, key=lambda axis: (axis not in sequences, not axis.dynamic, -reach[axis], axis not in returned))


def derive_programs(
    writer: Writer, maths: Maths, kept: Sequence[str], graded: Sequence[str] | None, in_f16: bool = False
) -> dict[str, Program]:
    """By target. `kept` has the named values that a written backward uses, and `graded` the inputs with gradients."""
    stated = [*maths.results.values(), *(maths.gradients or {}).values(), *(maths.names[name] for name in kept)]
    tensors = [*(each.param for each in maths.inputs.values()), *maths.results]
    algebra = Algebra(_axis_order(tensors), tensors[-1].where, in_f16)
    roots = [each for each in cone(stated) if each in stated]
    made = normal_forms(algebra, [*roots, *maths.inputs.values(), *maths.cotangents.values()], graded is not None)
    for name, value in maths.names.items():
        if value in made and made[value].args:
            algebra.names[made[value].args[0] if made[value].op is ops.DETACH else made[value]] = name

    for value in cone(made[root] for root in roots):
        if value.op in _USUAL_NAMES:
            algebra.names.setdefault(value, _USUAL_NAMES[value.op])

    def result(value: Value, param: Param) -> Value:
        algebra.where = param.where if param.role is Role.OUT else value.where
        inner, name = value, f"{param.name}_sum"
        while inner.reduces or inner.op is SCATTER or is_scaled(inner):
            algebra.names |= {} if is_scaled(inner) else {inner: algebra.names.get(inner, name)}
            inner, name = inner.args[0], f"{param.name}_part"
            if inner.op is ops.ROUNDED:
                break
        return algebra.node(RESULT, [value], param.axes, param.dtype, params=(param,))

    held = (Param(n, Role.OUT, F32, maths.names[n].axes, maths.names[n].where) for n in kept)
    results = [result(made[maths.results.get(p) or maths.names[p.name]], p) for p in (*maths.results, *held)]
    if maths.gradients is not None:
        found = {name: made[value] for name, value in maths.gradients.items()}
    else:
        seeds = [
            (made[v], made[maths.cotangents[p.name]]) for p, v in maths.results.items() if p.name in maths.cotangents
        ]
        found = gradients(
            algebra, seeds, {name: made[maths.inputs[name]] for name in graded or () if name in maths.inputs}
        )
    ends = {}
    for name in (name for name in graded or () if name in maths.inputs):
        own = maths.inputs[name].param
        param = Param(writer.gradient_names[name], Role.INPUT, own.dtype, own.axes, own.where)
        ends[name] = result(found.get(name) or algebra.value(0.0), param)
    writer.at_risk |= algebra.at_risk
    written, homes, programs = _Tensors(writer.tensors.setdefault(maths.when, {})), None, {}
    usual = {value: memory_order(value) for value in cone([*results, *ends.values()])}

    def accepts(target: Target, shape: Shape) -> bool:
        return writer.accepts(make_kernel(algebra, shape, usual, Names(writer.spec_names)).kernel, target)

    for target in TARGETS.values():
        fusion = Fusion(algebra, results, [*ends.values()], rates_of(target), partial(accepts, target))
        homes, shapes = fusion.divide(homes)
        programs[target.name] = _Caller(writer, algebra, fusion, shapes, ends, written, target).program()
    return programs


@dataclass
class _Tensors:
    """What kernels write. All targets agree on them."""

    kinds: dict[str, Hashable]  # of the names that these switches have, in f16 too
    names: dict[Value, str] = field(default_factory=dict)
    layouts: dict[Value, tuple[Axis, ...]] = field(default_factory=dict)

    def name(self, root: Value, hint: str, is_forward: bool, names: Names) -> str:
        kind = hint, is_forward, self.layouts[root], stored_type(root)
        alike = (name for name, own in self.kinds.items() if own == kind and name not in self.names.values())
        self.kinds[name := next(alike, "") or names.fresh(hint)] = kind
        return name


class _Caller:
    def __init__(
        self,
        writer: Writer,
        algebra: Algebra,
        fusion: Fusion,
        shapes: Sequence[Shape],
        ends: Mapping[str, Value],
        tensors: _Tensors,
        target: Target,
    ) -> None:
        self.writer, self.algebra, self.fusion, self.target = writer, algebra, fusion, target
        self.shapes, self.inputs, self.names, self.layouts = shapes, list(ends), tensors.names, tensors.layouts
        self.serves: dict[Value, set[str]] = {end: {name} for name, end in ends.items()}  # the gradients that need each
        for group in (shape.group for shape in reversed(shapes)):
            served = {name for root in group.roots for name in self.serves.setdefault(root, set())}
            for leaf in group.leaves:
                self.serves.setdefault(leaf, set()).update(served)
        for root in (root for each in shapes for root in each.group.roots if root not in self.names):
            self.layouts[root] = self._layout(root)
            hint, is_forward = algebra.hint(root), root in fusion.forward
            self.names[root] = (
                root.param.name if root.op is RESULT else tensors.name(root, hint, is_forward, writer.names)
            )

    def _layout(self, root: Value) -> tuple[Axis, ...]:
        """What kernels take in blocks comes last. Where they agree, it is that of a tensor with the same axes."""
        indexed = any(each.op is ROWS and each.args[0] is root for each in self.fusion.values)
        if root.op in (RESULT, SCATTER) or indexed:
            return memory_order(root)
        users = [shape for shape in self.shapes if root in (*shape.group.roots, *shape.group.sources)]
        singly = {axis: sum(axis in shape.singles for shape in users) for axis in root.axes}
        own = sorted(root.axes, key=lambda a: (not any(b.ragged == a for b in root.axes), not a.ragged, -singly[a]))
        if len(own) > 2 and singly[own[1]] < singly[own[-1]]:
            own.append(own.pop(1))
        shown = (each.param.axes for each in self.fusion.values if each.op in (RESULT, ops.TENSOR))
        alike = (axes for axes in shown if len(axes) > 1 and UNIT not in axes and {*axes} == {*own})
        return next((axes for axes in alike if singly[axes[-1]] <= singly[own[-1]]), tuple(own))

    def program(self) -> Program:
        forward = [shape for shape in self.shapes if shape.group.roots[0] in self.fusion.forward]
        calls, backward = [self._call(self._launch(shape)) for shape in forward], []
        for served, run in groupby((each for each in self.shapes if each not in forward), self._served):
            lines = [line for shape in run for line in self._versions(shape)]
            test = " or ".join(f"needs({name})" for name in served)
            backward += lines if served == self.inputs else [(f"if {test}:", lines[0][1]), *indented(lines)]
        return Program(calls, backward)

    def _served(self, shape: Shape) -> list[str]:
        return [name for name in self.inputs if any(name in self.serves[root] for root in shape.group.roots)]

    def _versions(self, shape: Shape) -> list[Line]:
        """Where one kernel forms several gradients, lighter ones run if one of those is not needed."""
        roots, lighter = shape.group.roots, dict[str, tuple[float, Shape]]()
        for name in self._served(shape):
            dropped = {root for root in roots if self.serves[root] == {name}}
            if dropped and len(dropped) < len(roots):
                share, other = self.fusion.without(shape.group, dropped)
                lighter |= {name: (share, other)} if other and share <= WORTH_SKIPPING else {}
        lines, where = list[Line](), roots[0].where
        for name in sorted(lighter, key=lambda each: lighter[each][0])[:MOST_VERSIONS]:
            lines += [
                (f"{'elif' if lines else 'if'} not needs({name}):", where),
                *indented(self._calls(lighter[name][1])),
            ]
        return [*lines, ("else:", where), *indented(self._calls(shape))] if lines else self._calls(shape)

    def _calls(self, shape: Shape) -> list[Line]:
        """Without warp groups, a GPU's registers cannot hold a wide matrix beside one that is added to memory."""
        added = {root for root in shape.flow.added if len(root.axes) > 1}
        launch = self._launch(shape)
        refining = (each for each in ALL_TARGETS.values() if each.refines == self.target.name)
        if added and suits_groups(launch.kernel) and any(self.writer.accepts(launch.kernel, each) for each in refining):
            halves = [self.fusion.without(shape.group, each)[1] for each in (added, {*shape.group.roots} - added)]
            if all(halves):
                text, where = self._call(launch)
                apart = [self._call(self._launch(half)) for half in halves if half]
                head = f"if fits({self._stated(launch)}):"
                return [(head, where), *indented([(text, where)]), ("else:", where), *indented(apart)]
        return [self._call(launch)]

    def _launch(self, shape: Shape) -> Launch:
        return make_kernel(self.algebra, shape, self.layouts, Names(self.writer.spec_names))

    def _stated(self, launch: Launch) -> str:
        """The name of its kernel, which is stated once however often it runs."""
        writer = self.writer
        text = tuple(text for text, _ in spell_kernel(replace(launch.kernel, name=""), writer.spec_names))
        if text not in writer.kernels:
            last = [root for root in launch.results if root.op is RESULT] or launch.results[-1:]
            launch.kernel.name = writer.names.fresh(
                "_".join([writer.operator[:24], *map(self.names.__getitem__, last)])
            )
            writer.kernels[text] = launch.kernel.name, spell_kernel(launch.kernel, writer.spec_names)
        return writer.kernels[text][0]

    def _call(self, launch: Launch) -> Line:
        arguments = ", ".join(self.names.get(each) or each.param.name for each in launch.arguments)
        results = ", ".join(map(self.names.__getitem__, launch.results))
        return f"{results} = {self._stated(launch)}({arguments})", launch.kernel.where
