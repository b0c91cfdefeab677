"""What holds for every shipped family alike."""

import json
from itertools import product

import pytest
from helpers import BACKENDS, ROOT

from cubeloom.codegen.graph import Variant
from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials import bench
from cubeloom.codegen.trials.cases import Case, small_case
from cubeloom.codegen.trials.check import check
from cubeloom.codegen.trials.hopper import compile_for_hopper
from cubeloom.codegen.trials.subject import Subject
from cubeloom.simulator import simulate

LARGEST_INDEXER = {
    "index_heads": 128,
    "index_dim": 256,
    "heads": 128,
    "latent_dim": 576,
    "head_dim": 1024,
    "rope_dim": 128,
}
LARGEST_INDEXER |= {"sparse_count": 8192, "key_heads": 2}


def subject(name):
    return Subject(read_source(ROOT / "specs" / name), ROOT / "generated")


@pytest.mark.parametrize(
    "name, sizes, dtype",
    [
        ("attnres", {}, "bf16"),
        ("mhc", {}, "bf16"),
        ("short_conv", {}, "bf16"),
        pytest.param("short_conv", {"channels": 65536, "width": 8}, "f32", marks=pytest.mark.matrix),
        *(
            pytest.param(name, {"key_dim": width, "value_dim": width}, dtype, marks=pytest.mark.matrix)
            for name in ("gated_delta", "kda")
            for width, dtype in ((128, "bf16"), (256, "f32"))
        ),
        ("int8_indexer", {}, "bf16"),
        *(pytest.param(name, {}, "bf16", marks=pytest.mark.matrix) for name in ("recurrent", "conv_cache", "paging")),
        pytest.param("sparse_mla", {}, "bf16", marks=pytest.mark.matrix),
        pytest.param("indexer", {}, "bf16", marks=pytest.mark.matrix),
        pytest.param("sparse_mla", {"heads": 200, "head_dim": 1024}, "f16", marks=pytest.mark.matrix),
        pytest.param("sparse_mla", {"heads": 64, "head_dim": 768}, "bf16", marks=pytest.mark.matrix),
        pytest.param("indexer", LARGEST_INDEXER, "f16", marks=pytest.mark.matrix),
        pytest.param("attnres", {"width": 16384}, "f32", marks=pytest.mark.matrix),
        pytest.param("attnres", {"width": 9001}, "f16", marks=pytest.mark.matrix),
        pytest.param("mhc", {"hc_mult": 8, "width": 7168}, "f16", marks=pytest.mark.matrix),
        pytest.param("mhc", {"hc_mult": 3, "width": 33}, "bf16", marks=pytest.mark.matrix),
    ],
    ids=str,
)
def test_compiles_for_sm90_and_fits(name, sizes, dtype):
    tried = subject(name)
    case = Case(small_case(tried.family).extents | sizes, {"io": dtype}, everything=True)
    for plan in tried.source.plans_for("cuda", Variant(tuple(sizes.items()), None)):
        assert ".target sm_90" in compile_for_hopper(tried, plan.kernel, case).asm["ptx"]


# For each pass: the most traffic and the most cycles, as multiples of those for moving every argument and result once.
# The aim is 1.3 and 2, after a second read of `x` for mHC's pre operator. Where it is missed, this is today's figure.
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "family, name, forward, backward",
    [
        ("attnres", "fused_attnres", (1.3, 3.5), (1.3, 2.5)),
        ("mhc", "npu_mhc_post", (1.3, 2), (1.3, 3.35)),
        ("short_conv", "causal_short_conv", (1.3, 2.4), (1.3, 4.5)),
        ("mhc", "npu_mhc_pre_sinkhorn", (2.2, 2.85), (4.5, 2.75)),
    ],
)
def test_modelled_speed_does_not_slip(family, name, forward, backward):
    tried = subject(family)
    operator = next(each for each in tried.family.operators if each.name == name)
    result = bench.model(tried, operator, Case(tried.family.typical()), "Ascend910B2", "1.2.0")
    for figures, (traffic, cycles) in ((result["forward"], forward), (result["backward"], backward)):
        assert 1 <= figures["gm_bytes_per_token"] / figures["least_bytes_per_token"] <= traffic
        assert 1 <= figures["cycles_per_token"] / figures["least_cycles_per_token"] <= cycles


def steady_launch(family, name):
    """A kernel at the typical shape, with every query as far on in its sequence as the last."""
    tried = subject(family)
    kernel = next(each for each in tried.family.kernels if each.name == name)
    with simulate(sample=bench.SAMPLE) as run:
        tried.launcher(kernel, Case(tried.family.typical()), tried.device("cpu"), steady=True)()
    return run.launches[-1]


@pytest.mark.toolchain
@pytest.mark.parametrize("kernel", ["forward_at_once", pytest.param("dq_dkv", marks=pytest.mark.matrix)])
def test_a_window_and_a_list_cost_about_as_much_as_one_list_of_as_many_keys(kernel):
    mla, attention = (steady_launch(family, kernel) for family in ("sparse_mla", "sparse_attention"))
    assert mla.cycles <= 1.1 * attention.cycles and mla.gm_bytes < attention.gm_bytes


@pytest.mark.toolchain
def test_the_indexer_keeps_the_cube_busy():
    """The aim is 0.4. Handing f32 products through L2 allows 0.42 at the very most, and this is today's figure."""
    launch = steady_launch("indexer", "row_scores")
    assert launch.pipes["cube.M"] / launch.cycles >= 0.3


@pytest.mark.matrix
@pytest.mark.toolchain
@pytest.mark.parametrize("backend", ["1.0.0", "1.2.0"])
@pytest.mark.parametrize(
    "name, sizes",
    [("sparse_mla", {"heads": 200, "head_dim": 1024}), ("sparse_mla", {"head_dim": 576}), ("indexer", LARGEST_INDEXER)],
    ids=["widest MLA", "MLA of 576", "largest indexer"],
)
def test_the_rule_fits_on_chip(name, sizes, backend):
    tried = subject(name)
    case = Case(small_case(tried.family).extents | sizes)
    plans = tried.source.plans_for("ascend", Variant(tuple(sizes.items()), None))
    with simulate(backend=backend, compile_only=True) as run:
        for plan in plans:
            tried.launcher(plan.kernel, case, tried.device("cpu"))()
    assert {launch.kernel for launch in run.launches} == {plan.kernel.name for plan in plans}


@pytest.mark.matrix
@pytest.mark.toolchain
@pytest.mark.parametrize(
    "family, name, gains",
    [("gated_delta", "chunk_gated_delta_rule", (2.6, 2.55)), ("kda", "chunk_kda", (1.75, 1.5))],
)
def test_the_delta_rule_takes_fewer_cycles_than_its_peer(family, name, gains):
    """The aim is 1.5 for each pass. These are today's figures."""
    tried = subject(family)
    ours = bench.model(tried, tried.family.operators[0], Case(tried.family.typical()), "Ascend910B2", "1.2.0")
    theirs = json.loads((ROOT / "benchmarks/fla_delta.ascend.json").read_text())
    for each, gain in zip(("forward", "backward"), gains, strict=True):
        assert theirs["operators"][name][each]["ms_without_scalar"] / ours[each]["ms"] >= gain


@pytest.mark.toolchain
def test_the_scan_overlaps_heads():
    """One head at a time would leave each engine waiting for the other. Taking turns, they are bound by flags."""
    launch = steady_launch("gated_delta", "scan")
    assert launch.pipes["flags"] / launch.cycles >= 0.78


@pytest.mark.matrix
@pytest.mark.toolchain
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chip", ["910B4", "A3"])
@pytest.mark.parametrize("name", sorted(path.parent.name for path in ROOT.glob("specs/*/spec.py")))
def test_every_operator_and_variant_on_other_chips(name, chip, backend):
    """`gen` has done the same on 910B2."""
    tried = subject(name)
    for variant, operator in product(tried.family.variants, tried.family.operators):
        with simulate(chip, backend, cores=1):
            assert not check(tried, operator, small_case(tried.family, variant)).failures, (operator.name, variant.name)
