"""A mixture of experts' SwiGLU, on tokens that are sorted by their expert."""

expert = axis("experts", dynamic=True, at_most=1024, typical=8)
token = axis("tokens", ragged=expert, at_most=16777216, typical=1024)
dim = axis("width", at_most=16384, typical=2048)
hidden = axis("hidden_width", at_most=16384, typical=768)
io = dtype(bf16, f16, f32)


@operator
def moe_swiglu(x: io[expert, token, dim], w_gate: io[expert, hidden, dim], w_up: io[expert, hidden, dim],
               w_down: io[expert, dim, hidden], starts: Starts[token] = None) -> io[expert, token, dim]:
    """x is [E, T, D], or with starts [E + 1], the experts' tokens end to end as [1, T, D]."""
    gate, up = dot(x, w_gate, over=dim), dot(x, w_up, over=dim)
    return dot(gate * sigmoid(gate) * up, w_down, over=hidden)
