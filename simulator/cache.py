"""Keeps what the compiler's processes have produced."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import toolchain


def cached(key: Any, produce: Callable[[], Any]) -> Any:
    """Entries are written whole and renamed into place, so concurrent or killed runs leave no half entry."""
    folder = Path(os.environ.get("CUBELOOM_CACHE") or toolchain.root() / "cache")
    path = folder / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.json"
    with contextlib.suppress(OSError, ValueError):
        return json.loads(path.read_text())
    value = produce()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as scratch:
            json.dump(value, scratch)
        os.replace(scratch.name, path)
    except OSError:
        pass  # a read-only or full cache costs time, not correctness
    return value
