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
    """A digest of all that `gen` reads and writes. Sources are taken first, in case they are edited meanwhile."""

    def __init__(self, specs: Path, out: Path) -> None:
        self.path = out / "__pycache__" / "cubeloom.stamp"  # version control and packaging leave that folder alone
        self.written = [(specs, "*/tuning.json"), (out, "*.py"), (out, "*/*.py"), (out, f"{FOLDER}/written")]
        read = [
            (specs, "*/spec.py"),
            (specs, "*/api.py"),
            (specs, "fragments/*.py"),
            *((_PACKAGE, pattern) for pattern in _OWN),
        ]
        self.read = _digest(read) + str(specs.resolve())

    def _text(self) -> bytes:
        return os.fsencode(f"{self.read} {_digest(self.written)}")

    def holds(self) -> bool:
        return self.path.is_file() and self.path.read_bytes() == self._text()

    def renew(self) -> None:
        with suppress(OSError):  # it only saves time
            self.path.parent.mkdir(exist_ok=True)
            self.path.write_bytes(self._text())
