"""Sparse attention's CUDA kernels: on a GPU if there is one, and otherwise compiled for sm_90 and interpreted."""

import pytest
import torch
from attention_cases import CASES, GOLDEN, NAMES, assert_matches, exact, inputs, load_golden, padded, run
from helpers import INTERPRETED, ROOT, cuda_place, needs_gpu

from cubeloom.codegen.project import read_source
from cubeloom.codegen.trials.cases import Case, small_case
from cubeloom.codegen.trials.check import TOLERANCE, relative_error
from cubeloom.codegen.trials.hopper import compile_for_hopper
from cubeloom.codegen.trials.subject import Subject
from cubeloom.generated import sparse_attention, sparse_flash_attention

SOURCE = read_source(ROOT / "specs/sparse_attention")
DTYPES = ["f16", "f32"] if INTERPRETED else ["bf16", "f16", "f32"]  # the interpreter has no bf16 arithmetic


@pytest.fixture
def place(monkeypatch):
    return cuda_place(sparse_attention, monkeypatch)


@pytest.mark.cuda_kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", GOLDEN)
def test_golden(golden, place, case, dtype):
    given, expected, kwargs = load_golden(golden, case, dtype, place)
    assert_matches(given, expected, **kwargs)


@pytest.mark.cuda_kernels
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES)
def test_edge_case(place, case, dtype):
    assert_matches(CASES[case](dtype=dtype, device=place))


@pytest.mark.parametrize(
    "sizes, dtype",
    [
        ({}, "bf16"),
        ({"heads": 5, "head_dim": 33, "topk": 7}, "f32"),
        *(pytest.param(dict(variant.extents), "bf16", marks=pytest.mark.matrix) for variant in SOURCE.family.variants),
        *(
            pytest.param({"heads": 128, "head_dim": width}, dtype, marks=pytest.mark.matrix)
            for width in (64, 256, 512, 1024)
            for dtype in ("f16", "f32")
        ),
    ],
    ids=str,
)
def test_compiles_for_sm90_and_fits(sizes, dtype):
    subject = Subject(SOURCE, ROOT / "generated")
    case = Case(small_case(SOURCE.family).extents | sizes, {"io": dtype})
    for plan in SOURCE.plans_for("cuda"):
        assert ".target sm_90" in compile_for_hopper(subject, plan.kernel, case).asm["ptx"]


@needs_gpu
@pytest.mark.parametrize(
    "H, D, K",
    [(1, 512, 160), (4, 512, 640), (17, 100, 33), (100, 192, 1536), (100, 256, 200), (128, 512, 640), (256, 1024, 70)],
)
@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize("S", [9, 70])
def test_shapes_without_a_variant(H, D, K, dtype, S):
    assert_matches(padded(S=S, H=H, D=D, K=K, N=999, dtype=dtype, device="cuda"))


@needs_gpu
@pytest.mark.parametrize("variant", SOURCE.family.variants, ids=lambda variant: variant.name)
def test_real_shape(variant):
    size = dict(variant.extents)
    given = padded(
        S=4096, B=1, H=size["heads"], D=size["head_dim"], N=5120, K=size["topk"], dtype="bf16", device="cuda"
    )
    q, kv, sink, idx, dout = given
    parts = [exact(q[rows], kv, sink, idx[rows], dout[rows]) for rows in torch.arange(len(q)).split(256)]
    join = {"out": torch.cat, "dq": torch.cat, "dkv": sum, "dsink": sum}
    assert_matches(given, {name: join[name]([part[name].detach() for part in parts]) for name in NAMES})


@needs_gpu
@pytest.mark.parametrize("sizes", [{"S": 66000, "B": 1, "N": 5120}, {"S": 8, "B": 2, "N": 2_200_000}], ids=["q", "kv"])
def test_tensors_past_2_to_the_31(sizes):
    """Only the last rows have live slots, so that a small reference gives every gradient."""
    q, kv, sink, idx, dout = inputs(H=64, D=512, K=640, dtype="bf16", device="cuda", **sizes)
    assert max(q.numel(), kv.numel()) > 2**31
    idx = len(kv) - 1 - idx % 1000
    idx[:-8] = -1
    actual = run(sparse_flash_attention, q, kv, sink, idx, dout)
    expected = exact(q[-8:], kv[-1000:], sink, idx[-8:] - (len(kv) - 1000), dout[-8:])
    for name in NAMES:
        rows = len(expected[name])
        assert relative_error(actual[name][-rows:], expected[name]) <= TOLERANCE["bf16"], name
        assert not actual[name][:-rows].any(), name


@needs_gpu
def test_torch_integration_on_the_gpu():
    given = padded(dtype="bf16", device="cuda")
    assert_matches(given, function=torch.compile(sparse_flash_attention, fullgraph=True))
    with torch.autocast("cuda", torch.float16):
        assert sparse_flash_attention(*padded(dtype="f32", device="cuda")[:4]).dtype == torch.float16
    with pytest.raises(ValueError, match="kv: is on cpu, but q is on cuda"):
        sparse_flash_attention(given[0], given[1].cpu(), *given[2:4])
