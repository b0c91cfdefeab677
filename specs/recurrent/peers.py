"""GPU baselines for the recurrent delta rule: the Triton kernels of fla-core 0.6.2, which keep no pool."""

from functools import partial
from typing import Any

from torch import Tensor


def fla_recurrent(
    q: Tensor, k: Tensor, v: Tensor, states: Tensor | None = None, v_first: bool = False, **call: Any
) -> Any:
    """In place of a pool's update, it reads the first states and returns new ones, which moves as many bytes."""
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule
    from fla.ops.kda import fused_recurrent_kda

    o, end = (fused_recurrent_kda if "gk" in call else fused_recurrent_gated_delta_rule)(
        *(q, k, v),
        g=call.get("gk", call.get("g")),
        beta=call["beta"],
        initial_state=call["initial_state"] if states is None else states[: len(q)],
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
        state_v_first=v_first,
    )
    return (o, end) if states is None else o


PEERS = {
    name + "_v_first" * v_first: {"fla": partial(fla_recurrent, v_first=v_first)}
    for name in ("recurrent_delta_rule", "delta_rule_update")
    for v_first in (False, True)
}
