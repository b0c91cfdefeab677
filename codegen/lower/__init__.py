"""From a plan to the Tile IR, in plain functions that pass a `Context` along. They never ask for a target's name."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ..graph import Role
from ..graph import ops as graph
from ..schedule.plan import Plan
from ..tile import Function, ops
from . import arithmetic, indices, lookups, products, reductions, rows, switches, values
from .context import Context, Rule, Scope
from .fused import lower_fused
from .groups import lower_groups
from .lanes import frame_of
from .ordering import take_copies
from .overlapping import lower_overlapping
from .pipelines import lower_pipeline
from .positions import state_sizes
from .row_by_row import lower_row_by_row
from .signature import parameters

__all__ = ["lower"]

# For each operation, the first rule that applies. One that is not here is elementwise.
RULES: Mapping[graph.Op, Sequence[Rule]] = defaultdict(
    lambda: [arithmetic.elementwise],
    {
        graph.CONSTANT: [values.constant],
        graph.EXTENT: [values.size],
        graph.LENGTH: [values.size],
        graph.POSITION: [values.position],
        graph.FIRST: [values.block_edge],
        graph.LAST: [values.block_edge],
        graph.SCALAR: [values.scalar],
        graph.TENSOR: [values.tensor],
        graph.RENAME: [values.rename],
        graph.ROUNDED: [arithmetic.saturated, arithmetic.rounded],
        graph.COPY: [arithmetic.copy],
        graph.EXP: [arithmetic.exp_of_negated, arithmetic.exp_by_exp2, arithmetic.elementwise],
        graph.ADD: [
            reductions.part_by_part,
            products.add_switched_product,
            products.add_products,
            arithmetic.elementwise,
        ],
        graph.DOT: [reductions.part_by_part, products.dot],
        **{op: [reductions.part_by_part, reductions.reduce] for op in graph.REDUCTIONS},
        graph.CUMSUM: [reductions.running_sum],
        graph.SWITCH: [switches.switched],
        graph.WITHIN: [indices.within],
        graph.VISITED: [indices.visited],
        graph.GATHER: [rows.gather],
        graph.LOOKUP: [lookups.lookup],
        graph.FETCH: [rows.fetch],
    },
)


def lower(plan: Plan) -> Function:
    given = parameters(plan)
    cx = Context(plan, plan.units[0], RULES, products.usage_of(plan), frame_of(plan), (Scope(0),))
    cx.root.facts |= {each.key: each.symbol for each in given}
    state_sizes(cx)
    for param in (param for param in plan.kernel.params if param.role is Role.INTEGER):
        cx.root.facts["scalar", param] = cx.define(param.name, ops.i64(cx.fact("scalar", param)))
    for each in sorted((each for each in given if each.symbol.type.pointer), key=lambda each: each.optional):
        if (dtype := each.symbol.type.dtype).is_variable and not cx.find("type", dtype):
            cx.root.facts["type", dtype] = cx.define(dtype.name.upper(), ops.element_type(each.symbol), constant=True)
    take_copies(cx)
    if plan.pipelined:
        lower_pipeline(cx)
    elif plan.groups:
        lower_groups(cx)
    elif plan.kernel.slide:
        (lower_overlapping if plan.target.has_slices else lower_row_by_row)(cx)
    else:
        lower_fused(cx)
    return Function(plan.kernel.name, plan.kernel.doc, tuple(given), cx.root.body)
