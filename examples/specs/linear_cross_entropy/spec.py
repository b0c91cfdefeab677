"""A projection on to the vocabulary and its cross-entropy. The logits exist only a block at a time."""

token = axis("tokens", dynamic=True, typical=4096)
word = axis("vocabulary", dynamic=True, at_least=1, at_most=16777216, typical=32768)
dim = axis("hidden", at_most=16384, typical=2048)
io = dtype(bf16, f16, f32)
index = dtype(i64, i32)


@operator
def linear_cross_entropy(x: io[token, dim], weight: io[word, dim], targets: index[token]) -> f32[token]:
    """The f32 cross-entropy [N] of the logits x [N, D] @ weight [V, D].T against targets [N].

    A token whose target is -100, or otherwise outside 0 to V - 1, has a loss of 0 and adds to no gradient.
    """
    logits = dot(x, weight, over=dim)
    return where(within(targets, word), logsumexp(logits, over=word) - gather(logits, word=targets), 0.0)
