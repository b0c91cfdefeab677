"""DeepSeek V4's compressor: one key for each group of tokens."""

sequence = axis("batch_size", dynamic=True, at_most=1048576, typical=1)
group = axis("groups", ragged=sequence, at_most=16777216, typical=128)
member = axis("ratio", at_most=128, typical=128)
link = axis("overlapping_groups", ragged=sequence, at_most=16777216, typical=4096)
mate = axis("overlapping_ratio", at_most=8, typical=4)
dim = axis("head_dim", at_most=1024, typical=512)
halves = parts(next=dim, own=dim)
io = dtype(bf16, f16, f32)
real = dtype(bf16, f16, f32)


@fragment
def pooled(kv, logits, along):
    return sum(softmax(logits, over=along) * kv, over=along)


@fragment
def normalised(x, weight, eps):
    return x * rsqrt(mean(x * x, over=dim) + eps) * weight


@operator
def pool_groups(kv: io[sequence, group, member, dim], score: io[sequence, group, member, dim], ape: f32[member, dim],
                norm_weight: real[dim], eps: f32 = 1e-6, cu_groups: Starts[group] = None) -> io[sequence, group, dim]:
    """The RMS norm of each group's mean of kv [B, G, r, D], weighted in each channel by the softmax of score + ape."""
    return normalised(pooled(kv, score + ape, member), norm_weight, eps)


@operator
def pool_overlapping_groups(kv: io[sequence, link, mate, halves], score: io[sequence, link, mate, halves],
                            ape: f32[mate, halves], norm_weight: real[dim], eps: f32 = 1e-6,
                            cu_groups: Starts[link] = None) -> io[sequence, link, dim]:
    """The same for kv [B, G, r, 2 D]. A token's first D channels count in the next group, and the others in its own."""
    own, passed, before = score.own + ape.own, score.next + ape.next, position(link) - 1
    lead = where(before >= 0, gather(logsumexp(passed, over=mate), link=before), -inf) - logsumexp(own, over=mate)
    earlier = gather(pooled(kv.next, passed, mate), link=before)
    return normalised(sigmoid(lead) * earlier + sigmoid(-lead) * pooled(kv.own, own, mate), norm_weight, eps)


variant(ratio=128, overlapping_ratio=4, head_dim=512)
