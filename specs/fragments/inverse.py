"""The inverse of a unit lower triangular matrix, from products alone.

They use the type `io` and the axis `row` of the spec that imports them, with its twins `col` and `mid`. A matrix is
[row, col], and has at most 64 rows.
"""


@fragment
def times(a, b):
    return dot(rename(a, col=mid), rename(b, row=mid), over=mid, dtype=io)


@fragment
def diagonal_blocks(x, size):
    return where(floor(position(row) / size) == floor(position(col) / size), x, 0.0)


@fragment
def doubled(a, minus, two):
    """Newton's step towards the inverse of -minus. From one that is right in diagonal blocks, it doubles them."""
    with cube("check"):
        near = times(minus, a)
    with cube("mend"):
        mended = times(a, two) + times(a, near)
    return mended


@fragment
def unit_inverse(lower):
    """(I + lower)^-1, in the vector stage that has formed `lower`.

    Two steps for each size of block keep every power of a block below the fourth. Powers of the whole matrix would
    grow like binomial coefficients where keys are alike. The last step has the matrix in two pieces, and squares the
    error that rounding to `io` has left, so the result is good to better than its own rounding.
    """
    with vector("triangle"):
        one = where(position(row) == position(col), 1.0, 0.0)
        two, minus = 2 * one, -one - lower
        by2, minus4, minus16 = one - diagonal_blocks(lower, 2), diagonal_blocks(minus, 4), diagonal_blocks(minus, 16)
        rest = minus - rounded(minus, io)
    by4 = doubled(by2, minus4, two)
    by8 = doubled(by4, minus16, two)
    by16 = doubled(by8, minus16, two)
    by32 = doubled(by16, minus, two)
    by64 = doubled(by32, minus, two)
    with cube("exact_check"):
        near = times(minus, by64) + times(rest, by64)
    with cube("exact_mend"):
        inverse = times(by64, two) + times(by64, near)
    return inverse
