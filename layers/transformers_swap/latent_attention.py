"""Sparse attention over latent keys, as in DeepSeek V3.2. The keys' up-projection moves to the queries and outputs."""

from typing import Any

import torch
from torch import Tensor, nn

from ... import generated
from ...generated.conversions import autocast
from ..patches import Replacement
from .attention_calls import is_plain, refuse_others
from .parts import Call, Part, both_ways_in, by_name, looked_up, source_of, unforeseen, uses, uses_just
from .state import attention, count, during, leave_attention

LEAST_ROPE = 16  # zeros stand in for the rope part of a model that has none


class _Call:
    def __init__(self, given: dict[str, Any]) -> None:
        self.given = given
        self.latent: Tensor | None = None

    def attend(
        self,
        layer: Any,
        query: Tensor,
        latent: Tensor,
        rope: Tensor,
        mask: Tensor | None,
        *,
        dropout: float,
        scaling: float,
        indices: Tensor,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """query is [batch, heads, tokens, dim], and the keys' two parts have one head."""
        refuse_others(options, self.given)
        if latent is not self.latent or mask is not None:
            raise unforeseen("an attention layer changes its expanded keys or its mask")
        count("latent_attention")
        plain = layer.qk_nope_head_dim
        up = layer.kv_b_proj.weight.unflatten(0, (query.shape[1], -1))
        q = torch.einsum("bhtd,hdc->bthc", query[..., :plain], up[:, :plain])
        q_rope, latent, rope = (autocast(each).transpose(1, 2) for each in (query[..., plain:], latent, rope))
        if not rope.shape[-1]:
            q_rope, rope = (each.new_zeros(*each.shape[:-1], LEAST_ROPE) for each in (q_rope, rope))
        # The lists are causal already, and leave out padding and other sequences.
        out = generated.latent_sparse_attention(q, q_rope, latent, rope, indices[:, :, None], scaling, causal=False)[0]
        return torch.einsum("bthc,hdc->bthd", out, up[:, plain:]), None


def _is_its_weight(projection: Any) -> bool:
    """An adapter, a quantised or sharded weight, or a hook would be passed over."""
    return (
        type(projection) is nn.Linear
        and type(projection.weight) in (nn.Parameter, Tensor)
        and projection.bias is None
        and not (projection._forward_hooks or projection._forward_pre_hooks or "forward" in projection.__dict__)
    )


def _padding_attends(layer: Any, given: dict[str, Any]) -> bool:
    """Eager attention gives a padding token the mean of all values, where SDPA and the kernel give it zeros."""
    if layer.config._attn_implementation != "eager":
        return False
    counts = given["attention_mask"][..., -given["hidden_states"].shape[1] - 1 :]
    return torch.compiler.is_compiling() or not counts.diff().all()


def _enter(names: list[str], original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
    given = by_name(names, args, kwargs)
    with during("attention", _Call(given) if is_plain(layer, given) and not _padding_attends(layer, given) else None):
        return original(layer, *args, **kwargs)


def _expand(original: Call, layer: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    """The weight is judged only here, since FSDP gathers it after the layer is entered."""
    if attention() is None or not _is_its_weight(layer.kv_b_proj):
        leave_attention()
        return original(layer, latent, rope)
    attention().latent = latent
    return latent, rope


def _mask(original: Call, *args: Any, **kwargs: Any) -> Tensor | None:
    return original(*args, **kwargs) if attention() is None else None


def _fits(kind: Any) -> bool:
    expansion = "kv_b_proj qk_nope_head_dim qk_rope_head_dim v_head_dim view transpose split expand new_empty copy_"
    return (
        uses(kind, "expand_kv indexer build_attention_mask_from_topk get_interface attention_dropout")
        and uses_just(kind, expansion, "expand_kv")
        and not looked_up(kind) & {"sinks", "sliding_window"}
    )


def _replacements(kind: Any) -> list[Replacement]:
    mask = source_of(kind), "build_attention_mask_from_topk", _mask
    return [*both_ways_in(kind, _enter), (kind, "expand_kv", _expand), mask]


LATENT_ATTENTION = Part(
    "latent_attention", _fits, _replacements, needs=("build_attention_mask_from_topk", "ALL_ATTENTION_FUNCTIONS")
)
