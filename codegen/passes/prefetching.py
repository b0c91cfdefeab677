"""Starts a stage's loads before the work that precedes them.

Ascend's compiler gives a load the room of a tile that has just died, so the load waits for that tile's last use and the
next operation waits for the load. Loads that are under way together have room of their own, and wait only once.
"""

from collections import Counter
from dataclasses import replace
from itertools import groupby

from ..tile import Assign, Block, Expr, Function, Loop, Stage, Statement, Symbol, ops, statements_in


def start_loads_early(function: Function) -> Function:
    def rule(each: Statement) -> Block:
        if not (isinstance(each, Stage) and each.prefetch):
            return [each]
        writes = Counter(symbol for statement in statements_in(each.body) for symbol in statement.writes)
        return [replace(each, body=_block(each.body, each.prefetch, writes))]

    return function.with_statements(rule)


def _block(body: Block, ahead: int, writes: Counter[Symbol]) -> Block:
    """No load passes a loop, through which it would take room."""
    inner = [each.changed(lambda same: same, lambda block: _block(block, ahead, writes)) for each in body]
    runs = groupby(inner, lambda each: any(isinstance(part, Loop) for part in statements_in([each])))
    return [each for is_loop, run in runs for each in (run if is_loop else _run(list(run), ahead, writes))]


def _is_load(expression: Expr) -> bool:
    return ops.is_op(expression, ops.load) and expression.type.rank > 0


def _apart(statement: Statement, writes: Counter[Symbol]) -> Block:
    """A load that is widened at once, as a statement of its own."""
    match statement:
        case Assign((target,), (value,)) if ops.is_op(value, ops.cast) and _is_load(load := value.operands[0]):
            raw = Symbol(f"{target.name}_loaded", load.type)
            writes[raw] = 1
            return [Assign((raw,), (load,)), replace(statement, values=(ops.cast(raw, value.operands[1]),))]
    return [statement]


def _run(run: Block, ahead: int, writes: Counter[Symbol]) -> Block:
    """Each load, with what forms its address, takes the place of the load that is so many before it."""
    run = [each for statement in run for each in _apart(statement, writes)]
    makers = {symbol: each for each in run for part in statements_in([each]) for symbol in part.writes}

    def needed(statement: Statement) -> Block | None:
        """It and what it needs from this run, unless one of those cannot move or is a load too."""
        if not isinstance(statement, Assign) or any(writes[symbol] > 1 for symbol in statement.targets):
            return None
        found: Block = []
        for symbol in (symbol for read in statement.reads for symbol in read.symbols()):
            if writes[symbol] > 1 or (symbol in makers and any(map(_is_load, _nodes(makers[symbol])))):
                return None
            if (earlier := needed(makers[symbol]) if symbol in makers else []) is None:
                return None
            found += earlier
        return [*found, statement]

    loads = [each for each in run if isinstance(each, Assign) and _is_load(each.values[0]) and needed(each)]
    starting: dict[Statement, Block] = {}
    for number, load in enumerate(loads):
        starting.setdefault(loads[max(number - ahead, 0)], []).extend(needed(load) or ())
    return list(dict.fromkeys(each for statement in run for each in [*starting.get(statement, ()), statement]))


def _nodes(statement: Statement) -> list[Expr]:
    return [node for read in statement.reads for node in read.walk()]
