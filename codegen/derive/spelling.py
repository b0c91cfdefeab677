"""States a derived kernel in the spec language. The parser reads that like any other, so `expand` can show it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from ..errors import Location
from ..graph import F32, Kernel, Param, Phase, Role, Store, Value, Walk, cone, operand_type, ops
from .names import Names
from .stages import Job, Operand, Step, steps_of, value_of

Line = tuple[str, Location]  # with the place in the spec that it comes from
INDENT = "    "
ATOM = 9
MOST_LETTERS = 70  # of an expression with no name
# How tightly each binds, as in Python.
_SIGNS = {
    **dict(zip(ops.COMPARISONS, ((sign, 2) for sign in ("<", "<=", ">", ">=", "==", "!=")), strict=True)),
    **{ops.OR: ("|", 3), ops.AND: ("&", 4), ops.ADD: ("+", 5), ops.SUB: ("-", 5), ops.MUL: ("*", 6)},
    **{ops.DIV: ("/", 6), ops.FLOORDIV: ("//", 6), ops.MOD: ("%", 6), ops.POW: ("**", 8)},
}
_PREFIXES = {ops.NEG: "-", ops.NOT: "~"}


def indented(lines: Iterable[Line]) -> list[Line]:
    return [(INDENT + text, where) for text, where in lines]


def listed(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"({', '.join(names)})"


def _walks(walks: Sequence[Walk]) -> str:
    names = ((f"blocks({walk.axis.name})" if walk.blocked else walk.axis.name, walk.backwards) for walk in walks)
    return listed([f"reversed({name})" if backwards else name for name, backwards in names])


def _number(number: float) -> str:
    return str(int(number)) if abs(number) < 2**53 and number.is_integer() else repr(number)


def type_of(param: Param) -> str:
    text = param.dtype.name + f"[{', '.join(a.name for a in param.declared or param.axes)}]" * bool(param.axes)
    if param.is_result:
        text = f"{param.role.value}[{text}{f', {_number(param.fill)}' * bool(param.fill)}]"
    text = f"List[{text}]" if param.listed else f"InOut[{text}]" if param.in_place else text
    return f"Optional[{text}]" if param.optional or param.on_demand else text


def _tensor(param: Param) -> str:
    return ".".join(filter(None, [param.name, param.part_name]))


def spell_kernel(kernel: Kernel, taken: Iterable[str]) -> list[Line]:
    """Of one that has no stages yet. `taken` has the names at the top of the spec."""
    parameters = ", ".join(f"{param.name}: {type_of(param)}" for param in kernel.params)
    head = [f"@kernel(tasks={_walks(kernel.tasks)})", f"def {kernel.name}({parameters}):"]
    head += [f"{INDENT}{kernel.doc!r}"] * bool(kernel.doc)
    body = _Speller(kernel, Names([*taken, *(param.name for param in kernel.params)])).body()
    return [*((text, kernel.where) for text in head), *indented(body)]


class _Speller:
    def __init__(self, kernel: Kernel, names: Names) -> None:
        self.kernel, self.names, self.stage_names = kernel, names, Names(())
        self.carries = {carry: names.fresh(carry.name) for carry in kernel.carries if carry.update in kernel.values}
        self.known = {window.inside: f"within({axis.name})" for axis, window in kernel.windows.items() if window.inside}
        self.operands: dict[Job, str] = {}
        self.lines: list[Line] = []
        self.shared: set[Value] = set()  # what gets a name where it is first spelled

    def body(self) -> list[Line]:
        kernel, stepped = self.kernel, {walk.axis for walk in self.kernel.loop}
        steps = steps_of(kernel) if any(value.op is ops.DOT for value in kernel.values) else self._one_for_each_phase()
        self._ranges()
        uses = Counter(each for value in kernel.values for each in value.args) + Counter(s.value for s in kernel.stores)
        floating = [v for v in cone(kernel.values, self.known.__contains__) if v.args and v not in kernel.staging]
        floating = [v for v in floating if (uses[v] > 1 or kernel.name_of(v)) and v.op not in (ops.COPY, ops.RENAME)]
        self._define(each for each in floating if not kernel.walked_by(each) & stepped)
        self._stages(step for step in steps if step.phase is Phase.BEFORE)
        if kernel.loop:
            for carry, name in self.carries.items():
                arguments = [self.spell(carry.initial), *(axis.name for axis in carry.axes)]
                self.lines.append((f"{name} = carry({', '.join(arguments)})", carry.where))
            outer, self.lines, before = self.lines, [], dict(self.known)
            self._define(floating)
            self._stages(step for step in steps if step.phase is Phase.LOOP)
            if self.carries:
                updates = ", ".join(self.known[carry.update] for carry in self.carries)
                self.lines.append((f"{', '.join(self.carries.values())} = {updates}", kernel.where))
            self.lines = [*outer, (f"for _ in {_walks(kernel.loop)}:", kernel.where), *indented(self.lines)]
            self.known = before | {carry.update: name for carry, name in self.carries.items()}
        self._stages(step for step in steps if step.phase is Phase.AFTER)
        return self.lines

    def _one_for_each_phase(self) -> list[Step]:
        kernel, steps = self.kernel, {phase: Step("vector", phase) for phase in Phase}
        phase_of = {value: stage.phase for value, stage in kernel.staging.items()}
        taken = [(each, phase_of.get(user)) for user in kernel.values for each in user.args]
        taken += [(each, None) for carry in self.carries for each in (carry.initial, carry.update)]
        for value, phase in [*taken, *((store.value, store.stage.phase) for store in kernel.stores)]:
            if phase_of.get(value, phase) != phase and value not in steps[phase_of[value]].jobs:
                steps[phase_of[value]].jobs.append(value)
        for store in kernel.stores:
            steps[store.stage.phase].jobs.append(store)
        return [step for step in steps.values() if step.jobs]

    def _ranges(self) -> None:
        self.lines += [(f"limit({axis.name}, {most})", self.kernel.where) for axis, most in self.kernel.limits.items()]
        for axis, window in self.kernel.windows.items():
            arguments = [axis.name, *map(self.spell, window.stated)]
            arguments += [f"picks={self.spell(window.picks)}"] if window.picks else []
            text = (
                f"divide({axis.name}, among={window.among.name})" if window.among else f"window({', '.join(arguments)})"
            )
            self.lines.append((text, window.where))

    def _define(self, values: Iterable[Value]) -> None:
        for value in (value for value in values if value not in self.known):
            self.known[value] = self._assign(value, self._expression(value)[0])

    def _assign(self, value: Value, text: str, suffix: str = "") -> str:
        carried = (f"{name}_next" for carry, name in self.carries.items() if carry.update is value)
        usual = (
            "test" if value.dtype.kind == "bool" else "rows" if value.tensors else "part" if value.reduces else "term"
        )
        name = self.names.fresh(next(carried, self.kernel.name_of(value) or usual) + suffix)
        self.lines.append((f"{name} = {text}", value.where))
        return name

    def _stages(self, steps: Iterable[Step]) -> None:
        for step in steps:
            outer, self.lines, before = self.lines, [], dict(self.known)
            roots = [
                *map(value_of, step.jobs),
                *(each for job in step.jobs if isinstance(job, Store) for each in job.tests),
            ]
            formed = [each for each in cone(roots, self._is_given) if each not in before]
            uses = Counter(each for value in formed for each in value.args) + Counter(roots)
            self.shared = {
                v for v in formed if v.args and (uses[v] > 1 or self.kernel.name_of(v)) and v.op is not ops.COPY
            }
            self.shared -= {v for v in formed if v.op is ops.RENAME and v.source.op is ops.TENSOR}
            self.shared -= {each for v in formed if v.op is ops.DOT for each in cone(v.args)}
            passed = [job for job in step.jobs if isinstance(job, Value)]
            for value in (each for each in formed if each in passed):
                self.known[value] = self._own_name(value)
            for job in (job for job in step.jobs if isinstance(job, tuple)):
                self.operands[job] = self._operand(job, step, before)
            stores = {job: self._store(job) for job in step.jobs if isinstance(job, Store)}
            self.lines += _guarded(stores, 0)
            first = step.jobs[0]
            subject = (
                first.param.name
                if isinstance(first, Store)
                else self.operands.get(first) or self.known[value_of(first)]
            )
            name = self.stage_names.fresh(
                f"{'write' if isinstance(first, Store) else 'form'}_{subject.removesuffix('_next')}".lower()
            )
            split = f", split={step.split.name}" if step.split else ""
            self.lines = [
                *outer,
                (f'with {step.engine}("{name}"{split}):', value_of(first).where),
                *indented(self.lines),
            ]
            self.known, self.shared = before | {value: self.known[value] for value in passed}, set()

    def _is_given(self, value: Value) -> bool:
        return value in self.known or value.op is ops.CARRY

    def _own_name(self, value: Value) -> str:
        """Of a value that belongs to the stage at hand."""
        if value in self.known:
            return self.known[value]
        text = self._expression(value)[0]
        return self._assign(
            value, f"{text} * 1.0" if value.op is ops.COPY and text.replace(".", "_").isidentifier() else text
        )

    def _operand(self, job: Operand, step: Step, before: dict[Value, str]) -> str:
        """A ring has one type. So the cube gets a copy of what others read as well, or this stage does not form."""
        value, dtype = job
        others = [each for each in step.jobs if not isinstance(each, Store) and each != job and value_of(each) is value]
        is_own = value not in before and (value.args or value.op is ops.FETCH) and value.source.op is not ops.TENSOR
        if is_own and (value.dtype == dtype or not others):
            self.known[value] = self._own_name(value)
            return self.known[value]
        text = f"{self.spell(value, 6)} * 1.0" if dtype == F32 else f"rounded({self.spell(value)}, {dtype.name})"
        return self._assign(value, text, f"_{dtype.name}")

    def _store(self, store: Store) -> str:
        value = self.spell(store.value)
        if tests := store.tests:
            return f"scatter{'_add' * bool(store.live)}({store.param.name}, {value}, {self._indices(tests)})"
        if store.targets:
            return f"scatter_add({', '.join(each.name for each in store.targets)}, {value})"
        return f"{_tensor(store.param)} {'+=' if store.param.role is Role.SUM else '='} {value}"

    def _indices(self, tests: Sequence[Value]) -> str:
        return ", ".join(f"{each.axis.name}={self.spell(each.args[0])}" for each in tests)

    def spell(self, value: Value, within: int = 0) -> str:
        if value in self.known:
            return self.known[value]
        text, binding = self._expression(value)
        if value in self.shared or (
            len(text) > MOST_LETTERS and self.shared and value in self.kernel.staging and value.op is not ops.DOT
        ):
            self.known[value] = self._assign(value, text)
            return self.known[value]
        return f"({text})" if binding < within else text

    def _expression(self, value: Value) -> tuple[str, int]:
        op, args = value.op, value.args
        if op in _SIGNS:
            sign, binding = _SIGNS[op]
            left, right = binding + (binding in (2, 8)), binding + 1
            return f"{self.spell(args[0], left)} {sign} {self.spell(args[1], right)}", binding
        if op in _PREFIXES:
            return _PREFIXES[op] + self.spell(args[0], 8), 7
        if op is ops.CONSTANT:
            return _number(value.number), 7 if math.copysign(1, value.number) < 0 else ATOM
        if op is ops.COPY:
            return self.spell(args[0], ATOM), ATOM
        if op is ops.SWITCH:
            tests = " and ".join(name for name, _ in value.when)
            return f"{self.spell(args[0], 1)} if {tests} else {self.spell(args[1])}", 0
        return self._atom(value), ATOM

    def _atom(self, value: Value) -> str:
        op, axis = value.op, value.axis.name
        if op in (ops.TENSOR, ops.SCALAR):
            return _tensor(value.param)
        if op in (ops.EXTENT, ops.LENGTH, ops.CARRY):
            return self.carries[value.carry] if op is ops.CARRY else axis
        if op in (ops.POSITION, ops.VISITED):
            return f"{'position' if op is ops.POSITION else 'within'}({axis})"
        if op is ops.FETCH:
            return f"gather({', '.join(param.name for param in value.params)})"
        if op in (ops.GATHER, ops.LOOKUP):
            return f"gather({value.param.name}, {self._indices(value.args)})"
        given = (self.operands.get((each, operand_type(value))) if op is ops.DOT else None for each in value.args)
        arguments = [name or self.spell(each) for name, each in zip(given, value.args, strict=True)]
        arguments += [f"{old.name}={new.name}" for old, new in value.renaming.items()]
        arguments += [axis] * (op is ops.WITHIN) + [f"over={axis}"] * (value.reduces or op is ops.CUMSUM)
        arguments += ["reverse=True"] * value.reverse + ["exclusive=True"] * value.exclusive
        if value.rounding and not (
            op is ops.DOT and value.rounding != F32 and value.rounding in (e.dtype for e in value.args)
        ):
            arguments.append(value.rounding.name if op is ops.ROUNDED else f"dtype={value.rounding.name}")
        return f"{op.name}({', '.join(arguments)})"


def _guarded(texts: dict[Store, str], depth: int) -> Iterator[Line]:
    """Stores, under the switches that they depend on."""
    for switch, run in groupby(texts, lambda store: store.when[depth][0] if len(store.when) > depth else ""):
        stores = list(run)
        if not switch:
            yield from ((texts[store], store.where) for store in stores)
        for holds, head in ((True, f"if {switch}:"), (False, "else:")) if switch else ():
            arm = list(_guarded({store: texts[store] for store in stores if store.when[depth][1] == holds}, depth + 1))
            if arm or holds:
                yield from [(head, stores[0].where), *indented(arm or [("pass", stores[0].where)])]
