"""Each operator on a padded batch."""

import torch


def banded(x, centre, start, reach):
    x, centre, at = x.double().sum(2), centre[..., None], torch.arange(x.shape[1], device=x.device)
    seen = ((at >= (centre - reach) // 2 + 3) & (at < centre + reach)).double()
    return (1 + seen @ x) * (1 if start is None else start.double()), (seen * at) @ x


def pooled(x, table, codebook, idx, first, coded):
    x, table, at = x.double(), table.double(), torch.arange(x.shape[1], device=x.device)
    named = ((idx[..., None] == at) & (at >= first)).sum(2).double()
    seen = (torch.arange(len(table), device=x.device) >= first)[:, None]
    y = named @ (x + 1) + ((table + 1) * seen).sum(0) + (codebook.double() + 1).sum(0) * coded
    return y, named.sum(1)[..., None] * x, table * seen * idx.shape[0] * idx.shape[1]


def matched(q, codebook):
    p = (q.double() @ codebook.double().T).sigmoid()
    return 1 + p.sum(-1), p.sum((0, 1))


def paged(x, w):
    return x.double().sum(1) * w[:, None]
