import os
import re
from pathlib import Path

import pytest

# Test processes run side by side, one for each core. The libraries read these when they load.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import torch  # noqa: E402
from helpers import INTERPRETED  # noqa: E402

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
    "test_a_reentrant_checkpoint_of_ones_own_opens_the_swap_again",
    "test_a_window_and_a_list_cost_about_as_much_as_one_list_of_as_many_keys",
    "test_checkpoints_rerun_what_they_ran",
    "test_kda_with_a_rate_past_the_range_of_f32",
    "test_no_scores_reach_memory",
    "test_one_vector_core_has_sizes_of_its_own",
    "test_other_chips",
    "test_other_kernels_compile_for_sm90_and_fit",
    "test_stream_counts",
    "test_the_backward_that_crashes_the_front_end_if_left_to_itself",
    "test_the_remaining_kernels_compile_for_sm90_and_fit",
    "test_these_are_all_of_them",
    "test_two_runs_at_once_and_one_that_is_killed_leave_the_output_whole",
)
# Of these tests, the cases that match are long too.
LONG_CASES = {
    "test_attention_ascend.py::test_golden": r"1\.1\.0|1\.0\.0-2|1\.2\.0-1",
    "test_attention_ascend.py::test_edge_case": r"1\.0\.0-1",
    "test_authoring.py::test_a_script_for_an_npu": "AssertionError|no kernel|Race",
    "test_cli.py::test_bad_command_is_explained": "GPU|no variant|no family|from 2 to 8|mean `topk",
    "test_evaluate.py::test_agrees_with_the_reference": "cuda",
    "test_language_pages.py::test_each_example_means_what_its_page_says": "maths",
    "test_mhc.py::test_golden": r"1\.0\.0-1",
    "test_operators.py::test_against_the_reference": r"pool_.*1\.2\.0",
    "test_plain_maths.py::test_the_expanded_spec_generates_the_same_kernels": "attention|formulas|moe",
    "test_trained_values.py::test_f16_gradients_do_not_depend_on_sizes_before_the_norm": "KDA",
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        cases = LONG_CASES.get(f"{item.path.name}::{item.originalname}")
        is_long = item.originalname in LONG or (cases and re.search(cases, item.callspec.id))
        if is_long or (item.path.name in LONG and item.get_closest_marker("toolchain")):
            item.add_marker(pytest.mark.matrix)


def pytest_runtest_setup(item):
    """Before any fixture has generated what the test would run."""
    if item.get_closest_marker("cuda_kernels") and not (INTERPRETED or torch.cuda.is_available()):
        pytest.skip("needs a CUDA GPU, or TRITON_INTERPRET=1")
    if item.get_closest_marker("toolchain") and toolchain.missing() and (obstacle := toolchain.obstacle()):
        pytest.skip(obstacle)


@pytest.fixture
def golden():
    """The folder of upstream's values, which is not part of this repository."""
    if "CUBELOOM_GOLDEN" not in os.environ:
        pytest.skip("CUBELOOM_GOLDEN is not set")
    return Path(os.environ["CUBELOOM_GOLDEN"])
