"""The CUDA kernels under Triton's interpreter. Triton reads its variable when imported, so they need a new process."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT

# The interpreter takes seconds for a case. The quick run has a few for each family, by their names.
QUICK = {
    "attention_cuda": "golden and odd_sizes and f16",
    "attnres": "golden and l9_d200",
    "mhc": "golden and (tnd_zero_lower or post-tnd)",
    "short_conv": "dilated and odd or packed and empty",
    "sparse_mla": "backward_of_a_sum",
    "indexer": "at_the_cut or golden and (tnd_causal or tnd_no_rope)",
    "gated_delta": "golden and varlen",
    "kda": "golden and varlen",
    "language": "gated-ragged or sliding",
    "ragged": "documented or pages",
    "plain_maths": "random_spec or reads_nothing",
}
OTHERS = [
    "gated_delta_stages",
    "state_summaries",
    "training_chains",
    "pieces",
    "composition",
    "language_pages",
    "operations",
    "spec_edges",
    "properties",
    "example_specs",
    "decoding",
    "operators",
    "indexing",
    "states",
    "paged",
]
CHOSEN = " or ".join(f"test_{file}.py and ({cases})" for file, cases in QUICK.items())


def interpret(files, marks, cases):
    command = [sys.executable, "-m", "pytest", "-q", "-m", marks, "-k", cases, "-W", "ignore"]
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    return subprocess.run([*command, *files], cwd=ROOT / "tests", env=environment, capture_output=True, text=True)


def test_a_few_cases_of_each_family():
    done = interpret([f"test_{file}.py" for file in QUICK], "cuda_kernels and not matrix", CHOSEN)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]


@pytest.mark.matrix
@pytest.mark.parametrize("file", [*QUICK, *OTHERS])
def test_the_rest(file):
    done = interpret([f"test_{file}.py"], "cuda_kernels", f"matrix or not ({CHOSEN})")
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]
