"""Answers each line of its input with a line of JSON from triton-ascend's front end, each time in a fresh fork.

Importing Triton takes longer than lowering most kernels, so it is done once. The scripts in this folder run under the
toolchain's own Python, which may be 3.9, and import nothing of cubeloom.
"""

from __future__ import annotations

import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

Question = Callable[[dict[str, Any]], dict[str, Any]]


def describe(error: BaseException) -> dict[str, Any]:
    """`raised_as` names the exception that triton-ascend's own `compile` would raise."""
    if isinstance(error, subprocess.CalledProcessError):
        return {"error": error.stderr.decode(errors="replace"), "raised_as": "MLIRCompilationError"}
    line, chain = getattr(getattr(error, "node", None), "lineno", None), [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    # For a mistake in a function that is called, each caller's error quotes whole functions and hides the cause.
    last = max((number for number, each in enumerate(chain) if hasattr(each, "node")), default=0)
    reply = {"error": "\n".join(map(str, chain[last:])), "raised_as": type(error).__name__}
    return {**reply, "line": line}


def answer(question: Question, request: dict[str, Any]) -> dict[str, Any]:
    """`printed` has what `static_print` and the compiler's passes wrote."""
    os.environ.update(request.get("environment", {}))
    with tempfile.TemporaryFile("w+", errors="replace") as printed:
        for stream in (1, 2):
            os.dup2(printed.fileno(), stream)
        try:
            reply = question(request)
        except Exception as error:
            reply = describe(error)
        sys.stdout.flush()
        printed.seek(0)
        return {**reply, "printed": printed.read()}


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever else is printed must not pass for a reply
    sys.path.insert(0, str(Path(__file__).parent))
    sys.dont_write_bytecode = True
    questions = {name: importlib.import_module(name).answer for name in ("lowering", "spellings", "tilings")}
    for line in sys.stdin:
        if not (child := os.fork()):
            request = json.loads(line)
            print(json.dumps(answer(questions[request["ask"]], request)), file=replies, flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            ended = {"signal": os.WTERMSIG(status)} if os.WIFSIGNALED(status) else {"error": "it ended with no reply"}
            print(json.dumps(ended), file=replies, flush=True)


if __name__ == "__main__":
    serve()
