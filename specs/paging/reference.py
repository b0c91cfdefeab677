"""The rows of a paged pool, one key at a time."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def paged_rows(
    query: Tensor,
    block_table: Tensor,
    lengths: Tensor,
    page_size: int,
    count: int,
    indices: Tensor | None = None,
    *,
    causal: bool = True,
    ratio: int = 1,
    span: int = 0,
    seqused_q: Tensor | None = None,
    query_ends: Tensor | None = None,
    layout: str = "BSND",
) -> Tensor:
    rows = torch.full((query.shape[:-2].numel(), count), -1, device=query.device)
    ends = (
        query_ends.tolist()
        if layout == "TND" and query_ends is not None
        else range(query.shape[1], len(rows) + 1, query.shape[1])
    )
    for number, (begin, stop) in enumerate(pairwise([0, *ends])):
        queries = stop - begin if seqused_q is None else min(max(int(seqused_q[number]), 0), stop - begin)
        pages = block_table[number].tolist()
        for i in range(queries):
            end = (int(lengths[number]) - (queries - i - 1) * causal) // ratio
            first = max(end - span, 0) if span else 0
            keys = range(first, first + count) if indices is None else indices.reshape(-1, count)[begin + i].tolist()
            for place, key in enumerate(keys):
                if first <= key < min(end, len(pages) * page_size) and pages[key // page_size] >= 0:
                    rows[begin + i, place] = pages[key // page_size] * page_size + key % page_size
    return rows.view(*query.shape[:-2], 1, count)


def _like_a_cache(call: dict[str, Any], everything: bool) -> dict[str, Any]:
    """The usual call has a list. With everything, it has a window in its place."""
    table, page_size = call["block_table"], 48
    room = table.shape[1] * page_size
    call = call | {
        "block_table": torch.randint_like(table, -1, 300000),
        "lengths": torch.randint_like(call["lengths"], room // 2, room + 1),
        "indices": torch.randint_like(call["indices"], -1, room + 9),
        "page_size": page_size,
    }
    return call | ({"indices": None, "span": 70, "ratio": 2} if everything else {"seqused_q": None})


CASES = [{"batch_size": 3, "tokens": 5, "table_width": 7, "count": 531}]
PREPARE = {"paged_rows": _like_a_cache}
