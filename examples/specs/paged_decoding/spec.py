"""One step of grouped-query attention on a paged cache: the new key and value are stored, and then attended to."""

sequence = axis("batch_size", dynamic=True, at_most=65536, typical=64)
page = axis("page_size", at_most=1024, typical=128)
key = axis("keys", ragged=sequence, paged=page, at_most=1048576, typical=4096)
slot = axis("slots", dynamic=True, at_most=16777216, typical=65536)
head = axis("key_heads", at_most=64, typical=8)
group = axis("group_size", at_most=128, typical=8)
dim = axis("head_dim", at_most=256, typical=128)
io = dtype(bf16, f16, f32)

Queries, Cache = io[sequence, head, group, dim], io[sequence, key, head, dim]


@kernel(tasks=sequence)
def store(new: io[sequence, head, dim], slots: i32[sequence], pool: InOut[io[slot, head, dim]]):
    scatter(pool, new, slot=slots)


@operator
def write_cache(new: io[sequence, head, dim], slots: i32[sequence], pool: InOut[io[slot, head, dim]]):
    """`pool` is the cache with its pages flattened."""
    store(new, slots, pool)


@kernel(tasks=(sequence, head))
def attend(q: Queries, k: Cache, v: Cache, scale: f32, o: Out[Queries]):
    top, total, acc = carry(-1e30, group), carry(0.0, group), carry(0.0, group, dim)
    for _ in blocks(key):
        logits = where(position(key) < key, dot(q, gather(k), over=dim) * scale, -inf)
        peak = maximum(top, max(logits, over=key))
        p, keep = exp(logits - peak), exp(top - peak)
        top, total, acc = peak, total * keep + sum(p, over=key), acc * keep + dot(p, gather(v), over=key)
    o = acc * where(total == 0, 0.0, 1 / total)


@operator
def paged_attention(q: Queries, k: Cache, v: Cache, *, table: Pages[key] = None, key_ends: Ends[key] = None,
                    scale: f32 = dim ** -0.5, layout: layouts("padded", "packed") = "padded"):
    """k and v are [pages, page_size, heads, dim], and key_ends is the running total of the sequences' lengths."""
    o = attend(q, k, v, scale)
    return o
