"""The vector unit's conversions. One to integers saturates, unless the op library is asked to wrap it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .memory import DTYPES

_TO_WHOLE: dict[str, Callable[..., Any]] = {
    "rint": np.rint,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "truncwithoverflow": np.trunc,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)),
}


def _to_float(exact: np.ndarray, dtype: np.dtype, mode: str) -> np.ndarray:
    nearest = exact.astype(dtype)
    if mode in ("rint", "truncwithoverflow"):
        return nearest
    exact, bits = exact.astype(np.float64), nearest.view(f"u{dtype.itemsize}")
    size = np.abs(nearest.astype(np.float64))
    # In order of magnitude, neighbouring floats have neighbouring bit patterns.
    inner = np.asarray(bits - (size > np.abs(exact)), bits.dtype)
    outer = np.asarray(bits + (size < np.abs(exact)), bits.dtype)
    middle = np.abs(inner.view(dtype).astype(np.float64) + outer.view(dtype).astype(np.float64)) / 2
    outwards = {
        "trunc": False,
        "floor": exact < 0,
        "ceil": exact > 0,
        "odd": inner % 2 == 0,
        "round": np.abs(exact) >= middle,
    }[mode]
    return np.where(outwards, outer, inner if mode != "round" else np.where(np.isinf(size), outer, inner)).view(dtype)


def saturate(whole: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NaN gives 0."""
    limits = np.iinfo(dtype)
    above, below = whole >= limits.max, whole <= limits.min
    result = np.where(above | below | (whole != whole), 0, whole).astype(dtype)
    result[above], result[below] = limits.max, limits.min
    return result


def convert(value: np.ndarray, source: str, target: str, mode: str, unsigned: bool) -> np.ndarray:
    dtype = DTYPES[target]
    if unsigned and value.dtype.kind == "i":
        value = value.view(f"u{value.itemsize}")
    if "f" in target:
        if source == target:
            return _TO_WHOLE[mode](value.astype(np.float64)).astype(dtype)  # type: ignore[no-any-return]
        return _to_float(value, dtype, mode)
    if "f" in source and target != "i1":
        value = _TO_WHOLE[mode](value.astype(np.float64))
        if mode == "truncwithoverflow":
            return saturate(value, np.dtype(np.int32 if dtype.itemsize < 8 else np.int64)).astype(dtype)
    elif mode == "truncwithoverflow" or "i1" in (source, target) or value.itemsize <= dtype.itemsize:
        return value.astype(dtype)
    return saturate(value, np.dtype(f"u{dtype.itemsize}") if unsigned else dtype).view(dtype)
