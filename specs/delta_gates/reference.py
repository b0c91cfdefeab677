"""Float64 references for the delta rule's gates and the other layout of its state, differentiable by autograd."""

from torch import Tensor
from torch.nn.functional import logsigmoid


def gdn_log_decay(a: Tensor, A_log: Tensor, dt_bias: Tensor | None = None) -> Tensor:
    """-exp(A_log) * softplus(a + dt_bias). torch's own softplus is cut off at 20, so it is written as a log-sigmoid."""
    z = a.double() if dt_bias is None else a.double() + dt_bias.double()
    return A_log.double().exp() * logsigmoid(-z)


def gdn_strength(b: Tensor, most: float = 1.0) -> Tensor:
    return most * b.double().sigmoid()


def transpose_state(state: Tensor) -> Tensor:
    return state.double().mT.contiguous()


CASES = [{"tokens": 531, "heads": 5, "states": 3, "rows": 37, "columns": 200}]
HARD = {
    "gdn_log_decay": {
        "logits whose exponentials overflow": lambda call: call | {"a": call["a"] + 100},
        "decays near 1": lambda call: call | {"a": call["a"] - 8},
    }
}
PREPARE = {"gdn_strength": lambda call, everything: call | {"most": 2.0}}  # the default would hide a missing factor
