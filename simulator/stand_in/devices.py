"""Gives torch the device "npu". Its tensors lie on the CPU too, and a mark on the storage tells the host's from them.

A tensor whose origin is not seen, such as a gradient that autograd makes, counts as the NPU's.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .. import tensors
from ..session import current
from .patching import Patches

_UNINITIALISED = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)
_NAME_A_DEVICE = (torch.device, torch.Tensor.to, torch._C._nn._parse_to)
_npu_is_default = [False]  # what `set_default_device` chose, and then an entry for each `with torch.device(...)`


class _Npu(str):
    """What `tensor.device` gives. It is a string because torch accepts one wherever it accepts a device."""

    type, index = "npu", 0  # type: ignore[assignment]
    __class__ = torch.device  # type: ignore[assignment]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return _names_npu(other)

    def __ne__(self, other: object) -> bool:
        return not _names_npu(other)

    def __reduce__(self) -> Any:
        return _Npu, ("npu:0",)

    def __enter__(self) -> "_Npu":
        _npu_is_default.append(True)
        return self

    def __exit__(self, *_: Any) -> None:
        _npu_is_default.pop()


NPU = _Npu("npu:0")


def _names_npu(value: Any) -> bool:
    return isinstance(value, str) and value.partition(":")[0] == "npu"


def _as_cpu(value: Any) -> Any:
    return "cpu" if _names_npu(value) else value


def _with_cpu(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(*map(_as_cpu, args), **{key: _as_cpu(kwargs[key]) for key in kwargs})


def _tensors_in(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and value and isinstance(value[0], torch.Tensor):
            yield from _tensors_in(value)


def _moved(tensor: torch.Tensor, to_host: bool) -> torch.Tensor:
    if tensors.is_on_host(tensor) != to_host:
        tensor = tensor.clone()
        tensors.mark_on_host(tensor, to_host)
    return tensor


class _Placing(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        given = list(_tensors_in((*args, *kwargs.values())))
        to_host = all(map(tensors.is_on_host, given)) if given else not _npu_is_default[-1]
        named = kwargs.get("device")
        if function in _NAME_A_DEVICE and named is None and len(args) > (at := int(function is torch.Tensor.to)):
            if isinstance(args[at], str | int | torch.device):
                named, args[at] = args[at], "cpu" if type(args[at]) is int else args[at]
            elif at and isinstance(args[at], torch.Tensor):
                to_host = tensors.is_on_host(args[at])
        if named is not None:
            to_host = not _names_npu(named) and type(named) is not int
        if type(kwargs.get("device")) is int:
            kwargs["device"] = "cpu"
        result = _with_cpu(function)(*args, **kwargs)
        if function is torch._C._nn._parse_to and named is not None and not to_host:
            return NPU, *result[1:]
        if isinstance(result, torch.device):
            return NPU if result.type == "cpu" and not to_host else result
        if getattr(function, "__self__", None) is torch._C.TensorBase.is_cpu:
            return result and to_host
        to_host = to_host or function is torch.Tensor.cpu
        for made in _tensors_in([result]):
            if not tensors.shares_storage(made, given):
                tensors.mark_on_host(made, to_host)
            elif function in (torch.Tensor.to, torch.Tensor.cpu, torch.as_tensor):
                return _moved(made, to_host)
        if function in _UNINITIALISED and not to_host and current().computes:
            tensors.poison(result)
        return result


def install(patches: Patches) -> None:
    run_backward, from_numpy = torch.autograd._engine_run_backward, torch.from_numpy  # type: ignore[attr-defined]

    def backward_on_npu(*args: Any, **kwargs: Any) -> Any:
        with _Placing():  # torch suspends a mode inside each call that it sees, and `backward` is one
            return run_backward(*args, **kwargs)

    def on_host(array: Any) -> torch.Tensor:
        tensors.mark_on_host(tensor := from_numpy(array))
        return tensor

    def set_default_device(device: Any) -> None:
        _npu_is_default[0] = _names_npu(device) or type(device) is int
        set_default(None if _npu_is_default[0] else device)

    set_default, get_default = torch.set_default_device, torch.get_default_device
    patches.callback(_npu_is_default.__setitem__, 0, _npu_is_default[0])
    patches.set(
        torch,
        set_default_device=set_default_device,
        get_default_device=lambda: NPU if _npu_is_default[-1] else get_default(),
    )
    is_npu = property(lambda tensor: not tensors.is_on_host(tensor))
    patches.set(torch.Tensor, npu=lambda tensor, *_, **__: tensor.to("npu"), is_npu=is_npu)
    patches.set(torch.nn.Module, npu=lambda module, *_, **__: module.to("npu"))
    patches.set(torch.autograd, _engine_run_backward=backward_on_npu)
    patches.set(torch.autocast, __init__=_with_cpu(torch.autocast.__init__))
    patches.set(torch, from_numpy=on_host)
    for name in ("get_autocast_dtype", "is_autocast_enabled"):
        patches.set(torch, **{name: _with_cpu(getattr(torch, name))})
    patches.enter_context(_Placing())
