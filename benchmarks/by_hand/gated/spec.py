"""A projection and its activation. The forward saves the projection in f32, so the backward has two products."""

token = axis("tokens", dynamic=True, typical=8192)
source = axis("inputs", at_most=16384, typical=2048)
target = axis("outputs", at_most=16384, typical=4096)
io = dtype(bf16, f16, f32)
Wide = io[token, target]


@kernel(tasks=(blocks(token), blocks(target)))
def forward(x: io[token, source], weight: io[source, target], y: Out[Wide], saved: Out[f32[token, target]]):
    with cube("project"):
        z = dot(x, weight, over=source)
    with vector("gate", split=token):
        y, saved = z * sigmoid(z), z


@kernel(tasks=(blocks(token), blocks(target)))
def through_gate(z: f32[token, target], dy: Wide, dz: Out[Wide]):
    with vector("slope"):
        opening = sigmoid(z)
        dz = dy * opening * (1 + z * (1 - opening))


@kernel(tasks=(blocks(token), blocks(source)))
def to_inputs(dz: Wide, weight: io[source, target], dx: Out[io[token, source]]):
    with cube("product"):
        dx = dot(dz, weight, over=target)


@kernel(tasks=(blocks(source), blocks(target)))
def to_weight(x: io[token, source], dz: Wide, dweight: Out[io[source, target]]):
    total = carry(0.0, source, target)
    for _ in blocks(token):
        with cube("product"):
            part = dot(x, dz, over=token)
        with vector("add", split=source):
            total += part
    with vector("finish", split=source):
        dweight = total


schedule(forward, ascend, block={token: auto(128), target: auto(256)},
         tile={"project": {source: auto}, "gate": {token: auto}}, lead=auto)
schedule(through_gate, ascend, block={target: auto(4096), token: auto})
schedule(to_inputs, ascend, block={token: auto(128), source: auto(256)}, tile={target: auto})
schedule(to_weight, ascend, block={source: auto(128), target: auto(256), token: auto(2048)},
         tile={"product": {token: auto}, "add": {source: auto}}, lead=auto)
schedule(forward, cuda, block={token: auto(128), target: auto(128)}, tile={source: auto(64)}, warps=8, stages=3)
schedule(through_gate, cuda, block={target: auto(1024), token: 2}, warps=4)
schedule(to_inputs, cuda, block={token: auto(128), source: auto(128)}, tile={target: auto(64)}, warps=8, stages=3)
schedule(to_weight, cuda, block={source: auto(128), target: auto(256), token: auto(64)}, warps=8, stages=3)


@operator
def gated(x: io[token, source], weight: io[source, target]):
    y, z = forward(x, weight)
    return y


@backward(gated)
def gradients(dy: Grad[y]):
    dz = through_gate(z, dy)
    dx = to_inputs(dz, weight)
    dweight = to_weight(x, dz)
    return {x: dx, weight: dweight}
