"""Runs a script for an NPU: its tensors stay in this machine's memory, and its kernels go to the virtual chip."""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

from .stand_in import autotuner, devices, jit, language, runtime
from .stand_in.patching import Patches


@contextmanager
def npu_stand_in(launch: jit.Launcher = jit.launch_script_kernel) -> Iterator[None]:
    """Inside, `kernel[grid](...)` is `launch(kernel, grid, ...)`. Import an NPU library inside, too."""
    with Patches() as patches:
        language.install(patches)
        runtime.install(patches)
        jit.install(patches, launch)
        autotuner.install(patches)
        devices.install(patches)
        yield


def run_script(path: Path) -> None:
    """As `python path` would on an NPU. Use it inside `simulate`, which records the launches."""
    beside = [str(path.resolve().parent), *sys.path]
    with npu_stand_in(), patch.object(sys, "argv", [str(path)]), patch.object(sys, "path", beside):
        runpy.run_path(str(path), run_name="__main__")
