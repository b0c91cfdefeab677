"""The stages of attention for one block of keys, each of which is key and value alike.

They use the axes `head`, `slot`, `dim` and `share` of the spec that imports them.
"""


@fragment
def attend(q, rows, live, scale, top, total, acc):
    """A step of the online softmax: the greatest logit so far, and the weights and rows summed relative to it."""
    with cube("scores"):
        z = dot(q, rows, over=dim)
    with vector("softmax", split=head):
        logits = where(live, z * scale, -inf)
        peak = maximum(top, max(logits, over=slot))
        p, keep = exp(logits - peak), exp(top - peak)
        total_next = total * keep + sum(p, over=slot)
    with cube("mix"):
        part = dot(p, rows, over=slot)
    with vector("add", split=head):
        acc_next = acc * keep + part
    return peak, total_next, acc_next


@fragment
def all_weights(q, rows, live, scale, sink, keys):
    """Where a task holds all of a query's `keys`, it normalises their weights first, and the cube writes the result."""
    with cube("scores"):
        z = dot(q, rows, over=dim)
    with vector("softmax", split=head):
        logits = where(live, z * scale, -inf)
        peak = max(logits, over=keys)
        top = maximum(peak, sink)
        e = exp(logits - top)
        whole = sum(e, over=keys) + exp(sink - top)
        p, log_total = e * (1 / whole), top + log(whole)
    return p, log_total, peak


@fragment
def score_gradients(q, rows, live, dout, lse, delta, scale):
    """The weights once more, their gradient, and that of the unscaled scores."""
    with cube("scores"):
        z, dp = dot(rows, q, over=dim), dot(rows, dout, over=dim)
    with vector("weights", split=slot):
        p = exp(where(live, z * scale - lse, -inf))
        ds = p * (dp - delta) * scale
    return p, dp, ds


@fragment
def without_excess(dq, excess, out):
    """`delta` comes from the rounded output, so the scores' gradients miss the sum that they should have.

    Where the keys share much, that excess swamps dq. It lies along their mean, which is the output.
    """
    return dq - where(abs(excess) < inf, excess, 0.0) * out


@fragment
def row_gradients(q, dout, p, ds):
    with cube("keys"):
        drows = dot(ds, q, over=head) + dot(p, dout, over=head)
    return drows


@fragment
def portion(count):
    """This share's part of so many slots, as its first and its end."""
    quota = (count + 16 * share - 1) // (16 * share) * 16
    return position(share) * quota, minimum((position(share) + 1) * quota, count)


@fragment
def merge(tops, totals, accs, top, total, acc):
    """Like `attend`, for a share that has been through it."""
    with vector("merge"):
        peak = maximum(top, tops)
        weight, keep = exp(tops - peak), exp(top - peak)
        total_next, acc_next = total * keep + totals * weight, acc * keep + accs * weight
    return peak, total_next, acc_next
