"""Where a kernel's work ends: windows, the rows after the last sequence, empty loops, huge terms and large integers."""

import ast
import math

import pytest
import torch
from calls import running_on, targets
from helpers import build, replaced, write_family

from cubeloom.codegen.emit import digest
from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.project import read_source

SPEC = """
sequence = axis("batch_size", dynamic=True, typical=2)
token = axis("tokens", ragged=sequence, at_most=4096, typical=32)
row = axis("rows", dynamic=True, typical=8)
key = axis("keys", dynamic=True, at_most=4096, typical=64)
dim = axis("width", at_most=32, typical=16)
out = axis("outputs", at_most=32, typical=16)
pair = axis("pair_size", one_of=(2,))
paired = parts(head=1, rest=dim * pair)
io, whole = dtype(f16, bf16), dtype(i32, i64)
Rows, Long, Tokens = f32[row, dim], f32[row, key], io[sequence, token, dim]


@kernel(tasks=(row, blocks(key)))
def prefix(x: Long, n: i64, doubled: Out[Long], floored: Out[Long, -inf]):
    window(key, 0, n)
    with vector("copy"):
        doubled, floored = 2 * x, x


@kernel(tasks=(row, blocks(key)))
def add_one(x: Long, y: Out[Long]):
    with vector("add"):
        y = x + 1


@kernel(tasks=(sequence, blocks(token)))
def count(x: Tokens, total: Sum[f32[sequence, dim]]):
    with vector("add"):
        total += sum(x + 1, over=token)


@kernel(tasks=(sequence, blocks(token)))
def project(x: Tokens, w: io[sequence, dim, out], y: Out[io[sequence, token, out]]):
    with cube("product"):
        y = dot(x, w, over=dim)


@kernel(tasks=sequence)
def outer(x: Tokens, dy: io[sequence, token, out], dw: Out[io[sequence, dim, out]]):
    total = carry(0.0, dim, out)
    for _ in blocks(token):
        with cube("product"):
            part = dot(x, dy, over=token)
        with vector("add", split=dim):
            total += part
    with vector("finish", split=dim):
        dw = total


@kernel(tasks=blocks(row))
def peak(q: io[row, dim], k: io[key, dim], mass: Out[f32[row]]):
    top, total = carry(-inf, row), carry(0.0, row)
    for _ in blocks(key):
        with cube("scores"):
            z = dot(q, k, over=dim)
        with vector("weights", split=row):
            higher = maximum(top, max(z, over=key))
            top, total = higher, total * exp(top - higher) + sum(exp(z - higher), over=key)
    with vector("finish", split=row):
        mass = total


@kernel(tasks=row)
def sums(x: Rows, before: Out[Rows], after: Out[Rows]):
    with vector("sums"):
        before, after = cumsum(x, over=dim, exclusive=True), cumsum(x, over=dim, reverse=True, exclusive=True)


@kernel(tasks=row)
def compare(a: whole[row, dim], b: whole[row, dim], equal: Out[Rows], less: Out[Rows], gap: Out[Rows]):
    with vector("compare"):
        equal, less, gap = where(a == b, 1.0, 0.0), where(a + 1 < b, 1.0, 0.0), b - a


@kernel(tasks=row)
def turn(x: f32[row, paired], w: f32[dim], y: Out[f32[row, paired]]):
    with vector("scale"):
        y.head, y.rest = x.head, x.rest * w


@operator
def windowed(x: Long, n: integer(0, 4096)):
    doubled, floored = prefix(x, n)
    y = add_one(doubled)
    z = add_one(floored)
    return y, z


@operator
def counted(x: Tokens, bounds: Starts[token] = None):
    total = count(x)
    return total


@operator
def experts(x: Tokens, w: io[sequence, dim, out], bounds: Starts[token] = None):
    y = project(x, w)
    return y


@backward(experts)
def gradients(dy: Grad[y]):
    dw = outer(x, dy)
    return {w: dw}


@operator
def normaliser(q: io[row, dim], k: io[key, dim]):
    mass = peak(q, k)
    return mass


@operator
def exclusive(x: Rows):
    before, after = sums(x)
    return before, after


@operator
def compared(a: whole[row, dim], b: whole[row, dim]):
    equal, less, gap = compare(a, b)
    return equal, less, gap


@operator
def turned(x: f32[row, paired], w: f32[dim]):
    y = turn(x, w)
    return y
"""
BLOCKS = {"prefix": "key", "add_one": "key", "count": "token", "project": "token", "outer": "token", "peak": "key"}
for name in (*BLOCKS, "sums", "compare", "turn"):
    block = f", block={{{BLOCKS[name]}: 16}}" if name in BLOCKS else ""
    SPEC += f"schedule({name}, ascend{block})\nschedule({name}, cuda{block})\n"
everywhere = targets(("1.2.0", 2))


@pytest.fixture(scope="module")
def subject(tmp_path_factory):
    return build(tmp_path_factory.mktemp("edges"), SPEC, "edges")


@pytest.fixture
def edges(subject):
    return subject.module("edges")


@pytest.fixture
def device(target, edges):
    with running_on(target, edges, "f16") as place:
        yield place


@everywhere
def test_what_lies_outside_a_window_is_filled(edges, device):
    y, floored = edges.windowed(torch.ones(2, 40, device=device), 4)
    assert y.tolist() == [[3] * 4 + [1] * 36] * 2 and floored.tolist() == [[2] * 4 + [-math.inf] * 36] * 2


@everywhere
def test_rows_after_the_last_sequence_are_in_no_sum(edges, device):
    x = torch.ones(1, 45, 16, dtype=torch.float16, device=device)
    x[:, 6:] = math.nan
    assert edges.counted(x, torch.tensor([0, 3, 3, 6], device=device))[:, 0].tolist() == [6, 0, 6]
    assert edges.counted(x, [0, 2, 6])[:, 0].tolist() == [4, 8]


@everywhere
def test_rows_after_the_last_sequence_are_zeros_and_have_no_gradient(edges, device):
    torch.manual_seed(0)
    x, dy, w = (torch.randint(-2, 3, shape).half().to(device) for shape in ((1, 64, 16), (1, 64, 16), (2, 16, 16)))
    y = edges.experts(x, w.requires_grad_(), torch.tensor([0, 20, 40], device=device))
    exact = torch.cat([x[0, :20] @ w[0], x[0, 20:40] @ w[1], 0 * x[0, 40:]])[None]
    assert torch.equal(y, exact) and torch.equal(*(torch.autograd.grad(each, w, dy)[0] for each in (y, exact)))


@everywhere
def test_a_loop_over_nothing_leaves_what_it_carries(edges, device):
    q = torch.zeros(5, 16, dtype=torch.float16, device=device)
    assert edges.normaliser(q, q[:0]).tolist() == [0] * 5 and edges.normaliser(q, q[:3]).tolist() == [3] * 5


@everywhere
@pytest.mark.parametrize("huge", [1e9, -math.inf, math.nan])
def test_an_exclusive_sum_leaves_out_its_own_term(edges, device, huge):
    x = torch.ones(2, 11, device=device)
    x[:, 3] = huge
    before, after = edges.exclusive(x)
    assert before[:, :4].tolist() == [[0, 1, 2, 3]] * 2 and after[:, 3:].tolist() == [[*range(7, -1, -1)]] * 2


@everywhere
@pytest.mark.parametrize("dtype, start", [(torch.int32, 2**24), (torch.int32, -(2**31)), (torch.int64, 2**60)])
def test_large_integers_compare_exactly(edges, device, dtype, start):
    a = torch.full((1, 4), start, dtype=dtype, device=device)
    found = edges.compared(a, a + torch.arange(4, dtype=dtype, device=device))
    assert [each[0].tolist() for each in found] == [[1, 0, 0, 0], [0, 0, 1, 1], [0, 1, 2, 3]]


@everywhere
def test_an_axis_of_one_size_needs_no_argument(edges, device):
    y = edges.turned(torch.ones(1, 7, device=device), torch.tensor([2.0, 3, 4], device=device))
    assert y.tolist() == [[1, 2, 2, 3, 3, 4, 4]]


@everywhere
def test_a_gradient_that_the_backward_leaves_out_raises(edges, device):
    x, w = (torch.ones(1, 16, 16, dtype=torch.float16, device=device, requires_grad=True) for _ in range(2))
    with pytest.raises(RuntimeError, match=r"x: requires a gradient.* edges/spec.py:\d+, or write `x: None`"):
        edges.experts(x, w).sum().backward()


def read(folder, spec):
    return read_source(write_family(folder, spec, "edges"))


def test_an_input_may_be_said_to_have_no_gradient(tmp_path):
    family = read(tmp_path, replaced(SPEC, "{w: dw}", "{w: dw, x: None}")).family
    assert not any(operator.omitted for operator in family.operators)


@pytest.mark.parametrize("statement", ["x += 1.0\n        y = x", "y = x + 1\n        x = x * 2"])
def test_an_input_cannot_be_changed(tmp_path, statement):
    spec = replaced(SPEC, "y = x + 1", statement)
    with pytest.raises(SpecError, match="`x` is an input, and a kernel cannot change the caller's tensor") as caught:
        read(tmp_path, spec)
    assert spec.splitlines()[caught.value.where.line - 1].strip().startswith("x ")


def digests(source):
    return {plan.kernel.name: digest(plan, {}) for plan in source.plans_for("ascend")}


def test_a_digest_covers_the_operator_but_not_the_place_in_the_file(tmp_path):
    before = digests(read(tmp_path, SPEC))
    assert digests(read(tmp_path, "# moves every line\n" + SPEC)) == before
    after = digests(read(tmp_path, replaced(SPEC, "add_one(doubled)", "add_one(x)")))
    assert {name for name in before if before[name] != after[name]} == {"prefix", "add_one"}


def test_a_digest_covers_the_helpers_that_a_kernel_calls(tmp_path, monkeypatch):
    from cubeloom.codegen.emit import digests as module

    before = digests(read(tmp_path, SPEC))
    monkeypatch.setitem(module._helpers(), "shifted", ast.parse("something_else"))
    after = digests(read(tmp_path, SPEC))
    assert {name for name in before if before[name] != after[name]} == {"sums"}


@pytest.mark.parametrize("step", ["a{0} * x + x", "exp(a{0})", "where(x > 0, a{0}, x)", "x - sum(a{0}, over=dim)"])
def test_the_longest_chain_of_operations_generates(tmp_path, step):
    lines = ["a0 = x", *(f"a{n + 1} = {step.format(n)}" for n in range(120 if "where" in step else 190))]
    chain = "\n        ".join([*lines, f"before, after = a{len(lines) - 1}, x"])
    spec = replaced(
        SPEC, SPEC[SPEC.index("before, after = cumsum") : SPEC.index("\n\n\n@kernel(tasks=row)\ndef comp")], chain
    )
    assert callable(build(tmp_path, spec, "edges").module("edges").exclusive)
