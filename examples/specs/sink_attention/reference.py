"""Float64 reference for sparse attention with a sink."""

import torch

CASES = [
    {"tokens": 5, "batch_size": 2, "keys": 90, "heads": 19, "topk": 70, "head_dim": 40},
    {"tokens": 3, "batch_size": 1, "keys": 300, "heads": 64, "topk": 200, "head_dim": 512},
    {"tokens": 40, "batch_size": 1, "keys": 2, "heads": 3, "topk": 1, "head_dim": 16},  # some name no key
]


def sink_attention(
    q: torch.Tensor, kv: torch.Tensor, sink: torch.Tensor, idx: torch.Tensor, scale: float | None = None
) -> torch.Tensor:
    live = (idx >= 0) & (idx < len(kv))
    rows = kv.double()[idx.where(live, 0).long(), torch.arange(kv.shape[1], device=kv.device)[:, None]]
    logits = q.double() @ rows.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    logits = logits.masked_fill(~live[:, :, None], -torch.inf)
    sinks = sink.double()[:, None].expand(*logits.shape[:-1], 1)
    return torch.cat([logits, sinks], -1).softmax(-1)[..., :-1] @ rows
