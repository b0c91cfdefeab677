"""Estimates a kernel's time from the bytes that it moves and the operations that it does, at the typical sizes.

The rates are round figures for a whole chip. They only rank the ways to divide an operator into kernels.
"""

import math
from dataclasses import dataclass
from functools import cached_property

from ..graph import BYTES, Axis, Phase, Value, cone, ops
from ..targets import Target
from .blocks import COLUMNS, CORES, TILE, usual_blocks
from .groups import last_axes, stored_type
from .nodes import ROWS, SCATTER, WEIGHT
from .shapes import Shape


@dataclass(frozen=True)
class Rates:
    """Times are in nanoseconds."""

    memory: float  # for a byte
    cache: float
    multiply: float  # and add
    arithmetic: float  # for an element
    step: float  # on one core
    latency: float  # the least for a step of a loop, however many cores are idle
    cores: int
    has_rings: bool  # values pass through the cache on their way to and from a product


ON_ENGINES = Rates(1 / 1500, 1 / 4000, 1 / 150_000, 1 / 5000, 300, 700, CORES, has_rings=True)
ON_WARPS = Rates(1 / 3000, 1 / 6000, 1 / 300_000, 1 / 20_000, 50, 500, 132, has_rings=False)
LAUNCH = 4000
SHORT_OPERATION = 0.15  # one on a vector takes this share of the time of one on its tile of rows
LONG_AXIS = 1024  # one that could be shared among tasks is better so, in case the others are short
STRIDED = 16  # times the bytes of a tensor whose last axis is taken an element at a time
TILED_DEPTH = 1.6  # on a GPU, the parts of a long product are added outside its tensor cores
CROWDED = 1.3  # times the time, for each further matrix that a kernel carries and does not need to
_OPERATIONS = {ops.DETACH: 0, WEIGHT: 3, ops.WHERE: 2, ops.SIGMOID: 5, ops.SIN: 20, ops.COS: 20, ops.ERF: 20}


def rates_of(target: Target) -> Rates:
    return ON_ENGINES if target.has_engines else ON_WARPS


def bytes_of(value: Value) -> int:
    return math.prod(axis.typical for axis in value.axes) * BYTES[stored_type(value).choices[0]]


def cost_of(shape: Shape, rates: Rates, atomics: float) -> float:
    """`atomics` weighs atomic adds, whose order varies from run to run."""
    group, work = shape.group, _Work(shape, rates)
    workers = rates.cores * (1 if group.products else 2)
    time = sum(work.of(value) for value in group.values if group.spans[value] or value.reduces) * work.passes()
    time += sum(map(bytes_of, (*group.sources, *group.roots))) * rates.memory + atomics * work.atomic_adds()
    given = (each for each in (*group.sources, *group.roots) if each.params and len({*each.axes} - shape.singles) > 1)
    time += STRIDED * sum(bytes_of(each) for each in given if shape.singles & {*last_axes(each)}) * rates.memory
    time += math.prod(work.counts.values()) * rates.step / workers * (4 if group.products else 1)
    if group.products and rates.has_rings:
        time += sum(8 * work.volume(value) * rates.cache for value in shape.flow.carried)
    if all(group.is_read(each) for product in group.products for each in product.args):
        time *= CROWDED ** max(sum(each in group.products for each in shape.flow.carried) - 1, 0)
    tasks = math.prod(work.counts[axis] for axis in shape.flow.tasks)
    long = sum(axis.at_most > LONG_AXIS for axis in {a for root in group.roots for a in root.axes} - {*work.counts})
    time *= max(workers / tasks, 1 + workers / (4 * tasks))
    return max(time, math.prod(work.counts[axis] for axis in shape.flow.loop) * rates.latency) * 1.02**long + LAUNCH


class _Work:
    def __init__(self, shape: Shape, rates: Rates) -> None:
        self.shape, self.group, self.flow, self.rates = shape, shape.group, shape.flow, rates
        self.widest = max(self.group.values, key=lambda each: math.prod(a.typical for a in self.group.spans[each]))
        self.tile = [axis for axis in self.widest.axes if axis not in shape.singles]
        self.blocks = usual_blocks(shape.tasks, shape.loop, self.tile, bool(self.group.products))
        walked = (walk.axis for walk in shape.tasks + shape.loop)
        self.counts = {axis: math.ceil(axis.typical / self.blocks.get(axis, 1)) for axis in walked}

    def passes(self) -> int:
        """What is too large to stay on chip is formed again after each reduction that it waits for."""
        whole = [axis for axis in self.tile if axis not in self.counts]
        if self.group.products or math.prod(axis.typical for axis in whole) <= 2 * TILE:
            return 1
        waits: dict[Value, frozenset[Axis]] = {}
        for value in self.group.values:
            own = frozenset([value.axis] * (value.reduces and value not in self.group.leaves))
            waits[value] = own.union(*map(waits.__getitem__, self.group.operands(value)))
        return 1 + sum(any(axis in waits[each] and axis in each.axes for each in waits) for axis in whole)

    def _tiles(self, axis: Axis) -> int:
        """In how many a product takes an axis that a task has whole."""
        carried = any(axis in each.axes for each in self.flow.carried)
        return 1 if axis in self.counts or carried else math.ceil(axis.typical / COLUMNS)

    @cached_property
    def _repeats(self) -> dict[Value, int]:
        """An operand that is too long to stay on chip is read again for each tile of the other, or formed again."""
        found: dict[Value, int] = {}
        for product in (each for each in self.group.products if self._tiles(each.axis) > 1):
            for operand in product.args:
                again = [operand] if self.rates.has_rings else cone([operand], self.group.is_read)
                tiles = math.prod(self._tiles(axis) for axis in product.axes if axis not in operand.axes)
                found |= {each: tiles for each in again if product.axis in each.axes}
        return found

    def volume(self, value: Value) -> int:
        """The elements of it that all tasks form together."""
        flow, span = self.flow, self.group.spans[value]
        in_loop = flow.carried.get(value, flow.states[value]).phase is Phase.LOOP
        again = (flow.tasks | flow.loop if in_loop else flow.tasks) - span
        times = math.prod(self.counts[axis] for axis in again) * self._repeats.get(value, 1)
        return math.prod(axis.typical for axis in span) * times

    def of(self, value: Value) -> float:
        group, rates = self.group, self.rates
        if group.is_read(value):
            passes = 3 if value.op is ROWS and group.products and rates.has_rings else 1
            return passes * self.volume(value) * BYTES[stored_type(value).choices[0]] * rates.cache
        if value.op is ops.DOT:
            return self._product(value)
        operations = 0 if value.op is SCATTER else _OPERATIONS.get(value.op, 12 if value.op.expansion else 1)
        elements: float = self.volume(value.args[0] if value.reduces else value)
        smaller = len(group.spans[value] - self.shape.singles) < len(self.tile)
        if smaller and rates.has_rings and self.flow.states[value].phase is self.flow.states[self.widest].phase:
            elements = max(elements, self.volume(self.widest) * SHORT_OPERATION)
        return operations * elements * rates.arithmetic

    def _product(self, value: Value) -> float:
        sides = (axis for axis in (*value.axes, value.axis) if axis not in self.shape.singles)
        padding = math.prod(max(16 / axis.typical, 1) for axis in sides)
        depth = min(self.blocks.get(value.axis, math.inf), value.axis.typical)
        passed = 8 * self.volume(value) + sum(4 * self.volume(x) for x in value.args if not self.group.is_read(x))
        time = self.volume(value) * depth * padding * self.rates.multiply
        time *= TILED_DEPTH if self._tiles(value.axis) > 1 and not self.rates.has_rings else 1
        return time + self.rates.has_rings * passed * self.rates.cache

    def atomic_adds(self) -> float:
        time, rates = 0.0, self.rates
        for write in (write for write in self.group.writes if write.root in self.flow.added):
            held = not self.group.products and write.axes.isdisjoint(self.counts)
            added = min(self.volume(write.value), bytes_of(write.root) * rates.cores if held else math.inf)
            time += 12 * added * rates.cache + bytes_of(write.root) * rates.memory + LAUNCH
        return time
