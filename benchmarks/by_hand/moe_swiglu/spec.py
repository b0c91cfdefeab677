"""A mixture of experts' SwiGLU. The forward saves both projections in f32, so the backward forms no product twice."""

expert = axis("experts", dynamic=True, at_most=1024, typical=8)
token = axis("tokens", ragged=expert, at_most=16777216, typical=1024)
dim = axis("width", at_most=16384, typical=2048)
hidden = axis("hidden_width", at_most=16384, typical=768)
io = dtype(bf16, f16, f32)
Rows = io[expert, token, dim]
Hidden = io[expert, token, hidden]
Saved = f32[expert, token, hidden]
Up = io[expert, hidden, dim]
Down = io[expert, dim, hidden]


@kernel(tasks=(expert, blocks(token), blocks(hidden)))
def activate(x: Rows, w_gate: Up, w_up: Up, h: Out[Hidden], gates: Out[Saved], ups: Out[Saved]):
    with cube("project"):
        gate, up = dot(x, w_gate, over=dim), dot(x, w_up, over=dim)
    with vector("gate", split=token):
        h, gates, ups = gate * sigmoid(gate) * up, gate, up


@kernel(tasks=(expert, blocks(token), blocks(dim)))
def narrow(h: Hidden, w_down: Down, y: Out[Rows]):
    with cube("project"):
        y = dot(h, w_down, over=hidden)


@kernel(tasks=(expert, blocks(token), blocks(hidden)))
def through_gate(dy: Rows, w_down: Down, gate: Saved, up: Saved, dgate: Out[Hidden], dup: Out[Hidden]):
    with cube("project"):
        dh = dot(dy, w_down, over=dim)
    with vector("gate", split=token):
        opening = sigmoid(gate)
        dgate, dup = dh * up * opening * (1 + gate * (1 - opening)), dh * gate * opening


@kernel(tasks=(expert, blocks(token), blocks(dim)))
def to_inputs(dgate: Hidden, dup: Hidden, w_gate: Up, w_up: Up, dx: Out[Rows]):
    with cube("products"):
        dx = dot(dgate, w_gate, over=hidden) + dot(dup, w_up, over=hidden)


@kernel(tasks=(expert, blocks(hidden), blocks(dim)))
def to_up(dz: Hidden, x: Rows, dweight: Out[Up]):
    total = carry(0.0, hidden, dim)
    for _ in blocks(token):
        with cube("product"):
            part = dot(dz, x, over=token)
        with vector("add", split=hidden):
            total += part
    with vector("finish", split=hidden):
        dweight = total


@kernel(tasks=(expert, blocks(dim), blocks(hidden)))
def to_down(dy: Rows, h: Hidden, dweight: Out[Down]):
    total = carry(0.0, dim, hidden)
    for _ in blocks(token):
        with cube("product"):
            part = dot(dy, h, over=token)
        with vector("add", split=dim):
            total += part
    with vector("finish", split=dim):
        dweight = total


schedule(activate, ascend, block={token: auto(128), hidden: auto(256)},
         tile={"project": {hidden: auto(128), dim: auto}, "gate": {token: auto}}, lead=auto)
schedule(narrow, ascend, block={token: auto(128), dim: auto(256)}, tile={hidden: auto})
schedule(through_gate, ascend, block={token: auto(128), hidden: auto(256)},
         tile={"project": {dim: auto}, "gate": {token: auto}}, lead=auto)
schedule(to_inputs, ascend, block={token: auto(128), dim: auto(256)}, tile={hidden: auto})
schedule(to_up, ascend, block={hidden: auto(128), dim: auto(256), token: auto(1024)},
         tile={"product": {token: auto}, "add": {hidden: auto}}, lead=auto)
schedule(to_down, ascend, block={dim: auto(128), hidden: auto(256), token: auto(1024)},
         tile={"product": {token: auto}, "add": {dim: auto}}, lead=auto)
schedule(activate, cuda, block={token: auto(128), hidden: auto(128)}, tile={dim: auto(64)}, warps=8, stages=3)
schedule(narrow, cuda, block={token: auto(128), dim: auto(128)}, tile={hidden: auto(64)}, warps=8, stages=3)
schedule(through_gate, cuda, block={token: auto(128), hidden: auto(128)}, tile={dim: auto(64)}, warps=8, stages=3)
schedule(to_inputs, cuda, block={token: auto(128), dim: auto(128)}, tile={hidden: auto(64)}, warps=8, stages=3)
schedule(to_up, cuda, block={hidden: auto(128), dim: auto(128), token: auto(64)}, warps=8, stages=3)
schedule(to_down, cuda, block={dim: auto(128), hidden: auto(128), token: auto(64)}, warps=8, stages=3)


@operator
def moe_swiglu(x: Rows, w_gate: Up, w_up: Up, w_down: Down, starts: Starts[token] = None):
    h, gate, up = activate(x, w_gate, w_up)
    y = narrow(h, w_down)
    return y


@backward(moe_swiglu)
def gradients(dy: Grad[y]):
    dgate, dup = through_gate(dy, w_down, gate, up)
    dx = to_inputs(dgate, dup, w_gate, w_up)
    dw_gate = to_up(dgate, x)
    dw_up = to_up(dup, x)
    dw_down = to_down(dy, h)
    return {x: dx, w_gate: dw_gate, w_up: dw_up, w_down: dw_down}
