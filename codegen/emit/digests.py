"""What a check of a kernel has vouched for, as a short text that changes when any of it does."""

import ast
import hashlib
import json
import re
from collections.abc import Mapping
from functools import cache

from ..ir import Family, Operator
from ..schedule.plan import Plan
from . import launches, unwritten, wrappers
from .kernels import lower
from .render import render, statements

_HELPERS = ("primitives", "ragged", "ranking")  # the support files that have kernels, or parts of them


def digest(plan: Plan, sizes: Mapping[str, int]) -> str:
    """Of a kernel, its sizes and its launch, the operators that run it, and the helpers that any of these call."""
    return hashlib.sha256(json.dumps([_program(plan), sizes], sort_keys=True).encode()).hexdigest()[:12]


@cache
def _program(plan: Plan) -> list[str]:
    family, kernel, code = plan.family, plan.kernel, lower(plan)
    launch = launches.launch_code(code)
    passed = [(argument.name, argument.passed, argument.constexpr) for argument in code.arguments]
    texts = [
        _bare(statements(code.body)),
        repr([passed, launch.counts, launch.programs, launch.rings, launch.options]),
        repr([launches.dense_views(family, kernel), [unwritten.allocation(family, kernel, p) for p in kernel.results]]),
        *(_bare(render("pick", count=axis.chunk, target=plan.target)) for axis in [kernel.chunked] if axis),
    ]
    for operator in family.operators:
        kernels = [call.kernel for call in operator.calls(plan.target)]
        if kernel in kernels:
            texts += [_operator(family, operator), *["rank_rows"] * any(each.ranks for each in kernels)]
    helpers, called = _helpers(), set[str]()
    pending = _words(texts)
    while pending := pending & helpers.keys() - called:
        called |= pending
        pending = _words([helpers[name] for name in pending])
    return [*texts, *(helpers[name] for name in sorted(called))]


def _words(texts: list[str]) -> set[str]:
    return set(re.findall(r"\w+", " ".join(texts)))


@cache
def _operator(family: Family, operator: Operator) -> str:
    return _bare(render("operator", code=wrappers.operator_code(family, operator)))


@cache
def _helpers() -> dict[str, str]:
    found = {}
    for text in (render(f"support/{name}.py") for name in _HELPERS):
        for node in ast.parse(text).body:
            match node:
                case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                    found[name] = _bare("\n".join(text.split("\n")[node.lineno - 1 : node.end_lineno]))
    return found


def _bare(code: str) -> str:
    """Without docstrings, comments and empty lines, and without the line numbers of the spec."""
    code = re.sub(r'(?s:""".*?""")|#.*|(?<=spec\.py):\d+', "", code)
    return "\n".join(line.rstrip() for line in code.split("\n") if line.strip())
