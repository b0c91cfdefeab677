"""Compiles a kernel with Huawei's compiler, in subprocesses, with a time limit and a cache.

The compiler's last stage is not public, so no binary appears and exit codes mean little. A compile has succeeded
when the IR after sync insertion was dumped for every core type that the kernel needs.
"""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from . import front_end, processes, toolchain
from .cache import cached
from .chips import SPACE_NAMES, Chip
from .errors import CompileFailure, DroppedFlag, KernelWarning, OnChipOverflow, Site
from .memory import element_bits
from .mlir import Block, Op, memref_type, read_functions
from .options import FLAGS, FRONT_END_VARIABLES, switched_on
from .source import KernelSource

RANDOM_LAYOUT_TRIES = 3  # where room is short, back end 1.0.0 lays tiles out at random, and a layout may not fit
_ATOMIC = re.compile(r"GenericAtomicRMW|(hfusion|memref)\.atomic_")
_EMPTY = re.compile(r"func\.func @.*\{\s*return\b")
_LOOP_OVER_PROGRAMS = "--enable-auto-blockify-loop"


@dataclass(frozen=True)
class Request:
    """One specialisation of a kernel."""

    source: KernelSource
    signature: dict[str, str]  # Triton's type name for each run-time argument, in order
    constants: dict[str, Any]
    options: dict[str, Any]
    chip: Chip
    backend: str
    later: bool  # with `sub_vec_id` and the other names of releases after 3.2.0
    time_limit: float
    later_defaults: bool = False  # the options that releases of triton-ascend after 3.2.0 turn on


@dataclass(eq=False)
class Compiled:
    source: KernelSource
    backend: str
    lowered: dict[str, Any]  # the front end's reply
    ir: str
    cube: Op | None
    vector: Op | None
    loops_over_programs: bool  # the driver then starts one program for each core at most

    @property
    def functions(self) -> list[Op]:
        return [function for function in (self.cube, self.vector) if function]

    def site(self, op: Op) -> Site:
        """The innermost of an op's locations that lies in the kernel's own source."""
        return next(filter(None, (self.source.locate(*location) for location in op.locations)), self.source.site)

    def uses(self, position: int) -> bool:
        """Whether any op takes the run-time argument. The compiler puts three of its own first."""
        return any(
            function.regions[0].arguments[3 + position] in op.operands
            for function in self.functions
            for op in function.walk()
        )

    @cached_property
    def barrier(self) -> Op | None:
        """One across programs, if it has any."""
        return next(
            (op for function in self.functions for op in function.walk() if "INTER_BLOCK" in op.attributes), None
        )

    @cached_property
    def one_vector_stores(self) -> bool:
        return "limit_sub_block_id0" in self.ir

    @cached_property
    def notes(self) -> list[KernelWarning]:
        """What the back end said of a kernel that it compiled."""
        said = re.findall(r"^(?:\[NOTE\]|.*: warning:) .*", self.ir, re.MULTILINE)
        return [
            KernelWarning(self.source.name, _error_site(self.source, line), f"back end {self.backend}: {_words(line)}")
            for line in dict.fromkeys(said)
            if "hivmc" not in line
        ]

    @cached_property
    def on_chip(self) -> dict[str, int]:
        """The highest address in use in UB, L1 and L0C, counting every copy of a multibuffer."""
        used = dict.fromkeys(SPACE_NAMES.values(), 0)
        for function in self.functions:
            constants = {op.results[0]: op.integer("value") for op in function.walk() if op.name == "arith.constant"}
            for op in function.walk():
                if op.name == "hivm.hir.pointer_cast" and (kind := memref_type(op.result_types[0])).space != "gm":
                    size = -(-math.prod(size or 0 for size in kind.shape) * element_bits(kind.element) // 8)
                    top = max(constants.get(address) or 0 for address in op.groups()[0]) + size
                    used[SPACE_NAMES[kind.space]] = max(used[SPACE_NAMES[kind.space]], top)
        return used


_compiled: dict[str, Compiled] = {}


def compile_kernel(request: Request) -> Compiled:
    source = request.source
    options = {"enable_select_analysis": True, **request.options} if request.later_defaults else request.options
    question = {
        "functions": source.functions,
        "signature": list(request.signature.items()),
        "constants": request.constants,
        "options": {name: value for name, value in options.items() if name not in FLAGS},
        "environment": {name: os.environ[name] for name in FRONT_END_VARIABLES if name in os.environ},
        "chip": request.chip.name,
        "later": request.later,
    }
    always_loops = switched_on("TRITON_ALL_BLOCKS_PARALLEL")
    key = json.dumps([question, request.options, request.later_defaults, always_loops, request.backend, source.files])
    if key not in _compiled:
        lowered = _front_end(request, question)
        print(source.with_paths(lowered["printed"]), end="")
        flags = _backend_flags(request, lowered["split"])
        if always_loops or (request.later_defaults and not _ATOMIC.search(lowered["linalg"])):
            flags.append(_LOOP_OVER_PROGRAMS)
        dump = cached([request.backend, flags, lowered["linalg"]], lambda: _back_end(request, lowered["linalg"], flags))
        cores = (
            (None, _no_work(request)) if _EMPTY.search(lowered["linalg"]) else _judge(request, lowered["mode"], dump)
        )
        compiled = Compiled(source, request.backend, lowered, dump, *cores, _LOOP_OVER_PROGRAMS in flags)
        _check_flags_kept(compiled)
        _check_routes(compiled)
        _compiled[key] = compiled
    return _compiled[key]


@contextlib.contextmanager
def _in_time(request: Request, what: str) -> Iterator[None]:
    try:
        yield
    except subprocess.TimeoutExpired:
        problem = f"{what} did not finish within {request.time_limit:g} s"
        raise CompileFailure(request.source.name, request.source.site, problem, raised_as=None) from None


def _crash(request: Request, what: str, number: int) -> CompileFailure:
    return CompileFailure(request.source.name, request.source.site, f"{what} crashed ({signal.Signals(number).name})")


def _front_end(request: Request, question: dict[str, Any]) -> dict[str, Any]:
    source = request.source
    try:
        with _in_time(request, "the front end"):
            return front_end.ask("lowering", question, request.time_limit)
    except front_end.Refusal as refusal:
        reply = refusal.reply
    if "signal" in reply:
        raise _crash(request, "the front end", reply["signal"])
    reason = (reply.get("printed", "") + reply["error"])[:3000]
    line = reply.get("line")
    site = Site(source.site.file, source.site.line + line - 1) if line else _error_site(source, reason)
    problem = f"the front end failed:\n{source.with_paths(reason)}"
    raise CompileFailure(source.name, site, problem, reply.get("raised_as"))


def _backend_flags(request: Request, uses_sub_vec_id: bool) -> list[str]:
    options = {"multibuffer": True, "enable_auto_bind_sub_block": not uses_sub_vec_id, **request.options}
    last_pass = "hivm-inject-sync" if request.backend == "1.0.0" else "hivm-graph-sync-solver"
    if options.get("sync_solver") is not None:
        last_pass = "hivm-graph-sync-solver" if options["sync_solver"] else "hivm-inject-sync"
    return [
        f"--target={request.chip.name}",
        "--enable-hfusion-compile=true",
        "--enable-hivm-compile=true",
        "--enable-triton-kernel-compile=true",
        *(f"--{FLAGS[name]}={str(value).lower()}" for name, value in options.items() if name in FLAGS),
        f"--bishengir-print-ir-after={last_pass}",
        "--mlir-print-op-generic",
        "--mlir-print-local-scope",
        "--mlir-print-debuginfo",
    ]


def _back_end(request: Request, linalg: str, flags: list[str]) -> str:
    command = [str(toolchain.backend_executable(request.backend)), "kernel.mlir", *flags, "-o", "kernel"]
    for _ in range(RANDOM_LAYOUT_TRIES if request.backend == "1.0.0" else 1):
        with tempfile.TemporaryDirectory() as folder, _in_time(request, what := f"back end {request.backend}"):
            Path(folder, "kernel.mlir").write_text(linalg)
            status, dump = processes.run(command, folder, request.time_limit)
        if status < 0:
            raise _crash(request, what, -status)
        if " overflow, requires " not in dump:
            break
    return dump


def _no_work(request: Request) -> Op:
    """Back end 1.0.0 dumps nothing for a kernel that does nothing."""
    arguments = [f"%arg{number}" for number in range(3 + len(request.signature) + 3)]
    return Op("func.func", [], [], regions=[Block(arguments, ["i64"] * len(arguments))])


def _judge(request: Request, mode: str, dump: str) -> tuple[Op | None, Op | None]:
    """The cube's function and the vector cores'."""
    source = request.source
    errors = [line for line in dump.splitlines() if "error:" in line and "hivmc" not in line]
    for line in errors:
        if found := re.search(r"(\w+) overflow, requires (\d+) bits while (\d+) bits", line):
            space, needed, held = SPACE_NAMES.get(found[1], found[1].upper()), int(found[2]) // 8, int(found[3]) // 8
            problem = f"{space} overflows on back end {request.backend}: the tiles need {needed} bytes of {held}"
            raise OnChipOverflow(source.name, _error_site(source, line), problem)
    try:
        functions = read_functions(dump)
    except ValueError as error:
        raise CompileFailure(source.name, source.site, f"back end {request.backend}: {error}") from None
    if mode == "mix":
        cube, vector = functions.get(f"{source.name}_mix_aic"), functions.get(f"{source.name}_mix_aiv")
        if cube and vector:
            return cube, vector
    if only := functions.get(source.name):
        return (only, None) if "func_core_type<AIC>" in only.attributes else (None, only)
    said = (line[:400] for line in re.findall(r"^[\w[].*", dump, re.MULTILINE) if "hivmc" not in line)  # not the IR
    detail = "\n".join(list(dict.fromkeys(said))[:6]) or dump[-1000:]
    site = _error_site(source, detail)
    problem = f"back end {request.backend} produced no program:\n{source.with_paths(detail)}"
    raise CompileFailure(source.name, site, problem)


def _words(note: str) -> str:
    return note.rpartition(": warning: ")[2].removeprefix("[NOTE] ")[:400]


def _error_site(source: KernelSource, message: str) -> Site:
    found = re.search(r'(source-\d+)"?:(\d+)', message)
    return (source.locate(found[1], int(found[2])) if found else None) or source.site


def _check_routes(compiled: Compiled) -> None:
    """A back end can lose a product on its way out of the cube, without a word."""
    for op in (op for function in compiled.functions for op in function.walk()):
        strays = op.name == "hivm.hir.fixpipe" and [memref_type(each).space for each in op.operand_types[:2]] != [
            "cc",
            "gm",
        ]
        if strays or op.name == "memref.alloc":
            left = "a product in L1, which has no way out" if strays else "a tile without an address"
            problem = f"back end {compiled.backend} left {left}. Scale the product, so that it passes through UB"
            raise CompileFailure(compiled.source.name, compiled.site(op), problem, raised_as=None)


def _check_flags_kept(compiled: Compiled) -> None:
    """Back end 1.2.0 rebuilds some loops and leaves their flags out, without a word."""
    kept = {
        (op.name, op.enum("tcore_type"), compiled.site(op))
        for function in compiled.functions
        for op in function.walk()
        if op.name.startswith("hivm.hir.sync_block_")
    }
    linalg = compiled.lowered["linalg"]
    aliases = dict(re.findall(r"^(#loc\d*) = loc\((.*)\)$", linalg, re.MULTILINE))
    written = re.findall(r"(hivm\.hir\.sync_block_(?:set|wait))\[<(\w+)>.* flag = (\d+).*loc\((#loc\d*)\)", linalg)
    for name, core, flag, location in written:
        while inner := re.search(r"#loc\d*", location):
            location = aliases[inner[0]]
        site = _error_site(compiled.source, location)
        if (name, core, site) not in kept:
            raise DroppedFlag(
                compiled.source.name,
                site,
                f"back end {compiled.backend} dropped this {name.rpartition('.')[2]} of flag {flag}. "
                "Wrap the body of the loop that holds it in an `if` on a run-time argument",
                raised_as=None,
            )
