"""The lightning indexer. Its forward projects queries, keys and weights as ever, but forms no scores from them.

The keys last pass through the cache. So a stand-in for that hands back a note in their place, which gathers the other
operands on its way to the function that selects.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ... import generated
from ...generated.conversions import autocast
from ..arguments import beside
from ..patches import Replacement
from .parts import Call, Part, both_ways_in, by_name, looked_up, source_of, unforeseen, uses
from .state import KEYWORD, count, in_16_bits

# The two spellings of the sum over heads of weight * relu(query . key).
_FORMULAS = (["matmul", "relu", "matmul", "squeeze"], ["matmul", "relu", "multiply", "sum"])


class _Scores:
    """`counts` is transformers' mask: before the first token and after each, how many places of keys are taken."""

    def __init__(self, keys: Tensor, counts: Tensor, ratio: int, bounds: Tensor | None) -> None:
        self.keys, self.counts, self.ratio, self.bounds = keys, counts, ratio, bounds
        self.steps: list[str] = []
        self.operands: list[Tensor] = []
        # With no columns, the causal mask that transformers builds for the scores is empty.
        self.shape, self.device = (*counts[:, 1:].shape, 0), keys.device

    def _step(self, name: str, *operands: Tensor) -> "_Scores":
        self.steps.append(name)
        self.operands.extend(operands)
        return self

    def _unchanged(self, *args: Any) -> "_Scores":
        return self

    transpose = float = unsqueeze = masked_fill = _unchanged

    def squeeze(self, dim: int) -> "_Scores":
        return self._step("squeeze")

    def sum(self, dim: int) -> "_Scores":
        return self._step("sum")

    def __mul__(self, factor: Any) -> "_Scores":
        if isinstance(factor, Tensor):
            return self._step("multiply", factor)
        return self if factor > 0 else self._step("negate")  # a scale changes no order

    @classmethod
    def __torch_function__(cls, function: Call, types: Any, args: Any = (), kwargs: Any = None) -> "_Scores":
        if function is torch.matmul and isinstance(args[1], cls):
            return args[1]._step("matmul", args[0])
        if function is F.relu:
            return args[0]._step("relu")
        if function.__name__ == "mul":  # `*`, as torch.compile sees it
            scores, factor = args if isinstance(args[0], cls) else args[::-1]
            return scores.__mul__(factor)
        raise unforeseen(f"an indexer passes its scores to {function.__name__}")

    def best(self, budget: int) -> Tensor:
        if self.steps not in _FORMULAS:
            raise unforeseen(f"an indexer forms its scores by {', '.join(self.steps)}")
        count("indexer")
        keys, (query, weights), live = autocast(self.keys), self.operands, self.counts.diff() > 0
        given = query.to(keys.dtype), keys, weights.flatten(2), budget
        lists = self._of_one_token(*given) if live.shape[1] == 1 else self._of_prompt(*given, live)
        return torch.where(live[..., None], lists, -1)[..., : keys.shape[1]].long()

    def _of_one_token(self, query: Tensor, keys: Tensor, weights: Tensor, budget: int) -> Tensor:
        """The places of a row's keys that are not yet taken count as a sequence with no query."""
        rows, room = keys.shape[:2]
        halves = torch.arange(2 * rows + 1, device=self.device)
        taken = F.pad((self.counts[:, 1:] // self.ratio).clamp(max=room), (1, 0)).flatten()
        bounds = {"cu_seq_lens_q": (halves + 1) // 2, "cu_seq_lens_k": halves // 2 * room + F.pad(taken, (0, 1))}
        packed = query[:, 0], keys.flatten(0, 1)[:, None], weights[:, 0]
        return generated.npu_lightning_indexer(*packed, budget, layout="TND", **bounds)[0]  # type: ignore[no-any-return]

    def _of_prompt(self, query: Tensor, keys: Tensor, weights: Tensor, budget: int, live: Tensor) -> Tensor:
        """The keys have no padding between them, and packed sequences start at whole groups. The queries move there."""
        rows, room, places = keys.shape[0], keys.shape[1] * self.ratio, (self.counts[:, 1:] - 1).clamp(min=0)
        tokens = torch.arange(live.shape[1], device=self.device).expand(rows, -1)
        owners = tokens.new_zeros(rows, room + 1).scatter(1, torch.where(live, places, room), tokens)[:, :room]
        row = torch.arange(rows, device=self.device)[:, None]
        inputs = query[row, owners], keys[:, :, None], weights[row, owners]
        options: dict[str, Any] = {"sparse_mode": 3, "cmp_ratio": self.ratio}
        if self.bounds is None:
            lists = generated.npu_lightning_indexer(*inputs, budget, **options)[0][row, places, 0]
        else:
            starts = F.pad(places[0, beside(self.bounds[:-1], keys)], (0, 1), value=room)
            options |= {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts // self.ratio, "layout": "TND"}
            lists = generated.npu_lightning_indexer(*(each[0] for each in inputs), budget, **options)[0][places, 0]
            first = starts[torch.bucketize(places, starts, right=True) - 1, None] // self.ratio
            lists = torch.where(lists < 0, -1, lists + first)
        return lists  # type: ignore[no-any-return]


class _Cache:
    def __init__(self, cache: Any, bounds: Tensor | None) -> None:
        self.cache, self.bounds = cache, bounds

    def get_compression_tail(self, *args: Any, **kwargs: Any) -> Tensor | None:
        return None if self.cache is None else self.cache.get_compression_tail(*args, **kwargs)

    def update_compressed_states(self, keys: Tensor, layer: int, counts: Tensor, tokens: int, **options: Any) -> Any:
        if self.cache is not None:
            keys = self.cache.update_compressed_states(keys, layer, counts, tokens, **options)
        if not in_16_bits(keys):
            return keys
        return _Scores(keys, torch.atleast_2d(counts)[:, -tokens - 1 :], options.get("group_size", 1), self.bounds)


def _enter(names: list[str], original: Call, indexer: Any, *args: Any, **kwargs: Any) -> Tensor:
    given = by_name(names, args, kwargs)
    counts, bounds = given["attention_mask"], given[KEYWORD].bounds if KEYWORD in given else None
    tokens = given["hidden_states"].shape[1]
    is_taken = bounds is not None if counts.dim() == 1 else tokens in (1, counts.shape[1] - 1)
    if not is_taken or isinstance(given.get("cache"), _Cache) or "past_key_values" in given:
        return original(indexer, *args, **kwargs)
    return original(indexer, **given | {"cache": _Cache(given.get("cache"), bounds if counts.dim() == 1 else None)})


def _select(original: Call, scores: Any, budget: int, *args: Any, **kwargs: Any) -> Tensor:
    return scores.best(budget) if isinstance(scores, _Scores) else original(scores, budget, *args, **kwargs)


def _fits(kind: Any) -> bool:
    names = looked_up(kind)
    selectors = names & {"select_indexer_tokens", "select_compression_indices"}
    return (
        "update_compressed_states" in names
        and ("scorer" in names or names >= {"weights_proj", "matmul", "relu", "squeeze"})
        and any(uses(source_of(kind), "select_topk_indices masked_fill diff", each) for each in selectors)
    )


def _replacements(kind: Any) -> list[Replacement]:
    return [*both_ways_in(kind, _enter), (source_of(kind), "select_topk_indices", _select)]


INDEXER = Part("indexer", _fits, _replacements)
