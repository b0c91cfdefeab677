"""A function as `cubeloom explain --ir` shows it: every operation by name, and every symbol numbered and typed."""

from collections.abc import Iterator
from dataclasses import fields

from ..dtypes import DType
from .expressions import Apply, Const, Expr, Symbol, Type
from .statements import Assign, Block, Branch, Comment, Function, Invoke, Loop, Statement


def dump(function: Function, notes: bool = True) -> str:
    """Without `notes`, it has no name, comment or place in a spec, so that equal programs give equal texts."""
    return "\n".join(line for each in (*function.outlined, function) for line in _Dump(function, notes).function(each))


def _type(kind: Type) -> str:
    return f"{'const ' * kind.constant}{'*' * kind.pointer}{kind.dtype.name}{f'[{kind.rank}d]' * bool(kind.rank)}"


class _Dump:
    def __init__(self, kernel: Function, notes: bool) -> None:
        self.kernel, self.notes = kernel, notes
        self.numbers: dict[Symbol, int] = {}

    def function(self, function: Function) -> Iterator[str]:
        yield f"function {function.name * self.notes}"
        yield from (f"  parameter {self.typed(each.symbol)}" for each in function.parameters)
        yield from self.block(function.body, "  ")

    def typed(self, symbol: Symbol) -> str:
        return f"{self.expression(symbol)}: {_type(symbol.type)}"

    def expression(self, node: Expr) -> str:
        if isinstance(node, Symbol):
            return f"{node.name * self.notes}%{self.numbers.setdefault(node, len(self.numbers))}"
        if isinstance(node, Const):
            return node.value.name if isinstance(node.value, DType) else repr(node.value)
        assert isinstance(node, Apply)
        options = (f"{name}={self.expression(value)}" for name, value in node.options)
        return f"{node.op.name}({', '.join([*map(self.expression, node.args), *options])})"

    def block(self, body: Block, margin: str) -> Iterator[str]:
        for statement in (each for each in body if self.notes or not isinstance(each, Comment)):
            note = getattr(statement, "note", "") * self.notes
            yield margin + self.statement(statement) + f"  # {note}" * bool(note)
            for number, block in enumerate(statement.blocks):
                yield from [f"{margin}otherwise"] * bool(number and block)
                yield from self.block(block, margin + "  ")

    def statement(self, statement: Statement) -> str:
        operands = ", ".join(map(self.expression, statement.reads))
        match statement:
            case Assign(targets):
                return f"{', '.join(map(self.typed, targets))} = {operands}"
            case Comment(text):
                return f"# {text}"
            case Loop(over, index):
                return f"loop {self.expression(index)} over {over.name.lower()}({operands})"
            case Branch(condition):
                return f"branch{' at compile time' * condition.type.constant} {operands}"
            case Invoke(number, _, results):
                assigned = f"{', '.join(map(self.typed, results))} = " * bool(results)
                return f"{assigned}invoke {self.kernel.outlined[number].name if self.notes else number}({operands})"
        plain = ((each.name, getattr(statement, each.name)) for each in fields(statement) if each.name != "note")
        details = [f"{name}={value}" for name, value in plain if isinstance(value, str | int)]
        return f"{statement.kind} {', '.join(filter(None, [operands, *details]))}".rstrip()
