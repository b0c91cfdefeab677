"""Divides an operator's values, forward and backward together, among kernels.

It starts with a kernel for each reduction and each operand of a product. Then it keeps making the change that saves
most: to form a value wherever it is used instead of storing it, or to merge two kernels. A value of the forward that
stays in memory for the backward is thereby saved, and any other is formed again.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from graphlib import CycleError, TopologicalSorter
from itertools import combinations

from ..errors import SpecError
from ..graph import F32, Value, cone, ops
from .algebra import Algebra
from .costs import Rates, bytes_of, cost_of
from .groups import Group, read_in_place
from .nodes import RESULT, ROWS, WEIGHT
from .shapes import Shape, shapes_of

IMPOSSIBLE = 1e18
SCORES = 100  # times the cost of their bytes: they grow with the product of two lengths, and would limit those
SAVED = 0.5  # likewise, for the memory that a saved tensor takes until the backward
FORWARD_ATOMICS = 4  # without them, a forward gives the same bits every time
SHORT = 256  # a softmax along an axis that is no longer is of no scores
MANY_KERNELS = 24  # with more, several changes are made for each search, which would otherwise take minutes
Homes = Mapping[Value, int]  # the values that are formed once, each with the number of its kernel
Change = Callable[[Homes], Homes]


@dataclass(frozen=True)
class Division:
    groups: list[Group]  # in an order in which they can run
    homes: Homes
    cost: float


class Fusion:
    def __init__(
        self,
        algebra: Algebra,
        results: Sequence[Value],
        gradients: Sequence[Value],
        rates: Rates,
        accepts: Callable[[Shape], bool],
    ) -> None:
        """`accepts` tries a kernel out. That is slow, so it is asked only of those that are about to be chosen."""
        self.rates, self.accepts, self.settled = rates, accepts, dict[Value, int]()
        self.forward, self.ends, self.pinned = set(cone(results)), [*results, *gradients], algebra.pinned
        self.values = cone(self.ends)
        self.places = {value: place for place, value in enumerate(self.values)}
        self.order = algebra.ordered(axis for value in self.values for axis in (*value.axes, *value.over))
        self.passes = algebra.passes
        self._shapes, self._reads = cache(self._ranked_shapes), cache(self._reads_of)
        self._scores = set(filter(self._are_scores, self.values))

    def _are_scores(self, value: Value) -> bool:
        shown = [{*each.axes} for each in self.values if each.op in (ops.TENSOR, RESULT)]
        pairs = combinations([axis for axis in value.axes if axis.dynamic and axis.typical >= SHORT // 4], 2)
        weights = (each for each in self.values if each.op is WEIGHT and {*each.axes} <= {*value.axes})
        long = any(axis.at_most > SHORT for each in weights for axis in {*each.axes} - {*each.args[1].axes})
        apart = any(not any({*pair} <= axes for axes in shown) for pair in pairs)
        return apart or (long and not any({*value.axes} <= axes for axes in shown))

    def _ranked_shapes(self, group: Group) -> list[tuple[float, Shape]]:
        """The best comes last."""
        needed = (each for value in group.values if value not in group.leaves for each in read_in_place(value))
        if not all(each in group.leaves or each.op is ops.TENSOR for each in needed):
            return []
        atomics = FORWARD_ATOMICS if group.roots[0] in self.forward else 1
        ranked = ((cost_of(shape, self.rates, atomics), shape) for shape in shapes_of(group, self.order))
        return sorted(ranked, key=lambda pair: pair[0])[::-1]

    def _cost(self, group: Group) -> float:
        return shapes[-1][0] if (shapes := self._shapes(group)) else IMPOSSIBLE

    def _tried(self, group: Group) -> Shape | None:
        """The best that is accepted. Those before it are forgotten."""
        shapes = self._shapes(group)
        while shapes and not self.accepts(shapes[-1][1]):
            shapes.pop()
        return shapes[-1][1] if shapes else None

    def _reads_of(self, stored: frozenset[Value]) -> dict[Value, frozenset[Value]]:
        """For each value, the stored ones that it is formed from."""
        reads: dict[Value, frozenset[Value]] = {}
        for value in self.values:
            reads[value] = frozenset().union(*([each] if each in stored else reads[each] for each in value.args))
        return reads

    def _division(self, homes: Homes) -> Division | None:
        reads, live = self._reads(frozenset(homes)), set(self.ends)
        roots, leaves = {homes[end]: set[Value]() for end in live}, dict[int, set[Value]]()
        shown = set(self.ends)
        for value in sorted(homes, key=self.places.__getitem__, reverse=True):
            if value in live:
                home, live = homes[value], live | reads[value]
                foreign = {each for each in reads[value] if homes[each] != home}
                leaves.setdefault(home, set()).update(foreign)
                shown |= foreign
                roots.setdefault(home, set()).update({value} & shown)
        earlier = {home: sorted({homes[each] for each in leaves[home]}) for home in sorted(leaves)}
        try:
            sequence = list(TopologicalSorter(earlier).static_order())
        except CycleError:
            return None
        groups = [Group(tuple(sorted(roots[n], key=self.places.__getitem__)), frozenset(leaves[n])) for n in sequence]
        saved = {each for group in groups if group.roots[0] not in self.forward for each in group.leaves} & self.forward
        cost = sum(
            bytes_of(each) * self.rates.memory * (SCORES * (each in self._scores) + SAVED * (each in saved))
            for each in shown
        )
        return Division(
            groups, {each: home for each, home in homes.items() if each in live}, cost + sum(map(self._cost, groups))
        )

    def _changes(self, division: Division) -> Iterator[Change]:
        groups = [group for group in division.groups if group.roots[0] not in self.settled]
        for value in (each for group in groups for each in group.roots if each.op is not RESULT):
            if value not in self.pinned:
                yield partial(_formed_in_place, value)
            users = [group for group in groups if value in group.leaves or value in group.roots]
            for backward in (False, True):
                if len(side := [group for group in users if (group.roots[0] not in self.forward) == backward]) > 2:
                    yield partial(_merged, side)
        touched = {group: {*group.roots, *group.sources} for group in groups}
        for first, second in combinations(groups, 2):
            if touched[first] & touched[second] and (first.roots[0] in self.forward) == (
                second.roots[0] in self.forward
            ):
                yield partial(_merged, (first, second))

    def _candidates(self) -> list[Value]:
        """Reductions, the operands of products, and what larger values take from those, such as a row's factor."""
        operands = {each for value in self.values if value.op is ops.DOT for each in value.args if each.args}
        later = (each for value in self.values for each in value.args if 0 < len(each.axes) < len(value.axes))
        operands |= {each for each in later if each.dtype == F32 and self.passes(each) and each.op is not ops.DETACH}
        kinds = (RESULT, ROWS, ops.ROUNDED, ops.CUMSUM)
        kept = (each for each in self.values if each.op is not ops.JOIN or each in self.pinned)
        return [v for v in kept if v.op in kinds or v.reduces or v in self.pinned or v in operands]

    def divide(self, settled: Homes | None = None) -> tuple[Homes, list[Shape]]:
        """`settled` is another division, whose forward stays as it is. The same tensors are then saved."""
        homes = {value: place for place, value in enumerate(self._candidates())}
        if settled:
            self.settled = {value: home for value, home in settled.items() if value in self.forward}
            homes = {value: home for value, home in homes.items() if value not in self.forward} | self.settled
        while True:
            division = self._descend(homes)
            hoped = list(map(self._cost, division.groups))
            tried = list(map(self._tried, division.groups))
            if hoped == list(map(self._cost, division.groups)):
                break
        for group in (group for group, shape in zip(division.groups, tried, strict=True) if not shape):
            raise _obstacle(group)
        return division.homes, list(filter(None, tried))

    def _descend(self, homes: Homes) -> Division:
        division = self._division(homes)
        assert division
        while True:
            tried = ((self._division(change(division.homes)), change) for change in self._changes(division))
            gains = [(division.cost - other.cost, other, change) for other, change in tried if other]
            gains = sorted((each for each in gains if each[0] > 0), key=lambda each: -each[0])
            if not gains:
                return division
            division = gains[0][1]
            for gain, _, change in gains[1:]:
                if len(division.groups) <= MANY_KERNELS:
                    break
                if (other := self._division(change(division.homes))) and division.cost - other.cost > gain / 2:
                    division = other

    def without(self, group: Group, dropped: set[Value]) -> tuple[float, Shape | None]:
        """A kernel that leaves out some of another's roots, and the share of the time that it takes."""
        rest = Group(tuple(root for root in group.roots if root not in dropped), group.leaves)
        shape = self._tried(rest := Group(rest.roots, group.leaves.intersection(rest.sources)))
        return self._cost(rest) / self._cost(group), shape


def _formed_in_place(value: Value, homes: Homes) -> Homes:
    return {each: home for each, home in homes.items() if each is not value}


def _merged(groups: Sequence[Group], homes: Homes) -> Homes:
    numbers = {homes[group.roots[0]] for group in groups if group.roots[0] in homes}
    return {value: min(numbers) if home in numbers else home for value, home in homes.items()}


def _obstacle(group: Group) -> SpecError:
    for scan in group.having(ops.CUMSUM):
        problem = f"a running sum holds all of `{scan.axis.name}`, which is too long for that"
        return SpecError(scan.where, f"{problem}: lower its `at_most`, or write a kernel that `cut`s it")
    problem = "no kernel can be derived for this: write one, or name and reduce its parts in another order"
    return SpecError(group.roots[0].where, problem)
