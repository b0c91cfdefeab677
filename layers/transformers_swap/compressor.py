"""The pooling of groups of keys. The kernel includes the norm that follows, so it runs when that norm is called."""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ... import generated
from ..patches import Replacement
from .parts import Call, Part, source_of, uses, uses_just
from .state import count


class _Unpooled:
    """To anything but a known norm, such as one with a `forward` of its own, it is transformers' pooled keys."""

    def __init__(self, pool: Call, theirs: Call) -> None:
        self.pool, self.theirs = pool, theirs

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.theirs()[0], name)


def _compress(
    source: ModuleType, original: Call, kv: Tensor, gate: Tensor, bias: Tensor, counts: Tensor, **options: Any
) -> tuple[Any, Tensor, Tensor, Tensor]:
    theirs = partial(original, kv, gate, bias, counts, **options)
    ratio, overlap = bias.shape[0], options.get("overlap_groups", 0)
    if overlap > 1:
        return theirs()
    # This closes the gaps that padding leaves, and forms what the cache keeps.
    joined, tail = torch.cat([kv, gate], -1), options.get("tail")
    groups, tail = source.prepare_compression_groups(joined, counts, ratio, overlap, tail=tail)
    before = counts[:, -kv.shape[1] - 1, None] // ratio
    starts = (before + torch.arange(groups.shape[1], device=kv.device)) * ratio
    own = groups[:, :, -ratio:].chunk(2, -1)
    if not overlap or counts.shape[1] == kv.shape[1] + 1:
        pool = partial(generated.pool_overlapping_groups if overlap else generated.pool_groups, *own, bias)
        return _Unpooled(pool, theirs), starts, tail, groups
    # The group that the first overlaps goes in front. A sequence's first has none.
    values, logits = groups[:, :1, :ratio].chunk(2, -1)
    logits = logits.masked_fill(before[..., None, None] == 0, torch.finfo(logits.dtype).min / 2)
    longer = [torch.cat(pair, 1) for pair in zip((values, logits), own, strict=True)]
    return (
        _Unpooled(lambda *norm: generated.pool_overlapping_groups(*longer, bias, *norm)[:, 1:], theirs),
        starts,
        tail,
        groups,
    )


def _normalise(original: Call, norm: Any, hidden_states: Any) -> Tensor:
    if not isinstance(hidden_states, _Unpooled):
        return original(norm, hidden_states)
    count("compressor")
    return hidden_states.pool(norm.weight, norm.variance_epsilon)


def _fits(kind: Any) -> bool:
    pooling = "cat prepare_compression_groups chunk arange device repeat masked_fill softmax sum"
    return uses(kind, "compress_kv kv_norm") and uses_just(source_of(kind), pooling, "compress_kv")


def _replacements(kind: Any) -> list[Replacement]:
    source = source_of(kind)
    classes = [each for each in vars(source).values() if isinstance(each, type)]
    norms = [each for each in classes if uses_just(each, "pow mean rsqrt variance_epsilon weight")]
    return [(source, "compress_kv", partial(_compress, source)), *((each, "forward", _normalise) for each in norms)]


COMPRESSOR = Part("compressor", _fits, _replacements)
