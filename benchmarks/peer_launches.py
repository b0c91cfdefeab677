"""Gives each launch of a library's kernel to the simulator, and records how far it gets.

Where no setting works, Triton's own interpreter does the launch, so that the kernels after it still get right inputs.
"""

import ast
import inspect
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from peer_case import TOLERANCE, relative_error
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

from cubeloom import simulator
from cubeloom.simulator.stand_in.jit import launch_script_kernel

CHIP, CORES = "Ascend910B2", 2  # with few cores, a persistent kernel goes round its loop even at a small shape
COMPILE_SECONDS, RUN_SECONDS = 15, 20
BACKENDS = ("1.2.0", "1.1.0", "1.0.0")
PASSES = {"enable_linearize": True, "enable_select_analysis": True}  # optional in the front end of 3.2.0
STAGES = ("launched", "compiles", "runs", "matches")


@dataclass
class Outcome:
    """One launch, under the setting that got furthest."""

    kernel: str
    stage: str
    setting: str
    cause: str = ""
    detail: str = ""
    others: str = ""  # what stopped the other settings that were tried

    @property
    def rank(self) -> int:
        return STAGES.index(self.stage)


def kernel_name(file: str, function: str) -> str:
    return re.sub(r".*/(fla|liger_kernel)/", "", file).removesuffix(".py") + f":{function}"


@contextmanager
def deadline(seconds: int) -> Iterator[None]:
    def expire(*_: Any) -> None:
        raise TimeoutError(f"not finished after {seconds} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(seconds)
    try:
        yield
    finally:
        signal.alarm(0)


def diagnose(error: Exception) -> tuple[str, str, str]:
    """The stage that was reached, the cause, and the telling part of the message."""
    if not isinstance(error, simulator.Fault):
        return "compiles", "too slow to simulate", str(error)
    lines = [line for line in re.sub(r"/\S*/", "", error.problem).splitlines() if line.strip()]
    if type(error) is not simulator.CompileFailure:
        stage = "launched" if isinstance(error, simulator.CompileFailure) else "compiles"
        return stage, type(error).__name__, f"line {error.site.line}: {lines[0][:200]}"
    if "Stack dump:" in error.problem:
        return "launched", "front end", "crashed"
    telling = next((line.partition("error: ")[2] for line in lines if "error: " in line), lines[-1])
    return "launched", "front end" if "front end" in lines[0] else "back end", telling.strip()[:160]


def interpret(kernel: Any, grid: Any, arguments: dict[str, Any]) -> bool:
    """Whether the interpreter could do the launch."""

    def call(helper: Any, *args: Any, **kwargs: Any) -> Any:
        return interpreter.InterpretedFunction(helper.fn)(*args, **kwargs)

    def window(offsets: Any, sizes: Any, strides: Any) -> tuple[slice, ...]:
        numbers = [[int(getattr(item, "value", item)) for item in each] for each in (offsets, sizes, strides)]
        return tuple(slice(start, start + size * step, step) for start, size, step in zip(*numbers, strict=True))

    def tile(data: Any, like: Any) -> Any:
        return tl.tensor(interpreter.TensorHandle(data, like.dtype), tl.block_type(like.dtype, list(data.shape)))

    def extract_slice(whole: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
        return tile(whole.handle.data[window(offsets, sizes, strides)].copy(), whole)

    def insert_slice(whole: Any, part: Any, offsets: Any, sizes: Any, strides: Any) -> Any:
        data = whole.handle.data.copy()
        data[window(offsets, sizes, strides)] = part.handle.data
        return tile(data, whole)

    def tanh(x: Any) -> Any:
        return 1 - 2 / (tl.exp(2 * x) + 1)

    def visit_for(transformer: ast.NodeTransformer, loop: ast.For) -> ast.AST:
        """The interpreter counts with Python's integers, and makes a tensor of whatever is assigned."""
        if "static_range" not in ast.unparse(loop.iter):
            loop.body[:0] = ast.parse("{0} = {0}".format(ast.unparse(loop.target))).body
        return transformer.generic_visit(loop)

    def arange(_: Any, start: int, end: int) -> Any:
        """On Ascend a tile's size need not be a power of two."""
        return tl.tensor(
            interpreter.interpreter_builder.create_make_range(None, start, end), tl.block_type(tl.int32, [end - start])
        )

    missing = {"extract_slice": extract_slice, "insert_slice": insert_slice, "tanh": tanh}
    scope = kernel.fn.__globals__
    with ExitStack() as stack:
        stack.enter_context(patch.object(triton.JITFunction, "__call__", call))
        stack.enter_context(patch.object(interpreter.ASTTransformer, "visit_For", visit_for, create=True))
        exact = interpreter.interpreter_semantic._str_to_dot_input_precision("ieee")  # in place of hf32
        stack.enter_context(patch.multiple(TritonSemantic, arange=arange, _str_to_dot_input_precision=lambda *_: exact))
        stack.enter_context(patch("triton._utils.is_power_of_two", lambda _: True))
        stack.enter_context(patch.multiple(tl, create=True, **missing))
        stack.enter_context(patch.multiple(libdevice, tanh=tanh, log1p=lambda x: tl.log(1 + x)))
        for name in {*missing, "rsqrt"} & scope.keys():  # the interpreter replaces builtins only in their modules
            stack.callback(scope.__setitem__, name, scope[name])
            scope[name] = partial(lambda name, *args, **kwargs: getattr(tl, name)(*args, **kwargs), name)
        known = {name: value for name, value in arguments.items() if name in kernel.arg_names}
        try:
            interpreter.InterpretedFunction(kernel.fn).run(grid=grid, warmup=False, **known)
        except triton.InterpreterError as error:
            print(f"  the interpreter cannot run {kernel.__name__}: {error}", file=sys.stderr)
            return False
    return True


@dataclass
class Recorder:
    """With `cross_check`, a launch must also agree with the interpreter, which finds the kernel at fault."""

    cross_check: bool = False
    outcomes: list[Outcome] = field(default_factory=list)

    def launch(self, kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> None:
        arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        tensors = {name: value.data for name, value in arguments.items() if torch.is_tensor(value)}
        saved = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in tensors.values()]

        def restore() -> None:
            for storage, copy in saved:
                storage.copy_(copy)

        wanted = {}
        if self.cross_check and interpret(kernel, grid, arguments):
            wanted = {name: tensor.clone() for name, tensor in tensors.items()}
        tries = []
        for options in ({}, PASSES):
            for backend in BACKENDS:
                restore()
                tries.append(_attempt(kernel, grid, arguments | options, backend, wanted))
                if not tries[-1].cause:
                    self._record(tries[-1], tries)
                    return
                if tries[-1].cause in ("front end", "too slow to simulate"):  # another back end would not help
                    break
        self._record(max(tries, key=lambda outcome: outcome.rank), tries)
        restore()
        interpret(kernel, grid, arguments)

    def _record(self, best: Outcome, tries: list[Outcome]) -> None:
        best.others = "; ".join(f"{each.setting}: {each.cause}" for each in tries if each is not best)
        self.outcomes.append(best)


def _attempt(kernel: Any, grid: Any, arguments: dict[str, Any], backend: str, wanted: dict[str, Any]) -> Outcome:
    name = kernel_name(inspect.getfile(kernel.fn), kernel.__name__)
    setting = backend + " with passes" * (PASSES.keys() <= arguments.keys())
    try:
        with simulator.simulate(CHIP, backend, cores=CORES, compile_only=True, time_limit=COMPILE_SECONDS):
            launch_script_kernel(kernel, grid, **arguments)
        with simulator.simulate(CHIP, backend, cores=CORES, time_limit=COMPILE_SECONDS), deadline(RUN_SECONDS):
            launch_script_kernel(kernel, grid, **arguments)
    except (simulator.Fault, TimeoutError) as error:
        stage, cause, detail = diagnose(error)
        return Outcome(name, stage, setting, cause, detail)
    for key, exact in wanted.items():
        written = exact.isfinite()
        if not (error := relative_error(arguments[key].data[written], exact[written])) <= TOLERANCE:
            return Outcome(name, "runs", setting, "mismatch", f"`{key}` is {error:.2g} from the interpreter's")
    return Outcome(name, "runs", setting)
