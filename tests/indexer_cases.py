"""Inputs for the lightning-indexer operators, and the comparison of their results."""

from itertools import accumulate

import torch
from calls import assert_close, each_tensor
from helpers import DTYPES

from cubeloom.specs.indexer import reference

SELECT = "npu_lightning_indexer"
GIVEN = "npu_sparse_lightning_indexer_kl_loss_grad"
LSE = "npu_dense_lightning_indexer_softmax_lse"
DENSE = "npu_dense_lightning_indexer_grad_kl_loss"
SPARSE = "npu_sparse_lightning_indexer_grad_kl_loss"
ALL = SELECT, GIVEN, LSE, DENSE, SPARSE
COMPRESSED, LISTED, LOSSES = (SELECT, GIVEN), (GIVEN, SPARSE), (DENSE, SPARSE)
LOWEST, HIGHEST = -(2**31), 2**31 - 1


def trained(name):
    """What an operator calls the indexer's query, key and weights."""
    return ("query", "key", "weights") if name in COMPRESSED else ("query_index", "key_index", "weights")


def length_vectors(name):
    return ("cu_seq_lens_q", "cu_seq_lens_k") if name in COMPRESSED else ("actual_seq_qlen", "actual_seq_klen")


def integers(values, device="cpu"):
    return torch.tensor(list(values), dtype=torch.int32, device=device)


def well_formed(visible, K):
    """For each row, min(K, visible) distinct keys and then -1. A step that is a large prime visits no key twice."""
    slots, visible = torch.arange(K, device=visible.device), visible[..., None, None]
    primes = torch.tensor([1000003, 1299709, 15485863, 32452843], device=visible.device)
    lists = torch.randint_like(visible, 2**30) + primes[torch.randint_like(visible, len(primes))] * slots
    return (lists % visible.clamp(min=1)).where(slots < visible, -1).int()


def malformed(lists, visible):
    """With duplicates, holes, keys out of sight or out of range, good keys in late slots, and a row of holes."""
    visible, draw = visible[..., None, None].int(), torch.randint_like(lists, 16)
    for number, value in enumerate([lists[..., :1], 0, -1, -2, visible, 10**6, LOWEST, HIGHEST]):
        lists = torch.where(draw == number, value, lists)
    lists.flatten(0, -2)[len(lists.flatten(0, -2)) // 2] = -1
    return lists


def paged(key, starts, lengths, page):
    """Shuffled pages with NaN wherever there is no key, and a table with garbage past each sequence's end."""
    counts = [-(-length // page) for length in lengths]
    places = iter(torch.randperm(sum(counts) + 2).tolist())
    pool = key.new_full((sum(counts) + 2, page, *key.shape[-2:]), torch.nan)
    table = [
        [(HIGHEST, -1, LOWEST, len(pool))[(b + n) % 4] for n in range(max(counts) + 1)] for b in range(len(counts))
    ]
    for row, start, length in zip(table, starts, lengths, strict=False):
        for number, first in enumerate(range(0, length, page)):
            row[number], size = next(places), min(page, length - first)
            pool[row[number], :size] = key.flatten(0, -3)[start + first : start + first + size]
    return pool, integers(table, key.device)


def inputs(
    name,
    queries=(7, 9),
    keys=(20, 9),
    layout="TND",
    *,
    H=4,
    Di=32,
    K=12,
    N1=4,
    N2=2,
    D=32,
    Dr=16,
    dtype="f16",
    weights=None,
    device="cpu",
    mode=3,
    ratio=1,
    residuals=None,
    used_q=None,
    used_k=None,
    spare=0,
    page=None,
    bad_lists=False,
    nan=(),
    statistics=True,
):
    """The keyword arguments of a call. Those of `npu_lightning_indexer` lie on a grid, so that scores are exact.

    queries, keys: the length of each sequence. In BSND all have those of the first, unless the keys are paged.
    weights: their dtype, if not that of the rest. Dr: 0 for no rope. spare: tokens after the last sequence, in TND.
    nan: where to put NaN, out of "padding" (which includes dead slots and the statistics of empty rows),
        "empty rows" and "unlisted keys".
    statistics: False for rough ones, which cost nothing.
    """
    torch.manual_seed(0)
    B = len(queries)
    if layout == "BSND":
        queries, keys = [queries[0]] * B, keys if page else [keys[0]] * B
    q_starts, k_starts = (list(accumulate(lengths, initial=0)) for lengths in (queries, keys))
    q_shape = (B, queries[0]) if layout == "BSND" else (q_starts[-1] + spare,)
    k_shape = (B, keys[0]) if layout == "BSND" and not page else (k_starts[-1] + spare,)

    # For each query, how many keys it sees and where they start. For each token, whether a sequence uses it.
    visible, first_key = (torch.zeros(q_shape, dtype=torch.long, device=device) for _ in range(2))
    q_used, k_used = (torch.zeros(shape, dtype=torch.bool, device=device) for shape in (q_shape, k_shape))
    for b in range(B):
        Lq, Lk = (max(min(full[b], (used or full)[b]), 0) for full, used in ((queries, used_q), (keys, used_k)))
        rows, before = slice(q_starts[b], q_starts[b] + Lq), Lk * ratio + (residuals[b] if residuals else 0) - Lq
        visible.view(-1)[rows] = ((before + 1 + torch.arange(Lq)) // ratio).clamp(0, Lk) if mode == 3 else Lk
        first_key.view(-1)[rows] = k_starts[b]
        q_used.view(-1)[rows], k_used.view(-1)[k_starts[b] : k_starts[b] + Lk] = True, True

    def randn(*shape, dtype=dtype):
        return torch.randn(shape, dtype=DTYPES[dtype], device=device)

    q, k, w = randn(*q_shape, H, Di), randn(*k_shape, 1, Di), randn(*q_shape, H, dtype=weights or dtype)
    q, k, w = map(reference.on_grid, (q, k, w)) if name == SELECT else (q, k, w * 2 * (H * Di) ** -0.5)
    q_name, k_name, _ = trained(name)
    of_queries, of_keys, given = {q_name: q, "weights": w}, {k_name: k}, {"layout": layout}

    for vector, starts in zip(length_vectors(name), (q_starts, k_starts), strict=True):
        if layout == "TND" or (page and vector == "cu_seq_lens_k"):
            given[vector] = integers(starts if name in COMPRESSED else starts[1:], device)
    for vector, values in (("cmp_residual_k", residuals), ("seqused_q", used_q), ("seqused_k", used_k)):
        if values:
            given[vector] = integers(values, device)
    if name == SELECT:
        given |= {"sparse_count": K, "sparse_mode": mode, "cmp_ratio": ratio, "return_value": True}
    empty = visible == 0
    if name in LISTED:
        lists = well_formed(visible, K)
        given["sparse_indices"] = lists = malformed(lists, visible) if bad_lists else lists
        limit = visible[..., None, None]
        live = (torch.arange(K, device=device) < limit) & (lists >= 0) & (lists < limit)
        empty = ~live.flatten(-2).any(-1)
        if "unlisted keys" in nan:
            k_used.fill_(False).view(-1)[(first_key[..., None, None] + lists)[live]] = True
    if name == GIVEN:
        target = (torch.rand(lists.shape, device=device) / K).where(live, torch.nan if nan else 0.5)
        given |= {"attn_softmax_l1_norm": target, "mask_mode": mode, "cmp_ratio": ratio}
    if name in LOSSES:
        N2 = N2 if name == DENSE else 1
        for part, width in (("", D), ("_rope", Dr))[: 1 + bool(Dr)]:
            of_queries[f"query{part}"], of_keys[f"key{part}"] = randn(*q_shape, N1, width), randn(*k_shape, N2, width)
        given["scale_value"] = (D + Dr) ** -0.5
        count = visible if name == DENSE else visible.clamp(max=K)
        found = reference.statistics(given | of_queries | of_keys) if statistics else rough(name, count, N1, N2)
        for each, tensor in found.items():
            unread = empty.unsqueeze(-2) if each.endswith("_index") else empty.unsqueeze(-2)[..., None]
            given[each] = tensor.masked_fill(unread, torch.nan) if nan else tensor

    if nan:
        for tensors, unread in ((of_queries, empty if "empty rows" in nan else ~q_used), (of_keys, ~k_used)):
            for tensor in tensors.values():
                tensor[unread] = torch.nan
    if page:
        of_keys["key"], given["block_table"] = paged(k, k_starts, keys, page)
    return given | of_queries | of_keys


def rough(name, count, N1, N2):
    """Statistics under which each softmax over `count` keys sums to roughly 1."""
    total = count.unsqueeze(-2).float()
    by_head = total[..., None].expand(*count.shape[:-1], N2, count.shape[-1], N1 // N2).contiguous()
    found = {"softmax_max": torch.full_like(by_head, 0.5), "softmax_sum": by_head}
    return found | ({"softmax_max_index": torch.ones_like(total), "softmax_sum_index": total} if name == DENSE else {})


def strided(arguments, dim):
    """The same values in views that have garbage between their slices along a dimension."""

    def spread(tensor):
        axis = min(dim, tensor.dim() - 1)
        garbage = torch.full_like(tensor, torch.nan if tensor.is_floating_point() else HIGHEST)
        return torch.stack([garbage, tensor], axis + 1).select(axis + 1, 1)

    return each_tensor(spread, arguments)


def result_types(name, arguments):
    half, weights, single = arguments[trained(name)[0]].dtype, arguments["weights"].dtype, torch.float32
    by_name = {SELECT: [torch.int32, single], GIVEN: [half, half, single, single], LSE: [single, single]}
    return by_name.get(name, [half, half, weights, single])


def assert_results(name, actual, expected):
    """Indices and infinities must be the same, and the rest close."""
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        key = f"out.{index}"
        assert ours.shape == theirs.shape, key
        if not theirs.is_floating_point():
            assert torch.equal(ours, theirs), f"{key} differs at {(ours != theirs).nonzero()[:5].tolist()}"
            continue
        padding = theirs == -torch.inf
        assert torch.equal(ours == -torch.inf, padding), f"{key} has -inf in other places"
        # The terms of d_weights and of the loss have both signs, and a loss may cancel to nearly nothing.
        is_loss = index == 3 and name in LOSSES
        at_least, scale = 5e-5 if is_loss or index == 2 else 0.0, 1.0 if is_loss else 1e-30
        assert_close({key: ours.masked_fill(padding, 0)}, {key: theirs.masked_fill(padding, 0)}, at_least, scale)
