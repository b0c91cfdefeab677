"""Kernels as warp groups: their plans, their errors and their compiling anywhere, and their results on a Hopper GPU."""

from collections import Counter
from dataclasses import replace

import attention_cases
import mla_cases
import pytest
import test_sparse_mla
import torch
from calls import ALLOWED, assert_close, exact, run
from helpers import DTYPES, ROOT, build, generated_loops, replaced, write_family

import cubeloom
from cubeloom import generated
from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.lower import lower
from cubeloom.codegen.project import read_source
from cubeloom.codegen.schedule.proof import prove
from cubeloom.codegen.tile.verify import InvalidIR
from cubeloom.codegen.trials.cases import Case, small_case
from cubeloom.codegen.trials.hopper import compile_for_hopper
from cubeloom.codegen.trials.subject import Subject
from cubeloom.generated import assembler, device, recordings

SPEC = (ROOT / "tests/specs/groups/spec.py").read_text()
ATTENTION, MLA = (
    Subject(read_source(ROOT / "specs" / n), ROOT / "generated") for n in ("sparse_attention", "sparse_mla")
)
HOPPER = torch.cuda.is_available() and device.device_of(torch.empty(0, device="cuda")).has_groups
needs_hopper = pytest.mark.skipif(not HOPPER, reason="needs a Hopper GPU")


@pytest.fixture(scope="module")
def toys(tmp_path_factory):
    return build(tmp_path_factory.mktemp("groups"), SPEC, "groups")


def plan_of(subject, kernel):
    return next(plan for plan in subject.source.plans_for("hopper") if plan.kernel.name == kernel)


def test_only_the_flags_that_no_others_imply_are_kept():
    plan = plan_of(ATTENTION, "forward")
    found = [(" ".join(plan.meaning(flag)), flag.ahead, flag.per_task, flag.roomy) for flag in plan.flags]
    assert Counter(found) == {
        ("q ready", 0, True, None): 1,
        ("q free", 1, True, None): 1,
        ("rows ready", 0, False, None): 2,
        ("rows free", 2, False, None): 1,  # that the scores are done with them follows from the next
        ("keep p ready", 0, False, None): 1,
        ("keep p free", 2, False, True): 1,
        ("keep p free", 1, False, False): 1,
        ("top total ready", 0, True, None): 1,
        ("top total free", 1, True, None): 1,
    }


def test_a_ring_that_is_touched_out_of_turn_is_found(toys):
    plan = plan_of(toys, "recall")
    lower(plan)
    with pytest.raises(InvalidIR, match="touches the ring `x`"):
        lower(replace(plan, groups=[*plan.groups[:-1], replace(plan.groups[-1], kept=[])]))


@pytest.mark.parametrize("roomy", [True, False])
def test_the_proof_misses_any_flag_that_is_left_out_or_late(roomy):
    plan = plan_of(ATTENTION, "all_gradients")
    flags, plan = [flag for flag in plan.flags if flag.roomy != (not roomy)], plan if roomy else plan.short_of_room()
    prove(replace(plan, flags=flags))
    needed = [flag for flag in flags if not (flag.per_task and plan.group_of(flag.sender).copies)]
    faults = [[each for each in flags if each is not flag] for flag in needed]
    faults += [[replace(f, ahead=f.ahead + 1) if f is flag else f for f in flags] for flag in needed]
    faults += [[flag for flag in flags if flag in needed]]
    assert len(faults) == 13
    for faulty in faults:
        with pytest.raises(SpecError, match="before .* has written it|while .* still reads it"):
            prove(replace(plan, flags=faulty))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('groups=[("up", "gate", "down"), "write"],', "", "which stages share a warp group"),
        ('("up", "gate", "down"), "write"', '("up", "gate", "down"), "wirte"', "no stage 'wirte'"),
        ('("up", "gate", "down"), "write"', '("up", "gate", "down"), ("up", "write")', "named twice"),
        ('("up", "gate", "down"), "write"', '("up", "down"), ("gate", "write")', "back to"),
        ('("up", "gate", "down"), "write"', '("up", "gate", "down")', '"write" writes a result'),
        ('("up", "gate", "down"), "write"', '("gate", "down"), "write"', '"up" does more than gather'),
        ("when=wide <= 128", "when=bias", "compare sizes"),
        ("when=wide <= 128", "warps=4", "does not apply on Hopper"),
        ("when=wide <= 128", "tile={wide: 64}", "a tile belongs to a stage"),
        ("when=wide <= 128", 'tile={"up": {token: 64}}', "only static axes that are not walked"),
        ("when=wide <= 128", "block={token: 32}", "multiple of 64"),
        ("{k: ring(auto(3))}", "{k: ring(3, f32)}", "only a ring's depth"),
        ("{k: ring(auto(3))}", "{z: ring(3)}", "no value `z` has a ring"),
        ("block={token: auto(32)})", "buffers={h: ring(auto(2))})", "is for warp groups"),
        ("max(mixed, over=dim)", "max(cumsum(mixed, over=dim), over=dim)", "cannot form a running sum"),
        ("dot(x, up, over=dim)", "dot(x, up, over=dim, dtype=f32)", "16 bits|the cube"),
        ("k: io[batch, key, wide]", "k: io[batch, wide, key]", "a static one"),
    ],
)
def test_refused(tmp_path, old, new, message):
    assert old in SPEC
    with pytest.raises(SpecError, match=message):
        _ = read_source(write_family(tmp_path, SPEC.replace(old, new), "groups")).plans


def test_a_carried_value_is_read_only_in_its_own_group(tmp_path):
    text = replaced(SPEC, "total += sum(p, over=key)", "more = total + sum(p, over=key)")
    text = replaced(text, "acc += part", "acc += part * total\n        total = more")
    with pytest.raises(SpecError, match='`total` stays in the registers of "weights"'):
        _ = read_source(write_family(tmp_path, text, "groups")).plans


def test_fits_needs_a_schedule_for_hopper(tmp_path):
    call = "recalled = recall(x, up, k, v, behind)"
    text = replaced(SPEC, call, f"if fits(recall):\n        {call}\n    else:\n        {call}")
    assert read_source(write_family(tmp_path, text, "groups")).plans
    text = text[: text.index("schedule(recall, hopper")] + text[text.index("@operator") :]
    with pytest.raises(SpecError, match=r"`fits\(recall\)` needs `schedule\(recall, hopper"):
        read_source(write_family(tmp_path, text, "groups"))


@pytest.mark.parametrize(
    "sizes, forward, backward",
    [
        ({}, True, True),
        ({"head_dim": 576}, True, False),
        ({"head_dim": 128}, False, True),
        ({"heads": 16}, True, False),
        ({"head_dim": 504}, False, False),
        ({"head_dim": 1024}, False, False),
        ({"io": torch.float32}, False, False),
    ],
    ids=str,
)
def test_what_does_not_fit_or_pay_keeps_the_plain_kernels(sizes, forward, backward):
    launch, gpu = ATTENTION.module("sparse_attention.launch"), device.Cuda(torch.device("cpu"))
    problem = launch.Problem(**{"heads": 64, "topk": 640, "head_dim": 512} | sizes)
    assert not launch.forward_fits(gpu, problem) and not launch.all_gradients_fits(gpu, problem)
    gpu.has_groups = True
    assert (launch.forward_fits(gpu, problem), launch.all_gradients_fits(gpu, problem)) == (forward, backward)


def assert_compiles(subject, kernel, **sizes):
    case = Case(small_case(subject.family).extents | sizes)
    compiled = compile_for_hopper(subject, plan_of(subject, kernel).kernel, case, groups=True)
    ptx = compiled.asm["ptx"]
    assert "wgmma" in ptx and "cp.async" in ptx and assembler.mend(ptx) == ptx
    constants = {compiled.src.fn.arg_names[at]: value for (at, *_), value in compiled.src.constants.items()}
    used = [flag for flag in plan_of(subject, kernel).flags if flag.roomy in (None, constants.get("ROOMY"))]
    assert ptx.count("mbarrier.init") == 8 * len(used)
    assert "USETMAXREG" in compiled.asm["sass"]  # ptxas drops the budgets if one is too small


@pytest.mark.skipif(not device.is_known_triton(), reason="needs Gluon")
@pytest.mark.parametrize("subject", [ATTENTION, MLA], ids=["attention", "mla"])
@pytest.mark.parametrize("kernel, width", [("forward", 512), ("forward", 576), ("all_gradients", 512)])
def test_shipped_kernels_compile_for_sm90_and_fit(subject, kernel, width):
    assert_compiles(subject, kernel, head_dim=width)


@pytest.mark.skipif(not device.is_known_triton(), reason="needs Gluon")
@pytest.mark.parametrize("kernel", ["feed", "recall"])
def test_other_kernels_compile_for_sm90_and_fit(toys, kernel):
    assert_compiles(toys, kernel, width=80, hidden=112)


@pytest.mark.skipif(not device.is_known_triton(), reason="needs Gluon")
@pytest.mark.parametrize(
    "family, kernel", [("sparse_mla", "dq_dkv"), ("gated_delta", "chunk_gradients"), ("latent_attention", "forward")]
)
def test_the_remaining_kernels_compile_for_sm90_and_fit(family, kernel):
    assert_compiles(Subject(read_source(ROOT / "specs" / family), ROOT / "generated"), kernel)


@pytest.mark.parametrize("family", ["sparse_attention", "sparse_mla"])
def test_a_list_is_read_before_the_tiles_that_it_scatters(family):
    """Between a product and its atomic adds, the read would be waited for in every tile."""
    loops = generated_loops(f"{family}/hopper.py")
    scatters = [loop for loop in loops if loop.startswith("for dim_tile") and "atomic_add" in loop]
    assert scatters and not any("gl.load(" in loop for loop in scatters)


ODD = """
row = axis("rows", dynamic=True, typical=256)
key = axis("keys", dynamic=True, at_most=65536, typical=256)
slot = axis("slots", at_most=128, typical=64)
dim = axis("width", at_most=64, typical=64)
other = twin(slot)
io = dtype(bf16, f16)

@kernel(tasks=row)
def mix(w: f32[row, slot, dim], table: io[key, dim], idx: i32[row, slot], y: Out[f32[row, slot, dim]]):
    with vector("gather", split=slot):
        rows, scaled = gather(table, key=idx), w * 2
    with cube("product"):
        z = dot(scaled, rename(rows, slot=other), over=dim)
    with vector("finish", split=slot):
        y = rows * sum(z, over=other)

schedule(mix, ascend)
schedule(mix, cuda)
schedule(mix, hopper, groups=GROUPS)

@operator
def mixed(w: f32[row, slot, dim], table: io[key, dim], idx: i32[row, slot]):
    y = mix(w, table, idx)
    return y
"""


@pytest.mark.skipif(not device.is_known_triton(), reason="needs Gluon")
@pytest.mark.parametrize("groups", ['[("gather", "product", "finish")]', '[("gather", "product"), "finish"]'])
def test_a_kernel_with_nothing_to_copy_compiles(tmp_path, groups):
    subject = build(tmp_path, ODD.replace("GROUPS", groups), "odd")
    compiled = compile_for_hopper(subject, plan_of(subject, "mix").kernel, small_case(subject.family), groups=True)
    assert "wgmma" in compiled.asm["ptx"] and "cp.async" not in compiled.asm["ptx"]


@pytest.fixture
def grouped(monkeypatch):
    """The names of the kernels that have run as warp groups."""
    names, start = set(), device.Device.start

    def noted(self, kernel, *how):
        names.update([kernel.__name__] * kernel.__module__.endswith(".hopper"))
        return start(self, kernel, *how)

    monkeypatch.setattr(device.Device, "start", noted)
    monkeypatch.setattr(device.device_of(torch.empty(0, device="cuda")), "cores", 3)  # each takes many tasks
    monkeypatch.setattr(recordings, "_CALLS", {})
    return names


@needs_hopper
@pytest.mark.parametrize("dtype, tokens, keys, bias", [("bf16", 700, 500, True), ("f16", 33, 0, False)])
def test_other_kernels_match_their_specs(toys, dtype, tokens, keys, bias):
    torch.manual_seed(0)
    shapes = [(9, tokens, 80), (112, 80), (80, 112), (9, keys, 112), (9, keys, 80)]
    given = [torch.randn(shape, device="cuda").to(DTYPES[dtype]) / 2 for shape in shapes]
    given += [130, torch.randn(112, device="cuda") if bias else None]
    gpu, launch = toys.device("cuda"), toys.module("groups.launch")
    assert all(fits(gpu, launch.Problem(width=80, hidden=112)) for fits in (launch.feed_fits, launch.recall_fits))
    with toys.with_device(cores=3):
        actual = toys.package.both(*given)
    expected = cubeloom.evaluate(toys.source.folder).both(*given)
    assert_close(dict(enumerate(actual)), dict(enumerate(expected)), at_least=1e-2 if dtype == "bf16" else 2e-3)


def unaligned(**sizes):
    q, kv, sink, idx, dout = attention_cases.padded(**sizes)
    odd = (torch.cat([each.new_full((*each.shape[:-1], 3), torch.nan), each], -1)[..., 3:] for each in (kv, dout))
    kv, dout = odd
    return [torch.cat([q.new_zeros(1), q.flatten()])[1:].view(q.shape), kv, sink, idx, dout]


def keys_share_much(**sizes):
    q, kv, sink, idx, dout = attention_cases.inputs(**sizes)
    return [q / 8, kv / 4 + 4 * kv[:1], sink, idx, dout]


@needs_hopper
@pytest.mark.parametrize(
    "case, sizes, kernels",
    [
        *((case, {}, {"forward", "all_gradients"}) for case in (attention_cases.unnamed_keys_are_nan, keys_share_much)),
        (unaligned, {}, {"forward", "all_gradients"}),
        (
            attention_cases.padded,
            {"H": 100, "D": 272, "K": 7, "dtype": "f16", "index": torch.int64},
            {"forward", "all_gradients"},
        ),
        (attention_cases.padded, {"H": 5, "D": 576}, {"forward"}),
        (attention_cases.padded, {"D": 48}, {"all_gradients"}),
        (attention_cases.inputs, {"N": 0}, {"forward", "all_gradients"}),
    ],
    ids=lambda each: getattr(each, "__name__", None) or str(sorted(each)),
)
def test_sparse_attention(grouped, case, sizes, kernels):
    usual = {"S": 23, "H": 64, "D": 512, "N": 300, "K": 200, "dtype": "bf16", "device": "cuda"}
    attention_cases.assert_matches(case(**usual | sizes))
    assert grouped == kernels


@needs_hopper
@pytest.mark.parametrize("name", test_sparse_mla.BOTH)
@pytest.mark.parametrize(
    "lengths, options",
    [
        (([70, 0, 3, 150], [70, 0, 200, 100], [17, 0, 50, 0]), {"layout": "TND", "topk": 30, "heads": 64, "dim": 512}),
        (([40] * 2, [40] * 2, [300] * 2), {"seqused_q": [33, 0], "cmp_mask_mode": 0, "heads": 40, "dim": 320}),
        (([30], None, [7]), {"topk": 70, "heads": 64, "dim": 512}),
    ],
    ids=["packed", "padded with no list", "queries with no key"],
)
def test_mla(grouped, name, lengths, options):
    test_sparse_mla.assert_matches(
        name, mla_cases.inputs(*lengths, dtype="bf16", device="cuda", cmp_ratio=4, **options)
    )
    assert grouped == ({"forward", "all_gradients"} if name == test_sparse_mla.FORWARD else {"dq_dkv"})


@needs_hopper
@pytest.mark.parametrize("dtype, width", [("bf16", 128), ("f16", 96)])
def test_the_delta_rule(grouped, dtype, width):
    subject = Subject(read_source(ROOT / "specs/gated_delta"), ROOT / "generated")
    operator = next(each for each in subject.family.operators if each.name == "chunk_gated_delta_rule")
    sizes = {"batch_size": 1, "tokens": 333, "heads": 2, "group_size": 2, "key_dim": width, "value_dim": 128}
    case = Case(subject.family.typical() | sizes, {"io": dtype})
    call = subject.inputs(operator, case, "cuda") | {"cu_seqlens": torch.tensor([0, 70, 70, 333], device="cuda")}
    floats = {name: call.pop(name) for name in ("q", "k", "v", "g", "beta")}
    ours, theirs = (
        lambda function=function, **given: function(**call, **given)[0]
        for function in (generated.chunk_gated_delta_rule, subject.reference(operator))
    )
    seeds = [torch.randn_like(floats["v"])]
    assert_close(run(ours, floats, seeds), exact(theirs, floats, seeds), at_least=ALLOWED[DTYPES[dtype]])
    assert grouped == {"chunk_gradients"}


@needs_hopper
def test_gradients_are_the_same_from_run_to_run():
    """Enough tasks for a rare race to show. Only the keys' gradient is added atomically."""
    given = attention_cases.inputs(S=4096, B=1, H=64, D=512, N=5120, K=128, dtype="bf16", device="cuda")
    first, *others = (attention_cases.run(generated.sparse_flash_attention, *given) for _ in range(6))
    assert all(torch.equal(each[name], first[name]) for each in others for name in ("out", "dq", "dsink"))


@needs_hopper
def test_the_plain_kernels_still_serve_other_gpus(grouped, monkeypatch):
    monkeypatch.setattr(device.device_of(torch.empty(0, device="cuda")), "has_groups", False)
    attention_cases.assert_matches(keys_share_much(S=23, H=64, D=512, N=300, K=200, dtype="bf16", device="cuda"))
    assert not grouped
