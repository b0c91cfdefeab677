"""Errors that the command line reports without a traceback."""

import difflib
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePath

Report = Callable[[str], None]  # takes a line of progress


def to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    column: int
    text: str = ""

    @property
    def brief(self) -> str:
        """For comments in generated code, which does not depend on where the spec lies."""
        path = PurePath(self.file)
        return f"{'fragments/' * (path.parent.name == 'fragments')}{path.name}:{self.line}"

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column}"


class CubeloomError(Exception):
    """A mistake of the user's, or a check that failed."""


class SpecError(CubeloomError):
    def __init__(self, where: Location, problem: str) -> None:
        super().__init__(where, problem)
        self.where, self.problem = where, problem

    def __str__(self) -> str:
        excerpt = f"\n    {self.where.text}\n    {' ' * (self.where.column - 1)}^" if self.where.text else ""
        return f"{self.where}: {self.problem}{excerpt}"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of an "unknown name" message: the nearest match, or else the choices."""
    choices = sorted(known)
    if nearest := difflib.get_close_matches(name, choices, n=1):
        return f"; did you mean `{nearest[0]}`?"
    return f"; choose from {', '.join(choices)}" if 0 < len(choices) <= 12 else ""


def raised_at(error: BaseException, path: PurePath) -> str:
    """A file of the user's, with the last of its lines that an exception passed through."""
    frames = [
        frame for frame in traceback.extract_tb(error.__traceback__) if PurePath(frame.filename).name == path.name
    ]
    return f"{path}:{frames[-1].lineno}" if frames else str(path)
