"""Takes out what is already known, so that lowering need not treat a 0, a 1 or a full mask as a case of its own."""

from ..tile import (
    ADD,
    AND,
    FALSE,
    FLOORDIV,
    MUL,
    ONE,
    SUB,
    TRUE,
    ZERO,
    Apply,
    Block,
    Branch,
    Expr,
    Function,
    Statement,
    ops,
)


def fold_constants(function: Function) -> Function:
    """Of integers and switches. Arithmetic on floats stays as the spec has it."""

    def fold(node: Expr) -> Expr:
        match node:
            case Apply(op, (x, y)) if (op, y) in (
                (ADD, ZERO),
                (SUB, ZERO),
                (MUL, ONE),
                (FLOORDIV, ONE),
                (ops.both, TRUE),
            ):
                return x
            case Apply(op, (x, y)) if (op, x) in ((ADD, ZERO), (MUL, ONE), (ops.both, TRUE)):
                return y
            case Apply(ops.choose, (test, x, y)) if test in (TRUE, FALSE):
                return x if test == TRUE else y
        return node

    def choose(statement: Statement) -> Block:
        if isinstance(statement, Branch) and statement.condition in (TRUE, FALSE):
            return statement.body if statement.condition == TRUE else statement.otherwise
        return [statement]

    return function.with_expressions(fold).with_statements(choose)


def drop_masks(function: Function) -> Function:
    """Those that hold everywhere, as along an axis that its tiles always span exactly."""

    def drop(node: Expr) -> Expr:
        match node:
            case Apply(ops.expand, (x, _)) if x == TRUE:
                return TRUE
            case Apply(op, (x, y)) if op is AND and TRUE in (x, y):
                return y if x == TRUE else x
            case Apply(ops.load) if node.option("mask") == TRUE:
                return node.with_options(mask=None, other=None)
            case Apply(ops.copy) if node.option("mask") == TRUE:
                return node.with_options(mask=None)
            case Apply(ops.where, (test, x, y)) if (x, y) == (TRUE, FALSE):
                return test
        return node

    return function.with_expressions(drop)
