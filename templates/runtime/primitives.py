"""What kernels share."""

import triton
import triton.language as tl

try:
    import triton.language.extra.cann.extension as al
except ImportError:
    al = tl  # triton-ascend 3.2.0 keeps its extensions here. Upstream Triton never compiles the Ascend kernels.

LOG2E = tl.constexpr(1.4426950408889634)


@triton.jit
def inside(index, EXTENT: tl.constexpr, BLOCK: tl.constexpr):
    """`index < EXTENT`, but a constant when the blocks end evenly, so that the compiler drops the mask."""
    if EXTENT % BLOCK == 0:
        mask = tl.full(index.shape, 1, tl.int1)
    else:
        mask = index < EXTENT
    return mask


@triton.jit
def confine(position, least, most):
    """A position from a caller's tensor, brought within bounds that fit 32 bits."""
    return tl.minimum(tl.maximum(position, least), most).to(tl.int32)


@triton.jit
def floor_divide(a, b):
    """Triton's `//` rounds towards zero."""
    b = tl.where(b == 0, 1, b)
    quotient = a // b
    return tl.where((quotient * b != a) & ((a < 0) != (b < 0)), quotient - 1, quotient)


@triton.jit
def floor_divide_tiles(a, b):
    """The same without a comparison of two tiles of conditions, which back end 1.0.0 cannot compile."""
    b = tl.where(b == 0, 1, b)
    quotient = a // b
    rest = (a - quotient * b) * tl.where(b < 0, -1, 1)
    return tl.where(rest < 0, quotient - 1, quotient)


@triton.jit
def cumsum_before(x, AXIS: tl.constexpr, REVERSE: tl.constexpr):
    """The sums of the earlier terms. Taking each term off an inclusive sum would lose them beside a huge one."""
    _, before = tl.associative_scan((x, tl.zeros_like(x)), AXIS, _join_runs, reverse=REVERSE)
    return before


@triton.jit
def _join_runs(first, _, second, second_but_last):
    return first + second, first + second_but_last


@triton.jit
def shifted(x, REVERSE: tl.constexpr):
    """On Ascend: a tile with each row moved to the next, or in reverse to the one before, and zeros in their place."""
    moved = tl.zeros_like(x)
    if x.shape[0] > 1:
        rows = x.reshape([x.shape[0], x.numel // x.shape[0]])
        kept = al.extract_slice(rows, [1 if REVERSE else 0, 0], [rows.shape[0] - 1, rows.shape[1]], [1, 1])
        moved = al.insert_slice(tl.zeros_like(rows), kept, [0 if REVERSE else 1, 0], kept.shape, [1, 1]).reshape(
            x.shape
        )
    return moved


@triton.jit
def cumsum_by_product(x, PIECE: tl.constexpr, AXIS: tl.constexpr, REVERSE: tl.constexpr, OWN: tl.constexpr):
    """On tensor cores, from two pieces of x. `tl.cumsum` would pass all of it through shuffles and shared memory."""
    index = tl.arange(0, x.shape[AXIS])
    lead = index[None, :] - index[:, None] if REVERSE != AXIS else index[:, None] - index[None, :]
    triangle = tl.where(lead >= (0 if OWN else 1), 1.0, 0.0).to(PIECE)
    high = x.to(PIECE)
    low = (x - high.to(tl.float32)).to(PIECE)
    if AXIS == 0:
        total = tl.dot(triangle, low, tl.dot(triangle, high, input_precision="tf32x3"), input_precision="tf32x3")
    else:
        total = tl.dot(low, triangle, tl.dot(high, triangle, input_precision="tf32x3"), input_precision="tf32x3")
    return total


@triton.jit
def dot_in_pieces(a, b, total=None, ADD_OUTSIDE: tl.constexpr = False):
    """On a GPU. In f32 it adds up products that are 16 deep, so the sum has the same bits however it is tiled."""
    if a.dtype == tl.float32 and a.shape[1] > 16:
        a_first, a_second = tl.split(a.reshape([a.shape[0], 2, a.shape[1] // 2]).permute([0, 2, 1]))
        b_first, b_second = tl.split(b.reshape([2, b.shape[0] // 2, b.shape[1]]).permute([1, 2, 0]))
        result = dot_in_pieces(a_second, b_second, dot_in_pieces(a_first, b_first, total))
    elif a.dtype != tl.float32 and ADD_OUTSIDE:
        result = total + tl.dot(a, b, max_num_imprecise_acc=1)
    else:
        result = tl.dot(a, b, total, input_precision="tf32x3")  # which adds the total outside the tensor cores
    return result


@triton.jit
def only_live(rows, live):
    """On Ascend: zeros in place of the other rows, in one pass over the tile where a select would take three."""
    if rows.dtype != tl.float32:
        keep = tl.where(live, -1.0, 0.0).to(tl.int16)
    else:
        keep = tl.where(live, -1.0, 0.0).to(tl.int32)
    return (rows.to(keep.dtype, bitcast=True) & keep[:, None]).to(rows.dtype, bitcast=True)


@triton.jit
def formed_once(x):
    """Ascend's compiler would form each slice of a tile afresh from the loads, but stops at a reshape."""
    return x.reshape([x.numel]).reshape(x.shape)


@triton.jit
def vector_core(VECTOR_CORES: tl.constexpr):
    """Which of a program's vector cores this is."""
    if VECTOR_CORES == 2:
        # Triton looks up every `al.name` in a kernel, even in a dead branch, and 3.2.0 has no `sub_vec_id`.
        core = getattr(al, "sub_vec_id")().to(tl.int32)  # noqa: B009
    else:
        core = 0
    return core


@triton.jit
def forbid_halving(any_ptr, tasks):
    """Stores nothing, but makes the compiler leave all of a kernel's stores to one vector core.

    Without `sub_vec_id` it tries to halve the vector work itself, and the two cores then race on the rings. It gives up
    on meeting a scan, or on back end 1.1.0 a store of an odd size.
    """
    index, odd = tl.arange(0, 16), tl.arange(0, 3)
    tl.store(any_ptr + index, tl.cumsum(index.to(tl.float32), 0), mask=index < tl.minimum(tasks, 0))
    tl.store(any_ptr + odd, odd.to(tl.float32), mask=odd < tl.minimum(tasks, 0))


@triton.jit(do_not_specialize=["tasks"])
def count_atomics(square_ptr, product_ptr, count_ptr, tasks):
    """Adds 1 to each count, in a kernel that uses the cube too. See `Ascend.atomic_share`."""
    forbid_halving(count_ptr, tasks)
    index = tl.arange(0, 16)
    offsets = index[:, None] * 16 + index[None, :]
    square = tl.load(square_ptr + offsets)
    tl.store(product_ptr + offsets, tl.dot(square, square))
    tl.atomic_add(count_ptr + index, tl.full([16], 1.0, tl.float32))
