"""Makes each stage of a pipeline a function, so that the kernel itself shows only the schedule and the flags.

Triton inlines every call before anything else, so the compiled program is the same.
"""

from dataclasses import replace

from ..tile import Block, Function, Invoke, Parameter, Stage, Statement, free_in


def outline_stages(function: Function) -> Function:
    outlined = list(function.outlined)
    order = {each.symbol: position for position, each in enumerate(function.parameters)}

    def outline(stage: Statement) -> Block:
        if not isinstance(stage, Stage):
            return [stage]
        given = free_in(stage.body)
        given.sort(key=lambda symbol: (symbol.type.constant, order.get(symbol, len(order))))
        name = f"_{function.name}_{stage.name}"
        outlined.append(Function(name, stage.note, tuple(map(Parameter, given)), stage.body))
        return [Invoke(len(outlined) - 1, tuple(given))]

    changed = function.with_statements(outline)
    return replace(changed, outlined=tuple(outlined)) if len(outlined) > len(function.outlined) else function
