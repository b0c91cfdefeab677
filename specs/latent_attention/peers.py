"""GPU baselines for DeepSeek V3.2's sparse attention: gathered keys under torch.compile, a chunk of tokens at a time.

They take the training call only: BSND, whole sequences, the causal mask, and keys that are the values too. The keys'
gradients are summed in the input dtype. One keeps all gathered keys for the backward, and one gathers them again.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

CHUNK_ELEMENTS = 2**30  # of gathered keys


@torch.compile(dynamic=False)
def attend(table: Tensor, q: Tensor, q_rope: Tensor, lists: Tensor, last: Tensor, scale: float) -> tuple[Tensor, ...]:
    """The queries [B, S, N, D] see the rows of table [B, L, D + R] that lists [B, S, K] names, up to last [1, S, 1]."""
    live = (lists >= 0) & (lists <= last)
    # Dead slots are spread over the table, or the backward's atomic adds would all queue at one row.
    spread = torch.arange(lists.numel(), device=q.device).view(lists.shape) % table.shape[1]
    keys = table[torch.arange(len(q), device=q.device)[:, None, None], lists.where(live, spread)]
    scores = ((torch.cat([q, q_rope], 3) @ keys.mT).float() * scale).masked_fill(~live[:, :, None], -torch.inf)
    top = scores.detach().amax(3, keepdim=True).nan_to_num(neginf=0)
    weights = (scores - top).exp()
    total = weights.sum(3, keepdim=True)
    out = (weights / total.where(total > 0, 1)).to(q.dtype) @ keys[..., : q.shape[3]]
    return out, top[..., 0], total.detach()[..., 0]


def gathered(
    query: Tensor,
    query_rope: Tensor,
    key: Tensor,
    key_rope: Tensor,
    sparse_indices: Tensor,
    scale: float,
    *,
    recompute: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    table, lists = torch.cat([key, key_rope], 3)[:, :, 0], sparse_indices[:, :, 0]
    (B, S, K), (L, width) = lists.shape, table.shape[1:]
    last = torch.arange(L - S, L, device=query.device)[None, :, None]
    step = 2 ** (max(1, CHUNK_ELEMENTS // (B * K * width)).bit_length() - 1)
    run: Callable[..., tuple[Tensor, ...]] = partial(checkpoint, attend, use_reentrant=False) if recompute else attend
    chunks = zip(*(each.split(step, 1) for each in (query, query_rope, lists, last)), strict=True)
    out, top, total = (torch.cat(each, 1) for each in zip(*(run(table, *c, scale) for c in chunks), strict=True))
    return out, top[:, None], total[:, None]


PEERS = {
    "latent_sparse_attention": {
        "torch.compile": gathered,
        "torch.compile (recomputed)": partial(gathered, recompute=True),
    }
}
