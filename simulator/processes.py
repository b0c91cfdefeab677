"""The compiler's processes. None outlives its time limit, and each is killed along with its children."""

import atexit
import os
import select
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO


def _start(command: Sequence[str], folder: str, stdout: int, stderr: int | IO[str]) -> "subprocess.Popen[str]":
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_", "PYTHON"))}
    environment["TRITON_DISABLE_LINE_INFO"] = "0"
    # The front end can read a hash table that it has just freed. That crashes it only if the pages are gone.
    environment |= {"MALLOC_TRIM_THRESHOLD_": str(2**31), "MALLOC_MMAP_THRESHOLD_": str(2**25)}
    return subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=stdout,
        stderr=stderr,
        text=True,
        cwd=folder,
        env=environment,
        start_new_session=True,
    )


def _kill(process: "subprocess.Popen[str]") -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def run(command: Sequence[str], folder: str, time_limit: float) -> tuple[int, str]:
    """The exit status and what went to stderr. Raises `subprocess.TimeoutExpired`."""
    with _start(command, folder, subprocess.DEVNULL, subprocess.PIPE) as process:
        try:
            printed = process.communicate(timeout=time_limit)[1]
        except BaseException:
            _kill(process)
            raise
    return process.returncode, printed


class Server:
    """A process that answers a line with a line. It starts at the first question, and ends when its input does."""

    def __init__(self) -> None:
        self._forget()
        atexit.register(self.stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._held, self._lock = ExitStack(), threading.RLock()

    def ask(self, command: Sequence[str], question: str, time_limit: float) -> str:
        """Raises `subprocess.TimeoutExpired`, or `ChildProcessError` with what the process printed before it ended."""
        with self._lock:
            try:
                if not self._process or self._process.args != command or self._process.poll() is not None:
                    self._restart(command)
                assert self._process and self._process.stdin and self._process.stdout
                with suppress(BrokenPipeError):
                    print(question, file=self._process.stdin, flush=True)
                poll = select.poll()
                poll.register(self._process.stdout, select.POLLIN)
                if not poll.poll(time_limit * 1000):
                    raise subprocess.TimeoutExpired(command, time_limit)
                if not (answer := self._process.stdout.readline()):
                    self._log.seek(0)
                    raise ChildProcessError(self._log.read()[-3000:])
                return answer
            except BaseException:
                self.stop()
                raise

    def _restart(self, command: Sequence[str]) -> None:
        self.stop()
        self._log = self._held.enter_context(tempfile.TemporaryFile("w+", errors="replace"))  # noqa: SIM115
        self._process = self._held.enter_context(
            _start(command, str(Path(command[0]).parent), subprocess.PIPE, self._log)
        )

    def stop(self) -> None:
        with self._lock, suppress(BrokenPipeError):
            process, self._process = self._process, None
            if process and process.poll() is None:
                _kill(process)
            self._held.close()
