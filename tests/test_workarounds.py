"""Each workaround has one name and one place, and where the virtual core can show its trap, it is needed."""

import re
import shutil
from unittest.mock import patch

import pytest
from helpers import ROOT, build

from cubeloom.codegen.errors import CubeloomError
from cubeloom.codegen.targets import TARGETS, find_target
from cubeloom.codegen.trials.cases import Case, forward_backward, small_case
from cubeloom.codegen.trials.check import relative_error
from cubeloom.codegen.trials.probes import Probe, draw
from cubeloom.simulator import Fault, simulate

WORKAROUNDS = [each for target in TARGETS.values() for each in target.workarounds]

# The workaround, a spec and its operator, the back end and vector cores, and what happens without the workaround.
TRAPS = [
    *(
        (name, "tests/specs/traps", name, mode, result)
        for name, mode, result in [
            ("keep_rounding", ("1.0.0", 2), "wrong"),
            ("mask_short_products", ("1.2.0", 2), "wrong"),
            ("single_buffer_sums", ("1.2.0", 2), "Race"),
            ("transpose_scans", ("1.2.0", 2), "slower"),
            ("negate_by_multiplying", ("1.2.0", 2), "slower"),
            ("index_in_f32", ("1.0.0", 2), "slower"),
        ]
    ),
    ("clamp_gathers", "tests/specs/composed", "strided", ("1.2.0", 2), "OutOfBounds"),
    ("scatter_by_row", "tests/specs/composed", "strided", ("1.2.0", 2), "OutOfBounds"),
    ("scalars_as_vectors", "tests/specs/composed", "looked_back", ("1.2.0", 2), "Race"),
    ("forbid_halving", "tests/specs/history", "decayed", ("1.1.0", 1), "Race"),
    ("mask_in_f32", "tests/specs/history", "history", ("1.0.0", 2), "slower"),
    ("halve_atomics", "tests/specs/toys", "gated", ("1.2.0", 1), "wrong"),
    pytest.param(
        "reshape_before_slices",
        "specs/short_conv",
        "causal_short_conv",
        ("1.2.0", 2),
        "OnChipOverflow",
        marks=pytest.mark.matrix,
    ),
    pytest.param("spare_slot", "specs/kda", "fused_chunk_kda", ("1.2.0", 1), "wrong", marks=pytest.mark.matrix),
]


def run(folder, family, name, mode):
    """Its results and its cycles."""
    shutil.copytree(ROOT / family, folder / "specs/trap")
    subject = build(folder, (ROOT / family / "spec.py").read_text(), "trap")
    operator = next(each for each in subject.family.operators if each.name == name)
    case = small_case(subject.family) if family.startswith("specs") else Case(subject.family.typical(None))
    with simulate(backend=mode[0], vector_cores=mode[1], cores=1) as session:
        results = forward_backward(operator, subject.operator(operator), *draw(subject, operator, case, Probe(), "cpu"))
    return results, session.cycles


@pytest.mark.toolchain
@pytest.mark.parametrize("workaround, family, operator, mode, expected", TRAPS)
def test_without_it_the_trap_shows(tmp_path, workaround, family, operator, mode, expected):
    right, usual = run(tmp_path / "with", family, operator, mode)
    try:
        with patch.dict(TARGETS, ascend=TARGETS["ascend"].without(workaround)):
            results, cycles = run(tmp_path / "without", family, operator, mode)
        wrong = any(relative_error(results[name], right[name]) > 1e-2 for name in right)
        found = "wrong" if wrong else "slower" if cycles > 1.2 * usual else "nothing"
    except Fault as fault:
        found = type(fault).__name__
    assert found == expected


def test_each_has_one_place():
    paths = [path for folder in ("codegen", "templates") for path in (ROOT / folder).rglob("*.[pj][y2]")]
    places = re.compile(r'needs\("(\w+)"\)|Workaround `(\w+)`')
    found = ["".join(names) for path in paths for names in places.findall(path.read_text())]
    assert sorted(found) == sorted(each.name for each in WORKAROUNDS if not each.rewrite)


def test_the_docs_list_each_with_its_versions():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", (ROOT / "docs/workarounds.md").read_text(), re.MULTILINE)
    assert rows == [(each.name, each.versions) for each in WORKAROUNDS]


def test_an_unknown_target_is_an_error():
    with pytest.raises(CubeloomError, match="unknown target `cude`; did you mean `cuda`"):
        find_target("cude")
