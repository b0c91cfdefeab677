"""The types of elements, in specs and in the Tile IR alike."""

from dataclasses import dataclass
from typing import Literal

BYTES = {"bf16": 2, "f16": 2, "f32": 4, "i8": 1, "i32": 4, "i64": 8, "bool": 1}
# As torch and Triton spell them.
FULL_NAMES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "i8": "int8", "i32": "int32", "i64": "int64"}
Kind = Literal["float", "index", "bool"]


@dataclass(frozen=True)
class DType:
    """A concrete type, or a variable that each call binds to one of its choices."""

    name: str
    choices: tuple[str, ...]

    @property
    def is_variable(self) -> bool:
        return self.choices != (self.name,)

    @property
    def kind(self) -> Kind:
        return "bool" if self.choices == ("bool",) else "index" if self.choices[0][0] == "i" else "float"

    @property
    def members(self) -> tuple["DType", ...]:
        return tuple(DType(name, (name,)) for name in self.choices)

    @property
    def widest(self) -> int:
        """In bytes."""
        return max(map(BYTES.__getitem__, self.choices))

    @property
    def blank(self) -> float:
        """What a load gives where there is no element. An index that is missing is out of range."""
        return 0.0 if self.kind == "float" else 0 if self.widest == 1 else -1


F32, I8, I32, I64, BOOL = (DType(name, (name,)) for name in ("f32", "i8", "i32", "i64", "bool"))
