"""Chooses sizes for variants: search, confirm with the real compilers, check the numbers, record."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from itertools import islice, repeat

from ...simulator import toolchain
from ...simulator.chips import DEFAULT_CHIP
from ..emit import digest
from ..errors import Report, SpecError
from ..graph import Variant
from ..project import Project, Source
from ..schedule.sizes import Sizes, core_counts
from ..tuning import ONE_CORE, Choice
from . import jobs
from .search import Cost, Search
from .subject import load_subject
from .trial import device_name


def tune(
    project: Project,
    variants: Sequence[tuple[Source, Variant]],
    target: str,
    trials: int,
    pool: Executor,
    report: Report,
    keep: bool = False,
) -> Iterator[tuple[Source, Variant]]:
    """Yields each variant once its source's tuning has its choices. With `keep`, those on record are only checked."""
    if target == "ascend":
        toolchain.require()
    device = device_name("cuda") if target == "cuda" else f"{DEFAULT_CHIP} (modelled)"
    with project.scratch() as package:
        for number, (source, variant) in enumerate(variants, 1):
            prefix = f"[{number}/{len(variants)}] {source.family.name} {variant.where.text.strip()}:"
            job = jobs.Job(source.folder, package, variant, target, {})
            _Tuner(source, job, pool, lambda line, prefix=prefix: report(f"{prefix} {line}")).run(trials, keep, device)  # type: ignore[misc]
            yield source, variant


@dataclass
class _Tuner:
    source: Source
    job: jobs.Job
    pool: Executor
    report: Report

    def run(self, trials: int, keep: bool, device: str) -> None:
        target, variant = self.job.target, self.job.variant
        subject = load_subject(self.job.folder, self.job.package)
        for operator in self.source.family.operators:
            subject.reference(operator)  # if it is missing, say so before the search
        capacity = subject.device("cuda").capacity if target == "cuda" else 2
        searches = []
        for plan in self.source.plans_for(target, variant):
            for cores in core_counts(plan):
                old, other = (self.source.tuning.choice(variant, plan, each) for each in (cores, 2))
                rule = subject.rule_sizes(plan.kernel, target, variant, capacity if target == "cuda" else cores)
                starts = [*(each.sizes for each in (old, other) if each), rule]
                searches.append(Search(plan, variant, starts, 1 if old and keep else trials, cores))
        self.search(searches)
        chosen = self.confirm(searches, trials)
        while rejected := self.verify({search: sizes for search, (_, sizes) in chosen.items()}):
            chosen |= self.confirm(rejected, trials)
        for search, (cost, sizes) in chosen.items():
            choice = Choice(sizes, round(cost.time, 4), device, digest(search.plan, sizes))
            self.source.tuning.record(variant, search.plan, choice, search.cores)

    def job_for(self, search: Search, sizes: Sizes) -> jobs.Job:
        return replace(self.job, sizes={search.plan.kernel.name: sizes}, cores=search.cores)

    def search(self, searches: Sequence[Search]) -> None:
        while rounds := {search: proposals for search in searches if (proposals := search.propose())}:
            batch = [self.job_for(search, sizes) for search, proposals in rounds.items() for sizes in proposals]
            outcomes: list[Cost | str]
            if self.job.target == "ascend":
                outcomes = list(self.pool.map(jobs.model, batch))
            else:  # compile side by side, then time with nothing else on the card
                problems = list(self.pool.map(jobs.warm, batch))
                outcomes = [problem or jobs.measure(job) for job, problem in zip(batch, problems, strict=True)]
            remaining = iter(outcomes)
            for search, proposals in rounds.items():
                search.learn(list(islice(remaining, len(proposals))))
                time, name = search.cost.time, search.plan.kernel.name + ONE_CORE * (search.cores == 1)
                cost = f"{time:,.0f} modelled cycles" if self.job.target == "ascend" else f"{time:.3f} ms"
                self.report(f"{name}: {len(search.tried)} tried, best {cost}")

    def confirm(self, searches: Sequence[Search], trials: int) -> dict[Search, tuple[Cost, Sizes]]:
        """For each kernel, the best sizes that every back end accepts."""
        unsettled = list(searches)
        while unsettled:
            for search in unsettled:  # a kept choice that no longer works gives way to a fresh search
                search.trials = search.trials if search.ranking() else trials
            self.search(unsettled)
            for search in unsettled:
                if not search.ranking():
                    problem = f"no sizes work for the kernel `{search.plan.kernel.name}`: {search.problem}"
                    raise SpecError(self.job.variant.where, problem)
            if self.job.target == "cuda":
                break
            self.report(f"compiling on back ends {', '.join(toolchain.BACKENDS)}")
            verdicts = {
                search: self.pool.map(
                    jobs.confirm, repeat(self.job_for(search, search.ranking()[0][1])), toolchain.BACKENDS
                )
                for search in unsettled
            }
            unsettled = []
            for search, problems in verdicts.items():
                if problem := next(filter(None, problems), ""):
                    search.reject(problem)
                    unsettled.append(search)
        return {search: search.ranking()[0] for search in searches}

    def verify(self, chosen: dict[Search, Sizes]) -> list[Search]:
        """Raises if the numbers are wrong. Returns the searches whose choice has turned out not to fit on chip."""
        running = {2: {search.plan.kernel.name: search for search in chosen if search.cores == 2}}
        running[1] = running[2] | {search.plan.kernel.name: search for search in chosen if search.cores == 1}
        self.report("checking against the reference")
        ways: list[tuple[int, str | None]] = [(2, None)]
        if self.job.target == "ascend":
            ways = [(2, backend) for backend in toolchain.BACKENDS]
            ways += [(1, jobs.BACKEND_WITH[1])] * (running[1] != running[2])
        verdicts = []
        for cores, backend in ways:
            job = replace(self.job, sizes={name: chosen[each] for name, each in running[cores].items()}, cores=cores)
            verdicts.append((cores, self.pool.submit(jobs.verify, job, backend)))
        for_gpus = (plan for name in ("cuda", "hopper") for plan in self.source.plans_for(name, self.job.variant))
        for plan in for_gpus if self.job.target == "ascend" else ():
            if not self.source.tuning.choice(self.job.variant, plan):
                verdicts.append((2, self.pool.submit(jobs.fit_hopper, self.job, plan.kernel.name, bool(plan.groups))))
        rejected = {}
        for cores, verdict in verdicts:
            if isinstance(problem := verdict.result(), jobs.TooLarge):
                rejected[running[cores][problem.kernel]] = problem.problem
            elif problem:
                raise SpecError(self.job.variant.where, f"this variant fails its check: {problem}")
        for search, reason in rejected.items():
            search.reject(reason)
        return list(rejected)
