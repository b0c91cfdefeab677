"""Causal grouped-query flash attention, with a soft cap on the logits."""

batch = axis("batch_size", dynamic=True, typical=1)
token = axis("tokens", dynamic=True, at_most=16777216, typical=4096)
key = axis("keys", dynamic=True, at_most=16777216, typical=4096)
group = axis("key_heads", at_most=128, typical=4)
member = axis("heads_per_key", dynamic=True, at_least=1, at_most=128, typical=4)
head = group * member
dim = axis("head_dim", at_most=256, typical=128)
io = dtype(bf16, f16, f32)


@operator
def flash_attention(q: io[batch, token, head, dim], k: io[batch, key, group, dim], v: io[batch, key, group, dim],
                    softcap: f32 = 30.0, scale: f32 = dim ** -0.5) -> io[batch, token, head, dim]:
    """Causal attention of q [B, T, HQ, D] over k and v [B, S, HK, D]; returns [B, T, HQ, D].

    Query t sees the keys up to t + S - T, and gives zeros if there is none. HQ // HK consecutive query heads share a
    key head. The logits are softcap * tanh(scale * q . k / softcap), with softcap positive and finite.
    """
    logits = softcap * tanh(dot(q, k, over=dim) * scale / softcap)
    visible = position(key) <= position(token) + key - token
    return dot(softmax(where(visible, logits, -inf), over=key), v, over=key)
