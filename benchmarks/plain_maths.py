"""Times the examples that are plain maths beside the same operators written by hand, and keeps the results.

python benchmarks/plain_maths.py ascend
python benchmarks/plain_maths.py cuda
"""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

from suite import FOLDER

from cubeloom.codegen.errors import to_stderr
from cubeloom.codegen.project import Project, write_files
from cubeloom.codegen.trials import bench
from cubeloom.codegen.trials.cases import Case
from cubeloom.codegen.trials.subject import Subject

RESULTS, EXAMPLES = FOLDER / "results.plain.json", FOLDER.parent / "examples/specs"
BY_HAND = {path.name: path for path in sorted(FOLDER.glob("by_hand/*"))}
BY_HAND["sink_attention"] = FOLDER.parent / "specs/sparse_attention"


def untuned(folder: Path, scratch: Path) -> Subject:
    """Both sides take their sizes from the rule."""
    (family := scratch / "specs" / folder.name).mkdir(parents=True)
    shutil.copy(folder / "spec.py", family)
    write_files((project := Project(family.parent, scratch / "generated")).changes())
    return Subject(project.sources[0], project.out)


def times(subject: Subject, target: str) -> tuple[str, list[float]]:
    """The device, and its milliseconds for the forward, and for that with the backward."""
    call = subject, subject.family.operators[0], Case(subject.family.typical())
    if target == "cuda":
        row = bench.measure(*call, "cuda", to_stderr)
        return row["device"], [row[name]["device_ms"] for name in ("forward", "forward_backward")]
    row = bench.model(*call, "Ascend910B2", "1.2.0")
    return row["device"], [row["forward"]["ms"], round(row["forward"]["ms"] + row["backward"]["ms"], 3)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=("ascend", "cuda"))
    target, found = parser.parse_args().target, dict[str, dict[str, list[float]]]()
    with tempfile.TemporaryDirectory() as scratch:
        for name, written in BY_HAND.items():
            for kind, folder in (("derived", EXAMPLES / name), ("by hand", written)):
                device, found.setdefault(name, {})[kind] = times(untuned(folder, Path(scratch, kind, name)), target)
    stored = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    lines = (
        f'"{name}": {json.dumps(row)}' for name, row in (stored | {target: {"device": device, "ms": found}}).items()
    )
    write_files({RESULTS: "{\n" + ",\n".join(lines) + "\n}\n"})


if __name__ == "__main__":
    main()
