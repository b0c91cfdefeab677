"""Prints a package through the templates. This is the only part of the generator that makes text."""

from .digests import digest
from .package import HEADER, compiled, emit_package

__all__ = ["HEADER", "compiled", "digest", "emit_package"]
