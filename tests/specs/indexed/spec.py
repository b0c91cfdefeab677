"""Gathers of any rank, stores by index, updates in place, int8, and ranking within a kernel."""

sequence = axis("batch_size", dynamic=True, at_most=64, typical=3)
token = axis("tokens", ragged=sequence, at_most=4096, typical=7)
row = axis("rows", dynamic=True, at_most=4096, typical=21)
slot = axis("slots", dynamic=True, at_most=4096, typical=30)
pick = axis("picks", at_most=16, typical=3)
head = axis("heads", at_most=8, typical=3)
dim = axis("width", at_most=256, typical=40)
column = axis("columns", at_most=256, typical=50)
depth = axis("inner", at_most=8192, typical=2200)
halves = parts(front=dim, back=dim)
io = dtype(bf16, f16, f32)

Pool, Rows = io[slot, head, dim], io[row, dim]


@kernel(tasks=blocks(row))
def take_matrices(pool: Pool, at: i32[row], y: Out[io[row, head, dim]]):
    y = gather(pool, slot=at)


@kernel(tasks=blocks(row))
def take_elements(x: Rows, at: i32[row, pick], y: Out[io[row, pick]]):
    y = gather(x, dim=at)


@kernel(tasks=row)
def take_twice(pool: Pool, table: i32[slot], at: i32[row], which: i32[row], y: Out[Rows]):
    y = gather(pool, slot=gather(table, slot=at), head=which)


@operator
def gathers(pool: Pool, x: Rows, table: i32[slot], at: i32[row], which: i32[row], places: i32[row, pick]):
    matrices = take_matrices(pool, at)
    elements = take_elements(x, places)
    twice = take_twice(pool, table, at, which)
    return matrices, elements, twice


@kernel(tasks=blocks(row))
def put_matrices(new: io[row, head, dim], at: i32[row], pool: InOut[Pool]):
    scatter(pool, new, slot=at)


@kernel(tasks=blocks(row))
def invert(at: i32[row], owners: Out[i32[slot], -1]):
    scatter(owners, position(row), slot=at)


@operator
def scatters(new: io[row, head, dim], at: i32[row], pool: InOut[Pool]):
    put_matrices(new, at, pool)
    owners = invert(at)
    return owners


@kernel(tasks=row)
def exchange(new: io[row, head, dim], at: i32[row], pool: InOut[Pool], old: Out[io[row, head, dim]]):
    found = gather(pool, slot=at)
    scatter(pool, new, slot=at)
    old = found


@operator
def swap(new: io[row, head, dim], at: i32[row], pool: InOut[Pool]):
    old = exchange(new, at, pool)
    return old


@kernel(tasks=blocks(row))
def turn_halves(x: InOut[io[row, halves]], steps: InOut[i32[row]]):
    x.front, x.back = -x.back, x.front
    steps += 1


@operator
def turn(x: InOut[io[row, halves]], steps: InOut[i32[row]]):
    turn_halves(x, steps)


@kernel(tasks=sequence)
def add_along(x: InOut[io[sequence, token, dim]], start: InOut[f32[sequence, dim]]):
    total = carry(start, dim)
    for _ in token:
        total += x
        x = total
    start = total


@operator
def running_sum(x: InOut[io[sequence, token, dim]], start: InOut[f32[sequence, dim]], cu: Starts[token] = None):
    add_along(x, start)


@kernel(tasks=(blocks(row), blocks(column)))
def multiply(a: i8[row, depth], b: i8[depth, column], exact: Out[i32[row, column]]):
    exact = dot(a, b, over=depth)


@kernel(tasks=blocks(row))
def narrow(x: Rows, w: i8[column, dim], q: Out[i8[row, dim]], y: Out[f32[row, column]]):
    steps = rounded(x * 64, i8)
    q, y = steps, dot(steps, w, over=dim)


@operator
def products(a: i8[row, depth], b: i8[depth, column], x: Rows, w: i8[column, dim]):
    exact = multiply(a, b)
    q, y = narrow(x, w)
    return exact, q, y


@kernel(tasks=row)
def choose(x: f32[row, column], table: io[column, dim], first: Out[i32[row]], best: Out[i32[row, pick]],
           values: Out[f32[row, pick]], chosen: Out[Rows]):
    winner = argmax(x, over=column)
    first, chosen = winner, gather(table, column=winner)
    best, values = top(x, over=column, into=pick)


@operator
def ranking(x: f32[row, column], table: io[column, dim], picks: size[pick]):
    first, best, values, chosen = choose(x, table)
    return first, best, values, chosen


@operator
def plain_ranking(x: f32[row, column]) -> i32[row]:
    return argmax(x, over=column)


@operator(differentiable=False)
def plain_product(x: Rows, w: i8[column, dim]) -> (i8[row, dim], f32[row, column]):
    steps = rounded(x * 64, i8)
    return steps, dot(steps, w, over=dim)


@kernel(tasks=row)
def add_and_normalise(x: InOut[io[row, depth]], residual: InOut[io[row, depth]], peak: Out[f32[row]]):
    total = residual + x
    peak = max(total, over=depth)
    residual, x = total, total * rsqrt(mean(total * total, over=depth))


schedule(add_and_normalise, ascend, tile={depth: auto(1024)})
schedule(add_and_normalise, cuda, tile={depth: auto(1024)})


@operator
def add_norm(x: InOut[io[row, depth]], residual: InOut[io[row, depth]]):
    peak = add_and_normalise(x, residual)
    return peak


@kernel(tasks=row)
def put_flat(x: Rows, at: i64[row], pool: InOut[Pool]):
    scatter(pool, x, slot=at // head, head=at % head)


@operator
def flat_slots(x: Rows, at: i64[row], pool: InOut[Pool]):
    put_flat(x, at, pool)
