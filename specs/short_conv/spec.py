"""The causal short convolution: each channel along time, and then SiLU."""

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
Weights, ByTap = real[channel, tap], f32[tap, channel]


@fragment
def convolved(x, halo, weight, bias):
    rows = unfold(x, before=halo)
    mixed = sum(weight * rows, over=tap)
    z = mixed + bias if bias else mixed
    return rows, z, 1 + exp(-z)


@kernel(tasks=(sequence, blocks(token), phase, blocks(channel)))
def forward(x: Rows, halo: Optional[Halo], weight: Weights, bias: Optional[real[channel]], y: Out[Rows]):
    slide(token, tap, step=phase)
    with vector("convolve"):
        rows, z, damping = convolved(x, halo, weight, bias)
        y = z / damping


@kernel(tasks=(sequence, blocks(token), phase, blocks(channel)))
def backward(x: Rows, halo: Optional[Halo], weight: Weights, bias: Optional[real[channel]], dy: Rows, dx: Out[Rows],
             dhalo: Optional[Out[Halo]], dweight: Sum[ByTap], dbias: Sum[f32[channel]]):
    slide(token, tap, step=phase)
    with vector("convolve"):
        rows, z, damping = convolved(x, halo, weight, bias)
        opening = 1 / damping
        dz = dy * opening * (1 + z * (1 - opening))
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
                      halo: Optional[Halo] = None, *, dilation: size[phase] = 1, cu_seqlens: Starts[token] = None):
    """SiLU of the causal convolution of each channel of x [B, T, D] with weight [D, W] or [D, 1, W]; returns y like x.

    The last tap is the token's own. halo [B, (W - 1) * dilation, D] holds the inputs that come before x, or else those
    are zeros. With cu_seqlens [N + 1], B is 1 and holds N sequences end to end; halo then precedes the first, or with
    N entries each of them.
    """
    assert not halo or reach == (tap - 1) * phase, "halo: needs (width - 1) * dilation rows"
    assert not halo or owner == sequence or (cu_seqlens and owner == 1), "halo: needs an entry for each sequence of x"
    if ascend:
        taps = by_tap(weight)
        y = forward_by_tap(x, halo, taps, bias)
    else:
        y = forward(x, halo, weight, bias)
    return y


@backward(causal_short_conv)
def gradients(dy: Grad[y]):
    if ascend:
        taps_again = by_tap(weight)
        dx, dhalo, dtaps, dshift = backward_by_tap(x, halo, taps_again, bias, dy)
    else:
        dx, dhalo, dtaps, dshift = backward(x, halo, weight, bias, dy)
    dweight, dbias = by_channel(dtaps, dshift, bias)
    return {x: dx, weight: dweight, bias: dbias, halo: dhalo}


variant(channels=4096, width=4)
