"""Worker processes that end when the command does, however it ends, and take their compilers with them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

from .errors import CubeloomError

MOST = 16


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def descendants(pid: int) -> list[int]:
    """Compilers run in sessions of their own, so no signal to a group reaches them. They exist only on Linux."""
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, LookupError):  # it has ended
            parent = int((path / "stat").read_bytes().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.name))
    found = [pid]
    for each in found:
        found += children.pop(each, [])
    return found[1:]


def kill(pids: list[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def end_with(lifeline: Connection | int) -> None:
    """End this process and all that it has started, once the other end of a pipe is closed."""

    def watch() -> None:
        wait([lifeline])
        kill([*descendants(os.getpid()), os.getpid()])

    threading.Thread(target=watch, daemon=True).start()


def _start(lifeline: Connection) -> None:
    end_with(lifeline)
    # The pool terminates the other workers as soon as one has ended, which must not orphan their compilers.
    signal.signal(signal.SIGTERM, lambda *_: kill([*descendants(os.getpid()), os.getpid()]))
    os.dup2(2, 1)  # stdout is for results


@contextmanager
def workers(most: int = MOST) -> Iterator[Executor]:
    """Work that is still running at the end is cut short."""
    count = min(cores(), most, MOST)
    # Each process has a core to itself. The libraries read this when they load, so it is set before they start.
    before = os.environ.copy()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    lifeline, held = multiprocessing.Pipe(duplex=False)
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start, (lifeline,))
    try:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # they inherit this: Ctrl-C is for the parent
        try:
            for _ in range(count):
                pool.submit(_load)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        yield pool
    except BrokenProcessPool:
        raise CubeloomError("a worker process ended abruptly; it may have run out of memory") from None
    finally:
        held.close()
        pool.shutdown(cancel_futures=True)
        lifeline.close()
        os.environ.clear()
        os.environ.update(before)


def _load() -> None:
    """While the parent does the same."""
    import torch  # noqa: F401
