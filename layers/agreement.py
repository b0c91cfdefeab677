"""The ranks compare their calls before any data moves, so that a mistake on one raises on all, and leaves none waiting.

Every comparison is one message of the same size. So it meets whichever comparison the other ranks have come to, even
that of another function or of a backward.
"""

import json
from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import blake2b
from itertools import count
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .neighbours import Neighbours
from .peers import Peers

REFUSALS = (TypeError, ValueError, RuntimeError)
ACCOUNT_BYTES = 8192  # of what a rank says of its call, once the ranks have found that they differ
LONGEST_FACT = 200
_numbers = count()


@dataclass(frozen=True)
class Call:
    """A forward on which the ranks have agreed."""

    peers: Peers
    function: str
    number: int

    def agree_on_backward(self, stage: str = "") -> None:
        """Backwards in different orders would take each other's messages, which may well fit."""
        _compare(self.peers, {"the call": f"the backward of {self.function}{stage}, call {self.number}"})


def agree(peers: Peers, function: str, facts: Mapping[str, object], neighbours: Neighbours | None = None) -> Call:
    """Raises on every rank, unless all call this function with these facts, and the neighbours form one chain."""
    return Call(peers, function, _compare(peers, {"the call": function, **facts}, neighbours))


@contextmanager
def refusing_together(peers: Peers) -> Iterator[None]:
    """For the checks ahead of `agree`. If they raise, this rank goes to the comparison all the same, to say so."""
    try:
        yield
    except REFUSALS as error:
        _compare(peers, {}, refusal=error)
        raise


@torch.compiler.disable
def tell_mesh(device_mesh: DeviceMesh | None, tokens: object, refusal: Exception) -> None:
    """The same for a module that has raised on the way to its first context-parallel function."""
    if device_mesh is not None:
        _compare(Peers.of_group(device_mesh.get_group()).holding(tokens), {}, refusal=refusal)


def outlines(
    activations: Mapping[str, Any], parameters: Mapping[str, Any], bounds: list[int] | None, equal: bool = False
) -> dict[str, object]:
    """The facts of a call's tensors. Their tokens count only if the parts must be `equal`, or are packed."""
    facts: dict[str, object] = {"cu_seqlens": bounds}
    for name, tensor in {**activations, **parameters}.items():
        if tensor is None:
            continue
        sizes = list(map(str, tensor.shape)) if name in activations else [f"{tensor.numel()} values"]
        if name in activations:
            sizes[1] = f"{sizes[1]} tokens" if equal or bounds else "tokens"
        gradient = "with" if tensor.requires_grad and torch.is_grad_enabled() else "without"
        facts[name] = f"{tensor.dtype} [{', '.join(sizes)}] on {tensor.device.type} {gradient} a gradient"
    return facts


def _compare(
    peers: Peers, facts: Mapping[str, object], neighbours: Neighbours | None = None, refusal: Exception | None = None
) -> int:
    """Returns a number for the call that is the same on every rank. A rank with a refusal is left to raise that."""
    if peers.size == 1 or peers.capturing:
        return 0
    texts = {name: _text(value) for name, value in facts.items()}
    digest = blake2b(json.dumps(texts).encode(), digest_size=8).digest()
    links = (neighbours.position, neighbours.before, neighbours.after) if neighbours else (None,) * 3
    row = [*_words(digest), next(_numbers) % 2**31, dist.get_rank(), *(-1 if each is None else each for each in links)]
    rows = peers.share(row)
    if any(each[:2] != row[:2] for each in rows):
        account = {name: _shortened(text) for name, text in texts.items()} if refusal is None else str(refusal)[:500]
        said = peers.share(_words(_padded(account)))
        if refusal is None:
            raise ValueError(_difference({each[3]: _parsed(words) for each, words in zip(rows, said, strict=True)}))
    elif neighbours:
        _check_chain([each[3:] for each in rows])
    return rows[0][2]


def _text(fact: object) -> str:
    """1 and 1.0 are the same scale."""
    return repr(float(fact)).removesuffix(".0") if isinstance(fact, Real) and not isinstance(fact, bool) else str(fact)


def _words(data: bytes) -> list[int]:
    return array("i", data).tolist()


def _shortened(text: str) -> str:
    """Texts that differ still do."""
    mark = blake2b(text.encode(), digest_size=4).hexdigest()
    return text if len(text) <= LONGEST_FACT else f"{text[:LONGEST_FACT]}... (hash {mark})"


def _padded(account: dict[str, str] | str) -> bytes:
    while isinstance(account, dict) and len(json.dumps(account)) > ACCOUNT_BYTES:
        account.popitem()
    return json.dumps(account).encode().ljust(ACCOUNT_BYTES)


def _parsed(words: list[int]) -> Any:
    return json.loads(array("i", words).tobytes())


def _difference(accounts: dict[int, Any]) -> str:
    for rank, account in accounts.items():
        if isinstance(account, str):
            return f"{account} (on rank {rank})"
    (first, ours), *others = accounts.items()
    for rank, theirs in others:
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                found = f"{ours.get(name)} on rank {first}, but {theirs.get(name)} on rank {rank}"
                return f"{name}: is {found}, and must be the same on every rank"
    return "the call: must have the same arguments on every rank"


def _check_chain(places: Sequence[Sequence[int]]) -> None:
    """Each place is a global rank, its position, and the ranks before and after it."""
    places = sorted(places, key=lambda place: place[1])
    if [place[1] for place in places] != list(range(len(places))):
        found = {rank: position for rank, position, *_ in places}
        raise ValueError(f"cp_rank: must differ from rank to rank, and by global rank it is {found}")
    order = [-1, *(place[0] for place in places), -1]
    for rank, position, before, after in places:
        for name, given, right in (("prev_rank", before, order[position]), ("next_rank", after, order[position + 2])):
            if given != right:
                raise ValueError(f"{name}: is {given} on rank {rank}, but by cp_rank it is {right}")
