"""A gated running mean over two lists, and a decayed sum of products. They exist to combine the constructs."""

layer = axis("layers", per_launch=2, at_most=64, typical=5)
token = axis("tokens", dynamic=True, rank=(1, 2), at_most=4096, typical=37)
dim = axis("width", at_most=512, typical=160)
head = axis("heads", at_least=2, at_most=8, typical=3)
out = axis("depth", at_most=64, typical=24)

other = twin(head)
pair = head * other
packed = parts(gate=1, value=dim, mixing=pair)

io = dtype(f16, f32)


@kernel(tasks=blocks(token))
def scan(keys: List[io[layer, token, dim]], values: List[io[layer, token, packed]], seed: io[token, dim],
         mixing: f32[token, head, other], gain: Optional[io[dim]], decay: f32, trace: bool,
         energy: Out[f32[token]], y: Out[f32[token, dim]], mixed: Out[f32[token, head, other]],
         steps: Out[f32[layer, token]], total: Sum[f32[dim]]):
    with vector("start"):
        squares = sum(seed * seed, over=dim)
        energy = squares
        unit = seed * rsqrt(squares)
        total += sum(seed, over=token)
    state, table = carry(unit, token, dim), carry(mixing, token, head, other)
    for _ in layer:
        with vector("step"):
            weight = sigmoid(sum(keys * state, over=dim) / dim + values.gate)
            state = state * decay + weight * values.value
            table += values.mixing * position(layer)
            total += sum(keys, over=token)
            if trace:
                steps = weight
    with vector("finish"):
        mixed = table * rename(sum(table, over=other), head=other)
        if gain:
            y = state * rounded(gain, f16)
        else:
            y = state


schedule(scan, ascend, block={token: 4}, tile={dim: 64}, hold=(total, keys, squares))
schedule(scan, cuda, block={token: 4}, hold=(total, squares), two_powers=dim, warps=auto)


@operator
def history(keys: List[io[layer, token, dim]], values: List[io[layer, token, packed]], seed: io[token, dim],
            mixing: f32[token, head, other] | f32[token, pair], gain: Optional[io[dim]] = None, *,
            heads: size[head] = 3, level: choice(0, 1) = 0, trace: bool = True):
    energy, y, mixed, steps, total = scan(keys, values, seed, mixing, gain, 0.5, trace)
    return (y, mixed[token, pair], energy[token, 1], total, steps) if trace else (
        y, mixed[token, pair], energy[token, 1], total)


@kernel(tasks=blocks(token))
def decay_products(x: io[head, token, dim], w: io[dim, out], bias: f32[out], z: Out[f32[head, token, out]]):
    with vector("start", split=token):
        first = bias + position(token) / token
    running = carry(first, token, out)
    for _ in reversed(head):
        with cube("product"):
            product = dot(x, w, over=dim)
        with vector("decay", split=token):
            running = running * 0.5 + product * position(head)
            z = running


schedule(decay_products, ascend, block={token: 32}, lead={"product": 1})
schedule(decay_products, cuda, block={token: 32}, two_powers=dim, hold=w)


@operator
def decayed(x: io[head, token, dim], w: io[dim, out], bias: Flat[f32[out]]):
    z = decay_products(x, w, bias)
    return z
