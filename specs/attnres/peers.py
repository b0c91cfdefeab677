"""Baseline for attention residuals: the Triton kernels of fla-core 0.6.2."""

from typing import Any


def fla_attnres(*args: Any, **kwargs: Any) -> Any:
    """fla's signature and defaults are the operator's own."""
    from fla.ops.attnres import fused_attnres

    return fused_attnres(*args, **kwargs)


PEERS = {"fused_attnres": {"fla": fla_attnres}}
NPU_PEERS = PEERS  # fla has kernels for Ascend too
