"""The three mHC operators, on the virtual Ascend core and on CUDA."""

import random

import pytest
import torch
from calls import assert_close, exact, load_golden, run, running_on, spaced, targets
from helpers import BACKENDS, DTYPES, MODES, needs_gpu

from cubeloom.generated import mhc
from cubeloom.simulator import simulate
from cubeloom.specs.mhc import reference

PRE, CLAMPED, POST = "npu_mhc_pre_sinkhorn", "npu_mhc_pre_clamp_sinkhorn", "npu_mhc_post"
GOLDEN = [
    *((PRE, case) for case in ("bsnd_defaults", "bsnd_large_eps", "tnd_zero_token")),
    *((CLAMPED, case) for case in ("bsnd_two_sided", "tnd_clamp_off", "tnd_zero_lower_large_eps")),
    *((POST, case) for case in ("bsnd", "tnd")),
]


def inputs(name, tokens=(5,), n=4, C=40, dtype="f16", device="cpu", **options):
    """The options are for the pre operators."""
    torch.manual_seed(0)

    def randn(*shape, dtype="f32"):
        return torch.randn(shape, device=device).to(DTYPES[dtype])

    x, row, features = randn(*tokens, n, C, dtype=dtype), randn(*tokens, C, dtype=dtype), n * n + 2 * n
    if name == POST:
        arguments = {"x": x, "h_res": randn(*tokens, n, n), "h_out": row, "h_post": randn(*tokens, n)}
        return arguments, [randn(*tokens, n, C, dtype=dtype)]
    phi = randn(features, n * C) * (n * C) ** -0.5
    arguments = {"x": x, "phi": phi, "alpha": 0.5 + randn(3).abs(), "bias": randn(features), "hc_mult": n}
    bounds = {"clamp_min": -1.5, "clamp_max": 1.0} if name == CLAMPED else {}
    return arguments | bounds | options, [row, randn(*tokens, n), randn(*tokens, n * n)]


def zero_token(name, **sizes):
    arguments, cotangents = inputs(name, **sizes)
    arguments["x"][1] = 0
    return arguments, cotangents


def strided(name, dim, **sizes):
    arguments, cotangents = inputs(name, **sizes)
    arguments |= {
        key: spaced(value, min(dim, value.dim() - 1)) for key, value in arguments.items() if torch.is_tensor(value)
    }
    return arguments, [each[:1].expand_as(each) for each in cotangents]


# Each takes the operator's name, `dtype` and `device`.
CASES = {
    "rank 4, large eps": lambda name, **kw: inputs(name, (2, 7), num_iters=3, hc_eps=0.02, norm_eps=0.5, **kw),
    "one iteration": lambda name, **kw: inputs(name, num_iters=1, hc_eps=0.1, **kw),
    "no tokens": lambda name, **kw: inputs(name, (0,), **kw),
    "a zero token": zero_token,
    "strided tokens": lambda name, **kw: strided(name, 0, **kw),
    "strided elements": lambda name, **kw: strided(name, 2, **kw),
    "several blocks of tokens": lambda name, **kw: inputs(name, (601,), num_iters=2, **kw),
    "3 streams, a prime width": lambda name, **kw: inputs(name, n=3, C=2311, **kw),
}


def assert_matches(name, arguments, cotangents, expected=None, function=None):
    actual = run(function or getattr(mhc, name), arguments, cotangents)
    assert [actual[key].dtype for key in actual if key.startswith("out.")][1:] in (
        [],
        [torch.float32] * 7,
        [torch.float32] * 8,
    )
    assert actual["out.0"].dtype == arguments["x"].dtype
    assert_close(actual, expected or exact(getattr(reference, name), arguments, cotangents))


def golden_case(golden, name, case, dtype, device="cpu"):
    return load_golden(golden / name / f"{case}.npz", ["x", "h_out"], dtype, device)


@pytest.mark.parametrize("name, case", GOLDEN)
def test_reference_matches_golden(golden, name, case):
    arguments, cotangents, expected = golden_case(golden, name, case, "f32")
    actual = exact(getattr(reference, name), arguments, cotangents)
    assert_close({key: value.float() for key, value in actual.items()}, expected)


@targets(("1.0.0", 1), ("1.2.0", 2))
@pytest.mark.parametrize("name, case", GOLDEN)
def test_golden(golden, name, case, target):
    dtype = "bf16" if target != "cuda" or torch.cuda.is_available() else "f16"
    with running_on(target, mhc, dtype) as device:
        assert_matches(name, *golden_case(golden, name, case, dtype, device))


@targets(("1.1.0", 2))
@pytest.mark.parametrize("dtype", ["f16", pytest.param("bf16", marks=pytest.mark.matrix)])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("name", [CLAMPED, POST])
def test_edge_case(name, case, dtype, target):
    with running_on(target, mhc, dtype) as device:
        assert_matches(name, *CASES[case](name, dtype=dtype, device=device))


@targets(("1.2.0", 2))
@pytest.mark.parametrize("n", [2, 8, *(pytest.param(each, marks=pytest.mark.matrix) for each in (3, 5, 6, 7))])
@pytest.mark.parametrize("name", [PRE, POST])
def test_stream_counts(name, n, target):
    with running_on(target, mhc, "f16") as device:
        assert_matches(name, *inputs(name, (19,), n, 100, device=device))


@pytest.mark.matrix
@targets(modes=[(backend, 2) for backend in BACKENDS])
@pytest.mark.parametrize("name", [CLAMPED, POST])
@pytest.mark.parametrize("width", [1, 4096, 7168])
def test_widths(width, name, target):
    with running_on(target, mhc, "bf16") as device:
        assert_matches(name, *inputs(name, C=width, dtype="bf16", device=device))


@pytest.mark.matrix
@pytest.mark.toolchain
@pytest.mark.parametrize("seed", range(12))
def test_any_shape_runs_by_the_rule(seed):
    pick = random.Random(seed)
    n, width = pick.randint(2, 8), pick.choice([pick.randint(2, 500), pick.randint(500, 9000)])
    with running_on(pick.choice(MODES), mhc, "bf16"):
        for name in (CLAMPED, POST):
            assert_matches(name, *inputs(name, n=n, C=width, dtype="bf16"))


@pytest.mark.toolchain
class TestOnTheVirtualCore:
    def test_post_takes_the_flat_matrix_of_pre(self):
        arguments, cotangents = inputs(POST, (4, 4))
        assert_matches(POST, arguments | {"h_res": arguments["h_res"].flatten(-2)}, cotangents)

    def test_a_logit_on_a_bound_keeps_its_gradient(self):
        arguments, cotangents = inputs(CLAMPED, clamp_min=0.0, clamp_max=1.0)
        arguments["phi"][8:], arguments["bias"][8:12] = 0, torch.tensor([0.0, 1.0, -0.1, 1.1])
        gradient = run(mhc.npu_mhc_pre_clamp_sinkhorn, arguments, cotangents)["grad.bias"]
        assert (gradient[8:12] != 0).tolist() == [True, True, False, False]

    def test_a_result_that_is_not_used_counts_as_a_zero_gradient(self):
        arguments, cotangents = inputs(PRE)
        phi = arguments["phi"].requires_grad_()
        found = [
            {"phi": torch.autograd.grad(module.npu_mhc_pre_sinkhorn(**arguments)[2].square().sum(), phi)[0]}
            for module in (mhc, reference)
        ]
        assert_close(*found)

    def test_without_out_flag_nothing_is_recorded_and_a_backward_raises(self):
        arguments, _ = inputs(CLAMPED)
        arguments["x"].requires_grad_()
        full, bare = (mhc.npu_mhc_pre_clamp_sinkhorn(**arguments, out_flag=flag) for flag in (True, False))
        assert [each.shape for each in bare] == [each.shape for each in full]
        assert all(map(torch.equal, bare[:3], full[:3]))
        assert not any(each.any() for each in bare[3:])
        with pytest.raises(RuntimeError, match="a backward needs a call in which out_flag is True"):
            bare[0].sum().backward()

    def test_phi_is_multiplied_on_the_cube_and_no_tile_is_scalarised(self):
        with simulate(cores=1) as record:
            run(mhc.npu_mhc_pre_sinkhorn, *inputs(PRE, (192,), C=256))
            run(mhc.npu_mhc_post, *inputs(POST, (192,), C=256))
        assert {each.kernel for each in record.launches if "cube.M" in each.pipes} == {"project", "input_gradients"}
        for each in record.launches:  # a row of the 4 x 4 mixing matrix is too short for a vector instruction
            assert each.scalar_accesses <= (16 * 192 if each.kernel.startswith("post") else 191)

    @pytest.mark.parametrize("name", [CLAMPED, POST])
    def test_traces_as_one_graph(self, name):
        function = torch.compile(getattr(mhc, name), fullgraph=True, backend="aot_eager")
        assert_matches(name, *inputs(name, (2, 3)), function=function)

    @pytest.mark.parametrize("name, numbers", [(PRE, (4, 3, 1e-6, 1e-6, True)), (POST, ())])
    def test_opcheck(self, name, numbers):
        tensors = [each.requires_grad_() for each in inputs(name, (2, 3))[0].values() if torch.is_tensor(each)]
        results = torch.library.opcheck(getattr(torch.ops.cubeloom, name).default, (*tensors, *numbers))
        assert set(results.values()) == {"SUCCESS"}


X = torch.ones(5, 4, 40, dtype=torch.float16)


@pytest.mark.parametrize(
    "name, change, error, message",
    [
        (PRE, {"hc_mult": 3}, ValueError, "hc_mult: is 3, but x has 4"),
        (PRE, {"hc_mult": 4.0}, TypeError, "hc_mult: expected a whole number, got float"),
        (PRE, {"num_iters": 0}, ValueError, "num_iters: is 0, and must be from 1 to 4096"),
        (PRE, {"x": X[:, :1], "hc_mult": 1}, ValueError, r"x: hc_mult \(axis 1\) is 1, and must be from 2 to 8"),
        (
            PRE,
            {"x": X[0]},
            ValueError,
            r"x: expected shape \[tokens in 1 to 2 dimensions, hc_mult, width\], got \[4, 40\]",
        ),
        (PRE, {"x": X.float()}, TypeError, "x: expected dtype torch.bfloat16 or torch.float16"),
        (PRE, {"phi": torch.ones(160, 24)}, ValueError, r"phi: axis 0 is 160, and must be 2 \* hc_mult .* = 24"),
        (PRE, {"phi": torch.ones(24, 160).double()}, TypeError, "phi: expected dtype torch.float32"),
        (CLAMPED, {"alpha": torch.ones(4)}, ValueError, "alpha: axis 0 is 4, and must be 3$"),
        (CLAMPED, {"clamp_max": None}, TypeError, "clamp_max: expected a number"),
        (POST, {"h_res": torch.ones(5, 15)}, ValueError, r"h_res: axis 1 is 15, and must be hc_mult \* hc_mult = 16"),
        (POST, {"h_res": torch.ones(1, 5, 4, 4)}, ValueError, r"h_res: expected shape \[tokens, hc_mult, hc_mult\] or"),
        (POST, {"h_out": X[:4, 0]}, ValueError, r"h_out: has tokens \[4\], but x has \[5\]"),
        (POST, {"h_out": X[:, 0].bfloat16()}, TypeError, "h_out: has dtype torch.bfloat16, but x has torch.float16"),
    ],
)
def test_bad_argument_is_named(name, change, error, message):
    with pytest.raises(error, match=message):
        getattr(mhc, name)(**inputs(name)[0] | change)


@needs_gpu
@pytest.mark.parametrize("dtype", ["bf16", "f16"])
@pytest.mark.parametrize("width", [4096, 7168])
@pytest.mark.parametrize("name", [PRE, POST])
def test_real_shape(name, width, dtype):
    assert_matches(name, *inputs(name, (2, 4096), C=width, dtype=dtype, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("name", [PRE, POST])
def test_tensors_past_2_to_the_31(name):
    """Only the last tokens have a gradient, so that a small reference gives those of the weights."""
    arguments, cotangents = inputs(name, (75000,), C=7168, dtype="bf16", device="cuda")
    assert arguments["x"].numel() > 2**31
    for cotangent in cotangents:
        cotangent[:-50] = 0

    def last(value):
        return value.narrow(value.shape.index(75000), 74950, 50) if 75000 in getattr(value, "shape", ()) else value

    actual = run(getattr(mhc, name), arguments, cotangents)
    given = {key: last(value) for key, value in arguments.items()}
    expected = exact(getattr(reference, name), given, list(map(last, cotangents)))
    assert_close({key: last(value) for key, value in actual.items()}, expected)
