"""Causal grouped-query flash attention, with a soft cap on the logits."""

from fragments.functions import tanh

batch = axis("batch_size", dynamic=True, typical=1)
token = axis("tokens", dynamic=True, at_most=16777216, typical=4096)
key = axis("keys", dynamic=True, at_most=16777216, typical=4096)
group = axis("key_heads", at_most=128, typical=4)
member = axis("heads_per_key", dynamic=True, at_least=1, at_most=128, typical=4)
head = group * member
dim = axis("head_dim", at_most=256, typical=128)
io = dtype(bf16, f16, f32)

HUGE = 1e30  # the running maximum starts finite, so that a query that sees no key gives zeros


@kernel(tasks=(batch, group, member, blocks(token)))
def forward(q: io[batch, token, group, member, dim], k: io[batch, key, group, dim], v: io[batch, key, group, dim],
            scale: f32, cap: f32,
            out: Out[io[batch, token, group, member, dim]], lse: Out[f32[batch, group, member, token]]):
    """Online softmax over blocks of keys. Positions count from the end, so that the last query sees every key."""
    window(key, 0, position(token) - token + key + 1)
    top, total, acc = carry(-HUGE, token), carry(0.0, token), carry(0.0, token, dim)
    for _ in blocks(key):
        with cube("scores"):
            z = dot(q, k, over=dim)
        with vector("softmax", split=token):
            logits = where(within(key), cap * tanh(z * (scale / cap)), -inf)
            peak = maximum(top, max(logits, over=key))
            p, keep = exp(logits - peak), exp(top - peak)
            top, total = peak, total * keep + sum(p, over=key)
        with cube("mix"):
            part = dot(p, v, over=key)
        with vector("add", split=token):
            acc = acc * keep + part
    with vector("finish", split=token):
        weight = maximum(total, 1.0)  # the greatest logit alone adds 1, so this changes only a query with no key
        out, lse = acc * (1 / weight), top + log(weight)


schedule(forward, ascend, block={token: auto(128), key: auto(256)},
         tile={"softmax": {token: auto}, "add": {token: auto}}, lead=auto)
schedule(forward, cuda, block={token: auto(64), key: auto(64)}, warps=4, stages=2)


@kernel(tasks=(batch, group, member, blocks(token)))
def row_dots(out: io[batch, token, group, member, dim], dout: io[batch, token, group, member, dim],
             delta: Out[f32[batch, group, member, token]]):
    """The softmax's correction term."""
    with vector("delta"):
        delta = sum(out * dout, over=dim)


schedule(row_dots, ascend, block={token: auto(128)})
schedule(row_dots, cuda, block={token: auto(32)})


@kernel(tasks=(batch, group, blocks(key)))
def all_gradients(q: io[batch, token, group, member, dim], k: io[batch, key, group, dim], v: io[batch, key, group, dim],
                  dout: io[batch, token, group, member, dim], lse: f32[batch, group, member, token],
                  delta: f32[batch, group, member, token], scale: f32, cap: f32,
                  dq: Sum[f32[batch, token, group, member, dim]],
                  dk: Out[io[batch, key, group, dim]], dv: Out[io[batch, key, group, dim]]):
    """A block of keys meets every query that sees it. Its own gradients stay on chip until the end."""
    window(token, position(key) - key + token, token)
    dk_sum, dv_sum = carry(0.0, key, dim), carry(0.0, key, dim)
    for _ in (member, blocks(token)):
        with cube("scores"):
            z, dp = dot(q, k, over=dim), dot(dout, v, over=dim)
        with vector("weights", split=token):
            t = tanh(z * (scale / cap))
            p = exp(where(within(token), cap * t - lse, -inf))
            dz = p * (dp - delta) * (1 - t * t) * scale
        with cube("factors"):
            dq_part, dk_part, dv_part = dot(dz, k, over=key), dot(dz, q, over=token), dot(p, dout, over=token)
        with vector("queries", split=token):
            dq += dq_part
        with vector("add", split=key):
            dk_sum, dv_sum = dk_sum + dk_part, dv_sum + dv_part
    with vector("finish", split=key):
        dk, dv = dk_sum, dv_sum


schedule(all_gradients, ascend, block={token: auto(256), key: auto(256)},
         tile={"scores": {key: auto}, "weights": {token: auto}, "factors": {token: auto, key: auto},
               "queries": {token: auto}, "add": {key: auto}}, lead=auto)
schedule(all_gradients, cuda, block={token: auto(32), key: auto(64)}, warps=4, stages=2)


@operator
def flash_attention(q: io[batch, token, head, dim], k: io[batch, key, group, dim], v: io[batch, key, group, dim],
                    softcap: f32 = 30.0, scale: f32 = dim ** -0.5):
    """Causal attention of q [B, T, HQ, D] over k and v [B, S, HK, D]; returns [B, T, HQ, D].

    Query t sees the keys up to t + S - T, and gives zeros if there is none. HQ // HK consecutive query heads share a
    key head. The logits are softcap * tanh(scale * q . k / softcap), with softcap positive and finite.
    """
    out, lse = forward(q, k, v, scale, softcap)
    return out[batch, token, head, dim]


@backward(flash_attention)
def gradients(dout: Grad[out]):
    delta = row_dots(out, dout)
    q_sums, dk, dv = all_gradients(q, k, v, dout, lse, delta, scale, softcap)
    dq = rounded(q_sums, io)
    return {q: dq, k: dk, v: dv}
