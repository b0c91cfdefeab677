"""How large the blocks of a kernel should be at most. The rule for sizes lowers them to what fits."""

import math
from collections.abc import Sequence

from ..graph import Axis, Walk

CORES = 24  # of an Ascend chip, each with two vector cores
ROWS, COLUMNS = 128, 256  # of a product, as much as the cube's accumulator holds
TILE = 8192  # elements, in a kernel with no product
LEAST_ROW = 64


def power_of_two(size: float) -> int:
    """The least that is no smaller."""
    return 1 << max(math.ceil(size) - 1, 0).bit_length()


def usual_blocks(
    tasks: Sequence[Walk], loop: Sequence[Walk], tile: Sequence[Axis], multiplies: bool
) -> dict[Axis, int]:
    """`tile` has the axes of its largest value, in the order of memory."""
    blocked = [walk.axis for walk in (*tasks, *loop) if walk.blocked]
    if multiplies:
        return {axis: COLUMNS if place else ROWS for place, axis in enumerate(blocked)}
    shared = [walk.axis for walk in tasks]
    blocks, room = dict.fromkeys(blocked, LEAST_ROW), TILE
    for axis in reversed(tile):
        size = min(power_of_two(axis.typical), room) if axis is tile[-1] or not axis.dynamic else room
        if axis in blocks:
            if loop and axis in shared:  # the loop's axis gives no tasks, so this one must
                others = math.prod(each.typical for each in shared if each != axis)
                least = 16 if axis is tile[-1] else 1
                size = min(size, max(power_of_two(axis.typical * others / (4 * CORES)), least))
            blocks[axis] = size = max(size, LEAST_ROW if axis is tile[-1] and not loop else 1)
        room = max(room // size, 1)
    return blocks
