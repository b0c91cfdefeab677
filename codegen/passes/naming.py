"""Gives each symbol the name that it wishes for where Triton's scopes allow, and otherwise that name with a number.

Triton takes a name that is assigned in a loop or a branch, and also before it, for one variable. So a name is free
again only in the block of its last holder, once nothing reads that any more. A compile-time branch is no block of
its own.
"""

import keyword
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count

from ..tile import Apply, Block, Branch, Expr, Function, Loop, Statement, Symbol, ops, statements_in

_GLOBALS = {"tl", "al", "gl", "gluon", "triton", "range", "float", "mended"}
# They share a launch's keywords with the kernel's parameters.
_OPTIONS = {
    "grid",
    "debug",
    "stream",
    "multibuffer",
    "arch",
    "warmup",
    "num_warps",
    "num_stages",
    "num_ctas",
    "maxnreg",
}


def settle_names(function: Function) -> Function:
    calls = [node for node in function.expressions() if isinstance(node, Apply)]
    helpers = {
        ops.pick_name(node) if node.op is ops.pick else node.op.name
        for node in calls
        if node.op.home or node.op is ops.pick
    }
    reserved = _GLOBALS | _OPTIONS | helpers
    outlined = tuple(_settled(each, reserved) for each in function.outlined)
    return replace(_settled(function, reserved), outlined=outlined)


@dataclass
class _Names:
    reserved: set[str]
    last_use: dict[Symbol, int]  # by the number of the statement
    numbers: dict[Statement, int]
    given: dict[Symbol, Symbol] = field(default_factory=dict)
    indices: set[Symbol] = field(default_factory=set)

    def give(self, symbol: Symbol, at: int, own: dict[str, list[Symbol]], outer: set[str]) -> None:
        """`own` has the holders of names in the block at hand, and `outer` the names that it cannot have."""

        def is_free(name: str) -> bool:
            # Workaround `fresh_loop_index`: an index outlives its loop, undefined, so only another may have its name.
            return all(
                self.last_use[holder] <= at
                and not (holder.type.constant or symbol.type.constant)
                and (holder in self.indices) == (symbol in self.indices)
                for holder in own.get(name, ())
            )

        if symbol.name == "_":  # nothing reads it
            self.given[symbol] = symbol
            return
        if symbol not in self.given:
            name = next(
                each
                for each in _spellings(symbol.name)
                if each not in self.reserved and each not in outer and is_free(each)
            )
            self.given[symbol] = replace(symbol, name=name)
        if self.given[symbol].name not in outer:
            own.setdefault(self.given[symbol].name, []).append(symbol)

    def visit(self, body: Block, own: dict[str, list[Symbol]], outer: set[str]) -> None:
        for statement in body:
            at = self.numbers[statement]
            for symbol in statement.writes:
                self.give(symbol, at - (len(statement.writes) > 1), own, outer)
            if isinstance(statement, Branch):
                self._branch(statement, own, outer)
            elif isinstance(statement, Loop):
                self.indices.add(statement.index)
                self.give(statement.index, at, own, outer)
                self.visit(statement.body, {}, outer | own.keys())
            else:
                for block in statement.blocks:
                    self.visit(block, own, outer)

    def _branch(self, branch: Branch, own: dict[str, list[Symbol]], outer: set[str]) -> None:
        first, second = ([each for inner in statements_in(arm) for each in inner.writes] for arm in branch.blocks)
        for symbol in (each for each in first if each in second):  # its result, which must keep one type
            self.give(symbol, -1, own, outer)
        if branch.condition.type.constant:
            arms = [{name: list(holders) for name, holders in own.items()} for _ in branch.blocks]
            for block, arm in zip(branch.blocks, arms, strict=True):
                self.visit(block, arm, outer)
            for name, holders in (pair for arm in arms for pair in arm.items()):
                own[name] = list(dict.fromkeys([*own.get(name, ()), *holders]))
            return
        taken: dict[str, list[Symbol]] = {}  # a name that both arms assign would be a result too
        self.visit(branch.body, taken, outer | own.keys())
        self.visit(branch.otherwise, {}, outer | own.keys() | taken.keys())


def _spellings(wish: str) -> Iterator[str]:
    if not keyword.iskeyword(wish):
        yield wish
    yield from (f"{wish}_{number}" for number in count(2))


def _settled(function: Function, reserved: set[str]) -> Function:
    statements = list(statements_in(function.body))
    numbers, last_use = {each: number for number, each in enumerate(statements)}, dict[Symbol, int]()
    for statement in statements:
        mentioned = [*statement.writes, *(symbol for read in statement.reads for symbol in read.symbols())]
        last_use |= dict.fromkeys(mentioned, numbers[statement])
    for loop in (each for each in statements if isinstance(each, Loop)):
        last_use[loop.index] = numbers[loop] + len(list(statements_in(loop.body)))
    last_use = {each.symbol: len(statements) for each in function.parameters} | last_use
    names, own = _Names(reserved, last_use, numbers), dict[str, list[Symbol]]()
    for parameter in sorted(function.parameters, key=lambda each: each.kind != "tasks"):  # the simulator looks for it
        names.give(parameter.symbol, -1, own, set())
    names.visit(function.body, own, set())

    def renamed(node: Expr) -> Expr:
        return names.given[node] if isinstance(node, Symbol) else node

    parameters = tuple(replace(each, symbol=names.given[each.symbol]) for each in function.parameters)
    return replace(function.with_expressions(renamed), parameters=parameters)
