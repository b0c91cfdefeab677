"""The shape of the code: imports run one way, classes are shallow, and generated functions can be read."""

import ast
import importlib
import inspect
import re

from helpers import ROOT

# Each part of the generator may import only from those before it.
ORDER = [
    "errors",
    "dtypes",
    "tile",
    "targets",
    "graph",
    "schedule",
    "derive",
    "parse",
    "tuning",
    "lower",
    "passes",
    "host",
    "evaluator",
    "emit",
    "record",
    "project",
    "listing",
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
FOLDERS = {
    "simulator": set(),
    "generated": set(),
    "specs": set(),
    "adapters": {"generated"},
    "layers": {"adapters", "generated"},
    "templates": set(),
    "codegen": {"simulator", "templates"},
}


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
            allowed = other[0] in {*FOLDERS[own[0]], "__version__", "language"}
        else:
            allowed = own[0] != "codegen" or ORDER.index(other[1]) <= ORDER.index(own[1])
        if not allowed:
            yield f"{'.'.join(own)} imports {'.'.join(other)}"


def test_imports_run_one_way():
    pairs = [pair for folder in FOLDERS for path in (ROOT / folder).rglob("*.py") for pair in imports(path)]
    assert len(pairs) > 500 and not list(against_the_order(pairs))
    planted = [(("codegen", "emit", "x"), ("codegen", "trials", "y")), (("simulator", "x"), ("codegen", "ir"))]
    assert len(list(against_the_order(planted))) == 2


def test_no_class_of_the_generator_is_more_than_three_deep():
    paths = (path.relative_to(ROOT).with_suffix("") for path in (ROOT / "codegen").rglob("*.py"))
    modules = [importlib.import_module(".".join(["cubeloom", *path.parts]).removesuffix(".__init__")) for path in paths]
    classes = {each for module in modules for each in vars(module).values() if inspect.isclass(each)}
    classes = {each for each in classes if each.__module__.startswith("cubeloom.codegen")}
    depths = {each: sum(base.__module__.startswith("cubeloom") for base in each.__mro__) for each in classes}
    assert max(depths.values()) == 3, max(depths, key=depths.get)


def test_lowering_and_passes_never_ask_for_a_targets_name():
    files = [path for folder in ("lower", "passes", "tile") for path in (ROOT / "codegen" / folder).glob("*.py")]
    assert files and not [
        path for path in files if re.search(r'"ascend"|"cuda"|(cx|plan)\.target\.name', path.read_text())
    ]


def test_generated_functions_are_short_and_plainly_named():
    nodes = [node for path in (ROOT / "generated").glob("*/*.py") for node in ast.walk(ast.parse(path.read_text()))]
    lengths = {node.name: node.end_lineno - node.lineno for node in nodes if isinstance(node, ast.FunctionDef)}
    assert max(lengths.values()) < 400, max(lengths, key=lengths.get)
    assert not {node.id for node in nodes if isinstance(node, ast.Name) and re.fullmatch("[a-zA-Z].*_", node.id)}
