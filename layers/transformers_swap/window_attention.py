"""Attention over a window, compressed keys and a sink, as in DeepSeek V4."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import generated
from ...generated.conversions import autocast
from ..patches import Replacement
from .attention_calls import is_plain, refuse_others
from .parts import Call, Part, both_ways_in, by_name, source_of, unforeseen, uses
from .state import attention, count, during, in_16_bits

_MASK_ARGUMENTS = ["config", "inputs_embeds", "attention_mask", "cache", "position_ids"]


class _Window:
    """The mask of a causal window. Over a whole prompt, it is built only if a layer is left to transformers."""

    def __init__(self, live: Tensor | None, build: Call, is_step: bool = False) -> None:
        self.live, self.build, self.is_step = live, build, is_step
        self.built: Tensor | None = None

    def mask(self) -> Tensor | None:
        if self.built is None:
            self.built = self.build()
        return self.built


def _window(original: Call, *args: Any, **kwargs: Any) -> Any:
    given = by_name(_MASK_ARGUMENTS, args, kwargs)
    config, inputs, mask, cache, positions = (given.get(name) for name in _MASK_ARGUMENTS)
    is_plain_mask = given.keys() <= set(_MASK_ARGUMENTS) and (mask is None or mask.dim() == 2)
    if is_plain_mask and cache is not None and given["inputs_embeds"].shape[1] == 1:
        built = original(*args, **kwargs)  # before the first layer has added to the cache
        return _Window(None, lambda: built, True) if torch.is_tensor(built) and built.is_floating_point() else built
    if (
        given.keys() - set(_MASK_ARGUMENTS)
        or not getattr(config, "is_causal", True)
        or (mask is not None and mask.shape != given["inputs_embeds"].shape[:2])
        or (cache is not None and (cache.is_compileable or cache.get_seq_length()))
        # transformers then cuts the window wherever the positions jump.
        or (mask is None and cache is None and positions is not None and (positions.diff() != 1).any())
    ):
        return original(*args, **kwargs)
    is_whole = mask is None or (not torch.compiler.is_compiling() and mask.all())
    live = None if mask is None or is_whole else mask.to(given["inputs_embeds"].device, torch.bool)
    return _Window(live, partial(original, config, inputs, mask, None))


class _Call:
    def __init__(self, given: dict[str, Any], window: _Window) -> None:
        self.given, self.live, self.is_step = given, window.live, window.is_step
        self.lists: Tensor | None = None  # the indexer's, if the layer has one

    def attend(
        self,
        layer: Any,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        mask: Tensor,
        *,
        dropout: float,
        scaling: float,
        sliding_window: int,
        s_aux: Tensor,
        **options: Any,
    ) -> tuple[Tensor, None]:
        """query is [batch, heads, tokens, dim]. The keys have one head, and the compressed ones come last."""
        refuse_others(options, self.given)
        if values is not keys:
            raise unforeseen("an attention layer has values apart from its keys")
        count("window_attention")
        query, keys = (autocast(each).transpose(1, 2) for each in (query, keys))
        ratio = 1 if layer.compressor is None else layer.compressor.compress_rate
        if self.is_step:
            seen = self._unmasked(keys, mask)
        elif self.live is None:
            seen = self._in_order(keys, query.shape[1], sliding_window, ratio)
        else:
            seen = self._listed(keys, self.live, sliding_window, ratio)
        return generated.npu_sparse_flash_mla(query, sinks=s_aux, softmax_scale=scaling, **seen), None

    def _unmasked(self, keys: Tensor, mask: Tensor) -> dict[str, Any]:
        """For one token, whose mask has a column for each key but those among which the indexer chooses."""
        columns = mask.shape[-1]
        lists = torch.where(mask[:, 0] == 0, torch.arange(columns, dtype=torch.int32, device=mask.device), -1)
        if (far := self.lists) is not None:
            lists = torch.cat([lists, torch.where(far < 0, -1, far + columns)], -1)
        return {"cmp_kv": keys, "cmp_sparse_indices": lists[:, :, None], "cmp_mask_mode": 0}

    def _in_order(self, keys: Tensor, tokens: int, window: int, ratio: int) -> dict[str, Any]:
        seen: dict[str, Any] = {"ori_kv": keys[:, :tokens], "ori_win_left": window - 1}
        if keys.shape[1] > tokens >= ratio:
            seen["cmp_kv"], seen["cmp_ratio"] = keys[:, tokens : tokens + tokens // ratio], ratio
            seen["cmp_residual_kv"] = keys.new_full(keys.shape[:1], tokens % ratio, dtype=torch.int32)
            seen["cmp_sparse_indices"] = None if self.lists is None else self.lists[:, :, None]
        return seen

    def _listed(self, keys: Tensor, live: Tensor, window: int, ratio: int) -> dict[str, Any]:
        """The kernel's window cannot skip padding, so one list names the keys of both kinds."""
        tokens, far = live.shape[1], self.lists
        named = torch.where(live, torch.arange(tokens, dtype=torch.int32, device=live.device), -1)
        near = F.pad(named, (min(window, tokens) - 1, 0), value=-1).unfold(1, min(window, tokens), 1)
        if far is None:
            groups = torch.arange(keys.shape[1] - tokens, dtype=torch.int32, device=live.device)
            far = torch.where(groups < (live.cumsum(1) * live // ratio)[..., None], groups, -1)
        lists = torch.cat([near, torch.where(far < 0, -1, far + tokens)], -1)
        return {"cmp_kv": keys, "cmp_sparse_indices": lists[:, :, None], "cmp_mask_mode": 0}


def _enter(names: list[str], original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
    given = by_name(names, args, kwargs)
    masks, x = given["attention_mask"], given["hidden_states"]
    if not isinstance(window := masks["sliding_attention"], _Window):
        return original(layer, *args, **kwargs)
    call = _Call(given, window) if is_plain(layer, given) and in_16_bits(x) else None
    mask = window.mask() if call is None or window.is_step else x.new_empty(x.shape[0], 1, x.shape[1], 0)
    with during("attention", call):
        return original(layer, **given | {"attention_mask": masks | {"sliding_attention": mask}})


def _selection(original: Call, lists: Tensor, keys: int) -> Tensor:
    if attention() is None:
        return original(lists, keys)
    attention().lists = lists.int()
    return lists[..., :0].bool()


def _replacements(kind: Any) -> list[Replacement]:
    source = source_of(kind)
    masks = [(source, "create_sliding_window_causal_mask", _window), (source, "build_selection_mask", _selection)]
    return [*both_ways_in(kind, _enter), *masks]


WINDOW_ATTENTION = Part(
    "window_attention",
    lambda kind: uses(kind, "compressor sinks sliding_window kv_proj get_interface attention_dropout"),
    _replacements,
    needs=("create_sliding_window_causal_mask", "build_selection_mask", "ALL_ATTENTION_FUNCTIONS"),
)
