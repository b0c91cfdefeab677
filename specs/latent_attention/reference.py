"""Float64 reference for DeepSeek V3.2's sparse attention, and the random calls on which it is tried.

Both layouts are handled as T tokens in a row, BSND as sequences of one length.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

Call = dict[str, Any]
CHUNK_ELEMENTS = 2**25


def _sequences(tensor: Tensor, ends: Tensor | None, used: Tensor | None, layout: str) -> tuple[Tensor, Tensor]:
    """Each sequence's first row and used length. An empty one at the end takes the rows that belong to no other."""
    if layout == "TND":
        starts = pad(torch.as_tensor(ends, device=tensor.device).long(), (1, 0))
    else:
        starts = torch.arange(len(tensor) + 1, device=tensor.device) * tensor.shape[1]
    room = starts.diff()
    return starts, pad(room if used is None else torch.as_tensor(used).to(room).clamp(min=0).minimum(room), (0, 1))


def _table(*parts: Tensor) -> Tensor:
    """The parts side by side, after a row of zeros. Dead slots name that, so no other row is touched for them."""
    return pad(torch.cat([part.double().flatten(0, -2) for part in parts], 1), (0, 0, 1, 0))


def _attend(keys: Tensor, values: Tensor, scale: float, q: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    live = rows[:, None] > 0
    attends = live.any(2, keepdim=True)
    z = (scale * (q.where(attends, 0) @ keys[rows].mT)).where(live, -torch.inf)
    top = z.detach().amax(2, keepdim=True).where(attends, 0)
    weights = (z - top).exp()
    total = weights.sum(2, keepdim=True)
    return (weights @ values[rows] / total.where(attends, 1)).where(attends, 0), top, total


def _with_total(
    query: Tensor,
    query_rope: Tensor,
    key: Tensor,
    key_rope: Tensor,
    sparse_indices: Tensor,
    scale: float,
    *,
    value: Tensor | None = None,
    causal: bool = True,
    query_ends: Tensor | None = None,
    key_ends: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    layout: str = "BSND",
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the softmax's maximum, and its sum with a gradient. All are 0 for a query that sees no listed key.

    With `causal`, the last used query is aligned with the last used key. A key counts as often as it is listed.
    """
    q = torch.cat([query.double(), query_rope.double()], -1).flatten(0, -3)
    query_starts, query_counts = _sequences(query, query_ends, seqused_q, layout)
    key_starts, key_counts = _sequences(key, key_ends, seqused_kv, layout)
    token = torch.arange(len(q), device=q.device)[:, None]
    b = torch.searchsorted(query_starts, token, right=True) - 1
    i, j, Lq, Lk = token - query_starts[b], sparse_indices.flatten(0, -2).long(), query_counts[b], key_counts[b]
    live = (i < Lq) & (j >= 0) & (j <= i + Lk - Lq if causal else j < Lk)
    rows = torch.where(live, 1 + key_starts[b] + j, 0)

    attend = partial(_attend, _table(key, key_rope), _table(key if value is None else value), scale)
    step = max(1, CHUNK_ELEMENTS // (rows.shape[1] * sum(q.shape[1:])))
    chunks = zip(q.split(step), rows.split(step), strict=True)
    results = [checkpoint(attend, *chunk, use_reentrant=False) for chunk in chunks]
    out, top, total = (torch.cat(each) for each in zip(*results, strict=True))
    return out.view(query.shape), top.view(query.shape[:-1]).unsqueeze(-3), total.view(query.shape[:-1]).unsqueeze(-3)


def latent_sparse_attention(*arguments: Any, **options: Any) -> tuple[Tensor, Tensor, Tensor]:
    out, top, total = _with_total(*arguments, **options)
    return out, top, total.detach()


def latent_sparse_attention_grad(
    query: Tensor,
    query_rope: Tensor,
    key: Tensor,
    key_rope: Tensor,
    sparse_indices: Tensor,
    scale: float,
    dout: Tensor,
    out: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    *,
    value: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor | None, ...]:
    """The gradients where these keys are only some of a softmax's, whose output and statistics are given."""
    given = [query, query_rope, key, key_rope, *([] if value is None else [value])]
    with torch.enable_grad():
        q, q_rope, k, k_rope, *v = leaves = [each.detach().double().requires_grad_() for each in given]
        options |= {"value": v[0] if v else None}
        own, top, total = _with_total(q, q_rope, k, k_rope, sparse_indices, scale, **options)
        share = ((top - softmax_max).exp() * total / softmax_sum.where(total > 0, 1)).where(total > 0, 0).squeeze(-3)
        pull = (dout.double() * (own - out.double())).sum(-1)
        found = torch.autograd.grad((share * pull.where(share > 0, 0)).sum(), leaves)
    return found if v else (*found, None)


def _selected(lists: Tensor, keys: int) -> Tensor:
    """As an indexer's: for each token, as many distinct visible keys as fit, in random order, then -1."""
    (batch, tokens, _, width), place = lists.shape, lists.device
    counts = (torch.arange(tokens, device=place) + 1 + keys - tokens).repeat(batch)[:, None]
    candidates, generator = torch.arange(max(keys, width), device=place), torch.Generator(place).manual_seed(0)
    picks = []
    for count in counts.split(max(1, CHUNK_ELEMENTS // len(candidates))):
        ranks = torch.rand(len(count), len(candidates), device=place, generator=generator)
        picks.append(ranks.where(candidates < count, -1).topk(width).indices)
    return torch.cat(picks).where(candidates[:width] < counts, -1).to(lists).view(lists.shape)


def _prepare(inputs: Call, everything: bool) -> Call:
    """DeepSeek V3.2's training call. With everything, sequences end before their tensors do, and lists are unruly.

    Those have repeats and keys that are hidden or out of range. From token to token, they run from full to empty.
    """
    lists, keys = inputs["sparse_indices"], inputs["key"].shape[1]
    batch, tokens, _, width = lists.shape
    call = inputs | {"scale": (inputs["query"].shape[-1] + inputs["query_rope"].shape[-1]) ** -0.5}
    if not everything:
        usual = ("query", "query_rope", "key", "key_rope", "scale")
        return {name: call[name] for name in usual} | {"sparse_indices": _selected(lists, keys)}

    arange = partial(torch.arange, dtype=lists.dtype, device=lists.device)
    drawn = torch.randint_like(lists, -1 - keys // 16, keys + 1 + keys // 16)
    filled = width * (3 - arange(tokens) % 4) // 3
    return call | {
        "sparse_indices": drawn.where(arange(width) < filled[:, None, None], -1),
        "seqused_q": tokens - tokens // (3 + arange(batch)),
        "seqused_kv": keys - keys // (4 + arange(batch)),
    }


def _prepare_gradient(inputs: Call, everything: bool) -> Call:
    """As if other keys had twice the weight of these."""
    saved = {name: inputs[name] for name in ("dout", "out", "softmax_max", "softmax_sum")}
    call = _prepare({name: each for name, each in inputs.items() if name not in saved}, everything)
    out, top, total = latent_sparse_attention(**call)
    mixed = ((out + 2 * saved["out"]) / 3).to(saved["out"])
    return call | saved | {"out": mixed, "softmax_max": top.float(), "softmax_sum": 3 * total.float()}


CASES = [
    {"batch_size": 2, "tokens": 19, "keys": 13, "heads": 5, "topk": 7, "head_dim": 40, "rope_dim": 6},  # too few keys
    {"tokens": 9, "keys": 1300, "heads": 19, "topk": 1100, "head_dim": 64, "rope_dim": 16},  # lists of several blocks
]
HARD = {"latent_sparse_attention": {"no causal mask": lambda call: call | {"causal": False}}}
PREPARE = {"latent_sparse_attention": _prepare, "latent_sparse_attention_grad": _prepare_gradient}
