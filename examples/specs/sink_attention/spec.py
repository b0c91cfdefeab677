"""Sparse attention with a sink. `specs/sparse_attention` is the same with every stage written out."""

token = axis("tokens", dynamic=True, typical=4096)
batch = axis("batch_size", dynamic=True, at_most=32768, typical=1)
key = axis("keys", dynamic=True, at_most=16777216, typical=5120)
head = axis("heads", at_most=256, typical=64)
slot = axis("topk", typical=640)
dim = axis("head_dim", at_most=1024, typical=512)
io = dtype(bf16, f16, f32)
index = dtype(i32, i64)


@operator
def sink_attention(q: io[token, batch, head, dim], kv: io[key, batch, dim], sink: f32[head],
                   idx: index[token, batch, slot], scale: f32 = dim ** -0.5) -> io[token, batch, head, dim]:
    """Each query attends to the rows of kv that idx names. The sink is one more logit, which has no value."""
    rows = gather(kv, key=idx)
    logits = where(within(idx, key), dot(q, rows, over=dim) * scale, -inf)
    return dot(softmax(logits, over=slot), rows, over=slot) * sigmoid(logsumexp(logits, over=slot) - sink)
