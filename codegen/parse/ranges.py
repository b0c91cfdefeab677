"""Reads what narrows or redirects a kernel's axes: windows, and reads along a chain or through pages."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from ..graph import F32, I64, MAX_BLOCK, Axis, Kernel, Param, Phase, Value, Walk, Window, ops, optional_inputs
from .expressions import Expressions, axis_names
from .syntax import Syntax


class Ranges(Expressions):
    def __init__(self, syntax: Syntax, kernel: Kernel) -> None:
        super().__init__(syntax)
        self.kernel, self.staging, self.naming = kernel, kernel.staging, kernel.naming
        self.phase = Phase.BEFORE

    def lanes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return self.kernel.lanes(axes)

    def window(self, call: ast.Call) -> None:
        given = self.syntax.arguments(call, ["axis", "first", "end"], ["picks"])
        self._narrow(call, given, self._narrowable(call, given), self.value(given["first"]), self.value(given["end"]))

    def divide(self, call: ast.Call) -> None:
        given = self.syntax.arguments(call, ["axis", "among"])
        axis, among = self._narrowable(call, given), self.syntax.lookup(given["among"], Axis)
        if Walk(among, blocked=False) not in self.kernel.tasks or among.terms != ((among,),) or among.ragged:
            self.syntax.fail(given["among"], "this is a declared axis, not ragged, of which a task takes one element")
        if axis.page or axis.ragged == among or all(walk.axis != axis for walk in self.kernel.loop):
            self.syntax.fail(given["axis"], "only an axis that the loop walks, and that has no pages, can be divided")

        def form(op: ops.Op, *operands: Value) -> Value:
            return self.elementwise(call, op, list(operands))

        count, one = self.size(call, among), self.constant(call, 1.0)
        quota = form(ops.FLOORDIV, form(ops.SUB, form(ops.ADD, self.size(call, axis), count), one), count)
        first = form(ops.MUL, self.position(call, among), quota)
        self.kernel.windows[axis] = Window(first, form(ops.ADD, first, quota), None, self.syntax.at(call), among=among)

    def _narrowable(self, call: ast.Call, given: dict[str, ast.expr]) -> Axis:
        syntax, kernel = self.syntax, self.kernel
        axis = syntax.lookup(given["axis"], Axis)
        if kernel.stages or kernel.carries or self.phase is not Phase.BEFORE:
            syntax.fail(call, "a window stands at the top of a kernel, before any stage or carried value")
        if kernel.cut and kernel.cut.cut and axis in kernel.cut.cut:
            syntax.fail(given["axis"], f"`{axis.name}` is cut here: give the window to `{kernel.cut.name}`")
        if axis in kernel.windows or axis.terms != ((axis,),) or Walk(axis, blocked=False) in kernel.tasks:
            syntax.fail(given["axis"], "a declared axis may have one window, unless the tasks take single elements")
        if axis == kernel.list_axis:
            syntax.fail(given["axis"], "the axis of a list has no window")
        if kernel.joint and axis == kernel.joint.axis:
            syntax.fail(given["axis"], f"the tasks walk `{axis.name}` along with its sequences, so it has no window")
        return axis

    def _narrow(self, call: ast.Call, given: dict[str, ast.expr], axis: Axis, first: Value, end: Value) -> None:
        syntax, kernel = self.syntax, self.kernel
        moves = any(bound.axes and bound.op is not ops.TENSOR for bound in (first, end))
        hull = self._bound(given["first"], first, greatest=False), self._bound(given["end"], end, greatest=True)
        window = Window(*hull, None, syntax.at(call), self._between(call, axis, first, end) if moves else None)
        if axis.page and not window.from_zero:
            syntax.fail(given["first"], "the window of an axis that may be paged begins at 0")
        picks = self.require(given["picks"], self.value(given["picks"]), "index") if "picks" in given else None
        if picks and not (kernel.chain and axis in kernel.chain.links):
            syntax.fail(given["picks"], f"`picks` applies where the loop walks a chain that has `{axis.name}`")
        if picks and (picks.op is not ops.TENSOR or picks.axes != picks.param.whole.axes[-1:] or picks.axes[0].ragged):
            syntax.fail(given["picks"], "a task must see this list along its last axis only, which is not ragged")
        kernel.windows[axis] = replace(window, picks=picks, stated=(first, end))

    def limit(self, call: ast.Call) -> None:
        syntax, kernel = self.syntax, self.kernel
        given = syntax.arguments(call, ["axis", "at_most"])
        axis = syntax.lookup(given["axis"], Axis)
        if kernel.stages or kernel.carries or kernel.windows or self.phase is not Phase.BEFORE:
            syntax.fail(call, "a limit stands at the top of a kernel, before any window, stage or carried value")
        plain = axis.terms == ((axis,),) and not (axis.cut or axis.page or axis == kernel.list_axis)
        if not axis.dynamic or axis in kernel.limits or not (plain or (axis.links and not kernel.chain)):
            syntax.fail(given["axis"], "a declared dynamic axis, or the kernel's only chain, may have one limit")
        walked = {each for walk in kernel.walks for each in (walk.axis, *walk.axis.links, *(walk.axis.cut or ()))}
        if walked & {axis, *axis.links} or (axis.links and kernel.loop):
            syntax.fail(given["axis"], f"with a limit, a task holds `{axis.name}` whole: nothing may walk it")
        kernel.limits[axis] = syntax.integer(given["at_most"], 1, MAX_BLOCK)

    def _bound(self, node: ast.expr, bound: Value, greatest: bool) -> Value:
        listed = bound.op is ops.TENSOR and bound.dtype.kind == "index" and len(bound.axes) == 1
        if listed and (not self.kernel.joint or self.kernel.joint != Walk(bound.axes[0], blocked=True)):
            self.syntax.fail(node, "a tensor of bounds may vary only along the ragged axis whose blocks the tasks walk")
        extreme = bound if listed else self._extreme(node, bound, greatest)
        if optional_inputs(bound):
            self.syntax.fail(node, "a bound cannot need an optional input: write `x if given else y`")
        return extreme

    def _extreme(self, node: ast.expr, bound: Value, greatest: bool) -> Value:
        """The least or greatest that a bound is within the task's blocks."""
        if bound.is_whole:
            return bound
        if bound.op is ops.POSITION and Walk(bound.axis, blocked=True) in self.kernel.tasks:
            return self.make(node, ops.LAST if greatest else ops.FIRST, (), (), I64, axis=bound.axis)
        if bound.op is ops.POSITION and not bound.axis.dynamic and all(w.axis != bound.axis for w in self.kernel.walks):
            last = self.elementwise(node, ops.SUB, [self.size(node, bound.axis), self.constant(node, 1.0)])
            return last if greatest else self.constant(node, 0.0)
        rising = {ops.ADD: (True, True), ops.SUB: (True, False), ops.NEG: (False,)}
        rising |= dict.fromkeys((ops.MINIMUM, ops.MAXIMUM), (True, True))
        if bound.op is ops.MUL and (factors := [each.number for each in bound.args if each.op is ops.CONSTANT]):
            rising[ops.MUL] = (factors[0] >= 0,) * 2
        if bound.op not in rising:
            self.syntax.fail(
                node,
                "a bound is an integer tensor, or is made of whole numbers and the positions that a task "
                "holds, by + - minimum maximum and constant factors",
            )
        pairs = zip(bound.args, rising[bound.op], strict=True)
        return self.elementwise(node, bound.op, [self._extreme(node, each, up == greatest) for each, up in pairs])

    def _between(self, node: ast.AST, axis: Axis, first: Value, end: Value) -> Value:
        """The test of each position against its own bounds. A bound that does not move needs none."""
        place = self.make(node, ops.POSITION, (), [self.comparable(node, axis)], F32, axis=axis)
        sides = (ops.GE, first), (ops.LT, end)
        tests = [self.elementwise(node, op, [place, each]) for op, each in sides if each.axes]
        return self.elementwise(node, ops.AND, tests) if len(tests) > 1 else tests[0]

    def in_window(self, node: ast.AST, axis: Axis) -> Value:
        if not (window := self.kernel.windows.get(axis)) or not window.inside:
            return super().in_window(node, axis)
        self.position(node, axis)  # which exists only in the loop
        return window.inside

    def visited(self, node: ast.AST, chain: Axis) -> Value:
        if chain not in self.kernel.limits and (self.phase is not Phase.LOOP or chain != self.kernel.chain):
            self.syntax.fail(node, f"this belongs in the loop `for _ in blocks({chain.name}):`")
        return super().visited(node, chain)

    def fetch(self, node: ast.Call) -> Value:
        """`gather(a, b)` along a chain, or `gather(x)` of a tensor that may be in pages."""
        sources = [self.value(each) for each in node.args]
        if not sources or any(each.op is not ops.TENSOR or each.dtype.blank or each.param.in_place for each in sources):
            self.syntax.fail(node, "`gather` reads rows of the kernel's float or i8 inputs, and of no `InOut`")
        params, axes = tuple(source.param for source in sources), sources[0].axes
        if len(sources) == 1 and axes and axes[0].page:
            ends = (*params[0].axes[:2], params[0].axes[-1])
            if ends != (axes[0].ragged, *axes) or axes[-1].dynamic or params[0].optional or params[0].part_name:
                problem = "a paged tensor has its sequences, the paged axis and a static one, and is not optional"
                self.syntax.fail(node, f"{problem}. Before the last may stand axes of which a task takes one element")
        elif self.kernel.chain:
            if len(axes := self.along_chain(node, params)) != 2 or sources[0].dtype.kind != "float":
                self.syntax.fail(node, "along a chain, `gather` reads rows of floats, and these tensors have none")
        else:
            return super().fetch(node)
        return self.make(node, ops.FETCH, (), axes, sources[0].dtype, params=params)

    def along_chain(self, node: ast.AST, tensors: Sequence[Param]) -> tuple[Axis, ...]:
        """The axes that tensors have as one. Each has rows along its link, or an element for each pick."""
        chain = self.kernel.chain
        assert chain
        self.visited(node, chain)
        if len(tensors) != len(chain.links) or len({tensor.dtype for tensor in tensors}) > 1:
            self.syntax.fail(node, f"give a tensor for each of {axis_names(chain.links)}, all of one type")
        rest = self.lanes(tensors[0].axes)[1:2]
        for link, tensor in zip(chain.links, tensors, strict=True):
            window = self.kernel.windows.get(link)
            wanted = window.picks.axes if window and window.picks and not rest else (link, *rest)
            fits = self.lanes(tensor.axes) == wanted == tensor.whole.axes[-len(wanted) :] and not tensor.listed
            if not fits or wanted == (link,) or any(axis.dynamic for axis in rest):
                self.syntax.fail(
                    node,
                    f"`{tensor.name}` must end with `{link.name}` and a static axis, or with the axis of its `picks`",
                )
        return chain, *rest
