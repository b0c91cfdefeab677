"""Respells a kernel that was written for a later triton-ascend, so that the front end of 3.2.0 can read it.

Only spelling changes, and every line keeps its number.
"""

import ast
from dataclasses import replace
from functools import cache

from .source import KernelSource


def backport(kernel: KernelSource) -> KernelSource:
    return replace(kernel, functions=[each | {"text": _pair_operands(each["text"])} for each in kernel.functions])


@cache
def _pair_operands(text: str) -> str:
    """`a and b and c` as `(a and b) and c`."""
    lines = [line.encode() for line in text.split("\n")]  # the parser's columns count bytes
    while chain := next(filter(_is_chain, ast.walk(ast.parse(b"\n".join(lines)))), None):
        assert isinstance(chain, ast.BoolOp)
        word = b"and" if isinstance(chain.op, ast.And) else b"or"
        before_last = chain.values[-2]
        assert before_last.end_lineno and before_last.end_col_offset
        row, column = before_last.end_lineno - 1, before_last.end_col_offset
        while (found := lines[row][column:].partition(b"#")[0].find(word)) < 0:
            row, column = row + 1, 0
        ends = ((row, column + found, b") "), (chain.lineno - 1, chain.col_offset, b"("))
        for row, column, bracket in ends:
            lines[row] = lines[row][:column] + bracket + lines[row][column:]
    return b"\n".join(lines).decode()


def _is_chain(node: ast.AST) -> bool:
    return isinstance(node, ast.BoolOp) and len(node.values) > 2
