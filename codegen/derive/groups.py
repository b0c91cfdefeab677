"""What one kernel would form: some values, from others that are in memory."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..graph import I64, Axis, DType, Value, ops
from ..graph.integers import is_direct
from .algebra import memory_order
from .nodes import RESULT, ROWS, SCATTER, VIEW


def read_in_place(value: Value) -> tuple[Value, ...]:
    """The operands that it takes from memory, so that an earlier kernel must have written them."""
    if value.op not in (VIEW, ROWS, SCATTER):
        return ()
    index = [each for each in value.args[1:] if not is_direct(each)]
    return *value.args[: value.op is not SCATTER], *index


def on_chip(value: Value) -> tuple[Value, ...]:
    """The operands that the same kernel has."""
    return value.args[1:] if value.op in (VIEW, ROWS) else value.args


def stored_type(value: Value) -> DType:
    if value.op is ops.ROUNDED and value.rounding:
        return value.rounding
    return I64 if value.dtype.kind == "index" and value.op not in (ops.TENSOR, RESULT, VIEW) else value.dtype


def last_axes(value: Value) -> list[Axis]:
    """Those along which a caller's tensor is dense: its last, or the last of each of that one's parts."""
    last = value.param.axes[-1:] if value.params else ()
    return [*last, *(own[-1] for axis in last for _, own in axis.parts if own)]


def takes_columns(value: Value) -> bool:
    """Whether an index runs along the last axis in memory."""
    return memory_order(value.args[0] if value.op is ROWS else value)[-1] == value.axis


@dataclass(frozen=True)
class Write:
    root: Value
    value: Value
    axes: frozenset[Axis]
    part: str = ""


@dataclass(frozen=True)
class Group:
    roots: tuple[Value, ...]
    leaves: frozenset[Value]  # beside the operator's inputs

    def operands(self, value: Value) -> tuple[Value, ...]:
        return () if value in self.leaves else on_chip(value)

    def is_read(self, value: Value) -> bool:
        return value in self.leaves or value.op in (ops.TENSOR, VIEW, ROWS)

    def forms(self, value: Value, *kinds: ops.Op) -> bool:
        return value.op in kinds and value not in self.leaves

    def _writes(self, root: Value) -> Iterator[Write]:
        value = root.args[0] if root.op is RESULT else root
        if not self.forms(value, ops.JOIN):
            yield Write(root, value, frozenset(root.axes))
            return
        for part, (name, own) in zip(value.args, value.axis.parts, strict=True):
            yield Write(root, part, frozenset(root.axes) - {value.axis} | {*own}, name)

    @cached_property
    def writes(self) -> list[Write]:
        return [write for root in self.roots for write in self._writes(root)]

    @cached_property
    def values(self) -> list[Value]:
        """Operands first."""
        order: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in order:
                for operand in self.operands(value):
                    visit(operand)
                order[value] = None

        for write in self.writes:
            visit(write.value)
        return list(order)

    @cached_property
    def uses(self) -> Counter[Value]:
        counts = Counter(operand for value in self.values for operand in self.operands(value))
        return counts + Counter(write.value for write in self.writes)

    @cached_property
    def spans(self) -> dict[Value, frozenset[Axis]]:
        """The axes of each value on chip. Those of a scatter are its rows'."""
        found = {value: frozenset(value.axes) for value in self.values}
        return found | {
            each: found[each] - {each.axis} | {*each.over, *each.args[1].axes} for each in self.having(SCATTER)
        }

    @cached_property
    def kinds(self) -> set[frozenset[Axis]]:
        """The different spans."""
        return set(self.spans.values())

    @cached_property
    def axes(self) -> list[Axis]:
        stored = (
            axis
            for write in self.writes
            if write.value.op is not SCATTER or write.value in self.leaves
            for axis in write.axes
        )
        return sorted({*stored}.union(*self.spans.values()), key=lambda axis: axis.name)

    def having(self, *kinds: ops.Op) -> list[Value]:
        return [value for value in self.values if self.forms(value, *kinds)]

    @cached_property
    def products(self) -> list[Value]:
        return self.having(ops.DOT)

    @cached_property
    def summands(self) -> set[Value]:
        """The products that are only added to one another, which the cube does as it forms them."""
        found: set[Value] = set()
        for value in self.having(ops.ADD):
            sums = all(self.forms(each, ops.DOT) or found.issuperset(each.args or [each]) for each in value.args)
            if sums and all(self.uses[each] == 1 and each.axes == value.axes for each in value.args):
                found.update(value.args)
        return found

    @cached_property
    def sources(self) -> list[Value]:
        """All that it reads from memory."""
        direct = (value for value in self.values if value in self.leaves or value.op is ops.TENSOR)
        return list(dict.fromkeys([*direct, *(value.args[0] for value in self.having(VIEW, ROWS))]))
