"""Small calls of Liger's Ascend operators, each with a reference in plain torch. Import it inside `npu_stand_in`."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peer_case import Case, half
from torch import Tensor

EPS = 1e-6


def function(module: str, name: str, *last: Any) -> Callable[..., Any]:
    """An autograd function of the back end, with its last arguments bound."""
    found = getattr(importlib.import_module(f"liger_kernel.ops.backends._ascend.ops.{module}"), name)
    return lambda *first: found.apply(*first, *last)


def rms(x: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + EPS).rsqrt() * weight


def sparsemax(x: Tensor) -> Tensor:
    thresholds = (x.sort(descending=True).values.cumsum(-1) - 1) / torch.arange(1, x.shape[-1] + 1)
    return (x - thresholds.amax(-1, keepdim=True)).relu()


def rows(width: int) -> Iterator[Case]:
    """Liger picks among its kernels by the width of a row."""
    x, y, w, b = half(8, width), half(8, width), half(width), half(width)
    table: dict[str, tuple[Any, ...]] = {
        "rms_norm": (("LigerRMSNormFunction", EPS), rms, x, w),
        "layer_norm": (("LigerLayerNormFunction", EPS), lambda x, w, b: F.layer_norm(x, (width,), w, b, EPS), x, w, b),
        "fused_add_rms_norm": (("LigerFusedAddRMSNormFunction", EPS), lambda x, y, w: (rms(x + y, w), x + y), x, y, w),
        "poly_norm": (
            ("LigerPolyNormFunction", EPS),
            lambda x, w, b: rms(x**3, w[0]) + rms(x**2, w[1]) + rms(x, w[2]) + b,
            *(x.float(), torch.randn(3), torch.randn(())),
        ),
        "softmax": (("LigerSoftmaxFunction",), lambda x: x.softmax(-1), x.float()),
        "sparsemax": (("LigerSparsemaxFunction", -1), sparsemax, torch.randn(8, width)),
    }
    for module, (bound, reference, *inputs) in table.items():
        yield Case(f"{module} {width}", function(module, *bound), reference, inputs)


def elementwise() -> Iterator[Case]:
    x, y = half(2, 4, 512), half(2, 4, 512)
    yield Case("swiglu", function("swiglu", "LigerSiLUMulFunction"), lambda a, b: F.silu(a) * b, (x, y))
    gelu = partial(F.gelu, approximate="tanh")
    yield Case("geglu", function("geglu", "LigerGELUMulFunction"), lambda a, b: gelu(a) * b, (x, y))
    inputs = (x, torch.tensor([0.5]).half(), half(512), half(512))
    yield Case("dyt", function("dyt", "LigerDyTFunction"), lambda x, a, w, b: (a * x).tanh() * w + b, inputs)
    for width in (64, 4096, 16384):
        yield Case(
            f"group_norm {width}",
            function("group_norm", "LigerGroupNormFunction", 4, 2, EPS),
            lambda x, w, b: F.group_norm(x, 2, w, b, EPS),
            (torch.randn(2, 4, width), torch.randn(4), torch.randn(4)),
        )
    for tokens, width in ((32, 128), (32, 2048), (32, 8192), (4096, 256)):
        inputs = (torch.randn(50, width), torch.randint(50, (tokens,)))
        yield Case(f"embedding {width}", function("embedding", "LigerEmbeddingFunction"), lambda w, i: w[i], inputs)


def jsd(student: Tensor, teacher: Tensor) -> Tensor:
    mixture = ((student.exp() + teacher.exp()) / 2).log()
    return sum((each.exp() * (each - mixture)).sum() for each in (student, teacher)) / 2 / len(student)


def grpo(logits: Tensor, old: Tensor, ref: Tensor, ids: Tensor, advantages: Tensor, mask: Tensor, level: str) -> Tensor:
    chosen = logits[:, :-1].log_softmax(-1).gather(-1, ids[..., None])[..., 0]
    ratio = (chosen - old if level == "token" else (chosen - old).mean(-1, keepdim=True)).exp()
    gain = torch.minimum(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None])
    return (0.1 * ((ref - chosen).exp() - (ref - chosen) - 1) - gain).mean()


def losses() -> Iterator[Case]:
    logits, target = torch.randn(8, 1024), torch.randint(1024, (8,))
    p, q = logits.log_softmax(-1), torch.randn(8, 1024).log_softmax(-1)
    entropy = partial(function, "cross_entropy", "LigerCrossEntropyFunction")
    yield Case("cross_entropy", entropy(None), F.cross_entropy, (logits.half(), target))
    smooth = partial(F.cross_entropy, label_smoothing=0.1)
    yield Case("cross_entropy smoothed", entropy(None, -100, 0.0, 0.1), smooth, (logits, target))
    yield Case("cross_entropy weighted", entropy(), F.cross_entropy, (logits, target, torch.rand(1024)), fixed=[2])
    each = partial(F.cross_entropy, reduction="none")
    yield Case("cross_entropy by row", entropy(None, -100, 0.0, 0.0, "none"), each, (logits.half(), target))
    x, w = torch.randn(8, 64), torch.randn(1024, 64) / 8
    yield Case(
        "fused_linear_cross_entropy",
        function("fused_linear_cross_entropy", "LigerFusedLinearCrossEntropyFunction"),
        lambda x, w, target: F.cross_entropy(x @ w.T, target),
        (x, w, target),
    )
    divergence = partial(F.kl_div, reduction="batchmean")
    yield Case("kl_div", function("kl_div", "LigerKLDivLossFunction"), divergence, (p, q.exp()), fixed=[1])
    distance = function("tvd", "LigerTVDLossFunction")
    yield Case("tvd", distance, lambda p, q: (p - q).abs().sum() / 2 / len(p), (p.exp(), q.exp()), fixed=[1])
    yield Case("jsd", function("jsd", "LigerJSDFunction"), jsd, (p, q), fixed=[1])
    yield Case(
        "fused_linear_jsd",
        function("fused_linear_jsd", "LigerFusedLinearJSDFunction"),
        lambda x, w, y, u: jsd((x @ w.T).log_softmax(-1), (y @ u.T).log_softmax(-1)),
        (x, w, torch.randn_like(x), torch.randn_like(w) / 8),
        fixed=[2, 3],
    )
    old, ref, ids = torch.randn(2, 4) / 4 - 7, torch.randn(2, 4) / 4 - 7, torch.randint(1024, (2, 4))
    inputs = (torch.randn(2, 5, 1024) / 4, old, ref, ids, torch.randn(2), torch.ones(2, 4, dtype=torch.int32))
    for level in ("token", "sequence"):
        loss = function("grpo_loss", "GrpoLossFunction", 1.0, 0.1, 0.2, 0.2, False, "grpo", None, True, level)
        first = partial(lambda loss, *given: loss(*given)[0], loss)
        yield Case(f"grpo {level}", first, partial(grpo, level=level), inputs, fixed=[1, 2, 4])


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    def turn(x: Tensor) -> Tensor:
        low, high = x[..., : cos.shape[-1]].chunk(2, -1)
        turned = torch.cat([low, high], -1) * cos[:, None] + torch.cat([-high, low], -1) * sin[:, None]
        return torch.cat([turned, x[..., cos.shape[-1] :]], -1)

    return [turn(q), turn(k)]


def mrope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, sections: list[int]) -> list[Tensor]:
    axis = torch.arange(3).repeat_interleave(torch.tensor(sections)).repeat(2)
    return rope(q, k, *((table * F.one_hot(axis).T[:, None, None]).sum(0) for table in (cos, sin)))


def complex_rope(q: Tensor, k: Tensor, turns: Tensor) -> list[Tensor]:
    pairs = [torch.view_as_complex(x.unflatten(-1, (-1, 2))) for x in (q, k)]
    return [torch.view_as_real(pair * turns[:, None]).flatten(-2) for pair in pairs]


def rotations() -> Iterator[Case]:
    for layout in ("heads first", "tokens first"):
        for width, turned in ((128, 128), (128, 64), (40, 40)):
            q, k = (half(2, heads, 16, width) for heads in (4, 2))
            if layout == "tokens first":
                q, k = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k))
            angles = torch.randn(1, 16, turned // 2).repeat(1, 1, 2)
            inputs = (q, k, angles.cos().half(), angles.sin().half())
            yield Case(
                f"rope {turned} of {width}, {layout}", function("rope", "LigerRopeFunction"), rope, inputs, [2, 3]
            )
    angles = torch.randn(3, 2, 16, 32).repeat(1, 1, 1, 2)
    inputs = (half(2, 4, 16, 64), half(2, 2, 16, 64), angles.cos().half(), angles.sin().half(), [8, 12, 12])
    yield Case("qwen2vl_mrope", function("qwen2vl_mrope", "LigerQwen2VLMRopeFunction"), mrope, inputs, fixed=[2, 3])
    inputs = (half(1, 8, 4, 64), half(1, 8, 2, 64), torch.polar(torch.ones(8, 32), torch.randn(8, 32)))
    yield Case("llama4_rope", function("llama4_rope", "LigerLlama4RopeFunction"), complex_rope, inputs)


def attn_res(values: Tensor, query: Tensor, weight: Tensor) -> Tensor:
    return ((rms(values, weight) @ query).softmax(0)[..., None] * values).sum(0)


def mhc_coefficients(x: Tensor, phi: Tensor, bias: Tensor, *alphas: Tensor) -> tuple[Tensor, ...]:
    sizes = [4, 4, 16]
    parts = zip((rms(x.flatten(-2)) @ phi).split(sizes, -1), alphas, bias.split(sizes), strict=True)
    pre, post, mix = (part * alpha + shift for part, alpha, shift in parts)
    mix = mix.unflatten(-1, (4, 4)).softmax(-1) + EPS
    for axis in (-2, -1, -2, -1, -2):
        mix = mix / (mix.sum(axis, keepdim=True) + EPS)
    return pre.sigmoid() + EPS, 2 * post.sigmoid(), mix


def experts(x: Tensor, gate_up: Tensor, down: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    gate, up = torch.einsum("th,tkih->tki", x, gate_up[chosen]).chunk(2, -1)
    return torch.einsum("tki,tkhi,tk->th", F.silu(gate) * up, down[chosen], weights)


def neighbourhood(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    position = torch.arange(q.shape[2])
    return F.scaled_dot_product_attention(q, k, v, (position[:, None] - position).abs() <= 3)


def blocks() -> Iterator[Case]:
    for width in (256, 8192):
        inputs = (half(4, 1, 4, width), half(width, scale=width**-0.5), half(width))
        yield Case(f"attn_res {width}", function("attn_res", "LigerAttnResFunction", EPS), attn_res, inputs)
    x = half(1, 8, 4, 64)
    inputs = (x, half(256, 24, scale=0.06), torch.randn(24), *torch.rand(3))
    coefficients = function("mhc", "LigerMHCCoeffsFunction", False, 3, EPS, EPS, EPS, 2.0)
    yield Case("mhc coefficients", coefficients, mhc_coefficients, inputs)
    weights = torch.rand(1, 8, 4)
    yield Case("mhc pre", function("mhc", "LigerMHCPreFunction"), lambda x, h: (x * h[..., None]).sum(2), (x, weights))
    yield Case(
        "mhc post",
        function("mhc", "LigerMHCPostResFunction"),
        lambda x, y, post, mix: mix @ x + post[..., None] * y[:, :, None],
        (x, half(1, 8, 64), weights, torch.rand(1, 8, 4, 4)),
    )
    chosen = torch.rand(16, 4).topk(2).indices.int()
    inputs = (half(16, 64), half(4, 128, 64, scale=0.1), half(4, 64, 64, scale=0.1), chosen, torch.rand(16, 2).half())
    yield Case("fused_moe", function("fused_moe", "LigerFusedMoEFunction"), experts, inputs)
    attention = function("fused_neighborhood_attention", "LigerFusedNeighborhoodAttentionFunction")
    for heads, tokens in ((2, 64), (4, 256)):
        inputs = [half(1, heads, tokens, 32) for _ in "qkv"]
        yield Case(f"neighborhood_attention {tokens}", attention, neighbourhood, inputs)


def cases() -> Iterator[Case]:
    for width in (512, 8192, 20000):
        yield from rows(width)
    for group in (elementwise, losses, rotations, blocks):
        yield from group()
