"""The RMS norm with a gate that follows GDN and KDA."""

token = axis("tokens", dynamic=True, rank=(1, 3), typical=262144)
group = axis("groups", dynamic=True, at_least=1, at_most=1024, typical=1)
dim = axis("group_size", at_most=16384, typical=128)
channel = group * dim
io = dtype(bf16, f16, f32)
real = dtype(bf16, f16, f32)


@fragment
def normalised(x, weight, bias, eps):
    y = x * rsqrt(mean(x * x, over=dim) + eps) * weight
    return y + bias if bias else y


@operator
def gated_rms_norm(x: io[token, channel], z: io[token, channel], weight: real[channel],
                   bias: Optional[real[channel]] = None, *, group_size: size[dim], eps: f32 = 1e-6,
                   norm_before_gate: bool = True, silu: bool = True) -> io[token, channel]:
    """The RMS norm of each group of channels of x [..., D], times silu(z), or without `silu` times sigmoid(z).

    Unless norm_before_gate is set, x is gated first.
    """
    gate = z * sigmoid(z) if silu else sigmoid(z)
    return normalised(x, weight, bias, eps) * gate if norm_before_gate else normalised(x * gate, weight, bias, eps)


@operator
def rms_norm(x: io[token, channel], weight: real[channel], bias: Optional[real[channel]] = None, *,
             group_size: size[dim], eps: f32 = 1e-6) -> io[token, channel]:
    """The same with no gate."""
    return normalised(x, weight, bias, eps)


variant(group_size=128)
