"""Atlas A2 and A3: a cube and two vector cores, through triton-ascend and one of Huawei's back ends."""

from dataclasses import replace

from ..dtypes import I32
from ..tile import (
    Barrier,
    Block,
    Branch,
    Comment,
    Function,
    Loop,
    Over,
    Perform,
    Stage,
    Statement,
    Symbol,
    Type,
    expanded,
    ops,
    statements_in,
    updated_in,
)
from .target import Target, Workaround, as_pass

BARRIER_PERIOD = 4
ALL = "1.0.0 to 1.2.0"
FRONT_END = "triton-ascend 3.2.0"


def _stages(function: Function) -> list[Stage]:
    return [each for each in function.statements() if isinstance(each, Stage)]


def _is_pipeline(statement: Statement) -> bool:
    return isinstance(statement, Loop) and statement.over is Over.TICKS


def forbid_halving(function: Function) -> Function:
    if not any(stage.engine == "vector" for stage in _stages(function)):
        return function
    pointer = next(each for kind in ("result", "ring", "input") for each in function.of_kind(kind))
    (tasks,), (cores,) = function.of_kind("tasks"), function.of_kind("vector_cores")
    stores = Branch(cores.equals(1), [Perform(ops.forbid_halving(pointer, tasks))])
    return function.with_statements(lambda each: [stores, each] if _is_pipeline(each) else [each])


def barrier_when_idle(function: Function) -> Function:
    def rule(each: Statement) -> Block:
        if not (isinstance(each, Loop) and _is_pipeline(each)):
            return [each]
        remark = Comment("A core with no work is held back by nothing else, and a flag can count only to 15.")
        barrier = Branch((each.index % BARRIER_PERIOD).equals(BARRIER_PERIOD - 1), [Barrier()])
        return [replace(each, body=[*each.body, remark, barrier])]

    return function.with_statements(rule) if any(stage.may_idle for stage in _stages(function)) else function


def guard_pipeline(function: Function) -> Function:
    def rule(each: Statement) -> Block:
        if not (isinstance(each, Loop) and _is_pipeline(each)):
            return [each]
        remark = Comment("Always true. Without a branch here, back end 1.2.0 rebuilds the loop and drops its flags.")
        return [replace(each, body=[remark, Branch(function.of_kind("tasks")[0] > 0, each.body)])]

    return function.with_statements(rule)


def barrier_before_totals(function: Function) -> Function:
    def before_loop(each: Statement) -> Block:
        adds_up = isinstance(each, Loop) and each.over is Over.TILES and updated_in(each.body)
        return [Barrier("back end 1.0.0 may still be reading where the total starts"), each] if adds_up else [each]

    def rule(each: Statement) -> Block:
        on_vectors = isinstance(each, Stage) and each.engine == "vector"
        return expanded([each], before_loop) if on_vectors else [each]

    return function.with_statements(rule)


def loop_for_branch(function: Function) -> Function:
    """For a run-time branch that updates what the loop over tasks carries."""
    lasting = {symbol for each in function.body if not isinstance(each, Loop) for symbol in _assigned(each)}

    def rule(each: Statement) -> Block:
        if not isinstance(each, Branch) or each.condition.type.constant or each.otherwise:
            return [each]
        if lasting.isdisjoint(_assigned(each)):
            return [each]
        remark = Comment("A loop of one step or none. Under an `if`, back end 1.0.0 gives a held sum's room away.")
        return [remark, Loop(Over.CONDITION, Symbol("_", Type(I32)), ops.cast(each.condition, I32), each.body)]

    return function if _stages(function) else function.with_statements(rule)


def _assigned(statement: Statement) -> list[Symbol]:
    return [symbol for each in statements_in([statement]) for symbol in each.writes]


ASCEND = Target(
    name="ascend",
    title="Ascend",
    dialect="ascend",
    # With that much for a program's rings, a 24-core chip keeps all of them in a third of its L2.
    memories={"UB": 192 * 1024, "L1": 512 * 1024, "L0C": 128 * 1024, "rings": 64 * 2**20 // 24},
    capacity="vector_cores",
    has_engines=True,
    outstanding=15,
    has_slices=True,
    persistent=True,
    row_granule=16,
    workarounds=(
        as_pass(forbid_halving, ALL),
        as_pass(barrier_when_idle, ALL),
        as_pass(guard_pipeline, "1.2.0"),
        as_pass(barrier_before_totals, "1.0.0"),
        as_pass(loop_for_branch, "1.0.0"),
        Workaround("clamp_gathers", ALL),
        Workaround("barrier_before_rows", ALL),
        Workaround("scatter_by_row", ALL),
        Workaround("mask_in_f32", ALL),
        Workaround("index_in_f32", ALL),
        Workaround("negate_by_multiplying", ALL),
        Workaround("transpose_scans", ALL),
        Workaround("keep_rounding", "1.0.0"),
        Workaround("halve_atomics", "1.1.0, 1.2.0"),
        Workaround("spare_slot", ALL),
        Workaround("shift_list_on_chip", ALL),
        Workaround("branch_on_link", "1.0.0, 1.1.0"),
        Workaround("two_element_vectors", "1.1.0"),
        Workaround("scalars_as_vectors", ALL),
        Workaround("mask_short_products", ALL),
        Workaround("one_tile_at_least", ALL),
        Workaround("row_for_each_tile", ALL),
        Workaround("distinct_fills", ALL),
        Workaround("start_without_branch", ALL),
        Workaround("single_buffer_sums", "1.1.0, 1.2.0"),
        Workaround("reshape_before_slices", ALL),
        Workaround("read_overlap_again", ALL),
        Workaround("select_addresses", FRONT_END),
        Workaround("pick_by_address", FRONT_END),
        Workaround("fresh_loop_index", FRONT_END),
        Workaround("keep_freed_pages", FRONT_END),
        Workaround("retry_layouts", "1.0.0"),
        Workaround("own_flags_only", ALL),
        Workaround("state_multibuffering", "1.2.0"),
    ),
)
