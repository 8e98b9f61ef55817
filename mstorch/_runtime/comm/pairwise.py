"""Collectives built from direct messages between ranks."""

import pickle
import zlib
from abc import abstractmethod
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import cast

import torch
from torch import Tensor

from ..base import Function, accumulator, no_dispatch, user_line
from .agreement import other_claims
from .cause import side_cause
from .transport import SIDE, Group, Pieces, Request, T, Transport, Wait

Messages = list[tuple[int, Tensor]]

# An object that fits in this many bytes takes one round of messages.
_ENVELOPE = 512

_COMBINE = {"sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum}
_COMBINE["fmax"] = torch.maximum  # It may drop NaN, and need not.


def combined(terms: Pieces, op: str, out: Tensor) -> Tensor:
    """The terms' reduction, in their order and rounded once. `out` may be one of them."""
    combine, wide = cast(Function, _COMBINE[op]), accumulator(out.dtype)
    if len(terms) == 2:
        return combine(*terms, out=out)
    direct = wide == out.dtype and all(term.data_ptr() != out.data_ptr() for term in terms[2:])
    total = combine(terms[0].to(wide), terms[1], out=out if direct else None)
    for term in terms[2:-1]:
        combine(total, term, out=total)
    return combine(total, terms[-1], out=out)


@lru_cache(4096)
def _hashed(kind: str, channel: int, dtype: torch.dtype, count: int) -> int:
    return zlib.crc32(f"{kind} {channel} {dtype} {count}".encode())


@dataclass(slots=True)
class Subject:
    """What the messages of one collective are about."""

    kind: str
    channel: int
    place: int = 0

    def stamp(self, dtype: torch.dtype, count: int) -> int:
        """A number that a message's sender and receiver share only if they mean the same."""
        return (_hashed(self.kind, self.channel, dtype, count) + self.place) % (2**31 - 1)


class PairwiseTransport(Transport):
    """On CPUs these beat gloo's own collectives, which pass through a worker thread, and they
    need no subgroups. Each element is summed once, in rank order, so all copies get the same bits.
    """

    @abstractmethod
    def _post(self, subject: Subject, sends: Messages, receives: Messages) -> Wait[None]:
        """Start sending and receiving contiguous, non-empty tensors."""

    def start(self, request: Request) -> Wait[Tensor]:
        kind, group, sends, receives, channel, _, _, place, _ = request
        if kind == "all_reduce" and len(group) > 2:
            return self._all_reduce_in_shares(request)
        if not receives:  # Between two ranks, an all-reduce sends the same bytes in one round.
            in_place = kind == "all_reduce" and request.scratch and len(group) > 1
            in_place = in_place and sends[0].is_contiguous() and not sends[0].requires_grad
            return self._reduce(request, sends, sends[0] if in_place else None)
        arrived = self._swap(Subject(kind, channel, place), sends, receives, group)
        own = group.index(self.rank)
        receives[own].copy_(sends[own])
        return lambda: arrived() or receives[own]

    def _swap(self, subject: Subject, sends: Pieces, receives: Pieces, group: Group) -> Wait[None]:
        packed: dict[int, Tensor] = {}
        outgoing, incoming, late = [], [], []
        for peer, piece, place in zip(group, sends, receives):
            if peer != self.rank and piece.numel():
                if id(piece) not in packed:
                    packed[id(piece)] = piece.contiguous()
                outgoing.append((peer, packed[id(piece)]))
            if peer != self.rank and place.numel():
                buffer = place if place.is_contiguous() else place.new_empty(place.shape)
                incoming.append((peer, buffer))
                if buffer is not place:
                    late.append((place, buffer))
        arrived = self._post(subject, outgoing, incoming)

        def wait() -> None:
            arrived()
            for place, buffer in late:
                place.copy_(buffer)

        return wait

    def _reduce(self, request: Request, pieces: Pieces, out: Tensor | None = None) -> Wait[Tensor]:
        """Send each member its piece, and combine those for this rank, in `out` if it is given."""
        kind, group, _, _, channel, op, _, place, _ = request
        own = pieces[group.index(self.rank)]
        terms = [own if peer == self.rank else own.new_empty(own.shape) for peer in group]
        arrived = self._swap(Subject(f"{kind} {op}", channel, place), pieces, terms, group)
        out = next((term for term in terms if term is not own), None) if out is None else out
        return lambda: arrived() or (own.clone() if out is None else combined(terms, op, out))

    def _all_reduce_in_shares(self, request: Request) -> Wait[Tensor]:
        """Each member sums one share, and then sends it to the others."""
        group, x = request.group, request.sends[0].detach().contiguous()
        result = x if request.scratch else torch.empty_like(x)
        edges = [x.numel() * i // len(group) for i in range(1, len(group))]
        places = result.view(-1).tensor_split(edges)
        share = places[group.index(self.rank)]
        summed = self._reduce(request, x.view(-1).tensor_split(edges), share)

        def wait() -> Tensor:
            summed()
            subject = Subject("all_reduce", request.channel, request.place)
            self._swap(subject, [share] * len(group), places, group)()
            return result

        return wait

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        if len(group := group or self.everyone) > 1:
            self.refuse_worker()
        gather = partial(self._gather_objects, (why, value), group)
        if len(group) > 1 and (cause := side_cause(why)):
            answers = self.event(cause, "all_gather_object", group, SIDE).timed(gather)
        else:
            answers = gather()
        if any(theirs != why for theirs, _ in answers):
            lines = self._gather_objects(user_line(), group)
            raise other_claims(group, [theirs for theirs, _ in answers], lines)
        return [theirs for _, theirs in answers]

    def _gather_objects(self, value: T, group: Group) -> list[T]:
        data = pickle.dumps(value)
        letter = (len(data).to_bytes(8, "little") + data).ljust(_ENVELOPE, b"\0")
        heads = self._gather_bytes(letter[:_ENVELOPE], [_ENVELOPE] * len(group), group)
        left = [max(0, 8 + int.from_bytes(head[:8], "little") - _ENVELOPE) for head in heads]
        if any(left):
            tails = self._gather_bytes(letter[_ENVELOPE:], left, group)
            heads = [head + tail for head, tail in zip(heads, tails)]
        return [pickle.loads(head[8:]) for head in heads]

    def _gather_bytes(self, data: bytes, sizes: list[int], group: Group) -> list[bytearray]:
        buffers = [bytearray(data if p == self.rank else n) for p, n in zip(group, sizes)]
        with no_dispatch():
            views = [
                torch.frombuffer(b, dtype=torch.uint8) if b else torch.empty(0, device="cpu")
                for b in buffers
            ]
            own = views[group.index(self.rank)]
            self._swap(Subject("object", SIDE), [own] * len(group), views, group)()
        return buffers


class SoloTransport(PairwiseTransport):
    """A world of one rank."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def gather_objects(self, value: T, group: Group | None, why: str) -> list[T]:
        return [value]

    def _post(self, subject: Subject, sends: Messages, receives: Messages) -> Wait[None]:
        return lambda: None
