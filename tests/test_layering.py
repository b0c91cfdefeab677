"""Imports run one way."""

import ast

from helpers import ROOT

# Each part of the generator may import only from those before it.
ORDER = [
    "errors",
    "axes",
    "ir",
    "parse",
    "schedule",
    "tuning",
    "emit",
    "record",
    "project",
    "stamp",
    "journal",
    "pool",
    "scaffold",
    "tables",
    "doctor",
    "trials",
    "explain",
    "runner",
    "generate",
    "commands",
    "cli",
]
FOLDERS = {"simulator": set(), "generated": set(), "specs": set(), "layers": {"generated"}, "codegen": {"simulator"}}


def imports(path):
    """Its own place in the package, with each that it imports from."""
    own = path.relative_to(ROOT).with_suffix("").parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("cubeloom")):
            base = own[: -node.level] if node.level else ()
            module = [part for part in (node.module or "").split(".") if part not in ("", "cubeloom")]
            yield from ((own, (*base, *module, alias.name)) for alias in node.names)


def against_the_order(pairs):
    for own, other in pairs:
        if own[0] != other[0]:
            allowed = other[0] in {*FOLDERS[own[0]], "__version__"}
        else:
            allowed = own[0] != "codegen" or ORDER.index(other[1]) <= ORDER.index(own[1])
        if not allowed:
            yield f"{'.'.join(own)} imports {'.'.join(other)}"


def test_imports_run_one_way():
    pairs = [pair for folder in FOLDERS for path in (ROOT / folder).rglob("*.py") for pair in imports(path)]
    assert len(pairs) > 500 and not list(against_the_order(pairs))
    planted = [(("codegen", "emit", "x"), ("codegen", "trials", "y")), (("simulator", "x"), ("codegen", "ir"))]
    assert len(list(against_the_order(planted))) == 2
