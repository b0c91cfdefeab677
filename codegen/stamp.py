"""Lets a command see that nothing has changed without reading and emitting every spec, which takes seconds."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from .record import FOLDER

_PACKAGE = Path(__file__).parents[1]
_OWN = ("codegen/**/*.py", "templates/**/*.j2", "templates/runtime/*.py", "specs/fragments/*.py")


def _digest(places: Iterable[tuple[Path, str]]) -> str:
    digest = hashlib.sha256()
    for folder, pattern in places:
        for path in sorted(path for path in folder.glob(pattern) if path.is_file()):
            digest.update(repr((pattern, path.relative_to(folder).parts)).encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


class Stamp:
    """Digests of what `gen` reads and writes, by family. Sources are taken first, in case they change meanwhile."""

    def __init__(self, specs: Path, out: Path) -> None:
        self.path = out / "__pycache__" / "cubeloom.stamp"  # version control and packaging leave that folder alone
        self.specs, self.out = specs, out
        shared = _digest([(specs, "fragments/*.py"), *((_PACKAGE, pattern) for pattern in _OWN)]) + str(specs.resolve())
        folders = sorted(path.parent for path in specs.glob("*/spec.py"))
        self.read = {each.name: shared + _digest([(each, "spec.py"), (each, "api.py")]) for each in folders}

    def _line(self, family: str) -> bytes:
        written = _digest([(self.specs / family, "tuning.json"), (self.out / family, "*.py")])
        return os.fsencode(f"{family} {self.read[family]} {written}\n")

    def _text(self) -> bytes:
        return (
            b"".join(map(self._line, self.read))
            + _digest([(self.out, "*.py"), (self.out, f"{FOLDER}/written")]).encode()
        )

    def _stored(self) -> bytes:
        return self.path.read_bytes() if self.path.is_file() else b""

    def holds(self) -> bool:
        return self._stored() == self._text()

    def settled(self) -> list[str]:
        """The families in which nothing has changed."""
        lines = self._stored().splitlines(keepends=True)
        return [family for family in self.read if self._line(family) in lines]

    def renew(self) -> None:
        with suppress(OSError):  # it only saves time
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_bytes(self._text())
