"""A projection and its activation."""

token = axis("tokens", dynamic=True, typical=8192)
source = axis("inputs", at_most=16384, typical=2048)
target = axis("outputs", at_most=16384, typical=4096)
io = dtype(bf16, f16, f32)


@operator
def gated(x: io[token, source], weight: io[source, target]) -> io[token, target]:
    """silu(x @ weight), for x [T, I] and weight [I, O]."""
    z = dot(x, weight, over=source)
    return z * sigmoid(z)
