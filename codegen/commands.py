"""The commands that run generated code: `check`, `tune` and `bench` return rows for a table or for JSON."""

from argparse import Namespace
from collections.abc import Generator, Iterable
from contextlib import closing
from dataclasses import asdict, replace
from itertools import product

from .. import simulator
from ..simulator import toolchain
from .errors import CubeloomError, Report, suggest, to_stderr
from .explain import Explanation, explain
from .graph import Family, Operator, Role, Variant
from .journal import Journal
from .pool import workers
from .project import Project, Source, write_files
from .record import report_copies
from .runner import Runner, device_of
from .schedule.sizes import core_counts
from .stamp import Stamp
from .trials.cases import Case, alike, shrunk, small_case
from .trials.restructure import restructure
from .trials.subject import Subject, load_subject
from .trials.trial import Row, Trial, checked, modelled, timed
from .trials.tune import tune

Rows = list[Row]


def _sources(project: Project, options: Namespace) -> list[Source]:
    """The families that are named or, if none is, those that have the sizes of `--shape`."""
    sources = project.select(options.names)
    sizes = [{axis.extent for axis in source.family.axes} for source in sources]
    for name in options.shape:
        for known in sizes if options.names else [set.union(*sizes)]:
            if name not in known:
                raise CubeloomError(f"--shape: there is no size `{name}` here{suggest(name, known)}")
    if not (chosen := [source for source, known in zip(sources, sizes, strict=True) if known >= options.shape.keys()]):
        raise CubeloomError("--shape: no family has all of these sizes")
    return chosen


def _calls(family: Family, options: Namespace) -> list[tuple[Operator, Variant | None]]:
    """The operators that are asked for, each with its shapes. None stands for the typical shape."""
    whole = family.operators[:1] if getattr(options, "quick", False) else family.operators
    whole = whole if not options.names or family.name in options.names else []
    operators = [each for each in family.operators if each in whole or set(each.names).intersection(options.names)]
    return list(product(operators, family.variants if options.variants and family.variants else [None]))


def _resize(family: Family, case: Case, shape: dict[str, int], origin: str = "--shape") -> Case:
    for axis in (axis for axis in family.axes if axis.extent in shape):
        if not axis.at_least <= shape[axis.extent] <= axis.at_most:
            raise CubeloomError(f"{origin}: `{axis.extent}` is from {axis.at_least} to {axis.at_most}")
        if axis.choices and shape[axis.extent] not in axis.choices:
            raise CubeloomError(f"{origin}: `{axis.extent}` is one of {', '.join(map(str, axis.choices))}")
    return Case({**case.extents, **shape})


def _shape(operator: Operator, case: Case) -> dict[str, int]:
    """Of a family's sizes, those that an operator has."""
    axes = [axis for param in operator.params for axis in ((param.detail,) if param.role is Role.SIZE else param.axes)]
    own = {factor.extent for axis in axes for term in axis.terms for factor in term}
    return {name: size for name, size in case.extents.items() if name in own}


def _ready(project: Project, options: Namespace) -> list[Source]:
    sources = _sources(project, options)
    if not Stamp(project.specs, project.out).holds():
        to_stderr("comparing the generated package with the specs")
        if any(path.suffix == ".py" for path in project.changes()):
            raise CubeloomError(f"{project.out} is out of date: run `cubeloom gen`")
    return sources


def _types(family: Family, options: Namespace) -> dict[str, str]:
    working = family.working_type
    if options.dtype and options.dtype not in working.choices:
        raise CubeloomError(f"--dtype: {family.name} takes {', '.join(working.choices)}")
    return {working.name: options.dtype} if options.dtype else {}


def _planned(
    project: Project, options: Namespace, cases: Iterable[tuple[Source, Operator, Case]]
) -> list[tuple[Row, Trial]]:
    """Each case on each back end that is asked for, with the start of its row."""
    device, backends = device_of(options), options.backend or [toolchain.DEFAULT_BACKEND]
    planned = []
    for (source, operator, case), backend in product(cases, backends if device == "cpu" else backends[:1]):
        typed = alike(source.family, replace(case, dtypes=_types(source.family, options)))
        how = device, options.chip, backend, getattr(options, "vector_cores", 2)
        row = {"family": source.family.name, "operator": operator.name, "shape": _shape(operator, case)}
        row |= {"dtype": typed.choice(source.family.working_type)}
        planned.append((row, Trial(source.folder, project.out, operator.name, typed, *how)))
    return planned


def run_check(project: Project, options: Namespace, report: Report) -> Generator[Row, None, None]:
    """Yields each row as soon as it is known."""
    cases = []
    for source in _ready(project, options):
        family, calls = source.family, _calls(source.family, options)
        cases += [
            (source, each, _resize(family, small_case(family, variant), options.shape)) for each, variant in calls
        ]
        listed = [] if options.shape or options.quick else load_subject(source.folder, project.out).shapes()
        for operator, shape in product(dict.fromkeys(operator for operator, _ in calls), listed):
            cases.append((source, operator, _resize(family, small_case(family), shape, "CASES")))
    planned = _planned(project, options, cases)
    with Runner(options) as runner:
        trials = [replace(trial, calls="usual" if options.quick else "all") for _, trial in planned]
        if options.quick:
            place = runner.hardware or f"a virtual {options.chip}"
            report(f"checking each family's usual call on {place}; the first time, this compiles them")
        with closing(runner.attempt_all(checked, trials)) as outcomes:
            for number, (row, trial) in enumerate(planned, 1):
                row["on"] = runner.hardware or f"virtual {trial.chip}, back end {trial.backend}"
                if options.json or not options.quick:
                    report(f"[{number}/{len(planned)}] checking {row['operator']}")
                runner.record(row := row | next(outcomes))
                yield row


def run_bench(project: Project, options: Namespace, report: Report) -> Rows:
    """With `--device`, an operator is checked before it is timed, and the model's times stand beside."""
    calls = [(source, *call) for source in _ready(project, options) for call in _calls(source.family, options)]
    cases = (
        (source, operator, _resize(source.family, Case(source.family.typical(variant)), options.shape))
        for source, operator, variant in calls
    )
    families = {source.folder: source.family for source, _, _ in calls}
    planned = _planned(project, options, cases)
    with Runner(options) as runner:
        for number, (row, trial) in enumerate(planned, 1):
            if options.device:
                report(f"[{number}/{len(planned)}] checking {row['operator']}")
                small = shrunk(families[trial.folder], trial.case)
                row |= runner.attempt(checked, replace(trial, case=small, calls="plain"))
            if not row.get("failures"):
                report(f"[{number}/{len(planned)}] timing {row['operator']}")
                row |= runner.attempt(timed, trial)
            if options.device and row.get("kind") == "measured":
                absent = {"failures": ["the Ascend toolchain is not installed"]}
                row["model"] = absent if toolchain.missing() else runner.attempt(modelled, trial)
            runner.record(row)
    return runner.rows


def _better_schedules(chosen: list[tuple[Source, Variant]], options: Namespace, report: Report) -> Rows:
    """For each pipeline, at the first variant that runs it."""
    if options.target != "ascend":
        raise CubeloomError("--schedules: searches the pipelines of Ascend, so leave out --target")
    pipelines = {
        plan: (source, variant)
        for source, variant in reversed(chosen)
        for plan in source.plans_for("ascend", variant)
        if plan.pipelined
    }
    known = [plan.kernel.name for plan in pipelines]
    for name in (name for name in options.kernel if name not in known):
        raise CubeloomError(f"--kernel: these variants run no pipeline `{name}`{suggest(name, known)}")
    if not pipelines:
        raise CubeloomError("--schedules: these variants run no kernel with a cube stage")
    toolchain.require()
    with workers() as pool:
        return [
            restructure(*pipelines[plan], plan, options.trials, pool, report)
            for plan in pipelines
            if plan.kernel.name in (options.kernel or known)
        ]


def run_tune(project: Project, options: Namespace, report: Report) -> Rows:
    chosen = [
        (source, variant)
        for source in project.select(options.names)
        for variant in source.family.variants
        if options.shape.items() <= dict(variant.extents).items()
    ]
    if not chosen:
        raise CubeloomError("no variant matches; tuning needs a `variant(...)` line in the spec")
    if options.schedules:
        return _better_schedules(chosen, options, report)
    if options.kernel:
        raise CubeloomError("--kernel goes with --schedules")
    report(f"tuning {len(chosen)} variant{'s' * (len(chosen) > 1)}")
    project.changes()  # so that a refusal to write does not wait for the tuning
    journal = Journal(project.specs, project.out, (options.target, options.trials))
    pending = [each for each in chosen if not journal.has(*each)]
    if finished := len(chosen) - len(pending):
        report(f"going on after the {finished} of {len(chosen)} variants that an earlier run finished")
    with workers() as pool:
        for source, variant in tune(project, pending, options.target, options.trials, pool, report):
            write_files(source.changes())
            journal.add(source, variant)
    write_files(changes := project.changes())
    journal.close()
    report_copies(changes, project.out, report)
    return [
        {
            "family": source.family.name,
            "variant": variant.name,
            "target": options.target,
            "kernel": plan.kernel.name,
            **({"vector_cores": cores} if plan.pipelined else {}),
            **asdict(choice),
        }
        for source, variant in chosen
        for plan in source.plans_for(options.target, variant)
        for cores in core_counts(plan)
        if (choice := source.tuning.choice(variant, plan, cores))
    ]


def run_explain(project: Project, options: Namespace) -> Explanation:
    toolchain.require()
    (subject,) = (Subject(source, project.out) for source in _ready(project, options))
    family, (name,) = subject.family, options.names
    operator = next((each for each in family.operators if name in each.names), family.operators[0])
    case = _resize(family, Case(family.typical()), options.shape)
    try:
        return explain(subject, operator, case, _shape(operator, case), options.chip, options.backend)
    except simulator.Fault as fault:
        raise CubeloomError(subject.explained(fault, case)) from None
