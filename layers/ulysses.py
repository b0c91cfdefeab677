"""Ulysses: the ranks trade their tokens for heads, and each runs the whole sequence for its share of the heads."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.distributed.device_mesh import DeviceMesh

from ..generated import chunk_gated_delta_rule, fused_chunk_kda
from ..generated.conversions import autocast
from .agreement import Call, agree, outlines, refusing_together
from .arguments import as_given, beside, rehearse
from .neighbours import members, sequence_order
from .peers import Peers
from .shards import read_bounds


@torch.compiler.disable
def chunk_gated_delta_rule_ulysses(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    cp_group: dist.ProcessGroup | DeviceMesh | None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 64,
    cu_seqlens: torch.Tensor | None = None,
) -> torch.Tensor:
    """This rank's part of `chunk_gated_delta_rule`'s output, for a sequence that the ranks hold in equal parts.

    They do so in the order of cp_group. cu_seqlens has the bounds in the whole of the packed sequences.
    """
    ranks = _Ranks(cp_group, q)
    with refusing_together(ranks.peers):
        inputs = dict(zip("qkv", autocast((q, k, v)), strict=True)) | {"g": g, "beta": beta}
        maths = {"scale": scale, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        if ranks.size == 1:
            return chunk_gated_delta_rule(**inputs, **maths, cu_seqlens=beside(cu_seqlens, q), chunk_size=chunk_size)[0]
        rehearse(chunk_gated_delta_rule, **inputs, **maths, chunk_size=chunk_size)
        bounds = ranks.checked_bounds("q", q, cu_seqlens)
    call = ranks.agree("chunk_gated_delta_rule_ulysses", outlines(inputs, {}, bounds, equal=True) | maths)
    whole = _Trade.apply(ranks, call, True, *inputs.values())
    o, _ = chunk_gated_delta_rule(*whole, **maths, cu_seqlens=_as_tensor(bounds, q), chunk_size=chunk_size)
    return _Trade.apply(ranks, call, False, o)[0]


@torch.compiler.disable
def fused_chunk_kda_ulysses(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    gate: torch.Tensor,
    beta: torch.Tensor,
    *,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cp_group: dist.ProcessGroup | DeviceMesh | None,
    scale: float | None = None,
    lower_bound: float | None = -5.0,
    chunk_size: int = 64,
    safe_gate: bool = True,
    cu_seqlens: torch.Tensor | None = None,
) -> torch.Tensor:
    """This rank's part of `fused_chunk_kda`'s output, for a sequence that the ranks hold in equal parts.

    They do so in the order of cp_group. cu_seqlens has the bounds in the whole of the packed sequences. The gradients
    of a_log and dt_bias are zero outside this rank's heads: add them up over the ranks.
    """
    ranks, names = _Ranks(cp_group, query), ("query", "key", "value", "gate", "beta")
    with refusing_together(ranks.peers):
        inputs = dict(zip(names, (*autocast((query, key, value)), gate, beta), strict=True))
        parameters, maths = {"a_log": a_log, "dt_bias": dt_bias}, {"scale": scale, "lower_bound": lower_bound}
        options = maths | {"chunk_size": chunk_size, "safe_gate": safe_gate}
        if ranks.size == 1:
            return fused_chunk_kda(**inputs, **parameters, **options, cu_seqlens=beside(cu_seqlens, query))
        rehearse(fused_chunk_kda, **inputs, **parameters, **options)
        bounds = ranks.checked_bounds("query", query, cu_seqlens)
    call = ranks.agree("fused_chunk_kda_ulysses", outlines(inputs, parameters, bounds, equal=True) | maths)
    whole = _Trade.apply(ranks, call, True, *inputs.values())
    own = {name: each.reshape(ranks.size, -1)[ranks.peers.index] for name, each in parameters.items()}
    o = fused_chunk_kda(*whole, **own, **options, cu_seqlens=_as_tensor(bounds, query))
    return _Trade.apply(ranks, call, False, o)[0]


def _as_tensor(bounds: list[int] | None, tokens: torch.Tensor) -> torch.Tensor | None:
    return None if bounds is None else beside(torch.tensor(bounds, dtype=torch.int32), tokens)


class _Ranks:
    def __init__(self, cp_group: dist.ProcessGroup | DeviceMesh | None, tokens: torch.Tensor) -> None:
        order = sequence_order(cp_group) if isinstance(cp_group, DeviceMesh) else None
        self.group: Any = cp_group.get_group() if isinstance(cp_group, DeviceMesh) else cp_group or dist.group.WORLD
        alone = cp_group is None and not dist.is_initialized()
        numbered = [0] if alone else members(self.group)
        self.size, self.peers = len(numbered), Peers() if alone else Peers.of_group(self.group).holding(tokens)
        self.order = order or numbered
        self.holders = [numbered.index(each) for each in self.order]  # of each part of the sequence

    def checked_bounds(self, name: str, queries: torch.Tensor, cu_seqlens: torch.Tensor | None) -> list[int] | None:
        if queries.shape[2] % self.size:
            raise ValueError(f"{name}: has {queries.shape[2]} heads, which must be a multiple of the {self.size} ranks")
        return read_bounds(cu_seqlens, queries, self.size)

    def agree(self, function: str, facts: dict[str, Any]) -> Call:
        return agree(self.peers, function, facts | {"cp_group": f"in the order {self.order}"})

    def trade(self, to_heads: bool, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        """[B, T, heads, ...] to [B, ranks * T, heads / ranks, ...] or back. All are posted before any is awaited."""
        cut, joined = (2, 1) if to_heads else (1, 2)
        posted = []
        for tensor in tensors:
            parts = tensor.chunk(self.size, cut)
            sent = torch.stack(parts if to_heads else [parts[self.holders.index(each)] for each in range(self.size)])
            sent, received = sent.contiguous(), sent.new_empty(sent.shape)
            posted.append((dist.all_to_all_single(received, sent, group=self.group, async_op=True), sent, received))
        results = []
        for work, _, received in posted:
            work.wait()
            results.append(
                torch.cat([received[each] for each in (self.holders if to_heads else range(self.size))], joined)
            )
        return tuple(results)


class _Trade(torch.autograd.Function):
    """One node for all of the tensors, so that every rank's backward exchanges them in the same order."""

    @staticmethod
    def forward(
        ctx: Any, ranks: _Ranks, call: Call, to_heads: bool, *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.ranks, ctx.call, ctx.to_heads = ranks, call, to_heads
        with as_given(tensors[0]):
            return ranks.trade(to_heads, tensors)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.call.agree_on_backward(" at its inputs" if ctx.to_heads else "")
        with as_given(gradients[0]):
            return None, None, None, *ctx.ranks.trade(not ctx.to_heads, gradients)
