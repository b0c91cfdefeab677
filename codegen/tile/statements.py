"""Statements and functions, and the few ways in which passes go through them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from enum import Enum
from typing import Any, TypeVar

from .expressions import ONE, TRUE, ZERO, Expr, Symbol

S = TypeVar("S", bound="Statement")


@dataclass(frozen=True, eq=False)
class Statement:
    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    @property
    def reads(self) -> tuple[Expr, ...]:
        """Its own expressions, without those of its blocks."""
        return ()

    @property
    def writes(self) -> tuple[Symbol, ...]:
        return ()

    @property
    def blocks(self) -> tuple[list["Statement"], ...]:
        return ()

    def changed(self: S, expression: Callable[[Expr], Expr], block: Callable[["Block"], "Block"]) -> S:
        """With each of its expressions and blocks replaced. The symbols that it assigns count as expressions."""

        def change(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(change, value))
            return expression(value) if isinstance(value, Expr) else block(value) if isinstance(value, list) else value

        return replace(self, **{each.name: change(getattr(self, each.name)) for each in fields(self)})


Block = list[Statement]


@dataclass(frozen=True, eq=False)
class Assign(Statement):
    """All values are formed before the first is assigned."""

    targets: tuple[Symbol, ...]
    values: tuple[Expr, ...]
    note: str = ""

    @property
    def reads(self) -> tuple[Expr, ...]:
        return self.values

    @property
    def writes(self) -> tuple[Symbol, ...]:
        return self.targets


@dataclass(frozen=True, eq=False)
class Store(Statement):
    address: Expr
    value: Expr
    mask: Expr = TRUE
    atomic: bool = False  # an add
    note: str = ""

    @property
    def reads(self) -> tuple[Expr, ...]:
        return self.address, self.value, self.mask


@dataclass(frozen=True, eq=False)
class Perform(Statement):
    """A helper, for its effect."""

    call: Expr

    @property
    def reads(self) -> tuple[Expr, ...]:
        return (self.call,)


@dataclass(frozen=True, eq=False)
class Invoke(Statement):
    """One of the functions that were outlined from this one."""

    function: int
    arguments: tuple[Expr, ...]
    results: tuple[Symbol, ...] = ()  # a function that has any has no effect

    @property
    def reads(self) -> tuple[Expr, ...]:
        return self.arguments

    @property
    def writes(self) -> tuple[Symbol, ...]:
        return self.results


@dataclass(frozen=True, eq=False)
class Return(Statement):
    values: tuple[Expr, ...]

    @property
    def reads(self) -> tuple[Expr, ...]:
        return self.values


class Over(Enum):
    """What a loop runs over."""

    TASKS = "tasks"
    TICKS = "a pipeline's ticks"
    STEPS = "the steps of a kernel's loop"
    TILES = "the tiles of an axis"
    ELEMENTS = "single elements or rows"
    CONDITION = "one step or none"


@dataclass(frozen=True, eq=False)
class Loop(Statement):
    over: Over
    index: Symbol
    stop: Expr
    body: Block
    start: Expr = ZERO
    step: Expr = ONE
    stages: Expr | None = None  # how many steps' loads are under way at once

    @property
    def reads(self) -> tuple[Expr, ...]:
        return self.start, self.stop, self.step, *filter(None, [self.stages])

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Branch(Statement):
    condition: Expr
    body: Block
    otherwise: Block = field(default_factory=list)

    @property
    def reads(self) -> tuple[Expr, ...]:
        return (self.condition,)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.body, self.otherwise


@dataclass(frozen=True, eq=False)
class Stage(Statement):
    """One engine's work on one step of a pipeline, or all of a warp group's. What it assigns stays inside it."""

    name: str
    engine: str
    body: Block
    note: str = ""
    may_idle: bool = False  # in some steps it may neither load nor store
    prefetch: int = 0  # how many loads it starts ahead of the one that it waits for

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Together(Statement):
    """Stages that run at the same time, each on a group of warps."""

    body: Block
    warps: Expr  # of each but the last
    registers: Expr

    @property
    def reads(self) -> tuple[Expr, ...]:
        return self.warps, self.registers

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Run(Statement):
    """Statements that all of a kernel's runs have alike, but for their symbols. What they assign outlives them."""

    name: str
    body: Block
    note: str = ""

    @property
    def blocks(self) -> tuple[Block, ...]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Signal(Statement):
    sender: str  # an engine
    receiver: str
    flag: int
    note: str = ""


@dataclass(frozen=True, eq=False)
class Wait(Statement):
    sender: str
    receiver: str
    flag: int
    note: str = ""


@dataclass(frozen=True, eq=False)
class Barrier(Statement):
    """Among the pipes of a core, or the warps of a program."""

    note: str = ""


@dataclass(frozen=True, eq=False)
class Comment(Statement):
    text: str


@dataclass(frozen=True)
class Parameter:
    symbol: Symbol
    kind: str = ""  # such as "result", "ring" or "tasks". Names may change, so passes go by this.
    optional: bool = False  # a pointer that may be None
    specialised: bool = True  # the kernel may be compiled anew for values such as 1, or multiples of 16
    key: tuple[str, Any] = ("", None)  # what a launch passes for it


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    doc: str
    parameters: tuple[Parameter, ...]
    body: Block
    outlined: tuple["Function", ...] = ()

    def of_kind(self, kind: str) -> list[Symbol]:
        return [each.symbol for each in self.parameters if each.kind == kind and not each.optional]

    def statements(self) -> Iterator[Statement]:
        for function in (*self.outlined, self):
            yield from statements_in(function.body)

    def expressions(self) -> Iterator[Expr]:
        return (node for statement in self.statements() for read in statement.reads for node in read.walk())

    def with_statements(self, rule: Callable[[Statement], Sequence[Statement]]) -> "Function":
        """With each statement replaced by what a rule gives for it, the innermost first."""
        return replace(self, body=expanded(self.body, rule))

    def with_expressions(self, rule: Callable[[Expr], Expr]) -> "Function":
        """With a rule applied to each node of each expression, operands first."""

        def block(body: Block) -> Block:
            return [statement.changed(lambda each: each.rewritten(rule), block) for statement in body]

        return replace(self, body=block(self.body))


def statements_in(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for block in statement.blocks:
            yield from statements_in(block)


def expanded(body: Block, rule: Callable[[Statement], Sequence[Statement]]) -> Block:
    inner = (
        each.changed(lambda same: same, lambda block: expanded(block, rule)) if each.blocks else each for each in body
    )
    return [new for statement in inner for new in rule(statement)]


def defined_in(body: Sequence[Statement]) -> list[Symbol]:
    """In the order of their first assignment."""
    return list(dict.fromkeys(symbol for statement in statements_in(body) for symbol in statement.writes))


def free_in(body: Sequence[Statement]) -> list[Symbol]:
    """The symbols that some statements only read."""
    own = {*defined_in(body), *(each.index for each in statements_in(body) if isinstance(each, Loop))}
    return [symbol for symbol in read_in(body) if symbol not in own]


def read_in(body: Sequence[Statement]) -> dict[Symbol, None]:
    """In the order of their first reading."""
    return dict.fromkeys(symbol for each in statements_in(body) for read in each.reads for symbol in read.symbols())


def updated_in(body: Sequence[Statement]) -> set[Symbol]:
    """The symbols that some statements read before they assign them, and so carry over from outside."""
    seen: set[Symbol] = set()
    found: set[Symbol] = set()
    for statement in statements_in(body):
        found.update(symbol for read in statement.reads for symbol in read.symbols() if symbol not in seen)
        seen.update(statement.writes)
    return found & seen
