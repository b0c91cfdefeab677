"""`cubeloom doctor`: what is installed, and what will work with it."""

import base64
import hashlib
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
FIRST_ASCEND_TRITON = (3, 2, 0)
_NO_PACKAGE = "not installed"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return _NO_PACKAGE


def _release(version: str) -> tuple[int, ...]:
    """The numbers at its start. A version that is not known has none."""
    found = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, found[0].split("."))) if found else ()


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
    if importlib.import_module("torch").version.hip:
        return f"no: {device} is an AMD GPU (ROCm), and the kernels need NVIDIA's"
    if versions["triton-ascend"] != _NO_PACKAGE:
        return "no: triton-ascend overwrites upstream Triton; use another environment"
    if _release(versions["triton"]) < LEAST_CUDA_TRITON:
        return "no: the kernels need Triton {}.{} or later".format(*LEAST_CUDA_TRITON)
    return f"yes: {device}"


def _overwritten() -> bool:
    """Whether a file of triton-ascend is gone, or is upstream Triton's. The two install into one folder."""
    upstream = metadata.files("triton") if _version("triton") != _NO_PACKAGE else None
    theirs = {str(file): file.hash.value for file in upstream or () if file.hash}
    own = metadata.distribution("triton-ascend")
    # `files` leaves out those that are gone, from Python 3.12 on.
    for name, digest in re.findall(r"^(triton/\S+\.py),sha256=([\w-]+)", own.read_text("RECORD") or "", re.MULTILINE):
        if not (path := Path(str(own.locate_file(name)))).exists():
            return True
        found = base64.urlsafe_b64encode(hashlib.sha256(path.read_bytes()).digest()).decode().rstrip("=")
        if found != digest and found == theirs.get(name):
            return True
    return False


def _mismatch(versions: dict[str, str]) -> str | None:
    """What is wrong with triton-ascend's company. Its later releases depend on upstream Triton, and cover it."""
    ascend, cann = _release(versions["triton-ascend"])[:3], _release(versions["CANN"])[:2]
    first = ascend == FIRST_ASCEND_TRITON
    if ascend < FIRST_ASCEND_TRITON:
        return "the kernels need triton-ascend 3.2.0 or later"
    if (first and versions["triton"] != _NO_PACKAGE) or _overwritten():
        return "upstream Triton and triton-ascend overwrite each other; uninstall both, then install triton-ascend"
    if versions["CANN"].startswith("not found"):
        return "CANN is not set up; source its set_env.sh"
    if cann and cann < (least := (8, 5) if first else (9, 0)):
        return "triton-ascend {} needs CANN {}.{}".format(versions["triton-ascend"], *least)
    if first and cann >= (9, 1):
        return "triton-ascend 3.2.0 fails on CANN 9.1 and later; install a later release from Huawei's index"
    if first and _release(versions["torch"]) >= (2, 14):
        return "triton-ascend 3.2.0 cannot build its launcher with torch 2.14 or later, which needs C++20"
    if missing := [name for name in ("pybind11", "setuptools") if _version(name) == _NO_PACKAGE]:
        return f"triton-ascend needs {' and '.join(missing)}"
    return None


def _npu(versions: dict[str, str]) -> str:
    if missing := [name for name in ("torch_npu", "triton-ascend") if versions[name] == _NO_PACKAGE]:
        return f"no: it needs {' and '.join(missing)}"
    if mismatch := _mismatch(versions):
        return f"no: {mismatch}"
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
