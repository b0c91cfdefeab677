"""Every differentiable operator among torch's own features. A plain call is what each is compared with."""

from functools import cache, partial
from unittest.mock import patch

import pytest
import torch
from calls import each_tensor
from helpers import ROOT, deterministic, needs_gpu
from torch.utils.checkpoint import checkpoint

from cubeloom import generated
from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import (
    Case,
    alike,
    forward_backward,
    leaves,
    make_cotangents,
    operator_inputs,
    small_case,
)
from cubeloom.codegen.trials.check import relative_error
from cubeloom.codegen.trials.subject import import_path
from cubeloom.generated.autograd import Operator

DELTA = {"batch_size": 1, "tokens": 20, "heads": 2, "key_dim": 16, "value_dim": 16, "chunk_size": 16}
INDEXER = {"tokens": 3, "keys": 20, "index_heads": 4, "index_dim": 32, "sparse_count": 12, "key_heads": 4}
INDEXER |= {"head_dim": 32, "heads": 4, "latent_dim": 32, "rope_dim": 16}
MHC = {"tokens": 5, "width": 40, "num_iters": 3}
# Each with its family, its sizes, and whether it adds atomically.
OPERATORS = {
    "sparse_flash_attention": (
        "sparse_attention",
        {"tokens": 3, "keys": 21, "heads": 5, "head_dim": 48, "topk": 7},
        True,
    ),
    "npu_sparse_flash_mla": (
        "sparse_mla",
        {"tokens": 8, "ori_keys": 8, "cmp_keys": 2, "cmp_topk": 2, "heads": 4, "head_dim": 32},
        True,
    ),
    "npu_dense_lightning_indexer_grad_kl_loss": ("indexer", INDEXER, True),
    "npu_sparse_lightning_indexer_grad_kl_loss": ("indexer", INDEXER, True),
    "fused_attnres": ("attnres", {"sources": 3, "width": 72}, True),
    "npu_mhc_pre_sinkhorn": ("mhc", MHC, True),
    "npu_mhc_pre_clamp_sinkhorn": ("mhc", MHC, True),
    "npu_mhc_post": ("mhc", MHC, False),
    "chunk_gated_delta_rule": ("gated_delta", DELTA, False),
    "fused_chunk_kda": ("kda", DELTA, True),
    "causal_short_conv": ("short_conv", {"channels": 24}, True),
    "last_inputs": ("short_conv", {"channels": 24}, False),
    "chunk_kda": ("kda", DELTA, False),
    "latent_sparse_attention": ("latent_attention", {"keys": 21, "heads": 5, "head_dim": 32, "topk": 7}, True),
    "pool_groups": ("compressor", {"ratio": 8, "head_dim": 24}, True),
    "pool_overlapping_groups": ("compressor", {"head_dim": 24}, True),
    "gated_rms_norm": ("gated_norm", {"group_size": 24}, True),
    "rms_norm": ("gated_norm", {"group_size": 24}, True),
    "mhc_head": ("mhc_head", {"width": 40}, True),
    "clamped_swiglu": ("swiglu", {"width": 24}, False),
    "partial_rope": ("rope", {"plain_dim": 8}, False),
    "gdn_log_decay": ("delta_gates", {}, True),
    "gdn_strength": ("delta_gates", {}, False),
    "transpose_state": ("delta_gates", {"rows": 16, "columns": 24}, False),
}
MULTIPLYING = ("sparse_attention", "sparse_mla", "indexer", "mhc", "gated_delta", "kda", "latent_attention", "mhc_head")
QUICK = ("causal_short_conv", "chunk_gated_delta_rule", "npu_mhc_post")
ON_GPU = [pytest.param((name, "cuda"), id=f"{name}-cuda", marks=needs_gpu) for name in OPERATORS]
ON_CPU = [
    pytest.param((name, "cpu"), id=name, marks=[pytest.mark.toolchain, *[pytest.mark.matrix] * (name not in QUICK)])
    for name in OPERATORS
]
everywhere = pytest.mark.parametrize("call", ON_CPU + ON_GPU, indirect=True)
on_gpu = pytest.mark.parametrize("call", ON_GPU, indirect=True)


@cache
def family(name):
    return read_source(ROOT / "specs" / name).family


class Call:
    def __init__(self, name, device):
        folder, sizes, self.adds = OPERATORS[name]
        self.name, self.device, self.function = name, device, getattr(generated, name)
        self.operator = next(each for each in family(folder).operators if each.name == name)
        case = alike(family(folder), Case(small_case(family(folder)).extents | sizes, {"io": "f16"}))
        hints = vars(import_path(ROOT / "specs" / folder / "reference.py"))
        prepare = hints.get("PREPARE", {}).get(name)
        self.inputs = operator_inputs(self.operator, case, device, False, hints.get("SPREAD"), prepare)
        self.cotangents = make_cotangents(self.operator, case, device)
        self.expected = each_tensor(torch.Tensor.detach, self.run())

    def run(self, function=None, inputs=None, backward=True):
        seeds = self.cotangents if backward else []
        return forward_backward(self.operator, function or self.function, inputs or self.inputs, seeds)

    def assert_agrees(self, actual, names=None):
        """Atomic adds can differ in their last bits, and so round another way."""
        assert actual.keys() == (names or self.expected.keys())
        for name, tensor in actual.items():
            assert relative_error(tensor, self.expected[name]) <= 1e-3 * self.adds, name


@pytest.fixture(scope="module")
def call(request):
    return Call(*request.param)


def test_these_are_all_of_them():
    families = (family(path.parent.name) for path in ROOT.glob("specs/*/spec.py"))
    assert {operator.name for each in families for operator in each.operators if operator.backward} == set(OPERATORS)


@everywhere
def test_opcheck(call):
    with patch.object(Operator, "__call__", autospec=True, side_effect=Operator.__call__) as spy:
        call.run(backward=False)
    _, _, *arguments = spy.call_args.args
    assert set(torch.library.opcheck(getattr(torch.ops.cubeloom, call.name).default, arguments).values()) == {"SUCCESS"}


@everywhere
def test_compiles_as_one_graph(call):
    """Inductor would need a C++ compiler for CPU tensors."""
    torch.compiler.reset()
    backend = "inductor" if call.device == "cuda" else "aot_eager"
    call.assert_agrees(call.run(torch.compile(call.function, fullgraph=True, backend=backend)))


@everywhere
def test_autocast(call):
    """An operator with no product keeps f32 inputs as they are. The others take them in the lower precision."""
    with torch.autocast(call.device, torch.float16):
        call.assert_agrees(call.run())
        if OPERATORS[call.name][0] not in MULTIPLYING:
            return
        wide = each_tensor(lambda x: x.float() if x.dtype == torch.float16 else x, call.inputs)
        actual = call.run(inputs=wide)
    call.assert_agrees({name: each.to(call.expected[name].dtype) for name, each in actual.items()})
    assert all(actual[name].dtype == torch.float32 for name in leaves(call.operator, wide))


@everywhere
def test_checkpointing(call):
    call.assert_agrees(call.run(partial(checkpoint, call.function, use_reentrant=False)))


@everywhere
def test_no_grad(call):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            actual = call.run(backward=False)
        assert not any(tensor.requires_grad for tensor in actual.values())
        call.assert_agrees(actual, call.expected.keys() - leaves(call.operator, call.inputs).keys())


@everywhere
def test_one_input_requires_a_gradient(call):
    names = list(leaves(call.operator, call.inputs))
    for name in (names[0], names[-1]):
        inputs = each_tensor(torch.Tensor.detach, call.inputs)
        leaf = leaves(call.operator, inputs)[name].requires_grad_()
        results = call.run(inputs=inputs, backward=False)
        seeds = zip(call.operator.cotangents, call.cotangents, strict=True)
        torch.autograd.backward(*zip(*((results[each], seed) for each, seed in seeds if each in results), strict=True))
        call.assert_agrees({name: leaf.grad}, {name})


@everywhere
def test_is_reproducible_on_request(call):
    with deterministic():
        first, second = call.run(), call.run()
    call.assert_agrees(first)
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@on_gpu
def test_on_a_side_stream(call):
    """The inputs hold NaN until the side stream has slept, so a kernel on any other stream would read that."""
    late = each_tensor(
        lambda x: x.detach().clone().fill_(torch.nan).requires_grad_() if x.requires_grad else x, call.inputs
    )
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for name, tensor in leaves(call.operator, late).items():
            tensor.detach().copy_(leaves(call.operator, call.inputs)[name].detach())
        actual = call.run(inputs=late)
    torch.cuda.synchronize()
    call.assert_agrees(actual)


@on_gpu
def test_in_a_cuda_graph(call):
    """It is captured on zeros, and replayed on the real inputs."""
    static = each_tensor(lambda x: torch.zeros_like(x, requires_grad=True) if x.requires_grad else x, call.inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = call.run(inputs=static)
    for name, tensor in leaves(call.operator, static).items():
        tensor.detach().copy_(leaves(call.operator, call.inputs)[name].detach())
    for _ in range(2):
        graph.replay()
    call.assert_agrees(actual)
