"""Turns plans into text. Python decides; the templates only lay out."""

from .digests import digest
from .package import HEADER, emit_package

__all__ = ["HEADER", "digest", "emit_package"]
