"""Says which thread of a warp group holds each element of a tile, as Gluon demands.

A product has the tensor cores' layout, and so has all that is formed from it. A tile that owes nothing to a product,
such as a position, a mask or a load, is formed once for each layout in which it is needed. Only where two products
meet in different shapes does a tile move between threads, and a little before a product's result goes to memory.
"""

from collections import defaultdict
from dataclasses import replace

from ..dtypes import F32
from ..tile import (
    FALSE,
    Apply,
    Assign,
    Block,
    Expr,
    Function,
    Loop,
    Stage,
    Statement,
    Store,
    Symbol,
    expanded,
    ops,
    statements_in,
    updated_in,
)

_STATED = (ops.arange, ops.zeros, ops.full, ops.take)  # they are told their layout
_REDUCTIONS = tuple(ops.REDUCTIONS.values())
_OWN_HELPERS = {ops.inside: ops.all_inside, ops.function("sigmoid"): ops.sigmoid}


def assign_layouts(function: Function) -> Function:
    return function.with_statements(lambda each: [_Group(each).laid_out() if isinstance(each, Stage) else each])


class _Group:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.named: dict[Expr, Symbol] = {}  # layouts, by their definitions
        self.products: dict[Expr, Expr] = {}  # the shapes of those that are the tensor cores'
        self.fixed: dict[Symbol, Expr] = {}  # the layouts of the tiles that are formed only once
        self.wanted: defaultdict[Symbol, dict[Expr, Symbol]] = defaultdict(dict)  # of the others, each copy
        self.wish = ""  # for the name of a new layout

    def laid_out(self) -> Stage:
        """Compile-time values go first, since layouts are made of them."""
        statements = list(statements_in(self.stage.body))
        constants = [each for each in statements if isinstance(each, Assign) and each.targets[0].type.constant]
        self._fix(statements)
        for symbol in (each for loop in statements if isinstance(loop, Loop) for each in updated_in(loop.body)):
            if symbol.type.rank and symbol not in self.fixed:
                self.fixed[symbol] = self._plain(symbol.type.rank)
        body = self._block(expanded(self.stage.body, lambda each: [] if each in constants else [each]))
        layouts = [Assign((symbol,), (layout,)) for layout, symbol in self.named.items()]
        return replace(self.stage, body=[*constants, *layouts, *body])

    def _fix(self, statements: list[Statement]) -> None:
        assigned = [pair for s in statements if isinstance(s, Assign) for pair in zip(s.targets, s.values, strict=True)]
        known = -1
        while known < (known := len(self.fixed)):  # a carried value has its layout from a later statement
            for symbol, value in (pair for pair in assigned if pair[0].type.rank and pair[0] not in self.fixed):
                self.wish = symbol.name
                if layout := self._natural(value):
                    self.fixed[symbol] = layout

    def _name(self, layout: Expr, name: str) -> Symbol:
        return self.named.setdefault(layout, Symbol(name.upper(), layout.type))

    def _plain(self, rank: int) -> Expr:
        return self._name(ops.plain_layout(rank, ops.num_warps()), "BY_ROWS" if rank > 1 else "IN_A_ROW")

    def _natural(self, node: Expr) -> Expr | None:
        """The layout that a tile has of itself, if any."""
        if not (isinstance(node, Apply) and node.type.rank):
            return self.fixed.get(node) if isinstance(node, Symbol) else None
        if node.op is ops.dot:
            assert (shape := node.option("shape"))
            layout = self._name(ops.product_layout(shape, ops.num_warps()), f"LIKE_{self.wish}")
            self.products[layout] = shape
            return layout
        if node.op in _REDUCTIONS:
            return (whole := self._natural(node.args[0])) and ops.slice_layout(node.operands[1], whole)
        if node.op in (ops.expand, ops.trans, ops.load, *_STATED):
            return None
        return next(filter(None, map(self._natural, node.args)), None)

    def _own(self, node: Expr) -> Expr:
        return self._natural(node) or self._plain(node.type.rank)

    def _block(self, body: Block) -> Block:
        """From the last statement to the first, so that every use of a tile is known at its definition."""
        done = [self._statement(statement) for statement in reversed(body)]
        return [statement for statements in reversed(done) for statement in statements]

    def _statement(self, statement: Statement) -> Block:
        match statement:
            case Assign(targets, values):
                if len(targets) == 1 and len(copies := self._copies(targets[0])) > 1 and _reduces(values[0]):
                    (layout, first), *others = copies
                    moved = (Assign((copy,), (ops.convert_layout(first, each),)) for each, copy in others if each)
                    return [Assign((first,), (self._form(values[0], layout),)), *moved]
                pairs = [
                    (copy, self._form(value, layout))
                    for target, value in zip(targets, values, strict=True)
                    for layout, copy in self._copies(target)
                ]
                if len(targets) == 1:
                    return [replace(statement, targets=(copy,), values=(value,)) for copy, value in pairs]
                return [Assign(tuple(dict(pairs)), tuple(dict(pairs).values()))] if pairs else []
            case Store(address, value, mask) if address.type.rank:
                layout = self._natural(value) or self._plain(address.type.rank)
                value = self._form(value, layout)
                if shape := self.products.get(layout):
                    wide = ops.memory_layout(shape, ops.num_warps(), value.type.dtype == F32)
                    value = ops.for_memory(value, layout := self._name(wide, "FOR_MEMORY"))
                return [
                    replace(statement, address=self._form(address, layout), value=value, mask=self._form(mask, layout))
                ]
        blocks = {id(block): self._block(block) for block in reversed(statement.blocks)}
        return [statement.changed(lambda each: self._form(each, None), lambda block: blocks[id(block)])]

    def _copies(self, symbol: Symbol) -> list[tuple[Expr | None, Symbol]]:
        if symbol in self.fixed or not symbol.type.rank:
            return [(self.fixed.get(symbol), symbol)]
        return list(self.wanted[symbol].items())

    def _form(self, node: Expr, layout: Expr | None) -> Expr:
        """An expression, in a layout if it is a tile."""
        if layout and (natural := self._natural(node)) and natural != layout:
            return ops.convert_layout(self._form(node, natural), layout)
        if isinstance(node, Symbol) and node.type.rank and node not in self.fixed:
            assert layout
            return self.wanted[node].setdefault(layout, replace(node))
        return self._applied(node, layout) if isinstance(node, Apply) else node

    def _applied(self, node: Apply, layout: Expr | None) -> Expr:
        match node.op, node.args:
            case ops.dot, (a, b, *total):
                start = self._form(total[0] if total else ops.zeros(node.options[0][1], F32), layout)
                if ops.is_op(start, ops.add_product):
                    return ops.add_products(*start.operands[:2], _in_ring(a), _in_ring(b), start.operands[2])
                return ops.add_product(_in_ring(a), _in_ring(b), start)
            case ops.put, (place, value):
                return ops.put(place, self._form(value, self._own(value)))
            case ops.copy, (place, address):
                mask, layout = node.option("mask"), self._plain(2)
                return ops.copy(place, self._form(address, layout), mask=mask and self._form(mask, layout))
            case ops.expand, (x, kept) if layout:
                return ops.expand(self._form(x, ops.slice_layout(kept.operands.index(FALSE), layout)), kept)
            case ops.trans, (x,) if layout:
                return ops.convert_layout(ops.permute(self._form(x, self._own(x)), [1, 0]), layout)
            case ops.broadcast_to, (x, shape) if layout:
                return ops.spread_to(self._form(x, layout), shape, layout)
            case op, (x,) if op in _REDUCTIONS:
                whole = self._own(x)
                reduced = op(self._form(x, whole), **dict(node.options))
                moves = node.type.rank and layout != ops.slice_layout(node.operands[1], whole)
                return ops.convert_layout(reduced, layout) if moves and layout else reduced
            case ops.take, (place,) if layout:
                return ops.take(place, layout)
        args = [self._form(each, layout) for each in node.args]
        options = {name: self._form(each, layout) for name, each in node.options}
        stated = {"layout": layout} if node.op in _STATED and node.type.rank else {}
        return _OWN_HELPERS.get(node.op, node.op)(*args, **options, **stated)


def _reduces(node: Expr) -> bool:
    """Whether it costs more to form again than to move."""
    return any(isinstance(each, Apply) and each.op in _REDUCTIONS for each in node.walk())


def _in_ring(operand: Expr) -> Expr:
    return ops.permute(operand.operands[0], [1, 0]) if ops.is_op(operand, ops.trans) else operand
