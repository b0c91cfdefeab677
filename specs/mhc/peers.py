"""Baselines for mHC: torch.compile, the Triton kernels of liger-kernel 0.8.7 and fla-core 0.6.2, and torch_npu's."""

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
    import torch_npu

    return torch_npu.npu_mhc_post(x, h_res.reshape(*x.shape[:-1], x.shape[-2]), h_out, h_post)


def vendor_pre_sinkhorn(
    x: torch.Tensor, phi: torch.Tensor, alpha: torch.Tensor, bias: torch.Tensor, *, num_iters: int = 20, **_: object
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """torch_npu has the iteration as an operator of its own."""
    import torch_npu

    h_in, h_post, logits, *_saved = torch_npu.npu_mhc_pre(x, phi, alpha, bias, out_flag=1)
    return h_in, h_post, torch_npu.npu_mhc_sinkhorn(logits, num_iters=num_iters, out_flag=1)[0].flatten(-2)


NPU_PEERS = {"npu_mhc_post": {"torch_npu": vendor_post}, "npu_mhc_pre_sinkhorn": {"torch_npu": vendor_pre_sinkhorn}}
PEERS = {
    "npu_mhc_post": {"torch.compile": torch.compile(torch_post, dynamic=False), "Liger": liger_post, "fla": fla_post},
    "npu_mhc_pre_sinkhorn": {"Liger": liger_pre_sinkhorn},
}
