"""Indices, slides, cuts and windows in one kernel."""

sequence = axis("batch_size", dynamic=True, at_most=1024, typical=2)
token = axis("tokens", ragged=sequence, at_most=65536, typical=40)
source = axis("sources", ragged=sequence, at_most=65536, typical=50)
row = axis("rows", one_of=16)
tap = axis("taps", at_most=8, typical=3)
dim = axis("width", at_most=64, typical=24)
piece = cut(token, row)
io = dtype(f32, f16)

Tokens, Sources, Taps = io[sequence, token, dim], io[sequence, source, dim], io[tap, dim]


@kernel(tasks=(sequence, blocks(token)))
def every_other(like: Tokens, x: Sources, first: i64, y: Out[Tokens], uses: Sum[f32[sequence, source, dim]]):
    """A computed index."""
    with vector("move"):
        at = 2 * position(token) + first
        y = where(within(at, source), gather(x, source=at), like)
        scatter_add(uses, like, source=at)


@kernel(tasks=(sequence, piece))
def convolve_and_sum(x: Tokens, w: Taps, y: Out[Tokens]):
    """A slide across a cut."""
    slide(token, tap)
    with vector("sums"):
        y = cumsum(sum(unfold(x) * w, over=tap), over=row)


@kernel(tasks=(sequence, piece))
def look_back(q: Tokens, k: Sources, w: Taps, reach: i64, y: Out[Tokens]):
    """A slide, a cut and a window that moves, in a pipeline."""
    slide(token, tap)
    window(source, position(token) - reach, position(token) + 1)
    total = carry(0.0, row, dim)
    for _ in blocks(source):
        with vector("convolve", split=row):
            smooth = sum(unfold(q) * w, over=tap)
        with cube("scores"):
            z = dot(smooth, k, over=dim)
        with vector("select", split=row):
            p = where(within(source), sigmoid(z), 0.0)
        with cube("mix"):
            part = dot(p, k, over=source)
        with vector("add", split=row):
            total += part
    with vector("finish", split=row):
        y = total


@kernel(tasks=sequence)
def add_pieces(x: Tokens, first: i64, y: Out[f32[sequence, dim]]):
    """A window on a cut's pieces."""
    window(piece, first, first + 2)
    total = carry(0.0, dim)
    for _ in piece:
        with vector("add"):
            total = total / 2 + sum(x, over=row)
    with vector("finish"):
        y = total


@kernel(tasks=(sequence, blocks(token)))
def double(x: Tokens, y: Out[Tokens]):
    with vector("double"):
        y = x * 2


widen = retype(double, y=Out[f32[sequence, token, dim]])

schedule(every_other, ascend, block={token: 16})
schedule(every_other, cuda, block={token: 16})
schedule(convolve_and_sum, ascend)
schedule(convolve_and_sum, cuda)
schedule(look_back, ascend, block={source: 16})
schedule(look_back, cuda, block={source: 16})
schedule(add_pieces, ascend)
schedule(add_pieces, cuda)
schedule(double, ascend)
schedule(double, cuda)
schedule(widen, ascend)
schedule(widen, cuda)


@operator
def strided(like: Tokens, x: Sources, first: integer() = -3, cu_tokens: Starts[token] = None,
            cu_sources: Starts[source] = None, layout: layouts("padded", "packed") = "padded"):
    y, uses = every_other(like, x, first)
    return y, uses


@operator
def summed(x: Tokens, w: Taps, bounds: Starts[token] = None):
    y = convolve_and_sum(x, w)
    return y


@operator
def looked_back(q: Tokens, k: Sources, w: Taps, reach: integer(0) = 20, cu_tokens: Starts[token] = None,
                cu_sources: Starts[source] = None, layout: layouts("padded", "packed") = "padded"):
    y = look_back(q, k, w, reach)
    return y


@operator
def two_pieces(x: Tokens, first: integer() = 1, bounds: Starts[token] = None):
    y = add_pieces(x, first)
    return y


@operator
def doubled(x: Tokens, twice: bool = False, bounds: Starts[token] = None):
    if twice and dim > 1:
        once = double(x)
    else:
        once = x
    y = widen(once)
    return y
