"""Puts questions to triton-ascend's front end, which runs the scripts of `front/` in a process of its own."""

import hashlib
import json
from functools import cache
from pathlib import Path
from typing import Any

from . import processes, toolchain
from .cache import cached

TIME_LIMIT = 60.0
TRIES = 4  # whether its use of freed memory crashes it depends on where the heap lies
SCRIPTS = Path(__file__).with_name("front")

_server = processes.Server()


class Refusal(Exception):
    """The reply has a `signal`, or an `error` with what was `printed`, its `line` and what it is `raised_as`."""

    def __init__(self, reply: dict[str, Any]) -> None:
        super().__init__(reply.get("error", "the front end crashed"))
        self.reply = reply


@cache
def _version() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SCRIPTS.glob("*.py")))).hexdigest()


def ask(script: str, request: dict[str, Any], time_limit: float = TIME_LIMIT) -> dict[str, Any]:
    """Raises `Refusal` or `subprocess.TimeoutExpired`."""
    toolchain.require()
    question = json.dumps({"ask": script, **request})
    reply: dict[str, Any] = cached([_version(), question], lambda: _ask_anew(question, time_limit))
    return reply


def _ask_anew(question: str, time_limit: float) -> dict[str, Any]:
    command = [str(toolchain.front_end_python()), "-I", str(SCRIPTS / "server.py")]
    for _ in range(TRIES):
        try:
            reply: dict[str, Any] = json.loads(_server.ask(command, question, time_limit))
        except ChildProcessError as error:
            reply = {"error": str(error)}
        if "Stack dump:" not in reply.get("error", ""):
            break
    if "error" in reply or "signal" in reply:
        raise Refusal(reply)
    return reply
