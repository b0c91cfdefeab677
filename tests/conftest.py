import os
from pathlib import Path

import pytest

# Test processes run side by side, one for each core. The libraries read these when they load.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from cubeloom.simulator import toolchain  # noqa: E402

pytest.register_assert_rewrite("parallel_calls")


# Each of these compiles kernels of its own for a minute or so. Their tests that need no compiler stay quick.
LONG = (
    "test_context_parallel.py",
    "test_decoding.py",
    "test_example.py",
    "test_example_specs.py",
    "test_gated_delta_stages.py",
    "test_layers.py",
    "test_ranks_that_differ.py",
    "test_state_summaries.py",
    "test_torch.py",
    "test_training_chains.py",
    "test_transformers_packed.py",
    "test_a_fault_in_bounds_or_pages_is_found",
    "test_an_interrupted_run_leaves_no_process_and_the_next_goes_on",
    "test_the_tutorial",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.originalname in LONG or (item.path.name in LONG and item.get_closest_marker("toolchain")):
            item.add_marker(pytest.mark.matrix)


def pytest_runtest_setup(item):
    if item.get_closest_marker("toolchain") and toolchain.missing() and (obstacle := toolchain.obstacle()):
        pytest.skip(obstacle)


@pytest.fixture
def golden():
    """The folder of upstream's values, which is not part of this repository."""
    if "CUBELOOM_GOLDEN" not in os.environ:
        pytest.skip("CUBELOOM_GOLDEN is not set")
    return Path(os.environ["CUBELOOM_GOLDEN"])
