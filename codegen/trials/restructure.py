"""`cubeloom tune --schedules`: a local search over a pipeline's leads, rings and tile loops, and its sizes with them.

These change the kernel's text, so each candidate is generated into a package of its own.
"""

import tempfile
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ..emit import family_files, package_files
from ..errors import Report, SpecError
from ..graph import Schedule, Variant
from ..project import Source, write_files
from ..schedule import Plan, make_plan
from ..schedule.alternatives import as_text, changes
from ..schedule.sizes import Move, Sizes, fitted, neighbour
from ..tuning import Tuning
from . import jobs
from .search import ROUND, Cost, Search
from .subject import load_subject

GAIN = 0.99  # less is not worth a longer schedule


@dataclass(frozen=True)
class _Candidate:
    plan: Plan
    package: Path
    sizes: Sizes
    cost: Cost | None = None


@dataclass
class _Climb:
    source: Source
    variant: Variant
    first: Plan
    folder: Path
    pool: Executor

    def __post_init__(self) -> None:
        self.numbers, self.seen = count(), {as_text(self.first.schedule)}

    def generated(self, plan: Plan) -> _Candidate:
        """With the rule's sizes."""
        family, package = self.source.family, self.folder / str(next(self.numbers))
        plans = [plan if each is self.first else each for each in self.source.plans_for("ascend")]
        files = package_files([(family, self.source.api)]) | family_files(family, plans, Tuning(), self.source.api)
        write_files({package / name: text for name, text in files.items()})
        rule = load_subject(self.source.folder, package).rule_sizes(plan.kernel, "ascend", self.variant, 2)
        return _Candidate(plan, package, rule)

    def job(self, candidate: _Candidate) -> jobs.Job:
        sizes = {self.first.kernel.name: candidate.sizes}
        return jobs.Job(self.source.folder, candidate.package, self.variant, "ascend", sizes)

    def resized(self, candidate: _Candidate, starts: list[Sizes], trials: int) -> _Candidate:
        search = Search(candidate.plan, self.variant, starts, trials)
        while proposals := search.propose():
            search.learn(list(self.pool.map(jobs.model, [self.job(replace(candidate, sizes=s)) for s in proposals])))
        if not search.ranking():
            raise SpecError(self.variant.where, f"no sizes work for `{self.first.kernel.name}`: {search.problem}")
        return replace(candidate, sizes=search.best, cost=search.cost)

    def variations(self, best: _Candidate, schedule: Schedule | None) -> list[_Candidate]:
        """A schedule with the best sizes so far and, since it may need or leave room, with a few next to them."""
        if not schedule or (text := as_text(schedule)) in self.seen:
            return []
        self.seen.add(text)
        try:
            candidate = self.generated(plan := make_plan(self.source.family, schedule))
        except SpecError:
            return []
        kept = {name: best.sizes.get(name, size) for name, size in candidate.sizes.items()}
        tried = [fitted(plan, self.variant, kept)]
        if schedule.tiles != best.plan.schedule.tiles:
            was = {knob.name: knob.size for knob in best.plan.knobs}
            moves: list[Move] = [
                (knob.name, knob.name in was) for knob in plan.knobs if was.get(knob.name, 0) != knob.size
            ]
            tried += [neighbour(plan, self.variant, kept, move) for move in moves]
        if schedule.accumulators != best.plan.schedule.accumulators or not tried[0]:
            tried.append(candidate.sizes)
        return [replace(candidate, sizes=sizes) for sizes in tried if sizes]

    def round(self, best: _Candidate, report: Report) -> _Candidate:
        """Tries each change once, and keeps those that pay."""
        pending = list(changes(best.plan).items())
        while pending and best.cost:
            batch: list[tuple[int, _Candidate]] = []
            taken = []
            while pending and len(batch) < ROUND:
                taken.append(pending.pop(0))
                batch += [(len(taken) - 1, each) for each in self.variations(best, taken[-1][1](best.plan))]
            costs = self.pool.map(jobs.model, [self.job(each) for _, each in batch])
            paying = [
                (cost, number, each)
                for cost, (number, each) in zip(costs, batch, strict=True)
                if isinstance(cost, Cost) and cost.score < best.cost.score * GAIN
            ]
            if paying:
                cost, number, each = min(paying, key=lambda entry: entry[0])
                best = replace(each, cost=cost)
                pending[:0] = [taken[again] for again in dict.fromkeys(entry[1] for entry in paying)]
                report(f"{self.first.kernel.name}: {cost.time:,.0f} modelled cycles with {taken[number][0]}")
        return best


def restructure(
    source: Source, variant: Variant, plan: Plan, trials: int, pool: Executor, report: Report
) -> dict[str, Any]:
    """`trials` is for each search of sizes."""
    with tempfile.TemporaryDirectory(prefix="cubeloom-") as folder:
        climb = _Climb(source, variant, plan, Path(folder), pool)
        stated, old = climb.generated(plan), source.tuning.choice(variant, plan)
        best = stated = climb.resized(stated, [*([old.sizes] if old else []), stated.sizes], trials)
        assert stated.cost
        report(f"{plan.kernel.name}: {stated.cost.time:,.0f} modelled cycles as it is")
        while (better := climb.round(best, report)) is not best:
            best = climb.resized(better, [better.sizes], trials)
    assert best.cost
    return {
        "family": source.family.name,
        "variant": variant.name,
        "kernel": plan.kernel.name,
        "where": plan.schedule.where.brief,
        "cycles_before": round(stated.cost.time),
        "cycles": round(best.cost.time),
        "schedule": None if best is stated else as_text(best.plan.schedule),
        "sizes": best.sizes,
    }
