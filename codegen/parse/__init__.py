"""Reads a spec into a graph, and expands its shorthand. The file is parsed with `ast` and never executed."""

from .api import Api, read_api
from .family import read_family

__all__ = ["Api", "read_api", "read_family"]
