"""What the operator templates need to know."""

from dataclasses import dataclass

from ..axes import Axis, first_ragged, formula
from ..ir import F32, I32, TARGETS, Family, Operator, Param, Role, Value
from . import names
from .calls import Body, all_hold, body, test
from .render import as_tuple, identifiers
from .values import number

_HOST_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**"}
_NUMBERS = {Role.SCALAR: "float", Role.FLAG: "bool", Role.SIZE: "int", Role.CHOICE: "int", Role.INTEGER: "int"}


@dataclass(frozen=True)
class OperatorCode:
    operator: Operator
    signature: list[str]
    inputs: dict[str, str]  # what reaches the kernels, with its type in a `torch.library` schema
    first: str  # a tensor that is always given
    cast: list[str]  # the inputs that autocast converts
    adaptations: list[tuple[str, str]]  # of the tensors that a caller may give in another form
    declarations: list[tuple[str, str]]  # for `bind`, with the name of the argument that each checks
    layout: Param | None  # the argument that says whether sequences are packed
    conversions: list[tuple[str, str]]  # of the other arguments
    outputs: list[Param]  # of the forward: its results, then what else the backward needs
    layouts: list[str]
    saved: list[str]  # the outputs that the backward takes
    needs: list[tuple[str, str]]  # tests under which the forward has not written them, each with what was wrong
    returned: str  # from the forward's `results`
    annotation: str
    forward: Body
    backward: Body | None
    omitted: dict[str, str]  # the inputs that the backward says nothing of, each with the place where it should


def operator_code(family: Family, operator: Operator) -> OperatorCode:
    wanted = {name for calls in operator.backward.values() for call in calls for name in call.uses}
    outputs, params, gradients = operator.outputs, operator.params, list(operator.gradients.values())
    signature = [_parameter(operator, param) for param in params]
    if keywords := [position for position, param in enumerate(params) if param.keyword_only]:
        signature.insert(keywords[0], "*")
    first = next(param for param in params if param.axes and not param.optional)
    calls = operator.calls("ascend") + operator.calls("cuda")
    mentioned = identifiers(" ".join(text for call in calls for text in call.mentions))
    only_checked = [
        param for param in params if param.role in (Role.CHOICE, Role.INTEGER) and param.name not in mentioned
    ]
    shaping = [param for param in params if param.axes or param.role is Role.SIZE or param.is_layout]
    # How a ragged tensor is read depends on the layout and the pages, and whether its bounds count depends on it.
    shaping.sort(
        key=lambda p: (not p.is_layout, p.role is not Role.PAGES, not first_ragged(p.axes), not p.describes_axis)
    )
    shaping.sort(key=lambda param: not (operator.packs_by_bounds and param.describes_axis))
    # Autocast is for products. An operator that has none is left in f32, if it can be.
    values = (value for target in TARGETS for call in operator.forward[target] for value in call.kernel.values())
    working = family.working_type
    casts = working.is_variable and ("f32" not in working.choices or any(value.op == "dot" for value in values))
    return OperatorCode(
        operator=operator,
        signature=signature,
        inputs={param.name: _schema_type(param) for param in params if param not in only_checked},
        first=first.name + "[0]" * first.listed,
        cast=[param.name for param in params if casts and param.axes and param.dtype == working],
        adaptations=[(param.name, text) for param in params if (text := _adaptation(param, first))],
        declarations=[(_declaration(family, operator, param), param.name) for param in shaping],
        layout=next((param for param in params if param.is_layout), None),
        conversions=[(param.name, text) for param in params if (text := _conversion(operator, param))],
        outputs=outputs,
        layouts=[_layout(operator, param) for param in outputs],
        saved=[param.name for param in outputs if param.name in wanted],
        needs=_needs(operator, outputs),
        returned=_returned(operator),
        annotation=_annotation(operator),
        forward=body(family, operator, operator.forward, [param.name for param in outputs], list(operator.results)),
        backward=body(family, operator, operator.backward, gradients, gradients) if operator.backward else None,
        omitted={name: f"{family.name}/{where.brief}" for name, where in operator.omitted.items()},
    )


def _returned(operator: Operator) -> str:
    def value(name: str) -> str:
        text = f"results[{operator.results.index(name)}]" if name in operator.results else name
        switch = operator.none_unless.get(name)
        return f"{text} if {test(operator, switch, True)} else None" if switch else text

    def first(count: int) -> str:
        values = list(map(value, operator.returned[:count]))
        plain = values == [f"results[{position}]" for position in range(count)]
        return values[0] if count == 1 else f"results[:{count}]" if plain else as_tuple(values)

    switch, count = operator.extra_results or ("", 0)
    return first(len(operator.returned)) + (f" if {test(operator, switch, True)} else {first(count)}" if switch else "")


def _annotation(operator: Operator) -> str:
    kinds = [
        "torch.Tensor" + " | None" * (name in operator.none_unless) if name in operator.results else "float"
        for name in operator.returned
    ]
    counts = [*(operator.extra_results or ("",))[1:], len(kinds)]
    return " | ".join(kinds[0] if count == 1 else f"tuple[{', '.join(kinds[:count])}]" for count in counts)


def extents(family: Family) -> dict[str, str]:
    """The entries of a family's table of sizes."""
    table = {}
    for axis in family.axes:
        options = {
            "rank": axis.rank,
            "ragged": axis.ragged and axis.ragged.extent,
            "page": axis.page and axis.page.extent,
            "cut": axis.cut and tuple(each.extent for each in axis.cut),
            "choices": axis.choices,
        }
        given = [f"{name}={value!r}" for name, value in options.items() if value]
        table[axis.extent] = f"Extent({', '.join([str(axis.at_least), str(axis.at_most), *given])})"
    params = [param for operator in family.operators + family.internal for param in operator.params]
    for axis in (axis for param in params for axes in (param.axes, *param.other_shapes) for axis in axes):
        terms = tuple(tuple(factor.extent for factor in term) for term in axis.terms)
        table.setdefault(_size_name(axis), f"Extent(terms={terms})")
    if any(operator.packs_by_bounds for operator in family.operators + family.internal):
        table.setdefault("1", "Extent(terms=((),))")
    return table


def _size_name(axis: Axis) -> str:
    return formula(axis.terms, lambda each: each.extent).strip("()")


def _computed_default(operator: Operator, param: Param) -> str | None:
    """A default that depends on the call's sizes. In the signature it is None."""
    default = operator.defaults.get(param.name)
    return _host(default) if isinstance(default, Value) and default.op != "constant" else None


def _parameter(operator: Operator, param: Param) -> str:
    kind = "Sequence[torch.Tensor]" if param.listed else "torch.Tensor" if param.axes else _NUMBERS[param.role]
    default, is_computed = operator.defaults.get(param.name), bool(_computed_default(operator, param))
    text = f"{param.name}: {'str' if param.is_layout else kind}" + " | None" * (
        param.optional or is_computed or param.name in (operator.shortcut or ())[:1]
    )
    if param.name not in operator.defaults:
        return text
    return f"{text} = {None if is_computed else _host(default) if isinstance(default, Value) else repr(default)}"


def _schema_type(param: Param) -> str:
    if not param.axes:
        return _NUMBERS[param.role] + "?" * param.optional
    return "Tensor[]" if param.listed else "Tensor?" if param.optional else "Tensor"


def _declaration(family: Family, operator: Operator, param: Param) -> str:
    if param.role is Role.SIZE:
        return f"Size({param.name!r}, {param.detail.extent!r})"
    if param.is_layout:
        return f"Layout({param.name!r})"
    if param.role is Role.PAGES:
        return f"Pages({param.name!r}, {param.detail.extent!r})"
    if param.describes_axis:
        shown = (operator.types[name] for name in (*operator.results, *(each.name for each in operator.params)))
        options = [f"leading_zero={param.role is Role.STARTS}", *["packs=True"] * operator.packs_by_bounds]
        options += ["read=True"] * (not operator.internal) * any(axis.cut for each in shown for axis in each.axes)
        slides = any(call.kernel.slide for call in operator.calls("ascend"))
        options += ["cover=True"] * (slides or any(axis.cut and axis.cut[0] == param.detail for axis in family.axes))
        return f"Bounds({param.name!r}, {param.detail.extent!r}, {', '.join(options)})"
    shapes = tuple(tuple(map(_size_name, axes[param.listed :])) for axes in (param.axes, *param.other_shapes))
    dtype = param.dtype
    types = [f"_{dtype.name.upper()}", repr(dtype.name)] if dtype.is_variable else [as_tuple(names.torch_types(dtype))]
    options = [f"length={param.axes[0].extent!r}"] * param.listed + ["optional=True"] * param.optional
    return f"Tensor({', '.join([repr(param.name), repr(shapes), *types, *options, *['flat=True'] * param.flat])})"


def _adaptation(param: Param, first: Param) -> str | None:
    if param.dtype.kind == "index" and len(param.axes) == 1 and param.role is not Role.PAGES:
        listed = f"_conversions.from_list({param.name!r}, {param.name}, {first.name})"
        return f"_conversions.narrowed({listed})" if param.dtype == I32 and not param.describes_axis else listed
    function = {F32: "widened", I32: "narrowed"}.get(param.dtype)
    return f"_conversions.{function}({param.name})" if function and param.role is Role.INPUT else None


def _conversion(operator: Operator, param: Param) -> str | None:
    name = param.name
    if param.role is Role.SCALAR:
        checked, default = f"real({name!r}, {name})", _computed_default(operator, param)
        return f"{default} if {name} is None else {checked}" if default or param.optional else checked
    if param.role is Role.INTEGER:
        return f"whole_number({name!r}, {name}, {param.detail[0]}, {param.detail[1]})"
    if param.role is Role.FLAG and not param.is_layout:
        return f"flag({name!r}, {name})"
    if param.role is Role.CHOICE:
        return f"choice({name!r}, {name}, {param.detail})"
    return f"int({name})" if param.role is Role.SIZE else f"list({name})" if param.listed else None


def _layout(operator: Operator, param: Param) -> str:
    sizes = [f"*problem.{axis.extent}_shape" if axis.rank else names.size([axis]) for axis in param.axes]
    if (packed := first_ragged(param.axes)) and packed.ragged:
        packing = names.packing(packed)
        sizes[param.axes.index(packed.ragged)] = f"{packing}.rows" if operator.packs_by_bounds else f"*{packing}.batch"
    shape, when = as_tuple(sizes), operator.exists[param.name]
    if switch := operator.empty_unless.get(param.name):
        shape = f"{shape} if {test(operator, switch, True)} else (0,)"
        when = tuple(need for need in when if need != (switch, True))
    layout = f"({shape}, {names.torch_type(param.dtype)})"
    return f"{layout} if {all_hold(operator, when)} else None" if when else layout


def _needs(operator: Operator, outputs: list[Param]) -> list[tuple[str, str]]:
    needs = {}
    for call in (call for calls in operator.backward.values() for call in calls):
        for name in (param.name for param in outputs if param.name in call.arguments):
            when = tuple(dict.fromkeys(call.when + operator.exists[name]))
            for switch, holds in (need for need in operator.written[name] or () if need not in when):
                state = ("given" if holds else "None") if operator.types[switch].optional else holds
                needs[all_hold(operator, (*when, (switch, not holds)))] = f"{switch} is {state}"
    return list(needs.items())


def _host(value: Value, outermost: bool = True) -> str:
    if value.op == "constant":
        text = number(value.detail)
        return f"({text})" if text[0] == "-" and not outermost else text
    if value.op == "extent":
        size = names.size([value.detail])
        return f"({size})" if " " in size else size
    operands = [_host(operand, False) for operand in value.args]
    text = f"-{operands[0]}" if value.op == "neg" else f" {_HOST_SIGNS[value.op]} ".join(operands)
    return text if outermost else f"({text})"
