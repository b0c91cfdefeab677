"""Operators over cut axes that are not the delta rule."""

sequence = axis("batch_size", dynamic=True, at_most=1024, typical=2)
token = axis("tokens", ragged=sequence, at_most=65536, typical=100)
head = axis("heads", dynamic=True, at_least=1, at_most=64, typical=2)
group = axis("group_size", dynamic=True, at_least=1, at_most=8, typical=2)
dim = axis("width", at_most=64, typical=24)
row = axis("rows", at_most=64, typical=20)
power = axis("powers", one_of=3)

piece, vhead = cut(token, row), head * group
col, other = twin(row), twin(dim)

io = dtype(f16, f32)

Rows, Squares = io[sequence, token, vhead, dim], f32[sequence, piece, vhead, row, col]


@kernel(tasks=(sequence, piece, vhead))
def running(x: Rows, floor_at: Optional[f32], both: bool, up: Out[Rows], down: Optional[Out[Rows]]):
    with vector("sums"):
        raised = maximum(x, floor_at) if floor_at else x
        present = where(position(piece) * row + position(row) < token, raised, 0.0)
        up = cumsum(present, over=row)
        if both:
            down = cumsum(present, over=row, reverse=True, exclusive=True, dtype=io)


@fragment
def squared(a, x):
    with cube("mix"):
        mixed = dot(a, rename(x, row=col), over=col, dtype=io)
    return mixed


@kernel(tasks=(sequence, piece, head, group))
def compare(x: Rows, keys: io[sequence, token, head, dim], rate: f32[vhead], pairs: Out[Squares], y: Out[Rows]):
    """Each vector core takes tasks of its own."""
    with cube("products"):
        z = dot(x, rename(keys, row=col), over=dim)
    with vector("turn"):
        turned = rename(z, row=col, col=row) * exp(rate) / dim
        pairs, weights = turned, turned
    once = squared(weights, x)
    with vector("halve"):
        half = once / 2
    twice = squared(weights, half)
    with vector("write"):
        y = twice


@kernel(tasks=(sequence, vhead, blocks(other)))
def absorb(x: Rows, y: io[sequence, token, vhead, other], start: f32[sequence, vhead, dim, other],
           end: Out[f32[sequence, vhead, dim, other]]):
    """Tasks take turns."""
    state = carry(start, dim, other)
    for _ in reversed(piece):
        with cube("outer"):
            added = dot(x, y, over=row)
        with vector("add", split=other):
            state = state / 2 + added
    with vector("finish", split=other):
        end = state


@kernel(tasks=(sequence, piece, head))
def add_group(parts_of: io[sequence, token, head, group, dim], y: Out[io[sequence, token, head, dim]]):
    summed = carry(0.0, row, dim)
    for _ in group:
        with vector("add"):
            summed += parts_of
    with vector("finish"):
        y = summed


@kernel(tasks=(sequence, piece, vhead))
def blend(x: Rows, y: Out[Rows]):
    with vector("masks"):
        near = where(floor(position(row) / exp2(position(power))) == position(col), 1.0, 0.0)
        scaled = x * (position(power) + 1)
    with cube("add"):
        y = sum(dot(near, rename(scaled, row=col), over=col, dtype=io), over=power)


schedule(running, ascend)
schedule(running, cuda)
schedule(compare, ascend, tile={dim: auto}, lead=auto, interleave=4)
schedule(compare, cuda)
schedule(absorb, ascend, block={other: 32}, lead=auto, interleave=2)
schedule(absorb, cuda, block={other: auto(64)}, spread=other, stages=2)
schedule(add_group, ascend)
schedule(add_group, cuda)
schedule(blend, ascend, tile={power: each}, buffers={scaled: ring(auto, layout=(power, row, dim))}, lead=auto)
schedule(blend, cuda, tile={power: each})


@operator
def running_sums(x: Rows, floor_at: Optional[f32] = None, both: bool = False, rows: size[row] = 20,
                 bounds: Starts[token] = None):
    assert not floor_at or floor_at <= 0, "floor_at: must not be positive"
    up, down = running(x, floor_at, both)
    return up, down if both else None


@operator
def compared(x: Rows, keys: io[sequence, token, head, dim], rate: f32[vhead], gain: f32 = dim ** -1.0,
             rows: size[row] = 20, bounds: Starts[token] = None):
    pairs, each_head = compare(x, keys, rate)
    y = add_group(each_head) if group > 1 else each_head
    return pairs, y, gain


@operator
def absorbed(x: Rows, start: Optional[f32[sequence, vhead, dim, other]], rows: size[row] = 20,
             bounds: Starts[token] = None):
    if not start:
        return x
    end = absorb(x, x, start)
    return end


@operator
def blended(x: Rows, twice: bool = False, rows: size[row] = 20, bounds: Starts[token] = None):
    first = blend(x)
    y = blend(first) if twice else first
    return y
