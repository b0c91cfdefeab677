"""Where a tile lies in UB, against the 32-byte blocks in which the vector unit and the transfers address it."""

import math
from collections.abc import Sequence

from .memory import View, element_bits

BLOCK = 32
# The op library does other vector ops an element at a time when an operand starts inside a block. These it cannot.
_ALWAYS_STRICT = ("varange", "vcumprod", "vcumsum", "vsort")
_STRICT_BEFORE_1_2 = ("vcast", "vcmp", "vdeinterleave", "vgather", "vinterleave", "vmulextended", "vpow", "vsel")


def starts_on_edge(view: View) -> bool:
    return (8 * view.allocation.start + view.offset * element_bits(view.element)) % (8 * BLOCK) == 0


def strides_on_edges(view: View) -> bool:
    bits, axes = element_bits(view.element), zip(view.shape, view.strides, strict=True)
    return all(size == 1 or stride == 1 or stride * bits % (8 * BLOCK) == 0 for size, stride in axes)


def traps(name: str, backend: str, operands: Sequence[View]) -> View | None:
    """The operand on which a vector op would trap, if any."""
    for view in operands:
        strict = name in _ALWAYS_STRICT or (backend != "1.2.0" and name in (*_STRICT_BEFORE_1_2, "vtranspose"))
        is_mask = name == "vsel" and view.element == "i1"  # seen to trap on a 910B3, under a release that is not stated
        if (strict or is_mask) and math.prod(view.shape) > 1 and not starts_on_edge(view):
            return view
    return None
