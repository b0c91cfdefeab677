"""What a check of a kernel has vouched for, as a short text that changes when any of it does."""

import ast
import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache

from ..graph import Family, Operator
from ..host import launches, wrappers
from ..schedule.plan import Plan
from ..tile import Apply
from ..tile.dump import dump
from .package import compiled, picked, support
from .render import Imports, render

_HELPERS = ("primitives", "ragged", "ranking")  # the support modules that have kernels, or parts of them


def digest(plan: Plan, sizes: Mapping[str, int]) -> str:
    """Of a kernel, its sizes and its launch, the operators that run it, and the helpers that any of these call."""
    return hashlib.sha256(json.dumps([_program(plan), sizes], sort_keys=True).encode()).hexdigest()[:12]


@cache
def _program(plan: Plan) -> list[str]:
    family, kernel, function = plan.family, plan.kernel, compiled(plan)
    launcher = launches.launcher(family, kernel, {plan: function})
    code = [ast.parse(render("launcher", family=family, launcher=launcher, use=Imports()))]
    code += [ast.parse(render("pick", count=count, target=plan.target)) for count in picked(function)]
    called = {node.op.name for node in function.expressions() if isinstance(node, Apply) and node.op.home}
    for operator in family.operators:
        kernels = [call.kernel for call in operator.calls(plan.target.name)]
        if kernel in kernels:
            code.append(_operator(family, operator))
            called |= {"rank_rows" for each in kernels if each.ranks}
    pending, helpers, called = called.union(*map(_mentioned, code)), _helpers(), set()
    while pending := pending & helpers.keys() - called:
        called |= pending
        pending = set().union(*(_mentioned(helpers[name]) for name in pending))
    return [dump(function, notes=False), *map(_bare, [*code, *(helpers[name] for name in sorted(called))])]


@cache
def _operator(family: Family, operator: Operator) -> ast.Module:
    """Without the places in the spec that its messages name."""
    wrapper = wrappers.wrapper(family, operator)
    placeless = replace(wrapper, omitted=dict.fromkeys(wrapper.omitted, ""))
    return ast.parse(render("operator", family=family, wrapper=placeless, use=Imports()))


@cache
def _helpers() -> dict[str, ast.AST]:
    found: dict[str, ast.AST] = {}
    for node in (node for name in _HELPERS for node in ast.parse(support()[name]).body):
        match node:
            case ast.FunctionDef(name) | ast.Assign([ast.Name(name)]):
                found[name] = node
    return found


@cache
def _mentioned(code: ast.AST) -> set[str]:
    return {getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(code)}


@cache
def _bare(code: ast.AST) -> str:
    """Its nodes, without docstrings. Unlike `ast.dump`, this is the same under every version of Python."""
    docstrings = {
        node.value for node in ast.walk(code) if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    }
    nodes = (node for node in ast.walk(code) if node not in docstrings)
    return " ".join(
        f"{type(node).__name__}{[value for _, value in ast.iter_fields(node) if isinstance(value, str | int | float)]}"
        f"{sum(1 for _ in ast.iter_child_nodes(node))}"
        for node in nodes
    )
