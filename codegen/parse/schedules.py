"""Reads `schedule(kernel, target, ...)`."""

import ast
from collections import Counter
from collections.abc import Callable

from ..errors import SpecError, suggest
from ..graph import (
    MAX_BLOCK,
    MAX_DEPTH,
    OPTIONS,
    Axis,
    DType,
    Kernel,
    Param,
    Phase,
    RingOptions,
    Role,
    Schedule,
    Signal,
    Size,
    Value,
    Walk,
    cone,
    ops,
    optional_inputs,
)
from ..targets import ALL_TARGETS, Target
from .syntax import Syntax, callee, items
from .terms import read_test

_PIPELINE = ("buffers", "lead", "prefetch", "sync", "accumulators", "interleave")
_OWN = {name: target for target in ALL_TARGETS.values() for name in target.options}
_WITH_GROUPS = ("kernel", "target", "block", "tile", "buffers", *ALL_TARGETS["hopper"].options)
GROUP_BLOCK = 64  # the rows of the least product that warp groups form


def read_schedule(syntax: Syntax, call: ast.Call, kernel: Kernel | None = None) -> Schedule:
    given = syntax.arguments(
        call, ["kernel", "target"], ["block", "tile", "hold", "last", "spread", "typical", *_PIPELINE, *_OWN]
    )
    kernel = kernel or syntax.kernel(given["kernel"])
    if not (target := ALL_TARGETS.get(syntax.name(given["target"]))):
        syntax.fail(given["target"], "the target is `ascend` or `cuda`, or `hopper` beside that")
    pipelined = target.has_engines and any(stage.engine == "cube" for stage in kernel.stages)
    schedule = Schedule(kernel, target.name, syntax.at(call), pipelined)
    for name, node in given.items():
        if target.has_groups and name not in _WITH_GROUPS:
            syntax.fail(node, f"`{name}` does not apply on {target.title}")
        if name in _PIPELINE and not (schedule.pipelined or target.has_groups):
            syntax.fail(node, f"`{name}` applies to a kernel with a cube stage on Ascend; here the stages fuse")
        if name in _OWN and name not in target.options:
            syntax.fail(node, f"`{name}` applies on {_OWN[name].title} only")
        if kernel.slide and name not in ("kernel", "target", "block", "typical", "warps", "stages", "registers"):
            syntax.fail(node, f"`{name}` does not apply to a kernel that slides")
        if name == "hold" and schedule.pipelined:
            syntax.fail(node, "`hold` applies where the stages fuse; this kernel is a pipeline")
        if name == "warps" and (callee(node) == "per_thread" or ast.unparse(node) == "auto"):
            schedule.warps = None
            if callee(node):
                schedule.for_each_thread = syntax.integer(syntax.arguments(node, ["elements"])["elements"], 1, 256)
        elif name == "warps" and callee(node):
            syntax.fail(node, "`warps` is a number, `auto` or `per_thread(elements)`")
        elif name in OPTIONS:
            if syntax.integer(node) not in OPTIONS[name]:
                syntax.fail(node, f"`{name}` is one of {', '.join(map(str, OPTIONS[name]))}")
            setattr(schedule, name, syntax.integer(node))

    def entries(name: str) -> list[tuple[ast.expr, ast.expr]]:
        return syntax.entries(given[name]) if name in given else []

    def stage(node: ast.expr) -> str:
        names = [stage.name for stage in kernel.stages]
        if (name := syntax.literal(node, str)) not in names:
            syntax.fail(node, f"`{kernel.name}` has no stage {name!r}{suggest(name, names)}")
        return name

    blocked = [walk.axis for walk in kernel.walks if walk.blocked]
    stated = _sizes(syntax, schedule, entries("block"), blocked, "is not walked in blocks")
    for size in (size for size in stated.values() if size.each):
        raise SpecError(size.where, "`each` is for a tile; to walk one element at a time, leave out `blocks`")
    usual = Size(True, GROUP_BLOCK if target.has_groups else None, schedule.where)
    schedule.blocks = stated | {axis: usual for axis in blocked if axis not in stated}
    if target.has_groups:
        schedule.groups = _groups(syntax, schedule, target, given.get("groups", call), stage)
        schedule.when = read_test(syntax, None, given["when"]) if "when" in given else None
    for axis, most in kernel.limits.items():
        if axis.links and not pipelined:
            syntax.fail(call, f"only a pipeline on Ascend can hold the chain `{axis.name}` whole: walk its blocks")
        room = 1 << max(most - 1, 15).bit_length() if target.powers_of_two else most + -most % 32
        schedule.blocks[axis] = Size(False, room, schedule.where)
    for key, node in entries("typical"):
        if not (axis := syntax.lookup(key, Axis)).dynamic or axis.terms != ((axis,),) or axis.cut:
            syntax.fail(key, "`typical` is for declared dynamic axes; a variant gives the static ones")
        schedule.typical[axis] = syntax.integer(node, axis.at_least, axis.at_most)
    apart = schedule.pipelined or target.has_groups
    staged = [(key, node) for key, node in entries("tile") if apart and isinstance(key, ast.Constant)]
    for key, _ in (entry for entry in entries("tile") if target.has_groups and entry not in staged):
        syntax.fail(key, f'on {target.title}, a tile belongs to a stage: write `tile={{"stage": {{axis: size}}}}`')
    tiles = [(stage(key), syntax.entries(node)) for key, node in staged]
    for name, sizes in [("", [entry for entry in entries("tile") if entry not in staged]), *tiles]:
        schedule.tiles[name] = _sizes(syntax, schedule, sizes, kernel.lane_axes(), "has no range of elements to tile")
    for sizes_of_stage in schedule.tiles.values():
        for axis in (axis for axis in kernel.by_element if axis in sizes_of_stage and not sizes_of_stage[axis].each):
            raise SpecError(sizes_of_stage[axis].where, f"taps are taken one at a time: leave `{axis.name}` out")
    for axis in (axis for axis in kernel.by_element if axis in kernel.lane_axes()):
        schedule.tiles[""][axis] = Size(False, 1, schedule.where, each=True)
    for size in (size for sizes in schedule.tiles.values() for size in sizes.values() if size.padded):
        raise SpecError(size.where, "`padded` is for a block; for a tile, write `auto`")
    schedule.rings = {syntax.name(key): _ring(syntax, schedule, node) for key, node in entries("buffers")}
    if "lead" in given and ast.unparse(given["lead"]) == "auto":
        schedule.leads = _auto_leads(kernel)
    else:
        schedule.leads = {stage(key): syntax.integer(node, 0, MAX_DEPTH - 1) for key, node in entries("lead")}
    schedule.prefetch = {stage(key): syntax.integer(node, 0, MAX_DEPTH) for key, node in entries("prefetch")}
    if "detach" in given:
        schedule.detached = tuple(map(stage, items(given["detach"])))
        run = [each for each in kernel.stages if each.name in schedule.detached]
        first = kernel.stages.index(run[0]) if run else 0
        if run != kernel.stages[first : first + len(run)] or any(each.phase is not Phase.LOOP for each in run):
            syntax.fail(given["detach"], "detached stages follow one another in the loop")
        if schedule.tiles[""]:
            syntax.fail(given["detach"], "`detach` cannot be combined with `tile`")
    if "two_powers" in given:
        schedule.two_powers, tiled = syntax.lookup(given["two_powers"], Axis), any(schedule.tiles.values())
        if schedule.two_powers not in kernel.lane_axes() or schedule.two_powers in blocked or tiled:
            syntax.fail(
                given["two_powers"], "`two_powers` names an axis that a task holds whole, in a kernel with no `tile`"
            )
        for value in kernel.values:
            if (own := kernel.stage_of(value)) and own.name in schedule.detached and schedule.two_powers in value.axes:
                syntax.fail(given["two_powers"], f'the detached stage "{own.name}" forms a value with this axis')
    if "spread" in given:
        schedule.spread = syntax.lookup(given["spread"], Axis)
        if Walk(schedule.spread, blocked=True) not in kernel.tasks or schedule.spread.dynamic:
            syntax.fail(given["spread"], "`spread` names a static axis whose blocks the tasks walk")
        if target.has_engines and (not schedule.interleave or not kernel.loop):
            syntax.fail(given["spread"], f"on {target.title}, `spread` is for tasks that take turns at a loop")
        if target.has_engines and any(schedule.spread in sizes for sizes in schedule.tiles.values()):
            syntax.fail(given["spread"], f"on {target.title}, an axis that is spread has no tiles")
    if "last" in given:
        schedule.last = syntax.lookup(given["last"], Axis)
        if schedule.last not in kernel.lane_axes():
            syntax.fail(
                given["last"], f"no value in `{kernel.name}` has the axis `{schedule.last.name}`: leave this out"
            )
    if "hold" in given:
        schedule.held = list(dict.fromkeys(_held(syntax, kernel, node) for node in items(given["hold"])))
    if "sync" in given:
        schedule.signals = []
        for node in items(given["sync"]):
            if callee(node) != "signal":
                syntax.fail(node, 'expected `signal("stage", to="stage")`')
            parts = syntax.arguments(node, ["stage", "to"], ["ahead"])
            ahead = syntax.integer(parts["ahead"], 0, MAX_DEPTH) if "ahead" in parts else 0
            schedule.signals.append(Signal(stage(parts["stage"]), stage(parts["to"]), ahead, syntax.at(node)))
    return schedule


def _groups(
    syntax: Syntax, schedule: Schedule, target: Target, node: ast.expr, stage: Callable[[ast.expr], str]
) -> tuple[tuple[str, ...], ...]:
    """`groups=[("first", "second"), "third"]`."""
    kernel = schedule.kernel
    if kernel.slide or kernel.list_axis or not any(value.op is ops.DOT for value in kernel.values):
        syntax.fail(node, f"{target.title} runs kernels that have a product, and neither slide nor walk a list")
    if not isinstance(node, ast.List) or not node.elts or not all(map(items, node.elts)):
        syntax.fail(node, 'say which stages share a warp group, as in `groups=[("a", "b"), "c"]`')
    groups = tuple(tuple(map(stage, items(each))) for each in node.elts)
    for name, count in Counter(name for names in groups for name in names).items():
        if count > 1:
            syntax.fail(node, f'"{name}" is named twice')
    return groups


def _auto_leads(kernel: Kernel) -> dict[str, int]:
    """The vector cores take up what the cube has formed a step later, so neither waits for the other."""
    leads, lead = {}, 0
    for stage, after in zip(kernel.stages[-2::-1], kernel.stages[:0:-1], strict=True):
        lead += (stage.engine, after.engine) == ("cube", "vector")
        leads[stage.name] = min(lead, MAX_DEPTH - 1)
    return leads


def _held(syntax: Syntax, kernel: Kernel, node: ast.expr) -> Value | Param:
    name, sums = syntax.name(node), {param.name: param for param in kernel.results if param.role is Role.SUM}
    if name in sums:
        stores = kernel.stores_to(sums[name])
        if any(walk.axis in sums[name].axes for walk in kernel.walks) or any(
            s.live or s.targets or s.param.detail for s in stores
        ):
            syntax.fail(node, f"to be held, `{name}` must be added to as a whole, and have no axis that is walked")
        return sums[name]
    values = [value for value in kernel.values if kernel.name_of(value) and value.axes]
    found = [value for value in values if kernel.name_of(value) == name]
    if len(found) != 1:
        known = [*sums, *map(kernel.name_of, values)]
        problem = "names several values" if found else f"is not a tile or a `Sum` of this kernel{suggest(name, known)}"
        syntax.fail(node, f"`{name}` {problem}")
    if found[0].dtype.kind != "float" or optional_inputs(found[0]) or any(v.op is ops.CARRY for v in cone(found)):
        syntax.fail(node, "a held value is a float that depends on no carried value and no optional input")
    return found[0]


def _sizes(
    syntax: Syntax, schedule: Schedule, entries: list[tuple[ast.expr, ast.expr]], allowed: list[Axis], otherwise: str
) -> dict[Axis, Size]:
    """`{axis: 64}`, `{axis: auto}`, `{axis: auto(64)}`, `{axis: padded(64)}` or `{axis: each}`."""
    sizes = {}
    for key, node in entries:
        if (axis := syntax.lookup(key, Axis)) not in allowed:
            syntax.fail(key, f"in `{schedule.kernel.name}`, `{axis.name}` {otherwise}")
        if isinstance(node, ast.Name) and node.id == "auto":
            sizes[axis] = Size(True, None, syntax.at(node))
            continue
        if isinstance(node, ast.Name) and node.id == "each":
            sizes[axis] = Size(False, 1, syntax.at(node), each=True)
            continue
        auto = callee(node) in ("auto", "padded")
        limit = syntax.integer(syntax.arguments(node, ["at_most"])["at_most"] if auto else node, 1, MAX_BLOCK)
        if (target := ALL_TARGETS[schedule.target]).powers_of_two and limit & (limit - 1):
            syntax.fail(node, f"on {target.title}, blocks and tiles are powers of two")
        sizes[axis] = Size(auto, limit, syntax.at(node), padded=callee(node) == "padded")
    return sizes


def _ring(syntax: Syntax, schedule: Schedule, node: ast.expr) -> RingOptions:
    if callee(node) != "ring":
        syntax.fail(node, "expected `ring(depth, dtype, layout=(axis, axis))`; the last two are optional")
    given = syntax.arguments(node, ["depth"], ["dtype", "layout"], by_position=1)
    dtype = syntax.lookup(given["dtype"], DType) if "dtype" in given else None
    if dtype and dtype.kind != "float":
        syntax.fail(given["dtype"], "a ring holds floats")
    layout = syntax.axes(items(given["layout"])) if "layout" in given else None
    if elastic := callee(slots := given["depth"]) == "auto":
        if not schedule.groups:
            syntax.fail(slots, "`auto(depth)` is for warp groups: here write a number, or `auto`")
        slots = syntax.arguments(slots, ["at_most"])["at_most"]
    depth = None if ast.unparse(slots) == "auto" else syntax.integer(slots, 1, MAX_DEPTH)
    return RingOptions(depth, dtype, layout, syntax.at(node), elastic)
