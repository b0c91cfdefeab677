"""DeepSeek V3.2's sparse attention: all heads share the latent keys that a list names, each with a rope part."""

from fragments.masks import used_length

sequence = axis("batch_size", dynamic=True, at_most=16777216, typical=1)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=4096)
past = axis("keys", ragged=sequence, at_most=16777216, typical=4096)
head = axis("heads", at_most=256, typical=64)
slot = axis("topk", at_most=65536, typical=2048)
dim = axis("head_dim", at_most=512, typical=512)
rope = axis("rope_dim", at_most=128, typical=64)
term = parts(top=1, log_total=1, delta=1)  # the sum of the first two would be rounded

io = dtype(bf16, f16, f32)

Queries, QueryRopes = io[sequence, token, head, dim], io[sequence, token, head, rope]
Keys, KeyRopes = io[sequence, past, dim], io[sequence, past, rope]
KeySums, RopeSums = f32[sequence, past, dim], f32[sequence, past, rope]
Lists, Reach, Heads = i32[sequence, token, slot], i32[sequence, token], f32[sequence, token, head]
Lifts = Optional[f32[sequence, token]]
Scores, Terms = io[sequence, token, slot, head], f32[sequence, token, term, head]

HUGE = 1e30  # stands for infinity where a difference of two could arise
REST = 1024.0  # keeps what the output's rounding has lost within the range of f16


@kernel(tasks=(sequence, token))
def find_reach(used_q: Optional[i32[sequence]], used_keys: Optional[i32[sequence]], causal: bool, reach: Out[Reach]):
    """How many keys each query sees."""
    with vector("masks"):
        i, queries, keys = position(token), used_length(used_q, token), used_length(used_keys, past)
        reach = where(i < queries, i + keys - queries + 1 if causal else keys, 0)


@fragment
def named(key, key_rope, idx):
    with vector("gather", split=slot):
        rows, ropes = gather(key, past=idx), gather(key_rope, past=idx)
    return rows, ropes


@fragment
def attend(q, q_rope, rows, ropes, values, idx, scale, top, total, held, acc):
    """A step of the online softmax. `held` is the total of the weights as they are multiplied."""
    with cube("scores"):
        z = dot(q, rows, over=dim) + dot(q_rope, ropes, over=rope)
    with vector("softmax", split=head):
        logits = where(within(idx, past), z * scale, -inf)
        peak = maximum(top, max(logits, over=slot))
        p, keep = exp(logits - peak), exp(top - peak)
        total_next, held_next = total * keep + sum(p, over=slot), held * keep + sum(rounded(p, io), over=slot)
    with cube("mix"):
        part = dot(p, values, over=slot)
    with vector("add", split=head):
        acc_next = acc * keep + part
    return peak, total_next, held_next, acc_next


@fragment
def finish(top, total, held, acc, out, rest, tops, totals):
    """Where the values are alike, the keys' gradients need more of the output than its type holds."""
    with vector("finish", split=head):
        mean = acc * where(total == 0, 0.0, 1 / held)
        out, rest = mean, (mean - rounded(mean, io)) * REST
        tops, totals = where(total == 0, 0.0, top), total


@kernel(tasks=(sequence, token, blocks(head)))
def forward(q: Queries, q_rope: QueryRopes, key: Keys, key_rope: KeyRopes, idx: Lists, reach: Reach, scale: f32,
            out: Out[Queries], rest: Out[Queries], tops: Out[Heads], totals: Out[Heads]):
    window(past, 0, reach)
    top, total, held, acc = carry(-HUGE, head), carry(0.0, head), carry(0.0, head), carry(0.0, head, dim)
    for _ in blocks(slot):
        rows, ropes = named(key, key_rope, idx)
        top, total, held, acc = attend(q, q_rope, rows, ropes, rows, idx, scale, top, total, held, acc)
    finish(top, total, held, acc, out, rest, tops, totals)


@kernel(tasks=(sequence, token, blocks(head)))
def forward_apart(q: Queries, q_rope: QueryRopes, key: Keys, key_rope: KeyRopes, value: Keys, idx: Lists, reach: Reach,
                  scale: f32, out: Out[Queries], rest: Out[Queries], tops: Out[Heads], totals: Out[Heads]):
    """The same, where the values are not the keys."""
    window(past, 0, reach)
    top, total, held, acc = carry(-HUGE, head), carry(0.0, head), carry(0.0, head), carry(0.0, head, dim)
    for _ in blocks(slot):
        rows, ropes = named(key, key_rope, idx)
        with vector("gather", split=slot):
            values = gather(value, past=idx)
        top, total, held, acc = attend(q, q_rope, rows, ropes, values, idx, scale, top, total, held, acc)
    finish(top, total, held, acc, out, rest, tops, totals)


@kernel(tasks=(sequence, token, blocks(head)))
def row_terms(out: Queries, rest: Optional[Queries], dout: Queries, tops: Heads, totals: Heads, terms: Out[Terms]):
    with vector("terms"):
        terms.top, terms.log_total = tops, log(where(totals == 0, 1.0, totals))
        terms.delta = sum((out + rest * (1 / REST) if rest else out) * dout, over=dim)


@fragment
def nearest_to_zero(least, most):
    """Within the range of a channel. No key is further from it than from 0, whatever the unused ones hold."""
    nearest = maximum(least, 0.0) + minimum(most, 0.0)
    return where(abs(nearest) < inf, nearest, 0.0)


@kernel(tasks=(sequence, blocks(dim)))
def common_part(key: Keys, common: Out[f32[sequence, dim]]):
    """The scores' gradients should add up to 0. Their excess is multiplied by what the keys have in common."""
    least, most = carry(inf, dim), carry(-inf, dim)
    for _ in blocks(past):
        with vector("range"):
            least, most = minimum(least, min(key, over=past)), maximum(most, max(key, over=past))
    with vector("finish"):
        common = nearest_to_zero(least, most)


@kernel(tasks=(sequence, blocks(rope)))
def common_rope(key_rope: KeyRopes, common: Out[f32[sequence, rope]]):
    least, most = carry(inf, rope), carry(-inf, rope)
    for _ in blocks(past):
        with vector("range"):
            least, most = minimum(least, min(key_rope, over=past)), maximum(most, max(key_rope, over=past))
    with vector("finish"):
        common = nearest_to_zero(least, most)


@kernel(tasks=(sequence, blocks(past)))
def centre(key: Keys, common: f32[sequence, dim], own: Out[Keys]):
    own = key - common


@kernel(tasks=(sequence, blocks(past)))
def centre_rope(key_rope: KeyRopes, common: f32[sequence, rope], own: Out[KeyRopes]):
    own = key_rope - common


@kernel(tasks=(sequence, blocks(dim)))
def find_peaks(values: Keys, peaks: Out[f32[sequence, dim]]):
    most = carry(0.0, dim)
    for _ in blocks(past):
        with vector("range"):
            most = maximum(most, max(where(abs(values) < inf, abs(values), 0.0), over=past))
    with vector("finish"):
        peaks = most


@kernel(tasks=(sequence, token))
def find_lifts(dout: Queries, peaks: f32[sequence, dim], scale: f32, lift: Out[f32[sequence, token]]):
    """A factor that takes a query's weights or its scores' gradients to the top of f16's range."""
    with vector("bound"):
        bound = max(sum(abs(dout) * peaks, over=dim), over=head) * (2 * abs(scale))
        lift = 32768 / where((bound > 1) & (bound < inf), bound, 1.0)


@fragment
def lowered(x, lift):
    return x * (1 / lift) if lift else x


@fragment
def score_gradients(q, q_rope, rows, ropes, values, idx, dout, terms, scale, lift):
    """The weights once more, and the gradient of the unscaled scores: both times `lift`."""
    with cube("scores"):
        z, dp = dot(rows, q, over=dim) + dot(ropes, q_rope, over=rope), dot(values, dout, over=dim)
    with vector("weights", split=slot):
        weights = exp(where(within(idx, past), z * scale - terms.top - terms.log_total, -inf))
        p = weights * lift if lift else weights
        ds = where(within(idx, past), p * (dp - terms.delta) * scale, 0.0)
    return p, ds


@fragment
def row_gradients(q, q_rope, dout, p, ds):
    with cube("keys"):
        drows, dropes = dot(ds, q, over=head) + dot(p, dout, over=head), dot(ds, q_rope, over=head)
    return drows, dropes


@fragment
def add_to_keys(drows, dropes, idx, lift, dkey, dkey_rope):
    with vector("scatter", split=slot):
        scatter_add(dkey, lowered(drows, lift), past=idx)
        scatter_add(dkey_rope, lowered(dropes, lift), past=idx)


@kernel(tasks=(sequence, token, blocks(head)))
def all_gradients(q: Queries, q_rope: QueryRopes, key: Keys, key_rope: KeyRopes, idx: Lists, reach: Reach,
                  dout: Queries, terms: Terms, scale: f32, lift: Lifts, dq: Out[Queries], dq_rope: Out[QueryRopes],
                  excess: Sum[Heads], dkey: Sum[KeySums], dkey_rope: Sum[RopeSums]):
    """In one pass, so that each key is gathered once."""
    window(past, 0, reach)
    acc, rope_acc = carry(0.0, head, dim), carry(0.0, head, rope)
    for _ in blocks(slot):
        rows, ropes = named(key, key_rope, idx)
        p, ds = score_gradients(q, q_rope, rows, ropes, rows, idx, dout, terms, scale, lift)
        with vector("weights", split=slot):
            excess += sum(lowered(rounded(ds, io), lift), over=slot)
        drows, dropes = row_gradients(q, q_rope, dout, p, ds)
        with cube("queries"):
            part, rope_part = dot(ds, rows, over=slot), dot(ds, ropes, over=slot)
        add_to_keys(drows, dropes, idx, lift, dkey, dkey_rope)
        with vector("add", split=head):
            acc, rope_acc = acc + part, rope_acc + rope_part
    with vector("finish", split=head):
        dq, dq_rope = lowered(acc, lift), lowered(rope_acc, lift)


@kernel(tasks=(sequence, token, blocks(head)))
def correct(rough: Queries, rough_rope: QueryRopes, excess: Heads, common: f32[sequence, dim],
            common_ropes: f32[sequence, rope], dq: Out[Queries], dq_rope: Out[QueryRopes]):
    """`excess` is complete only once both vector cores have finished."""
    with vector("correct"):
        dq, dq_rope = rough - excess * common, rough_rope - excess * common_ropes


# A GPU's registers cannot hold dq beside the keys' gradient. The scores' gradient then passes through memory.
@kernel(tasks=(sequence, token, blocks(head), blocks(slot)))
def key_gradients(q: Queries, q_rope: QueryRopes, key: Keys, key_rope: KeyRopes, idx: Lists, reach: Reach,
                  dout: Queries, terms: Terms, scale: f32, lift: Lifts, dscores: Out[Scores], dkey: Sum[KeySums],
                  dkey_rope: Sum[RopeSums]):
    window(past, 0, reach)
    rows, ropes = named(key, key_rope, idx)
    p, ds = score_gradients(q, q_rope, rows, ropes, rows, idx, dout, terms, scale, lift)
    with vector("weights", split=slot):
        dscores = ds
    drows, dropes = row_gradients(q, q_rope, dout, p, ds)
    add_to_keys(drows, dropes, idx, lift, dkey, dkey_rope)


@kernel(tasks=(sequence, token, blocks(head), blocks(slot)))
def key_gradients_apart(q: Queries, q_rope: QueryRopes, key: Keys, key_rope: KeyRopes, value: Keys, idx: Lists,
                        reach: Reach, dout: Queries, terms: Terms, scale: f32, lift: Lifts, dscores: Out[Scores],
                        dkey: Sum[KeySums], dkey_rope: Sum[RopeSums], dvalue: Sum[KeySums]):
    window(past, 0, reach)
    rows, ropes = named(key, key_rope, idx)
    with vector("gather", split=slot):
        values = gather(value, past=idx)
    p, ds = score_gradients(q, q_rope, rows, ropes, values, idx, dout, terms, scale, lift)
    with vector("weights", split=slot):
        dscores = ds
    with cube("keys"):
        drows, dropes, dvalues = dot(ds, q, over=head), dot(ds, q_rope, over=head), dot(p, dout, over=head)
    add_to_keys(drows, dropes, idx, lift, dkey, dkey_rope)
    with vector("scatter", split=slot):
        scatter_add(dvalue, lowered(dvalues, lift), past=idx)


@fragment
def through_keys(keys, idx, ds, acc, excess):
    with vector("gather", split=slot):
        rows = gather(keys, past=idx)
    with cube("queries"):
        part = dot(ds, rows, over=slot)
    with vector("add", split=head):
        acc_next, excess_next = acc + part, excess + sum(ds, over=slot)
    return acc_next, excess_next


@kernel(tasks=(sequence, token, blocks(head), blocks(dim)))
def query_gradient(key: Keys, idx: Lists, reach: Reach, ds: Scores, lift: Lifts, common: Optional[f32[sequence, dim]],
                   dq: Out[Queries]):
    window(past, 0, reach)
    acc, excess = carry(0.0, head, dim), carry(0.0, head)
    for _ in blocks(slot):
        acc, excess = through_keys(key, idx, ds, acc, excess)
    with vector("finish", split=head):
        dq = lowered(acc - excess * common if common else acc, lift)


@kernel(tasks=(sequence, token, blocks(head)))
def rope_gradient(key_rope: KeyRopes, idx: Lists, reach: Reach, ds: Scores, lift: Lifts,
                  common: Optional[f32[sequence, rope]], dq_rope: Out[QueryRopes]):
    window(past, 0, reach)
    acc, excess = carry(0.0, head, rope), carry(0.0, head)
    for _ in blocks(slot):
        acc, excess = through_keys(key_rope, idx, ds, acc, excess)
    with vector("finish", split=head):
        dq_rope = lowered(acc - excess * common if common else acc, lift)


schedule(forward, ascend, block={head: auto(64), slot: auto(1024)},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "softmax": {head: auto(16)},
               "mix": {dim: auto, slot: auto(128)}, "add": {head: auto(16)}},
         buffers={z: ring(1), part: ring(1)}, lead={"gather": 2, "scores": 1, "softmax": 1})
schedule(all_gradients, ascend, block={head: auto(64), slot: auto(1024)},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "weights": {slot: auto(128)},
               "keys": {dim: auto(256), slot: auto(128)}, "queries": {dim: auto(256), slot: auto(128)},
               "scatter": {slot: auto(16)}, "add": {head: auto(16)}},
         buffers={z: ring(1), dp: ring(1), ds: ring(3, io), drows: ring(1), dropes: ring(1), part: ring(1),
                  rope_part: ring(1)},
         lead={"gather": 2, "scores": 1, "weights": 1}, accumulators=2)

schedule(forward, cuda, block={head: padded(64), slot: auto(64)}, detach=("scores", "softmax"), warps=per_thread(128),
         stages=2)
schedule(forward, hopper, groups=[("scores", "softmax"), ("mix", "add", "finish")],
         buffers={p: ring(auto(2)), keep: ring(auto(2))}, when=dim > 256)
schedule(key_gradients, cuda, block={head: auto(64), slot: auto(128)}, tile={dim: auto(64)}, warps=4, stages=3)
schedule(key_gradients_apart, cuda, block={head: auto(64), slot: auto(128)}, tile={dim: auto(64)}, warps=4, stages=3)
schedule(query_gradient, cuda, block={head: auto(64), dim: auto(256), slot: auto(32)}, warps=4, stages=5)


@operator
def latent_sparse_attention(
        query: Queries, query_rope: QueryRopes, key: io[sequence, past, 1, dim], key_rope: io[sequence, past, 1, rope],
        sparse_indices: i32[sequence, token, 1, slot], scale: f32, *,
        value: Optional[io[sequence, past, 1, dim]] = None, causal: bool = True, query_ends: Ends[token] = None,
        key_ends: Ends[past] = None, seqused_q: Optional[i32[sequence]] = None,
        seqused_kv: Optional[i32[sequence]] = None, layout: layouts("BSND", "TND") = "BSND"):
    """Attention of query [B, S, N, D] over the rows of key [B, L, 1, D] that sparse_indices [B, S, 1, K] names.

    The logits are scale * (query . key + query_rope . key_rope). The keys are the values too, unless `value` is given.
    Returns the output like query, and the softmax's maximum and sum, which are f32 [B, 1, S, N].
    """
    reach = find_reach(seqused_q, seqused_kv, causal)
    if value:
        out, rest, tops, totals = forward_apart(query, query_rope, key, key_rope, value, sparse_indices, reach, scale)
    else:
        out, rest, tops, totals = forward(query, query_rope, key, key_rope, sparse_indices, reach, scale)
    return out, tops[sequence, 1, token, head], totals[sequence, 1, token, head]


@fragment
def narrow_range():
    if io == f16:
        peaks = find_peaks(value) if value else find_peaks(key)
        lift = find_lifts(dout, peaks, scale)


@fragment
def apart(key, key_rope, common, common_ropes):
    for _ in chunks(token):
        dscores, key_sums, rope_sums, value_sums = key_gradients_apart(
            query, query_rope, key, key_rope, value, sparse_indices, reach, dout, terms, scale, lift)
        dq = query_gradient(key, sparse_indices, reach, dscores, lift, common)
        dq_rope = rope_gradient(key_rope, sparse_indices, reach, dscores, lift, common_ropes)
    dvalue = rounded(value_sums, io)


@fragment
def through_memory(key, key_rope, common, common_ropes):
    for _ in chunks(token):
        ds, key_sums, rope_sums = key_gradients(
            query, query_rope, key, key_rope, sparse_indices, reach, dout, terms, scale, lift)
        dq = query_gradient(key, sparse_indices, reach, ds, lift, common)
        dq_rope = rope_gradient(key_rope, sparse_indices, reach, ds, lift, common_ropes)


@fragment
def centred():
    """No gradient depends on what the keys share. Left in, it makes logits so large that f32 rounds them coarsely."""
    shift = common_part(key)
    rope_shift = common_rope(key_rope)
    own = centre(key, shift)
    own_rope = centre_rope(key_rope, rope_shift)
    if value:
        own_out, own_rest, own_tops, own_totals = forward_apart(
            query, query_rope, own, own_rope, value, sparse_indices, reach, scale)
    else:
        own_out, own_rest, own_tops, own_totals = forward(
            query, query_rope, own, own_rope, sparse_indices, reach, scale)
    terms = row_terms(own_out, own_rest, dout, own_tops, own_totals)


@backward(latent_sparse_attention)
def gradients(dout: Grad[out]):
    if io == f32:
        centred()
    else:
        own, own_rope = key, key_rope
        terms = row_terms(out, rest, dout, tops, totals)
    common = common_part(own)
    common_ropes = common_rope(own_rope)
    narrow_range()
    if value:
        apart(own, own_rope, common, common_ropes)
    elif ascend:
        rough, rough_rope, excess, key_sums, rope_sums = all_gradients(
            query, query_rope, own, own_rope, sparse_indices, reach, dout, terms, scale, lift)
        dq, dq_rope = correct(rough, rough_rope, excess, common, common_ropes)
    else:
        through_memory(own, own_rope, common, common_ropes)
    dkey = rounded(key_sums, io)
    dkey_rope = rounded(rope_sums, io)
    return {query: dq, query_rope: dq_rope, key: dkey, key_rope: dkey_rope, value: dvalue}


@operator(differentiable=False)
def latent_sparse_attention_grad(
        query: Queries, query_rope: QueryRopes, key: io[sequence, past, 1, dim], key_rope: io[sequence, past, 1, rope],
        sparse_indices: i32[sequence, token, 1, slot], scale: f32, dout: Queries, out: Queries,
        softmax_max: f32[sequence, 1, token, head], softmax_sum: f32[sequence, 1, token, head], *,
        value: Optional[io[sequence, past, 1, dim]] = None, causal: bool = True, query_ends: Ends[token] = None,
        key_ends: Ends[past] = None, seqused_q: Optional[i32[sequence]] = None,
        seqused_kv: Optional[i32[sequence]] = None, layout: layouts("BSND", "TND") = "BSND"):
    """The gradients of query, query_rope, key, key_rope and value, or None for the last.

    The output and the statistics may be those of a softmax over more keys, as when each rank has some of them.
    """
    reach = find_reach(seqused_q, seqused_kv, causal)
    terms = row_terms(out, None, dout, softmax_max, softmax_sum)
    narrow_range()
    if value:
        apart(key, key_rope, None, None)
    elif ascend:
        dq, dq_rope, _, key_sums, rope_sums = all_gradients(
            query, query_rope, key, key_rope, sparse_indices, reach, dout, terms, scale, lift)
    else:
        through_memory(key, key_rope, None, None)
    dkey = rounded(key_sums, io)
    dkey_rope = rounded(rope_sums, io)
    return (dq, dq_rope, dkey[sequence, past, 1, dim], dkey_rope[sequence, past, 1, rope],
            dvalue[sequence, past, 1, dim] if value else None)


variant(heads=64, topk=2048, head_dim=512, rope_dim=64)
