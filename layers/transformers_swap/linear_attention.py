"""The delta rules and the convolution. They are functions of the source file, which is also where fla is plugged in."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ... import generated
from ...adapters.vendor import wants_gradient
from ..arguments import beside
from .parts import Call, Part, looked_up, source_of, uses
from .state import KEYWORD, Batch, count


def _gdn(*inputs: Tensor, normalise: bool, **options: Any) -> tuple[Tensor, Tensor | None]:
    count("gdn")
    return generated.chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=normalise, **options)


def _kda(*inputs: Tensor, normalise: bool, **options: Any) -> tuple[Tensor, Tensor | None]:
    count("kda")
    return generated.chunk_kda(*inputs, l2_norm=normalise, **options)[:2]


def _delta_rule(rule: Call, original: Call, *args: Any, **given: Any) -> tuple[Tensor, Tensor | None]:
    if args[0].shape[1] == 0:  # a cache that can be rolled back may take every token one at a time
        return original(*args, **given)
    batch = given.get(KEYWORD) or Batch(given.get("chunk_size", 64), given.get("cu_seqlens"))
    bounds, inputs, state = batch.read_bounds(), (*args, given["g"].float(), given["beta"]), given.get("initial_state")
    o, state = rule(
        *(each if bounds is None else each.flatten(0, 1)[None] for each in inputs),
        initial_state=None if state is None else state.float(),
        output_final_state=given.get("output_final_state", False),
        normalise=given.get("use_qk_l2norm_in_kernel", False),
        cu_seqlens=beside(bounds, args[0]),
        chunk_size=batch.chunk_size,
    )
    return o.view(args[2].shape), state


def _recur(name: str, rule: Call, original: Call, *args: Any, **given: Any) -> tuple[Tensor, Tensor | None]:
    """Only the chunked operators have a backward."""
    g, state = given["g"], given.get("initial_state")
    if wants_gradient(*args, g, given["beta"], state):
        return _delta_rule(rule, original, *args, **given)
    count(name)
    return generated.recurrent_delta_rule(  # type: ignore[no-any-return]
        *args,
        **{"g" if g.dim() == 3 else "gk": g},
        beta=given["beta"],
        initial_state=state,
        output_final_state=given.get("output_final_state", False),
        l2_norm=given.get("use_qk_l2norm_in_kernel", False),
    )


def _update(original: Call, x: Tensor, cache: Tensor, *parameters: Any, **given: Any) -> Tensor:
    """x is [batch, channels, 1]."""
    is_known = given.keys() == {"activation"} and given["activation"] in (None, "silu", "swish")
    if not (is_known and cache.is_contiguous()) or wants_gradient(x, cache, *parameters):
        return original(x, cache, *parameters, **given)  # type: ignore[no-any-return]
    count("convolution")
    return generated.conv_update(x.mT, cache, *parameters, silu=given["activation"] is not None).mT  # type: ignore[no-any-return]


def _convolve(original: Call, x: Tensor, *parameters: Any, **given: Any) -> Tensor:
    """x is [batch, channels, tokens], with the cached tokens in front."""
    bounds = given[KEYWORD].read_bounds() if KEYWORD in given else given.get("cu_seq_lens_q")
    options = {name: given[name] for name in ("activation", "dilation") if name in given}
    rows = x.mT if bounds is None else x.mT.flatten(0, 1)[None]
    if given.get("activation") in ("silu", "swish"):
        count("convolution")
        dilation = given.get("dilation", 1)
        y = generated.causal_short_conv(rows, *parameters, dilation=dilation, cu_seqlens=beside(bounds, x))
    else:
        spans = pairwise([0, rows.shape[1]] if bounds is None else bounds.tolist())
        y = torch.cat([original(rows[:, start:end].mT, *parameters, **options).mT for start, end in spans], 1)
    return y.reshape(x.mT.shape).mT


def _rule(name: str, function: str, recurrent: str, rule: Call) -> Part:
    return Part(
        name,
        lambda kind: uses(kind, f"{function} causal_conv1d_forward"),
        lambda kind: [
            (source_of(kind), function, partial(_delta_rule, rule)),
            (source_of(kind), recurrent, partial(_recur, name, rule)),
        ],
        needs=(function, recurrent, "causal_conv1d_update", "causal_conv1d_fn", "causal_conv1d_forward"),
    )


def _convolves(kind: Any) -> bool:
    return any(looked_up(kind, method) & {"causal_conv1d_forward", "causal_conv1d_fn"} for method in vars(kind))


GDN = _rule("gdn", "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule", _gdn)
KDA = _rule("kda", "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention", _kda)
CONVOLUTION = Part(
    "convolution",
    _convolves,
    lambda kind: [(source_of(kind), "causal_conv1d_fn", _convolve), (source_of(kind), "causal_conv1d_update", _update)],
)
