"""Times operators: modelled on the virtual Ascend chip, or measured on a GPU or NPU beside their peers."""

import math
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from itertools import product
from typing import Any

import torch
import triton.testing

from ... import simulator
from ...simulator.launcher import Launch
from ..errors import Report
from ..graph import Operator
from .cases import Case, Inputs, forward_backward, leaves, make_cotangents
from .subject import Subject

SAMPLE = 6
PROFILED_CALLS = 10
HOST_CALLS = 50
COPIED_BYTES = 2**30
MAX_ERROR = 300  # letters of a peer's error


def _bytes(values: Iterable[Any]) -> int:
    """What it takes to move each tensor once."""
    return sum(_bytes(each) if isinstance(each, list) else getattr(each, "nbytes", 0) for each in values)


def _least_bytes(operator: Operator, inputs: Inputs, cotangents: Sequence[Any], results: Inputs) -> dict[str, int]:
    """All of a tensor that is updated in place counts twice, so give a pool no more slots than the call uses."""
    written = [*operator.results, *(param.name for param in operator.updated)]
    return {
        "forward": _bytes([*inputs.values(), *(results[name] for name in written if name in results)]),
        "backward": _bytes([*inputs.values(), *cotangents, *leaves(operator, inputs).values()]),
    }


def sample_for(operator: Operator) -> int:
    """Where windows make tasks uneven, one program runs all of its own."""
    uneven = any(call.kernel.windows and not call.kernel.spare_axes for call in operator.calls("ascend"))
    return sys.maxsize if uneven else SAMPLE


def model(subject: Subject, operator: Operator, case: Case, chip: str, backend: str) -> dict[str, Any]:
    inputs, cotangents = subject.inputs(operator, case, "cpu"), make_cotangents(operator, case, "cpu")
    with simulator.simulate(chip, backend, sample=sample_for(operator)) as run:
        counts = []  # of the forward's launches, once it has run

        def counted(*args: Any, **kwargs: Any) -> Any:
            returned = subject.operator(operator)(*args, **kwargs)
            counts.append(len(run.launches))
            return returned

        tensors = forward_backward(operator, counted, inputs, cotangents)
    least = _least_bytes(operator, inputs, cotangents, tensors)
    first = operator.types[operator.results[0]] if operator.results else operator.updated[0]
    tokens = math.prod(axis.size(case.extents) for axis in first.axes if axis.dynamic)

    def summary(launches: Sequence[Launch], least_bytes: int) -> dict[str, Any]:
        cycles = sum(launch.cycles for launch in launches)
        rings = [sum(size for name, size in launch.arguments.items() if name.endswith("_ring")) for launch in launches]
        return {
            "cycles": cycles,
            "ms": round(cycles / run.chip.mhz / 1000, 3),
            "floor_ms": round(least_bytes / run.chip.chip_hbm_rate / run.chip.cores / run.chip.mhz / 1000, 4),
            "cycles_per_token": round(cycles * run.chip.cores / tokens),
            "gm_bytes_per_token": round(sum(launch.gm_bytes for launch in launches) / tokens),
            "least_bytes_per_token": round(least_bytes / tokens),
            "least_cycles_per_token": round(least_bytes / run.chip.chip_hbm_rate / tokens),
            "buffer_bytes": max(rings),
            "kernels": [
                {"name": launch.kernel, "cycles": launch.cycles, "on_chip": launch.on_chip, "pipes": launch.pipes}
                for launch in launches
            ],
        }

    passes = {"forward": run.launches[: counts[0]], "backward": run.launches[counts[0] :]}
    facts = {"kind": "modelled", "device": run.chip.name, "backend": backend}
    return facts | {name: summary(launches, least[name]) for name, launches in passes.items() if launches}


def measure(subject: Subject, operator: Operator, case: Case, device: str, report: Report) -> dict[str, Any]:
    """A peer that is not installed, or refuses the call, is listed with its error."""
    runtime, inputs = getattr(torch, device), subject.inputs(operator, case, device)
    cotangents = make_cotangents(operator, case, device)
    contenders = {"ours": subject.operator(operator), **subject.peers(operator, device)}
    both = cotangents and not subject.forward_only(operator)
    passes = {"forward": [], **({"forward_backward": cotangents} if both else {})}
    times: dict[str, dict[str, dict[str, Any]]] = {name: {each: {} for each in contenders} for name in passes}
    for method in (_wall_time, _host_time, *[device_time] * (device == "cuda")):
        for name, contender in product(passes, contenders):
            if "error" in (figures := times[name][contender]):
                continue
            report(f"{operator.name}: {name}, {contender}")
            # A model pays for the hand-over to autograd's thread once for its whole graph, not for each operator.
            with torch.set_grad_enabled(bool(passes[name])), torch.autograd.set_multithreading_enabled(False):
                call = partial(forward_backward, operator, contenders[contender], inputs, passes[name])
                try:
                    figures |= method(call, runtime)
                except Exception as error:
                    if contender == "ours":
                        raise
                    times[name][contender] = {"error": f"{type(error).__name__}: {error}"[:MAX_ERROR]}
    with torch.no_grad():
        least = _least_bytes(operator, inputs, cotangents, forward_backward(operator, contenders["ours"], inputs, []))
    least["forward_backward"] = least["forward"] + least["backward"]
    result: dict[str, Any] = {"kind": "measured", "device": runtime.get_device_name()}
    result |= {"torch": torch.__version__, "triton": triton.__version__, "copy_rate": _copy_rate(device)}
    for name, peers in times.items():
        ours = peers.pop("ours") | {"floor_ms": round(1000 * least[name] / result["copy_rate"], 4)}
        fastest = min((peer["ms"] for peer in peers.values() if "ms" in peer), default=None)
        result[name] = {**ours, "peers": peers, "speedup": fastest and round(fastest / ours["ms"], 2)}
    torch.compiler.reset()  # or later shapes run into the limit on recompiles, and the peer falls back to eager
    return result


@cache
def _copy_rate(device: str) -> int:
    """Bytes read and written in a second, by a copy far larger than any cache."""
    source, target = torch.empty((2, COPIED_BYTES // 4), device=device)
    return round(2000 * COPIED_BYTES / triton.testing.do_bench(partial(target.copy_, source), return_mode="median"))


def _wall_time(call: Callable[[], Any], runtime: Any) -> dict[str, float]:
    """The median from start to end, gaps between launches included."""
    call()
    runtime.reset_peak_memory_stats()
    before = runtime.memory_allocated()
    call()
    peak = runtime.max_memory_allocated() - before
    return {
        "ms": round(triton.testing.do_bench(call, warmup=100, rep=400, return_mode="median"), 4),
        "peak_bytes": peak,
    }


def _host_time(call: Callable[[], Any], runtime: Any) -> dict[str, float]:
    """The median until a call returns, with the device idle at its start and not awaited at its end."""
    times = []
    for _ in range(HOST_CALLS):
        runtime.synchronize()
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return {"host_ms": round(1000 * statistics.median(times), 3)}


def device_time(call: Callable[[], Any], runtime: Any) -> dict[str, float]:
    """The sum of the kernels, on CUDA."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        for _ in range(PROFILED_CALLS):
            call()
        runtime.synchronize()
    on_device = sum(event.self_device_time_total for event in profile.key_averages()) / PROFILED_CALLS / 1000
    return {"device_ms": round(on_device, 4)}
