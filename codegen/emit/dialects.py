"""Prints the Tile IR: each statement by its macro in a dialect's template, and expressions by the tables here."""

from typing import Any

from ..dtypes import FULL_NAMES, DType
from ..tile import ADD, AND, LIST, ONE, TRUE, ZERO, Apply, Assign, Block, Const, Expr, Function, Loop, Symbol, ops
from .render import Imports, environment, literal

# How tightly each binds, as in Python.
_SIGNS = {
    "both": ("and", 2),
    **{name: (sign, 4) for name, sign in dict(lt="<", le="<=", gt=">", ge=">=", eq="==", ne="!=").items()},
    "or": ("|", 5),
    "and": ("&", 6),
    "add": ("+", 7),
    "sub": ("-", 7),
    **{name: (sign, 8) for name, sign in dict(mul="*", div="/", floordiv="//", mod="%").items()},
}
_PREFIXES = {"unless": ("not ", 3), "neg": ("-", 9), "not": ("~", 9)}
ATOM = 10
_EXTENSIONS = (ops.extract_slice, ops.insert_slice)


class Printer:
    """Of one kernel. A dialect's template has the macros that differ from `triton.j2`'s, or that only it has."""

    def __init__(self, dialect: str, kernel: Function, use: Imports) -> None:
        self.kernel, self.use = kernel, use
        self._macros = [environment().get_template(f"dialects/{name}.j2").module for name in (dialect, "triton")]
        self.language, self.decorator = self._own("language"), self._own("decorator")

    def _own(self, name: str) -> Any:
        return next(getattr(module, name) for module in self._macros if hasattr(module, name))

    def macro(self, name: str, *arguments: object) -> str:
        return str(self._own(name)(*arguments, self)).strip("\n")

    def block(self, body: Block) -> str:
        text = "\n".join(self.macro(f"print_{statement.kind}", statement) for statement in body)
        return "\n".join(f"    {line}" for line in text.split("\n"))

    def extension(self) -> str:
        return self.use("..primitives", "al")

    def options(self, **given: Expr) -> str:
        """Those that are not simply true."""
        return "".join(f", {name}={self(value)}" for name, value in given.items() if value != TRUE)

    def update(self, statement: Assign) -> str | None:
        """As in `+= y`, if it only adds to its variable."""
        match statement:
            case Assign((target,), (Apply(op, (first, second)),)) if first is target and op in (ADD, AND):
                return f"{_SIGNS[op.name][0]}= {self(second)}"
        return None

    def bounds(self, loop: Loop) -> str:
        given = [loop.start, loop.stop, loop.step][: 2 + (loop.step != ONE)]
        return self.list(given[1:] if given[0] == ZERO and len(given) == 2 and not loop.stages else given)

    def list(self, expressions: "list[Expr] | tuple[Expr, ...]") -> str:
        return ", ".join(map(self, expressions))

    def __call__(self, node: Expr, within: int = 0) -> str:
        text, binding = self._expression(node)
        return f"({text})" if binding < within else text

    def _expression(self, node: Expr) -> tuple[str, int]:
        match node:
            case Symbol(name):
                return name, ATOM
            case Const(DType(name)):
                return f"{self.language}.{FULL_NAMES.get(name, 'int1')}", ATOM
            case Const(value):
                return (text := literal(value)), 9 if text.startswith("-") else ATOM
            case Apply(op, (x, y)) if op.name in _SIGNS:
                sign, binding = _SIGNS[op.name]
                return f"{self(x, binding + (binding == 4))} {sign} {self(y, binding + 1)}", binding
            case Apply(op, (x,)) if op.name in _PREFIXES:
                sign, binding = _PREFIXES[op.name]
                return sign + self(x, binding + 1), binding
            case Apply(ops.choose, (test, x, y)):
                return f"{self(x, 1)} if {self(test, 1)} else {self(y)}", 0
        assert isinstance(node, Apply)
        return self._atom(node), ATOM

    def _atom(self, node: Apply) -> str:
        match node.op, node.args:
            case op, items if op is LIST:
                return f"[{self.list(items)}]"
            case ops.expand, (x, kept):
                return f"{self(x, ATOM)}[{', '.join(':' if each == TRUE else 'None' for each in kept.operands)}]"
            case ops.cast, (x, kind) if x.type.rank:  # a single number may be a compile-time one, with no methods
                return f"{self(x, ATOM)}.to({self(kind)})"
            case ops.reshape, (x, shape):
                return f"{self(x, ATOM)}.reshape({self(shape)})"
            case ops.element_type | ops.pointer_type, (pointer,):
                return f"{self(pointer)}.dtype" + ".element_ty" * (node.op is ops.element_type)
            case op, (x, *rest) if op.method:
                return f"{self(x, ATOM)}.{op.name}({self.list(rest)})"
            case ops.LOG2E, _:
                return self.use("..primitives", node.op.name)
        options = [self._nan_wins() if name == "propagate_nan" else f"{name}={self(x)}" for name, x in node.options]
        return f"{self._callee(node)}({', '.join([*map(self, node.args), *options])})"

    def _nan_wins(self) -> str:
        return self.use("", "triton.language", "tl") + ".PropagateNan.ALL"

    def _callee(self, node: Apply) -> str:
        if node.op is ops.pick:
            return ops.pick_name(node)
        if node.op.home:
            return self.use(f"..{node.op.home}", node.op.name)
        return f"{self.extension() if node.op in _EXTENSIONS else self.language}.{node.op.name}"
