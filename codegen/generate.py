"""`cubeloom gen`: tune and check what is new, then bring `generated/` up to date."""

from pathlib import Path

from ..simulator import toolchain
from .emit import digest
from .errors import Report
from .graph import Variant
from .pool import workers
from .project import Project, Source, write_files
from .schedule import Plan
from .schedule.sizes import core_counts

TRIALS = 9  # for each kernel of a new variant, which keeps `gen` near a minute on two cores; `tune` tries more


def unchecked(source: Source) -> list[Variant]:
    """The variants whose Ascend kernels, as they are now, have not passed their checks."""

    def passed(variant: Variant, plan: Plan) -> bool:
        choices = (source.tuning.choice(variant, plan, cores) for cores in core_counts(plan))
        return all(choice and choice.checked == digest(plan, choice.sizes) for choice in choices)

    variants = source.family.variants
    return [each for each in variants if not all(passed(each, plan) for plan in source.plans_for("ascend", each))]


def generate(project: Project, report: Report, force: bool = False) -> list[Path]:
    """Returns the files that changed. Only finished variants are recorded unless everything has succeeded."""
    changes = project.changes(force)  # first, so that a mistake in a spec or the folder does not wait for the tuning
    pending = [(source, variant) for source in project.unsettled for variant in unchecked(source)]
    recorded: list[Path] = []
    if pending and toolchain.missing():
        reason = toolchain.obstacle() or "the Ascend toolchain is not installed (`cubeloom toolchain install`)"
        report(f"not tuned or checked, because {reason}: {'; '.join(variant.name for _, variant in pending)}")
    elif pending:
        report(f"tuning and checking {len(pending)} variant{'s' * (len(pending) > 1)}")
        with workers() as pool:
            from .trials.tune import tune  # loads torch, which a run with nothing to do has no time for

            for source, _ in tune(project, pending, "ascend", TRIALS, pool, report, keep=True):
                write_files(tuned := source.changes())
                recorded += tuned
        changes = project.changes(force)
    write_files(changes)
    return list(dict.fromkeys([*changes, *recorded]))
