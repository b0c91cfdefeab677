"""A projection on to the vocabulary and its cross-entropy, fused so that the logits exist only a block at a time."""

token = axis("tokens", dynamic=True, typical=4096)
word = axis("vocabulary", dynamic=True, at_least=1, at_most=16777216, typical=32768)
dim = axis("hidden", at_most=16384, typical=2048)
io = dtype(bf16, f16, f32)
index = dtype(i64, i32)

HUGE = 1e30  # the running maximum starts finite, so that no difference of infinities arises


@fragment
def counts(targets):
    return (targets >= 0) & (targets < word)


@kernel(tasks=blocks(token))
def forward(x: io[token, dim], weight: io[word, dim], targets: index[token],
            losses: Out[f32[token]], lse: Out[f32[token]]):
    """An online log-sum-exp over blocks of words, which picks up the target's logit as it passes."""
    top, total, picked = carry(-HUGE, token), carry(0.0, token), carry(0.0, token)
    for _ in blocks(word):
        with cube("logits"):
            z = dot(x, weight, over=dim)
        with vector("add", split=token):
            peak = maximum(top, max(z, over=word))
            top, total = peak, total * exp(top - peak) + sum(exp(z - peak), over=word)
            picked += sum(where(position(word) == targets, z, 0.0), over=word)
    with vector("finish", split=token):
        lse = top + log(total)
        losses = where(counts(targets), top - picked + log(total), 0.0)


schedule(forward, ascend, block={token: auto(128), word: auto(256)},
         tile={"logits": {dim: auto}, "add": {token: auto(16)}}, lead=auto)
schedule(forward, cuda, block={token: auto(64), word: auto(256)}, tile={dim: auto(64)}, warps=8, stages=3)


@kernel(tasks=(blocks(token), blocks(word)))
def both_gradients(x: io[token, dim], weight: io[word, dim], targets: index[token], lse: f32[token],
                   dlosses: f32[token], dx: Sum[f32[token, dim]], dweight: Sum[f32[word, dim]]):
    """Forms a block of logits once more, and adds its share to both gradients."""
    with cube("logits"):
        z = dot(x, weight, over=dim)
    with vector("slope", split=token):
        hit = where(position(word) == targets, 1.0, 0.0)
        dz = (exp(z - lse) - hit) * where(counts(targets), dlosses, 0.0)
    with cube("factors"):
        dx_part, dweight_part = dot(dz, weight, over=word), dot(dz, x, over=token)
    with vector("tokens", split=token):
        dx += dx_part
    with vector("words", split=word):
        dweight += dweight_part


schedule(both_gradients, ascend, block={token: 256, word: 256},
         tile={"logits": {token: auto(128), word: auto(256), dim: auto}, "slope": {token: auto},
               "factors": {token: auto(128), word: auto(128), dim: auto},
               "tokens": {token: auto, dim: auto}, "words": {word: auto, dim: auto}}, lead=auto)
schedule(both_gradients, cuda, block={token: auto(128), word: auto(128)}, tile={dim: auto(64)}, warps=8, stages=3)


@operator
def linear_cross_entropy(x: io[token, dim], weight: io[word, dim], targets: index[token]):
    """The f32 cross-entropy [N] of the logits x [N, D] @ weight [V, D].T against targets [N].

    A token whose target is -100, or otherwise outside 0 to V - 1, has a loss of 0 and adds to no gradient.
    """
    losses, lse = forward(x, weight, targets)
    return losses


@backward(linear_cross_entropy)
def gradients(dlosses: Grad[losses]):
    x_sums, weight_sums = both_gradients(x, weight, targets, lse, dlosses)
    dx = rounded(x_sums, io)
    dweight = rounded(weight_sums, io)
    return {x: dx, weight: dweight}
