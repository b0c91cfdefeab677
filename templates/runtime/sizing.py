"""Rounding for the rules that choose sizes. Each result is a multiple of `granule`, and within `limits` if one is."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import cache, wraps
from types import SimpleNamespace
from typing import Any

Rule = Callable[..., dict[str, int]]
MOST_REGISTERS = 248
WITHHELD = tuple(kib * 1024 for kib in (32, 64, 96, 128, 144, 160))


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def block(extent: int, granule: int, *limits: int) -> int:
    """The fewest blocks that cover an axis, made equal. Large ones are rounded further, to have many divisors."""
    most = max(min(limits, default=2 * extent + granule) // granule, 1) * granule
    size = cdiv(extent, cdiv(extent, most))
    coarse = cdiv(size, 4 * granule) * 4 * granule
    return coarse if 16 * granule < coarse <= most else cdiv(size, granule) * granule


def tile(span: int, granule: int, *limits: int) -> int:
    """The largest tile that divides a span."""
    return max(size for size in range(granule, max(min((span, *limits)), granule) + 1, granule) if span % size == 0)


def power_of_two(extent: int, granule: int, *limits: int) -> int:
    size = max(1 << (extent - 1).bit_length(), granule)
    while size > granule and size > min(limits, default=size):
        size //= 2
    return size


def two_powers(extent: int, granule: int) -> int:
    """The least power of two, or sum of two, that covers an axis. A piece under 64 would not pay."""
    whole = power_of_two(extent, granule)
    return min(whole, whole // 2 + power_of_two(max(extent - whole // 2, 1), 64))


def fits(*copies: int) -> int:
    """1 if there is room to hold something, given how many copies of it each limit allows."""
    return int(min(copies) >= 1)


def enough_warps(least: int, most: int, for_each_thread: int, *tiles: int) -> int:
    """By the elements of the largest tile."""
    return power_of_two(cdiv(max(tiles, default=1), 32 * for_each_thread), least, most)


def prefetch(wanted: int, shared_bytes: int, step_bytes: int) -> int:
    """As many steps of a loop's loads as half of the shared memory holds, beside the step at hand."""
    return min(wanted, 1 + shared_bytes // 2 // max(step_bytes, 1))


def warps(wanted: int, *products: tuple[int, int]) -> int:
    """One warp group, if a product has 64 rows and 16 columns."""
    return min(wanted, 4) if any(rows >= 64 and columns < 32 for rows, columns in products) else wanted


def group_warps(*tiles: int) -> tuple[int, ...]:
    """For each warp group, by the elements that it keeps in registers."""
    return tuple(4 if elements <= 128 * 96 else 8 for elements in tiles)


def registers_at_launch(warps: tuple[int, ...]) -> int:
    return min(2048 // sum(warps) // 8 * 8, MOST_REGISTERS)


def group_registers(warps: tuple[int, ...], *tiles: int) -> tuple[int, ...]:
    """For a thread of each group, or nothing if there are too few.

    Beside its tiles it needs some for addresses, masks and vectors. The rest go to the smallest groups with tiles.
    """
    own = [tiles[at] // (32 * count) + (40 if count == 4 else 32) for at, count in enumerate(warps)]
    spare = sum(count * (registers_at_launch(warps) - own[at]) for at, count in enumerate(warps))
    busy = [count for at, count in enumerate(warps) if tiles[at]]
    takers = [at for at, count in enumerate(warps) if tiles[at] and count == min(busy)]
    share = spare // sum(warps[at] for at in takers)
    found = [min((each + share * (at in takers)) // 8 * 8, MOST_REGISTERS) for at, each in enumerate(own)]
    return tuple(found) if spare >= 0 and max(own) <= MOST_REGISTERS else ()


def groups_fit(itemsize: int, spare_bytes: int, registers: tuple[int, ...], *widths: int) -> bool:
    """Rows of these widths are copied 16 bytes at a time, which Triton sees only in multiples of 16 elements."""
    return itemsize == 2 and spare_bytes >= 0 and bool(registers) and all(width % 16 == 0 for width in widths)


def teams_for(runs: int, tasks: int, turns: int, cores: int) -> int:
    """Into how many teams each run of tasks is dealt. They are no fuller than it takes to give every core one."""
    return max(cdiv(tasks, turns), min(tasks, cores // max(runs, 1)))


def spread_out(sizes: SimpleNamespace, name: str, tasks: int, cores: int, granule: int = 1) -> SimpleNamespace:
    """Half the block, if twice the tasks still run at once. Under 32, a block saves no more time."""
    half = getattr(sizes, name) // 2
    pays = 2 * tasks <= cores and half >= 32 and half % granule == 0
    return SimpleNamespace(**{**vars(sizes), name: half}) if pays else sizes


@cache
def borrow(rule: Rule, arguments: tuple[int, ...], variants: tuple) -> tuple[int, ...] | None:
    """On CUDA, the tuned sizes of the nearest variant to which the rule gives the same tiles."""
    own, extents = rule(*arguments), arguments[:-2]
    tiled = {name[: -len("tile")] + "block": name for name in own if name.endswith("_tile")}

    def distance(variant: tuple) -> float:
        return sum(abs(math.log(size / extents[position])) for position, size in enumerate(variant[0]))

    for other, tuned in sorted(variants, key=distance):
        theirs, sizes = rule(*other, *arguments[-2:]), dict(zip(own, tuned))  # noqa: B905 (Python 3.9)
        differing = {name: size for name, size in own.items() if size != theirs[name]}
        if all(name in tiled and sizes[tiled[name]] <= size for name, size in differing.items()):
            return tuple({**sizes, **differing}.values())
    return None


@cache
def choose(rule: Rule, arguments: tuple[int, ...], tuned: tuple[int, ...] | None) -> SimpleNamespace:
    sizes = rule(*arguments)
    return SimpleNamespace(tuned=bool(tuned), **dict(zip(sizes, tuned or sizes.values())))  # noqa: B905 (Python 3.9)


def refitted(sizes: Callable[..., SimpleNamespace], rule: Rule, *names: str) -> Callable[[Any], Any]:
    """For a launcher. Only Ascend's compiler knows how much of UB a kernel takes, and it refuses before anything runs.

    The rule is then given less and less of UB for these extents, until its sizes fit.
    """

    def decorate(launcher: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(launcher)
        def launch(device: Any, problem: Any, *args: Any, **kwargs: Any) -> Any:
            while True:
                try:
                    return launcher(device, problem, *args, **kwargs)
                except Exception as error:
                    extents = tuple(getattr(problem, name) for name in names)
                    if not (_overflows_ub(error) and _withhold(sizes, rule, problem, device, extents)):
                        raise

        return launch

    return decorate


def _overflows_ub(error: BaseException | None) -> bool:
    """Some releases of triton-ascend wrap the compiler's failure in an error of their own."""
    if error is None:
        return False
    return bool(re.search("(?i)ub overflow", f"{error} {getattr(error, 'stderr', '')}")) or _overflows_ub(
        error.__context__
    )


def _withhold(sizes: Callable[..., SimpleNamespace], rule: Rule, problem: Any, device: Any, extents: tuple) -> bool:
    """Whether that has changed the sizes. Tuned ones stay as they are."""
    failed, before = sizes(rule, problem, device, *extents), device.withheld.get((rule, extents), 0)
    for withheld in (each for each in WITHHELD if each > before and not failed.tuned):
        device.withheld[rule, extents] = withheld
        if sizes(rule, problem, device, *extents) != failed:
            return True
    return False
