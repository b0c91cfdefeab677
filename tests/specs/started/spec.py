"""A projection and its activation: a cube stage that feeds a vector stage."""

version(1)

token = axis("tokens", dynamic=True, typical=4096)
source = axis("inputs", at_most=4096, typical=512)
target = axis("outputs", at_most=16384, typical=1024)
io = dtype(bf16, f16, f32)


@kernel(tasks=(blocks(token), blocks(target)))
def forward(x: io[token, source], weight: io[source, target], y: Out[io[token, target]]):
    with cube("project"):
        z = dot(x, weight, over=source)
    with vector("activate", split=token):
        y = z * sigmoid(z)


schedule(forward, ascend, block={target: auto(256), token: auto(128)},
         tile={"project": {source: auto}, "activate": {token: auto}})
schedule(forward, cuda, block={target: auto(64), token: auto(64)}, tile={source: auto(64)})


@operator
def started(x: io[token, source], weight: io[source, target]):
    """silu(x @ weight)."""
    y = forward(x, weight)
    return y
