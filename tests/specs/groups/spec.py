"""Kernels that use warp groups in the ways that no shipped family does."""

batch = axis("batch_size", dynamic=True, typical=2)
token = axis("tokens", dynamic=True, at_most=65536, typical=256)
key = axis("keys", dynamic=True, at_most=65536, typical=256)
dim = axis("width", at_most=256, typical=80)
wide = axis("hidden", at_most=512, typical=200)
io = dtype(bf16, f16, f32)


@kernel(tasks=(batch, blocks(token)))
def feed(x: io[batch, token, dim], up: io[wide, dim], bias: Optional[f32[wide]], down: io[dim, wide],
         y: Out[io[batch, token, dim]], turned: Out[f32[batch, dim, token]], peak: Out[f32[batch, token]]):
    """No loop. A group multiplies what it has just written, and another takes its product and transposes it."""
    with cube("up"):
        h = dot(x, up, over=dim)
    with vector("gate", split=token):
        gated = h * sigmoid(h + bias if bias else h) + 1
    with cube("down"):
        mixed = dot(gated, down, over=wide)
    with vector("write", split=token):
        y, turned, peak = mixed + x, mixed, max(mixed, over=dim)


@kernel(tasks=(batch, blocks(token)))
def recall(x: io[batch, token, dim], up: io[wide, dim], k: io[batch, key, wide], v: io[batch, key, dim], behind: i64,
           y: Out[io[batch, token, dim]]):
    """A product before the loop, whose steps differ from task to task, and of which some tasks have none."""
    window(key, 0, position(token) - behind)
    with cube("project"):
        raw = dot(x, up, over=dim)
    with vector("scale", split=token):
        q = raw / wide
    total, acc = carry(1.0, token), carry(x, token, dim)
    for _ in blocks(key):
        with cube("scores"):
            z = dot(q, k, over=wide)
        with vector("weights", split=token):
            p = where(within(key), sigmoid(z), 0.0)
            total += sum(p, over=key)
        with cube("mix"):
            part = dot(p, v, over=key)
        with vector("add", split=token):
            acc += part
    with vector("finish", split=token):
        y = acc / total


schedule(feed, ascend, block={token: auto(32)})
schedule(feed, cuda, block={token: 16})
schedule(feed, hopper, groups=[("up", "gate", "down"), "write"],
         buffers={x: ring(1), up: ring(1), down: ring(1), mixed: ring(auto(2))}, when=wide <= 128)
schedule(recall, ascend, block={token: auto(32), key: auto(64)})
schedule(recall, cuda, block={token: 16, key: 16})
schedule(recall, hopper, groups=[("project", "scale", "scores", "weights"), ("mix", "add", "finish")],
         buffers={k: ring(auto(3))})


@operator
def both(x: io[batch, token, dim], up: io[wide, dim], down: io[dim, wide], k: io[batch, key, wide],
         v: io[batch, key, dim], behind: integer(), bias: Optional[f32[wide]] = None):
    fed, turned, peak = feed(x, up, bias, down)
    recalled = recall(x, up, k, v, behind)
    return fed, turned, peak, recalled
