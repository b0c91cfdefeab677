"""Which keys a query sees."""


@fragment
def used_length(used, along):
    """A sequence's length along a ragged axis, or the used part of it if that is given."""
    return clamp(used, 0, along) if used else along


@fragment
def visible_keys(causal, i, queries, keys, ratio, residual):
    """How many keys query i sees. Each stands for `ratio` tokens, and shows once the last of them has passed."""
    left_over = residual if residual else 0
    passed = keys * ratio + left_over - queries + i + 1
    return where(i < queries, where(causal, clamp(passed // ratio, 0, keys), keys), 0)
