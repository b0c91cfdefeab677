"""Where lowering stands: in which block, with which part of each axis at hand, and what is known there.

A block joins its parent only when it is complete. So a statement added to an outer scope lands before the open inner
one, and placing each value in the outermost scope that has its inputs keeps it out of loops.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..graph import Axis, Condition, DType, Kernel, Stage, Store, Value
from ..graph.ops import Op
from ..schedule.plan import Plan, Unit
from ..tile import TRUE, Assign, Block, Branch, Comment, Expr, Operand, Statement, Symbol, Type, is_atom, lift, ops


@dataclass(eq=False)
class Scope:
    depth: int
    sealed: bool = False  # nothing is placed outside it
    body: Block = field(default_factory=list)
    facts: dict[tuple[str, Hashable], Expr] = field(default_factory=dict)  # such as ("start", axis)
    tiles: dict[Hashable, "Tile"] = field(default_factory=dict)  # what has been formed
    sources: dict[Value, Callable[["Context"], "Tile"]] = field(default_factory=dict)  # values that are given here
    sinks: dict[Store, Callable[["Context"], None]] = field(default_factory=dict)  # stores that go elsewhere first
    stage: Stage | None = None  # of its latest statement


@dataclass(frozen=True)
class Tile:
    """A value, as far as it is at hand."""

    expr: Expr
    axes: tuple[Axis, ...]  # in the order of its dimensions
    dtype: DType
    scope: Scope  # the outermost in which the expression is valid

    def becomes(self, expr: Expr) -> "Tile":
        return replace(self, expr=expr)

    @property
    def variable(self) -> Symbol:
        assert isinstance(self.expr, Symbol)
        return self.expr


@dataclass(frozen=True, eq=False)
class Lane:
    """The range of an axis that is at hand."""

    scope: Scope
    size: Expr
    index: Expr  # its positions in the tensor
    end: Expr  # the first position that the masks leave out
    start: tuple[Expr, ...] = ()  # terms that add up to its first position in the tensor
    local_start: tuple[Expr, ...] = ()  # and in the block
    local: Expr = TRUE  # its positions in the block
    steps: Expr = TRUE  # and from its own first
    mask: Expr = TRUE  # for loads and stores
    real: Expr = TRUE  # the same, for selects
    gate: Expr | None = None  # a single condition on which every load along the axis depends
    age: int = 0  # of a tap


@dataclass(frozen=True)
class Copy:
    """One of the parts of an axis for which the code is written out again."""

    lane: Lane | None  # None: the one that is at hand
    guard: Expr | None = None  # the compile-time condition under which it exists
    suffix: str = ""  # of the names in it


@dataclass(frozen=True)
class Usage:
    counts: Mapping[Value, int]
    narrow: frozenset[Value]  # what stays in its own type, for a product
    narrow_products: frozenset[Value]  # operands that are multiplied in that type


Rule = Callable[["Context", Value], Tile | None]


@dataclass(frozen=True)
class Context:
    plan: Plan
    unit: Unit
    rules: Mapping[Op, Sequence[Rule]]  # the first that gives a tile applies
    usage: Usage
    frame: tuple[Axis, ...]  # if any, the dimensions that every tile has, with size 1 for the axes that it lacks
    chain: tuple[Scope, ...]  # the open scopes, outermost first
    lanes: tuple[tuple[Axis, Lane], ...] = ()
    copies: Mapping[Axis, Sequence[Copy]] = field(default_factory=dict)
    copy: Copy = Copy(None)  # the one at hand
    loop: Scope | None = None  # of a fused kernel's loop
    span: Lane | None = None  # all of the axis that its residents are sliced along
    assumed: Condition = ()  # what the branch at hand knows of the switches
    postponed: frozenset[Value] = frozenset()  # needed only by stages whose turn has not come
    link: Axis | None = None  # in a branch that is for one link of a chain
    listed: bool = False  # and only if that link has a list

    @property
    def kernel(self) -> Kernel:
        return self.plan.kernel

    @property
    def root(self) -> Scope:
        return self.chain[0]

    @property
    def scope(self) -> Scope:
        return self.chain[-1]

    def needs(self, workaround: str) -> bool:
        return self.plan.target.needs(workaround)

    def nested(self, sealed: bool = False) -> "Context":
        return replace(self, chain=(*self.chain, Scope(len(self.chain), sealed)))

    def in_loop(self) -> "Context":
        """With its scope as that of the kernel's loop."""
        return replace(self, loop=self.scope)

    def back_in(self, scope: Scope) -> "Context":
        """As if the inner scopes had not begun."""
        lanes = tuple(pair for pair in self.lanes if pair[1].scope.depth <= scope.depth)
        return replace(self, chain=self.chain[: scope.depth + 1], lanes=lanes)

    def assuming(self, when: Condition) -> "Context":
        return replace(self, assumed=(*self.assumed, *when))

    def with_lane(self, axis: Axis, lane: Lane) -> "Context":
        return replace(self, lanes=(*self.lanes, (axis, lane)))

    def lane(self, axis: Axis) -> Lane:
        return next(lane for each, lane in reversed(self.lanes) if each == axis)

    def deepest(self, *scopes: Scope) -> Scope:
        """The outermost scope in which something may stand that needs all of these."""
        return max([self.root, *scopes, *(each for each in self.chain if each.sealed)], key=lambda each: each.depth)

    def scope_of_fact(self, kind: str, subject: Hashable = None) -> Scope | None:
        return next((scope for scope in reversed(self.chain) if (kind, subject) in scope.facts), None)

    def find(self, kind: str, subject: Hashable = None) -> Expr | None:
        return scope.facts[kind, subject] if (scope := self.scope_of_fact(kind, subject)) else None

    def fact(self, kind: str, subject: Hashable = None) -> Expr:
        if (found := self.find(kind, subject)) is None:
            raise LookupError(f"no {kind} of {subject} is known here")
        return found

    def variable(self, kind: str) -> Symbol:
        found = self.fact(kind)
        assert isinstance(found, Symbol)
        return found

    def state(self, kind: str, subject: Axis | None, value: Operand, name: str = "", constant: bool = False) -> Symbol:
        """Define a fact, by default as `row_start` for the start of `row`. It is dropped if nothing uses it."""
        symbol = self.define(name or (f"{subject.name}_{kind}" if subject else kind), value, constant=constant)
        self.scope.facts[kind, subject] = symbol
        return symbol

    def recall(self, key: Hashable) -> Tile | None:
        return next((scope.tiles[key] for scope in reversed(self.chain) if key in scope.tiles), None)

    def remember(self, key: Hashable, tile: Tile) -> Tile:
        self.deepest(tile.scope).tiles[key] = tile
        return tile

    def add(self, statement: Statement, scope: Scope | None = None, stage: Stage | None = None) -> None:
        """In a fused kernel, a comment says where each stage begins."""
        scope, guard = scope or self.scope, self.copy.guard
        if stage and stage != scope.stage and not guard and not self.plan.pipelined:
            scope.stage = stage
            scope.body.append(Comment(f"{stage.name} ({stage.where.brief})"))
        body = scope.body
        if guard:
            if not (body and isinstance(body[-1], Branch) and body[-1].condition == guard):
                body.append(Branch(guard, []))
            body = body[-1].blocks[0]
        body.append(statement)

    def symbol(self, name: str, kind: Type) -> Symbol:
        return Symbol(name + self.copy.suffix, kind)

    def define(
        self, name: str, value: Operand, scope: Scope | None = None, stage: Stage | None = None, constant: bool = False
    ) -> Symbol:
        expr = lift(value)
        symbol = self.symbol(name, replace(expr.type, constant=constant))
        self.add(Assign((symbol,), (expr,)), scope, stage)
        return symbol

    def assign(self, symbol: Symbol, value: Operand, stage: Stage | None = None) -> None:
        self.add(Assign((symbol,), (lift(value),)), stage=stage)

    def shared(self, name: str, terms: Sequence[Operand], scope: Scope) -> Expr:
        """One variable for a sum of scalars wherever it is needed, such as a pointer and a whole tile's offset."""
        if is_atom(total := ops.total(terms)):
            return total
        if not (known := self.recall(total)):
            scope = self.deepest(scope)
            known = self.remember(total, Tile(self.define(name, total, scope), (), total.type.dtype, scope))
        return known.expr

    def branch(self, condition: Expr, *actions: Callable[["Context"], None]) -> None:
        arms = [self.nested(sealed=True) for _ in actions]
        for action, arm in zip(actions, arms, strict=True):
            action(arm)
        self.add(Branch(condition, *(arm.scope.body for arm in arms)))

    def either(self, name: str, condition: Expr, *forms: Callable[["Context"], Tile]) -> Tile:
        """One of two tiles of the same shape, of which only that one is formed."""
        arms = [self.nested(sealed=True) for _ in forms]
        tiles = [form(arm) for form, arm in zip(forms, arms, strict=True)]
        symbol = self.symbol(name, tiles[0].expr.type.at_run_time)
        for tile, arm in zip(tiles, arms, strict=True):
            arm.assign(symbol, tile.expr)
        self.add(Branch(condition, *(arm.scope.body for arm in arms)))
        return Tile(symbol, tiles[0].axes, tiles[0].dtype, self.scope)
