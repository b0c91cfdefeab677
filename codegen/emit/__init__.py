"""Prints a package through the templates. This is the only part of the generator that makes text."""

from .digests import digest
from .package import HEADER, compiled, family_files, family_paths, package_files

__all__ = ["HEADER", "compiled", "digest", "family_files", "family_paths", "package_files"]
