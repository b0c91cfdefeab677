"""Reads `slide`, `unfold` and `fold`, and checks the rules that they add."""

import ast

from ..axes import Axis
from ..errors import SpecError
from ..ir import F32, REDUCTIONS, SCANS, Kernel, Param, Role, Slide, Store, Value, Walk, cone
from .expressions import axis_names
from .ranges import Ranges

MAX_TAPS = 16  # each is written out
MAX_STEP = 2**16
SLIDING = ("unfold", "fold")
_LEAD_IN = "plain axes for the sequences and for the rows before each"


class Slides(Ranges):
    def slide(self, call: ast.Call) -> None:
        syntax, kernel = self.syntax, self.kernel
        given = syntax.arguments(call, ["axis", "taps"], ["step"])
        axis, taps = (syntax.lookup(given[each], Axis) for each in ("axis", "taps"))
        step = syntax.lookup(given["step"], Axis) if "step" in given else None
        if kernel.slide or kernel.stages or kernel.loop:
            syntax.fail(call, "`slide` stands once, at the top of a kernel that has no loop")
        if kernel.joint != Walk(axis, blocked=True):
            syntax.fail(given["axis"], f"to slide along `{axis.name}`, make it ragged and walk its blocks in `tasks`")
        walked = [walk.axis for walk in kernel.tasks]
        if taps.dynamic or taps.terms != ((taps,),) or taps.at_most > MAX_TAPS or taps in walked:
            syntax.fail(given["taps"], f"taps are a static axis that is not walked, with at_most={MAX_TAPS} or less")
        if step and (Walk(step, blocked=False) not in kernel.tasks[2:] or not step.at_least or step.at_most > MAX_STEP):
            syntax.fail(given["step"], f"the tasks walk `step` one at a time, and its size is from 1 to {MAX_STEP}")
        if step and any(step in param.axes for param in kernel.params):
            syntax.fail(given["step"], f"`{step.name}` deals out positions, so no tensor of this kernel can have it")
        kernel.slide = Slide(axis, taps, step)

    def sliding(self, node: ast.Call, name: str) -> Value:
        syntax, slide = self.syntax, self.kernel.slide
        if not slide or not self.stage:
            syntax.fail(node, f"`{name}` stands in a stage, in a kernel that begins with `slide(axis, taps)`")
        given = syntax.arguments(node, ["x"], ["before"] * (name == "unfold"))
        value = self.require(given["x"], self.value(given["x"]), "float")
        rest = tuple(axis for axis in value.axes if axis not in (slide.axis, slide.taps))
        wanted = (slide.axis, *[slide.taps] * (name == "fold"))
        if len(rest) != 1 or rest[0].dynamic or set(value.axes) != {*wanted, *rest}:
            found = f"and this has {axis_names(value.axes)}"
            syntax.fail(given["x"], f"`{name}` takes the axes {axis_names(wanted)} and one static axis, {found}")
        if name == "fold":
            return self.make(node, name, (value,), (slide.axis, *rest), F32, slide.taps)
        if value.op != "tensor" or value.detail.optional or value.detail.part_name or value.axes[0] != slide.axis:
            syntax.fail(given["x"], f"`unfold` takes a whole input that is not optional, with rows of `{rest[0].name}`")
        before = self.value(given["before"]) if "before" in given else None
        if before and (before.op != "tensor" or not _holds_lead_in(before.detail, rest)):
            syntax.fail(given["before"], f"expected an input with {_LEAD_IN}, and then `{rest[0].name}`")
        return self.make(node, name, (value,), (slide.taps, *value.axes), F32, before and before.detail)


def _holds_lead_in(param: Param, rest: tuple[Axis, ...]) -> bool:
    plain = not (param.listed or param.part_name or any(axis.ragged or axis.rank for axis in param.axes))
    return plain and param.dtype.kind == "float" and param.axes[2:] == rest


def _vanishes(terms: Value, axis: Axis) -> bool:
    """Whether they are zero past the end of a sequence, where tensors read as zeros and so have no inverse."""
    zero: set[Value] = set()
    infinite: set[Value] = set()
    for value in cone([terms]):
        parts = [operand in zero for operand in value.args]
        singular = value.op in ("div", "log", "rsqrt") and parts[-1]
        if singular or (value.op != "where" and infinite.intersection(value.args)):
            infinite.add(value)
            continue
        rules = {"mul": any(parts), "div": all(parts[:1]), "where": all(parts[1:]), "tensor": axis in value.axes}
        linear = value.op in ("add", "sub", "neg", "copy", "rounded", "switch", "sum")
        if rules.get(value.op, linear and all(parts)):
            zero.add(value)
    return terms in zero


def check_slide(kernel: Kernel) -> None:
    if not (slide := kernel.slide):
        return
    if kernel.windows or any(stage.engine == "cube" for stage in kernel.stages):
        raise SpecError(kernel.where, "a kernel that slides has no window and no cube stage")
    parted = {slide.axis, slide.taps}

    def is_gathered(value: Value) -> bool:
        return value.op == "fold" or (value.op in REDUCTIONS and value.detail == slide.axis)

    for value in kernel.values():
        if value.op in ("gather", "within", *SCANS) or parted & value.renamed:
            raise SpecError(value.where, "a kernel that slides has no index or running sum, and keeps its axes' names")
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
    if store.value.op == "fold":
        fits = _holds_lead_in(param, store.value.axes[1:]) if kernel.leads_in(param) else lanes == store.value.axes
        if param.role is not Role.OUT or not fits:
            wanted = f"`{slide.axis.name}`, or {_LEAD_IN}, and then `{store.value.axes[1].name}`"
            raise SpecError(store.where, f"a `fold` goes to an `Out` that has {wanted}")
    elif store.live or gathered == (slide.axis in lanes):
        raise SpecError(store.where, f"here a result has `{slide.axis.name}`, or else is a `Sum` of sums over it")
