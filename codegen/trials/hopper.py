"""Compiles CUDA kernels for sm_90 with no GPU present."""

import importlib
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from ..errors import CubeloomError
from ..graph import Kernel
from .cases import Case
from .subject import Subject

_TYPES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.int8: "i8",
}


def compile_for_hopper(subject: Subject, kernel: Kernel, case: Case, groups: bool = False) -> Any:
    """The kernel as a launch would compile it. Raises if it needs more shared memory than the GPU has.

    With `groups`, as warp groups; or None, where it would not run as those.
    """
    compiled, devices = [], subject.module("device")
    device = devices.Cuda(torch.device("cpu"))
    device.has_groups = groups and devices.is_known_triton()
    launch, dtypes = subject.module(f"{subject.family.name}.launch"), subject.family.dtypes
    problem = launch.Problem(**case.extents, **{dtype.name: case.torch_type(dtype) for dtype in dtypes})
    if groups and not getattr(launch, f"{kernel.name}_fits")(device, problem):
        return None

    def start(function: Any, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if function.__name__ == kernel.name:
            compiled.append(_compile(function, args, kwargs))
            if compiled[-1].metadata.shared > device.capacity:
                raise OutOfResources(compiled[-1].metadata.shared, device.capacity, "shared memory")

    device.start = start
    try:
        subject.launcher(kernel, case, device)()
    except OutOfResources as error:
        needs = f"needs {error.required} bytes of shared memory on sm_90, which has {error.limit}"
        raise CubeloomError(f"`{kernel.name}` {needs}") from None
    return compiled[-1]


def _compile(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    constants = {name: value for name, value in kwargs.items() if name in function.arg_names}
    signature, aligned = {}, {}
    for position, (param, value) in enumerate(zip(function.params, args, strict=False)):
        if value is None:
            constants[param.name] = None
            continue
        is_tensor, is_count = isinstance(value, torch.Tensor), isinstance(value, int)
        signature[param.name] = (
            f"*{_TYPES[value.dtype]}" if is_tensor else ("i32" if abs(value) < 2**31 else "i64") if is_count else "fp32"
        )
        if is_tensor or (is_count and value % 16 == 0 and not param.do_not_specialize):
            aligned[position,] = [["tt.divisibility", 16]]
    signature = {name: signature.get(name, "constexpr") for name in function.arg_names}
    is_gluon = function.__module__.endswith(".hopper")
    kind = importlib.import_module("triton.experimental.gluon._runtime").GluonASTSource if is_gluon else ASTSource
    source = kind(function, signature, constants, aligned)
    options = {name: value for name, value in kwargs.items() if name not in constants}
    return (getattr(function, "compile", None) or triton.compile)(
        source, target=GPUTarget("cuda", 90, 32), options=options
    )
