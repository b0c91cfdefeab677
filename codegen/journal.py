"""The variants that an interrupted `tune` has finished, so that the same command goes on after them."""

import hashlib
from contextlib import suppress
from pathlib import Path

from .graph import Variant
from .project import Source
from .stamp import Stamp


class Journal:
    def __init__(self, specs: Path, out: Path, settings: object) -> None:
        """It holds only while the settings, the specs and the generator stay the same."""
        stamp = Stamp(specs, out)
        name = hashlib.sha256(repr((stamp.read, settings)).encode()).hexdigest()[:16]
        self.path = stamp.path.with_name(f"cubeloom.{name}.tuned")

    def has(self, source: Source, variant: Variant) -> bool:
        return self.path.is_file() and f"{source.family.name} {variant.name}" in self.path.read_text().splitlines()

    def add(self, source: Source, variant: Variant) -> None:
        with suppress(OSError):  # it only saves time
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a") as file:
                print(source.family.name, variant.name, file=file)

    def close(self) -> None:
        self.path.unlink(missing_ok=True)
