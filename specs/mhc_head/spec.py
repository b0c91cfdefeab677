"""The head of hyper-connections, which mixes the streams into one."""

token = axis("tokens", dynamic=True, rank=(1, 2), typical=8192)
stream = axis("hc_mult", at_most=8, typical=4)
dim = axis("width", at_most=16384, typical=4096)
mix = twin(stream)
channel = stream * dim
io = dtype(bf16, f16, f32)


@operator
def mhc_head(x: io[token, stream, dim], weight: f32[mix, channel], alpha: f32[1], bias: f32[stream],
             gamma: Optional[f32[channel]] = None, *, norm_eps: f32 = 1e-6,
             hc_eps: f32 = 1e-6) -> (io[token, dim], f32[token, stream]):
    """The mixture [..., C] of the n streams x [..., n, C], and its weights [..., n].

    Those are sigmoid(alpha * (weight @ rmsnorm(x)) + bias) + hc_eps. The norm is over all n C channels, and has the
    weight gamma.
    """
    whole = weight * gamma if gamma else weight
    high = rounded(whole, io)  # in two pieces, the cube multiplies f32 weights at the rate of `io`
    projected = dot(x, high, over=(stream, dim)) + dot(x, detach(whole - high), over=(stream, dim))
    logits = rename(projected, mix=stream) * rsqrt(mean(x * x, over=(stream, dim)) + norm_eps)
    h_pre = sigmoid(alpha * logits + bias) + hc_eps
    return sum(h_pre * x, over=stream), h_pre


variant(hc_mult=4, width=4096)
