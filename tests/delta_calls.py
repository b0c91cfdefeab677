"""Calls of the two delta-rule operators, and their comparison with the recurrence.

A call is a dict of arguments by name, with the cotangents of the two results under `do` and `dht`. Its first five
entries are the activations, in the operator's order.
"""

import inspect
import json
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType

import numpy as np
import torch
from calls import each_tensor, running_on, spaced, targets
from helpers import DTYPES
from torch.nn.functional import normalize, pad, softplus

from cubeloom import generated
from cubeloom.codegen.trials.check import relative_error
from cubeloom.specs.gated_delta import reference as gdn_reference
from cubeloom.specs.kda import reference as kda_reference

QUICK = ("1.2.0", 2)
one_back_end = targets(QUICK, modes=[QUICK])
every_mode = targets()

# By the activations' dtype: for most results, and for the gradients of gates and beta, which are sums that cancel.
LIMITS = {torch.bfloat16: (0.008, 0.02), torch.float16: (0.002, 0.005), torch.float32: (5e-5, 3e-4)}
GATES = ("grad.g", "grad.gate", "grad.beta", "grad.a_log", "grad.dt_bias")


@dataclass(frozen=True)
class Operator:
    family: str
    name: str
    references: ModuleType
    activations: tuple[str, ...]

    @property
    def ours(self):
        return getattr(generated, self.name)

    @property
    def reference(self):
        return getattr(self.references, self.name)

    def on(self, target, dtype):
        return running_on(target, getattr(generated, self.family), dtype)


GDN = Operator("gated_delta", "chunk_gated_delta_rule", gdn_reference, ("q", "k", "v", "g", "beta"))
KDA = Operator("kda", "fused_chunk_kda", kda_reference, ("query", "key", "value", "gate", "beta"))


def usual_type(target):
    """f16 has the tighter limits, but a GPU is where bf16 is cheap to try."""
    return "bf16" if target == "cuda" and torch.cuda.is_available() else "f16"


def coarse_type(target):
    """bf16 wherever it can run."""
    return "bf16" if target != "cuda" or torch.cuda.is_available() else "f16"


class Draw:
    """Random tensors for one call. `tokens` is a length, or a list of the lengths of packed sequences."""

    def __init__(self, tokens, batch, heads, dims, dtype, device):
        self.generator, self.device, self.io = torch.Generator(device).manual_seed(0), device, DTYPES[dtype]
        self.lengths = tokens if isinstance(tokens, list) else None
        rows = (batch, sum(self.lengths or [tokens]))
        self.keys, self.gates = (*rows, heads[0], dims[0]), (*rows, heads[1])
        self.values, self.states = (*self.gates, dims[1]), (len(self.lengths or range(batch)), heads[1], *dims)

    def normal(self, shape, dtype=torch.float32):
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype)

    def uniform(self, shape, low, high):
        return low + (high - low) * torch.rand(shape, generator=self.generator, device=self.device)

    def keys_and_values(self, similar):
        q, k = self.normal(self.keys, self.io), self.normal(self.keys, self.io)
        return q, k[:, :1] + k / 8 if similar else k, self.normal(self.values, self.io)

    def rest(self, initial, final, index):
        call = {"do": self.normal(self.values, self.io)}
        if initial:
            call["initial_state"] = self.normal(self.states)
        if final:
            call |= {"output_final_state": True, "dht": self.normal(self.states) / 4}
        if self.lengths:
            call["cu_seqlens"] = torch.tensor([0, *accumulate(self.lengths)], dtype=index, device=self.device)
        return call


def gdn_call(
    tokens=70,
    *,
    batch=1,
    heads=(1, 1),
    dims=(16, 32),
    dtype="f16",
    device="cpu",
    initial=True,
    final=True,
    index=torch.int32,
    l2norm=False,
    similar=False,
    decay=(0.0, 0.04),
    wide_beta=False,
    **options,
):
    """The usual decay is weak, so that a mistake in a chunk's entering state reaches its last row."""
    draw = Draw(tokens, batch, heads, dims, dtype, device)
    q, k, v = draw.keys_and_values(similar)
    if not l2norm:
        q, k = (normalize(each.float(), dim=3).to(draw.io) for each in (q, k))
    g = -draw.uniform(draw.gates, *((0.0, 0.002) if similar else decay))
    beta = draw.uniform(draw.gates, 0.95 if similar else 0.0, 1.0).to(torch.float32 if wide_beta else draw.io)
    call = {"q": q, "k": k, "v": v, "g": g, "beta": beta, "use_qk_l2norm_in_kernel": l2norm}
    return call | draw.rest(initial, final, index) | options


def kda_call(
    tokens=70,
    *,
    batch=1,
    heads=(1, 1),
    dims=(16, 32),
    dtype="f16",
    device="cpu",
    initial=True,
    final=True,
    index=torch.int32,
    similar=False,
    rates=(1.0, 1.5),
    bias=(-6.0, -2.0),
    spread=0.5,
    **options,
):
    """The gate's logits have `spread` about a `bias`. Usually some channels outlast a chunk and others do not."""
    draw = Draw(tokens, batch, heads, dims, dtype, device)
    call = dict(zip(KDA.activations, draw.keys_and_values(similar), strict=False))
    call["gate"] = spread * draw.normal((*draw.gates, dims[0]), draw.io)
    call["beta"] = draw.normal(draw.gates, draw.io) + 4 * similar
    call["a_log"] = draw.uniform(heads[1], *rates).log()
    call["dt_bias"] = draw.uniform(heads[1] * dims[0], *((-9.0, -7.0) if similar else bias))
    return call | draw.rest(initial, final, index) | options


def along_tokens(call):
    return [*list(call)[:5], "do"]


def part(call, first, end):
    return call | {name: call[name][:, first:end] for name in along_tokens(call)}


def with_nan(call, where):
    """A copy that has NaN in part of each activation and of `do`."""
    call = each_tensor(torch.clone, call)
    for name in along_tokens(call):
        where(call[name]).fill_(torch.nan)
    return call


def nan_heads(call):
    """The later half of the heads is NaN. This puts NaN directly after a sound row even in a contiguous copy."""
    return with_nan(call, lambda tensor: tensor[:, :, tensor.shape[2] // 2 :])


def nan_sequence(call, number):
    first, end = call["cu_seqlens"][number : number + 2].tolist()
    return with_nan(call, lambda tensor: tensor[:, first:end])


def each_float(function, call):
    return each_tensor(lambda tensor: function(tensor) if tensor.is_floating_point() else tensor, call)


def nan_margins(call):
    """The same values, as views of wider rows that end with NaN."""
    return each_float(lambda tensor: pad(tensor, (0, 4), value=torch.nan)[..., :-4], call)


def strided(call):
    return each_float(lambda tensor: spaced(tensor, tensor.dim() - 1), call)


def head_major(call):
    """The same values, laid out as a model that keeps its heads apart would have them."""
    return call | {name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in along_tokens(call)}


def widened(call):
    return each_float(torch.Tensor.double, call)


def run(function, call):
    """Results and gradients under the keys of the golden files. A result with no cotangent is not differentiated."""
    given = {name: value for name, value in call.items() if name not in ("do", "dht")}
    given = each_float(lambda tensor: tensor.detach().requires_grad_(), given)
    returned = function(**given)
    bare = "gate" in call and not call.get("output_final_state")
    assert torch.is_tensor(returned) == bare
    o, final = (returned, None) if bare else returned
    assert (final is not None) == call.get("output_final_state", False)

    pairs = [(out, call[seed].to(out.dtype)) for out, seed in ((o, "do"), (final, "dht")) if seed in call]
    leaves = {f"grad.{name}": value for name, value in given.items() if getattr(value, "requires_grad", False)}
    outputs, seeds = zip(*pairs, strict=True)
    gradients = torch.autograd.grad(outputs, list(leaves.values()), seeds, materialize_grads=True)
    return {"out.0": o} | ({} if final is None else {"out.1": final}) | dict(zip(leaves, gradients, strict=True))


def exact(operator, call):
    return run(operator.reference, widened(call))


def assert_within(name, actual, expected, limit, floor=1e-30):
    assert actual.shape == expected.shape, name
    error = relative_error(actual, expected, floor)
    assert error <= limit, f"{name} is off by {error:.1e}, and may be by {limit:.0e}"


def floors(call, expected):
    """The least size that some gradients count as having, since a sum can be far smaller than its terms.

    A strong decay leaves only the remains of f32 terms as large as beta's gradient. The few numbers of a_log's gradient
    can be small by chance.
    """
    least = dict.fromkeys((*GATES, "grad.initial_state"), max(1e-3 * expected["grad.beta"].norm().item(), 1e-30))
    if "grad.a_log" in expected:
        z = call["gate"].double() + call["dt_bias"].reshape(call["gate"].shape[2:])
        lever = softplus(z) / z.sigmoid() if call.get("lower_bound", -5) is None else z
        least["grad.a_log"] += 2 * (expected["grad.gate"] * lever).nan_to_num(0).norm().item()
    return least


def assert_agree(call, actual, expected, limits=None):
    assert actual.keys() == expected.keys()
    limits, least = limits or LIMITS[call["v" if "v" in call else "value"].dtype], floors(call, expected)
    for name, tensor in actual.items():
        assert_within(name, tensor, expected[name], limits[name in GATES], least.get(name, 1e-30))


def assert_unchanged(call, before):
    for name, tensor in call.items():
        if torch.is_tensor(tensor):
            torch.testing.assert_close(tensor, before[name], rtol=0, atol=0, equal_nan=True, msg=f"{name} was modified")


def assert_matches(operator, call, expected=None, function=None, slack=1):
    """Values, shapes and dtypes of all results and gradients. What planted NaN rightly reaches is left out."""
    before, io = each_tensor(torch.clone, call), call[operator.activations[0]].dtype
    actual, expected = run(function or operator.ours, call), expected or exact(operator, call)
    assert_unchanged(call, before)
    for name, tensor in actual.items():
        if name.startswith("out."):
            assert tensor.dtype == (io if name == "out.0" else torch.float32) and tensor.is_contiguous(), name
    if call["beta"].isnan().any():
        assert not expected["out.0"].isnan().all()
        actual = {name: tensor.masked_fill(expected[name].isnan(), 0) for name, tensor in actual.items()}
        expected = {name: tensor.nan_to_num(0) for name, tensor in expected.items()}
    assert_agree(call, actual, expected, [slack * limit for limit in LIMITS[io]])


def slack_for(case):
    """Nearly equal keys magnify the rounding of A, w and u. An unstable inverse is off by far more."""
    return 3 if "similar keys" in case else 1


def golden_call(path, narrow, dtype, device="cpu"):
    """A call and upstream's results. The tensors in `narrow` get the dtype."""
    data = np.load(path)
    tensors = {key: torch.from_numpy(data[key]).to(device) for key in data if key != "meta"}
    given = {key.removeprefix("in."): tensor for key, tensor in tensors.items() if key.startswith("in.")}
    given |= {name: tensors[key] for key, name in (("cot.0", "do"), ("cot.1", "dht")) if key in tensors}
    call = {name: tensor.to(DTYPES[dtype]) if name in narrow else tensor for name, tensor in given.items()}
    expected = {key: tensor for key, tensor in tensors.items() if key.startswith(("out.", "grad."))}
    return call | json.loads(str(data["meta"]))["kwargs"], expected


def in_halves(operator, cut):
    """The operator as two calls, of which the second starts from the state that the first leaves."""

    def function(initial_state, **given):
        outputs = []
        for rows in (slice(cut), slice(cut, None)):
            half = given | {name: given[name][:, rows] for name in operator.activations}
            o, initial_state = operator.ours(**half, initial_state=initial_state)
            outputs.append(o)
        return torch.cat(outputs, 1), initial_state

    return function


def without(call, name):
    return {key: value for key, value in call.items() if key != name}


def edit(name, function):
    return lambda call: {name: function(call[name])}


def resized(dim, size, *names):
    def resize(tensor):
        return tensor.new_zeros(*tensor.shape[:dim], size, *tensor.shape[dim + 1 :])

    return lambda call: {name: resize(call[name]) for name in names if name in call}


def changed(call, change):
    """The arguments of a call, after a change or a function that gives one."""
    return without(without(call, "do"), "dht") | (change(call) if callable(change) else change)


def assert_same_parameters(references, name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (generated, references))
    assert [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def assert_never_waits(operator, call):
    run(operator.ours, call)  # loading a kernel may wait
    call = each_tensor(torch.clone, call)  # nothing may rest on having seen these lengths before
    torch.cuda.set_sync_debug_mode("error")
    try:
        run(operator.ours, call)
    finally:
        torch.cuda.set_sync_debug_mode("default")


# With 64 heads of 128 by 128, the state of chunk 2048 is the first at an offset of 2**31.
LONG = {"tokens": 2048 * 64 + 100, "heads": (64, 64), "dims": (128, 128), "dtype": "bf16", "device": "cuda"}


def assert_end_matches(operator, call, last=228):
    """The last tokens' results and gradients depend on the earlier ones only through the state."""
    torch.cuda.reset_peak_memory_stats()
    kept = ["out.0", *(f"grad.{name}" for name in operator.activations)]
    actual = run(operator.ours, call)
    actual = {name: actual[name][:, -last:].clone() for name in kept} | {"out.1": actual["out.1"].detach()}
    assert torch.cuda.max_memory_allocated() < 70 * 2**30

    _, state = operator.ours(**changed(part(call, 0, -last), {}))
    expected = exact(operator, part(call, -last, None) | {"initial_state": state})
    assert_agree(call, actual, {name: expected[name] for name in actual})
