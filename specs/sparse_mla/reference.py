"""Float64 reference for DeepSeek V4's sparse MLA attention, and the random calls on which it is tried.

A `call` is a dict of arguments by name. Both layouts are handled as T tokens in a row, BSND as sequences of one length.
"""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

Call = dict[str, Any]
BRANCHES = ("ori", "cmp")
CHUNK_ELEMENTS = 2**25


def _sequences(call: Call, name: str) -> tuple[Tensor, Tensor]:
    """The first row and the used length of each sequence of "q", "ori_kv" or "cmp_kv"."""
    tensor, used = call["query" if name == "q" else name], call[f"seqused_{name}"]
    if call["layout"] == "TND":
        bounds, used = call[f"cu_seq_lens_{name}"].long(), None if name == "q" else used
    else:
        bounds = torch.arange(len(tensor) + 1, device=tensor.device) * tensor.shape[1]
    # An empty sequence at the end takes the tokens that belong to no other.
    return bounds, pad(bounds.diff() if used is None else used.clamp(min=0).minimum(bounds.diff()), (0, 1))


def visible(call: Call, branch: str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each as [T, 1]: the first row and the length of a token's KV sequence, in which it sees `low <= j < high`."""
    call = DEFAULTS | call
    starts, lengths = _sequences(call, "q")
    token = torch.arange(call["query"].shape[:-2].numel(), device=starts.device)[:, None]
    b = torch.searchsorted(starts, token, right=True) - 1
    behind = lengths[b] - 1 - (token - starts[b])  # how many queries follow this one
    first, length = (each[b] for each in _sequences(call, f"{branch}_kv"))

    low, high, mode = torch.zeros_like(length), length, call[f"{branch}_mask_mode"]
    if branch == "cmp" and mode == 3:
        residual = 0 if call["cmp_residual_kv"] is None else pad(call["cmp_residual_kv"], (0, 1))[b]
        high = (length * call["cmp_ratio"] + residual - behind) // call["cmp_ratio"]
    elif mode != 0:
        left, right = (call["ori_win_left"], call["ori_win_right"]) if mode == 4 else (-1, 0)
        low = low if left == -1 else (length - 1 - behind - left).clamp(min=0)
        high = high if right == -1 else length - behind + right
    return first, length, low, high.minimum(length).where(behind >= 0, 0).maximum(low)


def _slots(call: Call, branch: str) -> Tensor:
    """[T, slots]: the row of the branch's flattened KV that each slot attends to, or -1."""
    query, indices, limit = call["query"], call[f"{branch}_sparse_indices"], call[f"{branch}_topk_length"]
    if call[f"{branch}_kv"] is None:
        width = 0 if indices is None else indices.shape[-1]
        return torch.full((query.shape[:-2].numel(), width), -1, device=query.device)
    first, length, low, high = visible(call, branch)
    if indices is None:
        key = low + torch.arange(int((high - low).max()) if len(low) else 0, device=query.device)
        return torch.where(key < high, first + key, -1)
    key, count = indices.flatten(0, -2), high if branch == "cmp" else length
    count = count if limit is None else count.minimum(limit.reshape(-1, 1))
    live = (torch.arange(key.shape[1], device=query.device) < count) & (low <= key) & (key < high)
    return torch.where(live, first + key, -1)


def _keys(call: Call) -> tuple[Tensor, list[Tensor]]:
    """One table of both branches' keys, and each branch's slots as rows of it.

    Dead slots name row 0, which holds zeros, so that a key that no live slot names is never touched.
    """
    if call["ori_kv"] is None and call["cmp_kv"] is None:
        raise ValueError("ori_kv: is None, and so is cmp_kv")
    table, rows = call["query"].new_zeros(1, call["query"].shape[-1], dtype=torch.float64), []
    for branch in BRANCHES:
        slots, kv = _slots(call, branch), call[f"{branch}_kv"]
        rows.append(torch.where(slots >= 0, len(table) + slots, 0))
        table = table if kv is None else torch.cat([table, kv.flatten(0, -2).double()])
    return table, rows


def _chunks(rows: Tensor, query: Tensor, *others: Tensor) -> list[tuple[Tensor, ...]]:
    """Runs of tokens whose gathered keys and scores are of a bounded size."""
    step = max(1, CHUNK_ELEMENTS // ((rows.shape[1] + 1) * sum(query.shape[-2:])))
    return list(zip(*(each.split(step) for each in (rows, query, *others)), strict=True))


def _scores(table: Tensor, scale: float, rows: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    """Keys [T, slots, D] and scores [T, N, slots]."""
    keys = table.index_select(0, rows.flatten()).view(*rows.shape, table.shape[1])
    return keys, (scale * (q @ keys.mT)).masked_fill(rows[:, None] == 0, -torch.inf)


def _attend(table: Tensor, sinks: Tensor, scale: float, rows: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
    attends = rows.any(1)[:, None, None]
    keys, scores = _scores(table, scale, rows, q.double().where(attends, 0))
    # The sink is one more logit, with no value. In an empty row it is 0, which is then the lse.
    lse = torch.cat([scores, sinks[:, None].where(attends, 0)], -1).logsumexp(-1, keepdim=True)
    return ((scores - lse).exp() @ keys).where(attends, 0), lse.detach()


def forward(call: Call) -> tuple[Tensor, Tensor]:
    """The output and the lse over the keys that the grad operator would attend to, so with every list given."""
    call = DEFAULTS | call
    query, (table, rows) = call["query"], _keys(call)
    sinks = table.new_full(query.shape[-2:-1], -torch.inf) if call["sinks"] is None else call["sinks"].double()
    attend = partial(checkpoint, _attend, table, sinks, call["softmax_scale"], use_reentrant=False)
    out, lse = zip(*(attend(*chunk) for chunk in _chunks(torch.cat(rows, 1), query.flatten(0, -3))), strict=True)
    return torch.cat(out).view(query.shape), torch.cat(lse).view(*query.shape[:-1], 1)


def npu_sparse_flash_mla(
    query: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_ori_kv: Tensor | None = None,
    cu_seq_lens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout: str = "BSND",
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """One softmax over a window of original keys, the compressed keys and a sink. Differentiable but for the lse."""
    out, lse = forward(locals())
    return (out, lse) if return_softmax_lse else out


@torch.no_grad()
def listed_sparse_mla(
    query: Tensor,
    *,
    ori_kv: Tensor | None = None,
    ori_indices: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    cmp_indices: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Both sets of keys as one, with one list."""
    sets: list[Tensor] = []
    lists, before = [], 0
    for keys, named in ((ori_kv, ori_indices), (cmp_kv, cmp_indices)):
        if keys is not None:
            every = torch.arange(keys.shape[1], device=keys.device).expand(*query.shape[:2], 1, -1)
            named = every if named is None else named[..., : keys.shape[1]]
            lists.append(torch.where((named >= 0) & (named < keys.shape[1]), named + before, -1))
            sets, before = [*sets, keys], before + keys.shape[1]
    joined: Call = {"cmp_kv": torch.cat(sets, 1), "cmp_sparse_indices": torch.cat(lists, -1)}
    options: Call = {"sinks": sinks, "softmax_scale": softmax_scale, "cmp_mask_mode": 0, "return_softmax_lse": True}
    out, lse = npu_sparse_flash_mla(query, **joined, **options)
    return out, lse


def npu_sparse_flash_mla_grad(
    query: Tensor,
    dout: Tensor,
    attn_out: Tensor,
    softmax_lse: Tensor,
    *,
    ori_kv: Tensor | None = None,
    cmp_kv: Tensor | None = None,
    ori_sparse_indices: Tensor | None = None,
    cmp_sparse_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_ori_kv: Tensor | None = None,
    cu_seq_lens_cmp_kv: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_ori_kv: Tensor | None = None,
    seqused_cmp_kv: Tensor | None = None,
    cmp_residual_kv: Tensor | None = None,
    ori_topk_length: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    sinks: Tensor | None = None,
    softmax_scale: float = 1.0,
    cmp_ratio: int = 1,
    ori_mask_mode: int = 4,
    cmp_mask_mode: int = 3,
    ori_win_left: int = 127,
    ori_win_right: int = 0,
    layout: str = "BSND",
) -> tuple[Tensor, ...]:
    """The gradients of query, ori_kv, cmp_kv and sinks, then the head mean of the softmax for each index list."""
    table, slots = _keys(locals())
    d_table, d_sinks, d_query, means = torch.zeros_like(table), table.new_zeros(query.shape[-2]), [], []
    by_token = (each.flatten(0, -3) for each in (query, dout, attn_out, softmax_lse.reshape(*query.shape[:-1], 1)))
    for rows, *chunk in _chunks(torch.cat(slots, 1), *by_token):
        attends = rows.any(1)[:, None, None]
        q, do, out, lse = (each.double().where(attends, 0) for each in chunk)
        keys, scores = _scores(table, softmax_scale, rows, q)
        p, dp = (scores - lse).exp(), do @ keys.mT
        ds = softmax_scale * p * (dp - (do * out).sum(-1, keepdim=True))
        d_query.append(ds @ keys)
        means.append(p.mean(1))
        d_table.index_add_(0, rows.flatten(), (ds.mT @ q + p.mT @ do).flatten(0, 1))
        if sinks is not None:
            d_sinks -= ((sinks[:, None] - lse).exp().where(attends, 0) * p * dp).sum((0, 2))

    d_kv = d_table[1:].split([0 if kv is None else kv.shape[:-1].numel() for kv in (ori_kv, cmp_kv)])
    results = (torch.cat(d_query), *d_kv, d_sinks, *torch.cat(means).split([each.shape[1] for each in slots], 1))
    likes = (query, ori_kv, cmp_kv, sinks, ori_sparse_indices, cmp_sparse_indices)
    return tuple(
        table.new_zeros(0) if like is None else result.reshape(like.shape)
        for result, like in zip(results, likes, strict=True)
    )


DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(npu_sparse_flash_mla_grad).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY
}


def random_lists(call: Call, branch: str, width: int) -> Tensor:
    """For each token, as many distinct visible keys as fit, in random order, then -1."""
    _, _, low, high = visible(call, branch)
    counts, generator = high - low, torch.Generator(low.device).manual_seed(0)
    offsets = torch.arange(max(width, int(counts.max()) if len(counts) else 0), device=low.device)
    picks = []
    for count in counts.split(max(1, CHUNK_ELEMENTS // (len(offsets) + 1))):
        ranks = torch.rand(len(count), len(offsets), device=low.device, generator=generator)
        picks.append(ranks.where(offsets < count, -1).topk(width).indices)
    lists = torch.where(offsets[:width] < counts, low + torch.cat(picks), -1)
    return lists.int().view(*call["query"].shape[:-2], 1, width)


def _prepare(inputs: Call, everything: bool) -> Call:
    """DeepSeek V4's training call. With everything, sequences and lists also end before their tensors do."""
    query, generator = inputs["query"], torch.Generator().manual_seed(0)
    usual = ("query", "dout", "attn_out", "softmax_lse", "ori_kv", "cmp_kv", "cmp_sparse_indices", "sinks")
    call = {name: value for name, value in inputs.items() if everything or name in usual}
    call |= {"cmp_ratio": 4, "softmax_scale": query.shape[-1] ** -0.5}

    def draw(name: str, least: int, most: int) -> None:
        if name in call:
            call[name] = torch.randint(least, max(least, most) + 1, call[name].shape, generator=generator).to(
                call[name]
            )

    for name, tensor in (("q", query), ("ori_kv", call["ori_kv"]), ("cmp_kv", call["cmp_kv"])):
        draw(f"seqused_{name}", (3 * tensor.shape[1] + 3) // 4, tensor.shape[1] - 1)
    draw("cmp_residual_kv", 1, 3)
    for branch in BRANCHES:
        if (lists := call.get(f"{branch}_sparse_indices")) is not None:
            call[f"{branch}_sparse_indices"] = random_lists(call, branch, lists.shape[-1]).to(lists)
            draw(f"{branch}_topk_length", lists.shape[-1] // 2, lists.shape[-1])
    return call


def _prepare_forward(inputs: Call, everything: bool) -> Call:
    return _prepare(inputs, everything) | ({"return_softmax_lse": True} if everything else {})


def _prepare_grad(inputs: Call, everything: bool) -> Call:
    call = _prepare(inputs, everything)
    # A large problem on the CPU is only ever timed by the model, to which these values make no difference.
    if call["query"].is_cuda or call["query"].shape[:-2].numel() <= 256:
        for name, result in zip(("attn_out", "softmax_lse"), forward(call), strict=True):
            call[name] = result.to(call[name]).view(call[name].shape)
    return call


CASES = [{"cmp_keys": 0}, {"cmp_topk": 600}]  # on Ascend, each has a forward of its own
PREPARE = {
    "npu_sparse_flash_mla": _prepare_forward,
    "listed_sparse_mla": lambda call, everything: call | {"softmax_scale": call["query"].shape[-1] ** -0.5},
    "npu_sparse_flash_mla_grad": _prepare_grad,
}
