"""Makes Triton's autotuner behave as triton-ascend's. Each configuration runs once, on the modelled clock."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton
import triton.runtime.autotuner
from triton.runtime import Autotuner

from .. import front_end, source
from ..errors import CompileFailure, KernelWarning
from ..session import current
from .patching import Patches
from .runtime import do_bench

_SKIPPED = ("MLIRCompilationError", "CompileTimeAssertionFailure")
# The options that a configuration passes on. The driver drops any other without a word.
_TUNABLE = (
    *("enable_linearize", "multibuffer", "enable_hivm_auto_cv_balance", "sync_solver", "unit_flag"),
    *("limit_auto_multi_buffer_only_for_local_buffer", "limit_auto_multi_buffer_of_local_buffer"),
    *("set_workspace_multibuffer", "tile_mix_vector_loop", "tile_mix_cube_loop"),
)
_upstream_autotune, _upstream_init, _upstream_bench = triton.autotune, Autotuner.__init__, Autotuner._bench


class Config(triton.Config):
    def __init__(self, kwargs: dict[str, Any], *counts: int, **settings: Any) -> None:
        shared = ("num_warps", "num_stages", "num_ctas", "maxnreg", "pre_hook")
        super().__init__(kwargs, *counts, **{name: settings[name] for name in shared if name in settings})
        for name in _TUNABLE:
            setattr(self, name, settings.get(name))

    def all_kwargs(self) -> dict[str, Any]:
        own = {name: vars(self)[name] for name in _TUNABLE if vars(self).get(name) is not None}
        return {**super().all_kwargs(), **own}


def _init(tuner: Any, fn: Any, arg_names: Any, configs: Any, key: Sequence[str], *rest: Any, **settings: Any) -> None:
    """A key may name what is no parameter."""
    _upstream_init(tuner, fn, arg_names, configs, [name for name in key if name in arg_names], *rest, **settings)


def _bench(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> list[float]:
    """As on an NPU, what a try stores stays, unless `reset_to_zero` or `restore_value` names it."""
    run = current()
    launches, faults = len(run.launches), len(run.faults)
    tuner.do_bench = do_bench
    try:
        times: list[float] = _upstream_bench(tuner, *args, config=config, **kwargs)
    except CompileFailure as fault:
        if fault.raised_as not in _SKIPPED:
            raise
        times = [math.inf] * 3
    for refusal in run.faults[faults:]:
        problem = f"the autotuner skipped {config.kwargs}: {' '.join(refusal.problem.split())[:300]}"
        run.noted[problem] = KernelWarning(refusal.kernel, refusal.site, problem)
    del run.launches[launches:], run.faults[faults:]
    return times


def _derived(kernel: Any, key: Sequence[str], given: Mapping[str, Any]) -> list[Config]:
    run = current()
    tensors = {name: str(value.dtype).rpartition(".")[2] for name, value in given.items() if hasattr(value, "dtype")}
    numbers = {name: value if isinstance(value, int) else None for name, value in given.items() if name not in tensors}
    request = {"functions": source.pack(kernel).functions, "key": list(key), "tensors": tensors, "numbers": numbers}
    request |= {"chip": run.chip.name, "cores": run.chip.cores, "later": run.later}
    return [Config(kwargs) for kwargs in front_end.ask("tilings", request)["configs"]]


def autotune(
    configs: Sequence[Any],
    key: Sequence[str],
    hints: Mapping[str, Any] | None = None,
    *rest: Any,
    auto_profile_dir: Any = None,
    **settings: Any,
) -> Callable[[Any], Any]:
    def decorate(kernel: Any) -> Any:
        tuner = _upstream_autotune(configs, key, *rest, **settings)(kernel)
        run_tuned = tuner.run

        def run_with_derived_tiles(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(tuner.arg_names, args, strict=False)) | kwargs
            given = {name: value for name, value in given.items() if name in tuner.arg_names}
            tuner.configs = [*_derived(kernel, key, given), *configs] or [Config({})]
            return run_tuned(*args, **kwargs)

        if hints and hints.get("enable_ascend_autotune"):
            tuner.run = run_with_derived_tiles
        return tuner

    return decorate


def install(patches: Patches) -> None:
    for module in (triton, triton.runtime, triton.runtime.autotuner):
        patches.set(module, autotune=autotune, Config=Config)
    patches.set(Autotuner, __init__=_init, _bench=_bench, check_disk_cache=lambda _tuner, _key, _configs, tune: tune())
