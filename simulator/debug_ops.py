"""`device_print` and `device_assert`."""

import sys
from typing import Any

import numpy as np

from .core import Core
from .errors import DeviceAssertion, Site
from .memory import DTYPES, View
from .mlir import Op
from .options import switched_on
from .vector_ops import Instruction


def _as_text(values: np.ndarray, in_hex: bool) -> str:
    if in_hex:
        values = values.view(f"u{values.itemsize}")
    elif values.dtype.kind not in "iu":
        values = values.astype(np.uint8 if values.dtype.kind == "b" else np.float64)
    formats: Any = {"float": "{:f}".format, "int": "{:#x}".format if in_hex else str}
    return np.array2string(values, sys.maxsize, separator=",", formatter=formats, threshold=sys.maxsize)


def build(op: Op, site: Site) -> Instruction:
    prefix = op.text("prefix").strip()

    def execute(core: Core, value: Any) -> None:
        if isinstance(value, View):
            core.barrier("ALL")  # the op library waits for every pipe
            core.touch("S", site, (value,), ())
        values = value.array() if isinstance(value, View) else np.array(value, DTYPES[op.operand_types[0]])
        if op.text("debugtype") == "assert":
            if not values.all():
                raise DeviceAssertion(core.program.kernel, site, f"program {core.program.index}: {prefix}")
        elif switched_on("TRITON_DEVICE_PRINT"):
            print(f"{prefix}\n{_as_text(values, op.has('hex'))}")
        else:
            core.program.warn(site, "`device_print` prints nothing unless TRITON_DEVICE_PRINT=1")

    return execute
