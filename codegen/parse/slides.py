"""Reads `slide`, `unfold` and `fold`.

`unfold(x)` is shorthand for a gather at `position(axis) - (taps - 1 - position(taps)) * step`. A kernel that does
nothing else along the axis *slides*: it reads each row once for all of its taps, and may also `fold`.
"""

import ast

from ..errors import SpecError
from ..graph import F32, Axis, Kernel, Param, Role, Slide, Store, Value, Walk, cone, ops
from .expressions import axis_names
from .indexing import rows_at
from .ranges import Ranges

MAX_TAPS = 16  # each is written out
MAX_STEP = 2**16
SLIDING = ("unfold", "fold")
_LEAD_IN = "plain axes for the sequences and for the rows before each"
_SLIDES = (
    "needs a kernel that slides: its tasks walk blocks of a ragged axis and any `step`, and it has no loop, window, "
    "index, running sum or cube stage. Otherwise write the rows to a tensor, and `gather` them"
)


def read_slide(reader: Ranges, call: ast.Call) -> Slide:
    syntax, kernel = reader.syntax, reader.kernel
    given = syntax.arguments(call, ["axis", "taps"], ["step"])
    axis, taps = (syntax.lookup(given[each], Axis) for each in ("axis", "taps"))
    step = syntax.lookup(given["step"], Axis) if "step" in given else None
    if kernel.stages:
        syntax.fail(call, "`slide` stands once, at the top of a kernel")
    if not reader.lanes([axis]):
        syntax.fail(given["axis"], f"to slide along `{axis.name}`, walk its blocks or its pieces")
    walked = [walk.axis for walk in kernel.walks]
    if taps.dynamic or taps.terms != ((taps,),) or taps.at_most > MAX_TAPS or taps in walked:
        syntax.fail(given["taps"], f"taps are a static axis that is not walked, with at_most={MAX_TAPS} or less")
    if step and (not step.at_least or step.at_most > MAX_STEP):
        syntax.fail(given["step"], f"the size of `step` is from 1 to {MAX_STEP}")
    if step and any(step in param.axes for param in kernel.params):
        syntax.fail(given["step"], f"`{step.name}` deals out positions, so no tensor of this kernel can have it")
    return Slide(axis, taps, step)


def can_slide(kernel: Kernel, slide: Slide) -> bool:
    parted = {slide.axis, slide.taps}
    busy = any(v.op in (ops.GATHER, ops.WITHIN, ops.CUMSUM) or parted & v.renamed for v in kernel.values)
    busy |= any(value.op is ops.DOT for value in kernel.values) or any(
        stage.engine == "cube" for stage in kernel.stages
    )
    dealt = not slide.step or Walk(slide.step, blocked=False) in kernel.tasks[2:]
    return kernel.joint == Walk(slide.axis, blocked=True) and dealt and not (busy or kernel.loop or kernel.windows)


def read_sliding(reader: Ranges, slide: Slide | None, node: ast.Call, name: str) -> Value:
    syntax = reader.syntax
    if not slide:
        syntax.fail(node, f"`{name}` stands in a kernel that begins with `slide(axis, taps)`")
    reader.stage_for(node, f"`{name}` stands in a stage")
    given = syntax.arguments(node, ["x"], ["before"] * (name == "unfold"))
    value, (rows,) = reader.require(given["x"], reader.value(given["x"]), "float"), reader.lanes([slide.axis])
    rest = tuple(axis for axis in value.axes if axis not in (rows, slide.taps))
    wanted = (rows, *[slide.taps] * (name == "fold"))
    if len(rest) != 1 or rest[0].dynamic or set(value.axes) != {*wanted, *rest}:
        found = f"and this has {axis_names(value.axes)}"
        syntax.fail(given["x"], f"`{name}` takes the axes {axis_names(wanted)} and one static axis, {found}")
    if not reader.kernel.slide and (name == "fold" or "before" in given):
        syntax.fail(node, f"{'`fold`' if name == 'fold' else '`before`'} {_SLIDES}")
    if name == "fold":
        return reader.make(node, ops.FOLD, (value,), (rows, *rest), F32, axis=slide.taps)
    if value.op is not ops.TENSOR or value.param.optional or value.param.part_name or value.axes[0] != rows:
        syntax.fail(given["x"], f"`unfold` takes a whole input that is not optional, with rows of `{rest[0].name}`")
    if not reader.kernel.slide:
        live, axes = rows_at(reader, node, value.param, slide.axis.name, _tapped(reader, slide, node))
        gathered = reader.make(node, ops.GATHER, (live,), axes, value.dtype, params=value.params)
        return reader.make(node, ops.COPY, (gathered,), axes, F32)
    before = reader.value(given["before"]) if "before" in given else None
    if before and (before.op is not ops.TENSOR or not _holds_lead_in(before.param, rest)):
        syntax.fail(given["before"], f"expected an input with {_LEAD_IN}, and then `{rest[0].name}`")
    earlier = before.params if before else ()
    return reader.make(node, ops.UNFOLD, (value,), (slide.taps, *value.axes), F32, params=earlier)


def _tapped(reader: Ranges, slide: Slide, node: ast.AST) -> Value:
    """The position that each tap stands for."""
    last = reader.elementwise(node, ops.SUB, [reader.size(node, slide.taps), reader.constant(node, 1.0)])
    back = reader.elementwise(node, ops.SUB, [reader.position(node, slide.taps), last])
    if slide.step:
        back = reader.elementwise(node, ops.MUL, [back, reader.size(node, slide.step)])
    return reader.elementwise(node, ops.ADD, [back, reader.position(node, slide.axis)])


def _holds_lead_in(param: Param, rest: tuple[Axis, ...]) -> bool:
    plain = not (param.listed or param.part_name or any(axis.ragged or axis.rank for axis in param.axes))
    return plain and param.dtype.kind == "float" and param.axes[2:] == rest


def _vanishes(terms: Value, axis: Axis) -> bool:
    """Whether they are zero past the end of a sequence, where tensors read as zeros and so have no inverse."""
    zero: set[Value] = set()
    infinite: set[Value] = set()
    for value in cone([terms]):
        parts = [operand in zero for operand in value.args]
        singular = value.op.singular and parts[-1]
        if singular or (value.op is not ops.WHERE and infinite.intersection(value.args)):
            infinite.add(value)
            continue
        rules = {ops.MUL: any(parts), ops.DIV: all(parts[:1]), ops.WHERE: all(parts[1:])}
        rules[ops.TENSOR] = axis in value.axes
        linear = value.op in (ops.ADD, ops.SUB, ops.NEG, ops.COPY, ops.ROUNDED, ops.SWITCH, ops.SUM)
        if rules.get(value.op, linear and all(parts)):
            zero.add(value)
    return terms in zero


def check_slide(kernel: Kernel) -> None:
    if not (slide := kernel.slide):
        return

    def is_gathered(value: Value) -> bool:
        return value.op is ops.FOLD or (value.op in ops.REDUCTIONS and value.axis == slide.axis)

    for value in kernel.values:
        if any(map(is_gathered, value.args)):
            raise SpecError(value.where, f"a `fold` or a sum over `{slide.axis.name}` goes straight to a result")
        if is_gathered(value) and not _vanishes(value.args[0], slide.axis):
            problem = f"these terms must vanish past a sequence's end: give each an input along `{slide.axis.name}`"
            raise SpecError(
                value.where, f"{problem} as a factor, and no factor that is infinite where such inputs are 0"
            )
    for store in kernel.stores:
        _check_store(kernel, slide, store, is_gathered(store.value))


def _check_store(kernel: Kernel, slide: Slide, store: Store, gathered: bool) -> None:
    param, lanes = store.param, kernel.store_axes(store)
    if store.value.op is ops.FOLD:
        fits = _holds_lead_in(param, store.value.axes[1:]) if kernel.leads_in(param) else lanes == store.value.axes
        if param.role is not Role.OUT or not fits:
            wanted = f"`{slide.axis.name}`, or {_LEAD_IN}, and then `{store.value.axes[1].name}`"
            raise SpecError(store.where, f"a `fold` goes to an `Out` that has {wanted}")
    elif gathered == (slide.axis in lanes):
        raise SpecError(store.where, f"here a result has `{slide.axis.name}`, or else is a `Sum` of sums over it")
