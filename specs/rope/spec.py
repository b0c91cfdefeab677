"""Rotary position embedding of the last channels of each head, in interleaved pairs."""

token = axis("tokens", dynamic=True, rank=(1, 2), typical=4096)
head = axis("heads", dynamic=True, at_least=1, at_most=1024, typical=64)
rest = axis("plain_dim", at_most=1024, typical=448)
rotary = axis("rope_dim", at_most=256, typical=64)
pair = axis("pairs", at_most=128, typical=32)
dim = parts(plain=rest, turned=rotary)
io = dtype(bf16, f16, f32)
real = dtype(f32, bf16, f16)


@fragment
def rotated(x, cos, sin):
    """Each channel's partner lies one before or one after it, and both of those are read as runs."""
    odd = position(rotary) % 2
    after, before = slice(x, dim=rotary, start=rest + 1), slice(x, dim=rotary, start=rest - 1)
    c, s = gather(cos, pair=position(rotary) // 2), gather(sin, pair=position(rotary) // 2)
    return concat(dim, plain=x.plain, turned=x.turned * c + where(odd == 1, before, -after) * s)


@operator
def partial_rope(x: io[token, head, dim], cos: real[token, pair], sin: real[token, pair], *,
                 rope_dim: size[rotary] = 64) -> io[token, head, dim]:
    """Rotates each pair of neighbours among the last rope_dim channels of x [..., H, D].

    cos and sin [..., rope_dim / 2] have the angle of each token and pair. They get no gradient.
    """
    assert rotary == 2 * pair, "cos: needs rope_dim / 2 columns"
    y = rotated(x, cos, sin)
    return y


@backward(partial_rope)
def gradients(dy: Grad[y]):
    return {x: rotated(dy, cos, -sin), cos: None, sin: None}


variant(plain_dim=448, rope_dim=64, pairs=32)
