"""The causal short convolution as a module."""

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from ..generated import causal_short_conv, conv_update_rows
from ..generated.arguments import boolean, whole_number
from ..generated.conversions import autocast
from .agreement import REFUSALS, tell_mesh
from .arguments import beside
from .caches import refuse_without_cache
from .halo import causal_short_convs_with_cp_halo
from .module_checks import Device, check_shape
from .neighbours import place_in, sequence_order

LONGEST_KERNEL = 8
MOST_DRAFTS = 24


class ShortConv(nn.Module):
    """A causal depthwise convolution along the tokens, then SiLU. Its parameters are those of such an `nn.Conv1d`.

    With a device_mesh, its ranks hold the sequence in order, and each takes its halo from the one before.
    """

    def __init__(
        self,
        channels: int,
        kernel_size: int = 4,
        *,
        bias: bool = False,
        dilation: int = 1,
        device_mesh: DeviceMesh | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = whole_number("channels", channels, 1, 65536)
        self.kernel_size = whole_number("kernel_size", kernel_size, 1, LONGEST_KERNEL)
        self.dilation = whole_number("dilation", dilation, 1, 4096)
        if device_mesh is not None:
            sequence_order(device_mesh)
        self.device_mesh, self.operator = device_mesh, causal_short_conv
        self.weight = nn.Parameter(torch.empty(channels, 1, kernel_size, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(channels, device=device, dtype=dtype)) if boolean("bias", bias) else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """As `nn.Conv1d` does."""
        bound = self.kernel_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def new_cache(self, slots: int, *, drafts: int = 0) -> torch.Tensor:
        """Zeros for so many sequences. A call may then undo up to `drafts` tokens of the one before."""
        if self.dilation != 1 or self.device_mesh is not None:
            raise ValueError(f"{'device_mesh' if self.dilation == 1 else 'dilation'}: a layer with it keeps no cache")
        rows = self._history + whole_number("drafts", drafts, 0, MOST_DRAFTS)
        return self.weight.new_zeros(whole_number("slots", slots, 1, 2**24), rows, self.channels)

    @property
    def _history(self) -> int:
        return max(self.kernel_size - 1, 1)

    def forward(
        self,
        x: torch.Tensor,
        cu_seqlens: torch.Tensor | None = None,
        *,
        cache: torch.Tensor | None = None,
        slots: torch.Tensor | None = None,
        accepted: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """[batch, tokens, channels] to the same. On a mesh, cu_seqlens has the bounds in the whole sequence.

        With a cache, each sequence continues from its slot. `accepted` says how many of the last call's tokens stand.
        """
        try:
            check_shape("x", x, ("batch", "tokens", self.channels))
            if cache is None:
                refuse_without_cache(slots=slots, accepted=accepted)
            else:
                self._check_cache(x, cache, cu_seqlens is None and accepted is not None)
        except REFUSALS as error:
            tell_mesh(self.device_mesh, x, error)
            raise
        x = autocast(x)
        if cache is not None:
            return conv_update_rows(  # type: ignore[no-any-return]
                *(x, cache[:, : self._history] if accepted is None else cache),
                *(self.weight[:, 0].T.contiguous(), self.bias),
                slots=slots,
                accepted=accepted,
                cu_seqlens=beside(cu_seqlens, x),
            )
        if self.device_mesh is None:
            return self.operator(x, self.weight, self.bias, dilation=self.dilation, cu_seqlens=beside(cu_seqlens, x))
        return causal_short_convs_with_cp_halo(
            [x], [self.weight], [self.bias], **place_in(self.device_mesh), dilation=self.dilation, cu_seqlens=cu_seqlens
        )[0]

    def _check_cache(self, x: torch.Tensor, cache: torch.Tensor, all_drafted: bool) -> None:
        if self.dilation != 1 or self.device_mesh is not None:
            raise ValueError("cache: a layer with a dilation or a device_mesh keeps none")
        check_shape("cache", cache, ("slots", "rows", self.channels))
        if all_drafted and x.shape[1] - 1 > (drafts := cache.shape[1] - self._history):
            raise ValueError(f"cache: has room for {drafts} draft tokens, and this call has {x.shape[1] - 1}")

    def extra_repr(self) -> str:
        return f"{self.channels}, {self.kernel_size}, bias={self.bias is not None}, dilation={self.dilation}"
