"""NVIDIA's Hopper GPUs, through Gluon. Where a kernel has a schedule for them that fits, it stands in for CUDA's."""

from .cuda import CUDA, TRITON
from .target import Target, Workaround

HOPPER = Target(
    name="hopper",
    title="Hopper",
    dialect="gluon",
    memories={},
    capacity="shared_bytes",
    options=("groups", "when", "two_powers"),
    refines=CUDA.name,
    has_groups=True,
    persistent=True,
    powers_of_two=True,
    constant_strides=True,
    outstanding=8,
    workarounds=(
        Workaround("exp_by_exp2", TRITON),
        Workaround("describe_slots_anew", TRITON),
        Workaround("no_idle_barriers", TRITON),
    ),
)
