"""Errors that the command line reports without a traceback."""

import ast
import difflib
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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


class SpecErrors(SpecError):
    """Several. Its place and problem are those of the first."""

    def __init__(self, errors: Sequence[SpecError]) -> None:
        super().__init__(errors[0].where, errors[0].problem)
        self.args, self.errors = (errors,), errors

    def __str__(self) -> str:
        return "\n".join(map(str, self.errors))


class Mistakes:
    """Collects the errors of statements, and raises them together when it is left."""

    def __init__(self) -> None:
        self.errors: dict[str, SpecError] = {}
        self.spoilt: set[str] = set()  # the names that they would have defined

    def __enter__(self) -> "Mistakes":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None and (errors := list(self.errors.values())):
            raise errors[0] if len(errors) == 1 else SpecErrors(errors)

    def may_try(self, statement: ast.stmt) -> bool:
        """Not if it uses a name that is missing because of an earlier error. Its own names are then missing too."""
        used = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)} if self.spoilt else ()
        if blocked := not self.spoilt.isdisjoint(used):
            self.spoilt.update(bound_names(statement))
        return not blocked

    @contextmanager
    def of(self, statement: ast.stmt | None = None) -> Iterator[None]:
        try:
            yield
        except SpecError as error:
            self.errors |= {str(each): each for each in (error.errors if isinstance(error, SpecErrors) else [error])}
            self.spoilt.update(bound_names(statement) if statement else ())


def bound_names(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    if isinstance(statement, ast.ImportFrom):
        return [alias.asname or alias.name for alias in statement.names]
    return [node.id for node in ast.walk(statement) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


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
