"""Layer norm."""

token = axis("tokens", dynamic=True, rank=(1, 3), typical=8192)
dim = axis("width", at_most=16384, typical=4096)
io = dtype(bf16, f16, f32)


@operator
def layer_norm(x: io[token, dim], weight: io[dim], bias: io[dim], eps: f32 = 1e-5) -> io[token, dim]:
    """Normalises each row of x [..., D] to a mean of 0 and a variance of 1, then scales and shifts it."""
    centred = x - mean(x, over=dim)
    return centred * rsqrt(mean(centred * centred, over=dim) + eps) * weight + bias
