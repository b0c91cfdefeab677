"""SwiGLU with DeepSeek V4's limit."""

token = axis("tokens", dynamic=True, rank=(1, 3), typical=8192)
dim = axis("width", at_most=65536, typical=2048)
halves = parts(gate=dim, up=dim)
io = dtype(bf16, f16, f32)


@operator
def clamped_swiglu(x: io[token, halves], limit: f32) -> io[token, dim]:
    """With a and b the halves of x [..., 2 D]: silu(min(a, limit)) * clamp(b, -limit, limit)."""
    assert limit > 0, "limit: must be positive. For none, pass infinity"
    gate = clamp(x.gate, -inf, limit)
    return gate * sigmoid(gate) * clamp(x.up, -limit, limit)


variant(width=2048)
