"""The kernels that an operator may call although its spec does not write them: `top` and `rounded`."""

import ast

from ..graph import (
    F32,
    I32,
    UNIT,
    Axis,
    DType,
    Kernel,
    Param,
    Phase,
    Role,
    Schedule,
    Size,
    Stage,
    Store,
    Value,
    Walk,
    first_ragged,
    ops,
)
from ..targets import TARGETS
from .syntax import Syntax, callee

ARGUMENTS = {"top": ["x", "into", "among"], "rounded": ["x", "dtype"]}
ROUNDED_ROW, ROUNDED_BLOCK = 1024, 8192  # the most elements


def supplied_kernel(syntax: Syntax, call: ast.Call, given: dict[str, ast.expr], x: Param) -> Kernel:
    """Calls on tensors of one type share it."""
    kernel = (_top if callee(call) == "top" else _rounding)(syntax, call, given, x.axes)
    kernel.supplied = True
    return syntax.supplied.setdefault(kernel.name, kernel)


def _top(syntax: Syntax, call: ast.Call, given: dict[str, ast.expr], axes: tuple[Axis, ...]) -> Kernel:
    into, where = syntax.lookup(given["into"], Axis), syntax.at(call)
    if len(axes) < 2 or into in axes or into.terms != ((into,),) or into.ragged or first_ragged(axes) == axes[-1]:
        syntax.fail(call, "`top` ranks the rows of an f32 tensor, `into` a plain axis that it does not have")
    params = [
        Param("x", Role.INPUT, F32, axes, where),
        Param("among", Role.INPUT, I32, axes[:-1], where),
        Param("indices", Role.OUT, I32, (*axes[:-1], into), where),
        Param("values", Role.OUT, F32, (*axes[:-1], into), where),
    ]
    return Kernel("_".join(["top", *(axis.name for axis in (*axes, into))]), "", params, [], where, ranks=True)


def _rounding(syntax: Syntax, call: ast.Call, given: dict[str, ast.expr], axes: tuple[Axis, ...]) -> Kernel:
    """Its tasks walk blocks of the last axis and of the longest other one."""
    dtype, where, walked = syntax.lookup(given["dtype"], DType), syntax.at(call), [a for a in axes if a != UNIT]
    ragged = [axis for axis in axes if axis.ragged]
    plain = not any(axis.cut or axis.leader != axis for axis in axes)
    if not walked or not plain or dtype.kind != "float" or ragged and (len(ragged), axes[1]) != (1, ragged[0]):
        problem = "`rounded` takes an f32 tensor and a float type. Only its second axis may be ragged, and none cut"
        syntax.fail(call, f"{problem}: otherwise assign it to an `Out` in a kernel")
    rows = ragged[0] if ragged else max(walked[:-1], key=lambda axis: axis.typical, default=None)
    x, y = Param("x", Role.INPUT, F32, axes, where), Param("y", Role.OUT, dtype, axes, where)
    tasks = [Walk(axis, blocked=axis in (rows, walked[-1])) for axis in walked]
    kernel = Kernel("_".join(["to", dtype.name, *(axis.name for axis in walked)]), "", [x, y], tasks, where)
    kernel.stages = [stage := Stage("round", "vector", None, Phase.BEFORE, where)]
    read = Value(ops.TENSOR, (), kernel.lanes(axes), F32, where, params=(x,))
    kernel.stores, kernel.naming = [Store(y, read, stage, where)], {read: x.name}
    return kernel


def supplied_schedules(kernel: Kernel) -> list[Schedule]:
    *rows, last = (walk.axis for walk in kernel.tasks if walk.blocked)
    width = min(ROUNDED_ROW, 1 << (max(last.at_most, 16) - 1).bit_length())
    blocks = {last: Size(True, width, kernel.where)}
    blocks |= {axis: Size(True, ROUNDED_BLOCK // width, kernel.where) for axis in rows}
    return [Schedule(kernel, target, kernel.where, blocks=blocks, tiles={"": {}}) for target in TARGETS]
