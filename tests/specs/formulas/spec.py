"""Plain maths: an operator for each construct that random specs lack."""

row = axis("rows", dynamic=True, at_most=1048576, typical=1024)
word = axis("words", dynamic=True, at_least=1, at_most=1048576, typical=1024)
dim = axis("width", at_most=256, typical=32)
half = axis("half_width", at_most=64, typical=8)
stream = axis("streams", at_most=8, typical=4)
other = twin(stream)
halves = parts(gate=dim, up=dim)
turned = parts(still=dim, front=half, back=half)
complex_number = parts(real=1, imaginary=1)
pairs = half * complex_number
io = dtype(f32, bf16, f16)


@operator
def mean_loss(logits: io[row, word], targets: i64[row]) -> f32:
    live = where(within(targets, word), 1.0, 0.0)
    losses = logsumexp(logits, over=word) - gather(logits, word=targets)
    return sum(live * losses, over=row) / maximum(sum(live, over=row), 1)


@operator
def clamped_gate(x: io[row, halves], limit: f32 = 1.0) -> io[row, dim]:
    gate = minimum(x.gate, limit)
    return gate * sigmoid(gate) * clamp(x.up, -limit, limit)


@operator
def rotate_end(x: io[row, turned], places: i32[row], half_width: size[half], base: f32 = 100.0) -> io[row, turned]:
    angle = places * base ** (-position(half) / half)
    c, s = cos(angle), sin(angle)
    return concat(turned, still=x.still, front=x.front * c - x.back * s, back=x.back * c + x.front * s)


@operator
def rotate_pairs(x: io[row, pairs], angle: f32[row, half]) -> io[row, pairs]:
    c, s = cos(angle), sin(angle)
    return concat(complex_number, real=x.real * c - x.imaginary * s, imaginary=x.imaginary * c + x.real * s)


@operator
def cropped(x: io[row, dim], w: io[half], start: i64 = 3) -> io[row, half]:
    return slice(x, dim=half, start=start) * w


@operator
def shifted(x: io[row, dim], share: io[dim]) -> io[row, dim]:
    return x + share * (gather(x, row=position(row) - 1) - x)


@operator
def counted(x: io[row, dim], ids: i64[row]) -> (i32[row], i64[row, dim]):
    return sum(where(x > 0, 1, 0), over=dim), (ids * 1000000007 + position(dim)) % 4294967311 // 3


@operator
def mixed(x: io[row, stream, dim], w: f32[stream, other], gain: f32[1], squash: bool = False) -> io[row, stream, dim]:
    y = rename(sum(w * x, over=stream), other=stream) * gain
    return tanh(y) if squash else y % 3.0


@operator
def recent(q: io[row, dim], k: io[word, dim], span: i64 = 9) -> (io[row, dim], f32[row]):
    window(word, position(row) - span, position(row) + 1)
    z = dot(q, k, over=dim) * dim ** -0.5
    return dot(softmax(z, over=word), k, over=word), sum(softplus(z), over=word)


@operator
def straight_through(x: io[row, dim]) -> io[row, dim]:
    y = floor(x * 4) / 4
    return y


@backward(straight_through)
def passed(dy: Grad[y]):
    return {x: where(abs(x) < 1, dy, 0.0)}


@operator
def over_peak(x: io[row, dim]) -> io[row, dim]:
    return x / detach(max(abs(x), over=dim)) + min(x, over=dim)
