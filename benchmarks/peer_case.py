"""One small call of a library's operator, and its comparison with a reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

TOLERANCE = 0.01  # relative RMS error, for float16 inputs against a float32 reference


@dataclass
class Case:
    """Both functions take `inputs` in order. Each float input gets a gradient, unless `fixed` has its position."""

    name: str
    operator: Callable[..., Any]
    reference: Callable[..., Any]
    inputs: Sequence[Any]
    fixed: Sequence[int] = ()
    backward: bool = True

    def results(self, function: Callable[..., Any], dtype: torch.dtype | None = None) -> list[torch.Tensor]:
        """The outputs, then the gradients. Everything is copied first, since operators work in place."""
        arguments, leaves = list(self.inputs), []
        for position, value in enumerate(arguments):
            if torch.is_tensor(value):
                value = value.to("npu", dtype if dtype and value.is_floating_point() else value.dtype, copy=True)
                if self.backward and value.is_floating_point() and position not in self.fixed:
                    leaves.append(value.requires_grad_())
                arguments[position] = value.clone()
        outputs = [leaf for leaf in tree_leaves(function(*arguments)) if torch.is_tensor(leaf)]
        results = [output.detach().clone() for output in outputs]
        if leaves:
            seeded = torch.Generator().manual_seed(1)
            cotangents = [torch.randn(output.shape, generator=seeded).to(output) for output in outputs]
            results += torch.autograd.grad(outputs, leaves, cotangents)
        return results

    def error(self) -> float:
        """The largest error of any result; NaN if a result has one."""
        with torch._C.DisableTorchFunction():
            wanted = self.results(self.reference, torch.float32)
        pairs = zip(self.results(self.operator), wanted, strict=True)
        return torch.tensor([relative_error(found, exact) for found, exact in pairs]).max().item()


def relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    difference = found.double().reshape(wanted.shape) - wanted.double()
    return float(difference.norm() / wanted.double().norm().clamp(min=1e-30))


def half(*shape: int, scale: float = 1.0) -> torch.Tensor:
    return (torch.randn(shape) * scale).half()
