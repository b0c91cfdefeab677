"""The spec's text and top-level names, and readers for its small syntactic forms."""

import ast
import copy
import keyword
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, TypeVar, cast

from ..errors import CubeloomError, Location, SpecError, suggest
from ..graph import BYTES, I8, UNIT, Axis, DType, Kernel, Walk

MAX_BYTES = 256 * 1024
MAX_NESTING = 60
MAX_FRAGMENTS = 4  # one within another
MAX_SIZE = 2**31 - 1
T = TypeVar("T")

# What the generated launch functions and wrappers call their own variables and helpers.
_UNRESERVED: dict[str, Any] = {"i8": I8}  # a spec may use these names for its own values
HOST_NAMES = {
    *("ascend_kernels", "bind", "cdiv", "cuda_kernels", "dense", "device", "device_of", "each", "float", "int"),
    *("launch", "len", "list", "math", "members", "min", "problem", "programs", "rank_rows", "rules", "size"),
    *("chunk", "split", "spread_out", "tasks", "teams", "teams_for", "token_chunks", "torch"),
}


@dataclass(frozen=True)
class Fragment:
    """A function that is read again, in place, wherever it is called."""

    definition: ast.FunctionDef
    siblings: dict[str, "Fragment"] = field(compare=False)  # of its file, if it is imported


@dataclass(frozen=True)
class KernelText:
    """A kernel's definition. One that is imported is read where it is first used, after the names that it needs."""

    definition: ast.FunctionDef
    siblings: dict[str, Any]
    read: Callable[[], Kernel]


@dataclass(frozen=True)
class TypeName:
    """A name for a parameter's type."""

    definition: ast.expr


_KINDS = {Axis: "an axis", DType: "a dtype", KernelText: "a declared kernel"}


class Syntax:
    def __init__(self, path: Path) -> None:
        self.file = str(path)
        try:
            raw = path.read_bytes()
        except OSError as error:
            raise CubeloomError(f"{path}: {error.strerror}") from None
        start = Location(self.file, 1, 1)
        if len(raw) > MAX_BYTES:
            raise SpecError(start, f"a spec may have {MAX_BYTES} bytes, and this one has {len(raw)}")
        try:
            text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
        except UnicodeDecodeError as error:
            raise SpecError(
                Location(self.file, raw.count(b"\n", 0, error.start) + 1, 1), "save the spec as UTF-8"
            ) from None
        self.lines = re.split(r"\r\n|\r|\n", text)
        try:
            self.tree = ast.parse("\n".join(self.lines))
        except SyntaxError as error:
            raise SpecError(self._location(error.lineno or 1, error.offset or 1), error.msg) from None
        except (ValueError, RecursionError, MemoryError):
            raise SpecError(start, "this is not a text that Python can parse") from None
        self._check_nesting()
        for node in ast.walk(self.tree):  # a fragment's nodes are read for other specs too
            node.source = self  # type: ignore[attr-defined]
        self.names: dict[str, Any] = {
            name: DType(name, (name,)) for name in BYTES if name not in ("bool", *_UNRESERVED)
        }
        self.names["inf"] = float("inf")
        self.derived_kernels: set[Kernel] = set()  # those of plain maths
        self.supplied: dict[str, Kernel] = {}  # the kernels that operators call and the spec does not write

    def _check_nesting(self) -> None:
        level: list[ast.AST] = [self.tree]
        for _ in range(MAX_NESTING):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
        for node in level:
            if hasattr(node, "lineno"):
                self.fail(node, f"this nests more than {MAX_NESTING} deep; give some parts a name")

    def _location(self, line: int, column: int) -> Location:
        return Location(self.file, line, column, self.lines[min(line, len(self.lines)) - 1].replace("\t", " "))

    def placed(self, node: T, where: Location) -> T:
        """Syntax that the spec does not have, with the place to which it is put down."""
        node.place = where  # type: ignore[attr-defined]
        return node

    def derived(self, lines: Sequence[tuple[str, Location]]) -> list[ast.stmt]:
        """Statements that the generator has written, each line for some place in the spec."""
        tree = ast.parse("\n".join(text for text, _ in lines))
        for node in (node for node in ast.walk(tree) if hasattr(node, "lineno")):
            self.placed(node, lines[node.lineno - 1][1])
        return tree.body

    def at(self, node: Any) -> Location:
        if place := getattr(node, "place", None):
            return cast(Location, place)
        source: Syntax = getattr(node, "source", self)
        before = source.lines[node.lineno - 1].encode()[: node.col_offset].decode()
        return source._location(node.lineno, len(before) + 1)

    def fail(self, node: ast.AST, problem: str) -> NoReturn:
        raise SpecError(self.at(node), problem)

    def identifier(self, node: ast.AST, name: str) -> str:
        """Names reach generated code, so they are plain."""
        if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,48}", name) or keyword.iskeyword(name):
            self.fail(
                node, f"{name!r} is not a usable name: take up to 49 ASCII letters, digits and `_`, a letter first"
            )
        return name

    def host_name(self, node: ast.AST, name: str) -> str:
        """A name that stands as it is in generated Python."""
        if name in HOST_NAMES:
            self.fail(node, f"the generated code has its own `{name}`: choose another name")
        return name

    def declare(self, node: ast.AST, name: str, meaning: Any) -> None:
        if self.identifier(node, name) in self.names:
            self.fail(node, f"`{name}` is already defined: choose another name")
        self.names[name] = meaning

    def name(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name):
            self.fail(node, "expected a name")
        return self.identifier(node, node.id)

    def lookup(self, node: ast.expr, kind: type[T]) -> T:
        found = self.names.get(node.id, _UNRESERVED.get(node.id)) if isinstance(node, ast.Name) else None
        if not isinstance(found, kind):
            known = [name for name, meaning in self.names.items() if isinstance(meaning, kind)]
            what = _KINDS.get(kind, f"a declared {kind.__name__.lower()}")
            self.fail(node, f"`{ast.unparse(node)}` is not {what}{suggest(ast.unparse(node), known)}")
        return found

    def kernel(self, node: ast.expr) -> Kernel:
        kernel = self.lookup(node, KernelText).read()
        if kernel in self.derived_kernels and not hasattr(node, "place"):
            self.fail(node, f"`{kernel.name}` is derived, and may change: start from the text of `cubeloom expand`")
        return kernel

    def literal(self, node: ast.expr, kind: type[T]) -> T:
        if not isinstance(node, ast.Constant) or type(node.value) is not kind:
            self.fail(node, f"expected a literal {kind.__name__}")
        return node.value  # type: ignore[return-value]

    def integer(self, node: ast.expr, least: int = 1, most: int = MAX_SIZE) -> int:
        match node:
            case ast.UnaryOp(ast.USub(), ast.Constant(int() as magnitude)):
                value: Any = -magnitude
            case _:
                value = node.value if isinstance(node, ast.Constant) else None
        if type(value) is not int or not least <= value <= most:
            self.fail(node, f"expected a whole number from {least} to {most}")
        return value

    def label(self, node: ast.expr) -> str:
        return self.identifier(node, self.literal(node, str))

    def entries(self, node: ast.expr) -> list[tuple[ast.expr, ast.expr]]:
        if not isinstance(node, ast.Dict) or None in node.keys:
            self.fail(node, "expected `{key: value, ...}`")
        entries = [(key, value) for key, value in zip(node.keys, node.values, strict=True) if key]
        for index, (key, _) in enumerate(entries):
            if any(ast.dump(key) == ast.dump(earlier) for earlier, _ in entries[:index]):
                self.fail(key, f"{ast.unparse(key)} is given twice")
        return entries

    def arguments(
        self, call: ast.expr, required: Sequence[str], optional: Sequence[str] = (), by_position: int = 0
    ) -> dict[str, ast.expr]:
        """Bind a call's arguments to names, as Python would. Options after the first `by_position` must be named."""
        assert isinstance(call, ast.Call)
        names, function, unnamed = [*required, *optional], callee(call), len(required) + by_position
        if len(call.args) > unnamed:
            form = ", ".join([*names[:unnamed], *(f"{name}=..." for name in names[unnamed:])])
            self.fail(call, f"too many arguments without a name: write `{function}({form})`")
        bound = dict(zip(names, call.args, strict=False))
        for given in call.keywords:
            if given.arg not in names:
                self.fail(given, f"`{function}` has no argument `{given.arg}`{suggest(given.arg or '', names)}")
            if given.arg in bound:
                self.fail(given, f"`{given.arg}` is given twice")
            bound[given.arg] = given.value
        for name in required:
            if name not in bound:
                self.fail(call, f"`{function}` needs its argument `{name}`")
        return bound

    def axes(self, nodes: Sequence[ast.expr], units: bool = False) -> tuple[Axis, ...]:
        """With `units`, `1` is a dimension of one element."""
        axes = tuple(UNIT if units and ast.unparse(node) == "1" else self.lookup(node, Axis) for node in nodes)
        for index, axis in enumerate(axes):
            if axis in axes[:index] and axis != UNIT:
                self.fail(nodes[index], f"the axis `{axis.name}` appears twice: give the second a `twin({axis.name})`")
        return axes

    def walks(self, node: ast.expr) -> list[Walk]:
        """`(token, blocks(head))`: the last axis moves fastest."""

        def inner(part: ast.expr, function: str) -> ast.expr:
            return self.arguments(part, ["axis"])["axis"] if callee(part) == function else part

        parts = [inner(part, "reversed") for part in items(node)]
        axes = self.axes([inner(part, "blocks") for part in parts])
        for axis, part in zip(axes, parts, strict=True):
            if axis.leader != axis:
                self.fail(part, f"`{axis.name}` spans the block of `{axis.leader.name}`, and cannot be walked itself")
        return [
            Walk(axis, callee(part) == "blocks", part is not written)
            for axis, part, written in zip(axes, parts, items(node), strict=True)
        ]

    def loop_over(self, loop: ast.For) -> ast.expr:
        if ast.unparse(loop.target) != "_":
            self.fail(loop.target, "a loop names nothing: write `for _ in ...`; `position(axis)` tells where it is")
        return loop.iter

    def fragment(self, function: ast.FunctionDef, siblings: dict[str, Fragment]) -> Fragment:
        if isinstance(decorator := function.decorator_list[0], ast.Call):
            self.fail(decorator, "`@fragment` takes no arguments")
        for annotation in filter(None, (argument.annotation for argument in self.parameters(function))):
            self.fail(annotation, "a fragment's parameters have no types: leave this out")
        return Fragment(function, siblings)

    @contextmanager
    def inside(self, siblings: Mapping[str, Any]) -> Iterator[None]:
        """What is imported sees the spec's names, but before them its own file's fragments."""
        outer, self.names = self.names, {**self.names, **siblings}
        try:
            yield
        finally:
            self.names = outer

    def parameters(self, function: ast.FunctionDef, defaults: bool = False) -> list[ast.arg]:
        given = function.args
        if given.posonlyargs or given.vararg or given.kwarg or ((given.defaults or given.kwonlyargs) and not defaults):
            self.fail(function, "only plain parameters are allowed here")
        if function.returns:
            self.fail(function.returns, "only an `@operator` of plain maths has a result type: leave this out")
        arguments = given.args + given.kwonlyargs
        for index, argument in enumerate(arguments):
            if self.identifier(argument, argument.arg) in (earlier.arg for earlier in arguments[:index]):
                self.fail(argument, f"the parameter `{argument.arg}` appears twice")
            if argument.arg in self.names:
                self.fail(argument, f"`{argument.arg}` is already defined at the top of the spec: choose another name")
        return arguments


def callee(node: ast.AST) -> str | None:
    return node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else None


def items(node: ast.expr) -> list[ast.expr]:
    return list(node.elts) if isinstance(node, ast.Tuple | ast.List) else [node]


def span_of(node: ast.stmt) -> range:
    """Its lines, counted from 0."""
    first = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
    return range(first - 1, node.end_lineno or node.lineno)


def split_doc(node: ast.Module | ast.FunctionDef) -> tuple[str, list[ast.stmt]]:
    doc = ast.get_docstring(node)
    return doc or "", node.body[doc is not None :]


def substituted(node: Any, given: dict[str, ast.expr]) -> Any:
    """A copy of some syntax, in which each name stands for what is given for it."""
    if isinstance(node, ast.Name):
        return given.get(node.id, node)
    if isinstance(node, list):
        return [substituted(each, given) for each in node]
    if isinstance(node, ast.AST):
        node = copy.copy(node)
        for name, child in ast.iter_fields(node):
            setattr(node, name, substituted(child, given))
    return node
