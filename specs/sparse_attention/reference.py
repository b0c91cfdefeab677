"""Float64 reference for sparse attention with a sink, differentiable by autograd."""

import torch

CASES = [{"topk": 1100}]  # more slots than a task holds at once


def sparse_flash_attention(
    q: torch.Tensor,
    kv: torch.Tensor,
    attn_sink: torch.Tensor,
    topk_idxs: torch.Tensor,
    sm_scale: float | None = None,
) -> torch.Tensor:
    """Map q [S, B, H, D], kv [N, B, D], attn_sink [H] and topk_idxs [S, B, K] to float64 [S, B, H, D]."""
    q, kv, attn_sink, idx = q.double(), kv.double(), attn_sink.double(), topk_idxs.long()
    S, B, H, D = q.shape
    N = kv.shape[0]
    scale = D**-0.5 if sm_scale is None else sm_scale

    # Dead slots read an appended row of zeros, so a key that no live slot names is never touched.
    live = (idx >= 0) & (idx < N)
    padded = torch.cat([kv, kv.new_zeros(1, B, D)])
    keys = padded[torch.where(live, idx, N), torch.arange(B, device=idx.device)[:, None]]  # [S, B, K, D]
    scores = (scale * (q @ keys.mT)).masked_fill(~live[:, :, None], -torch.inf)  # [S, B, H, K]

    # The sink is one more logit, with no value. Keeping it finite spares the softmax from inf - inf.
    limit = torch.finfo(torch.float64).max
    sink = attn_sink.clamp(-limit, limit)[:, None].expand(S, B, H, 1)
    probs = torch.cat([scores, sink], dim=-1).softmax(dim=-1)
    return probs[..., :-1] @ keys
