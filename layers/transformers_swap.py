"""Puts the generated Gated DeltaNet and ShortConv into the Qwen3-Next and Qwen3.5 models of `transformers`.

Their layers call two functions of their source file, which is also where transformers plugs in fla. Replacing those
leaves parameters, masks and the cache to transformers. What the two need to know of a batch reaches them in a keyword,
which the model hands down to its layers, and which a checkpoint keeps for its rerun.
"""

import inspect
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch

from ..generated import causal_short_conv, chunk_gated_delta_rule
from ..generated.arguments import choice
from .arguments import beside
from .checkpoints import guard_reruns
from .packed_batches import packed_bounds, positions_within
from .patches import Patch

# Each class of linear attention, with those of the block and the model around it.
FAMILIES = {
    "Qwen3NextGatedDeltaNet": ("Qwen3NextDecoderLayer", "Qwen3NextModel"),
    "Qwen3_5GatedDeltaNet": ("Qwen3_5DecoderLayer", "Qwen3_5TextModel"),
    "Qwen3_5MoeGatedDeltaNet": ("Qwen3_5MoeDecoderLayer", "Qwen3_5MoeTextModel"),
}
# Releases without the last of these may bind the functions to each layer, where a swap would not reach them.
FUNCTIONS = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn", "create_causal_mask", "causal_conv1d_forward")
TESTED_VERSION = "5.27"
KEYWORD = "cubeloom_batch"


def use_in_transformers(model: torch.nn.Module, *, chunk_size: int = 64) -> ExitStack:
    """Make the model's linear attention run on the generated kernels, and that of every other model of its class.

    The result undoes this when it is closed, or at the end of a `with` block, unless another swap is still open.
    """
    choice("chunk_size", chunk_size, (16, 32, 64))
    undo = ExitStack()
    for family in _families(model):
        undo.enter_context(family.open(chunk_size))
    return undo


def _families(model: torch.nn.Module) -> list["_Family"]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: expected an nn.Module, got {type(model).__name__}")
    kinds = {kind for module in model.modules() for kind in type(module).__mro__ if kind.__name__ in FAMILIES}
    if not kinds:
        raise ValueError(f"model: {type(model).__name__} has no layer of the classes {', '.join(FAMILIES)}")
    for kind in kinds:
        for name in (*FUNCTIONS, *FAMILIES[kind.__name__]):
            if not hasattr(sys.modules[kind.__module__], name):
                raise RuntimeError(f"model: {kind.__module__} has no {name}; use transformers {TESTED_VERSION}")
    return [_family(kind) for kind in kinds]


class _Batch:
    """One forward's settings. It is no dataclass or tuple, since wrappers of modules would copy those."""

    def __init__(self, chunk_size: int, bounds: torch.Tensor | None) -> None:
        self.chunk_size, self.bounds = chunk_size, bounds
        self.reads = 0

    def read_bounds(self) -> torch.Tensor | None:
        if not torch.compiler.is_compiling():
            self.reads += 1
        return self.bounds


class _Family:
    """The patches of one source file. They are on classes, so copies and pickles of a model carry nothing of them."""

    def __init__(self, layer: Any) -> None:
        self.source: ModuleType = sys.modules[layer.__module__]
        block, model = (getattr(self.source, name) for name in FAMILIES[layer.__name__])
        names = {kind: list(inspect.signature(kind.forward).parameters)[1:] for kind in (model, block, layer)}
        # Both ways in are patched: accelerate gives a module a `forward` of its own, and PEFT calls `forward` directly.
        self.swap = Patch(
            [
                (model, "__call__", partial(self._enter_model, names[model])),
                (model, "forward", partial(self._enter_model, names[model])),
                (block, "__call__", partial(self._enter_layer, names[block])),
                (layer, "forward", partial(self._enter_layer, names[layer])),
                (self.source, "torch_chunk_gated_delta_rule", self._delta_rule),
                (self.source, "causal_conv1d_fn", self._convolve),
            ]
        )
        self.reruns = Patch([(layer, "__call__", partial(self._call_layer, names[layer]))])

    @property
    def chunk_size(self) -> int:
        return list(self.swap.holders.values())[-1]

    def open(self, chunk_size: int) -> ExitStack:
        undo = ExitStack()
        undo.callback(self.reruns.hold())
        undo.callback(self.swap.hold(chunk_size))
        return undo

    def _begin(self, bounds: torch.Tensor | None) -> _Batch:
        batch = _Batch(self.chunk_size, bounds)
        if bounds is not None:
            self._guard_packed(batch)
        elif not torch.compiler.is_compiling():  # a compiled graph has its reruns inside it
            weakref.finalize(batch, self.reruns.hold())
        return batch

    @torch.compiler.disable
    def _guard_packed(self, batch: _Batch) -> None:
        """Only a packed batch would be wrong if it ran again on transformers' own functions."""
        weakref.finalize(batch, self.reruns.hold())
        guard_reruns(partial(self.open, batch.chunk_size))

    def _call_layer(self, names: list[str], original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A checkpoint may run a layer again after the swap is closed, and must get what it got the first time."""
        if self.swap.holders:
            return self._enter_layer(names, original, *args, **kwargs)
        if KEYWORD not in kwargs:
            return original(*args, **kwargs)
        with self.open(kwargs[KEYWORD].chunk_size):
            return original(*args, **kwargs)

    def _enter_layer(
        self, names: list[str], original: Callable[..., Any], layer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Other code than the model's may call a layer, and then its own arguments mark the sequences."""
        if getattr(layer, "block_type", "linear_attention") != "linear_attention":
            return original(layer, *args, **kwargs)
        if KEYWORD not in kwargs:
            given = dict(zip(names, args, strict=False)) | kwargs
            kwargs[KEYWORD] = self._begin(packed_bounds(given, *given["hidden_states"].shape[:2]))
        batch = kwargs[KEYWORD]
        if batch.bounds is None or torch.compiler.is_compiling():
            return original(layer, *args, **kwargs)
        reads, result = batch.reads, original(layer, *args, **kwargs)
        if batch.reads < reads + 2:
            raise RuntimeError(
                f"model: {type(layer).__name__} has a convolution or delta rule of its own, as after `kernelize`, so "
                "the swap cannot keep packed sequences apart"
            )
        return result

    def _enter_model(
        self, names: list[str], original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = dict(zip(names, args, strict=False)) | kwargs
        inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        if KEYWORD in kwargs or inputs is None:
            return original(model, *args, **kwargs)
        bounds = packed_bounds(given, *inputs.shape[:2])
        if bounds is not None:
            args, kwargs = (), given | self._attend_apart(model, given, inputs, bounds)
        return original(model, *args, **kwargs, **{KEYWORD: self._begin(bounds)})

    @torch.compiler.disable
    def _attend_apart(
        self, model: Any, given: dict[str, Any], inputs: torch.Tensor, bounds: torch.Tensor
    ) -> dict[str, Any]:
        """The arguments with which full attention keeps the sequences apart.

        By itself it heeds only position_ids, and those only where there is neither a mask nor a cache.
        """
        positions = positions_within(bounds).view(inputs.shape[:2]).to(inputs.device)
        mask = given.get("attention_mask")
        mask = mask.get("full_attention") if isinstance(mask, dict) else mask
        if not isinstance(mask, torch.Tensor) or mask.dim() != 4:
            if mask is not None and len(mask.shape) == 4:
                raise ValueError("attention_mask: a packed batch takes no block mask; leave it out, and one is made")
            dtype = inputs.dtype if inputs.is_floating_point() else model.dtype
            like = inputs.new_empty((*positions.shape, 0), dtype=dtype)
            mask = self.source.create_causal_mask(model.config, like, None, None, positions)
            if mask is None and "flash" not in (kind := model.config._attn_implementation):
                raise ValueError(
                    f"attn_implementation: {kind!r} takes no mask, so it cannot keep packed sequences apart"
                )
        return {
            "attention_mask": {"full_attention": mask, "linear_attention": None},
            "position_ids": positions if given.get("position_ids") is None else given["position_ids"],
            "use_cache": False,
            **dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), bounds.to(inputs.device)),
            **dict.fromkeys(("max_length_q", "max_length_k"), int(bounds.diff().max())),
        }

    def _delta_rule(
        self, original: Callable[..., Any], *args: Any, **given: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        if args[0].shape[1] == 0:  # a cache that can be rolled back may take every token one at a time
            return original(*args, **given)
        batch, state = (
            given.get(KEYWORD) or _Batch(self.chunk_size, given.get("cu_seqlens")),
            given.get("initial_state"),
        )
        bounds, inputs = batch.read_bounds(), (*args, given["g"].float(), given["beta"])
        o, state = chunk_gated_delta_rule(
            *(each if bounds is None else each.flatten(0, 1)[None] for each in inputs),
            initial_state=None if state is None else state.float(),
            output_final_state=given.get("output_final_state", False),
            use_qk_l2norm_in_kernel=given.get("use_qk_l2norm_in_kernel", False),
            cu_seqlens=beside(bounds, args[0]),
            chunk_size=batch.chunk_size,
        )
        return o.view(args[2].shape), state

    def _convolve(self, original: Callable[..., Any], x: torch.Tensor, *parameters: Any, **given: Any) -> torch.Tensor:
        """x is [batch, channels, tokens], with the cached tokens in front."""
        bounds = given[KEYWORD].read_bounds() if KEYWORD in given else given.get("cu_seq_lens_q")
        options = {name: given[name] for name in ("activation", "dilation") if name in given}
        rows = x.mT if bounds is None else x.mT.flatten(0, 1)[None]
        if given.get("activation") in ("silu", "swish"):
            y = causal_short_conv(rows, *parameters, dilation=given.get("dilation", 1), cu_seqlens=beside(bounds, x))
        else:
            spans = pairwise([0, rows.shape[1]] if bounds is None else bounds.tolist())
            y = torch.cat([original(rows[:, start:end].mT, *parameters, **options).mT for start, end in spans], 1)
        return y.reshape(x.mT.shape).mT


_family = cache(_Family)
