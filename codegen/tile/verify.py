"""Checks that a function is well formed. It runs after lowering and after every pass."""

from collections.abc import Iterator

from . import ops
from .expressions import TRUE, Apply, Expr, Symbol
from .statements import Assign, Block, Branch, Function, Invoke, Loop, Run, Signal, Statement, Store, Wait

_PRODUCTS = ({(2, "float")}, {(2, "index")})


class InvalidIR(AssertionError):
    """A fault of the generator's, and never of a spec's."""


def verify(function: Function, after: str = "lowering") -> None:
    for each in (*function.outlined, function):
        for problem in _problems_in(each.body, {parameter.symbol for parameter in each.parameters}, function):
            raise InvalidIR(f"`{each.name}` after {after}: {problem}")
    signalled, awaited = (
        {(each.sender, each.receiver, each.flag) for each in function.statements() if isinstance(each, kind)}
        for kind in (Signal, Wait)
    )
    for _, _, flag in sorted(signalled ^ awaited):
        raise InvalidIR(f"`{function.name}` after {after}: flag {flag} is not both set and awaited")


def _problems_in(body: Block, visible: set[Symbol], kernel: Function) -> Iterator[str]:
    """`visible` gains what the block defines."""
    for statement in body:
        for node in (node for read in statement.reads for node in read.walk()):
            if isinstance(node, Symbol) and node not in visible:
                yield f"`{node.name}` is read where it is not defined"
            if isinstance(node, Apply):
                yield from _of_operation(node)
        yield from _of_statement(statement, visible, kernel)
        own = {statement.index} if isinstance(statement, Loop) else set()
        arms = [visible | own for _ in statement.blocks]
        for block, arm in zip(statement.blocks, arms, strict=True):
            yield from _problems_in(block, arm, kernel)
        if isinstance(statement, Branch):
            visible |= arms[0] | arms[1] if statement.condition.type.constant else arms[0] & arms[1]
        visible.update(statement.writes, arms[0] if isinstance(statement, Run) else ())


def _of_operation(node: Apply) -> Iterator[str]:
    types = [each.type for each in node.args]
    if node.op is ops.load:
        yield from _of_access(node.args[0], node.option("mask"))
    elif node.op is ops.dot and {(each.rank, each.dtype.kind) for each in types} not in _PRODUCTS:
        yield "a product takes matrices, all of floats or all of integers"
    elif node.op is ops.where and types[0].dtype.kind != "bool":
        yield "`where` takes a condition"
    elif node.op in (ops.choose, ops.both, ops.unless) and not types[0].constant:
        yield f"`{node.op.name}` takes a compile-time condition"
    elif node.op is ops.expand and not types[0].constant and node.args[1].operands.count(TRUE) != types[0].rank:
        yield "an expanded tile keeps each of its dimensions"


def _of_access(address: Expr, mask: Expr | None) -> Iterator[str]:
    if not address.type.pointer:
        yield "memory is reached through a pointer"
    if mask and (mask.type.dtype.kind != "bool" or mask.type.rank > address.type.rank):
        yield "a mask is a condition with no more dimensions than its address"


def _of_statement(statement: Statement, visible: set[Symbol], kernel: Function) -> Iterator[str]:
    match statement:
        case Assign(targets, values):
            for target, value in zip(targets, values, strict=True):
                if target.type.constant and (target in visible or not value.type.constant):
                    yield f"`{target.name}` is compile-time, so it is assigned once, from compile-time values"
                if (target.type.rank, target.type.pointer) != (value.type.rank, value.type.pointer):
                    yield f"`{target.name}` is assigned a value of another rank or kind"
        case Store(address, value, mask):
            yield from _of_access(address, mask)
            if value.type.rank > address.type.rank:
                yield "a stored tile has no more dimensions than its address"
        case Loop() if any(each.type.rank or each.type.dtype.kind != "index" for each in statement.reads):
            yield f"the bounds of `{statement.index.name}` are single integers"
        case Branch(condition) if condition.type.rank or condition.type.dtype.kind != "bool":
            yield "a branch tests a single condition"
        case Invoke(number, arguments):
            if [each.type for each in arguments] != [each.symbol.type for each in kernel.outlined[number].parameters]:
                yield f"`{kernel.outlined[number].name}` gets arguments of other types than its parameters"
