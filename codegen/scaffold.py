"""`cubeloom new`: a family's folder to start from."""

import keyword
import re
import tempfile
from pathlib import Path

from .. import language
from .emit.render import render
from .errors import CubeloomError
from .project import Project, write_files


def start_family(specs: Path, name: str) -> Path:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name) or keyword.iskeyword(name):
        raise CubeloomError(f"NAME: expected up to 40 lower-case letters, digits and `_`, a letter first; got {name!r}")
    if (folder := specs / name).exists():
        raise CubeloomError(f"{folder} exists already, and is left alone")
    text = render("new/spec.py", name=name)
    with tempfile.TemporaryDirectory() as scratch:
        write_files({Path(scratch, name, "spec.py"): text})
        try:
            Project(Path(scratch), Path(scratch, "out")).emit()
            taken = name in ("fragments", "torch", *vars(language))
        except CubeloomError:
            taken = True
    if taken:
        raise CubeloomError(f"NAME: `{name}` has another meaning in the spec or the generated code; choose another")
    write_files({folder / "spec.py": text})
    return folder / "spec.py"
