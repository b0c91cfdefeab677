"""Each workaround has one name and one place, and where the virtual core can show its trap, it is needed."""

import re
import shutil
from unittest.mock import patch

import pytest
from helpers import ROOT, build

from cubeloom.codegen.errors import CubeloomError
from cubeloom.codegen.targets import ALL_TARGETS, TARGETS, find_target
from cubeloom.codegen.trials.cases import Case, forward_backward, small_case
from cubeloom.codegen.trials.check import relative_error
from cubeloom.codegen.trials.probes import draw, plain_probes
from cubeloom.simulator import Fault, simulate

WORKAROUNDS = list(dict.fromkeys(each for name in sorted(ALL_TARGETS) for each in ALL_TARGETS[name].workarounds))

# The workaround, a spec and its operator, the back end and vector cores, and what happens without the workaround.
TRAPS = [
    ("keep_rounding", "traps", "keep_rounding", ("1.0.0", 2), "wrong"),
    ("mask_short_products", "traps", "mask_short_products", ("1.2.0", 2), "wrong"),
    ("single_buffer_sums", "traps", "single_buffer_sums", ("1.2.0", 2), "Race"),
    ("transpose_scans", "traps", "transpose_scans", ("1.2.0", 2), "slower"),
    ("negate_by_multiplying", "traps", "negate_by_multiplying", ("1.2.0", 2), "slower"),
    ("index_in_f32", "traps", "index_in_f32", ("1.0.0", 2), "slower"),
    ("clamp_gathers", "composed", "strided", ("1.2.0", 2), "OutOfBounds"),
    ("scatter_by_row", "composed", "strided", ("1.2.0", 2), "OutOfBounds"),
    ("scalars_as_vectors", "composed", "looked_back", ("1.2.0", 2), "Race"),
    ("forbid_halving", "history", "decayed", ("1.1.0", 1), "Race"),
    ("mask_in_f32", "history", "history", ("1.0.0", 2), "slower"),
    ("halve_atomics", "toys", "gated", ("1.2.0", 1), "wrong"),
    ("reshape_before_slices", "short_conv", "causal_short_conv", ("1.2.0", 2), "OnChipOverflow"),
    ("spare_slot", "kda", "fused_chunk_kda", ("1.2.0", 1), "wrong"),
    ("loop_for_branch", "attnres", "fused_attnres", ("1.0.0", 2), "wrong"),
    ("barrier_when_idle", "indexer", "npu_dense_lightning_indexer_grad_kl_loss", ("1.2.0", 2), "FlagOverflow"),
    ("guard_pipeline", "indexer", "npu_sparse_lightning_indexer_grad_kl_loss", ("1.2.0", 2), "wrong"),
]


def run(folder, family, name, mode):
    """The results of its plain calls, and their cycles."""
    shipped = (ROOT / "specs" / family).exists()
    source = shutil.copytree(ROOT / ("specs" if shipped else "tests/specs") / family, folder / "specs/trap")
    subject = build(folder, (source / "spec.py").read_text(), "trap")
    operator = next(each for each in subject.family.operators if each.name == name)
    case = small_case(subject.family) if shipped else Case(subject.family.typical(None))
    calls = (draw(subject, operator, case, probe, "cpu") for probe in plain_probes(operator, case))
    with simulate(backend=mode[0], vector_cores=mode[1], cores=1) as session:
        results = [
            each for call in calls for each in forward_backward(operator, subject.operator(operator), *call).values()
        ]
    return results, session.cycles


@pytest.mark.toolchain
@pytest.mark.parametrize(
    "workaround, family, operator, mode, expected",
    [
        pytest.param(*row, id=row[0], marks=[pytest.mark.matrix] * (row[1] not in ("traps", "composed")))
        for row in TRAPS
    ],
)
def test_without_it_the_trap_shows(tmp_path, workaround, family, operator, mode, expected):
    right, usual = run(tmp_path / "with", family, operator, mode)
    try:
        with patch.dict(TARGETS, ascend=TARGETS["ascend"].without(workaround)):
            results, cycles = run(tmp_path / "without", family, operator, mode)
        wrong = any(relative_error(*pair) > 1e-2 for pair in zip(results, right, strict=True))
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
