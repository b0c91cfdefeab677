"""Sends `kernel[grid](...)`, `warmup` and `triton.compile` to the simulator's driver."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, make_dataclass
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import triton
import triton.compiler.compiler
import triton.compiler.errors
from triton.errors import TritonError

from .. import driver, options, source, toolchain
from ..backport import backport
from ..compiler import Compiled
from ..errors import CompileFailure
from ..session import current
from .patching import Patches

Launcher = Callable[..., Any]


class MLIRCompilationError(TritonError):
    """triton-ascend's error for a kernel that one of its passes, or the back end, refuses."""


@cache
def _also(fault: type, name: str) -> type:
    theirs = getattr(triton.compiler.errors, name, None)
    return type(fault.__name__, (fault, theirs), {"__module__": fault.__module__}) if theirs else fault


@contextmanager
def _refusing_as_the_driver() -> Iterator[None]:
    """A refusal stays a `CompileFailure`, and is also the exception that a test for an NPU expects."""
    try:
        yield
    except CompileFailure as fault:
        kind: type = type(fault)
        fault.__class__ = _also(kind, fault.raised_as or "")
        raise


def _packed(kernel: Any) -> source.KernelSource:
    """With the spellings of later releases, unless the block stands for triton-ascend 3.2.0."""
    return backport(source.pack(kernel)) if current().later else source.pack(kernel)


class CompiledKernel:
    def __init__(self, compiled: Compiled, signature: Mapping[str, str], constants: Mapping[str, Any]) -> None:
        self._compiled, self._signature, self._constants = compiled, signature, constants
        self.name = compiled.source.name
        self.asm = {"ttir": compiled.lowered["ttir"], "ttadapter": compiled.lowered["linalg"], "hivm": compiled.ir}
        self.metadata = SimpleNamespace(name=self.name, mix_mode=compiled.lowered["mode"], shared=1)
        self.n_regs = self.n_spills = 0

    def _init_handles(self) -> None:
        pass

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        """It takes every parameter that is not a `constexpr`, even those that were compiled in."""
        kernel = self._compiled.source
        names = [name for name in kernel.signature.parameters if name not in kernel.constexprs]

        def run(*args: Any, stream: Any = None) -> None:
            if len(args) not in (len(names), len(self._signature)):
                raise TypeError(f"{self.name}: takes {len(names)} arguments, got {len(args)}")
            given = dict(zip(names if len(args) == len(names) else self._signature, args, strict=True))
            values = {name: (kind, given[name]) for name, kind in self._signature.items()}
            driver.start(self._compiled, grid, values, self._constants)

        return run


def launch_script_kernel(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> CompiledKernel:
    """A grid of None only compiles."""
    call = driver.Call(_packed(kernel), args, kwargs)
    return CompiledKernel(call.compile() if grid is None else call.launch(grid), call.signature, call.constants)


@dataclass
class ASTSource:
    """Parameters are given by name or by number."""

    fn: Any
    signature: Any
    constants: Mapping[Any, Any] | None = None
    attrs: Any = None
    constexprs: Mapping[Any, Any] | None = None


def _compile(src: ASTSource, target: Any = None, options: Mapping[str, Any] | None = None) -> CompiledKernel:
    kernel = _packed(src.fn)
    names = list(kernel.signature.parameters)

    def by_name(table: Mapping[Any, Any]) -> dict[str, Any]:
        return {names[key] if isinstance(key, int) else key: value for key, value in table.items()}

    constants = by_name(src.constants or src.constexprs or {})
    kinds = by_name(dict(enumerate(src.signature.split(","))) if isinstance(src.signature, str) else src.signature)
    signature = {name: kinds[name].strip() for name in names if name in kinds and name not in constants}
    known = {name: value for name, value in (options or {}).items() if name in _option_names()}
    with _refusing_as_the_driver():
        return CompiledKernel(driver.compile_for(kernel, signature, constants, known), signature, constants)


def _option_names() -> list[str]:
    return sorted(options.accepted(current().later))


def _active_driver() -> SimpleNamespace:
    chip = current().chip
    cores = {"num_aicore": chip.cores, "num_vectorcore": 2 * chip.cores, "max_shared_mem": 1}
    utils = SimpleNamespace(
        get_device_properties=lambda _: cores,
        get_arch=lambda: chip.name,
        get_aicore_num=lambda: chip.cores,
        get_aivector_core_num=lambda: 2 * chip.cores,
    )

    def target() -> SimpleNamespace:
        return SimpleNamespace(backend="npu", arch=os.environ.get("TRITON_ASCEND_ARCH") or chip.name, warp_size=0)

    return SimpleNamespace(
        utils=utils,
        get_current_device=lambda: 0,
        get_current_stream=lambda *_: 0,
        get_current_target=target,
        get_active_torch_device=lambda: torch.device("npu"),
        get_device_interface=lambda: torch.npu,  # type: ignore[attr-defined]
        get_benchmarker=lambda: triton.testing.do_bench,
    )


def install(patches: Patches, launch: Launcher) -> None:
    upstream_jit = triton.jit

    def jit(fn: Any = None, *, options: Mapping[str, Any] | None = None, **settings: Any) -> Any:
        if fn is None:
            return lambda fn: jit(fn, options=options, **settings)
        kernel = upstream_jit(fn, **settings)
        kernel.bishengir_option = options
        return kernel

    def run(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Any:
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        kwargs |= getattr(kernel, "bishengir_option", None) or {}
        with _refusing_as_the_driver():
            return (
                launch_script_kernel(kernel, None, *args, **kwargs) if warmup else launch(kernel, grid, *args, **kwargs)
            )

    active = _active_driver()
    patches.set(triton, jit=jit, compile=_compile, __version__=toolchain.FRONT_END)
    patches.set(triton.JITFunction, run=run)
    patches.set(type(triton.runtime.driver), active=active)
    patches.set(triton.compiler.errors, MLIRCompilationError=MLIRCompilationError)
    for module in (triton.compiler, triton.compiler.compiler):
        patches.set(module, compile=_compile, ASTSource=ASTSource, AttrsDescriptor=SimpleNamespace)
    patches.module("triton.backends.ascend")
    patches.module("triton.backends.ascend.compiler", NPUOptions=make_dataclass("NPUOptions", _option_names()))
    patches.module("triton.backends.ascend.driver", NPUUtils=lambda: active.utils)
    patches.module("triton.runtime.libentry", libentry=lambda: lambda kernel: kernel)
