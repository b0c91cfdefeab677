import torch
import torch.nn.functional as F

CASES = [{"rows": 37, "words": 70, "width": 24, "half_width": 5, "streams": 3}]


def mean_loss(logits, targets):
    live = (targets >= 0) & (targets < logits.shape[1])
    return F.cross_entropy(logits, targets.where(live, -100), reduction="sum") / live.sum().clamp(min=1)


def clamped_gate(x, limit=1.0):
    gate, up = x.chunk(2, 1)
    return F.silu(gate.minimum(gate.new_tensor(limit))) * up.clamp(-limit, limit)


def rotate_end(x, places, half_width, base=100.0):
    still, front, back = x.split([x.shape[1] - 2 * half_width, half_width, half_width], 1)
    angle = places[:, None] * base ** (-torch.arange(half_width).to(x) / half_width)
    turned = torch.complex(front, back) * torch.polar(torch.ones_like(angle), angle)
    return torch.cat([still, turned.real, turned.imag], 1)


def rotate_pairs(x, angle):
    turned = torch.view_as_complex(x.unflatten(1, (-1, 2))) * torch.polar(torch.ones_like(angle), angle)
    return torch.view_as_real(turned).flatten(1)


def cropped(x, w, start=3):
    return F.pad(x, (0, start + len(w)))[:, start : start + len(w)] * w


def shifted(x, share):
    return torch.lerp(x, F.pad(x, (0, 0, 1, -1)), share)


def counted(x, ids):
    numbers = ids[:, None] * 1000000007 + torch.arange(x.shape[1], device=x.device)
    return (x > 0).sum(1).int(), numbers % 4294967311 // 3


def mixed(x, w, gain, squash=False):
    y = w.T @ x * gain
    return y.tanh() if squash else y % 3.0


def recent(q, k, span=9):
    z = q @ k.T * q.shape[1] ** -0.5
    seen = torch.ones_like(z).triu(-span).tril()
    return z.masked_fill(seen == 0, -1e300).softmax(1) * seen @ k, (z.logaddexp(z.new_zeros(())) * seen).sum(1)


def straight_through(x):
    passing = x.where(x.abs() < 1, 0.0)
    return (x.detach() * 4).floor() / 4 + (passing - passing.detach())


def over_peak(x):
    return x / x.detach().abs().amax(1, keepdim=True) + x.amin(1, keepdim=True)
