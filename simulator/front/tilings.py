"""The configurations that triton-ascend derives from a kernel's text, under the hint `enable_ascend_autotune`."""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any
from unittest.mock import Mock

import triton
from functions import rebuild
from spellings import LaterRelease


def answer(request: dict[str, Any]) -> dict[str, Any]:
    if request["later"]:
        LaterRelease()
    torch = sys.modules["torch"] = Mock()  # the tuner only looks up the sizes of its dtypes
    driver = Mock()
    driver.get_current_target().arch = request["chip"]
    driver.utils.get_device_properties.return_value = {"num_aicore": request["cores"]}
    triton.runtime.driver.set_active(driver)
    from triton.runtime.autotiling_tuner import AutoTilingTuner

    kernel = rebuild(request["functions"])
    kernel.run = Mock()
    tuner = AutoTilingTuner(kernel, kernel.arg_names, [], request["key"], None, None)
    tuner._bench = lambda *_, **__: 0
    tensors = {name: SimpleNamespace(dtype=getattr(torch, dtype)) for name, dtype in request["tensors"].items()}
    tuner.run(**request["numbers"], **tensors)
    return {"configs": [config.kwargs for config in tuner.gen_configs]}
