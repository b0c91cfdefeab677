"""What both kinds of sparse attention share: when a call can be taken, and the way into transformers' dispatch."""

from functools import cache
from typing import Any

from ..patches import Patch
from .parts import Call, unforeseen
from .state import attention


def is_plain(layer: Any, given: dict[str, Any]) -> bool:
    """The kernels drop nothing and keep no weights. An implementation that the user has plugged in stays."""
    return (
        not (layer.training and layer.attention_dropout)
        and not given.get("output_attentions", getattr(layer.config, "output_attentions", False))
        and layer.config._attn_implementation in ("eager", "sdpa")
    )


def refuse_others(options: dict[str, Any], given: dict[str, Any]) -> None:
    """Keywords that only pass through the layer mean nothing to eager attention. One that it adds itself might."""
    if others := [name for name, value in options.items() if value is not None and name not in given]:
        raise unforeseen(f"an attention layer sets {', '.join(others)}")


def _implementation(original: Call, *args: Any, **kwargs: Any) -> Call:
    return original(*args, **kwargs) if attention() is None else attention().attend


@cache
def dispatch(registry: Any) -> Patch:
    """All source files share one registry, and so one patch."""
    return Patch([(registry, "get_interface", _implementation)])
