"""What a layer keeps between the calls that decode its sequences."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..generated import write_states


class DeltaCache(NamedTuple):
    """Of one layer, with an entry for each slot. Its calls update both tensors in place."""

    inputs: Tensor  # of the convolution: [slots, rows, channels]
    states: Tensor  # [slots, HV, K, V]

    def reset(self, slots: Tensor | None = None) -> None:
        """For new sequences: in these slots, or in all. Slots that are out of range are skipped."""
        if slots is None:
            self.inputs.zero_()
            self.states.zero_()
            return
        named = slots.flatten()
        is_named = (named[:, None] == torch.arange(len(self.inputs), device=named.device)).any(0)
        self.inputs.masked_fill_(is_named[:, None, None], 0)
        write_states(self.states, named, self.states.new_zeros(len(named), *self.states.shape[1:], dtype=torch.float32))


def first_slots(slots: Tensor | None) -> Tensor | None:
    """Where a sequence has several, the first has all but the states after its draft tokens."""
    return slots[:, 0] if slots is not None and slots.dim() == 2 else slots


def refuse_without_cache(**given: Tensor | None) -> None:
    for name in (name for name, each in given.items() if each is not None):
        raise ValueError(f"{name}: needs a cache, from `new_cache`")
