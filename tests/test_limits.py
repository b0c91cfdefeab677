"""`limit` and `divide`: compiled against the evaluator, and the evaluator against torch."""

import pytest
import torch
from calls import assert_close, running_on, targets
from helpers import build, replaced

import cubeloom
from cubeloom.codegen.errors import SpecError

SPEC = """
sequence = axis("batch_size", dynamic=True, typical=2)
token = axis("tokens", ragged=sequence, at_most=4096, typical=512)
share = axis("shares", at_most=8, typical=3)
head = axis("heads", at_most=32, typical=16)
dim = axis("width", at_most=64, typical=32)
io = dtype(f32, f16)

@kernel(tasks=sequence)
def mix_first(q: io[sequence, head, dim], x: io[sequence, token, dim], first: i64, y: Out[io[sequence, head, dim]]):
    limit(token, 20)
    window(token, first, token)
    with cube("scores"):
        z = dot(q, x, over=dim)
    with vector("weights", split=head):
        p = z / (1 + max(abs(z), over=token))
    with cube("mix"):
        y = dot(p, x, over=token)

@kernel(tasks=(sequence, share))
def number(x: io[sequence, token, dim], y: Out[io[sequence, token, dim]]):
    divide(token, among=share)
    for _ in blocks(token):
        with vector("add"):
            y = x + position(share)

schedule(mix_first, ascend)
schedule(mix_first, cuda)
schedule(number, ascend)
schedule(number, cuda)

@operator
def both(q: io[sequence, head, dim], x: io[sequence, token, dim], first: integer(), shares: size[share],
         cu: Starts[token], layout: layouts("padded", "packed") = "packed"):
    y = mix_first(q, x, first)
    numbered = number(x)
    return y, numbered
"""
LENGTHS = [50, 0, 2, 23, 11]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build(tmp_path_factory.mktemp("limits"), SPEC, "limits")


def call(device="cpu"):
    torch.manual_seed(0)
    tensors = torch.randn(len(LENGTHS), 5, 24, device=device), torch.randn(sum(LENGTHS), 24, device=device)
    return *tensors, 3, 3, torch.tensor([0, *LENGTHS], device=device).cumsum(0)


def test_what_they_mean(built):
    q, x, *_ = arguments = call()
    mixed, numbered = [], []
    for query, rows in zip(q.double(), x.double().split(LENGTHS), strict=True):
        z = query @ rows[3:23].T
        mixed.append(z / (1 + torch.nn.functional.pad(z.abs(), (0, 1)).amax(1, True)) @ rows[3:23])
        numbered.append(rows + torch.arange(len(rows))[:, None] // max(-(-len(rows) // 3), 1))
    expected = torch.stack(mixed), torch.cat(numbered)
    torch.testing.assert_close(cubeloom.evaluate(built.source.folder).both(*arguments), expected, check_dtype=False)


@targets(("1.2.0", 2))
def test_compiled(built, target):
    with running_on(target, built.module("limits"), "f32") as device:
        pair = built.package.both, cubeloom.evaluate(built.source.folder).both
        assert_close(*(dict(zip("ab", each(*call(device)), strict=True)) for each in pair))


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("limit(token, 20)", "limit(dim, 20)", "a declared dynamic axis"),
        ("limit(token, 20)", "limit(sequence, 20)", "nothing may walk it"),
        ("    limit(token, 20)\n", "", "must walk its blocks"),
        ("first, token)\n", "first, token)\n    limit(token, 9)\n", "before any window"),
        ("divide(token, among=share)", "divide(token, among=dim)", "of which a task takes one element"),
        ("divide(token, among=share)", "divide(dim, among=share)", "only an axis that the loop walks"),
        ("divide(token, among=share)", "window(token, 0, position(share))", "would overwrite"),
        ("schedule(number, cuda)", "schedule(number, cuda, typical={dim: 8})", "declared dynamic axes"),
    ],
)
def test_refused(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=message):
        build(tmp_path, replaced(SPEC, old, new), "limits")


WRITTEN_UNDER_A_LIMIT = """
batch = axis("batch_size", dynamic=True, typical=2)
token = axis("tokens", dynamic=True, at_most=4096, typical=64)

@kernel(tasks=batch)
def double_first(x: f32[batch, token], y: Out[f32[batch, token], 7.0]):
    limit(token, 16)
    WINDOW
    with vector("double"):
        y = 2 * x

@kernel(tasks=batch)
def add_first(y: f32[batch, token], total: Out[f32[batch]]):
    limit(token, 32)
    WINDOW
    with vector("add"):
        total = sum(y, over=token)

schedule(double_first, ascend)
schedule(double_first, cuda)
schedule(add_first, ascend)
schedule(add_first, cuda)

@operator
def twice(x: f32[batch, token]):
    y = double_first(x)
    total = add_first(y)
    return total
"""


@pytest.mark.parametrize("window, first", [("", 0), ("window(token, 3, token)", 3)])
@targets(("1.2.0", 2))
def test_what_lies_beyond_a_limit_is_filled_for_a_kernel_that_reads_further(tmp_path, window, first, target):
    built = build(tmp_path, WRITTEN_UNDER_A_LIMIT.replace("WINDOW", window), "beyond")
    with running_on(target, built.module("beyond"), "f32") as device:
        x = torch.randn(3, 50, device=device)
        torch.testing.assert_close(built.package.twice(x), 2 * x[:, first : first + 16].sum(1) + 16 * 7.0)
