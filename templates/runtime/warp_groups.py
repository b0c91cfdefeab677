"""What Hopper's kernels share: rings in shared memory, flags, products and layouts.

It is written in Gluon, which only upstream Triton has, so nothing imports it until such a kernel is launched.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier, warpgroup_mma

OUTSTANDING = gl.constexpr(8)  # the most signals of one flag that are not yet awaited. The generator proves it.

# Triton 3.6 has other names for these.
_start_copy = async_copy.async_load if hasattr(async_copy, "async_load") else async_copy.async_copy_global_to_shared
meet = gl.barrier if hasattr(gl, "barrier") else gl.thread_barrier  # all of a group's warps


@gluon.constexpr_function
def _ring_layout(dtype, shape):
    if len(shape) == 2:
        return gl.SwizzledSharedLayout(1, 1, 1, [0])
    return gl.NVMMASharedLayout(128, dtype.primitive_bitwidth, 2)


@gluon.jit
def new_ring(DTYPE: gl.constexpr, SHAPE: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, SHAPE, _ring_layout(DTYPE, SHAPE))


@gluon.jit
def only_slot(counter):
    """Always 0. If the compiler knew, it would form the descriptors of all products before the loop, and spill them."""
    return counter >> 31


@gluon.jit
def copy(slot, address, mask=None):
    """It only starts here. What the mask leaves out becomes zero."""
    _start_copy(slot, address, mask, ".cg")


@gluon.jit
def new_flag(ARRIVALS: gl.constexpr, USED: gl.constexpr = True):
    """A barrier tells only odd phases from even ones, so a flag's signals go to several barriers in turn.

    Triton gives the room of an unused flag to data, which barriers there would spoil.
    """
    flag = gl.allocate_shared_memory(gl.int64, [OUTSTANDING, 1], mbarrier.MBarrierLayout())
    for number in gl.static_range(OUTSTANDING if USED else 0):
        mbarrier.init(flag.index(number), ARRIVALS)
    return flag


@gluon.jit
def publish():
    """Tensor cores reach shared memory by a path of their own. This lets them see what the group has written."""
    fence_async_shared()
    meet()


@gluon.jit
def signal(flag, number):
    """One thread gives it for its group, once all have met."""
    mbarrier.arrive(flag.index(number & (OUTSTANDING - 1)))


@gluon.jit
def signal_once_copied(flag, number):
    """Each thread's part of the signal follows the copies that it has started."""
    async_copy.mbarrier_arrive(flag.index(number & (OUTSTANDING - 1)), increment_count=False)


@gluon.jit
def wait(flag, number):
    """For the signal of that number. There is none before the first."""
    mbarrier.wait(flag.index(number & (OUTSTANDING - 1)), (number // OUTSTANDING) & 1, pred=number >= 0)


@gluon.jit
def wait_for_copies(flag, number):
    wait(flag, number)
    fence_async_shared()


@gluon.jit
def add_product(a, b, total):
    return warpgroup_mma(a, b, total)


@gluon.jit
def add_products(a, b, c, d, total):
    """The second starts before the first has ended."""
    return warpgroup_mma(c, d, warpgroup_mma(a, b, total, is_async=True))


@gluon.constexpr_function
def plain_layout(rank, warps):
    """In a matrix, a thread has 8 elements of a row, and 8 threads lie side by side."""
    if rank == 1:
        return gl.BlockedLayout([1], [32], [warps], [0])
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _division(shape, warps):
    """The warps along a product's rows and columns, and an instruction's columns. 256 would not fit the registers."""
    down = min(warps, max(shape[0], 64) // 16)
    return down, warps // down, min(max(shape[1], 64) * down // warps, 128)


@gluon.constexpr_function
def product_layout(shape, warps):
    down, across, width = _division(shape, warps)
    return gl.NVMMADistributedLayout([3, 0], [down, across], [16, width, 16])


@gluon.constexpr_function
def _with_lanes(shape, warps, lanes):
    """A product's layout, but with these steps, as rows and columns, between the threads of a warp."""
    down, across, width = _division(shape, warps)
    rows, columns = max(shape[0], 64), max(shape[1], 64)
    steps = [[0, 1 << bit] for bit in range(columns.bit_length() - 1)]
    steps += [[1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    between = [[16 << bit, 0] for bit in range(down.bit_length() - 1)] + [[0, width]] * (across - 1)
    own = [step for step in steps if step not in lanes and step not in between]
    return gl.DistributedLinearLayout(own, lanes, between, [], [rows, columns])


@gluon.constexpr_function
def _halfway_layout(shape, warps):
    return _with_lanes(shape, warps, [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]])


@gluon.constexpr_function
def memory_layout(shape, warps, is_f32):
    """A thread has 16 bytes of a row. In f32 eight lie side by side: atomic adds are fastest in runs of 128 bytes."""
    nearest = [[0, 8], [0, 4], [0, 16]] if is_f32 else [[0, 8], [0, 16], [1, 0]]
    return _with_lanes(shape, warps, [*nearest, [2, 0], [4, 0]])


@gluon.jit
def for_memory(x, LAYOUT: gl.constexpr):
    """Two exchanges within each warp. Triton would do both at once through shared memory, which the rings fill."""
    return gl.convert_layout(gl.convert_layout(x, _halfway_layout(x.shape, gl.num_warps())), LAYOUT)


@gluon.jit
def spread_to(x, SHAPE: gl.constexpr, LAYOUT: gl.constexpr):
    return gl.where(gl.full(SHAPE, True, gl.int1, LAYOUT), x, x)


@gluon.jit
def all_inside(index, EXTENT: gl.constexpr, BLOCK: gl.constexpr):
    """`index < EXTENT`, but a constant when the blocks end evenly, so that the compiler drops the mask."""
    if EXTENT % BLOCK == 0:
        mask = gl.full(index.shape, True, gl.int1, index.type.layout)
    else:
        mask = index < EXTENT
    return mask


@gluon.jit
def sigmoid(x):
    return 1 / (1 + gl.exp(-x))
