from itertools import pairwise

import torch
from torch import Tensor


def write_cache(new: Tensor, slots: Tensor, pool: Tensor) -> None:
    live = (slots >= 0) & (slots < len(pool))
    pool[slots[live].long()] = new[live].to(pool.dtype)


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    table: Tensor | None = None,
    key_ends: Tensor | None = None,
    layout: str = "padded",
) -> Tensor:
    spans, found = list(pairwise([0, *([] if key_ends is None else key_ends.tolist())])), []

    def own(x: Tensor, number: int) -> Tensor:
        if table is not None:
            return x[table[number].long()].flatten(0, 1)[: spans[number][1] - spans[number][0]].double()
        return (x[slice(*spans[number])] if layout == "packed" else x[number]).double()

    for number, query in enumerate(q.double()):
        logits = torch.einsum("hgd,khd->hgk", query, own(k, number)) * q.shape[-1] ** -0.5
        found.append(torch.einsum("hgk,khd->hgd", logits.softmax(-1), own(v, number)))
    return torch.stack(found)


CASES = [{"batch_size": 3, "page_size": 48, "keys": 300, "slots": 7, "key_heads": 2, "group_size": 5, "head_dim": 40}]
