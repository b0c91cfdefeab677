"""How a kernel's atomic adds are kept apart when results must be reproducible. `runtime/ordering.py` does the rest."""

from dataclasses import dataclass

from ..graph import Axis, Param, Phase, Role, Store, Walk, elements
from .plan import Plan


@dataclass(frozen=True)
class Copied:
    """A `Sum` of which tasks that could meet get different copies."""

    param: Param
    meeting: tuple[Walk, ...]  # from the first to the last of the tasks' walks that it lacks
    after: tuple[Walk, ...]


@dataclass(frozen=True)
class Logged:
    """Rows that are added by index. They are written to a log instead, each with its destination."""

    store: Store
    slots: Axis
    is_partial: bool  # an entry has only some of its columns

    @property
    def targets(self) -> tuple[Param, ...]:
        return self.store.targets or (self.store.param,)


@dataclass(frozen=True)
class Order:
    copied: list[Copied]
    logged: list[Logged]


def order_of(plan: Plan) -> Order | None:
    """None if it adds nothing, or in a way that cannot be ordered."""
    kernel, logged = plan.kernel, []
    for store in (store for store in kernel.stores if _adds_rows(plan, store)):
        *slots, columns = kernel.store_axes(store)
        entry = Logged(store, slots[0], any(walk.axis == columns for walk in kernel.walks))
        alone = all(kernel.stores_to(each) == [store] and not each.axes[-1].parts for each in entry.targets)
        if len(slots) > 1 or not alone or plan.turns > 1 or plan.whole_tasks:
            return None
        logged.append(entry)
    sums = [each for each in kernel.results if each.role is Role.SUM and not any(each in e.targets for e in logged)]
    if plan.target.has_warps and any(_may_meet_itself(kernel.stores_to(each)) for each in sums):
        return None
    return Order([_copied(plan, each) for each in sums], logged) if sums or logged else None


def _may_meet_itself(stores: list[Store]) -> bool:
    """Whether two threads of one task could add to the same element."""
    moves = any(store.live and store.stage.phase is Phase.LOOP for store in stores)
    return moves or len({store.param for store in stores}) < len(stores)


def _adds_rows(plan: Plan, store: Store) -> bool:
    if store.live:
        return store.live.axis != store.param.axes[-1]
    return bool(store.targets) and len(plan.kernel.store_axes(store)) > 1


def _copied(plan: Plan, param: Param) -> Copied:
    kernel, tasks = plan.kernel, plan.kernel.tasks
    own = {*elements(param.axes)} - {store.live.axis for store in kernel.stores_to(param) if store.live}
    lacking = [at for at, walk in enumerate(tasks) if (walk.axis.cut or [walk.axis])[0] not in own]
    if not lacking:
        return Copied(param, (), ())
    first, last = lacking[0], lacking[-1]
    if kernel.joint:  # its first two walks are counted together
        first, last = first * (first > 1), max(last, 1)
    return Copied(param, tuple(tasks[first : last + 1]), tuple(tasks[last + 1 :]))
