"""Fills in what a spec leaves out: the kernels and the backward of plain maths, and a kernel's stages and schedules.

    maths -> normal form -> gradients -> kernels (fusion, shapes, costs) -> windows -> stages -> spec language

The result is in the spec language, which the parser reads like the author's own. So it passes the same checks, and
`cubeloom expand` shows exactly what is generated from.
"""

from .names import Names
from .programs import Program, Writer, derive_programs
from .schedules import default_schedule
from .spelling import Line, indented, spell_kernel
from .stages import add_splits
from .warp_groups import suits_groups

__all__ = [
    "Line",
    "Names",
    "Program",
    "Writer",
    "add_splits",
    "default_schedule",
    "derive_programs",
    "indented",
    "spell_kernel",
    "suits_groups",
]
