"""Modules and context parallelism, built on the generated operators and `torch.distributed`."""

from .attnres import AttnRes
from .caches import DeltaCache
from .core_attention import G2CoreAttention, SparseCoreAttention
from .halo import causal_short_convs_with_cp_halo
from .linear_attention import GatedDeltaNet, KimiDeltaAttention
from .mhc import MHCBlock
from .on_mesh import KimiDeltaAttentionP2PCP, KimiDeltaAttentionUlyssesCP
from .short_conv import ShortConv
from .state_p2p import chunk_gated_delta_rule_p2p, fused_chunk_kda_p2p
from .transformers_swap import use_in_transformers
from .ulysses import chunk_gated_delta_rule_ulysses, fused_chunk_kda_ulysses

__all__ = [
    "AttnRes",
    "DeltaCache",
    "G2CoreAttention",
    "GatedDeltaNet",
    "KimiDeltaAttention",
    "KimiDeltaAttentionP2PCP",
    "KimiDeltaAttentionUlyssesCP",
    "MHCBlock",
    "ShortConv",
    "SparseCoreAttention",
    "causal_short_convs_with_cp_halo",
    "chunk_gated_delta_rule_p2p",
    "chunk_gated_delta_rule_ulysses",
    "fused_chunk_kda_p2p",
    "fused_chunk_kda_ulysses",
    "use_in_transformers",
]
