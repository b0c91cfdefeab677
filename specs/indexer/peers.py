"""Baselines for the lightning indexer: matmuls over chunks of queries under torch.compile, and torch_npu's operators.

They take the usual training call only (BSND, causal, whole sequences, well-formed lists) and are not differentiable.
Products are in the input dtype and sums in fp32.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK = 1024  # queries
SHAPES = 4  # the most that one call compiles
FLOOR = 1e-8
# A gathered slot moves about four times the bytes of a key that a chunk's queries share. Up to that many keys for
# each slot, it is cheaper to multiply them all and pick from the products.
KEYS_PER_SLOT = 4

compiled = partial(torch.compile, dynamic=False)


def _chunks(q: Tensor, k: Tensor, ratio: int = 1) -> Iterator[tuple[tuple[int, slice], tuple[int, slice], Tensor]]:
    """Subscripts for some queries and for the keys that they may see, and how many each query sees, as [rows, 1]."""
    (B, Lq), Lk = q.shape[:2], k.shape[1]
    visible = ((torch.arange(Lq, device=q.device)[:, None] + (Lk * ratio - Lq + 1)) // ratio).clamp(min=0)
    step = -(-Lk // (SHAPES - (Lq % CHUNK > 0)))  # a short last chunk is a shape of its own
    for b in range(B):
        for start in range(0, Lq, CHUNK):
            rows = slice(start, min(start + CHUNK, Lq))
            most = max((Lk * ratio - Lq + rows.stop) // ratio, 1)
            yield (b, rows), (b, slice(-(-most // step) * step)), visible[rows]


def _joined(parts: tuple[Tensor, ...], *shape: int) -> Tensor:
    return torch.cat(parts).view(shape)


def _with_rope(x: Tensor, rope: Tensor | None) -> Tensor:
    """One wider product writes the logits once, where two would write them twice."""
    return x if rope is None else torch.cat([x, rope], -1)


def _scores(q: Tensor, k: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
    """Products [rows, H, columns] and scores, for keys [columns, Di] or gathered ones [rows, columns, Di]."""
    A = q @ k.mT
    return A, (A.float().relu() * w.float()[..., None]).sum(1)


def _chain(dI: Tensor, A: Tensor, q: Tensor, k: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dA = torch.where(A > 0, dI[:, None] * w.float()[..., None], 0).to(q.dtype)
    d_k = dA.flatten(0, 1).mT @ q.flatten(0, 1) if k.dim() == 2 else dA.mT @ q
    return dA @ k, d_k, (dI[:, None] * A.float().relu()).sum(-1)


def _target(z: Tensor, most: Tensor, total: Tensor, scale: float, heads: int | tuple[int, int]) -> Tensor:
    return (z.float() * scale - (most + total.log())[..., None]).exp().mean(heads)


def _divergence(p: Tensor, y: Tensor) -> Tensor:
    return (p * (p.clamp(min=FLOOR).log() - y.clamp(min=FLOOR).log())).sum()


class Lists:
    """A chunk's index lists, without the slots that none of its rows can fill."""

    def __init__(self, indices: Tensor, keys: int) -> None:
        self.keys, self.slots = keys, min(indices.shape[-1], keys)
        idx = indices[:, 0, : self.slots]
        self.live, self.idx, self.gathers = idx >= 0, idx.clamp(min=0).long(), keys > KEYS_PER_SLOT * self.slots

    def operand(self, k: Tensor) -> Tensor:
        return k[:, 0][self.idx] if self.gathers else k[:, 0]

    def pick(self, columns: Tensor, dead: float) -> Tensor:
        return (columns if self.gathers else columns.gather(1, self.idx)).where(self.live, dead)

    def softmax(self, scores: Tensor) -> Tensor:
        return self.pick(scores, -torch.inf).softmax(-1).where(self.live, 0)

    def chain(self, dI: Tensor, A: Tensor, q: Tensor, k: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if not self.gathers:
            return _chain(dI.new_zeros(len(dI), self.keys).scatter_add(1, self.idx, dI), A, q, k, w)
        d_q, shares, d_w = _chain(dI, A, q, k, w)
        d_k = dI.new_zeros(self.keys, k.shape[-1]).index_add(0, self.idx.flatten(), shares.flatten(0, 1).float())
        return d_q, d_k, d_w


@compiled
def _causal_scores(q: Tensor, k: Tensor, w: Tensor, visible: Tensor) -> Tensor:
    return _scores(q, k[:, 0], w)[1].where(torch.arange(len(k), device=k.device) < visible, -torch.inf)


@compiled
def _statistics(q: Tensor, k: Tensor, w: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    live = torch.arange(len(k), device=k.device) < visible
    scores = _scores(q, k[:, 0], w)[1].where(live, -torch.inf)
    most = scores.amax(-1)
    return most, (scores - most[:, None]).exp().where(live, 0).sum(-1)


@compiled
def _given_target(q: Tensor, k: Tensor, w: Tensor, indices: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    lists = Lists(indices, len(k))
    k = lists.operand(k)
    A, scores = _scores(q, k, w)
    p, y = target[:, 0, : lists.slots].where(lists.live, 0), lists.softmax(scores)
    return *lists.chain(y * p.sum(-1, keepdim=True) - p, A, q, k, w), pad(y, (0, indices.shape[-1] - lists.slots))


@compiled
def _dense_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    query: tuple[Tensor, Tensor | None],
    key: Tensor,
    statistics: list[Tensor],
    visible: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    most, total, most_index, total_index = statistics
    live = torch.arange(len(k), device=k.device) < visible
    z = _with_rope(*query).unflatten(1, (key.shape[1], -1)).transpose(0, 1).flatten(1, 2) @ key.permute(1, 2, 0)
    p = _target(z.unflatten(1, (len(q), -1)), most, total, scale, (0, 2)).where(live, 0)
    A, scores = _scores(q, k[:, 0], w)
    y = ((scores - most_index.mT).exp() / total_index.mT).where(live, 0)
    return *_chain(y - p, A, q, k[:, 0], w), _divergence(p, y)


@compiled
def _sparse_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    query: tuple[Tensor, Tensor | None],
    key: Tensor,
    statistics: list[Tensor],
    indices: Tensor,
    scale: float,
) -> tuple[Tensor, ...]:
    lists, (most, total) = Lists(indices, len(k)), statistics
    p = lists.pick(_target(_with_rope(*query) @ lists.operand(key).mT, most[0], total[0], scale, 1), 0)
    k = lists.operand(k)
    A, scores = _scores(q, k, w)
    y = lists.softmax(scores)
    return *lists.chain(y - p, A, q, k, w), _divergence(p.clamp(min=FLOOR), y)


def _gradients(step: Callable[..., Any], q: Tensor, k: Tensor, w: Tensor, ratio: int = 1) -> tuple[Any, ...]:
    """The three gradients, and each chunk's fourth result. `step` takes what `_chunks` yields."""
    d_k, parts = torch.zeros_like(k, dtype=torch.float32), []
    for rows, keys, visible in _chunks(q, k, ratio):
        d_q, share, d_w, fourth = step(rows, keys, visible)
        d_k[keys].add_(share[:, None])
        parts.append((d_q, d_w, fourth))
    d_qs, d_ws, fourths = zip(*parts, strict=True)
    return _joined(d_qs, *q.shape), d_k.to(k.dtype), _joined(d_ws, *w.shape), fourths


@torch.no_grad()
def npu_lightning_indexer(
    query: Tensor, key: Tensor, weights: Tensor, sparse_count: int, *, cmp_ratio: int = 1, **_: Any
) -> tuple[Tensor, Tensor]:
    """Equal scores come in whatever order torch.topk leaves them."""
    values = query.new_full((*query.shape[:2], 1, sparse_count), -torch.inf, dtype=torch.float32)
    indices = torch.empty_like(values, dtype=torch.int32)
    for rows, keys, visible in _chunks(query, key, cmp_ratio):
        scores = _causal_scores(query[rows], key[keys], weights[rows], visible)
        count = min(sparse_count, scores.shape[-1])
        values[rows][:, 0, :count], indices[rows][:, 0, :count] = scores.topk(count)
    return indices.masked_fill_(values == -torch.inf, -1), values


@torch.no_grad()
def npu_sparse_lightning_indexer_kl_loss_grad(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    attn_softmax_l1_norm: Tensor,
    *,
    cmp_ratio: int = 1,
    **_: Any,
) -> tuple[Tensor, ...]:
    def step(rows: Any, keys: Any, visible: Tensor) -> tuple[Tensor, ...]:
        return _given_target(query[rows], key[keys], weights[rows], sparse_indices[rows], attn_softmax_l1_norm[rows])

    *gradients, softmaxes = _gradients(step, query, key, weights, cmp_ratio)
    return *gradients, _joined(softmaxes, *sparse_indices.shape)


@torch.no_grad()
def npu_dense_lightning_indexer_softmax_lse(
    query_index: Tensor, key_index: Tensor, weights: Tensor, **_: Any
) -> tuple[Tensor, ...]:
    parts = [
        _statistics(query_index[rows], key_index[keys], weights[rows], visible)
        for rows, keys, visible in _chunks(query_index, key_index)
    ]
    return tuple(_joined(each, len(weights), 1, -1) for each in zip(*parts, strict=True))


@torch.no_grad()
def npu_dense_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    softmax_max_index: Tensor,
    softmax_sum_index: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, ...]:
    key = _with_rope(key, key_rope)

    def step(rows: Any, keys: Any, visible: Tensor) -> tuple[Tensor, ...]:
        statistics = [x[rows[0], :, rows[1]] for x in (softmax_max, softmax_sum, softmax_max_index, softmax_sum_index)]
        main = (query[rows], None if query_rope is None else query_rope[rows]), key[keys]
        return _dense_loss(query_index[rows], key_index[keys], weights[rows], *main, statistics, visible, scale_value)

    d_q, d_k, d_w, losses = _gradients(step, query_index, key_index, weights)
    return d_q, d_k, d_w.to(weights.dtype), torch.stack(losses).sum(0, keepdim=True)


@torch.no_grad()
def npu_sparse_lightning_indexer_grad_kl_loss(
    query: Tensor,
    key: Tensor,
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, ...]:
    key = _with_rope(key, key_rope)

    def step(rows: Any, keys: Any, visible: Tensor) -> tuple[Tensor, ...]:
        statistics, lists = [x[rows[0], :, rows[1]] for x in (softmax_max, softmax_sum)], sparse_indices[rows]
        main = (query[rows], None if query_rope is None else query_rope[rows]), key[keys]
        return _sparse_loss(query_index[rows], key_index[keys], weights[rows], *main, statistics, lists, scale_value)

    d_q, d_k, d_w, losses = _gradients(step, query_index, key_index, weights)
    return d_q, d_k, d_w.to(weights.dtype), torch.stack(losses).sum(0, keepdim=True)


PEERS = {
    function.__name__: {"torch.compile": function}
    for function in (
        npu_lightning_indexer,
        npu_sparse_lightning_indexer_kl_loss_grad,
        npu_dense_lightning_indexer_softmax_lse,
        npu_dense_lightning_indexer_grad_kl_loss,
        npu_sparse_lightning_indexer_grad_kl_loss,
    )
}
FORWARD_ONLY = set(PEERS)


def _vendor(name: str, *args: Any, **options: Any) -> Any:
    """The training operators have the vendor's signatures."""
    import torch_npu

    return getattr(torch_npu, name)(*args, **options)


def vendor_selection(query: Tensor, key: Tensor, weights: Tensor, sparse_count: int, **_: Any) -> Any:
    return _vendor("npu_lightning_indexer", query, key, weights.to(query.dtype), sparse_count=sparse_count)


NPU_PEERS: dict[str, Any] = {
    "npu_lightning_indexer": {"torch_npu": vendor_selection},
    **{
        name: {"torch_npu": partial(_vendor, name)}
        for name in (
            "npu_dense_lightning_indexer_softmax_lse",
            "npu_dense_lightning_indexer_grad_kl_loss",
            "npu_sparse_lightning_indexer_grad_kl_loss",
        )
    },
}
