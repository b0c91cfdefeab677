"""What the delta rule's families share within a chunk.

They use the axes `token`, `chunk`, `row`, `col`, `dim` and `vdim` of the spec that imports them, and its type `io`;
`normalise` also `sequence`, `head`, `Keys` and `Norms`.

The norms of queries and keys scale rows and columns of the products. In f16, whose range is too small for that, they
are normalised in memory instead.
"""


@fragment
def last_row():
    """A sequence's last chunk may lack rows, which read as zeros."""
    return minimum(token - position(chunk) * row, row) - 1


@fragment
def inverse_root(squares):
    return rsqrt(squares + 1e-6)


@fragment
def inverse_norm(x):
    return inverse_root(sum(x * x, over=dim))


@fragment
def through_norm(dx, x):
    """From the gradient of x with its norm held fixed, the whole one."""
    return dx - x * (sum(dx * x, over=dim) / (sum(x * x, over=dim) + 1e-6))


@fragment
def through_unit(dy, y, r):
    """From the gradient of y, which is x times its inverse norm r, that of x."""
    return r * (dy - y * sum(dy * y, over=dim))


@fragment
def but_last(x):
    """For a sum over earlier rows. No row needs the last term, which can dwarf the others."""
    return where(position(row) < last_row(), x, 0.0)


@fragment
def mixed(matrix, x):
    return dot(matrix, rename(x, row=col), over=col, dtype=io)


@fragment
def mixed_back(matrix, x):
    """By the transpose."""
    return dot(rename(matrix, row=col, col=row), rename(x, row=col), over=col, dtype=io)


@fragment
def through_values(inverse, du, do, v_new):
    """The gradient of the values before they are mixed, that of the scores, and minus that of the triangle."""
    with cube("unmix"):
        x = mixed_back(inverse, du)
    with cube("pairs"):
        dscores = dot(do, rename(v_new, row=col), over=vdim)
        dlower = dot(x, rename(v_new, row=col), over=vdim)
    return x, dscores, dlower


@kernel(tasks=(sequence, blocks(token), head))
def normalise(x: Keys, y: Out[Keys], r: Out[Norms]):
    with vector("norm"):
        shrink = inverse_norm(x)
        y, r = x * shrink, shrink
