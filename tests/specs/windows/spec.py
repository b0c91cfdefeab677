"""Windows, chains, pages and chunks, used in ways that the shipped operators do not."""

sequence = axis("batch_size", dynamic=True, at_most=1024, typical=2)
page = axis("page_size", at_most=256, typical=16)
token = axis("tokens", ragged=sequence, at_most=65536, typical=64)
source = axis("sources", ragged=sequence, at_most=65536, typical=64)
key = axis("keys", ragged=sequence, paged=page, at_most=65536, typical=64)
code = axis("codes", dynamic=True, at_most=65536, typical=64)
pick = axis("picks", dynamic=True, at_most=256, typical=16)
entry = axis("entries", at_most=256, typical=32)
head = axis("heads", at_most=16, typical=4)
dim = axis("width", at_most=128, typical=32)
slot = chain(source, entry, code)
io = dtype(f16, f32)


@kernel(tasks=(sequence, token))
def band_by_steps(x: io[sequence, source, head, dim], centre: i32[sequence, token], start: Optional[io[dim]],
                  reach: i64, y: Out[f32[sequence, token, dim]]):
    window(source, (centre - reach) // 2 + 3, centre + reach)
    total = carry(start if start else 1.0, dim)
    for _ in (reversed(blocks(source)), head):
        with vector("add"):
            total += sum(x * start if start else x, over=source)
    with vector("finish"):
        y = total


@kernel(tasks=(sequence, token, blocks(source)))
def band_by_tasks(x: io[sequence, source, head, dim], centre: i32[sequence, token], reach: i64,
                  moment: Sum[f32[sequence, token, dim]]):
    window(source, (centre - reach) // 2 + 3, centre + reach)
    with vector("add"):
        moment += sum(sum(x, over=head) * position(source), over=source)


@kernel(tasks=(sequence, token))
def pool(x: io[sequence, source, dim], table: io[entry, dim], codebook: Optional[io[code, dim]],
         idx: i32[sequence, token, pick], first: i64, y: Out[f32[sequence, token, dim]],
         uses: Sum[f32[sequence, source, dim]], table_uses: Sum[f32[entry, dim]], code_uses: Sum[f32[code, dim]]):
    window(source, first, source, picks=idx)
    window(entry, first, entry)
    total = carry(0.0, dim)
    for _ in blocks(slot):
        with vector("add"):
            rows = gather(x, table, codebook)
            total += sum(where(within(slot), rows + 1.0, 0.0), over=slot)
            scatter_add(uses, table_uses, code_uses, rows)
    with vector("finish"):
        y = total


@kernel(tasks=(sequence, blocks(token)))
def match_codes(q: io[sequence, token, dim], codebook: io[code, dim], y: Out[f32[sequence, token]],
                load: Sum[f32[code]]):
    total = carry(1.0, token)
    for _ in blocks(code):
        with cube("scores"):
            z = dot(q, codebook, over=dim)
        with vector("add", split=token):
            total += sum(sigmoid(z), over=code)
            load += sum(sigmoid(z), over=token)
    with vector("finish", split=token):
        y = total


@kernel(tasks=sequence)
def add_pages(x: io[sequence, key, dim], w: f32[sequence], y: Sum[f32[sequence, dim]]):
    for _ in blocks(key):
        with vector("add"):
            y += sum(gather(x) * w, over=key)


schedule(band_by_steps, ascend, block={source: 32}, tile={source: 16})
schedule(band_by_steps, cuda, block={source: 32}, tile={source: 16})
schedule(band_by_tasks, ascend, block={source: 16}, tile={head: each})
schedule(band_by_tasks, cuda, block={source: 16}, tile={head: each})
schedule(pool, ascend, block={slot: 16})
schedule(pool, cuda, block={slot: 16})
schedule(match_codes, ascend, block={token: 32, code: 32}, lead={"scores": 1})
schedule(match_codes, cuda, block={token: 16, code: 32})
schedule(add_pages, ascend, block={key: 16})
schedule(add_pages, cuda, block={key: 16})


@operator
def banded(x: io[sequence, source, head, dim], centre: i32[sequence, token], start: Optional[io[dim]],
           reach: integer(), cu_tokens: Starts[token] = None, cu_sources: Starts[source] = None,
           layout: layouts("padded", "packed") = "padded"):
    y = band_by_steps(x, centre, start, reach)
    moment = band_by_tasks(x, centre, reach)
    return y, moment


@operator
def pooled(x: io[sequence, source, dim], table: io[entry, dim], codebook: io[code, dim],
           idx: i32[sequence, token, pick], first: integer(), coded: choice(0, 1), cu_tokens: Starts[token] = None,
           cu_sources: Starts[source] = None, layout: layouts("padded", "packed") = "padded"):
    y, uses, table_uses, code_uses = pool(x, table, codebook if coded == 1 else None, idx, first)
    return y, uses, table_uses


@operator
def matched(q: io[sequence, token, dim], codebook: io[code, dim], cu_tokens: Starts[token] = None,
            layout: layouts("padded", "packed") = "padded"):
    for _ in chunks(token):
        y, load = match_codes(q, codebook)
    return y, load


@operator
def paged(x: io[sequence, key, dim], w: f32[sequence], cu_keys: Starts[key] = None, pages: Pages[key] = None,
          layout: layouts("padded", "packed") = "padded"):
    y = add_pages(x, w)
    return y
