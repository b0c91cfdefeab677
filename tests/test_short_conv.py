"""The causal short convolution against its reference, on the virtual Ascend core and on CUDA."""

import random
from functools import partial
from itertools import accumulate

import pytest
import torch
from calls import ALLOWED, assert_close, each_tensor, exact, run, running_on, spaced, targets
from delta_calls import assert_same_parameters, assert_unchanged
from helpers import BACKENDS, DTYPES, generated_loops, needs_gpu
from torch.nn.functional import conv1d, pad, silu

from cubeloom.generated import causal_short_conv, short_conv
from cubeloom.specs.short_conv import reference

QUICK = ("1.2.0", 2)
MODES = [(backend, 2) for backend in BACKENDS]  # with no cube stage, each vector core is a program of its own
one_back_end = targets(QUICK, modes=[QUICK])


def inputs(
    tokens=21,
    *,
    batch=1,
    D=16,
    W=4,
    dilation=1,
    bias=True,
    halo=True,
    dtype="f16",
    weights=None,
    index=torch.int32,
    device="cpu",
):
    """Arguments, with the cotangent under `dy`. `tokens` is a length, or a list of the lengths of packed sequences."""
    torch.manual_seed(0)

    def randn(*shape, dtype=dtype):
        return torch.randn(shape, dtype=DTYPES[dtype], device=device)

    shape = (batch, sum(tokens) if isinstance(tokens, list) else tokens, D)
    call = {
        "x": randn(*shape),
        "weight": randn(D, W, dtype=weights or dtype) / 2,
        "bias": randn(D, dtype=weights or dtype) if bias else None,
        "halo": randn(batch, (W - 1) * dilation, D) if halo else None,
        "dilation": dilation,
        "dy": randn(*shape),
    }
    if isinstance(tokens, list):
        call["cu_seqlens"] = torch.tensor([0, *accumulate(tokens)], dtype=index, device=device)
    return call


def arguments_of(call):
    return {name: value for name, value in call.items() if name != "dy"}


def results(function, call, runner=run):
    arguments = arguments_of(call)
    return runner(partial(function, cu_seqlens=arguments.pop("cu_seqlens", None)), arguments, [call["dy"]])


def expected_of(call):
    return results(reference.causal_short_conv, call, exact)


def assert_matches(call, function=causal_short_conv):
    """Values, shapes and dtypes of the result and all gradients. What planted NaN rightly reaches is left out."""
    before = each_tensor(torch.clone, call)
    actual, expected = results(function, call), expected_of(call)
    assert_unchanged(call, before)
    assert actual["out.0"].dtype == call["x"].dtype and actual["out.0"].is_contiguous()
    if call["x"].isnan().any():
        assert not expected["out.0"].isnan().all() and not expected["grad.x"].isnan().all()
        actual = {name: tensor.masked_fill(expected[name].isnan(), 0) for name, tensor in actual.items()}
        expected = {name: tensor.nan_to_num(0) for name, tensor in expected.items()}
    assert_close(actual, expected, ALLOWED[call["x"].dtype])


def edited(call, function, *names):
    return call | {name: function(call[name]) for name in names}


def with_nan(call, *where):
    call["x"][where] = call["dy"][where] = torch.nan
    return call


def from_a_wider_projection(call):
    return edited(call, lambda tensor: pad(tensor, (5, 8), value=torch.nan)[..., 5:-8], "x", "halo", "dy")


def strided(call):
    return edited(call, lambda tensor: spaced(tensor, tensor.dim() - 1), "x", "weight", "bias", "halo", "dy")


def channel_major(call):
    return edited(call, lambda tensor: tensor.mT.contiguous().mT, "x", "weight", "halo", "dy")


def saturated(call):
    """Sums whose exponential overflows, at both ends, in half of the channels."""
    call["bias"][0::8], call["bias"][2::8], call["bias"][4::8], call["bias"][6::8] = -100.0, 100.0, -3e4, -800.0
    return call


odd = partial(inputs, D=37, W=3, dilation=2, weights="f32")

# Each takes `device`. They keep to few sizes and options, since each new combination is compiled afresh.
CASES = {
    "a batch": partial(inputs, batch=3),
    "no bias and no halo": partial(inputs, batch=2, bias=False, halo=False),
    "one token": partial(inputs, 1, batch=2),
    "fewer tokens than the halo": partial(inputs, 2, batch=2),
    "as many tokens as the halo": partial(inputs, 3),
    "one past two blocks": partial(inputs, 513),
    "dilated, with an odd width": partial(odd, 31, batch=2),
    "dilated, fewer tokens than the halo": partial(odd, 3),
    "weight [D, 1, W]": lambda **kw: edited(inputs(**kw), lambda weight: weight[:, None], "weight"),
    "a slice of a wider projection": lambda **kw: from_a_wider_projection(odd(batch=2, **kw)),
    "strided elements": lambda **kw: strided(inputs(batch=2, **kw)),
    "channel-major memory": lambda **kw: channel_major(inputs(batch=2, **kw)),
    "one cotangent for all": lambda **kw: edited(inputs(**kw), lambda dy: dy[0, 0, 0].expand_as(dy), "dy"),
    "large inputs": lambda **kw: edited(inputs(**kw), lambda tensor: 100 * tensor, "x", "halo"),
    "saturated": lambda **kw: saturated(inputs(**kw)),
    "NaN in the middle row": lambda **kw: with_nan(inputs(batch=3, **kw), 1),
    "NaN in the later channels": lambda **kw: with_nan(inputs(**kw), ..., slice(11, None)),
    "NaN in one token": lambda **kw: with_nan(inputs(**kw), 0, 10),
    "packed": partial(inputs, [9, 1, 2, 3, 4, 20]),
    "packed, one sequence": partial(inputs, [21]),
    "packed, the first shorter than the halo": partial(inputs, [1, 1, 9]),
    "packed, empty sequences": partial(inputs, [5, 0, 0, 9, 0]),
    "packed, the first empty": partial(inputs, [0, 9, 5]),
    "packed, several blocks": partial(inputs, [2, 258, 20]),
    "packed, NaN in the middle sequence": lambda **kw: with_nan(inputs([7, 5, 9], **kw), 0, slice(7, 12)),
    "packed, NaN in the sequence after the halo's": lambda **kw: with_nan(inputs([1, 9], **kw), 0, slice(1, None)),
}
SLOW_CASES = {
    "one tap": partial(inputs, batch=2, W=1),
    "two taps, a bias alone": partial(inputs, W=2, halo=False),
    "eight taps, a halo longer than a block": partial(inputs, 300, W=8, dilation=40, bias=False),
    "no tokens": partial(inputs, 0, batch=2),
    "one channel": partial(inputs, batch=2, D=1),
    "a prime width in several tiles": partial(inputs, 9, D=4099),
    "a batch in several blocks": partial(inputs, 300, batch=2),
    "dilated, in several blocks": partial(odd, 601),
    "packed, dilated": lambda **kw: from_a_wider_projection(odd([3, 7, 1, 0, 50, 10], index=torch.int64, **kw)),
    "packed, no bias and no halo": partial(inputs, [9, 2, 0, 14], bias=False, halo=False),
    "packed, starts around the end of a block": partial(inputs, [255, 1, 2, 30]),
    "packed, many sequences": partial(inputs, [1, 2, 0, 5] * 20),
}


@pytest.mark.parametrize("W, dilation", [(1, 1), (4, 1), (3, 5)])
def test_reference_matches_conv1d(W, dilation):
    call = edited(inputs([2, 0, 9], W=W, dilation=dilation), torch.Tensor.double, "x", "weight", "bias", "halo")
    convolve = partial(conv1d, weight=call["weight"][:, None], bias=call["bias"], dilation=dilation, groups=16)
    first = torch.cat([call["halo"], call["x"][:, :2]], 1)
    last = pad(call["x"][:, 2:], (0, 0, (W - 1) * dilation, 0))
    expected = torch.cat([silu(convolve(rows.mT)).mT for rows in (first, last)], 1)
    torch.testing.assert_close(reference.causal_short_conv(**arguments_of(call)), expected)


@one_back_end
@pytest.mark.parametrize("case", CASES)
def test_case(case, target):
    with running_on(target, short_conv, "f16") as device:
        assert_matches(CASES[case](device=device))


@pytest.mark.matrix
@one_back_end
@pytest.mark.parametrize("case", SLOW_CASES)
def test_other_combination(case, target):
    with running_on(target, short_conv, "f16") as device:
        assert_matches(SLOW_CASES[case](device=device))


@pytest.mark.matrix
@one_back_end
@pytest.mark.parametrize("dtype, weights", [("bf16", "bf16"), ("f32", "f32"), ("f32", "f16")])
def test_dtypes(dtype, weights, target):
    with running_on(target, short_conv, dtype) as device:
        call = partial(inputs, batch=2, dtype=dtype, weights=weights, device=device)
        assert_matches(call())
        assert_matches(saturated(call()))


@pytest.mark.matrix
@targets(modes=MODES)
def test_any_shape_runs_by_the_rule(target):
    pick = random.Random(str(target))
    tokens = [pick.randint(0, 40) for _ in range(4)]
    sizes = {"D": pick.randint(2, 700), "W": pick.randint(2, 8), "dilation": pick.randint(1, 4)}
    dtype = pick.choice(list(DTYPES))
    with running_on(target, short_conv, dtype) as device:
        assert_matches(from_a_wider_projection(inputs(tokens, dtype=dtype, device=device, **sizes)))


@one_back_end
@pytest.mark.parametrize("cut", [1, 10, 20])
def test_two_halves_make_the_whole(cut, target):
    def in_halves(x, halo, **rest):
        tail = torch.cat([halo, x[:, :cut]], 1)[:, cut:]
        halves = (x[:, :cut], halo), (x[:, cut:], tail)
        return torch.cat([causal_short_conv(rows, halo=before, **rest) for rows, before in halves], 1)

    with running_on(target, short_conv, "f16") as device:
        assert_matches(inputs(batch=2, device=device), in_halves)


@one_back_end
def test_each_packed_sequence_may_have_a_halo(target):
    def one_by_one(x, halo, cu_seqlens, **rest):
        pairs = zip(x.split(cu_seqlens.diff().tolist(), 1), halo.split(1), strict=True)
        return torch.cat([reference.causal_short_conv(rows, halo=before, **rest) for rows, before in pairs], 1)

    with running_on(target, short_conv, "f16") as device:
        call = inputs([9, 0, 2, 10], device=device) | {"halo": inputs(batch=4, device=device)["halo"]}
        assert_close(results(causal_short_conv, call), results(one_by_one, call, exact))


@one_back_end
@pytest.mark.parametrize("name", ["x", "weight", "bias", "halo"])
def test_one_gradient_alone(name, target):
    with running_on(target, short_conv, "f16") as device:
        call = inputs(device=device)
        leaf = call[name].clone().requires_grad_()
        causal_short_conv(**arguments_of(call) | {name: leaf}).backward(call["dy"])
    assert_close({name: leaf.grad}, {name: expected_of(call)[f"grad.{name}"]})


@pytest.mark.matrix
@pytest.mark.toolchain
@pytest.mark.parametrize("tokens", [21, [9, 0, 12]], ids=["batch", "packed"])
def test_traces_as_one_graph(tokens):
    assert_matches(inputs(tokens), torch.compile(causal_short_conv, fullgraph=True, backend="aot_eager"))


def test_parameters():
    assert_same_parameters(reference, "causal_short_conv")


def ones(*shape, dtype=torch.float16, **options):
    return torch.ones(shape, dtype=dtype, **options)


# A change to a call with x [1, 5, 16] and four taps, the error, and the arguments that its message may begin with.
ERRORS = {
    "x of rank 4": ({"x": ones(1, 5, 2, 8)}, ValueError, "x"),
    "x in f64": ({"x": ones(1, 5, 16, dtype=torch.float64)}, TypeError, "x"),
    "no weight": ({"weight": None}, TypeError, "weight"),
    "weight of rank 1": ({"weight": ones(16)}, ValueError, "weight"),
    "weight of other channels": ({"weight": ones(15, 4)}, ValueError, "weight"),
    "weight that mixes channels": ({"weight": ones(16, 2, 4), "halo": None}, ValueError, "weight"),
    "weight in groups of channels": ({"weight": ones(8, 2, 4)}, ValueError, "weight"),
    "no taps": ({"weight": ones(16, 0), "halo": None}, ValueError, "weight"),
    "nine taps": ({"weight": ones(16, 9), "halo": None}, ValueError, "weight"),
    "weight on another device": ({"weight": ones(16, 4, device="meta")}, ValueError, "weight"),
    "bias of other channels": ({"bias": ones(15)}, ValueError, "bias"),
    "bias of another dtype than weight": ({"bias": ones(16, dtype=torch.float32)}, TypeError, "bias"),
    "halo of another dtype than x": ({"halo": ones(1, 3, 16, dtype=torch.float32)}, TypeError, "halo"),
    "halo of another batch": ({"halo": ones(2, 3, 16)}, ValueError, "halo"),
    "halo of other channels": ({"halo": ones(1, 3, 15)}, ValueError, "halo"),
    "halo too short": ({"halo": ones(1, 2, 16)}, ValueError, "halo"),
    "halo too long": ({"halo": ones(1, 4, 16)}, ValueError, "halo"),
    "halo too short for the dilation": ({"dilation": 2}, ValueError, "halo"),
    "three halos for two sequences": (
        {"halo": ones(3, 3, 16), "cu_seqlens": torch.tensor([0, 2, 5])},
        ValueError,
        "halo",
    ),
    "a dilation of 0": ({"dilation": 0, "halo": None}, ValueError, "dilation"),
    "a dilation of 1.5": ({"dilation": 1.5, "halo": None}, TypeError, "dilation"),
    "a packed batch": (
        {"x": ones(2, 5, 16), "halo": None, "cu_seqlens": torch.tensor([0, 2, 5])},
        ValueError,
        "cu_seqlens|x",
    ),
    "boundaries that end early": ({"cu_seqlens": torch.tensor([0, 2, 4])}, ValueError, "cu_seqlens"),
    "boundaries that fall": ({"cu_seqlens": torch.tensor([0, 3, 2, 5])}, ValueError, "cu_seqlens"),
    "boundaries in f32": ({"cu_seqlens": torch.tensor([0.0, 5.0])}, TypeError, "cu_seqlens"),
}


@pytest.mark.parametrize("case", ERRORS)
def test_bad_argument_is_named(case):
    change, error, names = ERRORS[case]
    with pytest.raises(error, match=rf"^({names})\b"):
        causal_short_conv(**arguments_of(inputs(5)) | change)


@needs_gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "bias and halo"])
@pytest.mark.parametrize("tokens", [8192, [3000, 0, 1, 2, 4096, 1093]], ids=["batch", "packed"])
def test_real_shape(tokens, extras, dtype):
    assert_matches(inputs(tokens, D=4096, bias=extras, halo=extras, dtype=dtype, device="cuda"))


@needs_gpu
@pytest.mark.parametrize(
    "tokens, batch", [(2**19 + 100, 1), (2**18 + 100, 3), ([2**19 - 50, 150], 1)], ids=["long", "batch", "packed"]
)
def test_offsets_past_32_bits(tokens, batch, last=128):
    """Only the last tokens have a cotangent, so that they alone make up the parameters' gradients."""
    call = inputs(tokens, batch=batch, D=4096, dtype="bf16", device="cuda")
    call["dy"][:, :-last] = 0
    actual = results(causal_short_conv, call)

    end = {"x": call["x"][:, -last:], "halo": call["x"][:, -last - 3 : -last], "dy": call["dy"][:, -last:]}
    expected = expected_of(call | end | {"cu_seqlens": None})
    y, dx = actual["out.0"], actual["grad.x"]
    assert not dx[:, : -last - 3].any() and not actual["grad.halo"].any()
    actual |= {"out.0": y[:, -last:], "grad.x": dx[:, -last:], "grad.halo": dx[:, -last - 3 : -last]}
    assert_close(actual, expected)


def test_a_gpu_reads_each_row_once():
    loops = generated_loops("short_conv/cuda.py")
    assert loops and {loop.count("tl.load(x_base") for loop in loops} == {1}
