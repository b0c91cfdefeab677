"""Makes atomic adds reproducible, under `torch.use_deterministic_algorithms(True)`.

Tasks that could add to the same element each add to a copy of their own, and the copies are then added in order. Rows
that are added by index go to a log instead. torch sorts their destinations, and each destination adds up its rows in
that order. A kernel is launched for a run of its tasks at a time, so that copies and logs take bounded memory.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from .device import MAX_TASKS, Device
from .sizing import cdiv, power_of_two

SCRATCH_BYTES = 2**30
ALIGNMENT = 16  # of a copy, in elements
TILE, MOST_COLUMNS = 8192, 512


class Copied(NamedTuple):
    """Of each `meeting * after` tasks in a row, those that are a multiple of `after` apart could meet."""

    total: torch.Tensor
    meeting: int
    after: int


class Logged(NamedTuple):
    """The targets share one log, of `block` entries for each step."""

    targets: Sequence[torch.Tensor]
    width: int
    block: int
    is_partial: bool


class Turn:
    """One launch. As it is made, it is that of all tasks, which add straight to the results."""

    ordered, first_task, log_steps = False, 0, 0
    copies: torch.Tensor | None = None  # where each core's copy of each `Sum` begins

    def __init__(self, tasks: int, programs: int) -> None:
        self.tasks, self.programs = tasks, programs
        self.stand_ins: dict[int, torch.Tensor] = {}
        self.marks: dict[int, torch.Tensor] = {}

    def tensor(self, total: torch.Tensor) -> torch.Tensor:
        return self.stand_ins.get(id(total), total)

    def places(self, total: torch.Tensor) -> torch.Tensor | None:
        return self.marks.get(id(total))


def allow_atomics(name: str) -> None:
    """For adds that cannot be ordered. Like torch's own operators, this objects if results must be reproducible."""
    if torch.are_deterministic_algorithms_enabled():
        message = (
            f"{name} does not have a deterministic implementation, since it adds atomically, but you set "
            "'torch.use_deterministic_algorithms(True)'. Turn that off around this operation, or pass 'warn_only=True'"
        )
        if not torch.is_deterministic_algorithms_warn_only_enabled():
            raise RuntimeError(message)
        warnings.warn(message, stacklevel=2)


def turns(
    device: Device,
    tasks: int,
    programs: int,
    sums: Sequence[Copied | Logged],
    steps: tuple[int, int] = (1, 1),
    persistent: bool = False,
    pipelined: bool = False,
) -> Iterator[Turn]:
    """`steps` has a guess at the most steps of a task's loop, and a bound. If they differ, the host waits."""
    if not (tasks and torch.are_deterministic_algorithms_enabled()):
        yield Turn(tasks, programs)
        return
    if pipelined and device.atomic_share != 1:  # type: ignore[attr-defined]
        allow_atomics("A kernel with a cube stage, where both vector cores run the same code,")
    copied = [each for each in sums if isinstance(each, Copied)]
    logged = [each for each in sums if isinstance(each, Logged)]
    cores, first, room = 2 if pipelined else 1, 0, max(min(steps), 1)
    counts = [_copies_of(device, each, programs * cores if persistent else 0, cores) for each in copied]
    copies: list[torch.Tensor] = []
    while first < tasks:
        guesses = room < steps[1]  # a spare step then shows whether any task has had more
        most = _most_tasks(copied, counts, logged, room + guesses, programs if persistent else 0)
        turn = Turn(count := min(tasks - first, most), min(count, programs))
        turn.ordered, turn.first_task, turn.log_steps = True, first, room - 1 + guesses
        copies = copies or [device.zeros((n, _pitch(each.total)), torch.float32) for each, n in _pairs(copied, counts)]
        _give_copies(device, turn, copied, copies, persistent, cores)
        for log in logged:
            _give_log(device, turn, log)
        yield turn
        if guesses and any(bool((marks[:, -1] >= 0).any()) for marks in turn.marks.values()):
            room, copies = min(4 * room, steps[1]), []
            continue
        first += count
        for log in logged:
            _add_log(device, turn, log, room)
        if guesses or first == tasks:
            for each, own in _pairs(copied, copies):
                _add_copies(device, own, each.total)
            copies = []


def _pairs(first: Sequence, second: Sequence) -> Iterator[tuple]:
    return zip(first, second)  # noqa: B905 (Python 3.9)


def _pitch(total: torch.Tensor) -> int:
    return cdiv(max(total.numel(), 1), ALIGNMENT) * ALIGNMENT


def _copies_of(device: Device, each: Copied, owners: int, cores: int) -> int:
    """With `owners`, each of them keeps one through all of its tasks. Otherwise there are enough to fill the device."""
    if each.meeting == 1 or owners:
        return cores if each.meeting == 1 else owners
    size = 4 * _pitch(each.total)
    return max(min(each.meeting, SCRATCH_BYTES // size, max(SCRATCH_BYTES // 8 // size, 2 * device.cores)), 1)


def _most_tasks(copied: Sequence, counts: Sequence[int], logged: Sequence, steps: int, programs: int) -> int:
    """Of a launch."""
    limits = [(n - 1) * each.after + 1 for each, n in _pairs(copied, counts) if n < each.meeting and not programs]
    if logged:
        limits.append(max(SCRATCH_BYTES // sum(4 * steps * each.block * each.width for each in logged), 1))
    most = min(limits, default=MAX_TASKS)
    return most - most % programs if 0 < programs < most else most


def _give_copies(device: Device, turn: Turn, copied: Sequence, copies: Sequence, persistent: bool, cores: int) -> None:
    owners, starts = torch.arange(turn.programs * cores, dtype=torch.int32, device=device.place), []
    for each, own in _pairs(copied, copies):
        numbers = owners if persistent else (owners + turn.first_task) // each.after
        turn.stand_ins[id(each.total)] = own
        starts.append(numbers % len(own) * (own.shape[1] // ALIGNMENT))
    turn.copies = torch.stack(starts, 1) if starts else None


def _give_log(device: Device, turn: Turn, each: Logged) -> None:
    """Whole tiles are read from it, also of its last row."""
    shape, key = (turn.tasks, turn.log_steps + 1, each.block), id(each.targets[0])
    turn.marks[key] = device.filled(shape, torch.int32, -1)
    size = turn.marks[key].numel() * each.width + MOST_COLUMNS
    turn.stand_ins[key] = (device.zeros if each.is_partial else device.empty)((size,), torch.float32)


def _launch(device: Device, kernel: object, tasks: int, *args: object, **sizes: int) -> None:
    programs = min(tasks, 2 * device.cores) if device.target == "ascend" else tasks
    device.launch(kernel, tasks, programs, *args, tasks, **sizes)


def _add_copies(device: Device, copies: torch.Tensor, total: torch.Tensor) -> None:
    (count, pitch), size = copies.shape, total.numel()
    columns = min(power_of_two(cdiv(pitch, 2 * device.cores), 32), 2048)
    sizes = {"ROWS": min(TILE // columns, 256), "COLUMNS": columns}
    _launch(device, add_copies, cdiv(size, columns), copies, total, count, pitch, size, **sizes)


def _add_log(device: Device, turn: Turn, each: Logged, room: int) -> None:
    """An entry's destination is its row times the number of targets, plus the number of its target."""
    marks, count = turn.marks[id(each.targets[0])], len(each.targets)
    rows = [target.numel() // each.width for target in each.targets]
    if (end := max(rows) * count) >= 2**31:
        raise ValueError(f"a reproducible sum of {max(rows)} rows is too large")
    kind = torch.int16 if end < 2**15 else torch.int32
    kind = torch.float32 if device.target == "ascend" and end < 2**24 else kind  # its cores sort only floats
    places, order = marks[:, :room].flatten().to(kind).sort(stable=True)
    entries = order.int() if room == marks.shape[1] else (order + order // (room * each.block) * each.block).int()
    bounds = torch.searchsorted(places, torch.arange(end + 1, dtype=kind, device=device.place), out_int32=True)
    if device.target == "ascend":
        sizes = {"ROWS": 16, "COLUMNS": min(power_of_two(each.width, 32), MOST_COLUMNS)}
    else:  # narrow tasks, since a few destinations can have most of the rows
        sizes = {"ROWS": 32, "COLUMNS": min(power_of_two(each.width, 32), 128), "num_warps": 1}
    for number, target in enumerate(each.targets):
        given = turn.tensor(each.targets[0]), entries, bounds, target, number, count, each.width
        _launch(device, add_rows, rows[number] * cdiv(each.width, sizes["COLUMNS"]), *given, **sizes)


@triton.jit(do_not_specialize=["count", "size", "tasks"])
def add_copies(copies_ptr, total_ptr, count, pitch, size, tasks, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        start = tl.cast(task, tl.int64) * COLUMNS
        inside = column < tl.cast(tl.minimum(size - start, COLUMNS), tl.int32)
        total = tl.load(total_ptr + start + column, mask=inside, other=0.0)
        for first in range(0, count, ROWS):
            places = copies_ptr + start + (tl.cast(first, tl.int64) + row[:, None]) * pitch + column[None, :]
            total += tl.sum(tl.load(places, mask=(row < count - first)[:, None] & inside[None, :], other=0.0), 0)
        tl.store(total_ptr + start + column, total, mask=inside)


@triton.jit(do_not_specialize=["number", "targets", "tasks"])
def add_rows(
    log_ptr,
    entries_ptr,
    bounds_ptr,
    total_ptr,
    number,
    targets,
    width,
    tasks,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """On Ascend a mask does not protect a gathered row. So entry 0 stands in for those that are missing."""
    slot, column, pieces = tl.arange(0, ROWS), tl.arange(0, COLUMNS), tl.cdiv(width, COLUMNS)
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        row, start = task // pieces, task % pieces * COLUMNS
        begin, end = tl.load(bounds_ptr + row * targets + number), tl.load(bounds_ptr + row * targets + number + 1)
        if begin < end:
            place = total_ptr + tl.cast(row, tl.int64) * width + start + column
            total = tl.load(place, mask=column < width - start, other=0.0)
            for first in range(begin, end, ROWS):
                entries = tl.load(entries_ptr + first + slot, mask=slot < end - first, other=0)
                rows = tl.load(log_ptr + start + entries[:, None].to(tl.int64) * width + column[None, :])
                total += tl.sum(tl.where((slot.to(tl.float32) < end - first)[:, None], rows, 0.0), 0)
            tl.store(place, total, mask=column < width - start)
