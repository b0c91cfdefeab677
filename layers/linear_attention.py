"""Whole layers of Gated DeltaNet and Kimi Delta Attention, on one device or context-parallel."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional as F

from ..generated import chunk_gated_delta_rule, chunk_kda, delta_rule_update, fused_chunk_kda, read_states, write_states
from ..generated.arguments import choice, real, whole_number
from .agreement import REFUSALS, tell_mesh
from .arguments import beside
from .caches import DeltaCache, first_slots, refuse_without_cache
from .module_checks import Device, check_shape, positive
from .neighbours import place_in, sequence_order
from .short_conv import LONGEST_KERNEL, ShortConv
from .state_p2p import chunk_gated_delta_rule_p2p, fused_chunk_kda_p2p
from .ulysses import chunk_gated_delta_rule_ulysses, fused_chunk_kda_ulysses

Operator = Callable[..., torch.Tensor]
RATES = 1.0, 16.0  # the range of exp(A_log) at the start
STEPS = 0.001, 0.1  # and that of softplus(dt_bias)
MOST_STEPS = 16  # with more tokens for each sequence, a call with a cache takes them in chunks


class _DeltaLayer(nn.Module):
    """All but the decay and the output gate, which each kind of layer projects and applies in its own way."""

    in_proj_a: nn.Module  # to the decay's logits
    in_proj_z: nn.Module  # to the output gate's
    dt_bias: nn.Parameter

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        num_value_heads: int | None,
        value_head_dim: int | None,
        conv_size: int,
        chunk_size: int,
        norm_eps: float,
        device_mesh: DeviceMesh | None,
        cp_mode: str,
        factory: dict[str, Any],
    ) -> None:
        super().__init__()
        num_value_heads = num_heads if num_value_heads is None else num_value_heads
        value_head_dim = head_dim if value_head_dim is None else value_head_dim
        self.hidden_size = whole_number("hidden_size", hidden_size, 1, 2**31 - 1)
        self.num_heads = whole_number("num_heads", num_heads, 1, 1024)
        self.head_dim = whole_number("head_dim", head_dim, 1, 256)
        self.num_value_heads = whole_number("num_value_heads", num_value_heads, num_heads, 128 * num_heads)
        self.value_head_dim = whole_number("value_head_dim", value_head_dim, 1, 256)
        self.chunk_size = choice("chunk_size", chunk_size, (16, 32, 64))
        whole_number("conv_size", conv_size, 1, LONGEST_KERNEL)
        if num_value_heads % num_heads:
            raise ValueError(
                f"num_value_heads: is {num_value_heads}, and must be a multiple of num_heads = {num_heads}"
            )
        if cp_mode not in ("p2p", "ulysses"):
            raise ValueError(f"cp_mode: expected 'p2p' or 'ulysses', got {cp_mode!r}")
        ranks = 1 if device_mesh is None else len(sequence_order(device_mesh))
        if cp_mode == "ulysses" and num_heads % ranks:
            raise ValueError(f"num_heads: is {num_heads}, and Ulysses needs a multiple of the mesh's {ranks} ranks")
        self.device_mesh, self.cp_mode = device_mesh, cp_mode

        self.key_size, self.value_size = num_heads * head_dim, num_value_heads * value_head_dim
        convolved = 2 * self.key_size + self.value_size
        self.in_proj_qkv = nn.Linear(hidden_size, convolved, bias=False, **factory)
        self.in_proj_b = nn.Linear(hidden_size, num_value_heads, bias=False, **factory)
        self.conv1d = ShortConv(convolved, conv_size, device_mesh=device_mesh, **factory)
        self.A_log = nn.Parameter(torch.empty(num_value_heads, **factory))
        self.norm = nn.RMSNorm(value_head_dim, positive("norm_eps", norm_eps), **factory)
        self.out_proj = nn.Linear(self.value_size, hidden_size, bias=False, **factory)

    def reset_parameters(self) -> None:
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.RMSNorm | ShortConv):
                module.reset_parameters()
        self._reset_decay()

    @torch.no_grad()
    def _reset_decay(self) -> None:
        """Uniform rates and log-uniform steps, as in Mamba 2, so that memories last from one token to a thousand."""
        self.A_log.copy_(torch.empty_like(self.A_log, dtype=torch.float32).uniform_(*RATES).log())
        steps = torch.empty_like(self.dt_bias, dtype=torch.float32).uniform_(*map(math.log, STEPS)).exp()
        self.dt_bias.copy_(steps.expm1().log())

    def new_cache(self, slots: int, *, drafts: int = 0, dtype: torch.dtype = torch.float32) -> DeltaCache:
        """Empty slots, with states of that type. To undo `drafts` tokens, a sequence needs one slot more than that."""
        inputs = self.conv1d.new_cache(slots, drafts=drafts)
        return DeltaCache(
            inputs, inputs.new_zeros(slots, self.num_value_heads, self.head_dim, self.value_head_dim, dtype=dtype)
        )

    def forward(
        self,
        hidden_states: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        *,
        cache: DeltaCache | None = None,
        slots: torch.Tensor | None = None,
        accepted: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[batch, tokens, hidden_size] to the same. On a mesh, cu_seqlens has the bounds in the whole sequence.

        With a cache, each sequence continues from its slot. `accepted` says how many of the last call's tokens stand.
        """
        try:
            batch: int | str = "batch" if cu_seqlens is None else 1
            check_shape("hidden_states", hidden_states, (batch, "tokens", self.hidden_size))
            if cache is None:
                refuse_without_cache(slots=slots, accepted=accepted)
            else:
                self._check_cache(cache, slots, accepted, hidden_states.shape[1] if cu_seqlens is None else 0)
            projected = self.in_proj_qkv(hidden_states)
        except REFUSALS as error:
            tell_mesh(self.device_mesh, hidden_states, error)
            raise
        if self.device_mesh is None:
            cu_seqlens = beside(cu_seqlens, hidden_states)
        kept = {} if cache is None else {"cache": cache.inputs, "slots": first_slots(slots), "accepted": accepted}
        q, k, v = self.conv1d(projected, cu_seqlens, **kept).split([self.key_size, self.key_size, self.value_size], 2)
        inputs = (
            q.unflatten(2, (self.num_heads, self.head_dim)),
            k.unflatten(2, (self.num_heads, self.head_dim)),
            v.unflatten(2, (self.num_value_heads, self.value_head_dim)),
            self.in_proj_a(hidden_states),
            self.in_proj_b(hidden_states),
        )
        if cache is None:
            o = self._attend(*inputs, cu_seqlens=cu_seqlens, chunk_size=self.chunk_size)
        else:
            o = self._continue(inputs, cache.states, slots, accepted, cu_seqlens)
        normed = F.rms_norm(o.float(), self.norm.normalized_shape, self.norm.weight.float(), self.norm.eps)
        gate = self._activate(self.in_proj_z(hidden_states).float())
        return self.out_proj((normed.flatten(2) * gate).to(o.dtype))

    def _check_cache(
        self, cache: DeltaCache, slots: torch.Tensor | None, accepted: torch.Tensor | None, tokens: int
    ) -> None:
        """Before the convolution has changed its part."""
        if not isinstance(cache, DeltaCache):
            raise TypeError(f"cache: expected what `new_cache` returns, got {type(cache).__name__}")
        check_shape(
            "cache.states", cache.states, (len(cache.inputs), self.num_value_heads, self.head_dim, self.value_head_dim)
        )
        if accepted is not None and (slots is None or slots.dim() != 2 or slots.shape[1] < tokens):
            raise ValueError("slots: with `accepted`, each sequence needs a row of them, with one for each token")

    def _continue(
        self,
        inputs: tuple[torch.Tensor, ...],
        states: torch.Tensor,
        slots: torch.Tensor | None,
        accepted: torch.Tensor | None,
        cu_seqlens: torch.Tensor | None,
    ) -> torch.Tensor:
        q, k, v, a, b = inputs
        count, own = len(q) if cu_seqlens is None else len(cu_seqlens) - 1, first_slots(slots)
        if accepted is not None or q.shape[:2].numel() <= MOST_STEPS * count:
            return delta_rule_update(  # type: ignore[no-any-return]
                *(q, k, v, states),
                beta=b,
                slots=own if accepted is None else slots,
                accepted=accepted,
                A_log=self.A_log,
                l2_norm=True,
                beta_logits=True,
                cu_seqlens=cu_seqlens,
                **self._gate(a),
            )
        own = torch.arange(count, device=q.device) if own is None else own
        options = {"output_final_state": True, "cu_seqlens": cu_seqlens, "chunk_size": self.chunk_size}
        o, ends = self._in_chunks(*inputs, initial_state=read_states(states, own), **options)
        write_states(states, own, ends.detach())
        return o

    def _gate(self, a: torch.Tensor) -> dict[str, Any]:
        """The decay's logits and parameters, as the recurrent operator takes them."""
        raise NotImplementedError

    def _in_chunks(self, *projected: torch.Tensor, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """As `_attend` on one device, with states."""
        raise NotImplementedError

    def _attend(self, *projected: torch.Tensor, **options: Any) -> torch.Tensor:
        """The operator on q, k, v, and the logits of the decay and of beta."""
        raise NotImplementedError

    def _activate(self, gate: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _across(self, mesh: DeviceMesh, p2p: Operator, ulysses: Operator) -> Operator:
        return partial(p2p, **place_in(mesh)) if self.cp_mode == "p2p" else partial(ulysses, cp_group=mesh)

    def extra_repr(self) -> str:
        heads = f"num_heads={self.num_heads}, head_dim={self.head_dim}, num_value_heads={self.num_value_heads}"
        return heads + ("" if self.device_mesh is None else f", cp_mode={self.cp_mode!r}")


class GatedDeltaNet(_DeltaLayer):
    """The linear attention layer of Qwen3.5, whose state dict it shares in transformers."""

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        num_value_heads: int | None = None,
        value_head_dim: int | None = None,
        conv_size: int = 4,
        chunk_size: int = 64,
        norm_eps: float = 1e-6,
        device_mesh: DeviceMesh | None = None,
        cp_mode: str = "p2p",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        sizes = hidden_size, num_heads, head_dim, num_value_heads, value_head_dim, conv_size, chunk_size
        super().__init__(*sizes, norm_eps, device_mesh, cp_mode, factory)
        self.operator = chunk_gated_delta_rule
        self.in_proj_a = nn.Linear(hidden_size, self.num_value_heads, bias=False, **factory)
        self.in_proj_z = nn.Linear(hidden_size, self.value_size, bias=False, **factory)
        self.dt_bias = nn.Parameter(torch.empty(self.num_value_heads, **factory))
        self._reset_decay()

    def _gate(self, a: torch.Tensor) -> dict[str, Any]:
        return {"g": a, "dt_bias": self.dt_bias}

    def _activated(self, *projected: torch.Tensor) -> tuple[torch.Tensor, ...]:
        q, k, v, a, b = projected
        return q, k, v, -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias.float()), b.sigmoid()

    def _in_chunks(self, *projected: torch.Tensor, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.operator(*self._activated(*projected), use_qk_l2norm_in_kernel=True, **options)  # type: ignore[no-any-return]

    def _attend(self, *projected: torch.Tensor, **options: Any) -> torch.Tensor:
        if self.device_mesh is None:
            return self._in_chunks(*projected, **options)[0]
        operator = self._across(self.device_mesh, chunk_gated_delta_rule_p2p, chunk_gated_delta_rule_ulysses)
        return operator(*self._activated(*projected), use_qk_l2norm_in_kernel=True, **options)

    def _activate(self, gate: torch.Tensor) -> torch.Tensor:
        return F.silu(gate)


class KimiDeltaAttention(_DeltaLayer):
    """The layer of Kimi Linear: a decay for each key channel, and low-rank projections to it and to the output gate.

    A negative lower_bound bounds each token's log decay. None picks Kimi Linear's softplus.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        head_dim: int = 128,
        *,
        num_value_heads: int | None = None,
        value_head_dim: int | None = None,
        lower_bound: float | None = -5.0,
        conv_size: int = 4,
        chunk_size: int = 64,
        norm_eps: float = 1e-6,
        device_mesh: DeviceMesh | None = None,
        cp_mode: str = "p2p",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        sizes = hidden_size, num_heads, head_dim, num_value_heads, value_head_dim, conv_size, chunk_size
        super().__init__(*sizes, norm_eps, device_mesh, cp_mode, factory)
        if lower_bound is not None and not real("lower_bound", lower_bound) < 0:
            raise ValueError(f"lower_bound: is {lower_bound}, and must be negative, or None for the softplus gate")
        self.lower_bound, self.operator = lower_bound, fused_chunk_kda

        def low_rank(size: int) -> nn.Module:
            down = nn.Linear(hidden_size, self.value_head_dim, bias=False, **factory)
            return nn.Sequential(down, nn.Linear(self.value_head_dim, size, bias=False, **factory))

        self.in_proj_a, self.in_proj_z = low_rank(self.num_value_heads * head_dim), low_rank(self.value_size)
        self.dt_bias = nn.Parameter(torch.empty(self.num_value_heads * head_dim, **factory))
        self._reset_decay()

    def _reset_decay(self) -> None:
        super()._reset_decay()
        if self.lower_bound is not None:  # the rate stands inside a sigmoid, which it would saturate
            nn.init.zeros_(self.A_log)

    def _gate(self, a: torch.Tensor) -> dict[str, Any]:
        shape = self.num_value_heads, self.head_dim
        return {"gk": a.unflatten(2, shape), "dt_bias_k": self.dt_bias.view(shape), "lower_bound": self.lower_bound}

    def _in_chunks(self, *projected: torch.Tensor, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        q, k, v, a, b = projected
        decay = {"a_log": self.A_log, "dt_bias": self.dt_bias, "lower_bound": self.lower_bound}
        gate = a.unflatten(2, (self.num_value_heads, self.head_dim))
        return chunk_kda(q, k, v, gate, b, l2_norm=True, gate_logits=True, beta_logits=True, **decay, **options)  # type: ignore[no-any-return]

    def _attend(self, *projected: torch.Tensor, **options: Any) -> torch.Tensor:
        q, k, v, a, b = projected
        mesh = self.device_mesh
        operator = self.operator if mesh is None else self._across(mesh, fused_chunk_kda_p2p, fused_chunk_kda_ulysses)
        decay = {"a_log": self.A_log.float(), "dt_bias": self.dt_bias.float(), "lower_bound": self.lower_bound}
        gate = a.unflatten(2, (self.num_value_heads, self.head_dim))
        return operator(q, k, v, gate, b, **decay, safe_gate=False, **options)

    def _activate(self, gate: torch.Tensor) -> torch.Tensor:
        return gate.sigmoid()
