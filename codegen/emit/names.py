"""What things are called in generated code."""

from collections.abc import Iterable

from ..axes import Axis, first_ragged, formula, multiplied
from ..ir import FULL_NAMES, DType, Family, Kernel, Param
from ..schedule.plan import Buffer, block_name


def extent(axis: Axis) -> str:
    return axis.extent if axis.dynamic else axis.extent.upper()


def size(axes: Iterable[Axis]) -> str:
    """The number of elements, on the host."""
    return formula(multiplied(axes), lambda axis: f"problem.{axis.extent}")


def shape(param: Param) -> list[str]:
    """A tensor's sizes as kernels see it, on the host. Packed sequences are one row of a batch."""
    packed = first_ragged(param.axes)
    return [
        f"{packing(packed)}.rows" if packed and axis == packed.ragged else size([axis])
        for axis in param.axes[param.listed :]
    ]


def packing(axis: Axis) -> str:
    return f"problem.{axis.extent}_packing"


def paged(axis: Axis) -> str:
    return f"{axis.name.upper()}_PAGED"


def block(axis: Axis) -> str:
    return block_name(axis).upper()


def pointer(param: Param) -> str:
    return f"{param.name}_ptr"


def pointers(param: Param) -> list[str]:
    """A list has one for each tensor of a chunk."""
    return (
        [f"{param.name}_{each}_ptr" for each in range(param.axes[0].chunk or 0)] if param.listed else [pointer(param)]
    )


def switch(param: Param) -> str:
    return f"{'HAS_' * param.optional}{param.name.upper()}"


def scalar(param: Param) -> str:
    """Launch options share the kernel's keywords, so a parameter cannot have an option's name."""
    return f"{param.name}_value" if param.name in ("grid", "debug", "stream", "multibuffer", "arch") else param.name


def ring(buffer: Buffer) -> str:
    return f"{buffer.name}_ring"


def stride(param: Param, axis: Axis) -> str:
    return f"{param.name}_{axis.name}_stride"


def torch_type(dtype: DType) -> str:
    return f"problem.{dtype.name}" if dtype.is_variable else f"torch.{FULL_NAMES[dtype.name]}"


def torch_types(dtype: DType) -> list[str]:
    return [f"torch.{FULL_NAMES[choice]}" for choice in dtype.choices]


def strided_axes(family: Family, kernel: Kernel, param: Param) -> tuple[Axis, ...]:
    """The leading axes of an input whose strides are passed. The rest must be dense, and are copied if they are not.

    They are those that the kernel reaches with 64-bit scalars, in a tensor that may come from the caller.
    """
    if param.whole not in kernel.inputs or param.optional or param in kernel.fetched():
        return ()
    param = param.whole
    position = kernel.inputs.index(param)
    from_caller = any(
        call.arguments[position] in operator.callers_tensors
        for operator in family.operators
        for call in operator.calls("ascend") + operator.calls("cuda")
        if call.kernel is kernel
    )
    uses = [value for value in kernel.values() if any(tensor.whole == param for tensor in value.tensors)]
    lanes = {axis for value in uses for axis in value.axes}
    count = next((index for index, axis in enumerate(param.axes) if axis in lanes or axis.parts), len(param.axes))
    if param.listed and count < len(param.axes) - 1 and param.axes[count].dynamic:
        count += 1  # copies of a list's tensors would take memory that grows with its length
    return param.axes[param.listed : count] if from_caller else ()
