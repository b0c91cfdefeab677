"""The patches of one source file, and the way of a batch from its model through its blocks to its layers."""

import weakref
from contextlib import ExitStack
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch

from ..checkpoints import guard_reruns
from ..packed_batches import packed_bounds
from ..patches import Patch, Replacement
from .attention_calls import dispatch
from .compressor import COMPRESSOR
from .latent_attention import LATENT_ATTENTION
from .linear_attention import CONVOLUTION, GDN, KDA
from .packed_masks import DENSE, INDEXED, apart
from .parts import Call, Part, both_ways_in, by_name, looked_up, parameters_of
from .pointwise import GATED_NORM, ROPE, SWIGLU
from .selection import INDEXER
from .state import KEYWORD, Batch
from .streams import MHC_HEAD, MHC_POST, MHC_PRE, writing_back
from .window_attention import WINDOW_ATTENTION

LINEAR, SPARSE = (GDN, KDA), (LATENT_ATTENTION, WINDOW_ATTENTION)
PARTS = (*LINEAR, CONVOLUTION, GATED_NORM, *SPARSE, INDEXER, COMPRESSOR, ROPE, MHC_PRE, MHC_POST, MHC_HEAD, SWIGLU)


class Family:
    """The patches are on classes, so copies and pickles of a model carry nothing of them."""

    def __init__(self, source: ModuleType) -> None:
        self.source = source
        own = [each for each in vars(source).values() if isinstance(each, type) and each.__module__ == source.__name__]
        self.kinds = {part.name: tuple(filter(part.fits, own)) for part in PARTS}
        self.linear, sparse = self._having(*LINEAR), self._having(*SPARSE)
        blocks = [kind for kind in own if looked_up(kind) & {"self_attn", "linear_attn"}]
        blocks = [kind for kind in blocks if "cache" in parameters_of(kind)]  # and so none of an encoder

        found = [each for part in PARTS for kind in self._having(part) for each in part.replacements(kind)]
        replacements: list[Replacement] = list({each[:2]: each for each in found}.values())
        for kind in own:
            if "layers" in looked_up(kind) and (makers := looked_up(kind) & {*DENSE, INDEXED}):
                replacements += both_ways_in(kind, partial(self._enter_model, makers))
        for kind in self.linear:
            replacements += both_ways_in(kind, self._enter_linear)
        # A block whose `forward` is replaced no longer checkpoints itself.
        replacements += [(kind, "__call__", partial(self._enter_block, parameters_of(kind))) for kind in blocks]
        self.swap = Patch(replacements)
        self.reruns = Patch([(kind, "__call__", self._call_again) for kind in (*blocks, *self.linear, *sparse)])
        self.shared = [dispatch(source.ALL_ATTENTION_FUNCTIONS.__class__)] if sparse else []

    def _having(self, *parts: Part) -> tuple[type, ...]:
        return tuple(kind for part in parts for kind in self.kinds[part.name])

    def parts_of(self, module: torch.nn.Module) -> list[str]:
        return [name for name, kinds in self.kinds.items() if isinstance(module, kinds)]

    def open(self, chunk_size: int) -> ExitStack:
        """The latest that is open sets the chunk size."""
        undo = ExitStack()
        for patch in (*self.shared, self.reruns, self.swap):
            undo.callback(patch.hold(chunk_size))
        return undo

    def _begin(self, bounds: torch.Tensor | None) -> Batch:
        batch = Batch(list(self.swap.holders.values())[-1], bounds)
        if bounds is not None:
            self._guard_packed(batch)
        elif not torch.compiler.is_compiling():  # a compiled graph has its reruns inside it
            weakref.finalize(batch, self.reruns.hold())
        return batch

    @torch.compiler.disable
    def _guard_packed(self, batch: Batch) -> None:
        """Only a packed batch would be wrong if it ran again on transformers' own functions."""
        weakref.finalize(batch, self.reruns.hold())
        guard_reruns(partial(self.open, batch.chunk_size))

    def _call_again(self, original: Call, module: Any, *args: Any, **kwargs: Any) -> Any:
        """A checkpoint may run a module again after the swap is closed, and must get what it got the first time."""
        if self.swap.holders or KEYWORD not in kwargs:
            return original(module, *args, **kwargs)
        with self.open(kwargs[KEYWORD].chunk_size):
            return module(*args, **kwargs)

    def _enter_model(
        self, makers: set[str], names: list[str], original: Call, model: Any, *args: Any, **kwargs: Any
    ) -> Any:
        given = by_name(names, args, kwargs)
        inputs = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
        if KEYWORD in kwargs or inputs is None:
            return original(model, *args, **kwargs)
        bounds = packed_bounds(given, *inputs.shape[:2])
        if bounds is None:
            if INDEXED in makers:  # it would make a packed batch's mask for whole rows, and forget their padding
                kwargs.pop("cu_seq_lens_q", None)
        elif self._having(WINDOW_ATTENTION):
            raise ValueError("input_ids: packs several sequences into a row, whose compressed keys would mix them")
        else:
            args, kwargs = (), given | apart(self.source, makers, model, given, inputs, bounds)
        return original(model, *args, **kwargs, **{KEYWORD: self._begin(bounds)})

    def _own_batch(self, given: dict[str, Any]) -> Batch:
        """Other code than the model's may call a block or a layer, and then its own arguments mark the sequences."""
        return self._begin(packed_bounds(given, *given["hidden_states"].shape[:2]))

    def _enter_block(self, names: list[str], original: Call, block: Any, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD not in kwargs:
            given = by_name(names, args, kwargs)
            if "conv_mask" in names:
                given["attention_mask"] = given.get("conv_mask")
            is_linear = any(isinstance(each, self.linear) for each in block.modules())
            kwargs[KEYWORD] = self._own_batch(given) if is_linear else self._begin(None)
        if torch.compiler.is_compiling():
            return original(block, *args, **kwargs)
        with self._within(block) as undo:
            # transformers' checkpoint reruns the bare `forward`, which comes by none of the patches.
            if checkpoint := vars(block).get("_gradient_checkpointing_func"):
                undo.callback(vars(block).update, _gradient_checkpointing_func=checkpoint)
                run = partial(self._run_block, block, kwargs[KEYWORD])
                block._gradient_checkpointing_func = lambda forward, *inputs: checkpoint(partial(run, forward), *inputs)
            return original(block, *args, **kwargs)

    def _within(self, block: Any) -> ExitStack:
        return writing_back(block) if isinstance(block, self.kinds[MHC_POST.name]) else ExitStack()

    def _run_block(self, block: Any, batch: Batch, forward: Call, *inputs: Any) -> Any:
        with self.open(batch.chunk_size), self._within(block):
            return forward(*inputs)

    def _enter_linear(self, names: list[str], original: Call, layer: Any, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD not in kwargs:
            kwargs[KEYWORD] = self._own_batch(by_name(names, args, kwargs))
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


family_of = cache(Family)
