"""Breaks the lines of printed Python that are too long. Unlike a formatter, it fills each line with what fits."""

import re
from collections.abc import Iterator
from functools import lru_cache

WIDTH = 120
INDENT = "    "
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|#.*|[^][(){}"'#]+|.""")
_HEAD = re.compile(r"(?:return|if|elif|del|from \S+ import|[\w, :.]+ [+&]?=) ")
# Where an expression may break, the loosest first.
_BREAKS = [
    re.compile(each)
    for each in (
        r"(?<=,) ",
        " (?=if |else |for )",
        " (?=or )",
        " (?=and )",
        r" (?=[<>=!]=? |is )",
        r" (?=\| )",
        " (?=& )",
        " (?=[+-] )",
        " (?=[*/%]+ )",
    )
]


def laid_out(text: str) -> str:
    lines: list[str] = []
    in_docstring = False
    for line in text.split("\n"):
        code = line.lstrip(" ")
        if in_docstring or code.startswith('"""'):
            in_docstring ^= code.count('"""') == 1
            lines.append(line)
        else:
            lines += _statement(line[: len(line) - len(code)], code)
    return "\n".join(lines)


@lru_cache(1024)
def _outline(code: str) -> str:
    """Of the same length, but with nothing inside its strings and its outermost brackets."""
    depth, shown = 0, []
    for token in _TOKEN.findall(code):
        depth -= token in ")]}"
        shown.append(token if depth <= 0 and token[0] not in "\"'" else "_" * len(token))
        depth = max(depth, 0) + (token in "([{")
    return "".join(shown)


def _fits(margin: str, code: str) -> bool:
    return len(margin) + len(code) <= WIDTH


def _statement(margin: str, code: str) -> Iterator[str]:
    if _fits(margin, code) or code.startswith("#"):
        yield margin + code
        return
    if (comment := _outline(code).find("  # ")) >= 0:
        yield margin + code[comment + 2 :]
        yield from _statement(margin, code[:comment])
        return
    head, tail = _HEAD.match(_outline(code)), ":" * code.endswith(":")
    rest = code[head.end() : len(code) - len(tail)] if head else ""
    if (
        head
        and head[0].endswith(" = ")
        and _outline(rest).endswith(")")
        and not _fits(margin, code[: code.find("(") + 1])
    ):  # many results
        *lines, last = _bracketed(margin, "(", head[0].removesuffix(" = "), ") =")
        first, _, rest = rest.partition("(")
        if not _fits("", f"{last} {first}("):
            lines, last = [*lines, last.removesuffix(") =")], f"{margin}) ="
        yield from (*lines, f"{last} {first}(", *_filled(margin + INDENT, rest[:-1]), f"{margin})")
    elif head and len(_pieces(rest)) > 1:
        yield from _bracketed(margin, f"{code[: head.end()]}(", rest, f"){tail}")
    else:
        yield from _opened(margin, code)


def _opened(margin: str, code: str) -> list[str]:
    """Broken within its longest brackets."""
    groups = [] if _fits(margin, code) else [found.span() for found in re.finditer(r"[(\[{]_+[)\]}]", _outline(code))]
    if not groups:
        return [margin + code]
    first, end = max(groups, key=lambda span: span[1] - span[0])
    return _bracketed(margin, code[: first + 1], code[first + 1 : end - 1], code[end - 1 :])


def _bracketed(margin: str, opening: str, contents: str, closing: str) -> list[str]:
    """The contents line up with their bracket, or if that takes more lines, begin below it."""
    below = [*_opened(margin, opening), *_filled(margin + INDENT, contents), *_opened(margin, closing)]
    column = " " * (len(margin) + len(opening))
    if len(column) > WIDTH * 2 // 3:
        return below
    first, *rest = _filled(column, contents, closing)
    beside = [margin + opening + first.lstrip(" "), *rest]
    return beside if len(beside) <= len(below) and max(map(len, beside)) <= WIDTH else below


def _pieces(code: str) -> list[str]:
    outline = _outline(code)
    for pattern in _BREAKS:
        if cuts := [found.start() for found in pattern.finditer(outline)]:
            return [code[first + 1 : end] for first, end in zip([-1, *cuts], [*cuts, len(code)], strict=True)]
    return [code]


def _filled(margin: str, code: str, closing: str = "") -> list[str]:
    *pieces, last = _pieces(code)
    if not pieces:
        return _opened(margin, code + closing)
    lines, is_open = list[str](), False
    for piece, tail in (*((each, "") for each in pieces), (last, closing)):
        if is_open and _fits("", f"{lines[-1]} {piece}{tail}"):
            lines[-1] += f" {piece}{tail}"
        else:
            is_open = _fits(margin, piece + tail)
            lines += [margin + piece + tail] if is_open else _filled(margin, piece, tail)
    return lines
