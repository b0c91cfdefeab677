import os
from pathlib import Path

import pytest

# Test processes run side by side, one for each core. The libraries read these when they load.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from cubeloom.simulator import toolchain  # noqa: E402

pytest.register_assert_rewrite("parallel_calls")


def pytest_runtest_setup(item):
    if item.get_closest_marker("toolchain") and toolchain.missing() and (obstacle := toolchain.obstacle()):
        pytest.skip(obstacle)


@pytest.fixture
def golden():
    """The folder of upstream's values, which is not part of this repository."""
    if "CUBELOOM_GOLDEN" not in os.environ:
        pytest.skip("CUBELOOM_GOLDEN is not set")
    return Path(os.environ["CUBELOOM_GOLDEN"])
