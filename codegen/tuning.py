"""`tuning.json`: the sizes chosen for each variant. docs/schedules.md describes the format."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from .errors import CubeloomError
from .graph import Family, Variant
from .schedule.plan import Plan
from .schedule.sizes import is_legal

VERSION = 1
ONE_CORE = ", one vector core"  # after the name of a target


@dataclass(frozen=True)
class Choice:
    sizes: dict[str, int]
    cost: float  # modelled cycles on Ascend, measured milliseconds on CUDA
    device: str
    checked: str = ""  # a digest of the kernel that last passed its checks with these sizes


@dataclass
class Tuning:
    variants: dict[str, dict[str, dict[str, Choice]]] = field(default_factory=dict)  # by variant, target and kernel

    def choice(self, variant: Variant, plan: Plan, cores: int = 2) -> Choice | None:
        """The recorded choice, unless the spec has changed so that it no longer applies."""
        for each in _alike(variant, plan):
            choice = self._kernels(each, plan, cores).get(plan.kernel.name)
            if choice and is_legal(plan, variant, choice.sizes, cores):
                return choice
        return None

    def record(self, variant: Variant, plan: Plan, choice: Choice, cores: int = 2) -> None:
        first, *others = _alike(variant, plan)
        self.variants.setdefault(first.name, {}).setdefault(heading(plan, cores), {})[plan.kernel.name] = choice
        for each in others:
            self._kernels(each, plan, cores).pop(plan.kernel.name, None)

    def _kernels(self, variant: Variant, plan: Plan, cores: int) -> dict[str, Choice]:
        return self.variants.get(variant.name, {}).get(heading(plan, cores), {})

    def text(self, family: Family) -> str:
        """Choices for variants that the spec no longer has are kept: those for CUDA need a GPU to make again."""
        order = {variant.name: position for position, variant in enumerate(family.variants)}
        variants = {
            name: {
                target: {kernel: asdict(choice) for kernel, choice in sorted(kernels.items())}
                for target, kernels in sorted(targets.items())
            }
            for name, targets in sorted(self.variants.items(), key=lambda item: order.get(item[0], len(order)))
        }
        return json.dumps({"version": VERSION, "variants": variants}, indent=1) + "\n"


def heading(plan: Plan, cores: int) -> str:
    return plan.target.name + ONE_CORE * (cores == 1)


def _alike(variant: Variant, plan: Plan) -> list[Variant]:
    """The variants for which a kernel is the same program. The first of them holds its choice."""
    family, kernel = plan.family, plan.kernel
    key = family.tuning_key(kernel, variant)
    return [each for each in family.variants if family.tuning_key(kernel, each) == key] or [variant]


class _Pairs(list[tuple[str, Any]]):
    """A JSON object as it is written. A merge can leave a key in it twice."""


def _merged(values: list[Any], path: Path, keys: tuple[str, ...] = ()) -> Any:
    """All that a file gives under the same keys, as one value."""
    if all(isinstance(value, _Pairs) for value in values):
        by_key: dict[str, list[Any]] = {}
        for key, value in (pair for pairs in values for pair in pairs):
            by_key.setdefault(key, []).append(value)
        return {key: _merged(given, path, (*keys, key)) for key, given in by_key.items()}
    for other in values[1:]:
        if other != values[0]:
            raise CubeloomError(
                f"{path}: {' > '.join(keys)} is given twice, as {values[0]!r} and as {other!r}; keep one of the entries"
            )
    return values[0]


def _read_json(path: Path) -> Any:
    raw = path.read_bytes()
    text = raw.decode(json.detect_encoding(raw))
    for number, line in enumerate(text.split("\n"), 1):
        if re.match(r"<{7}|={7}|>{7}|\|{7}", line):
            raise CubeloomError(
                f"{path}:{number}: a merge conflict; resolve it, and keep the entries of both sides where they are "
                "for different variants, targets or kernels. A key may appear twice"
            )
    return _merged([json.loads(text, object_pairs_hook=_Pairs)], path)


def read_tuning(path: Path) -> Tuning:
    if not path.exists():
        return Tuning()
    try:
        data = _read_json(path)
        if data["version"] != VERSION:
            raise CubeloomError(
                f"{path}: this release reads version {VERSION}, and the file has version {data['version']!r}"
            )
        variants = {
            name: {
                target: {kernel: Choice(**entry) for kernel, entry in kernels.items()}
                for target, kernels in targets.items()
            }
            for name, targets in data["variants"].items()
        }
        for name, targets in variants.items():
            for choice in (choice for kernels in targets.values() for choice in kernels.values()):
                if not all(type(size) is int and size >= 0 for size in choice.sizes.values()):
                    raise ValueError(f"a size of {name} is not a whole number")
    except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CubeloomError(
            f"{path}: not a tuning file ({error}); mend it, or restore it from version control"
        ) from None
    return Tuning(variants)
