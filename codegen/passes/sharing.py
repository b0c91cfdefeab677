"""Each stage of a pipeline finds its task in the same way. This states that once, as a function."""

from dataclasses import replace

from ..tile import Block, Function, Invoke, Parameter, Return, Run, Statement, Symbol, defined_in, free_in, read_in
from .dead_code import drop_dead_code

LEAST_RESULTS = 5  # with fewer, a call is no shorter than what it stands for


def share_runs(function: Function) -> Function:
    runs = [each for each in function.statements() if isinstance(each, Run)]
    if not runs:
        return function
    needed = read_in(
        drop_dead_code(function).with_statements(lambda each: [] if isinstance(each, Run) else [each]).body
    )
    defined = {run: defined_in(run.body) for run in runs}
    kept = [at for at, alike in enumerate(zip(*defined.values(), strict=True)) if any(each in needed for each in alike)]
    if len(kept) < LEAST_RESULTS:
        return function.with_statements(lambda each: each.body if isinstance(each, Run) else [each])
    first, free = runs[0], free_in(runs[0].body)
    body = [*first.body, Return(tuple(defined[first][at] for at in kept))]
    shared = drop_dead_code(Function(f"_{function.name}_{first.name}", first.note, tuple(map(Parameter, free)), body))
    taken = sorted((free.index(each.symbol) for each in shared.parameters), key=lambda at: free[at].type.constant)

    def call(run: Statement) -> Block:
        if not isinstance(run, Run):
            return [run]
        given, own = free_in(run.body), defined_in(run.body)
        named = tuple(each if each in needed else Symbol("_", each.type) for each in map(own.__getitem__, kept))
        return [Invoke(len(function.outlined), tuple(given[at] for at in taken), named)]

    shared = replace(shared, parameters=tuple(Parameter(free[at]) for at in taken))
    # Only dead code reads the rest of what the runs have assigned.
    return replace(drop_dead_code(function.with_statements(call)), outlined=(*function.outlined, shared))
