"""From Tile IR to Tile IR. Each pass is a function of one kernel, and `passes_for` is the only list of them."""

from collections.abc import Callable, Iterator

from ..targets import Target
from ..tile import Function
from ..tile.verify import verify
from .dead_code import drop_dead_code
from .folding import drop_masks, fold_constants
from .layouts import assign_layouts
from .naming import settle_names
from .outlining import outline_stages
from .prefetching import start_loads_early
from .sharing import share_runs

Pass = Callable[[Function], Function]
LOWERED = "lower"  # in place of a pass's name, for what precedes the first


def passes_for(target: Target) -> list[Pass]:
    return [
        fold_constants,
        drop_masks,
        *(workaround.rewrite for workaround in target.workarounds if workaround.rewrite),
        share_runs,
        drop_dead_code,
        assign_layouts if target.has_groups else start_loads_early,
        outline_stages,
        settle_names,
    ]


def run_passes(function: Function, target: Target) -> Iterator[tuple[str, Function]]:
    """The kernel as it is given and after each pass, verified."""
    verify(function)
    yield LOWERED, function
    for each in passes_for(target):
        before, function = function, each(function)
        if function is not before:
            verify(function, each.__name__)
        yield each.__name__, function
