"""The causal short convolution across ranks: each takes the last rows of the rank before it as its halo."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable

from .. import generated
from .agreement import agree, outlines, refusing_together
from .arguments import as_given, beside, rehearse
from .neighbours import Message, Neighbours
from .peers import Peers
from .shards import Shard, read_bounds


@torch.compiler.disable
def causal_short_convs_with_cp_halo(
    projected: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    biases: Sequence[torch.Tensor | None] | None = None,
    *,
    cp_group: dist.ProcessGroup | None,
    prev_rank: int,
    next_rank: int,
    cp_rank: int,
    cp_size: int,
    dilation: int = 1,
    cu_seqlens: torch.Tensor | None = None,
) -> tuple[torch.Tensor, ...]:
    """This rank's part of `causal_short_conv` for each tensor in `projected`, with one message for all of them.

    prev_rank and next_rank are global ranks. cu_seqlens has the bounds in the whole of the packed sequences. The
    gradients of the weights and biases are this rank's share: add them up over the ranks.
    """
    place = cp_group, prev_rank, next_rank, cp_rank, cp_size
    with refusing_together(peers := Peers.of_chain(*place).holding(projected)):
        neighbours, calls = Neighbours.checked(*place), _checked_calls(projected, weights, biases, dilation)
        first, reach = projected[0], (weights[0].shape[-1] - 1) * dilation
        if neighbours.size == 1:
            return tuple(generated.causal_short_conv(**call, cu_seqlens=beside(cu_seqlens, first)) for call in calls)
        if first.shape[1] < reach:
            raise ValueError(f"projected: has {first.shape[1]} tokens, and the next rank needs its last {reach}")
        bounds = read_bounds(cu_seqlens, first, neighbours.size)
    parameters = _numbered("weights", weights) | _numbered("biases", biases or ())
    facts = outlines(_numbered("projected", projected), parameters, bounds) | {"dilation": dilation}
    shard = Shard.of(agree(peers, "causal_short_convs_with_cp_halo", facts, neighbours), neighbours, first, bounds)
    if reach:
        tensors = _Exchange.apply(shard, reach, *projected)
        calls = [call | {"x": tensors[index], "halo": tensors[len(calls) + index]} for index, call in enumerate(calls)]
    return tuple(generated.causal_short_conv(**call, cu_seqlens=shard.cu_seqlens) for call in calls)


def _numbered(name: str, tensors: Sequence[torch.Tensor | None]) -> dict[str, torch.Tensor | None]:
    return {f"{name}[{index}]": tensor for index, tensor in enumerate(tensors)}


def _checked_calls(projected: Any, weights: Any, biases: Any, dilation: int) -> list[dict[str, Any]]:
    lists = {"projected": projected, "weights": weights} | ({} if biases is None else {"biases": biases})
    for name, given in lists.items():
        if not isinstance(given, list | tuple | torch.nn.ParameterList):
            raise TypeError(f"{name}: expected a list or tuple of tensors, got {type(given).__name__}")
        if len(given) != len(projected) or not len(given):
            raise ValueError(f"{name}: has {len(given)} entries, and needs one for each convolution, at least one")
    calls = []
    for index, (x, weight) in enumerate(zip(projected, weights, strict=True)):
        calls.append({"x": x, "weight": weight, "bias": biases[index] if biases else None, "dilation": dilation})
        try:
            rehearse(generated.causal_short_conv, **calls[-1])
        except (TypeError, ValueError) as error:
            raise type(error)(f"projected[{index}] and weights[{index}]: {error}") from None
        if weight.shape[-1] != weights[0].shape[-1]:
            widths = f"{weight.shape[-1]}, but weights[0] has {weights[0].shape[-1]}"
            raise ValueError(f"weights[{index}]: has the width {widths}, and they share a halo")
        if (x.shape[:2], x.dtype, x.device) != (projected[0].shape[:2], projected[0].dtype, projected[0].device):
            raise ValueError(f"projected[{index}]: must have the batch, tokens, dtype and device of projected[0]")
    return calls


def _shift(neighbours: Neighbours, rows: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """Send rows to the next rank, joined along their channels, and return those of the rank before."""
    with as_given(rows[0]):
        joined = torch.cat(tuple(rows), dim=2)
    sent: Message | None = None
    # NCCL and HCCL may run a rank's transfers in order. If all began alike, each would wait for the next in a chain.
    if neighbours.after is not None and neighbours.position % 2 == 0:
        sent = neighbours.send(joined)
    incoming = None if neighbours.before is None else neighbours.receive(joined.shape, joined.dtype, joined.device)
    if neighbours.after is not None and not sent:
        sent = neighbours.send(joined)
    if sent:
        sent.wait()
    return incoming.wait() if incoming else None


class _Exchange(torch.autograd.Function):
    """Returns the tensors themselves, then their halos. So every rank's backward comes here, and adds in place."""

    @staticmethod
    def forward(ctx: Any, shard: Shard, reach: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.shard, ctx.reach, ctx.widths = shard, reach, [each.shape[2] for each in tensors]
        ctx.foreign = 0 if shard.behind is None else max(reach - shard.behind, 0)  # rows of an earlier sequence
        halo = _shift(shard.neighbours, [each[:, -reach:] for each in tensors])
        if halo is None:
            halo = tensors[0].new_zeros((len(tensors[0]), reach, sum(ctx.widths)))
        elif ctx.foreign:
            halo[:, : ctx.foreign] = 0
        return *tensors, *halo.split(ctx.widths, dim=2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.shard.call.agree_on_backward()
        dtensors, dhalos = gradients[: len(ctx.widths)], gradients[len(ctx.widths) :]
        for dhalo in dhalos if ctx.foreign else ():
            dhalo[:, : ctx.foreign] = 0
        if (dtails := _shift(ctx.shard.neighbours.reversed(), dhalos)) is not None:
            for dtensor, dtail in zip(dtensors, dtails.split(ctx.widths, dim=2), strict=True):
                dtensor[:, -ctx.reach :] += dtail
        return None, None, *dtensors
