"""All the ranks that hold a sequence, and how their hosts show each other a few numbers."""

from dataclasses import dataclass, replace

import torch
import torch.distributed as dist

from ..generated.arguments import whole_number
from .neighbours import MOST_RANKS, Neighbours, members


@dataclass(frozen=True)
class Peers:
    group: dist.ProcessGroup | None = None
    index: int = 0
    size: int = 1
    chain: Neighbours | None = None  # if they are only some of the group, whose others take no part
    home: torch.device | None = None  # of this rank's tensors, which need not be the current device

    @staticmethod
    def of_group(group: dist.ProcessGroup | None) -> "Peers":
        ranks = members(group)
        return Peers(group, ranks.index(dist.get_rank()), len(ranks))

    @staticmethod
    def of_chain(
        cp_group: dist.ProcessGroup | None, prev_rank: int, next_rank: int, cp_rank: int, cp_size: int
    ) -> "Peers":
        if whole_number("cp_size", cp_size, 1, MOST_RANKS) == 1:
            return Peers()
        if cp_size >= len(members(cp_group)):
            return Peers.of_group(cp_group)
        chain = Neighbours.checked(cp_group, prev_rank, next_rank, cp_rank, cp_size)
        return Peers(cp_group, chain.position, chain.size, chain)

    def holding(self, tokens: object) -> "Peers":
        """`tokens` is an argument that has not been checked yet: a tensor, a list of them, or a mistake."""
        first = tokens[0] if isinstance(tokens, list | tuple) and tokens else tokens
        return replace(self, home=first.device) if isinstance(first, torch.Tensor) else self

    @property
    def device(self) -> torch.device:
        """The CPU if the group has a backend for it, since then the host need not wait for the accelerator."""
        kinds = [each.partition(":")[0] for each in dist.get_backend_config(self.group).split(",")]
        if "cpu" in kinds:
            return torch.device("cpu")
        return self.home if self.home is not None and self.home.type in kinds else torch.device(kinds[0])

    @property
    def capturing(self) -> bool:
        """Whether the numbers would go into a device's graph, from which the host cannot read them."""
        device = self.device
        return device.type != "cpu" and torch.get_device_module(device).is_current_stream_capturing()

    def share(self, row: list[int]) -> list[list[int]]:
        """Every rank's row of int32s. They must be equally long."""
        table = torch.zeros(self.size, len(row), dtype=torch.int32, device=self.device)
        table[self.index] = torch.tensor(row, dtype=torch.int32, device="cpu")
        if self.chain is None:
            dist.all_reduce(table, group=self.group)
            return table.tolist()
        for way in (self.chain, self.chain.reversed()):
            if way.before is not None:
                table |= way.receive(table.shape, table.dtype, table.device).wait()
            if way.after is not None:
                way.send(table).wait()
        return table.tolist()
