"""Chooses each token's experts, and sorts the tokens by expert for a grouped product."""

token = axis("tokens", dynamic=True, at_most=1048576, typical=256)
expert = axis("experts", at_most=512, typical=256)
pick = axis("top_k", at_most=8, typical=8)
dim = axis("width", at_most=16384, typical=4096)
place = token * pick
io = dtype(bf16, f16, f32)


@kernel(tasks=token)
def choose(logits: f32[token, expert], chosen: Out[i32[token, pick]], weights: Out[f32[token, pick]],
           counts: Sum[f32[expert]]):
    best, scores = top(logits, over=expert, into=pick)
    chosen, weights = best, softmax(scores, over=pick)
    counts += sum(where(best == position(expert), 1.0, 0.0), over=pick)


@kernel(tasks=())
def add_up(counts: f32[expert], ends: Out[i32[expert]]):
    ends = floor(cumsum(counts, over=expert))


@kernel(tasks=())
def arrange(chosen: i32[token, pick], counts: f32[expert], ends: i32[expert], places: Out[i32[token, pick]]):
    free = carry(ends - counts, expert)
    for _ in token:
        hits = where(chosen == position(expert), 1.0, 0.0)
        places = floor(sum(hits * free, over=expert))
        free += sum(hits, over=pick)


@kernel(tasks=(token, blocks(dim)))
def permute(x: io[token, dim], places: i32[token, pick], rows: Out[io[place, dim]]):
    scatter(rows, x, place=places)


@operator
def route(x: io[token, dim], logits: f32[token, expert], top_k: size[pick] = 8):
    """The rows by expert, where each expert's end, and for each token its rows' places and weights."""
    assert pick <= expert, "top_k: is more than there are experts"
    chosen, weights, counts = choose(logits)
    ends = add_up(counts)
    places = arrange(chosen, counts, ends)
    rows = permute(x, places)
    return rows, ends, places, weights
