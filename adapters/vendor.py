"""What the adapters of Huawei's libraries share: their layouts, lengths and masks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import generated
from .refusals import demand

Lengths = Tensor | Sequence[int]

NO_BOUND = 2**63 - 1
MEANT_AS_NO_BOUND = 65536  # the default of training libraries, which keep it for longer sequences too
NO_SINKS = "Only sparse MLA has sinks"
NO_PAGES = "A table of pages needs a paged layout, such as PA_BSND"


def refuse(advice: str, **arguments: Any) -> None:
    """Raises for the first of these that is given."""
    for name, given in arguments.items():
        demand(name, given, None, advice=advice)


def one_layout(**layouts: str) -> str:
    """Queries and keys must agree on it."""
    for name, given in layouts.items():
        demand(name, given, "BSND", "TND", advice="This function takes no paged cache" * str(given).startswith("PA"))
    (first, layout), *others = layouts.items()
    for name, given in others:
        demand(name, given, layout, advice=f"It must equal {first}")
    return layout


def only_in_tnd(layout: str, **bounds: Any) -> None:
    if layout != "TND":
        refuse('The bounds of packed sequences need the layout "TND"', **bounds)


def no_window(mode: int, key: Tensor | None, **reaches: int | None) -> None:
    """Takes the reach behind a query and that ahead of it. Raises if either would hide a key, or in pages could."""
    widest = min(NO_BOUND if key is None else key.shape[-3] if key.dim() > 2 else 0, MEANT_AS_NO_BOUND)
    for (name, given), least in zip(reaches.items(), (widest, 0 if mode == 3 else widest), strict=True):
        if given is not None and given < least:
            raise NotImplementedError(f"{name}: a window is not supported, and {given} would hide keys")


def as_tensor(lengths: Lengths, like: Tensor) -> Tensor:
    return torch.as_tensor(lengths, dtype=torch.int32, device=like.device)


def each_length(lengths: Lengths | None, batch: Tensor) -> Tensor | None:
    """Callers pass one length for a whole batch."""
    if lengths is None:
        return None
    given = as_tensor(lengths, batch)
    return given.expand(len(batch)).contiguous() if given.shape == (1,) else given


def needed(name: str, rope: Tensor | None) -> Tensor:
    if rope is None:
        raise NotImplementedError(f"{name}: both rope parts are needed")
    return rope


def attention_options(
    query: Tensor,
    layout: str,
    lengths: dict[str, Lengths | None],
    sinks: Tensor | None,
    sparse_block_size: int,
    sparse_mode: int,
    attention_mode: int,
) -> dict[str, Any]:
    """For V3.2's attention and its gradient. `lengths` has the queries' and the keys', by the caller's names."""
    refuse(NO_SINKS, sinks=sinks)
    demand("sparse_block_size", sparse_block_size, 1)
    demand("sparse_mode", sparse_mode, 0, 3)
    demand("attention_mode", attention_mode, 0, 2)
    options: dict[str, Any] = {"causal": sparse_mode == 3, "layout": layout}
    names = ("seqused_q", "seqused_kv") if layout == "BSND" else ("query_ends", "key_ends")
    for ours, (theirs, given) in zip(names, lengths.items(), strict=True):
        if layout == "TND" and given is None:
            raise ValueError(f'{theirs}: the layout "TND" needs it')
        options[ours] = each_length(given, query) if layout == "BSND" or given is None else as_tensor(given, query)
    return options


def from_zero(ends: Lengths, like: Tensor) -> Tensor:
    return torch.nn.functional.pad(as_tensor(ends, like), (1, 0))


def _padding_apart(name: str, tensor: Tensor, bounds: Tensor | None, used: Lengths | None, empty: int) -> Tensor:
    """Bounds that make three sequences of each: its used part, then its padding and, at place `empty`, nothing."""
    if bounds is None:
        bounds = torch.arange(len(tensor) + 1, device=tensor.device) * tensor.shape[1]
    starts, ends = as_tensor(bounds, tensor).unfold(0, 2, 1).unbind(1)
    lengths = ends - starts if used is None else as_tensor(used, tensor)
    if lengths.shape not in (starts.shape, (1,)):
        raise ValueError(f"{name}: expected {len(starts)} lengths, got the shape {list(lengths.shape)}")
    cuts = torch.minimum(starts + lengths.clamp(min=0), ends)
    return torch.cat([starts[:1], torch.stack([cuts, cuts if empty == 1 else ends, ends], 1).flatten()])


def select_keys(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    count: int,
    layout: str,
    bounds: dict[str, Tensor | None],
    used: dict[str, Lengths | None],
    residual: Tensor | None = None,
    **mask: int,
) -> tuple[Tensor, Tensor]:
    """The indexer's lists and scores. `bounds` and `used` have the queries' and the keys', by the caller's names."""
    only_in_tnd(layout, **bounds)
    for name, given in bounds.items():
        if layout == "TND" and given is None:
            raise ValueError(f'{name}: the layout "TND" needs it')
    (cu_q, cu_k), lead = bounds.values(), query.shape[:-2]
    if any(each is not None for each in used.values()):
        # The operator takes no used lengths. So padding becomes sequences with no keys, or with no queries.
        (q_name, used_q), (k_name, used_k) = used.items()
        cu_q, cu_k = _padding_apart(q_name, query, cu_q, used_q, 2), _padding_apart(k_name, key, cu_k, used_k, 1)
        residual = None if residual is None else as_tensor(residual, query).repeat_interleave(3)
        if layout == "BSND":
            query, key, weights, layout = query.flatten(0, 1), key.flatten(0, 1), weights.flatten(0, 1), "TND"
    indices, scores = generated.npu_lightning_indexer(
        *(query, key, weights, count),
        cu_seq_lens_q=cu_q,
        cu_seq_lens_k=cu_k,
        cmp_residual_k=residual,
        layout=layout,
        **mask,
    )
    if indices.shape[:-2] != lead:
        return indices.unflatten(0, lead), scores.unflatten(0, lead)
    return indices, scores


def heads_last(lse: Tensor) -> Tensor:
    """From [..., S, N, 1] to [..., 1, S, N]."""
    return lse.squeeze(-1).unsqueeze(-3)


def wants_gradient(*given: object) -> bool:
    return torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in given)


class _Barrier(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, message: str, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.message = message
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError(ctx.message)


def raising_in_backward(message: str, result: Tensor, *inputs: Tensor) -> Tensor:
    """For a result that the library differentiates and no operator does, so that no gradient is lost in silence."""
    return _Barrier.apply(message, result, *inputs) if wants_gradient(*inputs) else result
