"""Uses what libraries for an NPU use: the device's type, autocast, tuning, and the spellings of later releases."""

import os

import tile_helpers
import torch
import triton
import triton.language as tl
from triton.backends.ascend.compiler import NPUOptions
from triton.language.extra import libdevice
from triton.language.extra.cann.extension import extract_slice
from triton.language.math import tanh


@triton.autotune(
    [triton.Config({"BLOCK": 16}), triton.Config({"BLOCK": 64})],
    key=[],
    prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[1:]},
)
@triton.jit
def squash(x, out, count, BLOCK: tl.constexpr):
    first = extract_slice(tl.load(x + tl.arange(0, 2 * BLOCK)), [0], [BLOCK], [1])
    if count > 0 and (count < 999 or count == 1000 or count == 2000) and count != 7:
        tl.store(out + tl.arange(0, BLOCK), tile_helpers.doubled(tanh(first)) + libdevice.log1p(first * first))


class Squash(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="npu")
    def forward(ctx, x):
        out = torch.empty(64, device=x.device)
        assert out.isnan().all()
        options = {name: 1 for name in NPUOptions.__dataclass_fields__ if name == "set_workspace_multibuffer"}
        assert options
        squash[(1,)](x, out, len(x), **options)
        return out

    @staticmethod
    @torch.amp.custom_bwd(device_type="npu")
    def backward(ctx, grad):
        assert grad.device.type == "npu"
        return torch.ones(128, device="npu")


x = torch.randn(128, device="npu", requires_grad=True)
assert x.device == torch.device("npu:0")
assert torch.npu.get_device_properties(x.device).name == "Ascend910B2"
assert os.environ["ASCEND_UB_CAPACITY_BITS"] == "1572864"
out = Squash.apply(x)
out.sum().backward()
torch.npu.current_stream().synchronize()
torch.testing.assert_close(out, 2 * x[:64].tanh() + x[:64].square().log1p())
assert x.grad.sum() == 128
