"""The arguments with which the layers that stay transformers' own keep packed sequences apart.

By itself each heeds only one kind of mark, and full attention only where there is neither a mask nor a cache.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ..packed_batches import positions_within

DENSE = {"create_causal_mask": "full_attention", "create_sliding_window_causal_mask": "sliding_attention"}
INDEXED = "create_compression_mask"


@torch.compiler.disable
def apart(
    source: ModuleType, makers: set[str], model: Any, given: dict[str, Any], inputs: Tensor, bounds: Tensor
) -> dict[str, Any]:
    """`makers` names the functions with which the model makes its masks."""
    positions = positions_within(bounds).view(inputs.shape[:2]).to(inputs.device)
    like = inputs.new_empty((*positions.shape, 0), dtype=inputs.dtype if inputs.is_floating_point() else model.dtype)
    masks = {"linear_attention": None}
    for maker in makers & DENSE.keys():
        masks[DENSE[maker]] = _dense(getattr(source, maker), DENSE[maker], model.config, given, like, positions)
    if INDEXED in makers:
        if len(inputs) > 1:
            raise ValueError(f"input_ids: indexed attention takes packed sequences in one row, not in {len(inputs)}")
        masks["indexed_attention"] = getattr(source, INDEXED)(model.config, like, None, cu_seq_lens_q=bounds)
    return {
        "attention_mask": masks,
        "position_ids": positions if given.get("position_ids") is None else given["position_ids"],
        "seq_idx": (positions == 0).cumsum(1, dtype=torch.int32) - 1,
        "use_cache": False,
        **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds.to(inputs.device)),
        **dict.fromkeys(("max_length_q", "max_length_k"), int(bounds.diff().max())),
    }


def _dense(make: Any, kind: str, config: Any, given: dict[str, Any], like: Tensor, positions: Tensor) -> Any:
    mask = given.get("attention_mask")
    if isinstance(mask, dict):
        mask = mask.get(kind) if kind == "full_attention" else None  # only that one was checked
    if mask is not None and len(mask.shape) == 4:
        if not isinstance(mask, Tensor):
            raise ValueError("attention_mask: a packed batch takes no block mask; leave it out, and one is made")
        return mask
    mask = make(config, like, None, None, positions)
    if mask is None and "flash" not in (name := config._attn_implementation):
        raise ValueError(f"attn_implementation: {name!r} takes no mask, so it cannot keep packed sequences apart")
    return mask
