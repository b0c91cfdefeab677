"""Sparse attention, compiled by Huawei's compiler and run on the virtual core."""

import random

import pytest
import torch
from attention_cases import CASES, GOLDEN, assert_matches, exact, extreme_sinks, inputs, load_golden, padded, run
from helpers import MODES, ROOT

from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials import bench
from cubeloom.codegen.trials.cases import Case
from cubeloom.codegen.trials.check import relative_error
from cubeloom.codegen.trials.subject import Subject
from cubeloom.generated import sparse_flash_attention
from cubeloom.simulator import simulate

pytestmark = pytest.mark.toolchain
SOURCE = read_source(ROOT / "specs/sparse_attention")


def modes(*quick):
    return pytest.mark.parametrize(
        "backend, vector_cores",
        [pytest.param(*mode, marks=() if mode in quick else pytest.mark.matrix) for mode in MODES],
    )


@pytest.mark.parametrize("case", GOLDEN)
def test_reference_matches_golden(golden, case):
    given, expected, kwargs = load_golden(golden, case, "f32")
    for name, value in exact(*given, **kwargs).items():
        assert relative_error(value, expected[name]) < 1e-6, name


@modes(*MODES)
@pytest.mark.parametrize("dtype", ["bf16", pytest.param("f32", marks=pytest.mark.matrix)])
@pytest.mark.parametrize("case", GOLDEN)
def test_golden(golden, case, dtype, backend, vector_cores):
    given, expected, kwargs = load_golden(golden, case, dtype)
    with simulate(backend=backend, vector_cores=vector_cores):
        assert_matches(given, expected, **kwargs)


@modes(("1.2.0", 2), ("1.0.0", 1))
@pytest.mark.parametrize("dtype", ["f16", *(pytest.param(each, marks=pytest.mark.matrix) for each in ("bf16", "f32"))])
@pytest.mark.parametrize("case", CASES)
def test_edge_case(case, dtype, backend, vector_cores):
    with simulate(backend=backend, vector_cores=vector_cores):
        assert_matches(CASES[case](dtype=dtype))


def test_f32_is_exact_to_f32():
    assert_matches(padded(dtype="f32"))


def test_empty_rows_and_unnamed_keys_get_exact_zeros():
    results = run(sparse_flash_attention, *extreme_sinks())
    assert not results["out"][0, 0].any() and not results["dq"][0, 0].any()
    assert not run(sparse_flash_attention, *CASES["unnamed keys are NaN"]())["dkv"][:2].any()


@modes(("1.1.0", 2))
@pytest.mark.parametrize(
    "heads", [17, *(pytest.param(each, marks=pytest.mark.matrix) for each in (1, 2, 4, 16, 33, 64, 65, 100, 128))]
)
def test_head_counts(heads, backend, vector_cores):
    with simulate(backend=backend, vector_cores=vector_cores, cores=2):
        assert_matches(padded(H=heads, D=64, K=40, dtype="bf16"))


@modes()
@pytest.mark.parametrize("variant", SOURCE.family.variants, ids=lambda variant: variant.name)
def test_variant(variant, backend, vector_cores):
    size = dict(variant.extents)
    given = padded(
        S=4, B=1, H=size["heads"], D=size["head_dim"], K=size["topk"], N=900, dtype="bf16", index=torch.int64
    )
    with simulate(backend=backend, vector_cores=vector_cores, cores=1):
        assert_matches(given)


@modes(("1.2.0", 1))
def test_a_block_that_ends_in_dead_slots_is_read_before_its_ring_is_reused(backend, vector_cores):
    given = padded(B=1, H=3, D=40, K=30, dtype="f32")
    given[3][:, :, 20:] = -1
    with simulate(backend=backend, vector_cores=vector_cores, cores=1):
        assert_matches(given)


@pytest.mark.matrix
@pytest.mark.parametrize("seed", range(30))
def test_any_shape_runs_by_the_rule(seed):
    pick = random.Random(seed)
    given = padded(
        B=1,
        N=300,
        H=pick.choice([pick.randint(1, 64), pick.randint(1, 256)]),
        D=pick.choice([pick.randint(8, 1024), 16 * pick.randint(1, 64)]),
        K=pick.choice([pick.randint(6, 300), pick.randint(6, 2500)]),
        dtype=pick.choice(["bf16", "f16", "f32"]),
        index=pick.choice([torch.int32, torch.int64]),
    )
    backend, vector_cores = pick.choice(MODES)
    with simulate(backend=backend, vector_cores=vector_cores, cores=1):
        assert_matches(given)


@modes()
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("H, D, K", [(256, 1024, 65536), (256, 1023, 1025), (1, 528, 2176), (64, 16, 4096)])
def test_the_limits_fit_on_chip(H, D, K, dtype, backend, vector_cores):
    with simulate(backend=backend, vector_cores=vector_cores, compile_only=True) as compiled:
        run(sparse_flash_attention, *inputs(S=1, B=1, H=H, D=D, K=K, dtype=dtype, index=torch.int64))
    assert len(compiled.launches) == 6
    with simulate(backend=backend, vector_cores=vector_cores, compile_only=True, cores=1) as compiled:
        sparse_flash_attention(*inputs(S=1, B=1, H=H, D=D, K=K, dtype=dtype, index=torch.int64)[:4])
    assert [launch.kernel for launch in compiled.launches] == ["forward"]


def test_a_query_with_no_live_row_waits_for_its_slot():
    """The rows are narrower than their block, and the empty query comes once the ring has gone round."""
    q, kv, sink, idx, dout = inputs(S=5, B=1, H=4, D=40, K=20)
    idx[3:] = -1
    with simulate(cores=1):
        assert_matches([q, kv, sink, idx, dout])


def test_the_widest_heads_fit_in_f32():
    with simulate(cores=1):
        assert_matches(padded(S=3, B=1, H=20, D=1024, K=20, dtype="f32"))


@pytest.mark.parametrize("chip", ["910B1", "910B3", "910B4", "A3"])
def test_other_chips(chip):
    with simulate(chip) as record:
        assert_matches(padded(S=26, dtype="bf16"))
    assert record.launches[0].grid == (record.chip.cores,)


def test_real_shape_is_right_and_keeps_both_vector_cores_busy():
    with simulate(cores=1) as record:
        assert_matches(padded(S=4, B=1, H=64, D=512, N=5120, K=640, dtype="bf16"))
    for launch in (record.launches[0], record.launches[2]):
        assert launch.pipes["vector 1.V"] > 0.9 * launch.pipes["vector 0.V"] > 0
        assert launch.scalar_accesses <= 4 * 640  # the index of each gathered row, and no scalarised tile


def test_modelled_speed_and_buffers():
    subject, (operator,) = Subject(SOURCE, ROOT / "generated"), SOURCE.family.operators
    result = bench.model(subject, operator, Case(SOURCE.family.typical()), "Ascend910B2", "1.2.0")
    assert result["forward"]["cycles_per_token"] <= 31_000
    assert result["backward"]["cycles_per_token"] <= 152_000
    longer = bench.model(subject, operator, Case(SOURCE.family.typical() | {"tokens": 16384}), "Ascend910B2", "1.2.0")
    for name in ("forward", "backward"):
        assert longer[name]["buffer_bytes"] == result[name]["buffer_bytes"] < 64 * 2**20
