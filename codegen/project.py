"""A folder of specs, and the folder that is generated from it."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from .emit import family_files, family_paths, package_files
from .errors import CubeloomError, Mistakes, Report, suggest
from .graph import Family, Variant
from .parse import Api, read_api, read_family
from .record import Record, read_text
from .schedule import Plan, make_plan
from .targets import find_target
from .tuning import Tuning, read_tuning


@dataclass(eq=False)
class Source:
    """One family's folder, read."""

    folder: Path
    family: Family
    tuning: Tuning
    api: Api | None

    @cached_property
    def plans(self) -> list[Plan]:
        """Making them takes most of the time, so a command makes only those of the families that it needs."""
        plans = []
        with Mistakes() as mistakes:
            for schedule in self.family.schedules:
                with mistakes.of():
                    plans.append(make_plan(self.family, schedule))
        return plans

    def plans_for(self, target: str, variant: Variant | None = None) -> list[Plan]:
        """Of the kernels that operators run there, or at a variant's sizes."""
        runs_on = find_target(target).refines or target
        calls = (call for operator in self.family.operators for call in operator.calls(runs_on))
        used = {call.kernel for call in calls if call.may_run(dict(variant.extents if variant else ()))}
        return [plan for plan in self.plans if plan.target.name == target and plan.kernel in used]

    def changes(self) -> dict[Path, str | None]:
        """Its `tuning.json`, if that is out of date."""
        path, text = self.folder / "tuning.json", self.tuning.text(self.family)
        return {path: text} if self.tuning.variants and read_text(path) != text else {}


def read_source(folder: Path) -> Source:
    return Source(
        folder, read_family(folder / "spec.py"), read_tuning(folder / "tuning.json"), read_api(folder / "api.py")
    )


def find_folders(specs: Path | None, out: Path | None) -> tuple[Path, Path]:
    """By default `specs/` in the working directory, or else the installed package's; `generated/` lies beside it."""
    if specs is None:
        specs = Path("specs") if any(Path("specs").glob("*/spec.py")) else Path(__file__).parents[1] / "specs"
    return specs, out or (specs if specs.name not in ("", "..") else specs.resolve()).parent / "generated"


def _may_define(folder: Path, name: str) -> bool:
    """Deriving a family's kernels takes seconds, so a command reads only those that it needs."""
    return folder.name == name or os.fsencode(name) in (folder / "spec.py").read_bytes()


def _by_name(sources: Sequence[Source]) -> dict[str, Source]:
    operators = {name: source for source in sources for each in source.family.operators for name in each.names}
    return {source.family.name: source for source in sources} | operators


class Project:
    def __init__(self, specs: Path, out: Path, settled: Collection[str] = ()) -> None:
        """The `settled` families are known to be generated and checked as they are."""
        self.specs, self.out = specs, out
        self._folders, self._settled = sorted(path.parent for path in specs.glob("*/spec.py")), settled
        self._known: dict[Path, Source] = {}
        self._standing = {
            f"{name}/{path.name}": read_text(path) or "" for name in settled for path in out.glob(f"{name}/*.py")
        }
        if not self._folders:
            raise CubeloomError(f"--specs: {specs} has no folder with a spec.py in it")
        if out.exists() and not out.is_dir():
            raise CubeloomError(f"--out: {out} is not a folder")

    def _read(self, folders: Sequence[Path]) -> list[Source]:
        with Mistakes() as mistakes:
            for folder in (folder for folder in folders if folder not in self._known):
                with mistakes.of():
                    self._known[folder] = read_source(folder)
        return [self._known[folder] for folder in folders]

    @property
    def sources(self) -> list[Source]:
        return self._read(self._folders)

    @property
    def unsettled(self) -> list[Source]:
        return [source for source in self.sources if source.family.name not in self._settled]

    def select(self, names: list[str]) -> list[Source]:
        """The families that are named, themselves or by an operator; all if none is."""
        known = _by_name(self._read([each for each in self._folders if any(_may_define(each, n) for n in names)]))
        known = known if known.keys() >= {*names} else _by_name(self.sources)
        for name in names:
            if name not in known:
                raise CubeloomError(f"unknown operator or family `{name}`{suggest(name, known)}")
        return list(dict.fromkeys(known[name] for name in names)) or self.sources

    def emit(self) -> dict[str, str]:
        files = package_files([(source.family, source.api) for source in self.sources])
        for source in self.sources:
            if source in self.unsettled:
                files |= family_files(source.family, source.plans, source.tuning, source.api)
            else:
                files |= {path: self._standing[path] for path in family_paths(source.family, source.api).values()}
        return files

    def changes(self, force: bool = False) -> dict[Path, str | None]:
        """The files that are out of date, with their new text; None for one that must go.

        Raises if that would lose someone's work. With `force`, edited files are replaced, and copies of them kept.
        """
        changes = Record(self.specs, self.out).changes(self.emit(), force)
        return changes | {path: text for source in self.sources for path, text in source.changes().items()}

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """The package as it would be generated now, in a temporary folder."""
        with tempfile.TemporaryDirectory(prefix="cubeloom-") as folder:
            write_files({Path(folder, name): text for name, text in self.emit().items()})
            yield Path(folder)


@contextmanager
def lock(out: Path, report: Report) -> Iterator[None]:
    """Keeps two runs from writing one folder at once."""
    name = hashlib.sha256(os.fsencode(out.resolve())).hexdigest()[:16]
    guard = FileLock(Path(tempfile.gettempdir(), f"cubeloom-{name}.lock"))
    try:
        held = guard.acquire(timeout=0)
    except Timeout:
        report(f"waiting for another run that writes {out}")
        held = guard.acquire()
    with held:
        yield


def write_files(files: Mapping[Path, str | None]) -> None:
    """Every text is on disk before the first file is replaced, so running out of space changes nothing."""
    staged = {path: path.with_name(f".{path.name}.new") for path, text in files.items() if text is not None}
    try:
        for path, draft in staged.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(files[path] or "", encoding="utf-8", errors="surrogateescape", newline="\n")
        for path, draft in staged.items():
            os.replace(draft, path)
    finally:
        for draft in staged.values():
            if draft.is_file():
                draft.unlink()
    for path in files.keys() - staged.keys():
        path.unlink()
        if all(left.name == "__pycache__" for left in path.parent.iterdir()):
            shutil.rmtree(path.parent)
