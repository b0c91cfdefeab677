"""The compile options that releases of triton-ascend after 3.2.0 turn on, with the back ends that they come with."""

import pytest
from attention_cases import assert_matches, padded
from helpers import BACKENDS, ROOT

from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import small_case
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.subject import Subject
from cubeloom.simulator import simulate

pytestmark = [pytest.mark.matrix, pytest.mark.toolchain]


@pytest.mark.parametrize("later", [False, True])
def test_only_kernels_without_atomics_get_a_loop_over_programs(later):
    with simulate(later_defaults=later) as run:
        assert_matches(padded())
    looped = {launch.kernel for launch in run.launches if "autoblockify" in launch.ir}
    assert ("forward_at_once" in looped) == later and "dq_dkv" not in looped


@pytest.mark.parametrize("backend", BACKENDS[1:])
@pytest.mark.parametrize("name", sorted(path.parent.name for path in ROOT.glob("specs/*/spec.py")))
def test_every_operator(name, backend):
    tried = Subject(read_source(ROOT / "specs" / name), ROOT / "generated")
    for operator in tried.family.operators:
        with simulate(backend=backend, cores=1, later_defaults=True):
            assert not check(tried, operator, small_case(tried.family)).failures, operator.name
