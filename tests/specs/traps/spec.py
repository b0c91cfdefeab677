"""Kernels that each meet one trap of Huawei's compiler. An operator has its workaround's name."""

sequence = axis("batch_size", dynamic=True, at_most=64, typical=2)
token = axis("tokens", ragged=sequence, at_most=4096, typical=70)
item = axis("items", dynamic=True, typical=40)
key = axis("keys", dynamic=True, at_most=4096, typical=64)
row, dim = axis("rows", one_of=32), axis("width", one_of=64)
piece, col = cut(token, row), twin(row)
Squares, Tokens = f32[item, row, dim], f32[sequence, token, dim]


@kernel(tasks=item)
def remainder(x: Squares, y: Out[Squares]):
    with vector("v"):
        y = x - rounded(x * 1.0, bf16)


@kernel(tasks=item)
def running(x: Squares, y: Out[Squares]):
    with vector("v"):
        y = cumsum(x, over=dim)


@kernel(tasks=item)
def decay(x: Squares, y: Out[Squares]):
    with vector("v"):
        y = exp(-exp(-exp(-exp(-exp(-exp(-exp(-exp(-exp(-exp(-exp(-exp(-x))))))))))))


@kernel(tasks=item)
def in_range(x: f32[key], a: i32[item, row, dim], y: Out[Squares]):
    with vector("v"):
        y = where(within(a, key), 1.0, 0.0)


@kernel(tasks=blocks(item))
def add_items(x: Squares, y: Out[f32[item, dim]]):
    total = carry(0.0, item, dim)
    for _ in row:
        with vector("v"):
            total += x
    with vector("w"):
        y = total


@kernel(tasks=(sequence, piece))
def pairs(x: Tokens, y: Out[f32[sequence, piece, row]]):
    with cube("c"):
        z = dot(x, rename(x, row=col), over=dim)
    with vector("v", split=row):
        y = sum(z, over=col)


schedule(remainder, ascend)
schedule(remainder, cuda)
schedule(running, ascend)
schedule(running, cuda)
schedule(decay, ascend)
schedule(decay, cuda)
schedule(in_range, ascend)
schedule(in_range, cuda)
schedule(add_items, ascend, block={item: 16})
schedule(add_items, cuda)
schedule(pairs, ascend)
schedule(pairs, cuda)


@operator
def keep_rounding(x: Squares):
    y = remainder(x)
    return y


@operator
def transpose_scans(x: Squares):
    y = running(x)
    return y


@operator
def negate_by_multiplying(x: Squares):
    y = decay(x)
    return y


@operator
def index_in_f32(x: f32[key], a: i32[item, row, dim]):
    y = in_range(x, a)
    return y


@operator
def single_buffer_sums(x: Squares):
    y = add_items(x)
    return y


@operator
def mask_short_products(x: Tokens, bounds: Starts[token] = None):
    y = pairs(x)
    return y
