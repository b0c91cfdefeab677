"""The delta rule's state: its scans, and the gradients that pass through it.

One decay for each head is one for each channel, broadcast. These use what `delta.py` does, and its `mixed`. The scans
write what each chunk sees if `keep` is set. A spec that imports them names the types in their signatures, and has the
fragments `scan_factors(f)` and `scan_back_factors(f)`, which give the factors of the queries and of the keys.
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


@kernel(tasks=(sequence, vhead, blocks(vdim)))
def scan(q: Optional[ScanKeys], k: ScanKeys, w: HeadKeys, u: Values, scores: Optional[Squares], f: ScanFactors,
         lasting: Decays, start: Optional[State], keep: bool, finish: bool,
         h: Optional[Out[States]], v_new: Optional[Out[Values]], o: Optional[Out[Values]], end: Optional[Out[State]]):
    state = carry(start if start else 0.0, dim, vdim)
    for _ in chunk:
        gain, tail = scan_factors(f)
        state = advance(state, q, k, w, u, scores, gain, tail, lasting, h, v_new, o)
    with vector("finish", split=vdim):
        if finish:
            end = state


@kernel(tasks=(sequence, vhead, blocks(source)))
def scan_identity(k: ScanKeys, w: HeadKeys, f: ScanFactors, lasting: Decays, end: Out[Transition]):
    state = carry(where(position(dim) == position(source), 1.0, 0.0), dim, source)
    for _ in chunk:
        gain, tail = scan_factors(f)
        state = compose(state, k, w, tail, lasting, source)
    with vector("finish", split=source):
        end = state


@kernel(tasks=(sequence, vhead, blocks(vdim)))
def scan_back(q: ScanKeys, k: ScanKeys, w: HeadKeys, do: Values, dv_local: Values, f: ScanFactors, lasting: Decays,
              dend: Optional[State], keep: bool,
              dh: Optional[Out[States]], du: Optional[Out[Values]], dstart: Out[State]):
    dstate = carry(dend if dend else 0.0, dim, vdim)
    for _ in reversed(chunk):
        gain, tail = scan_back_factors(f)
        dstate = retreat(dstate, q, k, w, do, dv_local, gain, tail, lasting, dh, du)
    with vector("finish", split=vdim):
        dstart = dstate


# With few heads, each core takes a share of a sequence. It sums its share up as a map from the state that enters to the
# one that leaves, those maps are applied in turn, and each share is scanned from its own true state.


@kernel(tasks=(sequence, share, vhead, blocks(vdim)))
def scan_share(q: Optional[ScanKeys], k: ScanKeys, w: HeadKeys, u: Values, scores: Optional[Squares], f: ScanFactors,
               lasting: Decays, start: Optional[Shares], keep: bool, h: Optional[Out[States]],
               v_new: Optional[Out[Values]], o: Optional[Out[Values]], end: Out[Shares]):
    divide(chunk, among=share)
    state = carry(start if start else 0.0, dim, vdim)
    for _ in chunk:
        gain, tail = scan_factors(f)
        state = advance(state, q, k, w, u, scores, gain, tail, lasting, h, v_new, o)
    with vector("finish", split=vdim):
        end = state


@kernel(tasks=(sequence, share, vhead, blocks(source)))
def share_identity(k: ScanKeys, w: HeadKeys, f: ScanFactors, lasting: Decays, end: Out[Transitions]):
    divide(chunk, among=share)
    state = carry(where(position(dim) == position(source), 1.0, 0.0), dim, source)
    for _ in chunk:
        gain, tail = scan_factors(f)
        state = compose(state, k, w, tail, lasting, source)
    with vector("finish", split=source):
        end = state


@kernel(tasks=(sequence, share, vhead, blocks(vdim)))
def scan_share_back(q: ScanKeys, k: ScanKeys, w: HeadKeys, do: Values, dv_local: Values, f: ScanFactors,
                    lasting: Decays, dend: Optional[Shares], keep: bool,
                    dh: Optional[Out[States]], du: Optional[Out[Values]], dstart: Out[Shares]):
    divide(chunk, among=share)
    dstate = carry(dend if dend else 0.0, dim, vdim)
    for _ in reversed(chunk):
        gain, tail = scan_back_factors(f)
        dstate = retreat(dstate, q, k, w, do, dv_local, gain, tail, lasting, dh, du)
    with vector("finish", split=vdim):
        dstart = dstate


@fragment
def hand_on(state, matrix, offset, entering):
    with vector("state", split=vdim):
        entering, wide = state, rename(state * 1.0, dim=source)
    with cube("product"):
        moved = dot(matrix, wide, over=source)
    with vector("add", split=vdim):
        after = moved + offset
    return after


@kernel(tasks=(sequence, vhead, blocks(vdim)))
def link(offset: Shares, matrix: Transitions, start: Optional[State], finish: bool,
         entering: Out[Shares], end: Optional[Out[State]]):
    state = carry(start if start else 0.0, dim, vdim)
    for _ in share:
        state = hand_on(state, matrix, offset, entering)
    with vector("finish", split=vdim):
        if finish:
            end = state


@kernel(tasks=(sequence, vhead, blocks(vdim)))
def link_back(offset: Shares, matrix: f32[sequence, share, vhead, source, dim], dend: Optional[State],
              leaving: Out[Shares], dstart: Out[State]):
    dstate = carry(dend if dend else 0.0, dim, vdim)
    for _ in reversed(share):
        dstate = hand_on(dstate, matrix, offset, leaving)
    with vector("finish", split=vdim):
        dstart = dstate


schedule(scan, ascend, block={vdim: auto(128)}, tile={dim: auto}, lead=auto, interleave=3, spread=vdim,
         typical={head: 72, token: 2048})
schedule(scan_identity, ascend, block={source: auto(128)}, tile={dim: auto}, lead=auto, interleave=3, spread=source,
         typical={head: 72, token: 2048})
schedule(scan_back, ascend, block={vdim: auto(128)}, tile={dim: auto}, lead={"state": 2, "recall": 1, "values": 1},
         interleave=3, spread=vdim, typical={head: 72, token: 2048})
schedule(scan_share, ascend, block={vdim: auto(128)}, tile={dim: auto}, lead=auto, interleave=4, typical={head: 8})
schedule(share_identity, ascend, block={source: auto(128)}, tile={dim: auto}, lead=auto, interleave=4,
         typical={head: 8})
schedule(scan_share_back, ascend, block={vdim: auto(128)}, tile={dim: auto},
         lead={"state": 2, "recall": 1, "values": 1}, interleave=4, typical={head: 8})
schedule(link, ascend, block={vdim: auto(64)}, typical={head: 8})
schedule(link_back, ascend, block={vdim: auto(64)}, typical={head: 8})

schedule(scan, cuda, block={vdim: auto(64)}, spread=vdim, warps=per_thread(128), stages=3)
schedule(scan_identity, cuda, block={source: auto(64)}, spread=source, stages=3)
schedule(scan_back, cuda, block={vdim: auto(64)}, spread=vdim, warps=per_thread(128), stages=3)
schedule(scan_share, cuda, block={vdim: auto(128)}, warps=per_thread(128), stages=3, typical={head: 8})
schedule(share_identity, cuda, block={source: auto(128)}, warps=per_thread(128), stages=3, typical={head: 8})
schedule(scan_share_back, cuda, block={vdim: auto(128)}, warps=per_thread(128), stages=3, typical={head: 8})
schedule(link, cuda, block={vdim: auto(16)}, stages=1, typical={head: 8})
schedule(link_back, cuda, block={vdim: auto(16)}, stages=1, typical={head: 8})
