"""Manifold-constrained hyper-connections (mHC): a token's residual streams, mixed into a layer and back."""

token = axis("tokens", dynamic=True, rank=(1, 2), at_most=16777216, typical=8192)
stream = axis("hc_mult", at_least=2, at_most=8, typical=4)
dim = axis("width", typical=4096)
iteration = axis("num_iters", dynamic=True, at_least=1, at_most=4096, typical=20)

other, peer = twin(stream), twin(token)
flat, pair = stream * dim, stream * other
feature = parts(pre=stream, post=stream, res=pair)
group = parts(pre=1, post=1, res=1)
turn = parts(rows=1, columns=1)
half_step = iteration * turn

io = dtype(bf16, f16)


@fragment
def two_pieces(x):
    """An f32 value as the sum of two halves, so that the cube multiplies it at the rate of halves and loses little."""
    return x, x - rounded(x, io)


@kernel(tasks=(feature, blocks(flat)))
def split_phi(phi: f32[feature, flat], high: Out[io[feature, flat]], low: Out[io[feature, flat]]):
    with vector("split"):
        high, low = two_pieces(phi)


@kernel(tasks=blocks(token))
def project(x: io[token, flat], high: io[feature, flat], low: io[feature, flat], eps: f32,
            products: Out[f32[feature, token]], rstd: Out[f32[token]]):
    """The sums of squares are the diagonal of x x^T. Taking them on the cube saves a pass over x."""
    with cube("project"):
        products = dot(x, high, over=flat) + dot(x, low, over=flat)
        gram = dot(x, rename(x, token=peer), over=flat)
    with vector("norm", split=token):
        squares = sum(where(position(token) == position(peer), gram, 0.0), over=peer)
        rstd = rsqrt(squares / flat + eps)


schedule(split_phi, cuda, block={flat: auto(2048)})
schedule(project, ascend, block={token: auto(128)}, tile={"project": {flat: auto(512)}, "norm": {token: auto(32)}})
schedule(project, cuda, block={token: auto(64)}, tile={flat: auto(256)}, stages=4)


@fragment
def clamping(least, most):
    return (least != 0) | (most != 0)


@kernel(tasks=blocks(token))
def coefficients(products: f32[feature, token], rstd: f32[token], alpha: f32[group], bias: f32[feature],
                 eps: f32, least: f32, most: f32, record: bool, record_logits: bool,
                 gates: Out[f32[token, stream]], h_post: Out[f32[token, stream]], h_res: Out[f32[token, stream, other]],
                 h_pre: Out[f32[token, stream]], hc: Out[f32[token, feature]], inv_rms: Out[f32[token]],
                 sums: Out[f32[iteration, turn, token, stream]], norms: Out[f32[iteration, turn, token, stream, other]],
                 logits: Out[f32[token, stream, other]]):
    """The gates, and Sinkhorn's iteration on the mixing matrix."""
    with vector("gates"):
        gate = sigmoid(alpha.pre * products.pre * rstd + bias.pre) + eps
        gates, h_post = gate, 2 * sigmoid(alpha.post * products.post * rstd + bias.post)
        z = alpha.res * products.res * rstd + bias.res
        clamped = clamp(z, where(clamping(least, most), least, -inf), where(clamping(least, most), most, inf))
        start = exp(clamped - max(clamped, over=other))
        if record:
            h_pre, hc, inv_rms = gate, products, rstd
        if record_logits:
            logits = z
    m = carry(start, stream, other, token)
    for _ in iteration:
        with vector("sinkhorn"):
            after = where(position(iteration) == 0, eps, 0.0)  # the first step is a softmax, with eps on its result
            row_sums = sum(m, over=other)
            by_rows = m / (row_sums + (eps - after)) + after
            column_sums = sum(by_rows, over=stream) + eps
            m = by_rows / column_sums
            if record:
                sums.rows, sums.columns = row_sums + eps, rename(column_sums, other=stream)
                norms.rows, norms.columns = by_rows, m
    with vector("finish"):
        h_res = m


@kernel(tasks=(token, blocks(dim)))
def mix(x: io[token, stream, dim], gates: f32[token, stream], h_in: Out[io[token, dim]]):
    with vector("mix"):
        h_in = sum(gates * x, over=stream)


schedule(coefficients, ascend, block={token: auto(192)}, last=token)


@kernel(tasks=token)
def gate_gradients(x: io[token, stream, dim], g: io[token, dim], dgates: Out[f32[token, stream]]):
    with vector("dots"):
        dgates = sum(g * x, over=dim)


@kernel(tasks=blocks(token))
def coefficient_gradients(products: f32[feature, token], rstd: f32[token], alpha: f32[group], bias: f32[feature],
                          sums: f32[iteration, turn, token, stream], norms: f32[iteration, turn, token, stream, other],
                          dgates: f32[token, stream], dpost: f32[token, stream], dres: f32[token, stream, other],
                          eps: f32, least: f32, most: f32,
                          d: Out[f32[feature, token]], dhigh: Out[io[token, feature]], dlow: Out[io[token, feature]],
                          shrink: Out[f32[token]], dalpha: Sum[f32[group]], dbias: Sum[f32[feature]]):
    """Back through every step of Sinkhorn and the gates, to the products (whole and in two pieces) and the norm."""
    dm = carry(dres, stream, other, token)
    for _ in reversed(iteration):
        with vector("sinkhorn"):
            drows = (dm - sum(dm * norms.columns, over=stream)) / rename(sums.columns, stream=other)
            first = where(position(iteration) == 0, 1.0, 0.0)
            by_rows = norms.rows - first * eps
            dm = (drows - sum(drows * by_rows, over=other)) * (first * by_rows + (1 - first) / sums.rows)
    with vector("gates"):
        u_pre, u_post, u_res = products.pre * rstd, products.post * rstd, products.res * rstd
        pre, post = sigmoid(alpha.pre * u_pre + bias.pre), sigmoid(alpha.post * u_post + bias.post)
        z = alpha.res * u_res + bias.res
        clamped = clamp(z, where(clamping(least, most), least, -inf), where(clamping(least, most), most, inf))
        dz_pre, dz_post = dgates * pre * (1 - pre), 2 * dpost * post * (1 - post)
        dz_res = where(z == clamped, dm, 0.0)
    with vector("parameters"):
        dbias.pre += sum(dz_pre, over=token)
        dbias.post += sum(dz_post, over=token)
        dbias.res += sum(dz_res, over=token)
        on_pre, on_post = sum(dz_pre * u_pre, over=stream), sum(dz_post * u_post, over=stream)
        on_res = sum(sum(dz_res * u_res, over=stream), over=other)
        dalpha.pre += sum(on_pre, over=token)
        dalpha.post += sum(on_post, over=token)
        dalpha.res += sum(on_res, over=token)
    with vector("products"):
        d_pre, d_post, d_res = dz_pre * (alpha.pre * rstd), dz_post * (alpha.post * rstd), dz_res * (alpha.res * rstd)
        d.pre, d.post, d.res = d_pre, d_post, d_res
        dhigh.pre, dlow.pre = two_pieces(d_pre)
        dhigh.post, dlow.post = two_pieces(d_post)
        dhigh.res, dlow.res = two_pieces(d_res)
        shrink = (alpha.pre * on_pre + alpha.post * on_post + alpha.res * on_res) * rstd * rstd / flat


@kernel(tasks=blocks(token))
def add_squares(d: f32[feature, token], squares: Sum[f32[1]]):
    """Of the finite elements, so that one token's overflow does not reach the others."""
    with vector("add"):
        squares += sum(sum(where(abs(d) < 1e15, d * d, 0.0), over=feature), over=token)


@fragment
def lift(squares):
    """A power of two that takes the products' gradient to the top of f16's range."""
    return exp2(floor(15 - 0.72134752 * log(squares + 1e-36)))


@kernel(tasks=blocks(token))
def split_lifted(d: f32[feature, token], squares: f32[1], dhigh: Out[io[token, feature]],
                 dlow: Out[io[token, feature]]):
    with vector("split"):
        dhigh, dlow = two_pieces(d * lift(squares))


@kernel(tasks=(blocks(token), blocks(dim), stream))
def input_gradients(x: io[token, stream, dim], g: io[token, dim], gates: f32[token, stream], shrink: f32[token],
                    high: io[feature, stream, dim], low: io[feature, stream, dim],
                    dhigh: io[token, feature], dlow: io[token, feature], squares: Optional[f32[1]],
                    dx: Out[io[token, stream, dim]], dphi: Sum[f32[feature, stream, dim]]):
    with cube("through"):
        through = dot(dhigh, high, over=feature) + dot(dhigh, low, over=feature) + dot(dlow, high, over=feature)
    with vector("streams", split=token):
        dx = (through / lift(squares) if squares else through) - shrink * x + gates * g
    with cube("outer"):
        outer = dot(x, dhigh, over=token) + dot(x, dlow, over=token)
    with vector("add", split=dim):
        dphi += outer / lift(squares) if squares else outer


schedule(gate_gradients, ascend, tile={dim: auto})
schedule(gate_gradients, cuda, tile={dim: auto(2048)}, last=dim)
schedule(coefficient_gradients, ascend, block={token: auto(192)}, last=token)
schedule(coefficient_gradients, cuda, block={token: auto(16)}, warps=2, stages=3)
schedule(add_squares, ascend, block={token: auto(64)})
schedule(add_squares, cuda, block={token: auto(128)})
schedule(split_lifted, ascend, block={token: auto(64)})
schedule(split_lifted, cuda, block={token: auto(64)})
schedule(input_gradients, ascend, block={token: auto(1024), dim: auto(256)},
         tile={"through": {token: auto(128)}, "streams": {token: auto(32)}, "outer": {token: auto(256)}},
         buffers={outer: ring(2, layout=(feature, dim))}, lead={"through": 1, "outer": 1}, accumulators=2)
schedule(input_gradients, cuda, block={token: auto(1024), dim: auto(128)}, tile={token: auto(64)}, warps=8, stages=3)


@kernel(tasks=(token, blocks(dim)))
def post(x: io[token, stream, dim], h_res: f32[token, stream, other], h_out: io[token, dim], h_post: f32[token, other],
         y: Out[io[token, other, dim]]):
    with vector("mix"):
        y = h_post * h_out + sum(h_res * x, over=stream)


@kernel(tasks=token)
def post_gradients(x: io[token, stream, dim], h_res: f32[token, stream, other], h_out: io[token, dim],
                   h_post: f32[token, other], g: io[token, other, dim],
                   dx: Out[io[token, stream, dim]], dres: Out[f32[token, stream, other]],
                   dout: Out[io[token, dim]], dpost: Out[f32[token, other]]):
    with vector("gradients"):
        dx, dout = sum(h_res * g, over=other), sum(h_post * g, over=other)
        dres, dpost = sum(x * g, over=dim), sum(h_out * g, over=dim)


schedule(post, ascend, tile={stream: each}, last=dim)
schedule(post_gradients, ascend, tile={dim: auto}, last=dim)
schedule(post_gradients, cuda, tile={dim: auto(2048)}, last=dim)


@operator
def npu_mhc_pre_clamp_sinkhorn(x: io[token, stream, dim], phi: f32[feature, flat], alpha: f32[group],
                               bias: f32[feature], *, hc_mult: size[stream] = 4, num_iters: size[iteration] = 20,
                               hc_eps: f32 = 1e-6, norm_eps: f32 = 1e-6, out_flag: bool = True,
                               clamp_min: f32 = 0.0, clamp_max: f32 = 0.0):
    """`npu_mhc_pre_sinkhorn` with Sinkhorn's logits clamped, unless both bounds are 0. The ninth result is those
    logits before the clamp.
    """
    high, low = split_phi(phi)
    products, rstd = project(x, high, low, norm_eps)
    gates, h_post, h_res, h_pre, hc, inv_rms, sums, norms, logits = coefficients(
        products, rstd, alpha, bias, hc_eps, clamp_min, clamp_max, out_flag, out_flag)
    h_in = mix(x, gates)
    return (h_in, h_post, h_res[token, pair], h_pre, hc, inv_rms[token, 1], sums[half_step, token, stream],
            norms[half_step, token, stream, other], logits)


@fragment
def run_backward(least, most):
    dgates = gate_gradients(x, g)
    d, dhigh, dlow, shrink, dalpha, dbias = coefficient_gradients(
        products, rstd, alpha, bias, sums, norms, dgates, dpost, dres, hc_eps, least, most)
    if io == f16:
        squares = add_squares(d)
        lifted_high, lifted_low = split_lifted(d, squares)
        dx, dphi = input_gradients(x, g, gates, shrink, high, low, lifted_high, lifted_low, squares)
    else:
        dx, dphi = input_gradients(x, g, gates, shrink, high, low, dhigh, dlow, None)


@backward(npu_mhc_pre_clamp_sinkhorn)
def pre_clamp_gradients(g: Grad[h_in], dpost: Grad[h_post], dres: Grad[h_res]):
    run_backward(clamp_min, clamp_max)
    return {x: dx, phi: dphi, alpha: dalpha, bias: dbias}


@operator
def npu_mhc_pre_sinkhorn(x: io[token, stream, dim], phi: f32[feature, flat], alpha: f32[group], bias: f32[feature], *,
                         hc_mult: size[stream] = 4, num_iters: size[iteration] = 20, hc_eps: f32 = 1e-6,
                         norm_eps: f32 = 1e-6, out_flag: bool = True):
    """Mix the streams x [..., n, C] into a layer's input, and form the coefficients for `npu_mhc_post`.

    Returns h_in, h_post and h_res, which have gradients, then h_pre, hc_before_norm, inv_rms, sum_out and norm_out.
    With out_flag=False those five are zeros, and there is no backward.
    """
    high, low = split_phi(phi)
    products, rstd = project(x, high, low, norm_eps)
    gates, h_post, h_res, h_pre, hc, inv_rms, sums, norms, logits = coefficients(
        products, rstd, alpha, bias, hc_eps, 0.0, 0.0, out_flag, False)
    h_in = mix(x, gates)
    return (h_in, h_post, h_res[token, pair], h_pre, hc, inv_rms[token, 1], sums[half_step, token, stream],
            norms[half_step, token, stream, other])


@backward(npu_mhc_pre_sinkhorn)
def pre_gradients(g: Grad[h_in], dpost: Grad[h_post], dres: Grad[h_res]):
    run_backward(0.0, 0.0)
    return {x: dx, phi: dphi, alpha: dalpha, bias: dbias}


@operator
def npu_mhc_post(x: io[token, stream, dim], h_res: f32[token, stream, other] | f32[token, pair],
                 h_out: io[token, dim], h_post: f32[token, stream]):
    """Write a layer's output back into the streams: y[b] = h_post[b] * h_out + sum over a of h_res[a, b] * x[a]."""
    y = post(x, h_res, h_out, h_post)
    return y


@backward(npu_mhc_post)
def gradients(g: Grad[y]):
    dx, dres, dout, dpost = post_gradients(x, h_res, h_out, h_post, g)
    return {x: dx, h_res: dres, h_out: dout, h_post: dpost}


variant(hc_mult=4, width=4096)
variant(hc_mult=4, width=7168)
