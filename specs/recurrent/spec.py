"""The delta rule token by token, for decoding: GDN and KDA, on states of their own or in a pool."""

sequence = axis("batch_size", dynamic=True, at_most=1048576, typical=256)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=1)
head = axis("heads", dynamic=True, at_least=1, at_most=1024, typical=16)
group = axis("group_size", dynamic=True, at_least=1, at_most=128, typical=2)
dim = axis("key_dim", at_most=256, typical=128)
vdim = axis("value_dim", at_most=256, typical=128)
slot = axis("slots", dynamic=True, at_most=16777216, typical=256)
draft = axis("drafts", dynamic=True, rank=(0, 1), at_most=1024, typical=1)
vhead = head * group

io = dtype(bf16, f16, f32)
content = dtype(bf16, f16, f32)
kept = dtype(f32, bf16, f16)
gate = dtype(f32, bf16, f16)
strength = dtype(bf16, f16, f32)
rate = dtype(f32, bf16, f16)
shift = dtype(f32, bf16, f16)
index = dtype(i32, i64)

Keys, Values = io[sequence, token, head, dim], content[sequence, token, vhead, vdim]
Beta = Optional[strength[sequence, token, vhead]]
HeadGate, KeyGate = Optional[gate[sequence, token, vhead]], Optional[gate[sequence, token, vhead, dim]]
ValueGate = Optional[gate[sequence, token, vhead, vdim]]
Rates, HeadBias, KeyBias = Optional[rate[vhead]], Optional[shift[vhead]], Optional[shift[vhead, dim]]
Slots, TokenSlots, Counts = Optional[index[sequence, draft]], Optional[index[sequence, token]], Optional[i32[sequence]]

STEEPEST = 80.0  # a greater A_log would overflow


@fragment
def log_decay(logits, A_log, bias, bound):
    shifted, steepness = logits + bias if bias else logits, exp(minimum(A_log, STEEPEST)) if A_log else 1.0
    return bound * sigmoid(steepness * shifted) if bound else (-steepness * softplus(shifted) if A_log else logits)


@fragment
def unit(x):
    square = sum(x * x, over=dim)
    return x * (1 / (sqrt(square) + 1e-6) if eps_outside else rsqrt(square + 1e-6)) if l2_norm else x


@fragment
def step(state, k, v, g, gk, gv, beta, A_log, dt_bias, dt_bias_k, bound, most):
    by_head = state * exp(log_decay(g, A_log, dt_bias, bound)) if g else state
    by_key = by_head * exp(log_decay(gk, A_log, dt_bias_k, bound)) if gk else by_head
    decayed, key = by_key * exp(gv) if gv else by_key, unit(k)
    error = v - sum(decayed * key, over=dim)
    return decayed + key * (error * (most * sigmoid(beta) if beta_logits else beta) if beta else error)


@kernel(tasks=(sequence, head, group, blocks(vdim)))
def run(q: Keys, k: Keys, v: Values, g: HeadGate, gk: KeyGate, gv: ValueGate, beta: Beta, A_log: Rates,
        dt_bias: HeadBias, dt_bias_k: KeyBias, bound: Optional[f32], scale: f32, most: f32, l2_norm: bool,
        eps_outside: bool, beta_logits: bool, start: Optional[kept[sequence, vhead, dim, vdim]], keeps: bool,
        o: Out[Values], end: Optional[Out[f32[sequence, vhead, dim, vdim]]]):
    state = carry(start if start else 0.0, dim, vdim)
    for _ in token:
        state = step(state, k, v, g, gk, gv, beta, A_log, dt_bias, dt_bias_k, bound, most)
        o = sum(state * unit(q), over=dim) * scale
    if keeps:
        end = state


@fragment
def slot_after(number, slots, token_slots, idle_slot):
    """Where the state after a sequence's token of that number is kept."""
    own = gather(slots, draft=minimum(number, draft - 1)) if slots else position(sequence)
    found = gather(token_slots, token=number) if token_slots else own
    return where(found == idle_slot, -1, found)


@kernel(tasks=(sequence, head, group, blocks(vdim)))
def advance(q: Keys, k: Keys, v: Values, g: HeadGate, gk: KeyGate, gv: ValueGate, beta: Beta, A_log: Rates,
            dt_bias: HeadBias, dt_bias_k: KeyBias, bound: Optional[f32], scale: f32, most: f32, l2_norm: bool,
            eps_outside: bool, beta_logits: bool, pool: InOut[kept[slot, vhead, dim, vdim]], slots: Slots,
            token_slots: TokenSlots, accepted: Counts, idle_slot: i64, o: Out[Values]):
    first = slot_after(accepted - 1 if accepted else 0, slots, token_slots, idle_slot)
    state = carry(gather(pool, slot=first), dim, vdim)
    for _ in token:
        state = step(state, k, v, g, gk, gv, beta, A_log, dt_bias, dt_bias_k, bound, most)
        alone = token if token_slots else draft - 1  # so many tokens have a slot to themselves
        is_kept = (first >= 0) & (first < slot) & ((position(token) < alone) | (position(token) == token - 1))
        scatter(pool, state, slot=where(is_kept, slot_after(position(token), slots, token_slots, idle_slot), -1))
        o = sum(state * unit(q), over=dim) * scale


run_v_first = retype(run, start=Optional[kept[sequence, vhead, vdim, dim]],
                     end=Optional[Out[f32[sequence, vhead, vdim, dim]]])
advance_v_first = retype(advance, pool=InOut[kept[slot, vhead, vdim, dim]])

schedule(run, ascend, block={vdim: auto(128)}, hold=(k, v, q), last=vdim)
schedule(advance, ascend, block={vdim: auto(128)}, hold=(k, v, q), last=vdim)
schedule(run_v_first, ascend, block={vdim: auto(128)}, hold=(k, v, q), last=dim)
# A step with no gates is bound by memory at any size, and so could not rank them.
schedule(advance_v_first, ascend, block={vdim: auto(128)}, hold=(k, v, q), last=dim, typical={sequence: 64, token: 4})

# Few warps, since each sum along `dim` passes among them.
schedule(run, cuda, block={vdim: auto(16)}, hold=(k, v, q), last=vdim, warps=per_thread(64))
schedule(advance, cuda, block={vdim: auto(64)}, last=vdim, warps=per_thread(64))
schedule(run_v_first, cuda, block={vdim: auto(8)}, hold=(k, v, q), last=dim, warps=per_thread(64))
schedule(advance_v_first, cuda, block={vdim: auto(8)}, hold=(k, v, q), last=dim, warps=per_thread(64))


@fragment
def from_start(running):
    o, end = running(q, k, v, g, gk, gv, beta, A_log, dt_bias, dt_bias_k, lower_bound, scale, max_beta, l2_norm, False,
                     beta_logits, initial_state, output_final_state)


@fragment
def in_pool(advancing):
    o = advancing(q, k, v, g, gk, None, beta, A_log, dt_bias, dt_bias_k, lower_bound, scale, max_beta, l2_norm,
                  eps_outside, beta_logits, states, slots, token_slots, accepted, idle_slot)


@operator
def recurrent_delta_rule(
        q: Keys, k: Keys, v: Values, *, g: HeadGate = None, gk: KeyGate = None, gv: ValueGate = None, beta: Beta = None,
        initial_state: Optional[kept[sequence, vhead, dim, vdim]] = None, output_final_state: bool = False,
        A_log: Rates = None, dt_bias: HeadBias = None, dt_bias_k: KeyBias = None, lower_bound: Optional[f32] = None,
        scale: f32 = dim ** -0.5, l2_norm: bool = False, beta_logits: bool = False, max_beta: f32 = 1.0,
        cu_seqlens: Starts[token] = None):
    """Returns o like v [B, T, HV, V], and the final f32 state [N, HV, K, V] or None.

    g [B, T, HV], gk [B, T, HV, K] and gv are log decays. With A_log or lower_bound, g and gk are their logits.
    """
    assert A_log or lower_bound or not (dt_bias or dt_bias_k), "dt_bias: needs A_log or lower_bound"
    from_start(run)
    return o, end if output_final_state else None


@operator
def recurrent_delta_rule_v_first(
        q: Keys, k: Keys, v: Values, *, g: HeadGate = None, gk: KeyGate = None, gv: ValueGate = None, beta: Beta = None,
        initial_state: Optional[kept[sequence, vhead, vdim, dim]] = None, output_final_state: bool = False,
        A_log: Rates = None, dt_bias: HeadBias = None, dt_bias_k: KeyBias = None, lower_bound: Optional[f32] = None,
        scale: f32 = dim ** -0.5, l2_norm: bool = False, beta_logits: bool = False, max_beta: f32 = 1.0,
        cu_seqlens: Starts[token] = None):
    """`recurrent_delta_rule` for states [N, HV, V, K]."""
    assert A_log or lower_bound or not (dt_bias or dt_bias_k), "dt_bias: needs A_log or lower_bound"
    from_start(run_v_first)
    return o, end if output_final_state else None


@operator
def delta_rule_update(
        q: Keys, k: Keys, v: Values, states: InOut[kept[slot, vhead, dim, vdim]], *, g: HeadGate = None,
        gk: KeyGate = None, beta: Beta = None, slots: Slots = None, token_slots: TokenSlots = None,
        accepted: Counts = None, idle_slot: i64 = -1, A_log: Rates = None, dt_bias: HeadBias = None,
        dt_bias_k: KeyBias = None, lower_bound: Optional[f32] = None, scale: f32 = dim ** -0.5, l2_norm: bool = False,
        eps_outside: bool = False, beta_logits: bool = False, max_beta: f32 = 1.0, cu_seqlens: Starts[token] = None):
    """Advances states [slots, HV, K, V] in place, and returns o like v [B, T, HV, V].

    The state after token t of sequence n goes to slots[n, t], and the last column gets the final one. A sequence
    starts from column accepted[n] - 1, or 0. If that slot is out of range, it starts from zeros and writes nothing.
    """
    assert A_log or lower_bound or not (dt_bias or dt_bias_k), "dt_bias: needs A_log or lower_bound"
    assert not (slots and token_slots), "token_slots: takes the place of slots, so pass only one of them"
    assert slots or token_slots or slot >= sequence, "states: without slots, each sequence needs a state of its own"
    assert slots or token_slots or not accepted, "accepted: needs the slots of the draft tokens"
    in_pool(advance)
    return o


@operator
def delta_rule_update_v_first(
        q: Keys, k: Keys, v: Values, states: InOut[kept[slot, vhead, vdim, dim]], *, g: HeadGate = None,
        gk: KeyGate = None, beta: Beta = None, slots: Slots = None, token_slots: TokenSlots = None,
        accepted: Counts = None, idle_slot: i64 = -1, A_log: Rates = None, dt_bias: HeadBias = None,
        dt_bias_k: KeyBias = None, lower_bound: Optional[f32] = None, scale: f32 = dim ** -0.5, l2_norm: bool = False,
        eps_outside: bool = False, beta_logits: bool = False, max_beta: f32 = 1.0, cu_seqlens: Starts[token] = None):
    """`delta_rule_update` for states [slots, HV, V, K]."""
    assert A_log or lower_bound or not (dt_bias or dt_bias_k), "dt_bias: needs A_log or lower_bound"
    assert not (slots and token_slots), "token_slots: takes the place of slots, so pass only one of them"
    assert slots or token_slots or slot >= sequence, "states: without slots, each sequence needs a state of its own"
    assert slots or token_slots or not accepted, "accepted: needs the slots of the draft tokens"
    in_pool(advance_v_first)
    return o


@kernel(tasks=(sequence, vhead, blocks(dim)))
def read(pool: kept[slot, vhead, dim, vdim], slots: index[sequence], found: Out[f32[sequence, vhead, dim, vdim]]):
    found = gather(pool, slot=slots)


@kernel(tasks=(sequence, vhead, blocks(dim)))
def write(new: f32[sequence, vhead, dim, vdim], slots: index[sequence], pool: InOut[kept[slot, vhead, dim, vdim]]):
    scatter(pool, new, slot=slots)


@operator
def read_states(states: kept[slot, vhead, dim, vdim], slots: index[sequence]):
    """Copies of some of a pool's states, in f32, as the chunked operators take them. Zeros for a slot out of range."""
    found = read(states, slots)
    return found


@operator
def write_states(states: InOut[kept[slot, vhead, dim, vdim]], slots: index[sequence],
                 new: f32[sequence, vhead, dim, vdim]):
    """Puts states into a pool's slots, and skips those that are out of range."""
    write(new, slots, states)


variant(key_dim=128, value_dim=128)
