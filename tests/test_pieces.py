"""Cut axes, running sums, whole tasks and turns, through operators that are not the delta rule."""

import re
from itertools import accumulate, pairwise

import pytest
import torch
from calls import assert_close, each_tensor, running_on, targets
from helpers import ROOT, build, replaced, write_family
from torch.nn.functional import pad

from cubeloom.codegen.errors import SpecError
from cubeloom.codegen.project import Project
from cubeloom.generated.assembler import mend

SPEC = (ROOT / "tests/specs/pieces/spec.py").read_text()
LENGTHS, ROWS, WIDTH = (45, 0, 20, 3), 20, 24
BOUNDS = [0, *accumulate(LENGTHS)]
SPANS = [[(at, min(at + ROWS, end)) for at in range(first, end, ROWS)] for first, end in pairwise(BOUNDS)]
PIECES = [slice(*span) for spans in SPANS for span in spans]

everywhere = targets(("1.2.0", 2))


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    return build(tmp_path_factory.mktemp("pieces"), SPEC, "pieces")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def rows_of(heads):
    return torch.randn(1, BOUNDS[-1], heads, WIDTH)


def call(subject, name, target, **arguments):
    with running_on(target, subject.module("pieces"), "f32") as device:
        given = each_tensor(lambda tensor: tensor.to(device), arguments | {"bounds": torch.tensor(BOUNDS)})
        returned = getattr(subject.package, name)(**given)
    return each_tensor(torch.Tensor.cpu, dict(enumerate(returned if isinstance(returned, tuple) else (returned,))))


def by_piece(function, *tensors):
    return torch.cat([function(*(tensor[0, piece].double() for tensor in tensors)) for piece in PIECES])[None]


@everywhere
def test_running_sums_restart_in_each_piece(pieces, target):
    x = rows_of(3)
    raised = x.clamp(min=-0.5)
    expected = {
        0: by_piece(lambda part: part.cumsum(0), raised),
        1: by_piece(lambda part: part.sum(0) - part.cumsum(0), raised),
    }
    assert_close(call(pieces, "running_sums", target, x=x, floor_at=-0.5, both=True), expected)
    plain = call(pieces, "running_sums", target, x=x)
    assert plain.pop(1) is None
    assert_close(plain, {0: by_piece(lambda part: part.cumsum(0), x)})


@everywhere
@pytest.mark.parametrize("group", [1, 3])
def test_pieces_are_numbered_in_order_and_missing_rows_are_zeros(pieces, target, group):
    x, keys, rate = rows_of(2 * group), rows_of(2), torch.randn(2 * group)
    wide = keys.repeat_interleave(group, 2)

    def turned(part, key):
        return torch.einsum("jhd,ihd,h->hij", part, key, rate.double().exp()) / WIDTH

    def mixed(part, key):
        return torch.einsum("hij,hjk,khd->ihd", turned(part, key), turned(part, key), part) / 2

    def square(part, key):
        return pad(turned(part, key), (0, ROWS - len(part)) * 2)[None]

    actual = call(pieces, "compared", target, x=x, keys=keys, rate=rate)
    assert actual.pop(2) == 1 / WIDTH
    assert_close(actual, {0: by_piece(square, x, wide), 1: by_piece(mixed, x, wide).unflatten(2, (2, -1)).sum(3)})


@everywhere
def test_tasks_take_turns_and_an_empty_sequence_keeps_its_state(pieces, target):
    x, start = rows_of(5), torch.randn(len(LENGTHS), 5, WIDTH, WIDTH)
    expected = start.double()
    for sequence, spans in enumerate(SPANS):
        for part in (x[0, first:end].double() for first, end in reversed(spans)):
            expected[sequence] = expected[sequence] / 2 + torch.einsum("thd,the->hde", part, part)
    assert_close(call(pieces, "absorbed", target, x=x, start=start), {0: expected})


@everywhere
def test_the_cube_adds_up_products(pieces, target):
    def blend(part):
        return sum((power + 1) * part[torch.arange(len(part)) >> power] for power in range(3))

    x = rows_of(1)
    assert_close(call(pieces, "blended", target, x=x, twice=True), {0: by_piece(lambda part: blend(blend(part)), x)})


def test_a_shortcut_looks_at_nothing_else(pieces):
    assert pieces.package.absorbed(x := torch.zeros(1), None, rows="many") is x


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": torch.zeros(2, 68, 2, 24)}, ValueError, "bounds: needs a batch of 1, but x"),
        ({"x": torch.zeros(1, 68, 3, 24)}, ValueError, "x: axis 2 is 3, and must be a multiple of heads = 2"),
        ({"x": torch.zeros(1, 68, 18, 24)}, ValueError, "x: group_size is 9, and must be from 1 to 8"),
        ({"bounds": torch.tensor([0, 70])}, ValueError, "bounds: must rise from 0 to tokens = 68"),
        ({"bounds": torch.tensor([0, 9, 5, 68])}, ValueError, "bounds: must rise"),
        ({"bounds": torch.tensor([0])}, ValueError, "bounds: expected shape"),
        ({"keys": torch.zeros(1, 68, 2, 24).half()}, TypeError, "keys: has dtype"),
    ],
)
def test_bad_arguments(pieces, change, error, message):
    arguments = {"x": rows_of(2), "keys": rows_of(2), "rate": torch.zeros(2), "bounds": torch.tensor(BOUNDS)}
    with pytest.raises(error, match=re.escape(message)):
        pieces.package.compared(**arguments | change)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("cut(token, row)", "cut(head, row)", "write `cut(a, b)`"),
        ("one_of=3", "one_of=3, dynamic=True", "`one_of` lists the sizes of a static axis"),
        ("(sequence, piece, head, group))", "(sequence, head, piece, group))", "walk `piece` one at a time"),
        ("(sequence, piece, head, group))", "(sequence, blocks(piece), head, group))", "walk `piece` one at a time"),
        (
            "(sequence, piece, head, group))",
            "(sequence, piece, head, group, blocks(row)))",
            "walks neither `token`, `row`",
        ),
        ("schedule(running, cuda)", "schedule(running, cuda, tile={row: 16})", "running sum cannot be tiled"),
        ("schedule(running, cuda)", "schedule(running, cuda, spread=dim)", "`spread` names a static axis"),
        ("rename(z, row=col, col=row)", "rename(z, row=col)", "this needs `row` and no `col`"),
        ("lead=auto, interleave=4", "lead=auto, interleave=3", "`interleave` is even"),
        ('vector("halve")', 'vector("halve", split=dim)', "`interleave` is even"),
        ('vector("finish", split=other)', 'vector("finish", split=dim)', "tasks can take turns only if"),
        (
            "schedule(blend, cuda, tile={power: each})",
            "schedule(blend, cuda, warps=4)",
            "tile any other axis by `each`",
        ),
        ("down if both else None", "down", "`down` has a value only under `if both:`"),
        ("if group > 1 else each_head", "if head > 1 else each_head", "is io[sequence, token, head, dim], and"),
        ("if twice else first", "if twice else None", "`y` has a value only under `if twice:`"),
        (
            "twice: bool = False, rows: size[row] = 20,",
            "twice: bool = False,",
            "no argument of `blended` gives `row` its size",
        ),
        ("running(x, floor_at, both)", "running(x, floor_at, False)", "the kernel does not write `down`"),
        ('"rows", at_most=64, typical=20', '"rows", one_of=(16, 32)', "the default is one of the sizes in `one_of`"),
        ("        return x\n", "        return rows\n", "write `if not a: return b`"),
        (
            '    with vector("turn"):\n        turned = rename(z, row=col, col=row) * exp(rate) / dim\n'
            "        pairs, weights = turned,",
            '        pairs = dot(x, rename(keys, row=col), over=dim)\n    with vector("turn"):\n'
            "        turned = z + 0.0\n        weights =",
            "the cube leaves out the missing rows",
        ),
    ],
)
def test_mistakes(tmp_path, old, new, message):
    write_family(tmp_path, replaced(SPEC, old, new), "pieces")
    with pytest.raises(SpecError, match=rf"spec.py:\d+:\d+: .*{re.escape(message)}"):
        Project(tmp_path / "specs", tmp_path / "generated").changes()


def test_descriptors_of_two_widths_at_one_address_are_built_from_halves():
    wide = "cvt.u64.u32 %rd1, %r1;\nadd.s64 %rd2, %rd1, 4611686293305294976;\nwgmma;\n"
    assert mend(wide) == wide
    mixed = mend(wide + "add.s64 %rd3, %rd1, -9223371899415822272;\nadd.s64 %rd5, %rd4, -9223371899415822272;\n")
    assert "add.s32 low, low, 128; mov.b64 %rd2, {low, 1073741888};" in mixed
    assert "add.s32 low, low, 64; mov.b64 %rd3, {low, 2147483680};" in mixed
    assert mixed.count("add.s64") == 1


def test_operand_that_a_loop_never_changes_is_kept_alive_past_it():
    product = "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r1,%r2}, {%r5,%r6,%r7,%r8}, %rd1, 0, 1, 1, 1;\n"
    load = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%r5, %r6, %r7, %r8}, [%r9];\n"
    changing = f"\n$L__BB0_1:\n{load}{product}@%p1 bra $L__BB0_1;\nret;\n"
    assert mend(changing) == changing
    after = mend(f"{load}$L__BB0_1:\n{product}@%p1 bra $L__BB0_1;\nret;\n").partition("bra $L__BB0_1;")[2]
    assert "@never st.shared.v4.b32 [depth], {%r5,%r6,%r7,%r8};" in after
