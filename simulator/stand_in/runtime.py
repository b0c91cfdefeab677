"""`torch_npu`, for one device that has always finished its work. Its clocks show modelled time."""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import triton.testing

from ..launcher import Launch
from ..session import current
from .patching import Patches

HBM_BYTES = 64 * 2**30
ND = 2  # torch_npu's number for the plain format


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _milliseconds(launches: Sequence[Launch]) -> float:
    """Torch's own operators are not modelled, so a time without a launch is not a number."""
    return sum(launch.cycles / launch.chip.mhz for launch in launches) / 1000 if launches else math.nan


def time_once(call: Callable[[], Any]) -> float:
    launches, before = current().launches, len(current().launches)
    call()
    return _milliseconds(launches[before:])


def do_bench(
    fn: Callable[[], Any],
    warmup: Any = 0,
    rep: Any = 0,
    grad_to_none: Any = None,
    quantiles: Any = None,
    return_mode: str = "mean",
) -> float | list[float]:
    time = time_once(fn)
    if quantiles is not None:
        return [time] * len(quantiles) if len(quantiles) > 1 else time
    return [time] if return_mode == "all" else time


class Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self._after = 0

    def record(self, stream: Any = None) -> None:
        self._after = len(current().launches)

    def elapsed_time(self, end: "Event") -> float:
        return _milliseconds(current().launches[self._after : end._after])

    def query(self) -> bool:
        return True

    synchronize = wait = _nothing


class Stream:
    npu_stream = 0
    __init__ = synchronize = wait_event = wait_stream = _nothing


def _absent(name: str) -> Any:
    raise AttributeError(f"torch_npu.{name}: the simulator runs Triton kernels, and has none of torch_npu's operators")


def _seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def install(patches: Patches) -> None:
    chip, stream = current().chip, Stream()
    cores = {"cube_core_num": chip.cores, "vector_core_num": 2 * chip.cores}
    idle = (
        "set_device",
        "synchronize",
        "empty_cache",
        "init",
        "set_compile_mode",
        "set_stream",
        "reset_peak_memory_stats",
    )
    devices = {
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda *_: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "get_device_name": lambda *_: chip.name,
        "get_device_properties": lambda *_: SimpleNamespace(name=chip.name, total_memory=HBM_BYTES, **cores),
        "mem_get_info": lambda *_: (HBM_BYTES, HBM_BYTES),
        "is_current_stream_capturing": lambda: False,
        **dict.fromkeys(("device", "stream"), lambda _: nullcontext()),
        **dict.fromkeys(("current_stream", "default_stream"), lambda *_, **__: stream),
        **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
        **dict.fromkeys(idle, _nothing),
    }
    patches.module("torch_npu", __getattr__=_absent, get_npu_format=lambda _: ND)
    patches.set(torch, npu=patches.module("torch_npu.npu", Event=Event, Stream=Stream, **devices))
    patches.module("torch_npu.npu.utils", **devices)
    patches.module("torch_npu._inductor")
    patches.module("torch_npu.profiler", __getattr__=MagicMock().__getattr__)
    patches.set(triton.testing, do_bench=do_bench, do_bench_npu=lambda fn, *_, **__: time_once(fn))
    # Libraries ask CANN for the size of UB unless this names it.
    patches.enter_context(patch.dict(os.environ, ASCEND_UB_CAPACITY_BITS=str(8 * chip.capacity["ub"])))
