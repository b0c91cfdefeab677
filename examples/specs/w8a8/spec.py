"""A linear layer with int8 weights, whose input is quantised to int8 too, token by token."""

token = axis("tokens", dynamic=True, at_most=1048576, typical=1024)
dim = axis("inputs", at_most=32768, typical=4096)
column = axis("outputs", at_most=65536, typical=4096)
io = dtype(bf16, f16, f32)


@kernel(tasks=token)
def quantise(x: io[token, dim], q: Out[i8[token, dim]], scale: Out[f32[token]]):
    unit = maximum(max(abs(x), over=dim), 1e-30) / 127
    q, scale = rounded(x / unit, i8), unit


@kernel(tasks=(blocks(token), blocks(column)))
def multiply(q: i8[token, dim], scale: f32[token], w: i8[column, dim], w_scale: f32[column], y: Out[io[token, column]]):
    y = dot(q, w, over=dim) * scale * w_scale


@operator
def w8a8_linear(x: io[token, dim], w: i8[column, dim], w_scale: f32[column]):
    q, scale = quantise(x)
    y = multiply(q, scale, w, w_scale)
    return y
