"""Chips, read from `chips.json`. docs/time_model.md gives the source of each figure."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

DEFAULT_CHIP = "Ascend910B2"
SPACE_NAMES = {"ub": "UB", "cbuf": "L1", "cc": "L0C"}


@dataclass(frozen=True)
class Chip:
    """Rates are per cycle, and times are cycles. An AI core is one cube core and two vector cores."""

    name: str
    cores: int
    mhz: int
    l2_mib: int
    hbm_gbs: int
    capacity: dict[str, int]  # bytes, by the compiler's name for the address space
    l0_bytes: int  # L0A and L0B each
    macs: dict[str, int]  # by operand size in bytes
    l0a_rate: int
    l0b_rate: int
    vector: dict[
        str, tuple[int, int]
    ]  # by kind of instruction: cycles for each repeat, and before one that depends on it
    vector_head: int  # what another pipe waits besides
    latency: dict[str, int]  # by pipe; "HBM" is added to a load from there, and "flag" is that of one between cores
    l2_rate: dict[str, int]  # what one pipe can move, by route
    hbm_rate: dict[str, int]
    sector: int  # a row of a transfer moves whole sectors
    row_cycles: float  # and takes at least this long
    scalar: dict[str, float]  # cycles for an instruction, a read from UB, any other access, and a miss of the cache
    chip_l2_rate: int  # what the whole chip can move, per AI core
    turnaround: float  # HBM loses this much time for each byte that is both read and written, in bytes
    flag_cycles: float  # the chip delivers one flag at a time
    argument_line_cycles: float  # and one cache line of arguments
    program_cycles: float
    launch_cycles: float

    @property
    def chip_hbm_rate(self) -> float:
        """Per AI core of the real chip."""
        return self.hbm_gbs * 1000 / self.mhz / find_chip(self.name).cores


@cache
def find_chip(name: str) -> Chip:
    """Look up a chip by its full name, its name without "Ascend", or its generation ("A2", "A3")."""
    data = json.loads(Path(__file__).with_name("chips.json").read_text())
    for candidate in (name, f"Ascend{name}", data["aliases"].get(name)):
        if candidate in data["chips"]:
            return Chip(name=candidate, **data["shared"], **data["chips"][candidate])
    raise ValueError(f"chip: unknown chip {name!r}; choose from {', '.join([*data['chips'], *data['aliases']])}")
