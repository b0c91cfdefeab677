"""Baseline for Kimi Delta Attention: the Triton kernels of fla-core 0.6.2."""

from typing import Any

# The activations that the operator always applies, and the two defaults in which fla differs.
USUAL = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
    "lower_bound": -5.0,
    "safe_gate": True,
}


def fla_kda(query: Any, key: Any, value: Any, gate: Any, beta: Any, *, a_log: Any, dt_bias: Any, **options: Any) -> Any:
    """fla wants flat parameters, always returns a pair, and has no chunks of 16."""
    from fla.ops.kda import chunk_kda

    pair = chunk_kda(query, key, value, gate, beta, A_log=a_log.flatten(), dt_bias=dt_bias.flatten(), **USUAL | options)
    return pair if options.get("output_final_state") else pair[0]


PEERS = {"fused_chunk_kda": {"fla": fla_kda}}
NPU_PEERS = PEERS  # fla has kernels for Ascend too
