"""A generated family, imported, with its reference and peers."""

import copy
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch

from ...simulator import Fault, OnChipOverflow
from ..errors import CubeloomError, raised_at, suggest
from ..evaluator import Evaluated, evaluate
from ..graph import BYTES, Kernel, Operator, Variant
from ..project import Source, read_source
from ..schedule.overflow import blame
from .cases import (
    Case,
    Inputs,
    Prepare,
    alike,
    forward_backward,
    make_cotangents,
    make_inputs,
    odd_shape,
    operator_inputs,
)
from .hard import HARDSHIPS


def import_path(path: Path) -> ModuleType:
    """Import a file, or a package by its `__init__.py`, under a name that its place decides."""
    name = "m" + hashlib.sha256(os.fsencode(path.resolve())).hexdigest()[:12]
    if name not in sys.modules:
        if not path.exists():
            raise CubeloomError(f"{path} is missing")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


class _Reached(Exception):
    """Ends an operator's call at the kernel whose arguments are wanted."""


class Subject:
    def __init__(self, source: Source, package: Path) -> None:
        self.source, self.family = source, source.family
        self.package = import_path(package / "__init__.py")
        # Preparing full-size arguments takes longer than a trial, so those of the last case are kept.
        self._drawn: dict[Operator, tuple[Inputs, list[torch.Tensor]]] = {}
        self._drawn_for: tuple[Case, str] | None = None

    @cache  # noqa: B019 (a subject lives as long as its process)
    def module(self, name: str) -> Any:
        return importlib.import_module(f"{self.package.__name__}.{name}")

    def operator(self, operator: Operator) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(self.package, operator.name)
        return function

    def has_reference(self, operator: Operator) -> bool:
        return operator.name in self._hints()

    def reference(self, operator: Operator) -> Callable[..., Any]:
        """That of `reference.py`. Without one, the spec's forward is evaluated, and autograd differentiates it."""
        source = (
            self._hints() if self.has_reference(operator) else {operator.name: getattr(self._evaluated, operator.name)}
        )
        function: Callable[..., Any] = source[operator.name]
        return function

    @cached_property
    def _evaluated(self) -> Evaluated:
        return evaluate(self.source.folder, autograd=True)

    def _hints(self) -> dict[str, Any]:
        path = self.source.folder / "reference.py"
        return vars(import_path(path)) if path.exists() else {}

    def shapes(self) -> list[dict[str, int]]:
        """Those that the reference lists for `check`. Without a reference, one that crosses blocks."""
        where = self.source.folder / "reference.py"
        cases = self._hints().get("CASES", [] if where.exists() else [odd_shape(self.family)])
        known = [axis.extent for axis in self.family.axes]
        if not isinstance(cases, list | tuple) or not all(isinstance(case, dict) for case in cases):
            raise CubeloomError(f'{where}: CASES is a list of shapes, as in [{{"{known[0]}": 3}}]')
        for name, size in (pair for case in cases for pair in case.items()):
            if name not in known or type(size) is not int:
                raise CubeloomError(f"{where}: CASES has {name!r}: {size!r}; give whole numbers for {', '.join(known)}")
        return list(cases)

    def _guarded(self, hint: str, function: Callable[..., Inputs]) -> Callable[..., Inputs]:
        def guarded(*arguments: Any) -> Inputs:
            try:
                if isinstance(call := function(*arguments), dict):
                    return call
                raise TypeError(f"it must return the arguments as a dict, not {type(call).__name__}")
            except Exception as error:  # the author's own code
                where = raised_at(error, self.source.folder / "reference.py")
                raise CubeloomError(f"{where}: {hint} raised {type(error).__name__}: {error}") from None

        return guarded

    def spread(self) -> dict[str, float] | None:
        return self._hints().get("SPREAD")

    def preparation(self, operator: Operator) -> Prepare | None:
        prepare = self._hints().get("PREPARE", {}).get(operator.name)
        return self._guarded("PREPARE", prepare) if prepare else None

    def hardships(self, operator: Operator) -> dict[str, Callable[[Inputs], Inputs] | None]:
        """The reference's own kinds of hard inputs. None turns one of the usual kinds off."""
        table, where = self._hints().get("HARD", {}), self.source.folder / "reference.py"
        if not isinstance(table, dict) or not all(isinstance(kinds, dict) for kinds in table.values()):
            raise CubeloomError(f'{where}: HARD is written as {{"{operator.name}": {{"a label": function}}}}')
        known = [each.name for each in self.family.operators]
        for name, kinds in table.items():
            if name not in known:
                raise CubeloomError(f"{where}: HARD has the unknown operator `{name}`{suggest(str(name), known)}")
            for kind, change in kinds.items():
                if not (callable(change) or (change is None and kind in HARDSHIPS)):
                    usual = ", ".join(map(repr, HARDSHIPS))
                    raise CubeloomError(f"{where}: HARD needs a function for {kind!r}; None is only for {usual}")
        return {kind: change and self._guarded("HARD", change) for kind, change in table.get(operator.name, {}).items()}

    def inputs(self, operator: Operator, case: Case, device: str, checking: bool = False) -> Inputs:
        """Random arguments, made like those of real use where the reference says how."""
        case = alike(self.family, case)
        return operator_inputs(operator, case, device, checking, self.spread(), self.preparation(operator))

    def _peers(self, table: str) -> Any:
        path = self.source.folder / "peers.py"
        return getattr(import_path(path), table, {}) if path.exists() else {}

    def peers(self, operator: Operator, device: str = "cuda") -> dict[str, Callable[..., Any]]:
        return dict(self._peers("NPU_PEERS" if device == "npu" else "PEERS").get(operator.name, {}))

    def forward_only(self, operator: Operator) -> bool:
        """Whether its peers have no backward."""
        return operator.name in self._peers("FORWARD_ONLY")

    def _rule(self, kernel: Kernel, target: str) -> Any:
        return getattr(self.module(f"{self.family.name}.sizes"), f"{kernel.name}_{target}")

    def rule_sizes(self, kernel: Kernel, target: str, variant: Variant, capacity: int) -> dict[str, int]:
        itemsize = BYTES[self.family.working_type.choices[0]]
        return dict(self._rule(kernel, target)(*self.family.tuning_key(kernel, variant), itemsize, capacity))

    def use_sizes(
        self, kernel: Kernel, target: str, variant: Variant, sizes: Mapping[str, int], cores: int = 2
    ) -> None:
        """Make this process treat sizes as the variant's tuned ones."""
        order = self.rule_sizes(kernel, target, variant, 2)
        module, rule = self.module(f"{self.family.name}.sizes"), self._rule(kernel, target)
        tuned = (module.FOR_ONE_CORE if cores == 1 and rule in module.FOR_ONE_CORE else module.TUNED)[rule]
        tuned[self.family.tuning_key(kernel, variant)] = tuple(sizes[name] for name in order)

    def explained(self, fault: Fault, case: Case, vector_cores: int = 2) -> str:
        """A fault as text. An overflow is traced back to the spec."""
        plan = next((plan for plan in self.source.plans_for("ascend") if plan.kernel.name == fault.kernel), None)
        if not (plan and isinstance(fault, OnChipOverflow) and fault.problem.startswith(("UB", "L1", "L0C"))):
            return str(fault)
        types = {dtype.name: case.torch_type(dtype) for dtype in self.family.dtypes}
        problem = self.module(f"{self.family.name}.launch").Problem(**types)
        device = self.module("device").Ascend(torch.device("cpu"), 1, vector_cores)
        extents = (case.extents[name] for name in self.family.static_extents(plan.kernel))
        sizes = self.module(f"{self.family.name}.sizes").sizes(
            self._rule(plan.kernel, "ascend"), problem, device, *extents
        )
        itemsize = BYTES[case.choice(self.family.working_type)]
        knobs = {knob.name: getattr(sizes, knob.name) for knob in plan.knobs}
        return str(blame(plan, knobs, itemsize, vector_cores, fault.problem))

    def device(self, place: str, **changes: Any) -> Any:
        vars(device := copy.copy(self.module("device").device_of(torch.empty(0, device=place)))).update(changes)
        return device

    @contextmanager
    def with_device(self, **changes: Any) -> Iterator[None]:
        """Make the operators plan for a device that differs from the real one, as in `cores=2`."""
        module = self.module(self.family.name)
        real = module.device_of

        def changed(tensor: torch.Tensor) -> Any:
            vars(device := copy.copy(real(tensor))).update(changes, replays=False)
            return device

        with patch.object(module, "device_of", changed):
            yield

    def launcher(self, kernel: Kernel, case: Case, device: Any, steady: bool = False) -> Callable[[], Any]:
        """A function that launches one kernel on random inputs.

        With `steady`, every task has the windows and lists of the last one, so that a few tasks stand for all.
        """
        launch, case = self.module(f"{self.family.name}.launch"), alike(self.family, case)
        if (kernel.windows or kernel.cut and not case.everything) and (found := self._intercept(kernel, case, device)):
            problem, *arguments = found
            for param, tensor in zip(kernel.inputs, arguments, strict=True):
                walked = steady and kernel.joint and param.axes[:2] == (kernel.tasks[0].axis, kernel.joint.axis)
                if walked and tensor is not None and not tensor.is_floating_point():
                    tensor.copy_(tensor[:, -1:].clone())
        else:
            case = replace(case, everything=True) if kernel.chain else case  # or it could have no link to read
            packing = self.module("ragged").Packing
            fields = {f"{a.extent}_packing": packing(a.ragged.size(case.extents)) for a in self.family.axes if a.ragged}
            fields |= {dtype.name: case.torch_type(dtype) for dtype in self.family.dtypes}
            fields |= {axis.extent: axis.size(case.extents) for axis in self.family.axes if axis.cut}
            problem = launch.Problem(**case.extents, **fields)
            arguments = list(make_inputs(kernel, kernel.inputs, case, device.place.type).values())
        return lambda: getattr(launch, kernel.name)(device, problem, *arguments)

    def run_only(self, kernel: Kernel, operator: Operator, case: Case) -> None:
        """An operator on the virtual chip, forward and backward, without its other kernels."""
        device, module = self.device("cpu"), self.module(self.family.name)
        partial = copy.copy(device)
        partial.atomic_share = device.atomic_share
        partial.start = lambda function, *how: (
            device.start(function, *how) if function.__name__ == kernel.name else None
        )
        arguments = self.inputs(operator, case, "cpu"), make_cotangents(operator, case, "cpu")
        with patch.object(module, "device_of", lambda _: partial):
            forward_backward(operator, self.operator(operator), *arguments)

    def _intercept(self, kernel: Kernel, case: Case, device: Any) -> tuple[Any, ...] | None:
        """The problem and inputs that an operator gives a kernel. Only integer kernels run before it."""
        operator = next(op for op in self.family.operators for call in op.calls(device.target) if call.kernel is kernel)
        place, idle = device.place.type, copy.copy(device)

        def start(function: Any, grid: Any, args: Any, kwargs: Any) -> None:
            if not any(torch.is_tensor(each) and each.is_floating_point() for each in args):
                device.start(function, grid, args, kwargs)

        def stop(_: Any, *arguments: Any, **__: Any) -> None:
            raise _Reached(*arguments)

        idle.start, idle.atomic_share = start, 1.0
        module, launch = self.module(self.family.name), self.module(f"{self.family.name}.launch")
        if self._drawn_for != (case, place):
            self._drawn_for, self._drawn = (case, place), {}
        if operator not in self._drawn:
            self._drawn[operator] = self.inputs(operator, case, place), make_cotangents(operator, case, place)
        inputs, cotangents = self._drawn[operator]
        with patch.object(module, "device_of", lambda _: idle), patch.object(launch, kernel.name, stop):
            try:
                with torch.autograd.set_multithreading_enabled(False):
                    forward_backward(operator, self.operator(operator), inputs, cotangents)
            except _Reached as reached:
                return reached.args
        return None


def load_subject(folder: Path, package: Path) -> Subject:
    return _load(folder, package, Path.cwd())


@cache
def _load(folder: Path, package: Path, relative_to: Path) -> Subject:
    return Subject(read_source(folder), package)
