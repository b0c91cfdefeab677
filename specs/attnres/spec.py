"""Attention residuals: each token mixes the outputs of earlier layers, weighted by a softmax over them."""

source = axis("sources", per_launch=32, typical=8)  # a launch reads up to 32 tensors, where they lie
token = axis("tokens", dynamic=True, rank=(0, 8), typical=8192)
dim = axis("width", at_most=16384, typical=4096)

io = dtype(bf16, f16, f32)
query_type, gain_type, norm_type = dtype(bf16, f16, f32), dtype(bf16, f16, f32), dtype(bf16, f16, f32)


@fragment
def inverse_rms(x, eps):
    return rsqrt(sum(x * x, over=dim) * (1 / dim) + eps)


@kernel(tasks=blocks(token))
def forward(v: List[io[source, token, dim]], query: query_type[dim], gain: gain_type[dim],
            norm: Optional[norm_type[dim]], eps: f32, scale: f32, out: Out[io[token, dim]],
            scores: Out[f32[source, token]], rstd: Out[f32[source, token]], lse: Out[f32[token]]):
    """An online softmax, so that each source is read once. Its state passes from one chunk to the next."""
    u = query * gain
    top, total, acc = carry(-inf, token), carry(0.0, token), carry(0.0, token, dim)
    for _ in source:
        with vector("score"):
            r = inverse_rms(v, eps)
            score = r * sum(v * u, over=dim)
            scores, rstd = score, r
        with vector("mix"):
            peak = maximum(top, score * scale)
            p, keep = exp(score * scale - peak), exp(top - peak)
            top, total, acc = peak, total * keep + p, acc * keep + p * v
    with vector("finish"):
        lse = top + log(total)
        m = acc * (1 / total)
        if norm:
            out = m * inverse_rms(m, eps) * norm
        else:
            out = m


@kernel(tasks=(source, blocks(token)))
def weights(scores: f32[source, token], lse: f32[token], scale: f32, p: Out[f32[source, token]]):
    with vector("weights"):
        p = exp(scores * scale - lse)


schedule(forward, ascend, block={token: auto(8)}, tile={dim: auto}, hold=(v, u))
schedule(forward, cuda, block={token: 1}, last=dim, two_powers=dim, warps=per_thread(64), stages=3)
schedule(weights, ascend, block={token: 4096})
schedule(weights, cuda, block={token: 1024})


@fragment
def source_gradient(v, u, g, delta, scores, rstd, lse, scale):
    """From the mixture's gradient g and delta = <g, mixture>: the gradients of a source, u and its score."""
    p = exp(scores * scale - lse)
    lever = scale * p * rstd
    gap = sum(g * v, over=dim) - delta
    pull = lever * gap
    share = pull * v
    return p * g + pull * u - share * (rstd * scores * (1 / dim)), share, scale * p * gap


@kernel(tasks=token)
def backward_plain(v: List[io[source, token, dim]], query: query_type[dim], gain: gain_type[dim],
                   out: io[token, dim], g: io[token, dim], scores: f32[source, token], rstd: f32[source, token],
                   lse: f32[token], scale: f32, dv: Out[io[source, token, dim]], du: Sum[f32[dim]],
                   excess: Sum[f32[token]]):
    """With no output norm the output is the mixture, so one pass is enough.

    It is rounded, though, and so the scores' gradients add up to `excess` instead of 0.
    """
    u = query * gain
    with vector("delta"):
        delta = sum(g * out, over=dim)
    for _ in source:
        with vector("gradient"):
            dv, share, dscore = source_gradient(v, u, g, delta, scores, rstd, lse, scale)
            du += share
            excess += dscore


@kernel(tasks=blocks(token))
def stray_gradient(out: io[token, dim], excess: f32[token], eps: f32, stray: Sum[f32[dim]]):
    """What the excess adds to u's gradient. It matters where the sources are alike, and so like the output."""
    with vector("stray"):
        stray += sum(excess * inverse_rms(out, eps) * out, over=token)


@kernel(tasks=token)
def through_norm(v: List[io[source, token, dim]], norm: norm_type[dim], dout: io[token, dim],
                 scores: f32[source, token], lse: f32[token], eps: f32, scale: f32,
                 g: Out[f32[token, dim]], delta: Out[f32[token]], dnorm: Sum[f32[dim]]):
    """Mixes the sources again, and takes the gradient back through the output norm."""
    m = carry(0.0, dim)
    for _ in source:
        with vector("mix"):
            m += exp(scores * scale - lse) * v
    with vector("norm"):
        t = inverse_rms(m, eps)
        along = sum(m * norm * dout, over=dim) * t * t * t
        g = t * norm * dout - m * (along / dim)
        delta = along * eps  # <g, m>, in a form that does not cancel
        dnorm += m * t * dout


@kernel(tasks=token)
def backward_normed(v: List[io[source, token, dim]], query: query_type[dim], gain: gain_type[dim],
                    g: f32[token, dim], delta: f32[token], scores: f32[source, token], rstd: f32[source, token],
                    lse: f32[token], scale: f32, dv: Out[io[source, token, dim]], du: Sum[f32[dim]]):
    u = query * gain
    for _ in source:
        with vector("gradient"):
            dv, share, dscore = source_gradient(v, u, g, delta, scores, rstd, lse, scale)
            du += share


schedule(backward_plain, ascend, tile={dim: auto}, hold=(du, v, g, u))
schedule(backward_plain, cuda, hold=(du, u), two_powers=dim, warps=per_thread(64), stages=3)
schedule(stray_gradient, ascend, block={token: auto(2)}, tile={dim: auto}, hold=stray)
schedule(stray_gradient, cuda, block={token: 1}, hold=stray, two_powers=dim, warps=per_thread(32), stages=3)
schedule(through_norm, ascend, tile={dim: auto}, hold=(dnorm, v, dout, norm))
schedule(through_norm, cuda, hold=dnorm, two_powers=dim, warps=per_thread(64), stages=3)
schedule(backward_normed, ascend, tile={dim: auto}, hold=(du, v, g, u))
schedule(backward_normed, cuda, hold=(du, u), two_powers=dim, warps=per_thread(64), stages=3)


@kernel(tasks=blocks(dim))
def weight_gradients(du: f32[dim], stray: Optional[f32[dim]], sums: Optional[f32[dim]], query: query_type[dim],
                     gain: gain_type[dim], dquery: Out[query_type[dim]], dgain: Out[gain_type[dim]],
                     dnorm: Out[norm_type[dim]]):
    with vector("round"):
        exact = du - stray if stray else du
        dquery, dgain = exact * gain, exact * query
        if sums:
            dnorm = sums


schedule(weight_gradients, ascend, block={dim: 1024})
schedule(weight_gradients, cuda, block={dim: 1024})


@operator(also="fused_attnres_npu")
def fused_attnres(query: Flat[query_type[dim]], residuals: List[io[source, token, dim]], rms_weight: gain_type[dim],
                  output_rms_weight: Optional[norm_type[dim]] = None, rms_eps: f32 = 1e-6, scale: f32 = 1.0,
                  return_weights: bool = False, checkpoint_level: choice(0, 1) = 1):
    """Mix a sequence of L residuals [..., D] by the softmax of scale * <rms_norm(residual) * rms_weight, query>.

    Returns [..., D], normalised if output_rms_weight is given. With return_weights, also the softmax: f32 [L, ...],
    with no gradient. At either checkpoint_level, no [..., D] tensor but the inputs and the output is kept.
    """
    out, scores, rstd, lse = forward(residuals, query, rms_weight, output_rms_weight, rms_eps, scale)
    if return_weights:
        p = weights(scores, lse, scale)
    return (out, p) if return_weights else out


@backward(fused_attnres)
def gradients(dout: Grad[out]):
    if output_rms_weight:
        g, delta, sums = through_norm(residuals, output_rms_weight, dout, scores, lse, rms_eps, scale)
        dv, du = backward_normed(residuals, query, rms_weight, g, delta, scores, rstd, lse, scale)
    else:
        dv, du, excess = backward_plain(residuals, query, rms_weight, out, dout, scores, rstd, lse, scale)
        stray = stray_gradient(out, excess, rms_eps)
    dquery, dgain, dnorm = weight_gradients(du, stray, sums, query, rms_weight)
    return {query: dquery, residuals: dv, rms_weight: dgain, output_rms_weight: dnorm}


variant(width=4096)
variant(width=7168)
