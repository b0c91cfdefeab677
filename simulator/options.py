"""The launch options and environment variables of triton-ascend's driver, in release 3.2.0 and after it."""

import os
from collections.abc import Collection, Mapping
from typing import Any

# Each with the back end's flag.
_BACK_END = {
    "multibuffer": "enable-auto-multi-buffer",
    "enable_auto_bind_sub_block": "enable-auto-bind-sub-block",
    "disable_auto_inject_block_sync": "disable-auto-inject-block-sync",
    "enable_hivm_auto_cv_balance": "enable-hivm-auto-cv-balance",
    "sync_solver": "enable-hivm-graph-sync-solver",
    "unit_flag": "enable-hivm-unit-flag-sync",
    "inject_barrier_all": "enable-hivm-inject-barrier-all-sync",
    "inject_block_all": "enable-hivm-inject-block-all-sync",
    "limit_auto_multi_buffer_only_for_local_buffer": "limit-auto-multi-buffer-only-for-local-buffer",
    "limit_auto_multi_buffer_of_local_buffer": "limit-auto-multi-buffer-of-local-buffer",
    "set_workspace_multibuffer": "set-workspace-multibuffer",
    "tile_mix_vector_loop": "tile-mix-vector-loop",
    "tile_mix_cube_loop": "tile-mix-cube-loop",
}
_LATER_BACK_END = {
    name: name.replace("_", "-")
    for name in (
        *("enable_ubuf_saving", "enable_drop_unit_dims", "enable_flatten", "enable_auto_vectorize_v2"),
        "disable_size_align_for_cast",
    )
}
FRONT_END = (
    *("debug", "sanitize_overflow", "allowed_dot_input_precisions", "max_num_imprecise_acc_default", "compile_mode"),
    *("enable_linearize", "enable_select_analysis", "enable_nd2nz_on_vector", "force_simt_template"),
)
_FOR_A5 = {"compile_on_910_95": True, "force_simt_only": True, "compile_mode": "simt_only"}
# The driver takes these, and on A2 and A3 they change nothing that the simulator sees.
_IDLE = (
    *("allow_fp8e4nv", "cluster_dims", "enable_fp_fusion", "enable_persistent", "enable_warp_specialization"),
    *("extern_libs", "kernel_name", "llvm_version", "num_buffers_warp_spec", "num_consumer_groups", "num_ctas"),
    *("num_stages", "num_warps", "optimize_epilogue", "parallel_mode", "reg_dec_producer", "reg_inc_consumer"),
    *("stream", "warp_size"),
)
_LATER_IDLE = (
    *("add_auto_scheduling", "arch", "auto_blockify_size", "auto_tile_and_bind_subblock", "bisheng_options"),
    *("auto_vectorize_v2_max_fused_ops_num", "default_dot_input_precision", "deprecated_fp8_dtypes", "disable_fma"),
    *("disable_tightly_coupled_buffer_reuse", "enable_bishengir_simt_optimization", "enable_cce_vf_auto_sync"),
    *("enable_cce_vf_remove_membar", "enable_mask_fallback_conversion", "enable_mixed_cv", "enable_sync_block_lock"),
    *("enable_simt_reorder_instruction", "enable_vf_fusion", "hfusion_enable_multiple_consumer_fusion", "mix_mode"),
    *("optimize_dynamic_offset", "prevec_max_fused_ops_num", "shared_mem_dynamic_size", "simt_stack_limit"),
    *("supported_fp8_dtypes", "use_bytecode", "vf_merge_level"),
)
FLAGS = _BACK_END | _LATER_BACK_END
FRONT_END_VARIABLES = ("TRITON_ALLOW_NON_CONSTEXPR_GLOBALS", "TRITON_F32_DEFAULT")


def accepted(later: bool) -> Collection[str]:
    return {*_BACK_END, *FRONT_END, *_FOR_A5, *_IDLE, *([*_LATER_BACK_END, *_LATER_IDLE] if later else ())}


def effective(kernel: str, given: Mapping[str, Any], later: bool) -> dict[str, Any]:
    """The options that can change the program. Like the driver, this raises `KeyError` for one that is unknown."""
    if unknown := given.keys() - accepted(later):
        release = " of triton-ascend 3.2.0" * (min(unknown) in accepted(later=True))
        raise KeyError(f"{kernel}: {min(unknown)!r} is neither a parameter nor a compile option{release}")
    for name, value in _FOR_A5.items():
        if given.get(name) == value:
            raise ValueError(f"{name}: {value!r} is for Ascend 950, and the simulator has A2 and A3 only")
    options = {name: value for name, value in given.items() if name in (*FLAGS, *FRONT_END) and value is not None}
    return options | ({"debug": True} if os.environ.get("TRITON_DEBUG") == "1" else {})


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true")
