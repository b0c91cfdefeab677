"""Calls that are repeated from a recording: with plain functions for kernels, and on a GPU by address."""

import copy
import weakref

import pytest
import torch
from helpers import needs_gpu

from cubeloom import generated
from cubeloom.generated import device, recordings
from cubeloom.generated.arguments import Packing

CALLS = range(recordings.RECORDED_AT + 2)


class Host(device.Device):
    """Its kernels are functions of tensors."""

    replays = True

    def __init__(self):
        super().__init__(torch.device("cpu"))

    def start(self, kernel, grid, args, kwargs):
        kernel(*args, **kwargs)


def scaled(x, y, factor, OFFSET):
    y.view(x.shape).copy_(x * factor + OFFSET)


class Work:
    """Two launches with a tensor between them. It counts its own runs."""

    def __init__(self, before=lambda x: x, after=lambda y, x: y):
        self.runs, self.before, self.after = 0, before, after

    def __call__(self, device, problem, inputs):
        self.runs, (x, other, factor) = self.runs + 1, inputs
        between, y = device.empty((x.numel(),), x.dtype), device.zeros(x.shape, x.dtype)
        device.launch(scaled, 1, 1, self.before(x), between, factor, OFFSET=1)
        device.launch(scaled, 1, 1, between, y, 1.0, OFFSET=len(problem))
        return [self.after(y, other), None, device.empty((2,), x.dtype).fill_(7.0)]


def assert_right(work, make, host=None, problem=()):
    host = host or Host()
    for _ in CALLS:
        given = make()
        expected = copy.copy(work)(host, problem, given)
        torch.testing.assert_close(list(recordings.replayed(work, host, problem, given)), expected)


def fresh(factor=2.0):
    return torch.randn(3, 4), torch.randn(3, 4), factor


def test_a_call_is_repeated_on_its_own_tensors():
    assert_right(work := Work(), fresh)
    assert work.runs == recordings.RECORDED_AT


@pytest.mark.parametrize(
    "other",
    [
        lambda: fresh(3.0),
        lambda: (torch.randn(4, 3), *fresh()[1:]),
        lambda: (torch.randn(3, 8)[:, ::2], *fresh()[1:]),
        lambda: (torch.randn(13)[1:].view(3, 4), *fresh()[1:]),
        lambda: (torch.randn(3, 4).double(), *fresh()[1:]),
    ],
    ids=["number", "shape", "strides", "alignment", "dtype"],
)
def test_a_call_that_differs_has_a_recording_of_its_own(other):
    work, host = Work(), Host()
    assert_right(work, fresh, host)
    assert_right(work, other, host)
    assert work.runs == 2 * recordings.RECORDED_AT


@pytest.mark.parametrize(
    "work",
    [
        Work(before=lambda x: x.T.contiguous().T),
        Work(before=lambda x: x.T.reshape(4, 3).reshape(-1).view(3, 4)),
        Work(after=lambda y, other: y.add_(other)),
        Work(after=lambda y, other: y[1:].fill_(0.0)),
        Work(after=lambda y, other: y.T),
        Work(after=lambda y, other: other),
        Work(after=lambda y, other: y.fill_(float(other[0, 0]))),
    ],
    ids=["copy", "copying view", "arithmetic", "partial fill", "view returned", "input returned", "contents read"],
)
def test_what_torch_does_beside_is_never_left_out(work):
    assert_right(work, fresh)
    assert work.runs == len(CALLS)


def test_small_tensors_between_launches_share_one_allocation():
    class ByAddress(Host):
        takes_addresses = True

        def restart(self, *_):
            return seen.append

    def work(device, problem, inputs):
        small, other, large = (device.empty((size,), torch.uint8) for size in (100, 600, recordings.SMALL_BYTES + 1))
        zeros, result = device.zeros((4,), torch.uint8), device.empty((4,), torch.uint8)
        device.launch(lambda *_: None, 1, 1, inputs[0], small, 5, other, large, zeros, result)
        return [result]

    host, seen = ByAddress(), []
    for _ in CALLS:
        (result,) = recordings.replayed(work, host, (), [x := torch.ones(3)])
    given, small, number, other, large, zeros, last = seen[-1]
    assert (given, number, other - small, last) == (x.data_ptr(), 5, 512, result.data_ptr())
    assert not any(small <= each < other + 600 for each in (large, zeros, last))


def test_tensors_that_were_one_may_later_be_two():
    work, host = Work(), Host()
    assert_right(work, lambda: (x := torch.randn(3, 4), x, 2.0), host)
    assert_right(work, fresh, host)


def test_a_recording_keeps_no_tensor_alive():
    work, host, seen = Work(), Host(), []
    for _ in CALLS:
        given, ends = fresh(), torch.tensor([3])
        results = recordings.replayed(work, host, (Packing(ends=ends),), given)
        seen += map(weakref.ref, (given[0], ends, results[0]))
    del given, ends, results
    assert work.runs == recordings.RECORDED_AT and not any(each() is not None for each in seen)


def test_deterministic_mode_is_still_told_of_atomics():
    work, host = Work(), Host()
    assert_right(work, fresh, host)
    torch.use_deterministic_algorithms(True)
    try:
        recordings.replayed(work, host, (), fresh())
    finally:
        torch.use_deterministic_algorithms(False)
    assert work.runs == recordings.RECORDED_AT + 1


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype)


def delta_rule(**options):
    floats = [*(randn(1, 150, 2, 64) for _ in range(3)), -randn(1, 150, 2).float().abs(), randn(1, 150, 2).sigmoid()]
    return floats, lambda *x: generated.chunk_gated_delta_rule(*x, use_qk_l2norm_in_kernel=True, **options)[0]


def attention(queries):
    idx = torch.randint(-1, 300, (queries, 1, 200), device="cuda")
    floats = [randn(queries, 1, 64, 512), randn(300, 1, 512), randn(64, dtype=torch.float32)]
    return floats, lambda *x: generated.sparse_flash_attention(*x, idx)


OPERATORS = {
    "decoding": lambda: attention(1),
    "attention": lambda: attention(200),
    "delta rule": delta_rule,
    "packed": lambda: delta_rule(cu_seqlens=torch.tensor([0, int(torch.randint(140, ())), 140], device="cuda")),
    "residuals": lambda: (
        [randn(256), randn(256), *(randn(5, 256) for _ in range(3))],
        lambda query, gain, *sources: generated.fused_attnres(query, sources, gain),
    ),
}


@needs_gpu
@pytest.mark.parametrize("name", OPERATORS)
def test_operators_repeat_forward_and_backward_on_any_stream(name, monkeypatch):
    def results(floats, function, seed):
        with torch.no_grad():
            plain = function(*floats)
        out = function(*(leaves := [each.detach().requires_grad_() for each in floats]))
        return plain, out, *torch.autograd.grad(out, leaves, seed)

    monkeypatch.setattr(recordings, "_CALLS", {})
    gpu = device.device_of(torch.empty(0, device="cuda"))
    for _ in CALLS:
        with torch.cuda.stream(torch.cuda.Stream()):
            call = OPERATORS[name]()
            with monkeypatch.context() as patch:
                patch.setattr(gpu, "replays", False)
                expected = results(*call, seed := torch.randn_like(call[1](*call[0])))
            torch.testing.assert_close(results(*call, seed), expected, rtol=2e-2, atol=1e-3)
    assert [type(each).__name__ for each in recordings._CALLS.values()] == ["_Recording"] * 3


@needs_gpu
def test_a_repeated_call_can_be_captured_in_a_graph():
    floats, function = attention(1)
    with torch.no_grad():
        for _ in CALLS:
            function(*floats)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = function(*floats)
        floats[0].normal_()
        graph.replay()
        assert torch.equal(out, function(*floats))
