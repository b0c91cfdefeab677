"""Sparse flash attention with a sink: each query attends to the keys that its index list names."""

from fragments.attention import all_weights, attend, merge, portion, row_gradients, score_gradients, without_excess

token = axis("tokens", dynamic=True, typical=4096)
batch = axis("batch_size", dynamic=True, at_most=32768, typical=1)
key = axis("keys", dynamic=True, at_most=16777216, typical=5120)
head = axis("heads", at_most=256, typical=64)
slot = axis("topk", typical=640)
dim = axis("head_dim", at_most=1024, typical=512)
share = axis("shares", spare=(token, batch), at_most=16)

io = dtype(bf16, f16, f32)
logit = dtype(f32, bf16, f16)
index = dtype(i32, i64)

HUGE = 1e30  # an infinite sink acts as this one, so that no difference of infinities arises


@kernel(tasks=(token, batch, blocks(head)))
def forward(q: io[token, batch, head, dim], kv: io[key, batch, dim], sink: logit[head],
            idx: index[token, batch, slot], scale: f32,
            out: Out[io[token, batch, head, dim]], lse: Out[f32[token, batch, head]]):
    """Online softmax over blocks of slots. The sink is the first term, and has no value."""
    top = carry(clamp(sink, -HUGE, HUGE), head)
    total = carry(1.0, head)
    acc = carry(0.0, head, dim)
    for _ in blocks(slot):
        with vector("gather", split=slot):
            rows = gather(kv, key=idx)  # a slot out of range gives a row of zeros
        top, total, acc = attend(q, rows, within(idx, key), scale, top, total, acc)
    with vector("finish", split=head):
        out, lse = acc * (1 / total), top + log(total)


schedule(forward, ascend,
         block={head: auto(64), slot: auto(1024)},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "softmax": {head: auto(16)},
               "mix": {dim: auto, slot: auto(128)}, "add": {head: auto(16)}},
         buffers={rows: ring(3, io), z: ring(1, f32), p: ring(2, io), part: ring(1, f32)},
         lead={"gather": 2, "scores": 1, "softmax": 1},
         sync=[signal("gather", to="scores"),            # rows are ready
               signal("scores", to="softmax"),           # z is ready
               signal("softmax", to="mix"),              # p is ready
               signal("mix", to="add"),                  # part is ready
               signal("softmax", to="scores", ahead=1),  # z is free
               signal("add", to="mix", ahead=1),         # part is free
               signal("mix", to="softmax", ahead=2),     # p is free
               signal("mix", to="gather", ahead=3)])     # rows are free
schedule(forward, cuda, block={head: padded(64), slot: auto(64)}, two_powers=dim, detach=("scores", "softmax"),
         warps=per_thread(128), stages=2)
schedule(forward, hopper, groups=[("scores", "softmax"), ("mix", "add", "finish")], two_powers=dim,
         buffers={p: ring(auto(2))}, when=dim > 256)


@kernel(tasks=(token, batch, blocks(head)))
def forward_at_once(q: io[token, batch, head, dim], kv: io[key, batch, dim], sink: logit[head],
                    idx: index[token, batch, slot], scale: f32,
                    out: Out[io[token, batch, head, dim]], lse: Out[f32[token, batch, head]]):
    """For a short list."""
    with vector("gather", split=slot):
        rows = gather(kv, key=idx)
    p, log_total, peak = all_weights(q, rows, within(idx, key), scale, clamp(sink, -HUGE, HUGE), slot)
    with vector("softmax", split=head):
        lse = log_total
    with cube("mix"):
        out = dot(p, rows, over=slot)


schedule(forward_at_once, ascend, block={head: auto(64)},
         tile={"gather": {slot: auto(64)}, "scores": {slot: auto(256)}, "softmax": {head: auto(32)},
               "mix": {dim: auto, slot: auto(128)}},
         buffers={z: ring(1)}, lead={"gather": 2, "scores": 1, "softmax": 1})


@kernel(tasks=(token, batch, share, blocks(head)))
def attend_share(q: io[token, batch, head, dim], kv: io[key, batch, dim], idx: index[token, batch, slot], scale: f32,
                 tops: Out[f32[token, batch, share, head]], totals: Out[f32[token, batch, share, head]],
                 accs: Out[f32[token, batch, share, head, dim]]):
    """A few queries would leave most cores idle, so each core takes a share of one's slots."""
    first, end = portion(slot)
    window(slot, first, end)
    top, total, acc = carry(-HUGE, head), carry(0.0, head), carry(0.0, head, dim)
    for _ in blocks(slot):
        with vector("gather", split=slot):
            rows = gather(kv, key=idx)
        top, total, acc = attend(q, rows, within(idx, key), scale, top, total, acc)
    with vector("finish", split=head):
        tops, totals, accs = top, total, acc


@kernel(tasks=(token, batch, blocks(head)))
def join_shares(tops: f32[token, batch, share, head], totals: f32[token, batch, share, head],
                accs: f32[token, batch, share, head, dim], sink: logit[head],
                out: Out[io[token, batch, head, dim]], lse: Out[f32[token, batch, head]]):
    top, total, acc = carry(clamp(sink, -HUGE, HUGE), head), carry(1.0, head), carry(0.0, head, dim)
    for _ in share:
        top, total, acc = merge(tops, totals, accs, top, total, acc)
    with vector("finish"):
        out, lse = acc * (1 / total), top + log(total)


schedule(attend_share, ascend, block={head: auto(64), slot: 256},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "softmax": {head: auto(16)},
               "mix": {dim: auto, slot: auto(128)}, "add": {head: auto(16)}},
         buffers={rows: ring(2), z: ring(1), part: ring(1)})
schedule(attend_share, cuda, block={head: padded(64), slot: auto(64)}, two_powers=dim, detach=("scores", "softmax"),
         warps=per_thread(128), stages=2)
schedule(join_shares, ascend, block={head: auto(4)})
schedule(join_shares, cuda, block={head: auto(2)}, stages=5)


@kernel(tasks=(token, batch, blocks(head)))
def row_dots(out: io[token, batch, head, dim], dout: io[token, batch, head, dim],
             delta: Out[f32[token, batch, head]]):
    """The softmax's correction term."""
    with vector("delta"):
        delta = sum(out * dout, over=dim)


schedule(row_dots, ascend, block={head: auto})
schedule(row_dots, cuda, block={head: auto(8)})


@fragment
def through_block(q, kv, idx, dout, lse, delta, scale, dkv, acc, total):
    """What a block of slots adds to the gradients, and to the sum of the scores'."""
    with vector("gather", split=slot):
        rows = gather(kv, key=idx)
    p, dp, ds = score_gradients(q, rows, within(idx, key), dout, lse, delta, scale)
    drows = row_gradients(q, dout, p, ds)
    with cube("queries"):
        part = dot(ds, rows, over=slot)
    with vector("scatter", split=slot):
        scatter_add(dkv, drows, key=idx)
    with vector("total", split=head):
        total_next = total + sum(rounded(ds, io), over=slot)
    with vector("add", split=head):
        acc_next = acc + part
    return acc_next, total_next


@fragment
def corrected(acc, total, out, sink, lse, delta, scale):
    return without_excess(acc, total - scale * delta * exp(minimum(sink, HUGE) - lse), out)


@kernel(tasks=(token, batch, blocks(head)))
def dq_dkv(q: io[token, batch, head, dim], kv: io[key, batch, dim], idx: index[token, batch, slot],
           dout: io[token, batch, head, dim], lse: f32[token, batch, head], delta: f32[token, batch, head], scale: f32,
           out: io[token, batch, head, dim], sink: logit[head],
           dq: Out[io[token, batch, head, dim]], dkv: Sum[f32[key, batch, dim]]):
    """Both gradients in one pass, so that each key is gathered once."""
    acc, total = carry(0.0, head, dim), carry(0.0, head)
    for _ in blocks(slot):
        acc, total = through_block(q, kv, idx, dout, lse, delta, scale, dkv, acc, total)
    with vector("finish", split=head):
        dq = corrected(acc, total, out, sink, lse, delta, scale)


@kernel(tasks=(token, batch, blocks(head)))
def all_gradients(q: io[token, batch, head, dim], kv: io[key, batch, dim], idx: index[token, batch, slot],
                  dout: io[token, batch, head, dim], lse: f32[token, batch, head], scale: f32,
                  out: io[token, batch, head, dim], sink: logit[head], dq: Out[io[token, batch, head, dim]],
                  dkv: Sum[f32[key, batch, dim]], delta: Out[f32[token, batch, head]]):
    """The same with `row_dots`, for which warp groups have time while a task's operands arrive."""
    with vector("delta"):
        dots = sum(out * dout, over=dim)
        delta = dots
    acc, total = carry(0.0, head, dim), carry(0.0, head)
    for _ in blocks(slot):
        acc, total = through_block(q, kv, idx, dout, lse, dots, scale, dkv, acc, total)
    with vector("finish"):
        dq = corrected(acc, total, out, sink, lse, dots, scale)


schedule(dq_dkv, ascend,
         block={head: auto(64), slot: auto(1024)},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "weights": {slot: auto(128)},
               "keys": {dim: auto(256), slot: auto(128)}, "queries": {dim: auto(256), slot: auto(128)},
               "scatter": {slot: auto(16)}, "total": {slot: auto(128)}, "add": {head: auto(16)}},
         buffers={z: ring(1), dp: ring(1), ds: ring(3, io), drows: ring(1), part: ring(1)},
         lead={"gather": 2, "scores": 1, "weights": 1}, accumulators=2)
schedule(all_gradients, hopper,
         groups=[("delta", "scores", "weights", "queries", "total", "add", "finish"), ("keys", "scatter")],
         tile={"keys": {dim: 64}}, buffers={rows: ring(auto(2))}, when=head > 32)


# Without warp groups, a GPU's registers cannot hold dq beside the keys' gradient. Each then has a kernel.
@kernel(tasks=(token, batch, blocks(head), blocks(slot)))
def dkv_ds(q: io[token, batch, head, dim], kv: io[key, batch, dim], idx: index[token, batch, slot],
           dout: io[token, batch, head, dim], lse: f32[token, batch, head], delta: f32[token, batch, head], scale: f32,
           dscores: Out[io[token, batch, slot, head]], total: Sum[f32[token, batch, head]],
           dkv: Sum[f32[key, batch, dim]]):
    """The keys' gradient, and the scores' with their sum for `dq_from_ds`."""
    with vector("gather"):
        rows = gather(kv, key=idx)
    p, dp, ds = score_gradients(q, rows, within(idx, key), dout, lse, delta, scale)
    drows = row_gradients(q, dout, p, ds)
    with vector("scatter"):
        dscores = ds
        total += sum(rounded(ds, io), over=slot)
        scatter_add(dkv, drows, key=idx)


@kernel(tasks=(token, batch, blocks(head), blocks(dim)))
def dq_from_ds(kv: io[key, batch, dim], idx: index[token, batch, slot], ds: io[token, batch, slot, head],
               total: f32[token, batch, head], out: io[token, batch, head, dim], sink: logit[head],
               lse: f32[token, batch, head], delta: f32[token, batch, head], scale: f32,
               dq: Out[io[token, batch, head, dim]]):
    acc = carry(0.0, head, dim)
    for _ in blocks(slot):
        with vector("gather"):
            rows = gather(kv, key=idx)
        with cube("queries"):
            part = dot(ds, rows, over=slot)
        with vector("add"):
            acc += part
    with vector("finish"):
        dq = corrected(acc, total, out, sink, lse, delta, scale)


schedule(dkv_ds, cuda, block={head: auto(64), slot: auto(128)}, tile={dim: auto(64)}, warps=4, stages=3)
schedule(dq_from_ds, cuda, block={head: auto(64), dim: auto(256), slot: auto(32)}, warps=4, stages=5)


@kernel(tasks=blocks(head))
def sink_gradient(sink: logit[head], lse: f32[token, batch, head], delta: f32[token, batch, head],
                  dsink: Out[logit[head]]):
    total = carry(0.0, head)
    for _ in (blocks(token), batch):
        with vector("add"):
            total -= sum(exp(minimum(sink, HUGE) - lse) * delta, over=token)
    with vector("finish"):
        dsink = total


schedule(sink_gradient, ascend, block={head: auto(16), token: auto(256)})
schedule(sink_gradient, cuda, block={head: auto(8), token: auto(256)})


@operator(as_class="SparseFlashAttentionTriton")
def sparse_flash_attention(q: io[token, batch, head, dim], kv: io[key, batch, dim], attn_sink: logit[head],
                           topk_idxs: index[token, batch, slot], sm_scale: f32 = dim ** -0.5):
    """Attention of q [S, B, H, D] over the rows of kv [N, B, D] that topk_idxs [S, B, K] names; returns [S, B, H, D].

    Each row of kv is key and value alike. An index outside 0 to N - 1 is padding. attn_sink [H] adds a logit with no
    value to each head's softmax. sm_scale defaults to D ** -0.5.
    """
    if share > 1 and slot >= 128:
        tops, totals, accs = attend_share(q, kv, topk_idxs, sm_scale)
        out, lse = join_shares(tops, totals, accs, attn_sink)
    elif cuda:
        out, lse = forward(q, kv, attn_sink, topk_idxs, sm_scale)
    elif slot <= 1024 and slot * dim <= 368640 and io != f32:  # three queries' rows fit the rings
        out, lse = forward_at_once(q, kv, attn_sink, topk_idxs, sm_scale)
    else:
        out, lse = forward(q, kv, attn_sink, topk_idxs, sm_scale)
    return out


@backward(sparse_flash_attention)
def gradients(dout: Grad[out]):
    if ascend:
        delta = row_dots(out, dout)
        dq, sums = dq_dkv(q, kv, topk_idxs, dout, lse, delta, sm_scale, out, attn_sink)
    elif fits(all_gradients):
        dq, sums, delta = all_gradients(q, kv, topk_idxs, dout, lse, sm_scale, out, attn_sink)
    else:
        delta = row_dots(out, dout)
        ds, total, sums = dkv_ds(q, kv, topk_idxs, dout, lse, delta, sm_scale)
        dq = dq_from_ds(kv, topk_idxs, ds, total, out, attn_sink, lse, delta, sm_scale)
    dkv = rounded(sums, io)
    dsink = sink_gradient(attn_sink, lse, delta)
    return {q: dq, kv: dkv, attn_sink: dsink}


variant(topk=128, head_dim=512)
variant(topk=160, head_dim=512)
variant(topk=512, head_dim=512)
variant(topk=640, head_dim=512)
variant(topk=1024, head_dim=512)
variant(topk=2048, head_dim=512)
variant(topk=640, head_dim=128)
variant(topk=640, head_dim=576)
