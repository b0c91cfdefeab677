"""A local search over one kernel's sizes. It proposes in rounds, so that trials can run side by side."""

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Variant
from ..schedule import Plan
from ..schedule.sizes import Move, Sizes, moves, neighbour

ROUND = 4  # fixed, so that the outcome does not depend on the number of cores
GAIN = 0.997  # anything less than this is noise


class Cost(NamedTuple):
    score: float  # by which candidates are ranked
    time: float  # modelled cycles, or measured milliseconds


FAILED = Cost(math.inf, math.inf)


class Search:
    def __init__(self, plan: Plan, variant: Variant, starts: Sequence[Sizes], trials: int, cores: int = 2) -> None:
        self.plan, self.variant, self.trials, self.cores = plan, variant, trials, cores
        self.best, self.cost = starts[0], FAILED
        self.tried: list[tuple[Cost, Sizes]] = []
        self.problem = ""  # why the first sizes that failed did so
        self._starts = list(starts)
        self._queue = deque(moves(plan))
        self._round: list[tuple[Move | None, Sizes]] = []

    def propose(self) -> list[Sizes]:
        """The next sizes to try; none once the search is over."""
        self._round = []
        while len(self._round) < min(ROUND, self.trials - len(self.tried)) and (self._starts or self._queue):
            move = None if self._starts else self._queue.popleft()
            sizes = neighbour(self.plan, self.variant, self.best, move, self.cores) if move else self._starts.pop(0)
            if sizes is not None and all(sizes != other for _, other in (*self.tried, *self._round)):
                self._round.append((move, sizes))
        return [sizes for _, sizes in self._round]

    def learn(self, outcomes: Sequence[Cost | str]) -> None:
        """Take each proposal's cost, or the reason why it has none."""
        costs = [FAILED if isinstance(outcome, str) else outcome for outcome in outcomes]
        self.problem = self.problem or next((outcome for outcome in outcomes if isinstance(outcome, str)), "")
        to_beat = min([self.cost, *(cost for (move, _), cost in zip(self._round, costs, strict=True) if not move)])
        for (move, sizes), cost in zip(self._round, costs, strict=True):
            self.tried.append((cost, sizes))
            if cost.score < self.cost.score * GAIN:
                self.best, self.cost = sizes, cost
            if move and cost.score < to_beat.score * GAIN:  # go on that way, and look at everything again afterwards
                self._queue = deque(dict.fromkeys([move, *self._queue, *moves(self.plan)]))

    def reject(self, problem: str) -> None:
        """The chosen sizes have turned out not to work."""
        chosen, self.problem = self.ranking()[0][1], problem
        self.tried = [(FAILED if sizes == chosen else cost, sizes) for cost, sizes in self.tried]
        self.cost, self.best = min(self.tried, key=lambda entry: entry[0])

    def ranking(self) -> list[tuple[Cost, Sizes]]:
        """The sizes that worked, the chosen ones first."""
        working = [(cost, sizes) for cost, sizes in self.tried if cost != FAILED]
        return sorted(working, key=lambda entry: (entry[1] != self.best, entry[0]))
