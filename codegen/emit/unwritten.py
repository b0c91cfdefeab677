"""The parts of a result that no task writes, and how they get their value before anything reads them.

They lie outside a window, after the last packed sequence, or under a flag that is not set.
"""

from ..axes import first_ragged
from ..ir import Call, Family, Kernel, Operator, Param, Role
from . import names
from .render import as_tuple
from .values import number


def switch_test(switch: Param, given: str, holds: bool) -> str:
    return f"{given} is {'not ' * holds}None" if switch.optional else "not " * (not holds) + given


def allocation(family: Family, kernel: Kernel, result: Param) -> str:
    layout = f"{as_tuple(names.shape(result))}, {names.torch_type(result.dtype)}"
    if result.role is Role.SUM or kernel.leads_in(result):
        text = f"device.zeros({layout})"
    elif result in family.read_beyond_window:
        text = f"device.filled({layout}, {number(result.fill)})"
    elif test := _filled_if(family, kernel, result):
        text = f"device.filled({layout}, {number(result.fill)} if {test} else None)"
    else:
        text = f"device.empty({layout})"
    inputs = {param.name: param for param in kernel.inputs}
    written = " and ".join(switch_test(inputs[name], name, holds) for name, holds in kernel.written_when(result)[0])
    return f"{text} if {written} else None" if result.on_demand and written else text


def _filled_if(family: Family, kernel: Kernel, result: Param) -> str | None:
    """Integers may be bounds, which a task reads before it finds that it lies after the last sequence.

    Nothing reads the gaps between packed pieces, but `torch.library.opcheck` compares all that a forward saves.
    """
    if not (packed := first_ragged(result.axes)) or kernel.ranks or _has_tail(kernel, result):
        return None
    if packed.cut and not _is_saved(family, kernel, result):
        return None
    return f"{names.packing(packed)}.{'has_tail' if result.dtype.kind == 'index' else 'packed'}"


def _has_tail(kernel: Kernel, result: Param) -> bool:
    """Whether it is allocated as it comes, so that the rows after the last packed sequence hold anything."""
    packed = first_ragged(result.axes)
    if not packed or packed.cut or result.role is not Role.OUT or result.dtype.kind == "index":
        return False
    return bool(kernel.rows_of(result) or (kernel.joint and kernel.joint.axis == packed))


def _is_saved(family: Family, kernel: Kernel, result: Param) -> bool:
    return any(
        call.results[kernel.results.index(result)] in later.uses
        for operator in family.operators
        for target, backward in operator.backward.items()
        for call in operator.forward[target]
        if call.kernel is kernel
        for later in backward
    )


def _sources(calls: list[Call], name: str) -> list[str]:
    """A name, and those that stand in for it where calls are skipped."""
    found = [name]
    for call in reversed(calls):
        pairs = zip(call.results, call.bypass.results if call.bypass else (), strict=False)
        found += [other for result, other in pairs if result in found and other not in (*found, "None")]
    return found


def after_call(call: Call, calls: list[Call], returned: list[str]) -> list[tuple[str, str]]:
    """Tests and statements that fill the results which a caller gets, and which this call's flags leave out."""
    kernel, shown = call.kernel, {source for name in returned for source in _sources(calls, name)}
    passed = {formal.name: (formal, given) for formal, given in zip(kernel.inputs, call.arguments, strict=True)}
    found = []
    for name, result in zip(call.results, kernel.results, strict=True):
        needs = [(*passed[switch], holds) for switch, holds in kernel.written_when(result)[0]]
        needs = [(f, given, holds) for f, given, holds in needs if given not in _meeting(f, holds)]
        if name in shown and needs and not result.on_demand:
            unmet = " or ".join(switch_test(formal, given, not holds) for formal, given, holds in needs)
            test = f"{call.bypass.test} and ({unmet})" if call.bypass else unmet
            found.append((test, f"{name}.fill_({number(result.fill)})"))
    return found


def _meeting(switch: Param, holds: bool) -> tuple[str, ...]:
    """The literals with which a switch is as needed."""
    return ("None",) * (not holds) if switch.optional else (repr(holds),)


def tails(operator: Operator, calls: list[Call], returned: list[str]) -> list[tuple[str, str]]:
    """The same for the rows after the last packed sequence. Host code gives an internal operator none."""
    bounded = [param.detail for param in operator.params if param.role in (Role.STARTS, Role.ENDS)]
    found = []
    for name in returned if not operator.internal else ():
        sources, axes = _sources(calls, name), operator.types[name].axes
        made = [
            result
            for call in calls
            for each, result in zip(call.results, call.kernel.results, strict=True)
            if each in sources and _has_tail(call.kernel, result)
        ]
        if made and (packed := first_ragged(axes)) and packed in bounded:
            callers = [f"{name} is not {each}" for each in sources[1:] if each in _given(operator)]
            row = names.size(axes[[axis.original for axis in axes].index(packed) + 1 :])
            where = f"{names.packing(packed)}, {names.size([packed])}, {row}"
            clear = f"_ragged.fill_tail(device, {name}, {where}, {number(made[0].fill)})"
            exists = [switch_test(operator.types[each], each, holds) for each, holds in operator.exists[name]]
            tests = [f"{names.packing(packed)}.has_tail", *exists, *callers]
            found.append((" and ".join(tests), clear))
    return found


def _given(operator: Operator) -> set[str]:
    return {*(param.name for param in operator.params), *operator.cotangents.values()}
