"""Baselines for Gated DeltaNet: fla-core 0.6.2, which has kernels for Ascend too, flash-qla 0.1.3 and torch_npu."""

import os
from typing import Any

import torch

OPTIONS = ("scale", "initial_state", "output_final_state", "use_qk_l2norm_in_kernel", "cu_seqlens", "chunk_size")


def fla_gated_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, *options: Any, **named: Any) -> Any:
    """fla has the operator's names and defaults, but in other positions from `cu_seqlens` on."""
    os.environ.setdefault("FLA_FLASH_QLA", "0")  # or fla would hand the call to the next peer
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    named.pop("head_first", None)  # fla refuses it even when it is False
    return chunk_gated_delta_rule(q, k, v, g, beta, **dict(zip(OPTIONS, options, strict=False)), **named)


def flash_qla_gated_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, *options: Any, **named: Any) -> Any:
    """It chooses its own chunks. It may split a sequence, and start each part from no state if that has decayed."""
    from flash_qla import chunk_gated_delta_rule

    named = dict(zip(OPTIONS, options, strict=False)) | named
    named.pop("chunk_size", None)
    return chunk_gated_delta_rule(q, k, v, g, beta, **named)


def vendor_gated_delta(q: Any, k: Any, v: Any, g: Any, beta: Any, **_: Any) -> Any:
    """A forward over packed sequences. It leaves the norm of q and k to its caller, which is not charged here."""
    import torch_npu

    B, T, HV, V = v.shape
    lengths, state = q.new_full((B,), T, dtype=torch.int32), q.new_zeros((B, HV, V, q.shape[-1]))
    q, k, v, g, beta = (each.flatten(0, 1) for each in (q, k, v, g, beta))
    o, _state = torch_npu.npu_chunk_gated_delta_rule(
        q, k, v, beta=beta, initial_state=state, actual_seq_lengths=lengths, scale=q.shape[-1] ** -0.5, g=g
    )
    return o.view(B, T, HV, V)


PEERS = {"chunk_gated_delta_rule": {"fla": fla_gated_delta, "FlashQLA": flash_qla_gated_delta}}
NPU_PEERS = {"chunk_gated_delta_rule": {"fla": fla_gated_delta, "torch_npu": vendor_gated_delta}}
