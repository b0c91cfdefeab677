"""Baselines for sparse attention with a sink: gather and batched matmuls under torch.compile, and CANN's."""

import torch

WINDOW, RATIO = 128, 4  # the only ones that CANN's operator has on A2 and A3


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
    """The same amount of work, but not the same result.

    On A2 and A3, CANN's operator always takes a window of 128 keys, and a list of 512 or 1024 beside it. So the window
    stands for the first 128 slots. Its list is causal, so the indices are brought among the keys that every query sees.
    """
    from cann_ops_transformer import sparse_flash_mla, sparse_flash_mla_metadata

    (S, B, H, D), N, K = q.shape, len(kv), topk_idxs.shape[-1]
    if K - WINDOW not in (512, 1024):
        raise ValueError(f"topk_idxs: has {K} slots, and CANN's operator does the work of 640 or 1152")
    rows = kv.transpose(0, 1).unsqueeze(2).contiguous()
    lists = topk_idxs[..., WINDOW:].transpose(0, 1).unsqueeze(2).int() % max(N - S // RATIO - 1, 1)
    sizes = {"batch_size": B, "max_seqlen_q": S, "max_seqlen_ori_kv": N, "max_seqlen_cmp_kv": N, "cmp_topk": K - WINDOW}
    masks = {"ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_left": WINDOW - 1, "ori_win_right": 0, "cmp_ratio": RATIO}
    residual = lists.new_zeros(B)
    out, _lse = sparse_flash_mla(
        q.transpose(0, 1).contiguous(),
        ori_kv=rows,
        cmp_kv=rows,
        cmp_sparse_indices=lists.contiguous(),
        cmp_residual_kv=residual,
        sinks=attn_sink.float(),
        metadata=sparse_flash_mla_metadata(
            H, 1, D, has_ori_kv=True, has_cmp_kv=True, cmp_residual_kv=residual, **sizes, **masks
        ),
        softmax_scale=D**-0.5,
        **masks,
    )
    return out.transpose(0, 1)


NPU_PEERS = {"sparse_flash_attention": {"CANN": vendor_attention}}
PEERS = {"sparse_flash_attention": {"torch.compile": torch.compile(sparse_flash_attention, dynamic=False)}}
