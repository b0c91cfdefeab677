"""GPU baseline for Gated DeltaNet: the Triton kernels of fla-core 0.6.2."""

from typing import Any

OPTIONS = ("scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens", "chunk_size")


def fla_gated_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, *options: Any, **named: Any) -> Any:
    """fla has the operator's names and defaults, but in other positions from `cu_seqlens` on."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    named.pop("head_first", None)  # fla refuses it even when it is False
    return chunk_gated_delta_rule(q, k, v, g, beta, **dict(zip(OPTIONS, options, strict=False)), **named)


PEERS = {"chunk_gated_delta_rule": {"fla": fla_gated_delta}}
