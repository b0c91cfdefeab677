"""The stages of the delta rule that its families share. One decay for each head is one for each channel, broadcast.

They use the axes `token`, `chunk`, `row`, `col`, `dim` and `vdim` of the spec that imports them, and its type `io`.
Queries and keys are never normalised in memory: their norms scale rows and columns of the products.
"""


@fragment
def last_row():
    """A sequence's last chunk may lack rows, which read as zeros."""
    return minimum(token - position(chunk) * row, row) - 1


@fragment
def inverse_norm(x):
    return rsqrt(sum(x * x, over=dim) + 1e-6)


@fragment
def through_norm(dx, x):
    """From the gradient of x with its norm held fixed, the whole one."""
    return dx - x * (sum(dx * x, over=dim) / (sum(x * x, over=dim) + 1e-6))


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
def advance(state, q, k, w, u, scores, gain, tail, lasting, h, v_new, o):
    """One chunk of the scan. q and k take the factors `gain` and `tail`, and the state the factor `lasting`."""
    with vector("state", split=vdim):
        entering = state
        if keep:
            h = entering
    with cube("recall"):
        seen, recalled = dot(w, entering, over=dim), dot(q, entering, over=dim)
    with vector("values", split=vdim):
        fresh = u - seen
        written = tail * fresh
        if keep:
            v_new = fresh
    with cube("write"):
        added, local = dot(k, written, over=row), mixed(scores, fresh)
    with vector("advance", split=vdim):
        after = state * lasting + added
        if q:
            if scores:
                o = gain * recalled + local
    return after


@fragment
def compose(state, k, w, tail, lasting, width):
    """The same with no values, which from the identity gives the matrix that a run of chunks applies to a state.

    A chunk can erase nearly all of it, so what enters the products comes in two pieces.
    """
    with vector("state", split=width):
        entering, rest = state, state - rounded(state, io)
    with cube("recall"):
        seen = dot(w, entering, over=dim) + dot(w, rest, over=dim)
    with vector("values", split=width):
        written = -tail * seen
        remainder = written - rounded(written, io)
    with cube("write"):
        added = dot(k, written, over=row) + dot(k, remainder, over=row)
    with vector("advance", split=width):
        after = state * lasting + added
    return after


@fragment
def retreat(dstate, q, k, w, do, dv_local, gain, tail, lasting, dh, du):
    """One chunk of the scan's gradient."""
    with vector("state", split=vdim):
        leaving, asked = dstate, gain * do
        if keep:
            dh = leaving
    with cube("recall"):
        back = dot(k, leaving, over=dim)
    with vector("values", split=vdim):
        dfresh = dv_local + tail * back
        dseen = -dfresh
        if keep:
            du = dfresh
    with cube("write"):
        added = dot(q, asked, over=row) + dot(w, dseen, over=row)
    with vector("advance", split=vdim):
        before = dstate * lasting + added
    return before


@fragment
def through_values(inverse, du, do, v_new):
    """The gradient of the values before they are mixed, that of the scores, and minus that of the triangle."""
    with cube("unmix"):
        x = mixed_back(inverse, du)
    with cube("pairs"):
        dscores = dot(do, rename(v_new, row=col), over=vdim)
        dlower = dot(x, rename(v_new, row=col), over=vdim)
    return x, dscores, dlower


@fragment
def through_state(do, v_new, x, h, dh):
    """What queries and keys get by reading the state, by writing it, and (negated) by erasing from it."""
    with cube("states"):
        reading, writing, erasing = dot(do, h, over=vdim), dot(v_new, dh, over=vdim), dot(x, h, over=vdim)
    return reading, writing, erasing
