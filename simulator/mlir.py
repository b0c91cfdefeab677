"""Reads the compiler's dump. In MLIR's generic form each op is one line, so no MLIR library is needed."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import unquote_to_bytes

DYNAMIC = -(2**63)  # in static_offsets, static_sizes and static_strides: "take the next operand"

_OP = re.compile(r'(?:(%\w+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_LOCATION = re.compile(r'"([^"]+)":(\d+):\d+')
_MEMREF = re.compile(
    r"memref<((?:[\d?]+x)*)(\w+)(?:, strided<\[(.*?)\](?:, offset: ([\d?]+))?>)?(?:, .*space<(\w+)>)?>"
)


@dataclass
class Block:
    arguments: list[str] = field(default_factory=list)
    types: list[str] = field(default_factory=list)  # of the arguments, as far as the first word
    ops: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    name: str
    results: list[str]
    operands: list[str]
    attributes: str = ""
    operand_types: list[str] = field(default_factory=list)
    result_types: list[str] = field(default_factory=list)
    locations: list[tuple[str, int]] = field(default_factory=list)  # innermost call first
    regions: list[Block] = field(default_factory=list)

    def walk(self) -> Iterator["Op"]:
        yield self
        for region in self.regions:
            for op in region.ops:
                yield from op.walk()

    def has(self, key: str) -> bool:
        """Whether a unit attribute is present, or a boolean one true."""
        return re.search(rf"\b{key}\b(?! = false)", self.attributes) is not None

    def enum(self, key: str, default: str = "") -> str:
        found = re.search(rf"\b{key} = #[\w.]+<(\w+)>", self.attributes)
        return found[1] if found else default

    def text(self, key: str) -> str:
        found = re.search(rf'\b{key} = "(.*?)"', self.attributes)
        return os.fsdecode(unquote_to_bytes(found[1].replace("%", "%25").replace("\\", "%"))) if found else ""

    def integer(self, key: str) -> int | None:
        found = re.search(rf"\b{key} = (-?\d+)", self.attributes)
        return int(found[1]) if found else None

    def integers(self, key: str) -> list[int]:
        found = re.search(rf"\b{key} = array<i\d+: ([^>]*)>", self.attributes)
        return [int(item) for item in found[1].split(",")] if found else []

    def groups(self) -> list[list[str]]:
        """The operands, split as `operandSegmentSizes` says."""
        remaining = iter(self.operands)
        return [[next(remaining) for _ in range(size)] for size in self.integers("operandSegmentSizes")]


@dataclass(frozen=True)
class MemRefType:
    """None stands for a size, stride or offset that is known only at run time."""

    shape: tuple[int | None, ...]
    element: str
    strides: tuple[int | None, ...] | None
    offset: int | None
    space: str


@cache
def memref_type(text: str) -> MemRefType:
    found = _MEMREF.fullmatch(text)
    if not found:
        raise ValueError(f"cannot read the type {text}")
    shape, element, strides, offset, space = found.groups()

    def number(item: str) -> int | None:
        return None if item.strip() == "?" else int(item)

    return MemRefType(
        shape=tuple(map(number, shape.split("x")[:-1])),
        element=element,
        strides=tuple(map(number, strides.split(","))) if strides else None,
        offset=number(offset or "0"),
        space=space or "gm",
    )


def read_functions(dump: str) -> dict[str, Op]:
    """The last copy of each function in a dump, by name. Lines outside functions are diagnostics."""
    functions = {}
    stack: list[Op] = []
    for raw in dump.splitlines():
        line = raw.strip()
        if not line or not (stack or line.startswith('"func.func"')):
            continue
        if line.startswith("^"):
            block = stack[-1].regions[-1]
            block.arguments, block.types = re.findall(r"(%\w+):", line), re.findall(r"%\w+: (\w+)", line)
        elif line == "}, {":
            stack[-1].regions.append(Block())
        elif line.startswith("})"):
            op = stack.pop()
            _read_tail(op, line[2:])
            if not stack:
                if not (symbol := re.search(r'sym_name = "(\w+)"', op.attributes)):
                    raise ValueError("a function has no name")
                functions[symbol[1]] = op
        else:
            found = _OP.fullmatch(line)
            if not found:
                raise ValueError(f"cannot read the line {line[:200]!r}")
            result, count, name, operands, tail = found.groups()
            results = [f"{result}#{index}" for index in range(int(count))] if count else [result] if result else []
            op = Op(name, results, operands.split(", ") if operands else [])
            if stack:
                stack[-1].regions[-1].ops.append(op)
            if tail.endswith("({"):
                op.attributes = tail[:-2]
                op.regions.append(Block())
                stack.append(op)
            else:
                _read_tail(op, tail)
    return functions


def _read_tail(op: Op, tail: str) -> None:
    """Read `attributes : (operand types) -> result types loc(...)`."""
    tail, _, location = tail.partition(" loc(")
    attributes, _, signature = tail.rpartition(" : (")
    operands, _, results = signature.partition(") -> ")
    op.attributes += attributes
    op.operand_types = _split_types(operands)
    op.result_types = _split_types(results.strip("()"))
    op.locations = [(file, int(line)) for file, line in _LOCATION.findall(location)]


def _split_types(text: str) -> list[str]:
    types, depth = [""], 0
    for piece in text.split(", "):
        types[-1] += f", {piece}" if depth else piece
        depth += piece.count("<") - piece.count(">")
        if not depth:
            types.append("")
    return [item for item in types if item]
