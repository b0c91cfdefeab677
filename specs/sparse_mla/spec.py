"""DeepSeek V4's attention: one softmax over a window of original keys and a choice of compressed ones."""

from fragments.attention import all_weights, attend, merge, portion, row_gradients, score_gradients, without_excess
from fragments.masks import used_length, visible_keys

sequence = axis("batch_size", dynamic=True, at_most=16777216, typical=1)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=4096)
near = axis("ori_keys", ragged=sequence, at_most=16777216, typical=4096)
far = axis("cmp_keys", ragged=sequence, at_most=16777216, typical=1024)
near_slot = axis("ori_topk", dynamic=True, at_most=65536, typical=128)
far_slot = axis("cmp_topk", dynamic=True, at_most=65536, typical=512)
head = axis("heads", at_most=256, typical=64)
dim = axis("head_dim", at_most=1024, typical=512)
share = axis("shares", spare=token, at_most=16)

slot = chain(near, far)
bound = parts(first=1, end=1, visible=1, near_slots=1, far_slots=1)
io = dtype(bf16, f16)

HUGE = 1e30  # stands for infinity where a difference of two could arise


@kernel(tasks=(sequence, token))
def find_reach(used_q: Optional[i32[sequence]], used_near: Optional[i32[sequence]], used_far: Optional[i32[sequence]],
               residual: Optional[i32[sequence]], near_length: Optional[i32[sequence, token]],
               far_length: Optional[i32[sequence, token]], ratio: i64, near_mode: i64, far_mode: i64, left: i64,
               right: i64, packed: bool, reach: Out[i32[sequence, token, bound]]):
    """What each query sees: original keys `first` to `end`, `visible` compressed ones, and so many slots of a list."""
    with vector("masks"):
        i, keys = position(token), used_length(used_near, near)
        queries = token if packed else used_length(used_q, token)
        own = i + keys - queries
        behind = where((near_mode == 4) & (left >= 0), minimum(left, keys), keys)
        ahead = where(near_mode == 3, 0, where((near_mode == 4) & (right >= 0), minimum(right, queries), queries))
        reach.first, reach.end = own - behind, where(i < queries, minimum(own + ahead + 1, keys), 0)
        visible = visible_keys(far_mode == 3, i, queries, used_length(used_far, far), ratio, residual)
        reach.visible = visible
        reach.near_slots = minimum(keys, near_length) if near_length else keys
        reach.far_slots = minimum(visible, far_length) if far_length else visible


@fragment
def look(reach, near_idx, far_idx):
    window(near, reach.first, reach.end, picks=near_idx)
    window(far, 0, reach.visible, picks=far_idx)
    window(near_slot, 0, reach.near_slots)
    window(far_slot, 0, reach.far_slots)


@fragment
def with_sink(sinks, top, total, acc):
    """The sink joins last, since a row with no key must give zeros."""
    sink = minimum(sinks, HUGE) if sinks else -inf
    highest = maximum(top, sink)
    rescale = exp(top - highest)
    whole = total * rescale + exp(sink - highest)
    return acc * where(total == 0, 0.0, rescale / whole), where(total == 0, 0.0, highest + log(whole))


@kernel(tasks=(sequence, token, blocks(head)))
def forward(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
            cmp: Optional[io[sequence, far, dim]], near_idx: Optional[i32[sequence, token, near_slot]],
            far_idx: Optional[i32[sequence, token, far_slot]], reach: i32[sequence, token, bound],
            sinks: Optional[f32[head]], scale: f32,
            out: Out[io[sequence, token, head, dim]], lse: Out[f32[sequence, token, head]]):
    """Online softmax over both branches."""
    look(reach, near_idx, far_idx)
    top, total, acc = carry(-HUGE, head), carry(0.0, head), carry(0.0, head, dim)
    for _ in blocks(slot):
        with vector("gather", split=slot):
            rows = gather(ori, cmp)
        top, total, acc = attend(q, rows, within(slot), scale, top, total, acc)
    with vector("finish", split=head):
        out, lse = with_sink(sinks, top, total, acc)


@fragment
def at_once(q, rows, live, sinks, scale, keys, out, lse):
    p, log_total, peak = all_weights(q, rows, live, scale, clamp(sinks, -HUGE, HUGE) if sinks else -HUGE, keys)
    with vector("softmax", split=head):
        lse = where(peak == -inf, 0.0, log_total)
    with cube("mix"):
        out = dot(p, rows, over=keys)


@kernel(tasks=(sequence, token, blocks(head)))
def forward_at_once(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
                    cmp: Optional[io[sequence, far, dim]], far_idx: i32[sequence, token, far_slot],
                    reach: i32[sequence, token, bound], sinks: Optional[f32[head]], scale: f32,
                    out: Out[io[sequence, token, head, dim]], lse: Out[f32[sequence, token, head]]):
    """For a short window and a short list."""
    limit(slot, 640)
    window(near, reach.first, reach.end)
    window(far, 0, reach.visible, picks=far_idx)
    window(far_slot, 0, reach.far_slots)
    with vector("gather", split=slot):
        rows = gather(ori, cmp)
    at_once(q, rows, within(slot), sinks, scale, slot, out, lse)


@kernel(tasks=(sequence, token, blocks(head)))
def forward_window(q: io[sequence, token, head, dim], ori: io[sequence, near, dim], reach: i32[sequence, token, bound],
                   sinks: Optional[f32[head]], scale: f32,
                   out: Out[io[sequence, token, head, dim]], lse: Out[f32[sequence, token, head]]):
    """For a short window alone."""
    limit(near, 128)
    window(near, reach.first, reach.end)
    at_once(q, ori, position(near) < reach.end, sinks, scale, near, out, lse)


@kernel(tasks=(sequence, token, share, blocks(head)))
def attend_share(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
                 cmp: Optional[io[sequence, far, dim]], far_idx: Optional[i32[sequence, token, far_slot]],
                 reach: i32[sequence, token, bound], scale: f32, tops: Out[f32[sequence, token, share, head]],
                 totals: Out[f32[sequence, token, share, head]], accs: Out[f32[sequence, token, share, head, dim]]):
    """A few queries would leave most cores idle, so each core takes a share of one's slots."""
    start = maximum(reach.first, 0)
    begin, end = portion(reach.end - start)
    low, high = portion(minimum(reach.far_slots, far_slot) if far_idx else reach.visible)
    window(near, start + begin, start + end)
    window(far, 0 if far_idx else low, reach.visible if far_idx else high, picks=far_idx)
    window(far_slot, low, high)
    top, total, acc = carry(-HUGE, head), carry(0.0, head), carry(0.0, head, dim)
    for _ in blocks(slot):
        with vector("gather", split=slot):
            rows = gather(ori, cmp)
        top, total, acc = attend(q, rows, within(slot), scale, top, total, acc)
    with vector("finish", split=head):
        tops, totals, accs = top, total, acc


@kernel(tasks=(sequence, token, blocks(head)))
def join_shares(tops: f32[sequence, token, share, head], totals: f32[sequence, token, share, head],
                accs: f32[sequence, token, share, head, dim], sinks: Optional[f32[head]],
                out: Out[io[sequence, token, head, dim]], lse: Out[f32[sequence, token, head]]):
    top, total, acc = carry(-HUGE, head), carry(0.0, head), carry(0.0, head, dim)
    for _ in share:
        top, total, acc = merge(tops, totals, accs, top, total, acc)
    with vector("finish"):
        out, lse = with_sink(sinks, top, total, acc)


@kernel(tasks=(sequence, token, blocks(head)))
def row_dots(out: io[sequence, token, head, dim], dout: io[sequence, token, head, dim],
             delta: Out[f32[sequence, token, head]]):
    with vector("delta"):
        delta = sum(out * dout, over=dim)


@fragment
def weigh(q, ori, cmp, dout, lse, delta, scale):
    """A row with no live slot may have NaN in `dout` and `lse`, so dead slots are selected away."""
    with vector("gather", split=slot):
        rows = gather(ori, cmp)
    p, dp, unmasked = score_gradients(q, rows, within(slot), dout, lse, delta, scale)
    with vector("weights", split=slot):
        ds = where(within(slot), unmasked, 0.0)
    return rows, p, dp, ds


@fragment
def tally(p, dp, mass, near_norm, far_norm):
    with vector("weights", split=slot):
        mass += sum(where(within(slot), p * dp, 0.0), over=slot)
        scatter_add(near_norm, far_norm, sum(p, over=head) / head)


@kernel(tasks=(sequence, token, blocks(head)))
def dq_dkv(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
           cmp: Optional[io[sequence, far, dim]], near_idx: Optional[i32[sequence, token, near_slot]],
           far_idx: Optional[i32[sequence, token, far_slot]], reach: i32[sequence, token, bound],
           dout: io[sequence, token, head, dim], lse: f32[sequence, token, head], delta: f32[sequence, token, head],
           scale: f32, dq: Out[io[sequence, token, head, dim]], dori: Sum[f32[sequence, near, dim]],
           dcmp: Sum[f32[sequence, far, dim]], mass: Sum[f32[sequence, token, head]],
           near_norm: Sum[f32[sequence, token, near_slot]], far_norm: Sum[f32[sequence, token, far_slot]]):
    """Every gradient in one pass. `mass` is `delta` without the rounding of the output, for the sinks."""
    look(reach, near_idx, far_idx)
    acc = carry(0.0, head, dim)
    for _ in blocks(slot):
        rows, p, dp, ds = weigh(q, ori, cmp, dout, lse, delta, scale)
        tally(p, dp, mass, near_norm, far_norm)
        drows = row_gradients(q, dout, p, ds)
        with cube("queries"):
            part = dot(ds, rows, over=slot)
        with vector("scatter", split=slot):
            scatter_add(dori, dcmp, drows)
        with vector("add", split=head):
            acc += part
    with vector("finish", split=head):
        dq = acc


@kernel(tasks=(sequence, token, blocks(head)))
def all_gradients(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
                  cmp: Optional[io[sequence, far, dim]], far_idx: Optional[i32[sequence, token, far_slot]],
                  reach: i32[sequence, token, bound], dout: io[sequence, token, head, dim],
                  lse: f32[sequence, token, head], scale: f32, out: io[sequence, token, head, dim],
                  dq: Out[io[sequence, token, head, dim]], dori: Sum[f32[sequence, near, dim]],
                  dcmp: Sum[f32[sequence, far, dim]], mass: Out[f32[sequence, token, head]]):
    """For autograd, as warp groups: `row_dots`, `dq_dkv` without the lists' weights, and `correct_dq`."""
    window(near, reach.first, reach.end)
    window(far, 0, reach.visible, picks=far_idx)
    window(far_slot, 0, reach.far_slots)
    with vector("delta"):
        delta = sum(out * dout, over=dim)
    acc, total = carry(0.0, head, dim), carry(0.0, head)
    for _ in blocks(slot):
        rows, p, dp, ds = weigh(q, ori, cmp, dout, lse, delta, scale)
        with vector("weights", split=slot):
            total += sum(where(within(slot), p * dp, 0.0), over=slot)
        drows = row_gradients(q, dout, p, ds)
        with cube("queries"):
            part = dot(ds, rows, over=slot)
        with vector("scatter"):
            scatter_add(dori, dcmp, drows)
        with vector("add"):
            acc += part
    with vector("finish"):
        dq, mass = without_excess(acc, scale * (total - delta), out), total


# Without warp groups, a GPU's registers cannot hold dq beside the keys' gradient. Each then has a kernel.
@kernel(tasks=(sequence, token, blocks(head)))
def dkv_alone(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
              cmp: Optional[io[sequence, far, dim]], near_idx: Optional[i32[sequence, token, near_slot]],
              far_idx: Optional[i32[sequence, token, far_slot]], reach: i32[sequence, token, bound],
              dout: io[sequence, token, head, dim], lse: f32[sequence, token, head], delta: f32[sequence, token, head],
              scale: f32, dori: Sum[f32[sequence, near, dim]],
              dcmp: Sum[f32[sequence, far, dim]], mass: Sum[f32[sequence, token, head]],
              near_norm: Sum[f32[sequence, token, near_slot]], far_norm: Sum[f32[sequence, token, far_slot]]):
    look(reach, near_idx, far_idx)
    for _ in blocks(slot):
        rows, p, dp, ds = weigh(q, ori, cmp, dout, lse, delta, scale)
        tally(p, dp, mass, near_norm, far_norm)
        drows = row_gradients(q, dout, p, ds)
        with vector("scatter"):
            scatter_add(dori, dcmp, drows)


@kernel(tasks=(sequence, token, blocks(head)))
def dq_alone(q: io[sequence, token, head, dim], ori: Optional[io[sequence, near, dim]],
             cmp: Optional[io[sequence, far, dim]], near_idx: Optional[i32[sequence, token, near_slot]],
             far_idx: Optional[i32[sequence, token, far_slot]], reach: i32[sequence, token, bound],
             dout: io[sequence, token, head, dim], lse: f32[sequence, token, head], delta: f32[sequence, token, head],
             scale: f32, out: Optional[io[sequence, token, head, dim]], mass: f32[sequence, token, head],
             dq: Out[io[sequence, token, head, dim]]):
    look(reach, near_idx, far_idx)
    acc = carry(0.0, head, dim)
    for _ in blocks(slot):
        rows, p, dp, ds = weigh(q, ori, cmp, dout, lse, delta, scale)
        with cube("queries"):
            part = dot(ds, rows, over=slot)
        with vector("add"):
            acc += part
    with vector("finish"):
        dq = without_excess(acc, scale * (mass - delta), out) if out else acc


@kernel(tasks=(sequence, token, blocks(head)))
def correct_dq(rough: io[sequence, token, head, dim], out: io[sequence, token, head, dim],
               mass: f32[sequence, token, head], delta: f32[sequence, token, head], scale: f32,
               dq: Out[io[sequence, token, head, dim]]):
    """On Ascend, `mass` is complete only once both vector cores have finished."""
    with vector("correct"):
        dq = without_excess(rough, scale * (mass - delta), out)


@kernel(tasks=(sequence, blocks(token), blocks(head)))
def sink_gradient(sinks: f32[head], lse: f32[sequence, token, head], mass: f32[sequence, token, head],
                  dsinks: Sum[f32[head]]):
    with vector("add"):
        dsinks += -sum(where(mass == 0, 0.0, exp(minimum(sinks, HUGE) - lse) * mass), over=token)


schedule(forward, ascend,
         block={head: auto(64), slot: auto(640)},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "softmax": {head: auto(16)},
               "mix": {dim: auto, slot: auto(128)}, "add": {head: auto(16)}},
         buffers={z: ring(1), part: ring(1)}, lead={"gather": 2, "scores": 1, "softmax": 1}, typical={far_slot: 1024})
schedule(forward_at_once, ascend, block={head: auto(64)},
         tile={"gather": {slot: auto(64)}, "scores": {slot: auto(256)}, "softmax": {head: auto(32)},
               "mix": {dim: auto, slot: auto(128)}},
         buffers={z: ring(1)}, lead={"gather": 2, "scores": 1, "softmax": 1})
schedule(forward_window, ascend, block={head: auto(64)}, tile={"softmax": {head: auto}, "mix": {dim: auto}},
         lead={"scores": 1, "softmax": 1}, accumulators=2, typical={far: 0})
schedule(dq_dkv, ascend,
         block={head: auto(64), slot: auto(640)},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "weights": {slot: auto(128)},
               "keys": {dim: auto(256), slot: auto(128)}, "queries": {dim: auto(256), slot: auto(128)},
               "scatter": {slot: auto(16)}, "add": {head: auto(16)}},
         buffers={z: ring(1), dp: ring(1), drows: ring(1), part: ring(1)},
         lead={"gather": 2, "scores": 1, "weights": 1}, accumulators=2)
schedule(forward, cuda, block={head: padded(64), slot: auto(64)}, two_powers=dim, detach=("scores", "softmax"),
         warps=per_thread(128), stages=2)
schedule(forward, hopper, groups=[("scores", "softmax"), ("mix", "add", "finish")], two_powers=dim,
         buffers={p: ring(auto(2))}, when=dim > 256)
schedule(dq_dkv, hopper, groups=[("scores", "weights", "queries", "add", "finish"), ("keys", "scatter")],
         tile={"keys": {dim: 64}}, buffers={rows: ring(auto(2))}, when=head > 32)
schedule(all_gradients, hopper,
         groups=[("delta", "scores", "weights", "queries", "add", "finish"), ("keys", "scatter")],
         tile={"keys": {dim: 64}}, buffers={rows: ring(auto(2))}, when=head > 32)
schedule(dkv_alone, cuda, block={head: auto(64), slot: auto(128)}, tile={dim: auto(32)}, warps=4, stages=4)
schedule(dq_alone, cuda, block={head: padded(64), slot: auto(64)}, two_powers=dim, detach=("scores", "weights"),
         warps=per_thread(128), stages=1)
schedule(attend_share, ascend, block={head: auto(64), slot: 256},
         tile={"gather": {slot: auto(32)}, "scores": {slot: auto(128)}, "softmax": {head: auto(16)},
               "mix": {dim: auto, slot: auto(128)}, "add": {head: auto(16)}},
         buffers={rows: ring(2), z: ring(1), part: ring(1)})
schedule(attend_share, cuda, block={head: padded(64), slot: auto(64)}, two_powers=dim, detach=("scores", "softmax"),
         warps=per_thread(128), stages=2)
schedule(join_shares, ascend, block={head: auto(4)})
schedule(join_shares, cuda, block={head: auto(2)}, stages=5)
schedule(sink_gradient, cuda, block={head: auto(64), token: auto(64)})


@fragment
def online():
    out, lse = forward(query, ori_kv, cmp_kv, None, cmp_sparse_indices, reach, sinks, softmax_scale)


@operator
def npu_sparse_flash_mla(
        query: io[sequence, token, head, dim], *, ori_kv: Optional[io[sequence, near, 1, dim]] = None,
        cmp_kv: Optional[io[sequence, far, 1, dim]] = None,
        cmp_sparse_indices: Optional[i32[sequence, token, 1, far_slot]] = None, cu_seq_lens_q: Starts[token] = None,
        cu_seq_lens_ori_kv: Starts[near] = None, cu_seq_lens_cmp_kv: Starts[far] = None,
        seqused_q: Optional[i32[sequence]] = None, seqused_ori_kv: Optional[i32[sequence]] = None,
        seqused_cmp_kv: Optional[i32[sequence]] = None, cmp_residual_kv: Optional[i32[sequence]] = None,
        sinks: Optional[f32[head]] = None, softmax_scale: f32 = 1.0, cmp_ratio: integer(1, 16777216) = 1,
        ori_mask_mode: choice(0, 3, 4) = 4, cmp_mask_mode: choice(0, 3) = 3, ori_win_left: integer(-1) = 127,
        ori_win_right: integer(-1) = 0, layout: layouts("BSND", "TND") = "BSND", return_softmax_lse: bool = False):
    """Attention of query over a window of ori_kv and the rows of cmp_kv that cmp_sparse_indices names, or all."""
    assert ori_kv or cmp_kv, "ori_kv: pass ori_kv, cmp_kv or both"
    reach = find_reach(seqused_q, seqused_ori_kv, seqused_cmp_kv, cmp_residual_kv, None, None, cmp_ratio,
                       ori_mask_mode, cmp_mask_mode, ori_win_left, ori_win_right, layout)
    if share > 1:
        tops, totals, accs = attend_share(query, ori_kv, cmp_kv, cmp_sparse_indices, reach, softmax_scale)
        out, lse = join_shares(tops, totals, accs, sinks)
    elif cuda:
        online()
    elif ori_mask_mode != 4 or ori_win_left < 0 or ori_win_left > 127 or ori_win_right != 0:
        online()
    elif ori_kv and far == 0 and dim <= 576:
        out, lse = forward_window(query, ori_kv, reach, sinks, softmax_scale)
    elif cmp_sparse_indices and far_slot <= 512 and dim <= 576:
        out, lse = forward_at_once(query, ori_kv, cmp_kv, cmp_sparse_indices, reach, sinks, softmax_scale)
    else:
        online()
    return (out, lse[sequence, token, head, 1]) if return_softmax_lse else out


@operator(differentiable=False)
def listed_sparse_mla(
        query: io[sequence, token, head, dim], *, ori_kv: Optional[io[sequence, near, 1, dim]] = None,
        ori_indices: Optional[i32[sequence, token, 1, near_slot]] = None,
        cmp_kv: Optional[io[sequence, far, 1, dim]] = None,
        cmp_indices: Optional[i32[sequence, token, 1, far_slot]] = None, sinks: Optional[f32[head]] = None,
        softmax_scale: f32 = 1.0):
    """Attention over the rows that two lists name, with no mask. Returns the output and the log-sum-exp."""
    assert ori_kv or cmp_kv, "ori_kv: pass ori_kv, cmp_kv or both"
    reach = find_reach(None, None, None, None, None, None, 1, 0, 0, -1, -1, False)
    out, lse = forward(query, ori_kv, cmp_kv, ori_indices, cmp_indices, reach, sinks, softmax_scale)
    return out, lse[sequence, token, head, 1]


@fragment
def one_pass(lse, near_idx, far_idx):
    dq, ori_sums, cmp_sums, mass, ori_norm, cmp_norm = dq_dkv(
        query, ori_kv, cmp_kv, near_idx, far_idx, reach, dout, lse, delta, softmax_scale)


@fragment
def keys_alone(lse, near_idx, far_idx):
    ori_sums, cmp_sums, mass, ori_norm, cmp_norm = dkv_alone(
        query, ori_kv, cmp_kv, near_idx, far_idx, reach, dout, lse, delta, softmax_scale)


@fragment
def finish_sums(lse):
    dori = rounded(ori_sums, io)
    dcmp = rounded(cmp_sums, io)
    if sinks:
        dsinks = sink_gradient(sinks, lse, mass)


@backward(npu_sparse_flash_mla)
def gradients(dout: Grad[out]):
    if ascend:
        delta = row_dots(out, dout)
        one_pass(lse, None, cmp_sparse_indices)
        dquery = correct_dq(dq, out, mass, delta, softmax_scale)
    elif fits(all_gradients):
        dquery, ori_sums, cmp_sums, mass = all_gradients(
            query, ori_kv, cmp_kv, cmp_sparse_indices, reach, dout, lse, softmax_scale, out)
    else:
        delta = row_dots(out, dout)
        keys_alone(lse, None, cmp_sparse_indices)
        dquery = dq_alone(query, ori_kv, cmp_kv, None, cmp_sparse_indices, reach, dout, lse, delta, softmax_scale, out,
                          mass)
    finish_sums(lse)
    return {query: dquery, ori_kv: dori, cmp_kv: dcmp, sinks: dsinks}


@operator(differentiable=False)
def npu_sparse_flash_mla_grad(
        query: io[sequence, token, head, dim], dout: io[sequence, token, head, dim],
        attn_out: io[sequence, token, head, dim],
        softmax_lse: f32[sequence, token, head, 1] | f32[sequence, 1, token, head], *,
        ori_kv: Optional[io[sequence, near, 1, dim]] = None, cmp_kv: Optional[io[sequence, far, 1, dim]] = None,
        ori_sparse_indices: Optional[i32[sequence, token, 1, near_slot]] = None,
        cmp_sparse_indices: Optional[i32[sequence, token, 1, far_slot]] = None, cu_seq_lens_q: Starts[token] = None,
        cu_seq_lens_ori_kv: Starts[near] = None, cu_seq_lens_cmp_kv: Starts[far] = None,
        seqused_q: Optional[i32[sequence]] = None, seqused_ori_kv: Optional[i32[sequence]] = None,
        seqused_cmp_kv: Optional[i32[sequence]] = None, cmp_residual_kv: Optional[i32[sequence]] = None,
        ori_topk_length: Optional[i32[sequence, token, 1]] = None,
        cmp_topk_length: Optional[i32[sequence, token, 1]] = None,
        sinks: Optional[f32[head]] = None, softmax_scale: f32 = 1.0, cmp_ratio: integer(1, 16777216) = 1,
        ori_mask_mode: choice(0, 3, 4) = 4, cmp_mask_mode: choice(0, 3) = 3, ori_win_left: integer(-1) = 127,
        ori_win_right: integer(-1) = 0, layout: layouts("BSND", "TND") = "BSND"):
    """The gradients of query, ori_kv, cmp_kv and sinks, then each list's weights, averaged over the heads."""
    assert ori_kv or cmp_kv, "ori_kv: pass ori_kv, cmp_kv or both"
    reach = find_reach(seqused_q, seqused_ori_kv, seqused_cmp_kv, cmp_residual_kv, ori_topk_length, cmp_topk_length,
                       cmp_ratio, ori_mask_mode, cmp_mask_mode, ori_win_left, ori_win_right, layout)
    delta = row_dots(attn_out, dout)
    if ascend:
        one_pass(softmax_lse, ori_sparse_indices, cmp_sparse_indices)
    elif fits(dq_dkv):
        one_pass(softmax_lse, ori_sparse_indices, cmp_sparse_indices)
    else:
        keys_alone(softmax_lse, ori_sparse_indices, cmp_sparse_indices)
        dq = dq_alone(query, ori_kv, cmp_kv, ori_sparse_indices, cmp_sparse_indices, reach, dout, softmax_lse, delta,
                      softmax_scale, None, mass)
    finish_sums(softmax_lse)
    return (dq, dori[sequence, near, 1, dim] if ori_kv else empty, dcmp[sequence, far, 1, dim] if cmp_kv else empty,
            dsinks if sinks else empty, ori_norm[sequence, token, 1, near_slot] if ori_sparse_indices else empty,
            cmp_norm[sequence, token, 1, far_slot] if cmp_sparse_indices else empty)


variant(heads=64, head_dim=512)
variant(heads=128, head_dim=512)
