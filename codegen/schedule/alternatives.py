"""The schedules that lie next to a pipeline's, and how a spec would state one."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from ..graph import MAX_DEPTH, OPTIONS, Axis, RingOptions, Schedule, Size
from .plan import Plan

Change = Callable[[Plan], Schedule | None]  # None if it does not apply
FEW_RINGS = 8  # more are deepened only all at once


def changes(plan: Plan) -> dict[str, Change]:
    """By a description. Those that change most come first."""
    found: dict[str, Change] = {}
    for step, word in ((1, "more"), (-1, "fewer")):
        found[f"{word} accumulators"] = partial(_option, name="accumulators", step=step)
        found[f"{word} tasks at once"] = partial(_option, name="interleave", step=step)
    found["deeper rings"] = partial(_depth, names=[ring.name for ring in plan.rings], step=1)
    for unit in (unit for unit in plan.units if unit.engine == "vector"):
        found[f'earlier loads in "{unit.name}"'] = partial(_prefetch, name=unit.name)
    for step, word in ((1, "longer"), (-1, "shorter")):
        for number, unit in enumerate(plan.units[:-1], 1):
            found[f'a {word} lead up to "{unit.name}"'] = partial(_lead, units=number, step=step)
    crossing = [ring for ring in plan.rings if any(read.unit.engine != ring.writer.engine for read in ring.reads)]
    for step, word in ((1, "deeper"), (-1, "shallower")):
        for ring in crossing if len(crossing) <= FEW_RINGS else ():
            found[f"a {word} ring for `{ring.name}`"] = partial(_depth, names=[ring.name], step=step)
    for number, unit in enumerate(plan.units):
        found[f'the tile loops of "{unit.name}" in reverse'] = partial(_reversed, number=number)
        for axis in dict.fromkeys(axis for value in unit.values if len(value.axes) > 1 for axis in value.axes):
            if axis.leader == axis and not (axis.choices or axis.origin or axis == plan.schedule.spread):
                found[f'other tiles of `{axis.name}` in "{unit.name}"'] = partial(_tiled, number=number, axis=axis)
    return found


def _option(plan: Plan, name: str, step: int) -> Schedule | None:
    now = plan.schedule.accumulators if name == "accumulators" else max(plan.turns, plan.members)
    allowed = [each for each in OPTIONS[name] if not (name == "interleave" and plan.whole_tasks and each % 2)]
    place = allowed.index(now) + step
    return replace(plan.schedule, signals=None, **{name: allowed[place]}) if 0 <= place < len(allowed) else None  # type: ignore[arg-type]


def _prefetch(plan: Plan, name: str) -> Schedule | None:
    ahead = plan.schedule.prefetch.get(name, 0) + 2
    return replace(plan.schedule, prefetch={**plan.schedule.prefetch, name: ahead}) if ahead <= MAX_DEPTH else None


def _lead(plan: Plan, units: int, step: int) -> Schedule | None:
    """Of the first so many units. A ring that has to grow for it may."""
    leads = {unit.name: plan.schedule.leads.get(unit.name, 0) + step * (n < units) for n, unit in enumerate(plan.units)}
    if not all(0 <= lead < MAX_DEPTH for lead in leads.values()):
        return None
    ahead = plan.units[:units]
    spanning = [r.name for r in plan.rings if r.writer in ahead and any(each.unit not in ahead for each in r.reads)]
    rings = {
        name: replace(ring, depth=None) if name in spanning else ring for name, ring in plan.schedule.rings.items()
    }
    return replace(plan.schedule, leads={name: n for name, n in leads.items() if n}, rings=rings, signals=None)


def _depth(plan: Plan, names: list[str], step: int) -> Schedule | None:
    rings, plain = dict(plan.schedule.rings), RingOptions(None, None, None, plan.schedule.where)
    for ring in plan.rings:
        crosses = any(read.unit.engine != ring.writer.engine for read in ring.reads)
        if ring.name in names and crosses and 1 <= ring.depth + step <= MAX_DEPTH:
            rings[ring.name] = replace(rings.get(ring.name, plain), depth=ring.depth + step)
    return replace(plan.schedule, rings=rings, signals=None) if rings != plan.schedule.rings else None


def _with_tiles(plan: Plan, number: int, tiles: dict[Axis, Size]) -> Schedule:
    return replace(plan.schedule, tiles={**plan.schedule.tiles, plan.units[number].name: tiles})


def _reversed(plan: Plan, number: int) -> Schedule | None:
    tiles = plan.schedule.tiles.get(plan.units[number].name, {})
    return _with_tiles(plan, number, dict(reversed(tiles.items()))) if len(tiles) > 1 else None


def _tiled(plan: Plan, number: int, axis: Axis) -> Schedule | None:
    """An axis that a stage takes whole is tiled, and one whose tiles have a most may have twice that."""
    unit = plan.units[number]
    tiles, size = plan.schedule.tiles.get(unit.name, {}), unit.tiles.get(axis)
    if size and (size.each or not size.limit):
        return None
    most = 2 * size.limit if size and size.limit else None
    return _with_tiles(plan, number, {**tiles, axis: Size(True, most, plan.schedule.where)})


def as_text(schedule: Schedule) -> str:
    """It leaves the signals to be derived."""
    limits = schedule.kernel.limits
    tiles = {axis.name: _size(size) for axis, size in schedule.tiles[""].items()}
    tiles |= {f'"{name}"': _sizes(sizes) for name, sizes in schedule.tiles.items() if name and sizes}
    options = {
        "block": _sizes({axis: size for axis, size in schedule.blocks.items() if axis not in limits}),
        "tile": _table(tiles),
        "buffers": _table({name: _ring(ring) for name, ring in schedule.rings.items()}),
        "lead": _table({f'"{name}"': lead for name, lead in schedule.leads.items() if lead}),
        "prefetch": _table({f'"{name}"': count for name, count in schedule.prefetch.items() if count}),
        "last": schedule.last and schedule.last.name,
        "spread": schedule.spread and schedule.spread.name,
        "interleave": schedule.interleave,
        "accumulators": schedule.accumulators > 1 and schedule.accumulators,
        "typical": _table({axis.name: size for axis, size in schedule.typical.items()}),
    }
    lines = [f"{schedule.kernel.name}, {schedule.target}", *(f"{k}={text}" for k, text in options.items() if text)]
    return "schedule(" + ",\n         ".join(lines) + ")"


def _table(entries: Mapping[str, object]) -> str:
    return "{" + ", ".join(f"{key}: {value}" for key, value in entries.items()) + "}" if entries else ""


def _sizes(sizes: Mapping[Axis, Size]) -> str:
    return _table({axis.name: _size(size) for axis, size in sizes.items()})


def _size(size: Size) -> str:
    if size.each or not size.auto:
        return "each" if size.each else str(size.limit)
    return f"{'padded' if size.padded else 'auto'}({size.limit})" if size.limit else "auto"


def _ring(ring: RingOptions) -> str:
    parts = [str(ring.depth or "auto"), *([ring.dtype.name] if ring.dtype else [])]
    parts += [f"layout=({', '.join(axis.name for axis in ring.layout)})"] if ring.layout else []
    return f"ring({', '.join(parts)})"
