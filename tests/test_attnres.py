"""Attention residuals, on the virtual Ascend core and on CUDA."""

import random

import pytest
import torch
from calls import ALLOWED, assert_close, exact, load_golden, run, running_on, spaced, targets
from helpers import BACKENDS, DTYPES, needs_gpu

from cubeloom.generated import attnres, fused_attnres, fused_attnres_npu
from cubeloom.simulator import simulate
from cubeloom.specs.attnres import reference

GOLDEN = ("l1_single_source", "l4_d96_plain", "l9_d200_output_norm")
MODES = [(backend, 2) for backend in BACKENDS]  # with no cube stage, each vector core is a program of its own


def inputs(L=3, tokens=(5,), D=72, dtype="f16", weights=None, norm=False, device="cpu", **options):
    torch.manual_seed(0)

    def randn(*shape, dtype=dtype, spread=1.0):
        return (torch.randn(shape, device=device) * spread).to(DTYPES[dtype])

    arguments = {
        "query": randn(D, dtype=weights or dtype, spread=D**-0.5),
        "residuals": [randn(*tokens, D, spread=1 + index % 3) for index in range(L)],
        "rms_weight": randn(D, dtype=weights or dtype),
        "output_rms_weight": randn(D, dtype=weights or dtype) if norm else None,
    }
    return arguments | options, [randn(*tokens, D)]


def changed(change, **sizes):
    def make(**more):
        arguments, cotangents = inputs(**sizes, **more)
        return arguments | change(arguments), cotangents

    return make


def with_a_zero_token(arguments):
    for residual in arguments["residuals"]:
        residual[0] = 0
    arguments["residuals"][1][2] = 0
    return {}


def mixed_strides(arguments):
    first, second, third, *rest = arguments["residuals"]
    return {"residuals": [first, spaced(second, 0), spaced(third, 1), *(spaced(each, 0) for each in rest)]}


# Each takes `dtype`, `norm` and `device`.
CASES = {
    "one source": lambda **kw: inputs(L=1, **kw),
    "a full chunk": lambda **kw: inputs(L=32, tokens=(2,), **kw),
    "one past a chunk": lambda **kw: inputs(L=33, tokens=(2,), return_weights=True, **kw),
    "70 sources": lambda **kw: inputs(L=70, tokens=(3,), scale=0.5, return_weights=True, **kw),
    "f32 weights, every option": lambda **kw: inputs(
        weights="f32", tokens=(2, 9), rms_eps=0.3, scale=-2.0, return_weights=True, checkpoint_level=0, **kw
    ),
    "query [1, D]": changed(lambda given: {"query": given["query"][None]}),
    "one token with no axis": lambda **kw: inputs(tokens=(), return_weights=True, **kw),
    "no tokens": lambda **kw: inputs(tokens=(2, 0), return_weights=True, **kw),
    "a zero token": changed(with_a_zero_token),
    "mixed strides": changed(mixed_strides, L=5),
    "a prime width in several tiles": lambda **kw: inputs(D=9001, tokens=(3,), **kw),
    "the widest, in two chunks": lambda **kw: inputs(L=33, D=16384, tokens=(1,), **kw),
}


def assert_matches(arguments, cotangents, expected=None, function=fused_attnres):
    actual, like = run(function, arguments, cotangents), arguments["residuals"][0]
    expected = expected or exact(reference.fused_attnres, arguments, cotangents)
    assert actual["out.0"].dtype == like.dtype
    if "out.1" in actual:
        assert actual["out.1"].dtype == torch.float32
        assert_close({"p": actual["out.1"]}, {"p": expected["out.1"]})
    # With one source the weights' gradients are zero, as the difference of two sums of this size.
    scale = like.numel() ** 0.5 if len(arguments["residuals"]) == 1 else 1e-30
    assert_close(actual, expected, ALLOWED[like.dtype], max(scale, 1e-30))


def golden_case(golden, case, dtype, device="cpu"):
    return load_golden(golden / "fused_attnres" / f"{case}.npz", ["residuals"], dtype, device)


@pytest.mark.parametrize("case", GOLDEN)
def test_reference_matches_golden(golden, case):
    arguments, cotangents, expected = golden_case(golden, case, "f32")
    actual = exact(reference.fused_attnres, arguments, cotangents)
    assert_close({name: value.float() for name, value in actual.items()}, expected, scale=1e-3)


@targets(*MODES, modes=MODES)
@pytest.mark.parametrize("dtype", [pytest.param("bf16", marks=pytest.mark.matrix), "f32"])
@pytest.mark.parametrize("case", GOLDEN)
def test_golden(golden, case, dtype, target):
    with running_on(target, attnres, dtype) as device:
        assert_matches(*golden_case(golden, case, dtype, device))


@targets(("1.2.0", 2), modes=MODES)
@pytest.mark.parametrize("dtype", ["f16", *(pytest.param(each, marks=pytest.mark.matrix) for each in ("bf16", "f32"))])
@pytest.mark.parametrize("norm", [False, True], ids=["plain", "normed"])
@pytest.mark.parametrize("case", CASES)
def test_edge_case(case, norm, dtype, target):
    with running_on(target, attnres, dtype) as device:
        assert_matches(*CASES[case](dtype=dtype, norm=norm, device=device))


@pytest.mark.matrix
@targets(modes=MODES)
@pytest.mark.parametrize("seed", range(12))
def test_any_width_runs_by_the_rule(seed, target):
    pick = random.Random(seed)
    width = pick.choice([pick.randint(2, 2000), pick.randint(2000, 16384), 1024 * pick.randint(1, 16)])
    dtype, weights = pick.choice(list(DTYPES)), pick.choice([None, "f32"])
    with running_on(target, attnres, dtype) as device:
        assert_matches(*inputs(tokens=(9,), D=width, dtype=dtype, weights=weights, norm=seed % 2, device=device))


@pytest.mark.toolchain
class TestOnTheVirtualCore:
    def test_a_tensor_may_appear_twice(self):
        arguments, (cotangent,) = inputs(L=2, dtype="f32")
        gradients = []
        for function in (fused_attnres_npu, reference.fused_attnres):
            first, second = (each.clone().requires_grad_() for each in arguments["residuals"])
            out = function(**arguments | {"residuals": (first, second, first)})
            gradients.append({"first": torch.autograd.grad(out, first, cotangent.to(out.dtype))[0]})
        assert_close(*gradients)

    def test_one_compile_serves_every_depth(self):
        with simulate(compile_only=True) as record:
            for depth in (1, 2, 16, 32, 33, 70):
                run(fused_attnres, *inputs(L=depth))
        kernels = {launch.kernel for launch in record.launches}
        assert len({launch.compiled for launch in record.launches}) == len(kernels) == 4

    def test_sources_are_read_once_and_where_they_lie(self):
        arguments, _ = inputs(L=8, tokens=(64,), D=1024)
        arguments["residuals"] = [spaced(each, 0) for each in arguments["residuals"]]
        with simulate(cores=1) as record:
            out = fused_attnres(**arguments)
        (launch,) = record.launches
        assert launch.arguments["v_7_ptr"] > 1.9 * out.nbytes
        assert 9 * out.nbytes < launch.gm_bytes < 9.1 * out.nbytes

    def test_the_result_may_be_changed_in_place_and_its_gradient_is_not_differentiable(self):
        arguments, _ = inputs(tokens=(2, 3))
        query = arguments["query"].requires_grad_()
        assert fused_attnres(**arguments).add_(1).requires_grad
        (gradient,) = torch.autograd.grad(fused_attnres(**arguments).square().sum(), query, create_graph=True)
        with pytest.raises(RuntimeError, match="no autograd formula"):
            gradient.sum().backward()

    @pytest.mark.parametrize("norm", [False, True])
    def test_traces_as_one_graph(self, norm):
        function = torch.compile(fused_attnres, fullgraph=True, backend="aot_eager")
        assert_matches(*inputs(tokens=(2, 3), norm=norm, return_weights=norm), function=function)

    @pytest.mark.parametrize("norm", [False, True])
    def test_opcheck(self, norm):
        arguments, _ = inputs(norm=norm)
        for tensor in (arguments["query"], *arguments["residuals"]):
            tensor.requires_grad_()
        results = torch.library.opcheck(
            torch.ops.cubeloom.fused_attnres.default, (*arguments.values(), 1e-6, 1.0, norm)
        )
        assert set(results.values()) == {"SUCCESS"}


V = torch.ones(5, 72, dtype=torch.float16)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"residuals": []}, ValueError, "residuals: expected at least one tensor"),
        ({"residuals": V}, TypeError, "residuals: expected a list or tuple of tensors, got Tensor"),
        ({"residuals": [V, None]}, TypeError, r"residuals\[1\]: expected a tensor"),
        (
            {"residuals": [V, V[:4]]},
            ValueError,
            r"residuals\[1\]: is torch.float16 \[4, 72\] on cpu, but residuals\[0\]",
        ),
        ({"residuals": [V, V.float()]}, ValueError, r"residuals\[1\]: is torch.float32"),
        ({"residuals": [V, V.to("meta")]}, ValueError, r"residuals\[1\]: .* on meta"),
        ({"residuals": [V.double()]}, TypeError, r"residuals\[0\]: expected dtype"),
        ({"residuals": [V[:, :70]]}, ValueError, r"residuals\[0\]: width \(axis 1\) is 70, but query has 72"),
        ({"query": torch.ones(16385)}, ValueError, "query: width is 16385, and must be from 1 to 16384"),
        ({"rms_weight": V[:1]}, ValueError, r"rms_weight: expected shape \[width\], got \[1, 72\]"),
        ({"output_rms_weight": V[0, :3]}, ValueError, "output_rms_weight: width"),
        ({"checkpoint_level": 2}, ValueError, "checkpoint_level: expected 0 or 1, got 2"),
        ({"return_weights": "yes"}, TypeError, "return_weights: expected True or False"),
        ({"rms_eps": None}, TypeError, "rms_eps: expected a number"),
    ],
)
def test_bad_argument_is_named(change, error, message):
    with pytest.raises(error, match=message):
        fused_attnres(**inputs()[0] | change)


def assert_matches_in_slices(arguments, cotangent, actual, rows):
    """The reference cannot hold a real shape at once. Gradients of weights are sums over the slices."""
    sums = {}
    for part in (slice(start, start + rows) for start in range(0, len(cotangent), rows)):
        given = arguments | {"residuals": [each[part] for each in arguments["residuals"]]}
        expected = exact(reference.fused_attnres, given, [cotangent[part]])
        by_token = [name for name in expected if expected[name].dim() == 2]
        assert_close({name: actual[name][part] for name in by_token}, {name: expected[name] for name in by_token})
        sums |= {name: sums.get(name, 0) + expected[name] for name in expected.keys() - by_token}
    assert_close({name: actual[name] for name in sums}, sums)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("L, tokens, D, norm", [(8, 8192, 4096, False), (32, 4096, 7168, True)])
def test_real_shape(L, tokens, D, norm, dtype):
    arguments, cotangents = inputs(L, (tokens,), D, dtype, norm=norm, device="cuda")
    assert_matches_in_slices(arguments, cotangents[0], run(fused_attnres, arguments, cotangents), 256)


@needs_gpu
@pytest.mark.parametrize("norm", [False, True])
def test_64_sources_of_8192_by_8192_need_little_memory(norm):
    """Their gradients also pass 2^31 elements."""
    arguments, cotangents = inputs(64, (8192,), 8192, "bf16", norm=norm, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = run(fused_attnres, arguments, cotangents)
    extra = torch.cuda.max_memory_allocated() - before - sum(tensor.nbytes for tensor in actual.values())
    assert extra < (4.1 if norm else 0.1) * cotangents[0].nbytes
    assert_matches_in_slices(arguments, cotangents[0], actual, 128)
