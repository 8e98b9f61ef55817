"""What the engine asks of a network, and the collectives built from pairwise messages."""

from __future__ import annotations

import pickle
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .._sharding.layout import Axes
from .._sharding.route import all_reduce_sent
from .torch_private import no_dispatch

Group = tuple[int, ...]
Wait = Callable[[], Any]

# Mirrors run behind the other collectives, so their messages must not mix.
MAIN, MIRROR, SIDE = range(3)

# A shared value that fits in this many bytes takes one round of messages.
_ENVELOPE = 512

_COMBINE: dict[str, Any] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def accumulator(dtype: torch.dtype) -> torch.dtype:
    """The type in which values of `dtype` are summed."""
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def combined(terms: Sequence[Tensor], op: str, out: Tensor) -> Tensor:
    """The terms' reduction, in their order and rounded once. `out` may be one of them."""
    combine, wide = _COMBINE[op], accumulator(out.dtype)
    if len(terms) == 2:
        return combine(*terms, out=out)
    direct = wide == out.dtype and all(term.data_ptr() != out.data_ptr() for term in terms[2:])
    total = combine(terms[0].to(wide), terms[1], out=out if direct else None)
    for term in terms[2:-1]:
        combine(total, term, out=total)
    return combine(total, terms[-1], out=out)


@lru_cache(4096)
def stamp(kind: str, channel: int, dtype: torch.dtype, count: int) -> int:
    """A number that a message's sender and receiver share only if they mean the same."""
    return zlib.crc32(f"{kind} {channel} {dtype} {count}".encode()) >> 1


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


class Transport(ABC):
    """Collectives on plain tensors. Lists of pieces follow the order of the group.

    No method writes to a tensor that it sends, unless told that it is scratch; nor may the caller,
    until it has waited. Several collectives may be in flight on a channel, if all members start
    them and wait for them in one order.
    """

    def __init__(self, rank: int, world: int) -> None:
        self.rank, self.world = rank, world
        self.log: Callable[[str, int, int], None] | None = None  # kind, group size, bytes sent
        self.watch: Any = None  # keeps the time limit, where ranks are processes

    def all_reduce(
        self, x: Tensor, group: Group, op: str = "sum", channel: int = MAIN, scratch: bool = False
    ) -> Wait:
        """Start a reduction; the returned function waits for the result."""
        if len(group) == 1:
            return x.clone
        if self.log:
            sent = all_reduce_sent(x.numel(), len(group), group.index(self.rank))
            self.log("all_reduce", len(group), sent * x.element_size())
        return self._all_reduce(x, group, op, channel, scratch)

    def reduce_scatter(self, pieces: Sequence[Tensor], group: Group, op: str = "sum") -> Tensor:
        """The reduction of the pieces that the members address to this rank."""
        return self.start_reduce_scatter(pieces, group, op)()

    def start_reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str = "sum", channel: int = MAIN
    ) -> Wait:
        self._note("reduce_scatter", pieces, group)
        return self._reduce_scatter(pieces, group, op, channel)

    def exchange(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int = MAIN,
    ) -> Wait:
        """Start filling `receives`. `kind` is all_to_all, or its special case all_gather."""
        self._note(kind, sends, group)
        return self._exchange(kind, sends, receives, group, channel)

    def broadcast(self, x: Tensor, root: int, group: Group) -> Tensor:
        self._note("broadcast", [x if self.rank == root else x.new_empty(0)] * len(group), group)
        return self._broadcast(x, root, group)

    def _note(self, kind: str, sends: Sequence[Tensor], group: Group) -> None:
        if self.log and len(group) > 1:
            sent = sum(_size(piece) for peer, piece in zip(group, sends) if peer != self.rank)
            self.log(kind, len(group), sent)

    def prepare(self, axes: Axes, channel: int = MAIN) -> None:  # noqa: B027
        """Every rank calls this, in one order, before the groups along `axes` are first used."""

    def prepare_group(self, group: Group) -> None:  # noqa: B027
        """Every member calls this before a group of the user's is first used."""

    def drain(self) -> None:  # noqa: B027
        """Wait for the collectives that a failed step has started, which still use its buffers."""

    def close(self) -> None:  # noqa: B027
        """Free what the transport holds. Its peers then know that this rank has gone."""

    def process_group(self, axes: Axes) -> Any:
        """torch's own group along `axes`, where there is one. All ranks make the first call."""
        return None

    @abstractmethod
    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        """Every member's small Python value, by way of the host and never of a GPU."""

    @abstractmethod
    def _all_reduce(
        self, x: Tensor, group: Group, op: str, channel: int, scratch: bool
    ) -> Wait: ...

    @abstractmethod
    def _reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait: ...

    @abstractmethod
    def _exchange(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait: ...

    @abstractmethod
    def _broadcast(self, x: Tensor, root: int, group: Group) -> Tensor: ...


class Recorder(Transport):
    """Sends nothing and answers with shapes, as if every rank were like this one."""

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        return [value] * (len(group) if group else self.world)

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        return lambda: x.new_empty(x.shape, device="meta")

    def _reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait:
        own = pieces[group.index(self.rank)]
        return lambda: own.new_empty(own.shape, device="meta")

    def _exchange(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait:
        return lambda: None

    def _broadcast(self, x: Tensor, root: int, group: Group) -> Tensor:
        return x.new_empty(x.shape, device="meta")


Messages = list[tuple[int, Tensor]]


class Pairwise(Transport):
    """Collectives from direct messages between ranks.

    On CPUs these beat gloo's own, which pass through a worker thread, and they need no
    subgroups. Each element is summed once, in rank order, so all copies get the same bits.
    """

    @abstractmethod
    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait:
        """Start sending and receiving contiguous, non-empty tensors."""

    def _swap(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait:
        packed: dict[int, Tensor] = {}
        outgoing, incoming, late = [], [], []
        for peer, piece, place in zip(group, sends, receives):
            if peer == self.rank:
                continue
            if piece.numel():
                if id(piece) not in packed:
                    packed[id(piece)] = piece.contiguous()
                outgoing.append((peer, packed[id(piece)]))
            if place.numel():
                buffer = place if place.is_contiguous() else place.new_empty(place.shape)
                incoming.append((peer, buffer))
                if buffer is not place:
                    late.append((place, buffer))
        arrived = self._post(kind, outgoing, incoming, channel)

        def wait() -> None:
            arrived()
            for place, buffer in late:
                place.copy_(buffer)

        return wait

    def _exchange(
        self,
        kind: str,
        sends: Sequence[Tensor],
        receives: Sequence[Tensor],
        group: Group,
        channel: int,
    ) -> Wait:
        wait = self._swap(kind, sends, receives, group, channel)
        own = group.index(self.rank)
        receives[own].copy_(sends[own])
        return wait

    def _reduce_scatter(
        self, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait:
        return self._start_sum("reduce_scatter", pieces, group, op, channel)

    def _start_sum(
        self, kind: str, pieces: Sequence[Tensor], group: Group, op: str, channel: int
    ) -> Wait:
        own = pieces[group.index(self.rank)]
        terms = [own if peer == self.rank else own.new_empty(own.shape) for peer in group]
        arrived = self._swap(f"{kind} {op}", pieces, terms, group, channel)

        def wait() -> Tensor:
            arrived()
            spare = next((term for term in terms if term is not own), None)
            return own.clone() if spare is None else combined(terms, op, spare)

        return wait

    def _all_reduce(self, x: Tensor, group: Group, op: str, channel: int, scratch: bool) -> Wait:
        size = len(group)
        if size == 2:  # The same bytes as two halves would take, in one round.
            return self._start_sum("all_reduce", [x, x], group, op, channel)
        x = x.contiguous()
        edges = [x.numel() * i // size for i in range(1, size)]
        pieces = x.view(-1).tensor_split(edges)
        summed = self._start_sum("all_reduce", pieces, group, op, channel)

        def wait() -> Tensor:
            share = summed()
            result = x if scratch else torch.empty_like(x)
            places = result.view(-1).tensor_split(edges)
            places[group.index(self.rank)].copy_(share)
            self._swap("all_reduce", [share] * size, places, group, channel)()
            return result

        return wait

    def _broadcast(self, x: Tensor, root: int, group: Group) -> Tensor:
        result, nothing = x.new_empty(x.shape), x.new_empty(0)
        sends = [x if self.rank == root else nothing] * len(group)
        receives = [result if peer == root else nothing for peer in group]
        self._exchange("broadcast", sends, receives, group, MAIN)()
        return result

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        group = group or tuple(range(self.world))
        data = pickle.dumps(value)
        letter = (len(data).to_bytes(8, "little") + data).ljust(_ENVELOPE, b"\0")
        heads = self._share_bytes(letter[:_ENVELOPE], [_ENVELOPE] * len(group), group)
        left = [max(0, 8 + int.from_bytes(head[:8], "little") - _ENVELOPE) for head in heads]
        if any(left):
            tails = self._share_bytes(letter[_ENVELOPE:], left, group)
            heads = [head + tail for head, tail in zip(heads, tails)]
        return [pickle.loads(head[8:]) for head in heads]

    def _share_bytes(self, data: bytes, sizes: list[int], group: Group) -> list[bytearray]:
        buffers = [bytearray(data if p == self.rank else n) for p, n in zip(group, sizes)]
        with no_dispatch():
            views = [
                torch.frombuffer(b, dtype=torch.uint8) if b else torch.empty(0, device="cpu")
                for b in buffers
            ]
            own = views[group.index(self.rank)]
            self._swap("share", [own] * len(group), views, group, SIDE)()
        return buffers


class Solo(Pairwise):
    """A world of one rank."""

    def __init__(self) -> None:
        super().__init__(0, 1)

    def share(self, value: Any, group: Group | None = None) -> list[Any]:
        return [value]

    def _post(self, kind: str, sends: Messages, receives: Messages, channel: int) -> Wait:
        return lambda: None
