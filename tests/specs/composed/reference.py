"""Each operator on a padded batch."""

import torch
import torch.nn.functional as F

ROWS = 16


def strided(like, x, first=-3):
    at = 2 * torch.arange(like.shape[1], device=x.device) + first
    chosen = (at[:, None] == torch.arange(x.shape[1], device=x.device)).double()
    return chosen @ x.double() + (1 - chosen.sum(1, keepdim=True)) * like, chosen.T @ like.double()


def _convolved(x, w):
    return F.conv1d(F.pad(x.double().mT, (len(w) - 1, 0)), w.double().T[:, None], groups=w.shape[1]).mT


def summed(x, w):
    return torch.cat([piece.cumsum(1) for piece in _convolved(x, w).split(ROWS, 1)], 1)


def looked_back(q, k, w, reach=20):
    return (_convolved(q, w) @ k.double().mT).sigmoid().tril().triu(-reach) @ k.double()


def two_pieces(x, first=1):
    total = x.new_zeros(x.shape[0], x.shape[2], dtype=torch.float64)
    for piece in x.double().split(ROWS, 1)[max(first, 0) : max(first + 2, 0)]:
        total = total / 2 + piece.sum(1)
    return total


def doubled(x, twice=False):
    return x.double() * (4 if twice and x.shape[2] > 1 else 2)
