"""Reads what narrows or redirects a kernel's axes: windows, and reads along a chain or through pages."""

import ast
from collections.abc import Sequence
from dataclasses import replace

from ..axes import Axis
from ..ir import F32, I64, Kernel, Param, Phase, Value, Walk, Window, optional_inputs
from .expressions import Expressions, axis_names
from .syntax import Syntax


class Ranges(Expressions):
    def __init__(self, syntax: Syntax, kernel: Kernel) -> None:
        super().__init__(syntax)
        self.kernel, self.phase = kernel, Phase.BEFORE

    def lanes(self, axes: Sequence[Axis]) -> tuple[Axis, ...]:
        return self.kernel.lanes(axes)

    def window(self, call: ast.Call) -> None:
        syntax, kernel = self.syntax, self.kernel
        given = syntax.arguments(call, ["axis", "first", "end"], ["picks"])
        axis = syntax.lookup(given["axis"], Axis)
        if kernel.stages or kernel.carries or self.phase is not Phase.BEFORE:
            syntax.fail(call, "a window stands at the top of a kernel, before any stage or carried value")
        if axis in kernel.windows or axis.terms != ((axis,),) or Walk(axis, blocked=False) in kernel.walks:
            syntax.fail(given["axis"], "a declared axis may have one window, if it is not walked one element at a time")
        if kernel.joint and axis == kernel.joint.axis:
            syntax.fail(given["axis"], f"the tasks walk `{axis.name}` along with its sequences, so it has no window")
        first, end = self.value(given["first"]), self.value(given["end"])
        moves = any(bound.axes and bound.op != "tensor" for bound in (first, end))
        hull = self._bound(given["first"], first, greatest=False), self._bound(given["end"], end, greatest=True)
        window = Window(*hull, None, syntax.at(call), self._between(call, axis, first, end) if moves else None)
        if axis.page and not window.from_zero:
            syntax.fail(given["first"], "the window of an axis that may be paged begins at 0")
        picks = self.require(given["picks"], self.value(given["picks"]), "index") if "picks" in given else None
        if picks and not (kernel.chain and axis in kernel.chain.links):
            syntax.fail(given["picks"], f"`picks` applies where the loop walks a chain that has `{axis.name}`")
        if picks and (picks.op != "tensor" or picks.axes != picks.detail.whole.axes[-1:] or picks.axes[0].ragged):
            syntax.fail(given["picks"], "a task must see this list along its last axis only, which is not ragged")
        kernel.windows[axis] = replace(window, picks=picks)

    def _bound(self, node: ast.expr, bound: Value, greatest: bool) -> Value:
        listed = bound.op == "tensor" and bound.dtype.kind == "index" and len(bound.axes) == 1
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
        if bound.op == "position" and Walk(bound.detail, blocked=True) in self.kernel.tasks:
            return self.make(node, "last" if greatest else "first", (), (), I64, bound.detail)
        rising = {"add": (True, True), "sub": (True, False), "neg": (False,)}
        rising |= dict.fromkeys(("minimum", "maximum"), (True, True))
        if bound.op == "mul" and (factors := [each.detail for each in bound.args if each.op == "constant"]):
            rising["mul"] = (factors[0] >= 0,) * 2
        if bound.op not in rising:
            self.syntax.fail(
                node,
                "a bound is an integer tensor, or is made of whole numbers and the positions of blocks that the tasks "
                "walk, by + - minimum maximum and constant factors",
            )
        pairs = zip(bound.args, rising[bound.op], strict=True)
        return self.elementwise(node, bound.op, [self._extreme(node, each, up == greatest) for each, up in pairs])

    def _between(self, node: ast.AST, axis: Axis, first: Value, end: Value) -> Value:
        """The test of each position against its own bounds. A bound that does not move needs none."""
        place = self.make(node, "position", (), [self._exact(node, axis)], F32, axis)
        tests = [self.elementwise(node, op, [place, each]) for op, each in (("ge", first), ("lt", end)) if each.axes]
        return self.elementwise(node, "and", tests) if len(tests) > 1 else tests[0]

    def in_window(self, node: ast.AST, axis: Axis) -> Value:
        if not (window := self.kernel.windows.get(axis)) or not window.inside:
            return super().in_window(node, axis)
        self.position(node, axis)  # which exists only in the loop
        return window.inside

    def visited(self, node: ast.AST, chain: Axis) -> Value:
        if self.phase is not Phase.LOOP or chain != self.kernel.chain:
            self.syntax.fail(node, f"this belongs in the loop `for _ in blocks({chain.name}):`")
        return super().visited(node, chain)

    def fetch(self, node: ast.Call) -> Value:
        """`gather(a, b)` along a chain, or `gather(x)` of a tensor that may be in pages."""
        sources = [self.value(each) for each in node.args]
        if not sources or any(each.op != "tensor" or each.dtype.kind != "float" for each in sources):
            self.syntax.fail(node, "`gather` reads rows of the kernel's float inputs")
        params, axes = tuple(source.detail for source in sources), sources[0].axes
        if len(sources) == 1 and axes and axes[0].page:
            if params[0].axes != (axes[0].ragged, *axes) or len(axes) != 2 or axes[1].dynamic or params[0].optional:
                self.syntax.fail(
                    node, "a paged tensor has its sequences, the paged axis and a static one, and is not optional"
                )
        elif self.kernel.chain:
            if len(axes := self.along_chain(node, params)) != 2:
                self.syntax.fail(node, "`gather` reads rows, and these tensors have none")
        else:
            return super().fetch(node)
        return self.make(node, "fetch", (), axes, sources[0].dtype, params)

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
