"""Works round the faults of Huawei's compiler when triton-ascend runs it on our kernels. Other kernels are left alone.

The front end of triton-ascend 3.2.0, a program of its own, can read a hash table that it has just freed. That crashes
it only if the pages are gone, so its allocator is told to keep them.

Where room is short, back end 1.0.0 (CANN 8.5) lays tiles out at random, and a layout may not fit. It is tried again.

Triton's cache does not know which back end made a kernel, but what `Ascend.atomic_share` finds holds for one back end
only. So the back end is made part of every kernel's key, the probe's too.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import triton
from triton.compiler import make_backend

FRONT_END, BACK_END = "triton-adapter-opt", "bishengir-compile"
KEEP_FREED_PAGES = {"MALLOC_TRIM_THRESHOLD_": str(2**31), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
TRIES = 8
TIME_LIMIT = 900.0  # seconds: it is there for a back end that hangs

_compiling = threading.RLock()


def run_tool(command: Sequence[str], **settings: Any) -> subprocess.CompletedProcess:
    """As `subprocess.run`."""
    tool, tries = Path(command[0]).name, TRIES
    settings = {"timeout": TIME_LIMIT, **settings, "env": _keeping_freed_pages(dict(settings.get("env") or os.environ))}
    while True:
        try:
            return subprocess.run(command, **settings)
        except subprocess.TimeoutExpired:
            raise RuntimeError(f"{tool} did not finish within {settings['timeout']:g} s") from None
        except subprocess.CalledProcessError as error:
            if not (tries := tries - 1) or not _by_chance(tool, error):
                raise


def _keeping_freed_pages(environment: dict[str, str]) -> dict[str, str]:
    """Workaround `keep_freed_pages`. Only the C library's allocator reads these, so no other is preloaded."""
    if preloaded := environment.get("LD_PRELOAD"):
        environment["LD_PRELOAD"] = ":".join(each for each in re.split("[: ]", preloaded) if "malloc" not in each)
    return {name: value for name, value in environment.items() if not name.startswith("MALLOC_")} | KEEP_FREED_PAGES


def _by_chance(tool: str, error: subprocess.CalledProcessError) -> bool:
    """Workaround `retry_layouts`."""
    printed = os.fsdecode(error.stderr or "")
    if tool == FRONT_END:
        return error.returncode < 0 or "Stack dump:" in printed
    return " overflow, requires " in printed


class _Subprocess:
    """What triton-ascend has in place of that module while this thread compiles one of our kernels."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __getattr__(self, name: str) -> Any:
        return run_tool if name == "run" and threading.get_ident() == self._thread else getattr(subprocess, name)


def installed_back_end() -> str:
    """Changes when a back end does, in any place where a release of triton-ascend looks for one."""
    places = (
        Path(triton.__file__).parent / "backends/ascend/bishengir/bin" / BACK_END,
        shutil.which(BACK_END),
        (folder := os.environ.get("TRITON_NPU_COMPILER_PATH")) and Path(folder, "npuc"),
    )
    files = [Path(place).resolve() for place in places if place and os.path.exists(place)]
    return "; ".join(f"{file}, {file.stat().st_size} bytes, written at {file.stat().st_mtime_ns}" for file in files)


_first_back_end = cache(installed_back_end)


def compile_with_remedies(source: Any, target: Any, **rest: Any) -> Any:
    if (first := _first_back_end()) != (now := installed_back_end()):
        raise RuntimeError(f"Huawei's compiler has changed, so start this process again. It was {first} and is {now}")
    usual_hash: Callable[[], str] = source.hash
    source.hash = lambda: hashlib.sha256(os.fsencode(usual_hash() + now)).hexdigest()
    stages = make_backend(target).add_stages.__globals__  # an import would give another copy of that module
    with _compiling:
        usual, stages["subprocess"] = stages["subprocess"], _Subprocess()
        try:
            return triton.compile(source, target=target, **rest)
        finally:
            stages["subprocess"] = usual


class _Remedied(triton.JITFunction):
    compile = property(lambda self: compile_with_remedies, lambda self, usual: None)  # Triton assigns its own


def remedied(kernel: Any) -> Any:
    """For a `@triton.jit` kernel that is about to run on an NPU. A launch that compiles nothing costs no more."""
    if type(kernel) is triton.JITFunction:
        kernel.__class__ = _Remedied
    return kernel
