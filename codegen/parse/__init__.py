"""Reads a spec into a graph, and expands its shorthand. The file is parsed with `ast` and never executed."""

from .api import Api, read_api
from .family import read_family
from .syntax import Syntax

__all__ = ["Api", "Syntax", "read_api", "read_family"]
