"""Values that depend on a `bool` or an optional input, and so are chosen when the kernel is compiled."""

from functools import partial

from ..graph import Value, cone, optional_inputs
from ..graph import ops as graph
from ..schedule.plan import ordered
from ..tile import ops
from .arithmetic import filled
from .context import Context, Tile
from .loops import in_parts
from .positions import switch
from .reductions import terms
from .values import get, is_given


def switched(cx: Context, value: Value) -> Tile:
    def arm(inner: Context, holds: bool) -> Tile:
        known = value.when if holds else ((value.when[0][0], False),) * (len(value.when) == 1)
        return filled(inner.assuming(known), value.args[not holds], ordered(cx.plan, value.axes), value.dtype)

    holds = set(value.when) <= set(cx.assumed)
    if holds or any((name, False) in cx.assumed for name, _ in value.when):
        return arm(cx, holds)
    # Formed before the branch: what both arms need, and a load that one shares with a product.
    first, second = (cone([each], lambda v: is_given(cx, v) or bool(terms(cx, v))) for each in value.args)
    for each in (each for each in first + second if cx.kernel.name_of(each) and each.axes):
        loaded = each.op is graph.TENSOR and each in cx.usage.narrow and not cx.plan.pipelined
        at_hand = all(axis in value.axes or not in_parts(cx, axis) for axis in each.axes)
        given = all((name, True) in cx.assumed for name in optional_inputs(each))
        if at_hand and given and (loaded or (each in first and each in second)):
            get(cx, each)
    condition = ops.every_switch(switch(cx, name) for name, _ in value.when)
    return cx.either(
        cx.kernel.name_of(value) or "chosen", condition, partial(arm, holds=True), partial(arm, holds=False)
    )
