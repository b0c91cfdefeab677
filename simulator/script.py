"""Runs a script that was written for an NPU: its tensors stay on the CPU, and its kernels go to the virtual chip."""

import ctypes
import os
import runpy
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import make_dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.language.extra import libdevice
from triton.runtime import Autotuner

from . import source
from .backport import backport
from .compiler import OPTIONS
from .memory import POISON
from .session import current, launch

HBM_BYTES = 64 * 2**30
# What triton-ascend has and upstream Triton lacks. A kernel only names these; the front end has the real ones.
_EXTENSIONS = (
    *("compile_hint", "extract_slice", "get_element", "insert_slice", "multibuffer", "parallel"),
    *("sync_block_all", "sync_block_set", "sync_block_wait"),
)
_MATH = ("atan", "isinf", "isnan", "log1p", "pow", "tan", "tanh")
_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)


class _Npu(str):
    """What `tensor.device` gives. It is a string because torch accepts one wherever it accepts a device."""

    type, index = "npu", 0  # type: ignore[assignment]


def _on_cpu(value: Any) -> Any:
    names_npu = isinstance(value, str) and value.partition(":")[0] == "npu"
    return "cpu" if names_npu else value


def _with_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(_on_cpu, args), **{key: _on_cpu(kwargs[key]) for key in kwargs})


class _NpuIsCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = _with_cpu(function)(*args, **kwargs or {})
        if isinstance(result, torch.device) and result.type == "cpu":
            return result if function is torch.device and args[:1] == ("cpu",) else _Npu("npu:0")
        if (
            function in _UNINITIALISED
            and type(result) is torch.Tensor
            and result.is_cpu
            and not current().sample
            and not current().compile_only
        ):
            storage = result.untyped_storage()  # not with a torch op, which a script's profiler would count
            ctypes.memset(storage.data_ptr(), POISON, storage.nbytes())
        return result


def _module(name: str, **contents: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(contents, __spec__=ModuleSpec(name, None), __path__=[])
    return module


def _builtin(name: str) -> Callable[..., Any]:
    def only_in_a_kernel(*_: Any, **__: Any) -> None:
        raise ValueError(f"{name} can be called only inside a kernel")

    only_in_a_kernel.__name__, only_in_a_kernel.__module__ = name, "triton.language"
    return only_in_a_kernel


def _runtime() -> ModuleType:
    """`torch.npu`, for one device that has always finished its work."""
    chip, stream = current().chip, SimpleNamespace(synchronize=lambda: None)
    cores = {"cube_core_num": chip.cores, "vector_core_num": 2 * chip.cores}
    return _module(
        "torch_npu.npu",
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        get_device_name=lambda *_: chip.name,
        get_device_properties=lambda *_: SimpleNamespace(name=chip.name, total_memory=HBM_BYTES, **cores),
        device=lambda _: nullcontext(),
        current_stream=lambda *_: stream,
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(
            ("set_device", "synchronize", "empty_cache", "manual_seed", "manual_seed_all"), lambda *_: None
        ),
    )


def _driver() -> SimpleNamespace:
    chip = current().chip
    cores = {"num_aicore": chip.cores, "num_vectorcore": 2 * chip.cores, "max_shared_mem": 1}
    return SimpleNamespace(
        utils=SimpleNamespace(get_device_properties=lambda _: cores),
        get_current_device=lambda: 0,
        get_current_target=lambda: SimpleNamespace(backend="npu", arch=chip.name, warp_size=0),
    )


def launch_script_kernel(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
    """`launch`, with the spellings of later releases unless the block stands for triton-ascend 3.2.0."""
    packed = source.pack(kernel)
    launch(backport(packed) if current().vector_cores == 2 else packed, grid, *args, **kwargs)


def _autotune(configs: Sequence[Any], *_: Any, prune_configs_by: Any = None, **__: Any) -> Callable[[Any], Any]:
    """`triton.autotune`, less the arguments that only tuning needs, of which triton-ascend has more."""
    return lambda kernel: Autotuner(
        kernel, kernel.arg_names, configs, [], None, None, prune_configs_by=prune_configs_by
    )


def _run_untuned(tuner: Any, /, *args: Any, **kwargs: Any) -> None:
    """Launch with the first configuration that the kernel's own pruning leaves."""
    named, configs = dict(zip(tuner.arg_names, args, strict=False)), tuner.configs
    if tuner.early_config_prune:
        configs = tuner.early_config_prune(configs, named, **kwargs)
    if configs[0].pre_hook:
        configs[0].pre_hook(named | kwargs | configs[0].kwargs)
    tuner.fn.run(*args, **kwargs | configs[0].kwargs)


@contextmanager
def npu_stand_in(launch: Callable[..., None] = launch_script_kernel) -> Iterator[None]:
    """Inside, `kernel[grid](...)` is `launch(kernel, grid, ...)`. Import an NPU library inside, too."""
    run_backward = torch.autograd._engine_run_backward  # type: ignore[attr-defined]

    def run_kernel(kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> None:
        with torch._C.DisableTorchFunction():
            launch(kernel, grid, *args, **kwargs)

    def backward_on_npu(*args: Any, **kwargs: Any) -> Any:
        with _NpuIsCpu():  # torch suspends a mode inside each call that it sees, and `backward` is one
            return run_backward(*args, **kwargs)

    runtime = _runtime()
    extension = _module("triton.language.extra.cann.extension", **{name: _builtin(name) for name in _EXTENSIONS})
    cann = _module("triton.language.extra.cann", extension=extension, libdevice=libdevice)
    compiler = _module("triton.backends.ascend.compiler", NPUOptions=make_dataclass("NPUOptions", list(OPTIONS)))
    modules = (_module("torch_npu", npu=runtime), runtime, cann, extension, compiler)
    added = {module.__name__: module for module in modules} | {f"{cann.__name__}.libdevice": libdevice}
    replaced = {name: sys.modules[name] for name in added.keys() & sys.modules.keys()}
    with ExitStack() as stack:
        for owner, name, value in (
            (torch, "npu", runtime),
            (torch.Tensor, "npu", lambda tensor, *_, **__: tensor),
            (torch.Tensor, "is_npu", True),
            (torch.nn.Module, "npu", lambda module, *_, **__: module),
            (torch.autograd, "_engine_run_backward", backward_on_npu),
            (torch.autocast, "__init__", _with_cpu(torch.autocast.__init__)),
            *((torch, name, _with_cpu(getattr(torch, name))) for name in ("get_autocast_dtype", "is_autocast_enabled")),
            (triton, "autotune", _autotune),
            (Autotuner, "run", _run_untuned),
            (triton.JITFunction, "run", run_kernel),
            (type(triton.runtime.driver), "active", _driver()),
            (triton.language.extra, "cann", cann),
            *((triton.language.math, name, _builtin(name)) for name in _MATH),
        ):
            stack.enter_context(patch.object(owner, name, value, create=True))
        # Libraries ask CANN for the size of UB unless this names it.
        stack.enter_context(patch.dict(os.environ, ASCEND_UB_CAPACITY_BITS=str(8 * current().chip.capacity["ub"])))
        stack.enter_context(_NpuIsCpu())
        sys.modules.update(added)
        try:
            yield
        finally:  # only these: unloading what the script has imported would break compiled libraries
            for name in added:
                del sys.modules[name]
            sys.modules.update(replaced)


def run_script(path: Path) -> None:
    """As `python path` would on an NPU. Use it inside `simulate`, which records the launches."""
    beside = [str(path.resolve().parent), *sys.path]
    with npu_stand_in(), patch.object(sys, "argv", [str(path)]), patch.object(sys, "path", beside):
        runpy.run_path(str(path), run_name="__main__")
