"""Rules for tensors that are updated in place. Under them, a task reads what it held before the launch."""

from collections.abc import Sequence
from itertools import combinations

from ..errors import SpecError
from ..graph import Axis, Kernel, Param, Phase, Store, Value, optional_inputs


def reached(kernel: Kernel, param: Param, at: Sequence[Value]) -> set[Axis]:
    """The axes along which a read or a write moves through a tensor."""
    own = kernel.walked_by_tensor(param) - {each.axis for each in at}
    return own.union(*(kernel.walked_by(each.args[0]) for each in at))


def check_updates(kernel: Kernel) -> None:
    updates = [store for store in kernel.stores if store.param.in_place]
    for store in (store for store in kernel.stores if store.param.in_place or store.at):
        if kernel.slide or kernel.list_axis or kernel.chain:
            raise SpecError(store.where, "a kernel with a slide, a list or a chain has no `InOut` and no `scatter`")
    if not (reads := kernel.old_values(kernel.values)):
        return
    for value in (value for value in kernel.values if value.is_product):
        raise SpecError(value.where, "beside a product, an `InOut` is only written: read it in a kernel of its own")
    for window in kernel.windows.values():
        for value in kernel.old_values([window.first, window.end]):
            raise SpecError(window.where, f"a bound cannot come from `{value.param.name}`, which this kernel updates")
    for store in updates:
        own = [value for value in reads if value.param.whole == store.param.whole]
        for value in own:
            _check_apart(kernel, store, value)
        _check_order(kernel, store, own)
    for first, second in combinations(updates, 2):
        exclusive = any((name, not holds) in second.when for name, holds in first.when)
        if first.stage.phase is second.stage.phase and first.when != second.when and not exclusive:
            raise SpecError(second.where, "a kernel that reads an `InOut` makes its updates under the same `if`")


def _check_apart(kernel: Kernel, store: Store, read: Value) -> None:
    """No task may read what another writes."""
    for walk in kernel.tasks:
        indexed = any(each.axis == walk.axis for each in (*store.at, *read.args))
        if indexed or walk.axis not in reached(kernel, read.param, read.args):
            problem = f"along `{walk.axis.name}`, one task could read what another writes of `{read.param.name}`"
            raise SpecError(read.where, f"{problem}: hold that axis whole, or read it in a kernel before this one")


def _check_order(kernel: Kernel, store: Store, reads: Sequence[Value]) -> None:
    """A phase's updates come last in it. So only later phases and steps could read too late."""
    phases, phase = list(Phase), store.stage.phase
    if phase is Phase.AFTER:
        return
    updates = [carry.update for carry in kernel.carries]
    later = [
        each
        for other in kernel.stores
        if other.stage.phase in phases[phases.index(phase) + 1 :]
        for each in other.needs
    ]
    if phase is Phase.BEFORE:
        late = kernel.old_values([*later, *updates, *(carry.initial for carry in kernel.carries)])
    else:
        stepped = [each for other in kernel.stores if other.stage.phase is phase for each in other.needs]
        in_loop = kernel.old_values([*stepped, *updates], carried=False)
        own = [each for each in in_loop if _is_by_step(kernel, each.param, each.args) and not optional_inputs(each)]
        late = [each for each in kernel.old_values(later, carried=False) if each not in in_loop]
        late += [each for each in in_loop if each not in own or not _is_by_step(kernel, store.param, store.at)]
    for read in (each for each in reads if each in late):
        problem = f"`{read.param.name}` may have been written by the time that this is needed"
        raise SpecError(read.where, f"{problem}: write it after the loop, or read it only to start a carried value")


def _is_by_step(kernel: Kernel, param: Param, at: Sequence[Value]) -> bool:
    """Whether each step of the loop has elements of its own."""
    return {walk.axis for walk in kernel.loop} <= kernel.walked_by_tensor(param) - {each.axis for each in at}
