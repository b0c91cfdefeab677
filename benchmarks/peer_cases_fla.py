"""Small calls of fla's operators, against plain torch or fla's naive references. Import it inside `npu_stand_in`."""

import importlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from peer_case import Case, half
from torch import Tensor

ROWS, WIDTH = (1, 128, 3), 64  # batch, tokens and heads; a head's width
EPS = 1e-6

Function = Callable[..., Any]


def fla(path: str, **options: Any) -> Function:
    module, _, name = path.rpartition(".")
    return partial(getattr(importlib.import_module(f"fla.{module}"), name), **options)


def named(function: Function, names: str) -> Function:
    """Pass the inputs as these keywords."""
    return lambda *inputs: function(**dict(zip(names.split(), inputs, strict=True)))


def first(function: Function) -> Function:
    return lambda *inputs: function(*inputs)[0]


def powglu(x: Tensor, y: Tensor) -> Tensor:
    positive = x.where(x > 0, 1)
    return x.where(x <= 0, positive ** (3 / (positive.sqrt() + 1))) * x.sigmoid() * y


def layers() -> Iterator[Case]:
    x, y, w, b = half(2, 8, 256), half(2, 8, 256), half(256), half(256)
    rms, layer = partial(F.rms_norm, normalized_shape=(256,), eps=EPS), partial(F.layer_norm, eps=EPS)
    table: dict[str, tuple[Any, ...]] = {
        "activations.sigmoid": (torch.sigmoid, x),
        "activations.logsigmoid": (F.logsigmoid, x),
        "activations.swish": (F.silu, x),
        "activations.swiglu": (lambda x, y: F.silu(x) * y, x, y),
        "activations.powglu": (powglu, x, y),
        "norm.l2norm.l2norm": (partial(F.normalize, dim=-1), x),
    }
    for path, (reference, *inputs) in table.items():
        yield Case(path.rpartition(".")[2], fla(f"modules.{path}"), reference, inputs)
    norm = fla("modules.norm.layernorm.layer_norm", eps=EPS)
    yield Case("layer_norm", norm, lambda x, w, b: layer(x, (256,), w, b), (x, w, b))
    gated = fla("modules.norm.fused_norm_gate.rms_norm_gated", bias=None)
    yield Case("rms_norm_gated", gated, lambda x, y, w: rms(x, weight=w) * F.silu(y), (x, y, w))
    angles = torch.randn(16, 32)
    rotary, inputs = (
        "modules.rotary.ops.rotary_embedding",
        (half(1, 16, 2, 64), angles.cos().half(), angles.sin().half()),
    )
    yield Case("rotary", fla(rotary), fla(f"{rotary}_ref"), inputs, fixed=[1, 2])


def losses() -> Iterator[Case]:
    x, w, target = half(16, 64), half(512, 64, scale=0.1), torch.randint(512, (16,))
    entropy = first(fla("modules.fused_cross_entropy.ops.cross_entropy_loss"))
    yield Case("cross_entropy", entropy, partial(F.cross_entropy, reduction="none"), (half(16, 512), target))
    yield Case(
        "fused_linear_cross_entropy",
        fla("modules.fused_linear_cross_entropy.ops.fused_linear_cross_entropy_loss"),
        lambda x, target, w: F.cross_entropy(x @ w.T, target),
        (x, target, w),
    )
    yield Case(
        "fused_kl_div",
        fla("modules.fused_kl_div.ops.fused_kl_div_loss"),
        lambda x, y, w, u: F.kl_div((x @ w.T).log_softmax(-1), (y @ u.T).softmax(-1), reduction="batchmean"),
        (x, half(16, 64), w, half(512, 64, scale=0.1)),
        fixed=[1, 3],
    )
    inputs = (torch.randn(2, 5, 512), torch.randn(2, 4) - 6, torch.randint(512, (2, 4)), torch.randn(2))
    yield Case("grpo", fla("modules.grpo.ops.fused_grpo_loss"), fla("modules.grpo.ops.grpo_loss_torch"), inputs, [1, 3])


def convolve(x: Tensor, weight: Tensor, bias: Tensor, residual: Any = None, state: Tensor | None = None) -> Tensor:
    before = torch.zeros(len(x), *weight.shape) if state is None else state
    out = F.silu(F.conv1d(torch.cat([before[..., 1:], x.mT], -1), weight[:, None], bias, groups=len(weight))).mT
    return out if residual is None else out + residual


def convolutions() -> Iterator[Case]:
    conv = fla("modules.causal_conv1d.ops.causal_conv1d", activation="silu")
    for width in (256, 200):
        inputs = (half(1, 128, width), half(width, 4), half(width))
        yield Case(f"causal_conv1d {width}", first(conv), convolve, inputs)
    x, w, b, state = half(2, 16, 32), half(32, 4), half(32), half(2, 32, 4)
    yield Case(
        "causal_conv1d with a state",
        partial(conv, output_final_state=True),
        lambda x, *rest: (convolve(x, *rest), x[:, -4:].mT),
        (x, w, b, half(2, 16, 32), state),
    )
    update = named(fla("modules.causal_conv1d.ops.causal_conv1d_update", activation="silu"), "x weight bias cache")
    step = (half(2, 1, 32), w, b, state)
    yield Case(
        "causal_conv1d_update", first(update), lambda x, w, b, s: convolve(x, w, b, None, s), step, backward=False
    )


def invert(lower: Tensor) -> Tensor:
    blocks = lower.transpose(1, 2).unflatten(2, (-1, lower.shape[-1]))
    return (blocks + torch.eye(lower.shape[-1])).inverse().flatten(2, 3).transpose(1, 2)


def utilities() -> Iterator[Case]:
    for kind, x in (("scalar", torch.randn(ROWS)), ("vector", torch.randn(*ROWS, WIDTH))):
        local, whole = fla("ops.utils.chunk_local_cumsum", chunk_size=64), fla("ops.utils.chunk_global_cumsum")
        yield Case(f"local {kind} cumsum", local, lambda x: x.unflatten(1, (-1, 64)).cumsum(2), [x], backward=False)
        yield Case(f"global {kind} cumsum", whole, lambda x: x.cumsum(1), [x], backward=False)
    for size in (16, 32, 64):
        lower = (torch.randn(1, 3, 128 // size, size, size) / 8).tril(-1).flatten(2, 3).transpose(1, 2).contiguous()
        yield Case(f"solve_tril {size}", fla("ops.utils.solve_tril"), invert, [lower], backward=False)
    for family, gate, shape in (("kda", "kda", (3, WIDTH)), ("gated_delta_rule", "gdn", (3,))):
        inputs = (torch.randn(1, 128, *shape), torch.randn(3), torch.randn(shape).flatten())
        fused, naive = (fla(f"ops.{family}.gate.{kind}_{gate}_gate") for kind in ("fused", "naive"))
        yield Case(f"{gate} gate", fused, naive, inputs)


def sequence_inputs(rows: tuple[int, int, int], vector_gate: bool, width: int = WIDTH) -> dict[str, Tensor]:
    """Unit queries and keys, and a decay so slow that a chunk's state matters to the next."""
    inputs = {name: F.normalize(torch.randn(*rows, width), dim=-1).half() for name in "qkpr"}
    inputs |= {name: torch.rand(rows).half() for name in ("beta", "beta_atk", "eta", "alpha")}
    inputs |= {name: torch.rand(*rows, width).half() for name in "bw"}
    inputs |= {name: -torch.rand(rows) / 20 for name in ("g_atk", "gk", "log_alpha")}
    inputs["g"] = -torch.rand((*rows, width) if vector_gate else rows) / 20
    return inputs | {"v": half(*rows, width), "log_mu": -1 - torch.rand(rows)}


def oja(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    state, outputs = torch.zeros(len(q), q.shape[2], WIDTH, WIDTH), []
    for t in range(q.shape[1]):
        state = state * g[:, t, :, None].exp()
        state = state + beta[:, t, :, None, None] * (k[:, t, ..., None] - state @ v[:, t, ..., None]) * v[:, t, :, None]
        outputs.append(q[:, t, :, None] @ state)
    return torch.stack(outputs, 1) * WIDTH**-0.5


def unit_length(function: Function) -> Function:
    """For operators that normalise their queries and keys."""
    return lambda q, k, **rest: function(q=F.normalize(q, dim=-1), k=F.normalize(k, dim=-1), **rest)


def recurrences() -> Iterator[Case]:
    # Family: its inputs, whether it has a gate for each channel, and the forms that have Ascend kernels.
    table = {
        "gated_delta_rule": ("q k v g beta", False, "chunk"),
        "kda": ("q k v g beta", True, "chunk fused_recurrent"),
        "gdn2": ("q k v g b w", True, "chunk fused_recurrent"),
        "precond_gated_delta_rule": ("q k v g beta g_atk beta_atk", False, "chunk fused_recurrent"),
        "precond_kda": ("q k v g beta g_atk beta_atk", True, "chunk"),
        "simple_gla": ("q k v g", False, "chunk fused_chunk parallel fused_recurrent"),
        "gka": ("q k v g gk alpha", False, "chunk fused_recurrent"),
    }
    for family, (names, vector_gate, forms) in table.items():
        naive = fla(f"ops.{family}.naive.naive_recurrent_{family}")
        reference = first(named(unit_length(naive) if "precond" in family else naive, names))
        for form in forms.split():
            steps = form == "fused_recurrent"
            inputs = sequence_inputs((1, 8, 2) if steps else ROWS, vector_gate)
            operator = first(named(fla(f"ops.{family}.{form}_{family}"), names))
            backward = not steps or family == "simple_gla"
            yield Case(f"{form}_{family}", operator, reference, [inputs[name] for name in names.split()], (), backward)

    q, k, v, g, beta = map(sequence_inputs(ROWS, True).get, ("q", "k", "v", "g", "beta"))
    yield Case(
        "chunk_gla", first(fla("ops.gla.chunk_gla")), first(fla("ops.gla.naive.naive_recurrent_gla")), (q, k, v, g)
    )
    steps = [*map(sequence_inputs((1, 8, 2), True).get, ("q", "k", "p", "g", "beta"))]
    operator = first(fla("ops.gated_oja_rule.fused_recurrent_gated_oja_rule"))
    yield Case("fused_recurrent_gated_oja_rule", operator, oja, steps, backward=False)
    names, inputs = "q k v log_alpha log_mu p beta eta", sequence_inputs(ROWS, False)
    plain = {"use_qk_l2norm_in_kernel": False, "use_p_times_alpha": False}
    yield Case(
        "chunk_momentum_delta_rule",
        first(fla("ops.momentum_delta_rule.chunk_momentum_delta_rule", **plain)),
        first(fla("ops.momentum_delta_rule.naive.recurrent_momentum_delta_rule_ref")),
        [inputs[name] for name in names.split()],
    )
    ttt = (*(x[:, :32].float() for x in (q, k, v)), *torch.randn(2, 3, WIDTH), torch.randn(1, 32, 3, 1) / 200)
    reference = first(fla("ops.ttt.naive.chunk_ttt_linear_ref"))
    yield Case("fused_chunk_ttt_linear", first(fla("ops.ttt.fused_chunk_ttt_linear")), reference, ttt)


def raw_gates(naive: Function, bounded: bool) -> Function:
    """For a call that leaves the gates' activations to the kernels."""

    def reference(g: Tensor, beta: Tensor, A_log: Tensor, dt_bias: Tensor, **rest: Tensor) -> Any:
        raw, rate = g + dt_bias.view(g.shape[2:]), A_log.exp().view(-1, *[1] * (g.dim() - 3))
        return naive(g=-5 * (rate * raw).sigmoid() if bounded else -rate * F.softplus(raw), beta=beta.sigmoid(), **rest)

    return reference


def packed(naive: Function, bounds: list[int]) -> Function:
    def reference(**inputs: Tensor) -> list[Tensor]:
        parts = [{name: x[:, start:end] for name, x in inputs.items()} for start, end in pairwise(bounds)]
        return [torch.cat([naive(**part)[0] for part in parts], 1)]

    return reference


def variants() -> Iterator[Case]:
    """Shapes and options for which fla has kernels of their own."""

    def case(
        family: str, note: str, names: str, inputs: Any, wrap: Function = lambda naive: naive, **options: Any
    ) -> Case:
        operator, naive = (
            fla(f"ops.{family}.chunk_{family}", **options),
            fla(f"ops.{family}.naive.naive_recurrent_{family}"),
        )
        functions = (first(named(function, names)) for function in (operator, wrap(naive)))
        return Case(f"chunk_{family}, {note}", *functions, [inputs[name] for name in names.split()])

    names, bounds = "q k v g beta", [0, 40, 140]
    for family, bounded in (("gated_delta_rule", False), ("kda", True)):
        inputs = sequence_inputs(ROWS, bounded)
        inputs |= {"A_log": torch.randn(3) / 10, "dt_bias": torch.randn(inputs["g"].shape[2:]).flatten() - 4}
        options = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True}
        options |= {"safe_gate": True, "lower_bound": -5.0} if bounded else {}
        yield case(
            family, "raw gates", f"{names} A_log dt_bias", inputs, partial(raw_gates, bounded=bounded), **options
        )
        inputs = sequence_inputs((1, bounds[-1], 3), bounded)
        yield case(family, "packed", names, inputs, partial(packed, bounds=bounds), cu_seqlens=torch.tensor(bounds))
    yield case("gated_delta_rule", "2 heads", names, sequence_inputs((1, 128, 2), False))
    yield case("gated_delta_rule", "256 wide", names, sequence_inputs((1, 128, 1), False, 256))
    yield case("gdn2", "128 wide", "q k v g b w", sequence_inputs((1, 100, 1), True, 128))
    yield case("gka", "128 wide", "q k v g gk alpha", sequence_inputs((1, 64, 1), False, 128))
    inputs = sequence_inputs((1, 64, 1), True, 512)
    gla, naive = fla("ops.gla.chunk_gla"), fla("ops.gla.naive.naive_recurrent_gla")
    yield Case("chunk_gla, 512 wide", first(gla), first(naive), [inputs[name] for name in "qkvg"], backward=False)
    inputs = sequence_inputs(ROWS, False)
    scores = fla("ops.simple_gla.parallel_simple_gla", output_attentions=True)
    naive = fla("ops.simple_gla.naive.naive_parallel_simple_gla")
    yield Case("parallel_simple_gla, scores", scores, naive, [inputs[name] for name in "qkvg"], backward=False)


def wall(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    decay = g.cumsum(1).exp()
    by_head = (x.transpose(1, 2) for x in (q * decay, k / decay, v))
    return F.scaled_dot_product_attention(*by_head, is_causal=True).transpose(1, 2)


def wall_step(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    prefix = g.cumsum(1) / math.log(2)
    cache = fla("ops.wall_attn.decode.build_wall_kv_cache")(k, prefix, 64)
    decode = fla("ops.wall_attn.decode.parallel_wall_attn_decoding")
    return decode(q[:, -1:].contiguous(), v, prefix[:, -1:].contiguous(), *cache, None, WIDTH**-0.5, 64)[0]


def attentions() -> Iterator[Case]:
    q, r, k, v = (half(*ROWS, WIDTH, scale=0.5) for _ in range(4))
    parallax = fla("ops.parallax.naive.naive_parallax")
    yield Case("parallel_parallax", fla("ops.parallax.parallel.parallel_parallax"), parallax, (q, r, k, v))
    windowed = (
        partial(function, window_size=32) for function in (fla("ops.parallax.parallel.parallel_parallax"), parallax)
    )
    yield Case("parallel_parallax, windowed", *windowed, (q, r, k, v), backward=False)
    gate = -torch.rand(*ROWS, WIDTH) / 20
    yield Case("parallel_wall_attn", fla("ops.wall_attn.parallel.parallel_wall_attn"), wall, (q, k, v, gate))
    yield Case("wall_attn decoding", wall_step, lambda *inputs: wall(*inputs)[:, -1:], (q, k, v, gate), backward=False)

    def over_sources(function: Function) -> Function:
        return lambda query, weight, out_weight, *sources: function(query, sources, weight, out_weight, scale=1 / 16)

    fused, naive = fla("ops.attnres.fused_attnres"), fla("ops.attnres.naive.naive_attnres")
    inputs = [half(4, 256) for _ in range(3)]
    for name, out_weight in (("fused_attnres", None), ("fused_attnres, normed", half(256))):
        yield Case(name, over_sources(fused), over_sources(naive), [half(256), half(256), out_weight, *inputs])


def cases() -> Iterator[Case]:
    for group in (layers, losses, convolutions, utilities, recurrences, variants, attentions):
        yield from group()
