"""Compiles a kernel with Huawei's compiler, in subprocesses, with a time limit and a cache.

The compiler's last stage is not public, so no binary appears and exit codes mean little. A compile has succeeded
when the IR after sync insertion was dumped for every core type that the kernel needs.
"""

import contextlib
import hashlib
import json
import math
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from . import processes, toolchain
from .chips import SPACE_NAMES, Chip
from .errors import CompileFailure, DroppedFlag, OnChipOverflow, Site
from .memory import element_bits
from .mlir import Op, memref_type, read_functions
from .source import KernelSource

TIME_LIMIT = 60.0
FRONT_END = Path(__file__).with_name("front_end.py")
FRONT_END_TRIES = 4  # whether its use of freed memory crashes it depends on where the heap lies
RANDOM_LAYOUT_TRIES = 3  # where room is short, back end 1.0.0 lays tiles out at random, and a layout may not fit
_ATOMIC = re.compile(r"GenericAtomicRMW|(hfusion|memref)\.atomic_")

# Launch keywords and the back end's flag for each. None marks those that only the front end reads.
OPTIONS = {
    "multibuffer": "enable-auto-multi-buffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
    "disable_auto_inject_block_sync": "disable-auto-inject-block-sync",
    "enable_hivm_auto_cv_balance": "enable-hivm-auto-cv-balance",
    "sync_solver": "enable-hivm-graph-sync-solver",
    "unit_flag": "enable-hivm-unit-flag-sync",
    "enable_ubuf_saving": "enable-ubuf-saving",
    "inject_barrier_all": "enable-hivm-inject-barrier-all-sync",
    "inject_block_all": "enable-hivm-inject-block-all-sync",
    "limit_auto_multi_buffer_only_for_local_buffer": "limit-auto-multi-buffer-only-for-local-buffer",
    "limit_auto_multi_buffer_of_local_buffer": "limit-auto-multi-buffer-of-local-buffer",
    "set_workspace_multibuffer": "set-workspace-multibuffer",
    "tile_mix_vector_loop": "tile-mix-vector-loop",
    "tile_mix_cube_loop": "tile-mix-cube-loop",
    "enable_linearize": None,
    "enable_select_analysis": None,
    "num_warps": None,
    "num_stages": None,
}


@dataclass(frozen=True)
class Request:
    """One specialisation of a kernel."""

    source: KernelSource
    signature: dict[str, str]  # Triton's type name for each run-time argument, in order
    constants: dict[str, Any]
    options: dict[str, Any]
    chip: Chip
    backend: str
    sub_vec_id: bool
    time_limit: float = TIME_LIMIT
    later_defaults: bool = False  # the options that releases of triton-ascend after 3.2.0 turn on


@dataclass(eq=False)
class Compiled:
    source: KernelSource
    ir: str
    cube: Op | None
    vector: Op | None

    @property
    def functions(self) -> list[Op]:
        return [function for function in (self.cube, self.vector) if function]

    def site(self, op: Op) -> Site:
        """The innermost of an op's locations that lies in the kernel's own source."""
        return next(filter(None, (self.source.locate(*location) for location in op.locations)), self.source.site)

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
_server = processes.Server()


def compile_kernel(request: Request) -> Compiled:
    source = request.source
    options = {"enable_select_analysis": True, **request.options} if request.later_defaults else request.options
    front_request = {
        "functions": source.functions,
        "signature": list(request.signature.items()),
        "constants": request.constants,
        "options": {name: value for name, value in options.items() if not OPTIONS[name]},
        "chip": request.chip.name,
        "sub_vec_id": request.sub_vec_id,
    }
    key = json.dumps([front_request, request.options, request.later_defaults, request.backend, source.files])
    if key not in _compiled:
        toolchain.require()
        lowered = _cached([FRONT_END.read_text(), front_request], lambda: _front_end(request, front_request))
        flags = _backend_flags(request, lowered["split"])
        if request.later_defaults and not _ATOMIC.search(lowered["linalg"]):
            flags.append("--enable-auto-blockify-loop")
        dump = _cached(
            [request.backend, flags, lowered["linalg"]], lambda: _back_end(request, lowered["linalg"], flags)
        )
        compiled = _judge(request, lowered["mode"], dump)
        _check_flags_kept(compiled, lowered["linalg"], request.backend)
        _compiled[key] = compiled
    return _compiled[key]


def cache_folder() -> Path:
    return Path(os.environ.get("CUBELOOM_CACHE") or toolchain.root() / "cache")


def _cached(key: Any, produce: Callable[[], Any]) -> Any:
    """Entries are written whole and renamed into place, so concurrent or killed runs leave no half entry."""
    path = cache_folder() / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    value = produce()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as scratch:
            json.dump(value, scratch)
        os.replace(scratch.name, path)
    except OSError:
        pass  # a read-only or full cache costs time, not correctness
    return value


@contextlib.contextmanager
def _in_time(request: Request, what: str) -> Iterator[None]:
    try:
        yield
    except subprocess.TimeoutExpired:
        problem = f"{what} did not finish within {request.time_limit:g} s"
        raise CompileFailure(request.source.name, request.source.site, problem) from None


def _crash(request: Request, what: str, number: int) -> CompileFailure:
    return CompileFailure(request.source.name, request.source.site, f"{what} crashed ({signal.Signals(number).name})")


def _front_end(request: Request, front_request: dict[str, Any]) -> dict[str, Any]:
    source = request.source
    command = [str(toolchain.front_end_python()), "-I", str(FRONT_END.with_name("front_server.py"))]
    for _ in range(FRONT_END_TRIES):
        with _in_time(request, "the front end"):
            try:
                reply: dict[str, Any] = json.loads(_server.ask(command, json.dumps(front_request), request.time_limit))
            except ChildProcessError as error:
                reply = {"error": str(error)}
        if "Stack dump:" not in reply.get("error", ""):
            break
    if "signal" in reply:
        raise _crash(request, "the front end", reply["signal"])
    if "error" in reply:
        site = Site(source.site.file, source.site.line + reply.get("line", 1) - 1)
        raise CompileFailure(source.name, site, f"the front end failed:\n{reply['error'][:3000]}")
    return reply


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
        *(
            f"--{OPTIONS[name]}={str(value).lower()}"
            for name, value in options.items()
            if OPTIONS[name] and value is not None
        ),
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


def _judge(request: Request, mode: str, dump: str) -> Compiled:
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
            return Compiled(source, dump, cube, vector)
    if only := functions.get(source.name):
        on_cube = "func_core_type<AIC>" in only.attributes
        return Compiled(source, dump, only if on_cube else None, None if on_cube else only)
    detail = "\n".join(line[:400] for line in errors[:3]) or dump[-1000:]
    site = _error_site(source, detail)
    raise CompileFailure(source.name, site, f"back end {request.backend} produced no program:\n{detail}")


def _error_site(source: KernelSource, message: str) -> Site:
    found = re.search(r'(source-\d+)"?:(\d+)', message)
    return (source.locate(found[1], int(found[2])) if found else None) or source.site


def _check_flags_kept(compiled: Compiled, linalg: str, backend: str) -> None:
    """Back end 1.2.0 rebuilds some loops and leaves their flags out, without a word."""
    kept = {
        (op.name, op.enum("tcore_type"), compiled.site(op))
        for function in compiled.functions
        for op in function.walk()
        if op.name.startswith("hivm.hir.sync_block_")
    }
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
                f"back end {backend} dropped this {name.rpartition('.')[2]} of flag {flag}. "
                "Wrap the body of the loop that holds it in an `if` on a run-time argument",
            )
