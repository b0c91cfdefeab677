from itertools import pairwise

import torch


def _taken(x, at, blank=0):
    """Along the first dimension."""
    return torch.cat([x, torch.full_like(x[:1], blank)])[at.where((at >= 0) & (at < len(x)), len(x)).long()]


def gathers(pool, x, table, at, which, places):
    elements = torch.stack([_taken(row, own) for row, own in zip(x, places, strict=True)])
    matrices = _taken(pool, _taken(table, at, -1))
    return _taken(pool, at), elements, torch.stack([_taken(*pair) for pair in zip(matrices, which, strict=True)])


def scatters(new, at, pool):
    live, owners = (at >= 0) & (at < len(pool)), at.new_full(pool.shape[:1], -1)
    pool[at[live].long()], owners[at[live].long()] = new[live].to(pool.dtype), live.nonzero()[:, 0].to(at.dtype)
    return owners


def swap(new, at, pool):
    old = _taken(pool, at)
    scatters(new, at, pool)
    return old


def turn(x, steps):
    front, back = x.chunk(2, 1)
    x.copy_(torch.cat([-back, front], 1))
    steps += 1


def running_sum(x, start, cu=None):
    for rows, total in zip(x if cu is None else [x[0, a:b] for a, b in pairwise(cu.tolist())], start, strict=True):
        sums = torch.cat([total[None], rows]).cumsum(0)
        rows.copy_(sums[1:])
        total.copy_(sums[-1])


def plain_product(x, w):
    steps = (x.double() * 64).nan_to_num(0).clamp(-128, 127).round()
    return steps.to(torch.int8), steps @ w.double().T


def products(a, b, x, w):
    return (a.double() @ b.double()).int(), *plain_product(x, w)


def ranking(x, table, picks):
    values, best = (each[:, :picks] for each in x.double().sort(descending=True, stable=True))
    return best[:, 0], best, values, table[best[:, 0]]


def plain_ranking(x):
    return x.argmax(1)


def add_norm(x, residual):
    residual += x
    x.copy_(residual * residual.square().mean(1, True).rsqrt())
    return residual.amax(1)


def flat_slots(x, at, pool):
    scatters(x, at, pool.flatten(0, 1))
