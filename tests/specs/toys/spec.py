"""Operators that use the parts of the language that sparse attention does not."""

item = axis("items", dynamic=True, at_most=4096)
row = axis("rows", at_most=512)
column = axis("columns", at_most=512)
inner = axis("depth", at_most=512)
io = dtype(f16, f32)


@kernel(tasks=(item, blocks(row)))
def normed_product(a: io[item, row, inner], b: io[inner, column], eps: f32,
                   y: Out[io[item, row, column]], squares: Sum[f32[column]]):
    """No loop; a transposed ring; a reduction over a tiled axis; a sum over tasks."""
    with vector("norm", split=row):
        normed = a * rsqrt(sum(a * a, over=inner) / inner + eps)
    with cube("product"):
        z = dot(normed, b, over=inner)
    with vector("gate", split=column):
        y = where((z > 0) & ~(z >= 4), z * sigmoid(z), -sqrt(abs(z) + 1))
        squares += sum(z * z, over=row)


schedule(normed_product, ascend, block={row: 32}, tile={"norm": {row: 8, inner: 16}, "product": {column: 32}},
         buffers={z: ring(2, layout=(column, row))}, lead={"norm": 1})
schedule(normed_product, cuda, block={row: 16}, tile={inner: 16})


@kernel(tasks=item)
def scan(x: io[item, row, inner], w: io[item, inner, column], y: Out[io[item, column, row]],
         gram: Out[f32[item, column]]):
    """Stages before and after the loop; a carry that an earlier stage reads; the cube writes a result."""
    level, lowest = carry(0.0, column), carry(inf, column)
    with vector("prepare", split=column):
        half = w * 0.5
    for _ in blocks(row):
        with cube("project"):
            y = dot(x, half, over=inner)
            z = dot(x, half, over=inner)
        with vector("shift", split=column):
            shifted = z + level
        with vector("track", split=column):
            level, lowest = level + sum(z, over=row), minimum(lowest, min(shifted - level, over=row))
    with vector("finish", split=column):
        gram = level + lowest + max(half, over=inner)


schedule(scan, ascend, block={row: 16}, tile={"finish": {column: 16}}, buffers={half: ring(3, io)},
         lead={"prepare": 2, "project": 1})
schedule(scan, cuda, block={row: 16}, two_powers=column)


@kernel(tasks=(item, blocks(row)))
def softmax(x: io[item, row, column], y: Out[f32[item, row, column]]):
    """Three passes over a tiled axis."""
    with vector("softmax"):
        e = exp(x - max(x, over=column))
        y = e / sum(e, over=column)


schedule(softmax, ascend, block={row: 4}, tile={column: 16})
schedule(softmax, cuda, block={row: 4}, tile={column: 16})


@kernel(tasks=blocks(row))
def add_up(x: io[item, row, column], y: Out[f32[row, column]]):
    """In f32, the loop has a single vector instruction."""
    total = carry(0.0, row, column)
    for _ in item:
        with vector("add"):
            total += x
    with vector("finish"):
        y = total


schedule(add_up, ascend, block={row: 4})
schedule(add_up, cuda, block={row: 4})


@operator
def summed(x: io[item, row, column]):
    y = add_up(x)
    return y


@operator
def gated(a: io[item, row, inner], b: io[inner, column], eps: f32 = 1e-3):
    y, squares = normed_product(a, b, eps)
    return y, squares


@operator
def scanned(x: io[item, row, inner], w: io[item, inner, column]):
    y, gram = scan(x, w)
    return y, gram


@operator
def rowwise_softmax(x: io[item, row, column]):
    y = softmax(x)
    return y
