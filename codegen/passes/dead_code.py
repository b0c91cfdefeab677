"""Lowering defines whatever may be needed. This keeps what a store, a flag or a helper's effect depends on."""

from collections import defaultdict
from dataclasses import replace

from ..tile import Assign, Block, Branch, Comment, Function, Invoke, Loop, Stage, Statement, Symbol, ops


def drop_dead_code(function: Function) -> Function:
    """Parameters that nothing reads go too."""
    live = _live(function.body)

    def prune(statement: Statement) -> Block:
        if isinstance(statement, Assign):
            kept = [pair for pair in zip(statement.targets, statement.values, strict=True) if pair[0] in live]
            targets, values = (tuple(pair[side] for pair in kept) for side in (0, 1))
            return [replace(statement, targets=targets, values=values)] if kept else []  # type: ignore[arg-type]
        if isinstance(statement, Invoke) and statement.results and live.isdisjoint(statement.results):
            return []
        filled = [any(not isinstance(each, Comment) for each in block) for block in statement.blocks]
        if isinstance(statement, Branch) and filled != [True, True] and any(filled):
            negated = ops.unless(test) if (test := statement.condition).type.constant else test.equals(False)
            return [Branch(test, statement.body) if filled[0] else Branch(negated, statement.otherwise)]
        return [] if isinstance(statement, Loop | Branch | Stage) and not any(filled) else [statement]

    parameters = tuple(each for each in function.parameters if each.symbol in live)
    return replace(function.with_statements(prune), parameters=parameters)


def _live(body: Block) -> set[Symbol]:
    needs: defaultdict[Symbol | None, set[Symbol]] = defaultdict(set)  # under None, those of all effects

    def visit(block: Block, controls: set[Symbol]) -> None:
        for statement in block:
            if isinstance(statement, Assign):
                for target, value in zip(statement.targets, statement.values, strict=True):
                    needs[target] |= {*value.symbols(), *controls}
                continue
            read = {symbol for each in statement.reads for symbol in each.symbols()} | controls
            for inner in statement.blocks:
                visit(inner, read)
            for result in statement.writes or [None] * (not statement.blocks and not isinstance(statement, Comment)):
                needs[result] |= read

    visit(body, set())
    live, pending = set[Symbol](), list(needs[None])
    while pending:
        if (symbol := pending.pop()) not in live:
            live.add(symbol)
            pending += needs[symbol]
    return live
