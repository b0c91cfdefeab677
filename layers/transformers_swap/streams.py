"""Hyper-connections: mixing the streams into a sublayer's input, writing its output back, and the head."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ... import generated
from ..arguments import as_given
from . import state
from .parts import Call, Part, unforeseen, uses, uses_just
from .state import count

_MIXING = "input_norm linear sigmoid unsqueeze sum"


def _takes(streams: Tensor) -> bool:
    """f32 streams stay so even under autocast, and the kernels would round them."""
    return streams.dtype in state.HALVES


def _pre(original: Call, mixer: Any, hidden_streams: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if not _takes(hidden_streams):
        return original(mixer, hidden_streams)
    count("mhc_pre")
    with as_given(hidden_streams):
        h_in, h_post, h_res, *_ = generated.npu_mhc_pre_sinkhorn(
            *(hidden_streams, mixer.fn, mixer.scale, mixer.base),
            hc_mult=mixer.hc_mult,
            num_iters=mixer.hc_sinkhorn_iters,
            hc_eps=mixer.hc_eps,
            norm_eps=mixer.input_norm.variance_epsilon,
        )
    return h_post, h_res.unflatten(-1, (mixer.hc_mult, -1)), h_in


def _head(original: Call, head: Any, x: Tensor) -> Tensor:
    count("mhc_head")
    with as_given(x):
        parameters = head.hc_fn, head.hc_scale, head.hc_base
        return generated.mhc_head(x, *parameters, norm_eps=head.input_norm.variance_epsilon, hc_eps=head.eps)[0]


class _Factor:
    """A coefficient in a block's `post * output + matmul(mixing, streams)`, which has no function to replace.

    Both products only note their other operand, and the sum calls the kernel.
    """

    def __init__(self, value: Tensor, times: Tensor | None = None, is_matrix: bool = False) -> None:
        self.value, self.times, self.is_matrix = value, times, is_matrix

    def to(self, dtype: torch.dtype) -> "_Factor":
        return self  # the kernel takes f32

    def unsqueeze(self, dim: int) -> "_Factor":
        return _Factor(self.value.unsqueeze(dim))

    def transpose(self, first: int, second: int) -> "_Factor":
        return _Factor(self.value.transpose(first, second))

    def __mul__(self, output: Tensor) -> "_Factor":
        return _Factor(self.value, output)

    @classmethod
    def __torch_function__(cls, function: Call, types: Any, args: Any = (), kwargs: Any = None) -> "_Factor":
        if function is not torch.matmul or not isinstance(args[0], cls):
            raise unforeseen(f"a block passes the coefficients of its streams to {function.__name__}")
        return _Factor(args[0].value, args[1], is_matrix=True)

    def __add__(self, mixed: Any) -> Tensor:
        if self.times is None or self.is_matrix or not getattr(mixed, "is_matrix", False):
            raise unforeseen("a block adds other terms to its streams")
        count("mhc_post")
        streams, output = mixed.times, self.times.squeeze(-2)
        with as_given(streams):
            return generated.npu_mhc_post(streams, mixed.value.mT, output.to(streams.dtype), self.value.squeeze(-1))


def _hold_back(mixer: Any, args: Any, results: tuple[Any, Any, Tensor]) -> tuple[Any, Any, Tensor]:
    post, mixing, h_in = results
    return (_Factor(post), _Factor(mixing), h_in) if isinstance(post, Tensor) and _takes(h_in) else results


def writing_back(block: Any) -> ExitStack:
    """Within this, the block's sums run on the kernel. Hooks of the user's come earlier, and so still see tensors."""
    hooks = ExitStack()
    for mixer in (block.attn_hc, block.ffn_hc):
        hooks.enter_context(mixer.register_forward_hook(_hold_back))
    return hooks


MHC_PRE = Part(
    "mhc_pre",
    lambda kind: uses_just(
        kind, f"{_MIXING} fn base scale hc_mult hc_eps hc_sinkhorn_iters view split unbind softmax range"
    ),
    lambda kind: [(kind, "forward", _pre)],
)
MHC_POST = Part("mhc_post", lambda kind: uses(kind, "attn_hc ffn_hc matmul transpose unsqueeze"), lambda kind: [])
MHC_HEAD = Part(
    "mhc_head",
    lambda kind: uses_just(kind, f"{_MIXING} hc_fn hc_scale hc_base eps flatten"),
    lambda kind: [(kind, "forward", _head)],
)
