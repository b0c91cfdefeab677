"""How far a result is from the reference's, and where."""

import math

import torch

MOST_RUNS = 4  # of indices that a message lists for one dimension


def is_rounded(result: torch.Tensor) -> bool:
    """Unlike a count or an index, an int8 next to a tie may rightly go either way."""
    return result.is_floating_point() or result.dtype == torch.int8


def relative_error(actual: torch.Tensor, expected: torch.Tensor, scale: float = 1e-30) -> float:
    """Infinite if shapes, integers or infinities differ, or anything is NaN. The expected norm is at least `scale`."""
    if actual.shape != expected.shape:
        return math.inf
    if not is_rounded(actual):
        return 0.0 if bool((actual == expected).all()) else math.inf
    actual, expected = actual.detach().double(), expected.detach().double()
    agreed = expected.isinf() & (actual == expected)
    difference = (actual - expected).masked_fill_(agreed, 0).norm().item()
    if not math.isfinite(difference):
        return math.inf
    return difference and difference / max(expected.masked_fill(agreed, 0).norm().item(), scale)


def share_unequal(actual: torch.Tensor, expected: torch.Tensor) -> float:
    return (actual != expected).sum().item() / max(expected.numel(), 1) if actual.shape == expected.shape else math.inf


def _runs(marked: torch.Tensor) -> str:
    """The positions that are set in a vector, as in `0-3 7`."""
    if len(marked) > 1 and marked.all():
        return "all"
    edges = torch.nn.functional.pad(marked.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    runs = [str(first) if end == first + 1 else f"{first}-{end - 1}" for first, end in edges[:MOST_RUNS]]
    return " ".join(runs) + " ..." * (len(edges) > MOST_RUNS)


def where_wrong(actual: torch.Tensor, expected: torch.Tensor, allowed: float) -> str:
    """Of a result whose error is more than is allowed."""
    if actual.shape != expected.shape:
        return f"its shape is {list(actual.shape)} and should be {list(expected.shape)}"
    allowed, digits = (allowed, ".6g") if is_rounded(actual) else (0.0, ".0f")
    actual, expected = (torch.atleast_1d(each.detach().double()) for each in (actual, expected))
    distance = (actual - expected).abs().nan_to_num(math.inf, math.inf).masked_fill(actual == expected, 0)
    squares = expected.nan_to_num(0, 0, 0).square()
    # The squares of these bounds add up to that of the bound on the norm, so some element is past its own.
    wrong = distance > allowed * ((squares + squares.mean()) / 2).sqrt()
    *rows, columns = (_runs(wrong.movedim(dim, 0).reshape(size, -1).any(1)) for dim, size in enumerate(wrong.shape))
    place = f"in rows [{', '.join(rows)}] and columns [{columns}]" if rows else f"at [{columns}]"
    worst = tuple(int(each) for each in torch.unravel_index(distance.argmax(), distance.shape))
    return (
        f"{int(wrong.sum()):,} of {wrong.numel():,} elements are wrong, {place} of {list(wrong.shape)}; "
        f"the worst, {list(worst)}, is {actual[worst].item():{digits}} and should be {expected[worst].item():{digits}}"
    )
