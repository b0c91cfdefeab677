"""The Tile IR's verifier, passes and printer, on functions of a few lines."""

import ast
import re
from dataclasses import replace

import pytest
from helpers import ROOT

from cubeloom.codegen.dtypes import BOOL, F32, I32
from cubeloom.codegen.emit.dialects import Printer
from cubeloom.codegen.emit.layout import WIDTH, laid_out
from cubeloom.codegen.emit.render import Imports
from cubeloom.codegen.errors import CubeloomError
from cubeloom.codegen.listing import listing
from cubeloom.codegen.passes import passes_for
from cubeloom.codegen.passes.dead_code import drop_dead_code
from cubeloom.codegen.passes.folding import drop_masks, fold_constants
from cubeloom.codegen.passes.naming import settle_names
from cubeloom.codegen.passes.outlining import outline_stages
from cubeloom.codegen.passes.prefetching import start_loads_early
from cubeloom.codegen.passes.sharing import share_runs
from cubeloom.codegen.project import read_source
from cubeloom.codegen.targets import TARGETS, ascend, cuda
from cubeloom.codegen.tile import (
    FALSE,
    NEG,
    TRUE,
    Assign,
    Branch,
    Function,
    Loop,
    Over,
    Parameter,
    Run,
    Signal,
    Stage,
    Store,
    Symbol,
    Type,
    Wait,
    lift,
    ops,
)
from cubeloom.codegen.tile.dump import dump
from cubeloom.codegen.tile.verify import InvalidIR, verify

out, n = Symbol("out", Type(F32, pointer=True)), Symbol("n", Type(I32))
cores, ON = Symbol("CORES", Type(I32, constant=True)), Symbol("ON", Type(BOOL, constant=True))
i, a, b = (Symbol(name, Type(I32)) for name in "iab")
x, y = (Symbol(name, Type(F32)) for name in "xy")
matrix = ops.zeros([16, 16], F32)


def kernel(*body):
    given = Parameter(out, "result"), Parameter(n, "tasks"), Parameter(cores, "vector_cores"), Parameter(ON)
    return Function("k", "", given, list(body))


def let(symbol, value):
    return Assign((symbol,), (lift(value),))


def printed(function, dialect="ascend"):
    verify(function)
    printer = Printer(dialect, function, Imports())
    return [printer.macro("print_function", each).split("\n")[1:] for each in (*function.outlined, function)]


def body(function, dialect="ascend"):
    return [line[4:] for line in printed(function, dialect)[-1][1:] if not line.strip().startswith("#")]


@pytest.mark.parametrize(
    "statements, message",
    [
        ([Store(out, x)], "`x` is read where it is not defined"),
        ([Branch(n > 0, [let(x, 1.0)]), Store(out, x)], "`x` is read where"),
        ([Loop(Over.STEPS, i, n, []), Store(out + i, lift(1.0))], "`i` is read where"),
        ([Store(n, lift(1.0))], "through a pointer"),
        ([Store(out, matrix)], "no more dimensions than its address"),
        ([Store(out, lift(1.0), n)], "a mask is a condition"),
        ([let(x, matrix)], "another rank"),
        ([let(Symbol("C", cores.type), n)], "from compile-time values"),
        ([let(x, ops.choose(n > 0, 1.0, 2.0))], "takes a compile-time condition"),
        ([let(Symbol("z", matrix.type), ops.dot(matrix, n))], "matrices, all of floats"),
        ([Branch(n, [])], "a single condition"),
        ([Signal("cube", "vector", 0), Wait("cube", "vector", 1)], "flag 0 is not both set and awaited"),
    ],
)
def test_the_verifier_finds(statements, message):
    with pytest.raises(InvalidIR, match=f"`k` after planting: .*{message}"):
        verify(kernel(*statements), "planting")


def test_a_compile_time_branch_is_no_scope():
    assert body(kernel(Branch(ON, [let(x, 1.0)]), Store(out, x))) == ["if ON:", "    x = 1.0", "tl.store(out, x)"]


def test_the_dump_has_types_and_without_notes_no_names():
    assert dump(kernel(let(a, n + 1))).splitlines()[-1] == "  a%4: i32 = add(n%1, 1)"
    assert dump(kernel(let(a, n)), False) == dump(kernel(let(b, n)), False) != dump(kernel(let(a, n + 1)), False)


def test_fold_constants():
    store = Store(out + (n * 1 + 0), ops.choose(TRUE, ops.load(out) * 1.0, 2.0))
    folded = fold_constants(kernel(Branch(ops.both(TRUE, TRUE), [store]), Branch(FALSE, [store])))
    assert body(folded) == ["tl.store(out + n, tl.load(out) * 1.0)"]


def test_drop_masks():
    dropped = drop_masks(kernel(Store(out, ops.load(out, mask=TRUE & TRUE, other=0.0), TRUE & (n > 0))))
    assert body(dropped) == ["tl.store(out, tl.load(out), mask=n > 0)"]


def test_drop_dead_code():
    loop = Loop(Over.STEPS, i, n, [let(x, x + 1.0), let(y, y + x)])
    pruned = drop_dead_code(kernel(let(x, 0.0), let(y, 0.0), loop, Branch(ON, [let(a, 1)], [Store(out, x)])))
    assert body(pruned) == ["x = 0.0", "for i in range(n):", "    x += 1.0", "if not ON:", "    tl.store(out, x)"]
    assert [each.symbol for each in pruned.parameters] == [out, n, ON]


def test_settle_names_reuses_a_name_only_once_it_is_dead():
    first, second, third, option = (Symbol(name, x.type) for name in ("x", "x", "x", "grid"))
    steps = let(first, 1.0), let(second, 2.0), let(third, first + second), let(option, third), Store(out, option)
    assert body(settle_names(kernel(*steps)))[:4] == ["x = 1.0", "x_2 = 2.0", "x = x + x_2", "grid_2 = x"]


def test_settle_names_lets_no_loop_seem_to_carry_a_name():
    inner, after = Symbol("x", x.type), Symbol("i", i.type)
    steps = let(x, 1.0), Loop(Over.STEPS, i, n, [let(inner, 2.0)]), let(after, 3)
    assert body(settle_names(kernel(*steps))) == ["x = 1.0", "for i in range(n):", "    x_2 = 2.0", "i_2 = 3"]


def test_start_loads_early():
    index, first, second, third = (
        Symbol(name, Type(kind, 1)) for name, kind in zip("ipqr", (I32, F32, F32, F32), strict=True)
    )
    steps = [let(index, ops.arange(0, 8)), let(first, ops.load(out + index)), Store(out + index + 8, first)]
    steps += [let(a, n * 2), let(second, ops.load(out + a + index)), Store(out + index + 16, second)]
    steps += [Loop(Over.TILES, i, n, [Store(out + i, lift(1.0))]), let(third, ops.load(out + index + 32))]

    def order(ahead):
        (stage,) = start_loads_early(kernel(Stage("copy", "vector", steps, prefetch=ahead))).body
        return "".join(
            each.targets[0].name if isinstance(each, Assign) else each.kind[0].upper() for each in stage.body
        )

    assert order(0) == "ipSaqSLr" and order(1) == order(8) == "ipaqSSLr"


def test_outline_stages():
    stage, whole = printed(outline_stages(kernel(let(a, n), Stage("write", "vector", [Store(out + a, lift(1.0))]))))
    assert stage == ["def _k_write(out, a):", "    tl.store(out + a, 1.0)"] and whole[-1] == "    _k_write(out, a)"


@pytest.mark.parametrize("results, functions", [(2, 1), (5, 2)])
def test_share_runs_if_that_is_shorter(results, functions):
    def stage(start):
        found = [Symbol(f"v{number}", a.type) for number in range(results)]
        run = Run("task", [let(each, start + number) for number, each in enumerate(found)])
        return run, Store(out + ops.total(found), lift(1.0))

    text = printed(share_runs(kernel(let(a, n), let(b, n * 2), *stage(a), *stage(b))))
    assert len(text) == functions and ("    v0, v1, v2, v3, v4 = _k_task(b)" in text[-1]) == (functions == 2)


def pipeline(*stage, may_idle=False):
    return kernel(Loop(Over.TICKS, i, n, [Stage("s", "vector", [*stage, Store(out, lift(1.0))], may_idle=may_idle)]))


def test_the_ascend_workarounds_that_are_passes():
    def after(rewrite, function):
        return body(outline_stages(rewrite(function)))

    assert after(ascend.forbid_halving, pipeline())[:2] == ["if CORES == 1:", "    forbid_halving(out, n)"]
    assert after(ascend.guard_pipeline, pipeline())[1:] == ["    if n > 0:", "        _k_s(out)"]
    assert after(ascend.barrier_when_idle, pipeline(may_idle=True))[2] == "    if i % 4 == 3:"
    assert len(after(ascend.barrier_when_idle, pipeline())) == 2
    total = pipeline(let(x, 0.0), Loop(Over.TILES, a, n, [let(x, x + 1.0)]))
    assert printed(outline_stages(ascend.barrier_before_totals(total)))[0][2].startswith("    tl.debug_barrier()")
    held = kernel(let(x, 0.0), Loop(Over.TASKS, i, n, [Branch(i > 0, [let(x, x + 1.0)])]))
    assert body(ascend.loop_for_branch(held))[2] == "    for _ in range(tl.cast(i > 0, tl.int32)):"


def test_the_cuda_workarounds_that_are_passes():
    product = cuda.three_pass_products(kernel(let(Symbol("z", matrix.type), ops.dot(matrix, matrix))))
    assert body(product, "cuda")[0].endswith('input_precision="tf32x3")')
    sliding = kernel(let(x, 0.0), let(y, 0.0), Loop(Over.STEPS, i, n, [Store(out, x), let(x, y), let(y, y + 1.0)]))
    assert body(cuda.add_zero_to_prefetch(sliding), "cuda")[4].startswith("    x = y + 0.0")


@pytest.mark.parametrize(
    "expression, text",
    [(n - (n - 1), "n - (n - 1)"), (n * (n // 2), "n * (n // 2)"), (-(n + 1), "-(n + 1)"), (n * 2 + 1, "n * 2 + 1")],
)
def test_brackets_stand_only_where_they_matter(expression, text):
    assert body(kernel(let(a, expression))) == [f"a = {text}"]


@pytest.mark.parametrize(
    "line",
    [
        "total = " + " + ".join(f"f(x{number}, 'a, (b')" for number in range(30)) + "  # why",
        ", ".join(f"result_{number}" for number in range(30)) + " = f(x, y)",
        "if " + " and ".join(f"size_{number} > 1" for number in range(20)) + ":\n    pass",
    ],
)
def test_breaking_a_line_keeps_its_meaning(line):
    broken = laid_out(line)
    assert max(map(len, broken.split("\n"))) <= WIDTH and ast.dump(ast.parse(broken)) == ast.dump(ast.parse(line))


@pytest.mark.parametrize("target", TARGETS)
def test_a_kernel_can_be_listed_after_any_pass(target):
    source, names = read_source(ROOT / "tests/specs/slides"), [each.__name__ for each in passes_for(TARGETS[target])]
    texts = [listing(source, "pooled", target, after, "pool").split("\n", 1) for after in ("lower", *names)]
    assert [title for title, _ in texts] == [f"== pool on {target}, after {after}" for after in ("lower", *names)]
    assert len(texts[-1][1]) < len(texts[0][1])
    with pytest.raises(CubeloomError, match=f"no pass `fold`; in order, it has lower, {names[0]}"):
        listing(source, "pooled", target, "fold", None)
    with pytest.raises(CubeloomError, match="did you mean `pool`"):
        listing(source, "pooled", target, "", "pol")


def test_the_pass_in_the_docs():
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[1], names := {})
    assert body(names["drop_double_negations"](kernel(let(a, NEG(-n))))) == ["a = n"]


def test_the_docs_list_the_passes_in_order():
    table = (ROOT / "docs/architecture.md").read_text().partition("| Pass, in order")[2].partition("\n\n")[0]
    common = [each.__name__ for each in passes_for(replace(TARGETS["cuda"], workarounds=()))]
    assert re.findall(r"^\| `(\w+)`", table, re.MULTILINE) == common
