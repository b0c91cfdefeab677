"""The object that `cubeloom.evaluate` returns."""

import importlib.util
import os
import sys
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch

from ...templates import runtime
from ..errors import CubeloomError, suggest
from ..graph import DType, Family, Value
from ..parse import read_api, read_family
from ..schedule.plan import Plan
from ..schedule.units import build_units
from ..targets import find_target
from .operators import EvaluatedOperator, Settings
from .watching import Intermediate, Watcher


class Evaluated:
    """A family's operators as attributes, and after a call, the intermediates that were watched as items."""

    def __init__(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings, family = folder, settings, settings.family
        self._operators = {name: each for each in family.operators + family.internal for name in each.names}
        self._api_names = list(api.names) if (api := read_api(folder / "api.py")) else []

    def __dir__(self) -> list[str]:
        return [*self._operators, *self._api_names]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in dir(self):
            raise AttributeError(
                f"the spec has no operator `{name}`{'' if name.startswith('_') else suggest(name, dir(self))}"
            )
        found = (
            EvaluatedOperator(self._settings, self._operators[name])
            if name in self._operators
            else getattr(self._api, name)
        )
        setattr(self, name, found)
        return found

    def __getitem__(self, name: str) -> Intermediate:
        watcher = self._settings.watcher
        if name not in watcher.seen:
            remedy = "no call has formed it yet" if name in watcher.names else f'pass watch=["{name}"] to `evaluate`'
            raise KeyError(f"{name}: {remedy}")
        return watcher.seen[name]

    @cached_property
    def _api(self) -> ModuleType:
        """`api.py`, in a package that has these operators in place of the generated ones."""
        package = ModuleType(f"{runtime.__name__}.family")
        vars(package).update({name: getattr(self, name) for name in self._operators}, __path__=[])
        spec = importlib.util.spec_from_file_location(f"{package.__name__}.api", self._folder / "api.py")
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        with patch.dict(sys.modules, {package.__name__: package, spec.name: module}):
            spec.loader.exec_module(module)
        return module


def evaluate(
    folder: str | os.PathLike[str],
    *,
    watch: Iterable[str] = (),
    target: str = "ascend",
    cores: int = 1,
    dtypes: Mapping[str, str] | None = None,
    rounding: bool = False,
    autograd: bool = False,
) -> Evaluated:
    """A family's operators, evaluated from its `spec.py` in float64 torch, with autograd and no compiler.

    `watch` names intermediates: an operator's, or a kernel's as "kernel.value". `target`, `cores` and `dtypes` choose
    among an operator's branches. With `rounding`, values are rounded wherever the spec and the target's schedules say.
    With `autograd`, gradients are those of the forward even where the spec's backward has kernels of its own.
    """
    path = Path(folder)
    path = path.parent if path.name == "spec.py" else path
    family = read_family(path / "spec.py")
    if not isinstance(cores, int) or cores < 1:
        raise CubeloomError(f"cores: expected a whole number from 1, got {cores!r}")
    variables = {dtype.name: dtype.choices for dtype in family.dtypes}
    for name, choice in (dtypes or {}).items():
        if name not in variables:
            raise CubeloomError(f"dtypes: the spec has no type `{name}`{suggest(name, variables)}")
        if choice not in variables[name]:
            raise CubeloomError(f"dtypes: `{name}` is one of {', '.join(variables[name])}, not {choice!r}")
    narrowed = _narrowed(family, target) if rounding else None
    return Evaluated(
        path,
        Settings(family, find_target(target).name, cores, dtypes or {}, narrowed, Watcher(family, watch), autograd),
    )


def _narrowed(family: Family, target: str) -> dict[Value, DType]:
    plans = [Plan(family, each, find_target(target)) for each in family.schedules if each.target == target]
    for plan in plans:
        build_units(plan)
    return {ring.value: ring.dtype for plan in plans for ring in plan.rings if ring.rounds}
