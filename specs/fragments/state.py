"""The delta rule's state: one chunk of each scan, and the gradients that pass through it.

One decay for each head is one for each channel, broadcast. These use what `delta.py` does, and its `mixed`. The scans
write what each chunk sees if their kernel's flag `keep` is set.
"""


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
def through_state(do, v_new, x, h, dh):
    """What queries and keys get by reading the state, by writing it, and (negated) by erasing from it."""
    with cube("states"):
        reading, writing, erasing = dot(do, h, over=vdim), dot(v_new, dh, over=vdim), dot(x, h, over=vdim)
    return reading, writing, erasing
