"""Finds the sequences of a packed batch in the arguments of a model of `transformers`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.nn import functional as F

from .module_checks import check_shape
from .shards import rising_bounds

MARKS = ("cu_seq_lens_q", "seq_idx", "position_ids")


def packed_bounds(given: Mapping[str, Any], batch: int, tokens: int) -> torch.Tensor | None:
    """The bounds in the flattened batch, on the CPU, or None if each row is one sequence. Padding gets bounds too."""
    padding, full = _masks(given.get("attention_mask"))
    prepared = full is not None and len(full.shape) == 4
    if tokens < 2 or not (prepared or any(given.get(name) is not None for name in MARKS)):
        return None
    return _read(given, padding, full if prepared else None, batch, tokens)


def _masks(mask: Any) -> tuple[Any, Any]:
    """What may tell the padding, and what may be a mask of queries and keys."""
    if not isinstance(mask, dict):
        return mask, mask
    counts = mask.get("indexed_attention", mask.get("compression"))  # of the tokens so far that are not padding
    if counts is not None and counts.dim() == 2:
        return counts.diff() > 0, None
    return mask.get("linear_attention"), mask.get("full_attention", mask.get("sliding_attention"))


def cache_in(given: Mapping[str, Any]) -> Any:
    caches = [given[name] for name in ("cache", "past_key_values", "cache_params") if given.get(name) is not None]
    return caches[0] if caches else None


def positions_within(bounds: torch.Tensor) -> torch.Tensor:
    """Each token's position in its sequence."""
    return torch.arange(int(bounds[-1])) - bounds[:-1].repeat_interleave(bounds.diff())


@torch.compiler.disable
def _read(given: Mapping[str, Any], padding: Any, prepared: Any, batch: int, tokens: int) -> torch.Tensor | None:
    cache = cache_in(given)
    live, marks = torch.ones(batch, tokens, dtype=torch.bool), {}
    if isinstance(prepared, torch.Tensor):
        live, marks["attention_mask"] = _seen(prepared, 0 if cache is None else int(cache.get_seq_length()), batch)
    if isinstance(padding, torch.Tensor) and padding.dim() == 2:
        live = padding[:, -tokens:].bool().cpu().expand(batch, -1)
    # For each token, the last one before it that is not padding, or -1.
    before = F.pad(torch.where(live, torch.arange(tokens), -1).cummax(1).values[:, :-1], (1, 0), value=-1)
    later = live & (before >= 0)
    marks |= dict(_starts(given, before.clamp(min=0)))
    marks = {name: starts & later for name, starts in marks.items() if (starts & later).any()}
    if not marks:
        return None

    (name, starts), *others = marks.items()
    for other, its in others:
        if not torch.equal(its, starts):
            raise ValueError(f"{other}: starts the packed sequences at other tokens than {name} does")
    if cache is not None or given.get("use_cache"):
        argument = "use_cache" if cache is None else "cache"
        raise ValueError(f"{argument}: a cache holds one sequence for each row, but {name} packs several into one")
    if isinstance(prepared, torch.Tensor) and "attention_mask" not in marks:
        raise ValueError(f"attention_mask: lets the sequences that {name} marks see each other; leave it out")
    edges = F.pad(live[:, 1:] != live[:, :-1], (1, 0), value=True)
    if (edges & later & ~starts).any():
        raise ValueError("attention_mask: has padding inside a packed sequence; it may only lie between them")
    return F.pad((starts | edges).flatten().nonzero()[:, 0], (0, 1), value=batch * tokens).int()


def _seen(mask: torch.Tensor, past: int, batch: int) -> tuple[torch.Tensor, torch.Tensor]:
    """From [batch, heads, queries, keys]: the tokens that see themselves, and those that see none before them."""
    visible = mask[:, 0] > torch.finfo(mask.dtype).min / 2 if mask.is_floating_point() else mask[:, 0].bool()
    past = min(past, visible.shape[2] - visible.shape[1])
    live, first = visible.diagonal(past, 1, 2), ~visible.tril(past - 1).any(2)
    return live.cpu().expand(batch, -1), first.cpu().expand(batch, -1)


def _starts(given: Mapping[str, Any], before: torch.Tensor) -> Iterator[tuple[str, torch.Tensor]]:
    """For each mark that is given, the tokens that are in another sequence than the token `before` them."""
    batch, tokens = before.shape
    if (bounds := given.get("cu_seq_lens_q")) is not None:
        ends = torch.tensor(rising_bounds("cu_seq_lens_q", bounds, batch * tokens, "the tokens of the batch"))
        index = torch.bucketize(torch.arange(batch * tokens), ends, right=True).view(batch, tokens)
        yield "cu_seq_lens_q", index != index.gather(1, before)
    if (seq_idx := given.get("seq_idx")) is not None:
        check_shape("seq_idx", seq_idx, (batch, tokens), (1, tokens))
        index = seq_idx.cpu().expand(batch, -1)
        yield "seq_idx", index != index.gather(1, before)
    if (positions := given.get("position_ids")) is not None:
        check_shape(
            "position_ids", positions, *(lead + (rows, tokens) for lead in ((), ("axes",)) for rows in {batch, 1})
        )
        # Of four axes the first is the text's. Of an image's three, at least one rises from each token to the next.
        axes = positions[None] if positions.dim() == 2 else positions[:1] if len(positions) == 4 else positions
        axes = axes.cpu().expand(-1, batch, -1)
        yield "position_ids", (axes <= axes.gather(2, before.expand_as(axes))).all(0)
