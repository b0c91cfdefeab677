"""Who timed the kernels of `table.csv`, and the call that each row stands for. Make a call inside `npu_stand_in`."""

import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
import triton
import triton.language as tl

from cubeloom import simulator

SEQUENCES, KEY_HEADS, WIDTH = 16, 16, 128
f32 = partial(torch.empty, dtype=torch.float32, device="npu")
f16 = partial(torch.empty, dtype=torch.float16, device="npu")
bf16 = partial(torch.empty, dtype=torch.bfloat16, device="npu")


def _from_vllm(name: str) -> ModuleType:
    """The packages round its kernels need a server, so empty ones stand in."""
    if "vllm_ascend" not in sys.modules:
        spec = PathFinder.find_spec("vllm_ascend")
        assert spec and spec.submodule_search_locations
        for part in ("", ".ops", ".ops.triton", ".ops.triton.fla"):
            package = sys.modules[f"vllm_ascend{part}"] = ModuleType(f"vllm_ascend{part}")
            package.__path__ = [spec.submodule_search_locations[0] + part.replace(".", "/")]
        sys.modules["vllm"] = ModuleType("vllm")
        sys.modules["vllm.triton_utils"] = SimpleNamespace(tl=tl, triton=triton, HAS_TRITON=True)  # type: ignore[assignment]
        import_module("vllm_ascend.ops.triton.triton_utils").init_device_properties_triton()
    return import_module(f"vllm_ascend.ops.triton.fla.{name}")


def vllm(kernel: str, length: int, heads: int, chunk: int) -> None:
    rows, packed = (1, SEQUENCES * length), {"cu_seqlens": torch.arange(SEQUENCES + 1, device="npu") * length}
    k, v, beta, g = bf16(*rows, KEY_HEADS, WIDTH), bf16(*rows, heads, WIDTH), bf16(*rows, heads), f32(*rows, heads)
    match kernel:
        case "cumsum":
            _from_vllm("cumsum").chunk_local_cumsum(g, chunk, **packed)
        case "kkt":
            _from_vllm("chunk_scaled_dot_kkt").chunk_scaled_dot_kkt_fwd(k, beta, g, chunk_size=chunk, **packed)
        case "solve_tril":
            _from_vllm("solve_tril").solve_tril(f32(*rows, heads, chunk), **packed)
        case "wy_fast":
            _from_vllm("wy_fast").recompute_w_u_fwd(k, v, beta, g, bf16(*rows, heads, chunk), **packed)
        case "chunk_h":
            scan = _from_vllm("chunk_delta_h").chunk_gated_delta_rule_fwd_h
            scan(k, torch.empty_like(v), v, g, chunk_size=chunk, **packed)
        case "chunk_o":
            states = bf16(1, rows[1] // chunk, heads, WIDTH, WIDTH)
            _from_vllm("chunk_o").chunk_fwd_o(torch.empty_like(k), k, v, states, g, chunk_size=chunk, **packed)


def vt(kernel: str, count: int = 0, slab: int = 0, tile: int = 2048, barrier: int = 0) -> None:
    own, rows = import_module("kernels"), (8192, tile)
    match kernel:
        case "stream_copy":
            own.copy_slab[(48,)](f32(48, slab), f32(48, slab), slab, tile)
        case "add":
            own.add[(count // tile,)](f32(count), f32(count), f32(count), count, tile)
        case "softmax":
            own.softmax[rows[:1]](f32(rows), f32(rows), tile, tile, tile, tile)
        case "layernorm" | "rmsnorm":
            bias = f32(tile) if kernel == "layernorm" else None
            own.normalise[rows[:1]](f32(rows), f32(rows), f32(tile), bias, tile, tile, 1e-5, tile)
        case "seeded_serial":
            own.copy_then_iterate[(count // tile,)](*(f32(count) for _ in range(4)), count, count, barrier, tile)


def study(kernel: str) -> None:
    own = import_module("kernels")
    match kernel:
        case "matmul":
            own.matmul[(20,)](*(f16(4096, 4096) for _ in range(3)), 512, 4096, 128, 256, 256)
        case "copy_through_hbm":
            own.copy_in_rounds[(40,)](f16(40, 96, 2**15), f16(40, 96, 2**15), 96, 96, 2**15)
        case "copy_in_l2":
            own.copy_in_rounds[(40,)](f16(40, 4, 2**15), f16(40, 4, 2**15), 64, 4, 2**15)
        case "add_chain":
            own.add_chain[(40,)](f16(40, 4096), f16(40, 4096), 6000, 4096)


def fla(kernel: str, rows: int, width: int = 1024) -> None:
    modules, like = import_module("fla.modules"), {"bias": True, "device": "npu", "dtype": torch.bfloat16}
    match kernel:
        case "layer_norm":
            modules.LayerNorm(width, **like)(bf16(rows, width))
        case "group_norm":
            modules.GroupNorm(4, width, **like)(bf16(rows, width))
        case _:
            getattr(import_module("fla.modules.activations"), kernel)(bf16(rows, width))


def liger(kernel: str, width: int = 4096, tokens: int = 2048) -> None:
    module = import_module(f"liger_kernel.ops.backends._ascend.ops.{kernel}")
    if kernel == "poly_norm":
        module.LigerPolyNormFunction.apply(bf16(tokens, width), bf16(3), bf16(1), 1e-6, True)
    else:
        inputs = [tensor.requires_grad_() for tensor in (bf16(8, 1, tokens, width), bf16(width), bf16(width))]
        out = module.LigerAttnResFunction.apply(*inputs, 1e-6)
        torch.autograd.grad(out, inputs, torch.empty_like(out))


def notes(kernel: str, width: int = 64, strided: int = 0) -> None:
    """Only the launches of the kernel that was timed are kept."""
    if kernel == "state_backward":
        tensors = {name: bf16(8, 2048, 32, width) for name in ("q", "k", "w", "do", "dv")}
        scan = import_module("fla.ops.common.chunk_delta_h").chunk_gated_delta_rule_bwd_dhu
        scan(**tensors, g=f32(8, 2048, 32), scale=width**-0.5)
    elif kernel == "dv_local":  # the kernel that works in sub-blocks, which 0.6.2 keeps for when no full tile fits
        ascend = import_module("fla.ops.common.backends.triton_ascend.chunk_o")
        q, k, do = (bf16(2, 2048, heads, width) for heads in (4, 4, 8))
        gate = (lambda g, HV: (g, False)) if strided else ascend._g_npu_arg
        with patch.multiple(ascend, _get_dv_full_tiles=lambda **_: None, _g_npu_arg=gate):
            import_module("fla.ops.common.chunk_o").chunk_bwd_dv_local(q=q, k=k, do=do, g=f32(2, 2048, 8), scale=0.125)
    else:
        inputs = [bf16(shape).requires_grad_() for shape in ((1, 8192, 4096), (4096, 4), (4096,))]
        out = import_module("fla.modules.causal_conv1d.ops").causal_conv1d(*inputs, activation="silu")[0]
        torch.autograd.grad(out, inputs, torch.empty_like(out))
    part = {"state_backward": "h_bwd", "conv_forward": "fwd", "conv_backward": "conv1d_bwd"}.get(kernel, "")
    launches = simulator.current().launches
    launches[:] = [launch for launch in launches if part in launch.kernel]


class Source(NamedTuple):
    call: Callable[..., Any]
    url: str
    method: str
    packages: tuple[str, ...] = ()
    backend: str = "1.1.0"
    later: bool = False  # timed with a release of triton-ascend after 3.2.0
    warm_l2: bool = False


SOURCES = {
    "vllm": Source(
        vllm,
        "https://github.com/huawei-csl/megagdn-pto/tree/3a59190/outputs/data",
        "events round the wrapper, with 0.3 to 1.8 ms of host time; L2 flushed",
        ("vllm-ascend==0.18.0",),
        backend="1.0.0",
    ),
    "vt": Source(
        vt,
        "https://github.com/shane-kshongmo/vTriton/tree/c54407b2",
        "the profiler; for stream_copy the host's clock, with about 140 us of host time; L2 not flushed",
        warm_l2=True,
    ),
    "study": Source(
        study,
        "https://github.com/JasonLee-03/tilelang-ascend/tree/a40016e4/examples/gqa/perf_tuning",
        "kernels in other languages; the matmul is the vendor's",
        warm_l2=True,
    ),
    "fla": Source(
        fla,
        "https://github.com/fla-org/flash-linear-attention/issues/942",
        "do_bench",
        ("fla-core==0.5.2", "einops"),
        later=True,
    ),
    "liger": Source(
        liger,
        "https://github.com/linkedin/Liger-Kernel, pull requests 1114 and 1210",
        "do_bench; attn_res was timed before changes that this release has",
        ("liger-kernel==0.8.7",),
    ),
    "notes": Source(
        notes,
        "https://github.com/fla-org/flash-linear-attention/tree/bc3b101d/.agents/skills/fla-ascend-performance",
        "earlier versions of these kernels, on a chip with the 910B2's number of cores",
        ("fla-core==0.6.2", "einops"),
        backend="1.2.0",
        later=True,
    ),
}
NOT_REPLAYED = {"vt.chunk_kda_bwd": "a long kernel that is not on PyPI"}
