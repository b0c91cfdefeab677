"""Baselines for mHC: torch.compile, the Triton kernels of liger-kernel 0.8.7 and fla-core 0.6.2, and CANN's."""

import torch


def torch_post(x: torch.Tensor, h_res: torch.Tensor, h_out: torch.Tensor, h_post: torch.Tensor) -> torch.Tensor:
    """Broadcast and sum in fp32. Inductor fuses that into one kernel, which it would not do with a matmul."""
    mixing = h_res.reshape(*x.shape[:-1], x.shape[-2])
    mixed = (mixing[..., None] * x.float()[..., None, :]).sum(dim=-3)
    return (mixed + h_post[..., None] * h_out.float()[..., None, :]).to(x.dtype)


def liger_post(x: torch.Tensor, h_res: torch.Tensor, h_out: torch.Tensor, h_post: torch.Tensor) -> torch.Tensor:
    """Liger indexes h_res by output stream first, so it copies the transpose: n * n floats for each token."""
    from liger_kernel.ops.mhc import LigerMHCPostResFunction

    return LigerMHCPostResFunction.apply(x, h_out, h_post, h_res.reshape(*x.shape[:-1], x.shape[-2]).mT)


def fla_post(x: torch.Tensor, h_res: torch.Tensor, h_out: torch.Tensor, h_post: torch.Tensor) -> torch.Tensor:
    """fla, too, takes the transpose of h_res."""
    from fla.ops.hc import fused_hc_post

    return fused_hc_post(x, h_out, h_post, h_res.reshape(*x.shape[:-1], x.shape[-2]).mT)


def liger_pre_sinkhorn(
    x: torch.Tensor,
    phi: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    *,
    hc_mult: int = 4,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    out_flag: bool = True,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Return h_in, h_post and h_res only. Liger wants phi as a contiguous [n * C, F], so it copies the transpose."""
    from liger_kernel.ops.mhc import LigerMHCCoeffsFunction, LigerMHCPreFunction

    allow_fp32_x, post_multiplier = False, 2.0
    h_pre, h_post, h_res = LigerMHCCoeffsFunction.apply(
        x, phi.T, bias, *alpha.unbind(), allow_fp32_x, num_iters, norm_eps, hc_eps, hc_eps, post_multiplier
    )
    return LigerMHCPreFunction.apply(x, h_pre), h_post, h_res.flatten(-2)


def vendor_post(x: torch.Tensor, h_res: torch.Tensor, h_out: torch.Tensor, h_post: torch.Tensor) -> torch.Tensor:
    from cann_ops_transformer.ops import mhc_post

    return mhc_post(x, h_res.reshape(*x.shape[:-1], x.shape[-2]), h_out, h_post)


def vendor_pre_sinkhorn(
    x: torch.Tensor,
    phi: torch.Tensor,
    alpha: torch.Tensor,
    bias: torch.Tensor,
    *,
    num_iters: int = 20,
    hc_eps: float = 1e-6,
    norm_eps: float = 1e-6,
    **_: object,
) -> tuple[torch.Tensor, ...]:
    """Return h_in, h_post and h_res only. CANN wants both a batch and a sequence axis."""
    from cann_ops_transformer.ops import mhc_pre_sinkhorn

    streams = x.reshape(1, -1, *x.shape[-2:])
    results = mhc_pre_sinkhorn(streams, phi, alpha, bias, x.shape[-2], num_iters, hc_eps, norm_eps)
    return tuple(each.reshape(*x.shape[:-2], -1) for each in results[:3])


NPU_PEERS = {"npu_mhc_post": {"CANN": vendor_post}, "npu_mhc_pre_sinkhorn": {"CANN": vendor_pre_sinkhorn}}
PEERS = {
    "npu_mhc_post": {"torch.compile": torch.compile(torch_post, dynamic=False), "Liger": liger_post, "fla": fla_post},
    "npu_mhc_pre_sinkhorn": {"Liger": liger_pre_sinkhorn},
}
