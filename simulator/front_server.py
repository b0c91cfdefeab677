"""Answers each line of its input with a line of JSON from `front_end.py`, each time in a fresh fork.

Importing Triton takes longer than lowering most kernels, so it is done once. Like that script, this one runs under the
toolchain's own Python.
"""

import io
import json
import os
import runpy
import sys
from pathlib import Path


def serve() -> None:
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever else is printed must not pass for a reply
    front_end = runpy.run_path(str(Path(__file__).with_name("front_end.py")))
    for request in sys.stdin:
        if not (child := os.fork()):
            sys.stdin, sys.stdout = io.StringIO(request), replies
            front_end["main"]()
            print(file=replies, flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            ended = {"signal": os.WTERMSIG(status)} if os.WIFSIGNALED(status) else {"error": "it ended with no reply"}
            print(json.dumps(ended), file=replies, flush=True)


if __name__ == "__main__":
    serve()
