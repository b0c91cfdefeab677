"""Spares the host its work on a call that it has seen before.

An operator's forward or backward derives its allocations and launches from the shapes, strides and numbers that it is
given. So they are recorded once, and later calls that agree in all of those only repeat them, on their own tensors. A
call in which torch does anything else, such as copying a strided input, is never repeated.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .arguments import MOST_REMEMBERED, Packing
from .device import Device, Start

RECORDED_AT = 3  # a recording costs about as much as one more call, which a shape that is seen twice would not repay
SMALL_BYTES = 2**22
_aten = torch.ops.aten
_ALLOCATIONS: dict[Any, Callable[..., torch.Tensor]] = {
    _aten.empty.memory_format: torch.empty,
    _aten.zeros.default: torch.zeros,
    _aten.full.default: torch.full,
}
_PLAIN_VALUES = frozenset((int, bool, float, type(None), torch.dtype))
_CALLS: dict[tuple, int | _Recording | None] = {}  # how often each was seen, or its recording, or None if it has none

Work = Callable[[Device, Any, Sequence[Any]], Sequence[Any]]


class _Step(NamedTuple):
    allocations: list[Callable[[], torch.Tensor]]
    start: Start | None  # after them
    by_address: bool  # or else it takes tensors
    arguments: list
    places: list[tuple[int, int, int]]  # those that are tensors: the position, the tensor's number and bytes into it
    spent: list[int]  # the tensors that nothing needs after it


class _Recording(NamedTuple):
    """Tensors are numbered: first those of the call, and then each as it is allocated."""

    steps: list[_Step]
    results: list[int | None]


def replayed(work: Work, device: Device, problem: tuple, inputs: Sequence[Any]) -> Sequence[Any]:
    """The results of `work(device, problem, inputs)`."""
    if not device.may_replay():
        return work(device, problem, inputs)
    tensors: list[Any] = []
    addresses: list[int] = []
    key = (work, device, _outline((*problem, *inputs), tensors, addresses))
    known = _CALLS.get(key, 1)
    if type(known) is _Recording:
        for allocations, start, by_address, template, places, spent in known.steps:
            for allocate in allocations:
                tensors.append(allocate())
                addresses.append(tensors[-1].data_ptr())
            if start:
                arguments = template.copy()
                for position, number, offset in places:
                    arguments[position] = addresses[number] + offset if by_address else tensors[number]
                start(arguments)
            for number in spent:
                tensors[number] = None
        return [None if number is None else tensors[number] for number in known.results]
    if known == RECORDED_AT:
        with _Recorder(device, tensors) as recorder:
            results = work(recorder.device, problem, inputs)
        _CALLS[key] = recorder.finished(results)
        return results
    if len(_CALLS) >= MOST_REMEMBERED:
        _CALLS.clear()
    if isinstance(known, int):
        _CALLS[key] = known + 1
    return work(device, problem, inputs)


def _outline(values: Sequence[Any], tensors: list[torch.Tensor], addresses: list[int]) -> tuple:
    """All that launches depend on. Triton compiles a kernel anew for a tensor that is not aligned."""
    outline = []
    for value in values:
        if (kind := type(value)) in _PLAIN_VALUES:
            outline.append(value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
            addresses.append(address := value.data_ptr())
            outline.append((value.shape, value.stride(), value.dtype, address & 15))
        else:
            outline.append(_outline(value, tensors, addresses) if kind is list or kind is Packing else value)
    return tuple(outline)


def _start_of(tensor: torch.Tensor) -> tuple:
    """The same for a view that a kernel cannot tell from it. It keeps no memory alive."""
    return StorageWeakRef(tensor.untyped_storage()), tensor.storage_offset(), tensor.dtype


class _Recorder(TorchDispatchMode):
    def __init__(self, device: Device, tensors: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.real, self.device, self.given = device, copy.copy(device), len(tensors)
        self.device.start = self._start  # type: ignore[method-assign]
        self.numbers = {_start_of(tensor): number for number, tensor in enumerate(tensors)}
        self.whole = len(self.numbers) == len(tensors)  # of two that are the same now, a launch could mean either
        self.allocations: list[partial] = []
        self.steps: list[tuple[int, _Step]] = []  # each after so many allocations

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or the first recording would import it, which takes seconds."""
        return False

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in _ALLOCATIONS:
            self.numbers[_start_of(result)] = self.given + len(self.allocations)
            self.allocations.append(partial(_ALLOCATIONS[function], *args, dtype=result.dtype, device=result.device))
        elif function is _aten.fill_.Scalar and self._is_allocation(result):
            self._add(lambda given: given[0].fill_(given[1]), False, args)
        elif function is not _aten.resize_.default and not _only_views(function, args, result):
            self.whole = False
        return result

    def _number(self, tensor: torch.Tensor) -> int:
        number = self.numbers.get(_start_of(tensor), -1)
        self.whole &= number >= 0
        return number

    def _start(self, kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        with _disable_current_modes():  # on an NPU, a launch calls on torch itself, and will each time
            start = self.real.restart(self.real.start(kernel, grid, args, kwargs), kernel, grid, len(args), kwargs)
        self._add(start, self.real.takes_addresses, args)

    def _add(self, start: Start | None, by_address: bool, args: Sequence[Any]) -> None:
        places = [(position, self._number(each), 0) for position, each in enumerate(args) if torch.is_tensor(each)]
        arguments = [None if torch.is_tensor(each) else each for each in args]
        self.steps.append((len(self.allocations), _Step([], start, by_address, arguments, places, [])))

    def _is_allocation(self, tensor: torch.Tensor) -> bool:
        """All of one, in any shape."""
        at = self.numbers.get(_start_of(tensor), -1) - self.given
        return at >= 0 and tensor.is_contiguous() and tensor.numel() == math.prod(self.allocations[at].args[0])

    def finished(self, results: Sequence[torch.Tensor | None]) -> _Recording | None:
        if not (self.whole and all(each is None or self._is_allocation(each) for each in results)):
            return None
        shapes = {self._number(each): each.shape for each in results if each is not None}
        self._add(None, False, ())
        offsets, total = self._scratch(shapes)
        homes = {number: (number, 0) for number in range(self.given)}
        homes |= {number: (self.given, offset) for number, offset in offsets.items()}
        pending = [partial(torch.empty, (total,), dtype=torch.uint8, device=self.real.place)] * bool(offsets)
        count, done, last = self.given + len(pending), 0, dict[int, _Step]()
        for end, step in self.steps:
            for number, made in enumerate(self.allocations[done:end], self.given + done):
                if number not in offsets:
                    pending.append(
                        partial(made.func, shapes.get(number, made.args[0]), *made.args[1:], **made.keywords)
                    )
                    homes[number], count = (count, 0), count + 1
            step.allocations.extend(pending)
            last |= {homes[number][0]: step for _, number, _ in step.places if number >= self.given}
            step.places[:] = [(position, *homes[number]) for position, number, _ in step.places]
            pending, done = [], end
        numbers = [None if each is None else homes[self._number(each)][0] for each in results]
        for number in last.keys() - numbers:
            last[number].spent.append(number)
        return _Recording([step for _, step in self.steps if step.start or step.allocations], numbers)

    def _scratch(self, returned: Container[int]) -> tuple[dict[int, int], int]:
        """Where the small tensors that only pass between launches lie in one allocation, and its bytes."""
        whole = {number for _, step in self.steps if not step.by_address for _, number, _ in step.places}
        offsets, total = {}, 0
        for number, made in enumerate(self.allocations, self.given):
            size = math.prod(made.args[0]) * made.keywords["dtype"].itemsize
            if made.func is torch.empty and number not in returned and number not in whole and 0 < size <= SMALL_BYTES:
                offsets[number], total = total, total + size + -size % 512
        return offsets, total


def _only_views(function: Any, args: Sequence[Any], result: Any) -> bool:
    """Some of torch's views, such as `reshape`, copy where they must."""
    return function.is_view and torch.is_tensor(result) and _start_of(result)[0] == _start_of(args[0])[0]
