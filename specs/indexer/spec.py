"""DeepSeek's lightning indexer, which chooses the keys for sparse attention, and the KL losses that train it."""

from fragments.masks import used_length, visible_keys

sequence = axis("batch_size", dynamic=True, at_most=16777216, typical=1)
page = axis("block_size", typical=128)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=4096)
past = axis("keys", ragged=sequence, paged=page, at_most=16777216, typical=4096)
head = axis("index_heads", at_most=128, typical=64)
dim = axis("index_dim", at_most=256, typical=128)
slot = axis("sparse_count", typical=2048)

# Of the main attention, whose weights are the indexer's target. It is dense with many key heads, or sparse with one.
group = axis("key_heads", at_most=128, typical=128)
member = axis("heads_per_key", at_most=128, typical=1)
width = axis("head_dim", at_most=1024, typical=128)
dense_head = group * member
sparse_head = axis("heads", at_most=128, typical=128)
latent = axis("latent_dim", at_most=576, typical=512)
rope = axis("rope_dim", at_most=128, typical=64)

io = dtype(bf16, f16)
weight = dtype(f32, bf16, f16)

FLOOR = 1e-8  # of a probability whose logarithm is taken


@kernel(tasks=(sequence, token))
def count_visible(used_q: Optional[i32[sequence]], used_k: Optional[i32[sequence]], residual: Optional[i32[sequence]],
                  mode: i64, ratio: i64, visible: Out[i32[sequence, token]]):
    with vector("mask"):
        queries, keys = used_length(used_q, token), used_length(used_k, past)
        visible = visible_keys(mode == 3, position(token), queries, keys, ratio, residual)


@fragment
def score(q, rows, w, split_along):
    with cube("products"):
        a = dot(rows, q, over=dim)
    with vector("weigh", split=split_along):
        total = sum(maximum(a, 0.0) * w, over=head)
    return total


@kernel(tasks=(sequence, blocks(token), blocks(past)))
def dense_scores(q: io[sequence, token, head, dim], k: io[sequence, past, dim], w: weight[sequence, token, head],
                 visible: i32[sequence, token], scores: Out[f32[sequence, token, past]]):
    """A block of keys stays on chip while the queries pass, each with its heads as one side of the product."""
    window(past, 0, visible)
    with vector("pages", split=past):
        rows = gather(k)
    found = score(q, rows, w, token)
    with vector("weigh", split=token):
        scores = found


@kernel(tasks=(sequence, blocks(token)))
def row_scores(q: io[sequence, token, head, dim], k: io[sequence, past, dim], w: weight[sequence, token, head],
               visible: i32[sequence, token], scores: Out[f32[sequence, token, past]]):
    """The same for many queries. No step is spent on keys that they do not see, such as other sequences'."""
    window(past, 0, visible)
    for _ in blocks(past):
        with vector("pages", split=past):
            rows = gather(k)
        found = score(q, rows, w, token)
        with vector("weigh", split=token):
            scores = found


@kernel(tasks=(sequence, token))
def slot_scores(q: io[sequence, token, head, dim], k: io[sequence, past, dim], w: weight[sequence, token, head],
                idx: i32[sequence, token, slot], visible: i32[sequence, token],
                scores: Out[f32[sequence, token, slot]]):
    window(past, 0, visible)
    window(slot, 0, visible)
    for _ in blocks(slot):
        with vector("gather", split=slot):
            rows = gather(k, past=idx)
        found = score(q, rows, w, slot)
        with vector("weigh", split=slot):
            scores = found


schedule(dense_scores, ascend,
         block={past: auto(512), token: auto(16)},
         tile={"pages": {past: auto(64)}, "products": {past: auto, token: each, head: auto},
               "weigh": {token: each, past: auto}},
         buffers={a: ring(2, f32, layout=(token, head, past))}, lead={"pages": 1}, accumulators=2, typical={token: 128})
schedule(row_scores, ascend,
         block={past: auto(512), token: auto(8)},
         tile={"pages": {past: auto(64)}, "products": {past: auto, token: each, head: auto},
               "weigh": {token: each, past: auto}},
         buffers={a: ring(2, f32, layout=(token, head, past))}, lead={"pages": 2, "products": 1}, accumulators=2)
schedule(dense_scores, cuda, block={token: auto(32), past: auto(256)}, tile={token: each}, warps=4, stages=2)
schedule(slot_scores, ascend, block={slot: auto(1024)},
         tile={"gather": {slot: auto(128)}, "products": {slot: auto(256)}, "weigh": {slot: auto(128)}},
         buffers={a: ring(2, f32, layout=(head, slot))}, lead={"gather": 2, "products": 1}, accumulators=2)
schedule(slot_scores, cuda, block={slot: auto(64)}, warps=4, stages=3)


@kernel(tasks=(sequence, token))
def statistics(scores: f32[sequence, token, past], visible: i32[sequence, token],
               greatest: Out[f32[sequence, token], -inf], total: Out[f32[sequence, token]]):
    window(past, 0, visible)
    top, so_far = carry(-inf), carry(0.0)
    for _ in blocks(past):
        with vector("add"):
            peak = maximum(top, max(scores, over=past))
            top, so_far = peak, so_far * exp(top - peak) + sum(exp(scores - peak), over=past)
    with vector("finish"):
        greatest, total = top, so_far


schedule(statistics, cuda, block={past: auto(2048)})


@kernel(tasks=(sequence, blocks(token), blocks(past)))
def dense_targets(q: io[sequence, token, group, member, width], k: io[sequence, past, group, width],
                  q_rope: Optional[io[sequence, token, group, member, rope]],
                  k_rope: Optional[io[sequence, past, group, rope]], greatest: f32[sequence, group, token, member],
                  total: f32[sequence, group, token, member], visible: i32[sequence, token], scale: f32,
                  p: Out[f32[sequence, token, past]]):
    """The main attention's weights, averaged over its heads."""
    window(past, 0, visible)
    acc = carry(0.0, token, past)
    for _ in (group, member):
        with cube("logits"):
            z = dot(q, k, over=width) + (dot(q_rope, k_rope, over=rope) if q_rope and k_rope else 0.0)
        with vector("add", split=token):
            acc += exp(z * scale - greatest) * (1 / total)
    with vector("finish", split=token):
        p = acc * (1 / dense_head)


@kernel(tasks=(sequence, token, blocks(slot)))
def slot_targets(q: io[sequence, token, sparse_head, latent], k: io[sequence, past, latent],
                 q_rope: Optional[io[sequence, token, sparse_head, rope]], k_rope: Optional[io[sequence, past, rope]],
                 idx: i32[sequence, token, slot], greatest: f32[sequence, token, sparse_head],
                 total: f32[sequence, token, sparse_head], visible: i32[sequence, token], scale: f32,
                 p: Out[f32[sequence, token, slot]]):
    window(past, 0, visible)
    window(slot, 0, visible)
    with vector("gather", split=slot):
        rows, rope_rows = gather(k, past=idx), gather(k_rope, past=idx)
    with cube("logits"):
        z = dot(rows, q, over=latent) + (dot(rope_rows, q_rope, over=rope) if q_rope and k_rope else 0.0)
    with vector("average", split=slot):
        p = sum(exp(z * scale - greatest) * (1 / (total * sparse_head)), over=sparse_head)


schedule(dense_targets, cuda, block={token: auto(128), past: auto(128)}, warps=8, stages=2)
schedule(slot_targets, ascend, block={slot: auto(512)},
         tile={"gather": {slot: auto(32)}, "logits": {slot: auto(128)}, "average": {slot: auto(64)}},
         buffers={z: ring(2, f32, layout=(sparse_head, slot))}, lead={"gather": 2, "logits": 1})
schedule(slot_targets, cuda, block={slot: auto(128)}, tile={latent: auto(64)}, warps=4, stages=3)


@fragment
def to_top_of_f16(w, most):
    """A factor for a query's weights times its scores' gradients, which would otherwise underflow in f16."""
    return where(most > 0, 16384 / (max(abs(w), over=head) * most + 1e-30), 1.0)


@kernel(tasks=(sequence, token))
def dense_loss(scores: f32[sequence, token, past], p: f32[sequence, token, past], greatest: f32[sequence, token],
               total: f32[sequence, token], w: weight[sequence, token, head], visible: i32[sequence, token],
               dscores: Out[f32[sequence, token, past]], lift: Out[f32[sequence, token]], loss: Sum[f32[1]]):
    window(past, 0, visible)
    row_loss, most = carry(0.0), carry(0.0)
    for _ in blocks(past):
        with vector("compare"):
            y = exp(scores - greatest) / total
            gap = y - p
            dscores, most = gap, maximum(most, max(abs(gap), over=past))
            row_loss += sum(p * (log(maximum(p, FLOOR)) - log(maximum(y, FLOOR))), over=past)
    with vector("finish"):
        lift = to_top_of_f16(w, most)
        loss += row_loss


@fragment
def over_live_slots(scores, idx, visible):
    """Which slots are live, and the softmax over them."""
    live = within(idx, past) & (position(slot) < visible)
    e = where(live, exp(scores - max(where(live, scores, -inf), over=slot)), 0.0)
    return live, where(live, e / sum(e, over=slot), 0.0)


@kernel(tasks=(sequence, token))
def slot_loss(scores: f32[sequence, token, slot], p: f32[sequence, token, slot], idx: i32[sequence, token, slot],
              w: weight[sequence, token, head], visible: i32[sequence, token],
              dscores: Out[f32[sequence, token, slot]], lift: Out[f32[sequence, token]], loss: Sum[f32[1]]):
    window(past, 0, visible)
    with vector("compare"):
        live, y = over_live_slots(scores, idx, visible)
        gap = where(live, y - p, 0.0)
        dscores, lift = gap, to_top_of_f16(w, max(abs(gap), over=slot))
        floored = maximum(p, FLOOR)
        loss += sum(where(live, floored * (log(floored) - log(maximum(y, FLOOR))), 0.0), over=slot)


@kernel(tasks=(sequence, token))
def slot_cross_entropy(scores: f32[sequence, token, slot], p: f32[sequence, token, slot],
                       idx: i32[sequence, token, slot], w: weight[sequence, token, head], visible: i32[sequence, token],
                       dscores: Out[f32[sequence, token, slot]], lift: Out[f32[sequence, token]],
                       softmax: Out[f32[sequence, token, slot]]):
    """For a target that need not sum to 1."""
    window(past, 0, visible)
    with vector("compare"):
        live, y = over_live_slots(scores, idx, visible)
        target = where(live, p, 0.0)
        gap = y * sum(target, over=slot) - target
        dscores, lift, softmax = gap, to_top_of_f16(w, max(abs(gap), over=slot)), y


schedule(dense_loss, ascend, block={past: auto(2048)})
schedule(dense_loss, cuda, block={past: auto(1024)})
schedule(slot_loss, cuda, tile={slot: auto(4096)})
schedule(slot_cross_entropy, cuda, tile={slot: auto(4096)})


@fragment
def lowered(x, lift):
    return x / lift if lift else x


@fragment
def through_relu(q, rows, w, dscores, lift, along):
    """From the gradient of a block of scores to those of its rows and the queries, lifted, and of the weights."""
    with cube("products"):
        a = dot(q, rows, over=dim)
    with vector("relu", split=head):
        da = where(a > 0, (w * lift if lift else w) * dscores, 0.0)
        dw_part = sum(where(a > 0, dscores * a, 0.0), over=along)
    with cube("factors"):
        drows, dq_part = dot(da, q, over=head), dot(da, rows, over=along)
    return drows, dq_part, dw_part


@kernel(tasks=(sequence, token))
def dense_gradients(q: io[sequence, token, head, dim], k: io[sequence, past, dim], w: weight[sequence, token, head],
                    dscores: f32[sequence, token, past], lift: Optional[f32[sequence, token]],
                    visible: i32[sequence, token], dq: Out[io[sequence, token, head, dim]],
                    dk: Sum[f32[sequence, past, dim]], dw: Out[weight[sequence, token, head]]):
    window(past, 0, visible)
    dq_sum, dw_sum = carry(0.0, head, dim), carry(0.0, head)
    for _ in blocks(past):
        drows, dq_part, dw_part = through_relu(q, k, w, dscores, lift, past)
        with vector("keys", split=past):
            dk += lowered(drows, lift)
        with vector("add", split=head):
            dq_sum, dw_sum = dq_sum + dq_part, dw_sum + dw_part
    with vector("finish", split=head):
        dq, dw = lowered(dq_sum, lift), dw_sum


@kernel(tasks=(sequence, token))
def slot_gradients(q: io[sequence, token, head, dim], k: io[sequence, past, dim], w: weight[sequence, token, head],
                   idx: i32[sequence, token, slot], dscores: f32[sequence, token, slot],
                   lift: Optional[f32[sequence, token]], visible: i32[sequence, token],
                   dq: Out[io[sequence, token, head, dim]], dk: Sum[f32[sequence, past, dim]],
                   dw: Out[weight[sequence, token, head]], dw_f32: Out[f32[sequence, token, head]]):
    window(past, 0, visible)
    window(slot, 0, visible)
    dq_sum, dw_sum = carry(0.0, head, dim), carry(0.0, head)
    for _ in blocks(slot):
        with vector("gather", split=slot):
            rows = gather(k, past=idx)
        drows, dq_part, dw_part = through_relu(q, rows, w, dscores, lift, slot)
        with vector("keys", split=slot):
            scatter_add(dk, lowered(drows, lift), past=idx)
        with vector("add", split=head):
            dq_sum, dw_sum = dq_sum + dq_part, dw_sum + dw_part
    with vector("finish", split=head):
        dq, dw, dw_f32 = lowered(dq_sum, lift), dw_sum, dw_sum


schedule(dense_gradients, ascend, block={past: auto(512)},
         tile={"products": {past: auto(256)}, "relu": {head: auto(8)}, "factors": {past: auto(128)},
               "keys": {past: auto(64)}, "add": {head: auto(32)}},
         lead={"products": 1, "relu": 1})
schedule(dense_gradients, cuda, block={past: auto(32)}, warps=4, stages=2)
schedule(slot_gradients, cuda, block={slot: auto(32)}, warps=4, stages=5)


@kernel(tasks=(sequence, blocks(past)))
def scale_keys(sums: f32[sequence, past, dim], factor: f32[1], dk: Out[io[sequence, past, dim]]):
    with vector("scale"):
        dk = sums * factor


@kernel(tasks=(sequence, token, blocks(head)))
def scale_queries(dq: io[sequence, token, head, dim], dw: weight[sequence, token, head], factor: f32[1],
                  dq_scaled: Out[io[sequence, token, head, dim]], dw_scaled: Out[weight[sequence, token, head]]):
    with vector("scale"):
        dq_scaled, dw_scaled = dq * factor, dw * factor


schedule(scale_keys, cuda, block={past: auto(16)})


@fragment
def select(scoring):
    for _ in chunks(token):
        scores = scoring(query, key, weights, visible)
        indices, values = top(scores, into=slot, among=visible)


@operator(differentiable=False)
def npu_lightning_indexer(
        query: io[sequence, token, head, dim], key: io[sequence, past, 1, dim], weights: weight[sequence, token, head],
        sparse_count: size[slot], *, cu_seq_lens_q: Starts[token] = None, cu_seq_lens_k: Starts[past] = None,
        cmp_residual_k: Optional[i32[sequence]] = None, block_table: Pages[past] = None,
        layout: layouts("BSND", "TND") = "BSND", sparse_mode: choice(0, 3) = 0, cmp_ratio: integer(1, 16777216) = 1,
        return_value: bool = False):
    """The `sparse_count` best visible keys of each query, and their scores, in descending order; then -1 and -inf."""
    visible = count_visible(None, None, cmp_residual_k, sparse_mode, cmp_ratio)
    if cuda:
        select(dense_scores)
    elif token < 256:
        select(dense_scores)
    else:
        select(row_scores)
    return indices[sequence, token, 1, slot], values[sequence, token, 1, slot]


@operator(differentiable=False)
def npu_sparse_lightning_indexer_kl_loss_grad(
        query: io[sequence, token, head, dim], key: io[sequence, past, 1, dim], weights: weight[sequence, token, head],
        sparse_indices: i32[sequence, token, 1, slot], attn_softmax_l1_norm: f32[sequence, token, 1, slot], *,
        cu_seq_lens_q: Starts[token] = None, cu_seq_lens_k: Starts[past] = None,
        seqused_q: Optional[i32[sequence]] = None, seqused_k: Optional[i32[sequence]] = None,
        cmp_residual_k: Optional[i32[sequence]] = None, layout: layouts("BSND", "TND") = "BSND",
        mask_mode: choice(0, 3) = 3, cmp_ratio: integer(1, 16777216) = 1):
    """The gradients of query, key and weights for a given target, and the indexer's softmax over each list."""
    visible = count_visible(seqused_q, seqused_k, cmp_residual_k, mask_mode, cmp_ratio)
    for _ in chunks(token):
        scores = slot_scores(query, key, weights, sparse_indices, visible)
        dscores, lift, softmax = slot_cross_entropy(scores, attn_softmax_l1_norm, sparse_indices, weights, visible)
        dq, sums, dw, dw_f32 = slot_gradients(
            query, key, weights, sparse_indices, dscores, lift if io == f16 else None, visible)
    dk = rounded(sums, io)
    return dq, dk[sequence, past, 1, dim], dw_f32, softmax[sequence, token, 1, slot]


@operator(differentiable=False)
def npu_dense_lightning_indexer_softmax_lse(
        query_index: io[sequence, token, head, dim], key_index: io[sequence, past, 1, dim],
        weights: weight[sequence, token, head], *, actual_seq_qlen: Ends[token] = None,
        actual_seq_klen: Ends[past] = None, layout: layouts("BSND", "TND") = "BSND", sparse_mode: choice(3) = 3,
        pre_tokens: integer() = 9223372036854775807, next_tokens: integer() = 9223372036854775807):
    """Each query's greatest score, and the sum of exp(score - greatest) over its visible keys."""
    visible = count_visible(None, None, None, 3, 1)
    for _ in chunks(token):
        scores = (row_scores(query_index, key_index, weights, visible) if ascend
                  else dense_scores(query_index, key_index, weights, visible))
        greatest, total = statistics(scores, visible)
    return greatest[sequence, 1, token], total[sequence, 1, token]


@operator
def npu_dense_lightning_indexer_grad_kl_loss(
        query: io[sequence, token, dense_head, width], key: io[sequence, past, group, width],
        query_index: io[sequence, token, head, dim], key_index: io[sequence, past, 1, dim],
        weights: weight[sequence, token, head], softmax_max: f32[sequence, group, token, member],
        softmax_sum: f32[sequence, group, token, member], softmax_max_index: f32[sequence, 1, token],
        softmax_sum_index: f32[sequence, 1, token], scale_value: f32, *,
        query_rope: Optional[io[sequence, token, dense_head, rope]] = None,
        key_rope: Optional[io[sequence, past, group, rope]] = None, actual_seq_qlen: Ends[token] = None,
        actual_seq_klen: Ends[past] = None, layout: layouts("BSND", "TND") = "BSND", sparse_mode: choice(3) = 3,
        pre_tokens: integer() = 9223372036854775807, next_tokens: integer() = 9223372036854775807):
    """The gradients of query_index, key_index and weights, and the summed KL loss against dense attention."""
    assert (query_rope and key_rope) or not (query_rope or key_rope), "query_rope: pass it and key_rope, or neither"
    visible = count_visible(None, None, None, 3, 1)
    for _ in chunks(token):
        scores = (row_scores(query_index, key_index, weights, visible) if ascend
                  else dense_scores(query_index, key_index, weights, visible))
        p = dense_targets(query, key, query_rope, key_rope, softmax_max, softmax_sum, visible, scale_value)
        dscores, lift, loss = dense_loss(scores, p, softmax_max_index, softmax_sum_index, weights, visible)
        dq, sums, dw = dense_gradients(query_index, key_index, weights, dscores, lift if io == f16 else None, visible)
    dk = rounded(sums, io)
    return dq, dk[sequence, past, 1, dim], dw, loss


@backward(npu_dense_lightning_indexer_grad_kl_loss)
def dense_backward(dloss: Grad[loss]):
    dq_scaled, dw_scaled = scale_queries(dq, dw, dloss)
    dk_scaled = scale_keys(sums, dloss)
    return {query_index: dq_scaled, key_index: dk_scaled, weights: dw_scaled, query: None, key: None, query_rope: None,
            key_rope: None, softmax_max: None, softmax_sum: None, softmax_max_index: None, softmax_sum_index: None}


@operator
def npu_sparse_lightning_indexer_grad_kl_loss(
        query: io[sequence, token, sparse_head, latent], key: io[sequence, past, 1, latent],
        query_index: io[sequence, token, head, dim], key_index: io[sequence, past, 1, dim],
        weights: weight[sequence, token, head], sparse_indices: i32[sequence, token, 1, slot],
        softmax_max: f32[sequence, 1, token, sparse_head], softmax_sum: f32[sequence, 1, token, sparse_head],
        scale_value: f32, *, query_rope: Optional[io[sequence, token, sparse_head, rope]] = None,
        key_rope: Optional[io[sequence, past, 1, rope]] = None, actual_seq_qlen: Ends[token] = None,
        actual_seq_klen: Ends[past] = None, layout: layouts("BSND", "TND") = "BSND", sparse_mode: choice(3) = 3,
        pre_tokens: integer() = 9223372036854775807, next_tokens: integer() = 9223372036854775807):
    """The gradients of query_index, key_index and weights, and the summed KL loss against sparse attention."""
    assert (query_rope and key_rope) or not (query_rope or key_rope), "query_rope: pass it and key_rope, or neither"
    visible = count_visible(None, None, None, 3, 1)
    for _ in chunks(token):
        scores = slot_scores(query_index, key_index, weights, sparse_indices, visible)
        p = slot_targets(query, key, query_rope, key_rope, sparse_indices, softmax_max, softmax_sum, visible,
                         scale_value)
        dscores, lift, loss = slot_loss(scores, p, sparse_indices, weights, visible)
        dq, sums, dw, dw_f32 = slot_gradients(
            query_index, key_index, weights, sparse_indices, dscores, lift if io == f16 else None, visible)
    dk = rounded(sums, io)
    return dq, dk[sequence, past, 1, dim], dw, loss


@backward(npu_sparse_lightning_indexer_grad_kl_loss)
def sparse_backward(dloss: Grad[loss]):
    dq_scaled, dw_scaled = scale_queries(dq, dw, dloss)
    dk_scaled = scale_keys(sums, dloss)
    return {query_index: dq_scaled, key_index: dk_scaled, weights: dw_scaled, query: None, key: None, query_rope: None,
            key_rope: None, softmax_max: None, softmax_sum: None}


variant(sparse_count=2048)
variant(sparse_count=512)
variant(sparse_count=1024)
