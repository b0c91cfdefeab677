"""Checkpoints around a call, which make the call anew in the backward and hand it nothing of its first run."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.function import FunctionCtx


def guard_reruns(enter: Callable[[], ExitStack]) -> None:
    """For a call that is right only within `enter()`. A rerun either gets that again, or raises."""
    if torch.is_grad_enabled():
        # A non-reentrant checkpoint counts the saved tensors, and so refuses a rerun that does not come by here.
        torch.empty(0, device="cpu", requires_grad=True).exp()
    for node in _enclosing_functions():
        _around_backward(node, enter)


def _enclosing_functions() -> Iterator[Any]:
    """The autograd functions whose forward is running. Reentrant checkpoints are such, torch's and others' alike."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "forward" and frame.f_code.co_argcount:
            first = frame.f_locals.get(frame.f_code.co_varnames[0])
            if isinstance(first, FunctionCtx):
                yield first
        frame = frame.f_back


def _around_backward(node: Any, enter: Callable[[], ExitStack]) -> None:
    entered = ExitStack()

    def before(gradients: object) -> None:
        entered.enter_context(enter())

    node.register_prehook(before)
    node.register_hook(lambda *gradients: entered.close())
    weakref.finalize(node, entered.close)  # if the backward raises
