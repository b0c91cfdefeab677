"""Runs calls in another process, under a time limit. Only the end of its process frees a device from a hung kernel."""

import multiprocessing
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from ..errors import CubeloomError
from ..pool import descendants, end_with, kill

T = TypeVar("T")


class Stopped(CubeloomError):
    """A call raised, crashed or ran out of time."""


def _serve(calls: Connection) -> None:
    os.setsid()  # so that a compiler that it has started ends with it
    parent = multiprocessing.parent_process()
    assert parent
    end_with(parent.sentinel)
    os.dup2(2, 1)  # stdout is for results
    with suppress(EOFError):
        while True:
            function, arguments = calls.recv()
            try:
                calls.send((function(*arguments), None))
            except Exception as error:
                kind = "" if isinstance(error, CubeloomError) else f"{type(error).__name__}: "
                calls.send((None, f"{kind}{error}"))


class Worker:
    """After a failure the next call gets a new process, since a device's errors outlast the call that caused them."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._running: tuple[BaseProcess, Connection] | None = None

    def run(self, function: Callable[..., T], *arguments: Any) -> T:
        process, calls = self._running or self._start()
        try:
            calls.send((function, arguments))
            if not calls.poll(self.seconds):
                self.stop()
                raise Stopped(f"no result within {self.seconds:g} s (see --time-limit)")
            result: T
            result, problem = calls.recv()
        except (EOFError, ConnectionError):
            process.join(5)
            problem = f"its process ended with status {process.exitcode}"
        if problem is not None:
            self.stop()
            raise Stopped(problem)
        return result

    def _start(self) -> tuple[BaseProcess, Connection]:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=_serve, args=(theirs,))
        process.start()
        theirs.close()
        self._running = process, ours
        return self._running

    def stop(self) -> None:
        if not self._running:
            return
        (process, calls), self._running = self._running, None
        assert process.pid
        if process.is_alive():
            kill(descendants(process.pid))
        with suppress(ProcessLookupError, PermissionError):  # it may not have a group yet, or any more
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()
        process.join(30)
        calls.close()
