"""Checks of the tensors that kernels update in place. A copy of one would lose the update."""

from __future__ import annotations

from collections.abc import Sequence

import torch


def writable(name: str, tensor: torch.Tensor, shape: tuple[int, ...], first: int) -> torch.Tensor:
    """A view in a kernel's shape, which is dense from the axis `first` on. Before that, it may have gaps."""
    if tensor.is_contiguous():
        return tensor.view(shape)
    try:
        view = tensor.view(shape)
    except RuntimeError:
        raise ValueError(
            f"{name}: is updated in place, so it must be viewed as {list(shape)}, which the strides "
            f"{list(tensor.stride())} of its shape {list(tensor.shape)} do not allow"
        ) from None
    if not view[(0,) * first].is_contiguous():
        raise ValueError(
            f"{name}: is updated in place, so its last {len(shape) - first} of the axes {list(shape)} must be "
            f"contiguous, but its strides are {list(tensor.stride())}"
        )
    reach = 1
    for stride, size in sorted((view.stride(axis), size) for axis, size in enumerate(shape) if size > 1):
        if stride < reach:
            raise ValueError(f"{name}: is updated in place, but several of its elements may lie at one address")
        reach += stride * (size - 1)
    return view


def check_untracked(name: str, tensor: torch.Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name}: is updated in place, so it cannot require a gradient: pass {name}.detach()")


def check_apart(name: str, tensor: torch.Tensor, others: Sequence[tuple[str, torch.Tensor]]) -> None:
    """As in torch, tensors with gaps may interleave, and count as overlapping only if they begin together."""
    start, size = tensor.data_ptr(), _bytes(tensor)
    for other, each in others:
        if other != name and -_bytes(each) < each.data_ptr() - start < size and size and each.numel():
            raise ValueError(f"{name}: is updated in place, so it cannot share memory with {other}")


def _bytes(tensor: torch.Tensor) -> int:
    return tensor.nbytes if tensor.is_contiguous() else 1
