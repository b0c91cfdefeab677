"""Float64 reference for the five lightning-indexer operators, and realistic inputs for them.

Both layouts are flattened to one axis of tokens and worked through in chunks of queries. Lengths are read on the host.
"""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK = 128  # queries
FLOOR = 1e-8
UNLIMITED = 9223372036854775807
Inputs = dict[str, Any]


class Chunk(NamedTuple):
    """Some queries of one sequence, each of which sees a key. Its columns are keys, or the slots of index lists."""

    rows: slice
    keys: Tensor  # the token of each column: [columns], or [rows, columns] for lists
    live: Tensor  # [rows, columns]

    def listed(self, sparse_indices: Tensor) -> "Chunk":
        idx, visible = _tokens(sparse_indices)[self.rows, 0].long(), self.live.sum(-1, keepdim=True)
        live = (torch.arange(idx.shape[-1], device=idx.device) < visible) & (idx >= 0) & (idx < visible)
        return Chunk(self.rows, self.keys[idx * live], live)

    def of_queries(self, tensor: Tensor) -> Tensor:
        """[rows, heads, width], and zeros for a row with nothing live."""
        return _tokens(tensor)[self.rows].double().where(self.live.any(-1)[:, None, None], 0)

    def of_keys(self, tensor: Tensor) -> Tensor:
        """[columns, heads, width], or for lists [rows, columns, heads, width] with zeros in dead slots."""
        keys = _tokens(tensor)[self.keys]
        return (keys if self.keys.dim() == 1 else keys.where(self.live[..., None, None], 0)).double()


def _tokens(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -3)


def _spans(tensor: Tensor, layout: str, cumulative: Tensor | None, used: Tensor | None = None) -> list[range]:
    """The tokens of each sequence. `cumulative` has a leading 0."""
    if layout == "BSND":
        bounds = [b * tensor.shape[1] for b in range(len(tensor) + 1)]
    else:
        assert layout == "TND" and cumulative is not None
        bounds = cumulative.tolist()
    spans = [range(start, stop) for start, stop in pairwise(bounds)]
    return spans if used is None else [span[: max(n, 0)] for span, n in zip(spans, used.tolist(), strict=True)]


def _chunks(
    device: torch.device,
    queries: list[range],
    keys: list[range],
    mode: int = 3,
    ratio: int = 1,
    residuals: Tensor | None = None,
    block_table: Tensor | None = None,
    block_size: int = 0,
) -> Iterator[Chunk]:
    assert mode in (0, 3)
    for b, (rows, span) in enumerate(zip(queries, keys, strict=True)):
        Lq, Lk, res = len(rows), len(span), 0 if residuals is None else int(residuals[b])
        j = torch.arange(Lk, device=device)
        tokens = span.start + j
        if block_table is not None:
            tokens = block_table[b, j // block_size].long() * block_size + j % block_size
        V = ((Lk * ratio + res - Lq + torch.arange(Lq) + 1) // ratio).clamp(0 if mode == 3 else Lk, Lk)
        for start in range(int((V == 0).sum()), Lq, CHUNK):  # V never falls, so the empty rows come first
            visible = V[start : start + CHUNK]
            first, most = rows[start], int(visible[-1])
            yield Chunk(slice(first, first + len(visible)), tokens[:most], j[:most] < visible.to(device)[:, None])


def _causal_chunks(q: Tensor, k: Tensor, layout: str, q_ends: Tensor | None, k_ends: Tensor | None) -> Iterator[Chunk]:
    """For the operators whose length vectors have no leading 0."""
    q_bounds, k_bounds = (None if ends is None else pad(ends, (1, 0)) for ends in (q_ends, k_ends))
    return _chunks(q.device, _spans(q, layout, q_bounds), _spans(k, layout, k_bounds))


def _full(like: Tensor, shape: tuple[int, ...], value: float = 0.0) -> Tensor:
    return like.new_full(shape, value, dtype=torch.float64)


class Scores:
    """The indexer's scores `I` for a chunk, which are -inf where not live, and the chain back from them."""

    def __init__(self, chunk: Chunk, q: Tensor, k: Tensor, w: Tensor) -> None:
        self.chunk = chunk
        self.q, self.k, self.w = chunk.of_queries(q), chunk.of_keys(k)[..., 0, :], chunk.of_queries(w[..., None])
        self.relu = (self.q @ self.k.mT).relu_().where(chunk.live[:, None], 0)  # [rows, H, columns]
        self.I = (self.w * self.relu).sum(1).where(chunk.live, -torch.inf)

    def softmax(self) -> Tensor:
        return self.I.softmax(-1).where(self.chunk.live, 0)

    def add_gradients(self, dI: Tensor, d_q: Tensor, d_k: Tensor, d_w: Tensor) -> None:
        rows, keys, _ = self.chunk
        dA = (dI[:, None] * self.w).where(self.relu > 0, 0)
        d_w.flatten(0, -2)[rows] = (dI[:, None] * self.relu).sum(-1)
        _tokens(d_q)[rows] = dA @ self.k
        shares = torch.einsum("ihm,ihd->md" if keys.dim() == 1 else "ihm,ihd->imd", dA, self.q)
        d_k.flatten(0, -2).index_add_(0, keys.flatten(), shares.flatten(0, -2))


def _logits(chunk: Chunk, parts: list[tuple[Tensor | None, Tensor | None]], scale: float) -> Tensor:
    """The main attention's z as [rows, N1, columns], from its query and key and, if given, their rope parts."""
    formula = "ingd,mnd->ingm" if chunk.keys.dim() == 1 else "ingd,imnd->ingm"
    products = [
        torch.einsum(formula, chunk.of_queries(q).unflatten(1, (k.shape[-2], -1)), chunk.of_keys(k))
        for q, k in parts
        if q is not None and k is not None
    ]
    return (scale * sum(products[1:], products[0])).flatten(1, 2).where(chunk.live[:, None], -torch.inf)


def _target(chunk: Chunk, z: Tensor, softmax_max: Tensor, softmax_sum: Tensor) -> Tensor:
    most, total = (_tokens(x.transpose(-3, -2))[chunk.rows].flatten(1)[..., None] for x in (softmax_max, softmax_sum))
    return ((z - most).exp() / total).mean(1).where(chunk.live, 0)


def _log_ratio(p: Tensor, y: Tensor) -> Tensor:
    return p.clamp(min=FLOOR).log() - y.clamp(min=FLOOR).log()


class Loss(torch.autograd.Function):
    """Ties a loss to three inputs whose gradients are already known."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *(cotangent * gradient for gradient in ctx.saved_tensors)


@torch.no_grad()
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    sparse_count: int,
    *,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    block_table: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = 0,
    cmp_ratio: int = 1,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    """The best visible keys and their scores, which are returned whatever `return_value` is."""
    values = _full(query, (*query.shape[:-2], 1, sparse_count), -torch.inf)
    indices = torch.full_like(values, -1, dtype=torch.int32)
    queries = _spans(query, layout, cu_seq_lens_q)
    keys = _spans(key, layout if block_table is None else "TND", cu_seq_lens_k)
    for chunk in _chunks(key.device, queries, keys, sparse_mode, cmp_ratio, cmp_residual_k, block_table, key.shape[1]):
        scores = Scores(chunk, query, key, weights).I + 0.0  # turns -0 into +0, which a radix sort may tell apart
        best, order = scores.sort(descending=True, stable=True)
        count = min(sparse_count, len(chunk.keys))
        _tokens(values)[chunk.rows, 0, :count] = best[:, :count]
        _tokens(indices)[chunk.rows, 0, :count] = order.where(chunk.live, -1)[:, :count]
    return indices, values


@torch.no_grad()
def npu_sparse_lightning_indexer_kl_loss_grad(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    sparse_indices: Tensor,
    attn_softmax_l1_norm: Tensor,
    *,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    cmp_residual_k: Tensor | None = None,
    layout: str = "BSND",
    mask_mode: int = 3,
    cmp_ratio: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients of the cross-entropy with a given target, and the indexer's softmax over each list."""
    d_q, d_k, d_w, softmax_out = (_full(x, x.shape) for x in (query, key, weights, sparse_indices))
    queries, keys = _spans(query, layout, cu_seq_lens_q, seqused_q), _spans(key, layout, cu_seq_lens_k, seqused_k)
    for whole in _chunks(key.device, queries, keys, mask_mode, cmp_ratio, cmp_residual_k):
        chunk = whole.listed(sparse_indices)
        scores = Scores(chunk, query, key, weights)
        p, y = _tokens(attn_softmax_l1_norm)[chunk.rows, 0].double().where(chunk.live, 0), scores.softmax()
        scores.add_gradients(y * p.sum(-1, keepdim=True) - p, d_q, d_k, d_w)
        _tokens(softmax_out)[chunk.rows, 0] = y
    return d_q, d_k, d_w, softmax_out


@torch.no_grad()
def npu_dense_lightning_indexer_softmax_lse(
    query_index: Tensor,
    key_index: Tensor,
    weights: Tensor,
    *,
    actual_seq_qlen: Tensor | None = None,
    actual_seq_klen: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
) -> tuple[Tensor, Tensor]:
    """The maximum of each row's visible scores, and the sum of their exponentials after subtracting it."""
    shape = (*weights.shape[:-2], 1, weights.shape[-2])
    most, total = _full(weights, shape, -torch.inf), _full(weights, shape)
    for chunk in _causal_chunks(query_index, key_index, layout, actual_seq_qlen, actual_seq_klen):
        scores = Scores(chunk, query_index, key_index, weights).I
        most.view(-1)[chunk.rows] = top = scores.amax(-1)
        total.view(-1)[chunk.rows] = (scores - top[:, None]).exp().sum(-1)
    return most, total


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
    actual_seq_qlen: Tensor | None = None,
    actual_seq_klen: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients and value of the divergence from the main attention, over all visible keys."""
    trained = query_index, key_index, weights
    (d_q, d_k, d_w), loss = (_full(x, x.shape) for x in trained), _full(weights, (1,))
    with torch.no_grad():
        for chunk in _causal_chunks(query, key, layout, actual_seq_qlen, actual_seq_klen):
            z = _logits(chunk, [(query, key), (query_rope, key_rope)], scale_value)
            p, scores = _target(chunk, z, softmax_max, softmax_sum), Scores(chunk, *trained)
            most, total = (x.flatten()[chunk.rows, None] for x in (softmax_max_index, softmax_sum_index))
            y = ((scores.I - most).exp() / total).where(chunk.live, 0)
            scores.add_gradients(y - p, d_q, d_k, d_w)
            loss += (p * _log_ratio(p, y)).sum()
    return d_q, d_k, d_w, Loss.apply(loss, [d_q, d_k, d_w], *trained)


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
    actual_seq_qlen: Tensor | None = None,
    actual_seq_klen: Tensor | None = None,
    layout: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNLIMITED,
    next_tokens: int = UNLIMITED,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gradients and value of the divergence from the main attention, over each row's list."""
    trained = query_index, key_index, weights
    (d_q, d_k, d_w), loss = (_full(x, x.shape) for x in trained), _full(weights, (1,))
    with torch.no_grad():
        for whole in _causal_chunks(query, key, layout, actual_seq_qlen, actual_seq_klen):
            chunk = whole.listed(sparse_indices)
            z = _logits(chunk, [(query, key), (query_rope, key_rope)], scale_value)
            p, scores = _target(chunk, z, softmax_max, softmax_sum), Scores(chunk, *trained)
            y = scores.softmax()
            scores.add_gradients(y - p, d_q, d_k, d_w)
            loss += (p.clamp(min=FLOOR) * _log_ratio(p, y)).sum()  # a dead slot has p = y = 0, and adds nothing
    return d_q, d_k, d_w, Loss.apply(loss, [d_q, d_k, d_w], *trained)


# What follows makes inputs that mean something out of random ones.


@torch.no_grad()
def statistics(inputs: Inputs) -> dict[str, Tensor]:
    """The float32 statistics that agree with the other arguments of an operator with a loss."""
    query, key, lists = inputs["query"], inputs["key"], inputs.get("sparse_indices")
    layout, q_ends, k_ends = inputs.get("layout", "BSND"), inputs.get("actual_seq_qlen"), inputs.get("actual_seq_klen")
    parts = [(query, key), (inputs.get("query_rope"), inputs.get("key_rope"))]
    most, total = _full(query, query.shape[:-1], -torch.inf), _full(query, query.shape[:-1])
    for whole in _causal_chunks(query, key, layout, q_ends, k_ends):
        chunk = whole if lists is None else whole.listed(lists)
        z = _logits(chunk, parts, inputs["scale_value"])
        most.flatten(0, -2)[chunk.rows] = top = z.amax(-1)
        total.flatten(0, -2)[chunk.rows] = (z - top[..., None]).exp().where(chunk.live[:, None], 0).sum(-1)
    most, total = (x.unflatten(-1, (key.shape[-2], -1)).transpose(-3, -2) for x in (most, total))
    found = {"softmax_max": most, "softmax_sum": total}
    if lists is None:
        trained = inputs["query_index"], inputs["key_index"], inputs["weights"]
        found["softmax_max_index"], found["softmax_sum_index"] = npu_dense_lightning_indexer_softmax_lse(
            *trained, actual_seq_qlen=q_ends, actual_seq_klen=k_ends, layout=layout
        )
    return {name: tensor.float().contiguous() for name, tensor in found.items()}


def on_grid(tensor: Tensor) -> Tensor:
    """Halves from -2 to 2. Scores of such inputs are exact in float32 in any order while H * Di is at most 2**18."""
    return (2 * tensor).round().clamp(-4, 4) / 2


def _random_lists(like: Tensor, chunks: Iterator[Chunk]) -> Tensor:
    lists = like.new_full(like.shape, -1)
    for rows, keys, live in chunks:
        count = min(like.shape[-1], len(keys))
        order = torch.rand(live.shape, device=like.device).where(live, -1).topk(count).indices
        _tokens(lists)[rows, 0, :count] = order.where(live[:, :count], -1)
    return lists


def _softened(inputs: Inputs, query: str, *dropped: str) -> Inputs:
    """With weights scaled as in the models, which leaves scores of order 1."""
    weights = inputs["weights"] * inputs[query].shape[-2:].numel() ** -0.5
    return {name: value for name, value in inputs.items() if name not in dropped} | {"weights": weights}


def _compression(query: Tensor, key: Tensor, everything: bool) -> Inputs:
    if everything:
        return {
            "cmp_ratio": 4,
            "cmp_residual_k": 3 - torch.arange(len(query), dtype=torch.int32, device=key.device) % 4,
        }
    return {"cmp_ratio": 4 if 4 * key.shape[1] <= query.shape[1] else 1}


def _shortened(tensor: Tensor) -> Tensor:
    """A length for each sequence, a little below what is allocated."""
    cut = 1 + torch.arange(len(tensor), dtype=torch.int32, device=tensor.device) % 3
    return (tensor.shape[1] - cut).clamp(min=min(tensor.shape[1], 1))


def _prepare_selection(inputs: Inputs, everything: bool) -> Inputs:
    given = _softened(inputs, "query", "cmp_residual_k")
    if given["query"].shape[1] <= 256:
        given |= {name: on_grid(inputs[name]) for name in ("query", "key", "weights")}
    key = given["key"]
    given |= {"sparse_mode": 3, **_compression(given["query"], key, everything)}
    if not everything:
        return given
    pages = pad(key, (0, 0, 0, 0, 0, -key.shape[1] % 16)).unflatten(1, (-1, 16))
    places = torch.randperm(pages.shape[:2].numel(), device=key.device)
    return given | {
        "key": pages.flatten(0, 1)[places.argsort()],
        "block_table": places.view(pages.shape[:2]).int(),
        "cu_seq_lens_k": pad(_shortened(key).cumsum(0), (1, 0)).int(),
        "return_value": True,
    }


def _prepare_given_target(inputs: Inputs, everything: bool) -> Inputs:
    query, key = inputs["query"], inputs["key"]
    given = _softened(inputs, "query", "cmp_residual_k", "seqused_q", "seqused_k")
    given |= {"mask_mode": 3, **_compression(query, key, everything)}
    if everything:
        given |= {"seqused_q": _shortened(query), "seqused_k": _shortened(key)}
    queries, keys = (_spans(x, "BSND", None, given.get(f"seqused_{side}")) for x, side in ((query, "q"), (key, "k")))
    chunks = _chunks(key.device, queries, keys, 3, given["cmp_ratio"], given.get("cmp_residual_k"))
    lists = _random_lists(inputs["sparse_indices"], chunks)
    mass = torch.randn_like(inputs["attn_softmax_l1_norm"]).exp() * (lists >= 0)
    # The window and the sink take a share of the main attention, so the target sums to less than 1.
    return given | {"sparse_indices": lists, "attn_softmax_l1_norm": mass / (1 + 1.25 * mass.sum(-1, keepdim=True))}


def _prepare_statistics(inputs: Inputs, everything: bool) -> Inputs:
    return _softened(inputs, "query_index")


def _prepare_loss(inputs: Inputs, everything: bool) -> Inputs:
    given = _softened(inputs, "query_index", *["query_rope", "key_rope"] * everything)
    query, key = given["query"], given["key"]
    given["scale_value"] = sum(given[name].shape[-1] for name in ("query", "query_rope") if name in given) ** -0.5
    if "sparse_indices" in given:
        given["sparse_indices"] = _random_lists(given["sparse_indices"], _causal_chunks(query, key, "BSND", None, None))
    if query.is_cpu and query.shape[1] > 256:  # only ever sampled for time, which no float's value changes
        return given | {name: torch.ones_like(value) for name, value in given.items() if name.startswith("softmax_")}
    return given | statistics(given)


PREPARE: dict[str, Callable[[Inputs, bool], Inputs]] = {
    "npu_lightning_indexer": _prepare_selection,
    "npu_sparse_lightning_indexer_kl_loss_grad": _prepare_given_target,
    "npu_dense_lightning_indexer_softmax_lse": _prepare_statistics,
    "npu_dense_lightning_indexer_grad_kl_loss": _prepare_loss,
    "npu_sparse_lightning_indexer_grad_kl_loss": _prepare_loss,
}
