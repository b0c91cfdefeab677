"""Where a query's keys lie in a pool of pages. With that list, any sparse attention reads a paged cache."""

from fragments.masks import used_length

sequence = axis("batch_size", dynamic=True, at_most=16777216, typical=16)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=1)
head = axis("heads", dynamic=True, at_most=1024, typical=64)
dim = axis("head_dim", dynamic=True, at_most=1024, typical=512)
entry = axis("table_width", dynamic=True, at_most=16777216, typical=64)
pick = axis("count", dynamic=True, at_most=65536, typical=2048)
io = dtype(bf16, f16, f32)

Lists = i32[sequence, token, pick]

NO_ROW = 16777216  # no pool has so many


@kernel(tasks=(sequence, token, blocks(pick)))
def find_rows(table: i32[sequence, entry], lengths: i32[sequence], used_q: Optional[i32[sequence]],
              indices: Optional[Lists], page_size: i64, ratio: i64, span: i64, causal: bool, rows: Out[Lists]):
    queries = used_length(used_q, token)
    passed = lengths - queries + position(token) + 1 if causal else lengths
    end = where(position(token) < queries, passed // ratio, 0)
    first = where(span > 0, maximum(end - span, 0), 0)
    key = indices * 1.0 if indices else first + position(pick)
    near = floor(key * (1 / page_size) + 0.5)  # a quotient of whole tiles would be scalar code on Ascend
    number = floor(where(key < near * page_size, near - 1, near))
    row = gather(table, entry=number) * page_size + (key - number * page_size)
    rows = floor(where((key >= first) & (key < end) & (row >= 0) & (row < NO_ROW), row, -1))


schedule(find_rows, ascend, block={pick: auto(512)})
schedule(find_rows, cuda, block={pick: auto(512)})


@operator
def paged_rows(query: io[sequence, token, head, dim], block_table: i32[sequence, entry], lengths: i32[sequence],
               page_size: integer(1, 65536), count: size[pick], indices: Optional[i32[sequence, token, 1, pick]] = None,
               *, causal: bool = True, ratio: integer(1, 16777216) = 1, span: integer(0, 65536) = 0,
               seqused_q: Optional[i32[sequence]] = None, query_ends: Ends[token] = None,
               layout: layouts("BSND", "TND") = "BSND"):
    """The rows of the flattened pool that each query sees, as int32 [B, S, 1, count], with -1 for none.

    They are those of the keys that `indices` names, or else of the first visible ones. A sequence has lengths // ratio
    keys, and with a span a query sees only so many of the latest. `query` gives nothing but its shape.
    """
    assert page_size >= 16 or entry <= 65536, "block_table: has at most 65536 columns where pages have under 16 rows"
    rows = find_rows(block_table, lengths, seqused_q, indices, page_size, ratio, span, causal)
    return rows[sequence, token, 1, pick]


variant()
