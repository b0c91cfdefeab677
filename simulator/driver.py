"""What triton-ascend's driver does with `kernel[grid](...)`: it binds the arguments, compiles and launches."""

import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from . import options, source
from .compiler import Compiled, Request, compile_kernel
from .errors import Fault, GridTooLarge, HostPointer, KernelWarning
from .launcher import Launch, execute
from .memory import View
from .session import Run, current, in_block
from .source import KernelSource
from .tensors import GlobalMemory, count_unwritten, is_on_host

MAX_GRID = 65535
Grid = Sequence[int] | Callable[[dict[str, Any]], Sequence[int]]
_TRITON_NAMES = {"bool": "i1", "int1": "i1", "bfloat16": "bf16", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5"}


def launch(kernel: Any, grid: Grid, *args: Any, **kwargs: Any) -> None:
    """Do what `kernel[grid](*args, **kwargs)` does on an NPU, with CPU tensors."""
    Call(kernel, args, kwargs).launch(grid)


@contextmanager
def _recording_faults(run: Run) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        run.faults.append(fault)
        raise


def compile_for(
    kernel: KernelSource, signature: dict[str, str], constants: Mapping[str, Any], given: Mapping[str, Any]
) -> Compiled:
    """`signature` has Triton's name for the type of each run-time argument, and `given` the launch options."""
    run, packed = current(), {name: source.constant(value) for name, value in constants.items()}
    chosen = options.effective(kernel.name, given, run.later)
    request = Request(
        kernel, signature, packed, chosen, run.chip, run.backend, run.later, run.time_limit, run.later_defaults
    )
    with _recording_faults(run):
        compiled = compile_kernel(request)
    run.compiles += 1
    run.noted |= {note: note for note in compiled.notes}
    return compiled


class Call:
    """A kernel with its arguments. For compiling alone, a dtype can stand for a tensor."""

    def __init__(self, kernel: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.kernel = packed = source.pack(kernel)
        parameters = packed.signature.parameters
        self.options = {name: value for name, value in kwargs.items() if name not in parameters}
        bound = packed.signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in parameters})
        bound.apply_defaults()
        self.arguments = dict(bound.arguments)
        self.signature: dict[str, str] = {}
        self.constants: dict[str, Any] = {}
        for name, value in self.arguments.items():
            is_one = type(value) is int and value == 1 and name not in packed.unspecialised
            if name not in packed.constexprs and value is not None and not is_one:
                self.signature[name] = _type_of(name, value, str(parameters[name].annotation))
            elif callable(value):
                raise TypeError(f"{name}: triton-ascend takes nothing that can be called as a compile-time argument")
            else:
                self.constants[name] = value

    def compile(self) -> Compiled:
        return compile_for(self.kernel, self.signature, self.constants, self.options)

    def launch(self, grid: Grid) -> Compiled:
        compiled = self.compile()
        values = {name: (kind, self.arguments[name]) for name, kind in self.signature.items()}
        start(compiled, grid(self.arguments) if callable(grid) else grid, values, self.constants)
        return compiled


def _type_of(name: str, value: Any, annotation: str) -> str:
    if declared := re.fullmatch(r"(?:[\w.]+\.)?(u?)int(\d+)", annotation):
        return f"{declared[1] or 'i'}{declared[2]}"
    if isinstance(value, bool):
        return "i1"
    if isinstance(value, int):
        return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
    if isinstance(value, float):
        return "fp32"
    if not isinstance(value, torch.dtype) and not hasattr(value, "data_ptr"):
        raise TypeError(f"{name}: expected a tensor or one of Python's numbers, got {type(value).__name__}")
    dtype = str(getattr(value, "dtype", value)).rpartition(".")[2]
    short = _TRITON_NAMES.get(dtype) or dtype.replace("float", "fp").replace("uint", "u").replace("int", "i")
    if not re.fullmatch(r"(fp|bf|u|i)\d\w*", short):
        raise TypeError(f"{name}: Triton has no tensors of {dtype}")
    return ("*k" if re.search(r"\bconst\b", annotation) else "*") + short


def _sizes(grid: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, grid))
    except TypeError:
        sizes = ()
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(f"grid: expected one to three sizes, got {grid!r}")
    return sizes


def _value(name: str, kind: str, value: Any, memory: GlobalMemory) -> Any:
    """A run-time argument, for the virtual core."""
    if not kind.startswith("*"):
        bits = int(re.findall(r"\d+", kind)[0])
        if "f" in kind:
            return float(np.float32(value))
        return int(bool(value)) if bits == 1 else (operator.index(value) + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
    tensor = _tensor(value)
    if not isinstance(tensor, torch.Tensor) or not tensor.is_cpu:
        raise TypeError(f"{name}: expected a CPU tensor, got {getattr(tensor, 'device', type(tensor).__name__)}")
    element = kind.lstrip("*k").replace("fp", "f").replace("u", "i")
    return memory.argument(name, tensor, "i8" if element == "i1" else element)


def _check_on_npu(compiled: Compiled, values: Mapping[str, tuple[str, Any]], checks_all: bool) -> None:
    """Releases after 3.2.0 check every pointer. 3.2.0 checks none, and the chip stops at the first that it follows."""
    for position, (name, (_, value)) in enumerate(values.items()):
        if is_on_host(_tensor(value)) and _tensor(value).numel() and (checks_all or compiled.uses(position)):
            problem = f"Pointer argument `{name}` cannot be accessed from Triton (cpu tensor?). Move it with `.npu()`"
            raise HostPointer(compiled.source.name, compiled.source.site, problem)


def _tensor(value: Any) -> Any:
    """`triton.reinterpret` wraps one."""
    return getattr(value, "base", value)


def start(
    compiled: Compiled, grid: Sequence[int], values: Mapping[str, tuple[str, Any]], constants: Mapping[str, Any]
) -> None:
    """`values` has the type and the value of each run-time argument."""
    run, memory, sizes = current(), GlobalMemory(), _sizes(grid)
    with _recording_faults(run), torch._C.DisableTorchFunction():
        if math.prod(sizes) > MAX_GRID and not compiled.loops_over_programs:
            problem = (
                f"the grid {sizes} has {math.prod(sizes)} programs, and a launch may have {MAX_GRID} "
                "unless TRITON_ALL_BLOCKS_PARALLEL=1"
            )
            raise GridTooLarge(compiled.source.name, compiled.source.site, problem)
        _check_on_npu(compiled, values, run.later)
        arguments = {name: _value(name, kind, value, memory) for name, (kind, value) in values.items()}
        views = {name: view for name, view in arguments.items() if isinstance(view, View)}
        extents = {name: view.allocation.end - view.allocation.start for name, view in views.items()}
        record = Launch(compiled, sizes, run.chip, extents, constants, run.warm_l2)
        try:
            if not run.compile_only and not options.switched_on("TRITON_COMPILE_ONLY"):
                steers = not any("f" in view.element for view in views.values())
                stored = execute(record, arguments, memory.holder, in_block(), None if steers else run.sample)
                for name, view in views.items() if run.computes else ():
                    _note_unwritten(
                        run, compiled, name, _tensor(values[name][1]), stored.get(view.allocation.memory, [])
                    )
        finally:
            memory.release()
    run.noted |= {warning: warning for warning in record.warnings}
    run.launches.append(record)


def _note_unwritten(run: Run, compiled: Compiled, name: str, tensor: torch.Tensor, stored: Sequence[View]) -> None:
    """A later launch may fill the rest, so it withdraws the warning."""
    is_output = name in compiled.lowered["outputs"]
    if is_output or stored:
        about, left = vars(tensor.untyped_storage()).setdefault("identity", object()), count_unwritten(tensor, stored)
        run.noted.pop(about, None)
        if left and is_output:
            problem = f"{left} of the {tensor.numel()} elements of `{name}` are left unwritten"
            run.noted[about] = KernelWarning(compiled.source.name, compiled.source.site, problem)
