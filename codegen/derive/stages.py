"""Deals a kernel's values to stages: products to the cube, and the rest to vector stages that both cores can share."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

from ..graph import (
    I8,
    I32,
    Axis,
    DType,
    Engine,
    Kernel,
    Param,
    Phase,
    Role,
    Store,
    Value,
    Walk,
    cone,
    operand_type,
    ops,
)

Operand = tuple[Value, DType]  # a value, as the cube takes it
Job = Value | Operand | Store


@dataclass
class Step:
    """A stage, by what leaves it. It forms for itself all else that it needs."""

    engine: Engine
    phase: Phase
    jobs: list[Job] = field(default_factory=list)
    split: Axis | None = None


def value_of(job: Job) -> Value:
    return job if isinstance(job, Value) else job.value if isinstance(job, Store) else job[0]


def is_read(operand: Value, dtype: DType) -> bool:
    """Whether the cube takes it straight from its tensor."""
    source = operand.source
    return source.op is ops.TENSOR and operand.dtype == dtype and _is_dense(source.param, source.axes)


def _is_exact(value: Value) -> bool:
    return value.op is ops.DOT and operand_type(value) == I8


def _is_dense(param: Param, lanes: Sequence[Axis]) -> bool:
    return param.axes[-1] in lanes or param.axes[-1].at_most == 1


def crossed(value: Value) -> set[Axis]:
    """The axes along which an element of it needs others, or memory."""
    if value.op in (ops.GATHER, ops.FETCH):
        last = value.params[0].axes[-1]
        return {last if last in value.axes else value.axes[-1]}
    return {value.axis} if value.op in (*ops.REDUCTIONS, ops.CUMSUM) else value.renamed


def possible_splits(kernel: Kernel, job: Job, formed: Iterable[Value]) -> list[Axis]:
    """`formed` has what its stage computes for it."""
    value = value_of(job)
    lanes = kernel.store_axes(job) if isinstance(job, Store) else value.axes
    banned = {axis for each in formed if each is not value for axis in crossed(each)}
    if isinstance(job, Store) and (job.live or job.targets):
        banned |= {*lanes[1:]}
    elif isinstance(job, Store) and job.param.role is Role.SUM and value.op is ops.SUM and {*lanes} == {*value.axes}:
        users = [each for each in kernel.values if value in each.args] + [s for s in kernel.stores if s.value is value]
        if users == [job] and value in formed:  # each core adds its part
            return [axis for axis in (*lanes, value.axis) if axis not in banned]
    return [axis for axis in lanes if axis not in banned | (crossed(value) if value in formed else set())]


def best_split(kernel: Kernel, splits: Sequence[Axis], values: Iterable[Value]) -> Axis | None:
    """Halves along the first dimension of a matrix are dense."""
    lasts = {value.axes[-1] for value in values if len(value.axes) > 1}
    return min(splits, key=lambda a: (a in lasts, a.at_most < 16, Walk(a, True) not in kernel.tasks), default=None)


def steps_of(kernel: Kernel) -> list[Step]:
    return _Dealer(kernel).steps()


class _Dealer:
    """Within a phase, vector work has even levels and products have odd ones. Each is as early as it can be."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel, self.updates = kernel, {carry.update for carry in kernel.carries}
        self.uses = Counter(each for value in kernel.values for each in value.args)
        self.uses.update([*self.updates, *(store.value for store in kernel.stores)])
        self.on_cube: set[Value] = set()
        self.levels: dict[Value, int] = {}
        self.banned: dict[Value, set[Axis]] = {}
        self.jobs: dict[Job, tuple[Phase, int]] = {}
        self.passes = cache(self._passes)
        for value in cone(kernel.values, lambda each: each.op is ops.CARRY):
            if value in kernel.staging:
                self._rank(value)

    def _phase(self, value: Value) -> Phase:
        return self.kernel.staging[value].phase

    def _place(self, value: Value) -> tuple[Phase, int]:
        return self._phase(value), self.levels[value]

    def _rank(self, value: Value) -> None:
        near = [each for each in value.args if each in self.levels and self._phase(each) is self._phase(value)]
        alone = all(each in self.on_cube and self.uses[each] == 1 and {*each.axes} == {*value.axes} for each in near)
        alone &= not any(map(_is_exact, near))
        if value.op is ops.ADD and len(near) == 2 and alone and near[1].op is ops.DOT and value not in self.updates:
            self.on_cube.add(value)
            level = max(self.levels[each] for each in near)
            self.levels |= {each: level for each in cone([value], lambda v: v.op is ops.DOT)}
        elif value.op is ops.DOT:
            self.on_cube.add(value)
            self.levels[value] = max((self.levels[each] + 1 + (each in self.on_cube) for each in near), default=1)
        else:
            level = max((self.levels[each] + (each in self.on_cube) for each in near), default=0)
            banned = crossed(value).union(*(self.banned[each] for each in near if self.levels[each] == level))
            if banned.issuperset(value.axes) and banned != crossed(value):
                level, banned = level + 2, crossed(value)
            self.levels[value], self.banned[value] = level, banned

    def _passes(self, value: Value) -> tuple[bool, int]:
        """Whether a later stage had better take a value than form it again, and how much then passes."""
        if value not in self.levels:
            return False, 0
        size = 64 ** len(value.axes)
        if value in self.on_cube or value in self.updates or crossed(value):
            return True, size
        again = sum(self.passes(each)[1] for each in set(value.args))
        return (True, size) if size <= again and value.dtype.kind == "float" else (False, again)

    def _formed(self, job: Job) -> list[Value]:
        """What the job's stage computes for it."""
        place, roots = self.jobs[job], job.needs if isinstance(job, Store) else [value_of(job)]

        def foreign(value: Value) -> bool:
            return value not in self.levels or (self._place(value) != place and self.passes(value)[0])

        return [each for each in cone(roots, foreign) if not foreign(each)]

    def _add(self, job: Job, place: tuple[Phase, int]) -> None:
        if job in self.jobs:
            return
        self.jobs[job] = place
        formed = self._formed(job)
        for value in (each for each in formed if each.op is ops.DOT):
            for operand in (each for each in value.args if not is_read(each, operand_type(value))):
                self._add((operand, operand_type(value)), self._operand_place(operand, *place))
        taken = [each for value in formed if value.op is not ops.DOT for each in value.args] + [value_of(job)]
        for value in (each for each in taken if each in self.levels and each not in formed):
            self._add(value, self._place(value))

    def _operand_place(self, operand: Value, phase: Phase, level: int) -> tuple[Phase, int]:
        """For a product that has this place. What no step changes is formed before the loop."""
        if operand in self.levels and (operand not in self.updates or phase is Phase.LOOP):
            return self._phase(operand), self.levels[operand] + (operand in self.on_cube)
        stepped = self.kernel.walked_by(operand) & {walk.axis for walk in self.kernel.loop}
        return (Phase.BEFORE, 0) if phase is Phase.LOOP and not stepped else (phase, level - 1)

    def _store_place(self, store: Store) -> tuple[Phase, int]:
        phase, value = store.stage.phase, store.value
        if value not in self.levels or self._phase(value) is not phase:
            return phase, max(
                (level + level % 2 for v, level in self.levels.items() if self._phase(v) is phase), default=0
            )
        direct = (
            store.param.role is Role.OUT and self.uses[value] == 1 and not (store.when or store.at or self.kernel.cut)
        )
        direct &= {*value.axes} == {*self.kernel.store_axes(store)} and _is_dense(store.param, value.axes)
        direct &= store.param.dtype == I32 if _is_exact(value) else store.param.dtype.kind == "float"
        return phase, self.levels[value] + (value in self.on_cube and not direct)

    def steps(self) -> list[Step]:
        for carry in (each for each in self.kernel.carries if each.update in self.levels):
            for value in (each for each in (carry.initial, carry.update) if each in self.levels):
                self._add(value, self._place(value))
        for store in self.kernel.stores:
            self._add(store, self._store_place(store))
        steps: list[Step] = []
        for phase in Phase:
            for level in sorted({level for own, level in self.jobs.values() if own is phase}):
                jobs = [job for job, place in self.jobs.items() if place == (phase, level)]
                steps += self._by_shape(phase, jobs) if level % 2 else self._shared(phase, jobs)
        return steps

    def _by_shape(self, phase: Phase, jobs: Sequence[Job]) -> list[Step]:
        """Products of other axes want other tiles, and go to other stages."""
        shapes = dict.fromkeys(frozenset(value_of(job).axes) for job in jobs)
        return [Step("cube", phase, [job for job in jobs if {*value_of(job).axes} == axes]) for axes in shapes]

    @cached_property
    def _splits(self) -> dict[Job, Axis | None]:
        """The vector cores cannot wait for each other, so what passes between vector stages stays with one core."""
        formed = {job: self._formed(job) for job, (_, level) in self.jobs.items() if level % 2 == 0}
        own = {job: possible_splits(self.kernel, job, values) for job, values in formed.items()}
        linked = {job: {job} for job in formed}
        for job, values in formed.items():
            taken = {value_of(job), *(each for value in values for each in value.args)} - {*values}
            for other in {each.carry.update if each.carried else each for each in taken} & formed.keys():
                together = linked[job] | linked[other]
                linked |= dict.fromkeys(together, together)
        found = {}
        for job, together in linked.items():
            shared = [axis for axis in own[job] if all(axis in own[each] for each in together)]
            values = [value for each in (together if shared else [job]) for value in (value_of(each), *formed[each])]
            found[job] = best_split(self.kernel, sorted(shared, key=lambda a: a.name) or own[job], values)
        return found

    def _shared(self, phase: Phase, jobs: Sequence[Job]) -> list[Step]:
        """What is carried comes last, so that the stage after the loop may join it."""
        steps: list[Step] = []
        for job in sorted(jobs, key=lambda each: -len(value_of(each).axes)):
            best = self._splits[job]
            if step := next((each for each in steps if each.split == best), None):
                step.jobs.append(job)
            else:
                steps.append(Step("vector", phase, [job], best))
        return sorted(
            steps,
            key=lambda step: max(
                (len(job.axes) + 1 for job in step.jobs if job in self.updates and isinstance(job, Value)), default=0
            ),
        )


def add_splits(kernel: Kernel) -> None:
    """Gives a `split` to the vector stages that state none and need one, where one serves all that leaves them."""
    vector = [stage for stage in kernel.stages if stage.engine == "vector"]
    if len(vector) == len(kernel.stages) or not (kernel.loop or any(stage.split for stage in vector)):
        return
    for stage in (stage for stage in vector if not stage.split):
        own = [value for value in kernel.values if kernel.stage_of(value) == stage]
        users = (value for value in kernel.values if kernel.stage_of(value) != stage)
        taken = [each for user in users for each in user.args] + [carry.update for carry in kernel.carries]
        taken += [each.initial for each in kernel.carries] + [s.value for s in kernel.stores if s.stage != stage]
        jobs: list[Job] = [*(each for each in own if each in taken), *(s for s in kernel.stores if s.stage == stage)]
        found = [possible_splits(kernel, job, [each for each in cone([value_of(job)]) if each in own]) for job in jobs]
        shared = [axis for axis in (found or [[]])[0] if all(axis in each for each in found)]
        split = replace(stage, split=best_split(kernel, shared, [*own, *map(value_of, jobs)]))
        kernel.stages[kernel.stages.index(stage)] = split
        kernel.staging |= {value: split for value, each in kernel.staging.items() if each == stage}
        kernel.stores = [replace(store, stage=split) if store.stage == stage else store for store in kernel.stores]
