"""Baselines for sparse attention with a sink: gather and batched matmuls under torch.compile, and torch_npu's."""

import torch


def sparse_flash_attention(
    q: torch.Tensor,
    kv: torch.Tensor,
    attn_sink: torch.Tensor,
    topk_idxs: torch.Tensor,
    sm_scale: float | None = None,
) -> torch.Tensor:
    """Multiply in the input dtype and take the softmax in fp32. Needs at least one key, and all keys finite."""
    S, B, H, D = q.shape
    N, K = kv.shape[0], topk_idxs.shape[-1]
    scale = D**-0.5 if sm_scale is None else sm_scale

    live = ((topk_idxs >= 0) & (topk_idxs < N)).reshape(S * B, 1, K)
    rows = topk_idxs.clamp(0, N - 1).long() * B + torch.arange(B, device=q.device)[:, None]
    keys = kv.reshape(N * B, D)[rows.reshape(S * B, K)]
    scores = torch.bmm(q.reshape(S * B, H, D), keys.mT).float() * scale
    scores = scores.masked_fill(~live, -torch.inf)

    # Folding the sink into the log-sum-exp avoids a concatenated copy of the scores.
    # The clamp keeps an infinite sink from giving inf - inf.
    limit = torch.finfo(torch.float32).max
    lse = torch.logaddexp(scores.logsumexp(dim=-1), attn_sink.float().clamp(-limit, limit))
    probs = (scores - lse[..., None]).exp().to(q.dtype)
    return torch.bmm(probs, keys).view(S, B, H, D)


def vendor_attention(
    q: torch.Tensor, kv: torch.Tensor, attn_sink: torch.Tensor, topk_idxs: torch.Tensor
) -> torch.Tensor:
    """torch_npu has the batch first, which for one sequence is only a view. Mode 0 has no causal mask."""
    import torch_npu

    rows, lists = kv.transpose(0, 1).unsqueeze(2), topk_idxs.transpose(0, 1).unsqueeze(2)
    out, *_ = torch_npu.npu_sparse_flash_attention(
        q.transpose(0, 1), rows, rows, lists, q.shape[-1] ** -0.5, sparse_mode=0, attention_mode=2, sinks=attn_sink
    )
    return out.transpose(0, 1)


NPU_PEERS = {"sparse_flash_attention": {"torch_npu": vendor_attention}}
PEERS = {"sparse_flash_attention": {"torch.compile": torch.compile(sparse_flash_attention, dynamic=False)}}
