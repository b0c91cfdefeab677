"""Turns a kernel and its schedule into a plan: units of work, rings, flags and the rule for sizes."""

from ..graph import Family, Schedule
from ..targets import find_target
from .flags import derive_signals, number_flags
from .plan import Plan
from .proof import prove
from .rule import derive_rule
from .units import build_units

__all__ = ["Plan", "make_plan"]


def make_plan(family: Family, schedule: Schedule) -> Plan:
    plan = Plan(family, schedule, find_target(schedule.target))
    build_units(plan)
    if schedule.pipelined:
        plan.flags = number_flags(plan, derive_signals(plan) if schedule.signals is None else schedule.signals)
        prove(plan)
    derive_rule(plan)
    return plan
