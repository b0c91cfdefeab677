"""State-P2P: each rank runs the delta rule on its own tokens, and only the recurrent state passes between ranks.

A rank first summarises its tokens as an affine map of the state. It sends the mapped state on before its own scan, so
all that is serial is a message and a product for each rank.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from ..generated import chunk_gated_delta_rule, fused_chunk_kda, kda
from ..generated import gated_delta as gdn
from ..generated.conversions import autocast
from .agreement import agree, outlines, refusing_together
from .arguments import as_given, beside, rehearse
from .neighbours import Neighbours
from .peers import Peers
from .relay import Relay, for_fragments
from .shards import Shard, read_bounds


@torch.compiler.disable
def chunk_gated_delta_rule_p2p(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    cp_group: dist.ProcessGroup | None,
    prev_rank: int,
    next_rank: int,
    cp_rank: int,
    cp_size: int,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    chunk_size: int = 64,
    cu_seqlens: torch.Tensor | None = None,
) -> torch.Tensor:
    """This rank's part of `chunk_gated_delta_rule`'s output, for a sequence that the ranks hold in order.

    prev_rank and next_rank are global ranks. cu_seqlens has the bounds in the whole of the packed sequences.
    """
    place = cp_group, prev_rank, next_rank, cp_rank, cp_size
    with refusing_together(peers := Peers.of_chain(*place).holding(q)):
        neighbours = Neighbours.checked(*place)
        inputs = dict(zip("qkv", autocast((q, k, v)), strict=True)) | {"g": g, "beta": beta}
        maths = {"scale": scale, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        if neighbours.size == 1:
            return chunk_gated_delta_rule(**inputs, **maths, cu_seqlens=beside(cu_seqlens, q), chunk_size=chunk_size)[0]
        rehearse(chunk_gated_delta_rule, **inputs, **maths, chunk_size=chunk_size)
        bounds = read_bounds(cu_seqlens, q, neighbours.size)
    call = agree(peers, "chunk_gated_delta_rule_p2p", outlines(inputs, {}, bounds) | maths, neighbours)
    shard = Shard.of(call, neighbours, q, bounds)
    return _Gdn.apply(*inputs.values(), shard, chunk_size, use_qk_l2norm_in_kernel, scale)


@torch.compiler.disable
def fused_chunk_kda_p2p(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    gate: torch.Tensor,
    beta: torch.Tensor,
    *,
    a_log: torch.Tensor,
    dt_bias: torch.Tensor,
    cp_group: dist.ProcessGroup | None,
    prev_rank: int,
    next_rank: int,
    cp_rank: int,
    cp_size: int,
    scale: float | None = None,
    lower_bound: float | None = -5.0,
    chunk_size: int = 64,
    safe_gate: bool = True,
    cu_seqlens: torch.Tensor | None = None,
) -> torch.Tensor:
    """This rank's part of `fused_chunk_kda`'s output, for a sequence that the ranks hold in order.

    prev_rank and next_rank are global ranks. cu_seqlens has the bounds in the whole of the packed sequences. The
    gradients of a_log and dt_bias are this rank's share: add them up over the ranks.
    """
    place, names = (cp_group, prev_rank, next_rank, cp_rank, cp_size), ("query", "key", "value")
    with refusing_together(peers := Peers.of_chain(*place).holding(query)):
        neighbours = Neighbours.checked(*place)
        inputs = dict(zip(names, autocast((query, key, value)), strict=True)) | {"gate": gate, "beta": beta}
        parameters, maths = {"a_log": a_log, "dt_bias": dt_bias}, {"scale": scale, "lower_bound": lower_bound}
        arguments = inputs | parameters | maths | {"chunk_size": chunk_size, "safe_gate": safe_gate}
        if neighbours.size == 1:
            return fused_chunk_kda(**arguments, cu_seqlens=beside(cu_seqlens, query))
        rehearse(fused_chunk_kda, **arguments)
        bounds = read_bounds(cu_seqlens, query, neighbours.size)
    call = agree(peers, "fused_chunk_kda_p2p", outlines(inputs, parameters, bounds) | maths, neighbours)
    shard = Shard.of(call, neighbours, query, bounds)
    return _Kda.apply(*inputs.values(), a_log, dt_bias, shard, lower_bound, chunk_size, safe_gate, scale)


class _Gdn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        q, k, v, g, beta, shard, chunk_size, l2, scale = arguments
        bounds = shard.cu_seqlens
        q_in, k_in, f, lasting, A, w, u, scores = gdn.gdn_prepare(q, k, v, g, beta, bounds, chunk_size, l2, scale)
        relay, S, M = Relay(shard, k, v), None, None
        if relay.sends:
            S, M = gdn.gdn_summarise(k_in, w, u, f, lasting, bounds, shard.passes_through)
        start = relay.hand_on(S, M)
        o = gdn.gdn_scan(q_in, k_in, w, u, scores, f, lasting, for_fragments(shard, start), bounds)
        relay.finish()
        ctx.save_for_backward(q, k, v, beta, f, lasting, A, start, M)
        ctx.shard, ctx.l2 = shard, l2
        return o

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, beta, f, lasting, A, start, M = ctx.saved_tensors
        shard, bounds = ctx.shard, ctx.shard.cu_seqlens
        shard.call.agree_on_backward()
        with as_given(do):
            start = for_fragments(shard, start)
            q_in, k_in, w, dv_local, h, v_new = gdn.gdn_replay(q, k, v, f, lasting, A, start, do, bounds, ctx.l2)
            relay, scanned = Relay(shard, k, v, backward=True), (q_in, k_in, w, do, dv_local, f, lasting)
            summary = gdn.gdn_scan_back(*scanned, None, bounds, False)[2] if relay.sends else None
            dend = for_fragments(shard, relay.hand_on(summary, M), last=True)
            dh, du = gdn.gdn_scan_back(*scanned, dend, bounds, True)[:2]
            del scanned, q_in, k_in, w, dv_local, summary, start, dend
            gradients = gdn.gdn_finish(q, k, v, beta, f, lasting, A, h, v_new, du, do, dh, bounds, ctx.l2)
        relay.finish()
        return *gradients, None, None, None, None


class _Kda(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *inputs, shard, lower_bound, chunk_size, safe_gate, scale = arguments
        bounds = shard.cu_seqlens
        prepared = kda.kda_prepare(*inputs, lower_bound, bounds, chunk_size, safe_gate, scale)
        f, A, scores, qg, kg, w, u, lasting = prepared
        relay, S, M = Relay(shard, kg, u), None, None
        if relay.sends:
            S, M = kda.kda_summarise(kg, w, u, lasting, bounds, chunk_size, shard.passes_through)
        start = relay.hand_on(S, M)
        o = kda.kda_scan(qg, kg, w, u, scores, lasting, for_fragments(shard, start), bounds)
        relay.finish()
        ctx.save_for_backward(*inputs, f, A, scores, start, M)
        ctx.shard, ctx.lower_bound, ctx.chunk_size = shard, lower_bound, chunk_size
        return o

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, do: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        q, k, v, gate, beta, a_log, dt_bias, f, A, scores, start, M = ctx.saved_tensors
        shard, bounds, common = ctx.shard, ctx.shard.cu_seqlens, (a_log, dt_bias, ctx.lower_bound, f, A)
        shard.call.agree_on_backward()
        with as_given(do):
            start = for_fragments(shard, start)
            qg, kg, w, dv_local, lasting, h, v_new = kda.kda_replay(q, k, v, gate, *common, scores, start, do, bounds)
            relay, scanned = Relay(shard, k, v, backward=True), (qg, kg, w, do, dv_local, lasting)
            summary = kda.kda_scan_back(*scanned, None, bounds, ctx.chunk_size, False)[2] if relay.sends else None
            dend = for_fragments(shard, relay.hand_on(summary, M), last=True)
            dh, du = kda.kda_scan_back(*scanned, dend, bounds, ctx.chunk_size, True)[:2]
            del scanned, qg, kg, w, dv_local, summary, start, dend
            *gradients, da_log, dbias = kda.kda_finish(q, k, gate, beta, *common, lasting, h, v_new, du, do, dh, bounds)
        relay.finish()
        return *gradients, da_log.view(a_log.shape), dbias.view(dt_bias.shape), None, None, None, None, None
