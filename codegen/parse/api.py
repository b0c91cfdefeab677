"""A family's `api.py`: plain Python over its operators. It is copied into the package, and never run by `gen`."""

import ast
from pathlib import Path
from typing import NamedTuple

from ..errors import Location
from .syntax import Syntax


class Api(NamedTuple):
    text: str
    names: dict[str, Location]  # of its public functions and classes, which the package exports


def read_api(path: Path) -> Api | None:
    if not path.exists():
        return None
    syntax = Syntax(path)
    defined = (node for node in syntax.tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return Api(
        "\n".join(syntax.lines), {node.name: syntax.at(node) for node in defined if not node.name.startswith("_")}
    )
