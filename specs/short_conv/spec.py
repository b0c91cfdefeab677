"""The causal short convolution: each channel along time, and then SiLU or nothing."""

sequence = axis("batch_size", dynamic=True, at_most=1048576, typical=1)
token = axis("tokens", ragged=sequence, at_most=16777216, typical=8192)
channel = axis("channels", at_most=65536, typical=4096)
tap = axis("width", at_most=8, typical=4)
phase = axis("dilation", dynamic=True, at_least=1, at_most=4096, typical=1)
owner = axis("halos", dynamic=True, at_most=1048576, typical=1)
reach = axis("halo_rows", dynamic=True, at_most=1048576, typical=3)

io = dtype(bf16, f16, f32)
real = dtype(bf16, f16, f32)

Rows, Halo = io[sequence, token, channel], io[owner, reach, channel]
Weights, ByTap, Recent = real[channel, tap], f32[tap, channel], io[sequence, tap, channel]


@fragment
def convolved(x, halo, weight, bias):
    rows = unfold(x, before=halo)
    mixed = sum(weight * rows, over=tap)
    z = mixed + bias if bias else mixed
    return rows, z, 1 + exp(-z)


@kernel(tasks=(sequence, blocks(token), phase, blocks(channel)))
def forward(x: Rows, halo: Optional[Halo], weight: Weights, bias: Optional[real[channel]], residual: Optional[Rows],
            silu: bool, y: Out[Rows]):
    slide(token, tap, step=phase)
    with vector("convolve"):
        rows, z, damping = convolved(x, halo, weight, bias)
        activated = z / damping if silu else z
        y = activated + residual if residual else activated


@kernel(tasks=(sequence, blocks(token), phase, blocks(channel)))
def backward(x: Rows, halo: Optional[Halo], weight: Weights, bias: Optional[real[channel]], dy: Rows, silu: bool,
             dx: Out[Rows], dhalo: Optional[Out[Halo]], dweight: Sum[ByTap], dbias: Sum[f32[channel]]):
    slide(token, tap, step=phase)
    with vector("convolve"):
        rows, z, damping = convolved(x, halo, weight, bias)
        opening = 1 / damping
        dz = dy * opening * (1 + z * (1 - opening)) if silu else dy
    with vector("gradients"):
        drows = fold(weight * dz)
        dx = drows
        if halo:
            dhalo = drows
        dweight += sum(dz * rows, over=token)
        if bias:
            dbias += sum(dz, over=token)


@kernel(tasks=blocks(channel))
def by_tap(weight: Weights, taps: Out[ByTap]):
    """On Ascend, each element of a tap would otherwise be a transfer of its own."""
    with vector("turn"):
        taps = weight


forward_by_tap = retype(forward, weight=ByTap)
backward_by_tap = retype(backward, weight=ByTap)


@kernel(tasks=blocks(channel))
def by_channel(dtaps: ByTap, dshift: f32[channel], bias: Optional[real[channel]], dweight: Out[Weights],
               dbias: Optional[Out[real[channel]]]):
    with vector("turn"):
        dweight = dtaps
        if bias:
            dbias = dshift


schedule(by_tap, ascend, block={channel: auto(256)})
schedule(forward_by_tap, ascend, block={channel: auto(128), token: auto(192)})
schedule(backward_by_tap, ascend, block={channel: auto(64), token: auto(192)})
schedule(by_channel, ascend, block={channel: auto(256)})

schedule(forward, cuda, block={channel: auto(512), token: auto(32)}, warps=4, stages=4)
schedule(backward, cuda, block={channel: auto(512), token: auto(32)}, warps=4, stages=4)
schedule(by_channel, cuda, block={channel: auto(128)})


@operator
def causal_short_conv(x: Rows, weight: Weights | real[channel, 1, tap], bias: Optional[real[channel]] = None,
                      halo: Optional[Halo] = None, *, dilation: size[phase] = 1, cu_seqlens: Starts[token] = None,
                      silu: bool = True, residual: Optional[Rows] = None):
    """SiLU of the causal convolution of each channel of x [B, T, D] with weight [D, W] or [D, 1, W]; returns y like x.

    The last tap is the token's own. halo [B, (W - 1) * dilation, D] holds the inputs that come before x, or else those
    are zeros. With cu_seqlens [N + 1], B is 1 and holds N sequences end to end; halo then precedes the first, or with
    N entries each of them. Without `silu` there is no activation. A residual, like x, is added last.
    """
    assert not halo or reach == (tap - 1) * phase, "halo: needs (width - 1) * dilation rows"
    assert not halo or owner == sequence or (cu_seqlens and owner == 1), "halo: needs an entry for each sequence of x"
    if ascend:
        taps = by_tap(weight)
        y = forward_by_tap(x, halo, taps, bias, residual, silu)
    else:
        y = forward(x, halo, weight, bias, residual, silu)
    return y


@backward(causal_short_conv)
def gradients(dy: Grad[y]):
    if ascend:
        taps_again = by_tap(weight)
        dx, dhalo, dtaps, dshift = backward_by_tap(x, halo, taps_again, bias, dy, silu)
    else:
        dx, dhalo, dtaps, dshift = backward(x, halo, weight, bias, dy, silu)
    dweight, dbias = by_channel(dtaps, dshift, bias)
    dresidual = dy
    return {x: dx, weight: dweight, bias: dbias, halo: dhalo, residual: dresidual}


@kernel(tasks=(sequence, blocks(channel)))
def keep_last(x: Rows, before: Optional[Recent], last: Out[Recent]):
    with vector("read"):
        own = gather(x, token=token - tap + position(tap))
        last = own + gather(before, tap=token + position(tap)) if before else own


@kernel(tasks=(sequence, blocks(token), blocks(channel)))
def spread_last(dlast: Recent, dx: Out[Rows]):
    with vector("read"):
        dx = gather(dlast, tap=position(token) - token + tap)


@kernel(tasks=(sequence, blocks(channel)))
def shift_back(dlast: Recent, dbefore: Out[Recent]):
    with vector("read"):
        dbefore = gather(dlast, tap=position(tap) - token)


@operator
def last_inputs(x: Rows, width: size[tap], before: Optional[Recent] = None, cu_seqlens: Starts[token] = None):
    """The last `width` rows of each sequence of x [B, T, D], as [N, width, D].

    A shorter sequence is preceded by the end of `before`, which is like the result, or else by zeros.
    """
    last = keep_last(x, before)
    return last


@backward(last_inputs)
def last_gradients(dlast: Grad[last]):
    dx = spread_last(dlast)
    if before:
        dbefore = shift_back(dlast)
    return {x: dx, before: dbefore}


variant(channels=4096, width=4)
