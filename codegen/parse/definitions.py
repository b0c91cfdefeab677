"""Where a spec's kernels and fragments come from: its own text, a file of fragments, or another kernel."""

import ast
import copy
from functools import cache
from pathlib import Path
from typing import Any

from ... import language
from ..errors import suggest
from ..graph import Family, Kernel, Schedule
from .kernels import read_kernel, staged_lines
from .schedules import read_schedule
from .syntax import Fragment, KernelText, Syntax, callee, span_of, split_doc

SHIPPED = Path(__file__).parents[2] / "specs"


def decorator_name(decorator: ast.expr) -> str:
    return callee(decorator) or ast.unparse(decorator)


def check_imported(syntax: Syntax, node: ast.ImportFrom) -> None:
    """`from cubeloom.language import ...` is for editors and linters, and changes nothing."""
    known = [name for name in vars(language) if not name.startswith("_")]
    for alias in (alias for alias in node.names if alias.name != "*"):
        if alias.name not in known:
            syntax.fail(alias, f"the language has no `{alias.name}`{suggest(alias.name, known)}")
        if alias.asname:
            syntax.fail(alias, "the language's names cannot be changed: leave out `as`")


class Definitions:
    def __init__(self, syntax: Syntax, family: Family) -> None:
        self.syntax, self.family = syntax, family
        self._schedules: list[tuple[ast.Call, str, KernelText]] = []  # with the kernel, and its name in their file

    def _text(self, name: str, function: ast.FunctionDef, siblings: dict[str, Any]) -> KernelText:
        @cache
        def read() -> Kernel:
            with self.syntax.inside(siblings):
                lines = staged_lines(self.syntax, function)
                (staged,) = self.syntax.derived(lines) if lines else [function]
                assert isinstance(staged, ast.FunctionDef)
                self.family.kernels.append(kernel := read_kernel(self.syntax, staged))
            if lines and function in self.syntax.tree.body:
                self.family.expansions.append((span_of(function), "\n".join(text for text, _ in lines)))
            kernel.name = name
            return kernel

        return KernelText(function, siblings, read)

    def _add(self, node: ast.AST, name: str, text: KernelText) -> None:
        self.syntax.declare(node, self.syntax.host_name(node, name), text)

    def define(self, function: ast.FunctionDef) -> None:
        (text := self._text(function.name, function, {})).read()
        self._add(function, function.name, text)

    def retype(self, target: ast.expr, call: ast.Call) -> None:
        """`other = retype(kernel, parameter=type, ...)`: the same text, read with other types."""
        syntax = self.syntax
        if len(call.args) != 1 or not call.keywords:
            syntax.fail(call, "write `retype(kernel, parameter=type, ...)`")
        original = syntax.lookup(call.args[0], KernelText)
        function = copy.copy(original.definition)
        function.args = copy.copy(function.args)
        function.args.args = list(map(copy.copy, function.args.args))
        params = {argument.arg: argument for argument in function.args.args}
        for given in call.keywords:
            if given.arg not in params:
                syntax.fail(
                    given, f"`{function.name}` has no parameter `{given.arg}`{suggest(given.arg or '', params)}"
                )
            params[given.arg].annotation = given.value
        (text := self._text(syntax.name(target), function, original.siblings)).read()
        self._add(target, syntax.name(target), text)

    def import_from(self, node: ast.ImportFrom, specs: Path) -> None:
        """`from fragments.file import name`: the folder lies beside the family's, or else among the shipped specs."""
        syntax = self.syntax
        stem = syntax.identifier(node, (node.module or "").removeprefix("fragments."))
        files = {path.stem: path for folder in (SHIPPED, specs) for path in folder.glob("fragments/*.py")}
        if stem not in files:
            syntax.fail(node, f"there is no file of fragments `{stem}`{suggest(stem, files)}")
        fragments, kernels, schedules = _read_library(Syntax(files[stem]))
        for alias in node.names:
            name = alias.asname or alias.name
            if alias.name in kernels:
                self._add(alias, name, text := self._text(name, kernels[alias.name], fragments))
                self._schedules += [(call, alias.name, text) for call in schedules.get(alias.name, ())]
            elif alias.name in fragments:
                syntax.parameters(fragments[alias.name].definition)
                syntax.declare(alias, name, fragments[alias.name])
            else:
                known = suggest(alias.name, [*fragments, *kernels])
                syntax.fail(alias, f"`{stem}` has no fragment or kernel `{alias.name}`{known}")

    def imported_schedules(self) -> list[Schedule]:
        """A kernel brings the schedules of its file, for the targets for which the spec has none."""
        own = {(schedule.kernel, schedule.target) for schedule in self.family.schedules}
        found = []
        for call, name, text in self._schedules:
            if (text.read(), ast.unparse(call.args[1])) not in own:
                with self.syntax.inside({name: text}):
                    found.append(read_schedule(self.syntax, call))
        return found


def _read_library(library: Syntax) -> tuple[dict[str, Fragment], dict[str, ast.FunctionDef], dict[str, list[ast.Call]]]:
    fragments, kernels, schedules = dict[str, Fragment](), dict[str, ast.FunctionDef](), dict[str, list[ast.Call]]()
    for node in split_doc(library.tree)[1]:
        match node:
            case ast.ImportFrom("cubeloom.language"):
                check_imported(library, node)
            case ast.FunctionDef(name, decorator_list=[ast.Name("fragment")]):
                fragments[name] = library.fragment(node, fragments)
            case ast.FunctionDef(name, decorator_list=[decorator]) if decorator_name(decorator) == "kernel":
                kernels[name] = node
            case ast.Expr(ast.Call(ast.Name("schedule"), [ast.Name(name), _]) as call) if name in kernels:
                schedules.setdefault(name, []).append(call)
            case _:
                library.fail(node, "this file may hold only fragments, kernels and `schedule(kernel, target, ...)`")
    return fragments, kernels, schedules
