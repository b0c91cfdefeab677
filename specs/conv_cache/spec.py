"""The causal short convolution of new tokens, whose earlier inputs are in a cache that it updates in place."""

sequence = axis("batch_size", dynamic=True, at_most=1048576, typical=256)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=1)
channel = axis("channels", at_most=65536, typical=8192)
tap = axis("width", at_most=8, typical=4)
held = axis("cache_length", at_most=32, typical=4)
slot = axis("slots", dynamic=True, at_most=16777216, typical=256)

io = dtype(bf16, f16, f32)
real = dtype(bf16, f16, f32)
kept = dtype(bf16, f16, f32)
index = dtype(i32, i64)

Rows, Bias = io[sequence, token, channel], Optional[real[channel]]
Slots, Counts, Flags = Optional[index[sequence]], Optional[i32[sequence]], Optional[i8[sequence]]
ByChannel, ByRow = kept[slot, channel, held], kept[slot, held, channel]


@fragment
def history(slots, accepted, continues, idle_slot):
    """A sequence's slot, the same if its contents count, and where in it the inputs so far end."""
    found = slots if slots else position(sequence)
    own = where(found == idle_slot, -1, found)
    end = clamp(accepted + tap - 2, tap - 1, held) if accepted else held
    return own, where(continues == 0, -1, own) if continues else own, end


@kernel(tasks=(sequence, token, blocks(channel)))
def convolve(x: Rows, cache: ByChannel, weight: real[channel, tap], bias: Bias, residual: Optional[Rows], slots: Slots,
             accepted: Counts, continues: Flags, idle_slot: i64, silu: bool, y: Out[Rows]):
    own, source, end = history(slots, accepted, continues, idle_slot)
    at = position(token) + position(tap) - (tap - 1)
    rows = gather(x, token=at) + where(at < 0, gather(cache, slot=source, held=end + at), 0.0)
    mixed = sum(weight * rows, over=tap)
    z = mixed + bias if bias else mixed
    activated = z / (1 + exp(-z)) if silu else z
    y = activated + residual if residual else activated


@kernel(tasks=(sequence, blocks(channel)))
def append(x: Rows, cache: InOut[ByChannel], slots: Slots, accepted: Counts, continues: Flags, idle_slot: i64):
    """After draft tokens, it keeps all that a next call could need, however many of them are accepted."""
    own, source, end = history(slots, accepted, continues, idle_slot)
    count = minimum(token + tap - 2, held) if accepted else held
    at = position(held) + (token - count)
    earlier = gather(cache, slot=source, held=position(held) + maximum(end + token - count, 0))
    recent = where(at < 0, earlier, gather(x, token=at))
    scatter(cache, where(position(held) < count, recent, gather(cache, slot=own)) if accepted else recent,
            slot=where(token > 0, own, -1))


convolve_rows = retype(convolve, cache=ByRow, weight=real[tap, channel])
append_rows = retype(append, cache=InOut[ByRow])

schedule(convolve, ascend, block={channel: auto(1024)}, tile={tap: each})
schedule(convolve_rows, ascend, block={channel: auto(4096)}, tile={tap: each})
schedule(append, ascend, block={channel: auto(256)})
schedule(append_rows, ascend, block={channel: auto(2048)})


@operator
def conv_update(x: Rows, cache: InOut[ByChannel], weight: real[channel, tap] | real[channel, 1, tap], bias: Bias = None,
                *, residual: Optional[Rows] = None, silu: bool = True, slots: Slots = None, accepted: Counts = None,
                continues: Flags = None, idle_slot: i64 = -1, cu_seqlens: Starts[token] = None):
    """Convolves x [B, T, D] after the inputs in cache [slots, D, L], and leaves the last L there. Returns y like x.

    A sequence whose slot is out of range follows zeros and writes nothing. One with continues = 0 follows zeros too.
    """
    assert held >= tap - 1, "cache: must hold at least width - 1 inputs"
    assert slots or slot >= sequence, "cache: without slots, each sequence needs an entry of its own"
    y = convolve(x, cache, weight, bias, residual, slots, accepted, continues, idle_slot, silu)
    append(x, cache, slots, accepted, continues, idle_slot)
    return y


@operator
def conv_update_rows(x: Rows, cache: InOut[ByRow], weight: real[tap, channel], bias: Bias = None, *,
                     residual: Optional[Rows] = None, silu: bool = True, slots: Slots = None, accepted: Counts = None,
                     continues: Flags = None, idle_slot: i64 = -1, cu_seqlens: Starts[token] = None):
    """`conv_update` for cache [slots, L, D] and weight [W, D]. On Ascend it is much faster."""
    assert held >= tap - 1, "cache: must hold at least width - 1 inputs"
    assert slots or slot >= sequence, "cache: without slots, each sequence needs an entry of its own"
    y = convolve_rows(x, cache, weight, bias, residual, slots, accepted, continues, idle_slot, silu)
    append_rows(x, cache, slots, accepted, continues, idle_slot)
    return y


variant(channels=8192, width=4, cache_length=4)
