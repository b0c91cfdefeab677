"""A helper that a kernel calls through its module."""

import triton


@triton.jit
def doubled(tile):
    return 2 * tile
