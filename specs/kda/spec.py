"""Kimi Delta Attention: the delta rule with a decay for each key channel, and its state summaries. Logs are to base 2.

Between two tokens of a chunk, a channel's decay must be split into a factor for each. So the chunk is halved again and
again, and each pair is taken at the level that parts it. Both factors then run to the border between the halves, and
neither can pass 1, whatever the gate.
"""

from fragments.delta import (
    inverse_norm,
    inverse_root,
    last_row,
    mixed,
    mixed_back,
    normalise,
    through_norm,
    through_unit,
    through_values,
)
from fragments.inverse import unit_inverse
from fragments.state import scan, scan_back, scan_identity, through_state

sequence = axis("batch_size", dynamic=True, at_most=1048576, typical=1)
token = axis("tokens", ragged=sequence, at_least=1, at_most=16777216, typical=8192)
head = axis("heads", dynamic=True, at_least=1, at_most=1024, typical=32)
group = axis("group_size", dynamic=True, at_least=1, at_most=128, typical=1)
dim = axis("key_dim", at_most=256, typical=128)
vdim = axis("value_dim", at_most=256, typical=128)
row = axis("chunk_size", one_of=(16, 32, 64))
level = axis("levels", one_of=6)

chunk, vhead = cut(token, row), head * group
col, mid, source, channel = twin(row), twin(row), twin(dim), vhead * dim
table = parts(spans=1, pairs=1)
factor = parts(beta=1, left=1, right=1)  # for each token: beta, and what scales its query and its key

io = dtype(bf16, f16, f32)
gate_type, beta_type = dtype(bf16, f16, f32), dtype(bf16, f16, f32)

Keys, HeadKeys = io[sequence, token, head, dim], io[sequence, token, vhead, dim]
Values, Squares = io[sequence, token, vhead, vdim], io[sequence, token, vhead, col]
Logits, Betas = gate_type[sequence, token, vhead, dim], beta_type[sequence, token, vhead]
Rows, Gates, Norms = f32[sequence, chunk, vhead, row], f32[sequence, token, vhead, dim], f32[sequence, token, head, 1]
State, States = f32[sequence, vhead, dim, vdim], io[sequence, chunk, vhead, dim, vdim]
Factors, Decays = f32[sequence, chunk, vhead, factor, row], f32[sequence, chunk, vhead, dim]
Tables, Channels = io[level, table, row, col], f32[vhead, dim]
Rates, Biases = Optional[f32[vhead]], Optional[Channels]
ScanKeys, ScanFactors, Transition = HeadKeys, f32, f32[sequence, vhead, dim, source]

FORGOTTEN = -150.0  # a lower log decay changes nothing in f32, and would cost the running sums their precision
STEEPEST = 80.0  # a greater a_log saturates the gate no further, and its rate would overflow
FAINTEST = 1e-18  # a smaller beta acts as this one, so that its gradient can be found by a division
LOG2E = 1.4426950408889634


@kernel(tasks=level)
def halvings(tables: Out[Tables], later: Out[f32[level, row]]):
    """At each level: the gates between a token and its border, the pairs that it parts, and who is past the border."""
    with vector("tables"):
        half = floor(position(row) / floor(exp2(position(level)) + 0.5))
        other, past = rename(half, row=col), half - 2 * floor(half / 2)
        towards = where(position(col) <= position(row), past, 1 - past)
        tables.spans, later = where(half == other, towards, 0.0), past
        tables.pairs = where(half + 1 - 2 * past == other, 1.0, 0.0)


@fragment
def not_zero(beta):
    return where(abs(beta) < FAINTEST, FAINTEST, beta)


@kernel(tasks=(sequence, chunk, blocks(vhead)))
def strengths(given: Betas, logits: bool, doubled: bool, beta: Out[Rows]):
    """Lays a chunk's values side by side. Along the tokens of `given`, each would be a transfer of its own."""
    with vector("sigmoid"):
        beta = sigmoid(given) * (2.0 if doubled else 1.0) if logits else not_zero(given)


@kernel(tasks=(sequence, chunk, blocks(vhead)))
def strength_gradients(given: Betas, slopes: Rows, logits: bool, scaled: bool, dgiven: Out[Betas]):
    """`slopes` is the gradient of beta, and if `scaled`, that times beta."""
    with vector("sigmoid"):
        dgiven = slopes * sigmoid(-given) if logits else slopes / not_zero(given) if scaled else slopes


@fragment
def softplus(z):
    """Adding 1 can lose the small term, which a high rate makes count. Its series bounds it."""
    small = exp(-abs(z))
    return maximum(z, 0.0) + clamp(log(1 + small), small * (1 - 0.5 * small), small)


@fragment
def log_decay(gate, a_log, dt_bias, lower_bound):
    """Unless the kernel is to `activate` it, the gate is the natural log of the decay."""
    z, rate = gate + dt_bias if dt_bias else gate, -exp(minimum(a_log, STEEPEST)) if a_log else -1.0
    activated = lower_bound * (LOG2E / (1 + exp(rate * z))) if lower_bound else LOG2E * rate * softplus(z)
    return where(position(row) <= last_row(), maximum(activated if activate else LOG2E * gate, FORGOTTEN), 0.0)


@fragment
def decay_slopes(gate, a_log, dt_bias, lower_bound):
    """The derivatives of the natural log of the decay, by the gate and by a_log."""
    z, rate = gate + dt_bias if dt_bias else gate, exp(minimum(a_log, STEEPEST)) if a_log else 1.0
    small = exp(-rate * abs(z))
    soft = softplus(z)
    pull = where(-rate * soft < FORGOTTEN, 0.0, -rate)  # or the slope could overflow
    by_gate = lower_bound * (rate * small) / ((1 + small) * (1 + small)) if lower_bound else pull * sigmoid(z)
    return by_gate, by_gate * z if lower_bound else pull * soft


@fragment
def to_ends(g):
    """The decay from the start of the chunk through each token, and from after each token to the end."""
    return exp2(cumsum(g, over=row, dtype=io)), exp2(cumsum(g, over=row, reverse=True, exclusive=True, dtype=io))


@fragment
def faded(q, k, reach, later):
    """Keys times their factors; and the same with queries in their place past the border."""
    fade = rounded(exp2(reach), io)
    k_faded = k * fade
    return fade, k_faded, where(later > 0, q * fade, k_faded)


@fragment
def to_borders(g, tables):
    """The log of each token's factor, from two pieces of g so that the cube runs at the rate of `io`."""
    with vector("gates"):
        high = rounded(g, io)
        rest = g - high
    with cube("spans"):
        reach = mixed(tables.spans, high) + mixed(tables.spans, rest)
    return reach


@fragment
def by_level(q, k, g, tables, later):
    """Each level's product. It has the triangle below its diagonal, and the scores above."""
    reach = to_borders(g, tables)
    with vector("operands"):
        fade, k_faded, either_faded = faded(q, k, reach, later)
    with cube("products"):
        parted = dot(k_faded, rename(either_faded, row=col), over=dim, dtype=io)
    return parted


@fragment
def finish_chunk(paired, alike, left, right, beta, A, scores):
    with vector("triangle"):
        both = right * (paired + where(position(row) == position(col), alike, 0.0))
        scores = rename(where(position(row) <= position(col), both * rename(left, row=col), 0.0), row=col, col=row)
        lower = where(position(row) > position(col), beta * both * rename(right, row=col), 0.0)
    inverse = unit_inverse(lower)
    with cube("exact_mend"):
        A = inverse


@kernel(tasks=(sequence, chunk, head, group))
def prepare(q: Keys, k: Keys, gate: Logits, beta: Rows, a_log: Rates, dt_bias: Biases,
            lower_bound: Optional[f32], activate: bool, scale: f32, l2: bool, tables: Tables, later: f32[level, row],
            f: Out[Factors], A: Out[Squares], scores: Out[Squares]):
    """Each chunk's scores and inverse."""
    with vector("gates"):
        g = log_decay(gate, a_log, dt_bias, lower_bound)
        left, right = scale * (inverse_norm(q) if l2 else 1.0), inverse_norm(k) if l2 else 1.0
        f.beta, f.left, f.right, alike = beta, left, right, sum(q * k, over=dim)
    parted = by_level(q, k, g, tables, later)
    with vector("triangle"):
        paired = sum(tables.pairs * parted, over=level)
    finish_chunk(paired, alike, left, right, beta, A, scores)


@kernel(tasks=(sequence, chunk, head, group))
def prepare_wide(q: Keys, k: Keys, gate: Logits, beta: Rows, a_log: Rates, dt_bias: Biases,
                 lower_bound: Optional[f32], activate: bool, scale: f32, l2: bool, tables: Tables,
                 later: f32[level, row], f: Out[Factors], A: Out[Squares], scores: Out[Squares]):
    """The same, for keys too wide for a GPU's registers."""
    qq, kk, alike, paired = carry(0.0, row), carry(0.0, row), carry(0.0, row), carry(0.0, row, col)
    for _ in blocks(dim):
        with vector("gates"):
            decay = log_decay(gate, a_log, dt_bias, lower_bound)
            qq, kk, alike = qq + sum(q * q, over=dim), kk + sum(k * k, over=dim), alike + sum(q * k, over=dim)
        parted = by_level(q, k, decay, tables, later)
        with vector("pairs"):
            paired += sum(tables.pairs * parted, over=level)
    with vector("triangle"):
        left, right = scale * (inverse_root(qq) if l2 else 1.0), inverse_root(kk) if l2 else 1.0
        f.beta, f.left, f.right = beta, left, right
    finish_chunk(paired, alike, left, right, beta, A, scores)


@kernel(tasks=(sequence, chunk, head, group))
def weigh(q: Keys, k: Keys, v: Values, gate: Logits, a_log: Rates, dt_bias: Biases,
          lower_bound: Optional[f32], activate: bool, f: Factors, A: Squares, scores: Squares, do: Optional[Values],
          qg: Out[HeadKeys], kg: Out[HeadKeys], w: Out[HeadKeys], u: Out[Values], lasting: Out[Decays],
          dv_local: Optional[Out[Values]]):
    """What the scans need."""
    with vector("gates"):
        g = log_decay(gate, a_log, dt_bias, lower_bound)
        since, until = to_ends(g)
        qg, kg, lasting = q * (f.left * since), k * (f.right * until), exp2(sum(g, over=row))
        erasing, weighed = k * (f.right * since), A * rename(f.beta, row=col)
    with cube("mix"):
        w, u = mixed(weighed, erasing), mixed(weighed, v)
        if do:
            dv_local = mixed_back(scores, do)


@fragment
def scan_factors(scale):
    """`weigh` has applied them."""
    return 1.0, 1.0


@fragment
def scan_back_factors(scale):
    return scale, 1.0


@kernel(tasks=(sequence, chunk, vhead))
def last_gates(gate: Gates, lasting: Out[Decays]):
    """From running sums to base 2."""
    with vector("select"):
        lasting = exp2(sum(where(position(row) == last_row(), gate, 0.0), over=row))


@kernel(tasks=(sequence, chunk, vhead))
def value_gradients(f: Factors, A: Squares, du: Values, do: Values, v_new: Values,
                    dv: Out[Values], dqk: Out[Squares], dkk: Out[Squares], own: Out[Rows], slopes: Out[Rows]):
    """dqk and dkk hold each pair's gradient on both sides of the diagonal, and `own` that of each token's
    score with itself. `slopes` is beta times its gradient.
    """
    x, dscores, dlower = through_values(A, du, do, v_new)
    with vector("triangles"):
        dv, slopes = f.beta * x, sum(x * v_new, over=vdim)
        of_scores = f.left * rename(f.right, row=col) * dscores
        of_lower = -f.beta * f.right * rename(f.right, row=col) * dlower
        own = sum(where(position(row) == position(col), of_scores, 0.0), over=col)
        below = position(row) >= position(col)
        dqk = where(below, of_scores, rename(of_scores, row=col, col=row))
        dkk = where(below, of_lower, rename(of_lower, row=col, col=row))


@kernel(tasks=(sequence, chunk, vhead))
def exact_slopes(v: Values, keys: HeadKeys, pairs: Squares, A: Squares, du: Values, h: States, v_new: Values,
                 slopes: Out[Rows]):
    """The gradient of beta, from what each token's key reads. In f16, a small beta leaves too little of v_new."""
    with vector("earlier"):
        earlier = where(position(row) > position(col), pairs, 0.0)
    with cube("read"):
        x, seen = mixed_back(A, du), dot(keys, h, over=dim) + mixed(earlier, v_new)
    with vector("dots"):
        slopes = sum(x * (v - seen), over=vdim)


@kernel(tasks=(sequence, chunk, head, group, blocks(dim)))
def key_gradients(q: Keys, k: Keys, gate: Logits, a_log: Rates, dt_bias: Biases, lower_bound: Optional[f32],
                  activate: bool, f: Factors, lasting: Decays, tables: Tables, later: f32[level, row], dqk: Squares,
                  dkk: Squares, own: Rows, h: States, dh: States, v_new: Values, do: Values, dv: Values,
                  dq: Out[HeadKeys], dk: Out[HeadKeys], dgate: Out[Logits], drate: Sum[Channels], dbias: Sum[Channels]):
    """At each level a token is past its border or before it, so one product serves both ends of the pairs."""
    with vector("gates"):
        g = log_decay(gate, a_log, dt_bias, lower_bound)
    reach = to_borders(g, tables)
    with vector("operands"):
        fade, k_faded, either_faded = faded(q, k, reach, later)
        qk_parted, kk_parted = tables.pairs * dqk, tables.pairs * dkk
    with cube("levels"):
        by_qk, by_kk = mixed(qk_parted, either_faded), mixed(kk_parted, k_faded)
    reading, writing, erasing = through_state(do, v_new, dv, h, dh)
    with vector("kept"):
        kept = lasting * sum(h * dh, over=vdim)
    with vector("rows"):
        since, until = to_ends(g)
        read, written, erased = reading * (f.left * since), writing * (f.right * until), erasing * (-f.right * since)
        dq_rest, dk_rest = read + own * k, written + erased + own * q
        onward = cumsum(q * read + k * erased, over=row, reverse=True, dtype=io)
        by_state = onward + cumsum(k * written, over=row, exclusive=True, dtype=io) + kept
    with vector("pairs"):
        past = later * by_qk
        dq_parted, dk_parted = fade * past, fade * (by_kk + (by_qk - past))
        dreach = q * dq_parted + k * dk_parted
        dq, dk = sum(dq_parted, over=level) + dq_rest, sum(dk_parted, over=level) + dk_rest
    with cube("borders"):
        by_pairs = sum(mixed_back(tables.spans, dreach), over=level)
    with vector("logits"):
        to_gate, to_rate = decay_slopes(gate, a_log, dt_bias, lower_bound)
        dg = where(position(row) <= last_row(), by_state + by_pairs, 0.0)
        dz = dg * to_gate if activate else dg
        dgate = dz
        if activate:
            dbias += sum(dz, over=row)
            drate += sum(dg * to_rate, over=row)


@kernel(tasks=(sequence, chunk, head))
def add_group(each_head: io[sequence, token, head, group, dim], x: Keys, r: Optional[Norms], l2: bool,
              dx: Out[Keys]):
    """With `r`, x is already normalised."""
    summed = carry(0.0, row, dim)
    for _ in group:
        with vector("add"):
            summed += each_head
    with vector("finish"):
        dx = through_unit(summed, x, r) if r else through_norm(summed, x) if l2 else summed


@kernel(tasks=blocks(vhead))
def add_channels(drate: Channels, da_log: Out[f32[vhead]]):
    with vector("add"):
        da_log = sum(drate, over=dim)


schedule(strengths, ascend, block={vhead: auto(16)})
schedule(strength_gradients, ascend, block={vhead: auto(16)})
schedule(prepare, ascend, tile={dim: auto, level: each}, lead=auto, accumulators=2)
schedule(weigh, ascend, tile={dim: auto, vdim: auto}, lead=auto)
schedule(last_gates, ascend, tile={dim: auto})
schedule(value_gradients, ascend, tile={vdim: auto}, buffers={x: ring(auto, io)}, lead=auto)
schedule(exact_slopes, ascend, tile={vdim: auto}, lead=auto)
schedule(key_gradients, ascend, block={dim: auto(64)}, tile={vdim: auto, dim: auto, level: each},
         buffers={fade: ring(auto, io), by_qk: ring(auto, io), by_kk: ring(auto, io)}, lead=auto,
         prefetch={"pairs": 4, "rows": 2, "logits": 2})
schedule(add_group, ascend, tile={dim: auto})
schedule(add_channels, ascend, block={vhead: auto(16)})

schedule(strengths, cuda, block={vhead: auto(8)})
schedule(strength_gradients, cuda, block={vhead: auto(8)})
schedule(prepare, cuda, tile={level: each}, warps=per_thread(64), stages=2)
schedule(prepare_wide, cuda, block={dim: 64}, tile={level: each}, hold=decay, warps=4, stages=3)
schedule(weigh, cuda, tile={dim: auto(64), vdim: auto(64)}, stages=3)
schedule(last_gates, cuda, warps=auto)
schedule(value_gradients, cuda, tile={vdim: auto(64)})
schedule(exact_slopes, cuda, tile={vdim: auto(64), dim: auto(64)})
schedule(key_gradients, cuda, block={dim: auto(32)}, tile={vdim: auto(64), level: each}, stages=3)
schedule(add_group, cuda, warps=8)
schedule(add_channels, cuda, block={vhead: auto(16)})


@fragment
def pair_up(q, k, activate, l2, strength, scale, f, A, scores):
    if ascend:
        f, A, scores = prepare(q, k, gate, strength, a_log, dt_bias, lower_bound, activate, scale, l2, tables, later)
    elif dim > 128:
        f, A, scores = prepare_wide(
            q, k, gate, strength, a_log, dt_bias, lower_bound, activate, scale, l2, tables, later)
    else:
        f, A, scores = prepare(q, k, gate, strength, a_log, dt_bias, lower_bound, activate, scale, l2, tables, later)


@fragment
def run_prepare(activate, logits, doubled, narrow, wide):
    """`narrow` and `wide` tell whether the norm is taken in memory, or as factors."""
    tables, later = halvings()
    strength = strengths(beta, logits, doubled)
    q_in, _ = normalise(query) if narrow else (query, None)
    k_in, _ = normalise(key) if narrow else (key, None)
    pair_up(q_in, k_in, activate, wide, strength, scale, f, A, scores)
    qg, kg, w, u, lasting, _ = weigh(q_in, k_in, value, gate, a_log, dt_bias, lower_bound, activate, f, A, scores, None)


@fragment
def narrow_again(narrow):
    q_again, q_shrink = normalise(query) if narrow else (query, None)
    k_again, k_shrink = normalise(key) if narrow else (key, None)


@fragment
def run_again(start, activate, narrow):
    narrow_again(narrow)
    qg_again, kg_again, w_again, u_again, again, dv_local = weigh(
        q_again, k_again, value, gate, a_log, dt_bias, lower_bound, activate, f, A, scores, do)
    h, v_new, _, _ = scan(None, kg_again, w_again, u_again, None, 1.0, again, start, True, False)


@fragment
def through_chunks(lasting, activate, l2):
    dv, dqk, dkk, own, slopes = value_gradients(f, A, du, do, v_new)
    dq_heads, dk_heads, dgate, drate, dbias = key_gradients(
        q_again, k_again, gate, a_log, dt_bias, lower_bound, activate, f, lasting, tables, later, dqk, dkk, own, h, dh,
        v_new, do, dv)
    dq = add_group(dq_heads, q_again, q_shrink, l2)
    dk = add_group(dk_heads, k_again, k_shrink, l2)


@fragment
def finish_backward(lasting):
    through_chunks(lasting, True, True)
    dbeta = strength_gradients(beta, slopes, True, True)
    da_log = add_channels(drate)


@operator
def fused_chunk_kda(query: Keys, key: Keys, value: Values, gate: Logits, beta: Betas, *, a_log: Flat[f32[vhead]],
                    dt_bias: Flat[f32[channel]], scale: f32 = dim ** -0.5, lower_bound: Optional[f32] = -5.0,
                    chunk_size: size[row] = 64, safe_gate: bool = True, cu_seqlens: Starts[token] = None,
                    initial_state: Optional[State] = None, output_final_state: bool = False):
    """Kimi Delta Attention over query, key [B, T, H, K] and value [B, T, HV, V]; returns o like value.

    query and key are normalised inside. gate [B, T, HV, K] and beta [B, T, HV] are logits. With z = gate + dt_bias,
    the log decay is lower_bound * sigmoid(exp(a_log) * z), or -exp(a_log) * softplus(z) if lower_bound is None.
    States are float32 [N, HV, K, V], and output_final_state adds the last as a second result. With cu_seqlens
    [N + 1], B is 1 and holds N sequences end to end. safe_gate only narrows the range of lower_bound.
    """
    assert not lower_bound or lower_bound < 0, "lower_bound: must be negative, or None for the softplus gate"
    assert not safe_gate or lower_bound >= -5, "lower_bound: must be from -5 to below 0, unless safe_gate=False"
    run_prepare(True, True, False, io == f16, io != f16)
    _, _, o, final_state = scan(qg, kg, w, u, scores, 1.0, lasting, initial_state, False, output_final_state)
    return (o, final_state) if output_final_state else o


@backward(fused_chunk_kda)
def gradients(do: Grad[o], dht: Grad[final_state]):
    run_again(initial_state, True, io == f16)
    dh, du, dh0 = scan_back(qg_again, kg_again, w_again, do, dv_local, 1.0, again, dht, True)
    finish_backward(again)
    return {query: dq, key: dk, value: dv, gate: dgate, beta: dbeta, a_log: da_log, dt_bias: dbias, initial_state: dh0}


@operator
def chunk_kda(query: Keys, key: Keys, value: Values, gate: Logits, beta: Betas, *, scale: f32 = dim ** -0.5,
              initial_state: Optional[State] = None, output_final_state: bool = False, l2_norm: bool = False,
              gate_logits: bool = False, a_log: Optional[Flat[f32[vhead]]] = None,
              dt_bias: Optional[Flat[f32[channel]]] = None, lower_bound: Optional[f32] = None,
              beta_logits: bool = False, double_beta: bool = False, cu_seqlens: Starts[token] = None,
              chunk_size: size[row] = 64):
    """`fused_chunk_kda` with each activation optional; returns o, and the final state or None.

    By default, gate is the natural log of the decay, beta is used as it is, and query and key are not normalised.
    With gate_logits, a_log and dt_bias default to zeros. double_beta makes the sigmoid range to 2.
    """
    assert gate_logits or not (a_log or dt_bias or lower_bound), "gate_logits: a_log, dt_bias and lower_bound need it"
    assert not lower_bound or lower_bound < 0, "lower_bound: must be negative, or None for the softplus gate"
    assert beta_logits or not double_beta, "double_beta: needs beta_logits"
    run_prepare(gate_logits, beta_logits, double_beta, l2_norm and io == f16, l2_norm and io != f16)
    _, _, o, final_state = scan(qg, kg, w, u, scores, 1.0, lasting, initial_state, False, output_final_state)
    return o, final_state if output_final_state else None


@backward(chunk_kda)
def optional_gradients(do: Grad[o], dht: Grad[final_state]):
    run_again(initial_state, gate_logits, l2_norm and io == f16)
    dh, du, dh0 = scan_back(qg_again, kg_again, w_again, do, dv_local, 1.0, again, dht, True)
    through_chunks(again, gate_logits, l2_norm)
    if io == f16 and not beta_logits:
        strength_again = strengths(beta, False, False)
        pair_up(k_again, k_again, gate_logits, False, strength_again, 1.0, of_keys, unused, pairs)
        keys, _, _, _, _, _ = weigh(
            k_again, k_again, value, gate, a_log, dt_bias, lower_bound, gate_logits, of_keys, A, pairs, None)
        exact = exact_slopes(value, keys, pairs, A, du, h, v_new)
        dbeta = strength_gradients(beta, exact, False, False)
    else:
        dbeta = strength_gradients(beta, slopes, beta_logits, True)
    if a_log:
        da_log = add_channels(drate)
    return {query: dq, key: dk, value: dv, gate: dgate, beta: dbeta, a_log: da_log, dt_bias: dbias, initial_state: dh0}


@operator(differentiable=False)
def chunk_kda_states(
        query: Keys, key: Keys, value: Values, gate: Logits, beta: Betas, *, scale: f32 = dim ** -0.5,
        initial_state: Optional[State] = None, output_final_state: bool = False, l2_norm: bool = False,
        gate_logits: bool = False, a_log: Optional[Flat[f32[vhead]]] = None,
        dt_bias: Optional[Flat[f32[channel]]] = None, lower_bound: Optional[f32] = None,
        beta_logits: bool = False, double_beta: bool = False, cu_seqlens: Starts[token] = None,
        chunk_size: size[row] = 64):
    """The results of `chunk_kda`, and then the state [B, chunks, HV, K, V] that enters each chunk."""
    assert gate_logits or not (a_log or dt_bias or lower_bound), "gate_logits: a_log, dt_bias and lower_bound need it"
    assert not lower_bound or lower_bound < 0, "lower_bound: must be negative, or None for the softplus gate"
    assert beta_logits or not double_beta, "double_beta: needs beta_logits"
    run_prepare(gate_logits, beta_logits, double_beta, l2_norm and io == f16, l2_norm and io != f16)
    h, _, o, final_state = scan(qg, kg, w, u, scores, 1.0, lasting, initial_state, True, output_final_state)
    return o, final_state if output_final_state else None, h


@operator(differentiable=False)
def kda_state_summary_forward_from_prepared(key: HeadKeys, w: HeadKeys, u: Values, gate: Gates, *,
                                            chunk_size: size[row] = 64, output_transition: bool = True):
    """S and M, such that these tokens turn a state into M @ state + S.

    `key` has decayed to the end of its chunk. `gate` is the running sum of the log decay in each chunk, to base 2.
    """
    lasting = last_gates(gate)
    _, _, _, state_ext = scan(None, key, w, u, None, 1.0, lasting, None, False, True)
    if output_transition:
        transition = scan_identity(key, w, 1.0, lasting)
    return state_ext, transition if output_transition else None


@operator(differentiable=False)
def kda_state_gradient_summary_from_prepared(query: HeadKeys, key: HeadKeys, w: HeadKeys, gate: Gates,
                                             grad_output: Values, grad_value: Values, scale: f32, *,
                                             chunk_size: size[row] = 64):
    """What these tokens' outputs add to the gradient of the state before them.

    `query` has decayed from the start of its chunk, and `grad_value` is the values' gradient within each chunk.
    """
    lasting = last_gates(gate)
    _, _, grad_state_ext = scan_back(query, key, w, grad_output, grad_value, scale, lasting, None, False)
    return grad_state_ext


# The steps of fused_chunk_kda and its backward, between which ranks pass states.


@operator(internal=True)
def kda_prepare(query: Keys, key: Keys, value: Values, gate: Logits, beta: Betas, a_log: Flat[f32[vhead]],
                dt_bias: Flat[f32[channel]], lower_bound: Optional[f32], cu_seqlens: Starts[token],
                chunk_size: size[row], safe_gate: bool, scale: f32 = dim ** -0.5):
    assert not lower_bound or lower_bound < 0, "lower_bound: must be negative, or None for the softplus gate"
    assert not safe_gate or lower_bound >= -5, "lower_bound: must be from -5 to below 0, unless safe_gate=False"
    run_prepare(True, True, False, io == f16, io != f16)
    return f, A, scores, qg, kg, w, u, lasting


@operator(internal=True)
def kda_summarise(kg: HeadKeys, w: HeadKeys, u: Values, lasting: Decays, cu_seqlens: Starts[token],
                  chunk_size: size[row], both: bool):
    _, _, _, S = scan(None, kg, w, u, None, 1.0, lasting, None, False, True)
    if both:
        M = scan_identity(kg, w, 1.0, lasting)
    return S, M if both else None


@operator(internal=True)
def kda_scan(qg: HeadKeys, kg: HeadKeys, w: HeadKeys, u: Values, scores: Squares, lasting: Decays,
             start: Optional[State], cu_seqlens: Starts[token]):
    _, _, o, _ = scan(qg, kg, w, u, scores, 1.0, lasting, start, False, False)
    return o


@operator(internal=True)
def kda_replay(query: Keys, key: Keys, value: Values, gate: Logits, a_log: Flat[f32[vhead]],
               dt_bias: Flat[f32[channel]], lower_bound: Optional[f32], f: Factors, A: Squares, scores: Squares,
               start: Optional[State], do: Values, cu_seqlens: Starts[token]):
    run_again(start, True, io == f16)
    return qg_again, kg_again, w_again, dv_local, again, h, v_new


@operator(internal=True)
def kda_scan_back(qg: HeadKeys, kg: HeadKeys, w: HeadKeys, do: Values, dv_local: Values, lasting: Decays,
                  dend: Optional[State], cu_seqlens: Starts[token], chunk_size: size[row], keep: bool):
    dh, du, dstart = scan_back(qg, kg, w, do, dv_local, 1.0, lasting, dend, keep)
    return dh if keep else None, du if keep else None, dstart


@operator(internal=True)
def kda_finish(query: Keys, key: Keys, gate: Logits, beta: Betas, a_log: Flat[f32[vhead]],
               dt_bias: Flat[f32[channel]], lower_bound: Optional[f32], f: Factors, A: Squares, lasting: Decays,
               h: States, v_new: Values, du: Values, do: Values, dh: States, cu_seqlens: Starts[token]):
    tables, later = halvings()
    narrow_again(io == f16)
    finish_backward(lasting)
    return dq, dk, dv, dgate, dbeta, da_log, dbias


variant(key_dim=128, value_dim=128, chunk_size=64)
