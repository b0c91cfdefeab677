"""Layer norm."""

token = axis("tokens", dynamic=True, rank=(1, 3), typical=8192)
dim = axis("width", at_most=16384, typical=4096)
io = dtype(bf16, f16, f32)
Rows = io[token, dim]


@kernel(tasks=blocks(token))
def forward(x: Rows, weight: io[dim], bias: io[dim], eps: f32,
            y: Out[Rows], centre: Out[f32[token]], scale: Out[f32[token]]):
    with vector("norm"):
        middle = sum(x, over=dim) / dim
        centred = x - middle
        factor = rsqrt(sum(centred * centred, over=dim) / dim + eps)
        y, centre, scale = centred * factor * weight + bias, middle, factor


@kernel(tasks=blocks(token))
def all_gradients(x: Rows, weight: io[dim], centre: f32[token], scale: f32[token], dy: Rows,
                  dx: Out[Rows], dweight: Sum[f32[dim]], dbias: Sum[f32[dim]]):
    with vector("gradients"):
        unit, g = (x - centre) * scale, dy * weight
        dx = (g - sum(g, over=dim) / dim - unit * (sum(g * unit, over=dim) / dim)) * scale
        dweight += sum(dy * unit, over=token)
        dbias += sum(dy, over=token)


schedule(forward, ascend, block={token: auto(4)}, tile={dim: auto}, hold=(x, weight, bias))
schedule(all_gradients, ascend, block={token: auto(4)}, tile={dim: auto}, hold=(dweight, dbias, unit, dy, weight))
schedule(forward, cuda, block={token: 1}, warps=auto)
schedule(all_gradients, cuda, block={token: 1}, warps=per_thread(16), hold=(dweight, dbias))


@operator
def layer_norm(x: Rows, weight: io[dim], bias: io[dim], eps: f32 = 1e-5):
    y, centre, scale = forward(x, weight, bias, eps)
    return y


@backward(layer_norm)
def gradients(dy: Grad[y]):
    dx, weight_sums, bias_sums = all_gradients(x, weight, centre, scale, dy)
    dweight = rounded(weight_sums, io)
    dbias = rounded(bias_sums, io)
    return {x: dx, weight: dweight, bias: dbias}
