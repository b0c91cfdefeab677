"""Baselines for sparse MLA attention: CANN's, and under torch.compile masked dense matmuls, and gathered keys.

All take DeepSeek V4's training call only: BSND, whole sequences, the default masks and well-formed index lists.
Dense matmuls waste work on keys that no list names, but share each key among many tokens and need no large scatter.
Gathering wastes none, so it gains as the context outgrows the lists. It sums the KV gradients in the input dtype.
"""

import math

import torch
from torch import Tensor

WINDOW = 128
BLOCK = 64  # tokens that share a band of original keys
STEPS = 4  # runs of tokens, each of which leaves out the compressed keys in its future


@torch.library.custom_op("cubeloom_peers::opaque", mutates_args=())
def opaque(indices: Tensor) -> Tensor:
    """A copy that the compiler cannot see through. Inductor 2.11 fails on a clamp within an index expression."""
    return indices.clone()


opaque.register_fake(lambda indices: torch.empty_like(indices))


def attend(q: Tensor, keys: Tensor, live: Tensor, sinks: Tensor, scale: float) -> Tensor:
    """q [B, blocks, tokens, N, D] over keys [B, blocks, slots, D], where live is [B, blocks, tokens, slots]."""
    scores = (q.flatten(2, 3) @ keys.mT).unflatten(2, q.shape[2:4]).float() * scale
    scores = scores.masked_fill(~live[..., None, :], -torch.inf)
    top = scores.amax(-1, keepdim=True).maximum(sinks[:, None]).detach()
    weights = (scores - top).exp()
    probs = weights / (weights.sum(-1, keepdim=True) + (sinks[:, None] - top).exp())
    return (probs.to(q.dtype).flatten(2, 3) @ keys).view(q.shape).flatten(1, 2)


def dense(
    query: Tensor,
    *,
    ori_kv: Tensor,
    cmp_kv: Tensor,
    cmp_sparse_indices: Tensor,
    sinks: Tensor,
    softmax_scale: float,
    cmp_ratio: int,
) -> Tensor:
    """Each block of tokens takes its band and the compressed keys in one matmul, which spares a sum of outputs."""
    (B, S), Lo, Lc = query.shape[:2], ori_kv.shape[1], cmp_kv.shape[1]
    block = math.gcd(S, BLOCK)
    lists = cmp_sparse_indices[:, :, 0].long()
    named = lists.new_zeros(B, S, Lc + 1, dtype=torch.bool).scatter(2, lists.where(lists >= 0, Lc), True)

    own = (torch.arange(S, device=query.device) + Lo - S).view(-1, block, 1)
    band = own[:, :1] + torch.arange(-WINDOW, block, device=query.device)
    in_window = ((band >= 0) & (band <= own) & (band > own - WINDOW)).expand(B, -1, -1, -1)
    window = ori_kv[:, opaque(band[:, 0].clamp(min=0)), 0]

    by_block = (query.unflatten(1, (-1, block)), window, in_window, named.unflatten(1, (-1, block)))
    outputs, behind = [], S
    for q, near, near_live, far_live in zip(*(each.chunk(STEPS, 1) for each in by_block), strict=True):
        behind -= q.shape[1] * block
        seen = Lc - min(Lc, behind // cmp_ratio // 8 * 8)  # in eights, which keep the matmuls aligned
        keys = torch.cat([near, cmp_kv[:, None, :seen, 0].expand(-1, q.shape[1], -1, -1)], 2)
        outputs.append(attend(q, keys, torch.cat([near_live, far_live[..., :seen]], 3), sinks, softmax_scale))
    return torch.cat(outputs, 1)


def gathered(
    query: Tensor,
    *,
    ori_kv: Tensor,
    cmp_kv: Tensor,
    cmp_sparse_indices: Tensor,
    sinks: Tensor,
    softmax_scale: float,
    cmp_ratio: int,
) -> Tensor:
    """Each token gathers its window and its list from one table. A well-formed list makes the ratio needless."""
    (B, S), Lo, lists = query.shape[:2], ori_kv.shape[1], cmp_sparse_indices[:, :, 0]
    table = torch.cat([ori_kv, cmp_kv], 1)[:, :, 0]
    own = torch.arange(S, device=query.device)[:, None] + Lo - S
    window = own - torch.arange(WINDOW, device=query.device)
    rows = torch.cat([window.expand(B, -1, -1), torch.where(lists >= 0, Lo + lists, -1)], 2)
    # Dead slots are spread over the table, or the backward's atomic adds would all queue at one row.
    spread = torch.arange(rows.numel(), device=query.device).view(rows.shape) % table.shape[1]
    keys = table[torch.arange(B, device=query.device)[:, None, None], rows.where(rows >= 0, spread)]
    return attend(query[:, :, None], keys, rows[:, :, None] >= 0, sinks, softmax_scale)


def vendor_mla(
    query: Tensor,
    *,
    ori_kv: Tensor,
    cmp_kv: Tensor,
    cmp_sparse_indices: Tensor,
    sinks: Tensor,
    softmax_scale: float,
    cmp_ratio: int,
) -> Tensor:
    """An operator of its own shares the work among the cores first. The two must be told the same masks."""
    from cann_ops_transformer import sparse_flash_mla, sparse_flash_mla_metadata

    (B, S, H, D), Lo, Lc, K = query.shape, ori_kv.shape[1], cmp_kv.shape[1], cmp_sparse_indices.shape[-1]
    sizes = {"batch_size": B, "max_seqlen_q": S, "max_seqlen_ori_kv": Lo, "max_seqlen_cmp_kv": Lc, "cmp_topk": K}
    masks = {"ori_mask_mode": 4, "cmp_mask_mode": 3, "ori_win_left": WINDOW - 1, "ori_win_right": 0}
    shared = {"cmp_ratio": cmp_ratio, "cmp_residual_kv": cmp_sparse_indices.new_zeros(B), **masks}
    out, _lse = sparse_flash_mla(
        query,
        ori_kv=ori_kv,
        cmp_kv=cmp_kv,
        cmp_sparse_indices=cmp_sparse_indices,
        sinks=sinks,
        metadata=sparse_flash_mla_metadata(H, 1, D, has_ori_kv=True, has_cmp_kv=True, **sizes, **shared),
        softmax_scale=softmax_scale,
        **shared,
    )
    return out


NPU_PEERS = {"npu_sparse_flash_mla": {"CANN": vendor_mla}}
PEERS = {
    "npu_sparse_flash_mla": {
        "torch.compile": torch.compile(dense, dynamic=False),
        "torch.compile (gather)": torch.compile(gathered, dynamic=False),
    }
}
