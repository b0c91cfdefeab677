"""What comes before the delta rule: its gates' activations, and the other layout of its state."""

token = axis("tokens", dynamic=True, rank=(1, 2), typical=8192)
head = axis("heads", at_most=1024, typical=32)
matrix = axis("states", dynamic=True, rank=(1, 3), typical=32)
row = axis("rows", at_most=256, typical=128)
column = axis("columns", at_most=256, typical=128)
io = dtype(bf16, f16, f32)

STEEPEST = 80.0  # a greater A_log would overflow


@operator
def gdn_log_decay(a: io[token, head], A_log: f32[head], dt_bias: Optional[f32[head]] = None) -> f32[token, head]:
    """-exp(A_log) * softplus(a + dt_bias), for a [..., HV]."""
    return -exp(minimum(A_log, STEEPEST)) * softplus(a + dt_bias if dt_bias else a)


@operator
def gdn_strength(b: io[token, head], most: f32 = 1.0) -> f32[token, head]:
    """most * sigmoid(b), for b [..., HV]. With most = 2, the state can have negative eigenvalues."""
    return most * sigmoid(b)


@operator
def transpose_state(state: io[matrix, row, column]) -> io[matrix, column, row]:
    """The same states with their last two dimensions swapped, and contiguous."""
    return state


variant(heads=32, rows=128, columns=128)
