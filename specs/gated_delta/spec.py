"""Gated DeltaNet: the delta rule with one decay for each head, whole and in stages, and its state summaries."""

from fragments.delta import (
    but_last,
    inverse_norm,
    last_row,
    mixed,
    mixed_back,
    normalise,
    through_norm,
    through_unit,
    through_values,
)
from fragments.inverse import unit_inverse
from fragments.state import (
    link,
    link_back,
    scan,
    scan_back,
    scan_identity,
    scan_share,
    scan_share_back,
    share_identity,
    through_state,
)

sequence = axis("batch_size", dynamic=True, at_most=1048576, typical=1)
token = axis("tokens", ragged=sequence, at_least=1, at_most=16777216, typical=8192)
head = axis("heads", dynamic=True, at_least=1, at_most=1024, typical=32)
group = axis("group_size", dynamic=True, at_least=1, at_most=128, typical=1)
dim = axis("key_dim", at_most=256, typical=128)
vdim = axis("value_dim", at_most=256, typical=128)
row = axis("chunk_size", one_of=(16, 32, 64))
share = axis("shares", spare=(sequence, head, group), at_most=16)

chunk, vhead = cut(token, row), head * group
col, mid, source = twin(row), twin(row), twin(dim)
# For each token: the log of the decay since its chunk began, beta, and what scales its query and its key within the
# chunk (left, right) and against the state (gain, tail).
factor = parts(decay=1, beta=1, left=1, right=1, gain=1, tail=1)
slope = parts(beta=1, decay=1)

io = dtype(bf16, f16, f32)
real = dtype(f32, bf16, f16)

Keys, HeadKeys = io[sequence, token, head, dim], io[sequence, token, vhead, dim]
Values, Squares = io[sequence, token, vhead, vdim], io[sequence, token, vhead, col]
Gates, Betas, Norms = f32[sequence, token, vhead], real[sequence, token, vhead], f32[sequence, token, head, 1]
State, States = f32[sequence, vhead, dim, vdim], io[sequence, chunk, vhead, dim, vdim]
Factors, Decays = f32[sequence, chunk, vhead, factor, row], f32[sequence, chunk, vhead]
Slopes, Channels = f32[sequence, chunk, vhead, slope, row], f32[sequence, chunk, vhead, dim]
Transition, Rows = f32[sequence, vhead, dim, source], f32[sequence, chunk, vhead, row]
Shares, Transitions = f32[sequence, share, vhead, dim, vdim], f32[sequence, share, vhead, dim, source]
ScanKeys, ScanFactors = Keys, Factors

FORGOTTEN = -100.0  # a lower log decay changes nothing in f32, and would cost the running sums their precision


@kernel(tasks=(sequence, chunk, blocks(vhead)))
def gates(g: Gates, beta: Optional[Betas], scale: f32, accumulated: bool, keep: bool,
          f: Out[Factors], lasting: Out[Decays], g_cumsum: Optional[Out[Gates]]):
    """Lays a chunk's factors side by side. Along the tokens of `g`, each would be a transfer of its own."""
    with vector("factors"):
        running = g if accumulated else cumsum(maximum(g, FORGOTTEN), over=row)
        whole = sum(where(position(row) == last_row(), running, 0.0), over=row)
        decay = where(position(row) <= last_row(), running, whole)
        f.decay, f.beta, f.left, f.right = decay, beta if beta else 0.0, scale, 1.0
        f.gain, f.tail, lasting = scale * exp(decay), exp(whole - decay), exp(whole)
        if keep:
            g_cumsum = cumsum(g, over=row)


@fragment
def fading(f, right):
    """The decay from token `col` to token `row`, times the factor of the key at `col`."""
    gap = where(position(row) >= position(col), f.decay - rename(f.decay, row=col), -inf)
    return exp(gap) * rename(right, row=col)


@fragment
def strictly(x):
    return where(position(row) > position(col), x, 0.0)


@fragment
def against(x, k):
    return dot(x, rename(k, row=col), over=dim)


@fragment
def weigh(inverse, k, v, beta, on_keys, w, u):
    with vector("weights"):
        for_keys, for_values = inverse * rename(beta * on_keys, row=col), inverse * rename(beta, row=col)
    with cube("mix"):
        w, u = mixed(for_keys, k), mixed(for_values, v)


@kernel(tasks=(sequence, chunk, head, group))
def prepare(q: Optional[Keys], k: Keys, v: Values, plain: Factors, l2: bool, f: Optional[Out[Factors]], A: Out[Squares],
            w: Out[HeadKeys], u: Out[Values], scores: Optional[Out[Squares]]):
    """All that does not depend on the state."""
    with cube("products"):
        kk, qk = against(k, k), against(q, k)
    with vector("triangle"):
        right = inverse_norm(k) if l2 else 1.0
        fade, on_keys = fading(plain, right), right * exp(plain.decay)
        lower = strictly(plain.beta * right * fade * kk)
        if q:
            of_q = inverse_norm(q) if l2 else 1.0
            f.decay, f.beta, f.left, f.right = plain.decay, plain.beta, plain.left * of_q, right
            f.gain, f.tail, scores = plain.gain * of_q, plain.tail * right, plain.left * of_q * fade * qk
    inverse = unit_inverse(lower)
    with vector("weights"):
        A = inverse
    weigh(inverse, k, v, plain.beta, on_keys, w, u)


@kernel(tasks=(sequence, chunk, head, group))
def replay(q: Keys, k: Keys, v: Values, f: Factors, A: Squares, do: Values,
           w: Out[HeadKeys], u: Out[Values], dv_local: Out[Values]):
    """w and u once more, and the values' gradient within each chunk."""
    with cube("products"):
        qk = against(q, k)
    with vector("weights"):
        scores, on_keys = f.left * fading(f, f.right) * qk, f.right * exp(f.decay)
    weigh(A, k, v, f.beta, on_keys, w, u)
    with cube("mix"):
        dv_local = mixed_back(scores, do)


@fragment
def scan_factors(f):
    return f.gain, f.tail


@fragment
def scan_back_factors(f):
    return scan_factors(f)


@kernel(tasks=(sequence, chunk, head, group))
def read_out(q: Keys, k: Keys, v_new: Values, h: States, f: Factors, o: Out[Values]):
    with cube("products"):
        qk = against(q, k)
    with vector("weights"):
        scores = f.left * fading(f, f.right) * qk
    with cube("mix"):
        recalled, local = dot(q, h, over=dim), mixed(scores, v_new)
    with vector("add"):
        o = f.gain * recalled + local


@kernel(tasks=(sequence, chunk, head, group))
def chunk_gradients(q: Keys, k: Keys, v: Values, f: Factors, lasting: Decays, A: Squares, h: States, v_new: Values,
                    du: Values, do: Values, dh: States, dq: Out[HeadKeys], dk: Out[HeadKeys], dv: Out[Values],
                    pairs: Out[Slopes], states: Out[Slopes], after: Out[Rows], kept: Out[Channels]):
    """The gates' gradients come in parts: through a chunk's pairs, through the state, from after each token, and from
    the state that is kept. Terms that would cancel are left out, since under strong decay they dwarf the rest.
    """
    x, dscores, dlower = through_values(A, du, do, v_new)
    with cube("pairs"):
        kk, qk = against(k, k), against(q, k)
    with vector("triangles"):
        fade = fading(f, f.right)
        dqk, unscaled = f.left * fade * dscores, strictly(-f.right * fade * dlower)
        dkk = f.beta * unscaled
        flows = strictly(dqk * qk + dkk * kk)
        pairs.decay = sum(flows, over=col) - rename(sum(flows, over=row), col=row)
        dv, pairs.beta = f.beta * x, sum(x * v, over=vdim) + sum(unscaled * kk, over=col)
    reading, writing, erasing = through_state(do, v_new, x, h, dh)
    with cube("states"):
        dq_local, dk_local = mixed(dqk, k), mixed(dkk, k) + mixed_back(dkk, k) + mixed_back(dqk, q)
    with vector("kept"):
        through = lasting * sum(h * dh, over=vdim)
    with vector("rows"):
        on_keys = -f.right * exp(f.decay)
        erased = on_keys * sum(k * erasing, over=dim)
        states.beta, states.decay = erased, f.gain * sum(q * reading, over=dim) + f.beta * erased
        after, kept = f.tail * sum(k * writing, over=dim), through
        dq, dk = f.gain * reading + dq_local, f.tail * writing + f.beta * on_keys * erasing + dk_local


@kernel(tasks=(sequence, chunk, blocks(vhead)))
def gate_gradients(pairs: Slopes, states: Slopes, after: Rows, kept: Channels, dg: Out[Gates], dbeta: Out[Betas]):
    with vector("sums"):
        earlier = cumsum(but_last(after), over=row, exclusive=True)
        dg = cumsum(pairs.decay + states.decay, over=row, reverse=True) + earlier + sum(kept, over=dim)
        dbeta = pairs.beta + states.beta


@kernel(tasks=(sequence, chunk, head, blocks(dim)))
def add_group(each_head: io[sequence, token, head, group, dim], dx: Out[Keys]):
    summed = carry(0.0, row, dim)
    for _ in group:
        with vector("add"):
            summed += each_head
    with vector("finish"):
        dx = summed


@kernel(tasks=(sequence, blocks(token), head))
def normalise_back(dy: Keys, y: Keys, r: Norms, dx: Out[Keys]):
    with vector("norm"):
        dx = through_unit(dy, y, r)


@kernel(tasks=(sequence, chunk, head))
def free_norm(held: Keys, x: Keys, r: Optional[Norms], dx: Out[Keys]):
    """With `r`, x is already normalised."""
    with vector("norm"):
        dx = through_unit(held, x, r) if r else through_norm(held, x)


@fragment
def applied(matrix, state, offset, result):
    with vector("widen"):
        wide = state * 1.0
    with cube("product"):
        moved = dot(matrix, wide, over=source)
    with vector("add"):
        result = moved + offset


@kernel(tasks=(sequence, vhead, blocks(dim), blocks(vdim)))
def apply(offset: State, matrix: Transition, state: real[sequence, vhead, source, vdim], result: Out[State]):
    applied(matrix, state, offset, result)


@kernel(tasks=(sequence, vhead, blocks(dim), blocks(vdim)))
def apply_back(offset: State, matrix: f32[sequence, vhead, source, dim], state: real[sequence, vhead, source, vdim],
               result: Out[State]):
    applied(matrix, state, offset, result)


schedule(prepare, ascend, tile={dim: auto, vdim: auto}, lead=auto, accumulators=2, interleave=8)
schedule(read_out, ascend, tile={dim: auto, vdim: auto}, lead=auto)
schedule(chunk_gradients, ascend, tile={vdim: auto, dim: auto}, buffers={x: ring(auto, io)}, lead=auto)
schedule(apply, ascend, block={dim: auto(64), vdim: auto(64)}, tile={source: auto}, lead=auto)
schedule(apply_back, ascend, block={dim: auto(64), vdim: auto(64)}, tile={source: auto}, lead=auto)

schedule(gates, cuda, block={vhead: auto(8)})
schedule(gate_gradients, cuda, block={vhead: auto(8)})
schedule(prepare, cuda, registers=168)
schedule(replay, cuda, registers=168)
schedule(read_out, cuda, tile={vdim: auto(64)})
schedule(chunk_gradients, cuda, tile={vdim: auto(64), dim: auto(128)})
schedule(chunk_gradients, hopper, groups=[("unmix", "pairs", "triangles", "states", "kept", "rows")],
         buffers={q: ring(1), k: ring(1), v: ring(1), A: ring(1), h: ring(1), v_new: ring(1), du: ring(1),
                  do: ring(1), dh: ring(1)}, when=row == 64 and dim > 64 and vdim > 64)
schedule(apply, cuda, block={dim: auto(64), vdim: auto(64)}, tile={source: auto(32)})
schedule(apply_back, cuda, block={dim: auto(64), vdim: auto(64)}, tile={source: auto(32)})


@fragment
def narrow_range(l2):
    q_in, _ = normalise(q) if l2 and io == f16 else (q, None)
    k_in, _ = normalise(k) if l2 and io == f16 else (k, None)


@fragment
def narrow_again(l2):
    q_again, q_shrink = normalise(q) if l2 and io == f16 else (q, None)
    k_again, k_shrink = normalise(k) if l2 and io == f16 else (k, None)


@fragment
def run_forward(q, k, v, plain, lasting, start, l2, finish):
    f, A, w, u, scores = prepare(q, k, v, plain, l2)
    _, _, o, final_state = scan(q, k, w, u, scores, f, lasting, start, False, finish)


@fragment
def run_again(q, k, v, f, lasting, A, start, do):
    w_again, u_again, dv_local = replay(q, k, v, f, A, do)
    h, v_new, _, _ = scan(None, k, w_again, u_again, None, f, lasting, start, True, False)


@fragment
def finish_backward(q, k, v, f, lasting, A, h, v_new, du, do, dh):
    dq_heads, dk_heads, dvalues, pairs, states, after, kept = chunk_gradients(
        q, k, v, f, lasting, A, h, v_new, du, do, dh)
    dq = add_group(dq_heads) if group > 1 else dq_heads
    dk = add_group(dk_heads) if group > 1 else dk_heads
    dg, dbeta = gate_gradients(pairs, states, after, kept)


@fragment
def run_backward(q, k, v, f, lasting, A, start, do, dend):
    run_again(q, k, v, f, lasting, A, start, do)
    dh, du, dh0 = scan_back(q, k, w_again, do, dv_local, f, lasting, dend, True)
    finish_backward(q, k, v, f, lasting, A, h, v_new, du, do, dh)


@fragment
def scans(least_shares, least_tokens):
    """Shares take three passes for one, so they pay only where most cores would be idle for long."""
    if share >= least_shares and token >= least_tokens and dim <= 128:
        _, _, _, offsets = scan_share(None, k_in, w, u, None, f, lasting, None, False)
        matrices = share_identity(k_in, w, f, lasting)
        entering, final_state = link(offsets, matrices, initial_state, output_final_state)
        _, _, o, _ = scan_share(q_in, k_in, w, u, scores, f, lasting, entering, False)
    else:
        _, _, o, final_state = scan(q_in, k_in, w, u, scores, f, lasting, initial_state, False, output_final_state)


@operator
def chunk_gated_delta_rule(q: Keys, k: Keys, v: Values, g: Gates, beta: Betas, scale: f32 = dim ** -0.5,
                           initial_state: Optional[State] = None, output_final_state: bool = False,
                           use_qk_l2norm_in_kernel: bool = False, cu_seqlens: Starts[token] = None,
                           chunk_size: size[row] = 64, head_first: bool = False):
    """The gated delta rule over q, k [B, T, H, K] and v [B, T, HV, V]; returns o like v, and the final state or None.

    g [B, T, HV] is each token's log decay, and beta [B, T, HV] its writing strength. States are float32
    [N, HV, K, V]. With cu_seqlens [N + 1], B is 1 and holds N sequences end to end. scale defaults to K ** -0.5.
    """
    assert not head_first, "head_first: tensors are [B, T, heads, dim]; transpose them, and leave this out"
    plain, lasting, _ = gates(g, beta, scale, False, False)
    narrow_range(use_qk_l2norm_in_kernel)
    f, A, w, u, scores = prepare(q_in, k_in, v, plain, use_qk_l2norm_in_kernel and io != f16)
    if ascend:
        scans(7, 4096)
    else:
        scans(13, 16384)
    return o, final_state if output_final_state else None


@fragment
def free_norms(l2):
    dq_raw = free_norm(dq, q_again, q_shrink) if l2 else dq
    dk_raw = free_norm(dk, k_again, k_shrink) if l2 else dk


@fragment
def scans_back(least_shares, least_tokens):
    if share >= least_shares and token >= least_tokens and dim <= 128:
        _, _, _, offsets_again = scan_share(None, k_again, w_again, u_again, None, f, lasting, None, False)
        matrices_again = share_identity(k_again, w_again, f, lasting)
        entering_again, _ = link(offsets_again, matrices_again, initial_state, False)
        h, v_new, _, _ = scan_share(None, k_again, w_again, u_again, None, f, lasting, entering_again, True)
        _, _, doffsets = scan_share_back(q_again, k_again, w_again, do, dv_local, f, lasting, None, False)
        leaving, dh0 = link_back(doffsets, matrices_again, dht)
        dh, du, _ = scan_share_back(q_again, k_again, w_again, do, dv_local, f, lasting, leaving, True)
    else:
        h, v_new, _, _ = scan(None, k_again, w_again, u_again, None, f, lasting, initial_state, True, False)
        dh, du, dh0 = scan_back(q_again, k_again, w_again, do, dv_local, f, lasting, dht, True)


@backward(chunk_gated_delta_rule)
def gradients(do: Grad[o], dht: Grad[final_state]):
    narrow_again(use_qk_l2norm_in_kernel)
    w_again, u_again, dv_local = replay(q_again, k_again, v, f, A, do)
    if ascend:
        scans_back(7, 4096)
    else:
        scans_back(13, 16384)
    finish_backward(q_again, k_again, v, f, lasting, A, h, v_new, du, do, dh)
    free_norms(use_qk_l2norm_in_kernel)
    return {q: dq_raw, k: dk_raw, v: dvalues, g: dg, beta: dbeta, initial_state: dh0}


@operator(differentiable=False)
def chunk_gated_delta_rule_fwd_prepare(k: Keys, v: Values, g: Gates, beta: Betas, cu_seqlens: Starts[token] = None,
                                       chunk_size: size[row] = 64):
    """From each token's log decay: G (its running sum in each chunk), A (each chunk's inverse), w and u."""
    plain, _, G = gates(g, beta, 1.0, False, True)
    _, A, w, u, _ = prepare(None, k, v, plain, False)
    return G, A, w, u


@fragment
def apply_state(k, G, w, u, start, finish):
    f, lasting, _ = gates(G, None, 1.0, True, False)
    h, v_new, _, final_state = scan(None, k, w, u, None, f, lasting, start, True, finish)


@operator(differentiable=False)
def chunk_gated_delta_rule_fwd_apply_state(k: Keys, g: Gates, w: HeadKeys, u: Values, initial_state: Optional[State],
                                           output_final_state: bool, cu_seqlens: Starts[token] = None,
                                           chunk_size: size[row] = 64):
    """The scan, with G as `g`: h (the state that enters each chunk), v_new and the final state."""
    apply_state(k, g, w, u, initial_state, output_final_state)
    return h, v_new, final_state if output_final_state else None


@operator(differentiable=False)
def chunk_gated_delta_rule_fwd_output(q: Keys, k: Keys, v_new: Values, h: States, g: Gates, scale: f32,
                                      cu_seqlens: Starts[token] = None, chunk_size: size[row] = 64):
    """o, with G as `g`."""
    f, _, _ = gates(g, None, scale, True, False)
    o = read_out(q, k, v_new, h, f)
    return o


@operator(differentiable=False)
def chunk_gated_delta_rule_fwd(q: Keys, k: Keys, v: Values, g: Gates, beta: Betas, scale: f32,
                               initial_state: Optional[State], output_final_state: bool,
                               cu_seqlens: Starts[token] = None, chunk_size: size[row] = 64):
    """The three forward stages: G, o, A and the final state."""
    plain, lasting, G = gates(g, beta, scale, False, True)
    run_forward(q, k, v, plain, lasting, initial_state, False, output_final_state)
    return G, o, A, final_state if output_final_state else None


@operator(differentiable=False)
def chunk_gated_delta_rule_bwd_prepare(q: Keys, k: Keys, v: Values, g: Gates, beta: Betas, A: Squares, scale: f32,
                                       initial_state: Optional[State], do: Values, cu_seqlens: Starts[token] = None,
                                       chunk_size: size[row] = 64):
    """w, h, v_new and dv_local, with G as `g`."""
    f, lasting, _ = gates(g, beta, scale, True, False)
    run_again(q, k, v, f, lasting, A, initial_state, do)
    return w_again, h, v_new, dv_local


@operator(differentiable=False)
def chunk_gated_delta_rule_bwd_state(q: Keys, k: Keys, w: HeadKeys, g: Gates, initial_state: Optional[State],
                                     dht: Optional[State], do: Values, dv: Values, scale: f32,
                                     cu_seqlens: Starts[token] = None, chunk_size: size[row] = 64):
    """The reverse scan, with G as `g` and dv_local as `dv`: dh (of the state that leaves each chunk), dh0 and du."""
    f, lasting, _ = gates(g, None, scale, True, False)
    dh, du, dh0 = scan_back(q, k, w, do, dv, f, lasting, dht, True)
    return dh, dh0 if initial_state else None, du


@operator(differentiable=False)
def chunk_gated_delta_rule_bwd_finish(q: Keys, k: Keys, v: Values, g: Gates, beta: Betas, A: Squares, w: HeadKeys,
                                      h: States, v_new: Values, dv: Values, do: Values, dh: States, scale: f32,
                                      cu_seqlens: Starts[token] = None, chunk_size: size[row] = 64):
    """dq, dk, dv, dbeta and dg, with G as `g` and du as `dv`."""
    f, lasting, _ = gates(g, beta, scale, True, False)
    finish_backward(q, k, v, f, lasting, A, h, v_new, dv, do, dh)
    return dq, dk, dvalues, dbeta, dg


@operator(differentiable=False)
def chunk_gated_delta_rule_bwd(q: Keys, k: Keys, v: Values, g: Gates, beta: Betas, A: Squares, scale: f32,
                               initial_state: Optional[State], do: Values, dht: Optional[State],
                               cu_seqlens: Starts[token] = None, chunk_size: size[row] = 64):
    """The three backward stages, with G as `g`: dq, dk, dv, dbeta, dg and dh0."""
    f, lasting, _ = gates(g, beta, scale, True, False)
    run_backward(q, k, v, f, lasting, A, initial_state, do, dht)
    return dq, dk, dvalues, dbeta, dg, dh0 if initial_state else None


@operator(differentiable=False)
def gdn_l2norm_fwd(x: Keys, cu_seqlens: Starts[token] = None):
    """The rows of x [B, T, H, K] at unit length, and their factors [B, T, H, 1] in float32."""
    y, inv_norm = normalise(x)
    return y, inv_norm


@operator(differentiable=False)
def gdn_l2norm_bwd(dy: Keys, y: Keys, inv_norm: Norms, cu_seqlens: Starts[token] = None):
    """The gradient of x."""
    dx = normalise_back(dy, y, inv_norm)
    return dx


@operator(differentiable=False)
def chunk_gated_delta_rule_state_summary_fwd(key: Keys, w: HeadKeys, u: Values, g: Gates, *, chunk_size: size[row] = 64,
                                             block_size: choice(64, 128) = 128, output_transition: bool = True):
    """S and M, such that these tokens turn a state into M @ state + S. `g` is G. block_size has no effect."""
    f, lasting, _ = gates(g, None, 1.0, True, False)
    _, _, _, state_ext = scan(None, key, w, u, None, f, lasting, None, False, True)
    if output_transition:
        transition = scan_identity(key, w, f, lasting)
    return state_ext, transition if output_transition else None


@operator(differentiable=False)
def chunk_gated_delta_rule_state_gradient_summary_bwd(query: Keys, key: Keys, w: HeadKeys, g: Gates,
                                                      grad_output: Values, dv: Values, scale: f32, *,
                                                      chunk_size: size[row] = 64):
    """What these tokens' outputs add to the gradient of the state before them. `g` is G, and `dv` is dv_local."""
    f, lasting, _ = gates(g, None, scale, True, False)
    _, _, grad_state_ext = scan_back(query, key, w, grad_output, dv, f, lasting, None, False)
    return grad_state_ext


@operator(also="apply_kda_state_summary")
def apply_gdn_state_summary(state_ext: State, transition: Transition,
                            initial_state: Optional[real[sequence, vhead, dim, vdim]]):
    """transition @ initial_state + state_ext, in float32."""
    if not initial_state:
        return state_ext
    state = apply(state_ext, transition, initial_state)
    return state


@operator(also="apply_kda_state_gradient_summary")
def apply_gdn_state_gradient_summary(grad_state_ext: State, transition: Transition,
                                     grad_final_state: Optional[real[sequence, vhead, dim, vdim]]):
    """transition^T @ grad_final_state + grad_state_ext, in float32."""
    if not grad_final_state:
        return grad_state_ext
    dstate = apply_back(grad_state_ext, transition, grad_final_state)
    return dstate


# The steps of chunk_gated_delta_rule and its backward, between which ranks pass states.


@operator(internal=True)
def gdn_prepare(q: Keys, k: Keys, v: Values, g: Gates, beta: Betas, cu_seqlens: Starts[token], chunk_size: size[row],
                use_qk_l2norm_in_kernel: bool, scale: f32 = dim ** -0.5):
    plain, lasting, _ = gates(g, beta, scale, False, False)
    narrow_range(use_qk_l2norm_in_kernel)
    f, A, w, u, scores = prepare(q_in, k_in, v, plain, use_qk_l2norm_in_kernel and io != f16)
    return q_in, k_in, f, lasting, A, w, u, scores


@operator(internal=True)
def gdn_summarise(k: Keys, w: HeadKeys, u: Values, f: Factors, lasting: Decays, cu_seqlens: Starts[token], both: bool):
    _, _, _, S = scan(None, k, w, u, None, f, lasting, None, False, True)
    if both:
        M = scan_identity(k, w, f, lasting)
    return S, M if both else None


@operator(internal=True)
def gdn_scan(q: Keys, k: Keys, w: HeadKeys, u: Values, scores: Squares, f: Factors, lasting: Decays,
             start: Optional[State], cu_seqlens: Starts[token]):
    _, _, o, _ = scan(q, k, w, u, scores, f, lasting, start, False, False)
    return o


@operator(internal=True)
def gdn_replay(q: Keys, k: Keys, v: Values, f: Factors, lasting: Decays, A: Squares, start: Optional[State], do: Values,
               cu_seqlens: Starts[token], l2: bool):
    narrow_range(l2)
    run_again(q_in, k_in, v, f, lasting, A, start, do)
    return q_in, k_in, w_again, dv_local, h, v_new


@operator(internal=True)
def gdn_scan_back(q: Keys, k: Keys, w: HeadKeys, do: Values, dv_local: Values, f: Factors, lasting: Decays,
                  dend: Optional[State], cu_seqlens: Starts[token], keep: bool):
    dh, du, dstart = scan_back(q, k, w, do, dv_local, f, lasting, dend, keep)
    return dh if keep else None, du if keep else None, dstart


@operator(internal=True)
def gdn_finish(q: Keys, k: Keys, v: Values, beta: Betas, f: Factors, lasting: Decays, A: Squares, h: States,
               v_new: Values, du: Values, do: Values, dh: States, cu_seqlens: Starts[token], l2: bool):
    narrow_again(l2)
    finish_backward(q_again, k_again, v, f, lasting, A, h, v_new, du, do, dh)
    free_norms(l2)
    return dq_raw, dk_raw, dvalues, dg, dbeta


variant(key_dim=128, value_dim=128, chunk_size=64)
