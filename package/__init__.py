"""cubeloom: Triton kernels for Huawei Ascend and CUDA, generated from short specs."""

import importlib
from typing import Any

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """Import subpackages on first use, so that `import cubeloom` does not load torch."""
    if name in ("adapters", "codegen", "generated", "layers", "simulator"):
        return importlib.import_module(f"{__name__}.{name}")
    if name == "evaluate":
        return importlib.import_module(f"{__name__}.codegen.evaluator").evaluate
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
