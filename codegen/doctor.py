"""`cubeloom doctor`: what is installed, and what will work with it."""

import importlib
import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from .. import __version__
from ..simulator import toolchain

LEAST_CUDA_TRITON = (3, 6)
_NO_PACKAGE = "not installed"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return _NO_PACKAGE


def _cann() -> str:
    """Its `set_env.sh` exports the folder, in which the compiler has a file of `name=value` lines."""
    if not (home := os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")):
        return "not found: ASCEND_HOME_PATH is not set"
    for path in (*Path(home).glob("compiler/version.info"), *Path(home).glob("*/ascend_toolkit_install.info")):
        if found := re.search(r"^version=(\S+)", path.read_text(errors="replace"), re.IGNORECASE | re.MULTILINE):
            return f"{found[1]} in {home}"
    return f"an unknown version in {home}"


def _accelerator(kind: str, module: str) -> tuple[str | None, str]:
    """The first device's name, or else why there is none."""
    try:
        importlib.import_module(module)
        runtime = getattr(importlib.import_module("torch"), kind)
        return (runtime.get_device_name(), "") if runtime.is_available() else (None, f"{module} sees no device")
    except Exception as error:  # a broken driver can raise anything, and that is the finding
        return None, f"{module} does not load: {type(error).__name__}: {error}"


def _cpu() -> str:
    if not toolchain.missing():
        return f"yes: the toolchain is in {toolchain.root()}"
    return f"no: {toolchain.obstacle() or 'run `cubeloom toolchain install`'}"


def _cuda(versions: dict[str, str]) -> str:
    device, problem = _accelerator("cuda", "torch")
    if not device:
        return f"no: {problem}"
    if versions["triton-ascend"] != _NO_PACKAGE:
        return "no: triton-ascend overwrites upstream Triton; use another environment"
    if tuple(map(int, re.findall(r"\d+", versions["triton"])[:2])) < LEAST_CUDA_TRITON:
        return "no: the kernels need Triton {}.{} or later".format(*LEAST_CUDA_TRITON)
    return f"yes: {device}"


def _npu(versions: dict[str, str]) -> str:
    if missing := [name for name in ("torch_npu", "triton-ascend") if versions[name] == _NO_PACKAGE]:
        return f"no: it needs {' and '.join(missing)}"
    if versions["triton"] != _NO_PACKAGE:
        return "no: upstream Triton and triton-ascend overwrite each other; uninstall both, then install triton-ascend"
    device, problem = _accelerator("npu", "torch_npu")
    if not device:
        return f"no: {problem}"
    if not device.startswith(("Ascend910B", "Ascend910_93")):
        return f"no: the kernels are for Atlas A2 and A3, and this is {device}"
    cores = "one vector core" if versions["triton-ascend"].startswith("3.2.0") else "both vector cores"
    return f"it should: {device}, with {cores} in pipelines. Nothing has been run on an NPU yet"


def installed() -> dict[str, str]:
    packages = {name: _version(name) for name in ("torch", "triton", "triton-ascend", "torch_npu")}
    return {"cubeloom": __version__, "Python": platform.python_version(), **packages, "CANN": _cann()}


def findings() -> Iterator[tuple[str, str]]:
    yield from (versions := installed()).items()
    yield "CPU tensors, tuning for Ascend", _cpu()
    yield "CUDA tensors", _cuda(versions)
    yield "NPU tensors", _npu(versions)
