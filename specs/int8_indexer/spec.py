"""The lightning indexer on int8 queries and keys, each with a scale. The keys may lie in pages."""

from fragments.masks import used_length, visible_keys

sequence = axis("batch_size", dynamic=True, at_most=16777216, typical=16)
page = axis("block_size", typical=128)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=1)
past = axis("keys", ragged=sequence, paged=page, at_most=16777216, typical=8192)
head = axis("index_heads", at_most=128, typical=64)
dim = axis("index_dim", at_most=256, typical=128)
slot = axis("sparse_count", typical=2048)
single = axis("key_heads", one_of=1)

real = dtype(f16, bf16, f32)
weight = dtype(f16, bf16, f32)

Queries, Keys, Visible = i8[sequence, token, head, dim], i8[sequence, past, dim], i32[sequence, token]
Weights = weight[sequence, token, head]
QueryScales, KeyScales = real[sequence, token, head], real[sequence, past, single]


@kernel(tasks=(sequence, token))
def count_visible(used_q: Optional[i32[sequence]], residual: Optional[i32[sequence]], causal: bool, ratio: i64,
                  visible: Out[Visible]):
    seen = visible_keys(ratio > 0, position(token), used_length(used_q, token), past, ratio, residual)
    visible = seen if causal else where(position(token) < used_length(used_q, token), past, 0)


@kernel(tasks=(sequence, blocks(token), blocks(past)))
def score(q: Queries, k: Keys, w: Weights, q_scale: QueryScales, k_scale: KeyScales, visible: Visible,
          scores: Out[f32[sequence, token, past]]):
    window(past, 0, visible)
    with vector("pages", split=past):
        rows, factors = gather(k), sum(gather(k_scale), over=single)
    with cube("products"):
        a = dot(rows, q, over=dim)
    with vector("weigh", split=past):
        scores = sum(maximum(a * factors * q_scale, 0.0) * w, over=head)


schedule(score, ascend, block={past: auto(512), token: auto(8)},
         tile={"pages": {past: auto(128)}, "products": {past: auto, token: each, head: auto},
               "weigh": {token: each, past: auto}},
         buffers={a: ring(2, layout=(token, head, past))}, lead={"pages": 1}, accumulators=2)
schedule(score, cuda, block={token: auto(16), past: auto(128)}, tile={token: each}, warps=4, stages=2)


@operator(differentiable=False)
def int8_lightning_indexer(
        query: Queries, key: i8[sequence, past, 1, dim], weights: Weights, query_scale: QueryScales,
        key_scale: KeyScales, sparse_count: size[slot], *, cu_seq_lens_q: Starts[token] = None,
        cu_seq_lens_k: Starts[past] = None, seqused_q: Optional[i32[sequence]] = None,
        cmp_residual_k: Optional[i32[sequence]] = None, block_table: Pages[past] = None,
        layout: layouts("BSND", "TND") = "BSND", causal: bool = True, cmp_ratio: integer(1, 16777216) = 1):
    """The best visible keys of each query and their scores, in descending order; then -1 and -inf.

    A score is the sum over the heads of weights * relu(query_scale * key_scale * (query . key)).
    """
    visible = count_visible(seqused_q, cmp_residual_k, causal, cmp_ratio)
    for _ in chunks(token):
        scores = score(query, key, weights, query_scale, key_scale, visible)
        indices, values = top(scores, into=slot, among=visible)
    return indices[sequence, token, 1, slot], values[sequence, token, 1, slot]


variant(index_heads=64, index_dim=128, sparse_count=2048)
