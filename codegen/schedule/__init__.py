"""Turns a kernel and its schedule into a plan: units of work, rings, flags and the rule for sizes."""

from dataclasses import replace

from ..graph import Family, Schedule
from ..targets import find_target
from .flags import derive_signals, for_either_depth, number_flags
from .groups import build_groups
from .plan import Flag, Plan
from .proof import prove
from .rule import derive_rule
from .units import build_units

__all__ = ["Plan", "arrange", "make_plan"]


def make_plan(family: Family, schedule: Schedule) -> Plan:
    derive_rule(plan := arrange(family, schedule))
    return plan


def arrange(family: Family, schedule: Schedule) -> Plan:
    """All of a plan but its sizes."""
    plan = Plan(family, schedule, find_target(schedule.target))
    (build_groups if schedule.groups else build_units)(plan)
    if schedule.pipelined or schedule.groups:
        plan.flags = _proven_flags(plan)
    if any(ring.elastic for ring in plan.rings):
        plan.flags = for_either_depth(plan.flags, _proven_flags(plan.short_of_room()))
    return plan


def _proven_flags(plan: Plan) -> list[Flag]:
    stated = plan.schedule.signals
    flags = number_flags(plan, derive_signals(plan) if stated is None else stated)
    prove(replace(plan, flags=flags))
    return flags
