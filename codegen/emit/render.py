"""The templates, and the statements that kernel bodies are made of. Each statement has a template of its name."""

import re
from collections.abc import Set
from dataclasses import dataclass, field
from functools import cache
from importlib import resources
from typing import Any, ClassVar

import jinja2


@dataclass
class Statement:
    template: ClassVar[str]

    def blocks(self) -> list[list["Statement"]]:
        return []


@dataclass
class Line(Statement):
    template = "line"
    text: str
    defines: str | None = None  # if set, the line is dropped when nothing uses this name


@dataclass
class Loop(Statement):
    template = "loop"
    index: str
    bounds: list[str]
    body: list[Statement]
    function: str = "range"

    def blocks(self) -> list[list[Statement]]:
        return [self.body]


@dataclass
class When(Statement):
    template = "when"
    condition: str
    body: list[Statement]
    otherwise: list[Statement] = field(default_factory=list)

    def blocks(self) -> list[list[Statement]]:
        return [self.body, self.otherwise]


@dataclass
class RowLoop(Statement):
    """A loop over the rows of a tile, each with its index."""

    tile: str
    width: str
    count: str  # of the tile's rows, those within the index tensor
    row: str  # this and the next two name the loop's variables
    position: str
    data: str
    read_position: str
    low: str  # of the live positions
    high: str
    address: str


@dataclass
class ScatterRows(RowLoop):
    """One atomic transfer for each row. On Ascend a masked scatter would move one element at a time."""

    template = "scatter_rows"
    live: str
    columns: str
    length: str


@dataclass
class GatherRows(RowLoop):
    """Indexed rows on Ascend, where a mask does not protect an address."""

    template = "gather_rows"
    even: str  # holds, at compile time, if the tile is no wider than the rows
    height: str
    dtype: str
    index: str
    floor: str
    clamped: str
    addresses: str
    mask: str


@dataclass
class GatherPages(Statement):
    """Rows of a paged tensor on Ascend, in pieces that each lie within a page."""

    template = "gather_pages"
    tile: str
    height: str
    width: str
    dtype: str
    first: str
    end: str
    table: str
    pages: str
    page: str
    piece: str
    pointer: str
    pitch: str
    columns: str
    mask: str


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(str(resources.files("cubeloom.templates"))),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(statements=statements, docstring=docstring, repr=repr, as_tuple=as_tuple)
    return environment


def render(template: str, **context: Any) -> str:
    return _environment().get_template(f"{template}.j2").render(context)


def statements(body: list[Statement], depth: int = 1) -> str:
    text = "".join(render(f"statement/{each.template}", **vars(each)) for each in body)
    return "\n".join("    " * depth + line if line else "" for line in text.splitlines())


def docstring(text: str, depth: int = 1) -> str:
    """A spec's prose as a string literal. Whatever it holds, it cannot end the literal."""
    printable = "".join(letter if letter.isprintable() or letter == "\n" else " " for letter in text)
    lines = printable.replace("\\", "\\\\").replace('"""', "'''").splitlines()
    joined = f"\n{'    ' * depth}".join(lines) + (f"\n{'    ' * depth}" if len(lines) > 1 else " " * text.endswith('"'))
    return f'"""{joined}"""'


def as_tuple(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def identifiers(text: str) -> set[str]:
    return set(re.findall(r"(?<![.\w])[A-Za-z_]\w*(?!\w|=[^=])", re.sub(r'#.*|"[^"]*"', "", text)))


def prune(body: list[Statement], used_later: Set[str] = frozenset()) -> set[str]:
    """Drop the definitions that nothing uses, and return the names that the rest need."""
    used = set(used_later)
    kept: list[Statement] = []
    for statement in reversed(body):
        if isinstance(statement, Line) and statement.defines:
            if statement.defines in used:
                used = used - {statement.defines} | identifiers(statement.text.partition(" = ")[2])
                kept.append(statement)
            continue
        for block in statement.blocks():
            used |= prune(block, used)
        if not statement.blocks() or any(statement.blocks()):
            header: dict[str, Any] = {
                key: [] if value in statement.blocks() else value for key, value in vars(statement).items()
            }
            used |= identifiers(render(f"statement/{statement.template}", **header))
            kept.append(statement)
    body[:] = reversed(kept)
    return used
