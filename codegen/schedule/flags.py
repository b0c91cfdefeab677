"""Derives the flags between Ascend's cores, or between warp groups, from the dataflow.

Each read of a ring needs two orders: the write before the read, and the read before the write that reuses the slot.
A flag that others already imply is dropped, since ids are few. `proof.py` checks the outcome by other means.
"""

import heapq
from collections.abc import Sequence
from dataclasses import replace

from ..errors import SpecError
from ..graph import Signal
from .plan import Flag, Plan

MAX_FLAGS = 10  # ids from 10 up belong to the compiler's barriers


def derive_signals(plan: Plan) -> list[Signal]:
    """Warp groups pass the flags of a ring that lasts a task once for each task. A task may have no step."""
    wanted = {}
    for ring in plan.rings:
        per_task = ring.per_task and plan.target.has_groups
        for read in ring.reads:
            if read.unit.engine != ring.writer.engine:
                wanted[ring.writer.name, read.unit.name, read.distance, per_task] = ring.where
                wanted[read.unit.name, ring.writer.name, ring.depth - read.distance, per_task] = ring.where
    signals = [Signal(*key[:3], where, key[3]) for key, where in wanted.items()]
    # That a copy has landed is known only to those who have waited for it themselves.
    copying = {unit.name for group in plan.groups if group.copies for unit in group.units.values()}
    for signal in sorted((each for each in signals if each.sender not in copying), key=lambda signal: -signal.ahead):
        others = [other for other in signals if other is not signal]
        if _least_ahead(plan, [each for each in others if each.per_task == signal.per_task], signal) <= signal.ahead:
            signals = others
    return sorted(signals, key=lambda signal: signal.ahead > 0)


def _least_ahead(plan: Plan, signals: Sequence[Signal], ends: Signal) -> float:
    """The least n such that the sender's stores of step i precede the receiver's loads of step i + n.

    No edge goes back a step, so every step on a path exists whenever its two ends do.
    """
    edges = [((signal.sender, "stores"), (signal.receiver, "loads"), signal.ahead) for signal in signals]
    for position, unit in enumerate(plan.units):
        # Only data that is sure to flow through a unit orders its two pipes.
        if (unit.in_loop or ends.per_task or not plan.kernel.loop) and plan.is_sequential(unit):
            edges.append(((unit.name, "loads"), (unit.name, "stores"), 0))
        for other_position, other in enumerate(plan.units):
            if other.engine == unit.engine:
                steps = max(unit.delay - other.delay + (other_position <= position), 0)
                edges += [((unit.name, pipe), (other.name, pipe), steps) for pipe in ("loads", "stores")]
    frontier, settled = [(0, (ends.sender, "stores"))], set()
    while frontier:
        distance, node = heapq.heappop(frontier)
        if node == (ends.receiver, "loads"):
            return distance
        if node not in settled:
            settled.add(node)
            for start, end, steps in edges:
                if start == node:
                    heapq.heappush(frontier, (distance + steps, end))
    return float("inf")


def number_flags(plan: Plan, signals: Sequence[Signal]) -> list[Flag]:
    units = {stage.name: unit for unit in plan.units for stage in unit.stages}
    flags = []
    for number, signal in enumerate(signals):
        sender, receiver = units[signal.sender], units[signal.receiver]
        if sender.engine == receiver.engine:
            raise SpecError(
                signal.where,
                f"a signal joins the cube and the vector cores, and both ends are {sender.engine} stages: "
                "leave it out, since an engine keeps its own order",
            )
        if number >= MAX_FLAGS and plan.target.has_engines:
            raise SpecError(
                signal.where, f"this kernel needs {len(signals)} flags and may have {MAX_FLAGS}: merge stages"
            )
        flags.append(Flag(number, sender, receiver, signal.ahead, signal.where, signal.per_task))
    return flags


def for_either_depth(roomy: Sequence[Flag], tight: Sequence[Flag]) -> list[Flag]:
    """The flags of a plan with elastic rings, each marked if only one of their two depths needs it."""
    first, second = ({(f.sender, f.receiver, f.ahead, f.per_task): f for f in flags} for flags in (roomy, tight))
    return [
        replace(flag, id=number, roomy=None if key in first and key in second else key in first)
        for number, (key, flag) in enumerate((first | second).items())
    ]
