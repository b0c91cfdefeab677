"""Nested blocks of a kernel under construction, and where in them each axis stands.

A block joins its parent only when it closes. So a line added to an outer scope lands before the open inner one,
and placing every value in the outermost scope that has its inputs hoists it out of loops.
"""

import keyword
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from ..axes import Axis
from ..ir import DType, Stage
from .render import Line, Statement, When

ATOM, PRODUCT, SUM, LOOSE = range(4)  # how tightly an expression binds


@dataclass(eq=False)
class Scope:
    depth: int
    sealed: bool = False  # nothing is hoisted out of it
    body: list[Statement] = field(default_factory=list)
    names: set[str] = field(default_factory=set)
    values: set[str] = field(default_factory=set)  # those of its names that the spec has chosen
    known: dict[Hashable, "Code"] = field(default_factory=dict)
    lanes: dict[Axis, "Lane"] = field(default_factory=dict)
    points: set[Axis] = field(default_factory=set)  # axes whose variable, an int64, holds one position here
    stage: Stage | None = None  # of its latest line


@dataclass(eq=False)
class Lane:
    """The range of an axis that is at hand. The names are of variables that are defined if they are used."""

    scope: Scope
    size: str
    start: list[str]  # terms that add up to its first position in the tensor
    local_start: list[str]  # and in the block
    index: str
    local: str
    mask: str  # for loads and stores
    real: str  # the same, for selects
    end: str  # the first position that the masks leave out


@dataclass(frozen=True)
class Code:
    text: str
    axes: tuple[Axis, ...]  # in the order of the tile's dimensions
    dtype: DType
    scope: Scope  # the outermost in which the text is valid
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding <= binding else f"({self.text})"


class Scopes:
    def __init__(self, reserved: set[str]) -> None:
        self.root = Scope(0, names=set(reserved))
        self.chain = [self.root]  # those that are visible, outermost first
        self._open = [self.root]
        self.guard: str | None = None  # a compile-time condition on every new line. Triton gives it no scope.
        self.clashes: set[str] = set()  # names that a value had taken when the generator needed them

    @property
    def current(self) -> Scope:
        return self.chain[-1]

    @contextmanager
    def nested(self, sealed: bool = False) -> Iterator[Scope]:
        scope = Scope(len(self.chain), sealed)
        self.chain.append(scope)
        self._open.append(scope)
        yield scope
        self.chain.pop()
        self._open.pop()

    @contextmanager
    def branch(self) -> Iterator[list[Statement]]:
        """One arm of an `if`. Triton lets its names outlive it, so they stay taken."""
        with self.nested(sealed=True) as scope:
            yield scope.body
        self.current.names |= scope.names

    def if_else(self, condition: str, arms: Sequence[Callable[[], None]]) -> None:
        """Under a compile-time condition, which is in capitals, only one arm exists, and both may use a name."""
        scopes = []
        for arm in arms:
            with self.nested(sealed=True) as scope:
                arm()
            scopes.append(scope)
            self.current.names |= set() if condition.replace(" and ", "").isupper() else scope.names
        self.current.names |= scopes[0].names | scopes[1].names
        self.add(When(condition, scopes[0].body, scopes[1].body))

    def either(self, name: str, condition: str, first: Callable[[], Code], second: Callable[[], Code]) -> Code:
        """One of two tiles of the same shape, of which only that one is formed."""
        name, codes = self.fresh(name), []
        self.current.values.add(name)

        def arm(form: Callable[[], Code]) -> None:
            codes.append(form())
            self.add(f"{name} = {codes[-1].text}")

        self.if_else(condition, [partial(arm, first), partial(arm, second)])
        return Code(name, codes[0].axes, codes[0].dtype, self.current)

    @contextmanager
    def back_in(self, scope: Scope) -> Iterator[None]:
        """Continue in an outer scope, as if the inner ones had not begun."""
        chain, self.chain = self.chain, self.chain[: scope.depth + 1]
        yield
        self.chain = chain

    def deepest(self, *scopes: Scope) -> Scope:
        return max(
            [self.root, *scopes, *(scope for scope in self.chain if scope.sealed)], key=lambda scope: scope.depth
        )

    def lane(self, axis: Axis) -> Lane:
        return next(scope.lanes[axis] for scope in reversed(self.chain) if axis in scope.lanes)

    def point(self, axis: Axis) -> Scope | None:
        return next((scope for scope in self.chain if axis in scope.points), None)

    def recall(self, key: Hashable) -> Code | None:
        return next((scope.known[key] for scope in reversed(self.chain) if key in scope.known), None)

    def fresh(self, name: str, scope: Scope | None = None) -> str:
        """Triton treats a name assigned in two nested blocks as one variable, so no open scope may have it yet."""
        name += "_rest" * bool(self.guard)
        while keyword.iskeyword(name) or any(name in each.names for each in self._open):
            name += "_"
        (scope or self.current).names.add(name)
        return name

    def add(self, statement: Statement | str, scope: Scope | None = None, stage: Stage | None = None) -> None:
        scope = scope or self.current
        if stage and stage != scope.stage and not self.guard:
            scope.stage = stage
            scope.body.append(Line(f"# {stage.name} ({stage.where.brief})"))
        body = scope.body
        if self.guard:
            if not (body and isinstance(body[-1], When) and body[-1].condition == self.guard):
                body.append(When(self.guard, []))
            body = body[-1].blocks()[0]
        body.append(Line(statement) if isinstance(statement, str) else statement)

    def offer(self, name: str, text: str, constexpr: bool = False) -> str:
        """Define a name that later code may or may not use."""
        self.current.names.add(name)
        self.clashes.update(name for scope in self._open if name in scope.values)
        self.add(Line(f"{name}{': tl.constexpr' if constexpr else ''} = {text}", defines=name))
        return name
